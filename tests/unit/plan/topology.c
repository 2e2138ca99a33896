/* The shapes that the planner finds in a graph. */
#include <math.h>
#include <stdlib.h>

#include "plan/cost/cost.h"
#include "world.h"

static uint64_t seed = 1;

/* Takes the graph. Each rank of a line that is found must be within `hops` of the next. */
static uint32_t shape_of(struct graph graph, uint32_t hops) {
    graph_shuffle(&graph, &seed);
    struct plan_topology *topology = graph_topology(&graph);
    const struct plan_line *line = &topology->line;
    uint32_t shape = line->shape;
    for (uint32_t place = 0; place < graph.size; place++) {
        assert_int_equal(line->places[line->ranks[place]], place);
        if (shape == LINE_RING || (shape == LINE_CHAIN && place + 1 < graph.size))
            assert_true(graph_hops(&graph, line->ranks[place],
                                   line->ranks[(place + 1) % graph.size]) <= hops);
    }
    plan_topology_free(topology);
    graph_free(&graph);
    return shape;
}

/* By dynamic programming over the sets of nodes, which shares nothing with the search. */
static uint32_t best_shape(const struct graph *graph) {
    enum { NODES_MAX = 10 };
    uint32_t n = graph->nodes, all = (1U << n) - 1, near[NODES_MAX] = {0};
    for (uint32_t i = 0; i < n * n; i++)
        near[i / n] |= (uint32_t)(graph->hops[i] == 1) << i % n;
    for (uint32_t shape = LINE_RING; shape > LINE_BROKEN; shape--) {
        uint32_t ends[1 << NODES_MAX] = {0}; /* of the paths through each set */
        for (uint32_t node = 0; node < (shape == LINE_RING ? 1 : n); node++)
            ends[1U << node] = 1U << node;
        for (uint32_t set = 1; set < all; set++)
            for (uint32_t node = 0; node < n; node++)
                if (!(set >> node & 1) && ends[set] & near[node])
                    ends[set | 1U << node] |= 1U << node;
        if (ends[all] & (shape == LINE_RING ? near[0] : all))
            return shape;
    }
    return LINE_BROKEN;
}

static void on_small_graphs_a_cycle_or_path_is_found_if_there_is_one(void **state) {
    uint32_t seen[3] = {0};
    (void)state;
    for (uint32_t i = 0; i < 600; i++) {
        uint32_t nodes = 3 + i % 8;
        struct graph graph = graph_random(nodes, random_below(&seed, 2 * nodes), &seed);
        uint32_t best = best_shape(&graph);
        assert_int_equal(shape_of(graph, 1), best);
        seen[best]++;
    }
    assert_true(seen[LINE_BROKEN] > 50 && seen[LINE_CHAIN] > 50 && seen[LINE_RING] > 50);
}

static void cycles_are_found_in_a_torus_a_hypercube_and_two_switches(void **state) {
    struct graph torus = graph_without_cables(64), cube = graph_without_cables(64);
    struct graph switches = graph_without_cables(24);
    (void)state;
    for (uint32_t node = 0; node < 64; node++) {
        graph_join(&torus, node, node / 8 * 8 + (node + 1) % 8);
        graph_join(&torus, node, (node + 8) % 64);
        for (uint32_t bit = 1; bit < 64; bit *= 2)
            graph_join(&cube, node, node ^ bit);
    }
    for (uint32_t i = 0; i < 24 * 12; i++)
        graph_join(&switches, i / 12, i / 144 * 12 + i % 12);
    graph_join(&switches, 3, 17);
    graph_join(&switches, 8, 20);
    assert_int_equal(shape_of(torus, 1), LINE_RING);
    assert_int_equal(shape_of(cube, 1), LINE_RING);
    assert_int_equal(shape_of(switches, 1), LINE_RING);
}

/* It has neither, and trying every way would take longer than the universe has had. */
static void the_search_gives_up_on_a_lopsided_bipartite_graph(void **state) {
    struct graph graph = graph_without_cables(62);
    (void)state;
    for (uint32_t i = 0; i < 30 * 32; i++)
        graph_join(&graph, i / 32, 30 + i % 32);
    assert_int_equal(shape_of(graph, 1), LINE_BROKEN);
}

