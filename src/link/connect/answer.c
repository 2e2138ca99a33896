/* The listening end of a call that offers a path. */
#include "link/connect/connect.h"

#include <errno.h>

struct offer {
    struct link_card caller;
    uint32_t life, number, id;
    bool fresh;
    int64_t probation;
    struct link_recipe recipe;
    struct reader endpoint;
};

static bool read_offer(struct reader *message, struct offer *offer) {
    const struct link_card *cards[2] = {&offer->caller, &link_engine.card};
    link_card_decode(message, &offer->caller);
    offer->life = get_u32(message);
    offer->fresh = get_u8(message);
    offer->number = get_count(message, LINK_RECIPES_MAX - 1);
    offer->id = get_u32(message);
    offer->probation = get_count(message, LINK_PROBATION_MAX_MS) * MILLISECOND;
    offer->recipe = link_recipe_decode(cards, message);
    offer->endpoint = get_blob(message);
    return !message->failed && offer->id && offer->caller.node < link_engine.card.node;
}

/* NULL if the session is over at this end. */
static struct link_way *admit(const struct offer *offer) {
    link_lock();
    struct link_peer *peer = (struct link_peer *)link_mesh_admit(
        &link_engine.mesh, offer->caller.node, offer->life, offer->fresh);
    struct link_way *way = peer ? link_way_find(peer, offer->number) : NULL;
    if (way) {
        link_peer_introduce(peer, &offer->caller);
        way->recipe = offer->recipe;
        peer->in_control = true;
    }
    link_unlock();
    return way;
}

static enum link_verdict take_arena(struct link_way *way, struct bootstrap_conn *call,
                                    char why[BASE_TEXT_MAX]) {
    errno = call->dropped_fd ? EMFILE : EPROTO;
    if (call->received_fd >= 0 && !way->peer->arena) {
        way->arena = link_arena_open(call->received_fd, TRANSPORT_SHM_SECOND);
        call->received_fd = -1;
    }
    if (way->arena)
        return LINK_ACCEPTED;
    base_format(why, BASE_TEXT_MAX, "process %u cannot take shared memory: %m",
                link_engine.card.pid);
    base_warn("%s", why);
    way->peer->sharing_failed = true;
    return LINK_FAILED;
}

static enum link_verdict prepare(struct link_way *way, struct bootstrap_conn *call,
                                 struct offer *offer, struct writer *endpoint,
                                 char why[BASE_TEXT_MAX]) {
    if (way->recipe.tier == LINK_SHM)
        return take_arena(way, call, why);
    bool misdirected = link_way_is_misdirected(way);
    if (misdirected && way->recipe.has_alternative)
        return LINK_MISDIRECTED;
    link_lock();
    way->misdirected = misdirected;
    link_unlock();
    if (way->recipe.tier != LINK_RDMA)
        return LINK_ACCEPTED;
    if (!link_way_open_rdma(way, endpoint, why))
        return LINK_FAILED;
    transport_verbs_connect(way->queue_pair, &offer->endpoint);
    base_format(why, BASE_TEXT_MAX, "%s", way->queue_pair->fault);
    return transport_is_broken(way->queue_pair) ? LINK_FAILED : LINK_ACCEPTED;
}

static void send_answer(struct bootstrap_conn *call, const struct link_way *way,
                        enum link_verdict verdict, const struct writer *endpoint, const char *why) {
    uint8_t bytes[LINK_OFFER_MAX];
    struct writer answer = writer_on(bytes, sizeof bytes);
    put_u8(&answer, (uint8_t)verdict);
    if (verdict == LINK_ACCEPTED) {
        put_blob(&answer, endpoint->bytes, endpoint->used);
        link_packet_fill(way, &answer);
    } else {
        put_text(&answer, why);
    }
    bootstrap_conn_send(call, &answer, -1);
}

static void answer_offer(struct bootstrap_conn *call, struct offer *offer) {
    uint8_t bytes[LINK_ENDPOINT_MAX];
    struct writer endpoint = writer_on(bytes, sizeof bytes);
    char why[BASE_TEXT_MAX] = "";
    struct link_way *way = admit(offer);
    if (!way) {
        send_answer(call, way, LINK_SESSION_OVER, &endpoint, why);
        return;
    }
    link_way_end_attempt(way);
    way->caller = call->caller;
    enum link_verdict verdict = prepare(way, call, offer, &endpoint, why);
    send_answer(call, way, verdict, &endpoint, why);
    int socket = verdict == LINK_ACCEPTED && !way->queue_pair ? bootstrap_conn_detach(call) : -1;
    if (verdict == LINK_ACCEPTED && (way->queue_pair || socket >= 0)) {
        link_lock();
        link_way_adopt(way, offer->id, socket, offer->probation);
        link_unlock();
    } else if (verdict == LINK_ACCEPTED) {
        link_way_fail(way, LINK_CALL_FAILED, "the connection broke");
    } else if (verdict == LINK_FAILED) {
        link_way_fail(way, LINK_SETUP_FAILED, why);
    }
    link_way_end_attempt(way);
}

static void on_offer(struct bootstrap_conn *call, struct reader *message) {
    struct offer offer;
    if (read_offer(message, &offer))
        answer_offer(call, &offer);
    bootstrap_conn_close(call);
}

const struct bootstrap_handler link_answer_handler = {.message = on_offer};
