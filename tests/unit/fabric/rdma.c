/* RDMA ports and GIDs, read from sysfs trees that are written here in the shape of a Spark's. */
#include <arpa/inet.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "fabric/device.h"
#include "support/test.h"

#define V1 "IB/RoCE v1"
#define V2 "RoCE v2"

static char root[PATH_MAX];
static char port[PATH_MAX]; /* the folder of the port that is being written */
static const struct fabric_sysfs sysfs = {.root = root};
static int gids;
static struct fabric fabric;

static int make_root(void **state) {
    (void)state;
    fabric = (struct fabric){0};
    base_format(root, sizeof root, "%s/braid-sysfs-XXXXXX",
                getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static int remove_root(void **state) {
    (void)state;
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* Writes a file of the port, or the entry `index` of a folder if that is not -1. */
static void write_file(const char *name, int index, const char *line) {
    char path[PATH_MAX];
    base_format(path, sizeof path, "%s/%s", port, name);
    if (index >= 0)
        base_append(path, sizeof path, "/%d", index);
    for (char *slash = path + strlen(root) + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        assert_true(mkdir(path, 0700) == 0 || errno == EEXIST);
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    assert_true(fprintf(file, "%s\n", line) > 0);
    assert_int_equal(fclose(file), 0);
}

static void add_port(const char *device, int number, const char *state, const char *layer) {
    base_format(port, sizeof port, "%s/class/infiniband/%s/ports/%d", root, device, number);
    write_file("state", -1, state);
    write_file("link_layer", -1, layer);
    gids = 0;
}

/* The kernel writes all eight groups. An empty entry is all zeros, and has no attributes. */
static void add_gid(const char *address, const char *type, const char *netdev) {
    uint8_t bytes[16];
    char line[64] = "";
    assert_int_equal(inet_pton(AF_INET6, address, bytes), 1);
    for (size_t i = 0; i < sizeof bytes; i += 2)
        base_append(line, sizeof line, "%s%02x%02x", i ? ":" : "", bytes[i], bytes[i + 1]);
    write_file("gids", gids, line);
    if (type)
        write_file("gid_attrs/types", gids, type);
    if (netdev)
        write_file("gid_attrs/ndevs", gids, netdev);
    gids++;
}

/* A ConnectX lists each address twice. */
static void add_both_versions(const char *address, const char *netdev) {
    add_gid(address, V1, netdev);
    add_gid(address, V2, netdev);
}

static void add_nic(const char *name, const char *first, const char *second) {
    struct fabric_nic *nic = &fabric.nics[fabric.count++];
    const char *addresses[] = {first, second};
    base_format(nic->name, sizeof nic->name, "%s", name);
    for (nic->address_count = 0; nic->address_count < 2; nic->address_count++) {
        struct fabric_address *address = &nic->addresses[nic->address_count];
        assert_int_equal(inet_pton(AF_INET6, addresses[nic->address_count], address->bytes), 1);
        address->gid_index = FABRIC_NO_GID;
    }
}

static void expect(uint32_t nic, const char *device, int first_gid, int second_gid) {
    assert_string_equal(fabric.nics[nic].rdma_name, device);
    assert_int_equal(fabric.nics[nic].addresses[0].gid_index, first_gid);
    assert_int_equal(fabric.nics[nic].addresses[1].gid_index, second_gid);
}

static void each_half_of_a_spark_gets_its_own_device_and_its_v2_gids(void **state) {
    (void)state;
    add_nic("enp1s0f0np0", "::ffff:192.0.2.1", "fe80::1");
    add_nic("enP2p1s0f0np0", "::ffff:198.51.100.1", "fe80::2");
    add_nic("enp1s0f1np1", "::ffff:203.0.113.1", "fe80::3");
    add_nic("enP7s7", "::ffff:203.0.113.129", "fe80::4");
    add_port("rocep1s0f0", 1, "4: ACTIVE", "Ethernet");
    add_both_versions("fe80::1", "enp1s0f0np0");
    add_both_versions("::ffff:192.0.2.1", "enp1s0f0np0");
    /* This one has flapped, which leaves a hole in the table. */
    add_port("roceP2p1s0f0", 1, "4: ACTIVE", "Ethernet");
    add_both_versions("fe80::2", "enP2p1s0f0np0");
    add_gid("::", NULL, NULL);
    add_both_versions("::ffff:198.51.100.1", "enP2p1s0f0np0");
    add_port("rocep1s0f1", 1, "1: DOWN", "Ethernet");
    add_both_versions("fe80::3", "enp1s0f1np1");

    fabric_add_rdma(&fabric, &sysfs);
    assert_int_equal(fabric.count, 4);
    expect(0, "rocep1s0f0", 3, 1);
    expect(1, "roceP2p1s0f0", 4, 1);
    expect(2, "", FABRIC_NO_GID, FABRIC_NO_GID);
    expect(3, "", FABRIC_NO_GID, FABRIC_NO_GID);
    assert_int_equal(fabric.nics[0].rdma_port, 1);
}

static void a_gid_is_chosen_by_type_wherever_it_stands(void **state) {
    (void)state;
    add_nic("eth0", "::ffff:192.0.2.1", "fe80::1");
    add_port("mlx5_0", 2, "4: ACTIVE", "Ethernet");
    add_gid("fe80::1", V1, "eth0");
    while (gids < 253)
        add_gid("::", NULL, NULL);
    add_gid("::ffff:192.0.2.1", V2, "eth0");
    add_gid("::ffff:192.0.2.1", V1, "eth0");
    fabric_add_rdma(&fabric, &sysfs);
    expect(0, "mlx5_0", 253, FABRIC_NO_GID);
    assert_int_equal(fabric.nics[0].rdma_port, 2);
}

static void a_gid_needs_both_the_address_and_the_network_device(void **state) {
    (void)state;
    add_nic("eth0", "::ffff:192.0.2.1", "fe80::1");
    add_nic("eth0.100", "::ffff:198.51.100.1", "fe80::1");
    add_port("mlx5_0", 1, "4: ACTIVE", "Ethernet");
    add_both_versions("fe80::9", "eth0");
    add_both_versions("fe80::1", "eth0.100");
    add_both_versions("::ffff:192.0.2.1", "eth1");
    fabric_add_rdma(&fabric, &sysfs);
    expect(0, "", FABRIC_NO_GID, FABRIC_NO_GID);
    expect(1, "mlx5_0", FABRIC_NO_GID, 3);
}

static void a_network_device_keeps_to_one_rdma_device(void **state) {
    (void)state;
    add_nic("eth0", "::ffff:192.0.2.1", "fe80::1");
    add_port("mlx5_0", 1, "4: ACTIVE", "Ethernet");
    add_both_versions("::ffff:192.0.2.1", "eth0");
    add_port("rxe0", 1, "4: ACTIVE", "Ethernet");
    add_gid("fe80::1", V2, "eth0");
    fabric_add_rdma(&fabric, &sysfs);
    expect(0, "mlx5_0", 1, FABRIC_NO_GID);
}

static void active_infiniband_ports_are_added_until_the_table_is_full(void **state) {
    (void)state;
    add_port("a_unmanaged", 1, "2: INIT", "InfiniBand");
    add_gid("fe80::1", V1, NULL);
    for (int i = 0; i <= FABRIC_NICS_MAX; i++) {
        char device[16];
        base_format(device, sizeof device, "mlx5_%d", i);
        add_port(device, 1, "4: ACTIVE", "InfiniBand");
        add_gid("fe80::2", V1, NULL);
        write_file("rate", -1, "200 Gb/sec (4X HDR)");
    }
    fabric_add_rdma(&fabric, &sysfs);
    const struct fabric_nic *nic = &fabric.nics[0];
    char text[FABRIC_ADDRESS_TEXT_MAX];
    assert_int_equal(fabric.count, FABRIC_NICS_MAX);
    assert_true(nic->infiniband);
    assert_string_equal(nic->rdma_name, "mlx5_0");
    assert_int_equal(nic->speed, 200000);
    assert_int_equal(nic->address_count, 1);
    assert_int_equal(nic->addresses[0].gid_index, 0);
    assert_string_equal(fabric_address_text(&nic->addresses[0], text), "fe80::2");
}

static void a_tree_that_is_absent_or_garbled_adds_nothing(void **state) {
    (void)state;
    add_nic("eth0", "::ffff:192.0.2.1", "fe80::1");
    fabric_add_rdma(&fabric, &sysfs);
    add_port("mlx5_0", 1, "4: ACTIVE", "Ethernet");
    add_gid("fe80::1", V2, NULL);
    write_file("gids", 1, "not a GID");
    add_port("mlx5_1", 1, "4: ACTIVE", "InfiniBand");
    fabric_add_rdma(&fabric, &sysfs);
    assert_int_equal(fabric.count, 1);
    expect(0, "", FABRIC_NO_GID, FABRIC_NO_GID);
}

static void a_device_that_is_down_or_has_no_address_still_has_its_port(void **state) {
    (void)state;
    struct fabric_device items[] = {
        {.nic.name = "down"}, {.nic.name = "soft"}, {.nic.name = "vlan"}, {.nic.name = "plain"}};
    struct fabric_devices devices = {.items = items, .count = COUNT_OF(items)};
    add_port("mlx5_0", 1, "1: DOWN", "Ethernet");
    write_file("../../device/net/down/mtu", -1, "1500");
    add_port("mlx5_1", 1, "4: ACTIVE", "Ethernet");
    add_both_versions("fe80::1", "vlan");
    add_port("rxe0", 1, "4: ACTIVE", "Ethernet");
    write_file("../../parent", -1, "soft");
    fabric_find_rdma_ports(&devices, &sysfs);
    assert_string_equal(items[0].rdma.device, "mlx5_0");
    assert_string_equal(items[0].rdma.state, "1: DOWN");
    assert_string_equal(items[1].rdma.device, "rxe0");
    assert_string_equal(items[2].rdma.device, "mlx5_1");
    assert_string_equal(items[3].rdma.device, "");
    assert_false(devices.has_infiniband);
}

static void an_iwarp_port_is_not_a_devices_rdma(void **state) {
    (void)state;
    struct fabric_device device = {.nic.name = "eno1"};
    add_port("irdma0", 1, "4: ACTIVE", "Ethernet");
    write_file("../../node_type", -1, "4: RNIC");
    write_file("../../device/net/eno1/mtu", -1, "1500");
    fabric_find_rdma_ports(&(struct fabric_devices){.items = &device, .count = 1}, &sysfs);
    assert_string_equal(device.rdma.device, "");
}

static void a_devices_counters_include_those_of_its_rdma_port(void **state) {
    (void)state;
    struct fabric_device device = {.nic.name = "eth0", .rdma = {.device = "mlx5_0", .number = 1}};
    add_port("mlx5_0", 1, "4: ACTIVE", "Ethernet");
    write_file("counters/port_xmit_data", -1, "10");
    write_file("hw_counters/out_of_sequence", -1, "3");
    base_format(port, sizeof port, "%s/class/net/eth0/statistics", root);
    write_file("tx_bytes", -1, "2");
    write_file("rx_errors", -1, "4");
    struct fabric_counters counters = fabric_read_counters(&device, &sysfs);
    assert_int_equal(counters.tx_bytes, 42);
    assert_int_equal(counters.rx_bytes, 0);
    assert_int_equal(counters.errors, 7);
    assert_string_equal(fabric_loss_names[1], "out_of_sequence");
    assert_int_equal(counters.losses[1], 3);
}

#define TREE_TEST(name) cmocka_unit_test_setup_teardown(name, make_root, remove_root)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TREE_TEST(each_half_of_a_spark_gets_its_own_device_and_its_v2_gids),
        TREE_TEST(a_gid_is_chosen_by_type_wherever_it_stands),
        TREE_TEST(a_gid_needs_both_the_address_and_the_network_device),
        TREE_TEST(a_network_device_keeps_to_one_rdma_device),
        TREE_TEST(active_infiniband_ports_are_added_until_the_table_is_full),
        TREE_TEST(a_tree_that_is_absent_or_garbled_adds_nothing),
        TREE_TEST(a_device_that_is_down_or_has_no_address_still_has_its_port),
        TREE_TEST(an_iwarp_port_is_not_a_devices_rdma),
        TREE_TEST(a_devices_counters_include_those_of_its_rdma_port),
    };
    return RUN_TESTS(tests, argc, argv);
}
