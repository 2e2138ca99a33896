/* Slots from one executor to another: through one ring, and through two with the real session and
 * a real transport between. The executors keep the rules of slot.h, by word.h. */
#include "link/sleep.h"
#include "model.h"

enum { CHANNEL = LINK_COLLECTIVE_SMALL, OVER_A_LAP = (1 << LINK_SMALL_SLOTS_LOG2) + 4, GROUP = 1 };
enum side { SENDER, RECEIVER };

static uint8_t *rings[2];
static uint32_t *gone;
static uint32_t slots;
static uint32_t workers; /* at each end */
static struct link_peer peers[2];
static struct link_pair *pairs[2];
static bool has_read_all; /* only tells the links when to stop */

static struct link_session *session_of(enum side side) {
    return &peers[side].contact.session;
}

static void write_slots(uint32_t first) {
    for (uint32_t sequence = first; sequence < slots; sequence += workers) {
        uint32_t place = link_place(CHANNEL, sequence);
        while (word_observe(rings[SENDER] + link_freed_at(place)) != link_lap(CHANNEL, sequence))
            model_yield();
        struct link_header *header = (void *)(rings[SENDER] + link_header_at(CHANNEL, place));
        *header = (struct link_header){.sequence = sequence, .length = sizeof sequence};
        *(uint32_t *)(header + 1) = ~sequence;
        word_publish(rings[SENDER] + link_ready_at(place), link_lap(CHANNEL, sequence) + 1);
    }
}

static void read_slots(uint32_t first) {
    for (uint32_t sequence = first; sequence < slots; sequence += workers) {
        uint32_t place = link_place(CHANNEL, sequence);
        uint32_t turn = link_lap(CHANNEL, sequence) + 1;
        /* A late reader meets the sender's last slot and its departure together. */
        for (bool late = workers == 1 && sequence == slots - 1 && model_below(2);
             late && !word_observe(gone);)
            model_yield();
        for (;; model_yield()) {
            bool was_gone = word_observe(gone);
            if (word_observe(rings[RECEIVER] + link_ready_at(place)) == turn)
                break;
            model_assert(!was_gone);
        }
        const struct link_header *header =
            (void *)(rings[RECEIVER] + link_header_at(CHANNEL, place));
        model_assert(header->sequence == sequence && *(const uint32_t *)(header + 1) == ~sequence);
        word_publish(rings[RECEIVER] + link_freed_at(place), turn);
    }
    has_read_all = true;
}

static void write_even(void) {
    write_slots(0);
}

static void write_odd(void) {
    write_slots(1);
}

static void read_even(void) {
    read_slots(0);
}

static void read_odd(void) {
    read_slots(1);
}

static uint8_t *make_ring(const char *freed, const char *ready) {
    uint8_t *ring = model_allocate(link_ring_bytes(CHANNEL), LINK_RING_HEAD);
    model_name(ring, link_ready_at(0), freed);
    model_name(ring + link_ready_at(0), LINK_RING_HEAD - link_ready_at(0), ready);
    return ring;
}

static void share_a_ring(void) {
    slots = OVER_A_LAP;
    workers = 2;
    rings[SENDER] = rings[RECEIVER] = make_ring("freed", "ready");
    gone = model_allocate(sizeof *gone, sizeof *gone);
}

const struct model_scenario executors_share_a_ring = {
    share_a_ring, NULL, {write_even, write_odd, read_even, read_odd}};

static void on_path_lost(struct link_session *session, const struct link_path *path) {
    model_assert(!session && !path);
}

static void open_session(struct link_session *session, struct transport_path *transport,
                         bool made_here) {
    static const struct link_events events = {.path_lost = on_path_lost};
    link_session_init(session, &events, NULL, 0);
    link_session_add_path(session, transport, 1, &(struct link_traits){.patience = SECOND},
                          made_here);
}

