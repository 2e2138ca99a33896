/* What the files of this folder call in each other. */
#pragma once

#include "base/cause.h"
#include "comm/comm.h"
#include "comm/state.h"
#include "telemetry/telemetry.h"

#define COMM_MAGIC 0x6d6d6f6364617262U

enum { COMM_SECRET_BYTES = 32, COMM_OOB_TAGGED_MAX = 400, COMM_NOTICE_MAX = 384 };

/* How long a call waits before it is looked into. */
#define COMM_STALL (200 * MILLISECOND)

/* What a trial of packing found. All zero before the first. */
struct comm_pack_verdict {
    uint16_t path_kind; /* stands for the transport and nominal speed of its fastest path */
    uint8_t blocks_max; /* the least that any of its ranks was allowed */
    uint8_t blocks[EXEC_PACK_SIZES];
};

struct comm {
    _Atomic uint64_t magic;         /* tells a communicator from a stray pointer */
    _Atomic(enum comm_state) state; /* only comm_state_apply changes it */
    uint32_t size, rank;
    struct exec_device *device;
    struct exec *exec;
    struct link_group *links; /* other threads may read it once the state has left CONNECTING */
    struct plan_topology *topology;
    struct link_block **selftest_blocks;
    struct link_block *trial_block, *trial_buffers;
    struct comm_pack_verdict untried; /* that init must find the blocks for; or all zero */
    bool quantises;                   /* its large sums */

    struct comm_config config;
    uint8_t secret[COMM_SECRET_BYTES]; /* all its ranks have it, and nobody else */
    struct comm_inbox *inbox;
    struct comm_watchdog *watchdog;

    /* The first failure, which lasts. The watchdog writes `why`, and then `error`. */
    _Atomic(result) error;
    char why[BASE_MESSAGE_MAX];

    /* A rank that is lost while no call runs fails nothing, and is an asynchronous error until the
     * next call. The watchdog then sets the second to the first and one; otherwise it is 0. */
    atomic_uint calls;
    _Atomic uint64_t calls_at_loss;

    _Atomic uint64_t notice_hash; /* of the notice that its peers have; or 0 */

    atomic_uint pending;         /* inits, splits and the like that run in the background */
    _Atomic(result) async_error; /* how the latest of those failed */
    atomic_uint callers;     /* calls in progress or in open groups, which an abort must outlast */
    atomic_bool cancel_join; /* the links poll this while they connect, and an abort sets it */
    struct comm *next;       /* among those that are destroyed, and not yet freed */
    struct comm *next_registered;            /* in exit.c's list */
    struct comm_init_job *_Atomic init_jobs; /* of its children, while they connect */

    /* The rest belongs to the thread that uses the communicator. */
    bool has_rooted_calls; /* since the last audit */
    bool reports_suspended;

    /* NCCL tells the other members of an id when it makes one. So no member has to pass it to
     * ncclCommGrow, and under PyTorch none does. */
    struct bootstrap_id grow_id;
    bool has_grow_id;

    /* Kept from call to call for their memory. */
    struct plan_schedule schedule;
    struct exec_request *requests;
    uint32_t request_count, request_capacity;

    struct exec_arithmetic *scaled_sums; /* one whose `scales` is false is free */
    uint32_t scaled_sum_count, scaled_sum_capacity;
};

static inline bool comm_is_stopped(const struct comm *comm) {
    return comm_state_is_stopped(comm->state);
}

static inline bool comm_is_destroyed(const struct comm *comm) {
    return comm->state == COMM_DESTROYED;
}

/* Tells a communicator's children apart, alike on all ranks. A series is all its splits, all its
 * grows, or all its shrinks to one set of survivors. */
struct comm_ticket {
    uint64_t series, number;
};

/* Of one rank's part, where the buffer has a part for each. */
static inline uint64_t comm_call_bytes(const struct comm_call *call) {
    return call->count * exec_type_size(call->arithmetic.type);
}

enum { COMM_SPLITS, COMM_GROWS }; /* a series of shrinks is a hash of their survivors */

