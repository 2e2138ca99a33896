/* The dialling end calls a new peer by every route at once, and goes by what answers. While a peer
 * stays unheard, either end does the same only to knock: to learn if the process is still there. */
#include "link/connect/connect.h"

#include <errno.h>

/* A route with no cable behind it never answers. It gets this long, beyond a few times what the
 * first answer took. */
#define PROBE_PATIENCE (250 * MILLISECOND)
/* When nothing at all has answered. It covers one lost SYN. */
#define SILENCE_PATIENCE (1500 * MILLISECOND)

struct probe {
    struct link_route route;
    struct bootstrap_conn *call;
    bool answered;
};

struct link_survey {
    struct link_peer *peer;
    bool knocking, tried_indirect;
    int64_t started_at, enough_at;
    uint32_t count;
    struct probe probes[2 * LINK_ROUTES_MAX];
};

static void on_proven(struct bootstrap_conn *call) {
    struct link_survey *survey = call->owner;
    int64_t now = base_now();
    survey->enough_at =
        MIN(survey->enough_at, now + PROBE_PATIENCE + MIN(3 * (now - survey->started_at), SECOND));
    survey->probes[call->label] = (struct probe){survey->probes[call->label].route, NULL, true};
    survey->peer->rebuffed_at = 0;
    bootstrap_conn_close(call);
}

/* Elsewhere the refusal may be another host's, or this one's: docker0 has one address on all. */
static bool only_the_peer_could_refuse(const struct link_card *const cards[2],
                                       struct link_route route) {
    if (!link_route_is_direct(route))
        return !link_route_nic(cards, route, 1);
    return link_route_nic(cards, route, 0)->role != FABRIC_LAST_RESORT;
}

static void on_ended(struct bootstrap_conn *call) {
    struct link_survey *survey = call->owner;
    struct link_peer *peer = survey->peer;
    const struct link_card *cards[2];
    char name[BASE_TEXT_MAX / 2];
    struct link_route route = survey->probes[call->label].route;
    int own = link_peer_cards(peer, cards);
    link_route_name(cards, route, false, own, name, sizeof name);
    survey->probes[call->label].call = NULL;
    if (call->error == ECONNREFUSED && survey->enough_at == INT64_MAX && !peer->rebuffed_at &&
        only_the_peer_could_refuse(cards, route))
        peer->rebuffed_at = base_now();
    link_lock();
    base_format(peer->trouble, sizeof peer->trouble, "port %u, %s: %s", peer->card.port, name,
                call->why);
    link_unlock();
}

static void probe_routes(struct link_survey *survey, bool direct) {
    static const struct bootstrap_handler handler = {.proven = on_proven, .ended = on_ended};
    const struct link_card *cards[2];
    struct link_routes routes;
    int own = link_peer_cards(survey->peer, cards);
    (direct ? link_routes_direct : link_routes_indirect)(cards, &routes);
    for (uint32_t i = 0; i < routes.count; i++) {
        struct bootstrap_place place = link_route_place(cards, routes.items[i], own);
        struct bootstrap_conn *call =
            bootstrap_loop_dial(&link_engine.board, &place, cards[!own]->key,
                                survey->started_at + link_engine.mesh.timeout, &handler, survey);
        if (call) {
            call->label = survey->count;
            survey->probes[survey->count++] = (struct probe){routes.items[i], call, false};
        }
    }
}

void link_survey_start(struct link_peer *peer, bool knocking) {
    struct link_survey *survey = peer->survey = malloc(sizeof *survey);
    if (!survey) {
        link_lock();
        link_session_lose(&peer->contact.session, "this process is out of memory");
        link_unlock();
        return;
    }
    *survey = (struct link_survey){
        .peer = peer, .knocking = knocking, .started_at = base_now(), .enough_at = INT64_MAX};
    probe_routes(survey, true);
}

void link_survey_end(struct link_peer *peer) {
    for (uint32_t p = 0; peer->survey && p < peer->survey->count; p++)
        if (peer->survey->probes[p].call)
            bootstrap_conn_close(peer->survey->probes[p].call);
    free(peer->survey);
    peer->survey = NULL;
}

static bool devices_have_answered(const struct link_routes *answered, struct link_route route) {
    for (uint32_t i = 0; i < answered->count; i++)
        if (memcmp(answered->items[i].nics, route.nics, sizeof route.nics) == 0)
            return true;
    return false;
}

