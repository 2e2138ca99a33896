/* This node's network devices: their addresses, and the RDMA port and GID behind each.
 * Plain data, which any thread may scan, copy or send to a peer. */
#pragma once

#include <sys/socket.h>

#include "base/base.h"

enum {
    FABRIC_NICS_MAX = 16,
    FABRIC_ADDRESSES_MAX = 4, /* for each device */
    FABRIC_NAME_MAX = 16,
    FABRIC_RDMA_NAME_MAX = 64,
    FABRIC_ADDRESS_TEXT_MAX = 48,
    FABRIC_NO_GID = -1,
};

struct fabric_address {
    uint8_t bytes[16];                /* IPv4 is held as ::ffff:a.b.c.d, which is also its GID */
    uint8_t prefix;                   /* in bits of those 16 bytes */
    int16_t gid_index;                /* of its RoCE v2 GID, or FABRIC_NO_GID */
    bool excluded_tcp, excluded_rdma; /* NCCL's settings would have another address used */
    bool is_gone;                     /* its device had it at an earlier scan */
};

/* In order of preference. */
enum fabric_role {
    FABRIC_DATA,       /* meant for collectives */
    FABRIC_MANAGEMENT, /* wired, but there for logging in */
    FABRIC_LAST_RESORT /* Wi-Fi, tunnels and container bridges */
};

struct fabric_nic {
    char name[FABRIC_NAME_MAX]; /* empty for an InfiniBand port */
    uint32_t index, mtu;
    uint32_t speed;          /* Mbit/s, or 0 if unknown */
    uint32_t bus, bus_speed; /* its PCIe link, which other devices may share; 0 if unknown */
    uint8_t port;            /* on its card, from 1, and so the same for two halves; 0 if unknown */
    uint8_t mac[6];
    enum fabric_role role;
    bool is_lan; /* others may be on its network, whatever its role */
    /* A cluster's port that is on the LAN only by its default route has that route's router here.
     * A peer may show that address to be its own. */
    bool has_router;
    struct fabric_address router;
    bool has_twin;                   /* its port has another half, listed or not */
    char twin[FABRIC_NAME_MAX];      /* that half; not sent to peers */
    bool wireless, joins_containers; /* not sent to peers */
    bool down; /* for whoever watches its carrier; fabric_scan lists none that is */
    /* NCCL's settings leave it out. Unless that is a ban, a device on the fabric is still used for
     * a peer that has no other cable. */
    bool excluded_tcp, excluded_rdma;
    uint32_t address_count;
    struct fabric_address addresses[FABRIC_ADDRESSES_MAX];
    char rdma_name[FABRIC_RDMA_NAME_MAX]; /* empty where there is no usable RDMA port */
    uint8_t rdma_port;
    bool has_roce_v1; /* a GID for fabric_mac_address, at this index: */
    uint8_t roce_v1_index;
    bool infiniband; /* then its one address is the port's GID, and no IP address */
};

struct fabric {
    uint32_t count;
    struct fabric_nic nics[FABRIC_NICS_MAX];
    bool is_isolated;         /* it is a container's own network, with none of the host's devices */
    bool bans_tcp, bans_rdma; /* that list of devices names those not to use */
};

/* Lists the devices that have carrier and an address, loopback aside, the best first. The settings
 * apply. fabric/device.h lists the others too. */
result fabric_scan(struct fabric *fabric);
/* The same, and after them the wired devices that lack only carrier, which may be back in a moment.
 */
result fabric_scan_all(struct fabric *fabric);
/* Brings the list up to date from a later scan. No device or address leaves its place: a new
 * address takes the place of one that has gone, and all else that is new goes at the end. */
void fabric_update(struct fabric *fabric, const struct fabric *fresh);
/* Whether every place of `earlier` is also in `later`, as after fabric_update. */
bool fabric_extends(const struct fabric *later, const struct fabric *earlier);
/* The same device in another list; or NULL. */
const struct fabric_nic *fabric_find_nic(const struct fabric *fabric, const struct fabric_nic *nic);
/* The step of fabric_scan that marks what the settings exclude, and drops what they forbid. */
result fabric_apply_settings(struct fabric *fabric);
/* Whether a list in the syntax of NCCL_SOCKET_IFNAME or NCCL_IB_HCA, which may be NULL, names the
 * devices not to use; and whether it allows a device. */
