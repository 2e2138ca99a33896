/* Which paths two processes keep, given their devices and what answered. */
#include "link/connect/conn_spec.h"

#include <arpa/inet.h>

#include "link/connect/readdress.h"
#include "support/test.h"

enum { V4, V6 };                          /* a device's addresses */
enum { HALVES = 4, MANAGEMENT = HALVES }; /* devices: port 0's halves, then port 1's, then this */

static struct link_peer_info ends[2];
static const struct link_peer_info *const infos[2] = {&ends[0], &ends[1]};
static struct link_choice choice;

static void set_address(struct fabric_address *address, int family, int subnet, int host) {
    char text[FABRIC_ADDRESS_TEXT_MAX];
    base_format(text, sizeof text, family == V4 ? "::ffff:10.0.%d.%d" : "fe80::%d:%d", subnet,
                host);
    assert_int_equal(inet_pton(AF_INET6, text, address->bytes), 1);
    address->prefix = family == V4 ? 120 : 64;
}

/* Two Sparks, with a subnet for each pair of devices that have the same place. */
static void make_sparks(bool rdma) {
    for (int end = 0; end < 2; end++) {
        ends[end] = (struct link_peer_info){.namespace = (uint64_t)end + 1,
                                            .tcp_threads = -1,
                                            .cores = 20,
                                            .fabric.count = HALVES + 1};
        for (int i = 0; i <= MANAGEMENT; i++) {
            struct fabric_nic *nic = &ends[end].fabric.nics[i];
            *nic = (struct fabric_nic){.speed = i < HALVES ? 200000 : 10000,
                                       .role = i < HALVES ? FABRIC_DATA : FABRIC_MANAGEMENT,
                                       .address_count = 2};
            base_format(nic->name, sizeof nic->name, "eth%d", i);
            if (rdma && i < HALVES)
                base_format(nic->rdma_name, sizeof nic->rdma_name, "roce%d", i);
            set_address(&nic->addresses[V4], V4, i, end + 1);
            set_address(&nic->addresses[V6], V6, i, end + 1);
        }
    }
}

/* `ports` has a bit for each port that is cabled to the other end's port of the same number. */
static void choose_more(unsigned ports, bool streams) {
    struct link_nic_pairs possible;
    struct link_nic_pairs answered = {0};
    link_nic_pairs_direct(infos, &possible);
    /* Backwards, since the order of the answers must not matter. */
    for (uint32_t i = possible.count; i-- > 0;) {
        const uint8_t *nics = possible.items[i].nics;
        if (nics[0] / 2 == nics[1] / 2 && (nics[0] == MANAGEMENT || ports >> nics[0] / 2 & 1))
            answered.items[answered.count++] = possible.items[i];
    }
    link_choose_conns(infos, &answered, &answered, streams ? 1 : 0, &choice);
}

static void choose(unsigned ports, bool streams) {
    choice.count = 0;
    choose_more(ports, streams);
}

/* For each recipe: its medium, tier, devices and address family. */
static void assert_chosen(const char *expected) {
    static const char *const tiers[] = {"shm", "rdma", "tcp", "relay", "management", "control"};
    char text[BASE_MESSAGE_MAX] = "";
    for (const struct link_conn_spec *r = choice.specs; r < choice.specs + choice.count; r++)
        base_append(text, sizeof text, "%s%s:%d-%d/%c", *text ? " " : "",
                    r->stream.for_bulk ? "bulk" : tiers[r->tier], r->nic_pair.nics[0],
                    r->nic_pair.nics[1], r->nic_pair.addresses[0] == V4 ? '4' : '6');
    assert_string_equal(text, expected);
}

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define STANDBY "tcp:0-0/4 tcp:1-1/4 management:4-4/4"

TEST(each_half_gets_rdma_with_tcp_and_management_standing_by) {
    make_sparks(true);
    choose(1, true);
    assert_chosen("rdma:0-0/4 rdma:1-1/4 " STANDBY);
    assert_true(choice.specs[0].has_alternative);
    assert_int_equal(choice.specs[0].alternative.addresses[0], V6);
}

TEST(two_cables_give_four_paths_and_none_gives_the_management_network) {
    make_sparks(false);
    choose(3, false);
    assert_chosen("tcp:0-0/4 tcp:1-1/4 tcp:2-2/4 tcp:3-3/4 management:4-4/4");
    choose(0, true);
    assert_chosen("management:4-4/4");
    choice.count = 0;
    link_choose_conns(infos, &(struct link_nic_pairs){0}, &(struct link_nic_pairs){0}, 1, &choice);
    assert_chosen("");
}

