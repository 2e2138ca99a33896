/* A model of src/link/connect/check.c: rounds of calls to a peer that is silent. */
#include "sim.h"

#define HELD_AFTER (500 * MILLISECOND)

void sim_check_doubts(struct link_contact *contact) {
    sim_tie_find((uint32_t)contact->mesh->map.own - 1, (uint32_t)contact->node - 1)->settled =
        false;
}

bool sim_way_refuses(const struct sim_tie *tie, const struct sim_way *way, uint32_t side) {
    if (way->line == &tie->management && tie->is_usurped)
        return true;
    return sim_line_is_whole(way->line) && sim.nodes[tie->nodes[!side]].dead;
}

void sim_check_note_refusal(struct sim_way *way, uint32_t side, struct link_contact *contact) {
    if (!way->refusal_marks[side])
        way->refusal_marks[side] = link_liveness_mark_refusal(contact);
}

static void call(const struct sim_tie *tie, struct sim_way *way, uint32_t side,
                 struct link_contact *contact, struct link_round *round) {
    const struct sim_node *far = &sim.nodes[tie->nodes[!side]];
    bool has_lasted = sim.now - tie->checked_at[side] >= HELD_AFTER;
    bool has_socket = !way->rdma && link_session_find_path(&contact->session, way->path_ids[side]);
    bool refuses = sim_way_refuses(tie, way, side);
    if (refuses && !has_socket) {
        sim_check_note_refusal(way, side, contact);
        bool counts = link_liveness_believes(contact, way->refusal_marks[side]);
        round->refused |= counts;
        round->hung_up |= counts && !way->fell_silent[side];
        round->refused_at_cable |= counts && way->half;
    } else if (!refuses && !sim_line_is_whole(way->line)) {
        round->pending |= !way->line->shows_cut;
    } else if (refuses || !sim_runs(far)) {
        round->accepted = true;
        round->held |= has_lasted;
        round->over &= refuses;
    } else {
        round->accepted = true;
        if (!link_mesh_has_session(&far->mesh, contact->mesh->map.own, contact->incarnation))
            link_liveness_take_rejection(contact);
    }
}

bool sim_check_step(struct sim_tie *tie, uint32_t side, struct link_contact *contact) {
    if (!contact->liveness.in_doubt || !contact->session.ever_heard) {
        tie->checked_at[side] = 0;
        return contact->liveness.in_doubt;
    }
    if (!tie->checked_at[side])
        tie->checked_at[side] = sim.now;
    struct link_round round = {.over = sim.now - tie->checked_at[side] >= LINK_ROUND_TIME};
    for (struct sim_way *way = tie->ways; way < tie->ways + tie->way_count; way++)
        call(tie, way, side, contact, &round);
    link_liveness_take_round(contact, round);
    if (round.over)
        tie->checked_at[side] = 0;
    return true;
}
