/* All-reduce in few hops between neighbours. An arc is summed from both ends to its middle, and the
 * sum goes back out. A chain is one arc. A ring is two, whose ends then swap sums and pass the
 * total inwards: two exchanges on a ring of four, and five hops on a ring of eight. */
#include "plan/algorithms/algorithms.h"

/* A rank's place in its arc. */
struct role {
    bool in_first_arc, in_first_half;
    bool is_end;
    bool is_pivot, is_beside_pivot; /* the middle rank of an odd arc, and its neighbours */
    bool is_twin;                   /* one of the two in the middle of an even arc */
    uint32_t outer, inner;          /* beyond an end of a ring's arc lies the other arc */
};

static uint32_t first_arc_length(const struct plan_topology *topology) {
    return topology->line.shape == LINE_RING ? (topology->size + 1) / 2 : topology->size;
}

static struct role find_role(const struct plan_builder *builder) {
    const struct plan_line *line = &builder->topology->line;
    uint32_t size = builder->size, place = line->places[builder->rank];
    uint32_t first = first_arc_length(builder->topology);
    uint32_t length = place < first ? first : size - first;
    uint32_t behind = place < first ? place : place - first, ahead = length - 1 - behind;
    uint32_t before = line->ranks[(place + size - 1) % size];
    uint32_t after = line->ranks[(place + 1) % size];
    uint32_t gap = MAX(behind, ahead) - MIN(behind, ahead);
    return (struct role){.in_first_arc = place < first,
                         .in_first_half = behind <= ahead,
                         .is_end = !behind || !ahead,
                         .is_pivot = gap == 0,
                         .is_twin = gap == 1,
                         .is_beside_pivot = gap == 2,
                         .outer = behind <= ahead ? before : after,
                         .inner = behind <= ahead ? after : before};
}

/* Reduces a peer's sum with this rank's, in an order that the two agree on. */
static void reduce_pair(struct plan_builder *builder, uint32_t peer, bool own_first,
                        bool own_is_input) {
    if (!own_first)
        from_peer(builder, peer);
    (own_is_input ? from_input : from_output)(builder, 0);
    if (own_first)
        from_peer(builder, peer);
}

/* Leaves a step open that has the arc's sum. */
static void sum_arc(struct plan_builder *builder, const struct role *role) {
    build_step(builder, builder->bytes);
    if (!role->is_end)
        from_peer(builder, role->outer);
    from_input(builder, 0);
    if (role->is_pivot)
        from_peer(builder, role->inner);
    to_peer(builder, role->inner);
    if (role->is_pivot)
        return;
    if (role->is_twin && !role->is_end)
        to_output(builder, 0);
    build_step(builder, builder->bytes);
    if (role->is_twin)
        reduce_pair(builder, role->inner, role->in_first_half, role->is_end);
    else
        from_peer(builder, role->inner);
}

static void join_arcs(struct plan_builder *builder, const struct role *role) {
    build_step(builder, builder->bytes);
    if (role->is_end) {
        reduce_pair(builder, role->outer, role->in_first_arc, false);
        build_finish(builder);
    } else {
        from_peer(builder, role->outer);
    }
    to_output(builder, 0);
    /* A pivot hears from the first half. */
    if (!role->is_pivot && !role->is_twin && (role->in_first_half || !role->is_beside_pivot))
        to_peer(builder, role->inner);
}

void plan_arcs(struct plan_builder *builder) {
    bool ring = builder->topology->line.shape == LINE_RING;
    struct role role = find_role(builder);
    build_lane(builder, builder->bytes);
    sum_arc(builder, &role);
    if (ring || !role.is_end)
        to_peer(builder, role.outer);
    if (!ring || role.is_end)
        to_output(builder, 0);
    if (ring)
        join_arcs(builder, &role);
    else if (role.is_pivot || role.is_twin)
        build_finish(builder);
}

bool plan_arcs_path(struct plan_cost *cost) {
    const struct plan_line *line = &cost->topology->line;
    if (line->shape == LINE_BROKEN || cost->size < 4)
        return false;
    cost->stalls = true;
    uint32_t hops = first_arc_length(cost->topology) - 1;
    if (line->shape == LINE_RING)
        hops += 1 + hops / 2;
    /* A rank that has passed a batch inwards passes it outwards only once it has all of it. */
    uint32_t passes = line->shape != LINE_RING ? 2 : cost->size > 4 ? 3 : 1;
    cost->in_series = (float)passes / (float)hops;
    for (uint32_t place = 0; place < hops; place++)
        cost_add_hop(cost, line->ranks[place], line->ranks[place + 1], 1);
    return true;
}
