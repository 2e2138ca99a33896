/* Adverts into a map. Every route that it then gives must be one that it allows. */
#include "fuzz.h"
#include "link/protocol/map.h"

enum { OWN = 1, RING = 6 };

bool fuzz_advert(struct reader *input) {
    struct link_map map = {.own = OWN};
    bool routed = false;
    for (struct reader piece; fuzz_get_piece(input, &piece);)
        link_map_take(&map, &piece);
    for (uint32_t i = 0; i < map.count; i++) {
        FUZZ_CHECK(i == 0 || map.adverts[i - 1].node < map.adverts[i].node);
        FUZZ_CHECK(map.adverts[i].version != LINK_PEER_DEAD || !map.adverts[i].count);
        struct link_distance distance;
        bool is_cabled = link_map_find_distance(&map, map.adverts[i].node, &distance);
        for (uint32_t which = 0; which < LINK_ROUTES_EACH; which++) {
            struct link_route route;
            if (!link_map_find_route(&map, map.adverts[i].node, which, &route))
                continue;
            FUZZ_CHECK(route.nodes[0] == OWN && route.nodes[route.hops] == map.adverts[i].node);
            FUZZ_CHECK(link_map_allows(&map, &route));
            FUZZ_CHECK(is_cabled && distance.hops <= route.hops);
            routed = true;
        }
    }
    link_map_free(&map);
    return routed;
}

void fuzz_advert_seed(uint32_t number, struct writer *seed) {
    uint64_t size = number == 1 ? 2 * LINK_HOPS_MAX + 2 : number < 3 ? RING : 0;
    for (uint64_t node = 1; node <= size; node++) {
        uint64_t neighbours[] = {node % size + 1, (node + size - 2) % size + 1};
        uint64_t version = number == 2 && node == size ? LINK_PEER_DEAD : 1;
        FUZZ_PIECE (seed)
            link_advert_encode(&(struct link_advert){.node = node,
                                                     .version = version,
                                                     .host = "a",
                                                     .count = 2,
                                                     .neighbours = neighbours},
                               seed);
    }
}
