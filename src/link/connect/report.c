/* What users are told about the conns: each fallback once, with its cause and its cure. */
#include "link/connect/report.h"

#include "link/connect/arp.h"
#include "link/connect/conn.h"
#include "link/connect/diagnose.h"
#include "link/peer.h"
#include "link/state.h"

/* The halves of a cable fail a moment apart, and the detour takes another to be found. */
#define GATHERING (600 * MILLISECOND)
/* Paths that stood by may have died with the cable, and Linux can take a second to tell of it. */
#define DOUBTING (3 * SECOND)
#define REMINDER_EVERY (5 * setting_number(SETTING_PATIENCE) * SECOND)

/* How many conns have come to work that once did not. Under the lock. */
static uint32_t recoveries;

/* Warns the first time that the process comes here, and again once `era` has changed. */
#define WARN_IN(era, ...)                                                                          \
    do {                                                                                           \
        static uint32_t warned_in_ = UINT32_MAX;                                                   \
        if (warned_in_ != (era))                                                                   \
            base_warn(__VA_ARGS__);                                                                \
        warned_in_ = (era);                                                                        \
    } while (0)
/* For what a setting or a configuration causes. */
#define WARN_ONCE(...) WARN_IN(0, __VA_ARGS__)
/* For a fault that can go away, and then come again. */
#define WARN_OF_FAULT(...) WARN_IN(recoveries, __VA_ARGS__)

void link_report_recovery(void) {
    BASE_ASSERT(link_lock_is_held());
    recoveries++;
}

/* Each end reports only its own settings, which the other may not have. */
static void report_override(const struct link_conn *conn) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, conn->spec.nic_pair, own);
    /* The settings do not apply to standby paths. */
    if (!nic || conn->given_up || conn->spec.tier != conn->peer->contact.session.tier)
        return;
    const struct fabric_address *address = link_nic_pair_address(infos, conn->spec.nic_pair, own);
    const char *peer = conn->peer->info.host;
    if (conn->spec.tier == LINK_TCP && nic->excluded_tcp)
        WARN_ONCE("NCCL_SOCKET_IFNAME leaves no device on the cables to %s, so it is overridden, "
                  "and %s is used; Braid needs no such setting: unset it",
                  peer, nic->name);
    else if (conn->spec.tier == LINK_TCP && address->excluded_tcp)
        WARN_ONCE("NCCL_SOCKET_FAMILY leaves no address by which %s reaches %s, so it is "
                  "overridden; Braid needs no such setting: unset it",
                  nic->name, peer);
    if (conn->spec.tier == LINK_RDMA && nic->excluded_rdma)
        WARN_ONCE("NCCL_IB_HCA leaves no device on the cables to %s, so it is overridden, and %s "
                  "is used; Braid needs no such setting: unset it",
                  peer, nic->rdma_name);
    if (conn->spec.tier == LINK_RDMA && address->excluded_rdma)
        WARN_ONCE("NCCL_IB_GID_INDEX, NCCL_IB_ADDR_FAMILY or NCCL_IB_ADDR_RANGE leaves no RoCE v2 "
                  "address by which %s reaches %s, so it is overridden; GID indexes differ between "
                  "nodes and move: unset it",
                  nic->rdma_name, peer);
}

static bool is_in_use(const struct link_conn *conn) {
    return conn->path_id && conn->spec.tier == conn->peer->contact.session.tier;
}

static void report_misdirection(const struct link_conn *conn) {
    bool probe_lost = conn->peer->arp_broke_probe && conn->spec.tier == LINK_TCP;
    if ((!conn->misdirected && !probe_lost) || !is_in_use(conn))
        return;
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    WARN_ONCE("on %s, another device answers ARP for %s and gets its traffic, which can halve the "
              "speed or break RoCE; run `sysctl net.ipv4.conf.all.arp_ignore=1` and then "
              "`ip neigh flush all` on every node, or turn IPv6 on for these devices",
              conn->peer->info.host, link_nic_pair_nic(infos, conn->spec.nic_pair, !own)->name);
}

