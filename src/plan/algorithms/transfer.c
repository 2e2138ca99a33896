/* Operations in which each piece of data has one destination: a lane for each piece. The links
 * relay what has no cable. */
#include "plan/algorithms/algorithms.h"

static void count_all_to_all(struct plan_cost *cost) {
    for (uint32_t a = 0; a < cost->size; a++)
        for (uint32_t b = a + 1; b < cost->size; b++) {
            cost_add_stream(cost, a, b, 1, 1);
            cost_add_stream(cost, b, a, 1, 1);
        }
}

bool plan_transfer_path(struct plan_cost *cost) {
    if (cost->operation == PLAN_ALL_TO_ALL)
        cost->count = count_all_to_all;
    cost->may_relay = true;
    cost_add_farthest_hop(cost);
    return true;
}

/* A call names only one end, so the prediction is for the rank farthest from that. */
bool plan_message_path(struct plan_cost *cost) {
    cost->may_relay = true;
    uint32_t other = cost_add_farthest_hop(cost);
    if (other != cost->root)
        cost_add_stream(cost, other, cost->root, 1, 1);
    return true;
}

void plan_all_to_all(struct plan_builder *builder) {
    uint64_t bytes = builder->bytes;
    for (uint32_t distance = 1; distance < builder->size; distance++) {
        uint32_t to = rank_after(builder, distance);
        uint32_t from = rank_after(builder, -(int64_t)distance);
        build_send(builder, to, to * bytes);
        if (!builder->call->in_place) {
            build_receive(builder, from, from * bytes);
            continue;
        }
        /* In the same lane, so that each chunk has left before its place is taken. */
        build_step(builder, bytes);
        from_peer(builder, to);
        to_output(builder, to * bytes);
    }
    build_copy(builder, builder->rank * bytes, builder->rank * bytes);
}

void plan_gather(struct plan_builder *builder) {
    if (builder->rank != builder->call->root) {
        build_send(builder, builder->call->root, 0);
        return;
    }
    for (uint32_t distance = 1; distance < builder->size; distance++)
        build_receive(builder, rank_after(builder, distance),
                      rank_after(builder, distance) * builder->bytes);
    build_copy(builder, 0, builder->rank * builder->bytes);
}

void plan_scatter(struct plan_builder *builder) {
    if (builder->rank != builder->call->root) {
        build_receive(builder, builder->call->root, 0);
        return;
    }
    for (uint32_t distance = 1; distance < builder->size; distance++)
        build_send(builder, rank_after(builder, distance),
                   rank_after(builder, distance) * builder->bytes);
    build_copy(builder, builder->rank * builder->bytes, 0);
}

void plan_send(struct plan_builder *builder) {
    if (builder->call->root == builder->rank)
        build_copy(builder, 0, 0);
    else
        build_send(builder, builder->call->root, 0);
}

void plan_receive(struct plan_builder *builder) {
    build_receive(builder, builder->call->root, 0);
}
