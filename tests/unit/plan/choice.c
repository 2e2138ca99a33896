/* The chosen schedules fit the graph. These tests look at what a schedule does, not at its name. */
#include <math.h>
#include <stdlib.h>

#include "world.h"

enum { RANKS_MAX = 64, KIB = 1 << 10, LARGE = 256 << 20 };

static uint64_t seed = 1;

/* The bytes between each two ranks, and whether a bulk ring carries them. */
struct traffic {
    uint64_t bytes[RANKS_MAX][RANKS_MAX];
    bool bulk[RANKS_MAX][RANKS_MAX];
};

static void add_traffic(struct traffic *traffic, const struct plan_topology *topology,
                        struct plan_call call) {
    struct world world = world_choose(topology, call);
    for (uint32_t rank = 0; rank < world.size; rank++) {
        const struct plan_schedule *schedule = &world.schedules[rank];
        for (uint32_t s = 0; s < schedule->step_count; s++) {
            const struct plan_step *step = &schedule->steps[s];
            for (uint32_t i = step->sources; i < step->sources + step->destinations; i++) {
                const struct plan_operand *to = &schedule->operands[step->first_operand + i];
                if (to->place != PLAN_PORT)
                    continue;
                const struct plan_port *port = &schedule->ports[to->port];
                /* An empty slot crosses the wire too. */
                traffic->bytes[rank][port->peer] += MAX(step->bytes, 1);
                traffic->bulk[rank][port->peer] |= port->channel == LINK_COLLECTIVE_BULK;
            }
        }
    }
    world_close(&world);
}

/* Until the next call. */
static const struct traffic *traffic_of(const struct graph *graph, struct plan_call call) {
    static struct traffic traffic;
    struct plan_topology *topology = graph_topology(graph);
    memset(&traffic, 0, sizeof traffic);
    add_traffic(&traffic, topology, call);
    plan_topology_free(topology);
    return &traffic;
}

/* Of the reducing and gathering collectives and broadcast, at all sizes. */
static const struct traffic *traffic_of_all(const struct graph *graph) {
    static struct traffic traffic;
    struct plan_topology *topology = graph_topology(graph);
    memset(&traffic, 0, sizeof traffic);
    for (enum plan_operation operation = 0; operation <= PLAN_REDUCE; operation++)
        for (uint64_t bytes = 0; bytes <= 4ULL * LARGE; bytes = 3 * bytes + 1)
            add_traffic(&traffic, topology,
                        (struct plan_call){operation, random_below(&seed, graph->size), bytes, 0});
    plan_topology_free(topology);
    return &traffic;
}

static void expect_neighbours_only(struct graph graph) {
    graph_shuffle(&graph, &seed);
    const struct traffic *traffic = traffic_of_all(&graph);
    for (uint32_t a = 0; a < graph.size; a++)
        for (uint32_t b = 0; b < graph.size; b++)
            if (traffic->bytes[a][b] && graph_hops(&graph, a, b) > 1)
                fail_msg("of %u ranks on %u nodes, %u sends to %u", graph.size, graph.nodes, a, b);
    graph_free(&graph);
}

static void shuffled_rings_and_chains_talk_only_to_neighbours(void **state) {
    (void)state;
    for (uint32_t nodes = 2; nodes <= RANKS_MAX; nodes += nodes < 16 ? 1 : 16)
        for (uint32_t each = 1; each <= 2 && each * nodes <= RANKS_MAX; each++) {
            struct graph ring = graph_ring(nodes), chain = graph_chain(nodes);
            graph_place(&ring, 1, each);
            graph_place(&chain, 1, each);
            expect_neighbours_only(ring);
            expect_neighbours_only(chain);
        }
}

static void graphs_that_cables_join_never_relay_a_collective(void **state) {
    (void)state;
    for (uint32_t nodes = 4; nodes <= 32; nodes++)
        expect_neighbours_only(graph_random(nodes, nodes % 3 * nodes / 2, &seed));
    expect_neighbours_only(graph_star(16));
}

