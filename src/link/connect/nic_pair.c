#include "link/connect/nic_pair.h"

static const struct link_nic_pair loopback = {{LINK_NO_NIC, LINK_NO_NIC}, {0, 0}};

const struct fabric_nic *link_nic_pair_nic(const struct link_peer_info *const infos[2],
                                           struct link_nic_pair nic_pair, int end) {
    return nic_pair.nics[end] == LINK_NO_NIC ? NULL : &infos[end]->fabric.nics[nic_pair.nics[end]];
}

const struct fabric_address *link_nic_pair_address(const struct link_peer_info *const infos[2],
                                                   struct link_nic_pair nic_pair, int end) {
    return &link_nic_pair_nic(infos, nic_pair, end)->addresses[nic_pair.addresses[end]];
}

void link_nic_pairs_add(struct link_nic_pairs *nic_pairs, struct link_nic_pair nic_pair) {
    if (nic_pairs->count < LINK_NIC_PAIRS_MAX && !link_nic_pairs_have(nic_pairs, nic_pair))
        nic_pairs->items[nic_pairs->count++] = nic_pair;
}

/* Adds at most one NIC pair of each address family. */
static void add_between(const struct link_peer_info *const infos[2], uint8_t own, uint8_t peer,
                        struct link_nic_pairs *nic_pairs) {
    const struct fabric_nic *a = &infos[0]->fabric.nics[own];
    const struct fabric_nic *b = &infos[1]->fabric.nics[peer];
    bool found[2] = {false, false};
    for (uint8_t i = 0; i < a->address_count; i++) {
        for (uint8_t j = 0; j < b->address_count; j++) {
            bool v4 = fabric_address_is_v4(&a->addresses[i]);
            if (!found[v4] && !a->addresses[i].is_gone && !b->addresses[j].is_gone &&
                fabric_address_on_link(&a->addresses[i], &b->addresses[j])) {
                link_nic_pairs_add(nic_pairs, (struct link_nic_pair){{own, peer}, {i, j}});
                found[v4] = true;
            }
        }
    }
}

static void add_all_between(const struct link_peer_info *const infos[2], bool infiniband,
                            struct link_nic_pairs *nic_pairs) {
    for (uint8_t own = 0; own < infos[0]->fabric.count; own++)
        for (uint8_t peer = 0; peer < infos[1]->fabric.count; peer++)
            if (infos[0]->fabric.nics[own].infiniband == infiniband &&
                infos[1]->fabric.nics[peer].infiniband == infiniband)
                add_between(infos, own, peer, nic_pairs);
}

void link_nic_pairs_direct(const struct link_peer_info *const infos[2],
                           struct link_nic_pairs *nic_pairs) {
    nic_pairs->count = 0;
    if (infos[0]->namespace == infos[1]->namespace)
        link_nic_pairs_add(nic_pairs, loopback);
    else
        add_all_between(infos, false, nic_pairs);
}

static bool may_be_routed(const struct fabric_address *from, const struct fabric_address *to) {
    return fabric_address_is_v4(from) == fabric_address_is_v4(to) &&
           !fabric_address_is_scoped(from) && !fabric_address_is_scoped(to) &&
           !fabric_address_on_link(from, to);
}

static void add_routable(const struct link_peer_info *const infos[2], uint8_t own, uint8_t peer,
                         struct link_nic_pairs *nic_pairs) {
    const struct fabric_nic *a = &infos[0]->fabric.nics[own];
    const struct fabric_nic *b = &infos[1]->fabric.nics[peer];
    if (a->role != FABRIC_DATA || b->role != FABRIC_DATA || a->infiniband || b->infiniband)
        return;
    for (uint8_t i = 0; i < a->address_count; i++) {
        for (uint8_t j = 0; j < b->address_count; j++) {
            const struct fabric_address *from = &a->addresses[i];
            const struct fabric_address *to = &b->addresses[j];
            if (!from->is_gone && !to->is_gone && may_be_routed(from, to))
                link_nic_pairs_add(nic_pairs, (struct link_nic_pair){{own, peer}, {i, j}});
        }
    }
}

void link_nic_pairs_routable(const struct link_peer_info *const infos[2],
                             struct link_nic_pairs *nic_pairs) {
    nic_pairs->count = 0;
    if (infos[0]->namespace == infos[1]->namespace)
        return;
    for (uint8_t own = 0; own < infos[0]->fabric.count; own++)
        for (uint8_t peer = 0; peer < infos[1]->fabric.count; peer++)
            add_routable(infos, own, peer, nic_pairs);
}

void link_nic_pairs_of_devices(const struct link_peer_info *const infos[2],
                               struct link_nic_pair own, bool with_routed,
                               struct link_nic_pairs *nic_pairs) {
    const struct fabric_nic *a = link_nic_pair_nic(infos, own, 0);
    const struct fabric_nic *b = link_nic_pair_nic(infos, own, 1);
    nic_pairs->count = 0;
    for (uint8_t i = 0; i < a->address_count; i++) {
        for (uint8_t j = 0; j < b->address_count; j++) {
            const struct fabric_address *from = &a->addresses[i];
            const struct fabric_address *to = &b->addresses[j];
            if (!from->is_gone && !to->is_gone &&
                (fabric_address_on_link(from, to) || (with_routed && may_be_routed(from, to))))
                link_nic_pairs_add(nic_pairs,
                                   (struct link_nic_pair){{own.nics[0], own.nics[1]}, {i, j}});
        }
    }
}

