/* The NIC's threads. Each gives its queue pairs a burst in turn, and keeps their timers. */
#include "nic.h"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <time.h>

#define TIMER_PERIOD (200 * CX_MILLISECOND)
#define STAY_READY_FOR (100 * CX_MILLISECOND) /* after traffic, with cores to spare */
#define YIELD_EVERY (50 * CX_MICROSECOND)
#define TIME_SLICE (200 * CX_MICROSECOND)
#define SHORTEST_SLEEP (5 * CX_MICROSECOND)

static int64_t run_timers(struct cx_engine *engine, int64_t now) {
    int64_t next = now + TIMER_PERIOD;
    struct cx_context *context;
    struct cx_qp *qp;
    LIST_FOREACH (context, &engine->contexts, in_engine)
        cx_raise_port_events(context);
    LIST_FOREACH (qp, &engine->queue_pairs, in_engine) {
        int64_t wanted = cx_run_timers(qp, now);
        next = MIN(next, wanted);
    }
    return next;
}

/* Returns when the next burst is due, or 0 if it moved one. */
static int64_t turn(struct cx_engine *engine, int64_t now, int64_t *timers_at) {
    int64_t next = CX_NEVER;
    struct cx_qp *qp;
    while (engine->waiters)
        sched_yield();
    pthread_mutex_lock(&engine->lock);
    if (now >= *timers_at || engine->wakeup->notified) {
        engine->wakeup->notified = false;
        *timers_at = run_timers(engine, now);
    }
    LIST_FOREACH (qp, &engine->queue_pairs, in_engine) {
        int64_t wanted = cx_respond(qp, now);
        next = MIN(next, wanted);
    }
    pthread_mutex_unlock(&engine->lock);
    return next;
}

static void sleep_until(struct cx_wakeup *wakeup, int64_t time) {
    struct timespec end = {time / CX_SECOND, time % CX_SECOND};
    syscall(SYS_futex, &wakeup->asleep, FUTEX_WAIT_BITSET, 1, &end, NULL, FUTEX_BITSET_MATCH_ANY);
}

/* Since Linux 6.12, a thread with a short time slice runs sooner after it wakes, and gets no larger
 * share for it. glibc has no wrapper for these calls. */
static void ask_to_be_prompt(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } scheduling;
    (void)prctl(PR_SET_TIMERSLACK, 1000UL, 0UL, 0UL, 0UL);
    if (syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0) != 0)
        return;
    scheduling.runtime = TIME_SLICE;
    (void)syscall(SYS_sched_setattr, 0, &scheduling, 0);
}

/* It says that it is asleep one turn before it sleeps, so that it misses no request. */
static void *run(void *argument) {
    struct cx_engine *engine = argument;
    struct cx_wakeup *wakeup = engine->wakeup;
    int64_t timers_at = 0;
    int64_t ready_until = 0;
    int64_t yield_at = 0;
    bool about_to_sleep = false;
    (void)prctl(PR_SET_NAME, "connectx", 0UL, 0UL, 0UL);
    ask_to_be_prompt();
    for (;;) {
        int64_t now = cx_now();
        int64_t next = turn(engine, now, &timers_at);
        if (next == 0) {
            ready_until = now + STAY_READY_FOR;
            yield_at = now + YIELD_EVERY;
            if (!wakeup->worked)
                wakeup->worked = true;
        }
        bool spins = next < now + SHORTEST_SLEEP || (now < ready_until && cx_lab->cores_to_spare);
        if (about_to_sleep) {
            if (!spins)
                sleep_until(wakeup, MIN(next, timers_at));
            wakeup->asleep = about_to_sleep = false;
        } else if (!spins) {
            wakeup->asleep = about_to_sleep = true;
        } else if (now > yield_at && cx_lab->cores_to_spare) {
            sched_yield();
            yield_at = now + YIELD_EVERY;
        }
    }
    return NULL;
}

int cx_engine_start(struct cx_engine *engine) {
    pthread_t thread;
    sigset_t all;
    sigset_t usual;
    if (engine->started)
        return 0;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    int error = pthread_create(&thread, NULL, run, engine);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    if (!error)
        pthread_detach(thread);
    engine->started = !error;
    return error;
}
