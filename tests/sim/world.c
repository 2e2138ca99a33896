/* One seed: a cluster, a storm of faults, and a calm in which all work must finish. */
#include "sim.h"

/* Longer than any fault that ends, and shorter than the patient timeout: finishing may not rest on
 * giving a peer up. */
#define TIME_TO_FINISH (25 * SECOND)
#define TIME_TO_RETURN (5 * SECOND)
#define TIME_TO_RETRY (40 * SECOND) /* a lossy half, at the most */
#define PATIENT_TIMEOUT (60 * SECOND)
#define IMPATIENT_TIMEOUT (1200 * MILLISECOND)
/* Ticks are far rarer than the product's, and still come more often than heartbeats. */
#define TICK (20 * MILLISECOND)

struct sim sim;
struct sim_tallies sim_tallies;

static const struct link_events *mesh_events;

/* No honest peer gives cause for these, so they are faults that the protocol has only masked. */
static void check_cause(const char *why) {
    if (strstr(why, "malformed") || strstr(why, "not due"))
        sim_fail("a node says that %s", why);
}

static void on_path_lost(struct link_session *session, const struct link_path *path) {
    const struct link_contact *contact = (struct link_contact *)session;
    SIM_TRACE("node %d fences path %u to node %d: %s", (int)contact->mesh->map.own - 1, path->id,
              (int)contact->node - 1, path->transport->fault);
    check_cause(path->transport->fault);
    sim_tallies.fences++;
    sim_tallies.relay_fences += path->traits.tier == LINK_RELAY;
    sim.recovering = true;
    mesh_events->path_lost(session, path);
}

/* The mesh keeps the loss of relayed paths to itself. */
static void listen_in(struct link_session *session) {
    static struct link_events events;
    if (session->events == &events)
        return;
    mesh_events = session->events;
    events = (struct link_events){on_path_lost, mesh_events->message};
    session->events = &events;
}

static struct link_contact *make_contact(struct link_mesh *mesh) {
    (void)mesh;
    struct sim_contact *contact = calloc(1, sizeof *contact);
    if (!contact)
        sim_fail("out of memory");
    return &contact->contact;
}

static struct link_block *take_ring(struct link_contact *contact) {
    if (sim.now >= ((struct sim_node *)contact->mesh)->ringless_until && !sim_one_in(4))
        return sim_ring_take(LINK_TRANSIT, LINK_TRANSIT_GROUP);
    sim_tallies.refused_rings++;
    return NULL;
}

static void give_ring(struct link_contact *contact, struct link_block *ring) {
    (void)contact;
    sim_ring_give(ring);
}

static void take_message(struct link_contact *contact, uint8_t kind, struct reader *message) {
    (void)contact, (void)kind;
    message->failed = true;
}

static void lay_cable(uint32_t a, uint32_t b) {
    if (a == b || sim_tie_find(a, b) || sim.cable_count == SIM_CABLES_MAX)
        return;
    struct sim_cable *cable = &sim.cables[sim.cable_count++];
    *cable = (struct sim_cable){.nodes = {MIN(a, b), MAX(a, b)}};
    for (uint32_t half = 0; half < SIM_HALVES; half++)
        cable->halves[half].latency = sim_one_in(4) ? sim_up_to(8 * MILLISECOND) : 0;
    sim_tie_make(a, b, cable);
    SIM_TRACE("cable %u-%u", a, b);
}

static void lay_cables(void) {
    enum { RING, ANOTHER_RING, CHAIN, RANDOM, SHAPES } shape = sim_below(SHAPES);
    uint32_t order[SIM_NODES_MAX] = {0};
    for (uint32_t i = 0; i < sim.node_count; i++) {
        uint32_t at = sim_below(i + 1);
        order[i] = order[at];
        order[at] = i;
    }
    for (uint32_t i = 1; i < sim.node_count; i++)
        lay_cable(order[shape == RANDOM ? sim_below(i) : i - 1], order[i]);
    if (shape < CHAIN)
        lay_cable(order[0], order[sim.node_count - 1]);
    for (uint32_t extra = shape == RANDOM ? sim.node_count : 0; extra; extra--)
        lay_cable(order[extra - 1], sim_below(sim.node_count));
}

static void make_world(uint64_t seed) {
    static const struct link_mesh_owner owner = {make_contact,      take_ring,        give_ring,
                                                 sim_tie_lose_path, sim_check_doubts, take_message};
    static const uint32_t sizes[] = {2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5, 0};
    static const uint32_t depths[] = {1, 3, 16, 256};
    sim = (struct sim){.seed = seed, .random = sim_mix(seed), .now = MILLISECOND};
    sim.node_count = sizes[sim_below(COUNT_OF(sizes))];
    sim.node_count = sim.node_count ? sim.node_count : 5 + sim_below(SIM_NODES_MAX - 4);
    sim.depth = depths[sim_below(COUNT_OF(depths))];
    sim.calm_at = 50 * MILLISECOND + sim_up_to(sim_one_in(3) ? 3 * SECOND : SECOND / 2);
    sim.rdma = !sim_one_in(3);
    sim.standbys = sim.rdma && sim_one_in(3);
    sim.has_management = sim_one_in(3);
    sim.impatient = sim_one_in(16);
    sim.large = sim_one_in(64);
    SIM_TRACE("%u nodes, %s, queues of %u%s%s", sim.node_count, sim.rdma ? "RDMA" : "TCP",
              sim.depth, sim.has_management ? ", a management network" : "",
              sim.impatient ? ", a short timeout" : "");
    for (uint32_t i = 0; i < sim.node_count; i++) {
        sim.nodes[i].index = i;
        sim.nodes[i].mesh =
            (struct link_mesh){.owner = &owner,
                               .timeout = sim.impatient ? IMPATIENT_TIMEOUT : PATIENT_TIMEOUT,
                               .waits_for_the_late = !sim.impatient || seed % 2,
                               .now = sim.now,
                               .map.own = i + 1};
    }
    lay_cables();
    sim_jobs_make();
    sim_loss_begin();
}

