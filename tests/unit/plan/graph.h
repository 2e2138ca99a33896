/* Clusters of nodes and cables, and the topologies of ranks placed on them. */
#pragma once

#include "plan/plan.h"

struct graph {
    uint32_t nodes, size;
    uint16_t *hops;                  /* between nodes */
    uint16_t places[PLAN_RANKS_MAX]; /* each rank's node */
    float cable_rate;                /* a Spark's, unless the test changes it */
    uint8_t wire;
    uint32_t leaf_nodes; /* that many nodes in a row share a leaf switch; or 0 */
    bool deterministic;
};

/* The same numbers on every machine, below `bound`. */
uint32_t random_below(uint64_t *state, uint32_t bound);

/* These have a rank on each node, in order. */
struct graph graph_without_cables(uint32_t nodes);
struct graph graph_switch(uint32_t nodes);
struct graph graph_chain(uint32_t nodes);
struct graph graph_ring(uint32_t nodes);
struct graph graph_star(uint32_t nodes);
/* Connected: a tree, and up to `extra` more cables. */
struct graph graph_random(uint32_t nodes, uint32_t extra, uint64_t *state);
void graph_free(struct graph *graph);

void graph_join(struct graph *graph, uint32_t a, uint32_t b);
/* Puts `each` ranks on every `stride`-th node. */
void graph_place(struct graph *graph, uint32_t stride, uint32_t each);
void graph_shuffle(struct graph *graph, uint64_t *state);

/* Between two ranks: 0 on one node. */
uint32_t graph_hops(const struct graph *graph, uint32_t a, uint32_t b);
uint32_t graph_leaf(const struct graph *graph, uint32_t rank);
/* A Spark's, for any rank. */
const float *graph_bandwidths(void);
/* For the caller to free. */
struct plan_pair *graph_pairs(const struct graph *graph);
struct plan_topology *graph_topology(const struct graph *graph);
