/* Tells the links whom the running program waits for, and tells users of a rank that is lost while
 * none runs. Part of the watchdog. */
#include "comm/watchdog.h"

#define LOOK_EVERY (50 * MILLISECOND)
/* A framework may ask for errors just after a call has finished, and take any for that call's. */
#define IDLE_AFTER (500 * MILLISECOND)

static void await_all(struct comm *comm) {
    for (uint32_t rank = 0; rank < comm->size; rank++)
        link_group_await_locked(comm->links, rank);
}

/* A collective may be waiting behind any rank, and a send or a receive only for its own peer. */
static void await_peers(struct comm *comm) {
    bool needs_all = false;
    for (uint32_t i = 0; i < EXEC_WAITS; i++) {
        const struct exec_wait *wait = &comm->exec->status->waits[i];
        uint64_t peer_plus_one = exec_load_relaxed(&wait->peer_plus_one);
        if (!peer_plus_one)
            continue;
        needs_all |= !(exec_load_relaxed(&wait->signature.words[1]) & EXEC_SIGNATURE_MESSAGE);
        link_group_await_locked(comm->links, (uint32_t)peer_plus_one - 1);
    }
    if (needs_all)
        await_all(comm);
    (void)link_group_await_delivery_locked(comm->links);
}

void comm_forget_waits(struct comm *comm) {
    for (uint32_t i = 0; i < EXEC_WAITS; i++)
        exec_store_relaxed(&comm->exec->status->waits[i].peer_plus_one, 0);
}

bool comm_find_silent_rank(const struct comm *comm, uint32_t *silent) {
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        if (link_group_is_silent_locked(comm->links, rank)) {
            *silent = rank;
            return true;
        }
    }
    return false;
}

/* The self-test's limit is for paths that carry heartbeats and no slots. The links judge a rank
 * that is silent. */
static void time_selftest(struct comm *comm, int64_t passed) {
    struct comm_watchdog *watchdog = comm->watchdog;
    await_all(comm);
    if (!comm_find_silent_rank(comm, &(uint32_t){0}))
        watchdog->tested_for += MIN(passed, 4 * LOOK_EVERY);
    if (watchdog->tested_for > watchdog->timeout)
        comm->exec->is_overdue = true;
}

static bool has_lost_a_rank(struct comm *comm) {
    bool any = false;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        if (word_observe(&exec_gone(comm->exec->status)[rank]) &&
            !comm->watchdog->peers[rank].is_excluded && !comm_peer_has_destroyed(comm, rank))
            any |= link_group_report_loss_locked(comm->links, rank);
    }
    return any;
}

static uint32_t count_gone(const struct comm *comm) {
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < comm->size; rank++)
        count += word_observe(&exec_gone(comm->exec->status)[rank]) != 0;
    return count;
}

bool comm_has_unseen_loss(const struct comm *comm) {
    return count_gone(comm) != comm->watchdog->gone_when_idle;
}

void comm_watch_waits(struct comm *comm, bool is_busy, bool is_stalled, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    uint32_t calls = atomic_load_explicit(&comm->calls, memory_order_relaxed);
    if (is_busy || calls != watchdog->calls) {
        watchdog->busy_at = now;
        watchdog->calls = calls;
        watchdog->gone_when_idle = 0;
        atomic_store_explicit(&comm->calls_at_loss, 0, memory_order_relaxed);
    }
    /* A peer that has done its part is no longer waited for. The waits have just been shown, and no
     * warning is about to read them. */
    if (is_stalled && watchdog->shown.at == now && !watchdog->warn_at) {
        await_peers(comm);
        comm_forget_waits(comm);
    }
    int64_t passed = now - watchdog->looked_at;
    if (passed < LOOK_EVERY)
        return;
    watchdog->looked_at = now;
    if (comm->state == COMM_TESTING && is_stalled)
        time_selftest(comm, passed);
    else if (is_stalled)
        await_peers(comm);
    if (now - watchdog->busy_at <= IDLE_AFTER)
        return;
    watchdog->gone_when_idle = count_gone(comm);
    if (comm->state == COMM_READY && has_lost_a_rank(comm))
        comm->calls_at_loss = (uint64_t)calls + 1;
}
