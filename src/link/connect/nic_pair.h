/* The NIC pairs by which two processes might reach each other. */
#pragma once

#include "link/connect/peer_info.h"

enum { LINK_NIC_PAIRS_MAX = 128, LINK_NO_NIC = 0xff };

/* A device and one of its addresses at each end, as indexes into the two ends' fabrics. The
 * dialling end is first. With no device there the kernel routes; with none at all it is the
 * loopback. */
struct link_nic_pair {
    uint8_t nics[2], addresses[2];
};

struct link_nic_pairs {
    uint32_t count;
    struct link_nic_pair items[LINK_NIC_PAIRS_MAX];
};

/* Pairs of devices that have a subnet in common, link-local ones included. */
void link_nic_pairs_direct(const struct link_peer_info *const infos[2],
                           struct link_nic_pairs *nic_pairs);
/* Pairs of devices for data that have none, and that a router may join. */
void link_nic_pairs_routable(const struct link_peer_info *const infos[2],
                             struct link_nic_pairs *nic_pairs);
/* The two devices of a direct NIC pair, by all the addresses that they have now in one subnet. */
void link_nic_pairs_of_devices(const struct link_peer_info *const infos[2],
                               struct link_nic_pair own, bool with_routed,
                               struct link_nic_pairs *nic_pairs);
/* The peer's other addresses, for when none of those answers. */
void link_nic_pairs_indirect(const struct link_peer_info *const infos[2],
                             struct link_nic_pairs *nic_pairs);

bool link_nic_pairs_have(const struct link_nic_pairs *nic_pairs, struct link_nic_pair nic_pair);
/* Unless the list has it, or is full. */
void link_nic_pairs_add(struct link_nic_pairs *nic_pairs, struct link_nic_pair nic_pair);
/* Whether it names a device at each end. */
bool link_nic_pair_is_direct(struct link_nic_pair nic_pair);
/* Whether it does, and their addresses lie in different subnets. */
bool link_nic_pair_is_routed(const struct link_peer_info *const infos[2],
                             struct link_nic_pair nic_pair);
/* Whether it runs from the fabric to the fabric. A default route that only leads to the other end,
 * as when a node has its neighbour's internet, marks no LAN. */
bool link_nic_pair_is_on_fabric(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair);
/* For a direct one. On the fabric it is for data; elsewhere it has its worse device's role. */
enum fabric_role link_nic_pair_role(const struct link_peer_info *const infos[2],
                                    struct link_nic_pair nic_pair);
const struct fabric_nic *link_nic_pair_nic(const struct link_peer_info *const infos[2],
                                           struct link_nic_pair nic_pair, int end);
const struct fabric_address *link_nic_pair_address(const struct link_peer_info *const infos[2],
                                                   struct link_nic_pair nic_pair, int end);
/* Adds the NIC pairs that a TCP probe cannot prove, and RDMA may take: between InfiniBand ports,
 * and from a port to itself for processes that have it in common. */
void link_nic_pairs_add_unproved(const struct link_peer_info *const infos[2],
                                 struct link_nic_pairs *nic_pairs);
/* Where the end `own` dials the other. */
struct bootstrap_place link_nic_pair_place(const struct link_peer_info *const infos[2],
                                           struct link_nic_pair nic_pair, int own);
/* Such as "NET/IB rocep1s0f0 to rocep1s0f1", as the end `own` sees it. */
void link_nic_pair_name(const struct link_peer_info *const infos[2], struct link_nic_pair nic_pair,
                        bool rdma, int own, char *name, size_t size);

void link_nic_pair_encode(struct link_nic_pair nic_pair, struct writer *writer);
/* Fails the reader if the NIC pair is not one between these two ends. */
struct link_nic_pair link_nic_pair_decode(const struct link_peer_info *const infos[2],
                                          struct reader *reader);
