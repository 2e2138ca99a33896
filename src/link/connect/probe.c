/* The dialling end dials a new peer by every NIC pair at once, and makes conns of those that
 * answer. It goes on trying the devices that are left, for as long as the session lasts. */
#include "link/connect/probe.h"

#include <errno.h>

#include "fabric/diagnose.h"
#include "link/connect/arp.h"
#include "link/connect/conn.h"
#include "link/connect/diagnose.h"
#include "link/connect/network.h"
#include "link/connect/report.h"
#include "link/peer.h"
#include "link/state.h"

/* A NIC pair with no cable behind it never answers. It gets this long, beyond a few times what the
 * first answer took. */
#define PROBE_PATIENCE (250 * MILLISECOND)
/* When nothing at all has answered. It covers one lost SYN. */
#define SILENCE_PATIENCE (1500 * MILLISECOND)
/* How long a NIC pair that has accepted the call may be slower than the first to answer. */
#define HANDSHAKE_PATIENCE (5 * SECOND)
/* The same for a later probe, since another will follow. */
#define LATER_PATIENCE SECOND
/* Nothing reports a cable that begins to work without a change of carrier here. */
#define PROBE_EVERY (2 * SECOND)

struct attempt {
    struct link_nic_pair nic_pair;
    struct bootstrap_conn *handshake;
    bool answered;
    int error; /* as in a fabric_miss */
};

struct link_probe {
    struct link_peer *peer;
    struct bootstrap_loop *loop;
    bool is_first, tried_indirect;
    int64_t started_at, enough_at;
    uint32_t count;
    struct attempt attempts[3 * LINK_NIC_PAIRS_MAX];
};

static void on_proven(struct bootstrap_conn *handshake) {
    struct link_probe *probe = handshake->owner;
    int64_t now = base_now();
    probe->enough_at =
        MIN(probe->enough_at, now + PROBE_PATIENCE + MIN(3 * (now - probe->started_at), SECOND));
    probe->attempts[handshake->label] =
        (struct attempt){probe->attempts[handshake->label].nic_pair, NULL, true, 0};
    bootstrap_conn_close(handshake);
}

static void on_ended(struct bootstrap_conn *handshake) {
    struct link_probe *probe = handshake->owner;
    probe->attempts[handshake->label].handshake = NULL;
    probe->attempts[handshake->label].error = handshake->error;
}

static void dial_nic_pairs(struct link_probe *probe, const struct link_nic_pairs *nic_pairs) {
    static const struct bootstrap_handler handler = {.proven = on_proven, .ended = on_ended};
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(probe->peer, infos);
    for (uint32_t i = 0; i < nic_pairs->count; i++) {
        struct bootstrap_place place = link_nic_pair_place(infos, nic_pairs->items[i], own);
        struct bootstrap_conn *handshake =
            bootstrap_loop_dial(probe->loop, &place, infos[!own]->key, INT64_MAX, &handler, probe);
        if (handshake) {
            handshake->label = probe->count;
            probe->attempts[probe->count++] =
                (struct attempt){nic_pairs->items[i], handshake, false, ETIMEDOUT};
        }
    }
}

static bool devices_have_answered(const struct link_nic_pairs *answered,
                                  struct link_nic_pair nic_pair) {
    for (uint32_t i = 0; i < answered->count; i++)
        if (memcmp(answered->items[i].nics, nic_pair.nics, sizeof nic_pair.nics) == 0)
            return true;
    return false;
}

/* With the lock. The dialling end's conns are in the order of their numbers. */
static void list_specs(const struct link_peer *peer, struct link_choice *choice) {
    choice->count = 0;
    choice->rdma_rests = peer->network.rests;
    LIST_EACH (conn, peer->conns) {
        choice->specs[choice->count] = conn->spec;
        choice->specs[choice->count++].is_out = conn->worked && !conn->path_id;
    }
}

