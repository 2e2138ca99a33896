/* The sending end of a queue pair: whether its packets arrive, its retry timer, and its failure.
 *
 * The timer runs only for a packet that is known to be lost. A peer whose thread is slow or stopped
 * is waited for, since a real NIC would have answered in its place. */
#include "nic.h"

#include <time.h>

#define TIMEOUT_UNIT ((int64_t)4096)
/* How long a call waits for another process, which may have been stopped. */
#define PATIENCE (50 * CX_MILLISECOND)

enum { SENT_AT_ONCE = 64 << 10 };

bool cx_reaches(const struct cx_queue_pair *from, const struct cx_queue_pair *to) {
    const struct cx_route *route = &from->route;
    if (!to || to->number != route->number)
        return false;
    uint32_t state = to->state;
    if ((state != IBV_QPS_RTR && state != IBV_QPS_RTS) || to->route.number != from->number ||
        to->route.version != route->version)
        return false;
    const struct cx_half *near = cx_half_of(from);
    const struct cx_half *far = cx_half_of(to);
    uint32_t segment = near->segment;
    return (near == far || (segment && segment == far->segment)) &&
           (route->by_router || memcmp(route->mac, far->mac, ETH_ALEN) == 0) &&
           cx_has_gid(far, &route->gid, route->version);
}

bool cx_is_heard(const struct cx_queue_pair *from, const struct cx_queue_pair *to) {
    return cx_reaches(from, to) && from->send_psn == to->receive_psn;
}

/* For a queue pair that has just gone, this is some other wakeup, which does no harm. */
struct cx_wakeup *cx_wakeup_of(const struct cx_queue_pair *queue_pair) {
    uint32_t process = (queue_pair->owner - 1) % CX_PROCESSES;
    return &cx_lab->processes[process].wakeups[queue_pair->half % CX_LINKS];
}

void cx_await_retry(struct cx_queue_pair *requester, uint64_t count) {
    requester->silence = count + 1;
    cx_notify(cx_wakeup_of(requester));
}

static bool wait_a_little(int64_t since) {
    nanosleep(&(struct timespec){.tv_nsec = 20 * CX_MICROSECOND}, NULL);
    return cx_now() - since < PATIENCE;
}

void cx_linger(const struct cx_qp *qp) {
    const struct cx_queue_pair *shared = qp->shared;
    int64_t since = cx_now();
    while (shared->state == IBV_QPS_RTS && shared->progress.received != shared->posted &&
           shared->undelivered <= SENT_AT_ONCE && !shared->silence && !shared->verdict &&
           cx_is_heard(shared, qp->peer) && wait_a_little(since)) {
    }
}

void cx_await_responder(const struct cx_qp *qp) {
    uint32_t visits = qp->shared->progress.visits;
    int64_t since = cx_now();
    while (visits % 2 && qp->shared->progress.visits == visits && wait_a_little(since)) {
    }
}

void cx_fail(struct cx_qp *qp, enum ibv_wc_status status) {
    qp->shared->state = IBV_QPS_ERR;
    /* On a queue pair that is its own peer, this thread may be the responder. */
    if (qp->peer && cx_wakeup_of(qp->peer) != qp->device->engine->wakeup)
        cx_await_responder(qp);
    cx_flush(qp, status);
    if (qp->peer)
        cx_notify(cx_wakeup_of(qp->peer));
}

/* Returns false once the retries are used up. */
static bool retry(struct cx_qp *qp, int64_t now) {
    qp->device->half->counters.timeouts++;
    if (qp->retries++ == qp->attributes.retry_cnt)
        return false;
    qp->retry_at = 0;
    qp->shared->resent_at = now;
    qp->shared->silence = 0;
    if (qp->peer)
        cx_wake(cx_wakeup_of(qp->peer));
    return true;
}

static int64_t keep_timer(struct cx_qp *qp, int64_t now) {
    struct cx_queue_pair *shared = qp->shared;
    uint64_t answers = shared->answers;
    uint64_t posted = shared->posted;
    bool is_idle = shared->acknowledged >= posted;
    if (is_idle || answers != qp->answers_seen) {
        qp->answers_seen = answers;
        qp->retries = 0;
        qp->retry_at = 0;
    }
    if (is_idle)
        return CX_NEVER;
    if (shared->silence && qp->retry_at && now >= qp->retry_at && !retry(qp, now)) {
        cx_fail(qp, IBV_WC_RETRY_EXC_ERR);
        return CX_NEVER;
    }
    if (!shared->silence && !cx_is_heard(shared, qp->peer)) {
        qp->device->half->counters.lost_packets++;
        shared->silence = posted + 1;
    }
    /* A timeout of 0 is for ever. */
    if (!shared->silence || !qp->attributes.timeout)
        return CX_NEVER;
    /* `now` was read before the lock, and may be older than the packet that was lost. */
    if (!qp->retry_at)
        qp->retry_at = cx_now() + (TIMEOUT_UNIT << qp->attributes.timeout);
    return qp->retry_at;
}

static bool has_overrun(const struct ibv_cq *cq) {
    return ((const struct cx_cq *)cq)->overrun;
}

int64_t cx_run_timers(struct cx_qp *qp, int64_t now) {
    uint32_t state = qp->shared->state;
    cx_complete_sends(qp);
    if (state == IBV_QPS_RESET)
        return CX_NEVER;
    if (state == IBV_QPS_ERR) {
        cx_flush(qp, IBV_WC_WR_FLUSH_ERR);
    } else if (has_overrun(qp->verbs.send_cq) || has_overrun(qp->verbs.recv_cq)) {
        cx_fail(qp, IBV_WC_WR_FLUSH_ERR);
        cx_raise(qp->verbs.context,
                 (struct ibv_async_event){{.qp = &qp->verbs}, IBV_EVENT_QP_FATAL});
    } else if (qp->shared->verdict != IBV_WC_SUCCESS) {
        cx_fail(qp, qp->shared->verdict);
    } else if (state == IBV_QPS_RTS) {
        return keep_timer(qp, now);
    }
    return CX_NEVER;
}
