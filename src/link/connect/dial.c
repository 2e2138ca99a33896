/* One attempt at a conn: a handshake, an offer, and its answer. */
#include "link/connect/dial.h"

#include <errno.h>

#include "link/connect/arp.h"
#include "link/connect/check.h"
#include "link/connect/conn.h"
#include "link/connect/devices.h"
#include "link/connect/mtu.h"
#include "link/connect/offer.h"
#include "link/connect/retry.h"
#include "link/connect/seal.h"
#include "link/peer.h"
#include "link/state.h"

/* A first dial has time for three SYNs, and a later one for two. TCP waits longer before each. */
#define FIRST_PATIENCE (3500 * MILLISECOND)
#define MENDING_PATIENCE (1500 * MILLISECOND)
/* Once it is accepted, a first dial gets BRAID_TIMEOUT; but not where ARP may turn it astray. */
#define ARP_PATIENCE (4 * SECOND)
#define ANSWER_PATIENCE (10 * SECOND)
/* A path that is back must prove itself, and for longer if it has come and gone before. */
#define PROBATION SECOND
#define PROBATION_AFTER_FLAP (2 * SECOND)
#define FLAP_MEMORY (30 * SECOND)

static void fail_attempt(struct link_conn *conn, enum link_failure failure, const char *why) {
    link_conn_fail(conn, failure, why);
    link_conn_end_attempt(conn);
}

static int64_t probation_for(const struct link_conn *conn) {
    if (!conn->worked)
        return 0;
    bool flapped = conn->earlier_loss_at && conn->lost_at - conn->earlier_loss_at < FLAP_MEMORY;
    return flapped ? PROBATION_AFTER_FLAP : PROBATION;
}

/* Where the kernel routes, only the connection shows which device it has chosen. */
static void bar_excluded_route(struct link_conn *conn) {
    struct fabric_address source;
    const struct fabric *fabric = &link_self()->fabric;
    if (conn->spec.tier != LINK_MANAGEMENT || link_nic_pair_is_direct(conn->spec.nic_pair) ||
        !bootstrap_conn_source(conn->handshake, &source))
        return;
    link_lock();
    for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++)
        for (uint32_t a = 0; a < nic->address_count && nic->excluded_tcp; a++)
            if (memcmp(nic->addresses[a].bytes, source.bytes, sizeof source.bytes) == 0)
                conn->spec.tier = LINK_CONTROL_ONLY;
    link_unlock();
}

static bool prepare_transport(struct link_conn *conn, struct writer *endpoint,
                              char why[BASE_TEXT_MAX]) {
    if (conn->spec.tier == LINK_RDMA)
        return link_conn_open_rdma(conn, endpoint, why);
    bar_excluded_route(conn);
    if (link_conn_is_sealed(conn))
        link_seal_begin(conn, endpoint);
    if (conn->spec.tier != LINK_SHM)
        return true;
    conn->arena = link_arena_open(-1, TRANSPORT_SHM_FIRST);
    if (conn->arena)
        return true;
    base_format(why, BASE_TEXT_MAX, "cannot make shared memory: %m");
    conn->peer->sharing_failed = true;
    return false;
}

static void send_offer(struct link_conn *conn, const struct writer *endpoint, bool misdirected) {
    struct link_contact *contact = &conn->peer->contact;
    uint8_t bytes[LINK_OFFER_MAX];
    struct writer offer = writer_on(bytes, sizeof bytes);
    put_u8(&offer, LINK_OFFER);
    link_peer_info_encode(link_self(), &offer);
    link_lock();
    put_u32(&offer, contact->incarnation);
    put_u8(&offer, !contact->session.ever_heard);
    put_u32(&offer, conn->number);
    conn->offered_id = ++contact->last_id;
    put_u32(&offer, conn->offered_id);
    put_u32(&offer, (uint32_t)(probation_for(conn) / MILLISECOND));
    link_unlock();
    struct link_conn_spec spec = conn->spec;
    spec.has_alternative = link_conn_has_alternative(conn);
    link_conn_spec_encode(&spec, &offer);
    put_blob(&offer, endpoint->bytes, endpoint->used);
    put_u8(&offer, misdirected);
    link_mtu_pad(conn, &offer);
    conn->offered_at = base_now();
    conn->deadline = MAX(conn->deadline, conn->offered_at + ANSWER_PATIENCE);
    bootstrap_conn_send(conn->handshake, &offer, conn->arena ? link_arena_fd(conn->arena) : -1);
}

static void on_proven(struct bootstrap_conn *handshake) {
    struct link_conn *conn = handshake->owner;
    uint8_t bytes[LINK_ENDPOINT_MAX];
    struct writer endpoint = writer_on(bytes, sizeof bytes);
    char why[BASE_TEXT_MAX];
    if (!link_contact_is_dialled_from_here(&conn->peer->contact)) {
        fail_attempt(conn, LINK_DIAL_FAILED, "it is there");
        return;
    }
    bool misdirected = link_conn_is_misdirected(conn);
    if (misdirected && link_conn_try_alternative(conn))
        link_conn_end_attempt(conn);
    else if (!prepare_transport(conn, &endpoint, why))
        fail_attempt(conn, LINK_SETUP_FAILED, why);
    else
        send_offer(conn, &endpoint, misdirected);
}