/* A node of the job would forward in its kernel, and far more slowly than it relays. */
static bool has_a_router(const struct link_peer_info *const infos[2],
                         struct link_nic_pair nic_pair) {
    struct fabric_address router;
    bool has = fabric_find_router(link_nic_pair_nic(infos, nic_pair, 0),
                                  link_nic_pair_address(infos, nic_pair, 0),
                                  link_nic_pair_address(infos, nic_pair, 1), &router);
    link_lock();
    LIST_EACH (contact, has ? link_locked_mesh()->contacts : NULL)
        has &= !fabric_has_address(&((const struct link_peer *)contact)->info.fabric, &router);
    link_unlock();
    return has;
}

/* Keeps those that could give the peer a further conn. */
static void keep_promising(const struct link_peer *peer, struct link_nic_pairs *nic_pairs) {
    const struct link_peer_info *infos[2];
    struct link_choice choice;
    uint32_t kept = 0;
    link_peer_infos(peer, infos);
    link_lock();
    list_specs(peer, &choice);
    link_unlock();
    enum fabric_role worst = link_choice_has_standby(infos, &choice) ? FABRIC_DATA
                             : choice.count                          ? FABRIC_MANAGEMENT
                                                                     : FABRIC_LAST_RESORT;
    for (uint32_t i = 0; i < nic_pairs->count; i++) {
        struct link_nic_pair nic_pair = nic_pairs->items[i];
        bool is_promising = !devices_have_answered(&peer->answered, nic_pair) &&
                            !link_choice_takes(&choice, false, nic_pair);
        if (link_nic_pair_is_direct(nic_pair))
            is_promising &= link_nic_pair_role(infos, nic_pair) <= worst;
        if (is_promising)
            nic_pairs->items[kept++] = nic_pair;
    }
    nic_pairs->count = kept;
}

static void keep_routed(const struct link_peer_info *const infos[2],
                        struct link_nic_pairs *nic_pairs) {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < nic_pairs->count; i++)
        if (has_a_router(infos, nic_pairs->items[i]))
            nic_pairs->items[kept++] = nic_pairs->items[i];
    nic_pairs->count = kept;
}

void link_probe_start(struct link_peer *peer, struct bootstrap_loop *loop) {
    const struct link_peer_info *infos[2];
    struct link_nic_pairs direct;
    struct link_nic_pairs routable;
    link_peer_infos(peer, infos);
    link_nic_pairs_direct(infos, &direct);
    link_nic_pairs_routable(infos, &routable);
    keep_promising(peer, &direct);
    keep_promising(peer, &routable);
    struct link_probe *probe = peer->probe = malloc(sizeof *probe);
    int64_t now = base_now();
    link_lock();
    if (!probe && !peer->probed_at)
        link_session_lose(&peer->contact.session, "this process is out of memory");
    /* Otherwise nothing is left to find, until a device changes or a path is lost. */
    bool has_more = direct.count || routable.count || !peer->answered.count || !probe;
    /* All peers' probes keep one beat, so that their sockets are not open all the time. */
    int64_t period = PROBE_EVERY * link_peer_crowding();
    peer->probe_at = has_more ? (now / period + 1) * period : INT64_MAX;
    link_unlock();
    if (!probe)
        return;
    *probe = (struct link_probe){.peer = peer,
                                 .loop = loop,
                                 .is_first = !peer->probed_at,
                                 .tried_indirect = peer->answered.count,
                                 .started_at = now,
                                 .enough_at = INT64_MAX};
    keep_routed(infos, &routable);
    dial_nic_pairs(probe, &direct);
    dial_nic_pairs(probe, &routable);
}

void link_probe_excuse(struct link_peer *peer, int64_t length) {
    struct link_probe *probe = peer->probe;
    if (!probe)
        return;
    probe->started_at += length;
    if (probe->enough_at != INT64_MAX)
        probe->enough_at += length;
}

void link_probe_end(struct link_peer *peer) {
    for (uint32_t p = 0; peer->probe && p < peer->probe->count; p++)
        if (peer->probe->attempts[p].handshake)
            bootstrap_conn_close(peer->probe->attempts[p].handshake);
    free(peer->probe);
    peer->probe = NULL;
}

