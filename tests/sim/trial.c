/* Who is taken for dead. In a cluster that is whole and idle, one thing befalls one node, and every
 * session must then end or go on as the protocol promises. */
#include "sim.h"

#define TIMEOUT (4 * SECOND)
#define OUTAGE (TIMEOUT + 3 * SECOND)
#define TIME_TO_NAME_A_DEATH (2 * SECOND)
/* A silent node's neighbours take one round of calls to learn that it is not merely stopped. */
#define TIME_TO_GIVE_UP (TIMEOUT + LINK_ROUND_TIME + SECOND)
#define TIME_TO_RESUME (3 * SECOND)

enum waiters { NOBODY, FOR_THE_VICTIM, FOR_ALL };

static struct sim_node *victim;

#define EACH_CONTACT(node, contact)                                                                \
    for (struct sim_node *node = sim.nodes; node < sim.nodes + sim.node_count; node++)             \
        LIST_EACH (contact, node->dead ? NULL : node->mesh.contacts)                               \
            if (contact->session.ever_heard && !contact->session.lost[0])

static bool leads_to_victim(const struct link_contact *contact) {
    return contact->node == victim->mesh.map.own;
}

static void run_for(int64_t length, enum waiters waiters) {
    for (int64_t end = sim.now + length; sim.now < end; sim_step()) {
        EACH_CONTACT(node, contact) {
            if (sim_runs(node) && (waiters == FOR_ALL || (waiters && leads_to_victim(contact))))
                (void)link_liveness_await(contact);
        }
    }
}

static void expect_all_to_be_heard(void) {
    EACH_CONTACT(node, contact)
    ((struct sim_contact *)contact)->mark = link_liveness_mark_refusal(contact);
    run_for(TIME_TO_RESUME, FOR_ALL);
    EACH_CONTACT(node, contact) {
        if (contact->session.commands_acknowledged < ((struct sim_contact *)contact)->mark)
            sim_fail("the session of node %u with node %d did not resume", node->index,
                     (int)contact->node - 1);
    }
}

static void expect_victim_lost(const char *failure) {
    EACH_CONTACT(node, contact) {
        if (leads_to_victim(contact))
            sim_fail("node %u %s", node->index, failure);
    }
}

static bool has_victim(const struct sim_tie *tie) {
    return tie->nodes[0] == victim->index || tie->nodes[1] == victim->index;
}

static void cut_off_victim(int64_t until) {
    bool shows = sim_one_in(2);
    for (struct sim_tie *tie = sim.ties; tie < sim.ties + sim.tie_count; tie++)
        for (uint32_t way = 0; has_victim(tie) && way < tie->way_count; way++)
            sim_fault_cut(tie->ways[way].line, 3, shows, until);
}

static void stop_it(void) {
    victim->frozen_until = sim.now + OUTAGE;
    run_for(OUTAGE, sim_one_in(2) ? FOR_ALL : NOBODY);
    expect_all_to_be_heard();
}

static void silence_it_while_idle(void) {
    cut_off_victim(sim.now + OUTAGE);
    run_for(OUTAGE, NOBODY);
    expect_all_to_be_heard();
}

static void give_its_address_away_and_stall_it(void) {
    for (struct sim_tie *tie = sim.ties; tie < sim.ties + sim.tie_count; tie++) {
        tie->is_usurped = has_victim(tie);
        if (tie->is_usurped)
            sim_fault_cut(&tie->management, 3, true, SIM_NEVER);
    }
    run_for(sim_up_to(SECOND), NOBODY);
    victim->frozen_until = sim.now + sim_up_to(3 * SECOND);
    run_for(3 * SECOND, FOR_ALL);
    /* Now that it has been heard, even a silence on every cable proves nothing. */
    expect_all_to_be_heard();
    cut_off_victim(sim.now + 3 * SECOND);
    run_for(3 * SECOND, NOBODY);
    expect_all_to_be_heard();
}

static void silence_it_during_a_wait(void) {
    cut_off_victim(SIM_NEVER);
    run_for(sim_up_to(OUTAGE), NOBODY);
    run_for(TIMEOUT - SECOND / 4, FOR_THE_VICTIM);
    sim.may_be_lost = victim;
    run_for(TIME_TO_GIVE_UP - TIMEOUT, FOR_THE_VICTIM);
    expect_victim_lost("still waits for a host that is silent");
}

static void stop_it_beyond_a_timeout_that_is_set(void) {
    for (uint32_t i = 0; i < sim.node_count; i++)
        sim.nodes[i].mesh.waits_for_the_late = false;
    victim->frozen_until = sim.now + OUTAGE;
    run_for(TIMEOUT - SECOND / 4, FOR_THE_VICTIM);
    sim.may_be_lost = victim;
    run_for(SECOND / 2, FOR_THE_VICTIM);
    expect_victim_lost("waits beyond the timeout that is set");
}

static void kill_it(void) {
    sim_fault_kill(victim);
    run_for(TIME_TO_NAME_A_DEATH, NOBODY);
    if (victim->dead)
        expect_victim_lost("has not noticed a death");
}

/* Heartbeats, relayed or not, must let a progress thread nap. */
static void expect_rest(void) {
    for (const struct sim_node *node = sim.nodes; node < sim.nodes + sim.node_count; node++) {
        if (sim.now - MAX(node->mesh.worked_at, node->roused_at) < SECOND)
            sim_fail("node %u gets no rest in an idle cluster", node->index);
    }
}

void sim_trial(void) {
    static void (*const trials[])(void) = {stop_it,
                                           silence_it_while_idle,
                                           silence_it_during_a_wait,
                                           give_its_address_away_and_stall_it,
                                           kill_it,
                                           stop_it_beyond_a_timeout_that_is_set};
    for (uint32_t i = 0; i < sim.node_count; i++)
        if (sim.nodes[i].dead)
            return;
    victim = &sim.nodes[sim_below(sim.node_count)];
    expect_all_to_be_heard();
    for (uint32_t i = 0; i < sim.node_count; i++)
        sim.nodes[i].mesh.timeout = TIMEOUT;
    run_for(3 * SECOND, NOBODY);
    expect_rest();
    uint32_t which = sim_below(COUNT_OF(trials));
    SIM_TRACE("trial %u begins, of node %u", which, victim->index);
    trials[which]();
    sim_tallies.trials++;
}
