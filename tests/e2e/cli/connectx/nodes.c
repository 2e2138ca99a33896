/* A peer in another process, on node 1. A test's first word says which lab it needs. */
#include "fixture.h"

#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/wait.h>

static struct board {
    uint8_t memory[MEMORY]; /* the peer's */
    char device[32];
    uint8_t gid_index;
    struct end_card ours, theirs;
    _Atomic bool connected;
} * board;

static const char *program;
static pid_t peer;

static int be_peer(void) {
    end_open(&b, board->device, board->memory, MEMORY);
    b.attributes.ah_attr.grh.sgid_index = board->gid_index;
    board->theirs = end_card(&b);
    if (end_connect(&b, board->ours) != 0)
        return 1;
    board->connected = true;
    return pause();
}

static void start_peer(const char *device, uint8_t gid_index) {
    char *words[] = {"braid", "lab", "exec", "1", "exec", (char *)program, "--peer", NULL};
    memset(board, 0, sizeof *board);
    snprintf(board->device, sizeof board->device, "%s", device);
    board->gid_index = a.attributes.ah_attr.grh.sgid_index = gid_index;
    board->ours = end_card(&a);
    a.attributes.timeout = 8;
    assert_ok(posix_spawnp(&peer, words[0], NULL, NULL, words, environ));
    EVENTUALLY(board->connected);
}

static void kill_peer(void) {
    assert_ok(kill(peer, SIGKILL));
    assert_int_equal(waitpid(peer, NULL, 0), peer);
}

static void expect_write_to_land(void) {
    repaint();
    transfer(IBV_WR_RDMA_WRITE, 0, MEMORY, IBV_WC_SUCCESS);
    assert_memory_equal(a.memory, board->memory, MEMORY);
}

static void pair_a_dead_peer_does_not_answer(void **state) {
    (void)state;
    start_peer(DEVICE_A, 3);
    assert_ok(end_connect(&a, board->theirs));
    expect_write_to_land();
    kill_peer();
    transfer(IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_RETRY_EXC_ERR);
}

/* All the retries would take 8 ms. */
static void pair_a_stopped_peer_is_no_fault_but_a_cut_still_is(void **state) {
    (void)state;
    start_peer(DEVICE_A, 3);
    assert_ok(end_connect(&a, board->theirs));
    assert_ok(kill(peer, SIGSTOP));
    assert_int_equal(waitpid(peer, NULL, WUNTRACED), peer);
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 0, 8, SIGNALED));
    expect_no_completion(&a);
    assert_ok(kill(peer, SIGCONT));
    expect_completion(&a, IBV_WC_SUCCESS);

    assert_ok(kill(peer, SIGSTOP));
    assert_int_equal(waitpid(peer, NULL, WUNTRACED), peer);
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 0, 8, SIGNALED));
    shell("braid lab cut --silent 0.0");
    expect_completion(&a, IBV_WC_RETRY_EXC_ERR);
    shell("braid lab mend 0.0");
    kill_peer();
}

static void pair_an_address_that_nobody_has_times_out(void **state) {
    (void)state;
    struct end_card nobody = end_card(&a);
    nobody.gid.raw[14] = 77;
    double start = end_seconds();
    assert_int_equal(end_connect(&a, nobody), ETIMEDOUT);
    assert_true(end_seconds() - start >= 1);
}

static void pair_a_port_without_a_cable_is_down(void **state) {
    (void)state;
    struct ibv_port_attr port;
    assert_ok(ibv_query_port(b.context, 1, &port));
    assert_int_equal(port.state, IBV_PORT_DOWN);
}

/* The lab has no addresses, and no IPv6. */
static void bare_roce_v1_needs_no_ip(void **state) {
    (void)state;
    start_peer("roceP2p1s0f0", 0);
    assert_ok(end_connect(&a, board->theirs));
    expect_write_to_land();
    kill_peer();
}

static void bare_packets_go_only_where_a_cable_leads(void **state) {
    (void)state;
    start_peer(DEVICE_B, 0);
    assert_string_equal(port_file(DEVICE_A, "state"), "4: ACTIVE");
    assert_ok(end_connect(&a, board->theirs));
    transfer(IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_RETRY_EXC_ERR);
    kill_peer();
}

static void bare_roce_v2_needs_ip(void **state) {
    (void)state;
    a.attributes.ah_attr.grh.sgid_index = 1;
    struct end_card other = end_card(&a);
    other.gid.raw[15]++;
    assert_int_not_equal(end_connect(&a, other), 0);
}

/* Only the twin of the peer's half is left to answer ARP. */
static void twin_packets_for_the_twins_mac_are_dropped(void **state) {
    (void)state;
    start_peer(DEVICE_A, 3);
    shell("braid lab cut --silent 1.0.0");
    /* Going down empties the neighbour table, which has learnt from the peer's own request. */
    shell("braid lab cut 0.0.0 && braid lab mend 0.0.0");
    assert_ok(end_connect(&a, board->theirs));
    shell("braid lab mend 1.0.0");
    transfer(IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_RETRY_EXC_ERR);
    assert_int_equal(board->memory[0], 0);
    kill_peer();
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH_ENDS(pair_a_dead_peer_does_not_answer),
        WITH_ENDS(pair_a_stopped_peer_is_no_fault_but_a_cut_still_is),
        WITH_ENDS(pair_an_address_that_nobody_has_times_out),
        WITH_ENDS(pair_a_port_without_a_cable_is_down),
        WITH_ENDS(bare_roce_v1_needs_no_ip),
        WITH_ENDS(bare_packets_go_only_where_a_cable_leads),
        WITH_ENDS(bare_roce_v2_needs_ip),
        WITH_ENDS(twin_packets_for_the_twins_mac_are_dropped),
    };
    program = argv[0];
    board = end_share("peer", sizeof *board);
    if (argc > 1 && strcmp(argv[1], "--peer") == 0)
        return be_peer();
    return RUN_TESTS(tests, argc, argv);
}
