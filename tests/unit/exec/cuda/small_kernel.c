/* How a small program deals a lane's steps among blocks. That needs no GPU. */
#include "exec/cuda/small_kernel.h"

#include <math.h>

#include "support/test.h"
#include "unit/plan/graph.h"

enum { ITEMS_MAX = 64, BYTES_MAX = 512 << 10 };

static struct bound {
    struct exec_program program;
    struct exec_call calls[1];
    struct exec_lane lanes[1];
    struct plan_step steps[ITEMS_MAX];
    struct plan_operand operands[4 * ITEMS_MAX];
    struct exec_port ports[ITEMS_MAX];
    struct exec_worker workers[KERNEL_BLOCKS_MAX];
} bound;

static _Alignas(16) uint8_t buffers[2][BYTES_MAX];

/* False for a schedule that is plainly no small program. */
static bool bind_lane(const struct plan_schedule *schedule, bool in_place) {
    const struct plan_lane *lane = schedule->lanes;
    if (schedule->lane_count > 1 || lane->chunks > lane->width || lane->steps > ITEMS_MAX)
        return false;
    bound = (struct bound){{.call_count = 1,
                            .lane_count = 1,
                            .worker_count = (uint32_t)lane->chunks,
                            .port_count = schedule->port_count,
                            .calls = offsetof(struct bound, calls),
                            .lanes = offsetof(struct bound, lanes),
                            .steps = offsetof(struct bound, steps),
                            .operands = offsetof(struct bound, operands),
                            .ports = offsetof(struct bound, ports),
                            .workers = offsetof(struct bound, workers)},
                           {{.input = buffers[!in_place], .output = buffers[0]}},
                           .lanes = {{*lane, 0, EXEC_NO_LANE}}};
    bound.calls[0].arithmetic =
        (struct exec_arithmetic){.type = EXEC_FLOAT32, .reduce_op = EXEC_SUM};
    memcpy(bound.steps, schedule->steps, schedule->step_count * sizeof *schedule->steps);
    memcpy(bound.operands, schedule->operands, schedule->operand_count * sizeof *bound.operands);
    for (uint32_t i = 0; i < schedule->port_count; i++)
        bound.ports[i].plan = schedule->ports[i];
    for (uint16_t i = 0; i < (uint16_t)lane->chunks; i++)
        bound.workers[i] = (struct exec_worker){.member = i, .team_size = (uint16_t)lane->chunks};
    return true;
}

static const uint8_t *address_of(const struct plan_operand *operand) {
    return (operand->place == PLAN_INPUT ? bound.calls[0].input : buffers[0]) + operand->at;
}

static bool is_made_from(const struct small_program *small, const struct small_step *made,
                         const struct plan_step *step) {
    bool same = made->sources == step->sources && made->destinations == step->destinations;
    for (uint32_t i = 0; same && i < step->sources + step->destinations; i++) {
        const struct plan_operand *operand = &bound.operands[step->first_operand + i];
        const struct plan_port *port = &bound.ports[operand->port].plan;
        const struct small_end *end = &small->ends[made->first_of_call + made->first_end + i];
        same = operand->place == PLAN_PORT
                   ? end->role != SMALL_BUFFER && end->counter == exec_counter_of(port) &&
                         end->first == operand->at * bound.lanes[0].plan.chunks
                   : end->at == address_of(operand);
    }
    return same;
}

struct spot {
    uint32_t block, turn;
};

/* Where one chunk of a step is run, which must be just once. */
static struct spot find(const struct small_program *small, uint32_t blocks,
                        const struct plan_step *step, uint32_t chunk) {
    struct spot spot = {0};
    uint32_t found = 0;
    for (uint32_t block = 0; block < blocks; block++)
        for (uint32_t turn = small->shares[block].first_step; small->shares[block].chunk == chunk;
             turn++) {
            if (is_made_from(small, &small->steps[turn], step) && !found++)
                spot = (struct spot){block, turn};
            if (small->steps[turn].is_last)
                break;
        }
    assert_int_equal(found, 1);
    return spot;
}

