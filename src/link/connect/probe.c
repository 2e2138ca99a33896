/* The dialling end dials a new peer by every NIC pair at once, and makes conns of those that
 * answer. While a peer stays unheard, either end does the same only to learn whether the process is
 * alive. */
#include "link/connect/probe.h"

#include <errno.h>

#include "link/connect/arp.h"
#include "link/connect/conn.h"
#include "link/connect/report.h"
#include "link/peer.h"
#include "link/state.h"

/* A NIC pair with no cable behind it never answers. It gets this long, beyond a few times what the
 * first answer took. */
#define PROBE_PATIENCE (250 * MILLISECOND)
/* When nothing at all has answered. It covers one lost SYN. */
#define SILENCE_PATIENCE (1500 * MILLISECOND)

struct attempt {
    struct link_nic_pair nic_pair;
    struct bootstrap_conn *handshake;
    bool answered;
};

struct link_probe {
    struct link_peer *peer;
    struct bootstrap_loop *loop;
    bool liveness_only, tried_indirect;
    int64_t started_at, enough_at;
    uint32_t count;
    struct attempt attempts[2 * LINK_NIC_PAIRS_MAX];
};

static void on_proven(struct bootstrap_conn *handshake) {
    struct link_probe *probe = handshake->owner;
    int64_t now = base_now();
    probe->enough_at =
        MIN(probe->enough_at, now + PROBE_PATIENCE + MIN(3 * (now - probe->started_at), SECOND));
    probe->attempts[handshake->label] =
        (struct attempt){probe->attempts[handshake->label].nic_pair, NULL, true};
    probe->peer->probes_refused_at = 0;
    bootstrap_conn_close(handshake);
}

/* Elsewhere the refusal may be another host's, or this one's: docker0 has one address on all. */
static bool only_the_peer_could_refuse(const struct link_peer_info *const infos[2],
                                       struct link_nic_pair nic_pair) {
    if (!link_nic_pair_is_direct(nic_pair))
        return !link_nic_pair_nic(infos, nic_pair, 1);
    return link_nic_pair_nic(infos, nic_pair, 0)->role != FABRIC_LAST_RESORT;
}

static void on_ended(struct bootstrap_conn *handshake) {
    struct link_probe *probe = handshake->owner;
    struct link_peer *peer = probe->peer;
    const struct link_peer_info *infos[2];
    char name[BASE_TEXT_MAX / 2];
    struct link_nic_pair nic_pair = probe->attempts[handshake->label].nic_pair;
    int own = link_peer_infos(peer, infos);
    link_nic_pair_name(infos, nic_pair, false, own, name, sizeof name);
    probe->attempts[handshake->label].handshake = NULL;
    if (handshake->error == ECONNREFUSED && probe->enough_at == INT64_MAX &&
        !peer->probes_refused_at && only_the_peer_could_refuse(infos, nic_pair))
        peer->probes_refused_at = base_now();
    link_lock();
    base_format(peer->trouble, sizeof peer->trouble, "port %u, %s: %s", peer->info.port, name,
                handshake->why);
    link_unlock();
}

static void dial_nic_pairs(struct link_probe *probe, bool direct) {
    static const struct bootstrap_handler handler = {.proven = on_proven, .ended = on_ended};
    const struct link_peer_info *infos[2];
    struct link_nic_pairs nic_pairs;
    int own = link_peer_infos(probe->peer, infos);
    if (direct)
        link_nic_pairs_direct(infos, &nic_pairs);
    else
        link_nic_pairs_indirect(infos, &nic_pairs);
    for (uint32_t i = 0; i < nic_pairs.count; i++) {
        struct bootstrap_place place = link_nic_pair_place(infos, nic_pairs.items[i], own);
        struct bootstrap_conn *handshake =
            bootstrap_loop_dial(probe->loop, &place, infos[!own]->key,
                                probe->started_at + link_timeout(), &handler, probe);
        if (handshake) {
            handshake->label = probe->count;
            probe->attempts[probe->count++] =
                (struct attempt){nic_pairs.items[i], handshake, false};
        }
    }
}

void link_probe_start(struct link_peer *peer, struct bootstrap_loop *loop, bool liveness_only) {
    struct link_probe *probe = malloc(sizeof *probe);
    peer->probe = probe;
    if (!probe) {
        link_lock();
        link_session_lose(&peer->contact.session, "this process is out of memory");
        link_unlock();
        return;
    }
    *probe = (struct link_probe){.peer = peer,
                                 .loop = loop,
                                 .liveness_only = liveness_only,
                                 .started_at = base_now(),
                                 .enough_at = INT64_MAX};
    dial_nic_pairs(probe, true);
}

