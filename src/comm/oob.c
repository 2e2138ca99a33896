/* Out-of-band messages between a communicator's ranks, and the inbox for those with a tag. */
#include "comm/private.h"

#include <stdlib.h>

/* Tagged messages that nobody has asked for yet. A rank is ahead of another by one group's splits.
 */
enum { TAGGED_FOR_EACH_RANK_MAX = 1024 };

struct tagged {
    struct comm_ticket ticket;
    enum comm_oob_tag tag;
    uint32_t from;
    uint8_t bytes[COMM_OOB_TAGGED_MAX];
};

struct comm_inbox {
    pthread_mutex_t lock; /* the links' lock may be taken before it, never after */
    struct tagged *messages;
    uint32_t count, capacity;
    struct comm_ticket *next_tickets; /* of each series that has begun here */
    uint32_t series_count, series_capacity;
    struct comm_init_job *listening;
    atomic_bool overflowed;
    atomic_bool destroyed[]; /* by rank */
};

struct comm_inbox *comm_inbox_make(uint32_t size) {
    struct comm_inbox *inbox = calloc(1, sizeof *inbox + size * sizeof(atomic_bool));
    if (inbox)
        pthread_mutex_init(&inbox->lock, NULL);
    return inbox;
}

void comm_inbox_free(struct comm_inbox *inbox) {
    if (!inbox)
        return;
    pthread_mutex_destroy(&inbox->lock);
    free(inbox->messages);
    free(inbox->next_tickets);
    free(inbox);
}

static bool is_same_ticket(struct comm_ticket a, struct comm_ticket b) {
    return a.series == b.series && a.number == b.number;
}

/* These three need the inbox's lock. */
static struct comm_ticket *find_series(const struct comm_inbox *inbox, uint64_t series) {
    for (uint32_t i = 0; i < inbox->series_count; i++)
        if (inbox->next_tickets[i].series == series)
            return &inbox->next_tickets[i];
    return NULL;
}

static bool has_ended(const struct comm_inbox *inbox, struct comm_ticket ticket) {
    for (const struct comm_init_job *job = inbox->listening; job; job = job->next_listening)
        if (is_same_ticket(job->ticket, ticket))
            return false;
    const struct comm_ticket *next = find_series(inbox, ticket.series);
    return next && ticket.number < next->number;
}

static void keep(struct comm_inbox *inbox, const struct tagged *tagged, uint32_t most) {
    if (inbox->count < most && RESERVE(inbox->messages, inbox->capacity, inbox->count + 1))
        inbox->messages[inbox->count++] = *tagged;
    else
        inbox->overflowed = true;
}

result comm_inbox_listen(struct comm_init_job *job, uint64_t series) {
    struct comm_inbox *inbox = job->parent->inbox;
    job->ticket = (struct comm_ticket){series, 0};
    base_lock(&inbox->lock);
    struct comm_ticket *next = find_series(inbox, series);
    if (!next && RESERVE(inbox->next_tickets, inbox->series_capacity, inbox->series_count + 1)) {
        next = &inbox->next_tickets[inbox->series_count++];
        *next = job->ticket;
    }
    if (next) {
        job->ticket.number = next->number++;
        job->next_listening = inbox->listening;
        inbox->listening = job;
    }
    base_unlock(&inbox->lock);
    return next ? OK : FAIL_MEMORY();
}

void comm_inbox_forget(struct comm_init_job *job) {
    struct comm_inbox *inbox = job->parent->inbox;
    base_lock(&inbox->lock);
    struct comm_init_job **at = &inbox->listening;
    while (*at && *at != job)
        at = &(*at)->next_listening;
    if (*at) {
        *at = job->next_listening;
        for (uint32_t i = inbox->count; i-- > 0;)
            if (is_same_ticket(inbox->messages[i].ticket, job->ticket))
                inbox->messages[i] = inbox->messages[--inbox->count];
    }
    base_unlock(&inbox->lock);
}

static void receive_tagged(struct comm *comm, uint32_t peer, struct reader *message) {
    struct comm_inbox *inbox = comm->inbox;
    struct tagged tagged = {.from = peer};
    tagged.ticket.series = get_u64(message);
    tagged.ticket.number = get_u64(message);
    tagged.tag = get_u8(message);
    get_bytes(message, tagged.bytes, MIN(message->left, sizeof tagged.bytes));
    base_lock(&inbox->lock);
    if (!has_ended(inbox, tagged.ticket))
        keep(inbox, &tagged, comm->size * TAGGED_FOR_EACH_RANK_MAX);
    base_unlock(&inbox->lock);
}

void comm_oob_receive(void *context, uint32_t peer, struct reader *message) {
    struct comm *comm = context;
    enum comm_oob_kind kind = get_u8(message);
    switch (kind) {
    case COMM_OOB_TAGGED:
        receive_tagged(comm, peer, message);
        break;
    case COMM_OOB_DESTROYED:
        comm->inbox->destroyed[peer] = true;
        break;
    case COMM_OOB_CALL_LOG:
        comm_call_log_receive(comm, peer, message);
        break;
    case COMM_OOB_MISMATCH:
    case COMM_OOB_BLAME:
        comm_receive_failure(comm, peer, kind, message);
        break;
    default:
        break;
    }
}

