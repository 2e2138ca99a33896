/* The ways by which two processes might reach each other. Pure. */
#pragma once

#include "link/connect/card.h"

enum { LINK_ROUTES_MAX = 128, LINK_NO_NIC = 0xff };

/* A device and one of its addresses at each end, as indexes into the two cards. The dialling end
 * is first. With no device there the kernel routes; with none at all it is the loopback. */
struct link_route {
    uint8_t nics[2], addresses[2];
};

struct link_routes {
    uint32_t count;
    struct link_route items[LINK_ROUTES_MAX];
};

/* Pairs of devices that have a subnet in common, link-local ones included. */
void link_routes_direct(const struct link_card *const cards[2], struct link_routes *routes);
/* The peer's other addresses, for when none of those answers. */
void link_routes_indirect(const struct link_card *const cards[2], struct link_routes *routes);

bool link_routes_have(const struct link_routes *routes, struct link_route route);
bool link_route_is_direct(struct link_route route);
const struct fabric_nic *link_route_nic(const struct link_card *const cards[2],
                                        struct link_route route, int end);
const struct fabric_address *link_route_address(const struct link_card *const cards[2],
                                                struct link_route route, int end);
/* Adds the routes that a TCP call cannot prove, and RDMA may take: between InfiniBand ports, and
 * from a port to itself for processes that have it in common. */
void link_routes_add_unproved(const struct link_card *const cards[2], struct link_routes *routes);
/* Where the end `own` calls the other. */
struct bootstrap_place link_route_place(const struct link_card *const cards[2],
                                        struct link_route route, int own);
/* Such as "NET/IB rocep1s0f0 to rocep1s0f1", as the end `own` sees it. */
void link_route_name(const struct link_card *const cards[2], struct link_route route, bool rdma,
                     int own, char *name, size_t size);

void link_route_encode(struct link_route route, struct writer *writer);
/* Fails the reader if the route is not one between these cards. */
struct link_route link_route_decode(const struct link_card *const cards[2], struct reader *reader);
