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

/* Naps, and returns whether there is time to look again. */
static bool waits_on(int64_t since) {
    /* A communicator that was aborted while in use is freed by the next init, destroy or abort. */
    comm_reap();
    base_sleep(20 * MILLISECOND);
    return base_now() - since < census_patience * SECOND;
}

void census_take(void) {
    for (int64_t since = base_now(); taken;)
        if (!waits_on(since))
            JOB_FAIL("leak: %zu bytes of rings", (size_t)taken);
    before = usage_now();
}

static void note_growth(char *text, const char *what, size_t from, size_t to, size_t slack) {
    if (to > from + slack)
        base_append(text, BASE_TEXT_MAX, " %s from %zu to %zu;", what, from, to);
}

static bool has_grown(char text[BASE_TEXT_MAX]) {
    struct usage now = usage_now();
    text[0] = '\0';
    note_growth(text, "bytes of rings", 0, taken, 0);
    note_growth(text, "threads", before.threads, now.threads, 0);
    note_growth(text, "descriptors", before.descriptors, now.descriptors, 0);
    /* CUDA's driver has a heap and mappings of its own. */
    if (device_is_gpu())
        return text[0];
    note_growth(text, "bytes of heap", before.heap, now.heap, HEAP_SLACK);
    /* Blocks of one size do not serve for another, so pools may map more than was ever taken. */
    note_growth(text, "bytes mapped", before.slots, now.slots, 2 * most_taken + MAPPED_SLACK);
    return text[0];
}

void census_compare(void) {
    char growth[BASE_TEXT_MAX];
    for (int64_t since = base_now(); has_grown(growth);)
        if (!waits_on(since))
            JOB_FAIL("leak:%s", growth);
}