/* Runs the lanes with a clock that only a hop moves. Returns whether all have ended. */
static bool run_round(const struct world *world, uint32_t (*next)[RANKS_MAX], uint32_t *arrived) {
    static uint32_t sent[RANKS_MAX][RANKS_MAX];
    bool ended = true;
    memset(sent, 0, sizeof sent);
    for (uint32_t rank = 0; rank < world->size; rank++) {
        const struct plan_schedule *schedule = &world->schedules[rank];
        for (uint32_t l = 0; l < schedule->lane_count; l++) {
            const struct plan_lane *lane = &schedule->lanes[l];
            for (bool ready = true; ready && next[rank][l] < lane->steps; next[rank][l] += ready) {
                const struct plan_step *step = &schedule->steps[lane->first_step + next[rank][l]];
                for (uint32_t i = 0; ready && i < step->sources + step->destinations; i++) {
                    const struct plan_operand *end = &schedule->operands[step->first_operand + i];
                    if (end->place == PLAN_PORT && i < step->sources)
                        ready =
                            end->at < arrived[schedule->ports[end->port].peer * RANKS_MAX + rank];
                    else if (end->place == PLAN_PORT)
                        sent[rank][schedule->ports[end->port].peer]++;
                }
            }
            ended = ended && next[rank][l] == lane->steps;
        }
    }
    for (uint32_t i = 0; i < RANKS_MAX * RANKS_MAX; i++)
        arrived[i] += sent[i / RANKS_MAX][i % RANKS_MAX];
    return ended;
}

static uint32_t rounds_of(struct graph graph, enum plan_operation operation) {
    uint32_t next[RANKS_MAX][RANKS_MAX] = {{0}}, arrived[RANKS_MAX * RANKS_MAX] = {0};
    graph_shuffle(&graph, &seed);
    struct plan_topology *topology = graph_topology(&graph);
    struct world world = world_choose(topology, (struct plan_call){operation, 0, KIB, false});
    uint32_t rounds = 0;
    while (!run_round(&world, next, arrived))
        assert_in_range(++rounds, 0, 4 * RANKS_MAX);
    world_close(&world);
    plan_topology_free(topology);
    graph_free(&graph);
    return rounds;
}

static void small_messages_take_few_rounds(void **state) {
    (void)state;
    for (enum plan_operation operation = 0; operation <= PLAN_REDUCE; operation++) {
        for (uint32_t nodes = 2; nodes <= 16; nodes++)
            assert_int_equal(rounds_of(graph_switch(nodes), operation), 1);
        assert_int_equal(rounds_of(graph_ring(3), operation), 1);
        assert_int_equal(rounds_of(graph_ring(4), operation), 2);
        assert_int_equal(rounds_of(graph_ring(8), operation), operation == PLAN_ALL_REDUCE ? 5 : 4);
        bool rooted = plan_operation_has_root(operation);
        assert_in_range(rounds_of(graph_switch(RANKS_MAX), operation), 2, rooted ? 5 : 2);
    }
    for (uint32_t nodes = 2; nodes <= 9; nodes++)
        assert_int_equal(rounds_of(graph_chain(nodes), PLAN_ALL_REDUCE), nodes - 1);
    for (uint32_t nodes = 17; nodes <= RANKS_MAX; nodes++)
        assert_int_equal(rounds_of(graph_switch(nodes), PLAN_ALL_REDUCE), 2);
}

static void deterministic_small_messages_take_one_exchange(void **state) {
    (void)state;
    for (uint32_t nodes = 2; nodes <= PLAN_FAN_MAX; nodes++) {
        struct graph graph = graph_switch(nodes);
        graph.deterministic = true;
        assert_int_equal(rounds_of(graph, PLAN_ALL_REDUCE), 1);
        graph = graph_ring(nodes);
        graph.deterministic = true;
        assert_int_equal(rounds_of(graph, nodes % 2 ? PLAN_REDUCE : PLAN_ALL_REDUCE), 1);
    }
}

/* The most that any node sends over its cables, as a multiple of the call's bytes. Takes the graph.
 */
