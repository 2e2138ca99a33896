/* From a graph to what the planner keeps of it, which grows only as the number of ranks. */
#include "plan/topology.h"

#include <stdlib.h>

static bool allot(struct plan_topology *topology) {
    enum { ARRAYS = 3 + 4 * TREE_KINDS };
    size_t size = topology->size;
    topology->storage = calloc(ARRAYS * size + 1, sizeof *topology->storage);
    uint16_t *at = topology->storage;
    if (!at)
        return false;
    topology->line = (struct plan_line){.ranks = at, .places = at + size};
    at += 2 * size;
    for (uint32_t kind = 0; kind < TREE_KINDS; kind++, at += 4 * size)
        topology->trees[kind] = (struct plan_tree){at, at + size, at + 2 * size, at + 3 * size};
    topology->leaf_starts = at;
    return true;
}

static void take_census(const struct plan_network *network, struct plan_topology *topology) {
    uint16_t mates[PLAN_RANKS_MAX] = {0};
    for (uint32_t rank = 0; rank < network->size; rank++)
        mates[network->leaders[rank]]++;
    topology->host_size = mates[0];
    topology->complete = true;
    const struct plan_pair *slowest =
        network_pair(network, network->slowest[0], network->slowest[1]);
    topology->slowest_wire = network->size > 1 ? slowest->wire : PLAN_IN_MEMORY;
    for (uint32_t rank = 0; rank < network->size; rank++) {
        if (mates[rank] && mates[rank] != mates[0])
            topology->host_size = 0;
        if (network_count(network, rank, &network->near[rank]) + 1 < network->size)
            topology->complete = false;
    }
}

static void cut_line(const struct plan_network *network, struct plan_topology *topology) {
    const uint16_t *ranks = topology->line.ranks;
    uint16_t *starts = topology->leaf_starts;
    for (uint32_t place = 1; place <= network->size; place++)
        if (place == network->size ||
            network->leaves[ranks[place]] != network->leaves[ranks[place - 1]])
            starts[++topology->leaf_count] = (uint16_t)place;
    topology->leaf_size = starts[1];
    for (uint32_t leaf = 1; leaf < topology->leaf_count; leaf++)
        if (starts[leaf + 1] - starts[leaf] != starts[1])
            topology->leaf_size = 0;
}

static result fill(const struct plan_network *network, struct plan_topology *topology) {
    topology->size = network->size;
    if (!allot(topology))
        return FAIL_MEMORY();
    take_census(network, topology);
    tour_find(network, &topology->line);
    cut_line(network, topology);
    for (enum plan_tree_kind kind = 0; kind < TREE_KINDS; kind++)
        span_grow(network, &topology->line, kind, &topology->trees[kind]);
    return model_prepare(network, topology);
}

result plan_topology_create(const struct plan_cluster *cluster, struct plan_topology **topology) {
    struct plan_network *network;
    *topology = NULL;
    TRY(network_create(cluster, &network));
    struct plan_topology *made = calloc(1, sizeof *made);
    if (made)
        made->deterministic = cluster->deterministic;
    result outcome = made ? fill(network, made) : FAIL_MEMORY();
    free(network);
    if (outcome == OK)
        *topology = made;
    else
        plan_topology_free(made);
    return outcome;
}

void plan_topology_free(struct plan_topology *topology) {
    if (!topology)
        return;
    free(topology->storage);
    free(topology->profiles);
    free(topology);
}

uint32_t plan_topology_size(const struct plan_topology *topology) {
    return topology->size;
}

bool plan_topology_is_deterministic(const struct plan_topology *topology) {
    return topology->deterministic;
}

void plan_topology_describe(const struct plan_topology *topology, char *text, size_t size) {
    enum { RANKS_LISTED = 32 };
    const struct plan_line *line = &topology->line;
    if (topology->complete || line->shape == LINE_BROKEN) {
        base_format(text, size, "%s",
                    topology->complete ? "a mesh: every rank is a neighbour of every other"
                                       : "a tree, as no chain through all the hosts was found");
        if (topology->leaf_count > 1)
            base_append(text, size, ", on %u leaf switches", topology->leaf_count);
        return;
    }
    base_format(text, size, "a %s:", line->shape == LINE_RING ? "ring" : "chain");
    for (uint32_t place = 0; place < MIN(topology->size, RANKS_LISTED); place++)
        base_append(text, size, " %u", line->ranks[place]);
    if (topology->size > RANKS_LISTED)
        base_append(text, size, " ...");
}
