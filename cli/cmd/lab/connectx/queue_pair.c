/* Making and destroying queue pairs, with mlx5's limits and rounding. */
#include "nic.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

/* mlx5 builds a send request of segments, in blocks. */
enum {
    SEGMENT = 16,
    BLOCK = 64,
    SEND_OVERHEAD = 192, /* which leaves room for the longest kind of request */
    INLINE_HEADER = 4,
    SEND_REQUEST_MAX = 1024,
    INLINE_MAX = SEND_REQUEST_MAX - SEND_OVERHEAD - INLINE_HEADER,
};

/* Rounds the capacities up. Returns the bytes of the two queues, or 0 if they are too large. */
static size_t round_capacities(struct ibv_qp_cap *cap) {
    if (cap->max_send_wr > CX_QUEUE_MAX || cap->max_recv_wr > CX_QUEUE_MAX ||
        cap->max_send_sge > CX_PIECES_MAX || cap->max_recv_sge > CX_PIECES_MAX ||
        cap->max_inline_data > INLINE_MAX)
        return 0;
    uint32_t inlined = cap->max_inline_data ? INLINE_HEADER + cap->max_inline_data : 0;
    uint32_t body = MAX(MAX(cap->max_send_sge, 1) * SEGMENT, inlined);
    uint32_t send = howmany(SEND_OVERHEAD + body, BLOCK) * BLOCK;
    uint32_t sends = cap->max_send_wr ? cx_power_of_two(cap->max_send_wr * send) : 0;
    uint32_t receive = cx_power_of_two(MAX(cap->max_recv_sge, 1) * SEGMENT);
    uint32_t receives = MAX(cx_power_of_two(cap->max_recv_wr) * receive, BLOCK);
    if (sends / BLOCK > CX_QUEUE_MAX)
        return 0;
    cap->max_send_wr = sends / send;
    cap->max_inline_data = send - SEND_OVERHEAD - INLINE_HEADER;
    cap->max_recv_wr = cap->max_recv_wr ? receives / receive : 0;
    cap->max_recv_sge = MIN(receive / SEGMENT, CX_PIECES_MAX);
    return cx_pages(0, (size_t)sends + receives);
}

uint8_t *cx_map_requests(uint32_t number, size_t size, int flags) {
    char path[sizeof CX_QUEUE_FILE + 16];
    void *requests = MAP_FAILED;
    snprintf(path, sizeof path, CX_QUEUE_FILE, number);
    int fd = open(path, O_RDWR | O_CLOEXEC | flags, 0600);
    if (fd < 0)
        return NULL;
    if (!(flags & O_CREAT) || fallocate(fd, 0, 0, (off_t)size) == 0)
        requests = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    close(fd);
    return requests == MAP_FAILED ? NULL : requests;
}

static struct cx_queue_pair *take_entry(uint32_t *number) {
    for (uint32_t tries = 0; tries < CX_QUEUE_PAIRS; tries++) {
        uint32_t nobody = 0;
        *number = (CX_FIRST_NUMBER + cx_lab->queue_pairs_made++) & CX_NUMBER_MASK;
        struct cx_queue_pair *entry = &cx_lab->queue_pairs[*number % CX_QUEUE_PAIRS];
        if (*number >= CX_FIRST_NUMBER &&
            atomic_compare_exchange_strong(&entry->owner, &nobody, cx_owner()))
            return entry;
    }
    return CX_REFUSE(ENOMEM);
}

static void clear_traffic(struct cx_queue_pair *shared) {
    shared->posted = shared->acknowledged = shared->silence = 0;
    shared->verdict = IBV_WC_SUCCESS;
    shared->undelivered = 0;
    memset(&shared->progress, 0, sizeof shared->progress);
}

static bool make_queues(struct cx_qp *qp) {
    const struct ibv_qp_cap *cap = &qp->cap;
    uint32_t receives = MAX(cap->max_recv_wr, 1);
    qp->receives = calloc(receives, sizeof *qp->receives);
    qp->receive_pieces = calloc(receives, cap->max_recv_sge * sizeof(struct ibv_sge));
    if (!qp->receives || !qp->receive_pieces)
        return false;
    for (uint32_t i = 0; i < receives; i++)
        qp->receives[i].pieces = qp->receive_pieces + i * cap->max_recv_sge;

    struct cx_queue_pair *shared = qp->shared = take_entry(&qp->verbs.qp_num);
    if (!shared)
        return false;
    size_t body = MAX(cap->max_inline_data, cap->max_send_sge * sizeof(struct ibv_sge));
    shared->node = qp->device->node;
    shared->half = qp->device->number;
    shared->domain = qp->verbs.pd->handle;
    shared->depth = MAX(cap->max_send_wr, 1);
    shared->stride = (uint32_t)howmany(sizeof(struct cx_request) + body, CX_LINE) * CX_LINE;
    shared->state = IBV_QPS_RESET;
    clear_traffic(shared);
    shared->number = qp->verbs.qp_num;
    qp->requests = cx_map_requests(shared->number, (size_t)shared->depth * shared->stride, O_CREAT);
    return qp->requests;
}

