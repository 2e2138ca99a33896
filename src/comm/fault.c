/* From what an executor has recorded, or a peer has said, to an error that a user can act on. */
#include "comm/watchdog.h"

#include <inttypes.h>

static void tell_all(struct comm *comm, enum comm_oob_kind kind, const char *text) {
    uint8_t bytes[8 + BASE_MESSAGE_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    put_u8(&message, (uint8_t)kind);
    put_text(&message, text);
    comm_oob_broadcast_locked(comm, &message);
}

static void fail(struct comm *comm, result error, const char *why) {
    char held[BASE_TEXT_MAX] = "";
    if (comm->device->is_asynchronous)
        base_format(held, sizeof held,
                    ". Its stream is held until the communicator is aborted, revoked or shrunk");
    if (comm->device->is_asynchronous && comm->watchdog->ends_process)
        base_append(held, sizeof held, "; after %" PRId64 " s of that, the process ends",
                    comm->watchdog->patience / SECOND);
    base_format(comm->why, sizeof comm->why, "%s%s%s", comm->config.name,
                comm->config.name[0] ? ": " : "", why);
    base_error("%s%s", comm->why, held);
    comm_publish_failure(comm);
    comm->error = error;
    link_group_leave_locked(comm->links, why);
    /* An executor that waits, now or later, gives up. */
    for (uint32_t peer = 0; peer < comm->size; peer++)
        word_publish(&exec_gone(comm->exec->status)[peer], 1);
}

/* A rank that has left may have done so because another was lost. The user wants that one. */
static void find_cause(struct comm *comm, uint32_t peer, char *cause, size_t size) {
    if (comm->watchdog->peers[peer].blames) {
        base_format(cause, size, "%s", comm->watchdog->cause);
        return;
    }
    link_group_explain_locked(comm->links, peer, cause, size);
    comm_notice_append_locked(comm, peer, cause, size);
    if (!comm_peer_has_destroyed(comm, peer))
        return;
    for (uint32_t other = 0; other < comm->size; other++) {
        if (!comm_peer_has_destroyed(comm, other) &&
            link_group_has_lost_locked(comm->links, other)) {
            base_append(cause, size, "; also lost is ");
            link_group_explain_locked(comm->links, other, cause + strlen(cause),
                                      size - strlen(cause));
            return;
        }
    }
}

void comm_fail_for_missing_peer(struct comm *comm, uint32_t peer, struct link_signature signature) {
    char call[BASE_TEXT_MAX];
    char cause[BASE_MESSAGE_MAX / 2];
    char why[BASE_MESSAGE_MAX];
    comm_signature_describe(signature, call, sizeof call);
    find_cause(comm, peer, cause, sizeof cause);
    base_format(why, sizeof why, "rank %u: %s needs %s", comm->rank, call, cause);
    if (comm->watchdog->peers[peer].blames)
        base_append(why, sizeof why, " (by way of rank %u)", peer);
    tell_all(comm, COMM_OOB_BLAME, cause);
    fail(comm, ERR_REMOTE, why);
}

void comm_receive_failure(struct comm *comm, uint32_t peer, enum comm_oob_kind kind,
                          struct reader *message) {
    struct comm_watchdog *watchdog = comm->watchdog;
    char text[sizeof watchdog->cause];
    get_text(message, text, sizeof text);
    if (kind == COMM_OOB_MISMATCH) {
        comm_mismatch_record(comm, text, true);
        return;
    }
    watchdog->peers[peer].blames = true;
    if (!watchdog->cause[0])
        memcpy(watchdog->cause, text, sizeof text);
}

/* The slot may be left over from an earlier collective, in which this rank only sent. So the
 * call logs are asked where the two ranks first differed. */
static void record_wrong_slot(struct comm *comm, const struct exec_fault *fault) {
    char text[BASE_MESSAGE_MAX / 2] = "the ranks' calls differ";
    bool searches = !(fault->own.words[1] & EXEC_SIGNATURE_MESSAGE) && comm_call_log_count(comm) &&
                    !comm_peer_is_gone_locked(comm, fault->peer);
    comm_mismatch_describe(comm, fault->peer, fault->own, fault->other, text, sizeof text);
    comm_mismatch_record(comm, text, !searches);
    if (searches)
        comm_call_log_report(comm, fault->peer, ++comm->watchdog->round);
}

static void explain_fault(struct comm *comm, const struct exec_fault *fault) {
    char call[BASE_TEXT_MAX];
    char peer[BASE_MESSAGE_MAX / 2];
    char why[BASE_MESSAGE_MAX];
    comm_signature_describe(fault->own, call, sizeof call);
    if (fault->kind == EXEC_PEER_GONE) {
        comm_fail_for_missing_peer(comm, fault->peer, fault->own);
    } else if (fault->kind == EXEC_MISMATCH) {
        record_wrong_slot(comm, fault);
    } else if (fault->kind == EXEC_OVERLAPPED) {
        base_format(why, sizeof why,
                    "rank %u: %s began while another call of its communicator was running; launch "
                    "a communicator's graphs and calls from one thread at a time",
                    comm->rank, call);
        fail(comm, ERR_USAGE, why);
    } else {
        link_group_explain_locked(comm->links, fault->peer, peer, sizeof peer);
        base_format(why, sizeof why, "rank %u: in %s, a damaged or misplaced slot came from %s",
                    comm->rank, call, peer);
        fail(comm, ERR_INTERNAL, why);
    }
}

void comm_check_faults(struct comm *comm, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    const struct exec_fault *fault = &comm->exec->status->fault;
    if (watchdog->dropped) {
        fail(comm, watchdog->dropped, watchdog->dropped_why);
        return;
    }
    if (word_observe(&fault->kind) && !watchdog->mismatch[0]) {
        comm_call_log_catch_up(comm);
        if (!watchdog->mismatch[0])
            explain_fault(comm, fault);
    }
    if (!watchdog->mismatch[0] || now < watchdog->mismatch_at)
        return;
    /* Every rank passes it on, so that none hears first that this one has left. */
    tell_all(comm, COMM_OOB_MISMATCH, watchdog->mismatch);
    fail(comm, ERR_USAGE, watchdog->mismatch);
}

static void await_failure(struct comm *comm) {
    link_group_wake(comm->links);
    while (!comm->error && !comm_is_stopped(comm))
        if (!link_drive())
            base_sleep(100 * MICROSECOND);
}

void comm_drop_call(struct comm *comm, const struct base_cause *cause) {
    if (comm->watchdog->dropped)
        return;
    base_format(comm->watchdog->dropped_why, sizeof comm->watchdog->dropped_why,
                "rank %u could not run a call: %s", comm->rank, cause->text);
    comm->watchdog->dropped = cause->code;
    await_failure(comm);
}

result comm_outcome(struct comm *comm) {
    /* The watchdog turns a fault into an error at its next tick, or once the peer has answered. */
    if (word_observe(&comm->exec->status->fault.kind))
        await_failure(comm);
    return comm->error ? comm->error : comm_check(comm);
}
