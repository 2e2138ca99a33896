// exec/pack.h's format on the GPU. All of a block's copy threads call these together; a warp takes
// a group at a time, and a thread a unit. The plain side is device memory, aligned to 16.
#pragma once

#include "exec/cuda/floats.cuh"
#include "exec/pack.h"

// In shared memory. Escapes gather here, so that they cross to host memory in whole lines.
struct alignas(VEC_BYTES) Packer {
    pack_head head;
    uint8_t escapes[PACK_ESCAPES_MAX + VEC_BYTES];
    uint4 exponents[KERNEL_COPY_THREADS][2]; // of each thread's unit, for its escapes
    uint32_t counts[PACK_EXPONENTS], scores[PACK_EXPONENTS];
    uint8_t codes[PACK_EXPONENTS];
    uint32_t score_count, covered;
};

// One slot to unpack.
struct Unpacking {
    const uint8_t *slot;
    uint32_t length, bytes; // packed, and plain
    uint8_t *plain;
    const uint8_t *addend; // for 16-bit floats in whole groups: what is added on the way; or null
};

// The sum of `count` over the threads of the warp, up to and including this one.
DEVICE uint32_t running_total(uint32_t count) {
#pragma unroll
    for (uint32_t distance = 1; distance < KERNEL_WARP; distance *= 2)
        asm volatile(
            "{ .reg .pred p; .reg .u32 earlier; shfl.sync.up.b32 earlier|p, %0, %1, 0, -1; "
            "@p add.u32 %0, %0, earlier; }"
            : "+r"(count)
            : "r"(distance));
    return count;
}

// Rounds `bytes` up to whole vectors, which slots and scratch have room for.
template <bool FROM_SHARED>
DEVICE void copy_vecs(void *to, const void *from, uint32_t bytes, uint32_t copy_thread) {
    for (uint32_t i = copy_thread; i * VEC_BYTES < bytes; i += KERNEL_COPY_THREADS) {
        const uint4 *vec = static_cast<const uint4 *>(from) + i;
        static_cast<uint4 *>(to)[i] =
            FROM_SHARED ? *vec : load_coherent(reinterpret_cast<const uint8_t *>(vec));
    }
}

