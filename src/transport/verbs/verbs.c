/* A put is an RDMA write with immediate, and a control message is a send with immediate.
 *
 * Either uses up one posted receive, so each end counts the other's and never sends without one:
 * the NIC need never retry for a receiver that is not ready. The top 7 bits of every immediate give
 * credits back. Where traffic runs one way, an empty send does that, and the last credit is kept
 * for such a send so that two ends out of credit cannot wait for each other. */
#include "transport/verbs/path.h"

#include <arpa/inet.h>
#include <errno.h>

#include "transport/admit.h"

/* An immediate, from its low bits up: a put's tag, whether it has landed in the stage, credits. */
enum {
    TAG_MASK = (1 << TRANSPORT_TAG_BITS) - 1,
    IN_STAGE = 1 << TRANSPORT_TAG_BITS,
    CREDITS_AT = TRANSPORT_TAG_BITS + 1,
    CREDITS_PER_MESSAGE = (1 << (32 - CREDITS_AT)) - 1,
};

/* The event that says why a queue pair has failed may come a little after its flushed requests. */
#define EVENT_PATIENCE (10 * MILLISECOND)

/* Marks the ids of receive requests: a failed completion does not say what kind it was. */
#define RECEIVE_BIT ((uint64_t)1 << 63)

static uint8_t *ctrl_msg_buffer(const struct verbs_path *path, uint64_t number) {
    return path->ctrl_msgs + number * VERBS_CTRL_MSG_STRIDE;
}

static bool verbs_flush(struct transport_path *base) {
    struct verbs_path *path = (struct verbs_path *)base;
    if (!path->batched)
        return true;
    struct ibv_send_wr *refused;
    path->requests[path->batched - 1].next = NULL;
    path->batched = 0;
    errno = ibv_post_send(path->queue_pair, path->requests, &refused);
    if (errno)
        transport_break(base, "ibv_post_send: %m");
    return true;
}

/* One completion stands for all the requests before it. Failed ones always complete. */
static void signal_completion(struct verbs_path *path, struct ibv_send_wr *request) {
    request->send_flags |= IBV_SEND_SIGNALED;
    path->last_signalled = path->queued;
}

/* The next send request, unless the send queue has `limit` already. */
static struct ibv_send_wr *add_request(struct verbs_path *path, uint32_t limit) {
    if (path->batched == VERBS_BATCH)
        verbs_flush(&path->base);
    if (path->queued - path->completed >= limit || transport_is_broken(&path->base))
        return NULL;
    struct ibv_send_wr *request = &path->requests[path->batched];
    *request = (struct ibv_send_wr){
        .wr_id = ++path->queued, .next = request + 1, .sg_list = &path->pieces[path->batched++]};
    path->confirmed_by[path->queued % path->own.depth] = path->to_confirm;
    if (path->queued - path->last_signalled >= path->own.depth / 4)
        signal_completion(path, request);
    return request;
}

/* The next message, if the send queue has room and `credits` credits are in hand. */
static struct ibv_send_wr *begin(struct verbs_path *path, uint32_t credits, uint32_t tag) {
    struct ibv_send_wr *request =
        path->credits >= credits ? add_request(path, path->own.depth) : NULL;
    if (!request)
        return NULL;
    uint32_t returned = MIN(path->owed, CREDITS_PER_MESSAGE);
    path->owed -= returned;
    path->owes_a_buffer &= path->owed > 0;
    path->credits--;
    request->opcode = IBV_WR_SEND_WITH_IMM;
    request->send_flags |= path->base.hushed ? 0 : IBV_SEND_SOLICITED;
    request->imm_data = htonl(returned << CREDITS_AT | tag);
    return request;
}

static void attach(const struct verbs_path *path, struct ibv_send_wr *request, const uint8_t *bytes,
                   uint32_t length, uint32_t key) {
    request->num_sge = 1;
    *request->sg_list = (struct ibv_sge){(uintptr_t)bytes, length, key};
    if (length <= path->inline_max)
        request->send_flags |= IBV_SEND_INLINE;
}

