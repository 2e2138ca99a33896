#include "link/connect/route.h"

static const struct link_route loopback = {{LINK_NO_NIC, LINK_NO_NIC}, {0, 0}};

const struct fabric_nic *link_route_nic(const struct link_card *const cards[2],
                                        struct link_route route, int end) {
    return route.nics[end] == LINK_NO_NIC ? NULL : &cards[end]->fabric.nics[route.nics[end]];
}

const struct fabric_address *link_route_address(const struct link_card *const cards[2],
                                                struct link_route route, int end) {
    return &link_route_nic(cards, route, end)->addresses[route.addresses[end]];
}

static void add(struct link_routes *routes, struct link_route route) {
    if (routes->count < LINK_ROUTES_MAX)
        routes->items[routes->count++] = route;
}

/* Adds at most one route of each address family. */
static void add_between(const struct link_card *const cards[2], uint8_t own, uint8_t peer,
                        struct link_routes *routes) {
    const struct fabric_nic *a = &cards[0]->fabric.nics[own];
    const struct fabric_nic *b = &cards[1]->fabric.nics[peer];
    bool found[2] = {false, false};
    for (uint8_t i = 0; i < a->address_count; i++) {
        for (uint8_t j = 0; j < b->address_count; j++) {
            bool v4 = fabric_address_is_v4(&a->addresses[i]);
            if (!found[v4] && fabric_address_on_link(&a->addresses[i], &b->addresses[j])) {
                add(routes, (struct link_route){{own, peer}, {i, j}});
                found[v4] = true;
            }
        }
    }
}

static void add_all_between(const struct link_card *const cards[2], bool infiniband,
                            struct link_routes *routes) {
    for (uint8_t own = 0; own < cards[0]->fabric.count; own++)
        for (uint8_t peer = 0; peer < cards[1]->fabric.count; peer++)
            if (cards[0]->fabric.nics[own].infiniband == infiniband &&
                cards[1]->fabric.nics[peer].infiniband == infiniband)
                add_between(cards, own, peer, routes);
}

void link_routes_direct(const struct link_card *const cards[2], struct link_routes *routes) {
    routes->count = 0;
    if (cards[0]->namespace == cards[1]->namespace)
        add(routes, loopback);
    else
        add_all_between(cards, false, routes);
}

void link_routes_indirect(const struct link_card *const cards[2], struct link_routes *routes) {
    routes->count = 0;
    for (uint8_t peer = 0; peer < cards[1]->fabric.count; peer++) {
        const struct fabric_nic *nic = &cards[1]->fabric.nics[peer];
        for (uint8_t j = 0; j < nic->address_count && !nic->infiniband; j++)
            if (!fabric_address_is_scoped(&nic->addresses[j]) &&
                cards[0]->namespace != cards[1]->namespace)
                add(routes, (struct link_route){{LINK_NO_NIC, peer}, {0, j}});
    }
}

bool link_routes_have(const struct link_routes *routes, struct link_route route) {
    for (uint32_t i = 0; i < routes->count; i++)
        if (memcmp(&routes->items[i], &route, sizeof route) == 0)
            return true;
    return false;
}

bool link_route_is_direct(struct link_route route) {
    return route.nics[0] != LINK_NO_NIC;
}

void link_routes_add_unproved(const struct link_card *const cards[2], struct link_routes *routes) {
    add_all_between(cards, true, routes);
    if (cards[0]->namespace != cards[1]->namespace)
        return;
    for (uint8_t own = 0; own < cards[0]->fabric.count; own++)
        for (uint8_t peer = 0; peer < cards[1]->fabric.count; peer++)
            if (!cards[0]->fabric.nics[own].infiniband &&
                cards[0]->fabric.nics[own].index == cards[1]->fabric.nics[peer].index)
                add_between(cards, own, peer, routes);
}

struct bootstrap_place link_route_place(const struct link_card *const cards[2],
                                        struct link_route route, int own) {
    const struct link_card *peer = cards[!own];
    struct bootstrap_place place = {.address = fabric_loopback, .port = peer->port};
    if (link_cards_share_memory(cards[0], cards[1]))
        place.local = peer->node;
    if (link_route_nic(cards, route, !own))
        place.address = *link_route_address(cards, route, !own);
    if (!link_route_is_direct(route))
        return place;
    place.from = link_route_address(cards, route, own);
    /* Only where it must: a socket that is tied to a half misses what arrives at its twin. */
    if (fabric_address_is_scoped(place.from) ||
        fabric_is_ambiguous(&cards[own]->fabric, place.from))
        place.through = link_route_nic(cards, route, own);
    return place;
}

void link_route_name(const struct link_card *const cards[2], struct link_route route, bool rdma,
                     int own, char *name, size_t size) {
    const char *ends[2];
    for (int end = 0; end < 2; end++) {
        const struct fabric_nic *nic = link_route_nic(cards, route, end);
        ends[end] = !nic ? "a route" : rdma ? nic->rdma_name : nic->name;
    }
    if (!link_route_nic(cards, route, 1))
        base_format(name, size, "NET/Socket lo");
    else
        base_format(name, size, "NET/%s %s to %s", rdma ? "IB" : "Socket", ends[own], ends[!own]);
}

void link_route_encode(struct link_route route, struct writer *writer) {
    put_bytes(writer, &route, sizeof route);
}

struct link_route link_route_decode(const struct link_card *const cards[2], struct reader *reader) {
    struct link_route route;
    get_bytes(reader, &route, sizeof route);
    for (int end = 0; end < 2; end++)
        if (route.nics[end] != LINK_NO_NIC &&
            (route.nics[end] >= cards[end]->fabric.count ||
             route.addresses[end] >= link_route_nic(cards, route, end)->address_count))
            reader->failed = true;
    reader->failed |= link_route_is_direct(route) && route.nics[1] == LINK_NO_NIC;
    return reader->failed ? loopback : route;
}
