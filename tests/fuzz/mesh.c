/* Control messages, commands, slot arrivals and relay frames, into a mesh that has two neighbours,
 * a communicator with each, and transit rings. Each piece of the input is one event. */
#include "link/protocol/mesh.h"
#include "fuzz.h"
#include "link/word.h"

enum { FAR = 1, BEFORE = 3, OWN = 5, AFTER = 7, BEYOND = 9 };
enum { GROUP = 1, LEVELS = 2, RINGS = 16, CHANNEL = LINK_COLLECTIVE_SMALL };

/* A piece's first byte is the event, then a bit for the neighbour and a bit for the half or level.
 */
enum event { CTRL_MSG, CONTROL, SLOT, FRAME, WAIT, EXECUTE, LEAVE, BREAK, EVENTS };

struct neighbour {
    struct link_contact *contact;
    struct link_pair *pair;
    struct link_block *rings[2]; /* in, out */
    uint32_t written, read, gone;
};

/* What the next poll delivers. */
struct fake_transport {
    struct transport_path base;
    const struct reader *arrival;
    bool is_put;
    uint32_t tag;
};

static struct link_mesh mesh;
static struct neighbour neighbours[2];
static struct link_block rings[RINGS], *spare;
static struct transport_region regions[RINGS];
static bool complained;

static bool fake_put(struct transport_path *transport, const struct transport_put *put) {
    const struct transport_region *region = put->region;
    FUZZ_CHECK(put->bytes >= region->base &&
               put->bytes + put->length <= region->base + region->size);
    FUZZ_CHECK(put->tag < 1U << TRANSPORT_TAG_BITS);
    return !transport_is_broken(transport);
}

static bool fake_ctrl_msg(struct transport_path *transport, const uint8_t *ctrl_msg,
                          uint32_t length) {
    FUZZ_CHECK(ctrl_msg && length && length <= TRANSPORT_CTRL_MSG_MAX);
    return !transport_is_broken(transport);
}

static bool fake_flush(struct transport_path *transport) {
    (void)transport;
    return true;
}

static bool fake_poll(struct transport_path *base, const struct transport_sink *sink,
                      bool thorough) {
    struct fake_transport *transport = (struct fake_transport *)base;
    const struct reader *arrival = transport->arrival;
    (void)thorough;
    transport->arrival = NULL;
    if (!arrival || !arrival->left)
        return false;
    uint32_t length = (uint32_t)arrival->left;
    if (!transport->is_put) {
        sink->on_ctrl_msg(sink->owner, arrival->bytes, length);
        return true;
    }
    uint8_t *to = sink->locate(sink->owner, transport->tag, length);
    if (to)
        memcpy(to, arrival->bytes, length);
    sink->on_put(sink->owner, transport->tag, length);
    return true;
}

static void fake_close(struct transport_path *transport) {
    free(transport);
}

static struct link_contact *make_contact(struct link_mesh *unused) {
    (void)unused;
    return calloc(1, sizeof(struct link_contact));
}

static struct link_block *take_ring(struct link_contact *unused) {
    struct link_block *ring = spare;
    (void)unused;
    spare = ring ? ring->next : NULL;
    return ring;
}

static void give_ring(struct link_contact *unused, struct link_block *ring) {
    (void)unused;
    ring->next = spare;
    spare = ring;
}

static void doubts(struct link_contact *contact) {
    (void)contact;
}

static void take_message(struct link_contact *contact, uint8_t kind, struct reader *message) {
    (void)contact, (void)kind;
    message->failed = true;
}

static void path_lost(struct link_contact *contact, const struct link_path *path) {
    (void)contact;
    complained |= strstr(path->transport->fault, "the peer sent") != NULL;
}

static void on_oob_msg(void *listener, uint32_t peer, struct reader *oob_msg) {
    static uint8_t copy[LINK_COMMAND_MAX];
    FUZZ_CHECK(listener && peer == 1 && oob_msg->left <= sizeof copy);
    get_bytes(oob_msg, copy, oob_msg->left);
}

static void arrive(struct link_path *path, bool is_put, uint32_t tag, const struct reader *bytes) {
    struct fake_transport *transport = (struct fake_transport *)path->transport;
    transport->arrival = bytes;
    transport->is_put = is_put;
    transport->tag = tag % (1U << TRANSPORT_TAG_BITS);
    link_mesh_turn(&mesh, mesh.now, true);
}

