/* The functions in the table of algorithms. Private to src/plan. */
#pragma once

#include "plan/builder.h"
#include "plan/cost/cost.h"

/* butterfly.c: all-reduce in rounds of exchanges within groups. */
enum {
    BUTTERFLY_ONE_SHOT, /* "exchange": each rank sends every peer its whole input */
    BUTTERFLY_TWO_SHOT, /* "direct": a reduce-scatter and an all-gather, of one hop each */
    BUTTERFLY_DOUBLING,
    BUTTERFLY_WIDE,
    BUTTERFLY_HALVING,
};
bool plan_butterfly_path(struct plan_cost *cost);
void plan_butterfly(struct plan_builder *builder);

/* direct.c: the other collectives in one hop. */
bool plan_direct_path(struct plan_cost *cost);
void plan_direct_all_gather(struct plan_builder *builder);
void plan_direct_reduce_scatter(struct plan_builder *builder);
void plan_direct_broadcast(struct plan_builder *builder);
void plan_direct_reduce(struct plan_builder *builder);

/* stride.c: shares in two hops. */
bool plan_stride_path(struct plan_cost *cost);
void plan_stride_all_gather(struct plan_builder *builder);
void plan_stride_reduce_scatter(struct plan_builder *builder);

/* arcs.c: a small all-reduce on a ring or chain. */
bool plan_arcs_path(struct plan_cost *cost);
void plan_arcs(struct plan_builder *builder);

/* line.c: pipelines along a ring or chain. */
enum { LINE_BOTH_WAYS, LINE_TWO_RINGS };
bool plan_line_path(struct plan_cost *cost);
void plan_line(struct plan_builder *builder);

/* tree.c: pipelines on a spanning tree. The variant is the kind of tree. */
bool plan_tree_path(struct plan_cost *cost);
void plan_tree_all_reduce(struct plan_builder *builder);
void plan_tree_all_gather(struct plan_builder *builder);
void plan_tree_reduce_scatter(struct plan_builder *builder);
void plan_tree_broadcast(struct plan_builder *builder);
void plan_tree_reduce(struct plan_builder *builder);

/* nested.c: the fewest bytes out of each host and each leaf switch. */
bool plan_nested_path(struct plan_cost *cost);
void plan_nested(struct plan_builder *builder);

/* leaves.c: an all-reduce on leaf switches, in fewer hops. */
bool plan_leaves_path(struct plan_cost *cost);
void plan_leaves(struct plan_builder *builder);

/* blocks.c: deterministic reductions on more ranks than one step has sources. */
enum { BLOCKS_WHOLE, BLOCKS_SPREAD };
bool plan_blocks_path(struct plan_cost *cost);
void plan_blocks(struct plan_builder *builder);

/* transfer.c: data that only moves. */
bool plan_transfer_path(struct plan_cost *cost);
void plan_all_to_all(struct plan_builder *builder);
void plan_gather(struct plan_builder *builder);
void plan_scatter(struct plan_builder *builder);
bool plan_message_path(struct plan_cost *cost);
void plan_send(struct plan_builder *builder);
void plan_receive(struct plan_builder *builder);
