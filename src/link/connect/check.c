/* The kernel accepts a call for a process that is stopped, and answers its keepalives. So one call
 * that is held open shows for as long as need be that the process exists, and is reset when it
 * ends.
 */
#include "link/connect/check.h"

#include <errno.h>

#include "link/connect/diagnose.h"
#include "link/connect/offer.h"
#include "link/state.h"

/* A peer that has never been heard is probably still connecting. */
#define FIRST_CHECK_AFTER (600 * MILLISECOND)
/* How long such a peer's port must refuse. A firewall may refuse only this end's calls. */
#define REFUSAL_TIMEOUT (700 * MILLISECOND)
/* A process that runs has answered by then. */
#define HELD_AFTER (500 * MILLISECOND)
#define STEP_EVERY (100 * MILLISECOND)

enum outcome { PENDING, NO_WAY, REFUSED, ANSWERED };

struct call {
    struct link_nic_pair nic_pair;
    struct link_conn *conn;           /* whose addresses these are; or NULL */
    struct bootstrap_conn *handshake; /* while it is pending */
    enum outcome outcome;
    int64_t accepted_at; /* or 0 */
    bool redialled;
    bool is_guess;    /* so a refusal says nothing of the peer */
    bool has_session; /* when it asked. Before the first word, the other end may not have it */
};

struct link_check {
    struct link_peer *peer;
    struct bootstrap_loop *loop;
    int64_t began_at;
    uint32_t count;
    struct call calls[LINK_NIC_PAIRS_MAX];
};

static void end_call(struct call *call, enum outcome outcome) {
    if (call->handshake)
        bootstrap_conn_close(call->handshake);
    call->handshake = NULL;
    call->outcome = outcome;
}

static void on_proven(struct bootstrap_conn *handshake) {
    struct link_check *check = handshake->owner;
    uint8_t bytes[LINK_OFFER_MAX];
    struct writer query = writer_on(bytes, sizeof bytes);
    put_u8(&query, LINK_QUERY);
    link_peer_info_encode(link_self(), &query);
    link_lock();
    put_u32(&query, check->peer->contact.incarnation);
    check->calls[handshake->label].has_session = check->peer->contact.session.ever_heard;
    link_unlock();
    bootstrap_conn_send(handshake, &query, -1);
}

static void on_answer(struct bootstrap_conn *handshake, struct reader *answer) {
    struct link_check *check = handshake->owner;
    struct call *call = &check->calls[handshake->label];
    link_lock();
    if (get_u8(answer) == LINK_SESSION_OVER && call->has_session)
        link_liveness_take_rejection(&check->peer->contact);
    link_unlock();
    /* A process that has just woken may answer this before its heartbeats come. Its paths get a
     * whole round's time from now. */
    check->began_at = base_now();
    end_call(call, ANSWERED);
}

static void dial(struct link_check *check, struct call *call);

static void on_ended(struct bootstrap_conn *handshake) {
    struct link_check *check = handshake->owner;
    struct call *call = &check->calls[handshake->label];
    int error = handshake->error;
    bool was_closed = !error || error == ECONNRESET || error == EPIPE;
    call->handshake = NULL;
    /* The host has just spoken, so its paths have not fallen silent. They get a whole round's time
     * to be closed in their turn. */
    if (was_closed && call->accepted_at)
        check->began_at = base_now();
    /* A process that is ending may still have had its port. */
    if (was_closed && !call->redialled) {
        call->redialled = true;
        dial(check, call);
    } else {
        /* With no error, what answered was not the peer. */
        call->outcome = (!error || error == ECONNREFUSED) && !call->is_guess ? REFUSED : NO_WAY;
    }
}

static void dial(struct link_check *check, struct call *call) {
    static const struct bootstrap_handler handler = {on_proven, on_answer, on_ended};
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(check->peer, infos);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, call->nic_pair, own);
    struct bootstrap_place place = link_nic_pair_place(infos, call->nic_pair, own);
    if (own && call->conn && !link_nic_pair_is_direct(call->nic_pair))
        place.address = call->conn->dialler;
    place.packet_max = BOOTSTRAP_SAFE_PACKET;
    if (!nic || !nic->down)
        call->handshake =
            bootstrap_loop_dial(check->loop, &place, infos[!own]->key, INT64_MAX, &handler, check);
    call->outcome = call->handshake ? PENDING : NO_WAY;
    call->accepted_at = 0;
    if (call->handshake) {
        call->handshake->label = (uint32_t)(call - check->calls);
        bootstrap_conn_watch_host(call->handshake);
    }
}

static void begin_round(struct link_peer *peer, struct bootstrap_loop *loop, bool ever_heard,
                        int64_t now) {
    const struct link_peer_info *infos[2];
    struct link_nic_pairs direct = {0};
    struct link_check *check = peer->check = calloc(1, sizeof *check);
    if (!check)
        return;
    check->peer = peer;
    check->loop = loop;
    check->began_at = now;
    link_peer_infos(peer, infos);
    LIST_EACH (conn, peer->conns) {
        if (conn->spec.tier != LINK_RDMA && !conn->spec.stream.for_bulk)
            check->calls[check->count++] =
                (struct call){conn->spec.nic_pair, .conn = conn,
                              .is_guess = link_addressing_is_guessing(&conn->addressing)};
    }
    if (!ever_heard && !check->count)
        link_nic_pairs_direct(infos, &direct);
    for (uint32_t i = 0; i < direct.count; i++)
        check->calls[check->count++] = (struct call){.nic_pair = direct.items[i]};
    for (uint32_t i = 0; i < check->count; i++)
        dial(check, &check->calls[i]);
}

