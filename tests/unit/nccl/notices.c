/* A call that is refused on one rank, and shrinks that differ: the others learn the cause, and a
 * program that puts it right goes on. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/call.h"

static const struct call sum = {ALL_REDUCE, ncclInt32, .count = 100};

/* The other rank is inside a call, so rank 0 reads its log for it. Returns the log on rank 0. */
static int log_of(const struct rank *self, int rank) {
    char path[64] = "";
    if (self->rank == rank) {
        int file = memfd_create("log", MFD_CLOEXEC);
        CHECK(file >= 0 && dup2(file, STDERR_FILENO) == STDERR_FILENO);
        base_format(path, sizeof path, "/proc/%d/fd/%d", getpid(), file);
    }
    job_share(path, sizeof path, rank);
    return self->rank == 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}

static void await_words(int log, const char *words) {
    static char text[1 << 16];
    int64_t deadline = base_now() + 30 * SECOND;
    for (text[0] = '\0'; !strstr(text, words); base_sleep(10 * MILLISECOND)) {
        ssize_t length = pread(log, text, sizeof text - 1, 0);
        CHECK(length >= 0 && base_now() < deadline);
        text[length] = '\0';
    }
}

static void refuse_a_sum(const struct rank *self) {
    REFUSED(ncclAllReduce(NULL, NULL, 100, ncclInt32, ncclSum, self->comm, self->stream),
            ncclInvalidArgument, "sendbuff is NULL");
}

RANKS_TEST(a_rank_that_waits_is_told_and_a_corrected_call_goes_on, 3, OVER_BOTH) {
    int log = log_of(self, 2);
    ncclComm_t child;
    if (self->rank == 0) {
        refuse_a_sum(self);
        await_words(log, "rank 2 is waiting, and rank 0's last call was refused: ncclAllReduce: "
                         "sendbuff is NULL");
    }
    call_try(self, sum);
    if (self->rank == 0) {
        REFUSED(ncclCommSplit(self->comm, -7, 0, &child, NULL), ncclInvalidArgument, "color");
        await_words(log, "refused: ncclCommSplit: color is -7");
    }
    NCCL(ncclCommSplit(self->comm, 0, 0, &child, NULL));
    NCCL(ncclCommDestroy(child));
    if (self->rank == 0) {
        NCCL(ncclGroupStart());
        NCCL(ncclSend(NULL, 0, ncclInt32, 0, self->comm, self->stream));
        REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no matching receive");
        await_words(log, "refused: rank 0 has a send to itself with no matching receive");
    }
    call_try(self, sum);
}

/* Rank 2 comes after the first refusal, and is waiting by the time of the second. */
static void refuse_inits(int rank, void *context) {
    struct rank self = {.rank = rank, .size = 3};
    int log = log_of(&self, 2);
    (void)context;
    ncclUniqueId id = rank_share_id(&self, 1);
    if (rank == 0)
        REFUSED(ncclCommInitRank(&self.comm, 0, id, 0), ncclInvalidArgument, "nranks is 0");
    job_barrier();
    if (rank == 0) {
        await_words(log, "rank 2 of 3 is waiting, and an init as rank 0 (at ");
        await_words(log, "was refused: ncclCommInitRank: nranks is 0");
        REFUSED(ncclCommInitRank(&self.comm, 3, id, -1), ncclInvalidArgument, "rank is -1");
        await_words(log, "was refused: ncclCommInitRank: rank is -1");
        setenv("BRAID_PACK", "lossy", 1);
        REFUSED(ncclCommInitRank(&self.comm, 3, id, 0), ncclInvalidUsage, "BRAID_PACK=lossy");
        await_words(log, "was refused: BRAID_PACK=lossy is none of");
        unsetenv("BRAID_PACK");
        setenv("BRAID_PORTS", "9-1", 1);
        CHECK(ncclCommInitRank(&self.comm, 3, id, 0) != ncclSuccess);
        await_words(log, "was refused: BRAID_PORTS=9-1");
        unsetenv("BRAID_PORTS");
    }
    NCCL(ncclCommInitRank(&self.comm, 3, id, rank));
    NCCL(ncclCommDestroy(self.comm));
}

static void a_refused_init_is_passed_on_and_a_corrected_one_succeeds(void **state) {
    (void)state;
    job_run(3, refuse_inits, NULL);
}

