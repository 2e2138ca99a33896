// What the warps of a small kernel's block share.
#pragma once

#include "exec/cuda/common.cuh"
#include "exec/cuda/small_kernel.h"

DEVICE uint32_t counter_of_ring(const small_program &small, uint32_t ring) {
    plan_port port{0, uint16_t(ring / 2), uint8_t(small.channel), uint8_t(ring % 2)};
    return exec_counter_of(&port);
}

DEVICE uint32_t chunk_start(const small_program &small, uint32_t share) {
    return small.chunks[share] * small.chunk_bytes;
}

DEVICE uint32_t chunk_bytes(const small_program &small, const small_step &step, uint32_t start) {
    return step.bytes > start ? min(step.bytes - start, small.chunk_bytes) : 0;
}

// What the sync warp keeps for itself and tells the copy threads.
struct SmallBoard {
    exec_end slots[SMALL_ENDS_MAX]; // of the share at hand, by end. A buffer has only `data`
    bool known_free[SMALL_ENDS_MAX];
    small_end ends[SMALL_ENDS_MAX];
    uint8_t next_steps[KERNEL_BLOCKS_MAX]; // by share
    uint32_t share, collectives;
    link_signature stamped;
};
