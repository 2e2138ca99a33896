/* What ARP does to routes. With Linux's defaults, any device of a host answers for the addresses of
 * the others. TCP mostly gets through all the same, even to an address whose device is on another
 * cable. RoCE does not: a packet that reaches the wrong device is dropped. */
#include "link/connect/connect.h"

/* The peer's device that ARP has named for the route's address; or NULL. Any other MAC is a
 * router's, or a bond's. */
static const struct fabric_nic *answerer_of(const struct link_card *const cards[2],
                                            struct link_route route, int own) {
    const struct fabric *fabric = &cards[!own]->fabric;
    uint8_t mac[6];
    if (!link_route_is_direct(route) ||
        !fabric_neighbour_mac(link_route_nic(cards, route, own),
                              link_route_address(cards, route, !own), mac))
        return NULL;
    const struct fabric_nic *meant = link_route_nic(cards, route, !own);
    if (memcmp(mac, meant->mac, sizeof mac) == 0)
        return meant;
    for (uint32_t i = 0; i < fabric->count; i++)
        if (memcmp(mac, fabric->nics[i].mac, sizeof mac) == 0)
            return &fabric->nics[i];
    return NULL;
}

bool link_way_is_misdirected(const struct link_way *way) {
    const struct link_card *cards[2];
    struct link_route route = way->recipe.route;
    int own = link_peer_cards(way->peer, cards);
    if (way->recipe.tier > LINK_TCP || way->recipe.roce_v1)
        return false;
    const struct fabric_nic *answerer = answerer_of(cards, route, own);
    return answerer && answerer != link_route_nic(cards, route, !own);
}

/* Whether some half of the one port has had an answer from some half of the other. */
static bool ports_hear_each_other(const struct link_card *const cards[2],
                                  const struct link_routes *routes,
                                  const struct fabric_nic *const *answerers,
                                  struct link_route route) {
    for (uint32_t i = 0; i < routes->count; i++) {
        if (answerers[i] && fabric_share_a_port(answerers[i], link_route_nic(cards, route, 1)) &&
            fabric_share_a_port(link_route_nic(cards, routes->items[i], 0),
                                link_route_nic(cards, route, 0)))
            return true;
    }
    return false;
}

static bool has_ipv6(const struct fabric_nic *nic) {
    for (uint32_t a = 0; a < nic->address_count; a++)
        if (fabric_address_is_scoped(&nic->addresses[a]))
            return true;
    return false;
}

bool link_route_is_at_arps_mercy(const struct link_card *const cards[2], struct link_route route) {
    if (!link_route_is_direct(route) || !fabric_address_is_v4(link_route_address(cards, route, 0)))
        return false;
    return fabric_is_ambiguous(&cards[0]->fabric, link_route_address(cards, route, 0)) ||
           fabric_is_ambiguous(&cards[1]->fabric, link_route_address(cards, route, 1));
}

/* Whether a call's silence proves nothing. Only IPv6 would give a second opinion. */
static bool may_have_gone_astray(const struct link_card *const cards[2], struct link_route route) {
    return link_route_is_at_arps_mercy(cards, route) &&
           !(has_ipv6(link_route_nic(cards, route, 0)) &&
             has_ipv6(link_route_nic(cards, route, 1)));
}

void link_routes_cabled(const struct link_card *const cards[2], const struct link_routes *answered,
                        struct link_routes *cabled) {
    struct link_routes direct;
    const struct fabric_nic *answerers[LINK_ROUTES_MAX];
    link_routes_direct(cards, &direct);
    for (uint32_t i = 0; i < direct.count; i++)
        answerers[i] = answerer_of(cards, direct.items[i], 0);

    cabled->count = 0;
    for (uint32_t i = 0; i < direct.count; i++) {
        struct link_route route = direct.items[i];
        bool is_cabled = link_routes_have(answered, route);
        bool is_doubtful = is_cabled ? answerers[i] != link_route_nic(cards, route, 1)
                                     : may_have_gone_astray(cards, route);
        if (is_doubtful && answerers[i] && answerers[i]->port)
            is_cabled = ports_hear_each_other(cards, &direct, answerers, route);
        if (is_cabled)
            cabled->items[cabled->count++] = route;
    }
}
