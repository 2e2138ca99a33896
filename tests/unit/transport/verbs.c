/* What only the verbs transport has: addressing, queue pairs and failed completions. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>
#include <stdlib.h>

#include "transport/verbs/path.h"
#include "unit/transport/cable.h"

static struct verbs_path *inside(const struct cable_end *end) {
    return (struct verbs_path *)end->path;
}

static struct verbs_path between(bool infiniband, const char *own, const char *peer) {
    struct verbs_path path = {.options = {.service_level = 3, .traffic_class = 106},
                              .own.lid = 7,
                              .peer.lid = 0x1234,
                              .port = 2,
                              .gid_index = 5,
                              .infiniband = infiniband};
    assert_int_equal(inet_pton(AF_INET6, own, path.own.gid.raw), 1);
    assert_int_equal(inet_pton(AF_INET6, peer, path.peer.gid.raw), 1);
    return path;
}

static void expect_route(const struct verbs_path *path, uint16_t lid, bool global) {
    struct ibv_ah_attr route = verbs_peer_address(path);
    assert_int_equal(route.port_num, 2);
    assert_int_equal(route.sl, 3);
    assert_int_equal(route.dlid, lid);
    assert_int_equal(route.is_global, global);
    if (global) {
        assert_memory_equal(route.grh.dgid.raw, path->peer.gid.raw, sizeof route.grh.dgid.raw);
        assert_int_equal(route.grh.sgid_index, 5);
        assert_int_equal(route.grh.traffic_class, 106);
        assert_true(route.grh.hop_limit > 1);
    }
}

static void roce_is_addressed_by_gid_alone(void **state) {
    (void)state;
    struct verbs_path v4 = between(false, "::ffff:192.0.2.1", "::ffff:192.0.2.2");
    struct verbs_path v6 = between(false, "fe80::1", "fe80::2");
    expect_route(&v4, 0, true);
    expect_route(&v6, 0, true);
}

static void infiniband_is_addressed_by_lid_inside_a_subnet(void **state) {
    (void)state;
    struct verbs_path near = between(true, "fe80::1", "fe80::2");
    struct verbs_path far = between(true, "fe80::1", "fec0:0:0:1::2");
    expect_route(&near, 0x1234, false);
    expect_route(&far, 0x1234, true);
}

static void a_virtual_infiniband_port_at_either_end_needs_the_gid_too(void **state) {
    (void)state;
    struct verbs_path path = between(true, "fe80::1", "fe80::2");
    path.own.needs_gid = true;
    expect_route(&path, 0x1234, true);
    path.own.needs_gid = false;
    path.peer.needs_gid = true;
    expect_route(&path, 0x1234, true);
}

static void a_device_that_is_not_there_is_explained(void **state) {
    (void)state;
    char why[BASE_TEXT_MAX] = "";
    assert_false(transport_verbs_prepare("absent0", why));
    assert_true(strstr(why, "cannot open absent0") || strstr(why, "libibverbs.so.1 was not found"));
}

static void a_gid_that_has_moved_is_refused(void **state) {
    (void)state;
    cable_require(&cable_verbs);
    struct fabric_address address;
    struct fabric_address other;
    struct fabric_nic nic = cable_find_nic(&cable_verbs, 0, &address);
    struct transport_verbs_options options = transport_verbs_options_from_settings();
    cable_find_nic(&cable_verbs_link_local, 0, &other);
    const int16_t indexes[] = {other.gid_index, 200, FABRIC_NO_GID};
    for (size_t i = 0; i < COUNT_OF(indexes); i++) {
        char why[BASE_TEXT_MAX];
        uint8_t bytes[128];
        struct writer offer = writer_on(bytes, sizeof bytes);
        address.gid_index = indexes[i];
        assert_null(transport_verbs_open(&nic, &address, &options, &offer, why));
        assert_non_null(strstr(why, "0 is not 10.100.0.1"));
    }
}

static void each_end_takes_its_mtu_from_its_port(void **state) {
    (void)state;
    if (cable_is_in_lab()) {
        print_message("both ends are on one port here\n");
        skip();
    }
    struct cable *cable = cable_make(&cable_verbs_uneven);
    assert_int_equal(inside(&cable->ends[0])->own.mtu, IBV_MTU_4096);
    assert_int_equal(inside(&cable->ends[0])->peer.mtu, IBV_MTU_1024);
    cable_free(cable);
}

static void the_settings_and_a_limit_on_packets_reach_the_queue_pair(void **state) {
    (void)state;
    struct ibv_qp_attr has;
    cable_require(&cable_verbs);
    setenv("NCCL_IB_TIMEOUT", "19", true);
    setenv("NCCL_IB_RETRY_CNT", "3", true);
    struct cable *cable = cable_lay(&cable_verbs);
    unsetenv("NCCL_IB_TIMEOUT");
    unsetenv("NCCL_IB_RETRY_CNT");
    cable->options.packet_max = 1500;
    cable_join(cable);
    int (*query)(struct ibv_qp *, struct ibv_qp_attr *, int, struct ibv_qp_init_attr *);
    *(void **)&query =
        dlvsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), "ibv_query_qp", "IBVERBS_1.1");
    assert_int_equal(query(inside(&cable->ends[0])->queue_pair, &has,
                           IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_PATH_MTU,
                           &(struct ibv_qp_init_attr){0}),
                     0);
    assert_int_equal(has.timeout, 19);
    assert_int_equal(has.retry_cnt, 3);
    assert_int_equal(has.path_mtu, IBV_MTU_1024);
    cable_free(cable);
}

static void a_depth_is_kept_within_what_the_device_and_the_protocol_allow(void **state) {
    (void)state;
    struct cable_kind kind = cable_verbs;
    kind.depths[0] = 0;
    kind.depths[1] = UINT32_MAX;
    struct cable *cable = cable_make(&kind);
    const struct verbs_path *deep = inside(&cable->ends[1]);
    assert_int_equal(deep->peer.depth, VERBS_DEPTH_MIN);
    assert_in_range(deep->own.depth, VERBS_DEPTH_MIN, deep->domain->limits.max_qp_wr);
    assert_true(cable_try_put(&cable->ends[0], 8) && cable_try_put(&cable->ends[1], 8));
    cable_drain(cable);
    cable_free(cable);
}

static void an_offer_that_is_short_or_out_of_range_is_refused(void **state) {
    (void)state;
    /* The words of an offer: queue pair, first packet, domain, depth and MTU. */
    static const struct {
        size_t word;
        uint32_t value;
    } wrong[] = {
        {0, 1 << 24}, {1, 1 << 24},         {2, TRANSPORT_DOMAINS_MAX}, {3, VERBS_DEPTH_MIN - 1},
        {4, 0},       {4, IBV_MTU_4096 + 1}};
    struct cable *cable = cable_lay(&cable_verbs);
    struct cable_end *end = &cable->ends[0];
    cable_open(cable, 1);
    for (size_t i = 0; i <= COUNT_OF(wrong); i++) {
        uint32_t words[sizeof end->offer / 4];
        memcpy(words, end->peer->offer, sizeof words);
        struct reader offer = reader_on(words, end->peer->offer_length);
        if (i < COUNT_OF(wrong))
            words[wrong[i].word] = wrong[i].value;
        else
            offer.left--;
        cable_open(cable, 0);
        transport_verbs_connect(end->path, &offer);
        cable_await_fault(end, false, "described wrongly");
        cable_close(end);
    }
    cable_free(cable);
}

