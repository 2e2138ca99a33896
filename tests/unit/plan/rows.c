/* Schedules of whole rows, which the fused norm needs. */
#include <math.h>
#include <stdlib.h>

#include "world.h"

static bool overlaps_output(const struct plan_schedule *schedule, const struct plan_step *step,
                            uint64_t at, uint64_t bytes) {
    for (uint32_t i = 0; i < step->sources + step->destinations; i++) {
        const struct plan_operand *operand = &schedule->operands[step->first_operand + i];
        if (operand->place == PLAN_OUTPUT &&
            MAX(operand->at, at) < MIN(operand->at + step->bytes, at + bytes))
            return true;
    }
    return false;
}

static void check_lane(const struct plan_schedule *schedule, const struct plan_lane *lane,
                       uint32_t row_bytes, uint8_t *marks) {
    const struct plan_step *end = &schedule->steps[lane->first_step + lane->steps];
    assert_int_equal(lane->chunk_bytes % row_bytes, 0);
    for (const struct plan_step *step = end - lane->steps; step < end; step++) {
        if (!step->last_touch)
            continue;
        const struct plan_operand *rows =
            &schedule->operands[step->first_operand + step->last_touch - 1];
        assert_true(rows->place == PLAN_OUTPUT && rows->at % row_bytes == 0 &&
                    step->bytes % row_bytes == 0);
        for (uint64_t at = rows->at; at < rows->at + step->bytes; at += row_bytes)
            marks[at / row_bytes]++;
        for (const struct plan_step *later = step + 1; later < end; later++)
            assert_false(overlaps_output(schedule, later, rows->at, step->bytes));
    }
}

static void prove(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                  uint32_t rows, uint32_t row_bytes) {
    char why[BASE_TEXT_MAX];
    struct plan_call call = {.operation = PLAN_ALL_REDUCE, .bytes = (uint64_t)rows * row_bytes};
    if (algorithm->operation != PLAN_ALL_REDUCE || isinf(plan_predict(algorithm, topology, &call)))
        return;
    struct world world = world_open(plan_topology_size(topology), call, ODD_RANKS_IN_PLACE);
    for (uint32_t rank = 0; rank < world.size; rank++) {
        struct plan_schedule *schedule = &world.schedules[rank];
        uint8_t *marks = calloc(rows, 1);
        assert_int_equal(
            plan_emit_rows(algorithm, topology, &world.calls[rank], row_bytes, rank, schedule), OK);
        for (uint32_t lane = 0; lane < schedule->lane_count; lane++)
            check_lane(schedule, &schedule->lanes[lane], row_bytes, marks);
        for (uint32_t row = 0; row < rows; row++)
            if (marks[row] != 1)
                fail_msg("%s on %u ranks marks row %u of %u %d times on rank %u", algorithm->name,
                         world.size, row, rows, marks[row], rank);
        free(marks);
    }
    if (!plan_check(world.schedules, world.calls, world.size,
                    plan_topology_is_deterministic(topology), why))
        fail_msg("%s on %u ranks: %s", algorithm->name, world.size, why);
    world_close(&world);
}

static void prove_all(struct graph graph) {
    static const uint32_t shapes[][2] = {{1, 8192}, {5, 48}, {7, 10240}, {3, 20000}, {301, 14336}};
    struct plan_topology *topology = graph_topology(&graph);
    for (uint32_t i = 0; i < plan_algorithm_count * COUNT_OF(shapes); i++)
        prove(&plan_algorithms[i / COUNT_OF(shapes)], topology, shapes[i % COUNT_OF(shapes)][0],
              shapes[i % COUNT_OF(shapes)][1]);
    plan_topology_free(topology);
    graph_free(&graph);
}

static void each_row_is_marked_once_and_untouched_afterwards(void **state) {
    (void)state;
    static const uint32_t sizes[] = {1, 2, 3, 4, 5, 6, 8, 9, 18};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct graph deterministic = graph_ring(sizes[i]);
        struct graph nested = graph_switch(MIN(sizes[i], 6));
        deterministic.deterministic = true;
        nested.leaf_nodes = sizes[i] % 2 ? 0 : 2;
        graph_place(&nested, 1, 2);
        prove_all(graph_switch(sizes[i]));
        prove_all(graph_ring(sizes[i]));
        prove_all(graph_chain(sizes[i]));
        prove_all(graph_star(sizes[i]));
        prove_all(deterministic);
        prove_all(nested);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_row_is_marked_once_and_untouched_afterwards),
    };
    return RUN_TESTS(tests, argc, argv);
}
