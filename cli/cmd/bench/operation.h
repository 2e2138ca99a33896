/* The operations: how each is called, and what it must give. A buffer is one share of `count`
 * elements, or a share for each rank. */
#pragma once

#include <stdint.h>

#include "cmd/bench/library.h"

struct operation_call {
    const uint8_t *send;
    uint8_t *receive;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root, rank, ranks;
    cudaStream_t stream;
};

/* Whose input a share of the output comes from. */
enum operation_source {
    SOURCE_ALL, /* every rank's, reduced */
    SOURCE_ROOT,
    SOURCE_EACH,     /* share N from rank N */
    SOURCE_PREVIOUS, /* the rank before, in a ring */
};

struct operation {
    const char *name;
    void (*issue)(const struct library *library, const struct operation_call *call);
    enum operation_source source;
    bool sends_shares; /* then rank N's output comes from share N of the inputs */
    bool only_to_root;
    bool skips_first_rank; /* which gets no output */
    bool has_in_place;
    /* The data crosses the busiest link this many times (ranks - 1) / ranks, or once if 0. */
    int passes;
};

/* The first rows of the table. */
enum {
    OPERATION_ALL_REDUCE,
    OPERATION_ALL_GATHER,
    OPERATION_REDUCE_SCATTER,
    OPERATION_BROADCAST,
    OPERATION_REDUCE,
};
enum { OPERATION_COUNT = 9 };
extern const struct operation operations[OPERATION_COUNT];

static inline bool operation_has_root(const struct operation *operation) {
    return operation->source == SOURCE_ROOT || operation->only_to_root;
}

static inline bool operation_has_shares(const struct operation *operation) {
    return operation->source == SOURCE_EACH || operation->sends_shares;
}