/* For the thread that uses the communicator. */
static inline void comm_count_call(struct comm *comm) {
    uint32_t calls = atomic_load_explicit(&comm->calls, memory_order_relaxed);
    atomic_store_explicit(&comm->calls, calls + 1, memory_order_relaxed);
}

/* The making of one communicator, from the call that asks for it until it is ready or has failed.
 */
struct comm_init_job {
    struct comm_init_job *next;
    /* On the caller's thread, in the order of the calls, unless the call is refused. Or NULL. */
    result (*begin)(struct comm_init_job *job);
    result (*run)(struct comm_init_job *job);
    struct comm_target target;
    struct comm *comm;   /* a split makes it in `run` */
    struct comm *parent; /* or NULL */
    bool blocking, is_split, has_id;
    struct bootstrap_id id;
    int32_t color, key;
    pthread_t thread;
    bool threaded;
    struct base_cause error; /* of this job itself */

    /* The rest is for one that has a parent. */
    const char *function; /* the entry point, for messages */
    struct comm_ticket ticket;
    struct comm_init_job *next_listening; /* in the parent's inbox */
    bool begun, peers_told;
    uint64_t passed_on; /* a hash of the notice that a grow's newcomers were last given */
    struct comm_init_job *_Atomic next_connecting;
    atomic_bool cancelled;
    char left_out[COMM_NOTICE_MAX / 4]; /* by a shrink: its ranks, in words */
    char difference[COMM_NOTICE_MAX];   /* from a partner's shrink; under the inbox's lock */
    /* The rank where it failed first, and why. */
    char first_failure[COMM_OOB_TAGGED_MAX - sizeof(uint16_t)];
    /* The parent's ranks that it needs, this one among them. In the end, in the child's order. */
    uint32_t partner_count, partners[];
};

/* init_job.c */
result comm_init_job_make(const struct comm_target *target, struct comm *parent,
                          struct comm_init_job **job);
/* Takes the init job over, and runs it now or at the end of the group. With a `size`, it first
 * makes the communicator and sets the handle. */
result comm_init_job_submit(struct comm_init_job *job, struct exec_device *device, uint32_t size,
                            uint32_t rank);
/* These two end a list of jobs, and free it. The first runs them in parallel. */
result comm_init_jobs_run(struct comm_init_job *list);
void comm_init_jobs_drop(struct comm_init_job *list, const char *cause);
/* Runs a function on a thread that nobody joins. */
result comm_detach(void *(*run)(void *), void *argument);
/* Around work in the background, of which comm_async_error gives the outcome. */
void comm_pending_begin(struct comm *comm);
void comm_pending_end(struct comm *comm, result outcome);

/* create.c. If comm_make fails after it has set `made`, that must be released. */
result comm_make(struct exec_device *device, uint32_t size, uint32_t rank,
                 const struct comm_config *config, struct comm **made);
/* The two ways to connect an init job's communicator: by its id, or through its parent. */
result comm_join(struct comm_init_job *job);
result comm_derive(struct comm_init_job *job);

/* init_cancel.c */
/* Tells the partners that this rank has failed, unless they have been told or never knew of it. */
void comm_init_cancel(struct comm_init_job *job, const char *cause);
/* Calls `connect`, and meanwhile sets `cancelled` if a partner cancels or the caller aborts. */
result comm_init_job_connect(struct comm_init_job *job, result (*connect)(struct comm_init_job *));
/* From the parent's watchdog. */
void comm_init_jobs_poll(struct comm *parent);

/* group.c. Returns false, and leaves `job` to the caller, outside a group. */
bool comm_group_defer(struct comm_init_job *job);

/* oob.c: out-of-band messages, which travel beside the slots. This is a message's first byte. */
enum comm_oob_kind {
    COMM_OOB_TAGGED,
    COMM_OOB_DESTROYED,
    COMM_OOB_CALL_LOG,
    COMM_OOB_MISMATCH, /* fails every rank */
    COMM_OOB_BLAME,    /* the sender has failed, and this describes the rank that it needed */
    COMM_OOB_NOTICE,
    COMM_OOB_SHRINKS_DIFFER, /* ends the two shrinks that have these tickets */
};
/* What a tagged message says of the job that has its ticket. */
enum comm_oob_tag { COMM_TAG_BEGUN, COMM_TAG_CANCELLED };
struct comm_inbox *comm_inbox_make(uint32_t size);
void comm_inbox_free(struct comm_inbox *inbox);
/* The first gives the job the next ticket of a series. From the second on, the messages with that
 * ticket are dropped, so that a job which has failed leaves none in its parent. */