/* In a control message that is otherwise right, and that acknowledges everything. */
static void arrive_commands(struct link_path *path, struct reader message) {
    static uint8_t bytes[1 << 17];
    const struct link_session *session = path->session;
    struct writer ctrl_msg = writer_on(bytes, sizeof bytes);
    put_u64(&ctrl_msg, session->commands_sent);
    put_u64(&ctrl_msg, path->flow.put_bytes);
    put_u8(&ctrl_msg, 1);
    put_u8(&ctrl_msg, true);
    put_u8(&ctrl_msg, 0);
    put_u64(&ctrl_msg, session->commands_received);
    if (message.left)
        put_blob(&ctrl_msg, message.bytes, message.left);
    arrive(path, false, 0, &(struct reader){.bytes = bytes, .left = ctrl_msg.used});
}

static void put_slot_header(struct writer *slot, uint64_t sequence, size_t length,
                            uint16_t generation) {
    struct link_header header = {
        .sequence = (uint32_t)sequence, .length = (uint32_t)length, .generation = generation};
    put_bytes(slot, &header, sizeof header);
}

/* In a transit slot that is otherwise right. */
static void arrive_frame(struct link_path *path, uint32_t level, struct reader frame) {
    static uint8_t bytes[1 << 17];
    const struct link_pair *pair = ((struct link_contact *)path->session)->transits[level].pair;
    if (!pair)
        return;
    uint64_t sequence = pair->in[LINK_TRANSIT].received;
    struct writer slot = writer_on(bytes, sizeof bytes);
    put_slot_header(&slot, sequence, frame.left, pair->generation);
    put_bytes(&slot, frame.bytes, frame.left);
    uint32_t stream = pair->index * LINK_STREAMS + LINK_TRANSIT;
    arrive(path, true, stream * LINK_SLOTS_MAX + link_place(LINK_TRANSIT, sequence),
           &(struct reader){.bytes = bytes, .left = slot.used});
}

static void execute(struct neighbour *neighbour) {
    uint8_t *in = neighbour->rings[0]->bytes;
    uint8_t *out = neighbour->rings[1]->bytes;
    uint32_t place = link_place(CHANNEL, neighbour->read);
    uint32_t lap = link_lap(CHANNEL, neighbour->read);
    FUZZ_CHECK(word_observe(in + link_ready_at(place)) - lap <= 1);
    if (word_observe(in + link_ready_at(place)) == lap + 1) {
        word_publish(in + link_freed_at(place), lap + 1);
        neighbour->read++;
    }
    place = link_place(CHANNEL, neighbour->written);
    lap = link_lap(CHANNEL, neighbour->written);
    if (word_observe(out + link_freed_at(place)) == lap) {
        *(struct link_header *)(out + link_header_at(CHANNEL, place)) =
            (struct link_header){.sequence = neighbour->written++, .length = 8};
        word_publish(out + link_ready_at(place), lap + 1);
    }
}

static void leave(struct neighbour *neighbour) {
    struct link_session *session = &neighbour->contact->session;
    if (neighbour->pair && neighbour->pair->stage == LINK_OPEN) {
        link_pair_leave(session, neighbour->pair, "it is done");
        link_pair_close(session, neighbour->pair);
    } else if (neighbour->pair && link_pair_is_quiet(session, neighbour->pair)) {
        link_pair_free(session, neighbour->pair);
        neighbour->pair = NULL;
    }
}

static void play(struct reader *piece) {
    uint8_t first = get_u8(piece);
    enum event event = (first >> 2) % EVENTS;
    struct neighbour *neighbour = &neighbours[first >> 1 & 1];
    struct link_path *path = link_session_find_path(&neighbour->contact->session, 1U + first % 2);
    if (event == EXECUTE)
        execute(neighbour);
    else if (event == LEAVE)
        leave(neighbour);
    else if (event == WAIT)
        for (uint32_t ticks = get_u8(piece) % 16; ticks; ticks--)
            link_mesh_turn(&mesh, mesh.now + LINK_HEARTBEAT, true);
    else if (!path || path->traits.tier == LINK_RELAY)
        return;
    else if (event == BREAK)
        transport_break(path->transport, "no carrier");
    else if (event == CONTROL)
        arrive_commands(path, *piece);
    else if (event == FRAME)
        arrive_frame(path, first % LEVELS, *piece);
    else
        arrive(path, event == SLOT, event == SLOT ? get_u32(piece) : 0, piece);
    link_mesh_turn(&mesh, mesh.now, false);
}

static void play_all(struct reader *input) {
    for (struct reader piece; fuzz_get_piece(input, &piece);)
        play(&piece);
}

static void put_event(struct writer *seed, enum event event, uint32_t neighbour, uint32_t half) {
    put_u8(seed, (uint8_t)(event << 2 | neighbour << 1 | half));
}

static void put_about(struct writer *seed, uint32_t neighbour, enum link_command kind,
                      struct link_name name) {
    put_event(seed, CONTROL, neighbour, 0);
    put_u8(seed, (uint8_t)kind);
    put_bytes(seed, &name, sizeof name);
}

