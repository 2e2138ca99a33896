/* The small kernels' argument: a program whose indexes the host has already resolved. On the GPU
 * that work would take a third of the call's time. It serves the calls of a decode step: a few
 * calls at most, small slots, one chunk for each block, aligned buffers, and at most sums of
 * floats. Both C and CUDA compile this. */
#pragma once

#include "exec/cuda/kernel.h"

enum {
    SMALL_CALLS_MAX = 4,
    SMALL_STEPS_MAX = 16,
    SMALL_ENDS_MAX = 48,
    SMALL_CALL_ENDS_MAX = KERNEL_WARP, /* a thread of the sync warp for each */
    SMALL_RINGS_MAX = KERNEL_WARP,
    /* With its two other warps, a block has 256 threads, and so fits beside a model's. */
    SMALL_COPY_THREADS = 192,
    /* Vectors that a copy thread stages in shared memory: a pass of rows, for every source. */
    SMALL_STAGED_MAX = 12,
    /* The bytes of a step that the link forwards. Beyond that, the GPU is faster than one core. */
    SMALL_FORWARDED_MAX = 8 << 10,
};

/* What an end is to its step. A destination's role is its slot's encoding. */
enum small_role {
    SMALL_SENDS = LINK_PLAIN,
    SMALL_SENDS_COPY = LINK_TO_COPY,
    SMALL_SENDS_SUM = LINK_TO_ADD,
    SMALL_RECEIVES,
    SMALL_AWAITS_LINK, /* to forward that slot */
    SMALL_BUFFER,
};

struct small_end {
    uint8_t *at;      /* chunk 0 in a buffer, or a ring */
    uint16_t counter; /* the ring's; 0 for a buffer */
    uint16_t first;   /* chunk 0's slot, counted from the ring's counter */
    uint16_t vecs;    /* in all a slot's chunks together */
    uint8_t role;
    uint8_t source; /* the end that the link is to copy or add */
};

/* Its ends are those that it only awaits, then its sources, and then its destinations. They are
 * numbered from the first of its call. */
struct small_step {
    uint32_t bytes;   /* that the copy threads move, in all its chunks together */
    uint32_t ends;    /* a bit for each */
    uint16_t slots;   /* a bit for each source that is a slot */
    uint16_t headers; /* likewise, and then for each destination */
    uint16_t chunk_bytes;
    uint8_t first_end, sources, destinations; /* from the first source */
    uint8_t first_of_call;                    /* of the program's ends */
    uint8_t last_touch;
    bool is_last;  /* of its share's */
    bool is_short; /* one source at most, or a slot and a buffer; and no norm */
    bool sends;
};

/* One chunk of some steps of a call. Each block has one. */
struct small_share {
    uint16_t chunk_bytes;
    uint8_t chunk, first_step;
    uint8_t call, earlier;        /* as in exec_call */
    uint8_t first_end, end_count; /* of its call */
};

struct small_ring {
    uint8_t end;   /* any of the program's that is on it */
    uint8_t slots; /* that the program takes of it */
};

struct small_program {
    uint8_t call_count, collectives, ring_count;
    uint8_t pass_rows; /* a row is a vector for each copy thread */
    struct link_signature signatures[SMALL_CALLS_MAX];
    struct small_share shares[KERNEL_BLOCKS_MAX];
    struct small_step steps[SMALL_STEPS_MAX];
    struct small_end ends[SMALL_ENDS_MAX];
    struct small_ring rings[SMALL_RINGS_MAX];
    /* Of a program with one call. */
    struct exec_norm norm;
    const uint8_t *output;
};

#ifndef __CUDACC__
struct small_needs {
    uint32_t blocks, copy_threads; /* for each block */
    uint32_t stage_bytes;
    enum exec_type type; /* of its sums and its norm */
};

/* False if the program is not of that form. */
bool small_program_make(const struct exec_program *program, uint32_t blocks_max,
                        struct small_program *small, struct small_needs *needs);
#endif
