#include "wires.h"

#include "support/test.h"

struct wire_end {
    struct transport_path base;
    struct wire_end *other;
    struct wires_half *half;
    struct queue inbox;
    struct transport_packets packets;
};

struct wires wires;
static struct wire_end ends[WIRES_NODES_MAX][WIRES_NODES_MAX][2 * WIRES_HALVES];

static bool send_ctrl_msg(struct transport_path *path, const uint8_t *ctrl_msg, uint32_t length) {
    const struct wire_end *end = (struct wire_end *)path;
    if (!end->half->cut && !end->other->half->cut && !end->other->half->deaf)
        assert_true(queue_push(&end->other->inbox, &length, sizeof length) &&
                    queue_push(&end->other->inbox, ctrl_msg, length));
    return true;
}

static bool flush(struct transport_path *path) {
    (void)path;
    return true;
}

static bool deliver(struct transport_path *path, const struct transport_sink *sink, bool thorough) {
    struct queue *inbox = &((struct wire_end *)path)->inbox;
    if (path->confirms && ((struct wire_end *)path)->half->awaits_resend)
        return false;
    bool any = queue_length(inbox);
    (void)thorough;
    for (uint32_t length; queue_length(inbox); queue_drop(inbox, sizeof length + length)) {
        memcpy(&length, queue_front(inbox), sizeof length);
        sink->on_ctrl_msg(sink->owner, queue_front(inbox) + sizeof length, length);
    }
    return any;
}

static void close_end(struct transport_path *path) {
    (void)path;
}

static struct transport_packets *counts_of(struct wire_end *end) {
    return end->base.counters ? &end->half->packets : &end->packets;
}

static void count_packet(struct wire_end *end, double congestion) {
    wires.random = wires.random * 6364136223846793005U + 1442695040888963407U;
    double chance = (double)(wires.random >> 32) / 0x1p32;
    counts_of(end)->sent++;
    counts_of(end)->lost += chance < end->other->half->loss + congestion;
}

static bool pad(struct transport_path *path) {
    count_packet((struct wire_end *)path, 0);
    wires.pads++;
    return true;
}

void wires_send_packet(struct link_path *path, double congestion) {
    count_packet((struct wire_end *)path->transport, congestion);
}

struct transport_packets wires_packets(const struct link_path *path) {
    return *counts_of((struct wire_end *)path->transport);
}

static uint32_t number_of(uint32_t half, enum link_tier tier) {
    return tier == LINK_RDMA ? half : WIRES_HALVES + half;
}

struct link_path *wires_path(uint32_t own, uint32_t peer, uint32_t half, enum link_tier tier) {
    return link_session_find_path(&wires.nodes[own].sessions[peer], 1 + number_of(half, tier));
}

static void add_path(uint32_t own, uint32_t peer, uint32_t half, enum link_tier tier) {
    static const struct transport_ops ops = {
        .ctrl_msg = send_ctrl_msg, .flush = flush, .poll = deliver, .close = close_end, .pad = pad};
    uint32_t number = number_of(half, tier);
    struct wire_end *end = &ends[own][peer][number];
    *end = (struct wire_end){.base = {.ops = &ops,
                                      .fd = -1,
                                      .confirms = tier == LINK_RDMA,
                                      .pad_bytes = WIRES_PAD_BYTES,
                                      .counters = tier == LINK_RDMA ? 1 + half : 0},
                             .other = &ends[peer][own][number],
                             .half = &wires.nodes[own].halves[half]};
    struct link_traits traits = {
        .tier = tier, .speed = 100000, .bus = 1 + half, .half = 1 + half, .patience = SECOND};
    assert_non_null(link_session_add_path(&wires.nodes[own].sessions[peer], &end->base, 1 + number,
                                          &traits, own < peer));
}

static void on_path_lost(struct link_session *session, const struct link_path *path) {
    (void)session, (void)path;
}

static void meet(uint32_t own, uint32_t peer, enum link_tier tier) {
    static const struct link_events events = {.path_lost = on_path_lost};
    struct link_session *session = &wires.nodes[own].sessions[peer];
    link_session_init(session, &events, wires.nodes[own].buses, wires.now);
    for (enum link_tier each = tier; each <= LINK_TCP; each++)
        for (uint32_t half = 0; half < WIRES_HALVES; half++)
            add_path(own, peer, half, each);
    uint8_t hello = 0;
    link_pair_open(session, link_pair_find(session, (struct link_name){1, own, peer}),
                   &(struct writer){.bytes = &hello, .used = 1});
}

void wires_make(uint32_t count, enum link_tier tier) {
    wires_free(NULL);
    wires = (struct wires){.now = SECOND, .count = count, .random = 1};
    for (uint32_t own = 0; own < count; own++)
        for (uint32_t peer = 0; peer < count; peer++)
            if (peer != own)
                meet(own, peer, tier);
    wires_run(SECOND / 2);
}

int wires_free(void **state) {
    (void)state;
    for (uint32_t own = 0; own < wires.count; own++) {
        for (uint32_t peer = 0; peer < wires.count; peer++) {
            link_session_free(&wires.nodes[own].sessions[peer]);
            for (uint32_t number = 0; number < 2 * WIRES_HALVES; number++)
                queue_free(&ends[own][peer][number].inbox);
        }
    }
    memset(ends, 0, sizeof ends);
    wires.count = 0;
    return 0;
}

/* As the mesh does it. */
static void tick(struct link_session *session) {
    if (wires.now - session->now > 2 * LINK_HEARTBEAT)
        link_session_excuse(session, wires.now - session->now);
    link_session_send(session, wires.now, true);
    link_session_receive(session, true);
    link_session_settle(session, true);
}

void wires_run(int64_t length) {
    for (int64_t end = wires.now + length; wires.now < end;) {
        wires.now += MILLISECOND;
        for (uint32_t own = 0; own < wires.count; own++)
            for (uint32_t peer = 0; peer < wires.count; peer++)
                if (peer != own && !wires.nodes[own].stopped)
                    tick(&wires.nodes[own].sessions[peer]);
    }
}
