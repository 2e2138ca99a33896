/* What transport.h promises, on every transport. */
#include <stdlib.h>

#include "unit/transport/cable.h"

static const struct cable_kind *kind;

/* Sends a message, turning both ends for as long as the path has no room. */
static void send_one(struct cable *cable, int side, bool is_ctrl_msg, uint32_t length) {
    struct cable_end *end = &cable->ends[side];
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    while (!(is_ctrl_msg ? cable_try_ctrl_msg(end, length) : cable_try_put(end, length))) {
        cable_drain(cable);
        assert_true(base_now() < deadline);
    }
}

/* Sends until the path stays full. The peer is not turned. */
static void fill(struct cable_end *end) {
    for (int refusals = 0; refusals < 20; cable_turn(end)) {
        refusals++;
        while (end->sent % 2 ? cable_try_put(end, 400)
                             : cable_try_ctrl_msg(end, TRANSPORT_CTRL_MSG_MAX))
            refusals = 0;
    }
    assert_string_equal(end->path->fault, "");
}

static const char *farewell(void) {
    return kind->transport == CABLE_VERBS ? "retry counter exceeded"
           : kind->transport == CABLE_SHM ? "closed the connection"
                                          : ""; /* a close or a reset, by what was unread */
}

static void an_idle_path_delivers_nothing(void **state) {
    (void)state;
    struct cable *cable = cable_make(kind);
    assert_true(cable->ends[0].path->ops->flush(cable->ends[0].path));
    assert_false(cable_turn(&cable->ends[0]));
    assert_false(cable_turn(&cable->ends[1]));
    cable_drain(cable);
    cable_free(cable);
}

/* Around the limits for inline data, a packet, and TCP's inbox. */
static void puts_of_every_size_land_whole_and_touch_nothing_else(void **state) {
    (void)state;
    static const uint32_t edges[] = {2, 8, 64, 256, 512, 1024, 4096, 20 << 10, 65536};
    struct cable *cable = cable_make(kind);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < COUNT_OF(edges); i++)
            for (uint32_t length = edges[i] - 1; length <= edges[i] + 1; length++)
                send_one(cable, side, false, length);
        send_one(cable, side, false, TRANSPORT_PUT_MAX - 1);
        send_one(cable, side, false, TRANSPORT_PUT_MAX);
    }
    cable_drain(cable);
    cable_free(cable);
}

static void ctrl_msgs_of_every_size_arrive_whole(void **state) {
    (void)state;
    struct cable *cable = cable_make(kind);
    for (uint32_t length = 1; length <= TRANSPORT_CTRL_MSG_MAX; length++)
        send_one(cable, 0, true, length);
    cable_drain(cable);
    assert_true(cable_inbox_is_untouched(&cable->ends[1]));
    cable_free(cable);
}

static void ctrl_msgs_and_puts_keep_their_order_both_ways_at_once(void **state) {
    (void)state;
    struct cable *cable = cable_make(kind);
    uint32_t random = 1;
    for (int i = 0; i < 3000; i++) {
        random = random * 1664525 + 1013904223;
        bool is_ctrl_msg = random >> 30 & 1;
        uint32_t most = is_ctrl_msg ? TRANSPORT_CTRL_MSG_MAX : i % 128 ? 1500 : 50000;
        send_one(cable, (int)(random >> 31), is_ctrl_msg, 1 + (random >> 8) % most);
        if (random >> 27 == 0)
            cable_turn(&cable->ends[i % 2]);
    }
    cable_drain(cable);
    cable_free(cable);
}

static void a_full_path_says_so_and_loses_nothing(void **state) {
    (void)state;
    struct cable *cable = cable_make(kind);
    for (int round = 0; round < 3; round++) {
        send_one(cable, 0, true, 1);
        fill(&cable->ends[0]);
        cable_drain(cable);
    }
    cable_free(cable);
}

static void two_ends_that_are_both_full_do_not_wait_for_each_other(void **state) {
    (void)state;
    struct cable *cable = cable_make(kind);
    for (int round = 0; round < 3; round++) {
        for (int side = 0; side < 2; side++) {
            send_one(cable, side, true, 1);
            while (cable_try_ctrl_msg(&cable->ends[side], TRANSPORT_CTRL_MSG_MAX)) {
            }
        }
        cable_drain(cable);
    }
    cable_free(cable);
}

static void a_message_that_is_out_of_limits_breaks_the_path_unsent(void **state) {
    (void)state;
    static const struct cable_message wrong[] = {
        {.length = 0},
        {.length = TRANSPORT_PUT_MAX + 1},
        {.length = 1, .tag = 1 << TRANSPORT_TAG_BITS},
        {.is_ctrl_msg = true, .length = 0},
        {.is_ctrl_msg = true, .length = TRANSPORT_CTRL_MSG_MAX + 1}};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        struct cable *cable = cable_make(kind);
        struct cable_end *end = &cable->ends[0];
        struct transport_put put = cable_next_put(end, wrong[i].length);
        put.tag = wrong[i].tag;
        assert_false(wrong[i].is_ctrl_msg ? cable_try_ctrl_msg(end, wrong[i].length)
                                          : end->path->ops->put(end->path, &put));
        cable_await_fault(end, false, "out of limits");
        assert_false(cable_turn(end->peer));
        cable_free(cable);
    }
}

