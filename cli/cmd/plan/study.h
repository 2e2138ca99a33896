/* `braid plan`: one call on a cluster that need not exist. */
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

/* One direction of a cable. */
struct study_link {
    const char *from, *to;
    struct study_flow flow;
};
struct study_links ARRAY_OF(struct study_link);

/* The time is infinite where the algorithm does not apply. */
SCHEMA(study_prediction, TEXT(algorithm, NAMED("name")), REAL(microseconds, NAMED("predicted_us")));
SCHEMA_LIST(study_predictions, study_prediction);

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

    /* What was found. */
    struct study_route *routes; /* to each node, from each node */
    struct plan_topology *topology;
    char shape[BASE_TEXT_MAX];
    struct study_predictions predictions;
    const struct plan_algorithm *algorithm;
    double predicted;
    struct plan_schedule schedules[PLAN_RANKS_MAX]; /* empty unless shown or checked */
    const char *disproof;                           /* NULL unless the check failed */
    struct study_flow sent[STUDY_NODES_MAX][LAB_PORTS], received[STUDY_NODES_MAX][LAB_PORTS];
    struct study_flow up[STUDY_NODES_MAX], down[STUDY_NODES_MAX]; /* each leaf's uplink */
    uint64_t within_nodes;
};

/* cluster.c */

/* Finds the routes and makes the topology. Returns the exit status. */
int study_connect(struct study *study);
/* Counts what a rank's schedule sends, on every cable that it crosses. */
void study_carry(struct study *study, uint32_t rank);
struct study_links study_cables(const struct study *study);
struct study_links study_uplinks(const struct study *study);

/* json.c and text.c */

json_t *study_describe(const struct study *study);
void study_print(const struct study *study);

static inline bool study_has_root(const struct study *study) {
    return plan_operation_has_root(study->call.operation) && study->call.operation != PLAN_SEND;
}

static inline bool study_shows(const struct study *study, uint32_t rank) {
    return study->shown == rank || study->shown == STUDY_ALL_RANKS;
}

static inline uint64_t study_ring_bytes(const struct plan_schedule *schedule) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < schedule->port_count; i++)
        bytes += link_ring_bytes(schedule->ports[i].channel);
    return bytes;
}
