/* Which path a slot takes, where paths share a PCIe link or differ only in their threads. */
#include "link/protocol/private.h"
#include "support/test.h"

enum { PATHS = 3, SPEED = 100000, SLOTS = 120 };

/* Deals slots, of which none is ever delivered, and returns the session's nominal speed. */
static uint32_t deal(const uint32_t buses[PATHS], uint32_t taken[PATHS]) {
    static struct link_session session;
    struct link_pair pair = {0};
    struct wire_path wires[PATHS] = {0};
    struct link_path paths[PATHS];
    session =
        (struct link_session){.paths = paths, .tier = LINK_RDMA, .chosen = PATHS, .routes = PATHS};
    for (uint32_t i = 0; i < PATHS; i++)
        paths[i] = (struct link_path){
            .next = i + 1 < PATHS ? &paths[i + 1] : NULL,
            .wire = &wires[i],
            .session = &session,
            .chosen = true,
            .traits = {.tier = LINK_RDMA, .speed = SPEED, .bus = buses[i], .bus_speed = SPEED}};
    for (uint32_t slot = 0; slot < SLOTS; slot++) {
        struct link_path *path =
            link_stripe_choose(&session, &pair, LINK_COLLECTIVE_BULK, LINK_BULK_PAYLOAD);
        assert_non_null(path);
        link_stripe_count_put(path, LINK_BULK_PAYLOAD);
        taken[path - paths]++;
    }
    uint32_t speed = link_session_speed(&session);
    session.paths = NULL;
    return speed;
}

static void paths_on_links_of_their_own_take_equal_shares(void **state) {
    (void)state;
    uint32_t taken[PATHS] = {0};
    assert_int_equal(deal((const uint32_t[]){1, 2, 3}, taken), 3 * SPEED);
    for (uint32_t i = 0; i < PATHS; i++)
        assert_int_equal(taken[i], SLOTS / 3);
}

static void two_on_one_link_together_take_what_a_third_takes_alone(void **state) {
    (void)state;
    uint32_t taken[PATHS] = {0};
    assert_int_equal(deal((const uint32_t[]){1, 2, 1}, taken), 2 * SPEED);
    assert_in_range(taken[1], SLOTS / 2 - 1, SLOTS / 2 + 1);
    assert_in_range(taken[0], SLOTS / 4 - 1, SLOTS / 4 + 1);
}

/* One route: the progress thread's own stream, and then a stream for each pump. */
enum { THREADS = 4 };

static struct {
    struct link_session session;
    struct link_path paths[THREADS];
    struct wire_path wires[THREADS];
    struct wire_thread threads[THREADS];
} route;

static void make_route(void) {
    memset(&route, 0, sizeof route);
    route.session = (struct link_session){
        .paths = route.paths, .tier = LINK_TCP, .chosen = THREADS, .routes = 1};
    for (uint32_t i = 0; i < THREADS; i++) {
        route.wires[i].thread = &route.threads[i];
        route.paths[i] = (struct link_path){.next = i + 1 < THREADS ? &route.paths[i + 1] : NULL,
                                            .wire = &route.wires[i],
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
    path->wire->thread->unsent += length;
    return path - route.paths;
}

static void large_slots_go_round_the_threads_however_soon_they_are_sent(void **state) {
    (void)state;
    for (int drained = 0; drained < 2; drained++) {
        make_route();
        for (uint32_t slot = 0; slot < 3 * THREADS; slot++) {
            assert_int_equal(give(LINK_BULK_PAYLOAD), slot % THREADS);
            if (drained)
                route.threads[slot % THREADS].unsent = 0;
        }
    }
}

static void a_pump_that_is_busy_with_another_peer_is_passed_over(void **state) {
    (void)state;
    make_route();
    route.threads[1].unsent = 8 * (int64_t)LINK_BULK_PAYLOAD;
    assert_int_equal(give(LINK_SMALL_PAYLOAD), 0);
    assert_int_equal(give(LINK_SMALL_PAYLOAD), 2);
    for (uint32_t slot = 0; slot < 12; slot++)
        assert_int_not_equal(give(LINK_BULK_PAYLOAD), 1);
}

static void a_small_slot_leaves_the_first_stream_only_if_it_is_full_and_that_is_busy(void **state) {
    (void)state;
    make_route();
    for (uint32_t slot = 0; slot < 2; slot++) {
        route.threads[0].unsent = 0;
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
    assert_true(route.session.routes == 1 && route.session.compares_paths);
    /* Only a path with no untimed backlog starts its clock. */
    route.session.now = SECOND;
    link_stripe_count_put(&route.paths[0], LINK_BULK_PAYLOAD);
    link_stripe_count_put(&route.paths[2], LINK_BULK_PAYLOAD);
    assert_true(!route.paths[0].timed_from && route.paths[2].timed_from == SECOND);

    route.paths[0].next = &route.paths[2];
    link_health_choose(&route.session);
    assert_true(route.session.compares_paths);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(paths_on_links_of_their_own_take_equal_shares),
        cmocka_unit_test(two_on_one_link_together_take_what_a_third_takes_alone),
        cmocka_unit_test(large_slots_go_round_the_threads_however_soon_they_are_sent),
        cmocka_unit_test(a_pump_that_is_busy_with_another_peer_is_passed_over),
        cmocka_unit_test(a_small_slot_leaves_the_first_stream_only_if_it_is_full_and_that_is_busy),
        cmocka_unit_test(slots_are_acknowledged_singly_from_when_a_second_route_appears),
    };
    return RUN_TESTS(tests, argc, argv);
}