bool fabric_list_bans(const char *list);
bool fabric_list_allows(const char *list, const char *name, unsigned port);

/* A socket that turns readable when a device, an address or an IPv4 route comes or goes; -1 where
 * there can be none. */
int fabric_watch_open(void);
/* Empties it, and returns whether it held anything. */
bool fabric_watch_drain(int watch);
/* Makes a network ioctl. Returns the errno value, or 0. */
int fabric_ioctl(unsigned long request, void *argument);
/* Whether its network is private to the cluster, so that data may cross it in the clear. */
bool fabric_nic_is_on_fabric(const struct fabric_nic *nic);
/* Whether its router is `far`, a device of the other node, or that one's twin. */
bool fabric_nic_has_router_at(const struct fabric_nic *nic, const struct fabric *other,
                              const struct fabric_nic *far);
bool fabric_nic_has_carrier(const struct fabric_nic *nic);
/* Where ARP has told `nic` to send for an IPv4 address. With Linux's defaults, any device of a host
 * may answer for the addresses of the others. */
bool fabric_neighbour_mac(const struct fabric_nic *nic, const struct fabric_address *address,
                          uint8_t mac[6]);
/* Whether `nic` has asked ARP for it at all. */
bool fabric_has_asked_for(const struct fabric_nic *nic, const struct fabric_address *address);
/* Whether the device is left with those defaults. */
bool fabric_nic_answers_for_others(const struct fabric_nic *nic);
/* The router by which the kernel sends from that address of `nic` to `to`. False if there is none.
 */
bool fabric_find_router(const struct fabric_nic *nic, const struct fabric_address *from,
                        const struct fabric_address *to, struct fabric_address *router);
/* Whether it would take that device even for a socket that is not tied to it. */
bool fabric_routes_by(const struct fabric_nic *nic, const struct fabric_address *from,
                      const struct fabric_address *to);
/* Whether it would send to that IPv4 address by another device: now, or by a route with no router
 * that waits in the main table. */
bool fabric_may_route_elsewhere(const struct fabric_nic *nic, const struct fabric_address *from,
                                const struct fabric_address *to);
bool fabric_nic_has_address(const struct fabric_nic *nic, const struct fabric_address *address);
bool fabric_has_address(const struct fabric *fabric, const struct fabric_address *address);
/* Whether two devices of one node are the same, or the halves of one port. */
bool fabric_share_a_port(const struct fabric_nic *a, const struct fabric_nic *b);
/* The link-local address that spells out the device's MAC, with its RoCE v1 GID if it has one. A
 * RoCE device has it even where IPv6 is off, and RoCE v1 reaches it with no ARP. */
struct fabric_address fabric_mac_address(const struct fabric_nic *nic);
/* Whether `address` lies in one of the device's subnets. */
bool fabric_nic_has_on_link(const struct fabric_nic *nic, const struct fabric_address *address);
/* Whether several devices lie in the subnet of `address`, so that routing cannot pick one. */
bool fabric_is_ambiguous(const struct fabric *fabric, const struct fabric_address *address);

void fabric_encode(const struct fabric *fabric, struct writer *writer);
void fabric_decode(struct reader *reader, struct fabric *fabric);

extern const struct fabric_address fabric_loopback;
bool fabric_address_is_v4(const struct fabric_address *address);
bool fabric_address_is_loopback(const struct fabric_address *address);
/* Whether the address is IPv6 link-local, and so means nothing without a device. */
bool fabric_address_is_scoped(const struct fabric_address *address);
/* Whether `other` lies in the subnet of `own`. */
bool fabric_address_on_link(const struct fabric_address *own, const struct fabric_address *other);
socklen_t fabric_address_to_socket(const struct fabric_address *address, uint16_t port,
                                   uint32_t scope, struct sockaddr_storage *socket);
bool fabric_address_from_socket(const struct sockaddr *socket, struct fabric_address *address);
const char *fabric_address_text(const struct fabric_address *address,
                                char text[FABRIC_ADDRESS_TEXT_MAX]);

/* Random, and the same for all processes under one running kernel, in containers too. */
bool fabric_read_boot_id(char *text, size_t size);
/* Equal for processes whose loopback devices and abstract sockets are the same ones. */
uint64_t fabric_namespace(void);