static void review_contacts(struct sim_node *node) {
    for (struct link_contact *contact = node->mesh.contacts, *next; contact; contact = next) {
        const char *why = contact->session.lost;
        next = contact->next;
        listen_in(&contact->session);
        if (!why[0])
            continue;
        check_cause(why);
        const struct sim_node *peer = &sim.nodes[contact->node - 1];
        if (!sim.impatient && !peer->dead && peer != sim.may_be_lost && node != sim.may_be_lost)
            sim_fail("node %u gave up node %d, which lives: %s", node->index,
                     (int)contact->node - 1, why);
        if (((struct sim_contact *)contact)->users || !sim_one_in(8))
            continue;
        SIM_TRACE("node %u forgets node %d: %s", node->index, (int)contact->node - 1, why);
        sim_tallies.lost_sessions++;
        link_mesh_forget(contact);
        free(contact);
    }
}

/* Returns whether the node has more to do at once. */
static bool turn(struct sim_node *node) {
    bool tick = sim.now - node->ticked_at >= TICK;
    if (!sim_runs(node) || !(tick || node->busy))
        return false;
    if (sim_one_in(8))
        return node->busy = true;
    node->ticked_at = tick ? sim.now : node->ticked_at;
    node->busy = false;
    review_contacts(node);
    bool moved = link_mesh_turn(&node->mesh, sim.now, tick);
    if (node->mesh.worked_at < node->mesh.relayed_slot_at)
        sim_fail("node %u hushed a slot that it relayed", node->index);
    moved |= sim_jobs_step(node);
    sim_loss_step(node);
    return node->busy |= moved;
}

static void describe_sessions(const struct sim_node *node) {
    LIST_EACH (contact, node->dead ? NULL : node->mesh.contacts) {
        const struct link_session *session = &contact->session;
        sim_print("node %u to node %d: tier %d, %s, %u control bytes unacknowledged %s",
                  node->index, (int)contact->node - 1, session->tier,
                  contact->adjacent ? "adjacent" : "not adjacent",
                  queue_length(&session->commands_out), session->lost);
        LIST_EACH (path, session->paths)
            sim_print("  path %u: tier %d, spoken %d, heard %d at %.3f %s", path->id,
                      path->traits.tier, path->spoken, path->heard, (double)path->heard_at / SECOND,
                      path->traits.name);
    }
}

static void end_world(void) {
    uint32_t count = sim.node_count;
    bool relayed = false;
    sim.node_count = 0;
    for (struct sim_node *node = sim.nodes; node < sim.nodes + count; node++) {
        for (struct link_contact *contact; (contact = node->mesh.contacts); free(contact))
            link_mesh_forget(contact);
        link_map_free(&node->mesh.map);
        relayed |= node->mesh.relayed_slot_at != 0;
    }
    sim_tallies.relayed_seeds += relayed;
    sim_transports_end();
    sim_rings_end();
}

static bool turn_all(void) {
    bool busy = false;
    sim_ties_step();
    for (uint32_t i = 0; i < sim.node_count; i++)
        busy |= turn(&sim.nodes[i]);
    return busy;
}

static void pass_time(bool busy) {
    int64_t arrival = sim_transports_step();
    for (uint32_t i = 0; i < sim.node_count; i++)
        busy |= sim.nodes[i].busy && sim_runs(&sim.nodes[i]);
    int64_t pause = busy ? MICROSECOND + sim_up_to(2 * MILLISECOND) : TICK + sim_up_to(TICK);
    sim.now = MIN(sim.now + pause, MAX(arrival, sim.now + 4 * MILLISECOND));
}

void sim_step(void) {
    pass_time(turn_all());
}

static void storm(void) {
    uint32_t odds = 8U << sim_below(4);
    int64_t from = sim_one_in(2) ? 0 : sim_up_to(sim.calm_at);
    while (sim.now < sim.calm_at && !sim_jobs_are_done()) {
        sim.recovering = false;
        bool busy = turn_all();
        /* Faults go by steps and not by time, so most strike while something is under way. */
        if (sim.now >= from && sim_one_in(sim.recovering ? 4 : odds))
            sim_fault_strike();
        pass_time(busy);
    }
    sim.calm_at = sim.now;
    sim_fault_calm();
}

static void await(bool (*done)(void), int64_t patience, const char *failure) {
    for (int64_t deadline = sim.now + patience; !done(); sim_step()) {
        if (sim.now < deadline)
            continue;
        for (uint32_t i = 0; sim_tracing && i < sim.node_count; i++)
            describe_sessions(&sim.nodes[i]);
        if (sim_tracing)
            sim_jobs_describe();
        sim_fail("%s", failure);
    }
}

void sim_run(uint64_t seed) {
    make_world(seed);
    storm();
    await(sim_jobs_are_done, TIME_TO_FINISH, "the work did not finish");
    if (sim_loss_is_on()) {
        sim_fault_mend_all();
        await(sim_loss_is_agreed, TIME_TO_FINISH, "two ends disagree on which half is demoted");
        sim_loss_end();
        await(sim_loss_is_forgotten, TIME_TO_RETRY, "a sound half is still taken for lossy");
    }
    if (!sim.impatient && sim_one_in(4)) {
        sim_fault_mend_all();
        await(sim_ties_are_direct, TIME_TO_RETURN, "a mended cable was not used again");
        if (sim_one_in(8))
            sim_trial();
    }
    end_world();
}
