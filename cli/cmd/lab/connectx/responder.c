/* The receiving end of a queue pair. It takes requests from the peer's send queue a burst at a
 * time, and plays out what the wire and both NICs would do with their packets. */
#include "nic.h"

#include <stdio.h>

/* Inline data would otherwise land sooner than on any NIC. Other data takes a system call. */
#define INLINE_LATENCY ((int64_t)1200)
#define NAK_ROUND_TRIP (5 * CX_MICROSECOND)

enum {
    HEADERS_IPV4 = 64, /* IP, UDP, transport headers and checksum, which count toward an MTU */
    HEADERS_IPV6 = 84,
    RNR_FOR_EVER = 7,
    STALE_LENGTH_MIN = 512,
};

/* One turn of one queue pair. */
struct visit {
    struct cx_qp *qp;
    struct cx_queue_pair *own, *peer;
    struct cx_progress *progress;
    struct cx_half *near, *far;
    const struct cx_request *request;
    int64_t now;
};

/* Answers */

static bool answer_arrives(const struct visit *visit) {
    bool arrives = cx_reaches(visit->own, visit->peer) && !cx_happens(visit->far->loss);
    if (!arrives)
        visit->near->counters.lost_packets++;
    return arrives;
}

/* Any answer acknowledges all the requests before it, and restarts the requester's retries. */
static void count_answer(const struct visit *visit) {
    struct cx_queue_pair *peer = visit->peer;
    atomic_store_explicit(&peer->answers, peer->answers + 1, memory_order_release);
    atomic_store_explicit(&peer->acknowledged, visit->progress->received, memory_order_release);
    visit->progress->owes_ack = false;
}

static void acknowledge(const struct visit *visit) {
    if (answer_arrives(visit)) {
        count_answer(visit);
    } else if (visit->progress->offset == 0) {
        visit->progress->owes_ack = true;
        cx_await_retry(visit->peer, visit->progress->received);
    }
}

static void fail_request(const struct visit *visit, enum ibv_wc_status status) {
    count_answer(visit);
    visit->peer->verdict = status;
    cx_notify(cx_wakeup_of(visit->peer));
}

/* The application hears of it through the receive that was in use, or else by an event. */
static void reject(const struct visit *visit, enum ibv_wc_status theirs, enum ibv_wc_status ours) {
    struct ibv_async_event event = {{.qp = &visit->qp->verbs},
                                    theirs == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR
                                                                    : IBV_EVENT_QP_REQ_ERR};
    if (answer_arrives(visit))
        fail_request(visit, theirs);
    if (ours == IBV_WC_SUCCESS)
        cx_raise(visit->qp->verbs.context, event);
    else
        cx_complete_receive(visit->qp, (struct ibv_wc){.status = ours}, false);
    cx_fail(visit->qp, visit->own == visit->peer ? theirs : IBV_WC_WR_FLUSH_ERR);
}

/* The codes stand for 10, 20, 30, 40, 60, 80, 120 us and so on, and 0 for the longest. */
static int64_t rnr_delay(uint32_t code) {
    uint32_t step = code ? code : 32;
    int64_t tens = step == 1 ? 1 : (int64_t)(2 + step % 2) << (step / 2 - 1);
    return tens * 10 * CX_MICROSECOND;
}

static void say_not_ready(const struct visit *visit) {
    struct cx_progress *progress = visit->progress;
    uint32_t retries = visit->peer->rnr_retries;
    visit->near->counters.out_of_buffer++;
    if (!answer_arrives(visit)) {
        progress->nak_sent = true;
        cx_await_retry(visit->peer, visit->peer->posted);
        return;
    }
    visit->far->counters.rnr++;
    count_answer(visit);
    if (retries != RNR_FOR_EVER && progress->rnr_count++ == retries)
        fail_request(visit, IBV_WC_RNR_RETRY_EXC_ERR);
    else
        progress->resumed_at = visit->now + rnr_delay(visit->qp->attributes.min_rnr_timer);
}

/* Loss */

/* A packet has come after a gap. Only the first such draws a NAK. Returns whether one got back. */
static bool ask_again(const struct visit *visit) {
    if (visit->progress->nak_sent)
        return false;
    visit->progress->nak_sent = true;
    visit->near->counters.out_of_sequence++;
    if (!answer_arrives(visit))
        return false;
    visit->far->counters.naks++;
    visit->progress->resumed_at = MAX(visit->progress->resumed_at, visit->now + NAK_ROUND_TRIP);
    return true;
}

