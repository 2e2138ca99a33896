/* Who is cabled to whom, as far as one process has heard. Each process says which others it is
 * adjacent to, and two are joined when both say so. It also names its suspects: neighbours that
 * have fallen silent, while nothing shows that their cable has failed. Pure. */
#pragma once

#include "base/base.h"

enum {
    LINK_HOPS_MAX = 15,
    LINK_ROUTES_EACH = 2, /* an even ring has two shortest ways to its far side */
    LINK_MAP_MAX = 4096,  /* processes */
    LINK_NEIGHBOURS_MAX = 1536,
    LINK_HOST_MAX = 64,
};

/* How far a node is by cable, if every suspect comes back. */
struct link_distance {
    uint32_t hops;
    uint64_t first; /* the node at the end of the first hop */
};

struct link_advert {
    uint64_t node;
    uint64_t version; /* the node's own count; LINK_PEER_DEAD once another has found it gone */
    uint64_t stamp;   /* the map's count of changes when this one was made */
    char host[LINK_HOST_MAX];
    uint32_t count, suspect_count, capacity;
    uint64_t *neighbours; /* in order; and after them the suspects */

    /* What the latest search found. */
    uint32_t hops, queued_after;
    uint32_t before[LINK_ROUTES_EACH];
    struct link_distance distance;
};

#define LINK_PEER_DEAD UINT64_MAX

/* Set `own`, and zero the rest. */
struct link_map {
    uint64_t own;
    struct link_advert *adverts; /* in order */
    uint32_t count, capacity;
    uint64_t stamp, searched_stamp;
};

/* The nodes from one end to the other. */
struct link_route {
    uint32_t hops;
    uint64_t nodes[LINK_HOPS_MAX + 1];
};

/* The pointer lasts until the map next changes. */
const struct link_advert *link_map_find(const struct link_map *map, uint64_t node);
bool link_advert_lists(const struct link_advert *advert, uint64_t node);
void link_advert_encode(const struct link_advert *advert, struct writer *writer);
/* Keeps the advert if it is news, and returns its node; else 0. May fail the reader. */
uint64_t link_map_take(struct link_map *map, struct reader *advert);
/* The advert of a dead node lists no neighbours. It goes to every contact, since the cables of its
 * neighbours may have failed too. */
void link_map_mark_dead(struct link_map *map, uint64_t node);
bool link_map_is_dead(const struct link_map *map, uint64_t node);
void link_map_free(struct link_map *map);

/* False if no cables lead there within LINK_HOPS_MAX. */
bool link_map_find_distance(struct link_map *map, uint64_t to, struct link_distance *distance);
/* Whether this process, or one that a route leads to, has `node` for a neighbour or a suspect. */
bool link_map_is_watched(struct link_map *map, uint64_t node);
bool link_map_joins(const struct link_map *map, uint64_t a, uint64_t b);
bool link_map_allows(const struct link_map *map, const struct link_route *route);
/* One of the shortest routes from `own`. False if there is none, or `which` would only repeat
 * an earlier one. */
bool link_map_find_route(struct link_map *map, uint64_t to, uint32_t which,
                         struct link_route *route);
