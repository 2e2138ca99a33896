/* Which path a slot takes, where paths share a PCIe link or differ only in their threads. */
#include "link/protocol/private.h"
#include "support/test.h"

enum { PATHS = 3, SPEED = 100000, SLOTS = 120 };

/* One process's paths, to two peers. */
static struct {
    struct link_bus buses[LINK_BUSES_MAX];
    struct link_session sessions[2];
    struct link_path paths[2][PATHS];
    struct transport_path transports[2][PATHS];
} node;

static int clear_node(void **state) {
    (void)state;
    memset(&node, 0, sizeof node);
    return 0;
}

/* A path on each of those PCIe links, up to the first 0. */
static void add_peer(int peer, const uint32_t buses[PATHS], bool confirms) {
    struct link_session *session = &node.sessions[peer];
    struct link_path **last = &session->paths;
    *session = (struct link_session){.buses = node.buses, .tier = LINK_RDMA, .now = SECOND};
    for (uint32_t i = 0; i < PATHS && buses[i]; i++) {
        node.transports[peer][i].confirms = confirms;
        node.paths[peer][i] = (struct link_path){
            .transport = &node.transports[peer][i],
            .session = session,
            .chosen = true,
            .traits = {.tier = LINK_RDMA, .speed = SPEED, .bus = buses[i], .bus_speed = SPEED}};
        link_stripe_add_path(*last = &node.paths[peer][i]);
        last = &(*last)->next;
        session->chosen = session->nic_pairs = i + 1;
    }
}

/* Deals slots while a path has room, up to `most`. None is delivered. Returns how many went. */
static uint32_t deal(int peer, uint32_t most, uint32_t taken[PATHS]) {
    for (uint32_t slot = 0; slot < most; slot++) {
        struct link_path *path = link_stripe_choose(&node.sessions[peer], &(struct link_pair){0},
                                                    LINK_COLLECTIVE_BULK, LINK_BULK_PAYLOAD);
        if (!path)
            return slot;
        link_stripe_count_put(path, LINK_BULK_PAYLOAD);
        taken[path - node.paths[peer]]++;
    }
    return most;
}

static void paths_on_links_of_their_own_take_equal_shares(void **state) {
    (void)state;
    uint32_t taken[PATHS] = {0};
    add_peer(0, (const uint32_t[]){1, 2, 3}, false);
    assert_int_equal(link_session_speed(node.sessions), 3 * SPEED);
    assert_int_equal(deal(0, SLOTS, taken), SLOTS);
    for (uint32_t i = 0; i < PATHS; i++)
        assert_int_equal(taken[i], SLOTS / 3);
}

/* Of a call in which each rank sends one small slot to each other. Odd ranks dialled their halves
 * in the other order. */
static void every_rank_sends_and_gets_small_slots_on_both_links(void **state) {
    for (uint32_t size = 3; size <= 8; size++) {
        uint32_t sent[8][2] = {{0}};
        uint32_t got[8][2] = {{0}};
        for (uint32_t i = 0; i < size * size; i++) {
            struct link_pair pair = {.name = {.own = i / size, .peer = i % size}};
            uint32_t odd = pair.name.own % 2;
            if (pair.name.own == pair.name.peer)
                continue;
            clear_node(state);
            add_peer(0, (const uint32_t[PATHS]){1 + odd, 2 - odd}, true);
            uint32_t bus = link_stripe_choose(node.sessions, &pair, 0, 1024)->traits.bus;
            assert_int_equal(link_stripe_choose(node.sessions, &pair, 0, 1024)->traits.bus,
                             3 - bus);
            sent[pair.name.own][bus - 1]++;
            got[pair.name.peer][bus - 1]++;
        }
        for (uint32_t rank = 0; rank < size; rank++) {
            assert_in_range(sent[rank][0], (size - 1) / 2, size / 2);
            assert_in_range(got[rank][0], (size - 1) / 2, size / 2);
        }
    }
}

static void two_on_one_link_together_take_what_a_third_takes_alone(void **state) {
    (void)state;
    uint32_t taken[PATHS] = {0};
    add_peer(0, (const uint32_t[]){1, 2, 1}, false);
    assert_int_equal(link_session_speed(node.sessions), 2 * SPEED);
    assert_int_equal(deal(0, SLOTS, taken), SLOTS);
    assert_in_range(taken[1], SLOTS / 2 - 1, SLOTS / 2 + 1);
    assert_in_range(taken[0], SLOTS / 4 - 1, SLOTS / 4 + 1);
}

