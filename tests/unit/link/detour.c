/* After a cable is pulled, a warning names the paths that the job goes on over. The TCP paths that
 * stood by on that cable are chosen next, and must not be named before they have shown life. */
#include "support/test.h"
#include "wires.h"

/* The warning asks for a word from this long after the first loss. */
#define GRACE (300 * MILLISECOND)

static struct wires_node *const node = &wires.nodes[0];
static struct link_session *const session = &wires.nodes[0].sessions[1];

static void end_queue_pair(uint32_t half) {
    transport_break(wires_path(0, 1, half, LINK_RDMA)->transport, "the port went down");
}

/* The queue pair hears of it at once, and the socket does not. */
static void pull(uint32_t half) {
    node->halves[half].cut = true;
    end_queue_pair(half);
}

static void stall(int64_t length) {
    node->stopped = true;
    wires_run(length);
    node->stopped = false;
}

static void assert_no_detour(int64_t lost_at) {
    for (int ticks = 0; ticks < 1000; ticks++) {
        wires_run(MILLISECOND);
        assert_int_equal(session->tier, LINK_TCP);
        assert_false(link_session_is_heard(session, lost_at + GRACE));
    }
}

static void a_standby_that_lives_is_the_detour(void **state) {
    (void)state;
    wires_make(2, LINK_RDMA);
    int64_t lost_at = wires.now;
    end_queue_pair(0);
    end_queue_pair(1);
    wires_run(2 * GRACE);
    assert_int_equal(session->tier, LINK_TCP);
    assert_true(link_session_is_heard(session, lost_at + GRACE));
    assert_true(link_session_hears_by(session, 1, lost_at + GRACE));
}

/* Or the map would lead relays over it. */
static void a_cable_that_is_heard_one_way_makes_no_neighbour(void **state) {
    (void)state;
    wires_make(2, LINK_TCP);
    assert_true(link_session_is_adjacent(session));
    LIST_EACH (path, session->paths)
        path->hears_us = false;
    assert_false(link_session_is_adjacent(session));
}

static void a_stall_of_this_process_does_not_revive_a_dead_standby(void **state) {
    (void)state;
    wires_make(2, LINK_RDMA);
    int64_t lost_at = wires.now;
    pull(0);
    pull(1);
    wires_run(MILLISECOND);
    stall(2 * GRACE);
    assert_no_detour(lost_at);
}

/* The turn that fences began before the stall, so the loss is dated too early. */
static void nor_do_heartbeats_that_came_before_the_pull_and_are_read_after_it(void **state) {
    (void)state;
    wires_make(2, LINK_RDMA);
    int64_t lost_at = session->now;
    stall(GRACE / 2);
    pull(0);
    pull(1);
    stall(GRACE);
    link_session_settle(session, true);
    wires_run(MILLISECOND);
    assert_false(link_session_hears_by(session, 1, lost_at + GRACE));
    assert_no_detour(lost_at);
}

static void nor_does_a_word_from_between_the_losses_of_the_two_halves(void **state) {
    (void)state;
    wires_make(2, LINK_RDMA);
    int64_t lost_at = wires.now;
    pull(0);
    wires_run(3 * GRACE);
    pull(1);
    wires_run(MILLISECOND);
    stall(2 * GRACE);
    assert_no_detour(lost_at);
}

static void a_dead_standby_is_not_named_beside_one_that_lives(void **state) {
    (void)state;
    wires_make(2, LINK_RDMA);
    int64_t lost_at = wires.now;
    end_queue_pair(0);
    pull(1);
    while (!link_session_is_heard(session, lost_at + GRACE)) {
        wires_run(MILLISECOND);
        assert_true(wires.now - lost_at < 2 * SECOND);
    }
    assert_true(wires_path(0, 1, 0, LINK_TCP)->chosen);
    assert_null(wires_path(0, 1, 1, LINK_TCP));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_standby_that_lives_is_the_detour, wires_free),
        cmocka_unit_test_teardown(a_cable_that_is_heard_one_way_makes_no_neighbour, wires_free),
        cmocka_unit_test_teardown(a_stall_of_this_process_does_not_revive_a_dead_standby,
                                  wires_free),
        cmocka_unit_test_teardown(nor_do_heartbeats_that_came_before_the_pull_and_are_read_after_it,
                                  wires_free),
        cmocka_unit_test_teardown(nor_does_a_word_from_between_the_losses_of_the_two_halves,
                                  wires_free),
        cmocka_unit_test_teardown(a_dead_standby_is_not_named_beside_one_that_lives, wires_free),
    };
    return RUN_TESTS(tests, argc, argv);
}
