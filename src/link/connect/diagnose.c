#include "link/connect/diagnose.h"

#include "fabric/diagnose.h"
#include "link/state.h"

enum { HALVES = 2 }; /* of a port */

bool link_diagnose_container(const struct link_peer *peer, char text[BASE_TEXT_MAX]) {
    const struct link_peer_info *inside = peer->info.fabric.is_isolated ? &peer->info : link_self();
    if (!inside->fabric.is_isolated || peer->info.namespace == link_self()->namespace)
        return false;
    base_format(text, BASE_TEXT_MAX, "%s is " FABRIC_CONTAINER, inside->host);
    return true;
}

/* A call to such an address never leaves this host, which refuses it. */
static bool find_duplicate(const struct link_peer *peer, char text[BASE_TEXT_MAX]) {
    const struct link_peer_info *infos[2];
    struct link_nic_pairs direct;
    link_peer_infos(peer, infos);
    link_nic_pairs_direct(infos, &direct);
    for (const struct link_nic_pair *at = direct.items; at < direct.items + direct.count; at++)
        if (link_nic_pair_nic(infos, *at, 0)->role != FABRIC_LAST_RESORT &&
            link_diagnose_duplicate(peer, *at, text))
            return true;
    return false;
}

/* A firewall can answer just as a closed port does, so no call tells the two apart. */
void link_diagnose_refusal(const struct link_peer *peer, char text[BASE_TEXT_MAX]) {
    base_format(text, BASE_TEXT_MAX, "its process has ended");
    if (peer->info.namespace == link_self()->namespace)
        return;
    if (find_duplicate(peer, text)) {
        (void)link_diagnose_container(peer, text);
    } else if (peer->info.fabric.is_isolated) {
        base_append(text, BASE_TEXT_MAX,
                    ", or another container has answered for it, since it is " FABRIC_CONTAINER);
    } else {
        base_append(text, BASE_TEXT_MAX, ", or a firewall refuses its port %u; if it is running, ",
                    peer->info.port);
        fabric_advise_on_firewall(peer->info.port, text, BASE_TEXT_MAX);
    }
}

void link_diagnose_no_call(const struct link_peer *peer, char text[BASE_TEXT_MAX]) {
    int seconds = (int)(link_timeout() / SECOND);
    if (peer->info.namespace == link_self()->namespace || peer->contact.liveness.is_late ||
        link_contact_is_dialled_from_here(&peer->contact)) {
        base_format(text, BASE_TEXT_MAX,
                    "nothing has come from it for %d s since the rendezvous (BRAID_TIMEOUT); see "
                    "its log, and whether it is stopped",
                    seconds);
    } else if (!link_diagnose_container(peer, text)) {
        base_format(text, BASE_TEXT_MAX,
                    "it has not called TCP port %u here for %d s (BRAID_TIMEOUT); its log says "
                    "why. If that is a firewall, ",
                    link_self()->port, seconds);
        fabric_advise_on_firewall(link_self()->port, text, BASE_TEXT_MAX);
    }
}

bool link_diagnose_duplicate(const struct link_peer *peer, struct link_nic_pair nic_pair,
                             char text[BASE_TEXT_MAX]) {
    const struct link_peer_info *infos[2];
    char address[FABRIC_ADDRESS_TEXT_MAX];
    int own = link_peer_infos(peer, infos);
    const struct fabric_address *here = link_nic_pair_address(infos, nic_pair, own);
    if (memcmp(here->bytes, link_nic_pair_address(infos, nic_pair, !own)->bytes,
               sizeof here->bytes) != 0)
        return false;
    base_format(text, BASE_TEXT_MAX,
                "%s here and %s on %s both have the address %s; run `braid up`",
                link_nic_pair_nic(infos, nic_pair, own)->name,
                link_nic_pair_nic(infos, nic_pair, !own)->name, peer->info.host,
                fabric_address_text(here, address));
    return true;
}

