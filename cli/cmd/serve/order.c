/* The order of the ranks. Engines make each tensor-parallel group of consecutive ranks, and send
 * from each rank to the one in the same place of the next group. */
#include "cmd/serve/serve.h"

enum { FAR = REMOTE_NODES_MAX + 1 };

/* The cables between two nodes, or FAR. */
static uint16_t hops[REMOTE_NODES_MAX][REMOTE_NODES_MAX];

int serve_read_cables(struct serve *serve) {
    struct map *map = &serve->map;
    struct map_way ways[REMOTE_NODES_MAX];
    map_read_nodes(map);
    if (serve->count > 1)
        map_find_cables(map, false, 0);
    /* Without root the packets go by UDP, which a firewall may drop. */
    if (!map->segment_count)
        map_infer(map);
    EACH_NODE (node, map) {
        map_find_ways(map, node, ways);
        for (uint32_t i = 0; i < serve->count; i++)
            hops[node->index][i] = (uint16_t)(ways[i].distance < 0 ? FAR : ways[i].distance);
    }
    return remote_count_faults(&map->remote) ? CLI_FAULT : CLI_OK;
}

/* Every node, from the head and then `second`, each the nearest to the one before. */
static void follow_cables(const struct serve *serve, uint32_t second, uint32_t *order) {
    uint32_t head = (uint32_t)(serve->head - serve->nodes);
    uint32_t placed = 0;
    order[placed++] = head;
    if (second != head)
        order[placed++] = second;
    for (uint32_t i = 0, end = placed; i < serve->count; i++)
        if (i != head && i != second)
            order[end++] = i;
    for (; placed < serve->count; placed++) {
        const uint16_t *from = hops[order[placed - 1]];
        uint32_t nearest = placed;
        for (uint32_t i = placed; i < serve->count; i++)
            nearest = from[order[i]] < from[order[nearest]] ? i : nearest;
        uint32_t node = order[nearest];
        memmove(&order[placed + 1], &order[placed], (nearest - placed) * sizeof *order);
        order[placed] = node;
    }
}

/* On a ring, that puts the ranks of one place side by side. */
static void reverse_every_other_group(uint32_t *order, uint32_t count, uint32_t tensor) {
    for (uint32_t first = tensor; first < count; first += 2 * tensor)
        for (uint32_t low = first, high = first + tensor - 1; low < high; low++, high--) {
            uint32_t node = order[low];
            order[low] = order[high];
            order[high] = node;
        }
}

struct cost {
    uint64_t within, between; /* the groups */
    bool joined;
};

static struct cost cost_of(const uint32_t *order, uint32_t count, uint32_t tensor) {
    struct cost cost = {.joined = true};
    for (uint32_t rank = 1; rank < count; rank++) {
        uint32_t step = rank % tensor ? hops[order[rank - 1]][order[rank]] : 0;
        cost.within += step;
        cost.joined &= step != FAR;
        cost.between += rank >= tensor ? hops[order[rank - tensor]][order[rank]] : 0;
    }
    return cost;
}

bool serve_order(const struct serve *serve, struct serve_split *split) {
    struct cost best = {.within = UINT64_MAX};
    uint32_t order[REMOTE_NODES_MAX] = {0};
    /* Each second node is tried with the groups as they come, and then reversed. */
    for (uint32_t trial = 0; trial < 2 * serve->count; trial++) {
        follow_cables(serve, trial < serve->count ? trial : trial - serve->count, order);
        if (trial >= serve->count)
            reverse_every_other_group(order, serve->count, split->tensor);
        struct cost cost = cost_of(order, serve->count, split->tensor);
        if (cost.within < best.within ||
            (cost.within == best.within && cost.between < best.between)) {
            best = cost;
            memcpy(split->order, order, sizeof order);
        }
    }
    return best.joined;
}
