/* Waiting until the peers have what this process has sent. */
#include "link/drain.h"

#include "link/group.h"
#include "link/progress.h"
#include "link/state.h"

#define EXIT_DELIVERY_TIMEOUT (5 * SECOND)
#define EXIT_COMMANDS_TIMEOUT (100 * MILLISECOND)
#define RELAY_LINGER (2 * SECOND)

static const struct link_member *first_undelivered(const struct link_group *group) {
    EACH_MEMBER (member, group) {
        if (!link_pair_is_delivered(link_session_of(member), member->pair))
            return member;
    }
    return NULL;
}

struct waiting {
    const struct link_group *group;
    const struct link_member *unready;
};

static bool is_drained(void *context) {
    struct waiting *waiting = context;
    waiting->unready = first_undelivered(waiting->group);
    return !waiting->unready;
}

result link_group_drain(struct link_group *group) {
    struct waiting waiting = {.group = group};
    if (link_await(is_drained, &waiting, base_now() + link_timeout()))
        return OK;
    char peer[BASE_MESSAGE_MAX / 2];
    link_group_explain(group, link_rank_of(group, waiting.unready), peer, sizeof peer);
    return FAIL(ERR_REMOTE, "rank %u could not hand its last data to %s within BRAID_TIMEOUT",
                group->request.rank, peer);
}

static bool all_delivered(void *unused) {
    (void)unused;
    LIST_EACH (group, link_groups()) {
        if (first_undelivered(group))
            return false;
    }
    return true;
}

static bool all_commands_sent(void *unused) {
    (void)unused;
    LIST_EACH (contact, link_locked_mesh()->contacts) {
        if (contact->session.paths && queue_length(&contact->session.commands_out))
            return false;
    }
    return true;
}

/* Ranks finish a moment apart, and the last may still be talking through this one. */
static bool has_done_relaying(void *leaving_since) {
    const struct link_mesh *mesh = link_locked_mesh();
    return mesh->now - mesh->relied_on_at > 3 * LINK_HEARTBEAT ||
           mesh->now - MAX(mesh->relayed_slot_at, *(int64_t *)leaving_since) > RELAY_LINGER;
}

void link_drain_for_exit(void) {
    link_await(all_delivered, NULL, base_now() + EXIT_DELIVERY_TIMEOUT);
    link_lock();
    LIST_EACH (group, link_groups())
        link_group_leave_locked(group, "its process exited");
    link_unlock();
    link_await(all_commands_sent, NULL, base_now() + EXIT_COMMANDS_TIMEOUT);
    int64_t now = base_now();
    link_await(has_done_relaying, &now, now + link_timeout());
}
