/* Checks a communicator about once a millisecond, whatever the application is doing, for calls
 * that do not finish and streams that stay held. */
#include "comm/watchdog.h"

#include <inttypes.h>
#include <stdlib.h>

#define GOSSIP_INTERVAL (100 * MILLISECOND)
#define FIRST_QUESTION (500 * MILLISECOND)
#define ANSWER_TIME (300 * MILLISECOND)

struct comm_watchdog *comm_watchdog_make(uint32_t size) {
    struct comm_watchdog *watchdog = calloc(1, sizeof *watchdog + size * sizeof watchdog->peers[0]);
    if (!watchdog)
        return NULL;
    watchdog->patience = setting_number(SETTING_PATIENCE) * SECOND;
    watchdog->timeout = setting_number(SETTING_TIMEOUT) * SECOND;
    watchdog->ends_process = !setting_is(SETTING_ON_FAILURE, "wait");
    return watchdog;
}

void comm_watchdog_exclude(struct comm *comm, uint32_t rank) {
    comm->watchdog->peers[rank].is_excluded = true;
}

/* Neighbours in rank order are enough: if any two ranks' calls differ, two neighbours' do. */
static void gossip(struct comm *comm, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    if (now < watchdog->gossip_at || comm->size == 1 ||
        comm_call_log_count(comm) == watchdog->gossiped)
        return;
    watchdog->gossiped = comm_call_log_count(comm);
    watchdog->gossip_at = now + GOSSIP_INTERVAL;
    comm_call_log_catch_up(comm);
    comm_call_log_report(comm, (comm->rank + 1) % comm->size, 0);
    if (comm->size > 2)
        comm_call_log_report(comm, (comm->rank + comm->size - 1) % comm->size, 0);
}

/* Steps back through the collectives of the running program. Start `entry->number` at the count. */
static bool step_back(const struct comm *comm, struct comm_entry *entry) {
    return entry->number && comm_call_log_read(comm, entry->number - 1, entry) &&
           entry->program == comm->watchdog->started;
}

/* Whether a rank has said, since the latest question, that it is yet to start a collective. */
static bool is_anyone_late(const struct comm *comm, uint64_t number) {
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        const struct comm_peer *peer = &comm->watchdog->peers[rank];
        if (rank != comm->rank && peer->round == comm->watchdog->round && peer->count <= number)
            return true;
    }
    return false;
}

/* A rank that has gone may have finished its part. Normally only a rank that waits for it directly
 * can tell, and that rank may be late. But where every output needs every input, no rank finishes
 * before all have started. So if one has still not started, the rank that has gone did not finish.
 */
static void look_for_loss(struct comm *comm) {
    struct comm_watchdog *watchdog = comm->watchdog;
    uint32_t count = 0;
    uint32_t gone = 0;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        if (!word_observe(&exec_gone(comm->exec->status)[rank]))
            continue;
        /* A rank that is lost is a likelier cause than one that has left. */
        if (count == 0 || link_group_has_lost_locked(comm->links, rank))
            gone = rank;
        count++;
    }
    if (count != watchdog->gone_count)
        comm_call_log_ask_all(comm);
    watchdog->gone_count = count;
    if (count == 0)
        return;
    struct comm_entry entry = {.number = comm_call_log_count(comm)};
    while (step_back(comm, &entry)) {
        if (!comm_signature_needs_all(entry.signature))
            continue;
        if (is_anyone_late(comm, entry.number))
            comm_fail_for_missing_peer(comm, gone, entry.signature);
        return;
    }
}

/* Finds the latest collective of the running program that has this signature. */
static bool find_entry(const struct comm *comm, struct link_signature signature,
                       struct comm_entry *entry) {
    entry->number = comm_call_log_count(comm);
    while (step_back(comm, entry)) {
        if (memcmp(&entry->signature, &signature, sizeof signature) == 0)
            return true;
    }
    return false;
}

/* The executor waits for a neighbour, who may itself be waiting. Returns how many ranks have yet to
 * start the call, and sets `first_late` if there are any. */
static uint32_t count_late(const struct comm *comm, struct link_signature signature,
                           uint32_t *first_late) {
    struct comm_entry entry;
    uint32_t count = 0;
    if (!find_entry(comm, signature, &entry))
        return 0;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        bool has_started = comm->watchdog->peers[rank].count > entry.number;
        if (rank == comm->rank || has_started)
            continue;
        if (count == 0)
            *first_late = rank;
        count++;
    }
    return count;
}

