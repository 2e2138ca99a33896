/* The quiet before a call that is timed alone. */
#include "cmd/bench/bench.h"

#include <sched.h>
#include <time.h>

static int64_t cpu_time(void) {
    struct timespec used;
    if (clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) != 0)
        bench_fail(CLI_FAULT, "cannot read the process's CPU time: %m");
    return used.tv_sec * SECOND + used.tv_nsec;
}

static void sleep_until(struct bench_rank *self, int64_t end) {
    for (int64_t left; (left = end - base_now()) > 0;) {
        base_sleep(MIN(left, 250 * MILLISECOND));
        bench_notice_signals();
        self->shared->progress++;
    }
}

/* Sleepers wake tens of microseconds apart, which would be counted as the call's. Ranks that share
 * memory wait for each other there; the others can only spin until the time that all chose. */
static void leave_together(struct bench_rank *self, int64_t end) {
    uint64_t everyone = ++self->pauses * self->options->own_ranks;
    while (base_now() < end)
        sched_yield();
    self->shared->awake++;
    while (self->shared->awake < everyone) {
        sched_yield();
        bench_notice_signals();
    }
}

double bench_pause(struct bench_rank *self, const struct library *library) {
    int64_t length = self->options->pause_ms * MILLISECOND;
    bench_exchange(self, library, NULL, 0, NULL);
    int64_t end = base_now() + length;
    sleep_until(self, end - length / 2);

    int64_t since = base_now();
    int64_t used = cpu_time();
    sleep_until(self, end - 200 * MICROSECOND);
    used = cpu_time() - used;
    int64_t watched = base_now() - since;

    leave_together(self, end);
    return (double)used / (double)MAX(watched, 1);
}
