/* A frame is an envelope, and then the bytes of one put or control message:
 *
 *   u8   flags
 *   u8   which of the session's relayed paths this is
 *   u32  the session's incarnation
 *   u32  the path's id
 *   u32  the frame's number on the path; the dialling end's first one makes the path
 *   u32  a put's tag
 *   u32  hops, then a u64 for each node of the route */
#include "link/protocol/relay.h"

#include "link/protocol/private.h"

/* The map may lag behind a direct path by this much without meaning anything. */
#define MAP_LAG (200 * MILLISECOND)
/* Each hop of a new path may first have to make its rings. The way may also be only congested, and
 * then each new attempt would queue behind the last, so each timeout doubles the next. */
#define FIRST_WORD_PATIENCE (2 * SECOND)
#define DOUBLINGS_MAX 3
#define STALL_MEMORY (30 * SECOND)
#define QUERY_EVERY SECOND

enum {
    IS_PUT = 1,
    IS_FRESH = 2,   /* the sender has never heard from the receiver */
    IS_NEEDED = 4,  /* a communicator depends on the path */
    IS_REFUSAL = 8, /* the session is over at the sender; there are no bytes */
    IS_QUERY = 16,  /* from the answering end, for a refusal if one is due; there are no bytes */
    IS_HUSHED = 32, /* it need wake nobody on its way */
};

struct envelope {
    uint8_t flags, which;
    uint32_t incarnation, id, number, tag;
    struct link_route route;
};

_Static_assert(sizeof(uint32_t) + sizeof(struct envelope) + LINK_PAYLOAD_ALIGNMENT +
                       LINK_BULK_PAYLOAD <=
                   LINK_TRANSIT_PAYLOAD,
               "any slot fits in one frame");

struct link_relay {
    struct transport_path base;
    struct link_contact *contact;
    struct link_path *path;
    struct envelope next; /* to go out */
    uint32_t received;
    uint64_t ticket;
    uint64_t adverts_seen; /* see count_adverts */
};

static void put_envelope(struct writer *frame, const struct envelope *envelope) {
    const struct link_route *route = &envelope->route;
    put_u8(frame, envelope->flags);
    put_u8(frame, envelope->which);
    put_u32(frame, envelope->incarnation);
    put_u32(frame, envelope->id);
    put_u32(frame, envelope->number);
    put_u32(frame, envelope->tag);
    put_u32(frame, route->hops);
    put_bytes(frame, route->nodes, (route->hops + 1) * sizeof route->nodes[0]);
}

static bool get_envelope(struct reader *frame, struct envelope *envelope) {
    struct link_route *route = &envelope->route;
    envelope->flags = get_u8(frame);
    envelope->which = get_u8(frame);
    envelope->incarnation = get_u32(frame);
    envelope->id = get_u32(frame);
    envelope->number = get_u32(frame);
    envelope->tag = get_u32(frame);
    route->hops = get_count(frame, LINK_HOPS_MAX);
    get_bytes(frame, route->nodes, (route->hops + 1) * sizeof route->nodes[0]);
    return !frame->failed && envelope->which < LINK_ROUTES_EACH && route->hops > 1;
}

static struct link_contact *find_neighbour(const struct link_mesh *mesh, uint64_t node) {
    struct link_contact *contact = link_mesh_find(mesh, node);
    return contact && contact->adjacent ? contact : NULL;
}

static struct link_frame frame_of(const struct envelope *envelope, struct reader head,
                                  struct reader body) {
    return (struct link_frame){.head = head,
                               .body = body,
                               .is_ctrl_msg = !(envelope->flags & IS_PUT),
                               .is_hushed = envelope->flags & IS_HUSHED};
}

static bool launch(const struct link_mesh *mesh, const struct envelope *envelope,
                   struct reader body, uint64_t *ticket) {
    struct link_contact *first = find_neighbour(mesh, envelope->route.nodes[1]);
    uint8_t bytes[sizeof *envelope];
    struct writer head = writer_on(bytes, sizeof bytes);
    put_envelope(&head, envelope);
    struct link_frame frame = frame_of(envelope, reader_on(bytes, head.used), body);
    return first && link_transit_write(first, 0, &frame, ticket);
}