static void a_link_that_another_peer_keeps_busy_is_passed_over(void **state) {
    (void)state;
    uint32_t taken[PATHS] = {0};
    add_peer(0, (const uint32_t[]){1, 0, 0}, true);
    add_peer(1, (const uint32_t[]){1, 2, 0}, true);
    assert_int_equal(deal(0, 4, (uint32_t[PATHS]){0}), 4);
    assert_int_equal(deal(1, 4, taken), 4);
    assert_int_equal(taken[1], 4);

    /* A path that is lost takes its backlog with it. */
    link_stripe_remove_path(&node.paths[0][0]);
    assert_int_equal(deal(1, 4, taken), 4);
    assert_int_equal(taken[0], 4);
}

static void the_senders_to_one_link_share_its_window(void **state) {
    static const uint32_t slots_by_senders[] = {6, 6, 3, 2, 2};
    for (uint32_t senders = 0; senders < COUNT_OF(slots_by_senders); senders++) {
        for (uint32_t paths = 1; paths <= 2; paths++) {
            uint32_t taken[PATHS] = {0};
            clear_node(state);
            add_peer(0, (const uint32_t[]){1, paths == 2 ? 2 : 0, 0}, true);
            node.paths[0][0].peer_senders = node.paths[0][1].peer_senders = (uint8_t)senders;
            assert_int_equal(deal(0, SLOTS, taken), paths * slots_by_senders[senders]);
            /* Small slots never wait, and each confirmation makes room for one more large one. */
            assert_non_null(link_stripe_choose(node.sessions, &(struct link_pair){0},
                                               LINK_COLLECTIVE_SMALL, LINK_SMALL_PAYLOAD));
            link_stripe_count_delivery(&node.paths[0][0], LINK_BULK_PAYLOAD);
            assert_int_equal(deal(0, SLOTS, taken), 1);
        }
    }
}

/* Keeps both paths to one peer busy, and returns how many of 200 slots the second has taken. A slot
 * takes 10 us, and on the second `first_delay` more once. */
static uint32_t stream_after(int64_t first_delay) {
    struct link_session *session = node.sessions;
    uint32_t taken[PATHS] = {0};
    int64_t held_until = session->now + first_delay;
    while (taken[0] + taken[1] < 200) {
        if (session->now >= held_until || !taken[1])
            deal(0, SLOTS, taken);
        session->now += 10 * MICROSECOND;
        for (struct link_path *path = node.paths[0]; path < node.paths[0] + 2; path++)
            if (path->flow.delivered_bytes < path->flow.put_bytes &&
                (path == node.paths[0] || session->now >= held_until))
                link_stripe_count_delivery(path, path->flow.delivered_bytes + LINK_BULK_PAYLOAD);
    }
    return taken[1];
}

static void one_stall_does_not_cost_a_path_its_share(void **state) {
    (void)state;
    add_peer(0, (const uint32_t[]){1, 2, 0}, true);
    assert_in_range(stream_after(0), 90, 110);
    assert_in_range(stream_after(268 * MILLISECOND), 90, 110);
}

static void a_path_whose_first_delivery_stalled_is_tried_again(void **state) {
    (void)state;
    add_peer(0, (const uint32_t[]){1, 2, 0}, true);
    stream_after(268 * MILLISECOND);
    assert_in_range(stream_after(0), 90, 110);
}

/* Calls that end before the next begins. Returns the second path's share. */
static uint32_t make_calls(uint32_t calls, uint32_t slots, int64_t delay_of_first,
                           int64_t delay_of_second) {
    uint32_t taken[PATHS] = {0};
    for (uint32_t call = 0; call < calls; call++) {
        deal(0, slots, taken);
        for (struct link_path *path = node.paths[0]; path < node.paths[0] + 2; path++) {
            node.sessions->now += path == node.paths[0] ? delay_of_first : delay_of_second;
            link_stripe_count_delivery(path, path->flow.put_bytes);
        }
    }
    return taken[1];
}

static uint32_t short_calls(uint32_t calls, int64_t delay_of_second) {
    return make_calls(calls, 4, 20 * MICROSECOND, delay_of_second);
}

