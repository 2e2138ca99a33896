/* The descriptors that end a nap of the progress thread. Only that thread uses them. */
#pragma once

#include <poll.h>

#include "link/protocol/mesh.h"

enum { LINK_ALARMS_MAX = 64 };

struct link_alarms {
    struct pollfd fds[LINK_ALARMS_MAX];
    nfds_t count;
    bool have_rung;  /* since they were last set */
    bool miss_slots; /* a slot could come by some path without ringing one */
};

/* With the lock. `own` comes first among them. False if the paths must be polled once more before a
 * nap. A standby path has only heartbeats, which a quiet process leaves for its next tick. */
bool link_alarms_set(struct link_alarms *alarms, int own, const struct link_mesh *mesh,
                     bool is_quiet);
/* Returns whether one has rung within that time. */
bool link_alarms_await(struct link_alarms *alarms, int64_t length);
