// What the warps of a small kernel's block share.
#pragma once

#include "exec/cuda/common.cuh"
#include "exec/cuda/small_kernel.h"

DEVICE uint32_t chunk_start(const small_share &share) {
    return uint32_t{share.chunk} * share.chunk_bytes;
}

// Of something that is `bytes` long, those in the chunk that begins at `start`.
DEVICE uint32_t bytes_in_chunk(uint32_t bytes, uint32_t start, uint32_t chunk_bytes) {
    return min(max(bytes, start) - start, chunk_bytes);
}

DEVICE bool is_outgoing(const small_end &end) {
    return end.role < SMALL_RECEIVES;
}

// What the sync warp keeps for itself and tells the copy threads.
struct alignas(VEC_BYTES) SmallBoard {
    // The two halves of the headers that are due. The first is the same for all the ends.
    uint4 stamped, tails[SMALL_CALL_ENDS_MAX];
    uint8_t *data[SMALL_CALL_ENDS_MAX];    // of the share at hand, by end
    uint8_t next_steps[KERNEL_BLOCKS_MAX]; // by share; 0 for one that has not begun
    uint32_t share, collectives;
};

DEVICE uint32_t next_step(const small_program &small, const SmallBoard &board, uint32_t share) {
    return max(uint32_t{small.shares[share].first_step}, uint32_t{board.next_steps[share]});
}
