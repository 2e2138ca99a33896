/* Which NIC pairs reach a peer. For the control thread, without the lock. */
#pragma once

#include "link/peer.h"

/* Sets `peer->probe` until it ends. Unless it is `liveness_only`, it ends by making the conns. */
void link_probe_start(struct link_peer *peer, struct bootstrap_loop *loop, bool liveness_only);
void link_probe_step(struct link_peer *peer, int64_t now);
void link_probe_end(struct link_peer *peer);
