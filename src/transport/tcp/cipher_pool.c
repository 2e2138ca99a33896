#include "transport/tcp/cipher_pool.h"

#include <sched.h>

enum {
    THREADS_MAX = 16,
    /* 10 Gb/s each way, even on cores that seal only 3 Gb/s. */
    USUAL_THREADS_MAX = 8,
    /* Fewer bytes take less time than the waking of a thread. */
    WORTH_A_THREAD = 12 << 10,
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    struct tcp_cipher_task *first, **end;
    bool started, stopping;
    atomic_uint count;
    pthread_t threads[THREADS_MAX];
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .end = &pool.first};

static void run(struct tcp_cipher_task *task) {
    task->run(task);
    task->done = true;
}

static void unlist_locked(struct tcp_cipher_task *task) {
    struct tcp_cipher_task **at = &pool.first;
    while (*at != task)
        at = &(*at)->next;
    *at = task->next;
    if (!*at)
        pool.end = at;
    task->waiting = false;
}

static void *serve(void *unused) {
    base_prefer_fast_cores();
    pthread_mutex_lock(&pool.lock);
    while (!pool.stopping) {
        struct tcp_cipher_task *task = pool.first;
        if (!task) {
            pthread_cond_wait(&pool.has_work, &pool.lock);
            continue;
        }
        unlist_locked(task);
        pthread_mutex_unlock(&pool.lock);
        run(task);
        pthread_mutex_lock(&pool.lock);
    }
    pthread_mutex_unlock(&pool.lock);
    return unused;
}

/* Two cores are left to the application's thread and the progress thread. */
static uint32_t wanted_threads(void) {
    int64_t set = setting_number(SETTING_TCP_THREADS);
    uint32_t spare = MAX(base_core_count(), 2) - 2;
    return set < 0 ? MIN(spare, USUAL_THREADS_MAX) : MIN((uint32_t)set, THREADS_MAX);
}

void tcp_cipher_pool_start(void) {
    pthread_mutex_lock(&pool.lock);
    uint32_t wanted = pool.started ? 0 : wanted_threads();
    pool.started = true;
    while (pool.count < wanted &&
           base_thread_try("braid-seal", serve, NULL, &pool.threads[pool.count]) == 0)
        pool.count++;
    pthread_mutex_unlock(&pool.lock);
}

void tcp_cipher_pool_stop(void) {
    pthread_mutex_lock(&pool.lock);
    uint32_t count = atomic_exchange(&pool.count, 0);
    pool.started = pool.stopping = true;
    pthread_cond_broadcast(&pool.has_work);
    pthread_mutex_unlock(&pool.lock);
    for (uint32_t i = 0; i < count; i++)
        pthread_join(pool.threads[i], NULL);
}

void tcp_cipher_task_start(struct tcp_cipher_task *task, uint32_t bytes) {
    if (bytes < WORTH_A_THREAD) {
        run(task);
        return;
    }
    /* The owner waits about as long as the task would take it: a nanosecond for each byte. */
    task->overdue_at = pool.count ? base_now() + bytes : 0;
    task->done = false;
    pthread_mutex_lock(&pool.lock);
    task->next = NULL;
    task->waiting = true;
    *pool.end = task;
    pool.end = &task->next;
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_signal(&pool.has_work);
}

static bool take_back(struct tcp_cipher_task *task) {
    pthread_mutex_lock(&pool.lock);
    bool waiting = task->waiting;
    if (waiting)
        unlist_locked(task);
    pthread_mutex_unlock(&pool.lock);
    return waiting;
}

bool tcp_cipher_task_finish(struct tcp_cipher_task *task) {
    if (task->waiting && base_now() >= task->overdue_at && take_back(task))
        run(task);
    return task->done;
}

void tcp_cipher_task_cancel(struct tcp_cipher_task *task) {
    if (task->done || take_back(task))
        return;
    while (!task->done)
        sched_yield();
}