static bool send_frame(struct link_relay *relay, uint8_t flags, uint32_t tag, const uint8_t *bytes,
                       uint32_t length) {
    relay->next.flags = flags | (relay->base.hushed ? IS_HUSHED : 0);
    relay->next.tag = tag;
    if (transport_is_broken(&relay->base) ||
        !launch(relay->contact->mesh, &relay->next, reader_on(bytes, length), &relay->ticket))
        return false;
    relay->next.number++;
    return true;
}

static bool relay_put(struct transport_path *transport, const struct transport_put *put) {
    return send_frame((struct link_relay *)transport, IS_PUT | IS_NEEDED, put->tag, put->bytes,
                      put->length);
}

static bool relay_ctrl_msg(struct transport_path *transport, const uint8_t *ctrl_msg,
                           uint32_t length) {
    struct link_relay *relay = (struct link_relay *)transport;
    const struct link_session *session = &relay->contact->session;
    uint8_t flags =
        (session->ever_heard ? 0 : IS_FRESH) | (link_session_is_in_use(session) ? IS_NEEDED : 0);
    return send_frame(relay, flags, 0, ctrl_msg, length);
}

/* The neighbours' sessions do the sending, and link_relay_serve the delivering. */
static bool relay_flush(struct transport_path *transport) {
    (void)transport;
    return true;
}

static bool relay_poll(struct transport_path *transport, const struct transport_sink *sink,
                       bool thorough) {
    (void)transport, (void)sink, (void)thorough;
    return false;
}

/* This is the fence: a frame that is still on its way will find no path with its id. */
static void relay_close(struct transport_path *transport) {
    struct link_relay *relay = (struct link_relay *)transport;
    struct link_relay **entry = &relay->contact->relays[relay->next.which];
    if (*entry == relay)
        *entry = NULL;
    free(relay);
}

static struct link_traits traits_of(const struct link_mesh *mesh, const struct link_route *route) {
    const struct link_contact *first = link_mesh_find(mesh, route->nodes[1]);
    struct link_traits traits = {.tier = LINK_RELAY,
                                 .speed = first ? link_session_speed(&first->session) : 0,
                                 .patience = FIRST_WORD_PATIENCE,
                                 .name = "a relay through"};
    for (uint32_t hop = 1; hop < route->hops; hop++) {
        const struct link_advert *advert = link_map_find(&mesh->map, route->nodes[hop]);
        base_append(traits.name, sizeof traits.name, "%s %s", hop > 1 ? "," : "",
                    advert ? advert->host : "another node");
    }
    return traits;
}

/* How many adverts the processes between the ends have made, as far as the map knows. */
static uint64_t count_adverts(const struct link_map *map, const struct link_route *route) {
    uint64_t count = 0;
    for (uint32_t hop = 1; hop < route->hops; hop++) {
        const struct link_advert *advert = link_map_find(map, route->nodes[hop]);
        count += advert ? advert->version : 0;
    }
    return count;
}

static void open_relay(struct link_contact *contact, const struct envelope *first) {
    static const struct transport_ops ops = {
        "relay", relay_put, relay_ctrl_msg, relay_flush, relay_poll, relay_close, NULL, NULL, NULL};
    struct link_relay *relay = malloc(sizeof *relay);
    if (!relay)
        return;
    *relay = (struct link_relay){.base = {.ops = &ops, .fd = -1},
                                 .contact = contact,
                                 .next = *first,
                                 .adverts_seen = count_adverts(&contact->mesh->map, &first->route)};
    struct link_traits traits = traits_of(contact->mesh, &first->route);
    if (contact->mesh->now - contact->relay_stalled_at > STALL_MEMORY)
        contact->relay_stalls = 0;
    traits.doublings = MIN(contact->relay_stalls, DOUBLINGS_MAX);
    struct link_path *path =
        link_session_add_path(&contact->session, &relay->base, first->id, &traits,
                              link_contact_is_dialled_from_here(contact));
    if (!path)
        return;
    relay->path = path;
    contact->relays[first->which] = relay;
    contact->last_relay_ids[first->which] = first->id;
}

