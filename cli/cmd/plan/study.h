/* `braid plan`: one call on a cluster that need not exist. The text is printed from the JSON
 * report, so the two say the same. */
#pragma once

#include "cmd/lab/lab.h"
#include "plan/plan.h"

#define STUDY_ALL_RANKS UINT32_MAX

enum { STUDY_NODES_MAX = LAB_DRAWN_NODES_MAX };

extern const char *const study_wire_names[PLAN_WIRES]; /* NULL for what no cable carries */

struct study_route {
    uint16_t hops, next[2]; /* the same node twice where there is one way */
    uint8_t ports;          /* side by side, where it is narrowest; 0 if there is no way */
};

/* What crosses a port in one direction. */
struct study_flow {
    uint64_t bytes;
    uint64_t relayed; /* of those, what has crossed to another node before */
};

struct study {
    /* What was asked. */
    struct lab_cabling cables;
    const char *operation, *cabling, *forced;
    uint64_t size;            /* as `braid bench` counts it */
    uint64_t rate, pcie_rate; /* bits a second */
    double latency;           /* negative for the wire's own */
    uint8_t wire;
    uint32_t rank_count, shown;
    uint32_t nodes[PLAN_RANKS_MAX]; /* of each rank */
    bool deterministic, leaves_unknown, check, json;
    struct plan_call call;

    struct study_route *routes; /* to each node, from each node */
    struct plan_topology *topology;
    const struct plan_algorithm *algorithm;
    struct study_flow sent[STUDY_NODES_MAX][LAB_PORTS], received[STUDY_NODES_MAX][LAB_PORTS];
    struct study_flow up[STUDY_NODES_MAX], down[STUDY_NODES_MAX]; /* each leaf's uplink */
    uint64_t within_nodes;
};

/* cluster.c */

/* Finds the routes and makes the topology. Returns the exit status. */
int study_connect(struct study *study);
/* Counts bytes from one rank to another on every cable that they cross. */
void study_carry(struct study *study, uint32_t from, uint32_t to, uint64_t bytes);

/* report.c. NULL once it has said why. */
json_t *study_report(struct study *study);

/* text.c */
void study_print(const json_t *report);