static void take_acceptance(struct link_conn *conn, struct reader *answer) {
    char why[BASE_TEXT_MAX];
    int socket = -1;
    struct reader endpoint = get_blob(answer);
    bool is_peer_misdirected = get_u8(answer);
    if (link_conn_is_sealed(conn) && !link_seal_agree(conn, conn->handshake, endpoint, why)) {
        link_conn_fail(conn, LINK_SETUP_FAILED, why);
        return;
    }
    if (conn->queue_pair) {
        transport_verbs_connect(conn->queue_pair, &endpoint);
        if (transport_is_broken(conn->queue_pair)) {
            link_conn_fail(conn, LINK_SETUP_FAILED, conn->queue_pair->fault);
            return;
        }
    } else {
        socket = bootstrap_conn_detach(conn->handshake);
        if (socket < 0) {
            link_conn_fail(conn, LINK_DIAL_FAILED, "the connection broke");
            return;
        }
    }
    bool misdirected = link_conn_is_misdirected(conn);
    link_lock();
    conn->misdirected = misdirected;
    conn->is_peer_misdirected = is_peer_misdirected;
    conn->sized = true;
    link_conn_adopt(conn, conn->offered_id, socket, probation_for(conn));
    link_unlock();
}

static void on_answer(struct bootstrap_conn *handshake, struct reader *answer) {
    struct link_conn *conn = handshake->owner;
    char why[BASE_TEXT_MAX];
    enum link_verdict verdict = get_u8(answer);
    conn->lost_offers = 0;
    if (verdict == LINK_ACCEPTED && link_mtu_check_route(conn)) {
        /* It is offered again, with smaller packets. */
    } else if (verdict == LINK_ACCEPTED && !answer->failed) {
        take_acceptance(conn, answer);
    } else if (verdict == LINK_SESSION_OVER) {
        link_lock();
        link_liveness_take_rejection(&conn->peer->contact);
        link_unlock();
    } else if (verdict != LINK_MISDIRECTED || !link_conn_try_alternative(conn)) {
        get_text(answer, why, sizeof why);
        conn->peer->sharing_failed = conn->spec.tier == LINK_SHM;
        link_conn_fail(conn, LINK_SETUP_FAILED, why);
    }
    link_conn_end_attempt(conn);
}

static void on_ended(struct bootstrap_conn *handshake) {
    struct link_conn *conn = handshake->owner;
    conn->handshake = NULL;
    link_lock();
    if (handshake->error == ECONNREFUSED && !link_addressing_is_guessing(&conn->addressing))
        link_check_note_refusal(conn);
    link_unlock();
    fail_attempt(conn, LINK_DIAL_FAILED, handshake->why);
}

/* Another conn that borrows this one's NIC pair for its handshakes follows it. */
static void readdress(struct link_conn *conn, const struct link_peer_info *const infos[2],
                      int64_t now) {
    link_lock();
    struct link_nic_pair old = conn->spec.nic_pair;
    struct link_nic_pair chosen =
        link_addressing_choose(&conn->addressing, infos, &conn->spec, now);
    LIST_EACH (each, conn->peer->conns) {
        struct link_conn_spec *spec = &each->spec;
        bool follows = each == conn || memcmp(&spec->setup, &spec->nic_pair, sizeof old) != 0;
        if (follows && memcmp(&spec->setup, &old, sizeof old) == 0)
            spec->setup = chosen;
        if (memcmp(&spec->spare_setup, &old, sizeof old) == 0)
            spec->spare_setup = chosen;
    }
    conn->spec.nic_pair = chosen;
    link_unlock();
}

void link_conn_dial(struct link_conn *conn, struct bootstrap_loop *loop, int64_t now) {
    BASE_ASSERT(!link_lock_is_held());
    static const struct bootstrap_handler handler = {on_proven, on_answer, on_ended};
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, conn->spec.setup, own);
    if (nic && nic->down) {
        link_conn_fail(conn, LINK_DIAL_FAILED, "no carrier");
        return;
    }
    /* A device that has been away may have a new index. */
    if (nic && conn->failures)
        link_devices_rescan();
    if (!own)
        readdress(conn, infos, now);
    struct bootstrap_place place = link_nic_pair_place(infos, conn->spec.setup, own);
    if (conn->sized) {
        link_lock();
        conn->spec.packet_max = 0;
        link_unlock();
    }
    conn->sized = false;
    place.packet_max = link_mtu_limit(conn);
    if (own && !link_nic_pair_is_direct(conn->spec.setup))
        place.address = conn->dialler;
    bool is_first = !conn->worked && !conn->given_up;
    int64_t patience = is_first ? link_timeout() : MENDING_PATIENCE;
    if (link_nic_pair_has_arp_flux(infos, conn->spec.setup))
        patience = MIN(patience, ARP_PATIENCE);
    conn->deadline = now + patience;
    conn->connect_deadline = now + MIN(patience, FIRST_PATIENCE);
    conn->handshake =
        bootstrap_loop_dial(loop, &place, conn->peer->info.key, INT64_MAX, &handler, conn);
    if (!conn->handshake)
        link_conn_fail(conn, LINK_DIAL_FAILED, "this process is out of memory");
}
