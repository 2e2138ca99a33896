/* A NIC that has lost a packet is silent until its timer runs out, which is no fault. */
#include "support/test.h"
#include "wires.h"

static struct wires_half *const half = &wires.nodes[0].halves[0];

static int ends_with_the_queue_pair(void) {
    return !!wires_path(0, 1, 0, LINK_RDMA) + !!wires_path(1, 0, 0, LINK_RDMA);
}

static void check_pause(uint32_t node, int64_t after, int64_t length) {
    wires_make(2, LINK_RDMA);
    half->awaits_resend = true;
    wires_run(after);
    wires.nodes[node].stopped = true;
    wires_run(length);
    wires.nodes[node].stopped = false;
    wires_run(600 * MILLISECOND);
    assert_int_equal(ends_with_the_queue_pair(), 2);
}

static void a_pause_of_either_process_meanwhile_fences_nothing(void **state) {
    (void)state;
    for (uint32_t node = 0; node < 2; node++)
        for (int64_t after = 0; after < 700; after += 130)
            for (int64_t length = 90; length < 700; length += 110)
                check_pause(node, after * MILLISECOND, length * MILLISECOND);
}

static void a_queue_pair_gets_three_seconds(void **state) {
    (void)state;
    wires_make(2, LINK_RDMA);
    half->awaits_resend = true;
    wires_run(2900 * MILLISECOND);
    assert_int_equal(ends_with_the_queue_pair(), 2);
    wires_run(150 * MILLISECOND);
    assert_int_equal(ends_with_the_queue_pair(), 0);
}

static void and_under_half_a_second_once_its_cable_is_silent_too(void **state) {
    (void)state;
    for (int64_t after = 0; after <= SECOND; after += SECOND) {
        wires_make(2, LINK_RDMA);
        half->awaits_resend = true;
        wires_run(after);
        half->cut = true;
        wires_run(after ? 375 * MILLISECOND : 500 * MILLISECOND);
        assert_int_equal(ends_with_the_queue_pair(), 0);
    }
}

static void or_works_only_one_way(void **state) {
    (void)state;
    wires_make(2, LINK_RDMA);
    half->deaf = true;
    wires_run(500 * MILLISECOND);
    assert_int_equal(ends_with_the_queue_pair(), 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_pause_of_either_process_meanwhile_fences_nothing, wires_free),
        cmocka_unit_test_teardown(a_queue_pair_gets_three_seconds, wires_free),
        cmocka_unit_test_teardown(and_under_half_a_second_once_its_cable_is_silent_too, wires_free),
        cmocka_unit_test_teardown(or_works_only_one_way, wires_free),
    };
    return RUN_TESTS(tests, argc, argv);
}
