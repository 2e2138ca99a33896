/* What strangers can do to the ports of a job that the test has started on loopback: nothing. */
#include <errno.h>
#include <poll.h>
#include <sys/resource.h>

#include "bootstrap/id.h"
#include "unit/bootstrap/ranks.h"

enum { IDLE = 300, JOB_DESCRIPTORS = 256 };

static void limit_descriptors(rlim_t count) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = MIN(count, limit.rlim_max);
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

/* Ranks count as separate hosts, and so use their TCP ports. */
static void be_own_host(int rank) {
    char host[16];
    base_format(host, sizeof host, "host%d", rank);
    setenv("NCCL_HOSTID", host, true);
}

static uint16_t port_of(const ncclUniqueId *id) {
    struct bootstrap_id_fields fields;
    CHECK(bootstrap_id_decode((const struct bootstrap_id *)id, &fields) == OK);
    return fields.port;
}

static void await_hang_up(int fd) {
    uint8_t bytes[256];
    while (recv(fd, bytes, sizeof bytes, 0) > 0) {
    }
    close(fd);
}

/* A true hello, from one who lacks the key. */
static int say_hello(uint16_t port) {
    struct bootstrap_cipher cipher;
    int fd = loopback_connect(port);
    bootstrap_cipher_start(&cipher, BOOTSTRAP_CALLER, (uint8_t[BOOTSTRAP_KEY_BYTES]){0});
    loopback_send(fd, cipher.hellos[BOOTSTRAP_CALLER], BOOTSTRAP_HELLO_BYTES);
    return fd;
}

/* Leaves the idle connections open. */
static void pester(uint16_t port) {
    static uint8_t junk[4096];
    for (size_t kind = 0; kind < 3; kind++) {
        /* Noise; the greatest length that any field could hold; and that in place of a proof. */
        for (size_t i = 0; i < sizeof junk; i++)
            junk[i] = kind ? 0xff : (uint8_t)(i * 2654435761U >> 13);
        int fd = kind == 2 ? say_hello(port) : loopback_connect(port);
        loopback_send(fd, junk, sizeof junk);
        await_hang_up(fd);
    }
    for (int i = 0; i < IDLE; i++) {
        int fd = i % 30 ? loopback_connect(port) : say_hello(port);
        if (i % 30 == 1)
            (void)send(fd, "BRA", 3, MSG_NOSIGNAL);
    }
}

/* Process 2 is the stranger. It opens more connections to each port than a rank has descriptors. */
JOB_TEST(junk_and_idle_crowds_neither_stop_a_job_nor_hold_up_its_init, 3) {
    ncclComm_t alone = NULL;
    ncclComm_t comm;
    uint16_t own[PORTS_MAX] = {0};
    uint16_t ports[2];
    be_own_host(rank);
    limit_descriptors(rank == 2 ? 8 * IDLE : JOB_DESCRIPTORS);
    CHECK(bootstrap_cipher_init() == OK);
    /* A communicator of one opens the rank's port, before it has met any peer. */
    if (rank < 2) {
        NCCL(ncclCommInitAll(&alone, 1, NULL));
        AWAIT(listening_ports(own) == 1);
    }
    for (int from = 0; from < 2; from++) {
        ports[from] = own[0];
        job_share(&ports[from], sizeof ports[from], from);
    }
    ncclUniqueId id = rank_share_id(&(struct rank){.rank = rank}, 0);
    for (int round = 0; round < 2; round++) {
        if (rank == 2) {
            if (round == 0)
                pester(port_of(&id));
            pester(ports[0]);
            pester(ports[1]);
        }
        job_barrier();
        if (rank < 2 && round == 0)
            NCCL(ncclCommInitRank(&comm, 2, id, rank));
        if (rank < 2)
            check_sum(comm, 2, rank);
        job_barrier();
    }
    if (rank < 2) {
        NCCL(ncclCommDestroy(comm));
        NCCL(ncclCommDestroy(alone));
    }
}

static void *join_as_rank_one(void *id) {
    struct bootstrap_roster roster;
    CHECK(bootstrap_join(id, 2, 1, &(struct writer){0}, NULL, &roster) != OK);
    return NULL;
}

static void pass_on(int from, int to, uint8_t *bytes, size_t length) {
    CHECK(recv(from, bytes, length, MSG_WAITALL) == (ssize_t)length);
    if (to >= 0)
        loopback_send(to, bytes, length);
}

/* Stands between a true rank 1 and the rendezvous, and keeps its proof and its request back. */
static void record(const ncclUniqueId *id, uint8_t *tape, size_t length) {
    struct bootstrap_id_fields fields;
    struct bootstrap_id detour;
    pthread_t thread;
    uint8_t answer[BOOTSTRAP_HELLO_BYTES + BOOTSTRAP_PROOF_BYTES];
    CHECK(bootstrap_id_decode((const struct bootstrap_id *)id, &fields) == OK);
    int tap = loopback_bind(&fields.port);
    fields.namespace ++;
    fields.addresses[0] = fabric_loopback;
    fields.address_count = 1;
    bootstrap_id_encode(&fields, &detour);
    CHECK(listen(tap, 1) == 0 && pthread_create(&thread, NULL, join_as_rank_one, &detour) == 0);
    int caller = accept(tap, NULL, NULL);
    int root = loopback_connect(port_of(id));
    pass_on(caller, root, tape, BOOTSTRAP_HELLO_BYTES);
    pass_on(root, caller, answer, sizeof answer);
    pass_on(caller, -1, tape + BOOTSTRAP_HELLO_BYTES, length - BOOTSTRAP_HELLO_BYTES);
    close(caller);
    close(root);
    CHECK(pthread_join(thread, NULL) == 0);
}

