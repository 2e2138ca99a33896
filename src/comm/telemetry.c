/* What a communicator shows to `braid top`, and to a trace. */
#include "comm/watchdog.h"

/* By then the executor has recorded which peers the running call waits for. */
#define SETTLED SECOND

static void describe_call(const struct comm *comm, struct telemetry_comm *shown) {
    struct comm_entry entry;
    shown->is_message = !shown->collectives ||
                        !comm_call_log_read(comm, shown->collectives - 1, &entry) ||
                        entry.program != comm->watchdog->shown_started;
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

static void sample(struct comm *comm, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    struct telemetry_comm *shown = &watchdog->shown;
    uint32_t started = word_observe(&comm->exec->status->started);
    shown->running = started != word_observe(&comm->exec->status->finished);
    /* A longer gap is time in which the whole process did not run. */
    if (shown->running && now - watchdog->sampled_at < TELEMETRY_PERIOD)
        shown->busy += now - watchdog->sampled_at;
    if (started != watchdog->shown_started)
        shown->since = now;
    shown->calls += started - watchdog->shown_started;
    watchdog->shown_started = started;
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