template <uint32_t TYPE> struct Packing {
    using Element = cuda::std::conditional_t<TYPE == EXEC_FLOAT16, __half, __nv_bfloat16>;
    static constexpr uint32_t WARPS = KERNEL_COPY_THREADS / KERNEL_WARP;
    static constexpr uint32_t VECS = TYPE == EXEC_FLOAT32 ? 8 : 4; // in a unit

    struct Unit {
        uint32_t words[PACK_UNIT];

        DEVICE uint4 vec(uint32_t index) const {
            return make_uint4(words[4 * index], words[4 * index + 1], words[4 * index + 2],
                              words[4 * index + 3]);
        }

        DEVICE void set_vec(uint32_t index, uint4 vec) {
            memcpy(&words[4 * index], &vec, VEC_BYTES);
        }
    };

    DEVICE static void load_plain(const uint8_t *plain, uint32_t group, uint32_t lane, Unit &unit) {
        const auto *first = reinterpret_cast<const uint4 *>(
            plain + pack_vec_at(pack_format_of(TYPE), group, lane, 0));
#pragma unroll
        for (uint32_t i = 0; i < VECS; i++)
            unit.set_vec(i, __ldcg(first + i * KERNEL_WARP));
    }

    DEVICE static void load_packed(const uint8_t *slot, uint32_t group, uint32_t lane, Unit &unit) {
        const pack_format format = pack_format_of(TYPE);
        auto *first = reinterpret_cast<uint32_t *>(const_cast<uint8_t *>(slot)) +
                      pack_unit_at(format, group, lane);
#pragma unroll
        for (uint32_t word = 0; word < pack_width(format); word++)
            unit.words[word] = SystemWord(first[KERNEL_WARP * word]).load(memory_order_relaxed);
    }

    DEVICE static uint8_t *stage(Packer &packer, uint32_t copy_thread, const Unit &exponents) {
        packer.exponents[copy_thread][0] = exponents.vec(0);
        packer.exponents[copy_thread][1] = exponents.vec(1);
        return reinterpret_cast<uint8_t *>(packer.exponents[copy_thread]);
    }

    DEVICE static bool choose_codes(Packer &packer, const uint8_t *plain, uint32_t bytes,
                                    uint32_t copy_thread) {
        uint32_t samples[PACK_SAMPLES / KERNEL_COPY_THREADS];
        uint32_t index = copy_thread;
#pragma unroll
        for (uint32_t &sample : samples) {
            sample = pack_sample(pack_format_of(TYPE), plain, bytes, index);
            index += KERNEL_COPY_THREADS;
        }
        if (copy_thread < PACK_EXPONENTS)
            packer.counts[copy_thread] = 0;
        if (copy_thread < sizeof packer.head / VEC_BYTES)
            reinterpret_cast<uint4 *>(&packer.head)[copy_thread] =
                make_uint4(copy_thread ? 0 : bytes, 0, 0, 0);
        if (copy_thread == 0)
            packer.score_count = packer.covered = 0;
        copy_sync_and(true);
#pragma unroll
        for (uint32_t sample : samples)
            atomicAdd(&packer.counts[sample], 1);
        copy_sync_and(true);
        const uint32_t count = copy_thread < PACK_EXPONENTS ? packer.counts[copy_thread] : 0;
        const uint32_t score = count ? pack_score(copy_thread, count) : 0;
        if (count)
            packer.scores[atomicAdd(&packer.score_count, 1)] = score;
        copy_sync_and(true);
        const uint32_t code = pack_code_for(score, packer.scores, packer.score_count);
        if (copy_thread < PACK_EXPONENTS)
            packer.codes[copy_thread] = code;
        if (code != PACK_ESCAPE) {
            packer.head.common[code] = copy_thread;
            atomicAdd(&packer.covered, count);
        }
        copy_sync_and(true);
        return packer.covered >= PACK_SAMPLES_COVERED;
    }

    DEVICE static void pack_group(Packer &packer, const Unit &in, uint32_t group,
                                  uint32_t copy_thread, uint8_t *const *slots, uint32_t slot_mask) {
        const pack_format format = pack_format_of(TYPE);
        const uint32_t lane = copy_thread % KERNEL_WARP;
        Unit exponents, out;
        const uint32_t escaping =
            pack_unit(format, packer.codes, in.words, exponents.words, out.words);
#pragma unroll 1
        for (uint32_t left = slot_mask; left; left &= left - 1) {
            auto *first = reinterpret_cast<uint32_t *>(slots[__ffs(left) - 1]) +
                          pack_unit_at(format, group, lane);
#pragma unroll
            for (uint32_t word = 0; word < pack_width(format); word++)
                __stwb(&first[KERNEL_WARP * word], out.words[word]);
        }
        const uint32_t count = __popc(escaping);
        uint32_t end = running_total(count);
        uint32_t start = 0;
        if (lane == KERNEL_WARP - 1)
            packer.head.starts[group] = start = atomicAdd(&packer.head.escapes, end);
        end += __shfl_sync(WHOLE_WARP, start, KERNEL_WARP - 1);
        if (end <= PACK_ESCAPES_MAX)
            pack_escapes(stage(packer, copy_thread, exponents), escaping,
                         packer.escapes + (end - count));
    }

    // Into each of the slots in the mask. Returns the packed length, or 0 if it does not shrink.
    DEVICE static uint32_t pack(Packer &packer, const uint8_t *plain, uint32_t bytes,
                                uint8_t *const *slots, uint32_t slot_mask, uint32_t copy_thread) {
        const pack_format format = pack_format_of(TYPE);
        const uint32_t groups = pack_layout_of(format, bytes, 0).groups;
        const uint32_t lane = copy_thread % KERNEL_WARP;
        uint32_t group = copy_thread / KERNEL_WARP;
        if (!pack_is_worth_it(format, bytes, 0))
            return 0;
        Unit next;
        load_plain(plain, min(group, groups - 1), lane, next);
        if (!choose_codes(packer, plain, bytes, copy_thread))
            return 0;
#pragma unroll 1
        for (; group < groups; group += WARPS) {
            const Unit in = next;
            if (group + WARPS < groups && VECS == 4)
                load_plain(plain, group + WARPS, lane, next);
            pack_group(packer, in, group, copy_thread, slots, slot_mask);
            if (group + WARPS < groups && VECS > 4) // it has no registers to load ahead
                load_plain(plain, group + WARPS, lane, next);
        }
        copy_sync_and(true);
        uint32_t escapes = packer.head.escapes;
        if (!pack_is_worth_it(format, bytes, escapes))
            return 0;
        if (copy_thread < VEC_BYTES)
            packer.escapes[escapes + copy_thread] = 0;
        copy_sync_and(true);
        pack_layout layout = pack_layout_of(format, bytes, escapes);
        for (uint32_t left = slot_mask; left; left &= left - 1) {
            uint8_t *slot = slots[__ffs(left) - 1];
            copy_vecs<true>(slot, &packer.head, sizeof packer.head, copy_thread);
            copy_vecs<true>(slot + layout.escapes_at, packer.escapes, escapes, copy_thread);
            copy_vecs<false>(slot + layout.rest_at, plain + layout.rest_from,
                             bytes - layout.rest_from, copy_thread);
        }
        return layout.length;
    }

    DEVICE static bool unpack_group(Packer &packer, const Unpacking &job, const Unit &in,
                                    uint32_t group, uint32_t copy_thread) {
        const pack_format format = pack_format_of(TYPE);
        const uint32_t lane = copy_thread % KERNEL_WARP;
        const bool adds = VECS == 4 && job.addend;
        Unit addend{}, exponents, out;
        if (adds)
            load_plain(job.addend, group, lane, addend);
        const uint32_t escaping = unpack_exponents(
            reinterpret_cast<const uint32_t *>(packer.head.common), in.words, exponents.words);
        const uint32_t count = __popc(escaping);
        const uint32_t end = packer.head.starts[group] + running_total(count);
        const bool sound = end <= packer.head.escapes;
        unpack_escapes(packer.escapes + (end - count), sound ? escaping : 0,
                       stage(packer, copy_thread, exponents));
        exponents.set_vec(0, packer.exponents[copy_thread][0]);
        exponents.set_vec(1, packer.exponents[copy_thread][1]);
        pack_join(format, exponents.words, &in.words[PACK_CODE_BITS], out.words);
        auto *first = reinterpret_cast<uint4 *>(job.plain + pack_vec_at(format, group, lane, 0));
#pragma unroll
        for (uint32_t i = 0; i < VECS; i++)
            __stwb(first + i * KERNEL_WARP,
                   adds ? add_vecs<Element>(out.vec(i), addend.vec(i)) : out.vec(i));
        return sound;
    }

    // Trusts nothing in the slot. All get false if it is not the packing of so many bytes. The
    // head, the escapes and the first groups come in one trip, since the length tells where each
    // lies.
    DEVICE static bool unpack(Packer &packer, const Unpacking &job, uint32_t copy_thread) {
        const pack_format format = pack_format_of(TYPE);
        const pack_layout least = pack_layout_of(format, job.bytes, 0);
        const uint32_t escapes = job.length - least.length;
        const uint32_t lane = copy_thread % KERNEL_WARP;
        uint32_t group = copy_thread / KERNEL_WARP;
        if (job.length >= job.bytes || job.length < least.length || escapes > PACK_ESCAPES_MAX)
            return false;
        Unit next{}, after{};
        if (group < least.groups)
            load_packed(job.slot, group, lane, next);
        if (VECS == 4 && group + WARPS < least.groups)
            load_packed(job.slot, group + WARPS, lane, after);
        if (copy_thread >= KERNEL_COPY_THREADS - KERNEL_WARP) // which seldom has escapes to copy
            copy_vecs<false>(&packer.head, job.slot, sizeof packer.head, lane);
        copy_vecs<false>(packer.escapes, job.slot + least.escapes_at, escapes, copy_thread);
        copy_sync_and(true);
        bool sound = pack_head_fits(format, &packer.head, job.bytes, job.length);
        if (!sound)
            return copy_sync_and(false);
#pragma unroll 1
        for (; group < least.groups; group += WARPS) {
            const Unit in = next;
            if (VECS == 4) {
                next = after;
                if (group + 2 * WARPS < least.groups)
                    load_packed(job.slot, group + 2 * WARPS, lane, after);
            }
            sound &= unpack_group(packer, job, in, group, copy_thread);
            if (VECS > 4 && group + WARPS < least.groups)
                load_packed(job.slot, group + WARPS, lane, next);
        }
        copy_vecs<false>(job.plain + least.rest_from, job.slot + least.rest_at + escapes,
                         job.bytes - least.rest_from, copy_thread);
        return copy_sync_and(sound);
    }
};

DEVICE uint32_t pack_slots(uint32_t type, Packer &packer, const uint8_t *plain, uint32_t bytes,
                           uint8_t *const *slots, uint32_t slot_mask, uint32_t copy_thread) {
    return type == EXEC_BFLOAT16
               ? Packing<EXEC_BFLOAT16>::pack(packer, plain, bytes, slots, slot_mask, copy_thread)
           : type == EXEC_FLOAT16
               ? Packing<EXEC_FLOAT16>::pack(packer, plain, bytes, slots, slot_mask, copy_thread)
               : Packing<EXEC_FLOAT32>::pack(packer, plain, bytes, slots, slot_mask, copy_thread);
}

DEVICE bool unpack_slot(uint32_t type, Packer &packer, const Unpacking &job) {
    return type == EXEC_BFLOAT16 ? Packing<EXEC_BFLOAT16>::unpack(packer, job, copy_thread_number())
           : type == EXEC_FLOAT16
               ? Packing<EXEC_FLOAT16>::unpack(packer, job, copy_thread_number())
               : Packing<EXEC_FLOAT32>::unpack(packer, job, copy_thread_number());
}
