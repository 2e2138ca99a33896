/* The handshake and the sealed messages after it, with one loop at both ends of a connection, or
 * with the test at one end. */
#include <errno.h>
#include <sys/resource.h>

#include "unit/bootstrap/loopback.h"

/* What a handler has been told. */
struct heard {
    uint32_t proven, messages, ended;
    struct bootstrap_conn *conn;
    struct queue bytes;
    char why[BASE_TEXT_MAX];
};

static struct bootstrap_loop loop;
static uint16_t port;
static struct heard listener, caller;

static void on_proven(struct bootstrap_conn *conn) {
    struct heard *heard = conn->owner;
    heard->proven++;
    heard->conn = conn;
}

static void on_message(struct bootstrap_conn *conn, struct reader *message) {
    struct heard *heard = conn->owner;
    heard->messages++;
    assert_true(queue_push(&heard->bytes, message->bytes, message->left));
}

static void on_ended(struct bootstrap_conn *conn) {
    struct heard *heard = conn->owner;
    heard->ended++;
    memcpy(heard->why, conn->why, sizeof heard->why);
}

static const struct bootstrap_handler handler = {on_proven, on_message, on_ended};

static int open_loop(void **state) {
    (void)state;
    listener = caller = (struct heard){0};
    loop = (struct bootstrap_loop){.handler = &handler, .owner = &listener, .key = {1, 2, 3}};
    return bootstrap_cipher_init() != OK || bootstrap_loop_listen(&loop, NULL, &port) != OK;
}

static int close_loop(void **state) {
    (void)state;
    bootstrap_loop_close(&loop);
    queue_free(&listener.bytes);
    queue_free(&caller.bytes);
    return 0;
}

static void dial(uint16_t to, const uint8_t *key) {
    struct bootstrap_place place = {.address = fabric_loopback, .port = to};
    assert_non_null(
        bootstrap_loop_dial(&loop, &place, key, base_now() + HANG_GUARD, &handler, &caller));
}

/* The test's own end of a connection. */
struct puppet {
    int fd;
    struct bootstrap_cipher cipher;
};

static void receive(int fd, uint8_t *bytes, size_t length) {
    SERVE_UNTIL(&loop, recv(fd, bytes, length, MSG_PEEK | MSG_DONTWAIT) == (ssize_t)length);
    assert_int_equal(recv(fd, bytes, length, 0), length);
}

static struct puppet say_hello(void) {
    struct puppet puppet = {.fd = loopback_connect(port)};
    bootstrap_cipher_start(&puppet.cipher, BOOTSTRAP_CALLER, loop.key);
    loopback_send(puppet.fd, puppet.cipher.hellos[BOOTSTRAP_CALLER], BOOTSTRAP_HELLO_BYTES);
    return puppet;
}

static void hear_answer(struct puppet *puppet, uint8_t proof[BOOTSTRAP_PROOF_BYTES]) {
    char why[BASE_TEXT_MAX];
    uint8_t hello[BOOTSTRAP_HELLO_BYTES];
    receive(puppet->fd, hello, sizeof hello);
    receive(puppet->fd, proof, BOOTSTRAP_PROOF_BYTES);
    assert_true(bootstrap_cipher_greet(&puppet->cipher, hello, why));
    assert_true(bootstrap_cipher_verify(&puppet->cipher, proof));
}

static void prove(struct puppet *puppet) {
    uint8_t proof[BOOTSTRAP_PROOF_BYTES];
    hear_answer(puppet, proof);
    bootstrap_cipher_prove(&puppet->cipher, proof);
    loopback_send(puppet->fd, proof, sizeof proof);
}

enum { TEXT_BYTES = 6, FRAME_BYTES = 4 + TEXT_BYTES + BOOTSTRAP_SEAL_BYTES };

static void seal(struct bootstrap_cipher *cipher, uint8_t frame[FRAME_BYTES]) {
    memcpy(frame, &(uint32_t){FRAME_BYTES - 4}, 4);
    bootstrap_cipher_seal(cipher, (const uint8_t *)"secret", TEXT_BYTES, frame + 4);
}

/* The listener must end the puppet's connection with these words, having passed on so many
 * messages. */
static void expect_end(struct puppet *puppet, uint32_t messages, const char *words) {
    SERVE_UNTIL(&loop, listener.ended);
    assert_says(listener.why, words);
    assert_int_equal(listener.messages, messages);
    listener.ended = listener.messages = 0;
    close(puppet->fd);
}

