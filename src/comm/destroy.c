/* The end of a communicator. Destroy and abort return while graphs still hold it, so it is retired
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
    plan_topology_free(comm->topology);
    plan_schedule_free(&comm->schedule);
    comm_inbox_free(comm->inbox);
    free(comm->watchdog);
    free(comm->shrinks);
    free(comm->requests);
    free(comm->scaled_sums);
    free(comm);
}

void comm_reap(void) {
    pthread_mutex_lock(&lock);
    for (struct comm **at = &destroyed; *at;) {
        struct comm *comm = *at;
        if (comm->callers || (comm->exec && !exec_is_released(comm->exec))) {
            at = &comm->next;
        } else {
            *at = comm->next;
            free_comm(comm);
        }
    }
    pthread_mutex_unlock(&lock);
}

bool comm_hand_over(struct comm *parent, struct comm **handle, struct comm *child) {
    pthread_mutex_lock(&handle_lock);
    bool wanted = !parent->destroyed;
    /* PyTorch spins on the handle. */
    if (wanted)
        __atomic_store_n(handle, child, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&handle_lock);
    return wanted;
}

void comm_stop(struct comm *comm, const char *reason) {
    if (atomic_exchange(&comm->stopped, true))
        return;
    /* The links first: the peers must get nothing that is published after the release. */
    if (comm->joined)
        link_group_leave(comm->links, reason);
    if (comm->exec)
        exec_abort(comm->exec);
}

/* The process may be about to exit, and under MPS a client that ends with work on the GPU can take
 * the others down. Released kernels leave at once, unless the application's own come first. */
static void await_released_kernels(struct comm *comm) {
    bool idle = !comm->exec;
    for (int64_t deadline = base_now() + 50 * MILLISECOND;
         !idle && exec_is_idle(comm->exec, &idle) == OK && !idle && base_now() < deadline;)
        base_sleep(50 * MICROSECOND);
}

void comm_release(struct comm *comm, const char *reason) {
    pthread_mutex_lock(&handle_lock);
    bool first = !atomic_exchange(&comm->destroyed, true);
    pthread_mutex_unlock(&handle_lock);
    if (!first)
        return;
    comm->magic = 0;
    if (comm->joined) {
        comm_oob_broadcast(comm,
                           &(struct writer){.bytes = (uint8_t[]){COMM_OOB_DESTROYED}, .used = 1});
        comm_call_log_close(comm);
    }
    comm_stop(comm, reason);
    await_released_kernels(comm);
    pthread_mutex_lock(&lock);
    comm->next = destroyed;
    destroyed = comm;
    pthread_mutex_unlock(&lock);
    comm_reap();
}

result comm_await(struct comm *comm, int64_t deadline, bool *idle) {
    for (int64_t nap = 5 * MICROSECOND;; nap = MIN(nap + nap / 2, MILLISECOND)) {
        TRY(exec_is_idle(comm->exec, idle));
        TRY(comm_error(comm));
        if (*idle || base_now() > deadline)
            return OK;
        base_sleep(nap);
    }
}

static result drain(struct comm *comm) {
    bool idle;
    if (comm->stopped)
        return OK;
    TRY(comm_await(comm, INT64_MAX, &idle));
    TRY(link_group_drain(comm->links));
    return comm_call_log_audit(comm);
}

static void *drain_in_background(void *comm) {
    comm_pending_end(comm, drain(comm));
    comm_reap();
    return NULL;
}

result comm_finalize(struct comm *comm) {
    comm->finalized = true;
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
    while (comm->pending && !comm->destroyed)
        base_sleep(100 * MICROSECOND);
    /* A failure that the caller has had the chance to hear of does not fail the destroy too. */
    result outcome = comm->ready && comm_error(comm) == OK ? drain(comm) : OK;
    comm_release(comm, "it destroyed its communicator");
    comm->callers--;
    comm_reap();
    link_collect();
    return outcome;
}

void comm_abort(struct comm *comm) {
    comm_release(comm, "it aborted its communicator");
}
