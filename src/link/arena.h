/* The memory that two processes on one host share: a sparse memfd, which has no name and goes when
 * they do. After the transport's queues it is a row of ring sets, each holding the rings into one
 * rank from one other. The layout is fixed, so either end can start on a ring without asking the
 * other, and only the rings in use take memory. Any thread may call. */
#pragma once

#include "link/link.h"

struct link_arena;
struct link_ring_set;

/* Makes the memfd if `fd` is -1, and otherwise takes it over. NULL, with errno, on failure. */
struct link_arena *link_arena_open(int fd, enum transport_shm_side side);
int link_arena_fd(const struct link_arena *arena);
void link_arena_close(struct link_arena *arena);

/* A ring set belongs to the receiving end of a pair, and has that pair's index there. */
result link_arena_ring_set(struct link_arena *arena, bool own, uint32_t index,
                           struct link_ring_set **ring_set);
/* Readies a ring set of this end for a new pair. */
void link_ring_set_reset(struct link_ring_set *ring_set);
uint8_t *link_ring_set_ring(const struct link_ring_set *ring_set, uint32_t channel);
/* The same ring at the executor's address. */
result link_ring_set_pin(struct link_ring_set *ring_set, uint32_t channel,
                         struct link_memory *memory, uint8_t **view);