static void free_qp(struct cx_qp *qp) {
    char path[sizeof CX_QUEUE_FILE + 16];
    if (qp->requests)
        munmap(qp->requests, (size_t)qp->shared->depth * qp->shared->stride);
    if (qp->shared) {
        snprintf(path, sizeof path, CX_QUEUE_FILE, qp->verbs.qp_num);
        unlink(path);
        qp->shared->number = 0;
        qp->shared->owner = 0;
    }
    cx_unpin(qp->pinned);
    free(qp->receives);
    free(qp->receive_pieces);
    free(qp);
}

static void destroy_qp(void *qp) {
    ibv_destroy_qp(qp);
}

static void enlist(struct cx_qp *qp) {
    struct cx_cq *sends = (struct cx_cq *)qp->verbs.send_cq;
    ((struct cx_pd *)qp->verbs.pd)->users++;
    ((struct cx_cq *)qp->verbs.recv_cq)->users++;
    sends->users++;
    pthread_mutex_lock(&sends->polling);
    LIST_INSERT_HEAD(&sends->senders, qp, in_cq);
    pthread_mutex_unlock(&sends->polling);
    cx_engine_lock(qp->device->engine);
    LIST_INSERT_HEAD(&qp->device->engine->queue_pairs, qp, in_engine);
    cx_engine_unlock(qp->device->engine);
    cx_adopt(qp->verbs.context, &qp->resource, qp, destroy_qp);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr) {
    struct ibv_qp_init_attr wanted = *qp_init_attr;
    if (wanted.qp_type != IBV_QPT_RC || wanted.srq)
        return CX_REFUSE(EOPNOTSUPP);
    size_t pinned = round_capacities(&wanted.cap);
    if (!pinned || !wanted.send_cq || wanted.send_cq->context != pd->context || !wanted.recv_cq ||
        wanted.recv_cq->context != pd->context)
        return CX_REFUSE(EINVAL);
    struct cx_qp *qp = cx_allocate(sizeof *qp);
    if (!qp || !cx_pin(pinned)) {
        free(qp);
        return CX_REFUSE(ENOMEM);
    }
    qp->verbs = (struct ibv_qp){.context = pd->context,
                                .qp_context = wanted.qp_context,
                                .pd = pd,
                                .send_cq = wanted.send_cq,
                                .recv_cq = wanted.recv_cq,
                                .qp_type = IBV_QPT_RC,
                                .mutex = PTHREAD_MUTEX_INITIALIZER,
                                .cond = PTHREAD_COND_INITIALIZER};
    qp->device = ((struct cx_context *)pd->context)->device;
    qp->cap = wanted.cap;
    qp->signals_all = wanted.sq_sig_all;
    qp->pinned = pinned;
    pthread_mutex_init(&qp->posting, NULL);
    if (!make_queues(qp)) {
        int error = errno;
        free_qp(qp);
        return CX_REFUSE(error);
    }
    enlist(qp);
    qp_init_attr->cap = qp->cap;
    return &qp->verbs;
}

void cx_reset(struct cx_qp *qp) {
    qp->shared->state = IBV_QPS_RESET;
    cx_await_responder(qp);
    cx_write_off(cx_lab, qp->shared);
    cx_withdraw_completions(qp);
    clear_traffic(qp->shared);
    if (qp->peer) {
        cx_notify(cx_wakeup_of(qp->peer));
        munmap(qp->peer_requests, qp->peer_requests_size);
    }
    qp->peer = NULL;
    qp->retry_at = 0;
    qp->attributes = (struct ibv_qp_attr){0};
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    struct cx_qp *own = (struct cx_qp *)qp;
    struct cx_cq *sends = (struct cx_cq *)qp->send_cq;
    cx_linger(own);
    pthread_mutex_lock(&sends->polling);
    LIST_REMOVE(own, in_cq);
    pthread_mutex_unlock(&sends->polling);
    cx_engine_lock(own->device->engine);
    cx_reset(own);
    LIST_REMOVE(own, in_engine);
    cx_engine_unlock(own->device->engine);
    cx_end_qp_events(own);
    cx_disown(qp->context, &own->resource);
    sends->users--;
    ((struct cx_cq *)qp->recv_cq)->users--;
    ((struct cx_pd *)qp->pd)->users--;
    free_qp(own);
    return 0;
}
