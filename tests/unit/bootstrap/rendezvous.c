/* Ranks, each a thread here, meet through an id, or are told why they cannot. */
#include "bootstrap/id.h"
#include "unit/bootstrap/loopback.h"

struct rank {
    const struct bootstrap_id *id;
    uint32_t size, rank;
    pthread_t thread;
    atomic_bool cancel, done;
    result outcome;
    struct bootstrap_roster roster;
};

/* Rank 0's peer info is empty, and rank 1's is the largest. */
static struct writer peer_info_of(uint32_t rank, uint8_t bytes[BOOTSTRAP_PEER_INFO_MAX]) {
    memset(bytes, (int)rank, BOOTSTRAP_PEER_INFO_MAX);
    return (struct writer){.bytes = bytes, .used = rank ? BOOTSTRAP_PEER_INFO_MAX / rank : 0};
}

static void *call_in(void *argument) {
    struct rank *self = argument;
    uint8_t bytes[BOOTSTRAP_PEER_INFO_MAX];
    struct writer peer_info = peer_info_of(self->rank, bytes);
    self->outcome =
        bootstrap_join(self->id, self->size, self->rank, &peer_info, &self->cancel, &self->roster);
    self->done = true;
    return NULL;
}

static void start(struct rank *self, const struct bootstrap_id *id, uint32_t size, uint32_t rank) {
    *self = (struct rank){.id = id, .size = size, .rank = rank};
    assert_int_equal(pthread_create(&self->thread, NULL, call_in, self), 0);
}

static result finish(struct rank *self) {
    for (int64_t deadline = base_now() + HANG_GUARD; !self->done; base_sleep(MILLISECOND))
        assert_true(base_now() < deadline);
    assert_int_equal(pthread_join(self->thread, NULL), 0);
    return self->outcome;
}

static void expect_refusal(const struct bootstrap_id *id, uint32_t size, uint32_t rank, result code,
                           const char *words) {
    struct rank self;
    start(&self, id, size, rank);
    assert_int_equal(finish(&self), code);
    assert_says(base_last_error(), words);
}

static struct bootstrap_id_fields read_id(const struct bootstrap_id *id) {
    struct bootstrap_id_fields fields;
    assert_int_equal(bootstrap_id_decode(id, &fields), OK);
    return fields;
}

/* The id as another host would see it, but leading to this one's loopback address. */
static struct bootstrap_id over_tcp(struct bootstrap_id_fields fields) {
    struct bootstrap_id id;
    fields.namespace = ~fabric_namespace();
    fields.addresses[0] = fabric_loopback;
    fields.address_count = 1;
    bootstrap_id_encode(&fields, &id);
    return id;
}

static struct bootstrap_id make_id(void) {
    struct bootstrap_id id;
    assert_int_equal(bootstrap_id_create(&id), OK);
    return id;
}

/* Odd ranks come by TCP, and even ones by the local socket. Returns the group. */
static uint64_t meet(const struct bootstrap_id *id, uint32_t size) {
    static struct rank ranks[32];
    struct bootstrap_id far = over_tcp(read_id(id));
    for (uint32_t rank = size; rank--;)
        start(&ranks[rank], rank % 2 ? &far : id, size, rank);
    for (uint32_t rank = 0; rank < size; rank++) {
        struct bootstrap_roster *roster = &ranks[rank].roster;
        assert_int_equal(finish(&ranks[rank]), OK);
        assert_int_equal(roster->group, ranks[0].roster.group);
        for (uint32_t other = 0; other < size; other++) {
            uint8_t bytes[BOOTSTRAP_PEER_INFO_MAX];
            struct reader peer_info = get_blob(&roster->peer_infos);
            assert_int_equal(peer_info.left, peer_info_of(other, bytes).used);
            assert_memory_equal(peer_info.bytes, bytes, peer_info.left);
        }
        assert_false(roster->peer_infos.failed || roster->peer_infos.left);
        free(roster->storage);
    }
    return ranks[0].roster.group;
}

static void every_rank_gets_every_card_and_each_group_its_own_number(void **state) {
    (void)state;
    struct bootstrap_id ids[] = {make_id(), make_id()};
    assert_int_not_equal(meet(&ids[0], 32), meet(&ids[1], 1));
}

static void an_id_serves_only_once(void **state) {
    (void)state;
    struct bootstrap_id id = make_id();
    meet(&id, 1);
    expect_refusal(&id, 1, 0, ERR_SYSTEM, "an id serves only once");
}

