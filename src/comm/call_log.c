/* Catching ranks whose collectives differ, whether or not any slot passes between them.
 *
 * Ranks send each other the latest entries of their call logs. An entry's digest covers all before
 * it, so one entry shows that there is a difference; the two ranks then send each other earlier and
 * earlier entries, until one of them holds the first. */
#include "comm/watchdog.h"

#include <inttypes.h>

enum { WINDOW = 16 }; /* entries in a report */
#define SEARCH_TIME SECOND
#define AUDIT_TIME SECOND

uint64_t comm_call_log_count(const struct comm *comm) {
    return exec_load_relaxed(&comm->exec->status->collectives);
}

bool comm_call_log_read(const struct comm *comm, uint64_t number, struct comm_entry *entry) {
    const struct exec_entry *kept = &comm->exec->status->call_log[number % EXEC_CALL_LOG_LENGTH];
    uint64_t checksum = exec_load_relaxed(&kept->checksum);
    *entry = (struct comm_entry){.number = number,
                                 .digest = exec_load_relaxed(&kept->digest),
                                 .signature = {{exec_load_relaxed(&kept->signature.words[0]),
                                                exec_load_relaxed(&kept->signature.words[1])}},
                                 .program = (uint32_t)checksum};
    return checksum == exec_entry_checksum(number, entry->signature, entry->digest, entry->program);
}

/* The entries before `end`. Either of the two rounds may be 0. */
static void send_report(struct comm *comm, uint32_t peer, uint64_t end, uint32_t asked,
                        uint32_t answered) {
    uint8_t bytes[32 + WINDOW * 32];
    struct writer message = writer_on(bytes, sizeof bytes);
    struct comm_entry entry;
    put_u8(&message, COMM_OOB_CALL_LOG);
    put_u32(&message, asked);
    put_u32(&message, answered);
    put_u64(&message, comm_call_log_count(comm));
    for (uint64_t number = end - MIN(end, WINDOW); number < end; number++) {
        if (!comm_call_log_read(comm, number, &entry))
            continue;
        put_u64(&message, number);
        put_u64(&message, entry.digest);
        put_bytes(&message, &entry.signature, sizeof entry.signature);
    }
    link_group_send_oob_locked(comm->links, peer, &message);
}

void comm_call_log_report(struct comm *comm, uint32_t peer, uint32_t round) {
    send_report(comm, peer, comm_call_log_count(comm), round, 0);
}

void comm_call_log_ask_all(struct comm *comm) {
    comm->watchdog->round++;
    for (uint32_t peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank)
            comm_call_log_report(comm, peer, comm->watchdog->round);
}

void comm_call_log_close(struct comm *comm) {
    link_lock();
    for (uint32_t peer = 0; peer < comm->size && comm_call_log_count(comm); peer++)
        if (peer != comm->rank)
            comm_call_log_report(comm, peer, 0);
    link_unlock();
}

void comm_mismatch_record(struct comm *comm, const char *text, bool final) {
    struct comm_watchdog *watchdog = comm->watchdog;
    if (watchdog->mismatch[0] && !(final && watchdog->mismatch_at))
        return;
    base_format(watchdog->mismatch, sizeof watchdog->mismatch, "%s", text);
    watchdog->mismatch_at = final ? 0 : base_now() + SEARCH_TIME;
}

void comm_mismatch_describe(const struct comm *comm, uint32_t peer, struct link_signature own,
                            struct link_signature other, char *text, size_t size) {
    char calls[2][BASE_TEXT_MAX / 2];
    comm_signature_describe(own, calls[peer < comm->rank], sizeof calls[0]);
    comm_signature_describe(other, calls[peer > comm->rank], sizeof calls[0]);
    base_append(text, size, ": rank %u is in %s, and rank %u is in %s", MIN(comm->rank, peer),
                calls[0], MAX(comm->rank, peer), calls[1]);
}

