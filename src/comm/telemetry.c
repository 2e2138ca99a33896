/* What a communicator shows to `braid top`, and to a trace. */
#include "comm/watchdog.h"

/* By then the executor has recorded which peers the running call waits for. */
#define SETTLED SECOND

/* False if the latest program has only sends and receives. */
static bool find_collective(const struct comm *comm, uint64_t count, struct comm_entry *entry) {
    /* A program is in the call log a moment before it counts as started. */
    return count && comm_call_log_read(comm, count - 1, entry) &&
           (int32_t)(entry->program - comm->watchdog->shown_started) >= 0;
}

static void describe_call(const struct comm *comm, struct telemetry_comm *shown) {
    struct comm_entry entry;
    shown->is_message = !find_collective(comm, shown->collectives, &entry);
    if (shown->is_message)
        base_format(shown->call, sizeof shown->call, shown->calls ? "Send/Recv" : "none");
    else
        comm_signature_describe(entry.signature, shown->call, sizeof shown->call);
}

static void put(struct comm *comm, int64_t now) {
    struct telemetry_comm *shown = &comm->watchdog->shown;
    if (!shown->at) {
        shown->id = comm_hash(comm);
        shown->rank = comm->rank;
        shown->size = comm->size;
        base_format(shown->name, sizeof shown->name, "%s", comm->config.name);
    }
    shown->at = now;
    shown->collectives = comm_call_log_count(comm);
    shown->wait_count = 0;
    for (uint32_t i = 0; shown->running && now - shown->since > SETTLED && i < EXEC_WAITS; i++) {
        uint64_t peer_plus_one = exec_load_relaxed(&comm->exec->status->waits[i].peer_plus_one);
        if (peer_plus_one && shown->wait_count < TELEMETRY_WAITS_MAX)
            shown->waits[shown->wait_count++] = (uint32_t)peer_plus_one - 1;
    }
    describe_call(comm, shown);
    telemetry_put_comm(shown);
}

/* A tick finds a kernel running with the chance that is its share of the time, and that is all that
 * a replayed graph shows. But in host memory the calls themselves make the ticks, so they are
 * timed. The clock is one word: its low bit says that it runs, and the rest is the time in calls so
 * far, less base_now() while it runs. */
void comm_clock_host_calls(const struct comm_call *calls, uint32_t count, bool running) {
    for (const struct comm_call *call = calls; call < calls + count; call++) {
        if (call->comm->device->is_asynchronous)
            continue;
        _Atomic int64_t *clock = &call->comm->watchdog->host_clock;
        int64_t word = atomic_load_explicit(clock, memory_order_relaxed);
        if ((word & 1) != running)
            atomic_store_explicit(clock, word + (running ? 1 : -1) * (1 - 2 * base_now()),
                                  memory_order_relaxed);
    }
}

static int64_t time_in_calls_since_sample(struct comm *comm, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    if (comm->device->is_asynchronous)
        return watchdog->shown.running ? now - watchdog->sampled_at : 0;
    int64_t word = atomic_load_explicit(&watchdog->host_clock, memory_order_relaxed);
    int64_t total = word & 1 ? (word - 1) / 2 + now : word / 2;
    int64_t added = MAX(total - watchdog->host_time, 0);
    watchdog->host_time += added;
    return added;
}

static void add_timing(struct comm *comm, int64_t spent, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    struct comm_entry entry;
    uint64_t count = comm_call_log_count(comm);
    struct telemetry_timing timing = {.ended = now,
                                      .rank = telemetry_rank_tag(&watchdog->shown),
                                      .number = (uint32_t)count,
                                      .microseconds = (uint32_t)(spent / MICROSECOND),
                                      .is_message = !find_collective(comm, count, &entry)};
    telemetry_add_timing(&timing, &watchdog->latest_timing);
}

static void sample(struct comm *comm, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    struct telemetry_comm *shown = &watchdog->shown;
    uint32_t started = word_observe(&comm->exec->status->started);
    shown->running = started != word_observe(&comm->exec->status->finished);
    if (started != watchdog->shown_started)
        shown->since = now;
    shown->calls += started - watchdog->shown_started;
    watchdog->shown_started = started;
    int64_t spent = time_in_calls_since_sample(comm, now);
    /* A longer gap is time in which the whole process did not run. */
    if (spent && spent < TELEMETRY_PERIOD) {
        shown->busy += spent;
        if (shown->at)
            add_timing(comm, spent, now);
    }
    watchdog->sampled_at = now;
}

void comm_telemetry(struct comm *comm, int64_t now) {
    sample(comm, now);
    if (comm->state != COMM_TESTING && now - comm->watchdog->shown.at >= TELEMETRY_PERIOD)
        put(comm, now);
}

void comm_telemetry_end_locked(const struct comm *comm) {
    telemetry_end_comm(&comm->watchdog->shown);
}

void comm_publish_failure(struct comm *comm) {
    struct telemetry_comm *shown = &comm->watchdog->shown;
    base_format(shown->error, sizeof shown->error, "%s", comm->why);
    sample(comm, base_now());
    put(comm, base_now());
    telemetry_save_failure(comm->rank, comm->why);
}

void comm_span_begin(const struct comm_call *calls, uint32_t count, struct telemetry_span *span) {
    *span = (struct telemetry_span){
        .comm = comm_hash(calls->comm), .rank = calls->comm->rank, .calls = count};
    for (uint32_t i = 0; i < count; i++)
        span->bytes += calls[i].count * exec_type_size(calls[i].arithmetic.type);
    if (count > 1)
        base_format(span->name, sizeof span->name, "Group(%u calls)", count);
    else
        comm_signature_describe(comm_signature_of(calls), span->name, sizeof span->name);
    telemetry_span_begin(span);
}
