/* Waiting until the peers have what this process has sent. */
#include "link/drain.h"

#include "link/group.h"
#include "link/progress.h"
#include "link/state.h"

#define EXIT_DELIVERY_TIMEOUT (5 * SECOND)
#define EXIT_COMMANDS_TIMEOUT (100 * MILLISECOND)

struct waiting {
    struct link_group *group; /* or NULL, for all */
    const struct link_member *unready;
    int64_t left, looked_at;
};

/* Time does not count while this process is not running, nor while the peer is waited for. */
static bool is_drained_or_overdue(void *context) {
    struct waiting *waiting = context;
    const struct link_mesh *mesh = link_locked_mesh();
    waiting->unready = NULL;
    LIST_EACH (group, link_groups()) {
        if (!waiting->unready && (!waiting->group || group == waiting->group))
            waiting->unready = link_group_await_delivery_locked(group);
    }
    if (!waiting->unready)
        return true;
    const struct link_contact *contact = &waiting->unready->peer->contact;
    if (!contact->liveness.is_late || !mesh->waits_for_the_late)
        waiting->left -= MIN(mesh->now - waiting->looked_at, 2 * LINK_HEARTBEAT);
    waiting->looked_at = mesh->now;
    return waiting->left < 0 || contact->session.lost[0];
}

/* Returns a member that lacks a slot; or NULL. */
static const struct link_member *await_delivery(struct link_group *group, int64_t timeout) {
    struct waiting waiting = {.group = group, .left = timeout, .looked_at = base_now()};
    link_await(is_drained_or_overdue, &waiting, INT64_MAX);
    return waiting.unready;
}

result link_group_drain(struct link_group *group) {
    const struct link_member *unready = await_delivery(group, link_timeout());
    if (!unready)
        return OK;
    char peer[BASE_MESSAGE_MAX / 2];
    link_group_explain(group, link_rank_of(group, unready), peer, sizeof peer);
    return FAIL(ERR_REMOTE, "rank %u could not hand its last data to %s within BRAID_TIMEOUT",
                group->request.rank, peer);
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
static bool has_done_relaying(void *unused) {
    (void)unused;
    const struct link_mesh *mesh = link_locked_mesh();
    return !link_reliances_hold_exit(&mesh->reliances, &mesh->map, mesh->woke_at, mesh->now);
}

void link_drain_for_exit(void) {
    (void)await_delivery(NULL, EXIT_DELIVERY_TIMEOUT);
    link_lock();
    LIST_EACH (group, link_groups())
        link_group_leave_locked(group, "its process exited");
    link_reliances_begin_exit(&link_locked_mesh()->reliances);
    link_unlock();
    link_await(all_commands_sent, NULL, base_now() + EXIT_COMMANDS_TIMEOUT);
    link_await(has_done_relaying, NULL, base_now() + link_timeout());
}
