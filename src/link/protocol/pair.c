/* A pair of ranks, from its opening to its close, and the commands of each stage. */
#include "link/protocol/private.h"

static void set_awake(const struct link_pair *pair, bool awake) {
    uint64_t *word = &pair->session->awake[pair->index / 64];
    uint64_t bit = (uint64_t)1 << pair->index % 64;
    *word = awake ? *word | bit : *word & ~bit;
}

void link_pair_sleep(struct link_pair *pair, void (*on_wake)(void *sleeper), void *sleeper) {
    pair->on_wake = on_wake;
    pair->sleeper = sleeper;
    set_awake(pair, false);
}

void link_pair_wake(struct link_pair *pair) {
    void (*on_wake)(void *sleeper) = pair->on_wake;
    if (!on_wake)
        return;
    pair->on_wake = NULL;
    set_awake(pair, true);
    on_wake(pair->sleeper);
}

static struct link_pair *find_or_make(struct link_session *session, struct link_name name) {
    /* Nearly every command is about a pair that is in use. */
    EACH_AWAKE (pair, session, 0) {
        if (memcmp(&pair->name, &name, sizeof name) == 0)
            return pair;
    }
    uint32_t index = session->pair_count;
    for (uint32_t i = session->pair_count; i-- > 0;) {
        struct link_pair *pair = session->pairs[i];
        if (!pair)
            index = i;
        else if (memcmp(&pair->name, &name, sizeof name) == 0)
            return pair;
    }
    if (index == LINK_PAIRS_MAX || !RESERVE(session->pairs, session->pair_capacity, index + 1))
        return NULL;
    struct link_pair *pair = calloc(1, sizeof *pair);
    if (!pair)
        return NULL;
    pair->session = session;
    pair->name = name;
    pair->index = index;
    set_awake(pair, true);
    pair->generation = ++session->generation;
    session->pair_count = MAX(session->pair_count, index + 1);
    return session->pairs[index] = pair;
}

static const struct link_tombstone *find_tombstone(const struct link_session *session,
                                                   struct link_name name) {
    for (uint64_t i = 0; i < MIN(session->tombstone_count, LINK_TOMBSTONES); i++)
        if (memcmp(&session->tombstones[i].name, &name, sizeof name) == 0)
            return &session->tombstones[i];
    return NULL;
}

struct link_pair *link_pair_find(struct link_session *session, struct link_name name) {
    struct link_pair *pair = find_or_make(session, name);
    if (!pair)
        return NULL;
    const struct link_tombstone *tombstone = find_tombstone(session, name);
    if (tombstone) {
        pair->stage = pair->peer_stage = LINK_CLOSED;
        memcpy(pair->farewell, tombstone->farewell, sizeof pair->farewell);
    }
    pair->claimed = true;
    return pair;
}

void link_pair_free(struct link_session *session, struct link_pair *pair) {
    set_awake(pair, false);
    session->pairs[pair->index] = NULL;
    while (session->pair_count && !session->pairs[session->pair_count - 1])
        session->pair_count--;
    queue_free(&pair->hello);
    free(pair);
}

void link_pair_put_name(const struct link_pair *pair, enum link_command kind,
                        struct writer *message) {
    put_u8(message, (uint8_t)kind);
    put_u64(message, pair->name.group);
    put_u32(message, pair->name.peer);
    put_u32(message, pair->name.own);
}

void link_pair_mark_gone(struct link_pair *pair) {
    if (pair->gone)
        word_publish(pair->gone, 1);
    link_pair_wake(pair);
}

