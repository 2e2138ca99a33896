/* Estimates the cost of one algorithm on one graph. Private to src/plan.
 *
 * The traffic is read from the schedules that the algorithm emits, so it cannot disagree with them.
 * The algorithm itself only walks its longest chain of hops. One that has a step for each rank may
 * count its own traffic, which saves emitting them all; a test holds it to what it emits. */
#pragma once

#include "plan/topology.h"

struct plan_cost {
    const struct plan_topology *topology;
    const struct plan_network *network;
    enum plan_operation operation;
    uint32_t size, root, variant;
    /* For the algorithm to set. */
    bool may_relay;  /* even where the cables join all the ranks */
    bool stalls;     /* each batch goes the whole chain before the next begins */
    float in_series; /* the share of the chain's hops that take a batch only after the one before */
    bool keeps_order;       /* it reduces as deterministic mode asks */
    bool waits_for_spine;   /* the hosts' cables are idle while data crosses the spine */
    bool goes_round_cables; /* of a ring with no switch, which it could load evenly */
    void (*count)(struct plan_cost *cost); /* calls cost_add_stream for all the traffic */

    bool barred;
    double latency, per_chunk_byte; /* of the longest chain */
    double handled, crowding; /* along it: for one message a hop, and for the further copies */
    struct cost_workspace *workspace;
};

/* Adds a hop to the longest chain, at which `copies` of a chunk leave or arrive together. */
void cost_add_hop(struct plan_cost *cost, uint32_t from, uint32_t to, uint32_t copies);
/* Adds the slowest hop of all, or of those from the root if there is one. Returns its far end. */
uint32_t cost_add_farthest_hop(struct plan_cost *cost);
/* Adds all the traffic from one rank to another: `steps` of `share` times the call's bytes. */
void cost_add_stream(struct plan_cost *cost, uint32_t from, uint32_t to, uint32_t steps,
                     float share);

/* Room to work in, for any number of estimates of the network. NULL if memory is short. */
struct cost_workspace *cost_workspace_open(const struct plan_network *network);
void cost_workspace_close(struct cost_workspace *workspace);
/* With `recount`, the traffic is read from the schedules whatever the algorithm offers. */
result cost_estimate(struct cost_workspace *workspace, const struct plan_topology *topology,
                     const struct plan_algorithm *algorithm, uint32_t root, bool recount,
                     struct plan_profile *profile);
