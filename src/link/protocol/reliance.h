/* Who relies on this process as a relay. Each frame says whether a communicator needs its path, and
 * that word stands until the next frame's: a process that is silent may only lack a core. Pure. */
#pragma once

#include "link/protocol/map.h"

/* When it is full, the word that is oldest is dropped. */
enum { LINK_RELIANCES_MAX = 64 };

enum link_need {
    LINK_UNNEEDED,
    LINK_NEEDED, /* a control message of a path that a communicator needs */
    LINK_IN_USE, /* a slot */
};

struct link_reliance {
    struct link_route route;
    int64_t said_at;
    int64_t idle; /* for how long it has been heard with no slot */
};

/* Zero it. */
struct link_reliances {
    struct link_reliance standing[LINK_RELIANCES_MAX];
    uint32_t count;
};

/* A frame on that route has been passed on. */
void link_reliances_note(struct link_reliances *reliances, const struct link_route *route,
                         enum link_need need, int64_t now);
/* When the latest word that still stands was said, on a route whose processes all live; or 0. */
int64_t link_reliances_latest(const struct link_reliances *reliances, const struct link_map *map);

/* Idle time counts from here, since the ends may be just about to begin a call. */
void link_reliances_begin_exit(struct link_reliances *reliances);
/* Whether the exit must wait. No silence before `woke_at` counts. */
bool link_reliances_hold_exit(const struct link_reliances *reliances, const struct link_map *map,
                              int64_t woke_at, int64_t now);