/* Whether a request that was posted after the silence began puts an end to it. */
static bool breaks_silence(const struct visit *visit, uint64_t sealed) {
    if (visit->peer->posted <= sealed || (visit->progress->received < sealed && !ask_again(visit)))
        return false;
    visit->peer->silence = 0;
    return true;
}

static void lose_packet(const struct visit *visit) {
    const struct cx_progress *progress = visit->progress;
    uint64_t posted = visit->peer->posted;
    bool is_last = posted == progress->received + 1 &&
                   visit->request->length - progress->offset <= visit->peer->route.mtu;
    visit->far->counters.lost_packets++;
    if (is_last || !ask_again(visit))
        cx_await_retry(visit->peer, posted);
}

/* How many of the burst's packets arrive before one is lost. */
static uint32_t count_arrivals(const struct visit *visit, uint32_t packets) {
    const struct cx_route *route = &visit->peer->route;
    bool is_short = route->version == 2 && cx_is_ipv4(&route->gid);
    uint32_t size =
        MIN(visit->progress->burst, route->mtu) + (is_short ? HEADERS_IPV4 : HEADERS_IPV6);
    uint32_t arrived = 0;
    if (visit->near != visit->far && size > MIN(visit->near->mtu, visit->far->mtu))
        return 0;
    if (!visit->near->loss)
        return packets;
    while (arrived < packets && !cx_happens(visit->near->loss))
        arrived++;
    return arrived;
}

/* Memory */

static bool find_span(uint32_t domain, const struct ibv_sge *pieces, uint32_t count,
                      uint32_t access, struct cx_span *span) {
    for (span->count = 0; span->count < count; span->count++) {
        uint64_t address = cx_translate(domain, pieces[span->count], access);
        if (!address)
            return false;
        span->pieces[span->count] = (struct iovec){cx_pointer(address), pieces[span->count].length};
    }
    return true;
}

/* Each of these fails the request, and returns false, if that end's memory may not be used. */

static bool find_requesters_memory(const struct visit *visit, struct cx_transfer *transfer) {
    const struct cx_request *request = visit->request;
    transfer->outward = request->opcode == IBV_WR_RDMA_READ;
    transfer->held = request->is_inline ? (const uint8_t *)request->pieces : NULL;
    transfer->pid = cx_lab->processes[(visit->peer->owner - 1) % CX_PROCESSES].pid;
    if (request->length > CX_MESSAGE_MAX)
        fail_request(visit, IBV_WC_LOC_LEN_ERR);
    else if (!find_span(visit->peer->domain, request->pieces, request->piece_count,
                        transfer->outward ? IBV_ACCESS_LOCAL_WRITE : 0, &transfer->there))
        fail_request(visit, IBV_WC_LOC_PROT_ERR);
    return visit->peer->verdict == IBV_WC_SUCCESS;
}

static bool find_receive(const struct visit *visit, struct cx_span *span) {
    const struct cx_qp *qp = visit->qp;
    const struct cx_receive *receive = &qp->receives[qp->receives_taken % qp->cap.max_recv_wr];
    uint64_t room = 0;
    uint32_t used = 0;
    while (used < receive->piece_count && room < visit->request->length)
        room += receive->pieces[used++].length;
    if (room < visit->request->length) {
        reject(visit, IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR);
        return false;
    }
    bool allowed =
        find_span(visit->own->domain, receive->pieces, used, IBV_ACCESS_LOCAL_WRITE, span);
    if (!allowed)
        reject(visit, IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR);
    return allowed;
}

/* No key is checked for a request of no bytes. */
static bool find_target(const struct visit *visit, struct cx_span *span) {
    const struct cx_request *request = visit->request;
    struct ibv_sge target = {request->remote_address, request->length, request->remote_key};
    uint32_t access =
        cx_is_write(request->opcode) ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
    bool allowed = visit->qp->attributes.qp_access_flags & access &&
                   find_span(visit->own->domain, &target, target.length ? 1 : 0, access, span);
    if (!allowed)
        reject(visit, IBV_WC_REM_ACCESS_ERR, IBV_WC_SUCCESS);
    return allowed;
}

