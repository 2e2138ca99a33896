/* Asynchronous events, and the acknowledging of all events. A context's descriptor is readable
 * exactly while it has some. */
#include "nic.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

static struct cx_qp *qp_of(const struct ibv_async_event *event) {
    bool has = event->event_type == IBV_EVENT_QP_FATAL ||
               event->event_type == IBV_EVENT_QP_REQ_ERR ||
               event->event_type == IBV_EVENT_QP_ACCESS_ERR;
    return has ? (struct cx_qp *)event->element.qp : NULL;
}

static struct cx_cq *cq_of(const struct ibv_async_event *event) {
    return event->event_type == IBV_EVENT_CQ_ERR ? (struct cx_cq *)event->element.cq : NULL;
}

void cx_raise(struct ibv_context *context, struct ibv_async_event event) {
    struct cx_event *entry = malloc(sizeof *entry);
    if (!entry)
        return; /* The kernel drops it too. */
    entry->verbs = event;
    pthread_mutex_lock(&context->mutex);
    TAILQ_INSERT_TAIL(&((struct cx_context *)context)->events, entry, in_context);
    (void)eventfd_write(context->async_fd, 1);
    pthread_mutex_unlock(&context->mutex);
}

void cx_raise_port_events(struct cx_context *context) {
    const struct cx_half *half = context->device->half;
    struct ibv_async_event event = {.element.port_num = 1};
    while (context->port_changes != half->port_changes) {
        context->port_changes++;
        event.event_type = context->port_changes % 2 ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
        cx_raise(&context->verbs, event);
    }
    event.event_type = IBV_EVENT_GID_CHANGE;
    for (; context->gid_changes != half->gid_changes; context->gid_changes++)
        cx_raise(&context->verbs, event);
}

static void drop(struct cx_context *context, struct cx_event *entry) {
    eventfd_t count;
    TAILQ_REMOVE(&context->events, entry, in_context);
    free(entry);
    if (TAILQ_EMPTY(&context->events))
        (void)eventfd_read(context->verbs.async_fd, &count);
}

static bool take(struct cx_context *context, struct ibv_async_event *event) {
    pthread_mutex_lock(&context->verbs.mutex);
    struct cx_event *entry = TAILQ_FIRST(&context->events);
    bool found = entry;
    if (found) {
        *event = entry->verbs;
        drop(context, entry);
        if (qp_of(event))
            qp_of(event)->events_given++;
        if (cq_of(event))
            cq_of(event)->events_given++;
    }
    pthread_mutex_unlock(&context->verbs.mutex);
    return found;
}

bool cx_await_readable(int fd) {
    struct pollfd readable = {.fd = fd, .events = POLLIN};
    if (fcntl(fd, F_GETFL) & O_NONBLOCK) {
        errno = EAGAIN;
        return false;
    }
    while (poll(&readable, 1, -1) < 0)
        if (errno != EINTR)
            return false;
    return true;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    while (!take((struct cx_context *)context, event))
        if (!cx_await_readable(context->async_fd))
            return -1;
    return 0;
}

static void count_acks(pthread_mutex_t *mutex, pthread_cond_t *changed, uint32_t *acknowledged,
                       uint32_t count) {
    pthread_mutex_lock(mutex);
    *acknowledged += count;
    pthread_cond_signal(changed);
    pthread_mutex_unlock(mutex);
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    struct cx_qp *qp = qp_of(event);
    struct cx_cq *cq = cq_of(event);
    if (qp)
        count_acks(&qp->verbs.mutex, &qp->verbs.cond, &qp->verbs.events_completed, 1);
    if (cq)
        count_acks(&cq->verbs.mutex, &cq->verbs.cond, &cq->verbs.async_events_completed, 1);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents) {
    count_acks(&cq->mutex, &cq->cond, &cq->comp_events_completed, nevents);
}

/* Returns whether to wait for the events that were read: ibv_close_device does not. */
static bool drop_unread(struct ibv_context *verbs, const void *object) {
    struct cx_context *context = (struct cx_context *)verbs;
    pthread_mutex_lock(&verbs->mutex);
    for (struct cx_event *entry = TAILQ_FIRST(&context->events), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, in_context);
        if (qp_of(&entry->verbs) == object || cq_of(&entry->verbs) == object)
            drop(context, entry);
    }
    pthread_mutex_unlock(&verbs->mutex);
    return !context->closing;
}

static void await_acks(pthread_mutex_t *mutex, pthread_cond_t *changed,
                       const uint32_t *acknowledged, uint32_t given) {
    pthread_mutex_lock(mutex);
    while (*acknowledged != given)
        pthread_cond_wait(changed, mutex);
    pthread_mutex_unlock(mutex);
}

void cx_end_qp_events(struct cx_qp *qp) {
    struct ibv_qp *verbs = &qp->verbs;
    if (drop_unread(verbs->context, qp))
        await_acks(&verbs->mutex, &verbs->cond, &verbs->events_completed, qp->events_given);
}

void cx_end_cq_events(struct cx_cq *cq) {
    struct ibv_cq *verbs = &cq->verbs;
    if (verbs->channel)
        cx_leave_channel(cq);
    if (!drop_unread(verbs->context, cq))
        return;
    await_acks(&verbs->mutex, &verbs->cond, &verbs->async_events_completed, cq->events_given);
    await_acks(&verbs->mutex, &verbs->cond, &verbs->comp_events_completed, cq->notices_given);
}