static void expect_refusal(struct cable *cable, const struct transport_put *put,
                           const char *words) {
    struct cable_end *end = &cable->ends[0];
    assert_true(end->path->ops->put(end->path, put));
    cable_await_fault(end, false, words);
    cable_turn(end->peer);
    assert_int_equal(end->peer->arrived, 0);
    assert_true(cable_inbox_is_untouched(end->peer));
    cable_free(cable);
}

static void a_put_outside_the_peers_region_fails(void **state) {
    (void)state;
    for (int before = 0; before < 2; before++) {
        struct cable *cable = cable_make(&cable_verbs);
        struct transport_put put = cable_next_put(&cable->ends[0], 8);
        put.offset = before ? (uint64_t)-1 : cable->ends[1].region.size - 7;
        expect_refusal(cable, &put, "remote access error");
    }
}

static __typeof__(verbs.create_cq) create_cq;

static struct ibv_cq *create_tiny_cq(struct ibv_context *context, int size, void *owner,
                                     struct ibv_comp_channel *channel, int vector) {
    return create_cq(context, MIN(size, 3), owner, channel, vector);
}

static void the_event_that_ends_a_queue_pair_is_named(void **state) {
    (void)state;
    if (!cable_is_in_lab()) {
        print_message("this needs a ConnectX's events; it runs again in a lab\n");
        skip();
    }
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    /* The receiver of a bad write learns why only from an event: its requests are just flushed. */
    struct cable *cable = cable_make(&cable_verbs);
    struct transport_put put = cable_next_put(&cable->ends[0], 8);
    put.offset = (uint64_t)-1;
    assert_true(cable->ends[0].path->ops->put(cable->ends[0].path, &put));
    cable_await_fault(&cable->ends[0], false, "remote access error");
    cable_await_fault(&cable->ends[1], false, "access violation");
    cable_free(cable);

    /* A completion queue that overruns gives no more completions. The control thread sees why. */
    create_cq = verbs.create_cq;
    verbs.create_cq = create_tiny_cq;
    cable = cable_make(&cable_verbs);
    verbs.create_cq = create_cq;
    for (int i = 0; i < 16; i++)
        assert_true(cable_try_ctrl_msg(&cable->ends[0], 8));
    while (!inside(&cable->ends[1])->fatal_event) {
        cable_turn(&cable->ends[0]);
        transport_verbs_tend(base_now());
        assert_true(base_now() < deadline);
    }
    cable_await_fault(&cable->ends[1], false, "CQ error");
    cable_free(cable);
}

