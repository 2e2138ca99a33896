#include "link/protocol/liveness.h"

#include "link/protocol/mesh.h"
#include "link/protocol/private.h"

/* It also lets the last words of a process that has ended arrive. */
#define DOUBT (6 * LINK_HEARTBEAT)
/* The report that a process is dead may arrive before its last messages do. */
#define LAST_WORDS (2 * LINK_HEARTBEAT)
/* What the owner has reported of a host, or a waiter of its wait, stands for this long. */
#define MEMORY (2 * SECOND)
/* A refusal that may be another machine's gives the peer's other addresses time to accept. */
#define REFUSAL_STANDS (LINK_ROUND_TIME - 100 * MILLISECOND)
/* A process can be off the map for this long while its neighbours make their paths to it afresh. */
#define MAP_GAP (600 * MILLISECOND)
/* After an outage, the dialling end's next call comes within a second. */
#define REDIAL_TIME (1700 * MILLISECOND)

static int64_t silence_of(const struct link_contact *contact) {
    return contact->mesh->now - contact->session.heard_at;
}

static bool is_in_doubt(const struct link_contact *contact) {
    const struct link_session *session = &contact->session;
    return !session->ever_heard || !session->paths || silence_of(contact) > DOUBT;
}

static void end_as_dead(struct link_contact *contact) {
    link_map_mark_dead(&contact->mesh->map, contact->node);
    link_session_lose(&contact->session, "its process has ended");
}

/* Whether some process still has it for a neighbour, or has yet to make sure that it is gone. The
 * word of a stopped process is old, and so it does not outweigh a connection that has just ended.
 */
static bool is_vouched_for(struct link_contact *contact, struct link_round round) {
    struct link_map *map = &contact->mesh->map;
    struct link_distance distance;
    if (round.hung_up)
        return link_map_is_watched(map, contact->node);
    return link_map_find_distance(map, contact->node, &distance);
}

static bool is_proved_dead(struct link_contact *contact, struct link_round round) {
    int64_t now = contact->mesh->now;
    int64_t stood = now - contact->liveness.refused_at;
    if (is_vouched_for(contact, round))
        contact->liveness.vouched_at = now;
    /* A firewall may refuse only this end's calls, and the session has never needed those. */
    bool may_call_again = !round.hung_up && !link_contact_is_dialled_from_here(contact);
    if (may_call_again && stood < REDIAL_TIME)
        return false;
    if (round.refused_at_cable && !round.pending)
        return true;
    return stood >= REFUSAL_STANDS && now - contact->liveness.vouched_at >= MAP_GAP;
}

/* TCP waits ever longer before it resends, up to two minutes. A new path needs no such wait, and so
 * works as soon as the network does. */
static void give_up_paths(struct link_contact *contact) {
    LIST_EACH (path, contact->session.paths) {
        if (path->heard && path->traits.tier != LINK_SHM && path->traits.tier != LINK_RELAY) {
            path->timed_out = true;
            transport_break(path->transport, "it fell silent");
        }
    }
}

void link_liveness_take_round(struct link_contact *contact, struct link_round round) {
    struct link_liveness *liveness = &contact->liveness;
    int64_t now = contact->mesh->now;
    if (contact->session.lost[0] || !is_in_doubt(contact))
        return;
    if (round.held)
        liveness->answered_at = now;
    else if (round.over && silence_of(contact) > LINK_ROUND_TIME)
        give_up_paths(contact);

    if (round.accepted || (round.over && !round.refused))
        liveness->refused_at = 0;
    else if (round.refused && !liveness->refused_at)
        liveness->refused_at = now;
    if (liveness->refused_at && round.refused && contact->session.ever_heard &&
        is_proved_dead(contact, round))
        end_as_dead(contact);
}

uint64_t link_liveness_mark_refusal(struct link_contact *contact) {
    uint8_t kind = LINK_SAY_NOTHING;
    link_session_say(&contact->session, &(struct writer){.bytes = &kind, .size = 1, .used = 1});
    return link_commands_end(&contact->session);
}

