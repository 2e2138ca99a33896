// Sixteen bytes of floats, to fp32 and back.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "exec/cuda/common.cuh"

// For 16-bit floats, one instruction rounds two.
template <class Element> DEVICE void round_pair(const float *wide, Element *narrow) {
    narrow[0] = Element(wide[0]);
    narrow[1] = Element(wide[1]);
}

DEVICE void round_pair(const float *wide, __half *narrow) {
    const __half2 pair = __floats2half2_rn(wide[0], wide[1]);
    narrow[0] = pair.x;
    narrow[1] = pair.y;
}

DEVICE void round_pair(const float *wide, __nv_bfloat16 *narrow) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(wide[0], wide[1]);
    narrow[0] = pair.x;
    narrow[1] = pair.y;
}

template <class Element> struct Floats {
    static constexpr uint32_t COUNT = VEC_BYTES / sizeof(Element);
    float values[COUNT];

    DEVICE static Floats of(const uint4 &vec) {
        Element elements[COUNT];
        Floats floats;
        memcpy(elements, &vec, VEC_BYTES);
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            floats.values[i] = float(elements[i]);
        return floats;
    }

    DEVICE Floats plus(const uint4 &vec) const {
        Floats sum = of(vec);
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            sum.values[i] = values[i] + sum.values[i];
        return sum;
    }

    DEVICE uint4 rounded() const {
        Element elements[COUNT];
        uint4 vec;
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i += 2)
            round_pair(values + i, elements + i);
        memcpy(&vec, elements, VEC_BYTES);
        return vec;
    }
};
