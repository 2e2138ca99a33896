/* Transports that keep the promises of transport.h, and no others.
 *
 * An RDMA transport writes the receiver's memory by itself, polled or not and broken or not, until
 * the receiving end is closed. A socket asks where each piece of a put goes. Both read a put's
 * bytes as late as they may, and go on delivering some of what was sent after the sender has
 * closed. */
#include "sim.h"

enum { HEARTBEAT_BYTES = 27, CREDITS_AT = 18 };

struct message {
    struct message *next;
    int64_t due;
    uint32_t length, tag;
    uint32_t written;      /* of a put */
    const uint8_t *source; /* of a put; NULL for a control message */
    uint8_t *target;
    uint64_t tenant;
    bool confirm;
    uint8_t bytes[];
};

/* Holds the messages on their way to this end. */
struct sim_end {
    struct transport_path base;
    struct connection *connection;
    uint32_t side, node;
    bool closed;
    uint32_t in_flight;
    struct message *first, *last;
    struct message *flying; /* those before it have arrived, and wait for a poll */
    int64_t fails_at;       /* when the transport gives up */
    struct transport_packets own_packets, *packets;
};

struct connection {
    struct connection *next;
    const struct sim_way *way;
    struct sim_end ends[2];
};

static struct connection *connections;

static struct sim_end *other_end(const struct sim_end *end) {
    return &end->connection->ends[!end->side];
}

static struct message *send_message(struct sim_end *from, uint32_t length) {
    struct sim_end *to = other_end(from);
    if (transport_is_broken(&from->base) || to->in_flight >= sim.depth)
        return NULL;
    struct message *message = malloc(sizeof *message + length);
    if (!message)
        sim_fail("out of memory");
    *message =
        (struct message){.due = sim.now + from->connection->way->line->latency, .length = length};
    message->due += sim_loss_send(from->connection->way, from->side, from->packets);
    *(to->first ? &to->last->next : &to->first) = message;
    to->last = message;
    to->flying = to->flying ? to->flying : message;
    to->in_flight++;
    if (!from->base.hushed)
        sim.nodes[to->node].roused_at = sim.now;
    return message;
}

static bool sim_put(struct transport_path *transport, const struct transport_put *put) {
    struct sim_end *end = (struct sim_end *)transport;
    enum link_tier tier = end->connection->way->tier;
    if (tier == LINK_CONTROL_ONLY)
        sim_fail("a slot took a path that is barred to slots");
    if (transport->hushed && put->tag / LINK_SLOTS_MAX % LINK_STREAMS != LINK_TRANSIT)
        sim_fail("a slot was hushed");
    struct message *message = send_message(end, put->length);
    if (!message)
        return false;
    message->tag = put->tag;
    message->confirm = put->confirm;
    message->source = put->bytes;
    message->target = put->region->base + (put->target->address - (uintptr_t)put->region->base);
    message->target += put->offset;
    message->tenant = sim_ring_tenant(put->bytes);
    sim_tallies.management_puts += tier == LINK_MANAGEMENT;
    return true;
}

/* Whether a control message has a command, or credit for a communicator. */
static bool is_awaited(struct reader ctrl_msg) {
    get_view(&ctrl_msg, CREDITS_AT);
    for (uint32_t credits = get_u8(&ctrl_msg); credits; credits--) {
        if (get_u32(&ctrl_msg) % LINK_STREAMS != LINK_TRANSIT)
            return true;
        get_u64(&ctrl_msg);
    }
    return ctrl_msg.left > sizeof(uint64_t);
}

static bool sim_ctrl_msg(struct transport_path *transport, const uint8_t *ctrl_msg,
                         uint32_t length) {
    if (!length || length > TRANSPORT_CTRL_MSG_MAX)
        sim_fail("a control message has %u bytes", length);
    if (transport->hushed && is_awaited(reader_on(ctrl_msg, length)))
        sim_fail("a credit or a command was hushed");
    struct message *message = send_message((struct sim_end *)transport, length);
    if (message)
        memcpy(message->bytes, ctrl_msg, length);
    return message;
}

static bool sim_pad(struct transport_path *transport) {
    struct sim_end *end = (struct sim_end *)transport;
    (void)sim_loss_send(end->connection->way, end->side, end->packets);
    return true;
}

static bool sim_count(const struct transport_path *transport, struct transport_packets *packets) {
    const struct sim_end *end = (const struct sim_end *)transport;
    const struct sim_way *way = end->connection->way;
    bool is_answered = !way->rdma && sim_line_is_whole(way->line) && !other_end(end)->closed;
    *packets = *end->packets;
    packets->since_acknowledged = is_answered ? 0 : SIM_NEVER;
    return true;
}

static bool sim_flush(struct transport_path *transport) {
    (void)transport;
    return true;
}

static void write_up_to(struct message *put, uint8_t *target, uint32_t end) {
    if (target) {
        sim_ring_check_write(target, put->tenant);
        memcpy(target + put->written, put->source + put->written, end - put->written);
    }
    put->written = end;
}

static bool sim_poll(struct transport_path *transport, const struct transport_sink *sink,
                     bool thorough) {
    struct sim_end *end = (struct sim_end *)transport;
    bool any = false;
    (void)thorough;
    for (struct message *message;
         (message = end->first) != end->flying && !transport_is_broken(transport);) {
        any = true;
        if (message->source && message->written < message->length) {
            bool in_part = !message->written && sim_one_in(16);
            write_up_to(message, sink->locate(sink->owner, message->tag, message->length),
                        in_part ? message->length / 2 : message->length);
            if (in_part)
                return sim.nodes[end->node].busy = true;
        }
        if (message->source)
            sink->on_put(sink->owner, message->tag, message->length);
        else
            sink->on_ctrl_msg(sink->owner, message->bytes, message->length);
        end->first = message->next;
        end->in_flight--;
        free(message);
    }
    return any;
}

