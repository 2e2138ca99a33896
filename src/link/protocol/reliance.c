#include "link/protocol/reliance.h"

static struct link_reliance *find(struct link_reliances *reliances,
                                  const struct link_route *route) {
    for (uint32_t i = 0; i < reliances->count; i++) {
        const struct link_route *known = &reliances->standing[i].route;
        if (known->nodes[0] == route->nodes[0] &&
            known->nodes[known->hops] == route->nodes[route->hops])
            return &reliances->standing[i];
    }
    return NULL;
}

static struct link_reliance *make_room(struct link_reliances *reliances) {
    if (reliances->count < LINK_RELIANCES_MAX)
        return &reliances->standing[reliances->count++];
    struct link_reliance *oldest = reliances->standing;
    for (uint32_t i = 1; i < reliances->count; i++)
        if (reliances->standing[i].said_at < oldest->said_at)
            oldest = &reliances->standing[i];
    return oldest;
}

void link_reliances_note(struct link_reliances *reliances, const struct link_route *route,
                         bool is_needed, int64_t now) {
    struct link_reliance *known = find(reliances, route);
    if (is_needed)
        *(known ? known : make_room(reliances)) = (struct link_reliance){*route, now};
    else if (known)
        *known = reliances->standing[--reliances->count];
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
