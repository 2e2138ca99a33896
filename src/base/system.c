#include "base/base.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <time.h>

int64_t base_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

int64_t base_thread_cpu_time(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * SECOND + used.tv_nsec;
}

/* To a deadline, since what a fast interval timer leaves of a relative sleep may never shrink. */
void base_sleep(int64_t duration) {
    int64_t deadline = base_now() + duration;
    const struct timespec until = {deadline / SECOND, deadline % SECOND};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {
    }
}

void base_describe_memory(char *text, size_t size) {
    struct sysinfo host = {0};
    struct rlimit limit;
    char line[32];
    (void)sysinfo(&host);
    base_format(text, size, "the host has %lu MiB free of %lu", host.freeram * host.mem_unit >> 20,
                host.totalram * host.mem_unit >> 20);
    if (base_read_line(line, sizeof line, "/sys/fs/cgroup/memory.max") && strcmp(line, "max") != 0)
        base_append(text, size, "; the container's `--memory` is %llu MiB",
                    strtoull(line, NULL, 10) >> 20);
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        base_append(text, size, "; `ulimit -l` is %ju KiB", (uintmax_t)limit.rlim_cur >> 10);
    if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        base_append(text, size, "; `ulimit -v` is %ju KiB", (uintmax_t)limit.rlim_cur >> 10);
}

uint32_t base_core_count(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? (uint32_t)CPU_COUNT(&allowed) : 1;
}

static long capacity_of(const char *sysfs, size_t core) {
    char line[32];
    return base_read_line(line, sizeof line, "%s/devices/system/cpu/cpu%zu/cpu_capacity", sysfs,
                          core)
               ? strtol(line, NULL, 10)
               : 0;
}

void base_keep_fast_cores(const char *sysfs, cpu_set_t *cores) {
    long most = 0;
    for (size_t core = 0; core < CPU_SETSIZE; core++) {
        long capacity = CPU_ISSET(core, cores) ? capacity_of(sysfs, core) : 0;
        most = MAX(most, capacity);
    }
    /* Fast cores differ a little among themselves, by their clocks. */
    for (size_t core = 0; core < CPU_SETSIZE && most; core++)
        if (CPU_ISSET(core, cores) && capacity_of(sysfs, core) < most - most / 8)
            CPU_CLR(core, cores);
}

void base_prefer_fast_cores(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0)
        return;
    int allowed = CPU_COUNT(&cores);
    base_keep_fast_cores("/sys", &cores);
    if (CPU_COUNT(&cores) < allowed)
        (void)sched_setaffinity(0, sizeof cores, &cores);
}

/* On Arm, `yield` does nothing to a core with one thread, while `isb` idles it for some tens of
 * cycles. */
static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* A yield only asks whether another thread wants the core. The calls of a decode step are far
 * apart, and must seldom find this thread in the kernel. */
void base_spin(struct base_spinner *spinner, int64_t now, int64_t idle) {
    bool is_due = idle >= 30 * MICROSECOND && now - spinner->yielded_at >= 100 * MICROSECOND;
    if (!is_due && now >= spinner->crowded_until) {
        relax();
        return;
    }
    now = base_now();
    sched_yield();
    spinner->yielded_at = base_now();
    /* A yield that takes this long has run another thread. */
    if (spinner->yielded_at - now > 10 * MICROSECOND)
        spinner->crowded_until = now + MILLISECOND;
}

bool base_reserve(void *array, uint32_t *capacity, size_t count, size_t item_size) {
    if (count > UINT32_MAX / 2)
        return false;
    size_t wanted = MAX(MAX(count, 2 * (size_t)*capacity), 8);
    void *items;
    memcpy(&items, array, sizeof items);
    items = realloc(items, wanted * item_size);
    if (!items)
        return false;
    memcpy(array, &items, sizeof items);
    *capacity = (uint32_t)wanted;
    return true;
}