/* Had the replay been believed, the true rank 1 would find its place taken or the id spent. */
JOB_TEST(a_recorded_rank_cannot_be_replayed, 2) {
    uint8_t tape[BOOTSTRAP_HELLO_BYTES + BOOTSTRAP_PROOF_BYTES + 4 + 12 + BOOTSTRAP_SEAL_BYTES];
    ncclComm_t comm;
    ncclUniqueId id = rank_share_id(&(struct rank){.rank = rank}, 0);
    if (rank == 1) {
        record(&id, tape, sizeof tape);
        int fd = loopback_connect(port_of(&id));
        loopback_send(fd, tape, sizeof tape);
        await_hang_up(fd);
    }
    NCCL(ncclCommInitRank(&comm, 2, id, rank));
    check_sum(comm, 2, rank);
    NCCL(ncclCommDestroy(comm));
}

/* NCCL takes an id for a word and a socket address. It sends that word, the number 1, and more. */
static void call_as_nccl_does(const ncclUniqueId *id, bool has_id) {
    struct sockaddr_in address;
    uint8_t bytes[96] = {[8] = 1};
    memcpy(bytes, id->internal, 8);
    bytes[0] ^= !has_id;
    memcpy(&address, id->internal + 8, sizeof address);
    CHECK(address.sin_family == AF_INET);
    int fd = loopback_connect(ntohs(address.sin_port));
    loopback_send(fd, bytes, sizeof bytes);
    await_hang_up(fd);
}

JOB_TEST(a_rank_that_runs_nccl_fails_the_others_by_name, 2) {
    ncclComm_t comm;
    ncclUniqueId id = rank_share_id(&(struct rank){.rank = rank}, 0);
    if (rank == 1)
        call_as_nccl_does(&id, true);
    else
        REFUSED(ncclCommInitRank(&comm, 2, id, 0), ncclInvalidUsage, "127.0.0.1 runs NCCL itself");
}

JOB_TEST(one_who_lacks_the_id_cannot_end_a_job_by_posing_as_nccl, 2) {
    ncclComm_t comm;
    ncclUniqueId id = rank_share_id(&(struct rank){.rank = rank}, 0);
    if (rank == 1)
        call_as_nccl_does(&id, false);
    else
        AWAIT(strstr(ncclGetLastError(NULL), "turned a caller away"));
    NCCL(ncclCommInitRank(&comm, 2, id, rank));
    NCCL(ncclCommDestroy(comm));
}

JOB_TEST(a_rank_of_another_protocol_fails_itself_and_the_others, 2) {
    ncclComm_t comm;
    struct bootstrap_id_head head;
    ncclUniqueId id = rank_share_id(&(struct rank){.rank = rank}, 0);
    memcpy(&head, &id, sizeof head);
    head.protocol += (uint16_t)rank;
    memcpy(head.place.address, fabric_loopback.bytes + 12, 4);
    memcpy(&id, &head, sizeof head);
    REFUSED(ncclCommInitRank(&comm, 2, id, rank), ncclInvalidUsage, "install one release");
}

/* Whichever descriptor is the one too many. Each try is a process, since the links start once. */
static void init_with_few_descriptors(int rank, void *spare) {
    ncclComm_t comm;
    ncclUniqueId id;
    char words[64];
    setenv("BRAID_DEVICE", "cpu", true);
    setenv("BRAID_TIMEOUT", "5", true);
    int lowest = dup(STDERR_FILENO);
    close(lowest);
    int limit = lowest + *(int *)spare;
    limit_descriptors((rlim_t)limit);
    base_format(words, sizeof words, "the limit is %d descriptors", limit);
    ncclResult_t outcome = ncclGetUniqueId(&id);
    if (outcome == ncclSuccess)
        outcome = ncclCommInitRank(&comm, 1, id, rank);
    if (outcome != ncclSuccess || *(int *)spare == 0)
        REFUSED(outcome, ncclSystemError, words);
    _exit(0); /* a sanitizer's last checks need descriptors too */
}

static void running_out_of_descriptors_names_the_limit(void **state) {
    (void)state;
    for (int spare = 0; spare < 14; spare++)
        job_run(1, init_with_few_descriptors, &spare);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(junk_and_idle_crowds_neither_stop_a_job_nor_hold_up_its_init),
        cmocka_unit_test(a_recorded_rank_cannot_be_replayed),
        cmocka_unit_test(a_rank_that_runs_nccl_fails_the_others_by_name),
        cmocka_unit_test(one_who_lacks_the_id_cannot_end_a_job_by_posing_as_nccl),
        cmocka_unit_test(a_rank_of_another_protocol_fails_itself_and_the_others),
        cmocka_unit_test(running_out_of_descriptors_names_the_limit),
    };
    return RUN_TESTS(tests, argc, argv);
}