static void warn_of_wait(struct comm *comm, const struct exec_wait *wait, int64_t now) {
    char call[BASE_TEXT_MAX];
    char who[BASE_MESSAGE_MAX / 2];
    uint32_t peer = (uint32_t)wait->peer_plus_one - 1;
    bool is_collective = !(wait->signature.words[1] & EXEC_SIGNATURE_MESSAGE);
    /* What a silent rank last said of its calls is out of date. */
    bool is_silent = is_collective && comm_find_silent_rank(comm, &peer);
    uint32_t late = is_silent ? 0 : count_late(comm, wait->signature, &peer);
    comm_signature_describe(wait->signature, call, sizeof call);
    link_group_explain_locked(comm->links, peer, who, sizeof who);
    if (late)
        base_append(who, sizeof who, "; it has not made that call yet");
    if (late > 1)
        base_append(who, sizeof who, ", nor have %u more", late - 1);
    comm_notice_append_locked(comm, peer, who, sizeof who);
    base_warn("%s%srank %u has waited %" PRId64 " s in %s for %s", comm->config.name,
              comm->config.name[0] ? ": " : "", comm->rank,
              (now - comm->watchdog->started_at) / SECOND, call, who);
}

/* One line for a collective, and one for each peer of a send or a receive. */
static void warn_of_waits(struct comm *comm, int64_t now) {
    bool said_collective = false;
    for (uint32_t i = 0; i < EXEC_WAITS; i++) {
        const struct exec_wait *recorded = &comm->exec->status->waits[i];
        struct exec_wait wait = {{{exec_load_relaxed(&recorded->signature.words[0]),
                                   exec_load_relaxed(&recorded->signature.words[1])}},
                                 exec_load_relaxed(&recorded->peer_plus_one)};
        bool collective = !(wait.signature.words[1] & EXEC_SIGNATURE_MESSAGE);
        if (!wait.peer_plus_one || (collective && said_collective))
            continue;
        said_collective |= collective;
        warn_of_wait(comm, &wait, now);
    }
}

static void check_stall(struct comm *comm, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    if (watchdog->warn_at && now >= watchdog->warn_at) {
        watchdog->warn_at = 0;
        warn_of_waits(comm, now);
    }
    if (now >= watchdog->ask_at) {
        int64_t periods = (now - watchdog->started_at) / watchdog->patience;
        watchdog->ask_at = watchdog->started_at + (periods + 1) * watchdog->patience;
        watchdog->warn_at = periods ? now + ANSWER_TIME : 0;
        comm_forget_waits(comm);
        comm_call_log_ask_all(comm);
    }
    comm_notices_warn_locked(comm);
    look_for_loss(comm);
}

/* A server that replays graphs never asks for errors, and would otherwise hang for ever. */
static void check_held_stream(struct comm *comm, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    if (!comm->device->is_asynchronous || !watchdog->ends_process ||
        !word_observe(&comm->exec->status->fault.kind))
        return;
    if (!watchdog->held_since)
        watchdog->held_since = now;
    if (now - watchdog->held_since < watchdog->patience)
        return;
    /* Not exit(): the application's handlers would wait for that stream. */
    base_fatal("ending the process, since a failure has held a stream for %" PRId64
               " s (BRAID_ON_FAILURE=wait prevents this): %s",
               watchdog->patience / SECOND, comm->why);
}

bool comm_watchdog_tick(void *context) {
    struct comm *comm = context;
    comm_init_jobs_poll(comm);
    enum comm_state state = comm->state;
    if (state == COMM_CONNECTING || comm_state_is_stopped(state))
        return false;
    struct comm_watchdog *watchdog = comm->watchdog;
    const struct exec_status *status = comm->exec->status;
    int64_t now = base_now();
    comm_telemetry(comm, now);
    if (comm->error == OK)
        comm_check_faults(comm, now);
    if (comm->error != OK) {
        check_held_stream(comm, now);
        return false;
    }
    uint32_t started = word_observe(&status->started);
    bool running = started != word_observe(&status->finished);
    bool fresh = started != watchdog->started;
    if (fresh) {
        watchdog->started = started;
        watchdog->started_at = now;
        watchdog->ask_at = now + FIRST_QUESTION;
        watchdog->warn_at = 0;
        watchdog->gone_count = 0;
    }
    gossip(comm, now);
    if (watchdog->audit_wanted)
        comm_call_log_poll_audit(comm, now);
    bool is_stalled = running && now - watchdog->started_at > COMM_STALL;
    if (is_stalled && !watchdog->mismatch[0])
        check_stall(comm, now);
    comm_watch_waits(comm, running || fresh, is_stalled, now);
    return (running || fresh) && comm->device->is_asynchronous;
}

/* A failed communicator is never idle, since a replay may yet hold its stream. */
bool comm_watchdog_is_idle(void *context) {
    const struct comm *comm = context;
    const struct comm_watchdog *watchdog = comm->watchdog;
    const struct exec_status *status = comm->exec->status;
    enum comm_state state = comm->state;
    if (comm->init_jobs || state < COMM_READY)
        return false;
    if (comm_state_is_stopped(state))
        return true;
    bool is_failing = comm->error != OK || watchdog->dropped != OK || watchdog->mismatch[0] ||
                      word_observe(&status->fault.kind);
    bool has_news = comm->size > 1 && watchdog->gossiped != comm_call_log_count(comm);
    return !is_failing && !has_news && !watchdog->audit_wanted &&
           word_observe(&status->finished) == word_observe(&status->started) &&
           !comm_has_unseen_loss(comm);
}