void comm_oob_broadcast_locked(struct comm *comm, const struct writer *message) {
    for (uint32_t peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank)
            link_group_send_oob_locked(comm->links, peer, message);
}

bool comm_peer_has_destroyed(const struct comm *comm, uint32_t peer) {
    return comm->inbox->destroyed[peer];
}

bool comm_peer_is_gone_locked(struct comm *comm, uint32_t peer) {
    /* A peer that aborted at the very end of its init has sent no COMM_OOB_DESTROYED. */
    return comm_peer_has_destroyed(comm, peer) ||
           link_group_is_freed_by_locked(comm->links, peer) ||
           link_group_has_lost_locked(comm->links, peer);
}

void comm_oob_tagged_send_locked(struct comm_init_job *job, enum comm_oob_tag tag,
                                 const void *bytes, size_t size) {
    uint8_t storage[32 + COMM_OOB_TAGGED_MAX];
    struct writer message = writer_on(storage, sizeof storage);
    put_u8(&message, COMM_OOB_TAGGED);
    put_u64(&message, job->ticket.series);
    put_u64(&message, job->ticket.number);
    put_u8(&message, (uint8_t)tag);
    put_bytes(&message, bytes, size);
    for (uint32_t i = 0; i < job->partner_count; i++)
        if (job->partners[i] != job->parent->rank)
            link_group_send_oob_locked(job->parent->links, job->partners[i], &message);
}

void comm_oob_tagged_send(struct comm_init_job *job, enum comm_oob_tag tag, const void *bytes,
                          size_t size) {
    link_lock();
    comm_oob_tagged_send_locked(job, tag, bytes, size);
    link_unlock();
}

bool comm_oob_tagged_find(const struct comm_init_job *job, enum comm_oob_tag tag, uint32_t from,
                          void *bytes, size_t size) {
    struct comm_inbox *inbox = job->parent->inbox;
    bool found = false;
    base_lock(&inbox->lock);
    for (uint32_t i = 0; i < inbox->count && !found; i++) {
        struct tagged *tagged = &inbox->messages[i];
        found = is_same_ticket(tagged->ticket, job->ticket) && tagged->tag == tag &&
                tagged->from == from;
        if (found && bytes) {
            memcpy(bytes, tagged->bytes, size);
            *tagged = inbox->messages[--inbox->count];
        }
    }
    base_unlock(&inbox->lock);
    return found;
}

/* It also waits until the partner has left, as the reason comes after COMM_OOB_DESTROYED. */
static bool has_left_without_sending(struct comm_init_job *job, uint32_t rank) {
    link_lock();
    if (!comm_oob_tagged_find(job, COMM_TAG_BEGUN, rank, NULL, 0))
        link_group_await_locked(job->parent->links, rank);
    bool left = rank != job->parent->rank && comm_peer_is_gone_locked(job->parent, rank) &&
                link_group_has_left_locked(job->parent->links, rank);
    link_unlock();
    /* In this order: a rank may have written before it went. */
    return left && !comm_oob_tagged_find(job, COMM_TAG_BEGUN, rank, NULL, 0);
}

/* Looks at all partners from `from` on, so that a late rank does not hide a lost one. */
static result check_partners_remain(struct comm_init_job *job, uint32_t from) {
    char peer[BASE_MESSAGE_MAX / 2];
    for (uint32_t i = 0; i < job->partner_count; i++) {
        if (job->partners[i] < from || !has_left_without_sending(job, job->partners[i]))
            continue;
        link_group_explain(job->parent->links, job->partners[i], peer, sizeof peer);
        return FAIL(ERR_REMOTE, "rank %u: %s needs %s", job->parent->rank, job->function, peer);
    }
    return OK;
}

result comm_oob_tagged_take(struct comm_init_job *job, uint32_t from, void *bytes, size_t size) {
    struct comm *comm = job->parent;
    char peer[BASE_MESSAGE_MAX / 2];
    int64_t patience = setting_number(SETTING_PATIENCE) * SECOND;
    int64_t warn_at = base_now() + patience;
    for (int64_t nap = 10 * MICROSECOND;; nap = MIN(nap + nap / 4, MILLISECOND)) {
        if (comm_oob_tagged_find(job, COMM_TAG_BEGUN, from, bytes, size))
            return OK;
        if (comm->inbox->overflowed)
            return FAIL(ERR_USAGE,
                        "out of memory, or the other ranks are more than %d splits ahead",
                        TAGGED_FOR_EACH_RANK_MAX);
        if (comm_is_destroyed(comm) || (job->comm && comm_is_destroyed(job->comm)))
            return FAIL(ERR_USAGE, "rank %u: the communicator was aborted during %s", comm->rank,
                        job->function);
        if (nap == MILLISECOND)
            TRY(check_partners_remain(job, from));
        if (base_now() > warn_at) {
            warn_at += patience;
            link_group_explain(comm->links, from, peer, sizeof peer);
            base_warn("rank %u is still waiting in %s for %s", comm->rank, job->function, peer);
        }
        base_sleep(nap);
    }
}
