/* The links' state for the whole process, and its lock. Private to this layer.
 *
 * The progress thread turns the sessions, and never blocks or calls CUDA. The control thread makes
 * connections. Application threads open groups and rings, and may turn the sessions too, as may
 * TCP's workers. One lock (link_lock, in link.h) guards the mesh, the peers and the groups. It is
 * not recursive, and no thread blocks while it holds it. */
#pragma once

#include "link/connect/peer_info.h"
#include "link/link.h"
#include "link/protocol/mesh.h"

/* These two run while the links have no threads. */
result link_state_open(const struct link_peer_info *self, const struct link_mesh_owner *owner);
void link_state_close(void);

/* Fails if the lock is taken, or if another thread waits for it. */
bool link_try_lock(void);
/* Whether a thread waits for the lock. */
bool link_lock_is_wanted(void);
/* Whether the calling thread holds it, or was taking it when a signal came. */
bool link_lock_is_held(void);
/* For an exit that has interrupted the links: from now on they are so for every thread. */
void link_abandon(void);

/* Any thread. These do not change once the threads run, but for this process's `fabric`, which only
 * the control thread may read without the lock. */
const struct link_peer_info *link_self(void);
const struct transport_verbs_options *link_verbs_options(void);
/* BRAID_TIMEOUT. */
int64_t link_timeout(void);

/* With the lock, and valid while it is held. Only the control thread changes the second. */
struct link_mesh *link_locked_mesh(void);
struct link_peer_info *link_locked_self(void);

/* Each thread sleeps on an eventfd. Any thread may notify it, with or without the lock. */
enum link_thread { LINK_PROGRESS_THREAD, LINK_CONTROL_THREAD, LINK_THREADS };
void link_notify(enum link_thread thread);
int link_eventfd(enum link_thread thread);
void link_eventfd_clear(enum link_thread thread);

/* Asks both threads to return. */
void link_request_stop(void);
bool link_is_stopping(void);

/* How long to sleep in a wait that has lasted `waited`: 1/64 of that, up to 10 ms, or `least`. */
static inline int64_t link_backoff(int64_t waited, int64_t least) {
    return MAX(least, MIN(waited / 64, 10 * MILLISECOND));
}
