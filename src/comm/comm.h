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
    bool on_collective_rings; /* for a message of init's self-test, which tests the rings that jobs
                               * use
                               */
};

/* What Braid keeps of an ncclConfig_t. */
struct comm_config {
    bool blocking;
    char name[64];
};

enum { COMM_SECRET_BYTES = 32 };

/* ncclInProgress: the work goes on in the background, and comm_state tells how it ends. */
#define COMM_IN_PROGRESS ((result)(ERR_REMOTE + 1))

struct comm {
    _Atomic uint64_t magic; /* tells a communicator from a stray pointer */
    uint32_t size, rank;
    struct exec_device *device;
    struct exec *exec;
    struct link_group *links;
    struct plan_topology *topology;
    struct link_block **selftest_blocks;

    struct comm_config config;
    uint8_t secret[COMM_SECRET_BYTES]; /* all its ranks have it, and nobody else */
    struct comm_inbox *inbox;
    struct comm_watchdog *watchdog;

    /* The first failure, which lasts. `why` is written before it. */
    _Atomic(result) error;
    char why[BASE_MESSAGE_MAX];
    atomic_bool joined;          /* `links` may be used */
    atomic_bool ready;           /* its init has succeeded */
    atomic_bool stopped;         /* by a revoke or a shrink */
    atomic_bool destroyed;       /* destroyed or aborted */
    atomic_uint pending;         /* inits, splits and the like that run in the background */
    _Atomic(result) async_error; /* how the latest of those failed */
    bool finalized, revoked, suspended;
    atomic_uint callers; /* calls in progress or in open groups, which an abort must outlast */
    struct comm *next;   /* among those that are retired */
    struct comm *next_registered;

    /* What the caller's thread asks of the watchdog, and then waits for. */
    bool has_rooted_calls;   /* since the last audit */
    atomic_bool auditing;    /* compare the call logs now */
    _Atomic(result) dropped; /* a call was sound, and could not be run */

    struct comm_init_job *_Atomic init_jobs; /* of its children, while they connect */

    /* What tells its children apart. */
    uint32_t split_count, grow_count, shrink_count, shrink_capacity;
    uint64_t *shrinks; /* a hash of each one's survivors */

    /* Kept from call to call for their memory. */
    struct plan_schedule schedule;
    struct exec_request *requests;
    uint32_t request_count, request_capacity;

    struct exec_arithmetic *scaled_sums; /* one whose `scales` is false is free */
    uint32_t scaled_sum_count, scaled_sum_capacity;
};

#define COMM_MAGIC 0x6d6d6f6364617262U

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
/* `excluded` has an entry for each of the parent's ranks. */
result comm_shrink(const struct comm_target *target, struct comm *parent, const bool *excluded);
/* For the parent's ranks, of which at least one has the id. Newcomers use comm_create. */
result comm_grow(const struct comm_target *target, struct comm *parent,
                 const struct bootstrap_id *id, uint32_t size);
/* Waits until all that was issued has run, and the peers have its data. */
result comm_finalize(struct comm *comm);

/* Releases its kernels and takes no more calls. It can still make children. */
void comm_stop(struct comm *comm, const char *reason);
/* These two give the communicator up. Its memory follows once no kernel or graph can use it. */
result comm_destroy(struct comm *comm);
void comm_abort(struct comm *comm);
/* Any thread. Cheap. */
result comm_error(struct comm *comm);
/* The same for ncclCommGetAsyncError, which also follows work in the background. */
result comm_state(struct comm *comm);
/* The same on all its ranks. */
uint64_t comm_hash(const struct comm *comm);
/* What it holds of the memory that the executor reaches. */
uint64_t comm_bytes(const struct comm *comm);

result comm_submit(const struct comm_call *call);

void comm_group_start(void);
/* With `microseconds`, the group's work is dropped, and that gets the time it was predicted to
 * take.
 */
result comm_group_end(double *microseconds);
/* Returns `outcome`. A failure inside a group also fails the group. */
result comm_group_record(result outcome);

result comm_scaled_sum_create(struct comm *comm, const struct exec_arithmetic *arithmetic,
                              uint32_t *index);
/* NULL if there is none. Clearing its `scales` destroys it. */
struct exec_arithmetic *comm_scaled_sum_find(struct comm *comm, uint32_t index);