static void conclude(struct link_peer *peer, const struct link_routes *answered) {
    const struct link_card *cards[2];
    struct link_choice choice;
    uint32_t peers = 0;
    uint32_t sharers = 1;
    struct link_routes cabled;
    link_peer_cards(peer, cards);
    link_routes_cabled(cards, answered, &cabled);
    link_lock();
    for (uint32_t i = 0; i < cabled.count; i++)
        peer->led_astray |= !devices_have_answered(answered, cabled.items[i]);
    LIST_EACH (contact, link_engine.mesh.contacts) {
        const struct link_card *card = &((const struct link_peer *)contact)->card;
        peers++;
        sharers += card->namespace == cards[0]->namespace && card->node != cards[0]->node;
    }
    link_choose(cards, answered, &cabled, transport_tcp_suits_streams(peers) ? sharers : 0,
                &choice);
    for (uint32_t i = 0; i < choice.count; i++) {
        struct link_way *way = link_way_find(peer, i);
        if (way)
            way->recipe = choice.recipes[i];
    }
    if (!answered->count && !peer->trouble[0])
        base_format(peer->trouble, sizeof peer->trouble, "none of its addresses answers");
    link_unlock();
    link_survey_end(peer);
}

/* Somebody gave these two devices, and no others of theirs, one subnet. */
static bool is_meant(const struct link_card *const cards[2], struct link_route route) {
    bool meant = link_route_is_direct(route);
    for (int end = 0; end < 2 && meant; end++) {
        const struct fabric_address *address = link_route_address(cards, route, end);
        meant = link_route_nic(cards, route, end)->role == FABRIC_DATA &&
                !fabric_address_is_scoped(address) &&
                !fabric_is_ambiguous(&cards[end]->fabric, address);
    }
    return meant;
}

/* A cable brings two halves. So where an odd number have answered, this is the route that is meant
 * to work and is likeliest to be the other; or NULL. With an even number, the routes that stay
 * silent are those of ports that lead elsewhere. */
static const struct link_route *missing_half(const struct link_survey *survey,
                                             const struct link_routes *answered) {
    const struct link_card *cards[2];
    const struct link_route *likeliest = NULL;
    uint32_t heard[2] = {0};
    link_peer_cards(survey->peer, cards);
    for (uint32_t i = 0; i < answered->count; i++)
        for (int end = 0; end < 2 && link_route_is_direct(answered->items[i]); end++)
            if (link_route_nic(cards, answered->items[i], end)->role == FABRIC_DATA)
                heard[end] |= 1U << answered->items[i].nics[end];
    if (MIN(__builtin_popcount(heard[0]), __builtin_popcount(heard[1])) % 2 == 0)
        return NULL;
    for (uint32_t p = 0; p < survey->count; p++) {
        const struct link_route *route = &survey->probes[p].route;
        if (!is_meant(cards, *route))
            continue;
        uint32_t ends_heard = (heard[0] >> route->nics[0] & 1) + (heard[1] >> route->nics[1] & 1);
        if (ends_heard == 1 || (ends_heard == 0 && !likeliest))
            likeliest = route;
    }
    return likeliest;
}

static void conclude_if_enough(struct link_survey *survey, const struct link_routes *answered,
                               int64_t waited_until) {
    /* One lost packet must not cost the job a half. */
    const struct link_route *missing = missing_half(survey, answered);
    if (waited_until - (missing ? SILENCE_PATIENCE : 0) < survey->enough_at)
        return;
    if (missing)
        link_report_missing_half(survey->peer, *missing);
    conclude(survey->peer, answered);
}

void link_survey_step(struct link_peer *peer, int64_t now) {
    struct link_survey *survey = peer->survey;
    struct link_routes answered = {0};
    bool connecting = false;
    bool greeting = false;
    for (uint32_t p = 0; p < survey->count; p++) {
        const struct bootstrap_conn *call = survey->probes[p].call;
        /* One that was refused on the spot is over before on_ended has heard of it. */
        bool accepted =
            call && call->state != BOOTSTRAP_CONNECTING && call->state != BOOTSTRAP_OVER;
        connecting |= call && !accepted;
        greeting |= accepted;
        if (survey->probes[p].answered && answered.count < LINK_ROUTES_MAX)
            answered.items[answered.count++] = survey->probes[p].route;
    }
    if (greeting)
        peer->rebuffed_at = 0;
    /* Something is there if it has accepted the connection, however slowly it greets. */
    if (greeting && now - 5 * SECOND < survey->enough_at)
        return;
    int64_t waited = now - survey->started_at;
    if (survey->knocking) {
        if (!connecting || waited >= PROBE_PATIENCE)
            link_survey_end(peer);
    } else if (answered.count) {
        conclude_if_enough(survey, &answered, connecting ? now : INT64_MAX);
    } else if (!survey->tried_indirect) {
        survey->tried_indirect = !connecting || waited >= PROBE_PATIENCE;
        /* The kernel would take the default route, which is the management network's. */
        if (survey->tried_indirect && !setting_is(SETTING_MANAGEMENT, "off"))
            probe_routes(survey, false);
    } else if (!connecting || waited >= SILENCE_PATIENCE) {
        conclude(peer, &answered);
    }
}
