/* The listening end of a handshake, which is offered a path or asked about the session. */
#include "link/connect/answer.h"

#include <errno.h>

#include "link/connect/arp.h"
#include "link/connect/conn.h"
#include "link/connect/devices.h"
#include "link/connect/mtu.h"
#include "link/connect/offer.h"
#include "link/connect/retry.h"
#include "link/connect/seal.h"
#include "link/peer.h"
#include "link/state.h"

struct offer {
    struct link_peer_info dialler;
    uint32_t incarnation, number, id;
    bool fresh;
    int64_t probation;
    struct link_conn_spec spec;
    struct reader endpoint;
    bool misdirected;
};

static bool read_offer(const struct link_peer_info *self, struct reader *message,
                       struct offer *offer) {
    const struct link_peer_info *infos[2] = {&offer->dialler, self};
    link_peer_info_decode(message, &offer->dialler);
    offer->incarnation = get_u32(message);
    offer->fresh = get_u8(message);
    offer->number = get_count(message, LINK_CONNS_MAX - 1);
    offer->id = get_u32(message);
    offer->probation = get_count(message, LINK_PROBATION_MAX_MS) * MILLISECOND;
    offer->spec = link_conn_spec_decode(infos, message);
    offer->endpoint = get_blob(message);
    offer->misdirected = get_u8(message);
    return !message->failed && offer->id && offer->dialler.node < self->node;
}

/* NULL if the session is over at this end. */
static struct link_conn *admit(const struct offer *offer) {
    link_lock();
    struct link_peer *peer = (struct link_peer *)link_mesh_admit(
        link_locked_mesh(), offer->dialler.node, offer->incarnation, offer->fresh);
    bool fits = peer && link_devices_take(peer, &offer->dialler);
    struct link_conn *conn = fits ? link_conn_find(peer, offer->number) : NULL;
    if (conn) {
        conn->spec = offer->spec;
        peer->in_control = true;
    }
    link_unlock();
    return conn;
}

static enum link_verdict take_arena(struct link_conn *conn, struct bootstrap_conn *handshake,
                                    char why[BASE_TEXT_MAX]) {
    errno = handshake->dropped_fd ? EMFILE : EPROTO;
    if (handshake->received_fd >= 0 && !conn->peer->arena) {
        conn->arena = link_arena_open(handshake->received_fd, TRANSPORT_SHM_SECOND);
        handshake->received_fd = -1;
    }
    if (conn->arena)
        return LINK_ACCEPTED;
    base_format(why, BASE_TEXT_MAX, "process %u cannot take shared memory: %m", link_self()->pid);
    base_warn("%s", why);
    conn->peer->sharing_failed = true;
    return LINK_FAILED;
}

static enum link_verdict prepare(struct link_conn *conn, struct bootstrap_conn *handshake,
                                 struct offer *offer, struct writer *endpoint,
                                 char why[BASE_TEXT_MAX]) {
    if (conn->spec.tier == LINK_SHM)
        return take_arena(conn, handshake, why);
    bool misdirected = link_conn_is_misdirected(conn);
    if (misdirected && conn->spec.has_alternative)
        return LINK_MISDIRECTED;
    link_lock();
    conn->misdirected = misdirected;
    conn->is_peer_misdirected = offer->misdirected;
    link_unlock();
    if (link_conn_is_sealed(conn)) {
        link_seal_begin(conn, endpoint);
        return link_seal_agree(conn, handshake, offer->endpoint, why) ? LINK_ACCEPTED : LINK_FAILED;
    }
    if (conn->spec.tier != LINK_RDMA)
        return LINK_ACCEPTED;
    if (!link_conn_open_rdma(conn, endpoint, why))
        return LINK_FAILED;
    transport_verbs_connect(conn->queue_pair, &offer->endpoint);
    base_format(why, BASE_TEXT_MAX, "%s", conn->queue_pair->fault);
    return transport_is_broken(conn->queue_pair) ? LINK_FAILED : LINK_ACCEPTED;
}

static void send_answer(struct bootstrap_conn *handshake, const struct link_conn *conn,
                        enum link_verdict verdict, const struct writer *endpoint, const char *why) {
    uint8_t bytes[LINK_OFFER_MAX];
    struct writer answer = writer_on(bytes, sizeof bytes);
    put_u8(&answer, (uint8_t)verdict);
    if (verdict == LINK_ACCEPTED) {
        put_blob(&answer, endpoint->bytes, endpoint->used);
        put_u8(&answer, conn->misdirected);
        link_mtu_pad(conn, &answer);
    } else {
        put_text(&answer, why);
    }
    bootstrap_conn_send(handshake, &answer, -1);
}

static void answer_offer(struct bootstrap_conn *handshake, struct offer *offer) {
    uint8_t bytes[LINK_ENDPOINT_MAX];
    struct writer endpoint = writer_on(bytes, sizeof bytes);
    char why[BASE_TEXT_MAX] = "";
    struct link_conn *conn = admit(offer);
    if (!conn) {
        send_answer(handshake, conn, LINK_SESSION_OVER, &endpoint, why);
        return;
    }
    link_conn_end_attempt(conn);
    conn->dialler = handshake->caller;
    enum link_verdict verdict = prepare(conn, handshake, offer, &endpoint, why);
    send_answer(handshake, conn, verdict, &endpoint, why);
    int socket =
        verdict == LINK_ACCEPTED && !conn->queue_pair ? bootstrap_conn_detach(handshake) : -1;
    if (verdict == LINK_ACCEPTED && (conn->queue_pair || socket >= 0)) {
        link_lock();
        link_conn_adopt(conn, offer->id, socket, offer->probation);
        link_unlock();
    } else if (verdict == LINK_ACCEPTED) {
        link_conn_fail(conn, LINK_DIAL_FAILED, "the connection broke");
    } else if (verdict == LINK_FAILED) {
        link_conn_fail(conn, LINK_SETUP_FAILED, why);
    }
    link_conn_end_attempt(conn);
}

/* The asker may have new addresses, and no path on which to tell of them. */
static void answer_query(struct bootstrap_conn *handshake, struct reader *query) {
    struct link_peer_info asker;
    link_peer_info_decode(query, &asker);
    uint32_t incarnation = get_u32(query);
    if (query->failed)
        return;
    link_lock();
    struct link_peer *peer = (struct link_peer *)link_mesh_find(link_locked_mesh(), asker.node);
    if (peer && link_devices_take(peer, &asker))
        peer->in_control = true;
    bool stands = link_mesh_has_session(link_locked_mesh(), asker.node, incarnation);
    link_unlock();
    bootstrap_conn_send_byte(handshake, stands ? LINK_ACCEPTED : LINK_SESSION_OVER);
}

static void on_request(struct bootstrap_conn *handshake, struct reader *message) {
    struct offer offer;
    if (get_u8(message) == LINK_QUERY)
        answer_query(handshake, message);
    else if (read_offer(link_self(), message, &offer))
        answer_offer(handshake, &offer);
    bootstrap_conn_close(handshake);
}

const struct bootstrap_handler link_answer_handler = {.message = on_request};