TEST(link_local_addresses_beat_a_subnet_that_halves_share) {
    make_sparks(false);
    for (int end = 0; end < 2; end++)
        set_address(&ends[end].fabric.nics[1].addresses[V4], V4, 0, end + 3);
    choose(1, false);
    assert_chosen("tcp:0-0/6 tcp:1-1/6 management:4-4/4");
}

TEST(an_address_with_no_gid_is_not_for_rdma) {
    make_sparks(true);
    ends[1].fabric.nics[1].addresses[V4].gid_index = FABRIC_NO_GID;
    choose(1, false);
    assert_chosen("rdma:0-0/4 rdma:1-1/6 " STANDBY);
    assert_false(choice.specs[1].has_alternative);
}

TEST(an_excluded_device_is_left_out_unless_it_is_the_only_way) {
    make_sparks(true);
    ends[0].fabric.nics[0].excluded_rdma = ends[1].fabric.nics[0].excluded_rdma = true;
    choose(1, false);
    assert_chosen("rdma:1-1/4 " STANDBY);
    ends[1].fabric.nics[1].excluded_rdma = true;
    choose(1, false);
    assert_chosen("rdma:0-0/4 rdma:1-1/4 " STANDBY);
}

TEST(naming_only_the_management_device_does_not_send_data_there) {
    make_sparks(false);
    for (int i = 0; i < HALVES; i++)
        ends[0].fabric.nics[i].excluded_tcp = true;
    choose(1, false);
    assert_chosen(STANDBY);
}

TEST(an_excluded_device_off_the_fabric_carries_no_data_even_as_the_only_way) {
    for (int end = 0; end < 2; end++) {
        make_sparks(false);
        struct fabric_nic *nic = &ends[end].fabric.nics[MANAGEMENT];
        nic->excluded_tcp = true;
        choose(1, false);
        assert_chosen("tcp:0-0/4 tcp:1-1/4 control:4-4/4");
        ends[!end].fabric.nics[MANAGEMENT].role = nic->role = FABRIC_DATA;
        nic->is_lan = true;
        choose(0, false);
        assert_chosen("control:4-4/4");
    }
}

TEST(wifi_stands_by_in_place_of_an_excluded_wire_even_if_it_answers_later) {
    make_sparks(false);
    ends[0].fabric.nics[MANAGEMENT].excluded_tcp = true;
    for (int i = 0; i < 2; i++)
        ends[0].fabric.nics[i].role = ends[1].fabric.nics[i].role = FABRIC_LAST_RESORT;
    choose(1, false);
    assert_chosen("management:0-0/4");
    choose(0, false);
    choose_more(1, false);
    assert_chosen("control:4-4/4 management:0-0/4");
}

static bool is_sealed(enum link_tier tier, uint8_t near, uint8_t far) {
    return link_conn_spec_is_sealed(
        infos, &(struct link_conn_spec){.tier = tier, .nic_pair.nics = {near, far}});
}

TEST(what_leaves_the_fabric_is_sealed_unless_both_ends_trust_their_lan) {
    make_sparks(true);
    ends[1].fabric.nics[1].is_lan = true;
    assert_false(is_sealed(LINK_TCP, 0, 0));
    assert_false(is_sealed(LINK_TCP, LINK_NO_NIC, LINK_NO_NIC));
    assert_true(is_sealed(LINK_TCP, 1, 1));
    assert_true(is_sealed(LINK_MANAGEMENT, 0, MANAGEMENT));
    assert_true(is_sealed(LINK_MANAGEMENT, LINK_NO_NIC, 0));
    for (int trusting = 0; trusting < 4; trusting++) {
        ends[0].trusts_lan = trusting & 1;
        ends[1].trusts_lan = trusting & 2;
        assert_int_equal(is_sealed(LINK_CONTROL_ONLY, MANAGEMENT, MANAGEMENT), trusting != 3);
    }
}

TEST(an_excluded_address_gives_way_to_another_but_costs_no_half) {
    make_sparks(true);
    ends[0].fabric.nics[0].addresses[V4].excluded_rdma = true;
    ends[0].fabric.nics[1].addresses[V4].excluded_rdma = true;
    ends[0].fabric.nics[1].addresses[V6].excluded_rdma = true;
    choose(1, false);
    assert_chosen("rdma:0-0/6 rdma:1-1/4 " STANDBY);
}

