/* An init that can make no path to a peer names the cause, and the next init tries afresh. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/call.h"

static _Atomic enum fault {
    SOUND,
    DROPS_DESCRIPTORS,
    RUNS_OUT,
    OUT,
    EXITS,
    NO_MEMFD,
    NO_ROUTE
} fault;
static _Atomic int64_t first_refused_at, last_refused_at;

static int fail_with(int error) {
    errno = error;
    return -1;
}

/* With no room for a descriptor, the kernel drops it as it does at the limit. */
ssize_t recvmsg(int fd, struct msghdr *message, int flags) {
    if (fault == DROPS_DESCRIPTORS || fault == RUNS_OUT || fault == EXITS)
        message->msg_controllen = 0;
    ssize_t got = syscall(SYS_recvmsg, fd, message, flags);
    bool dropped = got > 0 && (message->msg_flags & MSG_CTRUNC);
    if (dropped && fault == EXITS)
        _exit(0);
    if (dropped && fault == RUNS_OUT)
        fault = OUT;
    return got;
}

int pipe2(int pipedes[2], int flags) {
    return fault == OUT ? fail_with(EMFILE) : (int)syscall(SYS_pipe2, pipedes, flags);
}

int memfd_create(const char *name, unsigned flags) {
    return fault == NO_MEMFD ? fail_with(EMFILE) : (int)syscall(SYS_memfd_create, name, flags);
}

/* The rendezvous, which is another thread's, still works. */
int connect(int fd, __CONST_SOCKADDR_ARG addr, socklen_t len) {
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    if (fault != NO_ROUTE || strcmp(thread, "braid-control") != 0)
        return (int)syscall(SYS_connect, fd, addr, len);
    first_refused_at = first_refused_at ? first_refused_at : base_now();
    last_refused_at = base_now();
    return fail_with(EHOSTUNREACH);
}

static struct rank start_rank(int rank, int size, bool is_far) {
    setenv("BRAID_DEVICE", "cpu", true);
    setenv("NCCL_HOSTID", is_far ? "far" : "near", true);
    return (struct rank){.rank = rank, .size = size};
}

/* A cause that has passed through two ranks may have lost its end. */
static void fail_an_init(struct rank *self, enum fault planted) {
    ncclUniqueId id = rank_share_id(self, 0);
    fault = planted;
    REFUSED(ncclCommInitRank(&self->comm, self->size, id, self->rank), ncclRemoteError,
            self->size == 2 ? "raise `ulimit -n`" : "Too many open files");
}

static void mend_and_try_again(struct rank *self) {
    job_barrier();
    fault = SOUND;
    job_barrier();
    NCCL(ncclCommInitRank(&self->comm, self->size, rank_share_id(self, 0), self->rank));
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, ncclSum, .count = 1001});
    NCCL(ncclCommDestroy(self->comm));
}

static void drop_the_memory_of_a_pair(int rank, void *unused) {
    (void)unused;
    struct rank self = start_rank(rank, 2, false);
    fail_an_init(&self, DROPS_DESCRIPTORS);
    mend_and_try_again(&self);
}

static void both_ends_name_a_lack_of_descriptors_that_has_passed(void **state) {
    (void)state;
    job_run(2, drop_the_memory_of_a_pair, NULL);
}

static void run_out_and_exit(int rank, void *unused) {
    (void)unused;
    struct rank self = start_rank(rank, 2, false);
    fail_an_init(&self, RUNS_OUT);
}

static void the_exit_of_a_rank_with_no_descriptors_does_not_hide_the_cause(void **state) {
    (void)state;
    job_run(2, run_out_and_exit, NULL);
}

static void exit_at_the_offer(int rank, void *unused) {
    (void)unused;
    struct rank self = start_rank(rank, 2, false);
    ncclUniqueId id = rank_share_id(&self, 0);
    fault = EXITS;
    REFUSED(ncclCommInitRank(&self.comm, 2, id, rank), ncclRemoteError, "its process has ended");
    CHECK(!strstr(ncclGetLastError(NULL), "firewall"));
}

static void a_rank_that_ends_while_it_is_offered_memory_is_said_to_have_ended(void **state) {
    (void)state;
    job_run(2, exit_at_the_offer, NULL);
}

static void fail_beside_a_far_rank(int rank, void *planted) {
    struct rank self = start_rank(rank, 3, rank == 2);
    fail_an_init(&self, rank == 2 ? SOUND : *(enum fault *)planted);
    mend_and_try_again(&self);
}

static void no_relay_stands_in_for_shared_memory(void **state) {
    (void)state;
    job_run(3, fail_beside_a_far_rank, &(enum fault){DROPS_DESCRIPTORS});
    job_run(3, fail_beside_a_far_rank, &(enum fault){NO_MEMFD});
}

/* The first calls all fail at once, so any this much later only ask if the peer is still there. */
static void await_knocks(ncclComm_t comm) {
    ncclResult_t state = ncclInProgress;
    while (state == ncclInProgress && last_refused_at - first_refused_at < 700 * MILLISECOND) {
        base_sleep(10 * MILLISECOND);
        NCCL(ncclCommGetAsyncError(comm, &state));
    }
}

static void abort_with_no_route(int rank, void *unused) {
    (void)unused;
    struct rank self = start_rank(rank, 2, rank == 1);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id = rank_share_id(&self, 0);
    config.blocking = 0;
    fault = NO_ROUTE;
    CHECK(ncclCommInitRankConfig(&self.comm, 2, id, rank, &config) == ncclInProgress);
    await_knocks(self.comm);
    job_barrier();
    NCCL(ncclCommAbort(self.comm));
    mend_and_try_again(&self);
}

static void a_peer_that_an_aborted_init_could_not_reach_is_called_again(void **state) {
    (void)state;
    job_run(2, abort_with_no_route, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(both_ends_name_a_lack_of_descriptors_that_has_passed),
        cmocka_unit_test(the_exit_of_a_rank_with_no_descriptors_does_not_hide_the_cause),
        cmocka_unit_test(a_rank_that_ends_while_it_is_offered_memory_is_said_to_have_ended),
        cmocka_unit_test(no_relay_stands_in_for_shared_memory),
        cmocka_unit_test(a_peer_that_an_aborted_init_could_not_reach_is_called_again),
    };
    return RUN_TESTS(tests, argc, argv);
}
