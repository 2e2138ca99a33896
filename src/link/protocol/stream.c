/* Slots, from a ring here to its copy at the peer.
 *
 * A slot stays in the sender's ring until the receiving executor has consumed it. So one running
 * count is both the acknowledgement and the credit, any slot that an executor could publish has a
 * free place waiting for it, and whatever a failed path lost is still at hand. */
#include "link/protocol/private.h"

/* A put's tag is the receiver's pair, then the channel, then the place. */
static uint32_t make_tag(uint32_t pair, uint32_t channel, uint32_t place) {
    return (pair * LINK_STREAMS + channel) * LINK_SLOTS_MAX + place;
}

_Static_assert(LINK_PAIRS_MAX *LINK_STREAMS *LINK_SLOTS_MAX <= 1 << TRANSPORT_TAG_BITS, "tags fit");

_Static_assert(LINK_PAYLOAD_ALIGNMENT + LINK_TRANSIT_PAYLOAD <= (int)TRANSPORT_STAGED_MAX,
               "any slot can be staged");

/* A payload begins a cache line. A put of a short one begins with its header. Any other begins a
 * whole line before it, or each of the NIC's transfers would straddle two lines. */
enum { SHORT_PAYLOAD = 256, SHORT_PUT = sizeof(struct link_header) + SHORT_PAYLOAD };

static uint32_t put_length_for(uint32_t payload) {
    uint32_t lead = payload <= SHORT_PAYLOAD ? sizeof(struct link_header) : LINK_PAYLOAD_ALIGNMENT;
    return lead + payload;
}

/* How far before the payload a put of that length begins. */
static uint32_t lead_of(uint32_t length) {
    return length <= SHORT_PUT ? sizeof(struct link_header) : LINK_PAYLOAD_ALIGNMENT;
}

static bool is_published(const struct link_out *out, uint32_t channel) {
    return word_observe(out->ring + link_ready_at(link_place(channel, out->sent))) ==
           link_lap(channel, out->sent) + 1;
}

static bool send_slot(struct link_session *session, struct link_pair *pair, uint32_t channel,
                      uint32_t place) {
    struct link_out *out = &pair->out[channel];
    struct link_in *opposite = &pair->in[channel];
    struct link_header *header = link_header_in(out->ring, channel, place);
    header->generation = pair->peer_generation;
    header->credit = (uint32_t)opposite->consumed;
    uint32_t length = put_length_for(MIN(header->length, link_payload_max(channel)));
    uint32_t start = link_payload_at(channel, place) - lead_of(length);
    struct transport_put put = {.bytes = out->ring + start,
                                .length = length,
                                .tag = make_tag(pair->peer_index, channel, place),
                                .region = out->region,
                                .target = &out->target,
                                .offset = out->bias + start,
                                .confirm = length >= LINK_LARGE_PUT};
    struct link_path *path = link_stripe_choose(session, pair, channel, put.length);
    if (!path)
        return false;
    if (channel != LINK_TRANSIT)
        session->worked_at = session->now;
    path->transport->hushed = !link_session_has_work(session);
    if (!path->transport->ops->put(path->transport, &put))
        return false;
    link_stripe_count_put(path, put.length);
    pair->spread += pair->spread > 0;
    out->via[place] = path->id;
    opposite->told_consumed = opposite->consumed;
    opposite->told_received = MAX(opposite->told_received, opposite->consumed);
    session->moved = true;
    return true;
}

static void count_bytes(struct link_pair *pair, const struct link_header *header) {
    pair->sent_bytes += header->length;
    pair->plain_bytes +=
        header->encoding != LINK_PLAIN ? *(const uint32_t *)(header + 1) : header->length;
}

/* False while the next slot waits for one that it is to forward. */
static bool try_to_complete(const struct link_pair *pair, uint32_t channel) {
    const struct link_out *out = &pair->out[channel];
    struct link_header *header = link_header_in(out->ring, channel, out->sent);
    __builtin_prefetch(header, 1); /* One miss, and not a second when it is filled in. */
    return header->encoding < LINK_TO_COPY ||
           (pair->forward && pair->forward(pair->group, out, channel));
}

static void send_stream(struct link_session *session, struct link_pair *pair, uint32_t channel) {
    struct link_out *out = &pair->out[channel];
    for (uint64_t sequence = out->received; out->resend && sequence < out->sent; sequence++) {
        uint32_t place = link_place(channel, sequence);
        if (out->resend >> place & 1 && !send_slot(session, pair, channel, place))
            return;
        out->resend &= ~(1U << place);
    }
    if (is_published(out, channel) && try_to_complete(pair, channel) &&
        send_slot(session, pair, channel, link_place(channel, out->sent)))
        count_bytes(pair, link_header_in(out->ring, channel, out->sent++));
}

