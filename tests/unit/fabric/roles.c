/* What a device is for: its role, its PCIe link, and whether the settings exclude it. */
#include <arpa/inet.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fabric/device.h"
#include "support/test.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)

#define ASSIGN_ROLES(array)                                                                        \
    fabric_assign_roles(&(struct fabric_devices){.items = (array), .count = COUNT_OF(array)})

TEST(beside_a_fast_device_the_slow_ones_are_for_management) {
    struct fabric_device devices[] = {
        {.nic.speed = 10000},
        {.nic.speed = 10000, .has_default_route = true, .rdma.device = "roce0"},
        {.nic.speed = 25000},
        {.nic = {.speed = 100000, .role = FABRIC_LAST_RESORT}}};
    ASSIGN_ROLES(devices);
    assert_int_equal(devices[0].nic.role, FABRIC_MANAGEMENT);
    assert_int_equal(devices[1].nic.role, FABRIC_DATA);
    assert_int_equal(devices[2].nic.role, FABRIC_DATA);
    assert_int_equal(devices[3].nic.role, FABRIC_LAST_RESORT);
}

TEST(with_no_fast_device_the_default_route_or_the_name_marks_management) {
    struct fabric_device devices[] = {{.nic.speed = 1000},
                                      {.nic.speed = 10000, .has_default_route = true},
                                      {.nic = {.speed = 100000, .role = FABRIC_LAST_RESORT}},
                                      {.nic = {.name = "enP7s7", .speed = 10000}}};
    ASSIGN_ROLES(devices);
    assert_int_equal(devices[0].nic.role, FABRIC_DATA);
    assert_int_equal(devices[1].nic.role, FABRIC_MANAGEMENT);
    assert_int_equal(devices[3].nic.role, FABRIC_MANAGEMENT);
}

TEST(an_unplugged_port_is_the_fabric_and_leaves_a_slow_network_its_data) {
    struct fabric_device devices[] = {{.nic.speed = 10000},
                                      {.nic = {.port = 1, .down = true}},
                                      {.nic = {.speed = 1000}, .has_default_route = true}};
    struct fabric_devices all = {.items = devices, .count = COUNT_OF(devices)};
    fabric_assign_roles(&all);
    assert_true(all.has_fabric);
    assert_int_equal(devices[0].nic.role, FABRIC_DATA);
    assert_int_equal(devices[1].nic.role, FABRIC_DATA);
    assert_int_equal(devices[2].nic.role, FABRIC_MANAGEMENT);

    devices[1].nic.down = false;
    fabric_assign_roles(&all);
    assert_int_equal(devices[0].nic.role, FABRIC_MANAGEMENT);
}

TEST(a_slow_named_port_with_the_default_route_is_no_fabric) {
    struct fabric_device devices[] = {
        {.nic.speed = 10000}, {.nic = {.port = 1, .speed = 1000}, .has_default_route = true}};
    ASSIGN_ROLES(devices);
    assert_int_equal(devices[0].nic.role, FABRIC_DATA);
    assert_int_equal(devices[1].nic.role, FABRIC_MANAGEMENT);
}

TEST(beside_a_real_fabric_a_name_does_not_make_a_slow_port_fast) {
    struct fabric_device devices[] = {
        {.nic = {.port = 1, .speed = 10000}, .has_default_route = true},
        {.nic = {.port = 2, .speed = 10000}},
        {.nic = {.port = 1, .speed = 200000}},
        {.nic = {.port = 2, .down = true}}};
    ASSIGN_ROLES(devices);
    assert_int_equal(devices[0].nic.role, FABRIC_MANAGEMENT);
    assert_int_equal(devices[1].nic.role, FABRIC_MANAGEMENT);
    assert_int_equal(devices[2].nic.role, FABRIC_DATA);
    assert_int_equal(devices[3].nic.role, FABRIC_DATA);
}

static struct fabric_device device_on(const char *name, const char *address, uint32_t speed) {
    struct fabric_device device = {.nic = {.speed = speed, .mtu = 1500, .address_count = 1}};
    base_format(device.nic.name, sizeof device.nic.name, "%s", name);
    assert_int_equal(inet_pton(AF_INET6, address, device.nic.addresses[0].bytes), 1);
    device.nic.addresses[0].prefix = 120;
    return device;
}

