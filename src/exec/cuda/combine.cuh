// The GPU's arithmetic: one task's sources into its destinations, 16 bytes to a thread at a time.
// It gives the bits that host/loops.c does, so the build turns off fused multiply-adds.
//
// But for simple tasks, everything is inlined into one loop, which looks at the type for each
// vector. That keeps the code small, and the kernel needs no stack: a launch that has to grow the
// stack waits for the device.
#pragma once

#include <cuda_fp8.h>

#include "exec/cuda/simple.cuh"

constexpr int IN_FLIGHT = 4; // loads for each thread, to cover the latency of host memory

// The end of a user's buffer, or any vector of one that is not aligned.
DEVICE uint4 load_ragged(const uint8_t *from, uint32_t bytes) {
    uint32_t words[4] = {};
    bool aligned = reinterpret_cast<uintptr_t>(from) % 4 == 0;
#pragma unroll
    for (uint32_t word = 0; word < 4; word++) {
        if (aligned && 4 * word + 4 <= bytes) {
            words[word] = reinterpret_cast<const uint32_t *>(from)[word];
            continue;
        }
#pragma unroll
        for (uint32_t byte = 0; byte < 4; byte++)
            if (4 * word + byte < bytes)
                words[word] |= uint32_t{from[4 * word + byte]} << 8 * byte;
    }
    return {words[0], words[1], words[2], words[3]};
}

DEVICE void store_ragged(uint8_t *to, uint32_t bytes, uint4 vec) {
    const uint32_t words[4] = {vec.x, vec.y, vec.z, vec.w};
    bool aligned = reinterpret_cast<uintptr_t>(to) % 4 == 0;
#pragma unroll
    for (uint32_t word = 0; word < 4; word++) {
        if (aligned && 4 * word + 4 <= bytes) {
            reinterpret_cast<uint32_t *>(to)[word] = words[word];
            continue;
        }
#pragma unroll
        for (uint32_t byte = 0; byte < 4; byte++)
            if (4 * word + byte < bytes)
                to[4 * word + byte] = static_cast<uint8_t>(words[word] >> 8 * byte);
    }
}

// A slot is aligned, and has room for a whole last vector.
DEVICE bool is_whole(const Work &work, uint32_t end, uint32_t offset) {
    return work.slots >> end & 1 || (reinterpret_cast<uintptr_t>(work.data[end]) % VEC_BYTES == 0 &&
                                     offset + VEC_BYTES <= work.bytes);
}

DEVICE uint4 load_vec(const Work &work, uint32_t source, uint32_t offset) {
    const uint8_t *from = work.data[source] + offset;
    return is_whole(work, source, offset) ? load_coherent(from)
                                          : load_ragged(from, work.bytes - offset);
}

DEVICE void store_vec(const Work &work, uint32_t offset, uint4 vec) {
#pragma unroll 1
    for (uint32_t end = work.sources; end < work.sources + work.destinations; end++) {
        uint8_t *to = work.data[end] + offset;
        if (is_whole(work, end, offset))
            __stwb(reinterpret_cast<uint4 *>(to), vec);
        else
            store_ragged(to, work.bytes - offset, vec);
    }
}

// The running total of one vector, in its wide form.
struct Total {
    uint32_t words[VEC_BYTES];
};

