/* Cables, loss, timers and rates. A test's first word says which lab it needs. */
#include "fixture.h"

#include <net/if.h>
#include <sys/ioctl.h>

#define TIMEOUTS "hw_counters/local_ack_timeout_err"

enum { SHORT_TIMEOUT = 10 };
static const double short_timeout_seconds = 4.096e-6 * (1 << SHORT_TIMEOUT);

static void expect_retries_to_run_out(void) {
    double start = end_seconds();
    transfer(IBV_WR_RDMA_WRITE, 0, 2048, IBV_WC_RETRY_EXC_ERR);
    assert_true(end_seconds() - start >= (a.attributes.retry_cnt + 1) * short_timeout_seconds);
    assert_int_equal(b.memory[0], 0);
}

static void connect_impatiently(void) {
    a.attributes.timeout = SHORT_TIMEOUT;
    connect_ends();
}

static void configure(unsigned long what, struct ifreq request) {
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    assert_ok(ioctl(fd, what, &request));
    close(fd);
}

static struct ibv_port_attr port_of(const struct end *end) {
    struct ibv_port_attr port;
    assert_ok(ibv_query_port(end->context, 1, &port));
    return port;
}

static void plain_a_silent_cut_uses_up_the_retries(void **state) {
    (void)state;
    a.attributes.retry_cnt = 4;
    connect_impatiently();
    assert_ok(end_receive(&a, 5, 0));
    shell("braid lab cut --silent 0.0");
    assert_int_equal(port_of(&a).state, IBV_PORT_ACTIVE);
    expect_retries_to_run_out();
    assert_int_equal(expect_completion(&a, IBV_WC_WR_FLUSH_ERR).wr_id, 5);
    shell("braid lab mend 0.0");
    EVENTUALLY(port_counter(DEVICE_A, TIMEOUTS) == 5);
}

static void plain_a_lost_last_packet_waits_for_the_timeout(void **state) {
    (void)state;
    a.attributes.timeout = 16;
    assert_ok(end_connect(&a, end_card(&b)));
    double start = end_seconds();
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 0, 8, SIGNALED));
    assert_ok(end_connect(&b, end_card(&a)));
    expect_completion(&a, IBV_WC_SUCCESS);
    assert_true(end_seconds() - start >= 4.096e-6 * (1 << 16));
    assert_memory_equal(a.memory, b.memory, 8);
}

static void plain_a_later_packet_has_a_lost_one_sent_again(void **state) {
    (void)state;
    a.attributes.timeout = 0; /* for ever */
    connect_ends();
    shell("braid lab cut --silent 0.0");
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 0, 8, 0));
    shell("braid lab mend 0.0");
    usleep(50000);
    assert_int_equal(b.memory[0], 0);
    transfer(IBV_WR_RDMA_WRITE, 8, 8, IBV_WC_SUCCESS);
    assert_memory_equal(a.memory, b.memory, 16);
}

static void plain_a_destroyed_peer_does_not_answer(void **state) {
    (void)state;
    connect_impatiently();
    assert_ok(ibv_destroy_qp(b.qp));
    b.qp = NULL;
    expect_retries_to_run_out();
}

static void plain_a_peer_in_error_does_not_answer(void **state) {
    (void)state;
    connect_impatiently();
    assert_ok(end_move(&b, IBV_QPS_ERR));
    expect_retries_to_run_out();
}

static void plain_sequence_numbers_must_match(void **state) {
    (void)state;
    a.attributes.sq_psn = 1;
    connect_impatiently();
    expect_retries_to_run_out();
}

static void plain_both_ends_must_use_one_version_of_roce(void **state) {
    (void)state;
    b.attributes.ah_attr.grh.sgid_index = 2;
    connect_impatiently();
    expect_retries_to_run_out();
}

