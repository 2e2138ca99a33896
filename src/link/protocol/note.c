/* A note is all that a session sends beside slots:
 *
 *   u64  bytes of the control stream that this end has received and obeyed
 *   u64  bytes of large slots that have landed by this path; 0 if its wire confirms them
 *   u8   how many RDMA paths share this end's PCIe link, which sets the other end's window
 *   u8   whether this end has lately heard the other on this path
 *   u8   a count of credits, each: u32 pair and channel, u32 slots received, u32 slots consumed
 *   u64  an offset in this end's control stream, then bytes from there to the end of the note
 *
 * Every figure is a running total, so a note that is lost with its path harms nothing. */
#include "link/protocol/private.h"

enum { CREDITS_MAX = 16 };

struct credit {
    struct link_in *in;
    uint32_t stream;
};

static uint32_t gather_credits(const struct link_session *session, struct credit *credits) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < session->pair_count; i++) {
        struct link_pair *pair = session->pairs[i];
        EACH_CHANNEL (channel, link_pair_is_live(pair) ? pair->ins_open : 0) {
            if (pair->in[channel].credit_due && count < CREDITS_MAX)
                credits[count++] =
                    (struct credit){&pair->in[channel], pair->peer_index * LINK_STREAMS + channel};
        }
    }
    return count;
}

static uint32_t control_unsent(const struct link_session *session) {
    return queue_length(&session->control_out) -
           (uint32_t)(session->control_sent - session->control_acknowledged);
}

static bool send_one(struct link_path *path, bool leads) {
    struct link_session *session = path->session;
    struct credit credits[CREDITS_MAX];
    uint32_t count = leads && session->credits_due ? gather_credits(session, credits) : 0;
    if (leads && !count)
        session->credits_due = false;
    uint32_t control = leads ? control_unsent(session) : 0;
    path->note_refused = false;
    if (!count && !control && !path->note_due)
        return false;

    uint8_t bytes[TRANSPORT_NOTE_MAX];
    struct writer note = writer_on(bytes, sizeof bytes);
    put_u64(&note, session->control_received);
    put_u64(&note, path->landed_bytes);
    put_u8(&note, link_stripe_senders(path));
    put_u8(&note, link_health_is_audible(path));
    put_u8(&note, (uint8_t)count);
    for (uint32_t i = 0; i < count; i++) {
        put_u32(&note, credits[i].stream);
        put_u32(&note, (uint32_t)credits[i].in->received);
        put_u32(&note, (uint32_t)credits[i].in->consumed);
    }
    put_u64(&note, session->control_sent);
    control = MIN(control, (uint32_t)(note.size - note.used));
    if (control)
        put_bytes(&note,
                  queue_front(&session->control_out) +
                      (session->control_sent - session->control_acknowledged),
                  control);
    path->note_refused = !path->wire->ops->note(path->wire, bytes, (uint32_t)note.used);
    if (path->note_refused)
        return false;

    for (uint32_t i = 0; i < count; i++) {
        credits[i].in->told_received = credits[i].in->received;
        credits[i].in->told_consumed = credits[i].in->consumed;
        credits[i].in->credit_due = false;
    }
    session->control_sent += control;
    session->moved |= control > 0;
    path->note_due = false;
    path->told_audible = link_health_is_audible(path);
    path->told_landed_bytes = path->landed_bytes;
    path->told_senders = link_stripe_senders(path);
    return true;
}

void link_note_send(struct link_path *path) {
    const struct link_session *session = path->session;
    if (!path->may_speak || session->control_acknowledged < path->speaks_after)
        return;
    while (!transport_is_broken(path->wire) && send_one(path, path->id == session->control_path)) {
        path->spoken = true;
        path->spoken_at = session->now;
    }
}

static bool take_acknowledgement(struct link_path *path, uint64_t offset) {
    struct link_session *session = path->session;
    if (offset > link_control_end(session))
        return false;
    path->acknowledged = offset;
    if (offset > session->control_acknowledged) {
        queue_drop(&session->control_out, offset - session->control_acknowledged);
        session->control_acknowledged = offset;
        session->control_sent = MAX(session->control_sent, offset);
    }
    return true;
}

static bool take_credits(struct link_session *session, struct reader *note) {
    for (uint32_t count = get_u8(note); count; count--) {
        uint32_t stream = get_u32(note);
        uint32_t received = get_u32(note);
        uint32_t consumed = get_u32(note);
        uint32_t index = stream / LINK_STREAMS;
        struct link_pair *pair = index < session->pair_count ? session->pairs[index] : NULL;
        if (note->failed || (link_pair_is_live(pair) &&
                             !link_stream_credit(pair, stream % LINK_STREAMS, received, consumed)))
            return false;
    }
    return true;
}

static bool take_control(struct link_session *session, struct reader *note) {
    uint64_t offset = get_u64(note);
    if (note->failed || !note->left)
        return !note->failed;
    if (offset > session->control_received)
        return false;
    get_view(note, MIN(note->left, session->control_received - offset));
    if (!queue_push(&session->control_in, note->bytes, note->left))
        return false;
    session->control_received += note->left;
    session->moved = true;
    /* On every path, since the peer reuses a ring only when each has said so. */
    LIST_EACH (path, session->paths)
        path->note_due = true;
    return true;
}

void link_note_take(void *owner, const uint8_t *bytes, uint32_t length) {
    struct link_path *path = owner;
    struct reader note = reader_on(bytes, length);
    if (transport_is_broken(path->wire))
        return;
    uint64_t acknowledged = get_u64(&note);
    uint64_t delivered = get_u64(&note);
    uint8_t senders = get_u8(&note);
    bool hears_us = get_u8(&note);
    if (path->wire->confirms)
        delivered = path->flow.delivered_bytes;
    if (note.failed || delivered > path->flow.put_bytes || delivered < path->flow.delivered_bytes ||
        !take_acknowledgement(path, acknowledged) || !take_credits(path->session, &note) ||
        !take_control(path->session, &note)) {
        transport_break(path->wire, "the peer sent a malformed note");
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
