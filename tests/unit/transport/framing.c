/* What TCP and shared memory do with messages that come in pieces, or that no transport would send.
 */
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "unit/transport/cable.h"

enum { CTRL_MSG_TAG = 1 << TRANSPORT_TAG_BITS };

/* Both transports put these two words in front of a message. */
struct frame {
    uint32_t tag, length;
};

static const struct frame malformed[] = {{0, 0},
                                         {0, TRANSPORT_PUT_MAX + 1},
                                         {0, UINT32_MAX},
                                         {CTRL_MSG_TAG + 1, 8},
                                         {CTRL_MSG_TAG, 0},
                                         {CTRL_MSG_TAG, TRANSPORT_CTRL_MSG_MAX + 1},
                                         {UINT32_MAX, 8}};

static void tcp_refuses_a_malformed_frame(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(malformed); i++) {
        struct cable *cable = cable_make(&cable_tcp);
        assert_int_equal(write(cable->ends[0].socket, &malformed[i], sizeof malformed[i]),
                         sizeof malformed[i]);
        cable_await_fault(&cable->ends[1], false, "malformed");
        assert_int_equal(cable->ends[1].arrived, 0);
        cable_free(cable);
    }
}

static void shared_memory_refuses_a_malformed_entry(void **state) {
    (void)state;
    const struct frame sent = {CTRL_MSG_TAG, 123};
    for (size_t i = 0; i < COUNT_OF(malformed); i++) {
        struct cable *cable = cable_make(&cable_shm);
        assert_true(cable_try_ctrl_msg(&cable->ends[0], sent.length));
        void *queues =
            mmap(NULL, TRANSPORT_SHM_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, cable->memfd, 0);
        assert_true(queues != MAP_FAILED);
        struct frame *entry = memmem(queues, TRANSPORT_SHM_BYTES, &sent, sizeof sent);
        assert_non_null(entry);
        *entry = malformed[i];
        cable_await_fault(&cable->ends[1], false, "malformed");
        assert_int_equal(cable->ends[1].arrived, 0);
        munmap(queues, TRANSPORT_SHM_BYTES);
        cable_free(cable);
    }
}

/* Takes back what end 0 has queued, before end 1 sees it, for the test to send in its own way. */
static void intercept(struct cable *cable, uint8_t *bytes, size_t length) {
    assert_true(cable->ends[0].path->ops->flush(cable->ends[0].path));
    assert_int_equal(recv(cable->ends[1].socket, bytes, length, MSG_WAITALL), length);
}

static void pass_on(struct cable *cable, const uint8_t *bytes, size_t length) {
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    assert_int_equal(write(cable->ends[0].socket, bytes, length), length);
    while (!cable_turn(&cable->ends[1]))
        assert_true(base_now() < deadline);
}

static void tcp_joins_messages_however_they_are_cut(void **state) {
    (void)state;
    uint8_t stream[4 * (sizeof(struct frame) + 20)];
    struct cable *cable = cable_make(&cable_tcp);
    for (size_t piece = 1; piece <= sizeof stream; piece++) {
        for (int i = 0; i < 4; i++)
            assert_true(i == 2 ? cable_try_ctrl_msg(&cable->ends[0], 20)
                               : cable_try_put(&cable->ends[0], 20));
        intercept(cable, stream, sizeof stream);
        for (size_t at = 0; at < sizeof stream; at += piece)
            pass_on(cable, stream + at, MIN(piece, sizeof stream - at));
        cable_drain(cable);
    }
    cable_free(cable);
}

static void tcp_drops_the_rest_of_a_put_whose_memory_is_withdrawn(void **state) {
    (void)state;
    uint8_t stream[sizeof(struct frame) + 100];
    struct cable *cable = cable_make(&cable_tcp);
    struct cable_end *end = &cable->ends[1];
    assert_true(cable_try_put(end->peer, 100));
    intercept(cable, stream, sizeof stream);
    pass_on(cable, stream, 50);
    end->withdrawn = true;
    memset(end->inbox, 0, 100);
    pass_on(cable, stream + 50, sizeof stream - 50);
    cable_drain(cable);
    assert_true(cable_inbox_is_untouched(end));

    end->withdrawn = false;
    assert_true(cable_try_put(end->peer, 100));
    cable_drain(cable);
    cable_free(cable);
}

static void tcp_never_reports_a_put_that_was_cut_short(void **state) {
    (void)state;
    uint8_t stream[sizeof(struct frame) + 100];
    struct cable *cable = cable_make(&cable_tcp);
    assert_true(cable_try_put(&cable->ends[0], 100));
    intercept(cable, stream, sizeof stream);
    pass_on(cable, stream, sizeof stream - 1);
    cable_close(&cable->ends[0]);
    cable_await_fault(&cable->ends[1], false, "closed the connection");
    assert_int_equal(cable->ends[1].arrived, 0);
    cable_free(cable);
}

