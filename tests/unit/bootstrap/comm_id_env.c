/* NCCL_COMM_ID, the cluster key and BRAID_PORTS, through the public interface. */
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>

#include "bootstrap/id.h"
#include "unit/bootstrap/ranks.h"

#define KEY "braid-key-1 000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
#define OTHER_KEY "braid-key-1 ff0102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"

static char home[] = "/tmp/braid-home-XXXXXX";
static char key_path[64];
static uint16_t port;

static void stand_at(const char *host) {
    char value[64];
    base_format(value, sizeof value, "%s:%u", host, port);
    setenv("NCCL_COMM_ID", value, true);
}

static void write_key(const char *path, const char *text, mode_t mode) {
    FILE *file = fopen(path, "we");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0 && chmod(path, mode) == 0);
}

/* Below the ports that the kernel gives out, where no other program's socket can land. */
enum { LOW = 21700, HIGH = 21799, FIRST_FOR_RENDEZVOUS = 22000, RENDEZVOUS_PORTS = 8000 };

static bool is_free(uint16_t candidate) {
    struct bootstrap_loop loop = {0};
    bool listens = bootstrap_loop_listen_at(&loop, NULL, candidate);
    bootstrap_loop_close(&loop);
    return listens;
}

static int prepare(void **state) {
    (void)state;
    do
        port = (uint16_t)(FIRST_FOR_RENDEZVOUS + base_now() % RENDEZVOUS_PORTS);
    while (!is_free(port));
    stand_at("127.0.0.1");
    write_key(key_path, KEY "\n", 0600);
    return 0;
}

static ncclResult_t init(ncclComm_t *comm, int size, int rank) {
    ncclUniqueId id;
    ncclResult_t outcome = ncclGetUniqueId(&id);
    return outcome == ncclSuccess ? ncclCommInitRank(comm, size, id, rank) : outcome;
}

static void init_and_sum(int size, int rank) {
    ncclComm_t comm = NULL;
    NCCL(init(&comm, size, rank));
    check_sum(comm, size, rank);
    NCCL(ncclCommDestroy(comm));
}

JOB_TEST(every_rank_makes_the_same_id_and_waits_for_rank_zero, 3) {
    ncclUniqueId own;
    uint16_t ports[PORTS_MAX];
    NCCL(ncclGetUniqueId(&own));
    ncclUniqueId first = own;
    job_share(&first, sizeof first, 0);
    CHECK(memcmp(&own, &first, sizeof own) == 0 && listening_ports(ports) == 0);
    base_sleep(rank ? 0 : 200 * MILLISECOND);
    init_and_sum(3, rank);
    CHECK(!strstr(ncclGetLastError(NULL), "cluster key"));
}

JOB_TEST(a_refused_init_leaves_the_value_usable, 2) {
    ncclComm_t comm;
    for (int turn = 0; turn < 2; turn++) {
        if (rank == turn)
            REFUSED(init(&comm, 0, rank), ncclInvalidArgument, "nranks is 0");
        job_barrier();
    }
    /* The first to come is told of the other, whichever that is. */
    init_and_sum(2, rank);
    bool told[2];
    for (int from = 0; from < 2; from++) {
        told[from] = strstr(ncclGetLastError(NULL), "is waiting, and an init as rank");
        job_share(&told[from], sizeof told[from], from);
    }
    CHECK(told[0] || told[1]);
}

JOB_TEST(one_value_serves_communicators_in_a_row, 3) {
    ncclComm_t comms[8];
    stand_at("localhost");
    for (size_t i = 0; i < COUNT_OF(comms); i++)
        NCCL(init(&comms[i], 3, rank));
    for (size_t i = 0; i < COUNT_OF(comms); i++) {
        check_sum(comms[i], 3, rank);
        NCCL(ncclCommDestroy(comms[i]));
    }
}

JOB_TEST(subgroups_under_one_value_are_refused_and_never_crossed, 3) {
    ncclComm_t comm;
    if (rank < 2)
        init_and_sum(2, rank);
    job_barrier();
    if (rank == 2) {
        REFUSED(init(&comm, 2, 0), ncclInvalidUsage, "another program, job or rank 0 has the port");
        REFUSED(init(&comm, 2, 1), ncclInvalidUsage, "was not that in the first communicator");
    }
    job_barrier();
}