static bool verbs_put(struct transport_path *base, const struct transport_put *put) {
    struct verbs_path *path = (struct verbs_path *)base;
    const struct transport_keys *keys = &put->region->keys[path->domain->index];
    uint32_t remote_key = put->target->keys[path->peer.domain];
    /* The CPU copies inline data, so that needs no key. */
    bool stages_source = keys->opening != path->domain->opening && put->length > path->inline_max;
    bool stages_target = !remote_key;
    if ((stages_source || stages_target) && put->length > TRANSPORT_STAGED_MAX)
        transport_break(base, "a put of %u bytes is too long for memory that is not registered",
                        put->length);
    if (!transport_admit_put(base, put) ||
        !verbs_stage_has_room(path, stages_source, stages_target))
        return false;
    struct ibv_send_wr *request = begin(path, 2, put->tag | (stages_target ? IN_STAGE : 0));
    if (!request)
        return false;

    request->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request->wr.rdma.remote_addr =
        stages_target ? verbs_stage_take_target(path) : put->target->address + put->offset;
    request->wr.rdma.rkey = stages_target ? path->peer.stage_key : remote_key;
    attach(path, request, stages_source ? verbs_stage_copy_out(path, put) : put->bytes, put->length,
           stages_source ? path->ctrl_msgs_registration->lkey : keys->local);
    if (put->confirm)
        path->confirmed_by[path->queued % path->own.depth] = path->to_confirm += put->length;
    if (put->confirm || stages_source)
        signal_completion(path, request);
    base->congested = !verbs_stage_has_room(path, true, true);
    return true;
}

static bool verbs_ctrl_msg(struct transport_path *base, const uint8_t *ctrl_msg, uint32_t length) {
    struct verbs_path *path = (struct verbs_path *)base;
    struct ibv_send_wr *request = transport_admit_ctrl_msg(base, length) ? begin(path, 2, 0) : NULL;
    if (!request)
        return false;
    uint8_t *buffer = ctrl_msg_buffer(path, path->own.depth + request->wr_id % path->own.depth);
    attach(path, request, memcpy(buffer, ctrl_msg, length), length,
           path->ctrl_msgs_registration->lkey);
    return true;
}

/* One full packet, as a plain write, of which the other end's CPU learns nothing. Its bytes are
 * whatever the stage last sent to the same peer. */
static bool verbs_pad(struct transport_path *base) {
    struct verbs_path *path = (struct verbs_path *)base;
    struct ibv_send_wr *request = add_request(path, path->own.depth / 2);
    if (!request)
        return false;
    path->pads++;
    request->opcode = IBV_WR_RDMA_WRITE;
    request->wr.rdma.remote_addr = path->peer.stage_address + VERBS_STAGE_BYTES;
    request->wr.rdma.rkey = path->peer.stage_key;
    attach(path, request, path->stage.out, base->pad_bytes, path->ctrl_msgs_registration->lkey);
    return true;
}

static void post_batch(struct verbs_path *path, uint32_t count) {
    struct ibv_recv_wr requests[VERBS_BATCH];
    struct ibv_sge pieces[VERBS_BATCH];
    struct ibv_recv_wr *refused;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t buffer = path->posted++ % path->own.depth;
        pieces[i] = (struct ibv_sge){(uintptr_t)ctrl_msg_buffer(path, buffer),
                                     TRANSPORT_CTRL_MSG_MAX, path->ctrl_msgs_registration->lkey};
        requests[i] = (struct ibv_recv_wr){.wr_id = RECEIVE_BIT | buffer,
                                           .next = i + 1 < count ? &requests[i + 1] : NULL,
                                           .sg_list = &pieces[i],
                                           .num_sge = 1};
    }
    errno = ibv_post_recv(path->queue_pair, requests, &refused);
    if (errno)
        transport_break(&path->base, "ibv_post_recv: %m");
}

uint32_t verbs_post_receives(struct verbs_path *path, uint32_t least) {
    uint32_t empty = path->own.depth - (uint32_t)(path->posted - path->emptied);
    if (empty < least)
        return 0;
    for (uint32_t left = empty; left; left -= MIN(left, VERBS_BATCH))
        post_batch(path, MIN(left, VERBS_BATCH));
    return empty;
}

static void deliver(struct verbs_path *path, const struct transport_sink *sink,
                    const struct ibv_wc *completion) {
    uint32_t immediate = ntohl(completion->imm_data);
    uint32_t tag = immediate & TAG_MASK;
    uint32_t length = completion->byte_len;
    bool is_put = completion->opcode == IBV_WC_RECV_RDMA_WITH_IMM;
    bool in_stage = immediate & IN_STAGE;
    path->credits += immediate >> CREDITS_AT;
    if (!(completion->wc_flags & IBV_WC_WITH_IMM) || path->credits > path->peer.depth ||
        (is_put && !transport_put_fits(tag, length)) ||
        (in_stage && (!is_put || length > TRANSPORT_STAGED_MAX))) {
        transport_break(&path->base, "the peer sent a malformed message");
        return;
    }
    if (in_stage)
        verbs_stage_copy_in(path, sink, tag, length);
    path->owes_a_buffer |= in_stage;
    if (is_put)
        sink->on_put(sink->owner, tag, length);
    else if (length)
        sink->on_ctrl_msg(sink->owner, ctrl_msg_buffer(path, completion->wr_id & ~RECEIVE_BIT),
                          length);
}