/* A session that loops back holds both ends of the pair. */
static void open_pairs(struct link_session *sending, struct link_session *receiving) {
    static const struct transport_region region;
    /* Relacy gives no stale value to a thread that has seen it and yielded since. So only the first
     * lap can show a departure that overtakes a slot. */
    slots = model_below(4) ? OVER_A_LAP : 1;
    workers = 1;
    has_read_all = false;
    rings[SENDER] = make_ring("sender's freed", "sender's ready");
    rings[RECEIVER] = make_ring("receiver's freed", "receiver's ready");
    gone = model_allocate(sizeof *gone, sizeof *gone);
    model_name(gone, sizeof *gone, "gone");
    pairs[SENDER] = link_pair_find(sending, (struct link_name){GROUP, SENDER, RECEIVER});
    pairs[RECEIVER] = link_pair_find(receiving, (struct link_name){GROUP, RECEIVER, SENDER});
    pairs[RECEIVER]->gone = gone;
    link_pair_open(sending, pairs[SENDER], &(struct writer){0});
    link_pair_open(receiving, pairs[RECEIVER], &(struct writer){0});
    link_pair_open_out(pairs[SENDER], CHANNEL, rings[SENDER], &region, 0);
    link_pair_open_in(receiving, pairs[RECEIVER], CHANNEL, rings[RECEIVER], &region);
}

static void progress(struct link_session *session, bool pooled) {
    for (; !has_read_all; model_yield()) {
        link_session_send(session, 0, true);
        if (pooled)
            pool_work();
        link_session_receive(session, true);
        link_session_settle(session, true);
        if (session == session_of(SENDER) && pairs[SENDER]->out[CHANNEL].received == slots)
            link_pair_leave(session, pairs[SENDER], "");
    }
}

static void progress_of_sender(void) {
    progress(session_of(SENDER), false);
}

static void progress_of_receiver(void) {
    progress(session_of(RECEIVER), false);
}

static void join_by_shared_memory(void) {
    struct transport_path *ends[2];
    shm_open_both(ends);
    for (enum side side = SENDER; side <= RECEIVER; side++)
        open_session(session_of(side), ends[side], side == SENDER);
    open_pairs(session_of(SENDER), session_of(RECEIVER));
}

static void free_sessions(void) {
    link_session_free(session_of(SENDER));
    link_session_free(session_of(RECEIVER));
}

const struct model_scenario slots_cross_shared_memory = {
    join_by_shared_memory,
    free_sessions,
    {write_even, progress_of_sender, progress_of_receiver, read_even}};

static void join_by_worker(void) {
    open_session(session_of(SENDER), pool_open_loop(), true);
    open_pairs(session_of(SENDER), session_of(SENDER));
}

static void progress_over_worker(void) {
    progress(session_of(SENDER), true);
    link_session_free(session_of(SENDER));
    transport_stop();
}

const struct model_scenario slots_cross_a_worker = {
    join_by_worker, NULL, {write_even, progress_over_worker, pool_run, read_even}};

/* The sender is now a replayed graph, and its group sleeps whenever it seems idle. */
static struct link_group *group;
static _Atomic uint32_t *programs; /* started, then finished: relaxed, as a kernel stores them */

static void join_a_sleeper(void) {
    join_by_shared_memory();
    slots = 1 + model_below(3);
    programs = model_allocate(2 * sizeof *programs, 2 * sizeof *programs);
    group = calloc(1, sizeof *group + sizeof group->members[0]);
    model_assert(group && link_sleep_add(group));
    group->request = (struct link_request){.size = 1, .started = (const uint32_t *)&programs[0]};
    group->members[0] = (struct link_member){.peer = &peers[SENDER], .pair = pairs[SENDER]};
}

static void replay(void) {
    while (!group->asleep)
        model_yield();
    atomic_store_explicit(&programs[0], 1, memory_order_relaxed);
    /* The worst order in which they may be seen. */
    atomic_store_explicit(&programs[1], 1, memory_order_relaxed);
    for (unsigned delay = model_below(2) * model_below(64); delay; delay--)
        model_yield();
    write_slots(0);
}

static void progress_of_sleeper(void) {
    for (int64_t now = 0; !has_read_all; now += SECOND, model_yield()) {
        link_sleep_watch();
        link_session_send(session_of(SENDER), 0, true);
        link_session_receive(session_of(SENDER), true);
        link_session_settle(session_of(SENDER), true);
        uint32_t started = word_observe(&programs[0]);
        if (link_sleep_take_awake())
            link_sleep_put_back(group, word_observe(&programs[1]) == word_observe(&programs[0]),
                                started, now);
        if (pairs[SENDER]->out[CHANNEL].received == slots)
            link_pair_leave(session_of(SENDER), pairs[SENDER], "");
    }
}

static void free_the_sleeper(void) {
    link_sleep_wake(group);
    link_sleep_remove(link_sleep_take_awake());
    free(group);
    free_sessions();
}

const struct model_scenario a_replay_wakes_a_sleeper = {
    join_a_sleeper,
    free_the_sleeper,
    {replay, progress_of_sleeper, progress_of_receiver, read_even}};
