/* Spare transit rings, which the control thread makes and the mesh takes. Private to this layer. */
#pragma once

#include "link/peer.h"

/* For the mesh, with the lock. Where the first gives NULL, the control thread makes more. */
struct link_block *link_relay_pool_take(struct link_contact *contact);
void link_relay_pool_give(struct link_contact *contact, struct link_block *ring);
/* On the control thread, without the lock. */
void link_relay_pool_fill(struct link_peer *peer);
/* For a peer that has been taken out of the mesh. */
void link_relay_pool_forget(struct link_peer *peer);