TEST(either_end_can_keep_slots_off_management) {
    make_sparks(true);
    ends[1].spares_management = true;
    choose(1, false);
    assert_chosen("rdma:0-0/4 rdma:1-1/4 tcp:0-0/4 tcp:1-1/4 control:4-4/4");
}

TEST(asking_for_rdma_keeps_the_paths_that_stand_by) {
    make_sparks(true);
    ends[0].rdma_only = true;
    choose(1, false);
    assert_chosen("rdma:0-0/4 rdma:1-1/4 " STANDBY);
}

TEST(fast_tcp_gets_streams_for_the_cores_of_the_smaller_end) {
    make_sparks(false);
    ends[1].cores = 8;
    choose(1, true);
    assert_chosen(STANDBY " bulk:0-0/4 bulk:1-1/4 bulk:0-0/4 bulk:1-1/4");
    for (uint32_t i = 0, stream = 0; i < choice.count; i++) {
        bool pooled = choice.specs[i].tier == LINK_TCP;
        assert_int_equal(choice.specs[i].stream.threads, pooled ? 4 : 0);
        assert_int_equal(choice.specs[i].stream.number, pooled ? stream++ : 0);
    }
    ends[0].tcp_threads = 0;
    choose(1, true);
    assert_chosen(STANDBY);
    ends[0].tcp_threads = -1;
    ends[0].fabric.nics[0].speed = 10000;
    choose(1, true);
    assert_chosen(STANDBY);
}

TEST(a_conn_spec_survives_encoding_and_one_for_other_devices_is_refused) {
    uint8_t bytes[64];
    struct writer writer = writer_on(bytes, sizeof bytes);
    make_sparks(true);
    choose(2, false);
    link_conn_spec_encode(&choice.specs[1], &writer);
    struct reader reader = reader_on(bytes, writer.used);
    choice = (struct link_choice){.count = 1, .specs = {link_conn_spec_decode(infos, &reader)}};
    assert_false(reader.failed);
    assert_chosen("rdma:3-3/4");
    ends[1].fabric.count = 3;
    reader = reader_on(bytes, writer.used);
    (void)link_conn_spec_decode(infos, &reader);
    assert_true(reader.failed);
}

TEST(a_cable_that_answers_later_is_added_and_no_conn_changes_its_number) {
    make_sparks(true);
    choose(0, true);
    choose_more(2, true);
    assert_chosen("management:4-4/4 rdma:2-2/4 rdma:3-3/4 tcp:2-2/4 tcp:3-3/4");
    assert_int_equal(choice.specs[1].spare_setup.nics[0], MANAGEMENT);
    choose_more(2, true);
    assert_int_equal(choice.count, 5);
}

TEST(it_gets_as_many_streams_as_the_earlier_ones) {
    make_sparks(false);
    ends[0].tcp_threads = ends[1].tcp_threads = 2;
    choose(1, true);
    choose_more(3, true);
    assert_chosen(STANDBY " bulk:0-0/4 bulk:1-1/4 tcp:2-2/4 tcp:3-3/4 bulk:2-2/4 bulk:3-3/4");
    assert_int_equal(choice.specs[choice.count - 1].stream.number, 7);
}

/* The first half's RDMA conn, which has worked by the addresses that it has now. */
static struct link_conn_spec half;
static struct link_addressing addressing;

static void dial_at(int64_t seconds) {
    half.nic_pair = link_addressing_choose(&addressing, infos, &half, seconds * SECOND);
}

static void make_half_work(void) {
    half = (struct link_conn_spec){.tier = LINK_RDMA, .nic_pair = {{0, 0}, {V4, V4}}};
    addressing = (struct link_addressing){0};
    dial_at(1);
    link_addressing_prove(&addressing);
}

/* A scan in which that half has its link-local address, and one in the subnet of each digit. */
static void rescan(int end, const char *subnets) {
    struct fabric fresh = {.count = 1, .nics = {ends[end].fabric.nics[0]}};
    struct fabric_nic *nic = fresh.nics;
    memset(nic->addresses, 0, sizeof nic->addresses);
    for (nic->address_count = 0; *subnets; subnets++)
        set_address(&nic->addresses[nic->address_count++], V4, *subnets - '0', end + 1);
    set_address(&nic->addresses[nic->address_count++], V6, 0, end + 1);
    fabric_update(&ends[end].fabric, &fresh);
}

