/* An init job that fails on one rank must not leave the others waiting.
 *
 * A rank that has begun a split, a shrink or a grow finishes it, dies, or sends its partners a
 * cancel message with the cause. The partners are blocked in the links or the rendezvous by then,
 * so the parent's watchdog reads that message for them. */
#include "comm/private.h"

/* Guards every communicator's `init_jobs`. The links' lock may be taken before it, never after. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* With the links' lock. */
static void tell_partners(struct comm_init_job *job) {
    uint8_t bytes[COMM_OOB_TAGGED_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    if (job->peers_told)
        return;
    job->peers_told = true;
    put_text(&message, job->first_failure);
    comm_oob_tagged_send_locked(job, COMM_TAG_CANCELLED, bytes, message.used);
}

void comm_init_cancel(struct comm_init_job *job, const char *cause) {
    char *text = job->first_failure;
    if (!job->begun)
        return;
    link_lock();
    /* A partner's failure is passed on unchanged, so that every rank names the same one. */
    if (!text[0]) {
        link_group_explain_locked(job->parent->links, job->parent->rank, text,
                                  sizeof job->first_failure);
        base_append(text, sizeof job->first_failure, ", where it failed: %s", cause);
    }
    tell_partners(job);
    link_unlock();
}

/* With the links' lock. The links notice a death by themselves, but a rendezvous cannot. */
static bool find_peer_failure(struct comm_init_job *job) {
    struct comm *parent = job->parent;
    uint8_t bytes[COMM_OOB_TAGGED_MAX] = {0};
    struct reader message = reader_on(bytes, sizeof bytes);
    for (uint32_t i = 0; i < job->partner_count && !job->first_failure[0]; i++) {
        uint32_t rank = job->partners[i];
        bool lost = job->has_id && link_group_has_lost_locked(parent->links, rank);
        if (comm_oob_tagged_find(job, COMM_TAG_CANCELLED, rank, bytes, sizeof bytes))
            get_text(&message, job->first_failure, sizeof job->first_failure);
        else if (lost)
            link_group_explain_locked(parent->links, rank, job->first_failure,
                                      sizeof job->first_failure);
    }
    return job->first_failure[0];
}

void comm_init_jobs_poll(struct comm *parent) {
    if (!parent->init_jobs)
        return;
    base_lock(&lock);
    for (struct comm_init_job *job = parent->init_jobs; job; job = job->next_connecting) {
        /* Before it leaves the child, so that nobody hears of that without the cause. */
        if (find_peer_failure(job))
            tell_partners(job);
        if (job->peers_told || comm_is_destroyed(job->is_split ? parent : job->comm))
            job->cancelled = true;
    }
    base_unlock(&lock);
}

result comm_init_job_connect(struct comm_init_job *job, result (*connect)(struct comm_init_job *)) {
    struct comm *parent = job->parent;
    base_lock(&lock);
    job->next_connecting = parent->init_jobs;
    parent->init_jobs = job;
    base_unlock(&lock);
    link_group_wake(parent->links);

    result outcome = connect(job);

    base_lock(&lock);
    struct comm_init_job *_Atomic *at = &parent->init_jobs;
    while (*at != job)
        at = &(*at)->next_connecting;
    *at = job->next_connecting;
    base_unlock(&lock);
    if (outcome == OK)
        return OK;
    link_lock();
    bool peer_failed = find_peer_failure(job);
    link_unlock();
    if (!peer_failed)
        return outcome;
    /* The links have said only that a rank left, or that this one gave up. */
    return FAIL(ERR_REMOTE, "rank %u: %s needs %s", parent->rank, job->function,
                job->first_failure);
}
