/* A model of src/link/connect: it makes a path of each way, makes it again when it is lost, and
 * notes the calls that are refused. An answer may be late, or never come. */
#include "sim.h"

struct sim_tie *sim_tie_find(uint32_t a, uint32_t b) {
    for (struct sim_tie *tie = sim.ties; tie < sim.ties + sim.tie_count; tie++)
        if (tie->nodes[0] == MIN(a, b) && tie->nodes[1] == MAX(a, b))
            return tie;
    return NULL;
}

static void add_way(struct sim_tie *tie, struct sim_line *line, enum link_tier tier,
                    uint32_t half) {
    tie->ways[tie->way_count++] =
        (struct sim_way){.line = line, .tier = tier, .half = half, .rdma = tier == LINK_RDMA};
}

void sim_tie_make(uint32_t a, uint32_t b, struct sim_cable *cable) {
    if (sim_tie_find(a, b))
        return;
    struct sim_tie *tie = &sim.ties[sim.tie_count++];
    *tie = (struct sim_tie){.nodes = {MIN(a, b), MAX(a, b)}, .cabled = cable};
    for (uint32_t half = 0; cable && half < SIM_HALVES; half++)
        add_way(tie, &cable->halves[half], sim.rdma ? LINK_RDMA : LINK_TCP, half + 1);
    enum link_tier standby = sim_one_in(3) ? LINK_CONTROL_ONLY : LINK_TCP;
    for (uint32_t half = 0; cable && sim.standbys && half < SIM_HALVES; half++)
        add_way(tie, &cable->halves[half], standby, half + 1);
    if (sim.has_management)
        add_way(tie, &tie->management, sim_one_in(4) ? LINK_CONTROL_ONLY : LINK_MANAGEMENT, 0);
}

void sim_tie_lose_path(struct link_contact *contact, const struct link_path *path) {
    uint32_t side = !link_contact_is_dialled_from_here(contact);
    struct sim_tie *tie =
        sim_tie_find((uint32_t)contact->mesh->map.own - 1, (uint32_t)contact->node - 1);
    for (struct sim_way *way = tie->ways; way < tie->ways + tie->way_count; way++) {
        if (way->path_ids[side] != path->id)
            continue;
        way->path_ids[side] = 0;
        way->fell_silent[side] = path->timed_out;
        way->failures = 0;
    }
    tie->settled = false;
}

static void adopt(struct link_contact *contact, struct sim_way *way, uint32_t side,
                  struct sim_end *end) {
    struct link_session *session = &contact->session;
    struct link_traits traits = {.tier = way->tier,
                                 .speed = 100000,
                                 .bus = way->half,
                                 .half = way->half,
                                 .patience = way->rdma ? 2 * SECOND : 10 * SECOND,
                                 .probation = way->worked[0] ? SECOND : 0};
    struct link_path *earlier = link_session_find_path(session, way->path_ids[side]);
    if (earlier)
        transport_break(earlier->transport, "the other end gave it up");
    struct link_path *path =
        link_session_add_path(session, sim_transport_of(end), way->offered_id, &traits, !side);
    /* New keys need another path to travel by. */
    if (way->rdma && way->worked[side] && sim.standbys)
        path->speaks_after = link_session_grant_again(session);
    way->path_ids[side] = way->offered_id;
    way->worked[side] = true;
    way->refusal_marks[side] = 0;
    ((struct sim_node *)contact->mesh)->busy = true;
    SIM_TRACE("node %u adds path %u, of tier %d, to node %u", (uint32_t)contact->mesh->map.own - 1,
              path->id, way->tier, (uint32_t)contact->node - 1);
}

static void offer(struct sim_tie *tie, struct sim_way *way, struct link_contact *caller) {
    struct link_contact *callee = link_mesh_admit(&sim.nodes[tie->nodes[1]].mesh, tie->nodes[0] + 1,
                                                  caller->incarnation, !caller->session.ever_heard);
    if (!callee) {
        link_liveness_take_rejection(caller);
        return;
    }
    struct sim_end *ends[2];
    sim_transport_connect(tie, way, ends);
    way->offered_id = ++caller->last_id;
    way->offered_incarnation = caller->incarnation;
    way->accepted = ends[0];
    way->retry_at[0] = sim.now + (sim.now < sim.calm_at && sim_one_in(16) ? sim_up_to(SECOND) : 0);
    adopt(callee, way, 1, ends[1]);
}

