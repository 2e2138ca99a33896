// A task whose slots have exec/quantise.h's format, on the GPU: sources are decoded, added and
// encoded in registers. All of a block's copy threads call this together. A thread takes a unit of
// 16 elements at a time, and so eight neighbours share one of the format's blocks.
#pragma once

#include "exec/cuda/combine.cuh"
#include "exec/cuda/pack.cuh"
#include "exec/quantise.h"

// In shared memory. Scales cross to and from host memory in whole lines, apart from their codes.
struct alignas(VEC_BYTES) Quantiser {
    uint32_t head[QUANT_CODES_AT_MAX / 4]; // of the destinations: all that comes before the codes
};

// What a task quantises.
struct Quantising {
    uint32_t sources; // a bit for each buffer that is quantised as it is read
    bool result;      // without this, a task that writes a slot has another as its one source
};

// Two elements in a word.
template <uint32_t TYPE> DEVICE float2 widen_pair(uint32_t pair) {
    if (TYPE == EXEC_BFLOAT16)
        return make_float2(float_from_bits(pair << 16), float_from_bits(pair & 0xffff0000));
    return make_float2(__half2float(__ushort_as_half(uint16_t(pair))),
                       __half2float(__ushort_as_half(uint16_t(pair >> 16))));
}

template <uint32_t TYPE> DEVICE uint32_t narrow_pair(float low, float high) {
    uint32_t pair;
    if (TYPE == EXEC_BFLOAT16) {
        const __nv_bfloat162 rounded = __floats2bfloat162_rn(low, high);
        memcpy(&pair, &rounded, sizeof pair);
    } else {
        const __half2 rounded = __floats2half2_rn(low, high);
        memcpy(&pair, &rounded, sizeof pair);
    }
    return pair;
}