static bool is_for_data(const struct link_peer_info *const infos[2],
                        struct link_nic_pair nic_pair) {
    return link_nic_pair_is_direct(nic_pair) && link_nic_pair_role(infos, nic_pair) == FABRIC_DATA;
}

static uint32_t count_data_devices(const struct link_peer_info *info) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < info->fabric.count; i++)
        count += info->fabric.nics[i].role == FABRIC_DATA;
    return count;
}

/* The dialling end's ARP request leaves an entry at both ends. */
static bool diagnose_firewall(const struct link_peer *peer, struct link_nic_pair nic_pair,
                              char text[BASE_TEXT_MAX]) {
    const struct link_peer_info *infos[2];
    uint8_t mac[6];
    int own = link_peer_infos(peer, infos);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, own);
    if (nic->down || !fabric_neighbour_mac(nic, link_nic_pair_address(infos, nic_pair, !own), mac))
        return false;
    base_format(text, BASE_TEXT_MAX, "the cable at %s passes ARP and no TCP, as under a firewall; ",
                nic->name);
    fabric_advise_on_firewall(infos[1]->port, text, BASE_TEXT_MAX);
    return true;
}

static bool diagnose_ban(const struct link_peer_info *const infos[2], struct link_nic_pair nic_pair,
                         bool rdma, char text[BASE_TEXT_MAX]) {
    for (int end = 0; end < 2; end++) {
        const struct fabric_nic *nic = link_nic_pair_nic(infos, nic_pair, end);
        if (!link_nic_pair_is_banned(infos, nic_pair, end, rdma))
            continue;
        base_format(text, BASE_TEXT_MAX, "%s on %s excludes %s, which has their cable; unset it",
                    setting_name(rdma ? SETTING_IB_HCA : SETTING_SOCKET_IFNAME), infos[end]->host,
                    rdma ? nic->rdma_name : nic->name);
        return true;
    }
    return false;
}

bool link_diagnose_banned_cable(const struct link_peer *peer, char text[BASE_TEXT_MAX]) {
    const struct link_peer_info *infos[2];
    bool is_banned = false;
    link_peer_infos(peer, infos);
    LIST_EACH (conn, peer->conns) {
        if (conn->spec.tier <= LINK_TCP && !conn->given_up)
            return false;
        is_banned |= is_for_data(infos, conn->spec.nic_pair) &&
                     diagnose_ban(infos, conn->spec.nic_pair, false, text);
    }
    return is_banned;
}

bool link_diagnose_forbidden_rdma(const struct link_peer *peer, char text[BASE_TEXT_MAX]) {
    const struct link_peer_info *infos[2];
    link_peer_infos(peer, infos);
    LIST_EACH (conn, peer->conns) {
        struct link_nic_pair nic_pair = conn->spec.nic_pair;
        if (!link_nic_pair_is_direct(nic_pair) ||
            !link_nic_pair_nic(infos, nic_pair, 0)->rdma_name[0] ||
            !link_nic_pair_nic(infos, nic_pair, 1)->rdma_name[0])
            continue;
        if (diagnose_ban(infos, nic_pair, true, text))
            return true;
        if (!link_nic_pair_exposes_rdma(infos, nic_pair))
            continue;
        int end = fabric_nic_is_on_fabric(link_nic_pair_nic(infos, nic_pair, 0));
        base_format(text, BASE_TEXT_MAX,
                    "%s on %s is on the LAN, and RDMA cannot be sealed; take the default route off "
                    "that network, or set BRAID_SEAL=0 on every node if you trust it",
                    link_nic_pair_nic(infos, nic_pair, end)->name, infos[end]->host);
        return true;
    }
    return false;
}