static void hang_up(struct sim_way *way) {
    struct transport_path *transport = way->accepted ? sim_transport_of(way->accepted) : NULL;
    if (transport)
        transport->ops->close(transport);
    way->accepted = NULL;
}

static void take_answer(struct sim_way *way, struct link_contact *caller) {
    if (caller->incarnation != way->offered_incarnation || !sim_line_is_whole(way->line) ||
        (sim.now < sim.calm_at && way->worked[0] && sim_one_in(16))) {
        hang_up(way);
        return;
    }
    adopt(caller, way, 0, way->accepted);
    way->accepted = NULL;
}

static void step_way(struct sim_tie *tie, struct sim_way *way, uint32_t side,
                     struct link_contact *contact) {
    const struct sim_node *far = &sim.nodes[tie->nodes[!side]];
    if (sim.now < way->retry_at[side])
        return;
    if (!side && way->accepted) {
        take_answer(way, contact);
    } else if (sim_way_refuses(tie, way, side)) {
        sim_check_note_refusal(way, side, contact);
    } else if (!side && sim_line_is_whole(way->line) && sim_runs(far)) {
        offer(tie, way, contact);
    } else if (!side) {
        way->retry_at[0] = sim.now + MIN(10 * MILLISECOND << MIN(way->failures, 6), SECOND * 2 / 5);
        way->failures++;
    }
}

/* Returns whether this end has nothing left to do. */
static bool step_side(struct sim_tie *tie, uint32_t side) {
    struct sim_node *node = &sim.nodes[tie->nodes[side]];
    uint32_t peer = tie->nodes[!side];
    if (!sim_runs(node))
        return node->dead;
    /* The product meets a lost neighbour again for its next communicator. */
    struct link_contact *contact = tie->cabled && !side && !sim.nodes[peer].dead
                                       ? link_mesh_meet(&node->mesh, peer + 1)
                                       : sim_contact_of(node->index, peer);
    if (!contact)
        return false;
    bool settled = true;
    for (struct sim_way *way = tie->ways; way < tie->ways + tie->way_count; way++) {
        if (link_session_find_path(&contact->session, way->path_ids[side]))
            continue;
        settled = false;
        way->path_ids[side] = 0;
        if (!contact->session.lost[0])
            step_way(tie, way, side, contact);
    }
    if (!side && !contact->probed && (settled || sim.now > 250 * MILLISECOND))
        link_contact_set_probed(contact);
    return !sim_check_step(tie, side, contact) && settled;
}

void sim_ties_step(void) {
    for (struct sim_tie *tie = sim.ties; tie < sim.ties + sim.tie_count; tie++) {
        if (tie->settled && !sim.impatient)
            continue;
        bool answers = step_side(tie, 1);
        tie->settled = step_side(tie, 0) && answers;
        for (uint32_t way = 0; sim.nodes[tie->nodes[0]].dead && way < tie->way_count; way++)
            hang_up(&tie->ways[way]);
    }
}

static bool is_direct(const struct link_contact *contact, enum link_tier tier) {
    return contact && contact->adjacent && contact->session.tier == tier &&
           contact->session.chosen == SIM_HALVES && !contact->relays[0] && !contact->relays[1];
}

bool sim_ties_are_direct(void) {
    for (const struct sim_tie *tie = sim.ties; tie < sim.ties + sim.tie_count; tie++) {
        const uint32_t *nodes = tie->nodes;
        if (!tie->cabled || sim.nodes[nodes[0]].dead || sim.nodes[nodes[1]].dead)
            continue;
        for (uint32_t side = 0; side < 2; side++)
            if (!is_direct(sim_contact_of(nodes[side], nodes[!side]), tie->ways[0].tier))
                return false;
    }
    return true;
}