static void a_cancelled_rank_returns(void **state) {
    (void)state;
    struct bootstrap_id id = make_id();
    struct rank first;
    struct rank twin;
    start(&first, &id, 3, 1);
    first.cancel = true;
    assert_int_equal(finish(&first), ERR_USAGE);
    assert_says(base_last_error(), "aborted during its init");
    /* Whether or not it had arrived, nobody is left waiting once the id is given up. */
    start(&twin, &id, 3, 2);
    bootstrap_id_discard(&id);
    assert_int_not_equal(finish(&twin), OK);
}

static void a_discarded_id_is_refused_and_others_go_on(void **state) {
    (void)state;
    struct bootstrap_id ids[] = {make_id(), make_id()};
    struct bootstrap_id far = over_tcp(read_id(&ids[0]));
    bootstrap_id_discard(&ids[0]);
    bootstrap_id_discard(&ids[0]);
    expect_refusal(&ids[0], 1, 0, ERR_SYSTEM, "is done with this one");
    expect_refusal(&far, 1, 0, ERR_SYSTEM, "is done with this one");
    meet(&ids[1], 2);
}

static void strangers_neither_stall_nor_spoil_a_rendezvous(void **state) {
    (void)state;
    struct bootstrap_id id = make_id();
    uint16_t port = read_id(&id).port;
    int fds[] = {loopback_connect(port), loopback_connect(port), loopback_connect(port)};
    uint8_t byte;
    loopback_send(fds[1], "BRAID", 5);
    loopback_send(fds[2], (uint8_t[200]){"GET / HTTP/1.1"}, 200);
    close(loopback_connect(port));
    meet(&id, 4);
    /* The silent one has not been outwaited, and has been told nothing. */
    assert_int_equal(recv(fds[0], &byte, 1, MSG_DONTWAIT), -1);
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        close(fds[i]);
}

static void a_wrong_secret_is_refused_and_spoils_nothing(void **state) {
    (void)state;
    struct bootstrap_id id = make_id();
    struct bootstrap_id_fields fields = read_id(&id);
    fields.secret[BOOTSTRAP_SECRET_BYTES - 1] ^= 1;
    struct bootstrap_id wrong = over_tcp(fields);
    expect_refusal(&wrong, 2, 1, ERR_SYSTEM, "belongs to another job");
    meet(&id, 2);
}

static void an_id_that_is_not_braids_is_named(void **state) {
    (void)state;
    /* NCCL's is a random word and a socket address. */
    struct bootstrap_id id = {
        {0x9d, 0x41, 0x07, 0xe3, 0x5a, 0xc8, 0x12, 0x6f, AF_INET, 0, 0x9c, 0x40, 127, 0, 0, 1}};
    expect_refusal(&id, 2, 0, ERR_ARGUMENT, "comes from NCCL itself");
    expect_refusal(&(struct bootstrap_id){0}, 2, 0, ERR_ARGUMENT, "never filled in");
}

enum { PROTOCOL_AT = 20, ADDRESSES_AT = 42 }; /* in an id */

static void an_id_of_another_protocol_names_both(void **state) {
    (void)state;
    char own[32];
    struct bootstrap_id id = over_tcp((struct bootstrap_id_fields){0});
    id.bytes[PROTOCOL_AT] = 99;
    expect_refusal(&id, 2, 0, ERR_USAGE, "with protocol 99");
    base_format(own, sizeof own, "with protocol %d;", BOOTSTRAP_PROTOCOL);
    assert_says(base_last_error(), own);
}

static void a_damaged_id_is_refused(void **state) {
    (void)state;
    struct bootstrap_id id = over_tcp((struct bootstrap_id_fields){0});
    id.bytes[ADDRESSES_AT] = 17;
    expect_refusal(&id, 2, 0, ERR_ARGUMENT, "damaged");
    bootstrap_id_encode(&(struct bootstrap_id_fields){0}, &id);
    expect_refusal(&id, 2, 0, ERR_SYSTEM, "no address that is usable here");
}

static void an_id_holds_the_first_addresses_that_fit(void **state) {
    (void)state;
    struct bootstrap_id id;
    struct bootstrap_id_fields fields = {.address_count = BOOTSTRAP_ADDRESSES_MAX};
    for (uint32_t i = 0; i < BOOTSTRAP_ADDRESSES_MAX; i++) {
        fields.addresses[i] =
            i < 2 ? fabric_loopback : (struct fabric_address){.bytes = {0xfe, 0x80}};
        fields.addresses[i].bytes[15] = (uint8_t)i;
    }
    bootstrap_id_encode(&fields, &id);
    struct bootstrap_id_fields read = read_id(&id);
    assert_int_equal(read.address_count, 2 + (BOOTSTRAP_ID_BYTES - ADDRESSES_AT - 5) / 17);
    for (uint32_t i = 0; i < read.address_count; i++)
        assert_memory_equal(read.addresses[i].bytes, fields.addresses[i].bytes, 16);
}

