/* Requests to the kernel's routing netlink. A socket acts on the network namespace in which it was
 * opened. Each request waits for its answer, and on failure returns false and sets errno. */
#pragma once

#include "util/schema.h"
#include "util/subnet.h"

struct netlink;

struct netlink_device {
    const char *kind, *name;
    int index; /* or 0 to let the kernel choose */
    uint32_t mtu;
    bool is_switch; /* a bridge that keeps LLDP to itself, as a cable does not */
};

struct netlink_state {
    uint32_t mtu;
    bool up, running;
    uint64_t tx_bytes, rx_bytes, tx_packets, rx_packets;
};

/* The kernel's lists. A text that does not apply is "". */

/* Addresses and routes keep the kernel's own `message`, in base64, for netlink_replay. Those from
 * a server are `leased`. Those `of_note` bear on a plan: IPv4, and IPv6's default routes. */

SCHEMA(netlink_address, TEXT(address), TEXT(message), FLAG(leased), FLAG(of_note));
SCHEMA(netlink_route,
    TEXT(to), TEXT(via), TEXT(source), TEXT(device), NUMBER(table), NUMBER(protocol),
    NUMBER(metric), TEXT(message), FLAG(leased), FLAG(of_note));

SCHEMA_LIST(netlink_addresses, netlink_address);
SCHEMA_LIST(netlink_routes, netlink_route);

static inline const char *netlink_mac_text(const uint8_t mac[6]) {
    return cli_format("%02x:%02x:%02x:%02x:%02x:%02x", mac[0], mac[1], mac[2], mac[3], mac[4],
                      mac[5]);
}

/* Opens libmnl, before netlink_open. Returns NULL, or what went wrong. */
const char *netlink_load(void);
struct netlink *netlink_open(void);
void netlink_close(struct netlink *netlink);

/* A bridge or an ifb. */
bool netlink_add(struct netlink *netlink, struct netlink_device device);
bool netlink_add_veth(struct netlink *netlink, struct netlink_device device,
                      struct netlink_device peer, int peer_namespace);
/* `bridge` is 0 for none. */
bool netlink_set(struct netlink *netlink, int index, bool up, int bridge);
bool netlink_set_mtu(struct netlink *netlink, int index, uint32_t mtu);
/* Whether the device cuts what it sends into packets, or passes on TCP's 64 KiB at a time. */
bool netlink_send_singly(struct netlink *netlink, int index, bool singly);
bool netlink_query(struct netlink *netlink, int index, struct netlink_state *state);
bool netlink_add_address(struct netlink *netlink, int index, struct subnet address);
/* A static IPv4 route in the main table. Its `source` may be "". */
bool netlink_add_route(struct netlink *netlink, int index, const struct netlink_route *route);
/* Removes an address or a route by the `message` that was listed `age` seconds ago, or adds it for
 * what is left of its lifetime: ETIME if that is nothing. `index` is its device's today. */
bool netlink_replay(struct netlink *netlink, int index, const char *message, int64_t age, bool add);

/* Limits what a device sends, in bits a second. */
bool netlink_limit(struct netlink *netlink, int index, uint64_t rate);
/* From now on the device drops that share of what it receives, at random. */
bool netlink_lose(struct netlink *netlink, int index, double share);
/* Leads what a device receives through one ifb, and what it sends through another. */
bool netlink_divert(struct netlink *netlink, int index, int receiving, int sending);