bool link_diagnose_no_cable(const struct link_peer *peer, char text[BASE_TEXT_MAX]) {
    const struct link_peer_info *infos[2];
    struct link_nic_pairs direct;
    bool on_link = false;
    link_peer_infos(peer, infos);
    if (link_diagnose_banned_cable(peer, text))
        return true;
    LIST_EACH (conn, peer->conns) {
        if (conn->worked && is_for_data(infos, conn->spec.nic_pair))
            return false;
    }
    if (link_diagnose_container(peer, text))
        return true;
    for (int end = 0; end < 2; end++) {
        if (count_data_devices(infos[end]))
            continue;
        base_format(text, BASE_TEXT_MAX,
                    "%s has no fabric device with both carrier and an address; plug its cable in, "
                    "and run `braid up`",
                    infos[end]->host);
        return true;
    }
    link_nic_pairs_direct(infos, &direct);
    for (const struct link_nic_pair *at = direct.items; at < direct.items + direct.count; at++) {
        if (!is_for_data(infos, *at))
            continue;
        if (link_diagnose_duplicate(peer, *at, text) || diagnose_firewall(peer, *at, text))
            return true;
        on_link = true;
    }
    /* In a ring, whose nodes have two cables, most share no subnet, and are not meant to. */
    if (on_link || MAX(count_data_devices(infos[0]), count_data_devices(infos[1])) > HALVES)
        return false;
    base_format(text, BASE_TEXT_MAX,
                "its fabric devices share no subnet with those here; if a cable joins them, run "
                "`braid up`");
    return true;
}

static const struct fabric_nic *find_twin(const struct fabric *fabric,
                                          const struct fabric_nic *nic) {
    for (const struct fabric_nic *twin = fabric->nics; twin < fabric->nics + fabric->count; twin++)
        if (twin != nic && twin->has_twin && fabric_share_a_port(nic, twin))
            return twin;
    return NULL;
}

static bool has_a_conn(const struct link_peer *peer, enum link_tier tier, int own,
                       const struct fabric_nic *nic) {
    LIST_EACH (conn, peer->conns) {
        if (conn->spec.tier == tier &&
            conn->spec.nic_pair.nics[own] == nic - link_self()->fabric.nics)
            return true;
    }
    return false;
}

static bool share_a_subnet(const struct fabric_nic *a, const struct fabric_nic *b) {
    for (uint32_t i = 0; i < a->address_count; i++)
        for (uint32_t j = 0; j < b->address_count; j++)
            if (fabric_address_on_link(&a->addresses[i], &b->addresses[j]))
                return true;
    return false;
}

/* Each end speaks for its own half and its own settings. */
bool link_diagnose_idle_half(const struct link_conn *conn, char *text, size_t size) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    bool rdma = conn->spec.tier == LINK_RDMA;
    if ((!rdma && conn->spec.tier != LINK_TCP) || !is_for_data(infos, conn->spec.nic_pair))
        return false;
    const struct fabric_nic *nic = link_nic_pair_nic(infos, conn->spec.nic_pair, own);
    const struct fabric_nic *far = link_nic_pair_nic(infos, conn->spec.nic_pair, !own);
    const struct fabric_nic *twin = find_twin(&infos[own]->fabric, nic);
    const struct fabric_nic *far_twin = find_twin(&infos[!own]->fabric, far);
    if (!nic->has_twin || !far->has_twin ||
        (twin && has_a_conn(conn->peer, conn->spec.tier, own, twin)))
        return false;
    if (!twin) {
        base_format(text, size, "%s is down or has no address; run `braid up`", nic->twin);
    } else if (rdma && !twin->rdma_name[0]) {
        base_format(text, size, "%s has no RDMA: %s", twin->name,
                    infos[own]->rdma_trouble[0] ? infos[own]->rdma_trouble : "see `rdma link`");
    } else if (rdma ? twin->excluded_rdma : twin->excluded_tcp) {
        setting_describe(rdma ? SETTING_IB_HCA : SETTING_SOCKET_IFNAME, text, size);
        base_append(text, size, " leaves out %s; Braid needs no such setting: unset it",
                    rdma ? twin->rdma_name : twin->name);
    } else if (far_twin && !share_a_subnet(twin, far_twin) &&
               !link_nic_pair_is_routed(infos, conn->spec.nic_pair)) {
        base_format(text, size, "%s here and %s there share no subnet; run `braid up`", twin->name,
                    far_twin->name);
    } else {
        return false;
    }
    return true;
}
