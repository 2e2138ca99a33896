/* The size of packet that a way carries. A switch with a smaller MTU than the two ends drops large
 * packets in silence, so a path through it would greet well and stall on its first slot.
 *
 * So an offer and its answer each fill a packet. If the handshake's small packets pass and those do
 * not, twice running, the way is offered again with a smaller size. The evidence is the kernel's,
 * and so a peer that is merely slow to answer gives none. */
#include "link/connect/connect.h"

/* Long enough for TCP to make good a packet that was lost by chance. */
#define PATIENCE (500 * MILLISECOND)

enum {
    STRIKES = 2,
    ORDINARY_PACKET = 1500,
    ROCE_PACKET = 4200, /* holds the largest that RoCE sends */
};

/* 0 where the call says nothing of the path: it takes other devices, or none. */
static uint32_t packet_size(const struct link_way *way) {
    const struct link_recipe *recipe = &way->recipe;
    const struct link_card *cards[2];
    link_peer_cards(way->peer, cards);
    if (!link_route_is_direct(recipe->call) ||
        memcmp(&recipe->call, &recipe->route, sizeof recipe->call) != 0)
        return 0;
    uint32_t most = recipe->packet_max          ? recipe->packet_max
                    : recipe->tier == LINK_RDMA ? ROCE_PACKET
                                                : LINK_PACKET_MAX;
    for (int end = 0; end < 2; end++)
        most = MIN(most, link_route_nic(cards, recipe->route, end)->mtu);
    return most;
}

uint32_t link_packet_limit(const struct link_way *way) {
    if (way->recipe.tier != LINK_RDMA)
        return way->recipe.packet_max;
    uint32_t size = packet_size(way);
    return size ? size : BOOTSTRAP_SAFE_PACKET;
}

void link_packet_fill(const struct link_way *way, struct writer *message) {
    static const uint8_t zeros[LINK_PACKET_MAX];
    size_t size = MIN(packet_size(way), sizeof zeros);
    put_bytes(message, zeros, size - MIN(size, message->used));
}

bool link_packet_judge_offer(struct link_way *way, int64_t now) {
    uint32_t size = packet_size(way);
    if (!way->offered_at || now - way->offered_at < PATIENCE || size <= BOOTSTRAP_SAFE_PACKET ||
        !bootstrap_conn_is_losing_packets(way->call))
        return false;
    if (++way->strikes == STRIKES) {
        way->strikes = 0;
        link_lock();
        way->recipe.packet_max = size > ORDINARY_PACKET ? ORDINARY_PACKET : BOOTSTRAP_SAFE_PACKET;
        link_unlock();
    }
    return true;
}
