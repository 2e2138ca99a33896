/* What the host and the kernels agree on. Both C and CUDA compile this. */
#pragma once

#include "exec/call_log.h"

enum {
    KERNEL_BLOCKS_MAX = 16,
    KERNEL_WARP = 32,
    KERNEL_COPY_THREADS = 512, /* threads that move data */
    /* The sync warp waits for slots and hands them on. The prefetch warp finds free slots early,
     * and may then be a second sync warp. */
    KERNEL_SYNC_WARPS = 2,
    KERNEL_HELPERS = 2 * KERNEL_WARP,
    KERNEL_THREADS = KERNEL_COPY_THREADS + KERNEL_HELPERS,
    /* A program that fits travels as an argument. Launching costs more the larger that is. */
    KERNEL_1K_BYTES = 960,
    KERNEL_4K_BYTES = 4032,
};

/* The first compute capability whose kernels can start before the previous one has ended. */
#define KERNEL_EARLY_START_FROM 90

/* The values of `owner` that are not a launch's token. */
enum { KERNEL_FREE, KERNEL_HALTED, KERNEL_DESTROYED, KERNEL_FIRST_TOKEN };

/* A communicator's state in device memory, zero at first. Its counters follow, and then for each a
 * u32: the first slot that is not known to be free. */
struct kernel_state {
    uint32_t owner;
    uint32_t warps_done; /* sync warps of the running kernel */
    uint32_t launches;
    uint32_t faulted;     /* whoever sets it may write the status's fault */
    uint32_t logged;      /* launches */
    uint32_t collectives; /* of all finished launches */
    struct exec_log_position log_position;
    uint32_t takers[KERNEL_BLOCKS_MAX]; /* like `owner`, for each share: see shares.cuh */
};

/* Every kernel's first argument. The second is the program, or where it is. */
struct kernel_launch {
    struct kernel_state *state;
    struct exec_status *status;
    uint8_t *scratch; /* the program's `scratch_slots` for each block */
    uint32_t scratch_slots;
    uint32_t shares;   /* of the program: one for each block, or for each of its sync warps */
    uint32_t token;    /* tells this launch's blocks from those of another */
    uint32_t counters; /* how many there are */
    uint32_t bytes;    /* of the program, or of the piece of it */
    bool captured;
    bool writes_to_peers; /* some rings are a peer's own memory */
};
