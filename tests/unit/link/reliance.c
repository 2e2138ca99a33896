/* Which words keep a relay that wants to exit. The relay is node 5 throughout. */
#include "link/protocol/reliance.h"
#include "support/test.h"

static struct link_reliances reliances;
static struct link_map map;

static int start(void **state) {
    (void)state;
    link_map_free(&map);
    map = (struct link_map){.own = 5};
    reliances = (struct link_reliances){0};
    return 0;
}

static void pass_on(uint64_t from, uint64_t to, enum link_need need, int64_t now) {
    link_reliances_note(&reliances, &(struct link_route){3, {from, 4, 5, to}}, need, now);
}

/* Heartbeats every 50 ms. Returns the time of the last. */
static int64_t idle(int64_t from, int64_t length) {
    for (int64_t now = from; now <= from + length; now += 50 * MILLISECOND)
        pass_on(1, 7, LINK_NEEDED, now);
    return from + length;
}

static bool holds_exit(int64_t now) {
    return link_reliances_hold_exit(&reliances, &map, 0, now);
}

static int64_t latest(void) {
    return link_reliances_latest(&reliances, &map);
}

static void a_word_stands_until_its_own_sender_takes_it_back(void **state) {
    (void)state;
    pass_on(1, 7, LINK_NEEDED, 10);
    pass_on(1, 8, LINK_NEEDED, 20);
    pass_on(1, 7, LINK_NEEDED, 30);
    pass_on(7, 1, LINK_UNNEEDED, 40);
    pass_on(2, 7, LINK_UNNEEDED, 50);
    assert_int_equal(latest(), 30);
    pass_on(1, 7, LINK_UNNEEDED, 60);
    assert_int_equal(latest(), 20);
    pass_on(1, 8, LINK_UNNEEDED, 70);
    assert_int_equal(latest(), 0);
}

static void it_falls_with_any_process_on_its_route(void **state) {
    const uint64_t others[] = {1, 4, 7};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        start(state);
        pass_on(1, 7, LINK_NEEDED, 10);
        link_map_mark_dead(&map, 9);
        assert_int_equal(latest(), 10);
        assert_true(holds_exit(20));
        link_map_mark_dead(&map, others[i]);
        assert_int_equal(latest(), 0);
        assert_false(holds_exit(20));
    }
}

static void another_route_between_the_same_ends_has_a_word_of_its_own(void **state) {
    (void)state;
    link_reliances_note(&reliances, &(struct link_route){3, {1, 6, 5, 7}}, LINK_NEEDED, 10);
    pass_on(1, 7, LINK_NEEDED, 20);
    link_map_mark_dead(&map, 4);
    assert_int_equal(latest(), 10);
}

static void idle_ends_hold_an_exit_for_two_seconds_from_it_or_their_last_slot(void **state) {
    (void)state;
    assert_false(holds_exit(SECOND));
    int64_t now = idle(SECOND, 10 * SECOND);
    link_reliances_begin_exit(&reliances);
    now = idle(now, 1900 * MILLISECOND);
    assert_true(holds_exit(now));
    pass_on(1, 7, LINK_IN_USE, now);
    now = idle(now, 1900 * MILLISECOND);
    assert_true(holds_exit(now));
    assert_false(holds_exit(idle(now, 100 * MILLISECOND)));
}

static void their_pauses_are_not_idle_time(void **state) {
    (void)state;
    int64_t now = SECOND;
    for (int pause = 0; pause < 5; pause++)
        now = idle(now + SECOND, 200 * MILLISECOND);
    assert_true(holds_exit(now));
}

static void silent_ends_hold_it_for_five_seconds_in_which_the_relay_runs(void **state) {
    (void)state;
    pass_on(1, 7, LINK_NEEDED, SECOND);
    assert_true(holds_exit(5900 * MILLISECOND));
    assert_false(holds_exit(6 * SECOND));
    assert_true(link_reliances_hold_exit(&reliances, &map, 60 * SECOND, 64 * SECOND));
    assert_false(link_reliances_hold_exit(&reliances, &map, 60 * SECOND, 65 * SECOND));
}

static void the_oldest_word_makes_room(void **state) {
    (void)state;
    for (int64_t i = 0; i < LINK_RELIANCES_MAX; i++)
        pass_on(1, 100 + (uint64_t)i, LINK_NEEDED, 10 + i);
    pass_on(1, 100, LINK_NEEDED, 1000);
    pass_on(2, 7, LINK_NEEDED, 2000);
    assert_int_equal(latest(), 2000);
    pass_on(2, 7, LINK_UNNEEDED, 3000);
    assert_int_equal(latest(), 1000);
    for (uint64_t to = 100; to < 100 + LINK_RELIANCES_MAX; to++)
        if (to != 101)
            pass_on(1, to, LINK_UNNEEDED, 4000);
    assert_int_equal(latest(), 0);
}

static void more_idle_routes_than_there_is_room_for_hold_it_no_longer(void **state) {
    (void)state;
    for (int64_t now = SECOND; now < 3200 * MILLISECOND; now += 50 * MILLISECOND) {
        for (int64_t i = 0; i < LINK_RELIANCES_MAX + 8; i++)
            pass_on(1, 100 + (uint64_t)i, LINK_NEEDED, now + i);
        assert_true(holds_exit(now) || now > 2900 * MILLISECOND);
    }
    assert_false(holds_exit(3200 * MILLISECOND));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_word_stands_until_its_own_sender_takes_it_back, start),
        cmocka_unit_test(it_falls_with_any_process_on_its_route),
        cmocka_unit_test_setup(another_route_between_the_same_ends_has_a_word_of_its_own, start),
        cmocka_unit_test_setup(idle_ends_hold_an_exit_for_two_seconds_from_it_or_their_last_slot,
                               start),
        cmocka_unit_test_setup(their_pauses_are_not_idle_time, start),
        cmocka_unit_test_setup(silent_ends_hold_it_for_five_seconds_in_which_the_relay_runs, start),
        cmocka_unit_test_setup(the_oldest_word_makes_room, start),
        cmocka_unit_test_setup(more_idle_routes_than_there_is_room_for_hold_it_no_longer, start),
    };
    return RUN_TESTS(tests, argc, argv);
}
