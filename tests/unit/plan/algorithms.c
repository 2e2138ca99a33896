/* Every algorithm passes the checker wherever it applies. */
#include <math.h>

#include "world.h"

/* Empty parts, ragged vectors, and the edges of a slot and of the small rings. */
static const uint64_t awkward[] = {0, 1, 17, 200, 16384, 16385, 131072, 131073};

static uint64_t seed = 1;
static uint32_t proofs[128];

/* Enough for every lane to go more than once round its rings, with a ragged last batch. */
static uint64_t deep_size(const struct plan_algorithm *algorithm,
                          const struct plan_topology *topology, uint32_t root) {
    struct plan_call call = {algorithm->operation, root, 1 << 20, false};
    for (;; call.bytes += call.bytes / 8 + 1) {
        struct plan_schedule schedule = {0};
        assert_int_equal(plan_emit(algorithm, topology, &call, root, &schedule), OK);
        bool deep = schedule.lanes->chunks > 2ULL * schedule.lanes->width;
        plan_schedule_free(&schedule);
        if (deep)
            return call.bytes;
    }
}

static void prove(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                  struct plan_call call, enum placing placing) {
    world_prove(algorithm, topology, call, placing);
    proofs[algorithm - plan_algorithms]++;
}

static bool applies(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                    const struct plan_call *call) {
    if (call->operation >= PLAN_SEND)
        return call->operation == PLAN_SEND && plan_topology_size(topology) == 2;
    return isfinite(plan_predict(algorithm, topology, call));
}

enum effort { BRIEF, DEEP, THOROUGH };

/* Takes the graph. A thorough proof has every root, awkward size and placing; the others draw one.
 */
static void prove_all(struct graph graph, enum effort effort) {
    graph_shuffle(&graph, &seed);
    struct plan_topology *topology = graph_topology(&graph);
    for (uint32_t i = 0; i < plan_algorithm_count; i++) {
        const struct plan_algorithm *algorithm = &plan_algorithms[i];
        if (graph.deterministic && !plan_operation_reduces(algorithm->operation))
            continue;
        uint32_t roots = plan_operation_has_root(algorithm->operation) ? graph.size : 1;
        uint32_t cases = roots * (uint32_t)COUNT_OF(awkward) * PLACINGS;
        struct plan_call call = {.operation = algorithm->operation};
        for (uint32_t n = 0; n < (effort == THOROUGH ? cases : 1); n++) {
            uint32_t pick = effort == THOROUGH ? n : random_below(&seed, cases);
            call.root = pick / PLACINGS / COUNT_OF(awkward);
            call.bytes = awkward[pick / PLACINGS % COUNT_OF(awkward)];
            if (applies(algorithm, topology, &call))
                prove(algorithm, topology, call, pick % PLACINGS);
        }
        if (effort != BRIEF && applies(algorithm, topology, &call)) {
            call.root = random_below(&seed, roots);
            call.bytes = deep_size(algorithm, topology, call.root);
            prove(algorithm, topology, call, ODD_RANKS_IN_PLACE);
        }
    }
    plan_topology_free(topology);
    graph_free(&graph);
}

static struct graph deterministic(struct graph graph) {
    graph.deterministic = true;
    return graph;
}

static struct graph on_leaves(uint32_t nodes, uint32_t leaf_nodes, uint32_t each) {
    struct graph graph = graph_switch(nodes);
    graph.leaf_nodes = leaf_nodes;
    graph_place(&graph, 1, each);
    return graph;
}

static void small_clusters_are_proven_for_every_root_size_and_placing(void **state) {
    (void)state;
    assert_in_range(plan_algorithm_count, 1, COUNT_OF(proofs));
    for (uint32_t nodes = 1; nodes <= 9; nodes++) {
        prove_all(graph_switch(nodes), THOROUGH);
        prove_all(graph_ring(nodes), THOROUGH);
        prove_all(graph_chain(nodes), THOROUGH);
        prove_all(graph_star(nodes), THOROUGH);
    }
    prove_all(deterministic(graph_switch(PLAN_FAN_MAX + 1)), THOROUGH);
    prove_all(on_leaves(4, 2, 2), THOROUGH);
    /* A receive is proven with its send. */
    for (uint32_t i = 0; i < plan_algorithm_count; i++)
        assert_true(proofs[i] || plan_algorithms[i].operation == PLAN_RECEIVE);
}

static void larger_clusters_are_proven(void **state) {
    (void)state;
    for (uint32_t nodes = 10; nodes <= 40; nodes++) {
        enum effort effort = nodes <= 18 ? DEEP : BRIEF;
        prove_all(graph_switch(nodes), effort);
        prove_all(graph_ring(nodes), effort);
        prove_all(graph_chain(nodes), effort);
        prove_all(graph_star(nodes), effort);
    }
    /* The most that two hops reach. */
    prove_all(graph_switch(PLAN_FAN_MAX * PLAN_FAN_MAX), BRIEF);
}