static void a_subset_of_a_ring_keeps_to_its_shortest_relays(void **state) {
    (void)state;
    struct graph alternate = graph_ring(12);
    graph_place(&alternate, 2, 1);
    assert_int_equal(shape_of(alternate, 2), LINE_RING);
    struct graph two_arcs = graph_ring(8);
    two_arcs.size = 4;
    two_arcs.places[2] = 3;
    two_arcs.places[3] = 4;
    assert_int_equal(shape_of(two_arcs, 2), LINE_CHAIN);
}

static void a_slow_pair_is_left_out_where_cables_go_round_it(void **state) {
    static const struct {
        float rate;
        const char *shape;
    } cases[] = {{1200, "a chain: 0 2 1"},
                 {12000, "a mesh: every rank is a neighbour of every other"}};
    char text[BASE_TEXT_MAX];
    struct graph graph = graph_switch(3);
    struct plan_pair *pairs = graph_pairs(&graph);
    struct plan_topology *topology;
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pairs[1].bandwidth = cases[i].rate;
        struct plan_cluster cluster = {.size = 3, .pairs = pairs, .bandwidths = graph_bandwidths()};
        assert_int_equal(plan_topology_create(&cluster, &topology), OK);
        plan_topology_describe(topology, text, sizeof text);
        assert_string_equal(text, cases[i].shape);
        plan_topology_free(topology);
    }
    free(pairs);
    graph_free(&graph);
}

static void expect_refusal(uint32_t size, struct plan_pair pair, float bandwidth, const char *why) {
    struct plan_pair pairs[4] = {[1] = pair};
    struct plan_topology *topology;
    struct plan_cluster cluster = {
        .size = size, .pairs = pairs, .bandwidths = (float[]){1, bandwidth}};
    assert_int_equal(plan_topology_create(&cluster, &topology), ERR_ARGUMENT);
    assert_null(topology);
    assert_non_null(strstr(base_last_error(), why));
}

static void impossible_graphs_are_refused(void **state) {
    static const struct plan_pair good = {1, 1, 1, PLAN_OVER_RDMA};
    static const struct plan_pair bad[] = {
        {1, 1, 0, PLAN_OVER_RDMA},       {1, 1, PLAN_HOPS_MAX + 1, PLAN_OVER_RDMA},
        {1, 1, 2, PLAN_IN_MEMORY},       {1, 1, 1, PLAN_WIRES},
        {-1, 1, 1, PLAN_OVER_RDMA},      {NAN, 1, 1, PLAN_OVER_RDMA},
        {1, 0, 1, PLAN_OVER_RDMA},       {1, NAN, 1, PLAN_OVER_RDMA},
        {1, INFINITY, 1, PLAN_OVER_RDMA}};
    (void)state;
    expect_refusal(0, good, 1, "1 to 1024 ranks");
    expect_refusal(PLAN_RANKS_MAX + 1, good, 1, "1 to 1024 ranks");
    expect_refusal(2, good, 0, "a host's bandwidth");
    expect_refusal(2, good, NAN, "a host's bandwidth");
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        expect_refusal(2, bad[i], 1, "ranks 0 and 1");
}