static atomic_bool cancelled;
static atomic_int finished;

static void *join_as_rank_one(void *outcome) {
    struct bootstrap_id id;
    struct bootstrap_roster roster;
    CHECK(bootstrap_id_create(&id) == OK);
    *(result *)outcome = bootstrap_join(&id, 2, 1, &(struct writer){0}, &cancelled, &roster);
    finished++;
    return NULL;
}

JOB_TEST(two_inits_at_once_are_refused_and_the_wait_can_be_cancelled, 1) {
    pthread_t threads[2];
    result outcomes[2];
    for (int i = 0; i < 2; i++)
        CHECK(pthread_create(&threads[i], NULL, join_as_rank_one, &outcomes[i]) == 0);
    AWAIT(finished == 1);
    CHECK(strstr(base_last_error(), "two inits at once"));
    cancelled = true;
    for (int i = 0; i < 2; i++)
        CHECK(pthread_join(threads[i], NULL) == 0 && outcomes[i] == ERR_USAGE);
    CHECK(strstr(base_last_error(), "aborted during its init"));
}

JOB_TEST(a_rank_with_another_key_stays_out_and_spoils_nothing, 2) {
    ncclComm_t comm;
    if (rank == 1) {
        write_key("other", OTHER_KEY, 0640);
        setenv("BRAID_KEY_FILE", "other", true);
        REFUSED(init(&comm, 2, 1), ncclSystemError, "with the same cluster key");
        CHECK(unlink("other") == 0 && unsetenv("BRAID_KEY_FILE") == 0);
    }
    init_and_sum(2, rank);
}

JOB_TEST(a_key_file_that_is_open_malformed_or_missing_is_an_error, 1) {
    static const char *const malformed[] = {"",
                                            "braid-key-1 0001\n",
                                            KEY "00\n",
                                            KEY "\n\n",
                                            "braid-key-2 000102030405060708090a0b0c0d0e0f1011121314"
                                            "15161718191a1b1c1d1e1f",
                                            "braid-key-1 zz0102030405060708090a0b0c0d0e0f1011121314"
                                            "15161718191a1b1c1d1e1f"};
    ncclComm_t comm;
    write_key(key_path, KEY, 0644);
    REFUSED(init(&comm, 2, 1), ncclInvalidUsage, "open to other users (mode 0644)");
    write_key(key_path, KEY, 0660);
    REFUSED(init(&comm, 2, 1), ncclInvalidUsage, "chmod 600");
    for (size_t i = 0; i < COUNT_OF(malformed); i++) {
        write_key(key_path, malformed[i], 0600);
        REFUSED(init(&comm, 2, 1), ncclInvalidUsage, "must be one line");
    }
    setenv("BRAID_KEY_FILE", home, true);
    REFUSED(init(&comm, 2, 1), ncclInvalidUsage, "not a regular file");
    setenv("BRAID_KEY_FILE", "/nonexistent/key", true);
    REFUSED(init(&comm, 2, 1), ncclSystemError, "/nonexistent/key: No such file");
}

static void join_without_a_key(int rank) {
    struct bootstrap_id id;
    struct bootstrap_roster roster;
    setenv("HOME", "/nonexistent", true);
    CHECK(bootstrap_id_create(&id) == OK);
    CHECK(bootstrap_join(&id, 2, (uint32_t)rank, &(struct writer){0}, NULL, &roster) == OK);
    free(roster.storage);
}

JOB_TEST(without_a_key_one_users_ranks_on_one_host_meet, 2) {
    join_without_a_key(rank);
    CHECK(!strstr(base_last_error(), "cluster key"));
    job_barrier();
}

/* A request that would fail the rendezvous, if it were read. */
static void send_bad_request(struct bootstrap_conn *conn) {
    bootstrap_conn_send(conn, &(struct writer){.bytes = (uint8_t[1]){0}, .size = 1, .used = 1}, -1);
}

