/* How ARP flux affects NIC pairs. With Linux's defaults, any device of a host answers for the
 * addresses of the others. TCP mostly gets through all the same, even to an address whose device is
 * on another cable. RoCE does not: a packet that reaches the wrong device is dropped. */
#include "link/connect/arp.h"

#include "link/connect/conn.h"
#include "link/peer.h"

/* The peer's device that ARP has named for the NIC pair's address; or NULL. Any other MAC is a
 * router's, or a bond's. */
static const struct fabric_nic *answerer_of(const struct link_peer_info *const infos[2],
                                            struct link_nic_pair nic_pair, int own) {
    const struct fabric *fabric = &infos[!own]->fabric;
    uint8_t mac[6];
    if (!link_nic_pair_is_direct(nic_pair) ||
        !fabric_neighbour_mac(link_nic_pair_nic(infos, nic_pair, own),
                              link_nic_pair_address(infos, nic_pair, !own), mac))
        return NULL;
    const struct fabric_nic *meant = link_nic_pair_nic(infos, nic_pair, !own);
    if (memcmp(mac, meant->mac, sizeof mac) == 0)
        return meant;
    for (uint32_t i = 0; i < fabric->count; i++)
        if (memcmp(mac, fabric->nics[i].mac, sizeof mac) == 0)
            return &fabric->nics[i];
    return NULL;
}

bool link_conn_is_misdirected(const struct link_conn *conn) {
    const struct link_peer_info *infos[2];
    struct link_nic_pair nic_pair = conn->spec.nic_pair;
    int own = link_peer_infos(conn->peer, infos);
    if (conn->spec.tier > LINK_TCP || conn->spec.roce_v1)
        return false;
    const struct fabric_nic *answerer = answerer_of(infos, nic_pair, own);
    return answerer && answerer != link_nic_pair_nic(infos, nic_pair, !own);
}

/* Whether some half of the one port has had an answer from some half of the other. */
static bool ports_hear_each_other(const struct link_peer_info *const infos[2],
                                  const struct link_nic_pairs *nic_pairs,
                                  const struct fabric_nic *const *answerers,
                                  struct link_nic_pair nic_pair) {
    for (uint32_t i = 0; i < nic_pairs->count; i++) {
        if (answerers[i] &&
            fabric_share_a_port(answerers[i], link_nic_pair_nic(infos, nic_pair, 1)) &&
            fabric_share_a_port(link_nic_pair_nic(infos, nic_pairs->items[i], 0),
                                link_nic_pair_nic(infos, nic_pair, 0)))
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

bool link_nic_pair_has_arp_flux(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair) {
    if (!link_nic_pair_is_direct(nic_pair) ||
        !fabric_address_is_v4(link_nic_pair_address(infos, nic_pair, 0)))
        return false;
    return fabric_is_ambiguous(&infos[0]->fabric, link_nic_pair_address(infos, nic_pair, 0)) ||
           fabric_is_ambiguous(&infos[1]->fabric, link_nic_pair_address(infos, nic_pair, 1));
}

/* Whether ARP may be why a probe got no answer. Where both have IPv6, that probe decides. */
static bool may_be_lost_to_arp(const struct link_peer_info *const infos[2],
                               struct link_nic_pair nic_pair) {
    return link_nic_pair_has_arp_flux(infos, nic_pair) &&
           !(has_ipv6(link_nic_pair_nic(infos, nic_pair, 0)) &&
             has_ipv6(link_nic_pair_nic(infos, nic_pair, 1)));
}

void link_nic_pairs_cabled(const struct link_peer_info *const infos[2],
                           const struct link_nic_pairs *answered, struct link_nic_pairs *cabled) {
    struct link_nic_pairs direct;
    const struct fabric_nic *answerers[LINK_NIC_PAIRS_MAX];
    link_nic_pairs_direct(infos, &direct);
    for (uint32_t i = 0; i < direct.count; i++)
        answerers[i] = answerer_of(infos, direct.items[i], 0);

    cabled->count = 0;
    for (uint32_t i = 0; i < direct.count; i++) {
        struct link_nic_pair nic_pair = direct.items[i];
        bool is_cabled = link_nic_pairs_have(answered, nic_pair);
        bool is_doubtful = is_cabled ? answerers[i] != link_nic_pair_nic(infos, nic_pair, 1)
                                     : may_be_lost_to_arp(infos, nic_pair);
        if (is_doubtful && answerers[i] && answerers[i]->port)
            is_cabled = ports_hear_each_other(infos, &direct, answerers, nic_pair);
        if (is_cabled)
            cabled->items[cabled->count++] = nic_pair;
    }
    for (uint32_t i = 0; i < answered->count; i++)
        if (link_nic_pair_is_routed(infos, answered->items[i]))
            link_nic_pairs_add(cabled, answered->items[i]);
}