static void explain_by_network(const struct link_probe *probe, char why[BASE_TEXT_MAX]) {
    const struct link_peer_info *infos[2];
    struct fabric_miss misses[COUNT_OF(probe->attempts)];
    int own = link_peer_infos(probe->peer, infos);
    uint16_t port = probe->peer->info.port;
    for (uint32_t p = 0; p < probe->count; p++)
        misses[p] = (struct fabric_miss){
            link_nic_pair_place(infos, probe->attempts[p].nic_pair, own).address,
            probe->attempts[p].error};
    enum fabric_cause cause =
        fabric_diagnose(&link_self()->fabric, misses, probe->count, port, why);
    if (cause < FABRIC_DROPPED)
        (void)link_diagnose_container(probe->peer, why);
    else if (cause == FABRIC_REFUSED)
        link_diagnose_refusal(probe->peer, why);
    else if (cause == FABRIC_STRANGER)
        base_format(why, BASE_TEXT_MAX, "some other program answers at its port %u", port);
}

/* For a probe that nothing has answered. */
static void explain_silence(const struct link_probe *probe, char why[BASE_TEXT_MAX]) {
    const struct link_peer_info *info = &probe->peer->info;
    for (const struct attempt *at = probe->attempts; at < probe->attempts + probe->count; at++) {
        errno = at->error ? at->error : ECONNRESET;
        if (at->handshake && bootstrap_conn_is_accepted(at->handshake)) {
            base_format(why, BASE_TEXT_MAX,
                        "its host takes calls at port %u, and it answers none; see whether it is "
                        "stopped",
                        info->port);
            return;
        }
        if (info->namespace == link_self()->namespace || fabric_error_is_local(errno)) {
            base_format(why, BASE_TEXT_MAX, "the call to its port %u failed: %m", info->port);
            return;
        }
    }
    explain_by_network(probe, why);
}

static void conclude(struct link_peer *peer, const struct link_nic_pairs *answers) {
    const struct link_peer_info *infos[2];
    struct link_nic_pairs *answered = &peer->answered;
    struct link_choice choice;
    uint32_t peers = 0;
    uint32_t sharers = 1;
    struct link_nic_pairs cabled;
    /* A device may have gained RDMA, with no new answer. */
    uint64_t versions = (uint64_t)link_self()->version + peer->info.version;
    bool is_first = peer->probe->is_first;
    if (!answered->count && !answers->count) {
        char why[BASE_TEXT_MAX];
        explain_silence(peer->probe, why);
        link_lock();
        memcpy(peer->trouble, why, sizeof why);
        link_unlock();
    }
    link_probe_end(peer);
    if (!is_first && !answers->count && versions == peer->chosen_versions)
        return;
    peer->chosen_versions = versions;
    for (uint32_t i = 0; i < answers->count; i++)
        link_nic_pairs_add(answered, answers->items[i]);
    link_peer_infos(peer, infos);
    link_nic_pairs_cabled(infos, answered, &cabled);
    link_lock();
    for (uint32_t i = 0; i < cabled.count && is_first; i++)
        peer->arp_broke_probe |= !devices_have_answered(answered, cabled.items[i]);
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        const struct link_peer_info *info = &((const struct link_peer *)contact)->info;
        peers++;
        sharers += info->namespace == infos[0]->namespace && info->node != infos[0]->node;
    }
    list_specs(peer, &choice);
    uint32_t known = choice.count;
    link_choose_conns(infos, answered, &cabled, transport_tcp_suits_streams(peers) ? sharers : 0,
                      &choice);
    for (uint32_t i = known; i < choice.count; i++) {
        struct link_conn *conn = link_conn_find(peer, i);
        if (!conn)
            break;
        conn->spec = choice.specs[i];
        conn->is_late = !is_first;
        link_network_prepare(conn);
    }
    link_unlock();
}

/* Whether these two devices, and no others of their hosts, were given one subnet. */
static bool is_dedicated_subnet(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair) {
    bool meant = link_nic_pair_is_direct(nic_pair) && !link_nic_pair_is_routed(infos, nic_pair);
    for (int end = 0; end < 2 && meant; end++) {
        const struct fabric_address *address = link_nic_pair_address(infos, nic_pair, end);
        meant = link_nic_pair_role(infos, nic_pair) == FABRIC_DATA &&
                !fabric_address_is_scoped(address) &&
                !fabric_is_ambiguous(&infos[end]->fabric, address);
    }
    return meant;
}

