/* Halves that lose packets, the transports' counters, and a model of their sampling. A lost packet
 * only delays its message. Few seeds have loss, and its chances are drawn apart from all others. */
#include "sim.h"

enum {
    ONE_SEED_IN = 8,
    /* Seeds are short and their ticks rare, so each message stands for this many packets. */
    PACKETS_A_MESSAGE = 16,
    CHANGES_ONE_STEP_IN = 64,
};
#define RESEND_DELAY_MAX (40 * MILLISECOND)

static struct loss {
    bool is_on;
    uint64_t random;
    int64_t sample_at[SIM_NODES_MAX];
    /* Over RDMA, one device serves that half of all a node's cables, as on a switch. */
    struct transport_packets devices[SIM_NODES_MAX][1 + SIM_HALVES];
} loss;

static uint32_t draw(uint32_t bound) {
    return (uint32_t)(sim_mix(++loss.random) % bound);
}

static void change_a_half(void) {
    static const uint32_t percents[] = {0, 2, 10, 30};
    struct sim_cable *cable = &sim.cables[draw(sim.cable_count)];
    uint32_t half = draw(SIM_HALVES);
    uint32_t side = draw(2);
    uint32_t percent = percents[draw(COUNT_OF(percents))];
    cable->halves[half].loss_percents[side] = percent;
    cable->halves[half].has_lost |= percent > 0;
    SIM_TRACE("half %u of cable %u-%u loses %u%% from side %u", half, cable->nodes[0],
              cable->nodes[1], percent, side);
}

void sim_loss_begin(void) {
    loss = (struct loss){.random = sim_mix(~sim.seed)};
    loss.is_on = !sim.impatient && draw(ONE_SEED_IN) == 0;
    for (uint32_t i = 0; loss.is_on && i < 2 * sim.cable_count; i++)
        change_a_half();
}

bool sim_loss_is_on(void) {
    return loss.is_on;
}

struct transport_packets *sim_loss_device(uint32_t node, const struct sim_way *way) {
    return &loss.devices[node][way->half];
}

int64_t sim_loss_send(const struct sim_way *way, uint32_t side, struct transport_packets *packets) {
    uint32_t percent = way->line->loss_percents[side];
    uint32_t lost = 0;
    for (int i = 0; percent && i < PACKETS_A_MESSAGE; i++)
        lost += draw(100) < percent;
    packets->sent += PACKETS_A_MESSAGE;
    packets->lost += lost;
    return lost ? draw(RESEND_DELAY_MAX) : 0;
}

static const struct sim_line *line_of(const struct link_contact *contact, uint32_t half) {
    const struct sim_tie *tie =
        sim_tie_find((uint32_t)contact->mesh->map.own - 1, (uint32_t)contact->node - 1);
    const struct sim_way *way = tie->ways;
    while (way->half != half)
        way++;
    return way->line;
}

static void check_choice(const struct link_contact *contact) {
    const struct link_session *session = &contact->session;
    LIST_EACH (path, session->paths) {
        if (path->resting && !session->nic_pairs)
            sim_fail("every half to node %d rests", (int)contact->node - 1);
        if (!link_loss_watches(path))
            continue;
        sim_tallies.demotions += path->resting && link_loss_is_demoted(path);
        /* A device's counters can be misled by a lossy path that has no other half to turn to. */
        if (!sim.rdma && link_loss_of(&session->loss.halves[path->traits.half]).lossy &&
            !line_of(contact, path->traits.half)->has_lost)
            sim_fail("a half that has lost nothing is taken for lossy");
    }
}

void sim_loss_step(const struct sim_node *node) {
    if (!loss.is_on)
        return;
    if (sim.now < sim.calm_at && draw(CHANGES_ONE_STEP_IN) == 0)
        change_a_half();
    if (sim.now < loss.sample_at[node->index])
        return;
    LIST_EACH (contact, node->mesh.contacts) {
        LIST_EACH (path, contact->session.paths) {
            struct transport_packets packets;
            if (link_loss_watches(path) && path->transport->ops->count(path->transport, &packets))
                link_loss_sample(path, packets);
        }
    }
    LIST_EACH (contact, node->mesh.contacts) {
        check_choice(contact);
        link_loss_judge(&contact->session);
    }
    /* Sooner than the product does, or most seeds would end first. */
    loss.sample_at[node->index] = sim.now + LINK_LOSS_MEASURE_EVERY;
}

static bool holds_for_all(bool (*holds)(const struct link_session *near,
                                        const struct link_session *far)) {
    for (const struct sim_tie *tie = sim.ties; tie < sim.ties + sim.tie_count; tie++) {
        const uint32_t *nodes = tie->nodes;
        if (!tie->cabled || sim.nodes[nodes[0]].dead || sim.nodes[nodes[1]].dead)
            continue;
        const struct link_contact *near = sim_contact_of(nodes[0], nodes[1]);
        const struct link_contact *far = sim_contact_of(nodes[1], nodes[0]);
        if (!near || !far || !holds(&near->session, &far->session))
            return false;
    }
    return true;
}

static bool agree(const struct link_session *near, const struct link_session *far) {
    uint32_t halves = 0;
    LIST_EACH (path, near->paths) {
        const struct link_path *other_end = link_session_find_path(far, path->id);
        halves += other_end && link_loss_watches(path) && link_loss_watches(other_end) &&
                  link_loss_is_demoted(path) == link_loss_is_demoted(other_end);
    }
    return halves == SIM_HALVES;
}

bool sim_loss_is_agreed(void) {
    return holds_for_all(agree);
}

void sim_loss_end(void) {
    for (struct sim_cable *cable = sim.cables; cable < sim.cables + sim.cable_count; cable++)
        for (uint32_t half = 0; half < SIM_HALVES; half++)
            memset(cable->halves[half].loss_percents, 0, sizeof cable->halves->loss_percents);
    SIM_TRACE("no half loses packets any more");
}

static bool are_untroubled(const struct link_session *near, const struct link_session *far) {
    return !near->loss.troubled && !far->loss.troubled;
}

bool sim_loss_is_forgotten(void) {
    return holds_for_all(are_untroubled);
}
