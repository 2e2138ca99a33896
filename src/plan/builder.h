/* What an algorithm writes its steps with. Private to this folder.
 *
 * A step reads like a sentence: build_step, then its sources, then its destinations. */
#pragma once

#include "plan/topology.h"

struct plan_builder {
    const struct plan_topology *topology;
    const struct plan_call *call;
    uint32_t size, rank;
    uint32_t variant; /* the algorithm's */
    uint64_t bytes;   /* the call's */
    /* Algorithms cut at multiples of 16 bytes. To have them cut at rows, they see each row as 16
     * bytes, and what they ask for is multiplied by this. */
    uint32_t scale;
    struct plan_schedule *schedule;
    uint8_t channel; /* of the lane being built */
    bool small_only;
    bool is_over_rdma;
    bool failed;
};

/* Starts a lane whose longest step has `bytes`. Lanes that talk to each other pass the same. */
void build_lane(struct plan_builder *builder, uint64_t bytes);
void build_step(struct plan_builder *builder, uint64_t bytes);
void from_input(struct plan_builder *builder, uint64_t offset);
void from_output(struct plan_builder *builder, uint64_t offset);
void from_peer(struct plan_builder *builder, uint32_t peer);
/* The input if `rank` is this one, and otherwise that peer. */
void from_rank(struct plan_builder *builder, uint32_t rank, uint64_t offset);
void to_output(struct plan_builder *builder, uint64_t offset);
void to_peer(struct plan_builder *builder, uint32_t peer);
void to_all_peers(struct plan_builder *builder);
/* Marks the step as the one that completes a reduction. */
void build_finish(struct plan_builder *builder);

/* Whole lanes of one step. */
void build_send(struct plan_builder *builder, uint32_t peer, uint64_t offset);
void build_receive(struct plan_builder *builder, uint32_t peer, uint64_t offset);
void build_copy(struct plan_builder *builder, uint64_t input_offset, uint64_t output_offset);

/* One of `parts` nearly equal parts of a buffer, cut where any element and any vector may begin. */
struct plan_part {
    uint64_t offset, bytes;
};
struct plan_part plan_part(uint64_t bytes, uint32_t parts, uint32_t index);

/* Half a ring at a time: a rank that passes data on holds a slot while it fills another. */
static inline uint32_t plan_lane_width(uint32_t channel) {
    return link_slots(channel) / 2;
}

/* The size of a lane's chunks as the cost model sees it: without the steps of the real one. */
double plan_smooth_chunk(const struct plan_topology *topology, enum plan_operation operation,
                         double bytes, bool small_only);

/* The rank `distance` places on, or back if that is negative. */
static inline uint32_t rank_after(const struct plan_builder *builder, int64_t distance) {
    return (uint32_t)((builder->rank + distance + 2 * (int64_t)builder->size) % builder->size);
}
