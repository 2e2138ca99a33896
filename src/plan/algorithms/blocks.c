/* Reductions in the order of deterministic mode, on any number of ranks.
 *
 * The ranks are cut into as few runs of nearly equal length as a step can reduce, and each run is
 * reduced in rank order. The runs' sums are treated in the same way, until one is left. That order
 * depends on nothing but the number of ranks; only who does each reduction depends on the call.
 *
 * A piece of the data is never reduced by one rank at two levels in a row, so no sum has to wait in
 * a buffer. Pieces go in waves, in which a ring carries one slot from each level to the next. */
#include "plan/algorithms/algorithms.h"

enum { LEVELS_MAX = 3 };
_Static_assert(PLAN_FAN_MAX *PLAN_FAN_MAX *PLAN_FAN_MAX >= PLAN_RANKS_MAX, "levels are enough");

/* Level 0 is the ranks, and level `top` is one run of them all. */
struct levels {
    uint32_t top;
    uint32_t counts[LEVELS_MAX + 1];
    uint32_t own[LEVELS_MAX + 1]; /* the runs that this rank is in */
    uint32_t wave;                /* the ranks in a shortest run */
};

static struct levels levels_of(uint32_t size, uint32_t rank) {
    struct levels levels = {.counts = {size}, .own = {rank}};
    do {
        uint32_t below = levels.counts[levels.top], unit = levels.own[levels.top++];
        levels.counts[levels.top] = DIVIDE_UP(below, PLAN_FAN_MAX);
        levels.own[levels.top] = ((unit + 1) * levels.counts[levels.top] - 1) / below;
    } while (levels.counts[levels.top] > 1);
    levels.wave = size / levels.counts[1];
    return levels;
}

/* Where a run begins, in the level below. */
static uint32_t start_of(const struct levels *levels, uint32_t level, uint32_t run) {
    return run * levels->counts[level - 1] / levels->counts[level];
}

static uint32_t reducer_of(const struct levels *levels, uint32_t level, uint32_t run,
                           uint32_t piece) {
    if (!level)
        return run;
    for (uint32_t at = level; at > 1; at--) {
        uint32_t start = start_of(levels, at, run);
        run = start + piece % (start_of(levels, at, run + 1) - start);
    }
    return start_of(levels, 1, run) + (piece + level - 1) % levels->wave;
}

struct piece {
    uint32_t index, owner;
    struct plan_part part; /* of the input */
    uint64_t output_offset;
};

static uint32_t piece_count(const struct levels *levels, enum plan_operation operation,
                            uint32_t variant) {
    if (operation == PLAN_REDUCE_SCATTER)
        return levels->counts[0];
    return variant == BLOCKS_SPREAD ? levels->wave : 1;
}

static struct piece piece_of(const struct plan_builder *builder, uint32_t count, uint32_t index) {
    if (builder->call->operation == PLAN_REDUCE_SCATTER)
        return (struct piece){index, index, {index * builder->bytes, builder->bytes}, 0};
    struct plan_part part = plan_part(builder->bytes, count, index);
    return (struct piece){index, builder->call->root, part, part.offset};
}

static uint32_t own_reducer(const struct levels *levels, uint32_t level,
                            const struct piece *piece) {
    return reducer_of(levels, level, levels->own[level], piece->index);
}

/* The folder of a run of ranks reads its own input and writes its own output in that step. */
static bool has_step(const struct levels *levels, uint32_t level, const struct piece *piece) {
    return (own_reducer(levels, MAX(level, 1), piece) == levels->own[0]) == (level > 0);
}

#define EACH_PART(run, levels, level)                                                              \
    for (uint32_t run = start_of(levels, level, (levels)->own[level]);                             \
         run < start_of(levels, level, (levels)->own[level] + 1); run++)

static void deliver(struct plan_builder *builder, uint32_t rank, const struct piece *piece) {
    if (rank == builder->rank)
        to_output(builder, piece->output_offset);
    else
        to_peer(builder, rank);
}

static void hand_down(struct plan_builder *builder, const struct levels *levels, uint32_t level,
                      const struct piece *piece) {
    if (!level) {
        deliver(builder, builder->rank, piece);
        return;
    }
    EACH_PART(run, levels, level)
    deliver(builder, reducer_of(levels, level - 1, run, piece->index), piece);
}

static void reduce_up(struct plan_builder *builder, const struct levels *levels, uint32_t level,
                      const struct piece *piece) {
    build_step(builder, piece->part.bytes);
    if (!level)
        from_input(builder, piece->part.offset);
    else
        EACH_PART(run, levels, level)
    from_rank(builder, reducer_of(levels, level - 1, run, piece->index), piece->part.offset);
    if (level < levels->top) {
        to_peer(builder, own_reducer(levels, level + 1, piece));
        return;
    }
    build_finish(builder);
    if (builder->call->operation == PLAN_ALL_REDUCE)
        hand_down(builder, levels, level, piece);
    else
        deliver(builder, piece->owner, piece);
}

/* Stages count the levels up to the top, and then down again. */
static void add_stage(struct plan_builder *builder, const struct levels *levels, uint32_t stage,
                      const struct piece *piece) {
    if (stage <= levels->top) {
        if (has_step(levels, stage, piece))
            reduce_up(builder, levels, stage, piece);
        return;
    }
    bool for_all = builder->call->operation == PLAN_ALL_REDUCE;
    uint32_t level = for_all ? 2 * levels->top - stage : 0;
    uint32_t above = own_reducer(levels, for_all ? level + 1 : levels->top, piece);
    if (for_all ? has_step(levels, level, piece)
                : piece->owner == builder->rank && above != builder->rank) {
        build_step(builder, piece->part.bytes);
        from_peer(builder, above);
        hand_down(builder, levels, level, piece);
    }
}

static uint32_t last_stage(const struct levels *levels, enum plan_operation operation) {
    return operation == PLAN_ALL_REDUCE ? 2 * levels->top : levels->top + 1;
}

void plan_blocks(struct plan_builder *builder) {
    enum plan_operation operation = builder->call->operation;
    struct levels levels = levels_of(builder->size, builder->rank);
    uint32_t count = piece_count(&levels, operation, builder->variant);
    build_lane(builder, piece_of(builder, count, 0).part.bytes);
    for (uint32_t first = 0; first < count; first += levels.wave)
        for (uint32_t stage = 0; stage <= last_stage(&levels, operation); stage++)
            for (uint32_t index = first; index < MIN(first + levels.wave, count); index++) {
                struct piece piece = piece_of(builder, count, index);
                add_stage(builder, &levels, stage, &piece);
            }
}

bool plan_blocks_path(struct plan_cost *cost) {
    /* Where one step reduces all the ranks, one-shot and two-shot serve the other cases. */
    bool spares_root = cost->operation == PLAN_REDUCE && cost->variant == BLOCKS_SPREAD;
    if (!cost->topology->deterministic || cost->size <= (spares_root ? 2 : PLAN_FAN_MAX))
        return false;
    struct levels levels = levels_of(cost->size, 0);
    uint32_t waves = DIVIDE_UP(piece_count(&levels, cost->operation, cost->variant), levels.wave);
    cost->keeps_order = true;
    cost->stalls = true;
    for (uint32_t hop = 0; hop < waves * last_stage(&levels, cost->operation); hop++)
        cost_add_farthest_hop(cost);
    return true;
}
