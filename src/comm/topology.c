/* From the graph that the links have agreed on to the planner's, at nominal speeds. */
#include "comm/private.h"

#include <stdlib.h>

#define MANAGEMENT_LATENCY 50.0F

static enum plan_wire wire_of(struct link_reach reach) {
    if (reach.tier == LINK_SHM)
        return PLAN_IN_MEMORY;
    if (reach.tier == LINK_RDMA)
        return PLAN_OVER_RDMA;
    return reach.is_fast_tcp ? PLAN_OVER_FAST_TCP : PLAN_OVER_TCP;
}

static float bytes_per_microsecond(uint32_t megabits) {
    return (float)megabits / 8;
}

static struct plan_pair pair_of(struct link_reach reach) {
    struct plan_pair pair = {plan_wires[wire_of(reach)].latency, bytes_per_microsecond(reach.speed),
                             (uint16_t)reach.hops, (uint8_t)wire_of(reach)};
    if (reach.tier == LINK_SHM)
        pair.bandwidth = PLAN_MEMORY_BANDWIDTH;
    /* Whatever its speed, that network has other work, and loses to any way through the cables. */
    if (reach.tier == LINK_MANAGEMENT) {
        pair.latency = MANAGEMENT_LATENCY;
        pair.bandwidth /= 4;
    }
    pair.latency *= (float)reach.hops;
    return pair;
}

result comm_make_topology(struct comm *comm) {
    TRY(comm_check_rank_configs(comm));
    uint32_t size = comm->size;
    struct plan_pair *pairs = malloc((size_t)size * size * sizeof *pairs);
    if (!pairs)
        return FAIL_MEMORY();
    uint64_t leaves[PLAN_RANKS_MAX];
    float bandwidths[PLAN_RANKS_MAX];
    for (uint32_t rank = 0; rank < size; rank++) {
        leaves[rank] = comm_rank_config_of(comm, rank).leaf;
        bandwidths[rank] = bytes_per_microsecond(MAX(link_group_speed(comm->links, rank), 1));
    }
    for (uint32_t a = 0; a < size; a++)
        for (uint32_t b = a + 1; b < size; b++) {
            struct link_reach reach = link_group_reach(comm->links, a, b);
            pairs[(size_t)a * size + b] = pair_of(reach);
            /* A host moves what its fastest path does, even if that is not one of its cables. */
            float speed = reach.tier == LINK_SHM ? 0 : bytes_per_microsecond(reach.speed);
            bandwidths[a] = MAX(bandwidths[a], speed);
            bandwidths[b] = MAX(bandwidths[b], speed);
        }
    struct plan_cluster cluster = {size, pairs, bandwidths, leaves,
                                   comm_rank_config_of(comm, comm->rank).deterministic};
    result outcome = plan_topology_create(&cluster, &comm->topology);
    free(pairs);
    return outcome;
}
