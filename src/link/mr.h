/* Rings as RDMA memory regions. Private to this layer. These block, so any thread but the progress
 * thread may call them, without the lock. */
#pragma once

#include "link/peer.h"

/* Before the ring is opened. */
void link_mr_register_ring(struct link_peer *peer, struct link_block *ring);
/* Before the path is adopted. */
void link_mr_register_for_path(struct link_peer *peer, const struct transport_path *queue_pair);
/* Frees the pinned memory that rings out of use still count for. */
void link_mr_reclaim(void);
