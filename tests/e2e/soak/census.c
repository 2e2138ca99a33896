/* A pool keeps the most blocks that were ever in use at once, and faults delay their return. So
 * mapped bytes could hide a leak of hundreds of rings, and the blocks themselves are counted. */
#include <stdio.h>

#include "comm/private.h"
#include "link/pool.h"
#include "link/slot.h"
#include "soak.h"
#include "support/usage.h"

enum {
    /* Queues keep their largest size, and a pool has a record for each block. */
    HEAP_SLACK = 256 << 10,
    /* Slabs that are partly carved, and the transit rings that relays keep. */
    MAPPED_SLACK = 64 << 20,
};

int census_patience;
static struct usage before;
static _Atomic size_t taken, most_taken; /* bytes */

/* These belong to the relays, which outlive communicators. */
static size_t counted_bytes(const struct link_block *block) {
    return block->size == ROUND_UP(link_ring_bytes(LINK_TRANSIT), 256) ? 0 : block->size;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names. */
__typeof__(link_pool_take) __real_link_pool_take, __wrap_link_pool_take;
__typeof__(link_pool_give) __real_link_pool_give, __wrap_link_pool_give;

result __wrap_link_pool_take(struct link_pool *pool, size_t size, struct link_block **block) {
    TRY(__real_link_pool_take(pool, size, block));
    size_t bytes = counted_bytes(*block);
    size_t now = atomic_fetch_add(&taken, bytes) + bytes;
    for (size_t most = most_taken; most < now;)
        (void)atomic_compare_exchange_weak(&most_taken, &most, now);
    return OK;
}

void __wrap_link_pool_give(struct link_block *block) {
    if (block)
        taken -= counted_bytes(block);
    __real_link_pool_give(block);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void await_rings(void) {
    for (int64_t deadline = base_now() + census_patience * SECOND; taken;
         base_sleep(10 * MILLISECOND)) {
        if (base_now() > deadline)
            JOB_FAIL("leak: %zu bytes of rings are in use, with no communicator", (size_t)taken);
        /* One that was aborted while in use is freed by the next init, destroy or abort. */
        comm_reap();
    }
}

void census_take(void) {
    await_rings();
    before = usage_now();
}

/* CUDA's driver has a heap and mappings of its own. Blocks of one size do not serve for another,
 * so the pools may map more than was ever taken at once. */
static const char *what_has_grown(struct usage now) {
    if (now.threads > before.threads)
        return "threads";
    if (now.descriptors > before.descriptors)
        return "descriptors";
    if (!device_is_gpu() && now.heap > before.heap + HEAP_SLACK)
        return "heap";
    if (!device_is_gpu() && now.slots > before.slots + 2 * most_taken + MAPPED_SLACK)
        return "mapped memory";
    return NULL;
}

void census_compare(void) {
    await_rings();
    int64_t deadline = base_now() + census_patience * SECOND;
    struct usage now = usage_now();
    for (; what_has_grown(now) && base_now() < deadline; now = usage_now())
        base_sleep(50 * MILLISECOND);
    (void)fprintf(stderr,
                  "census: threads %zu to %zu, descriptors %zu to %zu, heap %zu to %zu, mapped %zu "
                  "to %zu with at most %zu taken\n",
                  before.threads, now.threads, before.descriptors, now.descriptors, before.heap,
                  now.heap, before.slots, now.slots, (size_t)most_taken);
    if (what_has_grown(now))
        JOB_FAIL("leak: %s", what_has_grown(now));
}
