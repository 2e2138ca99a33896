/* A group that has joined: what can be asked of it, and its end. */
#include "link/engine.h"

#include <errno.h>
#include <signal.h>

bool link_group_is_untried(const struct link_group *group, uint32_t peer) {
    return group->members[peer].untried;
}

void link_group_trust(struct link_group *group) {
    link_lock();
    EACH_MEMBER (member, group) {
        member->peer->trusted = true;
        member->pair->spread = 0;
        queue_free(&member->pair->hello);
    }
    queue_free(&group->view);
    link_unlock();
}

void link_group_explain_locked(struct link_group *group, uint32_t peer, char *text, size_t size) {
    const struct link_member *member = &group->members[peer];
    const struct link_peer_info *info = member->peer ? &member->peer->info : &link_engine.info;
    base_format(text, size, "rank %u (host %s, pid %u)", peer, info->host, info->pid);
    if (!member->peer)
        return;
    const struct link_session *session = link_session_of(member);
    if (member->pair && member->pair->peer_stage > LINK_OPEN) {
        base_append(text, size, ", which has left: %s", member->pair->farewell);
    } else if (session->lost[0]) {
        base_append(text, size, ", which is out of reach: %s", session->lost);
    } else if (session->tier <= LINK_MANAGEMENT) {
        base_append(text, size, " over ");
        if (member->ipc_rings[true])
            base_append(text, size, "P2P/IPC");
        else
            link_peer_describe_paths(member->peer, text, size);
    } else {
        base_append(text, size, ", to which no path leads at present");
    }
}

void link_group_explain(struct link_group *group, uint32_t peer, char *text, size_t size) {
    link_lock();
    link_group_explain_locked(group, peer, text, size);
    link_unlock();
}

void link_group_send_oob_locked(struct link_group *group, uint32_t peer,
                                const struct writer *message) {
    const struct link_member *member = &group->members[peer];
    link_pair_send_oob(link_session_of(member), member->pair, message);
    link_ring_bell(link_engine.progress_bell);
}

bool link_group_has_lost_locked(struct link_group *group, uint32_t peer) {
    const struct link_member *member = &group->members[peer];
    return member->peer && link_session_of(member)->lost[0];
}

bool link_group_has_left_locked(struct link_group *group, uint32_t peer) {
    const struct link_member *member = &group->members[peer];
    return link_group_has_lost_locked(group, peer) ||
           (member->peer && member->pair->peer_stage > LINK_OPEN);
}

bool link_group_is_freed_by_locked(struct link_group *group, uint32_t peer) {
    const struct link_member *member = &group->members[peer];
    return member->peer && member->pair->peer_stage == LINK_CLOSED;
}

bool link_group_needs_driving(const struct link_group *group) {
    return group->needs_driving;
}

bool link_group_writes_to_peers(const struct link_group *group) {
    return group->writes_to_peers;
}

bool link_group_is_sent(struct link_group *group) {
    bool sent = true;
    link_lock();
    EACH_MEMBER (member, group)
        sent &= link_pair_is_sent(link_session_of(member), member->pair);
    link_unlock();
    return sent;
}

static const struct link_member *first_undelivered(const struct link_group *group) {
    EACH_MEMBER (member, group) {
        if (!link_pair_is_delivered(link_session_of(member), member->pair))
            return member;
    }
    return NULL;
}

bool link_group_is_delivered(const struct link_group *group) {
    return !first_undelivered(group);
}

struct waiting {
    const struct link_group *group;
    const struct link_member *unready;
};

static bool is_drained(void *context) {
    struct waiting *waiting = context;
    return !(waiting->unready = first_undelivered(waiting->group));
}

result link_group_drain(struct link_group *group) {
    struct waiting waiting = {.group = group};
    if (link_await(is_drained, &waiting, base_now() + link_engine.mesh.timeout))
        return OK;
    char peer[BASE_MESSAGE_MAX / 2];
    link_group_explain(group, link_rank_of(group, waiting.unready), peer, sizeof peer);
    return FAIL(ERR_REMOTE, "rank %u could not hand its last data to %s within BRAID_TIMEOUT",
                group->request.rank, peer);
}

void link_group_leave_locked(struct link_group *group, const char *reason) {
    EACH_MEMBER (member, group) {
        struct link_session *session = link_session_of(member);
        if (!member->pair)
            continue;
        link_pair_leave(session, member->pair, reason);
        /* Now, in case the process is about to end. */
        link_session_send(session, session->now, false);
    }
}

void link_group_leave(struct link_group *group, const char *reason) {
    link_lock();
    link_group_leave_locked(group, reason);
    link_unlock();
    transport_progress_sends(base_now());
}

void link_group_free(struct link_group *group) {
    link_lock();
    group->freed = true;
    EACH_MEMBER (member, group) {
        if (member->pair)
            link_pair_close(link_session_of(member), member->pair);
    }
    link_unlock();
    link_ring_bell(link_engine.progress_bell);
}

/* Returns whether nothing is left of the group's members. */
static bool reclaim(struct link_group *group) {
    bool all = true;
    EACH_MEMBER (member, group) {
        struct link_session *session = link_session_of(member);
        if (member->pair && !link_pair_is_quiet(session, member->pair)) {
            all = false;
            continue;
        }
        /* No fence stops a peer's GPU, and one that was only given up for lost may still write. */
        if (!member->pair || member->pair->peer_stage == LINK_CLOSED ||
            (kill((pid_t)member->peer->info.pid, 0) != 0 && errno == ESRCH))
            link_pool_give(member->own_ipc_set);
        if (member->pair)
            link_pair_free(session, member->pair);
        for (uint32_t channel = 0; channel < LINK_CHANNELS; channel++) {
            link_pool_give(member->blocks[false][channel]);
            link_pool_give(member->blocks[true][channel]);
        }
        member->peer->users--;
        member->peer = NULL;
    }
    return all;
}

void link_groups_tick(void) {
    link_engine.in_flight = false;
    for (struct link_group **at = &link_engine.groups; *at;) {
        struct link_group *group = *at;
        if (!group->freed && group->request.watch(group->request.watcher))
            link_engine.in_flight |= group->needs_driving;
        if (group->freed && reclaim(group)) {
            *at = group->next;
            queue_free(&group->view);
            free(group);
        } else {
            at = &group->next;
        }
    }
}
