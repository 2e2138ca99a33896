/* What both ends do with a conn. */
#include "link/connect/conn.h"

#include <sodium.h>

#include "link/connect/devices.h"
#include "link/connect/network.h"
#include "link/connect/seal.h"
#include "link/mr.h"
#include "link/peer.h"
#include "link/state.h"

/* For the first word on a new path. Only a queue pair can be made and yet not work. */
#define SOCKET_PATIENCE (10 * SECOND)
#define QUEUE_PAIR_PATIENCE (2 * SECOND)

struct link_conn *link_conn_find(struct link_peer *peer, uint32_t number) {
    BASE_ASSERT(link_lock_is_held());
    struct link_conn **at = &peer->conns;
    while (*at && (*at)->number != number)
        at = &(*at)->next;
    if (*at)
        return *at;
    *at = malloc(sizeof **at);
    if (*at)
        **at = (struct link_conn){.peer = peer, .number = number};
    return *at;
}

void link_conn_end_attempt(struct link_conn *conn) {
    if (conn->handshake)
        bootstrap_conn_close(conn->handshake);
    if (conn->queue_pair)
        conn->queue_pair->ops->close(conn->queue_pair);
    if (conn->arena)
        link_arena_close(conn->arena);
    conn->handshake = NULL;
    conn->offered_at = 0;
    conn->queue_pair = NULL;
    conn->arena = NULL;
    sodium_memzero(conn->secret, sizeof conn->secret);
    sodium_memzero(&conn->keys, sizeof conn->keys);
}

bool link_conn_lacks_carrier(const struct link_conn *conn) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    const struct fabric_nic *nic = link_nic_pair_nic(infos, conn->spec.nic_pair, own);
    return nic && nic->down;
}

static bool open_queue_pair(struct link_conn *conn, struct writer *endpoint,
                            char why[BASE_TEXT_MAX]) {
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    struct transport_verbs_options options = link_network_verbs_options(conn);
    options.packet_max = conn->spec.packet_max;
    const struct fabric_nic *nic = link_nic_pair_nic(infos, conn->spec.nic_pair, own);
    options.roce_v1 = conn->spec.roce_v1;
    struct fabric_address address = options.roce_v1
                                        ? fabric_mac_address(nic)
                                        : *link_nic_pair_address(infos, conn->spec.nic_pair, own);
    if (address.gid_index == FABRIC_NO_GID) {
        base_format(why, BASE_TEXT_MAX, "%s has no RoCE v2 GID for its address", nic->name);
        return false;
    }
    conn->queue_pair = transport_verbs_open(nic, &address, &options, endpoint, why);
    return conn->queue_pair;
}

bool link_conn_open_rdma(struct link_conn *conn, struct writer *endpoint, char why[BASE_TEXT_MAX]) {
    BASE_ASSERT(!link_lock_is_held());
    /* Since the last scan the GID may have moved, or the whole device have gone and come back. Or
     * the memlock limit may be taken up by rings that are out of use. */
    if (!open_queue_pair(conn, endpoint, why)) {
        link_devices_rescan();
        link_mr_reclaim();
        if (!open_queue_pair(conn, endpoint, why))
            return false;
    }
    link_mr_register_for_path(conn->peer, conn->queue_pair);
    return true;
}

static struct transport_path *open_transport(struct link_conn *conn, int socket, int own) {
    struct transport_path *queue_pair = conn->queue_pair;
    conn->queue_pair = NULL;
    conn->is_loose = false;
    switch (conn->spec.tier) {
    case LINK_SHM:
        conn->peer->arena = conn->arena;
        conn->arena = NULL;
        return transport_shm_open(link_arena_fd(conn->peer->arena),
                                  socket < 0 ? TRANSPORT_SHM_LOOP
                                  : own      ? TRANSPORT_SHM_SECOND
                                             : TRANSPORT_SHM_FIRST,
                                  socket);
    case LINK_RDMA:
        return queue_pair;
    default:
        if (link_conn_is_sealed(conn))
            return transport_tcp_open_sealed(socket, &conn->keys);
        link_seal_keep_to_fabric(conn, socket);
        return transport_tcp_open(socket, conn->spec.stream, &conn->peer->tcp);
    }
}

void link_conn_adopt(struct link_conn *conn, uint32_t id, int socket, int64_t probation) {
    BASE_ASSERT(link_lock_is_held());
    struct link_session *session = &conn->peer->contact.session;
    const struct link_peer_info *infos[2];
    int own = link_peer_infos(conn->peer, infos);
    bool rdma = conn->spec.tier == LINK_RDMA;
    struct link_traits traits = link_conn_spec_traits(infos, &conn->spec, own);
    traits.patience = rdma ? QUEUE_PAIR_PATIENCE : SOCKET_PATIENCE;
    /* Shared memory cannot fail, and its socket tells of a process that ends. */
    if (conn->spec.tier == LINK_SHM)
        traits.patience = INT64_MAX;
    traits.probation = probation;

    struct link_path *earlier = link_session_find_path(session, conn->path_id);
    if (earlier)
        transport_break(earlier->transport, "the other end gave it up");
    struct transport_path *transport = open_transport(conn, socket, own);
    struct link_path *path =
        transport ? link_session_add_path(session, transport, id, &traits, !own) : NULL;
    if (!path) {
        link_session_lose(session, "this process is out of memory or threads");
        return;
    }
    /* The device may be new to the rings, and then so are their keys. */
    if (rdma)
        path->speaks_after = link_session_grant_again(session);
    conn->path_id = id;
    conn->refusal_mark = 0;
    /* The dialling end goes on trying a conn that it has given up, and waits to see it work. */
    if (own)
        conn->given_up = false;
    link_notify(LINK_PROGRESS_THREAD);
}
