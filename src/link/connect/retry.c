/* What follows a failed attempt at a conn. One that has worked is simply made again. One that never
 * has holds up an init, so it gets a second attempt, at other addresses if it can, and is then
 * given up. That lets the init go on, and the conn is still tried now and then. */
#include "link/connect/retry.h"

#include "link/connect/arp.h"
#include "link/connect/conn.h"
#include "link/peer.h"
#include "link/state.h"

#define RETRY_FIRST (10 * MILLISECOND)
#define RETRY_LONGEST (400 * MILLISECOND)
/* For a conn that has been given up. Only the attempts that get past the call grow rarer, since one
 * of those can block the control thread for a second. */
#define ROUND_FIRST SECOND
#define ROUND_LONGEST (60 * SECOND)

enum { DIALS_MAX = 3 }; /* that ARP may break before the conn is given up */

static bool is_dialled_from_here(const struct link_conn *conn) {
    return link_contact_is_dialled_from_here(&conn->peer->contact);
}

/* RoCE v1 has no congestion notices, so it is used only against ARP flux, where IPv6 is off. */
static bool can_turn_to_v1(const struct link_conn *conn) {
    const struct link_conn_spec *spec = &conn->spec;
    const struct link_peer_info *infos[2];
    link_peer_infos(conn->peer, infos);
    return spec->tier == LINK_RDMA && !spec->roce_v1 && !conn->v1_failed &&
           !link_nic_pair_is_routed(infos, spec->nic_pair) &&
           fabric_address_is_v4(link_nic_pair_address(infos, spec->nic_pair, 0)) &&
           link_nic_pair_nic(infos, spec->nic_pair, 0)->has_roce_v1 &&
           link_nic_pair_nic(infos, spec->nic_pair, 1)->has_roce_v1;
}

/* A conn that is guessing comes to the other family in its turn. */
static bool can_change_family(const struct link_conn *conn) {
    return conn->spec.has_alternative && !link_addressing_is_guessing(&conn->addressing);
}

bool link_conn_has_alternative(const struct link_conn *conn) {
    return is_dialled_from_here(conn) && (can_change_family(conn) || can_turn_to_v1(conn));
}

/* With the lock. */
static bool try_alternative(struct link_conn *conn) {
    struct link_conn_spec *spec = &conn->spec;
    if (!link_conn_has_alternative(conn))
        return false;
    if (!can_change_family(conn)) {
        spec->roce_v1 = true;
    } else {
        if (memcmp(&spec->setup, &spec->nic_pair, sizeof spec->setup) == 0)
            spec->setup = spec->alternative;
        spec->nic_pair = spec->alternative;
        spec->has_alternative = false;
        conn->addressing.has_worked = false;
    }
    return true;
}

bool link_conn_try_alternative(struct link_conn *conn) {
    link_lock();
    bool taken = try_alternative(conn);
    link_unlock();
    return taken;
}

bool link_conn_is_retried(const struct link_conn *conn) {
    BASE_ASSERT(link_lock_is_held());
    const struct link_peer *peer = conn->peer;
    if (conn->spec.tier == LINK_RDMA && peer->network.rests)
        return false;
    return conn->given_up && conn->spec.tier != LINK_SHM && is_dialled_from_here(conn) &&
           (peer->contact.session.ever_heard || (peer->users && conn->spec.tier != LINK_RDMA));
}

/* The two NIC pairs for the handshake take turns, so that a path can be mended by whichever
 * works. */
static bool try_spare_setup(struct link_conn *conn) {
    struct link_conn_spec *spec = &conn->spec;
    const struct link_peer_info *infos[2];
    link_peer_infos(conn->peer, infos);
    if (spec->tier != LINK_RDMA || !is_dialled_from_here(conn) ||
        (!link_nic_pair_has_arp_flux(infos, spec->setup) &&
         !link_nic_pair_has_arp_flux(infos, spec->spare_setup)))
        return false;
    struct link_nic_pair failed = spec->setup;
    spec->setup = spec->spare_setup;
    spec->spare_setup = failed;
    return true;
}

static bool has_another_attempt(struct link_conn *conn, enum link_failure failure) {
    if (failure != LINK_PATH_UNHEARD) {
        /* Connecting a queue pair fails if one request of ARP's is lost. */
        bool may_be_chance = failure == LINK_SETUP_FAILED && conn->spec.tier == LINK_RDMA &&
                             is_dialled_from_here(conn) && !conn->failures;
        return (conn->spec.has_alternative && try_alternative(conn)) || may_be_chance;
    }
    if (try_alternative(conn))
        return true;
    /* From here on the two versions take turns. */
    conn->v1_failed = conn->spec.roce_v1;
    conn->spec.roce_v1 = false;
    return false;
}

void link_conn_fail_locked(struct link_conn *conn, enum link_failure failure, const char *why) {
    BASE_ASSERT(link_lock_is_held());
    int64_t delay = MIN(RETRY_FIRST << MIN(conn->failures, 10), RETRY_LONGEST);
    bool has_spare =
        failure == LINK_DIAL_FAILED && try_spare_setup(conn) && conn->failures < DIALS_MAX;
    if (!conn->worked) {
        base_format(conn->why, sizeof conn->why, "%s", why);
        base_format(conn->peer->trouble, sizeof conn->peer->trouble, "%s", why);
        conn->drops_packets = failure == LINK_PATH_UNHEARD;
        if (!has_spare && !has_another_attempt(conn, failure)) {
            conn->given_up = true;
            delay = MIN(ROUND_FIRST << MIN(conn->rounds, 10), ROUND_LONGEST);
            conn->rounds = failure == LINK_DIAL_FAILED ? 0 : conn->rounds + 1;
        }
    }
    conn->retry_at = base_now() + delay;
    conn->failures++;
    conn->lost_offers = 0;
}

void link_conn_fail(struct link_conn *conn, enum link_failure failure, const char *why) {
    link_lock();
    link_conn_fail_locked(conn, failure, why);
    link_unlock();
}