static double busiest_node(struct graph graph, enum plan_operation operation) {
    double sent[RANKS_MAX] = {0}, most = 0;
    graph_shuffle(&graph, &seed);
    const struct traffic *traffic = traffic_of(&graph, (struct plan_call){operation, 0, LARGE, 0});
    for (uint32_t a = 0; a < graph.size; a++)
        for (uint32_t b = 0; b < graph.size; b++) {
            double *node = &sent[graph.places[a]];
            *node += graph_hops(&graph, a, b) ? (double)traffic->bytes[a][b] / LARGE : 0;
            most = MAX(most, *node);
        }
    graph_free(&graph);
    return most;
}

#define assert_about(value, wanted) assert_true(fabs((value) - (wanted)) < 1e-3)

static void large_messages_take_the_fewest_bytes(void **state) {
    (void)state;
    for (uint32_t nodes = 2; nodes <= 24; nodes++) {
        for (int ring = 0; ring < 2; ring++) {
            struct graph (*make)(uint32_t) = ring ? graph_ring : graph_switch;
            assert_about(busiest_node(make(nodes), PLAN_ALL_REDUCE), 2 * (nodes - 1.0) / nodes);
            assert_about(busiest_node(make(nodes), PLAN_ALL_GATHER), nodes - 1.0);
            assert_about(busiest_node(make(nodes), PLAN_REDUCE_SCATTER), nodes - 1.0);
            assert_about(busiest_node(make(nodes), PLAN_BROADCAST), 1);
            assert_about(busiest_node(make(nodes), PLAN_REDUCE), 1);
        }
        /* Each cable of a chain or tree must carry the message once each way. */
        assert_about(busiest_node(graph_chain(nodes), PLAN_ALL_REDUCE), MIN(nodes - 1, 2));
        assert_true(busiest_node(graph_chain(nodes), PLAN_ALL_GATHER) <= nodes + 1);
        assert_true(busiest_node(graph_chain(nodes), PLAN_REDUCE_SCATTER) <= nodes);
    }
    assert_about(busiest_node(graph_star(5), PLAN_ALL_REDUCE), 4);
}

static void a_large_all_reduce_flows_up_and_down_a_chain_at_once(void **state) {
    (void)state;
    for (uint32_t nodes = 3; nodes <= 16; nodes++) {
        struct graph graph = graph_chain(nodes);
        struct plan_topology *topology = graph_topology(&graph);
        struct world world =
            world_choose(topology, (struct plan_call){PLAN_ALL_REDUCE, 0, LARGE, 0});
        /* No lane of an end sends, and then waits for the answer. */
        const struct plan_schedule *end = world.schedules;
        for (uint32_t l = 0; l < end->lane_count; l++)
            assert_int_equal(end->lanes[l].ports, 1);
        world_close(&world);
        plan_topology_free(topology);
        graph_free(&graph);
    }
}

/* The fewest bytes that one of `groups` can send, as a multiple of the call's. */
static double fewest_bytes(enum plan_operation operation, uint32_t groups, uint32_t ranks) {
    if (plan_operation_has_root(operation))
        return 1;
    return (operation == PLAN_ALL_REDUCE ? 2 : ranks) * (groups - 1.0) / groups;
}

static void a_node_of_several_ranks_sends_no_more_than_a_node_of_one(void **state) {
    (void)state;
    for (uint32_t nodes = 2; nodes <= 8; nodes++)
        for (enum plan_operation operation = 0; operation <= PLAN_REDUCE; operation++) {
            struct graph graph = nodes % 2 ? graph_ring(nodes) : graph_switch(nodes);
            graph_place(&graph, 1, 2 + nodes % 3);
            assert_about(busiest_node(graph, operation),
                         fewest_bytes(operation, nodes, graph.size));
        }
}

/* The most that any leaf switch sends to the spine, as a multiple of the call's bytes. */
static double busiest_uplink(const struct graph *graph, struct plan_call call) {
    double sent[RANKS_MAX] = {0}, most = 0;
    const struct traffic *traffic = traffic_of(graph, call);
    for (uint32_t a = 0; a < graph->size; a++)
        for (uint32_t b = 0; b < graph->size; b++) {
            double *leaf = &sent[graph_leaf(graph, a)];
            if (graph_leaf(graph, a) != graph_leaf(graph, b))
                *leaf += (double)traffic->bytes[a][b] / (double)call.bytes;
            most = MAX(most, *leaf);
        }
    return most;
}