static void drop_from(struct message **at) {
    for (struct message *message; (message = *at);) {
        *at = message->next;
        sim_tallies.lost_puts += message->source != NULL;
        free(message);
    }
}

static void sim_close(struct transport_path *transport) {
    struct sim_end *end = (struct sim_end *)transport;
    struct sim_end *other = other_end(end);
    end->closed = true;
    drop_from(&end->first);
    end->flying = NULL;
    end->in_flight = 0;

    bool flying = false;
    for (struct message **at = &other->first; *at; at = &(*at)->next) {
        struct message *message = *at;
        flying |= message == other->flying;
        if (flying && sim_one_in(6)) {
            other->flying = message == other->flying ? NULL : other->flying;
            drop_from(at);
            break;
        }
        if (message->source)
            message->source = memcpy(message->bytes, message->source, message->length);
    }
}

void sim_transport_connect(const struct sim_tie *tie, const struct sim_way *way,
                           struct sim_end *ends[2]) {
    static const struct transport_ops ops = {"sim",     sim_put, sim_ctrl_msg, sim_flush, sim_poll,
                                             sim_close, sim_pad, sim_count,    NULL};
    struct connection *connection = malloc(sizeof *connection);
    if (!connection)
        sim_fail("out of memory");
    connection->next = connections;
    connection->way = way;
    connections = connection;
    for (uint32_t side = 0; side < 2; side++) {
        ends[side] = &connection->ends[side];
        *ends[side] = (struct sim_end){.base = {.ops = &ops, .fd = -1, .confirms = way->rdma},
                                       .connection = connection,
                                       .side = side,
                                       .node = tie->nodes[side],
                                       .fails_at = SIM_NEVER};
        ends[side]->base.counters = way->rdma ? way->half : 0;
        ends[side]->packets =
            way->rdma ? sim_loss_device(tie->nodes[side], way) : &ends[side]->own_packets;
    }
}

struct transport_path *sim_transport_of(struct sim_end *end) {
    return &end->base;
}

static void break_end(struct sim_end *end, const char *why) {
    transport_break(&end->base, "%s", why);
    sim.nodes[end->node].busy = true;
}

/* An end learns that the other has closed only if the line can tell it. */
static void notice_trouble(struct sim_end *end) {
    const struct sim_line *line = end->connection->way->line;
    if (end->closed || transport_is_broken(&end->base))
        return;
    bool whole = sim_line_is_whole(line);
    if (!whole && line->shows_cut)
        break_end(end, "no carrier");
    else if (sim.now >= end->fails_at)
        break_end(end, "the transport gave up");
    else if (whole && end->fails_at == SIM_NEVER && other_end(end)->closed)
        end->fails_at = sim.now + sim_up_to(end->connection->way->rdma ? SECOND : MILLISECOND);
}

static int64_t arrive(struct sim_end *end) {
    const struct sim_way *way = end->connection->way;
    if (end->closed || sim.now < way->line->cut_until[!end->side])
        return SIM_NEVER;
    for (struct message *message; (message = end->flying); end->flying = message->next) {
        if (message->due > sim.now)
            return message->due;
        if (message->source && way->rdma) {
            write_up_to(message, message->target, message->length);
            sim_tallies.late_writes += other_end(end)->closed;
            other_end(end)->base.confirmed += message->confirm ? message->length : 0;
            sim.nodes[other_end(end)->node].busy |= message->confirm;
        }
        /* A bare heartbeat can wait for the next tick, which keeps seeds cheap. */
        sim.nodes[end->node].busy |= message->length > HEARTBEAT_BYTES;
    }
    return SIM_NEVER;
}

static void free_connection(struct connection **at) {
    struct connection *connection = *at;
    *at = connection->next;
    drop_from(&connection->ends[0].first);
    drop_from(&connection->ends[1].first);
    free(connection);
}

int64_t sim_transports_step(void) {
    int64_t soonest = SIM_NEVER;
    for (struct connection **at = &connections; *at;) {
        struct sim_end *ends = (*at)->ends;
        if (ends[0].closed && ends[1].closed) {
            free_connection(at);
            continue;
        }
        bool troubled = ends[0].closed || ends[1].closed || !sim_line_is_whole((*at)->way->line);
        for (uint32_t side = 0; side < 2; side++) {
            if (ends[side].flying) {
                int64_t next = arrive(&ends[side]);
                soonest = MIN(soonest, next);
            }
            if (troubled)
                notice_trouble(&ends[side]);
        }
        at = &(*at)->next;
    }
    return soonest;
}

void sim_transports_glitch(void) {
    struct sim_end *chosen = NULL;
    uint32_t weight = 0;
    LIST_EACH (connection, connections) {
        struct sim_end *end = &connection->ends[sim_below(2)];
        uint32_t own = 1 + 4 * (end->in_flight + other_end(end)->in_flight);
        if (!end->closed && sim_below(weight += own) < own)
            chosen = end;
    }
    if (chosen)
        break_end(chosen, "an error completion");
}

void sim_transports_end(void) {
    while (connections)
        free_connection(&connections);
}
