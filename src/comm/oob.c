/* Out-of-band messages between a communicator's ranks, and the inbox for those with a tag. */
#include "comm/private.h"

#include <stdlib.h>

/* Tagged messages that nobody has asked for yet. A rank is ahead of another by one group's splits.
 */
enum { TAGGED_FOR_EACH_RANK_MAX = 1024 };

/* A group's shrinks begin one after another, so a partner's other one may be about to. */
#define DIFFERENCE_AFTER SECOND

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

/* From here to comm_inbox_listen, all need the inbox's lock. */
static struct comm_ticket *find_series(const struct comm_inbox *inbox, uint64_t series) {
    for (uint32_t i = 0; i < inbox->series_count; i++)
        if (inbox->next_tickets[i].series == series)
            return &inbox->next_tickets[i];
    return NULL;
}

/* NULL if memory is lacking. */
static struct comm_ticket *find_or_add_series(struct comm_inbox *inbox, uint64_t series) {
    struct comm_ticket *next = find_series(inbox, series);
    if (next || !RESERVE(inbox->next_tickets, inbox->series_capacity, inbox->series_count + 1))
        return next;
    inbox->next_tickets[inbox->series_count] = (struct comm_ticket){series, 0};
    return &inbox->next_tickets[inbox->series_count++];
}

static struct comm_init_job *find_listener(const struct comm_inbox *inbox,
                                           struct comm_ticket ticket) {
    struct comm_init_job *job = inbox->listening;
    while (job && !is_same_ticket(job->ticket, ticket))
        job = job->next_listening;
    return job;
}

static struct tagged *find_message(const struct comm_inbox *inbox, struct comm_ticket ticket,
                                   enum comm_oob_tag tag, uint32_t from) {
    for (uint32_t i = 0; i < inbox->count; i++) {
        struct tagged *tagged = &inbox->messages[i];
        if (is_same_ticket(tagged->ticket, ticket) && tagged->tag == tag && tagged->from == from)
            return tagged;
    }
    return NULL;
}

static void drop_messages(struct comm_inbox *inbox, struct comm_ticket ticket) {
    for (uint32_t i = inbox->count; i-- > 0;)
        if (is_same_ticket(inbox->messages[i].ticket, ticket))
            inbox->messages[i] = inbox->messages[--inbox->count];
}

static bool has_ended(const struct comm_inbox *inbox, struct comm_ticket ticket) {
    if (find_listener(inbox, ticket))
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
    struct comm_ticket *next = find_or_add_series(inbox, series);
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
        drop_messages(inbox, job->ticket);
    }
    base_unlock(&inbox->lock);
}

static void put_ticket(struct writer *message, struct comm_ticket ticket) {
    put_u64(message, ticket.series);
    put_u64(message, ticket.number);
}

static struct comm_ticket get_ticket(struct reader *message) {
    uint64_t series = get_u64(message);
    return (struct comm_ticket){series, get_u64(message)};
}

/* Every rank uses up both tickets, whichever it had, so that all agree on those of a retry. */
static void receive_difference(struct comm *comm, uint32_t peer, struct reader *message) {
    struct comm_inbox *inbox = comm->inbox;
    struct comm_ticket tickets[2];
    char text[COMM_NOTICE_MAX];
    tickets[0] = get_ticket(message);
    tickets[1] = get_ticket(message);
    get_text(message, text, sizeof text);
    if (message->failed)
        return;
    if (peer != comm->rank)
        comm_notice_keep_locked(comm, peer, text);
    base_lock(&inbox->lock);
    for (size_t i = 0; i < COUNT_OF(tickets); i++) {
        struct comm_init_job *job = find_listener(inbox, tickets[i]);
        struct comm_ticket *next = find_or_add_series(inbox, tickets[i].series);
        if (next)
            next->number = MAX(next->number, tickets[i].number + 1);
        else
            inbox->overflowed = true;
        if (job)
            base_format(job->difference, sizeof job->difference, "%s", text);
        else
            drop_messages(inbox, tickets[i]);
    }
    base_unlock(&inbox->lock);
}