static void put_opening(struct writer *seed, uint32_t neighbour, struct link_name name,
                        uint32_t index, uint32_t channel) {
    FUZZ_PIECE (seed) {
        put_about(seed, neighbour, LINK_SAY_OPEN, name);
        put_u32(seed, index);
        put_u16(seed, 1);
        put_blob(seed, "?", 1);
    }
    FUZZ_PIECE (seed) {
        put_about(seed, neighbour, LINK_SAY_GRANT, name);
        put_u32(seed, channel);
        put_bytes(seed, &(struct transport_target){0}, sizeof(struct transport_target));
    }
}

static void put_advert(struct writer *seed, uint64_t node, uint64_t version, uint64_t a,
                       uint64_t b) {
    FUZZ_PIECE (seed) {
        put_event(seed, CONTROL, node > OWN, 0);
        put_u8(seed, LINK_SAY_ADVERT);
        link_advert_encode(
            &(struct link_advert){
                .node = node, .version = version, .count = 2, .neighbours = (uint64_t[]){a, b}},
            seed);
    }
}

/* What the neighbours say before the input begins. */
static struct reader prologue(void) {
    static uint8_t bytes[4096];
    struct writer seed = writer_on(bytes, sizeof bytes);
    for (uint32_t neighbour = 0; neighbour < 2; neighbour++) {
        put_opening(&seed, neighbour, (struct link_name){GROUP, 0, 1}, 0, CHANNEL);
        for (uint32_t level = 0; level < LEVELS; level++) {
            FUZZ_PIECE (&seed) {
                put_event(&seed, CONTROL, neighbour, level);
                put_u8(&seed, LINK_SAY_TRANSIT);
                put_u32(&seed, level);
            }
            put_opening(&seed, neighbour, (struct link_name){LINK_TRANSIT_GROUP, level, level},
                        1 + level, LINK_TRANSIT);
        }
    }
    return reader_on(bytes, seed.used);
}

static void meet(struct neighbour *neighbour, uint64_t node) {
    static const struct transport_ops ops = {
        "fake", fake_put, fake_ctrl_msg, fake_flush, fake_poll, fake_close, NULL, NULL, NULL};
    *neighbour = (struct neighbour){.contact = link_mesh_meet(&mesh, node)};
    struct link_session *session = &neighbour->contact->session;
    while (neighbour->contact->last_id < 2) {
        struct fake_transport *transport = malloc(sizeof *transport);
        *transport = (struct fake_transport){.base.ops = &ops};
        link_session_add_path(session, &transport->base, ++neighbour->contact->last_id,
                              &(struct link_traits){.tier = LINK_TCP, .patience = SECOND}, true);
    }
    neighbour->contact->probed = true;
    struct link_pair *pair = link_pair_find(session, (struct link_name){GROUP, 0, 1});
    neighbour->pair = pair;
    pair->gone = &neighbour->gone;
    pair->on_oob_msg = on_oob_msg;
    pair->listener = neighbour;
    link_pair_open(session, pair, &(struct writer){0});
    for (int i = 0; i < 2; i++) {
        neighbour->rings[i] = take_ring(NULL);
        memset(neighbour->rings[i]->bytes, 0, LINK_RING_HEAD);
    }
    link_pair_open_in(session, pair, CHANNEL, neighbour->rings[0]->bytes,
                      &neighbour->rings[0]->region);
    link_pair_open_out(pair, CHANNEL, neighbour->rings[1]->bytes, &neighbour->rings[1]->region, 0);
}

/* The communicators take the first four. */
static void stock_rings(void) {
    spare = NULL;
    for (int i = RINGS - 1; i >= 0; i--) {
        regions[i].size = link_ring_bytes(i < 4 ? CHANNEL : LINK_TRANSIT);
        if (!regions[i].base)
            regions[i].base = calloc(1, regions[i].size);
        rings[i] = (struct link_block){.region = regions[i], .bytes = regions[i].base};
        give_ring(NULL, &rings[i]);
    }
}

bool fuzz_mesh(struct reader *input) {
    static const struct link_mesh_owner owner = {make_contact, take_ring, give_ring,
                                                 path_lost,    doubts,    take_message};
    mesh =
        (struct link_mesh){.owner = &owner, .timeout = 2 * SECOND, .now = SECOND, .map.own = OWN};
    complained = false;
    stock_rings();
    meet(&neighbours[0], BEFORE);
    meet(&neighbours[1], AFTER);
    struct reader opening = prologue();
    play_all(&opening);
    FUZZ_CHECK(neighbours[1].contact->adjacent && neighbours[1].pair->outs_open);
    play_all(input);

    for (struct link_contact *contact; (contact = mesh.contacts); free(contact)) {
        complained |= contact->session.lost[0];
        link_mesh_forget(contact);
    }
    link_map_free(&mesh.map);
    return !complained;
}