static void subsets_and_shared_hosts_are_proven(void **state) {
    (void)state;
    for (uint32_t nodes = 1; nodes <= 8; nodes++)
        for (uint32_t i = 1; i < 9; i++) {
            struct graph graph = (i + nodes) % 2 ? graph_ring(nodes) : graph_chain(nodes);
            graph_place(&graph, 1 + i % 3, 1 + i / 3);
            prove_all(graph, graph.size <= 8 ? DEEP : BRIEF);
        }
    struct graph crowded = graph_star(10);
    graph_place(&crowded, 1, 9);
    prove_all(crowded, BRIEF);
}

static void leaf_switches_of_any_sizes_are_proven(void **state) {
    (void)state;
    for (uint32_t nodes = 3; nodes <= 14; nodes++)
        for (uint32_t leaf_nodes = 2; leaf_nodes < MIN(nodes, 5); leaf_nodes++)
            prove_all(on_leaves(nodes, leaf_nodes, 1 + nodes % 4 % 3), nodes <= 6 ? DEEP : BRIEF);
    prove_all(on_leaves(48, 8, 2), BRIEF);
}

static void random_graphs_of_up_to_64_nodes_are_proven(void **state) {
    (void)state;
    for (uint32_t i = 0; i < 3 * 63; i++) {
        seed = i;
        uint32_t nodes = 2 + i / 3;
        uint32_t extra = random_below(&seed, nodes << random_below(&seed, 4));
        struct graph graph = graph_random(nodes, i % 3 ? extra : extra % 3, &seed);
        /* Ranks thrown at random: some nodes get several, and some only relay. */
        for (uint32_t rank = 0; i % 3 == 2 && rank < graph.size; rank++)
            graph.places[rank] = (uint16_t)random_below(&seed, nodes);
        graph.leaf_nodes = i % 4 ? 0 : 2 + i % 5;
        prove_all(graph, nodes <= 12 || i % 61 == 0 ? DEEP : BRIEF);
    }
}

static void deterministic_mode_keeps_its_order_on_any_graph(void **state) {
    (void)state;
    for (uint32_t nodes = 1; nodes <= 50; nodes++) {
        enum effort effort = nodes <= 5 ? THOROUGH : nodes <= 18 || nodes == 33 ? DEEP : BRIEF;
        prove_all(deterministic(graph_ring(nodes)), effort);
        struct graph graph = graph_random(DIVIDE_UP(nodes, 2), nodes % 5, &seed);
        graph_place(&graph, 1, 2);
        prove_all(deterministic(graph), BRIEF);
    }
    /* Two full levels, and the least and the most of three. */
    prove_all(deterministic(graph_switch(PLAN_FAN_MAX * PLAN_FAN_MAX)), BRIEF);
    prove_all(deterministic(graph_switch(PLAN_FAN_MAX * PLAN_FAN_MAX + 1)), BRIEF);
    struct graph graph = deterministic(graph_switch(PLAN_RANKS_MAX));
    struct plan_topology *topology = graph_topology(&graph);
    for (uint64_t bytes = 8; bytes <= 1 << 20; bytes <<= 17) {
        struct plan_call call = {PLAN_ALL_REDUCE, 0, bytes, false};
        world_prove(plan_choose(topology, &call), topology, call, IN_PLACE);
    }
    plan_topology_free(topology);
    graph_free(&graph);
}

static void small_calls_on_the_most_ranks_are_proven(void **state) {
    static const enum plan_operation operations[] = {PLAN_ALL_REDUCE, PLAN_BROADCAST, PLAN_REDUCE};
    (void)state;
    struct graph graph = graph_switch(PLAN_RANKS_MAX);
    struct plan_topology *topology = graph_topology(&graph);
    for (size_t i = 0; i < COUNT_OF(operations); i++)
        for (uint64_t bytes = 8; bytes <= 1 << 20; bytes *= 16) {
            struct plan_call call = {operations[i], i ? PLAN_RANKS_MAX - 1 : 0, bytes, false};
            world_prove(plan_choose(topology, &call), topology, call, IN_PLACE);
        }
    plan_topology_free(topology);
    graph_free(&graph);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_clusters_are_proven_for_every_root_size_and_placing),
        cmocka_unit_test(larger_clusters_are_proven),
        cmocka_unit_test(subsets_and_shared_hosts_are_proven),
        cmocka_unit_test(leaf_switches_of_any_sizes_are_proven),
        cmocka_unit_test(random_graphs_of_up_to_64_nodes_are_proven),
        cmocka_unit_test(deterministic_mode_keeps_its_order_on_any_graph),
        cmocka_unit_test(small_calls_on_the_most_ranks_are_proven),
    };
    return RUN_TESTS(tests, argc, argv);
}
