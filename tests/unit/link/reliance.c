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

static void pass_on(uint64_t from, uint64_t to, bool is_needed, int64_t now) {
    link_reliances_note(&reliances, &(struct link_route){3, {from, 4, 5, to}}, is_needed, now);
}

static int64_t latest(void) {
    return link_reliances_latest(&reliances, &map);
}

static void a_word_stands_until_its_own_sender_takes_it_back(void **state) {
    (void)state;
    pass_on(1, 7, true, 10);
    pass_on(1, 8, true, 20);
    pass_on(1, 7, true, 30);
    pass_on(7, 1, false, 40);
    pass_on(2, 7, false, 50);
    assert_int_equal(latest(), 30);
    pass_on(1, 7, false, 60);
    assert_int_equal(latest(), 20);
    pass_on(1, 8, false, 70);
    assert_int_equal(latest(), 0);
}

static void it_falls_with_any_process_on_its_route(void **state) {
    const uint64_t others[] = {1, 4, 7};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        start(state);
        pass_on(1, 7, true, 10);
        link_map_mark_dead(&map, 9);
        assert_int_equal(latest(), 10);
        link_map_mark_dead(&map, others[i]);
        assert_int_equal(latest(), 0);
    }
}

static void the_oldest_word_makes_room(void **state) {
    (void)state;
    for (int64_t i = 0; i < LINK_RELIANCES_MAX; i++)
        pass_on(1, 100 + (uint64_t)i, true, 10 + i);
    pass_on(1, 100, true, 1000);
    pass_on(2, 7, true, 2000);
    assert_int_equal(latest(), 2000);
    pass_on(2, 7, false, 3000);
    assert_int_equal(latest(), 1000);
    for (uint64_t to = 100; to < 100 + LINK_RELIANCES_MAX; to++)
        if (to != 101)
            pass_on(1, to, false, 4000);
    assert_int_equal(latest(), 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_word_stands_until_its_own_sender_takes_it_back, start),
        cmocka_unit_test(it_falls_with_any_process_on_its_route),
        cmocka_unit_test_setup(the_oldest_word_makes_room, start),
    };
    return RUN_TESTS(tests, argc, argv);
}
