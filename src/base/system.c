#include "base/base.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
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

void base_sleep(int64_t duration) {
    struct timespec left = {duration / SECOND, duration % SECOND};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {
    }
}

int base_thread_try(const char *name, void *(*run)(void *), void *argument, pthread_t *thread) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return error;
}

result base_thread_fail(const char *name, int error) {
    errno = error;
    return FAIL(ERR_SYSTEM, "cannot start the thread %s: %m; see `ulimit -u`", name);
}

result base_thread_start(const char *name, void *(*run)(void *), void *argument,
                         pthread_t *thread) {
    int error = base_thread_try(name, run, argument, thread);
    return error ? base_thread_fail(name, error) : OK;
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

uint64_t base_descriptor_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : 1024;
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

void base_spin(struct base_spinner *spinner, int64_t now, int64_t idle) {
    if (idle < 30 * MICROSECOND && now >= spinner->crowded_until) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
        return;
    }
    sched_yield();
    /* A yield that takes this long has run another thread. */
    if (base_now() - now > 10 * MICROSECOND)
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