static void so_is_a_socket_whose_twin_never_fills(void **state) {
    (void)state;
    add_peer(0, (const uint32_t[]){1, 2, 0}, false);
    node.sessions->compares_paths = true;
    assert_int_equal(short_calls(1, SECOND), 2);
    short_calls(100, 0);
    assert_in_range(short_calls(50, 0), 50, 150);
}

static void it_is_tried_again_soon_and_then_seldom_if_it_stays_slow(void **state) {
    for (int confirms = 0; confirms < 2; confirms++) {
        clear_node(state);
        add_peer(0, (const uint32_t[]){1, 2, 0}, confirms);
        node.sessions->compares_paths = true;
        assert_int_equal(short_calls(1, SECOND), 2);
        assert_in_range(short_calls(8, 0), 4, 20);
        short_calls(200, SECOND);
        assert_int_equal(short_calls(129, SECOND), 4);
        /* Once it has recovered, its past does not lengthen the next wait. */
        short_calls(100, 0);
        assert_int_equal(node.paths[0][1].retries, 0);
    }
}

/* As when the progress thread loses its core between its puts and its poll. */
static void a_delivery_in_the_turn_of_its_put_starves_no_sibling(void **state) {
    for (int confirms = 0; confirms < 2; confirms++) {
        clear_node(state);
        add_peer(0, (const uint32_t[]){1, 2, 0}, confirms);
        node.sessions->compares_paths = true;
        make_calls(10, 4, MILLISECOND, 0);
        for (uint32_t slot = 0; slot < 500; slot++) {
            link_stripe_count_put(node.paths[0], LINK_BULK_PAYLOAD);
            link_stripe_count_delivery(node.paths[0], node.paths[0][0].flow.put_bytes);
        }
        assert_in_range(make_calls(10, 4, MILLISECOND, 0), 15, 25);
    }
}

static void nor_do_deliveries_that_are_told_together(void **state) {
    for (int confirms = 0; confirms < 2; confirms++) {
        struct link_path *first = node.paths[0];
        clear_node(state);
        add_peer(0, (const uint32_t[]){1, 2, 0}, confirms);
        node.sessions->compares_paths = true;
        short_calls(10, 0);
        for (uint32_t turn = 0; turn < 500; turn++) {
            for (uint32_t slot = 0; slot < 6; slot++)
                link_stripe_count_put(first, LINK_BULK_PAYLOAD);
            node.sessions->now += MILLISECOND;
            while (first->flow.delivered_bytes < first->flow.put_bytes)
                link_stripe_count_delivery(first, first->flow.delivered_bytes + LINK_BULK_PAYLOAD);
        }
        /* By now it is the slower one. */
        assert_in_range(short_calls(10, 0), 20, 40);
    }
}

/* Their deliveries are all told at once, as by a receiver that is late. */
static uint32_t late_calls(uint32_t calls, int64_t delay_of_second) {
    return make_calls(calls, 20, 2 * MILLISECOND, delay_of_second);
}

static void a_path_that_keeps_up_wins_its_share_back_and_one_that_lags_does_not(void **state) {
    (void)state;
    add_peer(0, (const uint32_t[]){1, 2, 0}, false);
    node.sessions->compares_paths = true;
    late_calls(100, 10 * MILLISECOND);
    assert_in_range(late_calls(10, 10 * MILLISECOND), 1, 20);
    late_calls(200, 0);
    assert_in_range(late_calls(10, 0), 90, 110);
}

/* One route: the progress thread's own stream, and then a stream for each thread of the pool. */
enum { THREADS = 4 };

static struct {
    struct link_session session;
    struct link_path paths[THREADS];
    struct transport_path transports[THREADS];
    _Atomic int64_t loads[THREADS];
} route;

static void make_route(void) {
    memset(&route, 0, sizeof route);
    route.session = (struct link_session){
        .paths = route.paths, .tier = LINK_TCP, .chosen = THREADS, .nic_pairs = 1};
    for (uint32_t i = 0; i < THREADS; i++) {
        route.transports[i].load = &route.loads[i];
        route.paths[i] = (struct link_path){.next = i + 1 < THREADS ? &route.paths[i + 1] : NULL,
                                            .transport = &route.transports[i],
                                            .session = &route.session,
                                            .chosen = true,
                                            .traits = {.tier = LINK_TCP, .for_bulk = i > 0}};
    }
}

/* Returns the thread that takes it. */
static ptrdiff_t give(uint32_t length) {
    struct link_path *path =
        link_stripe_choose(&route.session, &(struct link_pair){0}, LINK_COLLECTIVE_BULK, length);
    assert_non_null(path);
    route.loads[path - route.paths] += length;
    return path - route.paths;
}