template <uint32_t TYPE> struct Quantised {
    static constexpr uint32_t PAIRS = QUANT_RUN;               // in a unit, which is two runs
    static constexpr uint32_t UNITS = QUANT_BLOCK / 2 / PAIRS; // in a block
    static constexpr uint32_t SCALES = PAIRS / 2;              // see Unit
    static constexpr int AHEAD = 4;                            // units that a thread loads at once

    // Pairs of elements. Or, encoded: four words of codes, and then the block's word of scales.
    struct Unit {
        uint32_t words[PAIRS];
    };

    DEVICE static Unit unit_of(uint4 low, uint4 high) {
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }

    // The two largest magnitudes of the block, the larger in the high half.
    template <bool FINITE_ONLY> DEVICE static uint32_t two_largest(Unit unit) {
        uint32_t firsts = 0, seconds = 0; // of the even elements, and of the odd
#pragma unroll
        for (uint32_t i = 0; i < PAIRS; i++) {
            uint32_t magnitudes = unit.words[i] & QUANT_MAGNITUDES;
            if (FINITE_ONLY)
                magnitudes &= __vcmpltu2(magnitudes, quant_infinite_magnitude(TYPE) * 0x10001);
            seconds = __vmaxu2(seconds, __vminu2(firsts, magnitudes));
            firsts = __vmaxu2(firsts, magnitudes);
        }
        uint32_t two =
            merge(firsts << 16 | (seconds & 0xffff), (firsts & 0xffff0000) | seconds >> 16);
#pragma unroll
        for (uint32_t distance = 1; distance < UNITS; distance *= 2)
            two = merge(two, __shfl_xor_sync(WHOLE_WARP, two, distance));
        return two;
    }

    DEVICE static uint32_t merge(uint32_t one, uint32_t other) {
        return __vmaxu2(__vmaxu2(one, other), min(one, other) >> 16);
    }

    // By a whole warp.
    DEVICE static Unit encode(Unit unit) {
        uint32_t two = two_largest<false>(unit);
        const bool has_specials = two >> 16 >= quant_infinite_magnitude(TYPE);
        if (__any_sync(WHOLE_WARP, has_specials))
            two = two_largest<true>(unit);
        const uint32_t scales = quant_scales(TYPE, two >> 16, two & 0xffff, has_specials);
        const float steps_in_one =
            quant_steps_in_one(widen_pair<TYPE>(scales & QUANT_MAGNITUDES).x);
        Unit coded = unit_of(make_uint4(0, 0, 0, 0), make_uint4(scales, 0, 0, 0));
        if (has_specials)
            put_codes<true>(unit, steps_in_one, coded);
        else
            put_codes<false>(unit, steps_in_one, coded);
        return coded;
    }

    template <bool SPECIALS>
    DEVICE static void put_codes(Unit unit, float steps_in_one, Unit &coded) {
        const auto code_of = [=](float value) {
            const uint32_t code = quant_code(value, steps_in_one);
            return SPECIALS ? quant_special_code(value, code) : code;
        };
        const auto low_bytes_of = [=](uint32_t pair) {
            const float2 values = widen_pair<TYPE>(pair);
            return __byte_perm(code_of(values.x), code_of(values.y), 0x0040);
        };
#pragma unroll
        for (uint32_t i = 0; i < PAIRS / 2; i++)
            coded.words[i] = __byte_perm(low_bytes_of(unit.words[2 * i]),
                                         low_bytes_of(unit.words[2 * i + 1]), 0x5410);
    }

    template <bool SPECIALS> DEVICE static Unit values_of(Unit coded) {
        const float2 scales = widen_pair<TYPE>(coded.words[SCALES] & QUANT_MAGNITUDES);
        const auto value_of = [=](uint32_t codes, uint32_t byte) {
            const uint32_t code = codes >> 8 * byte & 0xff;
            const float value = quant_value(code, scales.x, scales.y);
            return SPECIALS ? quant_special_value(code, value) : value;
        };
        Unit unit;
#pragma unroll
        for (uint32_t i = 0; i < PAIRS; i++)
            unit.words[i] = narrow_pair<TYPE>(value_of(coded.words[i / 2], i % 2 * 2),
                                              value_of(coded.words[i / 2], i % 2 * 2 + 1));
        return unit;
    }

    DEVICE static Unit decode(Unit coded) {
        if (coded.words[SCALES] & QUANT_HAS_SPECIALS)
            return values_of<true>(coded);
        return values_of<false>(coded);
    }

    // Where one of a unit's two runs lies in a buffer.
    DEVICE static uint32_t run_offset(uint32_t unit, uint32_t run) {
        return unit / UNITS * QUANT_BLOCK_BYTES + 2 * quant_run_start(unit % UNITS * 2 + run);
    }

    DEVICE static bool is_in_task(const Work &work, uint32_t unit) {
        return unit / UNITS * QUANT_BLOCK_BYTES < work.bytes;
    }

    // Zeros beyond the end of the task.
    DEVICE static Unit load(const Work &work, uint8_t *const *heads, uint32_t source,
                            uint32_t unit) {
        uint4 low = make_uint4(0, 0, 0, 0), high = make_uint4(0, 0, 0, 0);
        if (!(work.slots >> source & 1)) {
            if (run_offset(unit, 0) < work.bytes)
                low = load_vec(work, source, run_offset(unit, 0));
            if (run_offset(unit, 1) < work.bytes)
                high = load_vec(work, source, run_offset(unit, 1));
        } else if (is_in_task(work, unit)) {
            low = load_coherent(work.data[source] + quant_codes_at(work.bytes) + unit * VEC_BYTES);
            high.x = reinterpret_cast<uint32_t *>(heads[source] + QUANT_SCALES_AT)[unit / UNITS];
        }
        return unit_of(low, high);
    }

    DEVICE static uint4 vec_of(Unit unit, uint32_t index) {
        return make_uint4(unit.words[4 * index], unit.words[4 * index + 1],
                          unit.words[4 * index + 2], unit.words[4 * index + 3]);
    }

    DEVICE static void store_run(const Work &work, uint32_t end, uint32_t offset, uint4 vec) {
        if (is_whole(work, end, offset))
            __stwb(reinterpret_cast<uint4 *>(work.data[end] + offset), vec);
        else if (offset < work.bytes)
            store_ragged(work.data[end] + offset, work.bytes - offset, vec);
    }

    DEVICE static void store(const Work &work, Quantiser &quantiser, uint32_t unit, Unit plain,
                             Unit coded) {
        if (unit % UNITS == 0)
            quantiser.head[QUANT_SCALES_AT / 4 + unit / UNITS] = coded.words[SCALES];
#pragma unroll 1
        for (uint32_t end = work.sources; end < work.sources + work.destinations; end++) {
            if (work.slots >> end & 1) {
                uint8_t *codes = work.data[end] + quant_codes_at(work.bytes);
                __stwb(reinterpret_cast<uint4 *>(codes) + unit, vec_of(coded, 0));
            } else {
                store_run(work, end, run_offset(unit, 0), vec_of(plain, 0));
                store_run(work, end, run_offset(unit, 1), vec_of(plain, 1));
            }
        }
    }

    // By a whole warp: one source of a unit. After the last, it writes the destinations.
    DEVICE static void take(const Work &work, Quantising quantising, Quantiser &quantiser,
                            uint32_t source, uint32_t unit, Unit loaded, float2 (&totals)[PAIRS]) {
        Unit plain = loaded, coded = loaded;
        if (quantising.sources >> source & 1)
            coded = encode(plain);
        if ((work.slots | quantising.sources) >> source & 1)
            plain = decode(coded);
        if (work.sources > 1) {
#pragma unroll
            for (uint32_t i = 0; i < PAIRS; i++) {
                const float2 values = widen_pair<TYPE>(plain.words[i]);
                totals[i].x = source ? totals[i].x + values.x : values.x;
                totals[i].y = source ? totals[i].y + values.y : values.y;
            }
            if (source + 1 < work.sources)
                return;
#pragma unroll
            for (uint32_t i = 0; i < PAIRS; i++)
                plain.words[i] = narrow_pair<TYPE>(totals[i].x, totals[i].y);
        }
        if (quantising.result) {
            coded = encode(plain);
            if (uint32_t(__popc(work.slots >> work.sources)) < work.destinations)
                plain = decode(coded);
        }
        if (is_in_task(work, unit))
            store(work, quantiser, unit, plain, coded);
    }

    // The loads run ahead as in combine(). A warp goes on for as long as its first thread does.
    DEVICE static void combine(const Work &work, Quantising quantising, Quantiser &quantiser,
                               uint8_t *const *heads, uint32_t copy_thread) {
        const uint32_t lane = copy_thread % KERNEL_WARP;
        float2 totals[PAIRS];
#pragma unroll
        for (uint32_t i = 0; i < PAIRS; i++)
            totals[i] = make_float2(0, 0);
        for (uint32_t unit = copy_thread, source = 0; is_in_task(work, unit - lane);) {
            Unit loaded[AHEAD];
            uint32_t ahead = unit, ahead_source = source;
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                loaded[i] = load(work, heads, ahead_source, ahead);
                if (++ahead_source == work.sources)
                    ahead_source = 0, ahead += KERNEL_COPY_THREADS;
            }
#pragma unroll 1
            for (int i = 0; i < AHEAD && is_in_task(work, unit - lane); i++) {
                take(work, quantising, quantiser, source, unit, loaded[0], totals);
                if (++source == work.sources)
                    source = 0, unit += KERNEL_COPY_THREADS;
#pragma unroll
                for (int j = 1; j < AHEAD; j++)
                    loaded[j - 1] = loaded[j];
            }
        }
    }
};