/* A dial each second from `first`. Each is the two ends' subnets, with L for link-local. */
static void assert_dials(int64_t first, const char *expected) {
    char text[64] = "";
    for (int64_t second = first; strlen(text) < strlen(expected); second++) {
        dial_at(second);
        for (int end = 0; end < 2; end++) {
            const struct fabric_address *address = link_nic_pair_address(infos, half.nic_pair, end);
            base_append(text, sizeof text, "%s%c", *text && !end ? " " : "",
                        fabric_address_is_v4(address) ? '0' + address->bytes[14] : 'L');
        }
    }
    assert_string_equal(text, expected);
}

TEST(a_conn_finds_its_address_again_when_another_has_taken_its_place) {
    for (int end = 0; end < 2; end++) {
        make_sparks(true);
        make_half_work();
        rescan(end, "9");
        assert_dials(10, end ? "09" : "90");
        rescan(end, "90");
        assert_dials(11, "00 00 00 00 00");
    }
}

TEST(other_addresses_stand_in_only_while_its_own_have_long_been_gone) {
    make_sparks(true);
    make_half_work();
    rescan(0, "09");
    rescan(1, "09");
    assert_dials(10, "00 00 00 00 00");
    rescan(1, "9");
    assert_dials(20, "00 00 00 99 LL 99");
    rescan(1, "09");
    assert_dials(30, "00 00");
}

TEST(a_stand_in_that_the_settings_exclude_comes_last_and_one_with_no_gid_never) {
    make_sparks(true);
    make_half_work();
    rescan(0, "089");
    rescan(1, "089");
    rescan(1, "89");
    ends[0].fabric.nics[0].addresses[V6].gid_index = FABRIC_NO_GID;
    ends[0].fabric.nics[0].addresses[2].excluded_rdma = true;
    assert_dials(10, "00 00 00 99 88 99");
}

TEST(only_a_conn_that_was_routed_tries_addresses_in_different_subnets) {
    make_sparks(true);
    rescan(1, "7");
    make_half_work();
    rescan(1, "78");
    assert_dials(10, "07 07 07 07 07");
    rescan(1, "8");
    assert_dials(20, "07 07 07 LL 08 LL");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_half_gets_rdma_with_tcp_and_management_standing_by),
        cmocka_unit_test(two_cables_give_four_paths_and_none_gives_the_management_network),
        cmocka_unit_test(link_local_addresses_beat_a_subnet_that_halves_share),
        cmocka_unit_test(an_address_with_no_gid_is_not_for_rdma),
        cmocka_unit_test(an_excluded_device_is_left_out_unless_it_is_the_only_way),
        cmocka_unit_test(naming_only_the_management_device_does_not_send_data_there),
        cmocka_unit_test(an_excluded_device_off_the_fabric_carries_no_data_even_as_the_only_way),
        cmocka_unit_test(wifi_stands_by_in_place_of_an_excluded_wire_even_if_it_answers_later),
        cmocka_unit_test(what_leaves_the_fabric_is_sealed_unless_both_ends_trust_their_lan),
        cmocka_unit_test(an_excluded_address_gives_way_to_another_but_costs_no_half),
        cmocka_unit_test(either_end_can_keep_slots_off_management),
        cmocka_unit_test(asking_for_rdma_keeps_the_paths_that_stand_by),
        cmocka_unit_test(fast_tcp_gets_streams_for_the_cores_of_the_smaller_end),
        cmocka_unit_test(a_cable_that_answers_later_is_added_and_no_conn_changes_its_number),
        cmocka_unit_test(it_gets_as_many_streams_as_the_earlier_ones),
        cmocka_unit_test(a_conn_finds_its_address_again_when_another_has_taken_its_place),
        cmocka_unit_test(other_addresses_stand_in_only_while_its_own_have_long_been_gone),
        cmocka_unit_test(a_stand_in_that_the_settings_exclude_comes_last_and_one_with_no_gid_never),
        cmocka_unit_test(only_a_conn_that_was_routed_tries_addresses_in_different_subnets),
        cmocka_unit_test(a_conn_spec_survives_encoding_and_one_for_other_devices_is_refused),
    };
    return RUN_TESTS(tests, argc, argv);
}