bool link_stream_send(struct link_session *session, struct link_pair *pair) {
    bool any = false;
    EACH_CHANNEL (channel, pair->outs_open) {
        const struct link_out *out = &pair->out[channel];
        uint64_t sent = out->sent;
        uint32_t resend = out->resend;
        send_stream(session, pair, channel);
        any |= out->sent != sent || out->resend != resend;
    }
    return any;
}

void link_stream_start(struct link_pair *pair, uint32_t channel) {
    struct link_out *out = &pair->out[channel];
    if (!out->ring || !out->granted)
        return;
    for (uint32_t place = 0; place < link_slots(channel); place++)
        word_publish(out->ring + link_freed_at(place), 0);
    pair->outs_open |= 1U << channel;
}

/* The full count whose low bits are `low`, or `known` if that is later. */
static uint64_t widen(uint64_t known, uint32_t low) {
    int32_t ahead = (int32_t)(low - (uint32_t)known);
    return ahead > 0 ? known + (uint64_t)ahead : known;
}

bool link_stream_credit(struct link_pair *pair, uint32_t channel, uint32_t received,
                        uint32_t consumed) {
    struct link_out *out = &pair->out[channel];
    uint64_t now_received = widen(out->received, received);
    uint64_t now_consumed = widen(out->consumed, consumed);
    if (now_received > out->sent || now_consumed > now_received)
        return false;
    out->received = now_received;
    for (; out->consumed < now_consumed; out->consumed++)
        word_publish(out->ring + link_freed_at(link_place(channel, out->consumed)),
                     link_lap(channel, out->consumed) + 1);
    return true;
}

static bool is_next_consumed(const struct link_in *in, uint32_t channel) {
    return in->consumed < in->received &&
           word_observe(in->ring + link_freed_at(link_place(channel, in->consumed))) ==
               link_lap(channel, in->consumed) + 1;
}

void link_stream_collect(struct link_session *session, struct link_pair *pair, bool tick) {
    EACH_CHANNEL (channel, pair->ins_open) {
        struct link_in *in = &pair->in[channel];
        while (is_next_consumed(in, channel))
            in->consumed++;

        /* Credit mostly rides on slots going the other way. It gets a control message of its own
         * when a quarter of the ring is owed, or when the stream has been still for a tick. */
        bool due = in->consumed - in->told_consumed >= link_slots(channel) / 4;
        if (tick) {
            uint64_t activity = in->received + in->consumed;
            due |= activity == in->activity_at_tick &&
                   activity != in->told_received + in->told_consumed;
            in->activity_at_tick = activity;
        }
        in->credit_due |= due;
        session->credits_due |= due;
    }
}

/* NOLINTBEGIN(readability-non-const-parameter): it misses a store to an atomic pointer */
bool link_stream_set_recv_ring(struct link_session *session, const struct link_pair *pair,
                               uint32_t channel, uint8_t *ring) {
    struct link_recv_table *page = session->recv_tables[pair->index / LINK_RECV_PAIRS_PER_PAGE];
    if (!page)
        page = calloc(1, sizeof *page);
    if (!page)
        return false;
    page->rings[pair->index % LINK_RECV_PAIRS_PER_PAGE][channel] = ring;
    session->recv_tables[pair->index / LINK_RECV_PAIRS_PER_PAGE] = page;
    return true;
}
/* NOLINTEND(readability-non-const-parameter) */

/* What a put says of itself. */
struct label {
    uint32_t pair, channel, place;
};

static bool read_label(uint32_t tag, uint32_t length, struct label *label) {
    *label = (struct label){tag / LINK_SLOTS_MAX / LINK_STREAMS,
                            tag / LINK_SLOTS_MAX % LINK_STREAMS, tag % LINK_SLOTS_MAX};
    return label->pair < LINK_PAIRS_MAX && label->place < link_slots(label->channel) &&
           length >= sizeof(struct link_header) &&
           length <= put_length_for(link_payload_max(label->channel));
}

/* Like a NIC, it checks only that the put stays inside a ring that was granted. */
uint8_t *link_stream_locate(void *path, uint32_t tag, uint32_t length) {
    const struct link_session *session = ((struct link_path *)path)->session;
    struct label label;
    if (!read_label(tag, length, &label))
        return NULL;
    const struct link_recv_table *page =
        session->recv_tables[label.pair / LINK_RECV_PAIRS_PER_PAGE];
    uint8_t *ring = page ? page->rings[label.pair % LINK_RECV_PAIRS_PER_PAGE][label.channel] : NULL;
    return ring ? ring + link_payload_at(label.channel, label.place) - lead_of(length) : NULL;
}