void link_report_missing_half(const struct link_peer *peer, struct link_nic_pair nic_pair) {
    const struct link_peer_info *infos[2];
    char cause[BASE_TEXT_MAX];
    int own = link_peer_infos(peer, infos);
    if (link_diagnose_duplicate(peer, nic_pair, cause)) {
        WARN_ONCE("half of the cable to %s is idle: %s", peer->info.host, cause);
        return;
    }
    WARN_OF_FAULT(
        "%s does not reach %s on %s, although they share a subnet, so the job goes on without "
        "its bandwidth until it does; `braid doctor` finds the cause",
        link_nic_pair_nic(infos, nic_pair, own)->name,
        link_nic_pair_nic(infos, nic_pair, !own)->name, peer->info.host);
}

static void report_idle_half(const struct link_conn *conn) {
    char cause[2 * BASE_TEXT_MAX];
    if (is_in_use(conn) && link_diagnose_idle_half(conn, cause, sizeof cause))
        WARN_ONCE("half of the cable to %s is idle: %s", conn->peer->info.host, cause);
}

static void report_small_packets(const struct link_conn *conn) {
    if (!conn->spec.packet_max || !is_in_use(conn) || !link_nic_pair_is_direct(conn->spec.nic_pair))
        return;
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, conn->spec.nic_pair, own);
    WARN_ONCE("something between %s (MTU %u) and %s drops large packets, so those are kept to %u "
              "bytes, which is slower; raise the MTU of the switch's ports, and confirm it with "
              "`braid doctor`",
              nic->name, nic->mtu, conn->peer->info.host, conn->spec.packet_max);
}

bool link_report_explain_tcp(const struct link_peer *peer, char *cause, size_t size) {
    BASE_ASSERT(size >= BASE_TEXT_MAX);
    const struct link_peer_info *own = link_self();
    const struct link_peer_info *troubled = own->rdma_trouble[0] ? own : &peer->info;
    bool has_rdma = link_peer_info_has_rdma(own);
    bool peer_has_rdma = link_peer_info_has_rdma(&peer->info);
    if (peer->network.rests) {
        base_format(cause, size, "config->netName=Socket is set");
    } else if (troubled->rdma_trouble[0]) {
        base_format(cause, size, "on %s, %s", troubled->host, troubled->rdma_trouble);
    } else if (!has_rdma && !peer_has_rdma) {
        base_format(cause, size, "neither host has an active one; see `rdma link`");
        return false;
    } else if (has_rdma != peer_has_rdma) {
        base_format(cause, size,
                    "%s has no RDMA port with a RoCE v2 address; check `rdma link` there",
                    has_rdma ? peer->info.host : own->host);
    } else if (!link_diagnose_forbidden_rdma(peer, cause)) {
        base_format(cause, size, "no RDMA port of the one is cabled to the other; see `rdma link`");
        /* Only the dialling end knows whether it has tried and failed. */
        return link_contact_is_dialled_from_here(&peer->contact);
    }
    return true;
}

static void report_failed_rdma(const struct link_conn *conn) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    /* The answering end also hears nothing if the other could not connect its queue pair. */
    if (own && conn->drops_packets)
        return;
    const char *cure = !conn->drops_packets ? ""
                       : conn->misdirected
                           ? "; another device answers ARP for its address: run "
                             "`sysctl net.ipv4.conf.all.arp_ignore=1` on every node"
                           : "; check that no switch or firewall drops UDP port 4791";
    WARN_OF_FAULT(
        "%s to %s does not work (%s)%s. It is tried again now and then%s",
        link_conn_spec_traits(infos, &conn->spec, own).name, conn->peer->info.host, conn->why,
        conn->peer->contact.session.tier == LINK_TCP ? ", so the much slower TCP is used" : "",
        cure);
}