static void a_put_to_a_forgotten_region_fails(void **state) {
    (void)state;
    struct cable *cable = cable_make(&cable_verbs);
    struct transport_put put = cable_next_put(&cable->ends[0], 8);
    transport_region_forget(&cable->ends[1].region, TRANSPORT_ALL_DEVICES);
    expect_refusal(cable, &put, "remote access error");
}

static void a_put_from_outside_its_own_region_fails(void **state) {
    (void)state;
    static uint8_t elsewhere[2048];
    struct cable *cable = cable_make(&cable_verbs);
    struct transport_put put = cable_next_put(&cable->ends[0], sizeof elsewhere);
    put.bytes = memset(elsewhere, 1, sizeof elsewhere);
    /* By the specification a protection error, but Linux 6.12's Soft-RoCE calls it a flush. */
    expect_refusal(cable, &put, "(status ");
}

static void puts_from_and_to_unregistered_memory_are_staged_in_order(void **state) {
    (void)state;
    static const uint32_t lengths[] = {TRANSPORT_STAGED_MAX, 1, 5000, 200, 70001};
    for (int ends = 1; ends < 8; ends++) {
        struct cable *cable = cable_lay(ends & 4 ? &cable_verbs_tiny : &cable_verbs);
        cable->unregistered[0] = ends & 1;
        cable->unregistered[1] = ends & 2;
        cable_join(cable);
        int64_t deadline = base_now() + CABLE_HANG_GUARD;
        /* Each end sends all that it can, so a buffer that is reused too soon shows. */
        while (MIN(cable->ends[0].sent, cable->ends[1].sent) < 30) {
            for (struct cable_end *end = cable->ends; end < cable->ends + 2; end++) {
                while (end->sent < 30 && cable_try_put(end, lengths[end->sent % COUNT_OF(lengths)]))
                    (void)cable_try_ctrl_msg(end, 8);
                cable_turn(end);
            }
            assert_true(base_now() < deadline);
        }
        cable_drain(cable);
        assert_int_equal(inside(&cable->ends[0])->stage.copied_in > 0, cable->unregistered[0]);
        assert_int_equal(inside(&cable->ends[1])->stage.copied_out > 0, cable->unregistered[1]);
        cable_free(cable);
    }
}

