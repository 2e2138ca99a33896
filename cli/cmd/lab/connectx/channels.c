/* Completion channels. A channel's descriptor is readable exactly while it has events. */
#include "nic.h"

#include <sys/eventfd.h>
#include <unistd.h>

struct cx_channel {
    struct ibv_comp_channel verbs; /* its context's mutex guards `refcnt` and the list */
    struct cx_resource resource;
    TAILQ_HEAD(, cx_cq) notified;
};

static void destroy_channel(void *channel) {
    ibv_destroy_comp_channel(channel);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct cx_channel *channel = cx_allocate(sizeof *channel);
    int fd = channel ? eventfd(0, EFD_CLOEXEC) : -1;
    if (fd < 0) {
        free(channel);
        return NULL;
    }
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = fd};
    TAILQ_INIT(&channel->notified);
    cx_adopt(context, &channel->resource, channel, destroy_channel);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    if (channel->refcnt)
        return errno = EBUSY;
    cx_disown(channel->context, &((struct cx_channel *)channel)->resource);
    close(channel->fd);
    free(channel);
    return 0;
}

/* A send completes only when its queue is polled, so no event could tell of that. */
int cx_req_notify_cq(struct ibv_cq *verbs, int solicited_only) {
    struct cx_cq *cq = (struct cx_cq *)verbs;
    if (!solicited_only)
        return EOPNOTSUPP;
    pthread_mutex_lock(&cq->pushing);
    cq->armed = verbs->channel;
    pthread_mutex_unlock(&cq->pushing);
    return 0;
}

void cx_notify_channel(struct cx_cq *cq) {
    struct cx_channel *channel = (struct cx_channel *)cq->verbs.channel;
    cq->armed = false;
    ((struct cx_context *)cq->verbs.context)->device->half->counters.cq_events++;
    pthread_mutex_lock(&cq->verbs.context->mutex);
    if (cq->notices_unread++ == 0)
        TAILQ_INSERT_TAIL(&channel->notified, cq, in_channel);
    (void)eventfd_write(channel->verbs.fd, 1);
    pthread_mutex_unlock(&cq->verbs.context->mutex);
}

static void drop(struct cx_channel *channel, struct cx_cq *cq, uint32_t count) {
    eventfd_t ignored;
    cq->notices_unread -= count;
    if (cq->notices_unread)
        return;
    TAILQ_REMOVE(&channel->notified, cq, in_channel);
    if (TAILQ_EMPTY(&channel->notified))
        (void)eventfd_read(channel->verbs.fd, &ignored);
}

static struct cx_cq *take(struct cx_channel *channel) {
    pthread_mutex_lock(&channel->verbs.context->mutex);
    struct cx_cq *cq = TAILQ_FIRST(&channel->notified);
    if (cq) {
        cq->notices_given++;
        drop(channel, cq, 1);
    }
    pthread_mutex_unlock(&channel->verbs.context->mutex);
    return cq;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context) {
    struct cx_cq *notified;
    while (!(notified = take((struct cx_channel *)channel)))
        if (!cx_await_readable(channel->fd))
            return -1;
    *cq = &notified->verbs;
    *cq_context = notified->verbs.cq_context;
    return 0;
}

void cx_join_channel(struct cx_cq *cq) {
    pthread_mutex_lock(&cq->verbs.context->mutex);
    cq->verbs.channel->refcnt++;
    pthread_mutex_unlock(&cq->verbs.context->mutex);
}

void cx_leave_channel(struct cx_cq *cq) {
    pthread_mutex_lock(&cq->verbs.context->mutex);
    if (cq->notices_unread)
        drop((struct cx_channel *)cq->verbs.channel, cq, cq->notices_unread);
    cq->verbs.channel->refcnt--;
    pthread_mutex_unlock(&cq->verbs.context->mutex);
}