static void report_fallback(const struct link_peer *peer) {
    char cause[2 * BASE_TEXT_MAX];
    bool tried_rdma = false;
    bool tcp = peer->contact.session.tier == LINK_TCP;
    LIST_EACH (conn, peer->conns) {
        report_override(conn);
        report_idle_half(conn);
        report_small_packets(conn);
        report_misdirection(conn);
        if (conn->spec.tier != LINK_RDMA || peer->network.rests)
            continue;
        tried_rdma = true;
        if (conn->given_up)
            report_failed_rdma(conn);
    }
    if (tcp && !tried_rdma && link_report_explain_tcp(peer, cause, sizeof cause))
        WARN_OF_FAULT("%s is reached over TCP, which is much slower than RDMA: %s", peer->info.host,
                      cause);
}

/* The path by which slots have gone over the management network since they last had a better way;
 * or NULL. */
static const struct link_path *find_management_use(struct link_session *session) {
    LIST_EACH (path, session->paths) {
        if (path->traits.tier != LINK_MANAGEMENT)
            continue;
        path->carried &= session->tier >= LINK_MANAGEMENT;
        if (path->carried)
            return path;
    }
    return NULL;
}

static void report_management_use(struct link_peer *peer, const struct link_path *path) {
    struct link_distance distance;
    char cause[BASE_TEXT_MAX];
    bool is_cabled = link_map_find_distance(&link_locked_mesh()->map, peer->info.node, &distance);
    if (!is_cabled && link_diagnose_no_cable(peer, cause)) {
        base_warn("data for %s goes over the management network (%s), which is slow, because %s",
                  peer->info.host, path->traits.name, cause);
        return;
    }
    base_warn("data for %s goes over the management network (%s), which is slow, because %s, or "
              "set BRAID_MANAGEMENT=control to forbid it",
              peer->info.host, path->traits.name,
              is_cabled
                  ? "the processes that would relay it do not answer; see whether one is "
                    "stopped"
                  : "no working cable leads there, directly or through nodes on which this "
                    "job has a process; run a rank on each node between, or check the cables");
}

void link_report_traffic(void) {
    BASE_ASSERT(link_lock_is_held());
    static bool was_on_management;
    bool is_on_management = false;
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        struct link_peer *peer = (struct link_peer *)contact;
        bool is_due = peer->report_at && contact->mesh->now >= peer->report_at;
        if (peer->reported ? is_due : peer->trusted) {
            peer->reported = true;
            peer->report_at = 0;
            report_fallback(peer);
        }
        const struct link_path *path = find_management_use(&contact->session);
        if (path && !was_on_management && !is_on_management)
            report_management_use(peer, path);
        is_on_management |= path != NULL;
    }
    was_on_management = is_on_management;
}

/* Whether a better path still leaves the same device, so that its cable is sound. The dialling
 * end's device is the one to go by: at the other end, ARP may have led TCP to another. */
static bool only_stood_by(const struct link_conn *conn) {
    LIST_EACH (other, conn->peer->conns) {
        if (other->worked && !other->lost_at && other->spec.tier < conn->spec.tier &&
            other->spec.nic_pair.nics[0] == conn->spec.nic_pair.nics[0])
            return true;
    }
    return false;
}

/* Names the devices whose conns are lost, and returns the conn that was lost first; or NULL. */
static const struct link_conn *list_losses(const struct link_peer *peer, char *names, size_t size) {
    const struct link_conn *first = NULL;
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(peer, infos);
    uint32_t listed = 0;
    names[0] = '\0';
    LIST_EACH (conn, peer->conns) {
        if (!conn->lost_at || only_stood_by(conn))
            continue;
        struct link_nic_pair nic_pair = conn->spec.nic_pair;
        const struct fabric_nic *here = link_nic_pair_nic(infos, nic_pair, own);
        const struct fabric_nic *there = link_nic_pair_nic(infos, nic_pair, !own);
        uint32_t bit = 1U << (here ? nic_pair.nics[own] : FABRIC_NICS_MAX);
        if (!(listed & bit))
            base_append(names, size, "%s%s to %s", listed ? " and " : "",
                        !here              ? "a route"
                        : here->infiniband ? here->rdma_name
                                           : here->name,
                        !there              ? "a route"
                        : there->infiniband ? there->rdma_name
                                            : there->name);
        listed |= bit;
        if (!first || conn->lost_at < first->lost_at)
            first = conn;
    }
    return first;
}

