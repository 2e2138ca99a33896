/* Finds the NIC pairs that reach a peer. For the control thread, and without the lock. */
#pragma once

#include "link/peer.h"

/* It sets `peer->probe_at` to when the next is due. */
void link_probe_start(struct link_peer *peer, struct bootstrap_loop *loop);
/* While `peer->probe` is set. In the end it gives the peer its further conns. */
void link_probe_step(struct link_peer *peer, int64_t now);
/* One end did not run for that long. */
void link_probe_excuse(struct link_peer *peer, int64_t length);
void link_probe_end(struct link_peer *peer);
