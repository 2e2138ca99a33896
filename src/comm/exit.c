/* A process that exits while a kernel is in flight.
 *
 * The kernel is not released, since other threads and exit handlers would take its output for good.
 * But the links and their watchdog are about to stop, and a later handler that waits for the stream
 * would then hang with nobody to end it. */
#include "comm/watchdog.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/signals.h"

#define LAST_CALLS_TIME SECOND
#define RELEASE_TIME (5 * SECOND)
/* Longer than the gap between two kernels that are queued. */
#define QUIET (5 * MILLISECOND)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct comm *registered;

static atomic_bool may_linger; /* the exit may take as long as it likes */

static bool may_outlive_its_call(const struct comm *comm) {
    return comm->device->is_asynchronous && !comm_is_stopped(comm);
}

static bool may_end_the_process(const struct comm *comm) {
    return may_outlive_its_call(comm) && comm->watchdog->ends_process;
}

/* Only the device knows of a kernel that waits behind other work. One error from it is enough. */
static bool has_work_queued(const struct comm *comm) {
    static bool device_failed;
    bool idle = true;
    device_failed = device_failed || exec_is_idle(comm->exec, &idle) != OK;
    return !idle;
}

static bool is_in_flight(const struct comm *comm) {
    const struct exec_status *status = comm->exec->status;
    return may_outlive_its_call(comm) &&
           (word_observe(&status->fault.kind) ||
            word_observe(&status->started) != word_observe(&status->finished) ||
            has_work_queued(comm));
}

static bool is_being_released(const struct comm *comm) {
    return comm->device->is_asynchronous && comm_is_stopped(comm) && has_work_queued(comm);
}

/* With the lock. */
static const struct comm *first_that(bool (*holds)(const struct comm *comm)) {
    const struct comm *comm = registered;
    while (comm && !holds(comm))
        comm = comm->next_registered;
    return comm;
}

static void *run_exit_timer(void *patience) {
    base_sleep(LAST_CALLS_TIME + *(int64_t *)patience);
    if (may_linger)
        return NULL;
    base_fatal("ending the process, since its exit has taken %" PRId64
               " s with a stream held (BRAID_ON_FAILURE=wait prevents this)",
               *(int64_t *)patience / SECOND);
    return NULL;
}

/* Before the device is asked anything, since another thread may be stuck in its driver. */
static void start_exit_timer(void) {
    static int64_t patience;
    pthread_mutex_lock(&lock);
    const struct comm *comm = first_that(may_end_the_process);
    if (comm) {
        patience = comm->watchdog->patience;
        (void)comm_detach(run_exit_timer, &patience);
    }
    pthread_mutex_unlock(&lock);
}

/* Returns false if a stream stays held. */
static bool await_last_calls(void) {
    int64_t deadline = base_now() + LAST_CALLS_TIME;
    for (int64_t quiet_at = 0;; base_sleep(100 * MICROSECOND)) {
        pthread_mutex_lock(&lock);
        const struct comm *comm = first_that(is_in_flight);
        bool held = comm && (comm->error != OK || base_now() > deadline);
        bool clear = !comm && base_now() > quiet_at;
        if (held)
            base_warn("rank %u exits with a call unfinished, whose stream stays held; destroy or "
                      "abort the communicator first",
                      comm->rank);
        may_linger = clear || (held && !comm->watchdog->ends_process);
        pthread_mutex_unlock(&lock);
        if (held || clear)
            return clear;
        if (comm)
            quiet_at = base_now() + QUIET;
    }
}

/* On a busy GPU a released kernel may not even have started. It would then read host memory that
 * has gone with its process, and under MPS that fault ends every client of the GPU. */
static void await_released_kernels(void) {
    int64_t deadline = base_now() + RELEASE_TIME;
    for (bool waits = true; waits && base_now() < deadline; base_sleep(100 * MICROSECOND)) {
        pthread_mutex_lock(&lock);
        waits = first_that(is_being_released) != NULL;
        pthread_mutex_unlock(&lock);
    }
}

static void on_exit_of_process(void) {
    if (base_fork_has_inherited())
        return;
    start_exit_timer();
    if (await_last_calls())
        await_released_kernels();
}

/* After the links have added their own handler, so that this one runs while they still work. */
static void add_handler(void) {
    (void)atexit(on_exit_of_process);
}

void comm_exit_register(struct comm *comm) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_handler);
    sigset_t mask = base_lock_masked(&lock);
    comm->next_registered = registered;
    registered = comm;
    base_unlock_masked(&lock, &mask);
}

void comm_exit_unregister(struct comm *comm) {
    sigset_t mask = base_lock_masked(&lock);
    struct comm **at = &registered;
    while (*at && *at != comm)
        at = &(*at)->next_registered;
    if (*at)
        *at = comm->next_registered;
    base_unlock_masked(&lock, &mask);
}
