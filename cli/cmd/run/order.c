/* The order of the nodes that suits their cables. A collective over all the ranks is planned from
 * the graph, whatever the order; but frameworks make groups and pipelines from the ranks' numbers.
 */
#include "cmd/run/run.h"

struct cabling {
    uint32_t count;
    bool is_grid; /* four ranks on four nodes, which may be 2 x 2 */
    uint16_t hops[REMOTE_NODES_MAX][REMOTE_NODES_MAX]; /* `count` where no cables lead */
};

struct order {
    uint32_t nodes[REMOTE_NODES_MAX];
};

static void measure_hops(struct map *map, struct cabling *cabling) {
    struct map_way ways[REMOTE_NODES_MAX];
    EACH_NODE (node, map) {
        map_find_ways(map, node, ways);
        for (uint32_t i = 0; i < cabling->count; i++)
            cabling->hops[node->index][i] =
                (uint16_t)(ways[i].distance < 0 ? (int)cabling->count : ways[i].distance);
    }
}

/* From the first node to `second`, and then always to the nearest that is left. */
static struct order walk(const struct cabling *cabling, uint32_t second) {
    struct order order = {{0, second}};
    bool taken[REMOTE_NODES_MAX] = {true};
    for (uint32_t place = 2; place < cabling->count; place++) {
        const uint16_t *hops = cabling->hops[order.nodes[place - 1]];
        uint32_t *next = &order.nodes[place];
        taken[order.nodes[place - 1]] = true;
        for (uint32_t i = 1; i < cabling->count; i++)
            if (!taken[i] && (!*next || hops[i] < hops[*next]))
                *next = i;
    }
    return order;
}

/* First come both dimensions of 2 x 2; then the pairs 0-1, 2-3 and so on, which are the smallest
 * tensor-parallel groups; then all neighbours in a pipeline. */
static uint64_t cost_of(const struct cabling *cabling, const struct order *order) {
    enum { WEIGHT = REMOTE_NODES_MAX * REMOTE_NODES_MAX }; /* more than any sum of hops */
    const uint32_t *at = order->nodes;
    uint64_t pairs = 0;
    uint64_t pipeline = 0;
    for (uint32_t i = 1; i < cabling->count; i++) {
        pairs += i % 2 ? cabling->hops[at[i - 1]][at[i]] : 0;
        pipeline += cabling->hops[at[i - 1]][at[i]];
    }
    bool cabled_grid = cabling->is_grid && pairs == 2 && cabling->hops[at[0]][at[2]] == 1 &&
                       cabling->hops[at[1]][at[3]] == 1;
    return ((cabled_grid ? 0 : WEIGHT) + pairs) * WEIGHT + pipeline;
}

static void consider(const struct cabling *cabling, const struct order *order, struct order *best) {
    if (cost_of(cabling, order) < cost_of(cabling, best))
        *best = *order;
}

/* Ties go to the order in which the nodes are listed, so the same cables give the same order. */
static struct order choose_order(const struct cabling *cabling) {
    struct order best = {0};
    for (uint32_t i = 0; i < cabling->count; i++)
        best.nodes[i] = i;
    for (uint32_t second = 1; second < cabling->count; second++) {
        if (cabling->hops[0][second] != 1)
            continue;
        struct order line = walk(cabling, second);
        consider(cabling, &line, &best);
        if (cabling->is_grid)
            consider(cabling, &(struct order){{0, second, line.nodes[3], line.nodes[2]}}, &best);
    }
    return best;
}

bool run_order_nodes(struct map *map, struct launch_job *job) {
    static struct cabling cabling;
    struct texts names = {0};
    cabling.count = map->remote.count;
    if (cabling.count < 3)
        return true;
    map_read_nodes(map);
    map_find_cables(map, false, 0);
    if (remote_count_faults(&map->remote) || map->remote.interruption)
        return false;
    /* With no cables, or one switch for all, no order is better than another. */
    if (!map->segment_count || map->segments->node_count == cabling.count)
        return true;
    cabling.is_grid = cabling.count == 4;
    REMOTE_EACH (node, &map->remote)
        cabling.is_grid &= node->slots == 1;
    measure_hops(map, &cabling);
    struct order order = choose_order(&cabling);
    for (uint32_t i = 0; i < cabling.count; i++) {
        *ARRAY_ADD(job->nodes) = &map->remote.nodes[order.nodes[i]];
        TEXTS_ADD(&names, map->remote.nodes[order.nodes[i]].name);
    }
    cli_say("to suit the cables, the ranks are in the order %s", texts_join(names, ", "));
    return true;
}