static void expect_counts_as_emitted(struct graph graph, uint32_t each) {
    struct plan_network *network;
    uint64_t leaves[PLAN_RANKS_MAX], shuffling = graph.nodes;
    graph_place(&graph, 1, each);
    graph_shuffle(&graph, &shuffling);
    graph.leaf_nodes = graph.nodes % 2 ? 3 : 2;
    graph.wire = PLAN_OVER_TCP;
    for (uint32_t rank = 0; rank < graph.size; rank++)
        leaves[rank] = graph_leaf(&graph, rank);
    struct plan_topology *topology = graph_topology(&graph);
    struct plan_pair *pairs = graph_pairs(&graph);
    struct plan_cluster cluster = {graph.size, pairs, graph_bandwidths(), .leaves = leaves};
    assert_int_equal(network_create(&cluster, &network), OK);
    struct cost_workspace *workspace = cost_workspace_open(network);
    for (uint32_t i = 0; i < plan_algorithm_count; i++) {
        struct plan_profile counted, read;
        assert_int_equal(
            cost_estimate(workspace, topology, &plan_algorithms[i], 0, false, &counted), OK);
        assert_int_equal(cost_estimate(workspace, topology, &plan_algorithms[i], 0, true, &read),
                         OK);
        if (counted.latency != read.latency ||
            (isfinite(read.latency) &&
             (fabsf(counted.per_byte - read.per_byte) > 1e-4F * read.per_byte ||
              fabsf(counted.piece - read.piece) > 1e-4F * read.piece ||
              counted.handling != read.handling)))
            fail_msg("%s %s miscounts its traffic on %u ranks", plan_algorithms[i].name,
                     plan_operation_name(plan_algorithms[i].operation), graph.size);
    }
    cost_workspace_close(workspace);
    free(network);
    free(pairs);
    plan_topology_free(topology);
    graph_free(&graph);
}

static void algorithms_that_count_their_own_traffic_count_what_they_emit(void **state) {
    (void)state;
    for (uint32_t nodes = 1; nodes <= 12; nodes++)
        for (uint32_t each = 1; each <= 3; each++) {
            expect_counts_as_emitted(graph_switch(nodes), each);
            expect_counts_as_emitted(graph_ring(nodes), each);
            expect_counts_as_emitted(graph_chain(nodes), each);
            expect_counts_as_emitted(graph_star(nodes), each);
        }
}

/* Making a whole topology of each size would take minutes, and these need only its line. */
static void no_butterfly_has_too_many_sources_at_any_size(void **state) {
    static uint16_t in_order[PLAN_RANKS_MAX];
    struct plan_schedule schedule = {0};
    struct plan_call call = {PLAN_ALL_REDUCE, 0, 4096, false};
    uint32_t rows = 0;
    (void)state;
    for (uint32_t rank = 0; rank < PLAN_RANKS_MAX; rank++)
        in_order[rank] = (uint16_t)rank;
    for (uint32_t i = 0; i < plan_algorithm_count; i++) {
        if (!strstr("doubling butterfly halving", plan_algorithms[i].name))
            continue;
        rows++;
        for (uint32_t n = 4 * 9; n < (PLAN_RANKS_MAX + 1) * 9; n++) {
            struct plan_topology topology = {.size = n / 9,
                                             .host_size = n % 9,
                                             .complete = true,
                                             .line = {LINE_RING, in_order, in_order}};
            if (topology.host_size && topology.size % topology.host_size)
                continue;
            /* The first group has the most guests. */
            plan_schedule_clear(&schedule);
            assert_int_equal(plan_emit(&plan_algorithms[i], &topology, &call, 0, &schedule), OK);
            for (uint32_t s = 0; s < schedule.step_count; s++)
                assert_in_range(MAX(schedule.steps[s].sources, schedule.steps[s].destinations), 1,
                                PLAN_FAN_MAX);
        }
    }
    assert_int_equal(rows, 3);
    plan_schedule_free(&schedule);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(on_small_graphs_a_cycle_or_path_is_found_if_there_is_one),
        cmocka_unit_test(cycles_are_found_in_a_torus_a_hypercube_and_two_switches),
        cmocka_unit_test(the_search_gives_up_on_a_lopsided_bipartite_graph),
        cmocka_unit_test(a_subset_of_a_ring_keeps_to_its_shortest_relays),
        cmocka_unit_test(a_slow_pair_is_left_out_where_cables_go_round_it),
        cmocka_unit_test(impossible_graphs_are_refused),
        cmocka_unit_test(algorithms_that_count_their_own_traffic_count_what_they_emit),
        cmocka_unit_test(no_butterfly_has_too_many_sources_at_any_size),
    };
    return RUN_TESTS(tests, argc, argv);
}
