/* All-gather and reduce-scatter in two hops, where one would need too many peers. A share goes a
 * short way from its owner, then a whole number of strides; a reduction goes the same way back. The
 * far end of each stride has a lane to itself, so that no ring has to hold a stride's shares. */
#include "plan/algorithms/algorithms.h"

/* The square root, rounded up. */
static uint32_t stride_of(uint32_t size) {
    uint32_t stride = 1;
    while (stride * stride < size)
        stride++;
    return stride;
}

bool plan_stride_path(struct plan_cost *cost) {
    if (cost->size < 4 || stride_of(cost->size) > PLAN_FAN_MAX)
        return false;
    cost_add_farthest_hop(cost);
    cost_add_farthest_hop(cost);
    return true;
}

static uint64_t share_behind(const struct plan_builder *builder, uint32_t distance) {
    return rank_after(builder, -(int64_t)distance) * builder->bytes;
}

/* Sources or destinations: the ranks whole strides on, for the share `near` behind this rank. */
static void add_strides(struct plan_builder *builder, uint32_t near,
                        void (*add)(struct plan_builder *, uint32_t)) {
    uint32_t stride = stride_of(builder->size);
    for (uint32_t far = stride; far + near < builder->size; far += stride)
        add(builder, rank_after(builder, far));
}

void plan_stride_all_gather(struct plan_builder *builder) {
    uint32_t size = builder->size, stride = stride_of(size);
    build_lane(builder, builder->bytes);
    build_step(builder, builder->bytes);
    from_input(builder, 0);
    for (uint32_t near = 1; near < stride; near++)
        to_peer(builder, rank_after(builder, near));
    for (uint32_t near = 0; near < stride; near++) {
        build_step(builder, builder->bytes);
        from_rank(builder, rank_after(builder, -(int64_t)near), 0);
        if (near || !builder->call->in_place)
            to_output(builder, share_behind(builder, near));
        add_strides(builder, near, to_peer);
    }
    for (uint32_t far = stride; far < size; far += stride) {
        build_lane(builder, builder->bytes);
        for (uint32_t near = 0; near < stride && far + near < size; near++) {
            build_step(builder, builder->bytes);
            from_peer(builder, rank_after(builder, -(int64_t)far));
            to_output(builder, share_behind(builder, far + near));
        }
    }
}

void plan_stride_reduce_scatter(struct plan_builder *builder) {
    uint32_t size = builder->size, stride = stride_of(size);
    for (uint32_t far = stride; far < size; far += stride) {
        build_lane(builder, builder->bytes);
        for (uint32_t near = MIN(stride, size - far); near-- > 0;) {
            build_step(builder, builder->bytes);
            from_input(builder, share_behind(builder, far + near));
            to_peer(builder, rank_after(builder, -(int64_t)far));
        }
    }
    build_lane(builder, builder->bytes);
    for (uint32_t near = stride; near-- > 0;) {
        build_step(builder, builder->bytes);
        from_input(builder, share_behind(builder, near));
        add_strides(builder, near, from_peer);
        if (near)
            to_peer(builder, rank_after(builder, -(int64_t)near));
    }
    to_output(builder, 0);
    build_step(builder, builder->bytes);
    from_output(builder, 0);
    for (uint32_t near = 1; near < stride; near++)
        from_peer(builder, rank_after(builder, near));
    build_finish(builder);
    to_output(builder, 0);
}