void link_check_end(struct link_peer *peer) {
    for (uint32_t i = 0; peer->check && i < peer->check->count; i++)
        end_call(&peer->check->calls[i], NO_WAY);
    free(peer->check);
    peer->check = NULL;
}

void link_check_excuse(struct link_peer *peer, int64_t absence) {
    /* A call may have restarted the round's time since this process woke. */
    if (peer->check)
        peer->check->began_at = MIN(peer->check->began_at + absence, base_now());
}

static void look_at_pending(struct call *call, int64_t now) {
    if (!call->handshake || !bootstrap_conn_is_accepted(call->handshake))
        return;
    if (!call->accepted_at)
        call->accepted_at = now;
    if (!bootstrap_conn_host_answers(call->handshake))
        end_call(call, NO_WAY);
}

void link_check_note_refusal(struct link_conn *conn) {
    if (!conn->refusal_mark)
        conn->refusal_mark = link_liveness_mark_refusal(&conn->peer->contact);
}

/* With the lock. */
static void weigh_refusal(const struct link_check *check, const struct call *call, int64_t now,
                          struct link_round *round) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(check->peer, infos);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, call->nic_pair, own);
    bool is_here = !link_nic_pair_nic(infos, call->nic_pair, 1);
    /* A process that has ended resets its connections too. So a firewall has refused this. */
    if (call->conn && call->conn->path_id) {
        round->accepted = true;
        round->held |= now - check->began_at >= HELD_AFTER;
        return;
    }
    if (call->conn)
        link_check_note_refusal(call->conn);
    /* Docker's bridge has the same address on every host, so this one may have refused. */
    bool counts = call->conn
                      ? link_liveness_believes(&check->peer->contact, call->conn->refusal_mark)
                      : is_here || nic->role != FABRIC_LAST_RESORT;
    bool is_cable = link_nic_pair_is_direct(call->nic_pair) && nic->role == FABRIC_DATA;
    round->refused |= counts;
    round->hung_up |= counts && call->conn && !call->conn->fell_silent;
    round->refused_at_cable |= counts && (is_here || is_cable);
}

/* With the lock. */
static struct link_round sum_up(const struct link_check *check, int64_t now) {
    struct link_round round = {.over = now - check->began_at >= LINK_ROUND_TIME};
    for (const struct call *call = check->calls; call < check->calls + check->count; call++) {
        bool is_open = call->outcome == PENDING && call->accepted_at;
        round.pending |= call->outcome == PENDING;
        round.accepted |= is_open || call->outcome == ANSWERED;
        round.held |= is_open && now - call->accepted_at >= HELD_AFTER;
        round.over &= !is_open;
        if (call->outcome == REFUSED)
            weigh_refusal(check, call, now, &round);
    }
    return round;
}

/* With the lock. One that is on the map has been heard by others, who will relay for it or mark it
 * dead. */
static void give_up_if_refused(struct link_peer *peer) {
    struct link_contact *contact = &peer->contact;
    char why[BASE_TEXT_MAX];
    int64_t refused_at = contact->liveness.refused_at;
    if (contact->session.ever_heard || contact->session.paths || !refused_at ||
        contact->mesh->now - refused_at < REFUSAL_TIMEOUT ||
        link_map_find(&contact->mesh->map, contact->node))
        return;
    link_diagnose_refusal(peer, why);
    link_session_lose(&contact->session, why);
}

/* With the lock. The path's own socket is open for as long as the process exists. */
static void check_by_shared_memory(struct link_contact *contact) {
    bool exists = contact->session.paths;
    link_liveness_take_round(contact, (struct link_round){.accepted = exists,
                                                          .held = exists,
                                                          .refused = !exists,
                                                          .refused_at_cable = !exists,
                                                          .hung_up = !exists});
    if (!exists)
        link_session_lose(&contact->session, "its process has ended");
}

/* With the lock. */
static bool is_wanted(const struct link_peer *peer) {
    const struct link_contact *contact = &peer->contact;
    return contact->liveness.in_doubt && peer->introduced &&
           (contact->session.ever_heard || peer->users);
}

int64_t link_check_next_step(const struct link_peer *peer) {
    return is_wanted(peer) || peer->check ? STEP_EVERY : 0;
}

void link_check_step(struct link_peer *peer, struct bootstrap_loop *loop, int64_t now) {
    struct link_contact *contact = &peer->contact;
    link_lock();
    bool ever_heard = contact->session.ever_heard;
    bool matters = is_wanted(peer);
    bool is_due = ever_heard || now - peer->wanted_at >= FIRST_CHECK_AFTER * link_peer_crowding();
    if (matters && peer->arena)
        check_by_shared_memory(contact);
    link_unlock();
    if (!matters || !is_due || peer->arena) {
        link_check_end(peer);
        return;
    }
    if (!peer->check)
        begin_round(peer, loop, ever_heard, now);
    if (!peer->check)
        return;
    for (uint32_t i = 0; i < peer->check->count; i++)
        look_at_pending(&peer->check->calls[i], now);
    link_lock();
    struct link_round round = sum_up(peer->check, now);
    link_liveness_take_round(contact, round);
    give_up_if_refused(peer);
    link_unlock();
    if (round.over)
        link_check_end(peer);
}