/* The sibling may have been made from an earlier map, in which its route was numbered otherwise. */
static bool find_route(struct link_contact *contact, uint32_t which, struct link_route *route) {
    const struct link_relay *sibling = contact->relays[!which];
    struct link_map *map = &contact->mesh->map;
    if (!link_map_find_route(map, contact->node, which, route))
        return false;
    bool taken =
        sibling && sibling->next.route.hops == route->hops &&
        !memcmp(sibling->next.route.nodes, route->nodes, route->hops * sizeof *route->nodes);
    return !taken || contact->relays[which] ||
           link_map_find_route(map, contact->node, !which, route);
}

static void tend_as_maker(struct link_contact *contact, uint32_t which) {
    struct link_mesh *mesh = contact->mesh;
    struct link_relay *relay = contact->relays[which];
    struct envelope first = {.which = (uint8_t)which, .incarnation = contact->incarnation};
    bool direct = contact->adjacent && mesh->now - contact->joined_at < MAP_LAG;
    bool wanted = contact->probed && !direct && contact->session.tier != LINK_SHM &&
                  find_route(contact, which, &first.route) && first.route.hops > 1;
    if (relay && (direct ? contact->joined_at == mesh->now
                         : !wanted || first.route.hops < relay->next.route.hops)) {
        transport_break(&relay->base, "there is a better way");
    } else if (!relay && wanted) {
        first.id = ++contact->last_id;
        open_relay(contact, &first);
    }
}

/* A maker that has given this process up makes no more paths, and so cannot say that it has. */
static void query_maker(struct link_contact *contact) {
    struct link_mesh *mesh = contact->mesh;
    struct envelope query = {.flags = IS_QUERY, .incarnation = contact->incarnation};
    if (contact->session.paths || !contact->session.ever_heard ||
        mesh->now - contact->queried_at < QUERY_EVERY)
        return;
    contact->queried_at = mesh->now;
    if (link_map_find_route(&mesh->map, contact->node, 0, &query.route) && query.route.hops > 1)
        (void)launch(mesh, &query, (struct reader){0}, &(uint64_t){0});
}

/* A process that drops a frame has lost its next hop, and says so in an advert. If a later advert
 * has overwritten that one unseen, a path's only frame may be gone, and no gap will show it. */
static void check_route(struct link_relay *relay) {
    const struct link_map *map = &relay->contact->mesh->map;
    uint64_t adverts = count_adverts(map, &relay->next.route);
    if (!link_map_allows(map, &relay->next.route))
        transport_break(&relay->base, "a cable on the way has failed");
    else if (!relay->path->heard && adverts - relay->adverts_seen > 1)
        transport_break(&relay->base, "a cable on the way may have failed for a moment");
    relay->adverts_seen = adverts;
}

void link_relay_tend(struct link_contact *contact) {
    /* The other end's map may be behind, so only the maker goes by it. */
    if (!link_contact_is_dialled_from_here(contact)) {
        query_maker(contact);
        return;
    }
    for (uint32_t which = 0; which < LINK_ROUTES_EACH; which++) {
        if (contact->relays[which])
            check_route(contact->relays[which]);
        tend_as_maker(contact, which);
    }
}

static struct envelope reversed(const struct envelope *envelope) {
    const struct link_route *there = &envelope->route;
    struct envelope back = *envelope;
    for (uint32_t hop = 0; hop <= there->hops; hop++)
        back.route.nodes[hop] = there->nodes[there->hops - hop];
    return back;
}

/* The last hop may not wait for room. If there is none, the next attempt gets the refusal. */
static void refuse(const struct link_mesh *mesh, const struct envelope *envelope) {
    struct envelope back = reversed(envelope);
    back.flags = IS_REFUSAL;
    (void)launch(mesh, &back, (struct reader){0}, &(uint64_t){0});
}

