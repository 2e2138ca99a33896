#include "plan/builder.h"

#include <stdlib.h>

enum {
    VECTOR = 16,
    SMALL_MESSAGE_MAX = 128 << 10, /* half a small ring */
    SMALL_CHUNK_MIN = 4 << 10,
    BULK_CHUNK_MIN = 32 << 10,
    HALVES = 2,
};

#define APPEND(builder, kind)                                                                      \
    (!(builder)->failed &&                                                                         \
             RESERVE((builder)->schedule->kind##s, (builder)->schedule->kind##_capacity,           \
                     (builder)->schedule->kind##_count + 1)                                        \
         ? &(builder)->schedule->kind##s[(builder)->schedule->kind##_count++]                      \
         : ((builder)->failed = true, NULL))
#define LAST(builder, kind) (&(builder)->schedule->kind##s[(builder)->schedule->kind##_count - 1])

/* Enough chunks for writing, sending and reading to overlap. The first and the last overlap with
 * nothing, so over RDMA, where a slot is cheap, chunks grow more slowly once they are half full.
 * Elsewhere the way is longer. A call that flows one way awaits no answer, so there it takes fuller
 * slots, and overlaps with the next call as far as the ring holds both. */
static uint64_t bulk_chunk_wanted(bool is_over_rdma, enum plan_operation operation,
                                  uint64_t bytes) {
    if (is_over_rdma)
        return MIN(DIVIDE_UP(bytes, 16), MAX(DIVIDE_UP(bytes, 32), LINK_BULK_PAYLOAD / 2));
    return DIVIDE_UP(bytes, plan_operation_has_root(operation) ? 8 : 16);
}

static uint32_t bulk_chunk(const struct plan_builder *builder, uint64_t bytes) {
    uint64_t wanted = bulk_chunk_wanted(builder->is_over_rdma, builder->call->operation, bytes);
    return (uint32_t)MIN(MAX(ROUND_UP(wanted, 4096), BULK_CHUNK_MIN), LINK_BULK_PAYLOAD);
}

/* A slot takes one half of a cable, so a call that awaits an answer sends two. One that flows one
 * way is bound by what its ring holds, and a message over TCP costs more than it would save. */
static uint32_t small_chunk(const struct plan_builder *builder, uint64_t bytes) {
    if (!builder->is_over_rdma || plan_operation_has_root(builder->call->operation))
        return LINK_SMALL_PAYLOAD;
    uint64_t wanted = ROUND_UP(DIVIDE_UP(bytes, HALVES), 1024);
    return (uint32_t)MIN(MAX(wanted, SMALL_CHUNK_MIN), LINK_SMALL_PAYLOAD);
}

double plan_smooth_chunk(const struct plan_topology *topology, enum plan_operation operation,
                         double bytes, bool small_only) {
    double most = small_only ? LINK_SMALL_PAYLOAD : LINK_BULK_PAYLOAD;
    /* Bulk chunks begin at twice the size of small ones. Here their count stands still instead. */
    double least = MIN(MAX(bytes / SMALL_MESSAGE_MAX, 1) * LINK_SMALL_PAYLOAD, BULK_CHUNK_MIN);
    bool is_over_rdma = topology->slowest_wire == PLAN_OVER_RDMA;
    double chunk = MAX((double)bulk_chunk_wanted(is_over_rdma, operation, (uint64_t)bytes), least);
    return MIN(chunk, MIN(most, bytes));
}

void build_lane(struct plan_builder *builder, uint64_t bytes) {
    bool message = builder->call->operation >= PLAN_SEND;
    uint32_t grain = builder->scale * VECTOR;
    bytes *= builder->scale;
    bool bulk = (bytes > SMALL_MESSAGE_MAX && !builder->small_only) || grain > LINK_SMALL_PAYLOAD;
    builder->channel = (uint8_t)((message ? LINK_MESSAGE_SMALL : LINK_COLLECTIVE_SMALL) + bulk);
    struct plan_lane *lane = APPEND(builder, lane);
    if (!lane)
        return;
    uint32_t chunk = bulk ? bulk_chunk(builder, bytes) : small_chunk(builder, bytes);
    chunk = MAX(chunk - chunk % grain, grain);
    *lane = (struct plan_lane){.chunks = MAX(DIVIDE_UP(bytes, chunk), 1),
                               .chunk_bytes = chunk,
                               .width = plan_lane_width(builder->channel),
                               .first_step = builder->schedule->step_count,
                               .first_port = builder->schedule->port_count};
}

void build_step(struct plan_builder *builder, uint64_t bytes) {
    struct plan_step *step = APPEND(builder, step);
    if (!step)
        return;
    *step = (struct plan_step){.bytes = bytes * builder->scale,
                               .first_operand = builder->schedule->operand_count};
    LAST(builder, lane)->steps++;
}

void build_finish(struct plan_builder *builder) {
    if (!builder->failed)
        LAST(builder, step)->finishes = true;
}

static void add_operand(struct plan_builder *builder, bool source, struct plan_operand value) {
    struct plan_operand *operand = APPEND(builder, operand);
    if (!operand)
        return;
    *operand = value;
    LAST(builder, step)->sources += source;
    LAST(builder, step)->destinations += !source;
}

static void add_slot(struct plan_builder *builder, uint32_t peer, bool sends) {
    if (builder->failed)
        return;
    struct plan_schedule *schedule = builder->schedule;
    uint32_t index = LAST(builder, lane)->first_port;
    while (index < schedule->port_count &&
           (schedule->ports[index].peer != peer || schedule->ports[index].sends != sends))
        index++;
    if (index == schedule->port_count) {
        struct plan_port *port = APPEND(builder, port);
        if (!port)
            return;
        *port = (struct plan_port){0, (uint16_t)peer, builder->channel, sends};
        LAST(builder, lane)->ports++;
    }
    add_operand(builder, !sends,
                (struct plan_operand){schedule->ports[index].uses++, index, PLAN_PORT});
}

void from_input(struct plan_builder *builder, uint64_t offset) {
    add_operand(builder, true, (struct plan_operand){offset * builder->scale, 0, PLAN_INPUT});
}

void from_output(struct plan_builder *builder, uint64_t offset) {
    add_operand(builder, true, (struct plan_operand){offset * builder->scale, 0, PLAN_OUTPUT});
}

void from_peer(struct plan_builder *builder, uint32_t peer) {
    add_slot(builder, peer, false);
}

void from_rank(struct plan_builder *builder, uint32_t rank, uint64_t offset) {
    if (rank == builder->rank)
        from_input(builder, offset);
    else
        from_peer(builder, rank);
}

void to_output(struct plan_builder *builder, uint64_t offset) {
    add_operand(builder, false, (struct plan_operand){offset * builder->scale, 0, PLAN_OUTPUT});
}

void to_peer(struct plan_builder *builder, uint32_t peer) {
    add_slot(builder, peer, true);
}

void to_all_peers(struct plan_builder *builder) {
    for (uint32_t distance = 1; distance < builder->size; distance++)
        to_peer(builder, rank_after(builder, distance));
}

void build_send(struct plan_builder *builder, uint32_t peer, uint64_t offset) {
    build_lane(builder, builder->bytes);
    build_step(builder, builder->bytes);
    from_input(builder, offset);
    to_peer(builder, peer);
}

void build_receive(struct plan_builder *builder, uint32_t peer, uint64_t offset) {
    build_lane(builder, builder->bytes);
    build_step(builder, builder->bytes);
    from_peer(builder, peer);
    to_output(builder, offset);
}

void build_copy(struct plan_builder *builder, uint64_t input_offset, uint64_t output_offset) {
    if (builder->call->in_place)
        return;
    build_lane(builder, builder->bytes);
    build_step(builder, builder->bytes);
    from_input(builder, input_offset);
    to_output(builder, output_offset);
}

struct plan_part plan_part(uint64_t bytes, uint32_t parts, uint32_t index) {
    uint64_t stride = ROUND_UP(DIVIDE_UP(bytes, parts), VECTOR);
    uint64_t offset = MIN(index * stride, bytes);
    return (struct plan_part){offset, MIN(stride, bytes - offset)};
}

static result emit(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                   const struct plan_call *call, uint32_t scale, uint32_t rank,
                   struct plan_schedule *schedule) {
    struct plan_builder builder = {.topology = topology,
                                   .call = call,
                                   .size = topology->size,
                                   .rank = rank,
                                   .variant = algorithm->variant,
                                   .bytes = call->bytes / scale,
                                   .scale = scale,
                                   .small_only = topology->size > algorithm->bulk_ranks_max,
                                   .is_over_rdma = topology->slowest_wire == PLAN_OVER_RDMA,
                                   .schedule = schedule};
    algorithm->emit(&builder);
    return builder.failed ? FAIL_MEMORY() : OK;
}

result plan_emit(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                 const struct plan_call *call, uint32_t rank, struct plan_schedule *schedule) {
    return emit(algorithm, topology, call, 1, rank, schedule);
}

/* 1 + the step's last operand in the output; or 0. */
static uint32_t output_operand(const struct plan_schedule *schedule, const struct plan_step *step) {
    uint32_t count = step->bytes ? step->sources + step->destinations : 0;
    while (count && schedule->operands[step->first_operand + count - 1].place != PLAN_OUTPUT)
        count--;
    return count;
}

static uint64_t output_at(const struct plan_schedule *schedule, const struct plan_step *step) {
    uint32_t operand = output_operand(schedule, step);
    return operand ? schedule->operands[step->first_operand + operand - 1].at : UINT64_MAX;
}

/* Steps that share memory have it at the same offset, and no two lanes share any. */
static void mark_last_touches(struct plan_schedule *schedule, const struct plan_lane *lane) {
    struct plan_step *end = &schedule->steps[lane->first_step + lane->steps];
    for (struct plan_step *step = end - lane->steps; step < end; step++) {
        uint64_t at = output_at(schedule, step);
        const struct plan_step *later = step + 1;
        while (at != UINT64_MAX && later < end && output_at(schedule, later) != at)
            later++;
        step->last_touch = (uint8_t)(later == end ? output_operand(schedule, step) : 0);
    }
}

result plan_emit_rows(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                      const struct plan_call *call, uint32_t row_bytes, uint32_t rank,
                      struct plan_schedule *schedule) {
    uint32_t lane = schedule->lane_count;
    TRY(emit(algorithm, topology, call, row_bytes / VECTOR, rank, schedule));
    for (; lane < schedule->lane_count; lane++)
        mark_last_touches(schedule, &schedule->lanes[lane]);
    return OK;
}

void plan_schedule_clear(struct plan_schedule *schedule) {
    schedule->lane_count = schedule->step_count = 0;
    schedule->operand_count = schedule->port_count = 0;
}

void plan_schedule_free(struct plan_schedule *schedule) {
    free(schedule->lanes);
    free(schedule->steps);
    free(schedule->operands);
    free(schedule->ports);
    *schedule = (struct plan_schedule){0};
}