static void pads_do_not_pass_for_buffers_that_the_peer_has_emptied(void **state) {
    (void)state;
    struct cable *cable = cable_lay(&cable_verbs);
    struct cable_end *end = &cable->ends[0];
    cable->unregistered[1] = true;
    cable_join(cable);
    for (int i = 0; i < VERBS_STAGE_BUFFERS; i++)
        assert_true(cable_try_put(end, 5000) && end->path->ops->pad(end->path));
    assert_false(cable_try_put(end, 5000));
    cable_drain(cable);
    cable_free(cable);
}

static void a_put_too_long_for_the_stage_is_not_posted(void **state) {
    (void)state;
    struct cable *cable = cable_make(&cable_verbs);
    transport_region_forget(&cable->ends[0].region, TRANSPORT_ALL_DEVICES);
    assert_false(cable_try_put(&cable->ends[0], TRANSPORT_STAGED_MAX + 1));
    cable_await_fault(&cable->ends[0], false, "not registered");
    cable_free(cable);
}

static void puts_that_ask_for_it_are_confirmed_without_the_peers_help(void **state) {
    (void)state;
    struct cable *cable = cable_make(&cable_verbs);
    struct cable_end *end = &cable->ends[0];
    assert_true(end->path->confirms);
    for (uint32_t i = 0; i < 5; i++) {
        struct transport_put put = cable_next_put(end, 1000U << i);
        put.confirm = i % 2 == 0;
        assert_true(end->path->ops->put(end->path, &put));
    }
    int64_t deadline = base_now() + CABLE_HANG_GUARD;
    for (; end->path->confirmed < 1000 + 4000 + 16000; cable_turn(end))
        assert_true(base_now() < deadline);
    assert_int_equal(end->path->confirmed, 1000 + 4000 + 16000);
    cable_free(cable);
}

enum forgery {
    EMPTY_PUT,
    LONG_PUT,
    NO_IMMEDIATE,
    UNEARNED_CREDIT,
    STAGED_CTRL_MSG,
    LONG_CTRL_MSG,
    FORGERIES
};

/* The request is altered after it is queued, and before it is posted. */
static void a_message_that_no_transport_would_send_breaks_the_receiver(void **state) {
    (void)state;
    for (enum forgery forgery = EMPTY_PUT; forgery < FORGERIES; forgery++) {
        struct cable *cable = cable_make(&cable_verbs);
        struct cable_end *end = &cable->ends[0];
        struct ibv_send_wr *request = &inside(end)->requests[0];
        assert_true(forgery <= LONG_PUT ? cable_try_put(end, TRANSPORT_PUT_MAX)
                                        : cable_try_ctrl_msg(end, TRANSPORT_CTRL_MSG_MAX));
        if (forgery == EMPTY_PUT)
            request->num_sge = 0;
        else if (forgery == NO_IMMEDIATE)
            request->opcode = IBV_WR_SEND;
        else if (forgery == UNEARNED_CREDIT)
            request->imm_data = htonl(2 << TRANSPORT_TAG_BITS);
        else if (forgery == STAGED_CTRL_MSG)
            request->imm_data = htonl(1 << TRANSPORT_TAG_BITS);
        else
            request->sg_list->length++;
        cable_turn(end);
        cable_await_fault(end->peer, false, forgery == LONG_CTRL_MSG ? "(status " : "malformed");
        assert_int_equal(end->peer->arrived, 0);
        cable_free(cable);
    }
}

/* The other tests rest on this: that a mistake in the credits would not pass unseen. */
static void a_message_beyond_the_credits_fails_when_rnr_retry_is_0(void **state) {
    (void)state;
    struct cable_kind kind = cable_verbs;
    kind.depths[1] = VERBS_DEPTH_MIN;
    struct cable *cable = cable_make(&kind);
    inside(&cable->ends[0])->credits += 2;
    while (cable_try_ctrl_msg(&cable->ends[0], 8)) {
    }
    assert_int_equal(cable->ends[0].sent, VERBS_DEPTH_MIN + 1);
    cable_await_fault(&cable->ends[0], false, "RNR retry counter exceeded");
    cable_free(cable);
}

static bool is_readable(const struct cable_end *end) {
    return base_poll(&(struct pollfd){.fd = end->path->fd, .events = POLLIN}, 1, MILLISECOND) > 0;
}

