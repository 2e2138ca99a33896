/* An init job that fails on one rank must not leave the others waiting.
 *
 * A rank that has begun a split, a shrink or a grow either sees it through, or dies, or withdraws
 * by a tagged message that gives the cause. The others are blocked in the links or the rendezvous
 * by then, so the parent's watchdog reads that tagged message for them. */
#include "comm/private.h"

/* Guards every communicator's `init_jobs`. The links' lock may be taken before it, never after. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t cancel_tag(const struct comm_init_job *job) {
    return ~job->name;
}

/* It passes on the first failure as it stands, so that every rank names the same one. */
void comm_init_cancel(struct comm_init_job *job) {
    uint8_t bytes[COMM_OOB_TAGGED_MAX];
    struct writer tagged = writer_on(bytes, sizeof bytes);
    if (!job->begun || job->peers_told)
        return;
    job->peers_told = true;
    if (!job->cause[0]) {
        link_group_explain(job->parent->links, job->parent->rank, job->cause, sizeof job->cause);
        base_append(job->cause, sizeof job->cause, ", where it failed: %s", base_last_error());
    }
    put_text(&tagged, job->cause);
    comm_oob_tagged_send(job, cancel_tag(job), bytes, tagged.used);
}

/* The links notice a death by themselves, but a rendezvous cannot. */
static bool find_peer_failure(struct comm_init_job *job) {
    struct comm *parent = job->parent;
    uint8_t bytes[COMM_OOB_TAGGED_MAX];
    struct reader tagged = reader_on(bytes, sizeof bytes);
    for (uint32_t i = 0; i < job->partner_count && !job->cause[0]; i++) {
        uint32_t rank = job->partners[i];
        bool lost = job->has_id && link_group_has_lost(parent->links, rank);
        if (comm_oob_tagged_find(parent, cancel_tag(job), rank, bytes, sizeof bytes))
            get_text(&tagged, job->cause, sizeof job->cause);
        else if (lost)
            link_group_explain(parent->links, rank, job->cause, sizeof job->cause);
    }
    return job->cause[0];
}

void comm_init_jobs_poll(struct comm *parent) {
    if (!parent->init_jobs)
        return;
    pthread_mutex_lock(&lock);
    for (struct comm_init_job *job = parent->init_jobs; job; job = job->next_connecting) {
        /* Before it leaves the child, so that nobody hears of that without the cause. */
        if (find_peer_failure(job))
            comm_init_cancel(job);
        if (job->peers_told || (job->is_split ? parent : job->comm)->destroyed)
            job->cancelled = true;
    }
    pthread_mutex_unlock(&lock);
}

result comm_init_job_connect(struct comm_init_job *job, result (*connect)(struct comm_init_job *)) {
    struct comm *parent = job->parent;
    pthread_mutex_lock(&lock);
    job->next_connecting = parent->init_jobs;
    parent->init_jobs = job;
    pthread_mutex_unlock(&lock);

    result outcome = connect(job);

    pthread_mutex_lock(&lock);
    struct comm_init_job *_Atomic *at = &parent->init_jobs;
    while (*at != job)
        at = &(*at)->next_connecting;
    *at = job->next_connecting;
    pthread_mutex_unlock(&lock);
    if (outcome == OK || !find_peer_failure(job))
        return outcome;
    /* The links have said only that a rank left, or that this one gave up. */
    return FAIL(ERR_REMOTE, "rank %u: %s needs %s", parent->rank, job->function, job->cause);
}