/* Returns the offset of a line in the middle of a write that is to keep its old bytes, or 0. */
static uint32_t choose_stale_line(const struct visit *visit, const struct cx_span *target) {
    static const uint8_t never_written[CX_LINE];
    uint32_t length = visit->request->length;
    if (!cx_is_write(visit->request->opcode) || !target->count || length < STALE_LENGTH_MIN ||
        !cx_happens(visit->near->stale))
        return 0;
    const uint8_t *start = target->pieces[0].iov_base;
    uint32_t offset = length / 2 - (uint32_t)((uintptr_t)(start + length / 2) % CX_LINE);
    if (memcmp(start + offset, never_written, CX_LINE) == 0)
        return 0;
    visit->near->counters.stale_writes++;
    return offset;
}

static int copy(const struct visit *visit, const struct cx_transfer *transfer, uint32_t length) {
    struct cx_progress *progress = visit->progress;
    uint32_t start = progress->offset;
    uint32_t end = start + length;
    if (start == 0)
        progress->stale_at = choose_stale_line(visit, &transfer->here);
    if (!progress->stale_at)
        return cx_copy(transfer, start, length);
    uint32_t gap_start = MIN(MAX(progress->stale_at, start), end);
    uint32_t gap_end = MIN(MAX(progress->stale_at + CX_LINE, start), end);
    int error = cx_copy(transfer, start, gap_start - start);
    return error ? error : cx_copy(transfer, gap_end, end - gap_end);
}

/* Short copies are left out, since reading the clock would show in their latency. */
static int copy_and_time(const struct visit *visit, const struct cx_transfer *transfer,
                         uint32_t length) {
    enum { TIMED_MIN = 32 << 10 };
    if (length < TIMED_MIN)
        return copy(visit, transfer, length);
    int64_t start = cx_now();
    int error = copy(visit, transfer, length);
    visit->near->counters.copying_ns += (uint64_t)(cx_now() - start);
    visit->near->counters.copied_bytes += length;
    return error;
}

/* A NIC cannot fail so, because it holds on to the pages. */
static void fail_copy(const struct visit *visit, int error) {
    if (error == ESRCH) {
        cx_await_retry(visit->peer, visit->peer->posted);
        return;
    }
    errno = error;
    fprintf(stderr, "%s (emulated): cannot copy between two processes' registered memory: %m; %s\n",
            visit->near->name,
            error == EFAULT ? "it must stay mapped until it is deregistered"
                            : "they must be allowed process_vm_readv on each other");
    fail_request(visit, IBV_WC_GENERAL_ERR);
}

/* Delivery */