/* False if the slot is not one that the peer could have sent. */
static bool take_slot(struct link_pair *pair, struct label label, uint32_t length) {
    struct link_in *in = &pair->in[label.channel];
    uint32_t ahead = link_place(label.channel, label.place - in->received);
    uint64_t sequence = in->received + ahead;
    if (!in->ring || in->ahead >> ahead & 1 || sequence >= in->consumed + link_slots(label.channel))
        return false;
    const struct link_header *header = link_header_in(in->ring, label.channel, label.place);
    if (header->sequence != (uint32_t)sequence || header->generation != pair->generation ||
        header->length != length - lead_of(length))
        return false;
    /* The executor is waiting for the slot, and seldom for the credit. */
    uint32_t credit = header->credit;
    word_publish(in->ring + link_ready_at(label.place), link_lap(label.channel, sequence) + 1);
    for (in->ahead |= 1U << ahead; in->ahead & 1; in->ahead >>= 1)
        in->received++;
    return link_stream_credit(pair, label.channel, credit, credit);
}

void link_stream_landed(void *owner, uint32_t tag, uint32_t length) {
    struct link_path *path = owner;
    struct link_session *session = path->session;
    struct label label;
    if (transport_is_broken(path->transport))
        return;
    bool is_to_be_told = length >= LINK_LARGE_PUT && !path->transport->confirms;
    path->landed_bytes += is_to_be_told ? length : 0;
    path->slot_landed_at = session->now;
    session->moved = true;
    link_health_hear(path);
    path->ctrl_msg_due |= session->compares_paths && is_to_be_told;

    bool fits = read_label(tag, length, &label);
    if (label.channel != LINK_TRANSIT)
        session->worked_at = session->now;
    struct link_pair *pair = label.pair < session->pair_count ? session->pairs[label.pair] : NULL;
    bool wanted = pair && pair->stage == LINK_OPEN && pair->peer_stage <= LINK_OPEN;
    if (wanted && pair->on_wake)
        link_pair_wake(pair);
    if (!fits || (wanted && !take_slot(pair, label, length)))
        transport_break(path->transport, "the peer sent a slot that was not due");
}

void link_stream_report(struct link_session *session, struct link_pair *pair, uint32_t path) {
    EACH_CHANNEL (channel, pair->ins_open) {
        struct link_in *in = &pair->in[channel];
        uint8_t bytes[64];
        struct writer message = writer_on(bytes, sizeof bytes);
        link_pair_put_name(pair, LINK_SAY_HAVE, &message);
        put_u32(&message, channel);
        put_u32(&message, path);
        put_u64(&message, in->received);
        put_u32(&message, in->ahead);
        link_session_say(session, &message);
        /* The last credit may have gone down with the path. */
        in->credit_due = session->credits_due = true;
        link_pair_wake(pair);
    }
}

bool link_stream_recover(struct link_pair *pair, struct reader *report) {
    uint32_t channel = get_count(report, LINK_STREAMS - 1);
    uint32_t path = get_u32(report);
    uint64_t received = get_u64(report);
    uint32_t ahead = get_u32(report);
    struct link_out *out = &pair->out[channel];
    if (report->failed || received > out->sent)
        return false;
    for (uint64_t sequence = MAX(received, out->received); sequence < out->sent; sequence++) {
        uint32_t place = link_place(channel, sequence);
        bool arrived = sequence - received < LINK_SLOTS_MAX && ahead >> (sequence - received) & 1;
        if (out->via[place] == path && !arrived)
            out->resend |= 1U << place;
    }
    return true;
}

static bool has_nothing_to_send(const struct link_pair *pair, bool until_received) {
    EACH_CHANNEL (channel, pair->outs_open) {
        const struct link_out *out = &pair->out[channel];
        if (out->resend || is_published(out, channel) ||
            (until_received && out->received < out->sent))
            return false;
    }
    return true;
}

static bool owes_credit(const struct link_pair *pair) {
    EACH_CHANNEL (channel, pair->ins_open) {
        const struct link_in *in = &pair->in[channel];
        if (in->credit_due || in->told_received != in->received ||
            in->told_consumed != in->consumed || is_next_consumed(in, channel))
            return true;
    }
    return false;
}

bool link_pair_is_idle(const struct link_pair *pair) {
    if (pair->session->lost[0])
        return true;
    /* Slots may overtake the peer's OPEN, which wakes the pair when it comes. */
    return !link_pair_is_live(pair) || (has_nothing_to_send(pair, false) && !owes_credit(pair));
}

bool link_pair_is_sent(const struct link_session *session, const struct link_pair *pair) {
    return session->lost[0] || !link_pair_is_live(pair) ||
           (!session->backed_up && has_nothing_to_send(pair, false));
}

bool link_pair_is_delivered(const struct link_session *session, const struct link_pair *pair) {
    return session->lost[0] || !link_pair_is_live(pair) || has_nothing_to_send(pair, true);
}