/* `agreed` says that the entry before was the same on both ranks. */
static void search_first_difference(struct comm *comm, uint32_t peer, const struct comm_entry *own,
                                    const struct comm_entry *other, bool agreed) {
    char text[BASE_MESSAGE_MAX / 2];
    struct comm_entry earlier;
    if (!exec_signatures_match(own->signature, other->signature)) {
        base_format(text, sizeof text, "the ranks' calls differ at collective %" PRIu64,
                    own->number + 1);
        comm_mismatch_describe(comm, peer, own->signature, other->signature, text, sizeof text);
    } else {
        base_format(text, sizeof text,
                    "the ranks' calls differ: ranks %u and %u did not make the same collectives "
                    "before number %" PRIu64 ", and no longer have the record of which",
                    MIN(comm->rank, peer), MAX(comm->rank, peer), own->number + 1);
    }
    bool searches = !agreed && own->number && comm_call_log_read(comm, own->number - 1, &earlier) &&
                    !comm_peer_is_gone_locked(comm, peer);
    comm_mismatch_record(comm, text, !searches);
    if (searches)
        send_report(comm, peer, own->number + 1, 0, 0);
}

void comm_call_log_receive(struct comm *comm, uint32_t rank, struct reader *message) {
    struct comm_peer *peer = &comm->watchdog->peers[rank];
    uint32_t asked = get_u32(message);
    uint32_t answered = get_u32(message);
    peer->count = get_u64(message);
    if (answered)
        peer->round = answered;
    for (bool agreed = false; message->left;) {
        struct comm_entry own;
        struct comm_entry other = {.number = get_u64(message)};
        other.digest = get_u64(message);
        get_bytes(message, &other.signature, sizeof other.signature);
        if (message->failed)
            return;
        if (!comm_call_log_read(comm, other.number, &own)) {
            peer->latest = other;
            peer->has_entry = true;
        } else if (own.digest == other.digest) {
            agreed = true;
        } else {
            search_first_difference(comm, rank, &own, &other, agreed);
            break;
        }
    }
    if (asked)
        send_report(comm, rank, comm_call_log_count(comm), 0, asked);
}

void comm_call_log_catch_up(struct comm *comm) {
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        struct comm_peer *peer = &comm->watchdog->peers[rank];
        struct comm_entry own;
        if (!peer->has_entry || !comm_call_log_read(comm, peer->latest.number, &own))
            continue;
        peer->has_entry = false;
        if (own.digest != peer->latest.digest)
            search_first_difference(comm, rank, &own, &peer->latest, false);
    }
}

/* A rank that has left has sent its call log before. */
static bool have_all_answered(const struct comm *comm) {
    for (uint32_t rank = 0; rank < comm->size; rank++)
        if (rank != comm->rank && comm->watchdog->peers[rank].round != comm->watchdog->round &&
            !word_observe(&exec_gone(comm->exec->status)[rank]))
            return false;
    return true;
}

void comm_call_log_poll_audit(struct comm *comm, int64_t now) {
    struct comm_watchdog *watchdog = comm->watchdog;
    if (!watchdog->audit_ends) {
        watchdog->audit_ends = now + AUDIT_TIME;
        comm_call_log_catch_up(comm);
        comm_call_log_ask_all(comm);
    }
    if (watchdog->mismatch[0] || (now < watchdog->audit_ends && !have_all_answered(comm)))
        return;
    watchdog->audit_ends = 0;
    watchdog->audit_wanted = false;
}

/* Only in a call with a root can a rank finish without having checked anybody's slot. If the ranks
 * then ended the communicator before their next gossip, none would ever hear of the difference. */
result comm_call_log_audit(struct comm *comm) {
    comm->watchdog->audit_wanted = comm->has_rooted_calls && comm->size > 1;
    comm->has_rooted_calls = false;
    link_group_wake(comm->links);
    while (comm->watchdog->audit_wanted && comm->error == OK && !comm_is_stopped(comm))
        if (!link_drive())
            base_sleep(50 * MICROSECOND);
    return comm->error;
}
