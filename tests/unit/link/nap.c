/* The length of a quiet process's naps, on machines where waking has a given cost. */
#include "link/nap.h"
#include "support/test.h"

static struct link_nap nap;
static int64_t now, cpu;

static int start(void **state) {
    (void)state;
    nap = (struct link_nap){.length = LINK_NAP_FIRST};
    now = cpu = SECOND;
    return 0;
}

/* Returns the thousandths of a core that the thread takes meanwhile. */
static int64_t stay_quiet(int64_t duration, int64_t cost) {
    int64_t began = now;
    int64_t before = cpu;
    while (now < began + duration) {
        if (link_nap_is_due(&nap, now))
            link_nap_adjust(&nap, now, cpu);
        now += nap.length + cost;
        cpu += cost;
    }
    return 1000 * (cpu - before) / duration;
}

static void where_waking_is_dear_the_thread_soon_keeps_to_its_share(void **state) {
    for (int64_t cost = 10 * MICROSECOND; cost <= 50 * MICROSECOND; cost += 10 * MICROSECOND) {
        start(state);
        stay_quiet(100 * MILLISECOND, cost);
        assert_in_range(stay_quiet(SECOND, cost), 20, 23);
    }
}

static void naps_have_a_least_and_a_greatest_length(void **state) {
    (void)state;
    stay_quiet(SECOND, MILLISECOND);
    assert_int_equal(nap.length, 2500 * MICROSECOND);
    stay_quiet(SECOND, 2 * MICROSECOND);
    assert_int_equal(nap.length, 200 * MICROSECOND);
}

static void work_between_quiet_spells_does_not_lengthen_them(void **state) {
    (void)state;
    stay_quiet(SECOND, 2 * MICROSECOND);
    link_nap_interrupt(&nap);
    now += SECOND;
    cpu += SECOND;
    stay_quiet(10 * MILLISECOND, 2 * MICROSECOND);
    assert_int_equal(nap.length, 200 * MICROSECOND);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(where_waking_is_dear_the_thread_soon_keeps_to_its_share),
        cmocka_unit_test_setup(naps_have_a_least_and_a_greatest_length, start),
        cmocka_unit_test_setup(work_between_quiet_spells_does_not_lengthen_them, start),
    };
    return RUN_TESTS(tests, argc, argv);
}
