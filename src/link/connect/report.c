/* What users are told about the ways: each fallback once, with its cause and its cure. */
#include "link/connect/connect.h"

/* The halves of a cable fail a moment apart, and the detour takes another to be found. */
#define GATHERING (600 * MILLISECOND)
/* Paths that stood by may have died with the cable, and Linux can take a second to tell of it. */
#define DOUBTING (3 * SECOND)
#define REMINDER_EVERY (5 * setting_number(SETTING_PATIENCE) * SECOND)

/* Warns the first time that the process comes here. */
#define WARN_ONCE(...)                                                                             \
    do {                                                                                           \
        static bool warned_;                                                                       \
        if (!warned_)                                                                              \
            base_warn(__VA_ARGS__);                                                                \
        warned_ = true;                                                                            \
    } while (0)

/* Each end speaks of its own settings, which the other may not have. */
static void report_override(const struct link_way *way) {
    const struct link_card *cards[2];
    int own = link_peer_cards(way->peer, cards);
    const struct fabric_nic *nic = link_route_nic(cards, way->recipe.route, own);
    /* Paths that only stand by are no business of the settings. */
    if (!nic || way->given_up || way->recipe.tier != way->peer->contact.session.tier)
        return;
    const struct fabric_address *address = link_route_address(cards, way->recipe.route, own);
    const char *peer = way->peer->card.host;
    if (way->recipe.tier == LINK_TCP && nic->excluded_tcp)
        WARN_ONCE("NCCL_SOCKET_IFNAME leaves no device on the cables to %s, so it is overridden, "
                  "and %s is used; Braid needs no such setting: unset it",
                  peer, nic->name);
    else if (way->recipe.tier == LINK_TCP && address->excluded_tcp)
        WARN_ONCE("NCCL_SOCKET_FAMILY leaves no address by which %s reaches %s, so it is "
                  "overridden; Braid needs no such setting: unset it",
                  nic->name, peer);
    if (way->recipe.tier == LINK_RDMA && nic->excluded_rdma)
        WARN_ONCE("NCCL_IB_HCA leaves no device on the cables to %s, so it is overridden, and %s "
                  "is used; Braid needs no such setting: unset it",
                  peer, nic->rdma_name);
    if (way->recipe.tier == LINK_RDMA && address->excluded_rdma)
        WARN_ONCE("NCCL_IB_GID_INDEX, NCCL_IB_ADDR_FAMILY or NCCL_IB_ADDR_RANGE leaves no RoCE v2 "
                  "address by which %s reaches %s, so it is overridden; GID indexes differ between "
                  "nodes and move: unset it",
                  nic->rdma_name, peer);
}

static bool is_in_use(const struct link_way *way) {
    return way->path_id && way->recipe.tier == way->peer->contact.session.tier;
}

static void report_misdirection(const struct link_way *way) {
    bool astray = way->peer->led_astray && way->recipe.tier == LINK_TCP;
    if ((!way->misdirected && !astray) || !is_in_use(way))
        return;
    const struct link_card *cards[2];
    int own = link_peer_cards(way->peer, cards);
    WARN_ONCE("on %s, another device answers ARP for %s and gets its traffic, which can halve the "
              "speed or break RoCE; run `sysctl net.ipv4.conf.all.arp_ignore=1` on every node, or "
              "turn IPv6 on for these devices",
              way->peer->card.host, link_route_nic(cards, way->recipe.route, !own)->name);
}

void link_report_missing_half(const struct link_peer *peer, struct link_route route) {
    const struct link_card *cards[2];
    int own = link_peer_cards(peer, cards);
    WARN_ONCE(
        "%s does not reach %s on %s, although they share a subnet, so the job goes on without "
        "its bandwidth; `braid doctor` finds the cause",
        link_route_nic(cards, route, own)->name, link_route_nic(cards, route, !own)->name,
        peer->card.host);
}

static void report_small_packets(const struct link_way *way) {
    if (!way->recipe.packet_max || !is_in_use(way) || !link_route_is_direct(way->recipe.route))
        return;
    const struct link_card *cards[2];
    int own = link_peer_cards(way->peer, cards);
    const struct fabric_nic *nic = link_route_nic(cards, way->recipe.route, own);
    WARN_ONCE("something between %s (MTU %u) and %s drops large packets, so those are kept to %u "
              "bytes, which is slower; raise the MTU of the switch's ports, and confirm it with "
              "`braid doctor`",
              nic->name, nic->mtu, way->peer->card.host, way->recipe.packet_max);
}

