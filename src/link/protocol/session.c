/* A session's paths, its turn, and its command stream. */
#include "link/protocol/private.h"

/* While slots land by better paths. */
#define STANDBY_POLL (10 * MILLISECOND)

void link_session_init(struct link_session *session, const struct link_events *events,
                       struct link_bus *buses, int64_t now) {
    *session = (struct link_session){
        .events = events, .buses = buses, .now = now, .heard_at = now, .tier = LINK_NO_TIER};
    /* Enough for everyday use, so that the threads that drive a session need not allocate. */
    (void)RESERVE(session->commands_out.bytes, session->commands_out.capacity,
                  4 * TRANSPORT_CTRL_MSG_MAX);
    (void)RESERVE(session->commands_in.bytes, session->commands_in.capacity,
                  4 * TRANSPORT_CTRL_MSG_MAX);
}

struct link_path *link_session_find_path(const struct link_session *session, uint32_t id) {
    struct link_path *path = session->paths;
    while (path && path->id != id)
        path = path->next;
    return path;
}

struct link_path *link_session_add_path(struct link_session *session,
                                        struct transport_path *transport, uint32_t id,
                                        const struct link_traits *traits, bool made_here) {
    struct link_path *path = session->lost[0] ? NULL : malloc(sizeof *path);
    if (!path) {
        transport->ops->close(transport);
        return NULL;
    }
    *path = (struct link_path){.transport = transport,
                               .session = session,
                               .id = id,
                               .traits = *traits,
                               .heard_at = session->now,
                               .may_speak = made_here,
                               .ctrl_msg_due = true};
    link_stripe_add_path(path);
    struct link_path **last = &session->paths;
    while (*last)
        last = &(*last)->next;
    return *last = path;
}

void link_session_say(struct link_session *session, const struct writer *message) {
    uint32_t length = (uint32_t)message->used;
    if (session->lost[0])
        return;
    if (message->failed || length > LINK_COMMAND_MAX ||
        !queue_push(&session->commands_out, &length, sizeof length) ||
        !queue_push(&session->commands_out, message->bytes, length))
        link_session_lose(session, "a control message could not be queued");
}

static void close_path(struct link_path *path) {
    link_stripe_remove_path(path);
    link_loss_remove_path(path);
    path->transport->ops->close(path->transport);
    free(path);
}

static void close_paths(struct link_session *session) {
    while (session->paths) {
        struct link_path *path = session->paths;
        session->paths = path->next;
        close_path(path);
    }
    session->chosen = session->nic_pairs = 0;
    session->tier = LINK_NO_TIER;
}

void link_session_lose(struct link_session *session, const char *why) {
    if (!session->lost[0])
        base_format(session->lost, sizeof session->lost, "%s", why);
    close_paths(session);
    for (uint32_t i = 0; i < session->pair_count; i++)
        if (session->pairs[i])
            link_pair_mark_gone(session->pairs[i]);
}

void link_session_free(struct link_session *session) {
    close_paths(session);
    while (session->pair_count)
        link_pair_free(session, session->pairs[session->pair_count - 1]);
    free((void *)session->pairs);
    free(session->tombstones);
    for (size_t page = 0; page < COUNT_OF(session->recv_tables); page++)
        free(session->recv_tables[page]);
    queue_free(&session->commands_out);
    queue_free(&session->commands_in);
}

static void report_arrivals(struct link_session *session, uint32_t path) {
    for (uint32_t i = 0; i < session->pair_count; i++)
        /* Live or not: slots may have overtaken the peer's OPEN on another path. */
        if (session->pairs[i] && session->pairs[i]->stage == LINK_OPEN)
            link_stream_report(session, session->pairs[i], path);
}

/* Closing the transport comes first: only then is what has arrived by this path final. */
static void fence(struct link_session *session, struct link_path **at) {
    struct link_path *path = *at;
    uint32_t id = path->id;
    bool had_worked = path->heard && path->traits.tier != LINK_RELAY;
    *at = path->next;
    session->events->path_lost(session, path);
    close_path(path);

    uint8_t bytes[8];
    struct writer message = writer_on(bytes, sizeof bytes);
    put_u8(&message, LINK_SAY_FENCED);
    put_u32(&message, id);
    link_session_say(session, &message);
    if (had_worked)
        session->fenced_up_to = link_commands_end(session);
    report_arrivals(session, id);
    link_health_choose(session);
    session->moved = true;
}

static void fence_broken_paths(struct link_session *session) {
    for (struct link_path **at = &session->paths; *at;) {
        if (transport_is_broken((*at)->transport)) {
            fence(session, at);
            at = &session->paths;
        } else {
            at = &(*at)->next;
        }
    }
}

bool link_session_has_fenced(const struct link_session *session, uint32_t id) {
    return session->fenced_ids[id % COUNT_OF(session->fenced_ids)] == id;
}

static void take_fence(struct link_session *session, uint32_t id) {
    struct link_path *path = link_session_find_path(session, id);
    session->fenced_ids[id % COUNT_OF(session->fenced_ids)] = id;
    if (path)
        transport_break(path->transport, "the other end gave it up");
    else /* The peer may have taken the path up after this end's own report. */
        report_arrivals(session, id);
}

