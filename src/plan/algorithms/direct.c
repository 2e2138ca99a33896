/* Collectives of one hop. Each element is reduced in one step, in rank order, so narrow floats are
 * rounded only once. */
#include "plan/algorithms/algorithms.h"

bool plan_direct_path(struct plan_cost *cost) {
    if (cost->size > PLAN_FAN_MAX)
        return false;
    cost->keeps_order = true;
    cost_add_farthest_hop(cost);
    return true;
}

/* A lone rank always has a step, since a lane may not be empty. */
static void hand_out(struct plan_builder *builder, uint64_t output_offset) {
    build_lane(builder, builder->bytes);
    build_step(builder, builder->bytes);
    from_input(builder, 0);
    to_all_peers(builder);
    if (!builder->call->in_place || builder->size == 1)
        to_output(builder, output_offset);
}

static void reduce_from_all(struct plan_builder *builder, uint64_t input_offset) {
    build_lane(builder, builder->bytes);
    build_step(builder, builder->bytes);
    for (uint32_t rank = 0; rank < builder->size; rank++)
        from_rank(builder, rank, input_offset);
    build_finish(builder);
    to_output(builder, 0);
}

void plan_direct_all_gather(struct plan_builder *builder) {
    hand_out(builder, builder->rank * builder->bytes);
    for (uint32_t distance = 1; distance < builder->size; distance++) {
        uint32_t peer = rank_after(builder, -(int64_t)distance);
        build_receive(builder, peer, peer * builder->bytes);
    }
}

void plan_direct_reduce_scatter(struct plan_builder *builder) {
    for (uint32_t distance = 1; distance < builder->size; distance++) {
        uint32_t peer = rank_after(builder, distance);
        build_send(builder, peer, peer * builder->bytes);
    }
    reduce_from_all(builder, builder->rank * builder->bytes);
}

void plan_direct_broadcast(struct plan_builder *builder) {
    if (builder->rank == builder->call->root)
        hand_out(builder, 0);
    else
        build_receive(builder, builder->call->root, 0);
}

void plan_direct_reduce(struct plan_builder *builder) {
    if (builder->rank == builder->call->root)
        reduce_from_all(builder, 0);
    else
        build_send(builder, builder->call->root, 0);
}