static void large_slots_go_round_the_threads_however_soon_they_are_sent(void **state) {
    (void)state;
    for (int drained = 0; drained < 2; drained++) {
        make_route();
        for (uint32_t slot = 0; slot < 3 * THREADS; slot++) {
            assert_int_equal(give(LINK_BULK_PAYLOAD), slot % THREADS);
            if (drained)
                route.loads[slot % THREADS] = 0;
        }
    }
}

static void a_thread_that_is_busy_with_another_peer_is_passed_over(void **state) {
    (void)state;
    make_route();
    route.loads[1] = 8 * (int64_t)LINK_BULK_PAYLOAD;
    assert_int_equal(give(LINK_SMALL_PAYLOAD), 0);
    assert_int_equal(give(LINK_SMALL_PAYLOAD), 2);
    for (uint32_t slot = 0; slot < 12; slot++)
        assert_int_not_equal(give(LINK_BULK_PAYLOAD), 1);
}

static void a_small_slot_leaves_the_first_stream_only_if_it_is_full_and_that_is_busy(void **state) {
    (void)state;
    make_route();
    for (uint32_t slot = 0; slot < 2; slot++) {
        route.loads[0] = 0;
        assert_int_equal(give(LINK_SMALL_PAYLOAD), 0);
    }
    assert_int_equal(give(LINK_SMALL_PAYLOAD / 2), 0);
    assert_int_equal(give(LINK_SMALL_PAYLOAD), 1);
}

static void slots_are_acknowledged_singly_from_when_a_second_route_appears(void **state) {
    (void)state;
    make_route();
    for (uint32_t i = 0; i < THREADS; i++)
        route.paths[i].heard = route.paths[i].spoken = true;
    link_health_choose(&route.session);
    assert_false(route.session.compares_paths);
    link_stripe_count_put(&route.paths[0], LINK_BULK_PAYLOAD);

    route.paths[1].traits = (struct link_traits){.tier = LINK_TCP, .probation = SECOND};
    link_health_choose(&route.session);
    assert_true(route.session.nic_pairs == 1 && route.session.compares_paths);
    /* Only a path with no untimed backlog starts its clock. */
    route.session.now = SECOND;
    link_stripe_count_put(&route.paths[0], LINK_BULK_PAYLOAD);
    link_stripe_count_put(&route.paths[2], LINK_BULK_PAYLOAD);
    assert_true(!route.paths[0].flow.timed_from && route.paths[2].flow.timed_from == SECOND);

    route.paths[0].next = &route.paths[2];
    link_health_choose(&route.session);
    assert_true(route.session.compares_paths);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(paths_on_links_of_their_own_take_equal_shares, clear_node),
        cmocka_unit_test(every_rank_sends_and_gets_small_slots_on_both_links),
        cmocka_unit_test_setup(two_on_one_link_together_take_what_a_third_takes_alone, clear_node),
        cmocka_unit_test_setup(a_link_that_another_peer_keeps_busy_is_passed_over, clear_node),
        cmocka_unit_test_setup(one_stall_does_not_cost_a_path_its_share, clear_node),
        cmocka_unit_test_setup(a_path_whose_first_delivery_stalled_is_tried_again, clear_node),
        cmocka_unit_test_setup(so_is_a_socket_whose_twin_never_fills, clear_node),
        cmocka_unit_test(it_is_tried_again_soon_and_then_seldom_if_it_stays_slow),
        cmocka_unit_test(a_delivery_in_the_turn_of_its_put_starves_no_sibling),
        cmocka_unit_test(nor_do_deliveries_that_are_told_together),
        cmocka_unit_test_setup(a_path_that_keeps_up_wins_its_share_back_and_one_that_lags_does_not,
                               clear_node),
        cmocka_unit_test(the_senders_to_one_link_share_its_window),
        cmocka_unit_test(large_slots_go_round_the_threads_however_soon_they_are_sent),
        cmocka_unit_test(a_thread_that_is_busy_with_another_peer_is_passed_over),
        cmocka_unit_test(a_small_slot_leaves_the_first_stream_only_if_it_is_full_and_that_is_busy),
        cmocka_unit_test(slots_are_acknowledged_singly_from_when_a_second_route_appears),
    };
    return RUN_TESTS(tests, argc, argv);
}