static void keep_reply(struct bootstrap_conn *conn, struct reader *message) {
    *(int *)conn->owner = get_u8(message);
}

static int reply_at(struct bootstrap_place place, const uint8_t *key) {
    static const struct bootstrap_handler handler = {send_bad_request, keep_reply, NULL};
    struct bootstrap_loop loop = {0};
    int reply = -1;
    while (reply < 0) {
        if (!loop.conns)
            CHECK(bootstrap_loop_dial(&loop, &place, key, INT64_MAX, &handler, &reply));
        bootstrap_loop_serve(&loop, -1, base_now() + 10 * MILLISECOND);
    }
    bootstrap_loop_close(&loop);
    return reply;
}

static void call_as_another_user(void) {
    enum { NOBODY = 65534 };
    ncclComm_t comm;
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    struct bootstrap_id_fields fields = {0};
    setenv("HOME", "/nonexistent", true);
    CHECK(seteuid(NOBODY) == 0 && bootstrap_cipher_init() == OK);
    base_format(fields.comm_id_env, sizeof fields.comm_id_env, "%s", getenv("NCCL_COMM_ID"));
    CHECK(bootstrap_comm_id_env_resolve(&fields) == OK);
    uint64_t local = bootstrap_id_derive(&fields, key);
    struct bootstrap_place over_tcp = {.address = fabric_loopback, .port = port};
    CHECK(reply_at(over_tcp, key) == BOOTSTRAP_NEEDS_KEY);
    CHECK(reply_at((struct bootstrap_place){.local = local}, key) == BOOTSTRAP_NEEDS_KEY);
    /* The other way round: neither a tunnel nor a rank trusts another user's listener. */
    CHECK(bootstrap_connect_local(local) < 0);
    REFUSED(init(&comm, 2, 1), ncclInvalidUsage, "is neither this user's");
    CHECK(seteuid(0) == 0);
}

static void meet_beside_another_user(int rank, void *context) {
    (void)context;
    if (rank == 1)
        call_as_another_user();
    join_without_a_key(rank);
    job_barrier();
}

static void without_a_key_another_user_can_neither_join_nor_stop_the_job(void **state) {
    (void)state;
    if (geteuid() != 0 || access("/etc/braid/cluster.key", F_OK) == 0) {
        print_message("this needs root, and a host with no key in /etc\n");
        skip();
    }
    job_run(2, meet_beside_another_user, NULL);
}

JOB_TEST(a_malformed_value_is_an_error, 1) {
    static const char *const bad[] = {"host",    "host:",    ":29500",    "host:0",  "host:65536",
                                      "host:1x", "host: 80", "::1:29500", "[::1:80", "[]:80"};
    ncclUniqueId id;
    char long_name[200] = "";
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        setenv("NCCL_COMM_ID", bad[i], true);
        REFUSED(ncclGetUniqueId(&id), ncclInvalidArgument, "must be IPV4:PORT");
    }
    base_format(long_name, sizeof long_name, "%0150d:80", 1);
    setenv("NCCL_COMM_ID", long_name, true);
    REFUSED(ncclGetUniqueId(&id), ncclInvalidArgument, "longer than 105");
    setenv("NCCL_COMM_ID", "[::1]:65535", true);
    NCCL(ncclGetUniqueId(&id));
}

JOB_TEST(a_rank_zero_that_is_not_braid_is_named, 2) {
    ncclComm_t comm;
    static int listener;
    if (rank == 0) {
        listener = loopback_bind(&port);
        CHECK(listen(listener, 8) == 0);
    }
    job_share(&port, sizeof port, 0);
    stand_at("127.0.0.1");
    if (rank == 1) {
        REFUSED(init(&comm, 2, 1), ncclSystemError, "with Braid and not NCCL itself");
        return;
    }
    uint8_t hello[BOOTSTRAP_HELLO_BYTES];
    int call = accept(listener, NULL, NULL);
    CHECK(recv(call, hello, sizeof hello, MSG_WAITALL) == sizeof hello && close(call) == 0);
}

/* Leaves this process a network of its own, in which the kernel gives out only `port` and the next.
 */