static bool threads_are_starved;

/* Rank 2 makes its mistake twice. It ends, or else corrects it after more than rank 0's patience.
 */
static void refuse_and_leave(int rank, void *corrects) {
    struct rank self = {.rank = rank, .size = 3};
    setenv("BRAID_TIMEOUT", rank == 0 && !threads_are_starved ? "1" : "30", 1);
    ncclUniqueId id = rank_share_id(&self, 0);
    if (rank == 2) {
        REFUSED(ncclCommInitRank(&self.comm, 3, id, 4), ncclInvalidArgument, "rank is 4");
        REFUSED(ncclCommInitRank(&self.comm, 3, id, 3), ncclInvalidArgument, "rank is 3");
        if (!corrects)
            return;
        base_sleep(1500 * MILLISECOND);
    }
    ncclResult_t got = ncclCommInitRank(&self.comm, 3, id, rank);
    if (corrects) {
        NCCL(got);
        NCCL(ncclCommDestroy(self.comm));
    } else {
        REFUSED(got, ncclRemoteError,
                "rank is 3, and must be from 0 to 2; and its process has ended");
    }
}

static void the_others_fail_only_if_a_refused_init_is_followed_by_an_exit(void **state) {
    job_run(3, refuse_and_leave, NULL);
    job_run(3, refuse_and_leave, state);
}

/* In place of libc's. A starved thread of the library loses its core after each message. */
__attribute__((visibility("default"))) ssize_t sendmsg(int fd, const struct msghdr *message,
                                                       int flags) {
    ssize_t (*real)(int, const struct msghdr *, int);
    *(void **)&real = dlsym(RTLD_NEXT, "sendmsg");
    ssize_t sent = real(fd, message, flags);
    if (sent > 0 && threads_are_starved && gettid() != getpid())
        base_sleep(100 * MILLISECOND);
    return sent;
}

static void refuse_and_leave_while_starved(int rank, void *unused) {
    threads_are_starved = rank == 0;
    refuse_and_leave(rank, unused);
}

static void the_ids_maker_does_not_leave_before_the_others_have_the_cause(void **state) {
    (void)state;
    job_run(3, refuse_and_leave_while_starved, NULL);
}

/* Rank 1 has the id, and rank 0 has not. Rank 2 is the newcomer. */
RANKS_TEST(a_newcomer_is_told_of_any_members_refused_grow, 3, OVER_TCP) {
    int log = log_of(self, 2);
    ncclComm_t members;
    ncclComm_t grown;
    ncclUniqueId id;
    NCCL(ncclCommSplit(self->comm, self->rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &members, NULL));
    if (self->rank == 1)
        NCCL(ncclCommGetUniqueId(members, &id));
    job_share(&id, sizeof id, 1);
    if (self->rank == 1)
        REFUSED(ncclCommGrow(members, 3, NULL, 1, &grown, NULL), ncclInvalidArgument, "rank is 1");
    if (self->rank == 0) {
        await_words(log, "was refused: ncclCommGrow: rank is 1");
        REFUSED(ncclCommGrow(members, 2, NULL, -1, &grown, NULL), ncclInvalidArgument, "nRanks");
        await_words(log, "rank 0's last call was refused: ncclCommGrow: nRanks is 2");
    }
    NCCL(ncclCommGrow(members, 3, members ? NULL : &id, members ? -1 : 2, &grown, NULL));
    NCCL(ncclCommDestroy(grown));
    NCCL(ncclCommDestroy(members));
}

RANKS_TEST(a_latecomer_to_a_grow_that_has_failed_is_given_the_cause, 3, OVER_TCP) {
    ncclComm_t members;
    ncclComm_t grown;
    ncclUniqueId id;
    NCCL(ncclCommSplit(self->comm, self->rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &members, NULL));
    if (self->rank == 1)
        NCCL(ncclCommGetUniqueId(members, &id));
    job_share(&id, sizeof id, 1);
    if (self->rank == 1)
        REFUSED(ncclCommGrow(members, 3, &id, -1, &grown, NULL), ncclRemoteError, "needs rank 0");
    NCCL(ncclCommAbort(members));
    job_barrier();
    if (self->rank == 2)
        REFUSED(ncclCommGrow(NULL, 3, &id, 2, &grown, NULL), ncclRemoteError,
                "gave it up: rank 1: ncclCommGrow needs rank 0");
    job_barrier();
}

