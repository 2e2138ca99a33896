/* A transit is a pair like a communicator's, with the mesh as the executor at both ends. So a hop
 * has credits, stripes and failover between its halves with no code of its own. A slot holds
 * frames, each with its length in front. */
#include "link/protocol/private.h"
#include "link/protocol/relay.h"

static bool open_transit(struct link_contact *contact, uint32_t level) {
    struct link_transit *transit = &contact->transits[level];
    struct link_session *session = &contact->session;
    struct link_block **blocks = transit->blocks;
    for (int i = 0; i < 2; i++)
        if (!blocks[i] && !(blocks[i] = contact->mesh->owner->take_ring(contact)))
            return false;
    transit->pair = link_pair_find(session, (struct link_name){LINK_TRANSIT_GROUP, level, level});
    if (!transit->pair)
        return false;
    for (int i = 0; i < 2; i++)
        memset(blocks[i]->bytes, 0, LINK_RING_HEAD);
    link_pair_open(session, transit->pair, &(struct writer){0});
    link_pair_open_in(session, transit->pair, LINK_TRANSIT, blocks[0]->bytes, &blocks[0]->region);
    link_pair_open_out(transit->pair, LINK_TRANSIT, blocks[1]->bytes, &blocks[1]->region, 0);
    return true;
}

void link_transit_tend(struct link_contact *contact) {
    EACH_CHANNEL (level, contact->transits_wanted & ~contact->transits_open) {
        if (open_transit(contact, level))
            contact->transits_open |= 1U << level;
    }
}

static void ask_for(struct link_contact *contact, uint32_t level) {
    uint8_t bytes[8];
    struct writer message = writer_on(bytes, sizeof bytes);
    contact->transits_wanted |= 1U << level;
    put_u8(&message, LINK_SAY_TRANSIT);
    put_u32(&message, level);
    link_session_say(&contact->session, &message);
    contact->session.moved = true;
}

static struct link_header *header_of(const struct link_block *ring, uint64_t sequence) {
    return link_header_in(ring->bytes, LINK_TRANSIT, sequence);
}

/* False if the slot has no room for it. */
static bool append(struct link_header *slot, const struct link_frame *frame) {
    struct writer rest =
        writer_on((uint8_t *)(slot + 1) + slot->length, LINK_TRANSIT_PAYLOAD - slot->length);
    put_u32(&rest, (uint32_t)(frame->head.left + frame->body.left));
    put_bytes(&rest, frame->head.bytes, frame->head.left);
    put_bytes(&rest, frame->body.bytes, frame->body.left);
    slot->length += rest.failed ? 0 : (uint32_t)rest.used;
    return !rest.failed;
}

/* Heartbeats come at their own pace, however slow a hop is. If each took a slot they could take
 * them all, so a control message joins the last slot for as long as no transport has had that. */
static bool ride_along(const struct link_transit *transit, const struct link_frame *frame) {
    return frame->is_ctrl_msg && transit->pair->out[LINK_TRANSIT].sent < transit->written &&
           append(header_of(transit->blocks[1], transit->written - 1), frame);
}

static bool take_turn(struct link_mesh *mesh, struct link_transit *transit, uint64_t *ticket) {
    uint32_t place = link_place(LINK_TRANSIT, transit->written);
    if (mesh->turns < transit->claim_ends && transit->claim < *ticket)
        return false;
    if (word_observe(transit->blocks[1]->bytes + link_freed_at(place)) !=
        link_lap(LINK_TRANSIT, transit->written)) {
        transit->claim = *ticket;
        transit->claim_ends = mesh->turns + 2;
        return false;
    }
    transit->claim_ends = 0;
    *ticket = ++mesh->last_ticket;
    return true;
}

bool link_transit_write(struct link_contact *contact, uint32_t level,
                        const struct link_frame *frame, uint64_t *ticket) {
    struct link_transit *transit = &contact->transits[level];
    if (!frame->is_hushed)
        contact->session.worked_at = contact->mesh->now;
    if (!(contact->transits_wanted >> level & 1))
        ask_for(contact, level);
    if (!(contact->transits_open >> level & 1))
        return false;
    if (ride_along(transit, frame))
        return true;
    if (!take_turn(contact->mesh, transit, ticket))
        return false;
    uint64_t sequence = transit->written++;
    struct link_header *slot = header_of(transit->blocks[1], sequence);
    *slot = (struct link_header){.sequence = (uint32_t)sequence};
    (void)append(slot, frame); /* Any frame fits in an empty slot. */
    word_publish(transit->blocks[1]->bytes + link_ready_at(link_place(LINK_TRANSIT, sequence)),
                 link_lap(LINK_TRANSIT, sequence) + 1);
    contact->transit_written = true;
    return true;
}

/* False if a frame has to wait. What follows a malformed length is dropped. */
static bool read_slot(struct link_contact *contact, uint32_t level, link_frame_server *serve) {
    struct link_transit *transit = &contact->transits[level];
    const struct link_header *slot = header_of(transit->blocks[0], transit->read);
    struct reader rest = reader_on(slot + 1, MIN(slot->length, LINK_TRANSIT_PAYLOAD));
    get_view(&rest, transit->served_bytes);
    for (struct reader frame; !(frame = get_blob(&rest)).failed;) {
        if (!serve(contact, level, &frame))
            return false;
        transit->served_bytes = (uint32_t)(rest.bytes - (const uint8_t *)(slot + 1));
    }
    transit->served_bytes = 0;
    return true;
}

void link_transit_read(struct link_contact *contact, uint32_t level, link_frame_server *serve) {
    struct link_transit *transit = &contact->transits[level];
    uint8_t *ring = transit->blocks[0]->bytes;
    for (;; transit->read++) {
        uint32_t place = link_place(LINK_TRANSIT, transit->read);
        uint32_t lap = link_lap(LINK_TRANSIT, transit->read);
        if (word_observe(ring + link_ready_at(place)) != lap + 1 ||
            !read_slot(contact, level, serve))
            return;
        word_publish(ring + link_freed_at(place), lap + 1);
    }
}

void link_transit_free(struct link_contact *contact) {
    EACH_CHANNEL (level, contact->transits_wanted) {
        struct link_transit *transit = &contact->transits[level];
        if (transit->pair)
            link_pair_free(&contact->session, transit->pair);
        for (int i = 0; i < 2; i++)
            if (transit->blocks[i])
                contact->mesh->owner->give_ring(contact, transit->blocks[i]);
        *transit = (struct link_transit){0};
    }
    contact->transits_wanted = contact->transits_open = 0;
}