static void put_ctrl_msg(struct writer *seed, uint32_t credit) {
    put_u64(seed, 0);
    put_u64(seed, 0);
    put_u8(seed, 1);
    put_u8(seed, true);
    put_u8(seed, 1);
    put_bytes(seed, (uint32_t[]){CHANNEL, credit, credit}, 3 * sizeof(uint32_t));
    put_u64(seed, 0);
}

/* With a first slot if the flags say that it is a put, and else with a control message. */
static void put_frame(struct writer *seed, uint8_t flags, uint32_t number,
                      const uint64_t nodes[3]) {
    uint8_t bytes[256];
    struct writer frame = writer_on(bytes, sizeof bytes);
    put_u8(&frame, flags);
    put_u8(&frame, 0);
    put_bytes(&frame, (uint32_t[]){1, 1, number, 0, 2}, 5 * sizeof(uint32_t));
    put_bytes(&frame, nodes, 3 * sizeof *nodes);
    if (flags & 1)
        put_slot_header(&frame, 0, 0, 1);
    else
        put_ctrl_msg(&frame, 0);
    put_blob(seed, bytes, frame.used);
}

static void seed_slots(struct writer *seed) {
    for (uint32_t sequence = 0; sequence < 3; sequence++) {
        FUZZ_PIECE (seed) {
            put_event(seed, SLOT, 0, sequence % 2);
            put_u32(seed, sequence);
            put_slot_header(seed, sequence, 8, 1);
            put_u64(seed, 0);
        }
        FUZZ_PIECE (seed)
            put_event(seed, EXECUTE, 0, 0);
    }
    FUZZ_PIECE (seed) {
        put_event(seed, CTRL_MSG, 0, 1);
        put_ctrl_msg(seed, 1);
    }
    FUZZ_PIECE (seed) {
        put_event(seed, CONTROL, 0, 1);
        put_u8(seed, LINK_SAY_FENCED);
        put_u32(seed, 2);
    }
    FUZZ_PIECE (seed) {
        put_about(seed, 0, LINK_SAY_HAVE, (struct link_name){GROUP, 0, 1});
        put_bytes(seed, (uint32_t[]){CHANNEL, 2, 1, 0, 0}, 5 * sizeof(uint32_t));
    }
}

static void seed_incarnation(struct writer *seed) {
    static const enum link_command kinds[] = {LINK_SAY_HELLO, LINK_SAY_OOB_MSG, LINK_SAY_LEAVE,
                                              LINK_SAY_CLOSE};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        FUZZ_PIECE (seed) {
            put_about(seed, 1, kinds[i], (struct link_name){GROUP, 0, 1});
            put_text(seed, "words");
        }
    }
    FUZZ_PIECE (seed)
        put_event(seed, LEAVE, 1, 0);
}

/* A ring of five, in which the cable to AFTER then fails. */
static void seed_map(struct writer *seed) {
    put_advert(seed, BEFORE, 1, FAR, OWN);
    put_advert(seed, FAR, 1, BEFORE, BEYOND);
    put_advert(seed, BEYOND, 1, FAR, AFTER);
    put_advert(seed, AFTER, 1, OWN, BEYOND);
    put_advert(seed, BEFORE, 2, FAR, OWN);
    for (uint32_t half = 0; half < 2; half++) {
        FUZZ_PIECE (seed)
            put_event(seed, BREAK, 1, half);
    }
    FUZZ_PIECE (seed) {
        put_event(seed, WAIT, 0, 0);
        put_u8(seed, 2);
    }
    put_advert(seed, FAR, LINK_PEER_DEAD, BEFORE, BEYOND);
}

static void seed_frames(struct writer *seed) {
    FUZZ_PIECE (seed) {
        put_event(seed, FRAME, 0, 0);
        put_frame(seed, 0, 0, (uint64_t[]){BEFORE, OWN, AFTER});
        put_frame(seed, 0, 1, (uint64_t[]){BEFORE, OWN, AFTER});
    }
    for (uint32_t number = 0; number < 2; number++) {
        FUZZ_PIECE (seed) {
            put_event(seed, FRAME, 0, 1);
            put_frame(seed, number ? 1 : 2, number, (uint64_t[]){FAR, BEFORE, OWN});
        }
    }
    FUZZ_PIECE (seed) {
        put_event(seed, FRAME, 1, 1);
        put_frame(seed, 8, 0, (uint64_t[]){BEYOND, AFTER, OWN});
    }
}

void fuzz_mesh_seed(uint32_t number, struct writer *seed) {
    static void (*const makers[])(struct writer *) = {seed_slots, seed_incarnation, seed_map,
                                                      seed_frames};
    if (number < COUNT_OF(makers))
        makers[number](seed);
}
