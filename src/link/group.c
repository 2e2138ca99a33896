/* The process's groups: what can be asked of one, and its end. */
#include "link/group.h"

#include <errno.h>
#include <signal.h>

#include "link/peer.h"
#include "link/sleep.h"
#include "link/state.h"

static struct link_group *groups; /* under the lock */

struct link_group *link_group_make(const struct link_request *request, uint64_t id) {
    BASE_ASSERT(link_lock_is_held());
    struct link_group *group = calloc(1, sizeof *group + request->size * sizeof group->members[0]);
    if (!group || !link_sleep_add(group)) {
        free(group);
        return NULL;
    }
    group->request = *request;
    group->id = id == LINK_TRANSIT_GROUP ? 1 : id;
    group->next = groups;
    group->previous_next = &groups;
    if (groups)
        groups->previous_next = &group->next;
    groups = group;
    return group;
}

struct link_group *link_groups(void) {
    BASE_ASSERT(link_lock_is_held());
    return groups;
}

void link_group_wake_locked(struct link_group *group) {
    BASE_ASSERT(link_lock_is_held());
    link_sleep_wake(group);
}

void link_group_wake(struct link_group *group) {
    link_lock();
    link_sleep_wake(group);
    link_unlock();
}

bool link_group_is_asleep(const struct link_group *group) {
    return atomic_load_explicit(&group->asleep, memory_order_relaxed);
}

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

static void append_paths(const struct link_member *member, char *text, size_t size) {
    if (member->ipc_rings[true])
        base_append(text, size, "P2P/IPC");
    else
        link_peer_describe_paths(member->peer, text, size);
}

void link_group_describe_paths(struct link_group *group, uint32_t peer, char *text, size_t size) {
    const struct link_member *member = &group->members[peer];
    text[0] = '\0';
    link_lock();
    if (member->peer && link_session_of(member)->tier <= LINK_MANAGEMENT)
        append_paths(member, text, size);
    link_unlock();
}

void link_group_explain_locked(struct link_group *group, uint32_t peer, char *text, size_t size) {
    BASE_ASSERT(link_lock_is_held());
    const struct link_member *member = &group->members[peer];
    const struct link_peer_info *info = member->peer ? &member->peer->info : link_self();
    base_format(text, size, "rank %u (host %s, pid %u)", peer, info->host, info->pid);
    if (!member->peer)
        return;
    const struct link_session *session = link_session_of(member);
    if (member->pair && member->pair->peer_stage > LINK_OPEN) {
        base_append(text, size, ", which has left: %s", member->pair->farewell);
    } else if (session->lost[0]) {
        base_append(text, size, ", which is out of reach: %s", session->lost);
    } else if (member->peer->contact.liveness.is_late) {
        link_peer_describe_lateness(member->peer, text, size);
    } else if (session->tier <= LINK_MANAGEMENT) {
        base_append(text, size, " over ");
        append_paths(member, text, size);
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
    BASE_ASSERT(link_lock_is_held());
    const struct link_member *member = &group->members[peer];
    link_pair_send_oob(link_session_of(member), member->pair, message);
    link_notify(LINK_PROGRESS_THREAD);
}

bool link_group_has_lost_locked(struct link_group *group, uint32_t peer) {
    BASE_ASSERT(link_lock_is_held());
    const struct link_member *member = &group->members[peer];
    return member->peer && link_session_of(member)->lost[0];
}

bool link_group_has_left_locked(struct link_group *group, uint32_t peer) {
    BASE_ASSERT(link_lock_is_held());
    const struct link_member *member = &group->members[peer];
    return link_group_has_lost_locked(group, peer) ||
           (member->peer && member->pair->peer_stage > LINK_OPEN);
}

bool link_group_is_freed_by_locked(struct link_group *group, uint32_t peer) {
    BASE_ASSERT(link_lock_is_held());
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

void link_group_leave_locked(struct link_group *group, const char *reason) {
    BASE_ASSERT(link_lock_is_held());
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
    base_critical_begin();
    transport_progress_sends(base_now());
    base_critical_end();
}

void link_group_free(struct link_group *group) {
    link_lock();
    link_sleep_wake(group);
    group->freed = true;
    group->request.started = &group->started; /* the executor's word is about to go */
    EACH_MEMBER (member, group) {
        if (member->pair)
            link_pair_close(link_session_of(member), member->pair);
    }
    link_unlock();
    link_notify(LINK_PROGRESS_THREAD);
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

/* A peer may keep its end for as long as it likes, and its CLOSE wakes the group. */
static bool waits_only_for_peers(const struct link_group *group) {
    EACH_MEMBER (member, group) {
        if (member->pair->peer_stage == LINK_CLOSED || link_session_of(member)->lost[0])
            return false;
    }
    return true;
}

static void destroy(struct link_group *group) {
    link_sleep_remove(group);
    *group->previous_next = group->next;
    if (group->next)
        group->next->previous_next = group->previous_next;
    queue_free(&group->view);
    free(group);
}

bool link_groups_tick(int64_t now) {
    BASE_ASSERT(link_lock_is_held());
    bool in_flight = false;
    for (struct link_group *next = link_sleep_take_awake(); next;) {
        struct link_group *group = next;
        const struct link_request *request = &group->request;
        next = group->next_awake;
        /* First, so that a program that starts during the tick is still news afterwards. */
        uint32_t started = word_observe(request->started);
        if (!group->freed) {
            in_flight |= request->on_tick(request->owner) && group->needs_driving;
            link_sleep_put_back(group, request->is_idle(request->owner), started, now);
        } else if (reclaim(group)) {
            destroy(group);
        } else {
            link_sleep_put_back(group, waits_only_for_peers(group), started, now);
        }
    }
    return in_flight;
}
