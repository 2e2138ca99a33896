/* One attempt at a way: a call, an offer, and its answer. */
#include "link/connect/connect.h"

#include <errno.h>

/* A call to mend a way gets one more SYN. The first call of all gets BRAID_TIMEOUT. */
#define MENDING_PATIENCE (1500 * MILLISECOND)
/* One that ARP has led astray never gets through. */
#define ARP_PATIENCE (4 * SECOND)
#define ANSWER_PATIENCE (10 * SECOND)
/* A path that is back must prove itself, and for longer if it has come and gone before. */
#define PROBATION SECOND
#define PROBATION_AFTER_FLAP (2 * SECOND)
#define FLAP_MEMORY (30 * SECOND)

static void fail_attempt(struct link_way *way, enum link_failure failure, const char *why) {
    link_way_fail(way, failure, why);
    link_way_end_attempt(way);
}

static int64_t probation_for(const struct link_way *way) {
    if (!way->worked)
        return 0;
    bool flapped = way->earlier_loss_at && way->lost_at - way->earlier_loss_at < FLAP_MEMORY;
    return flapped ? PROBATION_AFTER_FLAP : PROBATION;
}

static bool prepare_transport(struct link_way *way, struct writer *endpoint,
                              char why[BASE_TEXT_MAX]) {
    if (way->recipe.tier == LINK_RDMA)
        return link_way_open_rdma(way, endpoint, why);
    if (way->recipe.tier != LINK_SHM || (way->arena = link_arena_open(-1, TRANSPORT_SHM_FIRST)))
        return true;
    base_format(why, BASE_TEXT_MAX, "cannot make shared memory: %m");
    way->peer->sharing_failed = true;
    return false;
}

static void send_offer(struct link_way *way, const struct writer *endpoint) {
    struct link_contact *contact = &way->peer->contact;
    uint8_t bytes[LINK_OFFER_MAX];
    struct writer offer = writer_on(bytes, sizeof bytes);
    link_card_encode(&link_engine.card, &offer);
    link_lock();
    put_u32(&offer, contact->incarnation);
    put_u8(&offer, !contact->session.ever_heard);
    put_u32(&offer, way->number);
    put_u32(&offer, way->offered_id = ++contact->last_id);
    put_u32(&offer, (uint32_t)(probation_for(way) / MILLISECOND));
    link_unlock();
    struct link_recipe recipe = way->recipe;
    recipe.has_alternative = link_way_has_alternative(way);
    link_recipe_encode(&recipe, &offer);
    put_blob(&offer, endpoint->bytes, endpoint->used);
    link_packet_fill(way, &offer);
    way->offered_at = base_now();
    way->deadline = MAX(way->deadline, way->offered_at + ANSWER_PATIENCE);
    bootstrap_conn_send(way->call, &offer, way->arena ? link_arena_fd(way->arena) : -1);
}

static void on_proven(struct bootstrap_conn *call) {
    struct link_way *way = call->owner;
    uint8_t bytes[LINK_ENDPOINT_MAX];
    struct writer endpoint = writer_on(bytes, sizeof bytes);
    char why[BASE_TEXT_MAX];
    if (!link_contact_is_dialled_from_here(&way->peer->contact))
        fail_attempt(way, LINK_CALL_FAILED, "it is there");
    else if (link_way_is_misdirected(way) && link_way_try_alternative(way))
        link_way_end_attempt(way);
    else if (!prepare_transport(way, &endpoint, why))
        fail_attempt(way, LINK_SETUP_FAILED, why);
    else
        send_offer(way, &endpoint);
}

static void take_acceptance(struct link_way *way, struct reader *answer) {
    int socket = -1;
    if (way->queue_pair) {
        struct reader endpoint = get_blob(answer);
        transport_verbs_connect(way->queue_pair, &endpoint);
        if (transport_is_broken(way->queue_pair)) {
            link_way_fail(way, LINK_SETUP_FAILED, way->queue_pair->fault);
            return;
        }
    } else if ((socket = bootstrap_conn_detach(way->call)) < 0) {
        link_way_fail(way, LINK_CALL_FAILED, "the connection broke");
        return;
    }
    bool misdirected = link_way_is_misdirected(way);
    link_lock();
    way->misdirected = misdirected;
    way->sized = true;
    link_way_adopt(way, way->offered_id, socket, probation_for(way));
    link_unlock();
}

static void on_answer(struct bootstrap_conn *call, struct reader *answer) {
    struct link_way *way = call->owner;
    char why[BASE_TEXT_MAX];
    enum link_verdict verdict = get_u8(answer);
    way->strikes = 0;
    if (verdict == LINK_ACCEPTED && !answer->failed) {
        take_acceptance(way, answer);
    } else if (verdict == LINK_SESSION_OVER) {
        link_lock();
        link_session_lose(&way->peer->contact.session, "it had given this process up for lost");
        link_unlock();
    } else if (verdict != LINK_MISDIRECTED || !link_way_try_alternative(way)) {
        get_text(answer, why, sizeof why);
        way->peer->sharing_failed = way->recipe.tier == LINK_SHM;
        link_way_fail(way, LINK_SETUP_FAILED, why);
    }
    link_way_end_attempt(way);
}

static void on_ended(struct bootstrap_conn *call) {
    struct link_way *way = call->owner;
    way->call = NULL;
    if (call->error == ECONNREFUSED && way->worked)
        way->peer->refused_at = base_now();
    fail_attempt(way, LINK_CALL_FAILED, call->why);
}

void link_way_dial(struct link_way *way, int64_t now) {
    static const struct bootstrap_handler handler = {on_proven, on_answer, on_ended};
    const struct link_card *cards[2];
    int own = link_peer_cards(way->peer, cards);
    const struct fabric_nic *nic = link_route_nic(cards, way->recipe.call, own);
    if (nic && nic->down) {
        link_way_fail(way, LINK_CALL_FAILED, "no carrier");
        return;
    }
    /* A device that has been away may have a new index. */
    if (nic && way->failures)
        link_control_rescan();
    struct bootstrap_place place = link_route_place(cards, way->recipe.call, own);
    if (way->sized) {
        link_lock();
        way->recipe.packet_max = 0;
        link_unlock();
    }
    way->sized = false;
    place.packet_max = link_packet_limit(way);
    if (own && !link_route_is_direct(way->recipe.call))
        place.address = way->caller;
    int64_t patience = way->worked ? MENDING_PATIENCE : link_engine.mesh.timeout;
    if (link_route_is_at_arps_mercy(cards, way->recipe.call))
        patience = MIN(patience, ARP_PATIENCE);
    way->deadline = now + patience;
    way->call = bootstrap_loop_dial(&link_engine.board, &place, way->peer->card.key, way->deadline,
                                    &handler, way);
    if (!way->call)
        link_way_fail(way, LINK_CALL_FAILED, "this process is out of memory");
}