static void plain_the_port_follows_the_carrier(void **state) {
    (void)state;
    shell("braid lab cut 0.0");
    assert_int_equal(port_of(&b).state, IBV_PORT_DOWN);
    assert_string_equal(port_file(DEVICE_B, "state"), "1: DOWN");
    assert_int_equal(expect_event(b.context, IBV_EVENT_PORT_ERR).element.port_num, 1);
    shell("braid lab mend 0.0");
    assert_int_equal(port_of(&b).state, IBV_PORT_ACTIVE);
    assert_string_equal(port_file(DEVICE_B, "state"), "4: ACTIVE");
    expect_event(b.context, IBV_EVENT_PORT_ACTIVE);
}

static void plain_gids_follow_the_addresses(void **state) {
    (void)state;
    struct ifreq alias = {.ifr_name = "enp1s0f0np0:1"};
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(0x0a070809)}};
    union ibv_gid gid;
    memcpy(&alias.ifr_addr, &address, sizeof address);
    configure(SIOCSIFADDR, alias);
    expect_event(a.context, IBV_EVENT_GID_CHANGE);
    EVENTUALLY(strcmp(port_file(DEVICE_A, "gids/5"), "0000:0000:0000:0000:0000:ffff:0a07:0809") ==
               0);
    assert_ok(ibv_query_gid(a.context, 1, 5, &gid));
    assert_memory_equal(gid.raw + 12, &address.sin_addr, 4);

    /* Once the address is gone, packets for it are dropped. */
    a.attributes.ah_attr.grh.sgid_index = 5;
    b.attributes.timeout = SHORT_TIMEOUT;
    connect_ends();
    alias.ifr_flags = 0;
    configure(SIOCSIFFLAGS, alias);
    EVENTUALLY(!*port_file(DEVICE_A, "gid_attrs/types/5"));
    assert_ok(end_post(&b, IBV_WR_RDMA_WRITE, 0, 8, 0));
    expect_completion(&b, IBV_WC_RETRY_EXC_ERR);
}

static void plain_packets_must_fit_the_devices_mtu(void **state) {
    (void)state;
    configure(SIOCSIFMTU, (struct ifreq){.ifr_name = "enp1s0f1np1", .ifr_mtu = 1500});
    EVENTUALLY(port_of(&b).active_mtu == IBV_MTU_1024);
    assert_int_equal(port_of(&a).active_mtu, IBV_MTU_4096);
    connect_impatiently();
    transfer(IBV_WR_RDMA_WRITE, 4096, 1024, IBV_WC_SUCCESS);
    expect_retries_to_run_out();
    configure(SIOCSIFMTU, (struct ifreq){.ifr_name = "enp1s0f1np1", .ifr_mtu = 9000});
    EVENTUALLY(port_of(&b).active_mtu == IBV_MTU_4096);
}

/* At 3% loss, a packet uses up its retries about once in ten billion times. */
static void lossy_messages_arrive_once_and_in_order(void **state) {
    (void)state;
    connect_impatiently();
    for (uint32_t round = 0; round < 300; round++) {
        uint32_t length = round % 10 ? 8 : MEMORY / 4;
        for (uint32_t i = 0; i < 4; i++) {
            memset(a.memory + i * length, (int)(round + i), length);
            assert_ok(end_receive(&b, 0, 0));
            assert_ok(end_post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, i * length, length,
                               i == 3 ? SIGNALED : 0));
        }
        expect_completion(&a, IBV_WC_SUCCESS);
        for (uint32_t i = 0; i < 4; i++)
            assert_int_equal(ntohl(expect_completion(&b, IBV_WC_SUCCESS).imm_data), i * length);
        assert_memory_equal(a.memory, b.memory, 4 * length);
    }
    expect_no_completion(&b);
    EVENTUALLY(port_counter(DEVICE_A, TIMEOUTS) &&
               port_counter(DEVICE_A, "hw_counters/packet_seq_err"));
}

/* All that comes back to `a` is lost. */
static void deaf_data_lands_although_the_sender_fails(void **state) {
    (void)state;
    connect_impatiently();
    assert_ok(end_receive(&b, 0, 0));
    assert_ok(end_receive(&b, 0, 0));
    transfer(IBV_WR_RDMA_WRITE_WITH_IMM, 0, 8, IBV_WC_RETRY_EXC_ERR);
    assert_memory_equal(a.memory, b.memory, 8);
    expect_completion(&b, IBV_WC_SUCCESS);
    expect_no_completion(&b);
}