static void large_messages_cross_the_spine_as_little_as_they_can(void **state) {
    static const uint32_t shapes[][3] = {{2, 2, 1}, {2, 4, 2}, {3, 5, 1}, {4, 16, 1}, {8, 4, 2}};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct graph graph = graph_switch(shapes[i][0] * shapes[i][1]);
        graph.leaf_nodes = shapes[i][1];
        graph_place(&graph, 1, shapes[i][2]);
        graph_shuffle(&graph, &seed);
        for (enum plan_operation operation = 0; operation <= PLAN_REDUCE; operation++)
            assert_about(busiest_uplink(&graph, (struct plan_call){operation, 0, 64ULL * LARGE, 0}),
                         fewest_bytes(operation, shapes[i][0], graph.size));
        graph_free(&graph);
    }
}

static void uneven_leaves_send_the_spine_at_most_two_copies(void **state) {
    (void)state;
    for (uint32_t nodes = 9; nodes < RANKS_MAX; nodes += 6) {
        struct graph graph = graph_switch(nodes);
        graph.leaf_nodes = 8;
        graph_shuffle(&graph, &seed);
        assert_true(busiest_uplink(&graph, (struct plan_call){PLAN_ALL_REDUCE, 0, LARGE, 0}) <
                    2.01);
        graph_free(&graph);
    }
}

static uint32_t messages_of_a_small_call(uint32_t nodes, enum plan_wire wire) {
    struct graph graph = graph_switch(nodes);
    graph.wire = (uint8_t)wire;
    const struct traffic *traffic = traffic_of(&graph, (struct plan_call){.bytes = KIB});
    uint32_t count = 0;
    for (uint32_t peer = 0; peer < nodes; peer++)
        count += (uint32_t)DIVIDE_UP(traffic->bytes[0][peer], KIB);
    graph_free(&graph);
    return count;
}

static void dear_messages_are_traded_for_hops(void **state) {
    (void)state;
    assert_int_equal(messages_of_a_small_call(16, PLAN_OVER_RDMA), 15);
    assert_int_equal(messages_of_a_small_call(16, PLAN_OVER_TCP), 4);
    assert_int_equal(messages_of_a_small_call(2, PLAN_OVER_TCP), 1);
    assert_int_equal(messages_of_a_small_call(4, PLAN_OVER_TCP), 2);
    assert_int_equal(messages_of_a_small_call(4, PLAN_OVER_FAST_TCP), 3);
}

static void on_a_switch_a_broadcast_flows_one_way_so_that_the_next_can_follow(void **state) {
    (void)state;
    struct graph graph = graph_switch(4);
    graph.wire = PLAN_OVER_FAST_TCP;
    for (uint64_t bytes = KIB; bytes <= LARGE; bytes *= 2) {
        const struct traffic *traffic =
            traffic_of(&graph, (struct plan_call){PLAN_BROADCAST, 0, bytes, 0});
        for (uint32_t i = 0; i < 4 * 4; i++)
            assert_false(traffic->bytes[i / 4][i % 4] && traffic->bytes[i % 4][i / 4]);
    }
    graph_free(&graph);
}

static void check_ring_holds_one_way_calls(enum plan_wire wire, uint32_t calls) {
    struct graph graph = graph_switch(2);
    graph.wire = (uint8_t)wire;
    struct plan_topology *topology = graph_topology(&graph);
    for (uint32_t operation = 0; operation < PLAN_OPERATIONS; operation++) {
        if (!plan_operation_has_root(operation))
            continue;
        struct plan_call call = {operation, 1, 1 << 20, false};
        struct plan_schedule schedule = {0};
        assert_int_equal(plan_emit(plan_choose(topology, &call), topology, &call, 0, &schedule),
                         OK);
        assert_int_equal(schedule.port_count, 1);
        assert_in_range(schedule.lanes->chunks, 2, link_slots(schedule.ports->channel) / calls);
        plan_schedule_free(&schedule);
    }
    plan_topology_free(topology);
    graph_free(&graph);
}

