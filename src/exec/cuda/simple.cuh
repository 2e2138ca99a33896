// A simple task has whole aligned vectors, and is a copy or a sum of floats, scaled or not. Nearly
// all a model's bytes are in such tasks. Their loops decide nothing for each vector, and so need a
// third of the multiprocessors that combine.cuh's would.
#pragma once

#include "exec/cuda/floats.cuh"
#include "exec/cuda/work.cuh"

// A thread has eight loads in flight: some rows of each of `AT_ONCE` sources.
template <class Element, uint32_t AT_ONCE> struct SimpleTask {
    static constexpr uint32_t ROWS = 8 / AT_ONCE;

    const Work &work;
    const uint32_t bytes = work.bytes, sources = work.sources;

    template <class Function> DEVICE void each_row(uint32_t at, Function function) const {
#pragma unroll
        for (uint32_t row = 0; row < ROWS; row++)
            if (at + row * STRIDE < bytes)
                function(row);
    }

    DEVICE void load(uint32_t source, uint32_t at, uint4 (&vecs)[ROWS]) const {
        const uint8_t *from = work.data[source] + at;
        each_row(at, [&](uint32_t row) { vecs[row] = load_coherent(from + row * STRIDE); });
    }

    DEVICE void scale(uint32_t source, uint4 (&vecs)[ROWS]) const {
        if (!(work.scaled >> source & 1))
            return;
        const exec_arithmetic &arithmetic = *work.arithmetic;
        const void *at = arithmetic.scale_at ? arithmetic.scale_at : &arithmetic.scale;
        const float factor = float(*static_cast<const Element *>(at));
#pragma unroll
        for (uint32_t row = 0; row < ROWS; row++)
            vecs[row] = Floats<Element>::of(vecs[row]).times(factor).rounded();
    }

    DEVICE void store(uint32_t at, const uint4 (&vecs)[ROWS]) const {
#pragma unroll 1
        for (uint32_t end = sources; end < sources + work.destinations; end++) {
            uint8_t *to = work.data[end] + at;
            each_row(at, [&](uint32_t row) {
                __stwb(reinterpret_cast<uint4 *>(to + row * STRIDE), vecs[row]);
            });
        }
    }

    // Exactly `AT_ONCE` sources, which is one or two.
    DEVICE void run_few(uint32_t at) const {
        uint4 vecs[AT_ONCE][ROWS] = {};
#pragma unroll
        for (uint32_t source = 0; source < AT_ONCE; source++)
            load(source, at, vecs[source]);
#pragma unroll
        for (uint32_t source = 0; source < AT_ONCE; source++)
            scale(source, vecs[source]);
        if constexpr (AT_ONCE == 2) {
#pragma unroll
            for (uint32_t row = 0; row < ROWS; row++)
                vecs[0][row] = add_vecs<Element>(vecs[0][row], vecs[1][row]);
        }
        store(at, vecs[0]);
    }

    DEVICE void run_many(uint32_t at) const {
        Floats<Element> totals[ROWS];
#pragma unroll
        for (uint32_t row = 0; row < ROWS; row++)
            totals[row] = Floats<Element>::nothing();
#pragma unroll 1
        for (uint32_t first = 0; first < sources; first += AT_ONCE) {
            uint4 vecs[AT_ONCE][ROWS] = {};
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++)
                if (first + i < sources)
                    load(first + i, at, vecs[i]);
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++) {
                if (first + i >= sources)
                    break;
                scale(first + i, vecs[i]);
#pragma unroll
                for (uint32_t row = 0; row < ROWS; row++)
                    totals[row] = totals[row].plus(vecs[i][row]);
            }
        }
        uint4 sums[ROWS];
#pragma unroll
        for (uint32_t row = 0; row < ROWS; row++)
            sums[row] = totals[row].rounded();
        store(at, sums);
    }

    DEVICE void run(uint32_t copy_thread) const {
#pragma unroll 1
        for (uint32_t at = copy_thread * VEC_BYTES; at < bytes; at += ROWS * STRIDE) {
            if constexpr (AT_ONCE <= 2)
                run_few(at);
            else
                run_many(at);
        }
    }
};

template <class Element> DEVICE void combine_simple_as(const Work &work, uint32_t copy_thread) {
    if (work.sources == 1)
        SimpleTask<Element, 1>{work}.run(copy_thread);
    else if (work.sources == 2)
        SimpleTask<Element, 2>{work}.run(copy_thread);
    else
        SimpleTask<Element, 4>{work}.run(copy_thread);
}

// A copy of any other type passes as fp32.
DEVICE void combine_simple(const Work &work, uint32_t copy_thread) {
    if (work.type == EXEC_BFLOAT16)
        combine_simple_as<__nv_bfloat16>(work, copy_thread);
    else if (work.type == EXEC_FLOAT16)
        combine_simple_as<__half>(work, copy_thread);
    else
        combine_simple_as<float>(work, copy_thread);
}
