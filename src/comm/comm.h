/* Communicators, groups and the order of calls. Arguments have been checked by now.
 *
 * One thread at a time uses a communicator, except that any may abort it or ask for its error. A
 * group belongs to the thread that opened it. */
#pragma once

#include "exec/exec.h"

/* The first values are those of ncclRedOp_t. */
enum comm_operator {
    COMM_AVERAGE = EXEC_REDUCE_OPS,
    COMM_SCALED_SUM,
    COMM_NORMED_SUM,
    COMM_OPERATORS
};

/* Only the files of this folder see its fields. */
struct comm;

struct comm_call {
    struct comm *comm;
    enum plan_operation operation;
    enum comm_operator reduction; /* 0 where the operation has none, as is `root` */
    uint32_t root;                /* or the peer */
    uint64_t count;
    const void *input;
    void *output;
    struct exec_arithmetic arithmetic;
    struct exec_norm norm; /* for COMM_NORMED_SUM */
    void *stream;
    void *event;              /* to record on the stream at the launch; or NULL */
    bool on_collective_rings; /* a self-test's message, on the rings of collectives */
    bool is_unlogged;         /* a collective of Braid's own, which like a message has no number */
};

/* What Braid keeps of an ncclConfig_t. */
struct comm_config {
    bool blocking;
    uint32_t blocks_max; /* of a kernel; or 0 */
    char name[64];
    struct link_network network;
};

/* ncclInProgress: the work goes on in the background, and comm_async_error tells how it ends. */
#define COMM_IN_PROGRESS ((result)(ERR_REMOTE + 1))

/* Where a new communicator goes. Inside a group or in the background, `*handle` is set at once,
 * except by a split. It becomes NULL if the making fails, unless that was in the background. */
struct comm_target {
    struct comm **handle;
    struct comm_config config;
};

/* All five may return COMM_IN_PROGRESS. */
result comm_create(const struct comm_target *target, const struct bootstrap_id *id, uint32_t size,
                   uint32_t rank, int ordinal);
/* A negative color makes no communicator. */
result comm_split(const struct comm_target *target, struct comm *parent, int32_t color,
                  int32_t key);
/* `excluded` has an entry for each of the parent's ranks. The parent is stopped first if `stop`
 * says so, or if it has failed. */
result comm_shrink(const struct comm_target *target, struct comm *parent, const bool *excluded,
                   bool stop);
/* For the parent's ranks. At least one passes the id.
 * Newcomers use comm_create. */
result comm_grow(const struct comm_target *target, struct comm *parent,
                 const struct bootstrap_id *id, uint32_t size);
/* Waits until all that was issued has run, and the peers have its data. */
result comm_finalize(struct comm *comm);

/* Makes an id, and keeps it for the communicator's next grow in place of any earlier one. */
result comm_grow_id_create(struct comm *comm, struct bootstrap_id *id);
/* The one that it keeps; or NULL. */
const struct bootstrap_id *comm_grow_id(const struct comm *comm);

/* Releases its kernels and takes no more calls. It can still make children. */
result comm_revoke(struct comm *comm);
/* These two end the communicator. Its memory follows once no kernel or graph can use it. */
result comm_destroy(struct comm *comm);
void comm_abort(struct comm *comm);

/* Any thread. False for a stray pointer, and once the communicator has been destroyed. */
bool comm_is_live(const struct comm *comm);
/* Any thread. What ncclCommGetAsyncError gives: a failure, or how work in the background stands. */
result comm_async_error(const struct comm *comm);
/* `function` is the entry point's name, for the message. The first fails until init has succeeded,
 * and while work runs in the background. */
result comm_check_ready(const struct comm *comm, const char *function);
result comm_check_not_finalized(const struct comm *comm, const char *function);

uint32_t comm_size(const struct comm *comm);
uint32_t comm_rank(const struct comm *comm);
int comm_device_ordinal(const struct comm *comm);
const struct comm_config *comm_config_of(const struct comm *comm);
/* The same on all its ranks. */
uint64_t comm_hash(const struct comm *comm);
/* What it holds of the memory that the executor reaches. */
uint64_t comm_bytes(const struct comm *comm);
/* The bytes that it has sent to other hosts, before packing and after. */
void comm_traffic(const struct comm *comm, uint64_t *payload, uint64_t *wire);
void comm_describe_paths(const struct comm *comm, uint32_t peer, char *text, size_t size);
/* Captured graphs hold the rings' addresses, so suspending frees nothing. It is only reported. */
void comm_set_suspended(struct comm *comm, bool suspended);
bool comm_is_suspended(const struct comm *comm);

result comm_submit(const struct comm_call *call);
/* Returns `error`, the failure of a call that was refused, and gives the peers its text. They may
 * be waiting for that call. */
result comm_tell_refusal(struct comm *comm, result error);

void comm_group_start(void);
/* With `microseconds`, it drops the group's work and only predicts the time. */
result comm_group_end(double *microseconds);
/* Returns `outcome`. A failure inside a group also fails the group. */
result comm_group_record(result outcome);

result comm_scaled_sum_create(struct comm *comm, const struct exec_arithmetic *arithmetic,
                              uint32_t *index);
/* These give NULL and false if there is none. */
const struct exec_arithmetic *comm_scaled_sum_find(const struct comm *comm, uint32_t index);
bool comm_scaled_sum_destroy(struct comm *comm, uint32_t index);
