#include "base/spool.h"

#include <errno.h>
#include <time.h>
#include <unistd.h>

#include "base/signals.h"

#define FLUSH_TIMEOUT SECOND
#define EXIT_FLUSH_TIMEOUT (5 * SECOND)

static struct base_spool *_Atomic spools; /* those that have been started */
static atomic_int exit_status = -1;       /* once base_spool_exit has been called */
static _Thread_local uint32_t nonblocking_depth;

void base_nonblocking_begin(void) {
    nonblocking_depth++;
}

void base_nonblocking_end(void) {
    nonblocking_depth--;
}

bool base_may_block(void) {
    return nonblocking_depth == 0;
}

/* A forked child has no writer threads, and may find their locks taken. */
static bool has_thread(const struct base_spool *spool) {
    return spool->started && !base_fork_has_inherited();
}

static void write_batch(const struct base_spool *spool, struct queue *batch, uint64_t dropped) {
    while (queue_length(batch)) {
        uint32_t size;
        memcpy(&size, queue_front(batch), sizeof size);
        spool->write(queue_front(batch) + sizeof size, size);
        queue_drop(batch, sizeof size + size);
    }
    queue_free(batch);
    if (dropped && spool->report_drops)
        spool->report_drops(dropped);
}

static void *run_writer(void *argument) {
    struct base_spool *spool = argument;
    pthread_mutex_lock(&spool->lock);
    for (;;) {
        while (spool->written == spool->added)
            pthread_cond_wait(&spool->has_work, &spool->lock);
        struct queue batch = spool->records;
        uint64_t dropped = spool->dropped;
        uint64_t added = spool->added;
        spool->records = (struct queue){0};
        spool->dropped = 0;
        pthread_mutex_unlock(&spool->lock);

        write_batch(spool, &batch, dropped);

        pthread_mutex_lock(&spool->lock);
        spool->written = added;
        spool->stalled = false;
        pthread_cond_broadcast(&spool->has_written);
    }
    return NULL;
}

void base_spool_add(struct base_spool *spool, const void *record, size_t size) {
    if (!has_thread(spool)) {
        spool->write(record, size);
        return;
    }
    uint32_t header = (uint32_t)size;
    size_t needed = sizeof header + size;
    sigset_t mask = base_lock_masked(&spool->lock);
    /* After one drop, shorter records are dropped too, so that the count stands for one gap. */
    bool fits = !spool->dropped && queue_length(&spool->records) + needed <= BASE_SPOOL_BYTES;
    uint8_t *room = fits ? queue_extend(&spool->records, needed) : NULL;
    if (room) {
        memcpy(room, &header, sizeof header);
        memcpy(room + sizeof header, record, size);
    } else {
        spool->dropped++;
    }
    spool->added++;
    pthread_cond_signal(&spool->has_work);
    base_unlock_masked(&spool->lock, &mask);
}

/* A stall costs one timeout, and not one for each line. Only the exit waits again. */
static void await_written(struct base_spool *spool, int64_t deadline, bool exiting) {
    if (!has_thread(spool))
        return;
    const struct timespec until = {deadline / SECOND, deadline % SECOND};
    int cancel_state;
    /* A thread that was cancelled in the wait would keep the lock. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    sigset_t mask = base_lock_masked(&spool->lock);
    uint64_t target = spool->added;
    while (spool->written < target && (exiting || !spool->stalled)) {
        if (pthread_cond_timedwait(&spool->has_written, &spool->lock, &until) == ETIMEDOUT) {
            spool->stalled = spool->written < target;
            break;
        }
    }
    base_unlock_masked(&spool->lock, &mask);
    pthread_setcancelstate(cancel_state, NULL);
}

void base_spool_flush(struct base_spool *spool) {
    if (base_may_block())
        await_written(spool, base_now() + FLUSH_TIMEOUT, false);
}

void base_flush(void) {
    for (struct base_spool *spool = spools; spool; spool = spool->next)
        base_spool_flush(spool);
}

/* If the application exits while base_spool_exit is under way, the status is still that call's. */
static void flush_at_exit(void) {
    int64_t deadline = base_now() + EXIT_FLUSH_TIMEOUT;
    for (struct base_spool *spool = spools; spool; spool = spool->next)
        await_written(spool, deadline, true);
    if (exit_status >= 0)
        _exit(exit_status);
}

static void *run_exit(void *unused) {
    flush_at_exit();
    return unused;
}

void base_spool_exit(int status) {
    pthread_t thread;
    exit_status = status;
    if (!base_may_block() && base_thread_start("braid-exit", run_exit, NULL, &thread) == OK)
        pthread_detach(thread);
    else
        flush_at_exit();
}

static void add_exit_handler(void) {
    (void)atexit(flush_at_exit);
}

result base_spool_start(struct base_spool *spool) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_condattr_t monotonic;
    pthread_t thread;
    TRY(base_fork_claim());
    if (spool->started)
        return OK;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&spool->has_written, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_cond_init(&spool->has_work, NULL);
    pthread_mutex_init(&spool->lock, NULL);
    TRY(base_thread_start(spool->thread_name, run_writer, spool, &thread));
    pthread_detach(thread);
    pthread_once(&once, add_exit_handler);
    spool->started = true;
    do
        spool->next = spools;
    while (!atomic_compare_exchange_weak(&spools, &spool->next, spool));
    return OK;
}