static bool has_rdma(const struct link_card *card) {
    for (uint32_t i = 0; i < card->fabric.count; i++)
        if (card->fabric.nics[i].rdma_name[0])
            return true;
    return false;
}

/* False if this end has nothing to say, as where neither has RDMA hardware. */
static bool explain_tcp(const struct link_peer *peer, char *cause, size_t size) {
    const struct link_card *own = &link_engine.card;
    const struct link_card *troubled = own->rdma_trouble[0] ? own : &peer->card;
    if (troubled->rdma_trouble[0])
        base_format(cause, size, "on %s, %s", troubled->host, troubled->rdma_trouble);
    else if (has_rdma(own) != has_rdma(&peer->card))
        base_format(cause, size,
                    "%s has no RDMA port with a RoCE v2 address; check `rdma link` there, and give "
                    "a container `--device /dev/infiniband --network host`",
                    has_rdma(own) ? peer->card.host : own->host);
    else
        base_format(cause, size, "no RDMA port of the one is cabled to the other; see `rdma link`");
    /* Where both have RDMA, only the dialling end knows whether it has tried and failed. */
    if (!troubled->rdma_trouble[0] && has_rdma(own) && has_rdma(&peer->card))
        return link_contact_is_dialled_from_here(&peer->contact);
    return troubled->rdma_trouble[0] || has_rdma(own) || has_rdma(&peer->card);
}

static void report_failed_rdma(const struct link_way *way) {
    const struct link_card *cards[2];
    int own = link_peer_cards(way->peer, cards);
    /* The answering end also hears nothing if the other could not connect its queue pair. */
    if (own && way->drops_packets)
        return;
    const char *cure = !way->drops_packets ? ""
                       : way->misdirected
                           ? "; another device answers ARP for its address: run "
                             "`sysctl net.ipv4.conf.all.arp_ignore=1` on every node"
                           : "; check that no switch or firewall drops UDP port 4791";
    WARN_ONCE("%s to %s does not work (%s)%s. It is tried again now and then%s",
              link_recipe_traits(cards, &way->recipe, own).name, way->peer->card.host, way->why,
              way->peer->contact.session.tier == LINK_TCP ? ", so the much slower TCP is used" : "",
              cure);
}

static void report_fallback(const struct link_peer *peer) {
    char cause[2 * BASE_TEXT_MAX];
    bool tried_rdma = false;
    bool tcp = peer->contact.session.tier == LINK_TCP;
    LIST_EACH (way, peer->ways) {
        report_override(way);
        report_small_packets(way);
        report_misdirection(way);
        tried_rdma |= way->recipe.tier == LINK_RDMA;
        if (way->recipe.tier == LINK_RDMA && way->given_up)
            report_failed_rdma(way);
    }
    if (tcp && !tried_rdma && explain_tcp(peer, cause, sizeof cause))
        WARN_ONCE("%s is reached over TCP, which is much slower than RDMA: %s", peer->card.host,
                  cause);
}

void link_report_traffic(struct link_peer *peer) {
    const struct link_session *session = &peer->contact.session;
    if (!peer->reported && peer->trusted) {
        peer->reported = true;
        report_fallback(peer);
    }
    LIST_EACH (path, session->tier == LINK_MANAGEMENT ? session->paths : NULL) {
        if (path->chosen && path->carried)
            WARN_ONCE(
                "data for %s goes over the management network (%s), which is slow, because "
                "no working cable leads there, directly or through other ranks' nodes; check "
                "the cables and their addresses, or set BRAID_MANAGEMENT=control to forbid it",
                peer->card.host, path->traits.name);
    }
}

/* Whether a better path still leaves the same device, so that its cable is sound. The dialling
 * end's device is the one to go by: at the other end, ARP may have led TCP to another. */
static bool only_stood_by(const struct link_way *way) {
    LIST_EACH (other, way->peer->ways) {
        if (other->worked && !other->lost_at && other->recipe.tier < way->recipe.tier &&
            other->recipe.route.nics[0] == way->recipe.route.nics[0])
            return true;
    }
    return false;
}