result comm_inbox_listen(struct comm_init_job *job, uint64_t series);
void comm_inbox_forget(struct comm_init_job *job);
void comm_oob_receive(void *context, uint32_t peer, struct reader *message);
void comm_oob_broadcast_locked(struct comm *comm, const struct writer *message);
/* Whether the peer has destroyed its communicator; and that, or its process is lost. */
bool comm_peer_has_destroyed(const struct comm *comm, uint32_t peer);
bool comm_peer_is_gone_locked(struct comm *comm, uint32_t peer);
/* Sends to each of the job's partners. The message waits in the inbox until it is asked for. */
void comm_oob_tagged_send(struct comm_init_job *job, enum comm_oob_tag tag, const void *bytes,
                          size_t size);
void comm_oob_tagged_send_locked(struct comm_init_job *job, enum comm_oob_tag tag,
                                 const void *bytes, size_t size);
/* Whether it has come. With `bytes`, it is taken. */
bool comm_oob_tagged_find(const struct comm_init_job *job, enum comm_oob_tag tag, uint32_t from,
                          void *bytes, size_t size);
/* Waits for a partner's COMM_TAG_BEGUN. Take them in the order of the ranks. */
result comm_oob_tagged_take(struct comm_init_job *job, uint32_t from, void *bytes, size_t size);

/* launch.c. The calls may be for any communicators. */
result comm_launch(const struct comm_call *calls, uint32_t count);
/* For calls whose buffers are apart, or in NCCL's in-place forms. */
result comm_launch_apart(const struct comm_call *calls, uint32_t count);
/* comm_drop_call for each, with the failure that has just been returned. */
void comm_drop_calls(const struct comm_call *calls, uint32_t count, result error);
struct plan_buffers comm_call_buffers(const struct comm_call *call);
bool comm_call_is_in_place(const struct comm_call *call);
/* In microseconds, by the planner's model. */
double comm_predict(const struct comm_call *calls, uint32_t count);

/* overlap.c. For calls whose buffers may overlap in any way. */
result comm_launch_overlapping(const struct comm_call *calls, uint32_t count);

/* notice.c. `to` has an entry for each rank, or is NULL for all. */
void comm_notice_send(struct comm *comm, const bool *to, const char *text);
static inline void comm_notice_withdraw(struct comm *comm) {
    if (comm->notice_hash)
        comm_notice_send(comm, NULL, "");
}
void comm_notice_receive(struct comm *comm, uint32_t rank, struct reader *message);
/* An empty text withdraws the rank's notice. */
void comm_notice_keep_locked(struct comm *comm, uint32_t rank, const char *text);
void comm_notice_append_locked(const struct comm *comm, uint32_t rank, char *text, size_t size);
/* For a rank that waits. It warns once of each notice. */
void comm_notices_warn_locked(struct comm *comm);
/* The same for an init job. A grow's newcomers are also given the awaited rank's notice. */
void comm_notices_pass_on(struct comm_init_job *job, uint32_t awaited);
void comm_notices_free(struct comm *comm);

/* telemetry.c */
/* For one that has been stopped. It leaves `braid top` a moment later. */
void comm_telemetry_end_locked(const struct comm *comm);
/* Before and after the calls run. It does nothing for those on a GPU. */
void comm_clock_host_calls(const struct comm_call *calls, uint32_t count, bool running);
void comm_span_begin(const struct comm_call *calls, uint32_t count, struct telemetry_span *span);

/* signature.c */
struct link_signature comm_signature_of(const struct comm_call *call);
void comm_signature_describe(struct link_signature signature, char *text, size_t size);
/* Whether no rank can finish the call before all have started it. */
bool comm_signature_needs_all(struct link_signature signature);

