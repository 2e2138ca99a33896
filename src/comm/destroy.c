/* The end of a communicator. Destroy and abort return while graphs still hold it, so it is stopped
 * at once and freed by a later init, destroy or abort. */
#include "comm/private.h"

#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct comm *destroyed;
/* Apart from `lock`, which is held while CUDA is called. */
static pthread_mutex_t handle_lock = PTHREAD_MUTEX_INITIALIZER;

static void free_comm(struct comm *comm) {
    comm_exit_unregister(comm);
    if (comm->links)
        link_group_free(comm->links);
    if (comm->exec)
        exec_close(comm->exec);
    comm_selftest_free(comm);
    link_pool_give(comm->trial_block);
    link_pool_give(comm->trial_buffers);
    plan_topology_free(comm->topology);
    plan_schedule_free(&comm->schedule);
    comm_inbox_free(comm->inbox);
    comm_notices_free(comm);
    free(comm->watchdog);
    free(comm->requests);
    free(comm->scaled_sums);
    free(comm);
}

void comm_reap(void) {
    base_lock(&lock);
    for (struct comm **at = &destroyed; *at;) {
        struct comm *comm = *at;
        if (comm->callers || (comm->exec && !exec_is_released(comm->exec))) {
            at = &comm->next;
        } else {
            *at = comm->next;
            free_comm(comm);
        }
    }
    base_unlock(&lock);
}

bool comm_hand_over(struct comm *parent, struct comm **handle, struct comm *child) {
    base_lock(&handle_lock);
    bool wanted = !comm_is_destroyed(parent);
    /* PyTorch spins on the handle. */
    if (wanted)
        __atomic_store_n(handle, child, __ATOMIC_RELEASE);
    base_unlock(&handle_lock);
    return wanted;
}

/* In CONNECTING the init job owns `links`, and leaves by itself when it finds the state changed. */
static bool has_links(const struct comm *comm, enum comm_state state) {
    return state != COMM_CONNECTING && comm->links;
}

/* For the thread whose event has taken the communicator out of the state `before`. */
static void stop_work(struct comm *comm, enum comm_state before, const char *reason) {
    if (comm_state_is_stopped(before))
        return;
    /* The links first: the peers must get nothing that is published after the release. */
    if (has_links(comm, before)) {
        link_group_leave(comm->links, reason);
        link_lock();
        comm_telemetry_end_locked(comm);
        link_unlock();
    }
    if (comm->exec)
        exec_abort(comm->exec);
}

bool comm_stop(struct comm *comm, enum comm_event event, const char *reason) {
    enum comm_state before;
    if (!comm_state_apply(&comm->state, event, &before))
        return false;
    stop_work(comm, before, reason);
    return true;
}

/* For an event that the state has refused. */
static result fail_as_ended(const struct comm *comm, const char *function) {
    if (comm_is_destroyed(comm))
        return comm_check(comm);
    return FAIL(ERR_ARGUMENT, "%s: comm has been %s already", function,
                comm->state == COMM_REVOKED ? "revoked" : "finalized");
}

result comm_revoke(struct comm *comm) {
    result outcome = OK;
    comm->callers++;
    if (comm_stop(comm, COMM_ON_REVOKE, "it revoked its communicator"))
        comm->async_error = OK;
    else
        outcome = fail_as_ended(comm, "ncclCommRevoke");
    comm->callers--;
    return outcome;
}

/* The process may be about to exit, and under MPS a client that ends with work on the GPU can take
 * the others down. Released kernels leave at once, unless the application's own come first. */
static void await_released_kernels(struct comm *comm) {
    int64_t deadline = base_now() + 50 * MILLISECOND;
    bool idle;
    if (!comm->exec)
        return;
    while (exec_is_idle(comm->exec, &idle) == OK && !idle && base_now() < deadline)
        base_sleep(50 * MICROSECOND);
}

void comm_release(struct comm *comm, const char *reason) {
    enum comm_state before;
    base_lock(&handle_lock);
    bool first = comm_state_apply(&comm->state, COMM_ON_DESTROY, &before);
    base_unlock(&handle_lock);
    if (!first)
        return;
    comm->magic = 0;
    comm->cancel_join = true;
    if (has_links(comm, before)) {
        uint8_t kind = COMM_OOB_DESTROYED;
        link_lock();
        comm_oob_broadcast_locked(comm, &(struct writer){.bytes = &kind, .used = 1});
        link_unlock();
        comm_call_log_close(comm);
    }
    stop_work(comm, before, reason);
    await_released_kernels(comm);
    base_lock(&lock);
    comm->next = destroyed;
    destroyed = comm;
    base_unlock(&lock);
    comm_reap();
}

result comm_await(struct comm *comm) {
    bool idle;
    for (int64_t nap = 5 * MICROSECOND;; nap = MIN(nap + nap / 2, MILLISECOND)) {
        TRY(exec_is_idle(comm->exec, &idle));
        TRY(comm->error);
        if (idle || comm->exec->is_overdue)
            return OK;
        base_sleep(nap);
    }
}

static result drain(struct comm *comm) {
    if (comm_is_stopped(comm))
        return OK;
    TRY(comm_await(comm));
    TRY(link_group_drain(comm->links));
    return comm_call_log_audit(comm);
}

static void *drain_in_background(void *comm) {
    comm_pending_end(comm, drain(comm));
    comm_reap();
    return NULL;
}

result comm_finalize(struct comm *comm) {
    if (!comm_state_apply(&comm->state, COMM_ON_FINALIZE, NULL))
        return fail_as_ended(comm, "ncclCommFinalize");
    if (comm->config.blocking) {
        comm->callers++;
        result outcome = drain(comm);
        comm->callers--;
        return outcome;
    }
    comm_pending_begin(comm);
    result outcome = comm_detach(drain_in_background, comm);
    if (outcome != OK)
        comm_pending_end(comm, outcome);
    return outcome ? outcome : COMM_IN_PROGRESS;
}

result comm_destroy(struct comm *comm) {
    comm->callers++;
    while (comm->pending && !comm_is_destroyed(comm))
        base_sleep(100 * MICROSECOND);
    /* An earlier failure does not fail the destroy too: the caller could already have seen it. */
    enum comm_state state = comm->state;
    bool drains = (state == COMM_READY || state == COMM_FINALIZED) && comm->error == OK;
    result outcome = drains ? drain(comm) : OK;
    comm_release(comm, "it destroyed its communicator");
    comm->callers--;
    comm_reap();
    link_collect();
    return outcome;
}

void comm_abort(struct comm *comm) {
    comm_release(comm, "it aborted its communicator");
}
