/* Addresses, lists of device names, and the encoding of a node's devices. */
#include <arpa/inet.h>

#include "fabric/fabric.h"
#include "support/test.h"

static struct fabric_address parse(const char *text, uint8_t prefix) {
    struct fabric_address address = {.prefix = prefix, .gid_index = FABRIC_NO_GID};
    assert_int_equal(inet_pton(AF_INET6, text, address.bytes), 1);
    return address;
}

static void an_address_is_on_link_by_prefix_and_family(void **state) {
    (void)state;
    static const struct {
        const char *own, *other;
        uint8_t prefix;
        bool on_link;
    } cases[] = {
        {"::ffff:192.0.2.1", "::ffff:192.0.2.255", 96 + 24, true},
        {"::ffff:192.0.2.1", "::ffff:192.0.3.1", 96 + 24, false},
        {"::ffff:192.0.2.1", "::ffff:192.0.2.3", 96 + 30, true},
        {"::ffff:192.0.2.1", "::ffff:192.0.2.4", 96 + 30, false},
        {"::ffff:192.0.2.1", "::ffff:192.0.2.1", 128, true},
        {"::ffff:192.0.2.1", "::ffff:192.0.2.0", 128, false},
        {"fe80::1", "fe80::ffff:2", 64, true},
        {"2001:db8::1", "2001:db8:0:1::1", 64, false},
        {"::1", "::ffff:192.0.2.1", 64, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct fabric_address own = parse(cases[i].own, cases[i].prefix);
        struct fabric_address other = parse(cases[i].other, 128);
        if (fabric_address_on_link(&own, &other) != cases[i].on_link)
            fail_msg("%s/%u and %s", cases[i].own, cases[i].prefix, cases[i].other);
    }
}

static void only_a_link_local_address_takes_a_scope_into_its_socket(void **state) {
    (void)state;
    static const struct {
        const char *address, *text;
        sa_family_t family;
        uint32_t scope;
    } cases[] = {{"::ffff:192.0.2.1", "192.0.2.1", AF_INET, 0},
                 {"2001:db8::1", "2001:db8::1", AF_INET6, 0},
                 {"fe80::1", "fe80::1", AF_INET6, 7}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char text[FABRIC_ADDRESS_TEXT_MAX];
        struct sockaddr_storage socket = {0};
        struct sockaddr_in6 fields;
        struct fabric_address address = parse(cases[i].address, 128);
        fabric_address_to_socket(&address, 4000, 7, &socket);
        memcpy(&fields, &socket, sizeof fields);
        assert_int_equal(fields.sin6_family, cases[i].family);
        assert_int_equal(ntohs(fields.sin6_port), 4000);
        assert_int_equal(fields.sin6_scope_id, cases[i].scope);
        assert_true(fabric_address_from_socket((struct sockaddr *)&socket, &address));
        assert_string_equal(fabric_address_text(&address, text), cases[i].text);
    }
    assert_false(fabric_address_from_socket(NULL, &(struct fabric_address){0}));
}

static void lists_follow_nccls_syntax(void **state) {
    (void)state;
    static const struct {
        const char *list, *name;
        unsigned port;
        bool allowed;
    } cases[] = {
        {NULL, "eth0", 0, true},
        {"eth", "eth0", 0, true},
        {"enp", "enP2p1s0f0np0", 0, false},
        {"=eth1", "eth1", 0, true},
        {"=eth1", "eth10", 0, false},
        {"eth10", "eth1", 0, false},
        {"ib,eth", "eth0", 0, true},
        {"^docker,lo", "docker0", 0, false},
        {"^docker,lo", "eth0", 0, true},
        {"^=eth1", "eth10", 0, true},
        {"^=eth1", "eth1", 0, false},
        {"=mlx5_0:1,mlx5_1:2", "mlx5_1", 2, true},
        {"=mlx5_0:1,mlx5_1:2", "mlx5_1", 1, false},
        {",,", "eth0", 0, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (fabric_list_allows(cases[i].list, cases[i].name, cases[i].port) != cases[i].allowed)
            fail_msg("case %zu, for %s", i, cases[i].name);
}

static struct fabric sent = {.count = 2,
                             .nics = {{.name = "enP2p1s0f0np0",
                                       .index = 4,
                                       .mtu = 9000,
                                       .speed = 200000,
                                       .role = FABRIC_MANAGEMENT,
                                       .address_count = 2,
                                       .addresses = {{.bytes = {0xfe, 0x80, [15] = 1},
                                                      .prefix = 64,
                                                      .gid_index = 1,
                                                      .excluded_tcp = true},
                                                     {.bytes = {0x20, 1},
                                                      .prefix = 48,
                                                      .gid_index = FABRIC_NO_GID,
                                                      .is_gone = true}},
                                       .rdma_name = "roceP2p1s0f0",
                                       .rdma_port = 1},
                                      {.rdma_name = "mlx5_0", .rdma_port = 2, .infiniband = true}}};

static void expect_same(const struct fabric_nic *a, const struct fabric_nic *b) {
    assert_string_equal(a->name, b->name);
    assert_string_equal(a->rdma_name, b->rdma_name);
    assert_true(a->index == b->index && a->mtu == b->mtu && a->speed == b->speed);
    assert_true(a->role == b->role && a->rdma_port == b->rdma_port &&
                a->infiniband == b->infiniband);
    assert_int_equal(a->address_count, b->address_count);
    for (uint32_t i = 0; i < a->address_count; i++) {
        assert_memory_equal(a->addresses[i].bytes, b->addresses[i].bytes, 16);
        assert_int_equal(a->addresses[i].prefix, b->addresses[i].prefix);
        assert_int_equal(a->addresses[i].gid_index, b->addresses[i].gid_index);
        assert_int_equal(a->addresses[i].excluded_tcp, b->addresses[i].excluded_tcp);
        assert_int_equal(a->addresses[i].excluded_rdma, b->addresses[i].excluded_rdma);
        assert_int_equal(a->addresses[i].is_gone, b->addresses[i].is_gone);
    }
}

static void devices_survive_encoding_and_no_shorter_run_decodes(void **state) {
    (void)state;
    uint8_t bytes[512];
    struct fabric got = {0};
    struct writer writer = writer_on(bytes, sizeof bytes);
    fabric_encode(&sent, &writer);
    for (size_t length = 0; length <= writer.used; length++) {
        struct reader reader = reader_on(bytes, length);
        fabric_decode(&reader, &got);
        assert_int_equal(reader.failed, length < writer.used);
    }
    assert_int_equal(got.count, 2);
    expect_same(&got.nics[0], &sent.nics[0]);
    expect_same(&got.nics[1], &sent.nics[1]);
}

static void no_damaged_byte_takes_a_count_out_of_its_range(void **state) {
    (void)state;
    uint8_t bytes[512] = {0};
    struct writer writer = writer_on(bytes, sizeof bytes);
    fabric_encode(&sent, &writer);
    for (size_t at = 0; at < writer.used; bytes[at++] ^= 0xff) {
        struct fabric got;
        struct reader reader = reader_on(bytes, writer.used);
        bytes[at] ^= 0xff;
        fabric_decode(&reader, &got);
        assert_in_range(got.count, 0, FABRIC_NICS_MAX);
        for (const struct fabric_nic *nic = got.nics; nic < got.nics + got.count; nic++) {
            assert_in_range(nic->role, FABRIC_DATA, FABRIC_LAST_RESORT);
            assert_in_range(nic->address_count, 0, FABRIC_ADDRESSES_MAX);
            for (uint32_t a = 0; a < nic->address_count; a++)
                assert_in_range(nic->addresses[a].prefix, 0, 128);
        }
    }
}

static void an_update_moves_no_device_and_no_address(void **state) {
    (void)state;
    struct fabric_address old = parse("::ffff:192.0.2.1", 120);
    struct fabric_address renumbered = parse("::ffff:192.0.2.7", 120);
    struct fabric_address scoped = parse("fe80::1", 64);
    struct fabric before = {
        .count = 2,
        .nics = {{.name = "lan", .address_count = 1, .addresses = {old}},
                 {.name = "unplugged", .address_count = 1, .addresses = {scoped}}}};
    struct fabric fresh = {.count = 2,
                           .nics = {{.name = "late", .address_count = 1, .addresses = {scoped}},
                                    {.name = "lan",
                                     .rdma_name = "roce",
                                     .address_count = 2,
                                     .addresses = {scoped, renumbered}}}};
    struct fabric after = before;
    fabric_update(&after, &fresh);
    assert_int_equal(after.count, 3);
    assert_string_equal(after.nics[0].rdma_name, "roce");
    assert_int_equal(after.nics[0].address_count, 2);
    assert_memory_equal(after.nics[0].addresses[0].bytes, renumbered.bytes, sizeof old.bytes);
    assert_string_equal(after.nics[1].name, "unplugged");
    assert_string_equal(after.nics[2].name, "late");
    assert_true(fabric_extends(&after, &before));
    assert_false(fabric_extends(&before, &after));
}

static void a_port_that_was_listed_as_it_came_up_gets_its_speed_and_keeps_it(void **state) {
    (void)state;
    struct fabric fabric = {.count = 1, .nics = {{.name = "half", .speed = 10000}}};
    struct fabric fresh = {.count = 1, .nics = {{.name = "half", .speed = 200000}}};
    fabric_update(&fabric, &fresh);
    assert_int_equal(fabric.nics[0].speed, 200000);
    fresh.nics[0].speed = 0;
    fabric_update(&fabric, &fresh);
    assert_int_equal(fabric.nics[0].speed, 200000);
}

static void containers_that_come_and_go_leave_room_for_a_cable(void **state) {
    (void)state;
    struct fabric fabric = {0};
    struct fabric fresh = {.count = 1, .nics = {{.role = FABRIC_MANAGEMENT}}};
    for (int i = 0; i < 2 * FABRIC_NICS_MAX; i++) {
        base_format(fresh.nics[0].name, sizeof fresh.nics[0].name, "veth%d", i);
        fabric_update(&fabric, &fresh);
    }
    fresh.nics[0] = (struct fabric_nic){.name = "half", .role = FABRIC_DATA};
    fabric_update(&fabric, &fresh);
    assert_non_null(fabric_find_nic(&fabric, fresh.nics));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_address_is_on_link_by_prefix_and_family),
        cmocka_unit_test(only_a_link_local_address_takes_a_scope_into_its_socket),
        cmocka_unit_test(an_update_moves_no_device_and_no_address),
        cmocka_unit_test(a_port_that_was_listed_as_it_came_up_gets_its_speed_and_keeps_it),
        cmocka_unit_test(containers_that_come_and_go_leave_room_for_a_cable),
        cmocka_unit_test(lists_follow_nccls_syntax),
        cmocka_unit_test(devices_survive_encoding_and_no_shorter_run_decodes),
        cmocka_unit_test(no_damaged_byte_takes_a_count_out_of_its_range),
    };
    return RUN_TESTS(tests, argc, argv);
}
