#include "transport/tcp/pool.h"

#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>

#include "transport/tcp/cipher_pool.h"

/* Waking a thread takes longer than a small call does, so it stays up from one layer's to the next.
 */
#define SPIN_AFTER_PUT (2 * MILLISECOND)
/* A worker that has not been seen for this long is away. Small messages take it less. */
#define AWAY (25 * MICROSECOND)
/* Every slot needs the owner, so another stands in for it much sooner. */
#define OWNER_AWAY (4 * MICROSECOND)
#define SEEN_EVERY MICROSECOND
#define LOOK_EVERY (50 * MICROSECOND)

enum {
    WORKERS_MAX = 17,
    JOBS_EACH_MAX = 256,
    LOOKS_AT_ONCE = 32,
    LONG_SEND = 32 << 10, /* bytes that take longer than the waking of a thread */
};

/* Never freed, so that a worker may look at one that is being removed. */
struct tcp_job {
    _Alignas(64) atomic_bool open, held;
    atomic_bool due, behind; /* it has more to send; it holds arrivals that it could not pass on */
    atomic_int fd;
    atomic_bool is_owners;
    bool taken;
    const struct tcp_duties *duties;
    void *context;
};

struct worker {
    _Alignas(64) _Atomic int64_t seen_at;
    atomic_bool asleep, stopping;
    atomic_uint job_count;
    _Atomic int64_t stuck; /* bytes that its sockets would not take when it fell asleep */
    _Alignas(64) _Atomic int64_t unsent; /* bytes, in all its jobs; only a hint */
    pthread_t thread;
    sem_t wakeup;
    struct tcp_job jobs[JOBS_EACH_MAX];
};

static struct pool {
    atomic_uint count;
    struct worker *workers[WORKERS_MAX];
    void (*turn)(void);
    _Alignas(64) _Atomic int64_t look_at;
} pool;
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;

#define LOAD_RELAXED(word) atomic_load_explicit(&(word), memory_order_relaxed)
#define STORE_RELAXED(word, value) atomic_store_explicit(&(word), value, memory_order_relaxed)

static void wake(struct worker *worker) {
    if (LOAD_RELAXED(worker->asleep) && atomic_exchange(&worker->asleep, false))
        sem_post(&worker->wakeup);
}

static bool sleeps_through_a_long_send(const struct worker *worker) {
    return LOAD_RELAXED(worker->asleep) &&
           LOAD_RELAXED(worker->unsent) - LOAD_RELAXED(worker->stuck) >= LONG_SEND;
}

static bool is_done_in_turn(const struct tcp_job *job) {
    bool alone = LOAD_RELAXED(job->is_owners) && LOAD_RELAXED(job->fd) < 0;
    for (uint32_t i = 1; alone && i < pool.count; i++)
        alone = LOAD_RELAXED(pool.workers[i]->asleep);
    return alone;
}

static bool attempt(struct tcp_job *job, bool sends) {
    if (!LOAD_RELAXED(job->open) || LOAD_RELAXED(job->held) || atomic_exchange(&job->held, true))
        return false;
    bool moved = false;
    bool finished = true;
    if (job->open && !sends) {
        moved = job->duties->receive(job->context, &finished);
        STORE_RELAXED(job->behind, !finished);
    } else if (job->open && atomic_exchange(&job->due, false)) {
        moved = job->duties->send(job->context, &finished);
        if (!finished)
            job->due = true;
    }
    atomic_store_explicit(&job->held, false, memory_order_release);
    return moved;
}

static bool do_jobs(struct worker *worker, bool sends) {
    bool moved = false;
    for (uint32_t i = 0, count = worker->job_count; i < count; i++) {
        struct tcp_job *job = &worker->jobs[i];
        bool listens = LOAD_RELAXED(worker->asleep)
                           ? LOAD_RELAXED(job->fd) < 0 || LOAD_RELAXED(job->behind)
                           : !is_done_in_turn(job);
        if (sends ? LOAD_RELAXED(job->due) : listens)
            moved |= attempt(job, sends);
    }
    return moved;
}

struct looks {
    nfds_t count;
    struct pollfd fds[LOOKS_AT_ONCE];
    struct tcp_job *jobs[LOOKS_AT_ONCE];
    uint8_t workers[LOOKS_AT_ONCE];
};

/* A descriptor may have been closed meanwhile, but what it shows is only a hint. */
static uint32_t take_looks(struct looks *looks) {
    uint32_t moved = 0;
    /* poll fails if `ulimit -n` has been lowered far enough, and then all are tried. */
    int ready = looks->count ? poll(looks->fds, looks->count, 0) : 0;
    for (nfds_t i = 0; ready && i < looks->count; i++)
        if ((ready < 0 || looks->fds[i].revents) && attempt(looks->jobs[i], false))
            moved |= 1U << looks->workers[i];
    looks->count = 0;
    return moved;
}

static uint32_t look_for_sleepers(uint32_t count) {
    struct looks looks = {0};
    uint32_t moved = 0;
    for (uint32_t number = 0; number < count; number++) {
        struct worker *worker = pool.workers[number];
        for (uint32_t i = 0; LOAD_RELAXED(worker->asleep) && i < worker->job_count; i++) {
            struct tcp_job *job = &worker->jobs[i];
            if (!LOAD_RELAXED(job->open) || LOAD_RELAXED(job->fd) < 0)
                continue;
            looks.fds[looks.count] = (struct pollfd){.fd = LOAD_RELAXED(job->fd), .events = POLLIN};
            looks.jobs[looks.count] = job;
            looks.workers[looks.count++] = (uint8_t)number;
            if (looks.count == LOOKS_AT_ONCE)
                moved |= take_looks(&looks);
        }
    }
    return moved | take_looks(&looks);
}