static void leave_and_expect(struct rank *self, bool is_blamed) {
    struct call call = sum;
    if (self->rank) {
        call_open(&call, self);
        REFUSED(rank_await_error(self->comm, call_attempt(&call, self->stream)), ncclRemoteError,
                "needs rank 0");
        CHECK(!strstr(ncclGetLastError(NULL), "refused: ncclAllReduce: sendbuff is NULL") ==
              !is_blamed);
        call_close(&call);
    }
    NCCL(ncclCommAbort(self->comm));
    self->comm = NULL;
}

RANKS_TEST(the_error_has_the_cause_if_that_rank_then_leaves, 2, OVER_TCP) {
    if (self->rank == 0)
        refuse_a_sum(self);
    leave_and_expect(self, true);
}

RANKS_TEST(a_refusal_that_was_put_right_is_not_blamed, 2, OVER_TCP) {
    if (self->rank == 0)
        refuse_a_sum(self);
    call_try(self, sum);
    job_barrier();
    leave_and_expect(self, false);
}

static ncclResult_t shrink(const struct rank *self, int excluded, ncclComm_t *child) {
    return ncclCommShrink(self->comm, &excluded, 1, child, NULL, NCCL_SHRINK_DEFAULT);
}

RANKS_TEST(shrinks_that_wait_for_each_other_fail_and_can_be_made_again, 5, OVER_BOTH) {
    ncclComm_t child;
    if (self->rank < 3) {
        REFUSED(shrink(self, self->rank == 1 ? 3 : 4, &child), ncclInvalidUsage, "shrinks differ");
        CHECK(strstr(ncclGetLastError(NULL), "rank 1 excludes {3}"));
        CHECK(strstr(ncclGetLastError(NULL), " excludes {4}"));
    }
    job_barrier();
    if (self->rank < 3) {
        NCCL(ncclCommShrink(self->comm, (int[]){3, 4}, 2, &child, NULL, NCCL_SHRINK_DEFAULT));
        NCCL(ncclCommDestroy(child));
    }
    call_try(self, sum);
    /* One of the two lists again, also on a rank that made neither call. */
    if (self->rank == 4)
        return;
    NCCL(shrink(self, 4, &child));
    struct rank shrunk = rank_in(self, child);
    call_try(&shrunk, sum);
    NCCL(ncclCommDestroy(child));
}

RANKS_TEST(a_rank_that_the_others_have_excluded_is_told, 4, OVER_BOTH) {
    int log = log_of(self, 2);
    ncclComm_t child;
    if (self->rank < 2) {
        NCCL(ncclCommShrink(self->comm, (int[]){2, 3}, 2, &child, NULL, NCCL_SHRINK_DEFAULT));
        NCCL(ncclCommDestroy(child));
    }
    if (self->rank == 0)
        await_words(log, "rank 0's last call was a shrink that excludes {2, 3}");
    if (self->rank == 2)
        REFUSED(shrink(self, 3, &child), ncclRemoteError, "a shrink that excludes {2, 3}");
    if (self->rank == 0) {
        NCCL(ncclCommDestroy(self->comm));
        self->comm = NULL;
    }
    job_barrier();
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_that_waits_is_told_and_a_corrected_call_goes_on),
        cmocka_unit_test(a_refused_init_is_passed_on_and_a_corrected_one_succeeds),
        cmocka_unit_test(the_others_fail_only_if_a_refused_init_is_followed_by_an_exit),
        cmocka_unit_test(the_ids_maker_does_not_leave_before_the_others_have_the_cause),
        cmocka_unit_test(a_newcomer_is_told_of_any_members_refused_grow),
        cmocka_unit_test(a_latecomer_to_a_grow_that_has_failed_is_given_the_cause),
        cmocka_unit_test(the_error_has_the_cause_if_that_rank_then_leaves),
        cmocka_unit_test(a_refusal_that_was_put_right_is_not_blamed),
        cmocka_unit_test(shrinks_that_wait_for_each_other_fail_and_can_be_made_again),
        cmocka_unit_test(a_rank_that_the_others_have_excluded_is_told),
    };
    return RUN_TESTS(tests, argc, argv);
}
