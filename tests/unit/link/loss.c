/* Which halves slots take under loss, on a clock of the test's own. Each test runs over TCP, whose
 * counters are a path's, and over RDMA, whose counters are a device's. */
#include "support/test.h"
#include "wires.h"

enum { SLOTS_A_TICK = 4, BOTH = 3 };

static struct job {
    enum link_tier tier;
    double congestion; /* what the job's own packets to node 0 lose on half 1 */
    int64_t sample_at[WIRES_NODES_MAX];
    /* Bits for halves, by sender and receiver. */
    uint32_t ever_lossy[WIRES_NODES_MAX][WIRES_NODES_MAX];
    uint64_t slots[WIRES_HALVES]; /* to node 0 */
} job;

#define EACH_PEER(peer, own)                                                                       \
    for (uint32_t peer = (own) == 0; (peer) < wires.count; (peer) += (peer) + 1 == (own) ? 2U : 1U)

static void send_slots(uint32_t own, uint32_t peer) {
    static struct link_pair pairs[WIRES_NODES_MAX][WIRES_NODES_MAX];
    struct link_session *session = &wires.nodes[own].sessions[peer];
    for (int slot = 0; slot < SLOTS_A_TICK; slot++) {
        struct link_path *path =
            link_stripe_choose(session, &pairs[own][peer], LINK_COLLECTIVE_SMALL, 1024);
        assert_int_equal(path->traits.tier, job.tier);
        link_stripe_count_put(path, 1024);
        path->slot_put_at = 0; /* It does not land, so it cannot stand in for a heartbeat. */
        wires_send_packet(path, peer == 0 && path->traits.half == 2 ? job.congestion : 0);
        job.slots[path->traits.half - 1] += peer == 0;
    }
}

/* As src/link/connect does it. */
static void sample(uint32_t own) {
    struct link_session *sessions = wires.nodes[own].sessions;
    bool measuring = false;
    EACH_PEER (peer, own) {
        LIST_EACH (path, sessions[peer].paths) {
            if (link_loss_watches(path))
                link_loss_sample(path, wires_packets(path));
        }
    }
    EACH_PEER (peer, own) {
        measuring |= link_loss_judge(&sessions[peer]);
        for (uint32_t half = 0; half < WIRES_HALVES; half++)
            if (link_loss_of(&sessions[peer].loss.halves[1 + half]).lossy)
                job.ever_lossy[own][peer] |= 1U << half;
    }
    job.sample_at[own] = wires.now + (measuring ? LINK_LOSS_MEASURE_EVERY : LINK_LOSS_SAMPLE_EVERY);
}

static void run(int64_t length) {
    for (int64_t end = wires.now + length; wires.now < end; wires_run(MILLISECOND)) {
        for (uint32_t own = 0; own < wires.count; own++) {
            if (wires.nodes[own].stopped)
                continue;
            EACH_PEER (peer, own)
                send_slots(own, peer);
            if (wires.now >= job.sample_at[own])
                sample(own);
        }
    }
}

static void start(void **state, uint32_t nodes) {
    job = (struct job){.tier = *(enum link_tier *)*state};
    wires_make(nodes, job.tier);
    run(SECOND);
}

/* The halves, as bits, that are not demoted. Both ends must agree. */
static uint32_t kept(uint32_t a, uint32_t b) {
    uint32_t halves = 0;
    for (uint32_t half = 0; half < WIRES_HALVES; half++) {
        const struct link_path *here = wires_path(a, b, half, job.tier);
        const struct link_path *there = wires_path(b, a, half, job.tier);
        if (!here || !there)
            continue;
        assert_int_equal(link_loss_is_demoted(here), link_loss_is_demoted(there));
        halves |= (uint32_t)!link_loss_is_demoted(here) << half;
    }
    return halves;
}

static void slots_and_commands_leave_a_lossy_half_at_both_ends(void **state) {
    start(state, 2);
    uint32_t speed = link_session_speed(&wires.nodes[0].sessions[1]);
    wires.nodes[0].halves[0].loss = 0.01;
    run(2 * SECOND);
    for (uint32_t own = 0; own < 2; own++) {
        const struct link_session *session = &wires.nodes[own].sessions[!own];
        assert_false(wires_path(own, !own, 0, job.tier)->chosen);
        assert_int_equal(session->command_path, wires_path(own, !own, 1, job.tier)->id);
        assert_in_range(link_loss_of(&session->loss.halves[1]).per_million, 5000, 20000);
        assert_int_equal(link_session_speed(session), speed);
    }
}

static void trying_it_again_takes_no_slot_and_grows_rare(void **state) {
    start(state, 2);
    wires.nodes[0].halves[1].loss = 0.01;
    run(40 * SECOND);
    uint64_t slots = job.slots[1];
    uint64_t pads = wires.pads;
    run(64 * SECOND);
    assert_int_equal(job.slots[1], slots);
    assert_in_range(wires.pads - pads, 2000, 12000); /* two measurements */

    wires.nodes[0].halves[1].loss = 0;
    run(33 * SECOND);
    assert_int_equal(kept(0, 1), BOTH);
    assert_true(job.slots[1] > slots);
    wires.nodes[0].halves[1].loss = 0.01;
    run(2 * SECOND);
    assert_int_equal(kept(0, 1), 1);
}