static void a_path_that_its_sink_breaks_neither_delivers_nor_sends_again(void **state) {
    (void)state;
    struct cable *cable = cable_make(kind);
    struct cable_end *end = &cable->ends[1];
    end->refusing = true;
    for (int i = 0; i < 3; i++)
        assert_true(cable_try_ctrl_msg(end->peer, 8));
    cable_turn(end->peer);
    cable_await_fault(end, false, "the sink refused it");
    cable_turn(end);
    assert_int_equal(end->arrived, 1);
    assert_false(cable_try_put(end, 8));
    assert_false(cable_try_ctrl_msg(end, 8));
    cable_free(cable);
}

static void what_came_before_a_close_is_delivered_and_then_the_path_breaks(void **state) {
    (void)state;
    struct cable *cable = cable_lay(kind);
    struct cable_end *end = &cable->ends[1];
    cable_shorten_retries(cable);
    cable_join(cable);
    assert_true(cable_try_ctrl_msg(end->peer, 10));
    assert_true(cable_try_put(end->peer, 1));
    for (int64_t deadline = base_now() + CABLE_HANG_GUARD;
         !end->peer->path->ops->flush(end->peer->path); transport_progress_sends(base_now()))
        assert_true(base_now() < deadline);
    /* A queue pair takes with it what has not yet left. */
    for (int64_t deadline = base_now() + CABLE_HANG_GUARD;
         kind->transport == CABLE_VERBS && !*(volatile uint8_t *)end->inbox;
         base_sleep(MILLISECOND))
        assert_true(base_now() < deadline);
    cable_close(end->peer);
    cable_await_fault(end, true, farewell());
    assert_int_equal(end->arrived, 2);
    cable_free(cable);
}

static void pads_are_never_seen_and_delay_few_messages(void **state) {
    (void)state;
    struct cable *cable = cable_make(kind);
    struct transport_path *path = cable->ends[0].path;
    struct transport_packets packets;
    assert_int_equal(!path->ops->pad, kind->transport == CABLE_SHM);
    for (uint32_t round = 0; path->ops->pad && round < 20; round++) {
        for (int pads = 0; path->ops->pad(path); pads++)
            assert_true((uint64_t)pads * path->pad_bytes < TRANSPORT_PUT_MAX);
        send_one(cable, 0, round % 2, 400);
        cable_drain(cable);
    }
    /* qemu-user passes on only the first word of TCP_INFO. */
    if (path->ops->count && path->ops->count(path, &packets))
        assert_true(packets.sent >= 20 && packets.lost < packets.sent);
    cable_free(cable);
}

static void nothing_lands_after_a_close(void **state) {
    (void)state;
    struct cable *cable = cable_lay(kind);
    struct cable_end *end = &cable->ends[1];
    cable_shorten_retries(cable);
    cable_join(cable);
    /* One put is under way at the close, and another starts after it. */
    assert_true(cable_try_put(end->peer, TRANSPORT_PUT_MAX));
    cable_turn(end->peer);
    cable_turn(end);
    cable_close(end);
    memset(end->inbox, 0, CABLE_INBOX_BYTES);
    (void)cable_try_put(end->peer, TRANSPORT_PUT_MAX);
    cable_await_fault(end->peer, true, farewell());
    assert_true(cable_inbox_is_untouched(end));
    cable_free(cable);
}

int main(int argc, char **argv) {
    const struct cable_kind *const kinds[] = {&cable_shm,        &cable_tcp,
                                              &cable_pooled,     &cable_sealed,
                                              &cable_verbs,      &cable_verbs_link_local,
                                              &cable_verbs_tiny, &cable_verbs_uneven};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_idle_path_delivers_nothing),
        cmocka_unit_test(puts_of_every_size_land_whole_and_touch_nothing_else),
        cmocka_unit_test(ctrl_msgs_of_every_size_arrive_whole),
        cmocka_unit_test(ctrl_msgs_and_puts_keep_their_order_both_ways_at_once),
        cmocka_unit_test(a_full_path_says_so_and_loses_nothing),
        cmocka_unit_test(two_ends_that_are_both_full_do_not_wait_for_each_other),
        cmocka_unit_test(a_message_that_is_out_of_limits_breaks_the_path_unsent),
        cmocka_unit_test(a_path_that_its_sink_breaks_neither_delivers_nor_sends_again),
        cmocka_unit_test(what_came_before_a_close_is_delivered_and_then_the_path_breaks),
        cmocka_unit_test(pads_are_never_seen_and_delay_few_messages),
        cmocka_unit_test(nothing_lands_after_a_close),
    };
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        kind = kinds[i];
        /* The slow guests that have RDMA are there for that alone. */
        if (getenv("BRAID_TEST_VERBS") && kind->transport != CABLE_VERBS)
            continue;
        print_message("Over %s:\n", kind->name);
        failures += RUN_TESTS(tests, argc, argv);
    }
    return failures != 0;
}