void link_nic_pairs_indirect(const struct link_peer_info *const infos[2],
                             struct link_nic_pairs *nic_pairs) {
    nic_pairs->count = 0;
    for (uint8_t peer = 0; peer < infos[1]->fabric.count; peer++) {
        const struct fabric_nic *nic = &infos[1]->fabric.nics[peer];
        for (uint8_t j = 0; j < nic->address_count && !nic->infiniband; j++)
            if (!fabric_address_is_scoped(&nic->addresses[j]) &&
                infos[0]->namespace != infos[1]->namespace)
                link_nic_pairs_add(nic_pairs, (struct link_nic_pair){{LINK_NO_NIC, peer}, {0, j}});
    }
}

bool link_nic_pairs_have(const struct link_nic_pairs *nic_pairs, struct link_nic_pair nic_pair) {
    for (uint32_t i = 0; i < nic_pairs->count; i++)
        if (memcmp(&nic_pairs->items[i], &nic_pair, sizeof nic_pair) == 0)
            return true;
    return false;
}

bool link_nic_pair_is_direct(struct link_nic_pair nic_pair) {
    return nic_pair.nics[0] != LINK_NO_NIC;
}

bool link_nic_pair_is_routed(const struct link_peer_info *const infos[2],
                             struct link_nic_pair nic_pair) {
    return link_nic_pair_is_direct(nic_pair) &&
           !fabric_address_on_link(link_nic_pair_address(infos, nic_pair, 0),
                                   link_nic_pair_address(infos, nic_pair, 1));
}

bool link_nic_pair_is_on_fabric(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair) {
    bool on_fabric = link_nic_pair_is_direct(nic_pair);
    for (int end = 0; end < 2 && on_fabric; end++) {
        const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, end);
        on_fabric = fabric_nic_is_on_fabric(nic) ||
                    fabric_nic_has_router_at(nic, &infos[!end]->fabric,
                                             link_nic_pair_nic(infos, nic_pair, !end));
    }
    return on_fabric;
}

enum fabric_role link_nic_pair_role(const struct link_peer_info *const infos[2],
                                    struct link_nic_pair nic_pair) {
    if (link_nic_pair_is_on_fabric(infos, nic_pair))
        return FABRIC_DATA;
    return MAX(link_nic_pair_nic(infos, nic_pair, 0)->role,
               link_nic_pair_nic(infos, nic_pair, 1)->role);
}

void link_nic_pairs_add_unproved(const struct link_peer_info *const infos[2],
                                 struct link_nic_pairs *nic_pairs) {
    add_all_between(infos, true, nic_pairs);
    if (infos[0]->namespace != infos[1]->namespace)
        return;
    for (uint8_t own = 0; own < infos[0]->fabric.count; own++)
        for (uint8_t peer = 0; peer < infos[1]->fabric.count; peer++)
            if (!infos[0]->fabric.nics[own].infiniband &&
                infos[0]->fabric.nics[own].index == infos[1]->fabric.nics[peer].index)
                add_between(infos, own, peer, nic_pairs);
}

struct bootstrap_place link_nic_pair_place(const struct link_peer_info *const infos[2],
                                           struct link_nic_pair nic_pair, int own) {
    const struct link_peer_info *peer = infos[!own];
    struct bootstrap_place place = {.address = fabric_loopback, .port = peer->port};
    if (link_peers_share_memory(infos[0], infos[1]))
        place.local = peer->node;
    if (link_nic_pair_nic(infos, nic_pair, !own))
        place.address = *link_nic_pair_address(infos, nic_pair, !own);
    if (!link_nic_pair_is_direct(nic_pair))
        return place;
    place.from = link_nic_pair_address(infos, nic_pair, own);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, own);
    bool strays = link_nic_pair_is_routed(infos, nic_pair) &&
                  !fabric_routes_by(nic, place.from, &place.address);
    /* Only where it must: a socket that is tied to a half misses what arrives at its twin. */
    if (fabric_address_is_scoped(place.from) || strays ||
        fabric_is_ambiguous(&infos[own]->fabric, place.from))
        place.through = nic;
    return place;
}

void link_nic_pair_name(const struct link_peer_info *const infos[2], struct link_nic_pair nic_pair,
                        bool rdma, int own, char *name, size_t size) {
    const char *ends[2];
    for (int end = 0; end < 2; end++) {
        const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, end);
        ends[end] = !nic ? "a route" : rdma ? nic->rdma_name : nic->name;
    }
    if (!link_nic_pair_nic(infos, nic_pair, 1))
        base_format(name, size, "NET/Socket lo");
    else
        base_format(name, size, "NET/%s %s to %s", rdma ? "IB" : "Socket", ends[own], ends[!own]);
}

void link_nic_pair_encode(struct link_nic_pair nic_pair, struct writer *writer) {
    put_bytes(writer, &nic_pair, sizeof nic_pair);
}

struct link_nic_pair link_nic_pair_decode(const struct link_peer_info *const infos[2],
                                          struct reader *reader) {
    struct link_nic_pair nic_pair;
    get_bytes(reader, &nic_pair, sizeof nic_pair);
    for (int end = 0; end < 2; end++)
        if (nic_pair.nics[end] != LINK_NO_NIC &&
            (nic_pair.nics[end] >= infos[end]->fabric.count ||
             nic_pair.addresses[end] >= link_nic_pair_nic(infos, nic_pair, end)->address_count))
            reader->failed = true;
    reader->failed |= link_nic_pair_is_direct(nic_pair) && nic_pair.nics[1] == LINK_NO_NIC;
    return reader->failed ? loopback : nic_pair;
}
