/* What a node reports of its system, its devices and its routes. Any user can read all of it. */
#pragma once

#include "util/netlink.h"

SCHEMA(inventory_gid, NUMBER(index), TEXT(gid), FLAG(v2));

SCHEMA(inventory_device,
    TEXT(name),
    TEXT(mac),              /* "" unless it is Ethernet */
    TEXT(kind),             /* "veth", "bond" and so on; "" for hardware */
    TEXT(master),           /* its bond or bridge, or "" */
    TEXT(parent, OPTIONAL), /* what a VLAN is on */
    NUMBER(index), NUMBER(mtu), FLAG(up), FLAG(carrier),
    TEXTS(addresses), TEXTS(leased), /* such as "10.0.0.1/24"; the second is a part of the first */
    TEXTS(addresses6),               /* with no prefix */

    TEXT(driver, OPTIONAL), /* if it is Ethernet */
    TEXT(firmware, WITH(driver)), TEXT(port_name, WITH(driver)), TEXT(pci, WITH(driver)),
    NUMBER(speed, WITH(driver)), /* Mbit/s, or 0 */
    FLAG(wireless, WITH(driver)),

    TEXT(rdma, OPTIONAL), TEXT(rdma_state, WITH(rdma)), ARRAY(inventory_gid, gids, WITH(rdma)),

    FLAG(is_half, OPTIONAL),     /* of a fabric port. Only a half has the rest */
    NUMBER(port, WITH(is_half)), /* -1 if the device names none */
    NUMBER(half, WITH(is_half)),
    TEXT(reached_at, OPTIONAL), /* this login's address, if it came in by the device */
    NUMBER(current_link_width, WITH(is_half)), NUMBER(max_link_width, WITH(is_half)), /* lanes */
    NUMBER(current_link_speed, WITH(is_half)), NUMBER(max_link_speed, WITH(is_half)), /* GT/s */
    NUMBER(pcie_errors, WITH(is_half)), NUMBER(pcie_corrected, WITH(is_half)),
    NUMBER(celsius, OPTIONAL), NUMBER(celsius_limit, OPTIONAL),
    NUMBER(arp_ignore, WITH(is_half)), NUMBER(forwarding, WITH(is_half)));
SCHEMA_LIST(inventory_devices, inventory_device);

static const struct schema inventory_route_schema =
    SCHEMA_OF(netlink_route, TEXT(to), TEXT(via), TEXT(source), TEXT(device), NUMBER(metric),
              NUMBER(table), NUMBER(protocol));

/* A text that is unknown is "". */
SCHEMA(inventory,
    TEXT(hostname), TEXT(kernel), TEXT(os), TEXT(product), TEXT(gpu_driver),
    TEXT(identity),   /* the same for two names of one machine */
    TEXT(management), /* the address by which other nodes can best log in */
    NUMBER(ssh_port), FLAG(container), TEXTS(rdma_devices), STRUCT(inventory_devices, devices),
    FIELD(struct netlink_routes, routes, SCHEMA_ARRAY(&inventory_route_schema)),
    /* Why no route could be listed. */
    TEXT(routes_trouble, OPTIONAL));

/* `address` has no prefix, and may be of either family. */
static inline bool inventory_has_address(const struct inventory_device *device,
                                         const char *address) {
    ARRAY_EACH (own, device->addresses)
        if (cli_starts_with(*own, cli_format("%s/", address)))
            return true;
    return ARRAY_FIND(device->addresses6, address);
}
