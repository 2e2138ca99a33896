#include "link/protocol/reliance.h"

#include "link/protocol/session.h"

#define IDLE_MAX (2 * SECOND)
/* An end may pause, and its path must then be made again, which may take a second attempt. */
#define SILENCE_MAX (5 * SECOND)

static struct link_reliance *find(struct link_reliances *reliances,
                                  const struct link_route *route) {
    for (uint32_t i = 0; i < reliances->count; i++) {
        const struct link_route *known = &reliances->standing[i].route;
        if (known->hops == route->hops &&
            !memcmp(known->nodes, route->nodes, (route->hops + 1) * sizeof *route->nodes))
            return &reliances->standing[i];
    }
    return NULL;
}

/* A word takes over the idle time of the one that it replaces. Otherwise routes that keep replacing
 * each other would never count as idle. */
static struct link_reliance *make_room(struct link_reliances *reliances, int64_t now) {
    if (reliances->count < LINK_RELIANCES_MAX) {
        reliances->standing[reliances->count] = (struct link_reliance){.said_at = now};
        return &reliances->standing[reliances->count++];
    }
    struct link_reliance *oldest = reliances->standing;
    for (uint32_t i = 1; i < reliances->count; i++)
        if (reliances->standing[i].said_at < oldest->said_at)
            oldest = &reliances->standing[i];
    return oldest;
}

void link_reliances_note(struct link_reliances *reliances, const struct link_route *route,
                         enum link_need need, int64_t now) {
    struct link_reliance *word = find(reliances, route);
    if (need == LINK_UNNEEDED) {
        if (word)
            *word = reliances->standing[--reliances->count];
        return;
    }
    if (!word)
        word = make_room(reliances, now);
    int64_t idle = word->idle + MIN(now - word->said_at, 2 * LINK_HEARTBEAT);
    *word = (struct link_reliance){*route, now, need == LINK_IN_USE ? 0 : idle};
}

static bool has_lost_a_process(const struct link_route *route, const struct link_map *map) {
    for (uint32_t hop = 0; hop <= route->hops; hop++)
        if (link_map_is_dead(map, route->nodes[hop]))
            return true;
    return false;
}

int64_t link_reliances_latest(const struct link_reliances *reliances, const struct link_map *map) {
    int64_t latest = 0;
    for (uint32_t i = 0; i < reliances->count; i++) {
        const struct link_reliance *reliance = &reliances->standing[i];
        if (reliance->said_at > latest && !has_lost_a_process(&reliance->route, map))
            latest = reliance->said_at;
    }
    return latest;
}

void link_reliances_begin_exit(struct link_reliances *reliances) {
    for (uint32_t i = 0; i < reliances->count; i++)
        reliances->standing[i].idle = 0;
}

bool link_reliances_hold_exit(const struct link_reliances *reliances, const struct link_map *map,
                              int64_t woke_at, int64_t now) {
    for (uint32_t i = 0; i < reliances->count; i++) {
        const struct link_reliance *reliance = &reliances->standing[i];
        if (reliance->idle < IDLE_MAX && now - MAX(reliance->said_at, woke_at) < SILENCE_MAX &&
            !has_lost_a_process(&reliance->route, map))
            return true;
    }
    return false;
}