static uint32_t count_differences(uint32_t length) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < length; i++)
        count += a.memory[i] != b.memory[i];
    return count;
}

static void stale_one_line_that_was_written_before_keeps_its_bytes(void **state) {
    (void)state;
    connect_ends();
    transfer(IBV_WR_RDMA_WRITE, 0, MEMORY, IBV_WC_SUCCESS);
    assert_int_equal(count_differences(MEMORY), 0);
    repaint();
    transfer(IBV_WR_RDMA_WRITE, 0, 511, IBV_WC_SUCCESS);
    assert_int_equal(count_differences(511), 0);
    transfer(IBV_WR_RDMA_WRITE, 0, MEMORY, IBV_WC_SUCCESS);
    assert_int_equal(count_differences(MEMORY), 64);
    assert_int_equal(count_differences(MEMORY / 2), 0);
}

static void unlucky_the_first_connect_times_out(void **state) {
    (void)state;
    assert_int_equal(end_connect(&a, end_card(&b)), ETIMEDOUT);
    connect_ends();
    transfer(IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_SUCCESS);
}

/* A megabyte each way. */
static double seconds_for_both_ways(void) {
    connect_impatiently();
    double start = end_seconds();
    assert_ok(end_post(&b, IBV_WR_RDMA_WRITE, 0, MEMORY, SIGNALED));
    transfer(IBV_WR_RDMA_WRITE, 0, MEMORY, IBV_WC_SUCCESS);
    expect_completion(&b, IBV_WC_SUCCESS);
    return end_seconds() - start;
}

/* The rates are 80 Mbit/s. A transfer that takes longer than all the retries is not lost. */
static void half_no_half_exceeds_its_rate(void **state) {
    (void)state;
    assert_true(seconds_for_both_ways() >= MEMORY / 10e6);
}

static void link_the_ports_share_its_rate(void **state) {
    (void)state;
    assert_true(seconds_for_both_ways() >= 0.99 * 2 * MEMORY / 10e6);
}

static void half_nothing_lands_after_the_queue_pair_is_destroyed(void **state) {
    (void)state;
    connect_ends();
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 0, MEMORY, 0));
    EVENTUALLY(b.memory[0]);
    assert_ok(ibv_destroy_qp(b.qp));
    b.qp = NULL;
    uint32_t missing = count_differences(MEMORY);
    usleep(50000);
    assert_int_equal(count_differences(MEMORY), missing);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH_ENDS(plain_a_silent_cut_uses_up_the_retries),
        WITH_ENDS(plain_a_lost_last_packet_waits_for_the_timeout),
        WITH_ENDS(plain_a_later_packet_has_a_lost_one_sent_again),
        WITH_ENDS(plain_a_destroyed_peer_does_not_answer),
        WITH_ENDS(plain_a_peer_in_error_does_not_answer),
        WITH_ENDS(plain_sequence_numbers_must_match),
        WITH_ENDS(plain_both_ends_must_use_one_version_of_roce),
        WITH_ENDS(plain_the_port_follows_the_carrier),
        WITH_ENDS(plain_gids_follow_the_addresses),
        WITH_ENDS(plain_packets_must_fit_the_devices_mtu),
        WITH_ENDS(lossy_messages_arrive_once_and_in_order),
        WITH_ENDS(deaf_data_lands_although_the_sender_fails),
        WITH_ENDS(stale_one_line_that_was_written_before_keeps_its_bytes),
        WITH_ENDS(unlucky_the_first_connect_times_out),
        WITH_ENDS(half_no_half_exceeds_its_rate),
        WITH_ENDS(link_the_ports_share_its_rate),
        WITH_ENDS(half_nothing_lands_after_the_queue_pair_is_destroyed),
    };
    return RUN_TESTS(tests, argc, argv);
}