static bool takes_receive(const struct cx_request *request) {
    return cx_is_send(request->opcode) || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static void complete_receive(const struct visit *visit, const struct cx_request *request) {
    bool has_immediate = request->opcode != IBV_WR_SEND;
    cx_complete_receive(visit->qp,
                        (struct ibv_wc){.opcode = cx_is_send(request->opcode)
                                                      ? IBV_WC_RECV
                                                      : IBV_WC_RECV_RDMA_WITH_IMM,
                                        .byte_len = request->length,
                                        .imm_data = has_immediate ? request->immediate : 0,
                                        .src_qp = visit->own->route.number,
                                        .wc_flags = has_immediate ? IBV_WC_WITH_IMM : 0},
                        request->solicits);
}

static void count_traffic(const struct visit *visit, bool outward, uint32_t bytes) {
    struct cx_counters *sender = outward ? &visit->near->counters : &visit->far->counters;
    struct cx_counters *receiver = outward ? &visit->far->counters : &visit->near->counters;
    uint32_t packets = cx_packets(bytes, visit->peer->route.mtu);
    sender->tx_bytes += bytes;
    sender->tx_packets += packets;
    receiver->rx_bytes += bytes;
    receiver->rx_packets += packets;
    if (!outward) {
        visit->peer->undelivered -= bytes;
        cx_lab->nodes[visit->own->node].inbound -= bytes;
    }
}

/* The acknowledgement comes before the completion, on which the application may exit. */
static void advance(const struct visit *visit, uint32_t length) {
    struct cx_progress *progress = visit->progress;
    const struct cx_request request = *visit->request; /* Its entry is about to be freed. */
    progress->nak_sent = false;
    progress->offset += length;
    bool is_whole = progress->offset == request.length;
    if (is_whole) {
        progress->offset = progress->rnr_count = 0;
        progress->received++;
    }
    acknowledge(visit);
    if (is_whole && takes_receive(&request))
        complete_receive(visit, &request);
    count_traffic(visit, request.opcode == IBV_WR_RDMA_READ, length);
}

static bool is_sending(const struct cx_qp *qp) {
    const struct cx_queue_pair *peer = qp->peer;
    return peer->number == qp->shared->route.number && peer->state == IBV_QPS_RTS &&
           peer->route.number == qp->verbs.qp_num && peer->verdict == IBV_WC_SUCCESS;
}

/* Returns whether the next `length` bytes of the request were taken. */
static bool place(const struct visit *visit, struct cx_transfer *transfer, uint32_t length) {
    const struct cx_request *request = visit->request;
    const struct cx_qp *qp = visit->qp;
    uint32_t ours = visit->own->route.mtu;
    uint32_t theirs = visit->peer->route.mtu;
    if (ours != theirs && request->length > MIN(ours, theirs)) {
        reject(visit, IBV_WC_REM_INV_REQ_ERR, IBV_WC_SUCCESS);
        return false;
    }
    bool is_send = cx_is_send(request->opcode);
    bool is_last = visit->progress->offset + length == request->length;
    if (takes_receive(request) && (is_send || is_last) &&
        qp->receives_taken == qp->receives_posted) {
        say_not_ready(visit);
        return false;
    }
    if (!(is_send ? find_receive(visit, &transfer->here) : find_target(visit, &transfer->here)))
        return false;
    int error = copy_and_time(visit, transfer, length);
    /* A requester that has stopped waiting for this visit may have reused its memory. */
    if (!is_sending(qp))
        return false;
    if (error)
        fail_copy(visit, error);
    else
        advance(visit, length);
    return !error;
}

static void deliver(const struct visit *visit) {
    struct cx_transfer transfer;
    uint32_t mtu = visit->peer->route.mtu;
    uint32_t burst = visit->progress->burst;
    uint32_t packets = cx_packets(burst, mtu);
    if (!find_requesters_memory(visit, &transfer))
        return;
    uint32_t arrived = count_arrivals(visit, packets);
    if (arrived && !place(visit, &transfer, MIN(arrived * mtu, burst)))
        return;
    if (arrived < packets)
        lose_packet(visit);
}

static void book(const struct visit *visit) {
    const struct cx_request *request = visit->request;
    struct cx_progress *progress = visit->progress;
    bool outward = request->opcode == IBV_WR_RDMA_READ;
    int64_t ready = MAX(request->posted_at, MAX(progress->resumed_at, visit->peer->resent_at));
    struct cx_burst burst =
        cx_book(outward ? visit->own : visit->peer, outward ? visit->peer : visit->own,
                request->length - progress->offset,
                ready + (request->is_inline ? INLINE_LATENCY : 0), progress->due, visit->now);
    progress->burst = burst.bytes;
    progress->due = burst.lands_at;
    progress->booked = true;
}

static int64_t take_turn(struct visit *visit) {
    struct cx_progress *progress = visit->progress;
    struct cx_queue_pair *peer = visit->peer;
    uint64_t silence = peer->silence;
    if (!cx_is_heard(peer, visit->own)) {
        progress->booked = false;
        if (!silence)
            cx_await_retry(peer, peer->posted);
        return CX_NEVER;
    }
    if (silence && !breaks_silence(visit, silence - 1))
        return CX_NEVER;
    if (progress->received == peer->posted) {
        /* The requester has sent again what had arrived. */
        if (cx_happens(visit->near->loss)) {
            visit->far->counters.lost_packets++;
            cx_await_retry(peer, progress->received);
        } else {
            acknowledge(visit);
        }
        return 0;
    }
    if (progress->resumed_at > visit->now)
        return progress->resumed_at;
    visit->request = cx_request_at(peer, visit->qp->peer_requests, progress->received);
    if (!progress->booked)
        book(visit);
    if (progress->due > visit->now)
        return progress->due;
    progress->booked = false;
    deliver(visit);
    return 0;
}

int64_t cx_respond(struct cx_qp *qp, int64_t now) {
    struct cx_queue_pair *peer = qp->peer;
    if (!peer)
        return CX_NEVER;
    struct cx_progress *progress = &peer->progress;
    if ((peer->posted == progress->received && !progress->owes_ack) || !is_sending(qp))
        return CX_NEVER;
    if (progress->booked && progress->due > now)
        return progress->due;
    struct visit visit = {qp,   qp->shared, peer, progress, qp->device->half, cx_half_of(peer),
                          NULL, now};
    /* The requester changes its state or a key, and then reads `visits`. This is the mirror. */
    uint32_t visits = progress->visits | 1;
    progress->visits = visits;
    int64_t next = is_sending(qp) ? take_turn(&visit) : CX_NEVER;
    atomic_store_explicit(&progress->visits, visits + 1, memory_order_release);
    return next;
}