static void a_ring_holds_several_one_way_calls_of_a_mebibyte(void **state) {
    (void)state;
    check_ring_holds_one_way_calls(PLAN_OVER_TCP, 4);
    check_ring_holds_one_way_calls(PLAN_OVER_RDMA, 2);
}

static uint32_t chunk_of_a_send(enum plan_wire wire, uint64_t bytes) {
    struct graph graph = graph_switch(2);
    graph.wire = (uint8_t)wire;
    struct plan_topology *topology = graph_topology(&graph);
    struct plan_call call = {PLAN_SEND, 1, bytes, false};
    struct plan_schedule schedule = {0};
    assert_int_equal(plan_emit(plan_choose(topology, &call), topology, &call, 0, &schedule), OK);
    uint32_t chunk = schedule.lanes->chunk_bytes;
    plan_schedule_free(&schedule);
    plan_topology_free(topology);
    graph_free(&graph);
    return chunk;
}

static void over_rdma_chunks_stay_half_full_until_there_are_32(void **state) {
    (void)state;
    assert_int_equal(chunk_of_a_send(PLAN_OVER_RDMA, 2 << 20), 64 * KIB);
    assert_int_equal(chunk_of_a_send(PLAN_OVER_RDMA, 3 << 20), 96 * KIB);
    assert_int_equal(chunk_of_a_send(PLAN_OVER_RDMA, 8 << 20), 128 * KIB);
    assert_int_equal(chunk_of_a_send(PLAN_OVER_TCP, 2 << 20), 128 * KIB);
}

static void large_messages_use_both_directions_of_a_ring(void **state) {
    (void)state;
    for (uint32_t i = 0; i < 2 * 8 * (PLAN_REDUCE + 1); i++) {
        struct graph graph = graph_ring(3 + i / 2 % 8);
        bool slow_cables = i % 2;
        graph.cable_rate /= slow_cables ? 2 : 1;
        graph_shuffle(&graph, &seed);
        const struct traffic *traffic = traffic_of(&graph, (struct plan_call){i / 16, 0, LARGE, 0});
        double ways[2] = {0, 0};
        for (uint32_t a = 0; a < graph.size; a++)
            for (uint32_t b = 0; b < graph.size; b++)
                ways[graph.places[b] == (graph.places[a] + 1U) % graph.nodes] +=
                    (double)traffic->bytes[a][b];
        /* Where the cables are the limit, they are loaded evenly. So they are in a call that
         * every rank sends, since striping then has most room around a slow PCIe link. */
        bool is_even = slow_cables || !plan_operation_has_root(i / 16);
        assert_true(MIN(ways[0], ways[1]) / (ways[0] + ways[1]) > (is_even ? 0.499 : 0.333));
        graph_free(&graph);
    }
}

static void a_rank_streams_to_few_peers_whatever_it_is_asked(void **state) {
    (void)state;
    for (uint32_t nodes = 2; nodes <= RANKS_MAX; nodes += nodes < 20 ? 1 : 11) {
        struct graph graph = graph_switch(nodes);
        const struct traffic *traffic = traffic_of_all(&graph);
        for (uint32_t a = 0; a < nodes; a++) {
            uint32_t peers = 0;
            for (uint32_t b = 0; b < nodes; b++)
                peers += traffic->bulk[a][b] || traffic->bulk[b][a];
            assert_in_range(peers, 1, 5);
        }
        graph_free(&graph);
    }
}

static double predicted(const struct plan_topology *topology, enum plan_operation operation,
                        uint64_t bytes) {
    struct plan_call call = {operation, 0, bytes, false};
    return plan_predict(plan_choose(topology, &call), topology, &call);
}

