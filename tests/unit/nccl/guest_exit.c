/* A signal handler calls exit() in the middle of a call, and an exit handler then ends the
 * communicator. */
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

#include "comm/private.h"
#include "link/group.h"
#include "support/call.h"

enum { STATUS = 7, HANG_SECONDS = 60 };

static ncclComm_t comm;
static bool (*watchdog_tick)(void *owner);

static void exit_at_once(int number) {
    (void)number;
    exit(STATUS); /* NOLINT(bugprone-signal-handler,cert-sig30-c): as applications do */
}

static void end_the_communicator(void) {
    (void)ncclCommFinalize(comm);
    NCCL(ncclCommDestroy(comm));
}

static void *abort_it(void *unused) {
    NCCL(ncclCommAbort(comm));
    return unused;
}

static void end_it_on_another_thread(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, abort_it, NULL) && !pthread_join(thread, NULL));
}

/* Ticks run under the links' lock, on whichever thread drives the links. */
static bool tick_and_signal(void *owner) {
    if (gettid() == getpid())
        (void)raise(SIGTERM);
    return watchdog_tick(owner);
}

struct plan {
    void (*registered_before_init)(void);
    void (*registered_after_init)(void);
    long signal_after; /* in microseconds; or 0, for under the lock */
};

static void exit_in_a_call(int rank, void *context) {
    const struct plan *plan = context;
    int value = 0;
    setenv("BRAID_DEVICE", "cpu", true);
    setenv("NCCL_HOSTID", rank ? "far" : "near", true);
    setenv("BRAID_TCP_THREADS", plan->signal_after % 2 ? "2" : "0", true);
    alarm(HANG_SECONDS);
    CHECK(rank || !plan->registered_before_init || !atexit(plan->registered_before_init));
    NCCL(ncclCommInitRank(&comm, 2, rank_share_id(&(struct rank){.rank = rank}, 0), rank));
    job_barrier();
    if (rank == 0) {
        struct link_request *request = &((struct comm *)comm)->links->request;
        struct itimerval timer = {.it_value.tv_usec = plan->signal_after};
        job_expect_exit(STATUS);
        CHECK(!plan->registered_after_init || !atexit(plan->registered_after_init));
        CHECK(signal(SIGTERM, exit_at_once) != SIG_ERR && signal(SIGPROF, exit_at_once) != SIG_ERR);
        watchdog_tick = request->on_tick;
        if (!plan->signal_after)
            request->on_tick = tick_and_signal;
        CHECK(setitimer(ITIMER_PROF, &timer, NULL) == 0);
    }
    ncclResult_t got = ncclSuccess;
    while (got == ncclSuccess)
        got = ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL);
    REFUSED(got, ncclRemoteError, "needs rank 0");
    NCCL(ncclCommAbort(comm));
}

static void an_exit_under_the_lock_may_destroy_a_communicator(void **state) {
    (void)state;
    job_run(2, exit_in_a_call, &(struct plan){.registered_after_init = end_the_communicator});
    job_run(2, exit_in_a_call, &(struct plan){.registered_before_init = end_the_communicator});
    job_run(2, exit_in_a_call, &(struct plan){.registered_before_init = end_it_on_another_thread});
}

static void so_may_an_exit_at_any_other_moment(void **state) {
    (void)state;
    for (long delay = 1000; delay < 1012; delay++)
        job_run(2, exit_in_a_call, &(struct plan){NULL, end_the_communicator, delay});
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_exit_under_the_lock_may_destroy_a_communicator),
        cmocka_unit_test(so_may_an_exit_at_any_other_moment),
    };
    return RUN_TESTS(tests, argc, argv);
}
