/* What the files that look for failures share. They run in the links' callbacks, so the links' lock
 * guards all of this, and none of them may block. */
#pragma once

#include "comm/private.h"
#include "exec/call_log.h"
#include "telemetry/telemetry.h"

/* One of a rank's collectives. They are numbered from 0, in the order that they start. */
struct comm_entry {
    uint64_t number, digest;
    struct link_signature signature;
    uint32_t program;
};

/* What a peer has reported. */
struct comm_peer {
    uint64_t count;           /* of the collectives that it has started */
    uint32_t round;           /* of our latest question that it has answered */
    bool has_entry;           /* which is yet to be compared */
    bool blames;              /* it has failed because another rank is missing */
    atomic_bool is_excluded;  /* by a shrink, so the application knows if it is lost */
    struct comm_entry latest; /* of its collectives */
    char *notice;             /* or NULL */
    bool is_notice_new;
};

struct comm_watchdog {
    int64_t patience, timeout;
    bool ends_process;
    bool has_new_notice; /* from any peer */

    /* The program that is running. */
    uint32_t started, round, gone_count;
    int64_t started_at, ask_at, warn_at;

    uint64_t gossiped; /* collectives that the neighbours have been told of */
    int64_t gossip_at, held_since;
    int64_t audit_ends; /* or 0 */

    /* waits.c's. */
    uint32_t calls, gone_when_idle;
    int64_t busy_at, looked_at, tested_for;

    /* What the caller's thread asks for, without the lock, and then waits for. */
    atomic_bool audit_wanted;               /* compare the call logs now */
    _Atomic(result) dropped;                /* a valid call could not be run */
    char dropped_why[BASE_MESSAGE_MAX / 2]; /* written before `dropped` */

    /* What `braid top` is shown. */
    struct telemetry_comm shown;
    uint32_t shown_started;
    int64_t sampled_at, host_time; /* the second is `host_clock`'s reading then */
    uint64_t latest_timing;
    _Atomic int64_t host_clock; /* see comm_clock_host_calls; the caller's thread writes it */

    /* Once calls are known to differ: the earliest difference found so far. */
    char mismatch[BASE_MESSAGE_MAX / 2];
    int64_t mismatch_at;              /* when to stop looking for an earlier one */
    char cause[BASE_MESSAGE_MAX / 2]; /* the missing rank, as the first such peer described it */
    struct comm_peer peers[];
};

/* call_log.c */
uint64_t comm_call_log_count(const struct comm *comm);
/* False if it has not started, or is no longer kept. */
bool comm_call_log_read(const struct comm *comm, uint64_t number, struct comm_entry *entry);
/* Sends this rank's latest collectives. With a `round`, the peer answers with its own. */
void comm_call_log_report(struct comm *comm, uint32_t peer, uint32_t round);
/* The same to every peer, in a new round. */
void comm_call_log_ask_all(struct comm *comm);
/* Compares what peers reported before this rank had got as far. */
void comm_call_log_catch_up(struct comm *comm);
/* Carries on the audit that comm_call_log_audit waits for. */
void comm_call_log_poll_audit(struct comm *comm, int64_t now);
/* With `final` false, the ranks get a moment to find an earlier difference. */
void comm_mismatch_record(struct comm *comm, const char *text, bool final);
void comm_mismatch_describe(const struct comm *comm, uint32_t peer, struct link_signature own,
                            struct link_signature other, char *text, size_t size);

/* waits.c */
/* `is_stalled` says that the running program has taken long. */
void comm_watch_waits(struct comm *comm, bool is_busy, bool is_stalled, int64_t now);
/* The executor records again those that last. */
void comm_forget_waits(struct comm *comm);
/* Whether a rank has gone since the latest look, so that the communicator may not sleep yet. */
bool comm_has_unseen_loss(const struct comm *comm);
bool comm_find_silent_rank(const struct comm *comm, uint32_t *silent);

/* telemetry.c */
void comm_telemetry(struct comm *comm, int64_t now);
void comm_publish_failure(struct comm *comm);

/* fault.c. Each fails the communicator, if there is cause. */
void comm_check_faults(struct comm *comm, int64_t now);
void comm_fail_for_missing_peer(struct comm *comm, uint32_t peer, struct link_signature signature);