static void messages_from_empty_to_the_largest_pass_both_ways(void **state) {
    (void)state;
    static uint8_t bytes[BOOTSTRAP_MESSAGE_MAX];
    static const size_t lengths[] = {0, 1, 70000, BOOTSTRAP_MESSAGE_MAX};
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)(i % 251);
    dial(port, loop.key);
    SERVE_UNTIL(&loop, caller.proven && listener.proven);
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        struct writer message = {.bytes = bytes, .used = lengths[i]};
        bootstrap_conn_send(caller.conn, &message, -1);
        bootstrap_conn_send(listener.conn, &message, -1);
    }
    SERVE_UNTIL(&loop, caller.messages + listener.messages == 2 * COUNT_OF(lengths));
    for (size_t i = 0; i < 2 * COUNT_OF(lengths); i++) {
        struct queue *got = i % 2 ? &caller.bytes : &listener.bytes;
        assert_true(queue_length(got) >= lengths[i / 2]);
        assert_true(memcmp(queue_front(got), bytes, lengths[i / 2]) == 0);
        queue_drop(got, lengths[i / 2]);
    }
    assert_int_equal(queue_length(&caller.bytes) + queue_length(&listener.bytes), 0);
}

static void a_message_that_is_too_long_is_not_sent(void **state) {
    (void)state;
    static uint8_t bytes[BOOTSTRAP_MESSAGE_MAX + 1];
    dial(port, loop.key);
    SERVE_UNTIL(&loop, caller.proven);
    bootstrap_conn_send(caller.conn, &(struct writer){.bytes = bytes, .used = sizeof bytes}, -1);
    assert_int_equal(caller.conn->error, EMSGSIZE);
    SERVE_UNTIL(&loop, listener.ended);
    assert_int_equal(listener.messages, 0);
}

static void a_wrong_key_proves_nothing_to_either_end(void **state) {
    (void)state;
    dial(port, (uint8_t[BOOTSTRAP_KEY_BYTES]){1, 2, 4});
    SERVE_UNTIL(&loop, caller.ended && listener.ended);
    assert_says(caller.why, "belongs to another job");
    assert_int_equal(caller.proven + listener.proven, 0);
}

static void a_proof_cannot_be_reflected(void **state) {
    (void)state;
    uint8_t proof[BOOTSTRAP_PROOF_BYTES];
    struct puppet puppet = say_hello();
    hear_answer(&puppet, proof);
    loopback_send(puppet.fd, proof, sizeof proof);
    expect_end(&puppet, 0, "another job");
    assert_int_equal(listener.proven, 0);
}

static void a_handshake_cannot_be_replayed(void **state) {
    (void)state;
    uint8_t proof[BOOTSTRAP_PROOF_BYTES];
    struct puppet first = say_hello();
    prove(&first);
    SERVE_UNTIL(&loop, listener.proven);
    struct puppet second = {.fd = loopback_connect(port)};
    bootstrap_cipher_prove(&first.cipher, proof);
    loopback_send(second.fd, first.cipher.hellos[BOOTSTRAP_CALLER], BOOTSTRAP_HELLO_BYTES);
    loopback_send(second.fd, proof, sizeof proof);
    expect_end(&second, 0, "another job");
    assert_int_equal(listener.proven, 1);
    close(first.fd);
}

/* Spelt out, since every release must be able to read it. */
static const uint8_t later_hello[BOOTSTRAP_HELLO_BYTES] = "BRAID\r\n\0"
                                                          "\x63\0\0\0"
                                                          "7.8.9\x1b[2J";

static void assert_names_both_releases(const char *why) {
    char own[64];
    base_format(own, sizeof own, "Braid " BRAID_VERSION " (protocol %d)", BOOTSTRAP_PROTOCOL);
    assert_says(why, "Braid 7.8.9 (protocol 99)");
    assert_says(why, own);
}

static void a_caller_of_another_protocol_is_answered_and_both_are_named(void **state) {
    (void)state;
    uint8_t hello[BOOTSTRAP_HELLO_BYTES];
    struct puppet puppet = {.fd = loopback_connect(port)};
    loopback_send(puppet.fd, later_hello, sizeof later_hello);
    receive(puppet.fd, hello, sizeof hello);
    assert_memory_equal(hello, later_hello, 8);
    assert_string_equal((char *)hello + 12, BRAID_VERSION);
    SERVE_UNTIL(&loop, listener.ended);
    assert_names_both_releases(listener.why);
    /* And no proof follows. */
    assert_int_equal(recv(puppet.fd, hello, 1, 0), 0);
    close(puppet.fd);
}

