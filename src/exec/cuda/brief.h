/* A program in the form that a decode step's calls take, with all that the host can work out
 * already worked out: one call, small slots, one chunk for each block, aligned buffers, and at most
 * a sum of floats. A GPU thread is slow at following indexes, and here that is a third of the
 * call's time. Both C and CUDA compile this. */
#pragma once

#include "exec/cuda/kernel.h"

enum {
    BRIEF_STEPS_MAX = 16,
    BRIEF_ENDS_MAX = KERNEL_WARP,
    BRIEF_WAYS = KERNEL_WARP, /* twice a peer, plus one for sending */
    BRIEF_BUFFER = BRIEF_WAYS,
    BRIEF_PACKS = 2, /* for each mover */
};

struct brief_end {
    uint8_t *at;    /* chunk 0 in a buffer, or a ring */
    uint16_t way;   /* or BRIEF_BUFFER */
    uint16_t first; /* chunk 0's slot, counted from the way's counter */
    uint16_t slots; /* on a way's first end, all that the program takes of it; else 0 */
};

struct brief_step {
    uint32_t bytes; /* in all its chunks together */
    uint8_t first_end, sources, destinations;
    uint8_t is_last; /* of its block's */
    uint8_t last_touch;
};

struct brief {
    struct link_signature signature;
    struct exec_norm norm;
    const uint8_t *output;
    uint32_t chunk_bytes;
    uint16_t channel, end_count;
    uint8_t first_steps[KERNEL_BLOCKS_MAX], chunks[KERNEL_BLOCKS_MAX]; /* by block */
    struct brief_step steps[BRIEF_STEPS_MAX];
    struct brief_end ends[BRIEF_ENDS_MAX];
};

#ifndef __CUDACC__
struct brief_needs {
    uint32_t blocks, movers; /* for each block */
    bool sums;               /* so the call's type matters */
};

/* False if the program is not of that form. */
bool brief_make(const struct exec_program *program, uint32_t blocks_max, struct brief *brief,
                struct brief_needs *needs);
#endif