void link_probe_end(struct link_peer *peer) {
    for (uint32_t p = 0; peer->probe && p < peer->probe->count; p++)
        if (peer->probe->attempts[p].handshake)
            bootstrap_conn_close(peer->probe->attempts[p].handshake);
    free(peer->probe);
    peer->probe = NULL;
}

static bool devices_have_answered(const struct link_nic_pairs *answered,
                                  struct link_nic_pair nic_pair) {
    for (uint32_t i = 0; i < answered->count; i++)
        if (memcmp(answered->items[i].nics, nic_pair.nics, sizeof nic_pair.nics) == 0)
            return true;
    return false;
}

static void conclude(struct link_peer *peer, const struct link_nic_pairs *answered) {
    const struct link_peer_info *infos[2];
    struct link_choice choice;
    uint32_t peers = 0;
    uint32_t sharers = 1;
    struct link_nic_pairs cabled;
    link_peer_infos(peer, infos);
    link_nic_pairs_cabled(infos, answered, &cabled);
    link_lock();
    for (uint32_t i = 0; i < cabled.count; i++)
        peer->arp_broke_probe |= !devices_have_answered(answered, cabled.items[i]);
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        const struct link_peer_info *info = &((const struct link_peer *)contact)->info;
        peers++;
        sharers += info->namespace == infos[0]->namespace && info->node != infos[0]->node;
    }
    link_choose_conns(infos, answered, &cabled, transport_tcp_suits_streams(peers) ? sharers : 0,
                      &choice);
    for (uint32_t i = 0; i < choice.count; i++) {
        struct link_conn *conn = link_conn_find(peer, i);
        if (conn)
            conn->spec = choice.specs[i];
    }
    if (!answered->count && !peer->trouble[0])
        base_format(peer->trouble, sizeof peer->trouble, "none of its addresses answers");
    link_unlock();
    link_probe_end(peer);
}

/* Whether these two devices, and no others of their hosts, were given one subnet. */
static bool is_dedicated_subnet(const struct link_peer_info *const infos[2],
                                struct link_nic_pair nic_pair) {
    bool meant = link_nic_pair_is_direct(nic_pair);
    for (int end = 0; end < 2 && meant; end++) {
        const struct fabric_address *address = link_nic_pair_address(infos, nic_pair, end);
        meant = link_nic_pair_nic(infos, nic_pair, end)->role == FABRIC_DATA &&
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
            if (link_nic_pair_nic(infos, answered->items[i], end)->role == FABRIC_DATA)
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
    const struct link_nic_pair *missing = missing_half(probe, answered);
    if (waited_until - (missing ? SILENCE_PATIENCE : 0) < probe->enough_at)
        return;
    if (missing)
        link_report_missing_half(probe->peer, *missing);
    conclude(probe->peer, answered);
}

void link_probe_step(struct link_peer *peer, int64_t now) {
    struct link_probe *probe = peer->probe;
    struct link_nic_pairs answered = {0};
    bool connecting = false;
    bool handshaking = false;
    for (uint32_t p = 0; p < probe->count; p++) {
        const struct bootstrap_conn *handshake = probe->attempts[p].handshake;
        /* One that was refused on the spot is over before on_ended has heard of it. */
        bool accepted = handshake && handshake->state != BOOTSTRAP_CONNECTING &&
                        handshake->state != BOOTSTRAP_OVER;
        connecting |= handshake && !accepted;
        handshaking |= accepted;
        if (probe->attempts[p].answered && answered.count < LINK_NIC_PAIRS_MAX)
            answered.items[answered.count++] = probe->attempts[p].nic_pair;
    }
    if (handshaking)
        peer->probes_refused_at = 0;
    /* Something is there if it has accepted the connection, however slow its handshake. */
    if (handshaking && now - 5 * SECOND < probe->enough_at)
        return;
    int64_t waited = now - probe->started_at;
    if (probe->liveness_only) {
        if (!connecting || waited >= PROBE_PATIENCE)
            link_probe_end(peer);
    } else if (answered.count) {
        conclude_if_enough(probe, &answered, connecting ? now : INT64_MAX);
    } else if (!probe->tried_indirect) {
        probe->tried_indirect = !connecting || waited >= PROBE_PATIENCE;
        /* The kernel would take the default route, which is the management network's. */
        if (probe->tried_indirect && !setting_is(SETTING_MANAGEMENT, "off"))
            dial_nic_pairs(probe, false);
    } else if (!connecting || waited >= SILENCE_PATIENCE) {
        conclude(peer, &answered);
    }
}