static void a_rendezvous_that_refuses_or_never_answers_is_an_error(void **state) {
    (void)state;
    struct bootstrap_id_fields fields = {0};
    int fd = loopback_bind(&fields.port);
    struct bootstrap_id id = over_tcp(fields);
    expect_refusal(&id, 2, 1, ERR_SYSTEM, "(127.0.0.1: Connection refused)");
    assert_says(base_last_error(), "rank 1 cannot reach the rendezvous");

    assert_int_equal(listen(fd, 1), 0);
    assert_int_equal(setenv("BRAID_TIMEOUT", "1", 1), 0);
    expect_refusal(&id, 2, 1, ERR_SYSTEM, "(127.0.0.1: Connection timed out)");

    /* NCCL's retries, of 0.4 s and 0.8 s, make it call again where it is refused. */
    int64_t began = base_now();
    assert_int_equal(setenv("NCCL_SOCKET_RETRY_CNT", "2", 1), 0);
    assert_int_equal(setenv("NCCL_SOCKET_RETRY_SLEEP_MSEC", "400", 1), 0);
    close(fd);
    expect_refusal(&id, 2, 1, ERR_SYSTEM, "(127.0.0.1: Connection refused)");
    assert_true(base_now() - began >= 1200 * MILLISECOND);
    assert_int_equal(unsetenv("NCCL_SOCKET_RETRY_CNT"), 0);
    assert_int_equal(unsetenv("NCCL_SOCKET_RETRY_SLEEP_MSEC"), 0);
    assert_int_equal(unsetenv("BRAID_TIMEOUT"), 0);
}

static void expect_clash(uint32_t size, uint32_t rank, const char *words) {
    struct bootstrap_id id = make_id();
    struct rank first;
    start(&first, &id, 3, 1);
    expect_refusal(&id, size, rank, ERR_USAGE, words);
    assert_int_equal(finish(&first), ERR_USAGE);
    /* A rank that comes later is told too. */
    expect_refusal(&id, 3, 2, ERR_USAGE, words);
}

static void a_rank_that_is_taken_twice_fails_everyone(void **state) {
    (void)state;
    expect_clash(3, 1, "two callers both passed rank 1");
}

static void sizes_that_differ_fail_everyone(void **state) {
    (void)state;
    expect_clash(4, 0, "but an earlier rank passed");
    assert_says(base_last_error(), " 3");
    assert_says(base_last_error(), " 4");
}

static void a_request_that_is_out_of_limits_is_not_sent(void **state) {
    (void)state;
    struct bootstrap_id id = make_id();
    struct bootstrap_roster roster;
    struct writer peer_info = {.bytes = (uint8_t[BOOTSTRAP_PEER_INFO_MAX + 1]){0},
                               .used = BOOTSTRAP_PEER_INFO_MAX + 1};
    expect_refusal(&id, 0, 0, ERR_ARGUMENT, "no rank 0 of 0");
    expect_refusal(&id, 2, 2, ERR_ARGUMENT, "no rank 2 of 2");
    expect_refusal(&id, BOOTSTRAP_RANKS_MAX + 1, 0, ERR_ARGUMENT, "from 1 to 1024 ranks");
    assert_int_equal(bootstrap_join(&id, 1, 0, &peer_info, NULL, &roster), ERR_INTERNAL);
    meet(&id, 1);
}

/* From here on the test plays one end with a loop of its own, which sends `script`. */
struct actor {
    struct bootstrap_loop loop;
    struct writer script;
    bool answered;
};

static void say_and_leave(struct bootstrap_conn *conn) {
    struct actor *actor = conn->owner;
    bootstrap_conn_send(conn, &actor->script, -1);
    bootstrap_conn_close(conn);
    actor->answered = true;
}

static void request_and_leave(const struct bootstrap_id *id, const void *request, size_t length) {
    static const struct bootstrap_handler handler = {.proven = say_and_leave};
    struct actor actor = {.script = {.bytes = (uint8_t *)request, .used = length}};
    struct bootstrap_id_fields fields = read_id(id);
    struct bootstrap_place place = {.local = bootstrap_id_derive(&fields, actor.loop.key)};
    bootstrap_loop_dial(&actor.loop, &place, actor.loop.key, base_now() + HANG_GUARD, &handler,
                        &actor);
    SERVE_UNTIL(&actor.loop, actor.answered);
    bootstrap_loop_close(&actor.loop);
}

static void a_rank_that_leaves_while_waiting_is_named(void **state) {
    (void)state;
    struct bootstrap_id id = make_id();
    request_and_leave(&id, (uint32_t[]){3, 2, 0, 1, 1}, 20);
    expect_refusal(&id, 3, 0, ERR_REMOTE, "rank 2 went away");
    assert_says(base_last_error(), "at 127.0.0.1");
}