/* A node has the first `count` of: a fast card, a slow one, and a second fast one. */
TEST(the_default_route_marks_the_lan_at_any_speed_unless_a_fabric_was_set_up_there) {
    static const struct {
        uint32_t count, mtu;
        bool rdma, slow_has_default;
        const char *slow_address;
        bool is_lan;
    } cases[] = {
        {1, 1500, false, false, "::ffff:10.0.1.1", true},
        {1, 9000, false, false, "::ffff:10.0.1.1", true},
        {1, 1500, true, false, "::ffff:10.0.1.1", true},
        {1, 9000, true, false, "::ffff:10.0.1.1", false},
        {2, 1500, true, false, "::ffff:10.0.1.1", true},
        {2, 1500, true, true, "::ffff:10.0.1.1", false},
        {2, 1500, true, true, "::ffff:10.0.0.2", true},
        {2, 1500, false, true, "::ffff:10.0.1.1", true},
        {3, 9000, true, false, "::ffff:10.0.1.1", true},
        {3, 9000, true, true, "::ffff:10.0.1.1", false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct fabric_device devices[] = {device_on("a", "::ffff:10.0.0.1", 100000),
                                          device_on("b", cases[i].slow_address, 10000),
                                          device_on("c", "::ffff:10.0.2.1", 200000)};
        devices[0].has_default_route = true;
        devices[0].nic.mtu = cases[i].mtu;
        devices[0].rdma.device[0] = cases[i].rdma ? 'r' : '\0';
        devices[1].has_default_route = cases[i].slow_has_default;
        fabric_assign_roles(&(struct fabric_devices){.items = devices, .count = cases[i].count});
        if (devices[0].nic.is_lan != cases[i].is_lan || devices[2].nic.is_lan)
            fail_msg("case %zu", i);
    }
}

TEST(so_does_its_subnet_unless_that_is_link_local) {
    for (int is_local = 0; is_local < 2; is_local++) {
        const char *address = is_local ? "::ffff:169.254.0.1" : "::ffff:10.0.0.1";
        struct fabric_device devices[] = {device_on("a", address, 200000),
                                          device_on("b", address, 10000)};
        devices[1].has_default_route = true;
        ASSIGN_ROLES(devices);
        assert_int_equal(fabric_nic_is_on_fabric(&devices[0].nic), is_local);
    }
}

TEST(two_jumbo_planes_that_each_have_a_default_route_are_both_fabric) {
    struct fabric_device devices[] = {device_on("a", "::ffff:10.0.0.1", 200000),
                                      device_on("b", "::ffff:10.0.1.1", 200000)};
    for (size_t i = 0; i < COUNT_OF(devices); i++) {
        devices[i].has_default_route = true;
        devices[i].nic.mtu = 9000;
        devices[i].rdma.device[0] = 'r';
    }
    ASSIGN_ROLES(devices);
    assert_true(fabric_nic_is_on_fabric(&devices[0].nic));
    assert_true(fabric_nic_is_on_fabric(&devices[1].nic));
}

/* A device with this PCI address, in a sysfs of its own. `speed` and `width` may be NULL. */
static struct fabric_nic on_bus(const char *address, const char *speed, const char *width) {
    const char *const folders[] = {"class", "class/net", "class/net/eth0", address};
    const char *const files[][2] = {{"class/net/eth0/device/current_link_speed", speed},
                                    {"class/net/eth0/device/current_link_width", width}};
    char root[] = "/tmp/braid-bus-XXXXXX";
    char target[PATH_MAX];
    struct fabric_device device = {.nic.name = "eth0"};
    assert_true(mkdtemp(root) && chdir(root) == 0);
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        assert_int_equal(mkdir(folders[i], 0700), 0);
    base_format(target, sizeof target, "../../../%s", address);
    assert_int_equal(symlink(target, "class/net/eth0/device"), 0);
    for (size_t i = 0; i < COUNT_OF(files) && speed; i++) {
        FILE *file = fopen(files[i][0], "we");
        assert_true(file && fputs(files[i][1], file) >= 0 && fclose(file) == 0);
    }
    fabric_add_bus(&device, &(struct fabric_sysfs){.root = root});
    for (size_t i = 0; i < COUNT_OF(files) && speed; i++)
        assert_int_equal(unlink(files[i][0]), 0);
    assert_int_equal(unlink("class/net/eth0/device"), 0);
    for (size_t i = COUNT_OF(folders); i-- > 0;)
        assert_int_equal(rmdir(folders[i]), 0);
    assert_true(chdir("/") == 0 && rmdir(root) == 0);
    return device.nic;
}

TEST(the_functions_of_one_pci_device_share_a_link) {
    struct fabric_nic first = on_bus("0000:01:00.0", "32.0 GT/s PCIe\n", "4\n");
    assert_int_not_equal(first.bus, 0);
    assert_in_range(first.bus_speed, 100000, 128000);
    assert_int_equal(on_bus("0000:01:00.1", NULL, NULL).bus, first.bus);
    assert_int_not_equal(on_bus("0002:01:00.0", NULL, NULL).bus, first.bus);
    assert_int_not_equal(on_bus("0000:02:00.0", NULL, NULL).bus, first.bus);
}

TEST(what_sysfs_does_not_say_of_a_link_is_unknown) {
    assert_int_equal(on_bus("virtio3", "32.0 GT/s PCIe\n", "4\n").bus, 0);
    assert_int_equal(on_bus("0000:01:00.0", "Unknown\n", "255\n").bus_speed, 0);
    assert_int_equal(on_bus("0000:01:00.0", NULL, NULL).bus_speed, 0);
}

/* Applies a setting to a port with two addresses, and a management device. The text has a letter
 * for each thing excluded: the device, its IPv4 and its IPv6 address; in capitals for RDMA. */
static const char *excluded_by(const char *name, const char *value) {
    static char text[16];
    struct fabric fabric = {.count = 2,
                            .nics = {{.name = "enp1", .rdma_name = "roce1", .rdma_port = 1},
                                     {.name = "eno1", .role = FABRIC_MANAGEMENT}}};
    struct fabric_nic *nic = &fabric.nics[0];
    struct fabric_address *v4 = &nic->addresses[nic->address_count++];
    struct fabric_address *v6 = &nic->addresses[nic->address_count++];
    assert_true(inet_pton(AF_INET6, "::ffff:10.1.2.3", v4->bytes) &&
                inet_pton(AF_INET6, "fe80::1", v6->bytes));
    v4->gid_index = 3;
    v6->gid_index = 1;
    assert_int_equal(setenv(name, value, true), 0);
    result outcome = fabric_apply_settings(&fabric);
    assert_int_equal(unsetenv(name), 0);
    base_format(text, sizeof text, "%.*s%.*s%.*s%.*s%.*s%.*s%s", nic->excluded_tcp, "d",
                v4->excluded_tcp, "a", v6->excluded_tcp, "b", nic->excluded_rdma, "D",
                v4->excluded_rdma, "A", v6->excluded_rdma, "B", fabric.count == 2 ? "" : "dropped");
    return outcome == OK ? text : "refused";
}

TEST(each_setting_marks_what_it_leaves_out_and_nothing_else) {
    static const char *const cases[][3] = {
        {"NCCL_SOCKET_IFNAME", "enp", ""},         {"NCCL_SOCKET_IFNAME", "eno1", "d"},
        {"NCCL_SOCKET_FAMILY", "AF_INET", "b"},    {"NCCL_SOCKET_FAMILY", "AF_INET6", "a"},
        {"NCCL_IB_HCA", "=roce1:1", ""},           {"NCCL_IB_HCA", "roce1:2", "D"},
        {"NCCL_IB_GID_INDEX", "3", "B"},           {"NCCL_IB_GID_INDEX", "5", "AB"},
        {"NCCL_IB_ADDR_FAMILY", "AF_INET6", "A"},  {"NCCL_IB_ADDR_RANGE", "10.1.0.0/16", "B"},
        {"NCCL_IB_ADDR_RANGE", "fe80::/10", "A"},  {"NCCL_IB_ADDR_RANGE", "10.2.0.0/16", "AB"},
        {"NCCL_IB_ADDR_RANGE", "10.1.0.0/33", ""}, {"NCCL_IB_ADDR_RANGE", "10.1.0.0", ""},
        {"BRAID_MANAGEMENT", "control", ""},       {"BRAID_MANAGEMENT", "off", "dropped"},
        {"BRAID_MANAGEMENT", "never", "refused"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const char *excluded = excluded_by(cases[i][0], cases[i][1]);
        if (strcmp(excluded, cases[i][2]) != 0)
            fail_msg("%s=%s gave '%s'", cases[i][0], cases[i][1], excluded);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(beside_a_fast_device_the_slow_ones_are_for_management),
        cmocka_unit_test(with_no_fast_device_the_default_route_or_the_name_marks_management),
        cmocka_unit_test(an_unplugged_port_is_the_fabric_and_leaves_a_slow_network_its_data),
        cmocka_unit_test(a_slow_named_port_with_the_default_route_is_no_fabric),
        cmocka_unit_test(beside_a_real_fabric_a_name_does_not_make_a_slow_port_fast),
        cmocka_unit_test(
            the_default_route_marks_the_lan_at_any_speed_unless_a_fabric_was_set_up_there),
        cmocka_unit_test(two_jumbo_planes_that_each_have_a_default_route_are_both_fabric),
        cmocka_unit_test(so_does_its_subnet_unless_that_is_link_local),
        cmocka_unit_test(the_functions_of_one_pci_device_share_a_link),
        cmocka_unit_test(what_sysfs_does_not_say_of_a_link_is_unknown),
        cmocka_unit_test(each_setting_marks_what_it_leaves_out_and_nothing_else),
    };
    return RUN_TESTS(tests, argc, argv);
}
