/* One collective call with its buffers, whose result is known exactly whatever the order of the
 * sums. Guard bytes round the buffers, and the input itself, must come through unchanged. */
#pragma once

#include "support/rank.h"

enum call_operation {
    ALL_REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    BROADCAST,
    REDUCE,
    ALL_TO_ALL,
    GATHER,
    SCATTER,
    SHIFT, /* each rank sends to the rank `root` further on, and receives likewise */
    CALL_OPERATIONS,
    /* The two ends of a transfer, which only they make. `root` is the other end. */
    SEND,
    RECEIVE,
};

/* As `op`: a PreMulSum, with a scale that differs between ranks. */
#define SCALED_SUM ncclNumOps

struct call {
    enum call_operation operation;
    ncclDataType_t type;
    ncclRedOp_t op;
    size_t count;
    int root;
    bool in_place;     /* where the operation has such a form */
    unsigned misalign; /* by this many elements and more, differently on each rank */
    /* If set, call_open takes `bytes` from here. On a GPU, freeing memory waits for all kernels. */
    uint8_t *lent;
    uint32_t seed; /* of the data */

    /* call_open sets the rest. */
    const struct rank *self;
    uint8_t *memory, *image; /* both buffers with their guards; and what that should hold */
    size_t bytes, input_at, output_at, input_count, output_count;
};

void call_open(struct call *call, const struct rank *self);
/* Gives it new data. All ranks fill a call equally often. */
void call_fill(struct call *call);
void call_issue(const struct call *call, cudaStream_t stream);
/* The same, for a call that may fail. */
ncclResult_t call_attempt(const struct call *call, cudaStream_t stream);
/* Waits for the rank's stream. */
void call_check(struct call *call);
void call_close(struct call *call);

/* All five in turn. */
void call_try(const struct rank *self, struct call call);
/* Every operation, in place and not, at sizes that reach each algorithm. */
void call_try_all(const struct rank *self);
