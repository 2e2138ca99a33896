/* The shapes that algorithms lay their steps along. Private to this folder. */
#pragma once

#include "plan/plan.h"

/* Ranks in a row, with those of a host together. */
struct plan_line {
    enum { LINE_BROKEN, LINE_CHAIN, LINE_RING } shape; /* whether each is near the next */
    uint16_t *ranks, *places;
};

enum plan_tree_kind { TREE_SLIM, TREE_BINARY, TREE_WIDE, TREE_KINDS };

/* A step takes the input and a slot from each neighbour. */
enum { TREE_DEGREE_MAX = PLAN_FAN_MAX - 1 };

/* A spanning tree, hung from its centre. `ranks` is in preorder, so a rank's subtree is the `spans`
 * ranks from its place on. The root is its own parent. */
struct plan_tree {
    uint16_t *parents, *ranks, *places, *spans;
};

/* The terms of an algorithm's predicted time. See model.c. */
struct plan_profile {
    float latency;  /* of the longest chain of hops; INFINITY where the algorithm does not apply */
    float handling; /* of the slots of one chunk, at the busiest rank */
    float posting;  /* for the slots of the first chunk, beyond the latency */
    float per_byte; /* of the call, at the busiest cable, host or uplink */
    float filling;  /* for each byte of a chunk, before the pipeline is full */
    float piece;    /* the longest step, as a share of the call's bytes */
    bool stalls;    /* each batch pays for the latency and the filling again */
};

struct plan_topology {
    uint32_t size;
    uint32_t host_size; /* the ranks on each host, or 0 if they differ */
    /* The line, cut wherever it passes from one leaf switch to another. */
    uint32_t leaf_count, leaf_size; /* the size is 0 if they differ */
    uint16_t *leaf_starts;          /* and one more, to end the last */
    bool complete;                  /* every pair is near */
    bool deterministic;
    uint8_t slowest_wire; /* of the pair with the most latency */
    struct plan_line line;
    struct plan_tree trees[TREE_KINDS];
    uint16_t *storage;             /* of all those */
    struct plan_profile *profiles; /* for each algorithm, one for each of `root_samples` */
    uint32_t root_samples;
};

/* The whole graph. It lasts only while a topology is made. */
struct plan_set {
    uint64_t words[PLAN_RANKS_MAX / 64];
};

struct plan_network {
    uint32_t size;
    const struct plan_pair *pairs;
    const float *bandwidths;
    uint16_t leaders[PLAN_RANKS_MAX];    /* the first rank of each rank's host */
    uint16_t leaves[PLAN_RANKS_MAX];     /* likewise of its leaf switch */
    uint16_t leaf_hosts[PLAN_RANKS_MAX]; /* by that rank */
    bool has_spine;                      /* there are several leaves */
    bool flat;                           /* a rank on each host, and no relays */
    bool cabled;                         /* direct pairs alone join all the ranks */
    uint16_t slowest[2];                 /* the pair with the most latency */
    /* Each rank's neighbours: the pairs that rings, chains and trees are made of. */
    struct plan_set near[];
};

static inline bool set_has(const struct plan_set *set, uint32_t rank) {
    return set->words[rank / 64] >> rank % 64 & 1;
}

static inline void set_put(struct plan_set *set, uint32_t rank, bool in) {
    uint64_t bit = (uint64_t)1 << rank % 64;
    set->words[rank / 64] = in ? set->words[rank / 64] | bit : set->words[rank / 64] & ~bit;
}

static inline const struct plan_pair *network_pair(const struct plan_network *network, uint32_t a,
                                                   uint32_t b) {
    return &network->pairs[a < b ? a * network->size + b : b * network->size + a];
}

static inline bool pair_shares_host(const struct plan_pair *pair) {
    return pair->wire == PLAN_IN_MEMORY;
}

/* network.c. Free it with free(). */
result network_create(const struct plan_cluster *cluster, struct plan_network **made);
/* The first neighbour of `rank` from `from` on that is in `among`, or the number of ranks. */
uint32_t network_next(const struct plan_network *network, uint32_t rank,
                      const struct plan_set *among, uint32_t from);
uint32_t network_count(const struct plan_network *network, uint32_t rank,
                       const struct plan_set *among);

#define EACH_NEIGHBOUR(other, network, rank, among)                                                \
    for (uint32_t other = network_next(network, rank, among, 0); other < (network)->size;          \
         other = network_next(network, rank, among, other + 1))

/* tour.c */
void tour_find(const struct plan_network *network, struct plan_line *line);

/* span.c */
void span_grow(const struct plan_network *network, const struct plan_line *line,
               enum plan_tree_kind kind, struct plan_tree *tree);
/* The neighbour of `rank` on the way to `goal`, or itself if it is the goal. */
uint32_t span_toward(const struct plan_tree *tree, uint32_t rank, uint32_t goal);
uint32_t span_farthest(const struct plan_tree *tree, uint32_t from);

#define EACH_CHILD(child, tree, rank)                                                              \
    for (uint32_t at_ = (tree)->places[rank] + 1U, child = 0;                                      \
         at_ < (uint32_t)(tree)->places[rank] + (tree)->spans[rank] &&                             \
         (child = (tree)->ranks[at_], true);                                                       \
         at_ += (tree)->spans[child])

/* model.c: fills in the profiles. */
result model_prepare(const struct plan_network *network, struct plan_topology *topology);