/* Has a bit for each worker that is away. */
static uint32_t find_absent(uint32_t count, int64_t now) {
    uint32_t absent = 0;
    for (uint32_t i = 0; i < count; i++)
        absent |= (uint32_t)(now - LOAD_RELAXED(pool.workers[i]->seen_at) > AWAY) << i;
    return absent;
}

/* Does a worker's own jobs, and then those of the absent. Has a bit for each whose puts moved. */
static uint32_t work(uint32_t number, bool sends, int64_t now) {
    uint32_t count = pool.count;
    if (number >= count)
        return 0;
    struct worker *self = pool.workers[number];
    if (now - LOAD_RELAXED(self->seen_at) >= SEEN_EVERY)
        STORE_RELAXED(self->seen_at, now);
    for (uint32_t i = 0; sends && i < count; i++)
        if (sleeps_through_a_long_send(pool.workers[i]))
            wake(pool.workers[i]);

    uint32_t moved = (uint32_t)do_jobs(self, sends) << number;
    uint32_t absent = find_absent(count, now);
    for (uint32_t i = 0; i < count; i++)
        if (absent >> i & 1 && do_jobs(pool.workers[i], sends))
            moved |= 1U << i;
    if (!sends && now >= LOAD_RELAXED(pool.look_at)) {
        STORE_RELAXED(pool.look_at, now + LOOK_EVERY);
        moved |= look_for_sleepers(count);
    }
    /* Only now, since waking one takes as long as sending a small message. */
    for (uint32_t i = 0; i < count; i++)
        if (moved >> i & 1)
            wake(pool.workers[i]);
    return moved;
}

bool transport_progress_receives(int64_t now) {
    return work(0, false, now);
}

bool transport_progress_sends(int64_t now) {
    return work(0, true, now);
}

static void *run(void *argument) {
    uint32_t number = (uint32_t)(uintptr_t)argument;
    struct worker *self = pool.workers[number];
    struct base_spinner spinner = {0};
    base_prefer_fast_cores();
    for (int64_t moved_at = 0; !self->stopping;) {
        int64_t now = base_now();
        uint32_t moved = work(number, false, now);
        now = base_now();
        if (pool.turn && now - LOAD_RELAXED(pool.workers[0]->seen_at) > OWNER_AWAY)
            pool.turn();
        moved |= work(number, true, now);
        if (moved >> number & 1) {
            moved_at = base_now();
        } else if (now - moved_at < SPIN_AFTER_PUT) {
            base_spin(&spinner, base_now(), now - moved_at);
        } else {
            STORE_RELAXED(self->stuck, LOAD_RELAXED(self->unsent));
            self->asleep = true;
            (void)sem_wait(&self->wakeup);
            self->asleep = false;
            moved_at = base_now();
        }
    }
    return NULL;
}

static bool add_worker(void) {
    uint32_t number = pool.count;
    struct worker *worker = aligned_alloc(_Alignof(struct worker), sizeof *worker);
    if (!worker)
        return false;
    pool.workers[number] = memset(worker, 0, sizeof *worker);
    sem_init(&worker->wakeup, 0, 0);
    void *argument = (void *)(uintptr_t)number; /* NOLINT(performance-no-int-to-ptr): no address */
    if (number && base_thread_start("braid-tcp", run, argument, &worker->thread) != OK) {
        free(worker);
        return false;
    }
    pool.count++;
    return true;
}

static struct tcp_job *take_job(uint32_t number) {
    while (pool.count <= number)
        if (!add_worker())
            return NULL;
    struct worker *worker = pool.workers[number];
    uint32_t i = 0;
    while (i < JOBS_EACH_MAX && worker->jobs[i].taken)
        i++;
    if (i == JOBS_EACH_MAX)
        return NULL;
    worker->job_count = MAX(worker->job_count, i + 1);
    worker->jobs[i].taken = true;
    return &worker->jobs[i];
}

struct tcp_job *tcp_pool_add(uint32_t worker, int fd, const struct tcp_duties *duties,
                             void *context, _Atomic int64_t **unsent) {
    pthread_mutex_lock(&pool_lock);
    struct tcp_job *job = take_job(worker % WORKERS_MAX);
    pthread_mutex_unlock(&pool_lock);
    if (!job)
        return NULL;
    *unsent = &pool.workers[worker % WORKERS_MAX]->unsent;
    STORE_RELAXED(job->fd, fd);
    STORE_RELAXED(job->is_owners, worker % WORKERS_MAX == 0);
    job->duties = duties;
    job->context = context;
    job->open = true;
    return job;
}

void tcp_pool_ask_to_send(struct tcp_job *job) {
    job->due = true;
}

bool tcp_pool_do_if_alone(struct tcp_job *job, bool sends) {
    return is_done_in_turn(job) && (!sends || LOAD_RELAXED(pool.workers[0]->unsent) < LONG_SEND) &&
           attempt(job, sends);
}

void tcp_pool_remove(struct tcp_job *job) {
    job->open = false;
    while (atomic_exchange(&job->held, true))
        sched_yield();
    job->held = false;
    pthread_mutex_lock(&pool_lock);
    job->taken = false;
    pthread_mutex_unlock(&pool_lock);
}

void transport_start(void (*turn)(void)) {
    pool.turn = turn;
}

void transport_stop(void) {
    tcp_cipher_pool_stop();
    for (uint32_t i = 1; i < pool.count; i++) {
        struct worker *worker = pool.workers[i];
        if (atomic_exchange(&worker->stopping, true))
            continue;
        sem_post(&worker->wakeup);
        pthread_join(worker->thread, NULL);
    }
}
