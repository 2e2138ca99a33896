/* What a node reports of its system, its devices and its routes. Any user can read all of it. */
#pragma once

#include "util/netlink.h"
#include "util/schema.h"

struct inventory_gid {
    int64_t index;
    const char *gid;
    bool v2;
};

struct inventory_device {
    const char *name;
    const char *mac;    /* "" unless it is Ethernet */
    const char *kind;   /* "veth", "bond" and so on; "" for hardware */
    const char *master; /* its bond or bridge, or "" */
    const char *parent; /* what a VLAN is on, or NULL */
    int64_t index, mtu;
    bool up, carrier;
    struct texts addresses, leased; /* such as "10.0.0.1/24"; the second is a part of the first */
    struct texts addresses6;        /* with no prefix */

    const char *driver; /* NULL, like the rest of this group, unless it is Ethernet */
    const char *firmware, *port_name, *pci;
    int64_t speed; /* Mbit/s, or 0 */
    bool wireless;

    const char *rdma; /* NULL, like the rest of this group, if it has no RDMA device */
    const char *rdma_state;
    struct ARRAY_OF(struct inventory_gid) gids;

    bool is_half;           /* of a fabric port. Only a half has the rest */
    int64_t port, half;     /* the port is -1 if the device names none */
    const char *reached_at; /* this login's address, if it came in by the device; or NULL */
    int64_t current_link_width, max_link_width; /* PCIe lanes */
    int64_t current_link_speed, max_link_speed; /* GT/s */
    int64_t pcie_errors, pcie_corrected, celsius, celsius_limit;
    int64_t arp_ignore, forwarding;
};

struct inventory_devices ARRAY_OF(struct inventory_device);

/* A text that is unknown is "". */
struct inventory {
    const char *hostname, *kernel, *os, *product, *gpu_driver;
    const char *identity;   /* the same for two names of one machine */
    const char *management; /* the address by which other nodes can best log in */
    const char *session;    /* the address at which this login came in */
    int64_t ssh_port;
    bool container;
    struct texts rdma_devices;
    struct inventory_devices devices;
    struct netlink_routes routes;
    const char *routes_trouble; /* why none could be listed, or NULL */
};

extern const struct schema inventory_schema, inventory_devices_schema;

/* `address` has no prefix, and may be of either family. */
bool inventory_has_address(const struct inventory_device *device, const char *address);
