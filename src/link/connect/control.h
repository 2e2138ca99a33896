/* The control thread: it finds the conns to each peer, makes a path of each, and makes it again
 * whenever it is lost. It holds the links' lock only briefly, and never while it waits for the
 * network or a device. Private to this layer. */
#pragma once

#include "link/peer.h"

/* These two run while the links have no threads. The first sets `self->port`. */
result link_control_listen(struct link_peer_info *self);
void link_control_close(void);

void *link_control_run(void *unused);

/* For the mesh: on any thread, with the lock. */
void link_control_path_lost(struct link_contact *contact, const struct link_path *path);
void link_control_doubts(struct link_contact *contact);
void link_control_message(struct link_contact *contact, uint8_t kind, struct reader *message);
/* For a peer that has been taken out of the mesh. */
void link_control_forget(struct link_peer *peer);
