/* Rings of the real size, of which only a few lines are ever touched. The last one given back is
 * the first taken, and it is sealed meanwhile, so that any write to it shows. */
#include <sys/mman.h>

#include "sim.h"

enum { RINGS_MAX = 256, STRIDE = (5 << 20) + 4160, SEAL = 0x5a };

#define NOBODY UINT64_MAX

struct ring {
    struct link_block block;
    uint32_t channel;
    uint64_t tenant;
};

static struct transport_region memory;
static struct ring rings[RINGS_MAX];
static uint32_t made;
static struct link_block *spare;

static void fill(const struct ring *ring, int byte) {
    memset(ring->block.bytes, byte, link_ready_at(link_slots(ring->channel)));
    for (uint32_t place = 0; place < link_slots(ring->channel); place++)
        memset(ring->block.bytes + link_header_at(ring->channel, place), byte, sizeof(uint64_t));
}

static void check_seal(const struct ring *ring) {
    for (uint32_t place = 0; place < link_slots(ring->channel); place++) {
        const uint8_t *bytes = ring->block.bytes;
        if (bytes[link_freed_at(place)] != SEAL || bytes[link_ready_at(place)] != SEAL ||
            bytes[link_header_at(ring->channel, place)] != SEAL)
            sim_fail("a ring was written after it was quiet");
    }
}

static struct ring *make_ring(void) {
    if (!memory.base) {
        memory.size = (size_t)RINGS_MAX * STRIDE;
        memory.base = mmap(NULL, memory.size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
    if (memory.base == MAP_FAILED || made == RINGS_MAX)
        sim_fail("the simulator has run out of rings");
    rings[made].block =
        (struct link_block){.region = memory, .bytes = memory.base + (size_t)made * STRIDE};
    return &rings[made++];
}

struct link_block *sim_ring_take(uint32_t channel, uint64_t tenant) {
    struct ring *ring = (struct ring *)spare;
    if (ring) {
        spare = spare->next;
        check_seal(ring);
        sim_tallies.reused_rings++;
    } else {
        ring = make_ring();
    }
    ring->channel = channel;
    ring->tenant = tenant;
    memset(ring->block.bytes, 0, link_ready_at(link_slots(channel)));
    return &ring->block;
}

void sim_ring_give(struct link_block *block) {
    struct ring *ring = (struct ring *)block;
    if (!ring)
        return;
    ring->tenant = NOBODY;
    /* With no node left to write, the run is being cleared away. */
    if (!sim.node_count)
        return;
    fill(ring, SEAL);
    block->next = spare;
    spare = block;
}

static const struct ring *ring_around(const uint8_t *inside) {
    uintptr_t index = ((uintptr_t)inside - (uintptr_t)memory.base) / STRIDE;
    if (index >= made)
        sim_fail("a put names memory outside every ring");
    return &rings[index];
}

uint64_t sim_ring_tenant(const uint8_t *inside) {
    return ring_around(inside)->tenant;
}

void sim_ring_check_write(const uint8_t *start, uint64_t tenant) {
    const struct ring *ring = ring_around(start);
    const uint8_t *bytes = ring->block.bytes;
    if (ring->tenant != tenant)
        sim_fail("a ring was written after it was quiet");
    uint32_t offset = (uint32_t)(start - bytes);
    uint32_t place =
        (offset - LINK_RING_HEAD) / (LINK_PAYLOAD_ALIGNMENT + link_payload_max(ring->channel));
    uint32_t lead = link_payload_at(ring->channel, place) - offset;
    if (place >= link_slots(ring->channel) ||
        (lead != sizeof(struct link_header) && lead != LINK_PAYLOAD_ALIGNMENT))
        sim_fail("a put missed its slot");
    if (memcmp(bytes + link_ready_at(place), bytes + link_freed_at(place), sizeof(uint32_t)) != 0)
        sim_fail("a slot was written while its reader had it");
}

void sim_rings_end(void) {
    LIST_EACH (block, spare)
        check_seal((const struct ring *)block);
    for (uint32_t i = 0; i < made; i++)
        if (rings[i].tenant != NOBODY)
            sim_fail("a ring was never given back");
    made = 0;
    spare = NULL;
}