/* A cable brings two halves. So where an odd number have answered, this is the NIC pair that is
 * meant to work and is likeliest to be the other; or NULL. With an even number, the NIC pairs that
 * stay silent are those of ports that lead elsewhere. */
static const struct link_nic_pair *missing_half(const struct link_probe *probe,
                                                const struct link_nic_pairs *answered) {
    const struct link_peer_info *infos[2];
    const struct link_nic_pair *likeliest = NULL;
    uint32_t heard[2] = {0};
    link_peer_infos(probe->peer, infos);
    for (uint32_t i = 0; i < answered->count; i++)
        for (int end = 0; end < 2 && link_nic_pair_is_direct(answered->items[i]); end++)
            if (link_nic_pair_role(infos, answered->items[i]) == FABRIC_DATA)
                heard[end] |= 1U << answered->items[i].nics[end];
    if (MIN(__builtin_popcount(heard[0]), __builtin_popcount(heard[1])) % 2 == 0)
        return NULL;
    for (uint32_t p = 0; p < probe->count; p++) {
        const struct link_nic_pair *nic_pair = &probe->attempts[p].nic_pair;
        if (!is_dedicated_subnet(infos, *nic_pair))
            continue;
        uint32_t ends_heard =
            (heard[0] >> nic_pair->nics[0] & 1) + (heard[1] >> nic_pair->nics[1] & 1);
        if (ends_heard == 1 || (ends_heard == 0 && !likeliest))
            likeliest = nic_pair;
    }
    return likeliest;
}

static void conclude_if_enough(struct link_probe *probe, const struct link_nic_pairs *answered,
                               int64_t waited_until) {
    /* One lost packet must not cost the job a half. */
    const struct link_nic_pair *missing = probe->is_first ? missing_half(probe, answered) : NULL;
    if (waited_until - (missing ? SILENCE_PATIENCE : 0) < probe->enough_at)
        return;
    link_lock();
    if (missing)
        link_report_missing_half(probe->peer, *missing);
    link_unlock();
    conclude(probe->peer, answered);
}

static void dial_indirectly(struct link_probe *probe) {
    const struct link_peer_info *infos[2];
    struct link_nic_pairs nic_pairs;
    link_peer_infos(probe->peer, infos);
    link_nic_pairs_indirect(infos, &nic_pairs);
    /* The kernel would take the default route, which is the management network's. */
    if (!setting_is(SETTING_MANAGEMENT, "off"))
        dial_nic_pairs(probe, &nic_pairs);
    probe->tried_indirect = true;
}

void link_probe_step(struct link_peer *peer, int64_t now) {
    struct link_probe *probe = peer->probe;
    struct link_nic_pairs answered = {0};
    bool connecting = false;
    bool handshaking = false;
    for (uint32_t p = 0; p < probe->count; p++) {
        const struct bootstrap_conn *handshake = probe->attempts[p].handshake;
        bool accepted = handshake && bootstrap_conn_is_accepted(handshake);
        connecting |= handshake && !accepted;
        handshaking |= accepted;
        if (probe->attempts[p].answered)
            link_nic_pairs_add(&answered, probe->attempts[p].nic_pair);
    }
    /* Something is there if it has accepted the connection, however slow its handshake. */
    int64_t waited = now - probe->started_at;
    int64_t longest = probe->is_first ? link_timeout() : HANDSHAKE_PATIENCE;
    if (handshaking && now - HANDSHAKE_PATIENCE < probe->enough_at && waited < longest)
        return;
    if (answered.count)
        conclude_if_enough(probe, &answered, connecting ? now : INT64_MAX);
    else if (!probe->tried_indirect && (!connecting || waited >= PROBE_PATIENCE))
        dial_indirectly(probe);
    else if (!connecting || waited >= (probe->is_first ? SILENCE_PATIENCE : LATER_PATIENCE))
        conclude(peer, &answered);
}
