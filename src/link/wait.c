/* Waiting for a peer. Only a wait makes silence count against BRAID_TIMEOUT, so whatever cannot go
 * on without a peer says so here. */
#include "link/group.h"
#include "link/state.h"

int64_t link_member_await(struct link_group *group, const struct link_member *member) {
    BASE_ASSERT(link_lock_is_held());
    struct link_peer *peer = member->peer;
    struct link_contact *contact = &peer->contact;
    char who[BASE_MESSAGE_MAX / 2];
    int64_t waited = link_liveness_await(contact);
    int64_t heard_at = contact->session.heard_at;
    if (!contact->liveness.is_late || contact->session.lost[0] || peer->said_late_at > heard_at ||
        contact->mesh->now - heard_at < BOOTSTRAP_LATE_AFTER)
        return waited;
    peer->said_late_at = contact->mesh->now;
    link_group_explain_locked(group, link_rank_of(group, member), who, sizeof who);
    base_warn("rank %u waits for %s. %s", group->request.rank, who,
              contact->mesh->waits_for_the_late
                  ? "The job goes on when it does, unless BRAID_TIMEOUT is set"
                  : "BRAID_TIMEOUT bounds the wait");
    return waited;
}

void link_group_await_locked(struct link_group *group, uint32_t peer) {
    if (group->members[peer].peer)
        (void)link_member_await(group, &group->members[peer]);
}

const struct link_member *link_group_await_delivery_locked(struct link_group *group) {
    const struct link_member *first = NULL;
    EACH_MEMBER (member, group) {
        if (link_pair_is_delivered(link_session_of(member), member->pair))
            continue;
        (void)link_member_await(group, member);
        first = first ? first : member;
    }
    return first;
}

bool link_group_is_silent_locked(const struct link_group *group, uint32_t peer) {
    BASE_ASSERT(link_lock_is_held());
    const struct link_peer *process = group->members[peer].peer;
    return process && process->contact.liveness.in_doubt;
}

bool link_group_report_loss_locked(struct link_group *group, uint32_t peer) {
    const struct link_member *member = &group->members[peer];
    char who[BASE_MESSAGE_MAX / 2];
    if (!link_group_has_lost_locked(group, peer) || member->pair->peer_stage > LINK_OPEN)
        return false;
    if (member->peer->said_lost)
        return true;
    member->peer->said_lost = true;
    link_group_explain_locked(group, peer, who, sizeof who);
    base_warn("rank %u has lost %s. Calls that need it will fail", group->request.rank, who);
    return true;
}
