/* Descriptors in a process that is not ours.
 *
 * A daemon may have closed 0, 1 and 2. A socket with one of those numbers would get its prints, and
 * be closed by its next dup2. Moving it afterwards would be too late, and impossible for those that
 * libibverbs and CUDA open. So while descriptors are made, placeholders hold the free numbers. They
 * refuse reads and writes as closed descriptors do. Only a number that the application closes at
 * that very moment can still be taken, and Braid then moves its own descriptor off it. */
#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include "base/signals.h"

/* The lock is never held across a call that blocks, and no other is taken after it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint32_t holders; /* threads */
static _Thread_local uint32_t depth;
static bool is_placeholder[STDERR_FILENO + 1];

static void add_placeholders(void) {
    for (int number = 0; number <= STDERR_FILENO; number++) {
        if (fcntl(number, F_GETFD) >= 0)
            continue;
        int fd = open("/", O_PATH | O_CLOEXEC);
        if (fd > STDERR_FILENO)
            close(fd);
        else if (fd >= 0)
            is_placeholder[fd] = true;
    }
}

/* The application may have put a file of its own there meanwhile. */
static void remove_placeholders(void) {
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        int flags = is_placeholder[fd] ? fcntl(fd, F_GETFL) : -1;
        if (flags >= 0 && flags & O_PATH)
            close(fd);
        is_placeholder[fd] = false;
    }
}

static void after_fork_in_child(void) {
    int saved = errno;
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    holders = depth > 0;
    remove_placeholders();
    errno = saved;
}

static void add_fork_handler(void) {
    (void)pthread_atfork(NULL, NULL, after_fork_in_child);
}

void base_stdio_hold(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (depth++ > 0)
        return;
    int saved = errno;
    pthread_once(&once, add_fork_handler);
    sigset_t mask = base_lock_masked(&lock);
    holders++;
    add_placeholders();
    base_unlock_masked(&lock, &mask);
    errno = saved;
}

int base_stdio_release(int value) {
    if (--depth > 0)
        return value;
    int saved = errno;
    sigset_t mask = base_lock_masked(&lock);
    if (--holders == 0)
        remove_placeholders();
    base_unlock_masked(&lock, &mask);
    errno = saved;
    return value;
}

int base_stdio_vacate(int fd) {
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}

/* poll refuses more descriptors than `ulimit -n`, which may have been lowered since they were
 * opened. Under a limit of 0 it refuses even one, and this only sleeps. */
static int poll_one_by_one(struct pollfd *fds, size_t count, int64_t timeout) {
    int ready = 0;
    for (size_t i = 0; i < count; i++) {
        fds[i].revents = 0;
        ready += poll(&fds[i], 1, 0) > 0;
    }
    if (!ready)
        base_sleep(MIN(timeout, 2 * MILLISECOND));
    return ready;
}

int base_poll(struct pollfd *fds, size_t count, int64_t timeout) {
    const struct timespec length = {timeout / SECOND, timeout % SECOND};
    int ready = ppoll(fds, count, &length, NULL);
    return ready >= 0 ? ready : errno == EINVAL ? poll_one_by_one(fds, count, timeout) : 0;
}