static void of_two_lossy_halves_only_a_much_worse_one_is_demoted(void **state) {
    start(state, 2);
    wires.nodes[0].halves[0].loss = wires.nodes[0].halves[1].loss = 0.01;
    run(3 * SECOND);
    assert_int_equal(job.ever_lossy[0][1], BOTH);
    assert_int_equal(kept(0, 1), BOTH);
    wires.nodes[1].halves[0].loss = 0.1;
    run(3 * SECOND);
    assert_int_equal(kept(0, 1), 2);
}

static void a_demoted_half_takes_over_when_its_twin_is_cut(void **state) {
    start(state, 2);
    wires.nodes[0].halves[1].loss = 0.01;
    run(2 * SECOND);
    wires.nodes[0].halves[0].cut = true;
    for (int ticks = 0; ticks < 1000; ticks++) {
        run(MILLISECOND);
        assert_true(link_session_is_adjacent(&wires.nodes[0].sessions[1]));
    }
    assert_int_equal(kept(0, 1), 2);
    assert_true(wires_path(0, 1, 1, job.tier)->chosen);
}

static void on_a_switch_only_the_paths_to_the_lossy_port_are_blamed(void **state) {
    start(state, 4);
    wires.nodes[0].halves[1].loss = 0.05;
    run(20 * SECOND);
    for (uint32_t own = 0; own < wires.count; own++) {
        EACH_PEER (peer, own) {
            bool is_affected = own == 0 || peer == 0;
            assert_int_equal(job.ever_lossy[own][peer], is_affected ? 2 : 0);
            assert_int_equal(kept(own, peer), is_affected ? 1 : BOTH);
        }
    }
}

static void so_too_where_both_its_halves_are_lossy_and_stay_in_use(void **state) {
    start(state, 4);
    wires.nodes[0].halves[0].loss = wires.nodes[0].halves[1].loss = 0.05;
    run(20 * SECOND);
    for (uint32_t own = 0; own < wires.count; own++)
        EACH_PEER (peer, own)
            assert_int_equal(job.ever_lossy[own][peer], own == 0 || peer == 0 ? BOTH : 0);
}

static void slight_loss_and_congestion_are_false_alarms_that_cost_little(void **state) {
    start(state, 2);
    wires.nodes[0].halves[1].loss = 0.001;
    job.congestion = 0.02;
    run(120 * SECOND);
    assert_true(wires.pads > 0);
    assert_int_equal(job.ever_lossy[0][1], 0);
    assert_true(job.slots[1] > job.slots[0] * 9 / 10);
}

static void what_is_resent_to_a_stopped_peer_is_not_loss(void **state) {
    start(state, 2);
    wires.nodes[0].stopped = true;
    wires.nodes[0].halves[1].loss = 0.5;
    run(5 * SECOND);
    wires.nodes[0].stopped = false;
    wires.nodes[0].halves[1].loss = 0;
    run(5 * SECOND);
    assert_int_equal(job.ever_lossy[0][1] | job.ever_lossy[1][0], 0);
    assert_true(wires_path(1, 0, 1, job.tier)->chosen);
}

static void a_twin_whose_measurement_a_stop_interrupts_does_not_pass_for_sound(void **state) {
    start(state, 2);
    const struct link_loss *loss = &wires.nodes[1].sessions[0].loss;
    wires.nodes[0].halves[0].loss = wires.nodes[0].halves[1].loss = 0.01;
    for (int ticks = 0; !job.ever_lossy[1][0]; ticks++) {
        assert_true(ticks < 5000);
        run(MILLISECOND);
    }
    assert_non_null(loss->measurement.path);
    wires.nodes[0].stopped = wires.nodes[1].stopped = true;
    run(35 * SECOND);
    wires.nodes[0].stopped = wires.nodes[1].stopped = false;
    for (int ticks = 0; loss->in_round; ticks++) {
        assert_true(ticks < 5000);
        run(MILLISECOND);
    }
    assert_int_equal(job.ever_lossy[1][0], BOTH);
}

static void a_sound_fabric_is_never_padded(void **state) {
    start(state, 3);
    run(5 * SECOND);
    assert_int_equal(wires.pads, 0);
}

#define OVER(tier, test)                                                                           \
    { #test "_over_" #tier, test, NULL, wires_free, &(tier) }
#define OVER_BOTH(test) OVER(tcp, test), OVER(rdma, test)

int main(int argc, char **argv) {
    static enum link_tier tcp = LINK_TCP;
    static enum link_tier rdma = LINK_RDMA;
    const struct CMUnitTest tests[] = {
        OVER_BOTH(slots_and_commands_leave_a_lossy_half_at_both_ends),
        OVER_BOTH(trying_it_again_takes_no_slot_and_grows_rare),
        OVER_BOTH(of_two_lossy_halves_only_a_much_worse_one_is_demoted),
        OVER_BOTH(a_demoted_half_takes_over_when_its_twin_is_cut),
        OVER_BOTH(on_a_switch_only_the_paths_to_the_lossy_port_are_blamed),
        OVER_BOTH(so_too_where_both_its_halves_are_lossy_and_stay_in_use),
        OVER_BOTH(slight_loss_and_congestion_are_false_alarms_that_cost_little),
        OVER_BOTH(what_is_resent_to_a_stopped_peer_is_not_loss),
        OVER_BOTH(a_twin_whose_measurement_a_stop_interrupts_does_not_pass_for_sound),
        OVER_BOTH(a_sound_fabric_is_never_padded),
    };
    return RUN_TESTS(tests, argc, argv);
}