static void be_answered_with(const uint8_t hello[BOOTSTRAP_HELLO_BYTES]) {
    uint16_t other_port;
    int other = loopback_bind(&other_port);
    assert_int_equal(listen(other, 1), 0);
    dial(other_port, loop.key);
    int fd = accept(other, NULL, NULL);
    loopback_send(fd, hello, BOOTSTRAP_HELLO_BYTES);
    SERVE_UNTIL(&loop, caller.ended);
    close(fd);
    close(other);
}

static void a_listener_of_another_protocol_is_named_with_this_one(void **state) {
    (void)state;
    be_answered_with(later_hello);
    assert_names_both_releases(caller.why);
}

static void another_service_on_the_port_is_not_taken_for_braid(void **state) {
    (void)state;
    be_answered_with((uint8_t[BOOTSTRAP_HELLO_BYTES]){"HTTP/1.1 400 Bad Request"});
    assert_says(caller.why, "is not Braid");
}

static void a_change_to_any_byte_of_a_message_is_caught(void **state) {
    (void)state;
    for (size_t at = 4; at < FRAME_BYTES; at++) {
        uint8_t frames[2][FRAME_BYTES];
        struct puppet puppet = say_hello();
        prove(&puppet);
        seal(&puppet.cipher, frames[0]);
        seal(&puppet.cipher, frames[1]);
        assert_null(memmem(frames, sizeof frames, "secret", TEXT_BYTES));
        frames[1][at] ^= 1;
        loopback_send(puppet.fd, frames, sizeof frames);
        expect_end(&puppet, 1, "altered");
    }
}

static void a_message_that_is_repeated_skipped_or_reflected_is_caught(void **state) {
    (void)state;
    enum { REPEATED, SKIPPED, REFLECTED };
    for (int trick = REPEATED; trick <= REFLECTED; trick++) {
        uint8_t frame[FRAME_BYTES];
        struct puppet puppet = say_hello();
        prove(&puppet);
        puppet.cipher.role = trick == REFLECTED ? BOOTSTRAP_LISTENER : BOOTSTRAP_CALLER;
        puppet.cipher.sealed += trick == SKIPPED;
        seal(&puppet.cipher, frame);
        if (trick == REPEATED)
            loopback_send(puppet.fd, frame, sizeof frame);
        loopback_send(puppet.fd, frame, sizeof frame);
        expect_end(&puppet, trick == REPEATED, "altered");
    }
}

static void a_length_that_is_out_of_limits_is_refused(void **state) {
    (void)state;
    static const uint32_t lengths[] = {
        0, BOOTSTRAP_SEAL_BYTES - 1, BOOTSTRAP_MESSAGE_MAX + BOOTSTRAP_SEAL_BYTES + 1, UINT32_MAX};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        uint32_t frame[8] = {lengths[i]};
        struct puppet puppet = say_hello();
        prove(&puppet);
        loopback_send(puppet.fd, frame, sizeof frame);
        expect_end(&puppet, 0, lengths[i] < BOOTSTRAP_SEAL_BYTES ? "altered" : "longer than");
    }
}

static void a_message_that_is_cut_short_is_never_passed_on(void **state) {
    (void)state;
    for (size_t length = 1; length <= FRAME_BYTES; length++) {
        uint8_t frame[FRAME_BYTES];
        struct puppet puppet = say_hello();
        prove(&puppet);
        seal(&puppet.cipher, frame);
        loopback_send(puppet.fd, frame, length);
        shutdown(puppet.fd, SHUT_WR);
        expect_end(&puppet, length == FRAME_BYTES, "closed the connection");
    }
}

enum { CROWD = 320 }; /* more than a loop lets in unproven */

static void a_crowd_of_callers_that_are_slow_to_prove_all_get_in(void **state) {
    (void)state;
    static struct puppet puppets[CROWD];
    for (int i = 0; i < CROWD; i++)
        puppets[i] = say_hello();
    for (int turn = 0; turn < 20; turn++)
        bootstrap_loop_serve(&loop, -1, 0);
    assert_int_equal(listener.ended, 0);
    for (int i = 0; i < CROWD; i++)
        prove(&puppets[i]);
    SERVE_UNTIL(&loop, listener.proven == CROWD);
    for (int i = 0; i < CROWD; i++)
        close(puppets[i].fd);
}

