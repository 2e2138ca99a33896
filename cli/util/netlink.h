/* Requests to the kernel's routing netlink. A socket acts on the network namespace in which it was
 * opened. Each request waits for its answer, and on failure returns false and sets errno. IPv4
 * addresses are in host order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct netlink;

struct netlink_device {
    const char *kind, *name;
    int index; /* or 0 to let the kernel choose */
    uint32_t mtu;
    bool is_switch; /* a bridge that keeps LLDP to itself, as a cable does not */
};

struct netlink_route {
    uint32_t to, via, source, metric; /* `source` may be 0 */
    uint8_t prefix;
    int index;
};

/* An address or a route as the kernel listed it `age` seconds ago, and its device's index today. */
struct netlink_entry {
    const void *message;
    size_t size;
    uint32_t age;
    int index;
};

struct netlink_state {
    uint32_t mtu;
    bool up, running;
    uint64_t tx_bytes, rx_bytes, tx_packets, rx_packets;
};

/* Comes first. Says why if it fails. */
bool netlink_load(void);
struct netlink *netlink_open(void);

/* A bridge or an ifb. */
bool netlink_add(struct netlink *netlink, struct netlink_device device);
bool netlink_add_veth(struct netlink *netlink, struct netlink_device device,
                      struct netlink_device peer, int peer_namespace);
/* `bridge` is 0 for none. */
bool netlink_set(struct netlink *netlink, int index, bool up, int bridge);
bool netlink_set_mtu(struct netlink *netlink, int index, uint32_t mtu);
bool netlink_query(struct netlink *netlink, int index, struct netlink_state *state);
bool netlink_add_address(struct netlink *netlink, int index, uint32_t address, uint8_t prefix);
bool netlink_add_route(struct netlink *netlink, struct netlink_route route);
/* Removes it, or adds it for what is left of its lifetime: ETIME if that is nothing. */
bool netlink_replay(struct netlink *netlink, struct netlink_entry entry, bool add);
bool netlink_add_default_route(struct netlink *netlink, int index, uint32_t gateway,
                               uint32_t metric);

/* Limits what a device sends, in bits a second. */
bool netlink_limit(struct netlink *netlink, int index, uint64_t rate);
/* Leads what a device receives through one ifb, and what it sends through another. */
bool netlink_divert(struct netlink *netlink, int index, int receiving, int sending);