/* The NIC would take seconds of retries to notice the first two. */
static void check_events(struct verbs_path *path) {
    if (path->flushed_at)
        verbs_domain_take_events(path->domain);
    uint32_t event = path->fatal_event;
    if (path->domain->gone)
        transport_break(&path->base, "the RDMA device has vanished");
    else if (path->domain->falls[path->port] != path->falls)
        transport_break(&path->base, "the port went down");
    else if (event)
        transport_break(&path->base, "the NIC ended the queue pair: %s (event %u)",
                        verbs.event_type_str((enum ibv_event_type)(event - 1)), event - 1);
    else if (path->flushed_at && base_now() - path->flushed_at > EVENT_PATIENCE)
        transport_break(&path->base,
                        "the NIC flushed the queue pair, and gave no cause (status %d)",
                        IBV_WC_WR_FLUSH_ERR);
}

static void take_completion(struct verbs_path *path, const struct transport_sink *sink,
                            const struct ibv_wc *completion) {
    if (completion->status == IBV_WC_WR_FLUSH_ERR) {
        path->flushed_at = path->flushed_at ? path->flushed_at : base_now();
    } else if (completion->status != IBV_WC_SUCCESS) {
        transport_break(&path->base, "%s (status %d, vendor error %#x)",
                        verbs.wc_status_str(completion->status), completion->status,
                        completion->vendor_err);
    } else if (completion->wr_id & RECEIVE_BIT) {
        deliver(path, sink, completion);
        path->emptied++;
    } else {
        path->completed = completion->wr_id;
        path->base.confirmed = path->confirmed_by[path->completed % path->own.depth];
    }
}

/* Receives are posted a batch at a time, and in a poll that has nothing to deliver if that can
 * wait. Under half of the queue is ever held back, so the peer does not starve for it. */
static void give_credits(struct verbs_path *path, bool busy) {
    uint32_t quarter = path->own.depth / 4;
    uint32_t batch = busy ? quarter : MIN(quarter, VERBS_BATCH);
    path->owed += verbs_post_receives(path, path->owes_a_buffer ? 1 : batch);
    if ((path->owed >= path->own.depth / 2 || path->owes_a_buffer) && begin(path, 1, 0))
        verbs_flush(&path->base);
}

static bool verbs_poll(struct transport_path *base, const struct transport_sink *sink,
                       bool thorough) {
    struct verbs_path *path = (struct verbs_path *)base;
    struct ibv_wc completions[VERBS_BATCH];
    int count = ibv_poll_cq(path->completions, VERBS_BATCH, completions);
    if (thorough || count < 0)
        check_events(path);
    if (count < 0)
        transport_break(base, "ibv_poll_cq failed");
    for (int i = 0; i < count && !transport_is_broken(base); i++)
        take_completion(path, sink, &completions[i]);
    give_credits(path, count > 0);
    base->congested = base->congested && !verbs_stage_has_room(path, true, true);
    return count > 0;
}

/* A queue cannot be destroyed while one of its events is unacknowledged, so its path is there. */
static bool take_notices(struct ibv_comp_channel *channel) {
    struct ibv_cq *queue;
    void *context;
    bool any = false;
    while (verbs.get_cq_event(channel, &queue, &context) == 0) {
        uint8_t *path = (uint8_t *)context - offsetof(struct verbs_path, fatal_event);
        ((struct verbs_path *)path)->armed = false;
        verbs.ack_cq_events(queue, 1);
        any = true;
    }
    return any;
}

/* An armed queue raises one event, for the next message that is not hushed. So a path that is busy
 * costs no interrupts. What came before the arming raises none. */
static bool verbs_arm(struct transport_path *base, bool was_readable) {
    struct verbs_path *path = (struct verbs_path *)base;
    bool has_news = was_readable && take_notices(path->domain->channel);
    if (atomic_exchange(&path->armed, true))
        return !has_news;
    (void)ibv_req_notify_cq(path->completions, true); /* Failing this, the next tick polls it. */
    return false;
}

const struct transport_ops verbs_ops = {"verbs",     verbs_put,  verbs_ctrl_msg,
                                        verbs_flush, verbs_poll, verbs_close,
                                        verbs_pad,   NULL,       verbs_arm};
