/* Braid's threads inherit as little as they can from the application's thread that starts them. */
#include "base/signals.h"

#include <errno.h>
#include <sys/prctl.h>

/* Whatever `ulimit -s` is. glibc gives as much where there is no limit. */
enum { STACK_BYTES = 2 << 20 };
/* Linux's default. A service manager may have set many milliseconds, which every nap would take. */
#define TIMER_SLACK_MAX (50 * MICROSECOND)

static int create(void *(*run)(void *), void *argument, pthread_t *thread) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    /* The application's thread-local data lies in the stack too, and may not fit. */
    return error == EINVAL ? pthread_create(thread, NULL, run, argument) : error;
}

int base_thread_try(const char *name, void *(*run)(void *), void *argument, pthread_t *thread) {
    sigset_t mask;
    int slack = prctl(PR_GET_TIMERSLACK);
    base_signals_block(&mask);
    if (slack > TIMER_SLACK_MAX)
        (void)prctl(PR_SET_TIMERSLACK, TIMER_SLACK_MAX);
    int error = create(run, argument, thread);
    if (slack > TIMER_SLACK_MAX)
        (void)prctl(PR_SET_TIMERSLACK, (long)slack);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return error;
}

result base_thread_fail(const char *name, int error) {
    errno = error;
    return FAIL(ERR_SYSTEM,
                "cannot start the thread %s: %m; see `ulimit -u`, `ulimit -v` and a container's "
                "`--pids-limit`",
                name);
}

result base_thread_start(const char *name, void *(*run)(void *), void *argument,
                         pthread_t *thread) {
    int error = base_thread_try(name, run, argument, thread);
    return error ? base_thread_fail(name, error) : OK;
}