/* Each 16 bytes of the buffers must meet their steps in one block, in the schedule's order. */
static void check_chunk(const struct small_program *small, uint32_t blocks, uint32_t chunk) {
    static struct spot latest[sizeof buffers / 16];
    const struct plan_lane *lane = &bound.lanes[0].plan;
    uint64_t from = (uint64_t)chunk * lane->chunk_bytes;
    memset(latest, 0xff, sizeof latest);
    for (const struct plan_step *step = bound.steps; step < bound.steps + lane->steps; step++) {
        struct spot spot = find(small, blocks, step, chunk);
        for (uint32_t i = 0; i < step->sources + step->destinations; i++) {
            const struct plan_operand *operand = &bound.operands[step->first_operand + i];
            uint64_t to = operand->place == PLAN_PORT ? 0 : from + lane->chunk_bytes;
            for (uint64_t at = from; at < MIN(to, step->bytes); at += 16) {
                struct spot *last = &latest[(address_of(operand) + at - (uint8_t *)buffers) / 16];
                assert_true(last->block == UINT32_MAX ||
                            (last->block == spot.block && last->turn <= spot.turn));
                *last = spot;
            }
        }
    }
}

static void check_stage(const struct small_program *small, const struct small_needs *needs) {
    enum { ROW_BYTES = SMALL_COPY_THREADS * 16 };
    assert_in_range(needs->stage_bytes, ROW_BYTES, SMALL_STAGED_MAX * ROW_BYTES);
    for (uint32_t s = 0; s < bound.lanes[0].plan.steps; s++) {
        const struct small_step *step = &small->steps[s];
        uint32_t chunk = MIN(step->bytes, step->chunk_bytes);
        assert_true(MIN(chunk, ROW_BYTES) <= needs->copy_threads * 16);
        assert_true(
            (step->is_short ? chunk : step->sources * small->pass_rows * (uint32_t)ROW_BYTES) <=
            needs->stage_bytes);
    }
}

/* Returns the blocks that it takes, or 0 if it is no small program. */
static uint32_t deal(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                     const struct plan_call *call, uint32_t rank, uint32_t blocks_max) {
    struct plan_schedule schedule = {0};
    struct small_program small;
    struct small_needs needs;
    assert_int_equal(plan_emit(algorithm, topology, call, rank, &schedule), OK);
    bool made = bind_lane(&schedule, call->in_place) &&
                small_program_make(&bound.program, blocks_max, &small, &needs);
    plan_schedule_free(&schedule);
    if (!made)
        return 0;
    assert_in_range(needs.blocks, 1, blocks_max);
    assert_in_range(needs.copy_threads + KERNEL_HELPERS, 1, 256);
    check_stage(&small, &needs);
    for (uint32_t chunk = 0; chunk < bound.program.worker_count; chunk++)
        check_chunk(&small, needs.blocks, chunk);
    return needs.blocks;
}

static void steps_that_share_memory_keep_their_block_and_their_order(void **state) {
    (void)state;
    uint32_t spread = 0;
    for (uint32_t size = 2; size <= 6; size++) {
        struct graph graph = graph_switch(size);
        struct plan_topology *topology = graph_topology(&graph);
        for (uint32_t i = 0; i < 12 * plan_algorithm_count; i++) {
            const struct plan_algorithm *algorithm = &plan_algorithms[i / 12];
            struct plan_call call = {PLAN_ALL_REDUCE, 0, 4112U << i % 3 * 3, i % 2};
            if (algorithm->operation == PLAN_ALL_REDUCE &&
                !isinf(plan_predict(algorithm, topology, &call)))
                spread += deal(algorithm, topology, &call, i % size, i % 12 < 6 ? 16 : 5) >
                          bound.program.worker_count;
        }
        plan_topology_free(topology);
        graph_free(&graph);
    }
    assert_true(spread > 50);
}

static void an_exchange_takes_a_block_for_each_half_and_a_direct_sum_for_each_part(void **state) {
    (void)state;
    struct graph graph = graph_switch(4);
    struct plan_topology *topology = graph_topology(&graph);
    struct plan_call call = {PLAN_ALL_REDUCE, 0, LINK_SMALL_PAYLOAD, true};
    assert_string_equal(plan_algorithms[1].name, "direct");
    assert_int_equal(deal(&plan_algorithms[0], topology, &call, 1, KERNEL_BLOCKS_MAX), 2);
    assert_int_equal(deal(&plan_algorithms[1], topology, &call, 1, KERNEL_BLOCKS_MAX), 4);
    assert_int_equal(deal(&plan_algorithms[1], topology, &call, 1, 3), 3);
    plan_topology_free(topology);
    graph_free(&graph);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_that_share_memory_keep_their_block_and_their_order),
        cmocka_unit_test(an_exchange_takes_a_block_for_each_half_and_a_direct_sum_for_each_part),
    };
    return RUN_TESTS(tests, argc, argv);
}
