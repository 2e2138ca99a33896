// The residual add and RMSNorm that may follow an all-reduce. The squares are summed in the order
// that struct exec_norm gives, so every kernel, and the host, gets the same bits.
//
// The add is part of a task's arithmetic, and leaves each vector's squares in shared memory. The
// scaling comes after the copy threads' second barrier with the sync warp, so that no slot waits
// for it.
#pragma once

#include "exec/cuda/floats.cuh"
#include "exec/cuda/work.cuh"

static_assert(EXEC_NORM_SEGMENT == KERNEL_WARP * VEC_BYTES, "a thread for each of a row's sums");

template <class Element> struct Norm {
    using Wide = Floats<Element>;

    // Adds a vector into the residual's, and returns the sum of its squares.
    DEVICE static float add(uint4 sum, uint4 &residual) {
        residual = Wide::of(sum).plus(residual).rounded();
        const Wide wide = Wide::of(residual);
        float squares = 0;
#pragma unroll
        for (float value : wide.values)
            squares += value * value;
        return squares;
    }

    // By all the copy threads, a warp for a row. Its factor replaces the squares of its first
    // vector.
    DEVICE static void make_factors(const exec_norm &norm, float *squares, uint32_t bytes) {
        const uint32_t copy_thread = threadIdx.x - KERNEL_WARP, lane = copy_thread % KERNEL_WARP;
        const uint32_t vecs = norm.row_bytes / VEC_BYTES;
        for (uint32_t first = copy_thread / KERNEL_WARP * vecs; first * VEC_BYTES < bytes;
             first += (blockDim.x - KERNEL_HELPERS) / KERNEL_WARP * vecs) {
            float sum = 0;
#pragma unroll 8
            for (uint32_t i = lane; i < vecs; i += KERNEL_WARP)
                sum += squares[first + i];
#pragma unroll
            for (uint32_t half = KERNEL_WARP / 2; half; half /= 2)
                sum += __shfl_xor_sync(WHOLE_WARP, sum, half);
            if (lane == 0)
                squares[first] = exec_norm_factor(&norm, sum, vecs * Wide::COUNT);
        }
        copy_sync_and(true);
    }

    DEVICE static uint4 scale(const uint4 &residual, const uint4 &weight, float factor) {
        Wide wide = Wide::of(residual);
        const Wide weights = Wide::of(weight);
#pragma unroll
        for (uint32_t i = 0; i < Wide::COUNT; i++)
            wide.values[i] = wide.values[i] * factor * weights.values[i];
        return wide.rounded();
    }
};

// Whole rows of a call's output, up to a bulk slot of them, for all of a block's copy threads.
struct Rows {
    static constexpr uint32_t AT_ONCE = 4; // vectors for each thread

    uint8_t *output; // or null, where a task has none
    exec_norm norm;  // with the residual of these rows
    uint32_t bytes, type;

    DEVICE static Rows of(const exec_task &task, uint8_t *output) {
        Rows rows{output, task.call->norm, task.bytes, task.call->arithmetic.type};
        if (output)
            rows.norm.residual += output - task.call->output;
        return rows;
    }

    template <class Function> DEVICE void with_type(Function function) const {
        if (type == EXEC_BFLOAT16)
            function(Norm<__nv_bfloat16>{});
        else if (type == EXEC_FLOAT16)
            function(Norm<__half>{});
        else
            function(Norm<float>{});
    }

    template <class Function> DEVICE void each(uint32_t first, Function function) const {
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++)
            if (first + i * STRIDE < bytes)
                function(i, first + i * STRIDE);
    }

    DEVICE static uint4 &vec_at(const uint8_t *start, uint32_t offset) {
        return *reinterpret_cast<uint4 *>(const_cast<uint8_t *>(start) + offset);
    }

    // Sums the sources into the residual, and into every destination but the output.
    template <class Norm>
    DEVICE void add(Norm, uint8_t *const *ends, uint32_t sources, uint32_t destinations,
                    float *squares, uint32_t copy_thread) const {
        for (uint32_t first = copy_thread * VEC_BYTES; first < bytes; first += AT_ONCE * STRIDE) {
            uint4 vecs[AT_ONCE]{}, olds[AT_ONCE]{};
            each(first, [&](uint32_t i, uint32_t at) { vecs[i] = load_coherent(ends[0] + at); });
            each(first, [&](uint32_t i, uint32_t at) { olds[i] = vec_at(norm.residual, at); });
            if (sources > 1) {
                typename Norm::Wide totals[AT_ONCE]{};
                each(first, [&](uint32_t i, uint32_t) { totals[i] = Norm::Wide::of(vecs[i]); });
#pragma unroll 1
                for (uint32_t end = 1; end < sources; end++) {
                    each(first,
                         [&](uint32_t i, uint32_t at) { vecs[i] = load_coherent(ends[end] + at); });
                    each(first, [&](uint32_t i, uint32_t) { totals[i] = totals[i].plus(vecs[i]); });
                }
                each(first, [&](uint32_t i, uint32_t) { vecs[i] = totals[i].rounded(); });
            }
#pragma unroll 1
            for (uint32_t end = sources; end < sources + destinations; end++)
                if (uint8_t *to = ends[end]; to != output)
                    each(first, [&](uint32_t i, uint32_t at) { __stwb(&vec_at(to, at), vecs[i]); });
            each(first, [&](uint32_t i, uint32_t at) {
                squares[at / VEC_BYTES] = Norm::add(vecs[i], olds[i]);
                vec_at(norm.residual, at) = olds[i];
            });
        }
    }

    template <class Norm> DEVICE void scale(Norm, float *squares, uint32_t copy_thread) const {
        Norm::make_factors(norm, squares, bytes);
        for (uint32_t first = copy_thread * VEC_BYTES; first < bytes; first += AT_ONCE * STRIDE) {
            uint4 vecs[AT_ONCE]{}, weights[AT_ONCE]{};
            float factors[AT_ONCE]{};
            each(first, [&](uint32_t i, uint32_t at) {
                vecs[i] = vec_at(norm.residual, at);
                weights[i] = vec_at(norm.weight, at % norm.row_bytes);
                factors[i] = squares[(at - at % norm.row_bytes) / VEC_BYTES];
            });
            each(first, [&](uint32_t i, uint32_t at) {
                vec_at(output, at) = Norm::scale(vecs[i], weights[i], factors[i]);
            });
        }
    }
};
