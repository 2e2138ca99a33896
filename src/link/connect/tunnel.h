/* Lets a rank reach a rendezvous through the sessions that it has, where no IP route leads there.
 * A tunnel is a local socket at each end, whose bytes travel as commands. The rendezvous seals them
 * from end to end, so the far end of a tunnel learns nothing. */
#pragma once

#include "link/peer.h"

/* A bootstrap_tunnel_opener. On any thread, without the lock. */
int link_tunnel_open(const struct bootstrap_maker *maker);
/* On any thread, with the lock: a LINK_SAY_TUNNEL. */
void link_tunnel_receive(struct link_peer *peer, struct reader *message);
/* On the control thread, without the lock. Returns when it is next due. */
int64_t link_tunnels_tend(int64_t now);