static void arm(struct cable_end *end) {
    assert_false(end->path->ops->arm(end->path, true));
    assert_true(end->path->ops->arm(end->path, false));
    assert_false(is_readable(end));
}

static void await_waking(struct cable_end *sender) {
    cable_turn(sender);
    for (int64_t deadline = base_now() + CABLE_HANG_GUARD; !is_readable(sender->peer);)
        assert_true(base_now() < deadline);
}

static void an_armed_end_is_woken_by_each_message_that_is_not_hushed(void **state) {
    (void)state;
    struct cable *cable = cable_make(&cable_verbs);
    struct cable_end *sender = &cable->ends[0];
    for (uint32_t round = 0; round < 6; round++) {
        bool (*send)(struct cable_end *, uint32_t) = round % 2 ? cable_try_put : cable_try_ctrl_msg;
        arm(sender->peer);
        sender->path->hushed = true;
        assert_true(send(sender, 400));
        cable_drain(cable);
        assert_false(is_readable(sender->peer));
        sender->path->hushed = false;
        assert_true(send(sender, 400));
        await_waking(sender);
        cable_drain(cable);
    }
    cable_free(cable);
}

static void a_path_can_be_closed_with_its_waking_unread(void **state) {
    (void)state;
    struct cable *closed = cable_make(&cable_verbs);
    struct cable *kept = cable_make(&cable_verbs);
    arm(&closed->ends[1]);
    assert_true(cable_try_put(&closed->ends[0], 8));
    await_waking(&closed->ends[0]);
    cable_free(closed);
    arm(&kept->ends[1]);
    cable_free(kept);
}

static void a_path_that_reads_its_siblings_waking_says_so(void **state) {
    (void)state;
    struct cable *woken = cable_make(&cable_verbs);
    struct cable *sibling = cable_make(&cable_verbs);
    arm(&woken->ends[1]);
    arm(&sibling->ends[1]);
    assert_true(cable_try_put(&woken->ends[0], 8));
    await_waking(&woken->ends[0]);
    arm(&sibling->ends[1]);
    arm(&woken->ends[1]);
    cable_free(woken);
    cable_free(sibling);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(roce_is_addressed_by_gid_alone),
        cmocka_unit_test(infiniband_is_addressed_by_lid_inside_a_subnet),
        cmocka_unit_test(a_virtual_infiniband_port_at_either_end_needs_the_gid_too),
        cmocka_unit_test(a_device_that_is_not_there_is_explained),
        cmocka_unit_test(a_gid_that_has_moved_is_refused),
        cmocka_unit_test(each_end_takes_its_mtu_from_its_port),
        cmocka_unit_test(the_settings_and_a_limit_on_packets_reach_the_queue_pair),
        cmocka_unit_test(a_depth_is_kept_within_what_the_device_and_the_protocol_allow),
        cmocka_unit_test(an_offer_that_is_short_or_out_of_range_is_refused),
        cmocka_unit_test(a_put_outside_the_peers_region_fails),
        cmocka_unit_test(the_event_that_ends_a_queue_pair_is_named),
        cmocka_unit_test(a_put_to_a_forgotten_region_fails),
        cmocka_unit_test(a_put_from_outside_its_own_region_fails),
        cmocka_unit_test(puts_from_and_to_unregistered_memory_are_staged_in_order),
        cmocka_unit_test(pads_do_not_pass_for_buffers_that_the_peer_has_emptied),
        cmocka_unit_test(a_put_too_long_for_the_stage_is_not_posted),
        cmocka_unit_test(puts_that_ask_for_it_are_confirmed_without_the_peers_help),
        cmocka_unit_test(a_message_that_no_transport_would_send_breaks_the_receiver),
        cmocka_unit_test(a_message_beyond_the_credits_fails_when_rnr_retry_is_0),
        cmocka_unit_test(an_armed_end_is_woken_by_each_message_that_is_not_hushed),
        cmocka_unit_test(a_path_can_be_closed_with_its_waking_unread),
        cmocka_unit_test(a_path_that_reads_its_siblings_waking_says_so),
    };
    return RUN_TESTS(tests, argc, argv);
}