bool link_liveness_believes(const struct link_contact *contact, uint64_t mark) {
    return contact->session.commands_acknowledged < mark;
}

int64_t link_liveness_await(struct link_contact *contact) {
    struct link_liveness *liveness = &contact->liveness;
    struct link_session *session = &contact->session;
    const struct link_mesh *mesh = contact->mesh;
    bool is_new = !liveness->awaited_at || mesh->now - liveness->awaited_at > MEMORY;
    if (is_new || (liveness->is_late && mesh->waits_for_the_late))
        liveness->awaited_from = mesh->now;
    liveness->awaited_at = mesh->now;
    int64_t waited = MIN(mesh->now - liveness->awaited_from, silence_of(contact));
    if (waited > mesh->timeout && session->ever_heard) {
        char why[BASE_TEXT_MAX];
        base_format(why, sizeof why, "nothing has come from it for %d s (BRAID_TIMEOUT)%s",
                    (int)(mesh->timeout / SECOND),
                    liveness->is_late ? "; it, or a relay on the way, is not running" : "");
        link_session_lose(session, why);
    }
    return waited;
}

void link_liveness_take_rejection(struct link_contact *contact) {
    const struct link_mesh *mesh = contact->mesh;
    char why[BASE_TEXT_MAX] = "it had given this process up for lost";
    if (mesh->woke_at && mesh->now - mesh->woke_at < mesh->timeout)
        base_append(why, sizeof why, ", because this process did not run for %d s",
                    (int)(mesh->slept / SECOND));
    link_session_lose(&contact->session, why);
}

static bool is_said_to_have_ended(const struct link_contact *contact) {
    return !contact->adjacent && silence_of(contact) >= LAST_WORDS &&
           link_map_is_dead(&contact->mesh->map, contact->node);
}

/* Whether the only ways to it lead over a process that its neighbours take for stopped. */
static bool is_behind_a_suspect(struct link_contact *contact) {
    struct link_route route;
    struct link_distance distance;
    struct link_map *map = &contact->mesh->map;
    return link_map_find_distance(map, contact->node, &distance) && distance.hops > 1 &&
           !link_map_find_route(map, contact->node, 0, &route);
}

/* Rings wait for the peer's word before they are used again. If that is all that is left of the
 * session, nobody is harmed by its end. */
static bool only_holds_rings(const struct link_session *session) {
    bool holds = false;
    for (uint32_t i = 0; i < session->pair_count; i++) {
        const struct link_pair *pair = session->pairs[i];
        if (!pair || pair->name.group == LINK_TRANSIT_GROUP || pair->stage == LINK_UNOPENED)
            continue;
        if (pair->stage != LINK_CLOSED)
            return false;
        holds = true;
    }
    return holds;
}

void link_liveness_judge(struct link_contact *contact) {
    struct link_liveness *liveness = &contact->liveness;
    struct link_session *session = &contact->session;
    const struct link_mesh *mesh = contact->mesh;
    if (is_said_to_have_ended(contact))
        link_session_lose(session, "its process has ended");
    bool was_in_doubt = liveness->in_doubt;
    liveness->in_doubt = !session->lost[0] && is_in_doubt(contact);
    if (!liveness->in_doubt) {
        liveness->is_late = false;
        liveness->answered_at = liveness->refused_at = 0;
        return;
    }
    if (!was_in_doubt)
        mesh->owner->doubts(contact);
    liveness->is_late = (liveness->answered_at && mesh->now - liveness->answered_at < MEMORY) ||
                        is_behind_a_suspect(contact);
    if (only_holds_rings(session))
        (void)link_liveness_await(contact);
}

void link_liveness_excuse(struct link_contact *contact, int64_t absence) {
    struct link_liveness *liveness = &contact->liveness;
    int64_t *times[] = {&liveness->answered_at, &liveness->refused_at, &liveness->vouched_at,
                        &liveness->awaited_from, &liveness->awaited_at};
    for (size_t i = 0; i < COUNT_OF(times); i++)
        if (*times[i])
            *times[i] += absence;
}
