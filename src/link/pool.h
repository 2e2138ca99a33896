/* Blocks carved from slabs that are never given back: freeing pinned memory waits for every kernel
 * on the device, and a kernel may be waiting for us. Any thread may call. */
#pragma once

#include "transport/transport.h"

struct link_block {
    struct link_block *next; /* its taker's to use */
    struct link_pool *pool;
    uint8_t *bytes; /* the pool never touches them, so they may be device memory */
    size_t size;

    /* For a ring; see mr.c. */
    struct transport_region region;
    _Atomic uint64_t registered_for; /* the node of its peer, until it is given back; or 0 */
    bool is_staged;
};

typedef result link_allocator(void *owner, size_t size, uint8_t **bytes);

/* Ordinary host memory. */
link_allocator link_pool_map;

struct link_pool {
    link_allocator *allocate;
    void *owner;
    size_t slab_size;
    pthread_mutex_t lock;
    uint8_t *slab; /* the one being carved */
    size_t carved;
    struct link_block *free;
};

void link_pool_init(struct link_pool *pool, size_t slab_size, link_allocator *allocate,
                    void *owner);
/* A block keeps whatever its last user left in it. */
result link_pool_take(struct link_pool *pool, size_t size, struct link_block **block);
/* Accepts NULL. */
void link_pool_give(struct link_block *block);
