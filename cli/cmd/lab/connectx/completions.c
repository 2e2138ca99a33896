/* Completion queues. Whoever polls also turns acknowledgements into completions, so that a send
 * completes without the help of the sender's NIC thread. */
#include "nic.h"

enum { ENTRY_BYTES = 64, UNDEFINED = 0x5a5a5a5a };

static size_t pinned_by(uint32_t entries) {
    return cx_pages(0, (size_t)entries * ENTRY_BYTES);
}

static void destroy_cq(void *cq) {
    ibv_destroy_cq(cq);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector) {
    if (cqe < 1 || cqe > CX_COMPLETIONS_MAX || comp_vector != 0 ||
        (channel && channel->context != context))
        return CX_REFUSE(EINVAL);
    uint32_t count = cx_power_of_two((uint32_t)cqe + 1);
    struct cx_cq *cq = cx_allocate(sizeof *cq);
    struct cx_completion *entries = cx_allocate(count * sizeof *entries);
    if (!cq || !entries || !cx_pin(pinned_by(count))) {
        free(cq);
        free(entries);
        return CX_REFUSE(ENOMEM);
    }
    cq->verbs = (struct ibv_cq){.context = context,
                                .channel = channel,
                                .cq_context = cq_context,
                                .cqe = (int)count - 1,
                                .mutex = PTHREAD_MUTEX_INITIALIZER,
                                .cond = PTHREAD_COND_INITIALIZER};
    cq->entries = entries;
    pthread_mutex_init(&cq->pushing, NULL);
    pthread_mutex_init(&cq->polling, NULL);
    if (channel)
        cx_join_channel(cq);
    cx_adopt(context, &cq->resource, cq, destroy_cq);
    return &cq->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    struct cx_cq *own = (struct cx_cq *)cq;
    if (own->users)
        return errno = EBUSY;
    cx_end_cq_events(own);
    cx_disown(cq->context, &own->resource);
    cx_unpin(pinned_by((uint32_t)cq->cqe + 1));
    free(own->entries);
    free(own);
    return 0;
}

static struct cx_completion *entry_at(const struct cx_cq *cq, uint64_t index) {
    return &cq->entries[index & (uint64_t)cq->verbs.cqe];
}

static void push(struct cx_cq *cq, struct cx_completion completion, bool is_solicited) {
    struct ibv_wc *verbs = &completion.verbs;
    uint64_t pushed = cq->pushed;
    if (cq->overrun)
        return;
    if (pushed - cq->polled > (uint64_t)cq->verbs.cqe) {
        cx_raise(cq->verbs.context, (struct ibv_async_event){{.cq = &cq->verbs}, IBV_EVENT_CQ_ERR});
        cq->overrun = true;
        cx_notify(completion.qp->device->engine->wakeup);
        return;
    }
    /* Only the id, the status, the queue pair and the vendor's error mean anything then. */
    if (verbs->status != IBV_WC_SUCCESS) {
        verbs->opcode = (enum ibv_wc_opcode)UNDEFINED;
        verbs->byte_len = verbs->imm_data = verbs->wc_flags = UNDEFINED;
    }
    verbs->qp_num = completion.qp->verbs.qp_num;
    *entry_at(cq, pushed) = completion;
    atomic_store_explicit(&cq->pushed, pushed + 1, memory_order_release);
    if (cq->armed && (is_solicited || verbs->status != IBV_WC_SUCCESS))
        cx_notify_channel(cq);
}

void cx_complete_receive(struct cx_qp *qp, struct ibv_wc completion, bool is_solicited) {
    struct cx_cq *cq = (struct cx_cq *)qp->verbs.recv_cq;
    completion.wr_id = qp->receives[qp->receives_taken++ % qp->cap.max_recv_wr].id;
    pthread_mutex_lock(&cq->pushing);
    push(cq, (struct cx_completion){completion, qp, 0}, is_solicited);
    pthread_mutex_unlock(&cq->pushing);
}

static enum ibv_wc_opcode completion_opcode(uint32_t opcode) {
    if (cx_is_write(opcode))
        return IBV_WC_RDMA_WRITE;
    return cx_is_send(opcode) ? IBV_WC_SEND : IBV_WC_RDMA_READ;
}

/* The first gets `status`, and if that is an error the rest are flushed. */
static void complete_up_to(struct cx_qp *qp, uint64_t end, enum ibv_wc_status status) {
    struct cx_cq *cq = (struct cx_cq *)qp->verbs.send_cq;
    if (qp->completed >= end)
        return;
    pthread_mutex_lock(&cq->pushing);
    for (; qp->completed < end; qp->completed++) {
        const struct cx_request *request = cx_request_at(qp->shared, qp->requests, qp->completed);
        struct ibv_wc completion = {.wr_id = request->id,
                                    .status = status,
                                    .opcode = completion_opcode(request->opcode),
                                    .byte_len = request->length};
        if (request->signalled || status != IBV_WC_SUCCESS)
            push(cq, (struct cx_completion){completion, qp, qp->completed + 1}, false);
        if (status != IBV_WC_SUCCESS)
            status = IBV_WC_WR_FLUSH_ERR;
    }
    pthread_mutex_unlock(&cq->pushing);
}

void cx_complete_sends(struct cx_qp *qp) {
    complete_up_to(qp, qp->shared->acknowledged, IBV_WC_SUCCESS);
}

void cx_flush(struct cx_qp *qp, enum ibv_wc_status status) {
    cx_complete_sends(qp);
    complete_up_to(qp, qp->shared->posted, status);
    while (qp->receives_taken < qp->receives_posted)
        cx_complete_receive(qp, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR}, false);
    cx_write_off(cx_lab, qp->shared);
}

int cx_poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions) {
    struct cx_cq *cq = (struct cx_cq *)verbs;
    struct cx_qp *sender;
    int count = 0;
    pthread_mutex_lock(&cq->polling);
    LIST_FOREACH (sender, &cq->senders, in_cq)
        cx_complete_sends(sender);
    for (uint64_t at = cq->polled; count < most && at < cq->pushed; at++) {
        const struct cx_completion *entry = entry_at(cq, at);
        completions[count++] = entry->verbs;
        if (entry->frees)
            entry->qp->freed = entry->frees;
        else
            entry->qp->receives_freed++;
        atomic_store_explicit(&cq->polled, at + 1, memory_order_release);
    }
    pthread_mutex_unlock(&cq->polling);
    return count;
}

/* With `polling`. The rest close up toward the newest, which frees the room at once. */
static void withdraw(struct cx_cq *cq, const struct cx_qp *qp) {
    uint64_t kept = cq->pushed;
    for (uint64_t at = kept; at-- > cq->polled;)
        if (entry_at(cq, at)->qp != qp)
            *entry_at(cq, --kept) = *entry_at(cq, at);
    cq->polled = kept;
}

void cx_withdraw_completions(struct cx_qp *qp) {
    struct cx_cq *sends = (struct cx_cq *)qp->verbs.send_cq;
    struct cx_cq *receives = (struct cx_cq *)qp->verbs.recv_cq;
    pthread_mutex_lock(&sends->polling);
    withdraw(sends, qp);
    qp->shared->acknowledged = qp->completed = qp->freed = 0;
    pthread_mutex_unlock(&sends->polling);
    pthread_mutex_lock(&receives->polling);
    withdraw(receives, qp);
    qp->receives_posted = qp->receives_taken = qp->receives_freed = 0;
    pthread_mutex_unlock(&receives->polling);
}