static void leave_two_ports(void) {
    char range[32];
    base_format(range, sizeof range, "%u %u", port, port + 1);
    CHECK(unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0);
    FILE *file = fopen("/proc/sys/net/ipv4/ip_local_port_range", "we");
    CHECK(file && fputs(range, file) >= 0 && fclose(file) == 0);
}

JOB_TEST(no_other_listener_takes_the_port_before_rank_zero, 1) {
    leave_two_ports();
    for (int turn = 0; turn < 40; turn++) {
        struct bootstrap_loop loop = {0};
        uint16_t kept = (uint16_t)(port + turn % 2);
        uint16_t taken;
        char value[32];
        base_format(value, sizeof value, "127.0.0.1:%u", kept);
        setenv("NCCL_COMM_ID", value, true);
        CHECK(bootstrap_loop_listen(&loop, NULL, &taken) == OK);
        CHECK(taken != kept && is_free(kept) && !is_free(taken));
        bootstrap_loop_close(&loop);
    }
}

JOB_TEST(every_port_lies_in_the_range, 3) {
    ncclComm_t comm;
    ncclUniqueId unused;
    uint16_t ports[PORTS_MAX];
    unsetenv("NCCL_COMM_ID");
    setenv("BRAID_PORTS", "21700-21799", true);
    NCCL(ncclCommInitRank(&comm, 3, rank_share_id(&(struct rank){.rank = rank}, 0), rank));
    check_sum(comm, 3, rank);
    NCCL(ncclGetUniqueId(&unused));
    size_t count = listening_ports(ports);
    CHECK(count >= 2);
    while (count--)
        CHECK(ports[count] >= LOW && ports[count] <= HIGH);
    NCCL(ncclCommDestroy(comm));
}

JOB_TEST(a_range_that_is_full_or_malformed_is_an_error, 1) {
    static const char *const bad[] = {"21700", "9-8", "0-10", "1-65536", "1-2-3", "a-b", "1- 2"};
    ncclUniqueId id;
    char range[32];
    unsetenv("NCCL_COMM_ID");
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        setenv("BRAID_PORTS", bad[i], true);
        REFUSED(ncclGetUniqueId(&id), ncclInvalidArgument, "must be LOW-HIGH");
    }
    base_format(range, sizeof range, "%u-%u", port, port);
    setenv("BRAID_PORTS", range, true);
    NCCL(ncclGetUniqueId(&id));
    /* Ids share their port, and the links need another. */
    NCCL(ncclGetUniqueId(&id));
    REFUSED(ncclCommInitRank(&(ncclComm_t){NULL}, 1, id, 0), ncclSystemError, "is free");
}

#define TEST(name) cmocka_unit_test_setup(name, prepare)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(every_rank_makes_the_same_id_and_waits_for_rank_zero),
        TEST(a_refused_init_leaves_the_value_usable),
        TEST(one_value_serves_communicators_in_a_row),
        TEST(subgroups_under_one_value_are_refused_and_never_crossed),
        TEST(two_inits_at_once_are_refused_and_the_wait_can_be_cancelled),
        TEST(a_rank_with_another_key_stays_out_and_spoils_nothing),
        TEST(a_key_file_that_is_open_malformed_or_missing_is_an_error),
        TEST(without_a_key_one_users_ranks_on_one_host_meet),
        TEST(without_a_key_another_user_can_neither_join_nor_stop_the_job),
        TEST(a_malformed_value_is_an_error),
        TEST(a_rank_zero_that_is_not_braid_is_named),
        TEST(no_other_listener_takes_the_port_before_rank_zero),
        TEST(every_port_lies_in_the_range),
        TEST(a_range_that_is_full_or_malformed_is_an_error),
    };
    CHECK(mkdtemp(home) && chdir(home) == 0 && setenv("HOME", home, true) == 0);
    CHECK(mkdir(".config", 0700) == 0 && mkdir(".config/braid", 0700) == 0);
    base_format(key_path, sizeof key_path, "%s/.config/braid/cluster.key", home);
    int failed = RUN_TESTS(tests, argc, argv);
    unlink(key_path);
    return rmdir(".config/braid") || rmdir(".config") || rmdir(home) || failed;
}
