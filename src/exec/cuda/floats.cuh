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

// A sum of two has the same bits as by way of fp32, whose precision is over twice theirs.
template <class Element> DEVICE uint32_t add_word(uint32_t a, uint32_t b) {
    using Two =
        cuda::std::conditional_t<cuda::std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;
    using Word = cuda::std::conditional_t<sizeof(Element) == 2, Two, float>;
    Word x, y;
    memcpy(&x, &a, sizeof a);
    memcpy(&y, &b, sizeof b);
    x = x + y;
    memcpy(&a, &x, sizeof a);
    return a;
}

template <class Element> DEVICE uint4 add_vecs(uint4 a, uint4 b) {
    return {add_word<Element>(a.x, b.x), add_word<Element>(a.y, b.y), add_word<Element>(a.z, b.z),
            add_word<Element>(a.w, b.w)};
}

template <class Element> struct Floats {
    static constexpr uint32_t COUNT = VEC_BYTES / sizeof(Element);
    float values[COUNT];

    DEVICE static Floats of(uint4 vec) {
        Element elements[COUNT];
        Floats floats;
        memcpy(elements, &vec, VEC_BYTES);
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            floats.values[i] = float(elements[i]);
        return floats;
    }

    // Adding to it changes no value, not even the sign of a zero.
    DEVICE static Floats nothing() {
        Floats floats;
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            floats.values[i] = -0.0F;
        return floats;
    }

    DEVICE Floats times(float factor) const {
        Floats product;
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            product.values[i] = values[i] * factor;
        return product;
    }

    DEVICE Floats plus(uint4 vec) const {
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
