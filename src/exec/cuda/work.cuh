// One task, as the sync warp describes it to the copy threads in shared memory.
#pragma once

#include "exec/cuda/common.cuh"

struct Work {
    uint8_t *data[2 * PLAN_FAN_MAX]; // the sources, then the destinations
    uint32_t slots, scaled;          // a bit for each of those
    uint32_t bytes, sources, destinations;
    uint32_t type, reduce_op, divisor; // the divisor is 0 unless this task applies it
    bool is_simple;                    // see simple.cuh
    const exec_arithmetic *arithmetic;
};

// From one of a copy thread's vectors to its next.
constexpr uint32_t STRIDE = KERNEL_COPY_THREADS * VEC_BYTES;
