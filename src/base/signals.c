#include "base/signals.h"

#include <errno.h>
#include <unistd.h>

static _Thread_local uint32_t critical_depth;

void base_critical_begin(void) {
    critical_depth++;
    atomic_signal_fence(memory_order_seq_cst);
}

void base_critical_end(void) {
    atomic_signal_fence(memory_order_seq_cst);
    critical_depth--;
}

bool base_is_in_critical_section(void) {
    return critical_depth > 0;
}

void base_lock(pthread_mutex_t *lock) {
    base_critical_begin();
    pthread_mutex_lock(lock);
}

void base_unlock(pthread_mutex_t *lock) {
    pthread_mutex_unlock(lock);
    base_critical_end();
}

/* A fault that is blocked ends the process before its crash handler or seccomp's can run. */
void base_signals_block(sigset_t *before) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t set;
    sigfillset(&set);
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        sigdelset(&set, faults[i]);
    pthread_sigmask(SIG_BLOCK, &set, before);
}

sigset_t base_lock_masked(pthread_mutex_t *lock) {
    sigset_t mask;
    base_signals_block(&mask);
    pthread_mutex_lock(lock);
    return mask;
}

void base_unlock_masked(pthread_mutex_t *lock, const sigset_t *mask) {
    pthread_mutex_unlock(lock);
    pthread_sigmask(SIG_SETMASK, mask, NULL);
}

ssize_t base_write_quietly(int fd, const void *bytes, size_t size) {
    sigset_t set;
    sigset_t before;
    sigset_t pending;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    sigaddset(&set, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &set, &before);
    sigpending(&pending);
    ssize_t count = write(fd, bytes, size);
    int error = errno;
    int raised = error == EPIPE ? SIGPIPE : SIGXFSZ;
    /* One that was pending already is the application's. */
    if (count < 0 && (error == EPIPE || error == EFBIG) && !sigismember(&pending, raised)) {
        sigemptyset(&set);
        sigaddset(&set, raised);
        (void)sigtimedwait(&set, NULL, &(struct timespec){0});
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return count;
}