void link_pair_open(struct link_session *session, struct link_pair *pair,
                    const struct writer *hello) {
    uint8_t bytes[LINK_COMMAND_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    link_pair_put_name(pair, LINK_SAY_OPEN, &message);
    put_u32(&message, pair->index);
    put_u16(&message, pair->generation);
    put_blob(&message, hello->bytes, hello->used);
    if (pair->stage == LINK_UNOPENED) {
        pair->stage = LINK_OPEN;
        link_session_say(session, &message);
    }
    if (session->lost[0] || pair->peer_stage > LINK_OPEN)
        link_pair_mark_gone(pair);
}

static void say_blob(struct link_session *session, const struct link_pair *pair,
                     enum link_command kind, const struct writer *blob) {
    uint8_t bytes[LINK_COMMAND_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    link_pair_put_name(pair, kind, &message);
    put_bytes(&message, blob->bytes, blob->used);
    message.failed |= blob->failed;
    if (pair->stage == LINK_OPEN || (pair->stage == LINK_LEFT && kind == LINK_SAY_OOB_MSG))
        link_session_say(session, &message);
}

void link_pair_add_hello(struct link_session *session, struct link_pair *pair,
                         const struct writer *hello) {
    say_blob(session, pair, LINK_SAY_HELLO, hello);
}

void link_pair_send_oob(struct link_session *session, struct link_pair *pair,
                        const struct writer *oob_msg) {
    say_blob(session, pair, LINK_SAY_OOB_MSG, oob_msg);
}

void link_pair_open_out(struct link_pair *pair, uint32_t channel, uint8_t *ring,
                        const struct transport_region *region, uint64_t bias) {
    struct link_out *out = &pair->out[channel];
    out->ring = ring;
    out->region = region;
    out->bias = bias;
    /* The lap before the first. Hence a slot that is published can always be sent, without waiting
     * for the peer's application, and a process may exit once its last call has completed. */
    for (uint32_t place = 0; place < link_slots(channel); place++)
        word_publish(ring + link_freed_at(place), UINT32_MAX);
    link_stream_start(pair, channel);
}

static void grant(struct link_session *session, const struct link_pair *pair, uint32_t channel) {
    const struct link_in *in = &pair->in[channel];
    struct transport_target target =
        transport_region_target(in->region, in->region ? in->ring : NULL);
    uint8_t bytes[64 + sizeof target];
    struct writer message = writer_on(bytes, sizeof bytes);
    link_pair_put_name(pair, LINK_SAY_GRANT, &message);
    put_u32(&message, channel);
    put_u64(&message, target.address);
    put_bytes(&message, target.keys, sizeof target.keys);
    link_session_say(session, &message);
}

void link_pair_open_in(struct link_session *session, struct link_pair *pair, uint32_t channel,
                       uint8_t *ring, const struct transport_region *region) {
    if (pair->stage != LINK_OPEN)
        return;
    if (!link_stream_set_recv_ring(session, pair, channel, ring)) {
        link_session_lose(session, "this process is out of memory");
        return;
    }
    pair->in[channel].ring = ring;
    pair->in[channel].region = region;
    pair->ins_open |= 1U << channel;
    grant(session, pair, channel);
}

uint64_t link_session_grant_again(struct link_session *session) {
    uint64_t before = link_commands_end(session);
    for (uint32_t i = 0; i < session->pair_count; i++) {
        const struct link_pair *pair = session->pairs[i];
        EACH_CHANNEL (channel, pair && pair->stage == LINK_OPEN ? pair->ins_open : 0)
            grant(session, pair, channel);
    }
    return link_commands_end(session) > before ? link_commands_end(session) : 0;
}

void link_pair_leave(struct link_session *session, struct link_pair *pair, const char *reason) {
    uint8_t bytes[64 + BASE_MESSAGE_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    if (pair->stage >= LINK_LEFT)
        return;
    pair->stage = LINK_LEFT;
    pair->gone = NULL;
    EACH_CHANNEL (channel, pair->ins_open)
        link_stream_set_recv_ring(session, pair, channel, NULL);
    link_pair_put_name(pair, LINK_SAY_LEAVE, &message);
    put_text(&message, reason);
    link_session_say(session, &message);
    pair->left_at = link_commands_end(session);
}

void link_pair_close(struct link_session *session, struct link_pair *pair) {
    uint8_t bytes[32];
    struct writer message = writer_on(bytes, sizeof bytes);
    pair->on_oob_msg = NULL;
    pair->gone = NULL;
    if (pair->stage == LINK_CLOSED)
        return;
    pair->stage = LINK_CLOSED;
    link_pair_put_name(pair, LINK_SAY_CLOSE, &message);
    link_session_say(session, &message);
}

/* A path keeps order. So once a control message on it acknowledges our LEAVE, every slot that the
 * peer ever sent for the pair by that path has landed. */
bool link_pair_is_quiet(const struct link_session *session, const struct link_pair *pair) {
    if (pair->stage != LINK_CLOSED || (pair->peer_stage != LINK_CLOSED && !session->lost[0]))
        return false;
    LIST_EACH (path, session->paths) {
        if (path->acknowledged < pair->left_at)
            return false;
    }
    return true;
}

static bool take_open(struct link_pair *pair, struct reader *message) {
    pair->peer_index = get_count(message, LINK_PAIRS_MAX - 1);
    pair->peer_generation = get_u16(message);
    struct reader hello = get_blob(message);
    if (pair->peer_stage != LINK_UNOPENED)
        return false;
    pair->peer_stage = LINK_OPEN;
    return queue_push(&pair->hello, hello.bytes, hello.left);
}

static bool take_grant(struct link_pair *pair, struct reader *message) {
    uint32_t channel = get_count(message, LINK_STREAMS - 1);
    struct link_out *out = &pair->out[channel];
    bool first = !out->granted;
    out->target.address = get_u64(message);
    get_bytes(message, out->target.keys, sizeof out->target.keys);
    out->granted = true;
    if (first && link_pair_is_live(pair) && !message->failed)
        link_stream_start(pair, channel);
    return true;
}

static bool take_hello(struct link_pair *pair, const struct reader *message) {
    return queue_length(&pair->hello) + message->left <= LINK_COMMAND_MAX &&
           queue_push(&pair->hello, message->bytes, message->left);
}

/* The peer's rings wait for this end's CLOSE, so the session says it for an owner that is absent.
 */
static void take_close(struct link_session *session, struct link_pair *pair) {
    pair->peer_stage = LINK_CLOSED;
    if (pair->claimed)
        return;
    if (!session->tombstones)
        session->tombstones = malloc(LINK_TOMBSTONES * sizeof *session->tombstones);
    if (!session->tombstones)
        return;
    struct link_tombstone *tombstone =
        &session->tombstones[session->tombstone_count++ % LINK_TOMBSTONES];
    tombstone->name = pair->name;
    memcpy(tombstone->farewell, pair->farewell, sizeof pair->farewell);
    link_pair_close(session, pair);
    link_pair_free(session, pair);
}

bool link_pair_obey(struct link_session *session, enum link_command kind, struct reader *message) {
    struct link_name name = {.group = get_u64(message)};
    name.own = get_u32(message);
    name.peer = get_u32(message);
    struct link_pair *pair = message->failed ? NULL : find_or_make(session, name);
    if (!pair)
        return false;
    link_pair_wake(pair);
    switch (kind) {
    case LINK_SAY_OPEN:
        return take_open(pair, message);
    case LINK_SAY_HELLO:
        return take_hello(pair, message);
    case LINK_SAY_OOB_MSG:
        if (pair->on_oob_msg)
            pair->on_oob_msg(pair->listener, pair->name.peer, message);
        return true;
    case LINK_SAY_GRANT:
        return take_grant(pair, message);
    case LINK_SAY_HAVE:
        return !link_pair_is_live(pair) || link_stream_recover(pair, message);
    case LINK_SAY_LEAVE:
        get_text(message, pair->farewell, sizeof pair->farewell);
        pair->peer_stage = LINK_LEFT;
        link_pair_mark_gone(pair);
        return true;
    case LINK_SAY_CLOSE:
        take_close(session, pair);
        return true;
    default:
        return false;
    }
}