static void receive_tagged(struct comm *comm, uint32_t peer, struct reader *message) {
    struct comm_inbox *inbox = comm->inbox;
    struct tagged tagged = {.from = peer};
    tagged.ticket = get_ticket(message);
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
    case COMM_OOB_NOTICE:
        comm_notice_receive(comm, peer, message);
        break;
    case COMM_OOB_SHRINKS_DIFFER:
        receive_difference(comm, peer, message);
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
    put_ticket(&message, job->ticket);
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
    base_lock(&inbox->lock);
    struct tagged *tagged = find_message(inbox, job->ticket, tag, from);
    if (tagged && bytes) {
        memcpy(bytes, tagged->bytes, size);
        *tagged = inbox->messages[--inbox->count];
    }
    base_unlock(&inbox->lock);
    return tagged;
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

static void explain(struct comm *comm, uint32_t rank, char *text, size_t size) {
    link_lock();
    link_group_explain_locked(comm->links, rank, text, size);
    comm_notice_append_locked(comm, rank, text, size);
    link_unlock();
}

/* Looks at all partners from `from` on, so that a late rank does not hide a lost one. */
static result check_partners_remain(struct comm_init_job *job, uint32_t from) {
    char peer[BASE_MESSAGE_MAX / 2];
    for (uint32_t i = 0; i < job->partner_count; i++) {
        if (job->partners[i] < from || !has_left_without_sending(job, job->partners[i]))
            continue;
        explain(job->parent, job->partners[i], peer, sizeof peer);
        return FAIL(ERR_REMOTE, "rank %u: %s needs %s", job->parent->rank, job->function, peer);
    }
    return OK;
}

static bool is_shrink(struct comm_ticket ticket) {
    return ticket.series != COMM_SPLITS && ticket.series != COMM_GROWS;
}

/* Finds a partner that waits for this rank in another shrink, while this rank waits for it. */
static bool find_rival(const struct comm_init_job *job, uint32_t from, struct tagged *rival) {
    struct comm_inbox *inbox = job->parent->inbox;
    bool awaited[BOOTSTRAP_RANKS_MAX] = {false};
    bool found = false;
    for (uint32_t i = 0; i < job->partner_count; i++)
        awaited[job->partners[i]] = job->partners[i] >= from;
    base_lock(&inbox->lock);
    for (uint32_t i = 0; i < inbox->count && !found; i++) {
        const struct tagged *other = &inbox->messages[i];
        found = other->ticket.series != job->ticket.series && is_shrink(other->ticket) &&
                awaited[other->from] && !find_listener(inbox, other->ticket) &&
                !find_message(inbox, other->ticket, COMM_TAG_CANCELLED, other->from) &&
                !find_message(inbox, job->ticket, COMM_TAG_BEGUN, other->from);
        if (found)
            *rival = *other;
    }
    base_unlock(&inbox->lock);
    return found;
}

static void announce_difference(struct comm_init_job *job, const struct tagged *rival) {
    struct comm *comm = job->parent;
    char text[COMM_NOTICE_MAX];
    uint8_t bytes[64 + sizeof text];
    struct writer message = writer_on(bytes, sizeof bytes);
    base_format(text, sizeof text,
                "the ranks' shrinks differ: rank %u excludes {%s}, and rank %u excludes {%.*s}",
                comm->rank, job->left_out, rival->from, (int)sizeof job->left_out,
                (const char *)rival->bytes);
    put_u8(&message, COMM_OOB_SHRINKS_DIFFER);
    put_ticket(&message, job->ticket);
    put_ticket(&message, rival->ticket);
    put_text(&message, text);
    struct reader own = reader_on(bytes, message.used);
    link_lock();
    comm_oob_broadcast_locked(comm, &message);
    comm_oob_receive(comm, comm->rank, &own);
    link_unlock();
    comm->notice_hash = comm_hash_bytes(text, strlen(text));
}

/* `calm_at` is when the job last had no rival. */
static result check_shrinks_agree(struct comm_init_job *job, uint32_t from, int64_t *calm_at) {
    struct tagged rival;
    char text[sizeof job->difference];
    if (!is_shrink(job->ticket) || !find_rival(job, from, &rival))
        *calm_at = base_now();
    else if (base_now() - *calm_at > DIFFERENCE_AFTER)
        announce_difference(job, &rival);
    base_lock(&job->parent->inbox->lock);
    memcpy(text, job->difference, sizeof text);
    base_unlock(&job->parent->inbox->lock);
    return text[0] ? FAIL(ERR_USAGE, "%s: %s", job->function, text) : OK;
}

result comm_oob_tagged_take(struct comm_init_job *job, uint32_t from, void *bytes, size_t size) {
    struct comm *comm = job->parent;
    char peer[BASE_MESSAGE_MAX / 2];
    int64_t patience = setting_number(SETTING_PATIENCE) * SECOND;
    int64_t began = base_now();
    int64_t calm_at = began;
    int64_t warn_at = began + patience;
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
        if (nap == MILLISECOND) {
            TRY(check_shrinks_agree(job, from, &calm_at));
            TRY(check_partners_remain(job, from));
        }
        if (base_now() - began > COMM_STALL)
            comm_notices_pass_on(job, from);
        if (base_now() > warn_at) {
            warn_at += patience;
            explain(comm, from, peer, sizeof peer);
            base_warn("rank %u is still waiting in %s for %s", comm->rank, job->function, peer);
        }
        base_sleep(nap);
    }
}