/* watchdog.c. The caller frees what the first gives. */
struct comm_watchdog *comm_watchdog_make(uint32_t size);
bool comm_watchdog_tick(void *context);
bool comm_watchdog_is_idle(void *context);
/* Any thread. A shrink has left that rank out. */
void comm_watchdog_exclude(struct comm *comm, uint32_t rank);

/* call_log.c */
void comm_call_log_receive(struct comm *comm, uint32_t rank, struct reader *message);
/* Any thread. Sends the peers this rank's last collectives, since it will answer no more. */
void comm_call_log_close(struct comm *comm);
/* For a communicator that is idle. Fails if its calls differ from those that the others have made
 * so far. It waits for no rank's calls, and only briefly for a rank that is silent. */
result comm_call_log_audit(struct comm *comm);

/* fault.c */
void comm_receive_failure(struct comm *comm, uint32_t peer, enum comm_oob_kind kind,
                          struct reader *message);
/* How a program that has run in host memory has ended. */
result comm_outcome(struct comm *comm);
/* Fails the communicator for a valid call that could not be run. Otherwise the peers would wait
 * for that call, or match it with the next one. */
void comm_drop_call(struct comm *comm, const struct base_cause *cause);

/* query.c. Fails, with the cause, if the communicator can no longer be used. */
result comm_check(const struct comm *comm);
uint64_t comm_hash_bytes(const void *bytes, size_t size);

/* packing.c */
enum comm_pack { COMM_PACK_AUTO, COMM_PACK_LOSSLESS, COMM_PACK_8BIT, COMM_PACK_OFF };
/* Any thread. */
struct comm_pack_verdict comm_pack_verdict_latest(void);
/* Before the self-test, and after it. */
void comm_packing_agree(struct comm *comm);
result comm_packing_try(struct comm *comm);
bool comm_call_wants_quantising(const struct comm_call *call);

/* pack_trial.c. All the ranks call it, and get the same `blocks` for struct exec_packing. */
result comm_pack_trial(struct comm *comm, uint8_t blocks[EXEC_PACK_SIZES]);
/* `times` are those of a plain call, and of packing on 2, 4, 8 and 16 blocks. 0 is plain. */
enum { COMM_PACK_CHOICES = 5 };
uint8_t comm_pack_choose(const int64_t times[COMM_PACK_CHOICES], bool is_long);
/* Whether a path is probed once more before the trial, after probes that took those times. */
bool comm_pack_probes_again(const int64_t *times, uint32_t count);

/* rank_config.c */
struct comm_rank_config {
    bool deterministic, has_gpu;
    enum comm_pack pack;
    uint8_t blocks_max;
    struct comm_pack_verdict verdict;
    uint64_t leaf;
};
void comm_rank_config_write(const struct comm *comm, uint8_t bytes[LINK_RANK_CONFIG_BYTES]);
struct comm_rank_config comm_rank_config_of(const struct comm *comm, uint32_t rank);
result comm_check_rank_configs(struct comm *comm);

/* topology.c */
result comm_make_topology(struct comm *comm);

/* selftest.c */
result comm_selftest(struct comm *comm);
void comm_selftest_free(struct comm *comm);

/* exit.c. Between these two, an exit waits for the communicator's kernels. */
void comm_exit_register(struct comm *comm);
void comm_exit_unregister(struct comm *comm);

/* destroy.c */
/* Waits until the executor is idle or overdue, or the communicator has failed. */
result comm_await(struct comm *comm);
/* Applies an event that stops the communicator. If it was not stopped already, this leaves the
 * peers with `reason` and releases the kernels. False if the state refuses the event. */
bool comm_stop(struct comm *comm, enum comm_event event, const char *reason);
/* Destroys it, with no wait for its calls. */
void comm_release(struct comm *comm, const char *reason);
/* Frees the destroyed communicators that nothing uses any more. */
void comm_reap(void);
/* Sets a handle unless the communicator has been destroyed: the handle's storage may be gone too.
 */
bool comm_hand_over(struct comm *parent, struct comm **handle, struct comm *child);
