/* Memory for transit rings. The progress thread finds the need, and must not block; so the control
 * thread maps and registers it, and leaves it with the peer. */
#include "link/relay_pool.h"

#include "link/mr.h"
#include "link/state.h"

#define RETRY_AFTER (10 * SECOND)

struct link_block *link_relay_pool_take(struct link_contact *contact) {
    struct link_peer *peer = (struct link_peer *)contact;
    struct link_block *ring = peer->relay_pool;
    if (ring) {
        peer->relay_pool = ring->next;
    } else if (!peer->wants_relay_rings) {
        peer->wants_relay_rings = peer->in_control = true;
        link_notify(LINK_CONTROL_THREAD);
    }
    return ring;
}

void link_relay_pool_give(struct link_contact *contact, struct link_block *ring) {
    (void)contact;
    link_pool_give(ring);
}

void link_relay_pool_forget(struct link_peer *peer) {
    while (peer->relay_pool)
        link_pool_give(link_relay_pool_take(&peer->contact));
}

void link_relay_pool_fill(struct link_peer *peer) {
    static struct link_pool pool;
    static int64_t retry_at;
    link_lock();
    bool needed = peer->wants_relay_rings && !peer->relay_pool;
    link_unlock();
    if (!pool.allocate)
        link_pool_init(&pool, 0, link_pool_map, NULL);
    /* A relay needs two, one in each direction. */
    for (int i = 0; i < 2 && needed && base_now() >= retry_at; i++) {
        struct link_block *ring;
        if (link_pool_take(&pool, link_ring_bytes(LINK_TRANSIT), &ring) != OK) {
            retry_at = base_now() + RETRY_AFTER;
            return;
        }
        link_mr_register_ring(peer, ring);
        link_lock();
        ring->next = peer->relay_pool;
        peer->relay_pool = ring;
        peer->wants_relay_rings = false;
        link_unlock();
        link_notify(LINK_PROGRESS_THREAD);
    }
}