static void a_request_that_is_cut_short_or_oversized_fails_everyone(void **state) {
    (void)state;
    /* A request is the size, the rank, the peer info's length, the peer info and a ticket. */
    static const struct {
        size_t length;
        uint32_t words[6 + BOOTSTRAP_PEER_INFO_MAX / 4];
    } requests[] = {{0, {0}},
                    {11, {3, 1, 0}},
                    {15, {3, 1, 4}},
                    {19, {3, 1, 0}},
                    {20, {3, 3, 0}},
                    {20, {BOOTSTRAP_RANKS_MAX + 1, 1, 0}},
                    {20, {3, 1, UINT32_MAX}},
                    {21 + BOOTSTRAP_PEER_INFO_MAX, {3, 1, BOOTSTRAP_PEER_INFO_MAX + 1}}};
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        struct bootstrap_id id = make_id();
        request_and_leave(&id, requests[i].words, requests[i].length);
        expect_refusal(&id, 3, 0, ERR_USAGE, "request could not be read");
    }
}

static void answer_and_leave(struct bootstrap_conn *conn, struct reader *request) {
    (void)request;
    say_and_leave(conn);
}

static result join_and_be_answered(const void *answer, size_t length) {
    static const struct bootstrap_handler handler = {.message = answer_and_leave};
    struct actor actor = {.loop = {.handler = &handler, .owner = &actor},
                          .script = {.bytes = (uint8_t *)answer, .used = length}};
    struct bootstrap_id_fields fields = {0};
    struct rank self;
    assert_int_equal(bootstrap_cipher_init(), OK);
    bootstrap_id_derive(&fields, actor.loop.key);
    assert_int_equal(bootstrap_loop_listen(&actor.loop, NULL, &fields.port), OK);
    struct bootstrap_id id = over_tcp(fields);
    start(&self, &id, 2, 0);
    SERVE_UNTIL(&actor.loop, actor.answered);
    bootstrap_loop_close(&actor.loop);
    result outcome = finish(&self);
    free(self.roster.storage);
    return outcome;
}

static void an_answer_that_is_cut_short_or_unknown_is_an_error(void **state) {
    (void)state;
    enum { WHOLE = 1 + 8 + 2 * 4 }; /* a roster of two empty peer infos */
    uint8_t answer[WHOLE + 1] = {BOOTSTRAP_ROSTER};
    for (size_t length = 0; length <= sizeof answer; length++)
        assert_int_equal(join_and_be_answered(answer, length), length == WHOLE ? OK : ERR_INTERNAL);
    assert_says(base_last_error(), "answer that could not be read");
    for (answer[0] = BOOTSTRAP_REFUSED; answer[0] <= BOOTSTRAP_REFUSED + 1; answer[0]++)
        assert_int_equal(join_and_be_answered(answer, WHOLE), ERR_INTERNAL);
}

static void a_rendezvous_that_ends_while_a_rank_waits_is_an_error(void **state) {
    (void)state;
    assert_int_equal(join_and_be_answered((uint8_t[]){BOOTSTRAP_WAITING, 1, 0, '1'}, 4),
                     ERR_REMOTE);
    assert_says(base_last_error(), "rank 0 lost the rendezvous");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rank_gets_every_card_and_each_group_its_own_number),
        cmocka_unit_test(an_id_serves_only_once),
        cmocka_unit_test(a_cancelled_rank_returns),
        cmocka_unit_test(a_discarded_id_is_refused_and_others_go_on),
        cmocka_unit_test(strangers_neither_stall_nor_spoil_a_rendezvous),
        cmocka_unit_test(a_wrong_secret_is_refused_and_spoils_nothing),
        cmocka_unit_test(an_id_that_is_not_braids_is_named),
        cmocka_unit_test(an_id_of_another_protocol_names_both),
        cmocka_unit_test(a_damaged_id_is_refused),
        cmocka_unit_test(an_id_holds_the_first_addresses_that_fit),
        cmocka_unit_test(a_rendezvous_that_refuses_or_never_answers_is_an_error),
        cmocka_unit_test(a_rank_that_is_taken_twice_fails_everyone),
        cmocka_unit_test(sizes_that_differ_fail_everyone),
        cmocka_unit_test(a_request_that_is_out_of_limits_is_not_sent),
        cmocka_unit_test(a_rank_that_leaves_while_waiting_is_named),
        cmocka_unit_test(a_request_that_is_cut_short_or_oversized_fails_everyone),
        cmocka_unit_test(an_answer_that_is_cut_short_or_unknown_is_an_error),
        cmocka_unit_test(a_rendezvous_that_ends_while_a_rank_waits_is_an_error),
    };
    return RUN_TESTS(tests, argc, argv);
}
