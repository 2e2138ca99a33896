/* What a sealed path shows on the wire, and what it makes of bytes that are not its peer's. */
#include <stdlib.h>
#include <unistd.h>

#include "transport/tcp/record.h"
#include "unit/transport/cable.h"

enum { LENGTH = 40, RECORD = TCP_HEAD_BYTES + LENGTH + TCP_MAC_BYTES, LARGE = 100 << 10 };

#define TEST(name) static void name(__attribute__((unused)) void **state)

/* Takes what end 0 has queued off the wire, before end 1 sees it. */
static void intercept(struct cable *cable, uint8_t *bytes, size_t length) {
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    for (size_t at = 0; at < length;) {
        cable->ends[0].path->ops->flush(cable->ends[0].path);
        ssize_t got = recv(cable->ends[1].socket, bytes + at, length - at, MSG_DONTWAIT);
        at += (size_t)MAX(got, 0);
        assert_true(base_now() < deadline);
    }
}

static void deliver_to(struct cable_end *end, const uint8_t *bytes, size_t length) {
    for (size_t at = 0; at < length && !transport_is_broken(end->path); cable_turn(end)) {
        ssize_t sent = send(end->peer->socket, bytes + at, length - at, MSG_DONTWAIT);
        at += (size_t)MAX(sent, 0);
    }
}

static void assert_refused(struct cable *cable, int side, uint32_t arrived) {
    cable_await_fault(&cable->ends[side], false, "altered on its way");
    assert_int_equal(cable->ends[side].arrived, arrived);
    assert_true(arrived || cable_inbox_is_untouched(&cable->ends[side]));
    cable_free(cable);
}

TEST(neither_puts_nor_control_messages_show_and_equal_ones_differ) {
    uint8_t wire[4][RECORD];
    struct cable *cable = cable_make(&cable_sealed);
    struct transport_path *path = cable->ends[0].path;
    struct transport_put put = cable_next_put(&cable->ends[0], LENGTH);
    for (int i = 0; i < 4; i++)
        assert_true(i < 2 ? path->ops->put(path, &put)
                          : path->ops->ctrl_msg(path, put.bytes, LENGTH));
    intercept(cable, (uint8_t *)wire, sizeof wire);
    for (size_t at = 0; at + 8 <= LENGTH; at++)
        assert_null(memmem(wire, sizeof wire, put.bytes + at, 8));
    for (size_t at = 0; at < RECORD; at += 8)
        for (int i = 0; i < 3; i++)
            assert_memory_not_equal(wire[i] + at, wire[i + 1] + at, 8);
    cable_free(cable);
}

TEST(any_altered_byte_breaks_the_path_and_nothing_lands) {
    uint8_t wire[RECORD];
    for (size_t at = 0; at < sizeof wire; at++) {
        struct cable *cable = cable_make(&cable_sealed);
        assert_true(at % 2 ? cable_try_ctrl_msg(&cable->ends[0], LENGTH)
                           : cable_try_put(&cable->ends[0], LENGTH));
        intercept(cable, wire, sizeof wire);
        wire[at] ^= (uint8_t)(1 << at % 8);
        deliver_to(&cable->ends[1], wire, sizeof wire);
        assert_refused(cable, 1, 0);
    }
}

TEST(of_large_puts_only_those_before_an_altered_one_land) {
    static uint8_t wire[4][TCP_HEAD_BYTES + LARGE + TCP_MAC_BYTES];
    struct cable *cable = cable_make(&cable_sealed);
    for (int i = 0; i < 4; i++)
        assert_true(cable_try_put(&cable->ends[0], LARGE));
    intercept(cable, (uint8_t *)wire, sizeof wire);
    wire[2][LARGE] ^= 1;
    deliver_to(&cable->ends[1], (uint8_t *)wire, sizeof wire);
    cable_await_fault(&cable->ends[1], false, "altered on its way");
    for (size_t at = cable->ends[0].log[2].tag % CABLE_INBOX_BYTES; at < 5 * (size_t)LARGE; at++)
        assert_int_equal(cable->ends[1].inbox[at], 0);
    assert_refused(cable, 1, 2);
}

TEST(a_record_that_is_repeated_left_out_or_sent_back_breaks_the_path) {
    enum { REPEATED, LEFT_OUT, SENT_BACK };
    for (int trick = REPEATED; trick <= SENT_BACK; trick++) {
        uint8_t wire[2][RECORD];
        struct cable *cable = cable_make(&cable_sealed);
        int side = trick != SENT_BACK;
        for (int i = 0; i < 2; i++)
            assert_true(cable_try_put(&cable->ends[0], LENGTH));
        intercept(cable, (uint8_t *)wire, sizeof wire);
        deliver_to(&cable->ends[side], wire[trick == LEFT_OUT], RECORD);
        deliver_to(&cable->ends[side], wire[0], RECORD);
        assert_refused(cable, side, trick == REPEATED);
    }
}

TEST(records_are_joined_however_they_are_cut_and_one_cut_short_never_lands) {
    uint8_t wire[3 * RECORD];
    struct cable *cable = cable_make(&cable_sealed);
    for (size_t piece = 1; piece <= sizeof wire; piece += 1 + piece / 8) {
        for (int i = 0; i < 3; i++)
            assert_true(cable_try_put(&cable->ends[0], LENGTH));
        intercept(cable, wire, sizeof wire);
        for (size_t at = 0; at < sizeof wire; at += piece)
            deliver_to(&cable->ends[1], wire + at, MIN(piece, sizeof wire - at));
        cable_drain(cable);
    }
    assert_true(cable_try_put(&cable->ends[0], LENGTH));
    intercept(cable, wire, RECORD);
    deliver_to(&cable->ends[1], wire, RECORD - 1);
    cable_close(&cable->ends[0]);
    cable_await_fault(&cable->ends[1], false, "closed the connection");
    assert_int_equal(cable->ends[1].arrived, cable->ends[0].sent - 1);
    cable_free(cable);
}

TEST(threads_keep_the_order_and_a_close_ends_their_work) {
    for (uint32_t round = 0; round < 8; round++) {
        struct cable *cable = cable_make(&cable_sealed);
        for (uint32_t i = 0; i < 32; i++)
            assert_true(cable_try_put(&cable->ends[i % 2], i % 3 ? LARGE - i : 1 + i));
        if (round % 2)
            cable_drain(cable);
        cable_free(cable);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neither_puts_nor_control_messages_show_and_equal_ones_differ),
        cmocka_unit_test(any_altered_byte_breaks_the_path_and_nothing_lands),
        cmocka_unit_test(of_large_puts_only_those_before_an_altered_one_land),
        cmocka_unit_test(a_record_that_is_repeated_left_out_or_sent_back_breaks_the_path),
        cmocka_unit_test(records_are_joined_however_they_are_cut_and_one_cut_short_never_lands),
        cmocka_unit_test(threads_keep_the_order_and_a_close_ends_their_work),
    };
    setenv("BRAID_TCP_THREADS", "3", true);
    int failures = RUN_TESTS(tests, argc, argv);
    transport_stop();
    return failures;
}
