#include "link/protocol/map.h"

#include <stdlib.h>

#define NOWHERE UINT32_MAX

/* The index of the node's advert, or the one that it would take. */
static uint32_t position_of(const struct link_map *map, uint64_t node) {
    uint32_t low = 0;
    for (uint32_t high = map->count; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (map->adverts[middle].node < node)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct link_advert *find(const struct link_map *map, uint64_t node) {
    uint32_t at = position_of(map, node);
    return at < map->count && map->adverts[at].node == node ? &map->adverts[at] : NULL;
}

const struct link_advert *link_map_find(const struct link_map *map, uint64_t node) {
    return find(map, node);
}

static int by_value(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

bool link_advert_lists(const struct link_advert *advert, uint64_t node) {
    return advert->count &&
           bsearch(&node, advert->neighbours, advert->count, sizeof node, by_value);
}

void link_advert_encode(const struct link_advert *advert, struct writer *writer) {
    put_u64(writer, advert->node);
    put_u64(writer, advert->version);
    put_text(writer, advert->host);
    put_u32(writer, advert->count);
    put_u32(writer, advert->suspect_count);
    put_bytes(writer, advert->neighbours,
              (advert->count + advert->suspect_count) * sizeof *advert->neighbours);
}

/* A full map makes room by forgetting whoever has been dead longest. */
static bool make_room(struct link_map *map) {
    struct link_advert *oldest = NULL;
    if (map->count < LINK_MAP_MAX)
        return RESERVE(map->adverts, map->capacity, map->count + 1);
    for (struct link_advert *advert = map->adverts; advert < map->adverts + map->count; advert++)
        if (advert->version == LINK_PEER_DEAD && (!oldest || advert->stamp < oldest->stamp))
            oldest = advert;
    if (!oldest)
        return false;
    free(oldest->neighbours);
    memmove(oldest, oldest + 1, (size_t)(map->adverts + --map->count - oldest) * sizeof *oldest);
    return true;
}

static struct link_advert *insert(struct link_map *map, uint64_t node) {
    if (!make_room(map))
        return NULL;
    uint32_t at = position_of(map, node);
    memmove(&map->adverts[at + 1], &map->adverts[at], (map->count - at) * sizeof *map->adverts);
    map->count++;
    map->adverts[at] = (struct link_advert){.node = node, .hops = NOWHERE};
    return &map->adverts[at];
}

uint64_t link_map_take(struct link_map *map, struct reader *advert) {
    struct link_advert news = {.node = get_u64(advert)};
    news.version = get_u64(advert);
    get_text(advert, news.host, sizeof news.host);
    news.count = get_count(advert, LINK_NEIGHBOURS_MAX);
    news.suspect_count = get_count(advert, LINK_NEIGHBOURS_MAX - news.count);
    size_t listed = (size_t)news.count + news.suspect_count;
    size_t size = listed * sizeof *news.neighbours;
    const uint8_t *neighbours = get_view(advert, size);
    struct link_advert *known = find(map, news.node);
    if (advert->failed || (known && known->version >= news.version))
        return 0;
    if (!known)
        known = insert(map, news.node);
    if (!known || !RESERVE(known->neighbours, known->capacity, MAX(listed, 1)))
        return 0;
    /* A dead node has no neighbours, whatever its advert lists: the search would follow them. */
    if (news.version == LINK_PEER_DEAD)
        news.count = news.suspect_count = 0;
    news.neighbours = known->neighbours;
    news.capacity = known->capacity;
    if (size)
        memcpy(news.neighbours, neighbours, size);
    qsort(news.neighbours, news.count, sizeof *news.neighbours, by_value);
    news.stamp = ++map->stamp;
    *known = news;
    return news.node;
}

void link_map_mark_dead(struct link_map *map, uint64_t node) {
    struct link_advert *advert = find(map, node);
    if (!advert)
        advert = insert(map, node);
    if (advert && node != map->own && advert->version != LINK_PEER_DEAD) {
        advert->version = LINK_PEER_DEAD;
        advert->count = advert->suspect_count = 0;
        advert->stamp = ++map->stamp;
    }
}

bool link_map_is_dead(const struct link_map *map, uint64_t node) {
    const struct link_advert *advert = find(map, node);
    return advert && advert->version == LINK_PEER_DEAD;
}

void link_map_free(struct link_map *map) {
    for (uint32_t i = 0; i < map->count; i++)
        free(map->adverts[i].neighbours);
    free(map->adverts);
}

static bool vouches_for(const struct link_advert *advert, uint64_t node) {
    return advert && advert->version != LINK_PEER_DEAD && link_advert_lists(advert, node);
}

bool link_map_joins(const struct link_map *map, uint64_t a, uint64_t b) {
    return vouches_for(find(map, a), b) && vouches_for(find(map, b), a);
}

bool link_map_allows(const struct link_map *map, const struct link_route *route) {
    for (uint32_t hop = 0; hop < route->hops; hop++)
        if (!link_map_joins(map, route->nodes[hop], route->nodes[hop + 1]))
            return false;
    return true;
}

/* Breadth first. Of the nodes one hop nearer, each remembers the first and the last to find it. */
static void search_routes(struct link_map *map) {
    for (uint32_t i = 0; i < map->count; i++)
        map->adverts[i].hops = map->adverts[i].queued_after = NOWHERE;
    struct link_advert *last = find(map, map->own);
    if (!last)
        return;
    last->hops = 0;
    for (uint32_t at = (uint32_t)(last - map->adverts); at != NOWHERE;
         at = map->adverts[at].queued_after) {
        const struct link_advert *from = &map->adverts[at];
        for (uint32_t i = 0; i < from->count; i++) {
            struct link_advert *to = find(map, from->neighbours[i]);
            if (!to || to->hops <= from->hops || !vouches_for(to, from->node))
                continue;
            to->before[1] = at;
            if (to->hops != NOWHERE)
                continue;
            to->hops = from->hops + 1;
            to->before[0] = at;
            last->queued_after = (uint32_t)(to - map->adverts);
            last = to;
        }
    }
}

/* Breadth first too. A suspect cannot bring its advert up to date, so one end's word is enough. */
static void search_distances(struct link_map *map) {
    for (uint32_t i = 0; i < map->count; i++)
        map->adverts[i].distance.hops = map->adverts[i].queued_after = NOWHERE;
    struct link_advert *last = find(map, map->own);
    if (!last)
        return;
    last->distance.hops = 0;
    for (uint32_t at = (uint32_t)(last - map->adverts); at != NOWHERE;
         at = map->adverts[at].queued_after) {
        const struct link_advert *from = &map->adverts[at];
        for (uint32_t i = 0; i < from->count + from->suspect_count; i++) {
            struct link_advert *to = find(map, from->neighbours[i]);
            if (!to || to->distance.hops != NOWHERE || to->version == LINK_PEER_DEAD)
                continue;
            to->distance.hops = from->distance.hops + 1;
            to->distance.first = from->distance.hops ? from->distance.first : to->node;
            last->queued_after = (uint32_t)(to - map->adverts);
            last = to;
        }
    }
}

static void search(struct link_map *map) {
    if (map->searched_stamp == map->stamp)
        return;
    map->searched_stamp = map->stamp;
    search_routes(map);
    search_distances(map);
}

bool link_map_find_distance(struct link_map *map, uint64_t to, struct link_distance *distance) {
    search(map);
    const struct link_advert *at = find(map, to);
    if (!at || !at->distance.hops || at->distance.hops > LINK_HOPS_MAX)
        return false;
    *distance = at->distance;
    return true;
}

bool link_map_is_watched(struct link_map *map, uint64_t node) {
    search(map);
    for (const struct link_advert *at = map->adverts; at < map->adverts + map->count; at++)
        for (uint32_t i = 0; at->hops != NOWHERE && i < at->count + at->suspect_count; i++)
            if (at->neighbours[i] == node)
                return true;
    return false;
}

_Static_assert(LINK_ROUTES_EACH == 2, "the search keeps a first and a last");

bool link_map_find_route(struct link_map *map, uint64_t to, uint32_t which,
                         struct link_route *route) {
    search(map);
    const struct link_advert *at = find(map, to);
    if (!at || !at->hops || at->hops > LINK_HOPS_MAX)
        return false;
    bool differs = which == 0;
    *route = (struct link_route){.hops = at->hops, .nodes[0] = map->own};
    for (; at->hops; at = &map->adverts[at->before[which]]) {
        route->nodes[at->hops] = at->node;
        differs |= at->before[0] != at->before[1];
    }
    return differs;
}
