/* Quantised sums: the checker proves that every rank gets the same bits from every algorithm. */
#include <math.h>

#include "world.h"

static uint64_t seed = 8;
static uint32_t proofs[128];

/* False if the call is left as it was, which all the ranks must agree on. */
static bool emit(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                 struct world *world) {
    uint32_t quantised = 0;
    for (uint32_t rank = 0; rank < world->size; rank++) {
        struct plan_schedule *schedule = &world->schedules[rank];
        assert_int_equal(plan_emit(algorithm, topology, &world->calls[rank], rank, schedule), OK);
        quantised += plan_quantise(algorithm, schedule, 0);
    }
    assert_true(quantised == 0 || quantised == world->size);
    return quantised;
}

/* The executors' own needs: a step has codes for each slot that it writes, and it has a slot if it
 * quantises anything. */
static void check_steps(const struct plan_schedule *schedule) {
    for (uint32_t p = 0; p < schedule->port_count; p++)
        assert_int_equal(schedule->ports[p].channel, LINK_COLLECTIVE_BULK);
    for (uint32_t s = 0; s < schedule->step_count; s++) {
        const struct plan_step *step = &schedule->steps[s];
        uint32_t slots = 0;
        for (uint32_t i = 0; i < step->sources + step->destinations; i++)
            slots |= (uint32_t)(schedule->operands[step->first_operand + i].place == PLAN_PORT)
                     << i;
        assert_true(slots);
        if (slots >> step->sources && !step->quantises)
            assert_true(step->sources == 1 && slots & 1);
    }
}

static void prove_all(struct graph graph) {
    char why[BASE_TEXT_MAX];
    graph_shuffle(&graph, &seed);
    struct plan_topology *topology = graph_topology(&graph);
    for (uint32_t i = 0; i < plan_algorithm_count; i++) {
        const struct plan_algorithm *algorithm = &plan_algorithms[i];
        uint32_t roots = plan_operation_has_root(algorithm->operation) ? graph.size : 1;
        struct plan_call call = {algorithm->operation, random_below(&seed, roots),
                                 2 * (uint64_t)random_below(&seed, graph.size << 18), false};
        if (!plan_operation_reduces(call.operation) ||
            isinf(plan_predict(algorithm, topology, &call)))
            continue;
        struct world world = world_open(graph.size, call, random_below(&seed, PLACINGS));
        if (emit(algorithm, topology, &world)) {
            for (uint32_t rank = 0; rank < world.size; rank++)
                check_steps(&world.schedules[rank]);
            if (!plan_check(world.schedules, world.calls, world.size, false, why))
                fail_msg("%s %s on %u ranks: %s", algorithm->name,
                         plan_operation_name(call.operation), world.size, why);
            proofs[i]++;
        }
        world_close(&world);
    }
    plan_topology_free(topology);
    graph_free(&graph);
}

static void every_algorithm_gives_every_rank_the_same_bits(void **state) {
    (void)state;
    assert_in_range(plan_algorithm_count, 1, COUNT_OF(proofs));
    for (uint32_t turn = 0; turn < 40; turn++) {
        uint32_t nodes = turn < 16 ? 2 + turn % 3 : 5 + turn % 12;
        struct graph shared = graph_switch(MIN(nodes, 6));
        shared.leaf_nodes = turn % 4;
        graph_place(&shared, 1, 1 + random_below(&seed, 3));
        prove_all(shared);
        prove_all(graph_switch(nodes));
        prove_all(graph_ring(nodes));
        prove_all(graph_chain(nodes));
        prove_all(graph_star(nodes));
        prove_all(graph_random(nodes, turn % 5, &seed));
    }
    for (uint32_t i = 0; i < plan_algorithm_count; i++) {
        const struct plan_algorithm *algorithm = &plan_algorithms[i];
        bool only_deterministic = strstr(algorithm->name, "blocks");
        if (!proofs[i] && plan_operation_reduces(algorithm->operation) && !only_deterministic)
            fail_msg("%s %s was never tried", algorithm->name,
                     plan_operation_name(algorithm->operation));
    }
}

/* Takes from every step what only sending would not give it. */
static void expect_disproof(struct graph graph, const char *name) {
    char why[BASE_TEXT_MAX];
    const struct plan_algorithm *algorithm = plan_algorithms;
    while (strcmp(algorithm->name, name) != 0)
        algorithm++;
    struct plan_topology *topology = graph_topology(&graph);
    struct world world =
        world_open(graph.size, (struct plan_call){PLAN_ALL_REDUCE, 0, 1 << 20, false}, APART);
    assert_true(emit(algorithm, topology, &world));
    for (struct plan_schedule *own = world.schedules; own < world.schedules + world.size; own++)
        for (struct plan_step *step = own->steps; step < own->steps + own->step_count; step++) {
            step->quantises_input = false;
            if (step->finishes && step->destinations == 1)
                step->quantises = false;
        }
    assert_false(plan_check(world.schedules, world.calls, world.size, false, why));
    assert_non_null(strstr(why, "in another order than on rank 0"));
    world_close(&world);
    plan_topology_free(topology);
    graph_free(&graph);
}

static void the_checker_finds_a_rank_that_keeps_more_bits_than_its_peers(void **state) {
    (void)state;
    expect_disproof(graph_switch(2), "exchange");
    expect_disproof(graph_ring(5), "arcs");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_algorithm_gives_every_rank_the_same_bits),
        cmocka_unit_test(the_checker_finds_a_rank_that_keeps_more_bits_than_its_peers),
    };
    return RUN_TESTS(tests, argc, argv);
}
