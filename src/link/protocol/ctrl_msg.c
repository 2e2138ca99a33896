/* A control message is all that a session sends beside slots:
 *
 *   u64  bytes of the command stream that this end has received and obeyed
 *   u64  bytes of large slots that have landed by this path; 0 if its transport confirms them
 *   u8   how many RDMA paths share this end's PCIe link, which sets the other end's window
 *   u8   whether this end has lately heard the other on this path
 *   u8   a count of credits, each: u32 pair and channel, u32 slots received, u32 slots consumed
 *   u64  an offset in this end's command stream, then its bytes from there on
 *
 * Every figure is a running total, so a control message that is lost with its path harms nothing.
 */
#include "link/protocol/private.h"

enum { CREDITS_MAX = 16 };

struct credit {
    struct link_in *in;
    uint32_t stream;
};

static uint32_t gather_credits(const struct link_session *session, struct credit *credits) {
    uint32_t count = 0;
    EACH_AWAKE (pair, session, 0) {
        EACH_CHANNEL (channel, link_pair_is_live(pair) ? pair->ins_open : 0) {
            if (pair->in[channel].credit_due && count < CREDITS_MAX)
                credits[count++] =
                    (struct credit){&pair->in[channel], pair->peer_index * LINK_STREAMS + channel};
        }
    }
    return count;
}

static bool are_for_a_communicator(const struct credit *credits, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (credits[i].stream % LINK_STREAMS != LINK_TRANSIT)
            return true;
    return false;
}

static uint32_t commands_unsent(const struct link_session *session) {
    return queue_length(&session->commands_out) -
           (uint32_t)(session->commands_sent - session->commands_acknowledged);
}

static bool send_one(struct link_path *path, bool leads) {
    struct link_session *session = path->session;
    struct credit credits[CREDITS_MAX];
    uint32_t count = leads && session->credits_due ? gather_credits(session, credits) : 0;
    if (leads && !count)
        session->credits_due = false;
    uint32_t command_bytes = leads ? commands_unsent(session) : 0;
    path->ctrl_msg_refused = false;
    if (!count && !command_bytes && !path->ctrl_msg_due)
        return false;

    uint8_t bytes[TRANSPORT_CTRL_MSG_MAX];
    struct writer ctrl_msg = writer_on(bytes, sizeof bytes);
    put_u64(&ctrl_msg, session->commands_received);
    put_u64(&ctrl_msg, path->landed_bytes);
    put_u8(&ctrl_msg, link_stripe_senders(path));
    put_u8(&ctrl_msg, link_health_is_audible(path));
    put_u8(&ctrl_msg, (uint8_t)count);
    for (uint32_t i = 0; i < count; i++) {
        put_u32(&ctrl_msg, credits[i].stream);
        put_u32(&ctrl_msg, (uint32_t)credits[i].in->received);
        put_u32(&ctrl_msg, (uint32_t)credits[i].in->consumed);
    }
    put_u64(&ctrl_msg, session->commands_sent);
    command_bytes = MIN(command_bytes, (uint32_t)(ctrl_msg.size - ctrl_msg.used));
    if (command_bytes)
        put_bytes(&ctrl_msg,
                  queue_front(&session->commands_out) +
                      (session->commands_sent - session->commands_acknowledged),
                  command_bytes);
    if (command_bytes || are_for_a_communicator(credits, count))
        session->worked_at = session->now;
    path->transport->hushed = path->ever_heard_us && !link_session_has_work(session);
    path->ctrl_msg_refused =
        !path->transport->ops->ctrl_msg(path->transport, bytes, (uint32_t)ctrl_msg.used);
    if (path->ctrl_msg_refused)
        return false;

    for (uint32_t i = 0; i < count; i++) {
        credits[i].in->told_received = credits[i].in->received;
        credits[i].in->told_consumed = credits[i].in->consumed;
        credits[i].in->credit_due = false;
    }
    session->commands_sent += command_bytes;
    session->moved |= command_bytes > 0;
    path->ctrl_msg_due = false;
    path->told_audible = link_health_is_audible(path);
    path->told_landed_bytes = path->landed_bytes;
    path->told_senders = link_stripe_senders(path);
    return true;
}

void link_ctrl_msg_send(struct link_path *path) {
    const struct link_session *session = path->session;
    if (!path->may_speak || session->commands_acknowledged < path->speaks_after)
        return;
    while (!transport_is_broken(path->transport) &&
           send_one(path, path->id == session->command_path)) {
        path->spoken = true;
        path->spoken_at = session->now;
    }
}

static bool take_acknowledgement(struct link_path *path, uint64_t offset) {
    struct link_session *session = path->session;
    if (offset > link_commands_end(session))
        return false;
    path->acknowledged = offset;
    if (offset > session->commands_acknowledged) {
        queue_drop(&session->commands_out, offset - session->commands_acknowledged);
        session->commands_acknowledged = offset;
        session->commands_sent = MAX(session->commands_sent, offset);
    }
    return true;
}

static bool take_credits(struct link_session *session, struct reader *ctrl_msg) {
    for (uint32_t count = get_u8(ctrl_msg); count; count--) {
        uint32_t stream = get_u32(ctrl_msg);
        uint32_t received = get_u32(ctrl_msg);
        uint32_t consumed = get_u32(ctrl_msg);
        uint32_t index = stream / LINK_STREAMS;
        struct link_pair *pair = index < session->pair_count ? session->pairs[index] : NULL;
        if (ctrl_msg->failed ||
            (link_pair_is_live(pair) &&
             !link_stream_credit(pair, stream % LINK_STREAMS, received, consumed)))
            return false;
    }
    return true;
}

static bool take_commands(struct link_session *session, struct reader *ctrl_msg) {
    uint64_t offset = get_u64(ctrl_msg);
    if (ctrl_msg->failed || !ctrl_msg->left)
        return !ctrl_msg->failed;
    if (offset > session->commands_received)
        return false;
    get_view(ctrl_msg, MIN(ctrl_msg->left, session->commands_received - offset));
    if (!queue_push(&session->commands_in, ctrl_msg->bytes, ctrl_msg->left))
        return false;
    session->commands_received += ctrl_msg->left;
    session->moved = true;
    session->worked_at = session->now;
    /* On every path, since the peer reuses a ring only when each has said so. */
    LIST_EACH (path, session->paths)
        path->ctrl_msg_due = true;
    return true;
}

void link_ctrl_msg_take(void *owner, const uint8_t *bytes, uint32_t length) {
    struct link_path *path = owner;
    struct reader ctrl_msg = reader_on(bytes, length);
    if (transport_is_broken(path->transport))
        return;
    uint64_t acknowledged = get_u64(&ctrl_msg);
    uint64_t delivered = get_u64(&ctrl_msg);
    uint8_t senders = get_u8(&ctrl_msg);
    bool hears_us = get_u8(&ctrl_msg);
    if (path->transport->confirms)
        delivered = path->flow.delivered_bytes;
    if (ctrl_msg.failed || delivered > path->flow.put_bytes ||
        delivered < path->flow.delivered_bytes || !take_acknowledgement(path, acknowledged) ||
        !take_credits(path->session, &ctrl_msg) || !take_commands(path->session, &ctrl_msg)) {
        transport_break(path->transport, "the peer sent a malformed control message");
        return;
    }
    link_stripe_count_delivery(path, delivered);
    link_health_hear(path);
    path->session->moved |= !path->heard;
    path->heard = path->may_speak = true;
    path->peer_senders = senders;
    path->hears_us = hears_us;
    path->ever_heard_us |= hears_us;
}