/* Names the devices whose ways are lost, and returns the way that went first; or NULL. */
static const struct link_way *list_losses(const struct link_peer *peer, char *names, size_t size) {
    const struct link_way *first = NULL;
    const struct link_card *cards[2];
    int own = link_peer_cards(peer, cards);
    uint32_t listed = 0;
    names[0] = '\0';
    LIST_EACH (way, peer->ways) {
        if (!way->lost_at || only_stood_by(way))
            continue;
        struct link_route route = way->recipe.route;
        const struct fabric_nic *here = link_route_nic(cards, route, own);
        const struct fabric_nic *there = link_route_nic(cards, route, !own);
        uint32_t bit = 1U << (here ? route.nics[own] : FABRIC_NICS_MAX);
        if (!(listed & bit))
            base_append(names, size, "%s%s to %s", listed ? " and " : "",
                        !here              ? "a route"
                        : here->infiniband ? here->rdma_name
                                           : here->name,
                        !there              ? "a route"
                        : there->infiniband ? there->rdma_name
                                            : there->name);
        listed |= bit;
        first = !first || way->lost_at < first->lost_at ? way : first;
    }
    return first;
}

/* A ConnectX keeps the MAC that a queue pair was given, and Soft-RoCE does not. */
static bool may_be_arps_doing(const struct link_way *way) {
    const struct link_card *cards[2];
    int own = link_peer_cards(way->peer, cards);
    const struct fabric_nic *nic = link_route_nic(cards, way->recipe.route, own);
    if (!link_route_is_direct(way->recipe.route) || nic->down || way->recipe.tier > LINK_TCP)
        return false;
    if (way->recipe.tier == LINK_RDMA)
        return link_way_is_misdirected(way);
    return fabric_nic_answers_for_others(nic) &&
           link_route_is_at_arps_mercy(cards, way->recipe.route);
}

static int64_t latest_loss(const struct link_peer *peer) {
    int64_t latest = 0;
    LIST_EACH (way, peer->ways)
        latest = only_stood_by(way) ? latest : MAX(latest, way->lost_at);
    return latest;
}

/* Whether all that is lost is RDMA, on halves by which the peer has spoken since. */
static bool is_cable_sound(const struct link_peer *peer, int64_t now) {
    const struct link_card *cards[2];
    int own = link_peer_cards(peer, cards);
    LIST_EACH (way, peer->ways) {
        if (!way->lost_at || only_stood_by(way) || now - way->lost_at < GATHERING)
            continue;
        uint32_t half = link_recipe_traits(cards, &way->recipe, own).half;
        if (way->recipe.tier != LINK_RDMA ||
            !link_session_hears_by(&peer->contact.session, half, way->lost_at + GATHERING / 2))
            return false;
    }
    return true;
}

void link_report_health(struct link_peer *peer, int64_t now) {
    const struct link_session *session = &peer->contact.session;
    char losses[2 * BASE_TEXT_MAX];
    char detour[BASE_TEXT_MAX] = "";
    const struct link_way *first = list_losses(peer, losses, sizeof losses);
    LIST_EACH (way, peer->reported ? peer->ways : NULL) {
        report_small_packets(way);
        report_misdirection(way);
    }
    if (!first && peer->warned_at)
        base_info("the cable between %s and %s is back in use", link_engine.card.host,
                  peer->card.host);
    if (!first)
        peer->warned_at = 0;
    if (!first || session->lost[0] || !link_session_is_in_use(session) ||
        now - first->lost_at < GATHERING ||
        (peer->warned_at && now - peer->warned_at < REMINDER_EVERY))
        return;
    /* It takes this long to tell whether a loss is the cable's. */
    if (now - latest_loss(peer) < GATHERING && now - first->lost_at < DOUBTING)
        return;
    bool goes_on = session->tier <= LINK_MANAGEMENT &&
                   link_session_is_heard(session, first->lost_at + GATHERING / 2);
    if (!goes_on && session->tier <= LINK_MANAGEMENT && now - first->lost_at < DOUBTING)
        return;
    link_peer_describe_paths(peer, detour, sizeof detour);
    bool sound = is_cable_sound(peer, now);
    base_warn("%s between %s and %s %s%s: %s (%s). %s%s; it is used again once it is back%s",
              sound ? "RDMA" : "the cable", link_engine.card.host, peer->card.host,
              peer->warned_at ? "is still out" : "has failed",
              sound ? ", although their cable works" : "", losses, first->why,
              goes_on ? "The job goes on over " : "The job waits for it", goes_on ? detour : "",
              may_be_arps_doing(first)
                  ? ". This also happens when a half answers ARP for its twin: run `sysctl "
                    "net.ipv4.conf.all.arp_ignore=1` on every node"
                  : "");
    peer->warned_at = now;
}
