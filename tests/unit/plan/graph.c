#include "graph.h"

#include <stdlib.h>

#include "support/test.h"

enum { FAR = 30000 };

uint32_t random_below(uint64_t *state, uint32_t bound) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((*state >> 32) * bound >> 32);
}

static struct graph graph_by(uint32_t nodes, uint32_t (*hops)(uint32_t gap, uint32_t nodes)) {
    struct graph graph = {nodes, .hops = calloc((size_t)nodes * nodes, sizeof *graph.hops),
                          .cable_rate = PLAN_SPARK_BANDWIDTH};
    if (!graph.hops)
        abort();
    for (uint32_t a = 0; a < nodes; a++)
        for (uint32_t b = a + 1; b < nodes; b++)
            graph.hops[a * nodes + b] = graph.hops[b * nodes + a] = (uint16_t)hops(b - a, nodes);
    graph_place(&graph, 1, 1);
    return graph;
}

static uint32_t unreachable(uint32_t gap, uint32_t nodes) {
    (void)gap, (void)nodes;
    return FAR;
}

static uint32_t through_a_switch(uint32_t gap, uint32_t nodes) {
    (void)gap, (void)nodes;
    return 1;
}

static uint32_t along_a_chain(uint32_t gap, uint32_t nodes) {
    (void)nodes;
    return gap;
}

static uint32_t round_a_ring(uint32_t gap, uint32_t nodes) {
    return MIN(gap, nodes - gap);
}

struct graph graph_without_cables(uint32_t nodes) {
    return graph_by(nodes, unreachable);
}

struct graph graph_switch(uint32_t nodes) {
    return graph_by(nodes, through_a_switch);
}

struct graph graph_chain(uint32_t nodes) {
    return graph_by(nodes, along_a_chain);
}

struct graph graph_ring(uint32_t nodes) {
    return graph_by(nodes, round_a_ring);
}

struct graph graph_star(uint32_t nodes) {
    struct graph graph = graph_without_cables(nodes);
    for (uint32_t node = 1; node < nodes; node++)
        graph_join(&graph, 0, node);
    return graph;
}

struct graph graph_random(uint32_t nodes, uint32_t extra, uint64_t *state) {
    struct graph graph = graph_without_cables(nodes);
    for (uint32_t node = 1; node < nodes; node++)
        graph_join(&graph, node, random_below(state, node));
    for (uint32_t i = 0; i < extra; i++) {
        uint32_t a = random_below(state, nodes);
        graph_join(&graph, a, random_below(state, nodes));
    }
    return graph;
}

void graph_free(struct graph *graph) {
    free(graph->hops);
}

void graph_join(struct graph *graph, uint32_t a, uint32_t b) {
    uint32_t n = graph->nodes;
    uint16_t *hops = graph->hops;
    for (uint32_t from = 0; from < n; from++)
        for (uint32_t to = 0; to < n; to++) {
            int across = 1 + MIN(hops[from * n + a] + hops[b * n + to],
                                 hops[from * n + b] + hops[a * n + to]);
            hops[from * n + to] = (uint16_t)MIN(hops[from * n + to], across);
        }
}

void graph_place(struct graph *graph, uint32_t stride, uint32_t each) {
    graph->size = 0;
    for (uint32_t node = 0; node < graph->nodes; node += stride)
        for (uint32_t i = 0; i < each; i++)
            graph->places[graph->size++] = (uint16_t)node;
}

void graph_shuffle(struct graph *graph, uint64_t *state) {
    for (uint32_t rank = 1; rank < graph->size; rank++) {
        uint32_t other = random_below(state, rank + 1);
        uint16_t place = graph->places[rank];
        graph->places[rank] = graph->places[other];
        graph->places[other] = place;
    }
}

uint32_t graph_hops(const struct graph *graph, uint32_t a, uint32_t b) {
    return graph->hops[graph->places[a] * graph->nodes + graph->places[b]];
}

uint32_t graph_leaf(const struct graph *graph, uint32_t rank) {
    return graph->leaf_nodes ? graph->places[rank] / graph->leaf_nodes : 0;
}

const float *graph_bandwidths(void) {
    static float bandwidths[PLAN_RANKS_MAX];
    for (uint32_t rank = 0; rank < PLAN_RANKS_MAX; rank++)
        bandwidths[rank] = PLAN_SPARK_BANDWIDTH;
    return bandwidths;
}

struct plan_pair *graph_pairs(const struct graph *graph) {
    struct plan_pair *pairs = calloc((size_t)graph->size * graph->size, sizeof *pairs);
    if (!pairs)
        abort();
    uint8_t wire = graph->wire;
    /* The rest stays zero, which is refused if it is ever read. */
    for (uint32_t a = 0; a < graph->size; a++)
        for (uint32_t b = a + 1; b < graph->size; b++) {
            uint16_t hops = (uint16_t)graph_hops(graph, a, b);
            pairs[a * graph->size + b] =
                hops ? (struct plan_pair){(float)hops * plan_wires[wire].latency, graph->cable_rate,
                                          hops, wire}
                     : (struct plan_pair){plan_wires[PLAN_IN_MEMORY].latency, PLAN_MEMORY_BANDWIDTH,
                                          1, PLAN_IN_MEMORY};
        }
    return pairs;
}

struct plan_topology *graph_topology(const struct graph *graph) {
    struct plan_topology *topology;
    struct plan_pair *pairs = graph_pairs(graph);
    uint64_t leaves[PLAN_RANKS_MAX];
    for (uint32_t rank = 0; rank < graph->size; rank++)
        leaves[rank] = graph_leaf(graph, rank);
    struct plan_cluster cluster = {.size = graph->size,
                                   .pairs = pairs,
                                   .leaves = leaves,
                                   .bandwidths = graph_bandwidths(),
                                   .deterministic = graph->deterministic};
    result outcome = plan_topology_create(&cluster, &topology);
    free(pairs);
    assert_int_equal(outcome, OK);
    return topology;
}
