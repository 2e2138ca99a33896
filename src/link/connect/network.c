#include "link/connect/network.h"

#include "link/state.h"

enum { SERVICE_LEVEL_MAX = 15 };

void link_network_encode(struct link_network network, struct writer *writer) {
    put_u32(writer, network.net);
    put_u8(writer, network.has_class);
    put_u8(writer, network.traffic_class);
}

struct link_network link_network_merge(struct link_network own, struct reader *other) {
    struct link_network merged = {.net = get_count(other, LINK_NET_IB)};
    merged.has_class = get_u8(other);
    merged.traffic_class = get_u8(other);
    merged.net = MAX(merged.net, own.net);
    merged.has_class |= own.has_class;
    merged.traffic_class = MAX(merged.traffic_class, own.traffic_class);
    return merged;
}

/* NCCL takes the class for RoCE's traffic class and for InfiniBand's service level. */
struct transport_verbs_options link_network_verbs_options(const struct link_conn *conn) {
    struct transport_verbs_options options = *link_verbs_options();
    uint8_t traffic_class = conn->spec.traffic_class;
    if (!setting_text(SETTING_IB_TC))
        options.traffic_class = traffic_class;
    if (!setting_text(SETTING_IB_SL) && traffic_class <= SERVICE_LEVEL_MAX)
        options.service_level = traffic_class;
    return options;
}

/* What the living communicators with one peer ask between them. */
struct wishes {
    bool any_wants_sockets, any_takes_rdma;
    bool has_class, has_other_class;
    uint8_t traffic_class; /* of the newest that gives one */
};

static void add_wish(struct wishes *wishes, struct link_network network) {
    wishes->any_wants_sockets |= network.net == LINK_NET_SOCKET;
    wishes->any_takes_rdma |= network.net != LINK_NET_SOCKET;
    if (!network.has_class)
        return;
    if (!wishes->has_class)
        wishes->traffic_class = network.traffic_class;
    wishes->has_class = true;
    wishes->has_other_class |= network.traffic_class != wishes->traffic_class;
}

/* The newest group is first in the list. */
static struct wishes gather_wishes(const struct link_peer *peer) {
    struct wishes wishes = {0};
    LIST_EACH (group, link_groups()) {
        EACH_MEMBER (member, group) {
            if (member->peer == peer && !group->freed)
                add_wish(&wishes, member->network);
        }
    }
    return wishes;
}

static bool may_have_rdma(const struct link_peer *peer) {
    return peer->info.node != link_self()->node &&
           !link_peers_share_memory(link_self(), &peer->info) &&
           link_peer_info_has_rdma(link_self()) && link_peer_info_has_rdma(&peer->info);
}

void link_network_decide(const struct link_member *member) {
    BASE_ASSERT(link_lock_is_held());
    struct link_peer *peer = member->peer;
    bool asks = member->network.net == LINK_NET_SOCKET || member->network.has_class;
    if ((!asks && !peer->network.rests && !peer->network.traffic_class) ||
        !link_contact_is_dialled_from_here(&peer->contact) || !may_have_rdma(peer))
        return;
    struct wishes wishes = gather_wishes(peer);
    if (wishes.any_wants_sockets && wishes.any_takes_rdma)
        base_warn("the communicators with %s share their connections, and only some have "
                  "config->netName=Socket, so all use RDMA; set NCCL_NET=Socket to keep all off it",
                  peer->info.host);
    if (wishes.has_other_class && member->network.has_class)
        base_warn("the communicators with %s share their connections, and differ in "
                  "config->trafficClass, so all take the newest's, %u",
                  peer->info.host, wishes.traffic_class);
    bool rests = !wishes.any_takes_rdma;
    peer->network.has_changed |=
        rests != peer->network.rests || wishes.traffic_class != peer->network.traffic_class;
    peer->network.rests = rests;
    peer->network.traffic_class = wishes.traffic_class;
    link_peer_hand_to_control(peer);
}

void link_network_prepare(struct link_conn *conn) {
    BASE_ASSERT(link_lock_is_held());
    if (conn->spec.tier != LINK_RDMA)
        return;
    conn->spec.traffic_class = conn->peer->network.traffic_class;
    conn->given_up = conn->peer->network.rests;
}

/* The conn lets go of its path first, so that nobody takes this for a fault. */
static void close_quietly(struct link_conn *conn) {
    struct link_path *path = link_session_find_path(&conn->peer->contact.session, conn->path_id);
    conn->path_id = 0;
    conn->worked = conn->was_unheard = false;
    conn->given_up = true;
    conn->lost_at = conn->retry_at = 0;
    conn->failures = conn->rounds = 0;
    if (path)
        transport_break(path->transport, "a communicator asked for another kind of path");
    link_notify(LINK_PROGRESS_THREAD);
}

/* A new path may overtake the message, so that names the last of the old ones. */
static void announce(struct link_peer *peer) {
    uint8_t bytes[8];
    struct writer message = writer_on(bytes, sizeof bytes);
    put_u8(&message, LINK_SAY_NETWORK);
    put_u8(&message, peer->network.rests);
    put_u32(&message, peer->contact.last_id);
    link_session_say(&peer->contact.session, &message);
}

void link_network_apply(struct link_peer *peer) {
    link_lock();
    bool has_changed = peer->network.has_changed;
    link_unlock();
    if (!has_changed)
        return;
    LIST_EACH (conn, peer->conns) {
        if (conn->spec.tier == LINK_RDMA)
            link_conn_end_attempt(conn);
    }
    link_lock();
    announce(peer);
    LIST_EACH (conn, peer->conns) {
        if (conn->spec.tier != LINK_RDMA)
            continue;
        close_quietly(conn);
        link_network_prepare(conn);
        conn->is_late = conn->is_remade = true;
    }
    peer->network.has_changed = false;
    link_unlock();
}

void link_network_receive(struct link_peer *peer, struct reader *message) {
    BASE_ASSERT(link_lock_is_held());
    bool rests = get_u8(message);
    uint32_t last_id = get_u32(message);
    if (message->failed)
        return;
    peer->network.rests = rests;
    LIST_EACH (conn, peer->conns) {
        if (conn->spec.tier == LINK_RDMA && conn->path_id <= last_id)
            close_quietly(conn);
    }
}

bool link_network_is_settled(const struct link_peer *peer) {
    BASE_ASSERT(link_lock_is_held());
    LIST_EACH (conn, peer->conns) {
        if (conn->is_remade && !conn->worked && !conn->given_up)
            return false;
    }
    return !peer->network.has_changed &&
           !(peer->network.rests && peer->contact.session.tier == LINK_RDMA);
}
