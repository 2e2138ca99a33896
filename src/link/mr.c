/* Which RDMA devices may reach which rings. Every registration counts in full against the memlock
 * limit, so a ring is registered only with the devices that lead to its peer. One that does not fit
 * stays unregistered, and the transport stages its slots. */
#include "link/mr.h"

#include "link/state.h"

/* Held across calls that block, so the progress thread never takes it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Every ring that has been registered. Those that are back in their pool have no peer. */
static struct link_block **rings;
static uint32_t ring_count, ring_capacity;

static void reclaim(void) {
    for (uint32_t i = 0; i < ring_count; i++)
        if (!rings[i]->registered_for)
            transport_region_forget(&rings[i]->region, TRANSPORT_ALL_DEVICES);
}

void link_mr_reclaim(void) {
    BASE_ASSERT(!link_lock_is_held());
    base_lock(&lock);
    reclaim();
    base_unlock(&lock);
}

static bool register_ring(struct link_block *ring, uint32_t devices) {
    static bool warned;
    char why[BASE_TEXT_MAX];
    if (transport_region_register(&ring->region, devices, why))
        return true;
    reclaim();
    if (transport_region_register(&ring->region, devices, why))
        return true;
    /* The control thread may be waiting for this file's lock. */
    base_nonblocking_begin();
    if (!warned)
        base_warn("%s. The job goes on over RDMA, through smaller rings that the CPU copies to and "
                  "from, which is slower",
                  why);
    base_nonblocking_end();
    warned = true;
    return false;
}

static bool remember(struct link_block *ring) {
    for (uint32_t i = 0; i < ring_count; i++)
        if (rings[i] == ring)
            return true;
    if (!RESERVE(rings, ring_capacity, ring_count + 1))
        return false;
    rings[ring_count++] = ring;
    return true;
}

void link_mr_register_ring(struct link_peer *peer, struct link_block *ring) {
    BASE_ASSERT(!link_lock_is_held());
    base_lock(&lock);
    if (remember(ring)) {
        ring->registered_for = peer->contact.node;
        transport_region_forget(&ring->region, ~peer->rdma_devices);
        ring->is_staged = !register_ring(ring, peer->rdma_devices);
        /* One device's registration would take memory in which several small rings fit whole. */
        if (ring->is_staged)
            transport_region_forget(&ring->region, TRANSPORT_ALL_DEVICES);
    }
    base_unlock(&lock);
}

void link_mr_register_for_path(struct link_peer *peer, const struct transport_path *queue_pair) {
    BASE_ASSERT(!link_lock_is_held());
    uint32_t device = transport_verbs_device(queue_pair);
    base_lock(&lock);
    peer->rdma_devices |= device;
    for (uint32_t i = 0; i < ring_count; i++)
        if (rings[i]->registered_for == peer->contact.node && !rings[i]->is_staged)
            (void)register_ring(rings[i], device);
    base_unlock(&lock);
}