static struct link_contact *accept_relay(struct link_mesh *mesh, const struct envelope *envelope) {
    struct envelope back = reversed(envelope);
    struct link_contact *contact = link_mesh_admit(
        mesh, envelope->route.nodes[0], envelope->incarnation, envelope->flags & IS_FRESH);
    if (!contact)
        refuse(mesh, envelope);
    if (!contact || envelope->id <= contact->last_relay_ids[envelope->which] ||
        link_session_has_fenced(&contact->session, envelope->id))
        return NULL;
    if (contact->relays[envelope->which])
        transport_break(&contact->relays[envelope->which]->base, "the other end gave it up");
    open_relay(contact, &back);
    return contact;
}

static void take_refusal(const struct link_mesh *mesh, const struct envelope *envelope) {
    struct link_contact *contact = link_mesh_find(mesh, envelope->route.nodes[0]);
    if (contact && contact->incarnation == envelope->incarnation)
        link_liveness_take_rejection(contact);
}

static void deliver(struct link_mesh *mesh, const struct envelope *envelope,
                    const struct reader *frame) {
    uint64_t origin = envelope->route.nodes[0];
    struct link_contact *contact = link_mesh_find(mesh, origin);
    struct link_relay *relay = contact ? contact->relays[envelope->which] : NULL;
    bool known =
        relay && relay->next.id == envelope->id && contact->incarnation == envelope->incarnation;
    if (!known && envelope->number == 0 && origin < mesh->map.own &&
        (contact = accept_relay(mesh, envelope))) {
        relay = contact->relays[envelope->which];
        known = relay && relay->next.id == envelope->id;
    }
    if (!known || transport_is_broken(&relay->base))
        return;
    uint32_t length = (uint32_t)frame->left;
    if (envelope->number != relay->received++) {
        transport_break(&relay->base, "a relay dropped some of it");
    } else if (envelope->flags & IS_PUT) {
        uint8_t *to = link_stream_locate(relay->path, envelope->tag, length);
        if (to)
            memcpy(to, frame->bytes, length);
        link_stream_landed(relay->path, envelope->tag, length);
    } else {
        link_ctrl_msg_take(relay->path, frame->bytes, length);
    }
}

static enum link_need need_of(const struct envelope *envelope) {
    if (envelope->flags & IS_PUT)
        return LINK_IN_USE;
    return envelope->flags & IS_NEEDED ? LINK_NEEDED : LINK_UNNEEDED;
}

/* False if the frame has to wait for room. With no next hop it is dropped: the ends will resend. */
static bool pass_on(struct link_contact *from, const struct envelope *envelope, uint32_t level,
                    const struct reader *frame) {
    struct link_mesh *mesh = from->mesh;
    struct link_contact *next = find_neighbour(mesh, envelope->route.nodes[level + 1]);
    if (!next)
        return true;
    struct link_frame copy = frame_of(envelope, (struct reader){0}, *frame);
    if (!link_transit_write(next, level, &copy, &from->transits[level - 1].ticket))
        return false;
    if (!(envelope->flags & IS_QUERY))
        link_reliances_note(&mesh->reliances, &envelope->route, need_of(envelope), mesh->now);
    if (envelope->flags & IS_PUT)
        mesh->relayed_slot_at = mesh->now;
    return true;
}

static bool serve_frame(struct link_contact *from, uint32_t level, const struct reader *frame) {
    struct link_mesh *mesh = from->mesh;
    struct reader body = *frame;
    struct envelope envelope;
    uint32_t made = level + 1;
    if (!get_envelope(&body, &envelope) || made > envelope.route.hops ||
        envelope.route.nodes[made] != mesh->map.own)
        return true;
    if (made < envelope.route.hops)
        return pass_on(from, &envelope, made, frame);
    if (envelope.flags & IS_REFUSAL)
        take_refusal(mesh, &envelope);
    else if (!(envelope.flags & IS_QUERY))
        deliver(mesh, &envelope, &body);
    else if (!link_mesh_has_session(mesh, envelope.route.nodes[0], envelope.incarnation))
        refuse(mesh, &envelope);
    return true;
}

void link_relay_serve(struct link_contact *neighbour) {
    EACH_CHANNEL (level, neighbour->transits_open)
        link_transit_read(neighbour, level, serve_frame);
}
