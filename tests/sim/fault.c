/* What goes wrong. */
#include "sim.h"

/* Mostly around the protocol's own timers, where the races are. */
static int64_t duration(void) {
    static const int64_t scales[] = {5 * MILLISECOND, 200 * MILLISECOND, 700 * MILLISECOND,
                                     1500 * MILLISECOND, 4 * SECOND};
    return sim_up_to(scales[sim_below(COUNT_OF(scales))]);
}

void sim_fault_cut(struct sim_line *line, uint32_t ways, bool shows, int64_t until) {
    for (uint32_t side = 0; side < 2; side++)
        if (ways >> side & 1)
            line->cut_until[side] = until;
    line->shows_cut = shows;
}

static void cut_cable(void) {
    struct sim_cable *cable = &sim.cables[sim_below(sim.cable_count)];
    uint32_t halves = sim_one_in(2) ? 3 : 1 + sim_below(2);
    uint32_t ways = sim_one_in(3) ? 1 + sim_below(2) : 3;
    bool shows = ways == 3 && sim_one_in(2);
    int64_t until = sim_one_in(4) ? SIM_NEVER : sim.now + duration();
    for (uint32_t half = 0; half < SIM_HALVES; half++)
        if (halves >> half & 1)
            sim_fault_cut(&cable->halves[half], ways, shows, until);
    SIM_TRACE("cable %u-%u is cut%s: halves %u, directions %u, until %.3f", cable->nodes[0],
              cable->nodes[1], shows ? "" : " silently", halves, ways, (double)until / SECOND);
}

static void cut_management(void) {
    struct sim_tie *tie = &sim.ties[sim_below(sim.tie_count)];
    uint32_t ways = 1 + sim_below(3);
    sim_fault_cut(&tie->management, ways, false, sim.now + duration());
    SIM_TRACE("the management network fails between %u and %u", tie->nodes[0], tie->nodes[1]);
}

static bool lasts(const struct sim_line *line) {
    return line->cut_until[0] == SIM_NEVER || line->cut_until[1] == SIM_NEVER;
}

/* Whether cables join all the living but `without`; with `for_good`, only those that will work. */
static bool is_joined(const struct sim_node *without, bool for_good) {
    uint32_t living = 0;
    for (uint32_t i = 0; i < sim.node_count; i++)
        living |= (uint32_t)(!sim.nodes[i].dead && &sim.nodes[i] != without) << i;
    uint32_t reached = living & -living;
    for (uint32_t round = 1; round < sim.node_count; round++) {
        for (struct sim_cable *cable = sim.cables; cable < sim.cables + sim.cable_count; cable++) {
            uint32_t ends = 1U << cable->nodes[0] | 1U << cable->nodes[1];
            if (ends & reached &&
                !(for_good && lasts(&cable->halves[0]) && lasts(&cable->halves[1])))
                reached |= ends & living;
        }
    }
    return reached == living;
}

void sim_fault_kill(struct sim_node *node) {
    for (uint32_t i = 0; i < sim.node_count; i++)
        if (sim.nodes[i].dead)
            return;
    if (!is_joined(node, false))
        return;
    SIM_TRACE("node %u dies", node->index);
    LIST_EACH (contact, node->mesh.contacts)
        link_session_lose(&contact->session, "this process has died");
    sim_jobs_kill(node);
    node->dead = true;
    sim_tallies.deaths++;
}

void sim_fault_strike(void) {
    struct sim_node *node = &sim.nodes[sim_below(sim.node_count)];
    uint32_t kind = sim_below(32);
    if (kind < 14) {
        cut_cable();
    } else if (kind < 23) {
        sim_transports_glitch();
    } else if (kind < 25) {
        cut_management();
    } else if (kind < 27) {
        node->ringless_until = sim.now + duration();
    } else if (kind < 31) {
        node->frozen_until = sim.now + duration();
        SIM_TRACE("node %u freezes until %.3f", node->index, (double)node->frozen_until / SECOND);
        sim_tallies.freezes++;
    } else {
        sim_fault_kill(node);
    }
}

static void mend(struct sim_line *line) {
    line->cut_until[0] = line->cut_until[1] = 0;
}

/* Whether slots can go between any two nodes that need it with no cable at all. */
static bool management_suffices(void) {
    for (const struct sim_tie *tie = sim.ties; tie < sim.ties + sim.tie_count; tie++)
        if (!tie->way_count || tie->ways[tie->way_count - 1].tier != LINK_MANAGEMENT)
            return false;
    return true;
}

void sim_fault_calm(void) {
    for (uint32_t at = sim_below(sim.cable_count); !management_suffices() && !is_joined(NULL, true);
         at++)
        mend(&sim.cables[at % sim.cable_count].halves[sim_below(SIM_HALVES)]);
    /* Only a refused call tells a death from a silence. One is enough, if it can tell the rest. */
    bool witnessed = false;
    for (struct sim_cable *cable = sim.cables; cable < sim.cables + sim.cable_count; cable++) {
        uint32_t side = sim.nodes[cable->nodes[0]].dead;
        if (sim.nodes[cable->nodes[!side]].dead && !witnessed) {
            const struct link_contact *dead =
                sim_contact_of(cable->nodes[side], cable->nodes[!side]);
            witnessed = dead && dead->session.ever_heard;
            mend(&cable->halves[0]);
        }
        sim_tallies.lasting_cuts += lasts(&cable->halves[0]) && lasts(&cable->halves[1]);
    }
    SIM_TRACE("no more faults begin");
}

void sim_fault_mend_all(void) {
    for (struct sim_tie *tie = sim.ties; tie < sim.ties + sim.tie_count; tie++)
        for (uint32_t way = 0; way < tie->way_count; way++)
            mend(tie->ways[way].line);
    for (uint32_t i = 0; i < sim.node_count; i++)
        sim.nodes[i].frozen_until = 0;
    SIM_TRACE("everything is mended");
}