static void predicted_times_rise_with_the_size_and_have_no_cliffs(void **state) {
    (void)state;
    for (uint32_t i = 0; i < 4 * 12; i++) {
        uint32_t nodes = 2 + i / 4 * (i / 4) / 3;
        struct graph graph = i % 4 == 0   ? graph_switch(nodes)
                             : i % 4 == 1 ? graph_ring(nodes)
                             : i % 4 == 2 ? graph_chain(nodes)
                                          : graph_random(nodes, nodes, &seed);
        graph.wire = i % 3 == 0 ? PLAN_OVER_TCP : i % 3 == 1 ? PLAN_OVER_RDMA : PLAN_OVER_FAST_TCP;
        graph.leaf_nodes = i % 5;
        struct plan_topology *topology = graph_topology(&graph);
        for (enum plan_operation operation = 0; operation < PLAN_OPERATIONS; operation++)
            for (uint64_t bytes = 64; bytes < 1ULL << 36; bytes += bytes / 64) {
                double rise = predicted(topology, operation, bytes + bytes / 64) /
                              predicted(topology, operation, bytes);
                assert_true(rise > 0.9998 && rise < 1.016);
            }
        plan_topology_free(topology);
        graph_free(&graph);
    }
}

static double large_call_in_messages(struct graph graph, enum plan_operation operation) {
    struct plan_topology *topology = graph_topology(&graph);
    double time = predicted(topology, operation, 64ULL * LARGE);
    plan_topology_free(topology);
    graph_free(&graph);
    return time / (64.0 * LARGE / PLAN_SPARK_BANDWIDTH);
}

static void a_prediction_counts_relayed_bytes_at_every_node_on_the_way(void **state) {
    (void)state;
    assert_float_equal(large_call_in_messages(graph_switch(5), PLAN_ALL_TO_ALL), 4, 0.01);
    /* Two shares go one hop and two go two. */
    assert_float_equal(large_call_in_messages(graph_ring(5), PLAN_ALL_TO_ALL), 6, 0.01);
    /* The middle node sends its own four, and passes on four each way. */
    assert_float_equal(large_call_in_messages(graph_chain(5), PLAN_ALL_TO_ALL), 12, 0.01);
    assert_float_equal(large_call_in_messages(graph_chain(5), PLAN_SEND), 1, 0.01);
}

static void planning_allocates_nothing_once_warm(void **state) {
    (void)state;
    struct graph graph = graph_ring(8);
    struct plan_topology *topology = graph_topology(&graph);
    struct plan_schedule schedule = {0}, warm;
    for (int pass = 0; pass < 2; pass++) {
        warm = schedule;
        for (uint32_t i = 0; i < 30 * PLAN_OPERATIONS; i++) {
            struct plan_call call = {i / 30, 1, 1ULL << i % 30, false};
            plan_schedule_clear(&schedule);
            assert_int_equal(plan_emit(plan_choose(topology, &call), topology, &call, 0, &schedule),
                             OK);
        }
    }
    assert_memory_equal(&schedule, &warm, sizeof warm);
    plan_schedule_free(&schedule);
    plan_topology_free(topology);
    graph_free(&graph);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shuffled_rings_and_chains_talk_only_to_neighbours),
        cmocka_unit_test(graphs_that_cables_join_never_relay_a_collective),
        cmocka_unit_test(small_messages_take_few_rounds),
        cmocka_unit_test(deterministic_small_messages_take_one_exchange),
        cmocka_unit_test(large_messages_take_the_fewest_bytes),
        cmocka_unit_test(a_large_all_reduce_flows_up_and_down_a_chain_at_once),
        cmocka_unit_test(a_node_of_several_ranks_sends_no_more_than_a_node_of_one),
        cmocka_unit_test(large_messages_cross_the_spine_as_little_as_they_can),
        cmocka_unit_test(uneven_leaves_send_the_spine_at_most_two_copies),
        cmocka_unit_test(dear_messages_are_traded_for_hops),
        cmocka_unit_test(on_a_switch_a_broadcast_flows_one_way_so_that_the_next_can_follow),
        cmocka_unit_test(a_ring_holds_several_one_way_calls_of_a_mebibyte),
        cmocka_unit_test(over_rdma_chunks_stay_half_full_until_there_are_32),
        cmocka_unit_test(large_messages_use_both_directions_of_a_ring),
        cmocka_unit_test(a_rank_streams_to_few_peers_whatever_it_is_asked),
        cmocka_unit_test(predicted_times_rise_with_the_size_and_have_no_cliffs),
        cmocka_unit_test(a_prediction_counts_relayed_bytes_at_every_node_on_the_way),
        cmocka_unit_test(planning_allocates_nothing_once_warm),
    };
    return RUN_TESTS(tests, argc, argv);
}
