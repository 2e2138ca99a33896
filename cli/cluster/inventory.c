#include "cluster/inventory.h"

static const struct schema gid_schema = SCHEMA_STRUCT(
    inventory_gid, SCHEMA_FIELD(inventory_gid, index, &number_schema),
    SCHEMA_FIELD(inventory_gid, gid, &text_schema), SCHEMA_FIELD(inventory_gid, v2, &flag_schema));

#define DEVICE(...) SCHEMA_FIELD(inventory_device, __VA_ARGS__)
#define ETHERNET(member, schema) DEVICE(member, schema, .only_with = "driver")
#define HALF(member) DEVICE(member, &number_schema, .only_with = "is_half")

static const struct schema device_schema = SCHEMA_STRUCT(
    inventory_device, DEVICE(name, &text_schema), DEVICE(mac, &text_schema),
    DEVICE(kind, &text_schema), DEVICE(master, &text_schema),
    DEVICE(parent, &text_schema, SCHEMA_OPTIONAL), DEVICE(index, &number_schema),
    DEVICE(mtu, &number_schema), DEVICE(up, &flag_schema), DEVICE(carrier, &flag_schema),
    DEVICE(addresses, &texts_schema), DEVICE(leased, &texts_schema),
    DEVICE(addresses6, &texts_schema), DEVICE(driver, &text_schema, SCHEMA_OPTIONAL),
    ETHERNET(firmware, &text_schema), ETHERNET(port_name, &text_schema),
    ETHERNET(pci, &text_schema), ETHERNET(speed, &number_schema), ETHERNET(wireless, &flag_schema),
    DEVICE(rdma, &text_schema, SCHEMA_OPTIONAL),
    DEVICE(rdma_state, &text_schema, .only_with = "rdma"),
    DEVICE(gids, SCHEMA_ARRAY(&gid_schema), .only_with = "rdma"),
    DEVICE(is_half, &flag_schema, SCHEMA_OPTIONAL), HALF(port), HALF(half),
    DEVICE(reached_at, &text_schema, SCHEMA_OPTIONAL), HALF(current_link_width),
    HALF(max_link_width), HALF(current_link_speed), HALF(max_link_speed), HALF(pcie_errors),
    HALF(pcie_corrected), DEVICE(celsius, &number_schema, SCHEMA_OPTIONAL),
    DEVICE(celsius_limit, &number_schema, SCHEMA_OPTIONAL), HALF(arp_ignore), HALF(forwarding));

#define ROUTE(...) SCHEMA_FIELD(netlink_route, __VA_ARGS__)

static const struct schema route_schema = SCHEMA_STRUCT(
    netlink_route, ROUTE(to, &text_schema), ROUTE(via, &text_schema), ROUTE(source, &text_schema),
    ROUTE(device, &text_schema), ROUTE(metric, &number_schema), ROUTE(table, &number_schema),
    ROUTE(protocol, &number_schema));

const struct schema inventory_devices_schema = {
    .kind = SCHEMA_KIND_ARRAY, .size = sizeof(struct inventory_devices), .item = &device_schema};

#define NODE(...) SCHEMA_FIELD(inventory, __VA_ARGS__)

const struct schema inventory_schema = SCHEMA_STRUCT(
    inventory, NODE(hostname, &text_schema), NODE(kernel, &text_schema), NODE(os, &text_schema),
    NODE(product, &text_schema), NODE(gpu_driver, &text_schema), NODE(identity, &text_schema),
    NODE(management, &text_schema), NODE(session, &text_schema), NODE(ssh_port, &number_schema),
    NODE(container, &flag_schema), NODE(rdma_devices, &texts_schema),
    NODE(devices, &inventory_devices_schema), NODE(routes, SCHEMA_ARRAY(&route_schema)),
    NODE(routes_trouble, &text_schema, SCHEMA_OPTIONAL));

bool inventory_has_address(const struct inventory_device *device, const char *address) {
    ARRAY_EACH (own, device->addresses)
        if (cli_starts_with(*own, cli_format("%s/", address)))
            return true;
    return ARRAY_FIND(device->addresses6, address);
}
