#include "link/pool.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { ALIGNMENT = 256 };

/* Guards every free list. Apart from a pool's lock, which is held while `allocate` blocks, because
 * the progress thread gives blocks back. */
static pthread_mutex_t lists = PTHREAD_MUTEX_INITIALIZER;

result link_pool_map(void *unused, size_t size, uint8_t **bytes) {
    (void)unused;
    *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*bytes == MAP_FAILED)
        return FAIL(ERR_SYSTEM, "cannot map %zu bytes for slots: %m; see `ulimit -v`", size);
    /* Copy-on-write after a fork would part the pages from the NIC that has registered them. */
    (void)madvise(*bytes, size, MADV_DONTFORK);
    return OK;
}

void link_pool_init(struct link_pool *pool, size_t slab_size, link_allocator *allocate,
                    void *owner) {
    *pool = (struct link_pool){.allocate = allocate, .owner = owner, .slab_size = slab_size};
    pthread_mutex_init(&pool->lock, NULL);
}

static struct link_block *reuse(struct link_pool *pool, size_t size) {
    base_lock(&lists);
    struct link_block **at = &pool->free;
    while (*at && (*at)->size != size)
        at = &(*at)->next;
    struct link_block *block = *at;
    if (block)
        *at = block->next;
    base_unlock(&lists);
    return block;
}

static result carve(struct link_pool *pool, struct link_block *block) {
    if (block->size > pool->slab_size / 2)
        return pool->allocate(pool->owner, block->size, &block->bytes);
    if (!pool->slab || pool->carved + block->size > pool->slab_size) {
        uint8_t *slab;
        TRY(pool->allocate(pool->owner, pool->slab_size, &slab));
        pool->slab = slab;
        pool->carved = 0;
    }
    block->bytes = pool->slab + pool->carved;
    pool->carved += block->size;
    return OK;
}

static result take_locked(struct link_pool *pool, size_t size, struct link_block **taken) {
    *taken = reuse(pool, size);
    if (*taken)
        return OK;
    struct link_block *block = malloc(sizeof *block);
    if (!block)
        return FAIL_MEMORY();
    *block = (struct link_block){.pool = pool, .size = size};
    result outcome = carve(pool, block);
    if (outcome != OK) {
        free(block);
        return outcome;
    }
    block->region = (struct transport_region){.base = block->bytes, .size = size};
    *taken = block;
    return OK;
}

result link_pool_take(struct link_pool *pool, size_t size, struct link_block **block) {
    base_lock(&pool->lock);
    result outcome = take_locked(pool, ROUND_UP(size, ALIGNMENT), block);
    base_unlock(&pool->lock);
    return outcome;
}

void link_pool_give(struct link_block *block) {
    if (!block)
        return;
    block->registered_for = 0;
    base_lock(&lists);
    block->next = block->pool->free;
    block->pool->free = block;
    base_unlock(&lists);
}
