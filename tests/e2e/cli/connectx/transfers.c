/* Writes, sends and reads, with their keys, bounds and events. */
#include "fixture.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>

static const uint8_t zeros[MEMORY];

static void plain_writes_land_exactly_and_before_their_completion(void **state) {
    (void)state;
    static const uint32_t lengths[] = {0, 1, 9, 1024, 1025, 4097, 65537, MEMORY - 4};
    connect_ends();
    for (size_t i = 0; i < sizeof lengths / sizeof lengths[0]; i++) {
        repaint();
        assert_ok(end_receive(&b, 7, 0));
        assert_ok(end_post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 3, lengths[i], SIGNALED));
        struct ibv_wc arrival = expect_completion(&b, IBV_WC_SUCCESS);
        assert_memory_equal(a.memory + 3, b.memory + 3, lengths[i]);
        assert_int_equal(b.memory[2] | b.memory[3 + lengths[i]], 0);
        assert_int_equal(arrival.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
        assert_int_equal(arrival.wr_id, 7);
        assert_int_equal(arrival.byte_len, lengths[i]);
        assert_int_equal(ntohl(arrival.imm_data), 3);
        assert_int_equal(expect_completion(&a, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
    }
}

/* As NCCL sends: data, and then an empty write with an immediate and no key. */
static void plain_a_chain_lands_in_order_with_one_completion(void **state) {
    (void)state;
    struct ibv_send_wr *refused;
    connect_ends();
    struct ibv_sge pieces[] = {{(uintptr_t)a.memory, 100000, a.mr->lkey},
                               {(uintptr_t)a.memory + 100000, 200000, a.mr->lkey},
                               {(uintptr_t)zeros, 8, 0}};
    struct ibv_send_wr chain[] = {
        {1, &chain[1], pieces, 2, IBV_WR_RDMA_WRITE, .wr.rdma = {a.peer.address, a.peer.key}},
        {2, &chain[2], &pieces[2], 1, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE,
         .wr.rdma = {a.peer.address + 299992, a.peer.key}},
        {3, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .send_flags = SIGNALED}};
    assert_ok(end_receive(&b, 0, 0));
    assert_ok(ibv_post_send(a.qp, chain, &refused));
    expect_completion(&b, IBV_WC_SUCCESS);
    assert_memory_equal(b.memory, a.memory, 299992);
    assert_memory_equal(b.memory + 299992, zeros, 8);
    assert_int_equal(expect_completion(&a, IBV_WC_SUCCESS).wr_id, 3);
    expect_no_completion(&a);
}

static void plain_a_send_is_scattered(void **state) {
    (void)state;
    struct ibv_recv_wr *refused;
    struct ibv_sge pieces[] = {{(uintptr_t)b.memory + 500000, 70000, b.mr->lkey},
                               {(uintptr_t)b.memory, 70000, b.mr->lkey}};
    connect_ends();
    assert_ok(ibv_post_recv(b.qp, &(struct ibv_recv_wr){0, NULL, pieces, 2}, &refused));
    transfer(IBV_WR_SEND, 0, 100000, IBV_WC_SUCCESS);
    struct ibv_wc arrival = expect_completion(&b, IBV_WC_SUCCESS);
    assert_int_equal(arrival.opcode, IBV_WC_RECV);
    assert_false(arrival.wc_flags & IBV_WC_WITH_IMM);
    assert_memory_equal(b.memory + 500000, a.memory, 70000);
    assert_memory_equal(b.memory, a.memory + 70000, 30000);
    assert_int_equal(b.memory[30000], 0);
}

static void plain_a_read_fetches(void **state) {
    (void)state;
    connect_ends();
    assert_ok(end_post(&b, IBV_WR_RDMA_READ, 0, MEMORY, SIGNALED));
    assert_int_equal(expect_completion(&b, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_READ);
    assert_memory_equal(a.memory, b.memory, MEMORY);
}

/* As NCCL flushes. */
static void plain_a_queue_pair_can_be_its_own_peer(void **state) {
    (void)state;
    assert_ok(end_connect(&a, end_card(&a)));
    a.peer.address += 100;
    transfer(IBV_WR_RDMA_READ, 0, 4, IBV_WC_SUCCESS);
    assert_memory_equal(a.memory, a.memory + 100, 4);
}

static void plain_data_is_read_when_it_leaves_unless_it_is_inline(void **state) {
    (void)state;
    uint8_t posted[8];
    connect_ends();
    memcpy(posted, a.memory + 8, 8);
    assert_ok(end_post(&a, IBV_WR_SEND, 0, 8, 0));
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 8, 8, IBV_SEND_INLINE | SIGNALED));
    repaint();
    assert_ok(end_receive(&b, 0, 8));
    expect_completion(&a, IBV_WC_SUCCESS);
    assert_memory_equal(b.memory, a.memory, 8);
    assert_memory_equal(b.memory + 8, posted, 8);
}

static void plain_rnr_retries_wait_and_run_out(void **state) {
    (void)state;
    a.attributes.rnr_retry = 3;
    b.attributes.min_rnr_timer = 20; /* 10.24 ms */
    connect_ends();
    double start = end_seconds();
    transfer(IBV_WR_RDMA_WRITE_WITH_IMM, 0, 8, IBV_WC_RNR_RETRY_EXC_ERR);
    assert_true(end_seconds() - start >= 3 * 0.01024);
    assert_int_equal(state_of(&b), IBV_QPS_RTS);
}

static void expect_qp_event(enum ibv_event_type type) {
    struct ibv_async_event event = expect_event(b.context, type);
    assert_ptr_equal(event.element.qp, b.qp);
    ibv_ack_async_event(&event);
    EVENTUALLY(state_of(&b) == IBV_QPS_ERR);
}

static void expect_access_error(enum ibv_wr_opcode opcode, uint32_t length) {
    transfer(opcode, 0, length, IBV_WC_REM_ACCESS_ERR);
    expect_qp_event(IBV_EVENT_QP_ACCESS_ERR);
    assert_int_equal(state_of(&a), IBV_QPS_ERR);
    assert_memory_equal(b.memory, zeros, MEMORY);
}

static void plain_a_write_past_the_end_is_refused_whole(void **state) {
    (void)state;
    connect_ends();
    a.peer.address++;
    expect_access_error(IBV_WR_RDMA_WRITE, MEMORY);
}

static void plain_a_key_ends_with_its_registration(void **state) {
    (void)state;
    connect_ends();
    assert_ok(ibv_dereg_mr(b.mr));
    b.mr = ibv_reg_mr(b.pd, b.memory, MEMORY, END_ACCESS);
    expect_access_error(IBV_WR_RDMA_WRITE, 8);
}

static void plain_a_key_allows_only_its_access(void **state) {
    (void)state;
    assert_ok(ibv_dereg_mr(b.mr));
    b.mr = ibv_reg_mr(b.pd, b.memory, MEMORY, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
    connect_ends();
    expect_access_error(IBV_WR_RDMA_WRITE, 8);
}

static void plain_a_queue_pair_allows_only_its_access(void **state) {
    (void)state;
    b.attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    assert_ok(end_move(&b, IBV_QPS_INIT));
    connect_ends();
    expect_access_error(IBV_WR_RDMA_READ, 8);
}

static void plain_a_key_serves_only_its_domain(void **state) {
    (void)state;
    connect_ends();
    a.peer.key = ibv_reg_mr(ibv_alloc_pd(b.context), b.memory, MEMORY, END_ACCESS)->rkey;
    expect_access_error(IBV_WR_RDMA_WRITE, 8);
}

static void plain_a_bad_local_key_fails_only_the_sender(void **state) {
    (void)state;
    connect_ends();
    a.mr->lkey++;
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 1, 8, 0));
    a.mr->lkey--;
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 2, 8, 0));
    assert_int_equal(expect_completion(&a, IBV_WC_LOC_PROT_ERR).wr_id, 1);
    assert_int_equal(expect_completion(&a, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
    assert_int_equal(state_of(&b), IBV_QPS_RTS);
    assert_memory_equal(b.memory, zeros, MEMORY);
}

static void plain_a_send_must_fit_its_receive(void **state) {
    (void)state;
    connect_ends();
    assert_ok(end_receive(&b, 0, 7));
    transfer(IBV_WR_SEND, 0, 8, IBV_WC_REM_INV_REQ_ERR);
    expect_completion(&b, IBV_WC_LOC_LEN_ERR);
}

static void plain_a_receive_must_be_registered(void **state) {
    (void)state;
    connect_ends();
    assert_ok(end_receive(&b, MEMORY - 4, 8));
    transfer(IBV_WR_SEND, 0, 8, IBV_WC_REM_OP_ERR);
    expect_completion(&b, IBV_WC_LOC_PROT_ERR);
}

static void plain_the_ends_must_agree_on_the_mtu(void **state) {
    (void)state;
    b.attributes.path_mtu = IBV_MTU_1024;
    connect_ends();
    transfer(IBV_WR_RDMA_WRITE, 0, 1024, IBV_WC_SUCCESS);
    transfer(IBV_WR_RDMA_WRITE, 0, 1025, IBV_WC_REM_INV_REQ_ERR);
    expect_qp_event(IBV_EVENT_QP_REQ_ERR);
}

static void connect_with_receivers_queue(struct ibv_cq *cq) {
    struct ibv_qp_init_attr shape = {
        .send_cq = cq, .recv_cq = cq, .cap = {8, 8, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    assert_ok(ibv_destroy_qp(b.qp));
    b.qp = ibv_create_qp(b.pd, &shape);
    assert_ok(end_move(&b, IBV_QPS_INIT));
    connect_ends();
}

/* It fails at `b` if it is longer than 8 bytes. */
static void send_to(struct ibv_cq *cq, unsigned flags, uint32_t length) {
    struct ibv_wc arrival;
    assert_ok(end_receive(&b, 0, 8));
    assert_ok(end_post(&a, IBV_WR_SEND, 0, length, flags));
    EVENTUALLY(ibv_poll_cq(cq, 1, &arrival) == 1);
}

static bool take_notice(struct ibv_cq *cq) {
    struct ibv_cq *notified;
    void *context;
    if (ibv_get_cq_event(cq->channel, &notified, &context) != 0)
        return false;
    assert_ptr_equal(notified, cq);
    assert_ptr_equal(context, &b);
    ibv_ack_cq_events(cq, 1);
    return true;
}

static void plain_an_armed_queue_tells_once_of_a_solicited_message_or_a_failure(void **state) {
    (void)state;
    struct ibv_comp_channel *channel = ibv_create_comp_channel(b.context);
    struct ibv_cq *cq = ibv_create_cq(b.context, 16, &b, channel, 0);
    assert_ok(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    assert_int_equal(ibv_destroy_comp_channel(channel), EBUSY);
    connect_with_receivers_queue(cq);
    assert_ok(ibv_req_notify_cq(cq, true));
    send_to(cq, 0, 8);
    send_to(cq, 0, 8);
    assert_false(take_notice(cq));
    for (uint32_t i = 0; i < 3; i++)
        send_to(cq, IBV_SEND_SOLICITED, 8);
    assert_true(take_notice(cq));
    assert_false(take_notice(cq));
    assert_ok(ibv_req_notify_cq(cq, true));
    send_to(cq, 0, 9);
    EVENTUALLY(take_notice(cq));
}

static void plain_an_overrun_is_fatal(void **state) {
    (void)state;
    struct ibv_cq *small = ibv_create_cq(b.context, 3, NULL, NULL, 0);
    connect_with_receivers_queue(small);
    for (uint32_t i = 0; i < 5; i++) {
        assert_int_equal(state_of(&b), IBV_QPS_RTS);
        assert_ok(end_receive(&b, 0, 0));
        transfer(IBV_WR_SEND, 0, 0, IBV_WC_SUCCESS);
    }
    struct ibv_async_event event = expect_event(b.context, IBV_EVENT_CQ_ERR);
    assert_ptr_equal(event.element.cq, small);
    ibv_ack_async_event(&event);
    expect_qp_event(IBV_EVENT_QP_FATAL);
}

static atomic_bool acknowledged;

static void *acknowledge_late(void *event) {
    usleep(100000);
    acknowledged = true;
    ibv_ack_async_event(event);
    return NULL;
}

static void plain_destroy_waits_for_events_to_be_acknowledged(void **state) {
    (void)state;
    struct ibv_async_event event;
    pthread_t thread;
    connect_ends();
    a.peer.key = 0;
    assert_ok(end_post(&a, IBV_WR_RDMA_WRITE, 0, 8, 0));
    assert_ok(ibv_get_async_event(b.context, &event));
    assert_ok(pthread_create(&thread, NULL, acknowledge_late, &event));
    assert_ok(ibv_destroy_qp(b.qp));
    b.qp = NULL;
    assert_true(acknowledged);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH_ENDS(plain_writes_land_exactly_and_before_their_completion),
        WITH_ENDS(plain_a_chain_lands_in_order_with_one_completion),
        WITH_ENDS(plain_a_send_is_scattered),
        WITH_ENDS(plain_a_read_fetches),
        WITH_ENDS(plain_a_queue_pair_can_be_its_own_peer),
        WITH_ENDS(plain_data_is_read_when_it_leaves_unless_it_is_inline),
        WITH_ENDS(plain_rnr_retries_wait_and_run_out),
        WITH_ENDS(plain_a_write_past_the_end_is_refused_whole),
        WITH_ENDS(plain_a_key_ends_with_its_registration),
        WITH_ENDS(plain_a_key_allows_only_its_access),
        WITH_ENDS(plain_a_queue_pair_allows_only_its_access),
        WITH_ENDS(plain_a_key_serves_only_its_domain),
        WITH_ENDS(plain_a_bad_local_key_fails_only_the_sender),
        WITH_ENDS(plain_a_send_must_fit_its_receive),
        WITH_ENDS(plain_a_receive_must_be_registered),
        WITH_ENDS(plain_the_ends_must_agree_on_the_mtu),
        WITH_ENDS(plain_an_armed_queue_tells_once_of_a_solicited_message_or_a_failure),
        WITH_ENDS(plain_an_overrun_is_fatal),
        WITH_ENDS(plain_destroy_waits_for_events_to_be_acknowledged),
    };
    return RUN_TESTS(tests, argc, argv);
}
