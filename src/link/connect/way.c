/* What both ends do with a way. */
#include "link/connect/connect.h"

/* For the first word on a new path. Only a queue pair can be made and yet not work. */
#define SOCKET_PATIENCE (10 * SECOND)
#define QUEUE_PAIR_PATIENCE (2 * SECOND)

int link_peer_cards(const struct link_peer *peer, const struct link_card *cards[2]) {
    int own = !link_contact_is_dialled_from_here(&peer->contact);
    cards[own] = &link_engine.card;
    cards[!own] = &peer->card;
    return own;
}

struct link_way *link_way_find(struct link_peer *peer, uint32_t number) {
    struct link_way **at = &peer->ways;
    while (*at && (*at)->number != number)
        at = &(*at)->next;
    if (!*at && (*at = malloc(sizeof **at)))
        **at = (struct link_way){.peer = peer, .number = number};
    return *at;
}

void link_way_end_attempt(struct link_way *way) {
    if (way->call)
        bootstrap_conn_close(way->call);
    if (way->queue_pair)
        way->queue_pair->ops->close(way->queue_pair);
    if (way->arena)
        link_arena_close(way->arena);
    way->call = NULL;
    way->offered_at = 0;
    way->queue_pair = NULL;
    way->arena = NULL;
}

static bool open_queue_pair(struct link_way *way, struct writer *endpoint,
                            char why[BASE_TEXT_MAX]) {
    const struct link_card *cards[2];
    int own = link_peer_cards(way->peer, cards);
    struct transport_verbs_options options = link_engine.verbs;
    options.packet_max = way->recipe.packet_max;
    const struct fabric_nic *nic = link_route_nic(cards, way->recipe.route, own);
    options.roce_v1 = way->recipe.roce_v1;
    struct fabric_address address = options.roce_v1
                                        ? fabric_mac_address(nic)
                                        : *link_route_address(cards, way->recipe.route, own);
    if (address.gid_index == FABRIC_NO_GID) {
        base_format(why, BASE_TEXT_MAX, "%s has no RoCE v2 GID for its address", nic->name);
        return false;
    }
    way->queue_pair = transport_verbs_open(nic, &address, &options, endpoint, why);
    return way->queue_pair;
}

bool link_way_open_rdma(struct link_way *way, struct writer *endpoint, char why[BASE_TEXT_MAX]) {
    /* Since the last scan the GID may have moved, or the whole device have gone and come back. Or
     * the memlock limit may be taken up by rings that are out of use. */
    if (!open_queue_pair(way, endpoint, why)) {
        link_control_rescan();
        link_expose_reclaim();
        if (!open_queue_pair(way, endpoint, why))
            return false;
    }
    link_expose_to_path(way->peer, way->queue_pair);
    return true;
}

static struct transport_path *make_wire(struct link_way *way, int socket, int own) {
    struct transport_path *queue_pair = way->queue_pair;
    way->queue_pair = NULL;
    switch (way->recipe.tier) {
    case LINK_SHM:
        way->peer->arena = way->arena;
        way->arena = NULL;
        return transport_shm_open(link_arena_fd(way->peer->arena),
                                  socket < 0 ? TRANSPORT_SHM_LOOP
                                  : own      ? TRANSPORT_SHM_SECOND
                                             : TRANSPORT_SHM_FIRST,
                                  socket);
    case LINK_RDMA:
        return queue_pair;
    default:
        return transport_tcp_open(socket, way->recipe.stream, &way->peer->tcp);
    }
}

void link_way_adopt(struct link_way *way, uint32_t id, int socket, int64_t probation) {
    struct link_session *session = &way->peer->contact.session;
    const struct link_card *cards[2];
    int own = link_peer_cards(way->peer, cards);
    bool rdma = way->recipe.tier == LINK_RDMA;
    struct link_traits traits = link_recipe_traits(cards, &way->recipe, own);
    traits.patience = rdma ? QUEUE_PAIR_PATIENCE : SOCKET_PATIENCE;
    traits.probation = probation;

    struct link_path *earlier = link_session_find_path(session, way->path_id);
    if (earlier)
        transport_break(earlier->transport, "the other end gave it up");
    struct transport_path *wire = make_wire(way, socket, own);
    struct link_path *path = wire ? link_session_add_path(session, wire, id, &traits, !own) : NULL;
    if (!path) {
        link_session_lose(session, "this process is out of memory or threads");
        return;
    }
    /* The device may be new to the rings, and then so are their keys. */
    if (rdma)
        path->speaks_after = link_session_grant_again(session);
    way->path_id = id;
    /* The dialling end goes on trying a way that it has given up, and waits to see it work. */
    if (own)
        way->given_up = false;
    link_ring_bell(link_engine.progress_bell);
}