static bool obey(struct link_session *session, struct reader *message) {
    uint8_t kind = get_u8(message);
    if (kind >= LINK_SAY_OWNER) {
        session->events->message(session, kind, message);
    } else if (kind == LINK_SAY_FENCED) {
        take_fence(session, get_u32(message));
    } else if (kind == LINK_SAY_LOSS) {
        link_loss_take_figures(session, message);
    } else if (!link_pair_obey(session, kind, message)) {
        return false;
    }
    return !message->failed;
}

static void obey_commands(struct link_session *session) {
    struct queue *queue = &session->commands_in;
    uint32_t length;
    while (queue_length(queue) >= sizeof length && !session->lost[0]) {
        memcpy(&length, queue_front(queue), sizeof length);
        if (length <= LINK_COMMAND_MAX && queue_length(queue) < sizeof length + length)
            return;
        struct reader message = reader_on(queue_front(queue) + sizeof length, length);
        if (length > LINK_COMMAND_MAX || !obey(session, &message)) {
            link_session_lose(session, "it sent a malformed control message");
            return;
        }
        queue_drop(queue, sizeof length + length);
    }
}

void link_session_begin(struct link_session *session, int64_t now, bool tick) {
    session->now = now;
    link_health_choose(session);
    /* One long stream can keep a transport full. It must starve neither control messages nor other
     * pairs. */
    LIST_EACH (path, session->paths) {
        if (path->ctrl_msg_refused)
            link_ctrl_msg_send(path);
    }
    EACH_AWAKE (pair, session, 0) {
        if (link_pair_is_live(pair))
            link_stream_collect(session, pair, tick);
    }
}

/* Serves the pairs whose indices lie from `first` to before `end`. */
static bool put_between(struct link_session *session, uint32_t first, uint32_t end) {
    bool any = false;
    EACH_AWAKE (pair, session, first) {
        if (pair->index >= end)
            break;
        if (link_pair_is_live(pair) && link_stream_send(session, pair)) {
            session->first_pair = pair->index + 1;
            any = true;
        }
    }
    return any;
}

bool link_session_put(struct link_session *session) {
    uint32_t first = session->first_pair;
    bool any = put_between(session, first, LINK_PAIRS_MAX);
    return put_between(session, 0, first) || any;
}

/* Control messages come after slots, which have carried what credit they could. They acknowledge
 * control messages that the previous turn has obeyed. */
void link_session_flush(struct link_session *session, bool tick) {
    session->backed_up = false;
    if (tick)
        link_loss_pad(session);
    LIST_EACH (path, session->paths) {
        path->ctrl_msg_due |= tick && link_health_wants_heartbeat(path);
        link_ctrl_msg_send(path);
        session->backed_up |= !path->transport->ops->flush(path->transport);
    }
}

void link_session_send(struct link_session *session, int64_t now, bool tick) {
    link_session_begin(session, now, tick);
    while (link_session_put(session))
        continue;
    link_session_flush(session, tick);
}

static bool are_slots_landing(const struct link_session *session) {
    LIST_EACH (path, session->paths) {
        if (path->chosen && session->now - path->slot_landed_at < 2 * MILLISECOND)
            return true;
    }
    return false;
}

/* A standby path has only heartbeats, and to poll one is a system call that every rank of a running
 * call waits for. For a while after a change, though, the two ends may have chosen differently. */
static bool is_due_for_a_poll(const struct link_path *path, bool tick) {
    const struct link_session *session = path->session;
    if (path->traits.tier <= session->tier || session->now - path->slot_landed_at <= LINK_HEARTBEAT)
        return true;
    return tick && (session->now - path->polled_at >= STANDBY_POLL || !are_slots_landing(session));
}

void link_session_receive(struct link_session *session, bool tick) {
    LIST_EACH (path, session->paths) {
        struct transport_sink sink = {link_stream_locate, link_stream_landed, link_ctrl_msg_take,
                                      path};
        int64_t since_slot = session->now - path->slot_landed_at;
        if (!is_due_for_a_poll(path, tick))
            continue;
        /* Part of a slot counts as movement; a heartbeat does not. */
        if (path->transport->ops->poll(path->transport, &sink, tick) && since_slot < MILLISECOND)
            session->moved = true;
        path->polled_at = session->now;
        if (path->transport->confirms)
            link_stripe_count_delivery(path, path->transport->confirmed);
    }
}

void link_session_settle(struct link_session *session, bool tick) {
    obey_commands(session);
    if (tick)
        link_health_judge(session);
    fence_broken_paths(session);
}

bool link_session_is_in_use(const struct link_session *session) {
    for (uint32_t i = 0; i < session->pair_count; i++) {
        const struct link_pair *pair = session->pairs[i];
        if (pair && pair->name.group != LINK_TRANSIT_GROUP && pair->stage == LINK_OPEN &&
            pair->peer_stage <= LINK_OPEN)
            return true;
    }
    return false;
}