// In place of combine(), for a plain sum. `heads` has scratch for each source that is a slot.
DEVICE void combine_quantised(const Work &work, Quantising quantising, Quantiser &quantiser,
                              uint8_t *const *heads, uint32_t copy_thread) {
    const uint32_t head_bytes = quant_codes_at(work.bytes);
    const uint32_t sources = work.slots & ((1U << work.sources) - 1);
    for (uint32_t left = sources; left; left &= left - 1)
        copy_vecs<false>(heads[__ffs(left) - 1], work.data[__ffs(left) - 1], head_bytes,
                         copy_thread);
    for (uint32_t i = copy_thread; i < head_bytes / 4; i += KERNEL_COPY_THREADS)
        quantiser.head[i] = i ? 0 : work.bytes;
    copy_sync_and(true);
    if (work.type == EXEC_BFLOAT16)
        Quantised<EXEC_BFLOAT16>::combine(work, quantising, quantiser, heads, copy_thread);
    else
        Quantised<EXEC_FLOAT16>::combine(work, quantising, quantiser, heads, copy_thread);
    copy_sync_and(true);
    for (uint32_t left = work.slots - sources; left; left &= left - 1)
        copy_vecs<true>(work.data[__ffs(left) - 1], quantiser.head, head_bytes, copy_thread);
}