/* A ConnectX keeps the MAC that a queue pair was given, and Soft-RoCE does not. */
static bool may_be_arp_flux(const struct link_conn *conn) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, conn->spec.nic_pair, own);
    if (!link_nic_pair_is_direct(conn->spec.nic_pair) || nic->down || conn->spec.tier > LINK_TCP)
        return false;
    if (conn->spec.tier == LINK_RDMA)
        return link_conn_is_misdirected(conn);
    return fabric_nic_answers_for_others(nic) &&
           link_nic_pair_has_arp_flux(infos, conn->spec.nic_pair);
}

static int64_t latest_loss(const struct link_peer *peer) {
    int64_t latest = 0;
    LIST_EACH (conn, peer->conns) {
        if (!only_stood_by(conn))
            latest = MAX(latest, conn->lost_at);
    }
    return latest;
}

/* Whether all that is lost is RDMA, on halves by which the peer has spoken since. */
static bool is_cable_sound(const struct link_peer *peer, int64_t now) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(peer, infos);
    LIST_EACH (conn, peer->conns) {
        if (!conn->lost_at || only_stood_by(conn) || now - conn->lost_at < GATHERING)
            continue;
        uint32_t half = link_conn_spec_traits(infos, &conn->spec, own).half;
        if (conn->spec.tier != LINK_RDMA ||
            !link_session_hears_by(&peer->contact.session, half, conn->lost_at + GATHERING / 2))
            return false;
    }
    return true;
}

/* Whether a connection has ended by neither silence nor loss of carrier, so that its cable probably
 * works. If the peer has said nothing since, it has probably ended, which takes a while to prove.
 */
static bool has_just_hung_up(const struct link_peer *peer, int64_t now) {
    LIST_EACH (conn, peer->conns) {
        if (conn->lost_at && now - conn->lost_at < BOOTSTRAP_LATE_AFTER &&
            conn->spec.tier != LINK_RDMA && !conn->fell_silent && !link_conn_lacks_carrier(conn))
            return true;
    }
    return false;
}

void link_report_health(struct link_peer *peer, int64_t now) {
    BASE_ASSERT(link_lock_is_held());
    const struct link_session *session = &peer->contact.session;
    char losses[2 * BASE_TEXT_MAX];
    char detour[BASE_TEXT_MAX] = "";
    const struct link_conn *first = list_losses(peer, losses, sizeof losses);
    LIST_EACH (conn, peer->reported ? peer->conns : NULL) {
        report_small_packets(conn);
        report_misdirection(conn);
    }
    if (!first && peer->warned_at)
        base_info("the cable between %s and %s is back in use", link_self()->host, peer->info.host);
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
    if (!goes_on && peer->contact.liveness.in_doubt && has_just_hung_up(peer, now))
        return;
    link_peer_describe_paths(peer, detour, sizeof detour);
    bool sound = is_cable_sound(peer, now);
    base_warn("%s between %s and %s %s%s: %s (%s). %s%s; it is used again once it is back%s",
              sound ? "RDMA" : "the cable", link_self()->host, peer->info.host,
              peer->warned_at ? "is still out" : "has failed",
              sound ? ", although their cable works" : "", losses, first->why,
              goes_on ? "The job goes on over " : "The job waits for it", goes_on ? detour : "",
              may_be_arp_flux(first)
                  ? ". This also happens when a half answers ARP for its twin: run `sysctl "
                    "net.ipv4.conf.all.arp_ignore=1` on every node"
                  : "");
    peer->warned_at = now;
}
