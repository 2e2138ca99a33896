// What the warps of a small kernel's block share.
#pragma once

#include "exec/cuda/common.cuh"
#include "exec/cuda/small_kernel.h"

DEVICE uint32_t chunk_start(const small_program &small, uint32_t share) {
    return small.chunks[share] * small.chunk_bytes;
}

DEVICE uint32_t chunk_bytes(const small_program &small, uint32_t bytes, uint32_t start) {
    return min(max(bytes, start) - start, small.chunk_bytes);
}

DEVICE bool is_outgoing(const small_end &end) {
    return end.role < SMALL_RECEIVES;
}

// What the sync warp keeps for itself and tells the copy threads.
struct alignas(VEC_BYTES) SmallBoard {
    // The two halves of the headers that are due. The first is the same for all the ends.
    uint4 stamped, tails[SMALL_ENDS_MAX];
    small_end ends[SMALL_ENDS_MAX];
    uint8_t *data[SMALL_ENDS_MAX];         // of the share at hand, by end
    uint8_t next_steps[KERNEL_BLOCKS_MAX]; // by share; 0 for one that has not begun
    uint32_t share, collectives;
};

DEVICE uint32_t next_step(const small_program &small, const SmallBoard &board, uint32_t share) {
    return max(uint32_t{small.first_steps[share]}, uint32_t{board.next_steps[share]});
}
