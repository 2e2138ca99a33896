/* The size of packet that a conn carries. A switch with a smaller MTU than the two ends drops large
 * packets in silence, so a path through it would pass its handshake and stall on its first slot.
 *
 * So an offer and its answer each fill a packet. If the handshake's small packets pass and those do
 * not, twice running, the conn is offered again with a smaller size. The evidence is the kernel's,
 * and so a peer that is merely slow to answer gives none. */
#include "link/connect/mtu.h"

#include "link/connect/conn.h"
#include "link/peer.h"
#include "link/state.h"

/* Long enough for TCP to make good a packet that was lost by chance. */
#define PATIENCE (500 * MILLISECOND)

enum {
    LOST_OFFERS_MAX = 2,
    ORDINARY_PACKET = 1500,
    ROCE_PACKET = 4200, /* holds the largest that RoCE sends */
};

/* 0 where the handshake says nothing of the path: it takes other devices, or none. */
static uint32_t packet_size(const struct link_conn *conn) {
    const struct link_conn_spec *spec = &conn->spec;
    const struct link_peer_info *infos[2];
    link_peer_infos(conn->peer, infos);
    if (!link_nic_pair_is_direct(spec->setup) ||
        memcmp(&spec->setup, &spec->nic_pair, sizeof spec->setup) != 0)
        return 0;
    uint32_t most = spec->packet_max          ? spec->packet_max
                    : spec->tier == LINK_RDMA ? ROCE_PACKET
                                              : LINK_PACKET_MAX;
    for (int end = 0; end < 2; end++)
        most = MIN(most, link_nic_pair_nic(infos, spec->nic_pair, end)->mtu);
    return most;
}

uint32_t link_mtu_limit(const struct link_conn *conn) {
    if (conn->spec.tier != LINK_RDMA)
        return conn->spec.packet_max;
    uint32_t size = packet_size(conn);
    return size ? size : BOOTSTRAP_SAFE_PACKET;
}

void link_mtu_pad(const struct link_conn *conn, struct writer *message) {
    static const uint8_t zeros[LINK_PACKET_MAX];
    size_t size = MIN(packet_size(conn), sizeof zeros);
    put_bytes(message, zeros, size - MIN(size, message->used));
}

bool link_mtu_check_route(struct link_conn *conn) {
    uint32_t size = conn->spec.tier == LINK_RDMA ? packet_size(conn) : 0;
    uint32_t passes = size ? bootstrap_conn_path_mtu(conn->handshake) : 0;
    if (passes < BOOTSTRAP_SAFE_PACKET || passes >= size)
        return false;
    link_lock();
    conn->spec.packet_max = passes;
    link_unlock();
    return true;
}

bool link_mtu_check_offer(struct link_conn *conn, int64_t now) {
    uint32_t size = packet_size(conn);
    if (!conn->offered_at || now - conn->offered_at < PATIENCE || size <= BOOTSTRAP_SAFE_PACKET ||
        !bootstrap_conn_is_losing_packets(conn->handshake))
        return false;
    if (++conn->lost_offers == LOST_OFFERS_MAX) {
        conn->lost_offers = 0;
        link_lock();
        conn->spec.packet_max = size > ORDINARY_PACKET ? ORDINARY_PACKET : BOOTSTRAP_SAFE_PACKET;
        link_unlock();
    }
    return true;
}
