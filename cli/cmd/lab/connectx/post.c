/* Posting work requests. It reads none of the application's memory but inline data. */
#include "nic.h"

enum { UNALIGNED_ABOVE = 1024 };

/* What one call has posted. */
struct tally {
    uint64_t writes, unaligned_writes, sends, reads;
    int64_t bytes;
};

static int check_send(const struct cx_qp *qp, const struct ibv_send_wr *request, uint64_t index) {
    uint64_t length = 0;
    if (qp->shared->state < IBV_QPS_RTS || request->opcode > IBV_WR_RDMA_READ)
        return EINVAL;
    if (index - qp->freed >= qp->cap.max_send_wr ||
        (uint32_t)request->num_sge > qp->cap.max_send_sge)
        return ENOMEM;
    for (int i = 0; i < request->num_sge; i++)
        length += request->sg_list[i].length;
    if (!(request->send_flags & IBV_SEND_INLINE))
        return 0;
    if (request->opcode == IBV_WR_RDMA_READ)
        return EINVAL;
    return length > qp->cap.max_inline_data ? ENOMEM : 0;
}

static void write_entry(const struct cx_qp *qp, const struct ibv_send_wr *request, int64_t now,
                        struct cx_request *entry) {
    uint64_t length = 0;
    *entry = (struct cx_request){.id = request->wr_id,
                                 .remote_address = request->wr.rdma.remote_addr,
                                 .posted_at = now,
                                 .remote_key = request->wr.rdma.rkey,
                                 .immediate = request->imm_data,
                                 .opcode = (uint8_t)request->opcode,
                                 .is_inline = request->send_flags & IBV_SEND_INLINE,
                                 .solicits = request->send_flags & IBV_SEND_SOLICITED,
                                 .signalled =
                                     qp->signals_all || request->send_flags & IBV_SEND_SIGNALED};
    for (int i = 0; i < request->num_sge; i++) {
        const struct ibv_sge *piece = &request->sg_list[i];
        if (piece->length && entry->is_inline)
            memcpy((uint8_t *)entry->pieces + length, cx_pointer(piece->addr), piece->length);
        else if (piece->length)
            entry->pieces[entry->piece_count++] = *piece;
        length += piece->length;
    }
    entry->length = (uint32_t)MIN(length, (uint64_t)CX_MESSAGE_MAX + 1);
}

static void count(const struct cx_request *entry, struct tally *tally) {
    if (entry->opcode == IBV_WR_RDMA_READ) {
        tally->reads++;
        return;
    }
    tally->bytes += entry->length;
    tally->sends += cx_is_send(entry->opcode);
    tally->writes += cx_is_write(entry->opcode);
    tally->unaligned_writes += cx_is_write(entry->opcode) && entry->length > UNALIGNED_ABOVE &&
                               (entry->pieces[0].addr | entry->remote_address) % CX_LINE;
}

static void record(const struct cx_qp *qp, const struct tally *tally) {
    struct cx_counters *counters = &qp->device->half->counters;
    struct cx_node *receiver = &cx_lab->nodes[qp->shared->route.node];
    qp->shared->undelivered += tally->bytes;
    cx_raise_peak(&receiver->inbound_peak,
                  atomic_fetch_add(&receiver->inbound, tally->bytes) + tally->bytes);
    counters->traffic_class = qp->attributes.ah_attr.grh.traffic_class;
    counters->service_level = qp->attributes.ah_attr.sl;
    counters->doorbells++;
    counters->writes += tally->writes;
    counters->unaligned_writes += tally->unaligned_writes;
    counters->sends += tally->sends;
    counters->reads += tally->reads;
}

/* The counting comes after the requests are in sight, so that it adds nothing to their latency. */
static void ring_doorbell(struct cx_qp *qp, uint64_t posted, const struct tally *tally) {
    struct cx_queue_pair *shared = qp->shared;
    shared->posted = posted;
    record(qp, tally);
    if (shared->state != IBV_QPS_RTS) {
        cx_notify(qp->device->engine->wakeup);
    } else if (cx_is_heard(shared, qp->peer)) {
        cx_wake(cx_wakeup_of(qp->peer));
    } else {
        qp->device->half->counters.lost_packets += tally->writes + tally->sends + tally->reads;
        cx_await_retry(shared, posted);
    }
}

int cx_post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    struct cx_qp *qp = (struct cx_qp *)verbs;
    struct tally tally = {0};
    int64_t now = cx_now();
    int error = 0;
    pthread_mutex_lock(&qp->posting);
    uint64_t first = qp->shared->posted;
    uint64_t next = first;
    for (; request && !(error = check_send(qp, request, next)); request = request->next) {
        struct cx_request *entry = cx_request_at(qp->shared, qp->requests, next++);
        write_entry(qp, request, now, entry);
        count(entry, &tally);
    }
    if (next != first)
        ring_doorbell(qp, next, &tally);
    pthread_mutex_unlock(&qp->posting);
    if (error)
        *refused = request;
    return error;
}

static int post_receive(struct cx_qp *qp, const struct ibv_recv_wr *request) {
    if (qp->shared->state == IBV_QPS_RESET || (uint32_t)request->num_sge > qp->cap.max_recv_sge)
        return EINVAL;
    if (qp->receives_posted - qp->receives_freed >= qp->cap.max_recv_wr)
        return ENOMEM;
    struct cx_receive *entry = &qp->receives[qp->receives_posted % qp->cap.max_recv_wr];
    entry->id = request->wr_id;
    entry->piece_count = 0;
    for (int i = 0; i < request->num_sge; i++)
        if (request->sg_list[i].length)
            entry->pieces[entry->piece_count++] = request->sg_list[i];
    qp->receives_posted++;
    return 0;
}

int cx_post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    struct cx_qp *qp = (struct cx_qp *)verbs;
    int error = 0;
    pthread_mutex_lock(&qp->posting);
    for (; request; request = request->next) {
        error = post_receive(qp, request);
        if (error)
            break;
    }
    pthread_mutex_unlock(&qp->posting);
    if (qp->shared->state == IBV_QPS_ERR)
        cx_notify(qp->device->engine->wakeup);
    if (error)
        *refused = request;
    return error;
}