static void a_crowd_that_says_nothing_is_thinned_and_keeps_nobody_out(void **state) {
    (void)state;
    int fds[CROWD];
    for (int i = 0; i < CROWD; i++)
        fds[i] = loopback_connect(port);
    dial(port, loop.key);
    /* Counted in turns that never wait, so the caller cannot have sat out a stranger's grace. */
    for (int turn = 0; turn < 1000 && !listener.proven; turn++)
        bootstrap_loop_serve(&loop, -1, 0);
    assert_int_equal(listener.proven, 1);
    /* Most are still there, so the caller has not just outwaited them. */
    assert_in_range(listener.ended, 1, CROWD / 2);
    for (int i = 0; i < CROWD; i++)
        close(fds[i]);
}

static void a_local_call_carries_a_descriptor(void **state) {
    (void)state;
    int pipe_ends[2];
    char byte = 0;
    struct bootstrap_place place = {.local = (uint64_t)base_now() << 22 | (uint64_t)getpid()};
    assert_int_equal(pipe(pipe_ends), 0);
    assert_int_equal(bootstrap_loop_listen_local(&loop, place.local), OK);
    bootstrap_loop_dial(&loop, &place, loop.key, base_now() + HANG_GUARD, &handler, &caller);
    SERVE_UNTIL(&loop, caller.proven);
    bootstrap_conn_send(caller.conn, &(struct writer){.bytes = (uint8_t[]){1}, .used = 1},
                        pipe_ends[1]);
    SERVE_UNTIL(&loop, listener.messages);
    assert_int_equal(write(listener.conn->received_fd, "x", 1), 1);
    assert_int_equal(read(pipe_ends[0], &byte, 1), 1);
    assert_int_equal(byte, 'x');
    close(pipe_ends[0]);
    close(pipe_ends[1]);
}

static int detached = -1;

static void detach(struct bootstrap_conn *conn, struct reader *message) {
    (void)message;
    detached = bootstrap_conn_detach(conn);
}

static void a_detached_socket_keeps_the_bytes_after_the_last_message(void **state) {
    (void)state;
    static const struct bootstrap_handler detaching = {.message = detach};
    uint8_t bytes[FRAME_BYTES + 1] = {[FRAME_BYTES] = 'x'};
    loop.handler = &detaching;
    struct puppet puppet = say_hello();
    prove(&puppet);
    seal(&puppet.cipher, bytes);
    loopback_send(puppet.fd, bytes, sizeof bytes);
    SERVE_UNTIL(&loop, detached >= 0);
    receive(detached, bytes, 1);
    assert_int_equal(bytes[0], 'x');
    close(detached);
    close(puppet.fd);
}

#define LOOP_TEST(name) cmocka_unit_test_setup_teardown(name, open_loop, close_loop)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        LOOP_TEST(messages_from_empty_to_the_largest_pass_both_ways),
        LOOP_TEST(a_message_that_is_too_long_is_not_sent),
        LOOP_TEST(a_wrong_key_proves_nothing_to_either_end),
        LOOP_TEST(a_proof_cannot_be_reflected),
        LOOP_TEST(a_handshake_cannot_be_replayed),
        LOOP_TEST(a_caller_of_another_protocol_is_answered_and_both_are_named),
        LOOP_TEST(a_listener_of_another_protocol_is_named_with_this_one),
        LOOP_TEST(another_service_on_the_port_is_not_taken_for_braid),
        LOOP_TEST(a_change_to_any_byte_of_a_message_is_caught),
        LOOP_TEST(a_message_that_is_repeated_skipped_or_reflected_is_caught),
        LOOP_TEST(a_length_that_is_out_of_limits_is_refused),
        LOOP_TEST(a_message_that_is_cut_short_is_never_passed_on),
        LOOP_TEST(a_crowd_of_callers_that_are_slow_to_prove_all_get_in),
        LOOP_TEST(a_crowd_that_says_nothing_is_thinned_and_keeps_nobody_out),
        LOOP_TEST(a_local_call_carries_a_descriptor),
        LOOP_TEST(a_detached_socket_keeps_the_bytes_after_the_last_message),
    };
    /* A loop keeps an eighth of this many strangers. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){MIN(2048, limit.rlim_max), limit.rlim_max}) != 0)
        return 1;
    return RUN_TESTS(tests, argc, argv);
}