/* As a data loader's workers do, which a framework forks after init. */
static void a_close_is_seen_though_another_descriptor_holds_the_socket(void **state) {
    (void)state;
    for (int tcp = 0; tcp < 2; tcp++) {
        struct cable *cable = cable_make(tcp ? &cable_tcp : &cable_shm);
        int copy = dup(cable->ends[0].socket);
        cable_close(&cable->ends[0]);
        cable_await_fault(&cable->ends[1], false, "closed the connection");
        close(copy);
        cable_free(cable);
    }
}

static void a_loop_delivers_to_its_own_end(void **state) {
    (void)state;
    struct cable *cable = cable_make(&cable_shm);
    struct cable_end *end = &cable->ends[0];
    cable_close(&cable->ends[0]);
    cable_close(&cable->ends[1]);
    assert_int_equal(ftruncate(cable->memfd, 0) || ftruncate(cable->memfd, TRANSPORT_SHM_BYTES), 0);
    end->path = transport_shm_open(cable->memfd, TRANSPORT_SHM_LOOP, -1);
    end->peer = end;
    assert_non_null(end->path);
    for (uint32_t i = 1; i <= 300; i++) {
        assert_true(cable_try_put(end, i) && cable_try_ctrl_msg(end, i));
        assert_true(cable_turn(end));
        assert_int_equal(end->arrived, 2 * i);
    }
    cable_free(cable);
}

/* A worker would otherwise spin, and could keep the core from the very thread that has the rest. */
static void waiting_for_the_rest_of_a_put_is_no_work(void **state) {
    (void)state;
    struct cable *cable = cable_make(&cable_pooled);
    const struct frame begun[] = {{0, 100}, {0, 0}};
    int unread = 1;
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    struct cable_end *end = &cable->ends[0];
    assert_false(cable_turn(end));
    assert_int_equal(write(end->peer->socket, begun, sizeof begun), sizeof begun);
    for (; unread; cable_turn(end))
        assert_true(ioctl(end->socket, FIONREAD, &unread) == 0 && base_now() < deadline);
    /* Which of the two reads the socket depends on whether a worker is awake. */
    assert_false(transport_progress_receives(base_now()));
    assert_false(cable_turn(end));
    cable_free(cable);
}

/* More than the owner's queue holds, and then nothing that would make the socket readable. */
static void a_burst_that_overflowed_is_delivered_though_its_worker_sleeps(void **state) {
    (void)state;
    struct cable *cable = cable_make(&cable_pooled);
    struct cable_end *end = &cable->ends[1];
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    assert_false(cable_turn(end));
    base_sleep(20 * MILLISECOND);
    for (int burst = 0; burst < 2; burst++) {
        for (int i = 0; i < 50; i++)
            assert_true(cable_try_ctrl_msg(end->peer, 1));
        for (int unread = 1; !end->peer->path->ops->flush(end->peer->path) || unread;
             cable_turn(end->peer))
            assert_true(ioctl(end->socket, FIONREAD, &unread) == 0 && base_now() < deadline);
    }
    cable_drain(cable);
    cable_free(cable);
}

/* What a thread seemed to owe for ever would keep slots from it for ever. */
static void a_thread_owes_nothing_for_puts_that_were_sent_or_closed_on(void **state) {
    (void)state;
    struct cable *cable = cable_make(&cable_pooled);
    struct cable_end *end = &cable->ends[0];
    const _Atomic int64_t *load = end->path->load;
    assert_true(cable_try_put(end, 100));
    for (int64_t deadline = base_now() + CABLE_HANG_GUARD; *load; cable_turn(end))
        assert_true(base_now() < deadline);
    assert_true(cable_try_put(end, 300));
    assert_int_equal(*load, 300);
    cable_close(end);
    assert_int_equal(*load, 0);
    cable_free(cable);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tcp_refuses_a_malformed_frame),
        cmocka_unit_test(shared_memory_refuses_a_malformed_entry),
        cmocka_unit_test(tcp_joins_messages_however_they_are_cut),
        cmocka_unit_test(tcp_drops_the_rest_of_a_put_whose_memory_is_withdrawn),
        cmocka_unit_test(tcp_never_reports_a_put_that_was_cut_short),
        cmocka_unit_test(waiting_for_the_rest_of_a_put_is_no_work),
        cmocka_unit_test(a_burst_that_overflowed_is_delivered_though_its_worker_sleeps),
        cmocka_unit_test(a_thread_owes_nothing_for_puts_that_were_sent_or_closed_on),
        cmocka_unit_test(a_close_is_seen_though_another_descriptor_holds_the_socket),
        cmocka_unit_test(a_loop_delivers_to_its_own_end),
    };
    return RUN_TESTS(tests, argc, argv);
}