// `Wide` is what an `Element` is reduced as. `Ring` is what sums and products are made in: unsigned
// for integers, so that they wrap. Converting to a narrow float rounds to nearest even.
template <class Element, class Wide = Element, class Ring = Wide> struct Reduce {
    static constexpr int COUNT = VEC_BYTES / sizeof(Element);
    static constexpr bool INTEGER = Wide(1) / 2 == 0;

    template <class Function> DEVICE static void each(Function function) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            function(i);
    }

    DEVICE static void scale(const exec_arithmetic &arithmetic, Element *in) {
        const void *at = arithmetic.scale_at ? arithmetic.scale_at : &arithmetic.scale;
        Ring factor = Ring(Wide(*static_cast<const Element *>(at)));
        each([&](int i) { in[i] = Element(Ring(Wide(in[i])) * factor); });
    }

    // Combines `vec` with the total. After the last source, `vec` becomes the result.
    DEVICE static void take(const Work &work, uint32_t source, Total &total, uint4 &vec) {
        const exec_arithmetic &arithmetic = *work.arithmetic;
        Element in[COUNT];
        Wide t[COUNT];
        memcpy(in, &vec, VEC_BYTES);
        memcpy(t, &total, sizeof t);
        if (work.scaled >> source & 1)
            scale(arithmetic, in);
        if (source == 0)
            each([&](int i) { t[i] = Wide(in[i]); });
        else if (work.reduce_op == EXEC_SUM)
            each([&](int i) { t[i] = Wide(Ring(t[i]) + Ring(Wide(in[i]))); });
        else if (work.reduce_op == EXEC_PRODUCT)
            each([&](int i) { t[i] = Wide(Ring(t[i]) * Ring(Wide(in[i]))); });
        else if (work.reduce_op == EXEC_MAX) // a number wins over a NaN
            each([&](int i) { t[i] = Wide(in[i]) > t[i] || t[i] != t[i] ? Wide(in[i]) : t[i]; });
        else
            each([&](int i) { t[i] = Wide(in[i]) < t[i] || t[i] != t[i] ? Wide(in[i]) : t[i]; });
        memcpy(&total, t, sizeof t);
        if (source + 1 < work.sources)
            return;
        if constexpr (!INTEGER && sizeof(Element) == 2)
            each([&](int i) { i % 2 ? void() : round_pair(t + i, in + i); });
        else
            each([&](int i) { in[i] = Element(t[i]); });
        if constexpr (INTEGER) {
            if (work.divisor)
                each([&](int i) { in[i] = Element(in[i] / Wide(work.divisor)); });
        }
        memcpy(&vec, in, VEC_BYTES);
    }
};

DEVICE void take(const Work &work, uint32_t source, Total &total, uint4 &vec) {
    switch (work.type) {
    case EXEC_INT8:
        return Reduce<int8_t, int32_t, uint32_t>::take(work, source, total, vec);
    case EXEC_UINT8:
        return Reduce<uint8_t, uint32_t>::take(work, source, total, vec);
    case EXEC_INT32:
        return Reduce<int32_t, int32_t, uint32_t>::take(work, source, total, vec);
    case EXEC_UINT32:
        return Reduce<uint32_t>::take(work, source, total, vec);
    case EXEC_INT64:
        return Reduce<int64_t, int64_t, uint64_t>::take(work, source, total, vec);
    case EXEC_UINT64:
        return Reduce<uint64_t>::take(work, source, total, vec);
    case EXEC_FLOAT16:
        return Reduce<__half, float>::take(work, source, total, vec);
    case EXEC_FLOAT32:
        return Reduce<float>::take(work, source, total, vec);
    case EXEC_FLOAT64:
        return Reduce<double>::take(work, source, total, vec);
    case EXEC_BFLOAT16:
        return Reduce<__nv_bfloat16, float>::take(work, source, total, vec);
    case EXEC_FLOAT8_E4M3:
        return Reduce<__nv_fp8_e4m3, float>::take(work, source, total, vec);
    default:
        return Reduce<__nv_fp8_e5m2, float>::take(work, source, total, vec);
    }
}

// One thread's share of a task. The loads run ahead in one sequence over vectors and sources, so
// that any number of sources fills the pipe.
DEVICE void combine(const Work &work, uint32_t copy_thread) {
    if (work.is_simple)
        return combine_simple(work, copy_thread);
    const uint32_t bytes = work.bytes;
    const uint32_t sources = work.sources;
    const bool copies = sources == 1 && !work.scaled && !work.divisor;
    Total total{};
    for (uint32_t offset = copy_thread * VEC_BYTES, source = 0; offset < bytes;) {
        uint4 vecs[IN_FLIGHT]{};
        uint32_t ahead = offset;
        uint32_t ahead_source = source;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (ahead < bytes)
                vecs[i] = load_vec(work, ahead_source, ahead);
            if (++ahead_source == sources)
                ahead_source = 0, ahead += STRIDE;
        }
        // Rolled, so the vectors move up instead.
#pragma unroll 1
        for (int i = 0; i < IN_FLIGHT && offset < bytes; i++) {
            if (!copies)
                take(work, source, total, vecs[0]);
            if (++source == sources) {
                store_vec(work, offset, vecs[0]);
                source = 0, offset += STRIDE;
            }
#pragma unroll
            for (int j = 1; j < IN_FLIGHT; j++)
                vecs[j - 1] = vecs[j];
        }
    }
}
