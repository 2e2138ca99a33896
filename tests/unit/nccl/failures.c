/* Ranks that disagree, die or are late: every rank that it concerns is told, and told the cause. */
#include <stdlib.h>
#include <unistd.h>

#include "support/call.h"

enum { LARGE = 1 << 20, ROOM = 4 * LARGE * 4 };

static void *buffer(void) {
    static void *made;
    return made ? made : (made = device_allocate(ROOM));
}

static ncclComm_t copy_of(const struct rank *self) {
    ncclComm_t copy;
    (void)buffer();
    NCCL(ncclCommSplit(self->comm, 0, 0, &copy, NULL));
    return copy;
}

static void expect_both(struct rank *self, ncclComm_t comm, ncclResult_t got, const char *first,
                        const char *second) {
    got = rank_await_error(comm, got);
    REFUSED(got, ncclInvalidUsage, first);
    REFUSED(got, ncclInvalidUsage, second);
    job_barrier();
    NCCL(ncclCommAbort(comm));
    device_wait(self->stream);
}

static ncclResult_t sum(const struct rank *self, ncclComm_t comm, size_t count) {
    return ncclAllReduce(buffer(), buffer(), count, ncclInt32, ncclSum, comm, self->stream);
}

static ncclResult_t broadcast(const struct rank *self, ncclComm_t comm, int root) {
    return ncclBcast(buffer(), 8, ncclInt32, root, comm, self->stream);
}

static ncclResult_t reduce(const struct rank *self, ncclComm_t comm, int root) {
    return ncclReduce(buffer(), buffer(), 8, ncclInt32, ncclSum, root, comm, self->stream);
}

static ncclResult_t odd_call(const struct rank *self, ncclComm_t comm, size_t kind) {
    void *p = buffer();
    switch (kind) {
    case 0:
        return sum(self, comm, 9);
    case 1:
        return sum(self, comm, LARGE);
    case 2:
        return ncclAllReduce(p, p, 8, ncclFloat32, ncclSum, comm, self->stream);
    case 3:
        return ncclAllReduce(p, p, 8, ncclInt32, ncclMax, comm, self->stream);
    case 4:
        return broadcast(self, comm, 1);
    default:
        return reduce(self, comm, 1);
    }
}

RANKS_TEST(all_ranks_see_both_calls_whatever_one_of_them_changes, 4, OVER_BOTH) {
    static const char *const odd[] = {
        "AllReduce(count 9, int32, sum)",    "AllReduce(count 1048576, int32, sum)",
        "AllReduce(count 8, float32, sum)",  "AllReduce(count 8, int32, max)",
        "Broadcast(count 8, int32, root 1)", "Reduce(count 8, int32, sum, root 1)"};
    for (size_t kind = 0; kind < COUNT_OF(odd); kind++) {
        ncclComm_t comm = copy_of(self);
        ncclResult_t got =
            self->rank == (int)kind % 4 ? odd_call(self, comm, kind) : sum(self, comm, 8);
        expect_both(self, comm, got, odd[kind], "is in AllReduce(count 8, int32, sum)");
    }
}

RANKS_TEST(eight_floats_match_32_bytes_and_no_fewer, 2, OVER_SHM) {
    static const float floats[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    ncclComm_t comm = copy_of(self);
    uint8_t *at = buffer();
    uint8_t got[3][sizeof floats];
    size_t count = self->rank ? sizeof floats : COUNT_OF(floats);
    ncclDataType_t type = self->rank ? ncclUint8 : ncclFloat32;
    if (self->rank == 0)
        device_put(at, floats, sizeof floats, self->stream);
    NCCL(self->rank ? ncclRecv(at, count, type, 0, comm, self->stream)
                    : ncclSend(at, count, type, 1, comm, self->stream));
    NCCL(ncclBroadcast(at, at + 32, count, type, 1, comm, self->stream));
    NCCL(ncclGroupStart());
    NCCL(ncclSend(at + 32, 32, ncclInt8, self->rank, comm, self->stream));
    NCCL(ncclRecv(at + 64, 4, ncclInt64, self->rank, comm, self->stream));
    NCCL(ncclGroupEnd());
    device_get(got, at, sizeof got, self->stream);
    for (size_t i = 0; i < COUNT_OF(got); i++)
        CHECK(memcmp(got[i], (const uint8_t *)floats, sizeof got[i]) == 0);
    job_barrier();
    expect_both(self, comm, ncclAllGather(at, at + 32, 8, type, comm, self->stream),
                "collective 2: rank 0 is in AllGather(count 8, float32)",
                "rank 1 is in AllGather(count 8, uint8)");
}

RANKS_TEST(a_difference_is_caught_when_nobody_sends, 2, OVER_SHM) {
    ncclComm_t comm = copy_of(self);
    expect_both(self, comm, broadcast(self, comm, !self->rank),
                "rank 0 is in Broadcast(count 8, int32, root 1)",
                "rank 1 is in Broadcast(count 8, int32, root 0)");
}

RANKS_TEST(a_difference_is_caught_when_nobody_receives, 2, OVER_TCP) {
    ncclComm_t comm = copy_of(self);
    expect_both(self, comm, broadcast(self, comm, self->rank),
                "rank 0 is in Broadcast(count 8, int32, root 0)",
                "rank 1 is in Broadcast(count 8, int32, root 1)");
}

RANKS_TEST(a_difference_in_the_very_last_call_fails_the_end_of_the_communicator, 3, OVER_BOTH) {
    for (int finalizes = 0; finalizes < 2; finalizes++) {
        ncclComm_t comm = copy_of(self);
        /* The journals have just been compared, and are not due to be again. */
        NCCL(sum(self, comm, 8));
        base_sleep(5 * MILLISECOND);
        ncclResult_t got = broadcast(self, comm, self->rank);
        device_wait(self->stream);
        job_barrier();
        if (!got)
            NCCL(ncclCommGetAsyncError(comm, &got));
        /* One rank only: a destroy does not repeat an error that another's has just caused. */
        bool destroys = !got && !finalizes && self->rank == 0;
        if (!got)
            got = destroys    ? ncclCommDestroy(comm)
                  : finalizes ? ncclCommFinalize(comm)
                              : rank_await_error(comm, got);
        REFUSED(got, ncclInvalidUsage, "calls differ at collective 2: rank ");
        if (!destroys)
            NCCL(ncclCommAbort(comm));
    }
}

RANKS_TEST(a_slot_left_by_an_earlier_difference_does_not_take_the_blame, 2, OVER_SHM) {
    ncclComm_t comm = copy_of(self);
    for (int i = 0; i < 40; i++)
        NCCL(sum(self, comm, 8));
    ncclResult_t got = broadcast(self, comm, self->rank);
    expect_both(self, comm, got ? got : sum(self, comm, 8),
                "collective 41: rank 0 is in Broadcast(count 8, int32, root 0)",
                "rank 1 is in Broadcast(count 8, int32, root 1)");
}

RANKS_TEST(nor_does_it_pass_for_the_data_of_a_later_call, 2, OVER_BOTH) {
    ncclComm_t comm = copy_of(self);
    /* The journals have just been compared, and are not due to be again. */
    NCCL(sum(self, comm, 8));
    base_sleep(5 * MILLISECOND);
    ncclResult_t got = broadcast(self, comm, self->rank);
    got = got ? got : broadcast(self, comm, 0);
    CHECK(got || self->rank == 0 || device_is_gpu());
    expect_both(self, comm, got, "collective 2: rank 0 is in Broadcast(count 8, int32, root 0)",
                "rank 1 is in Broadcast(count 8, int32, root 1)");
}

RANKS_TEST(a_difference_is_found_deep_in_a_group_however_the_ranks_group, 2, OVER_TCP) {
    for (int grouping_ranks = 1; grouping_ranks <= 2; grouping_ranks++) {
        ncclComm_t comm = copy_of(self);
        ncclResult_t got = ncclSuccess;
        if (self->rank < grouping_ranks)
            NCCL(ncclGroupStart());
        for (int i = 0; i < 200 && !got; i++)
            got = i == 20 ? reduce(self, comm, self->rank) : sum(self, comm, 8);
        if (self->rank < grouping_ranks)
            got = ncclGroupEnd();
        expect_both(self, comm, got,
                    "collective 21: rank 0 is in Reduce(count 8, int32, sum, root 0)",
                    "rank 1 is in Reduce(count 8, int32, sum, root 1)");
    }
}

RANKS_TEST(a_rank_that_only_sent_and_has_gone_is_still_compared, 2, OVER_TCP) {
    ncclComm_t comm = copy_of(self);
    if (self->rank == 0) {
        NCCL(broadcast(self, comm, 0));
        NCCL(ncclCommDestroy(comm));
    }
    job_barrier();
    if (self->rank == 0)
        job_barrier();
    else
        expect_both(self, comm, sum(self, comm, LARGE), "rank 0 is in Broadcast(count 8",
                    "rank 1 is in AllReduce(count 1048576");
}

RANKS_TEST(the_ends_of_a_send_must_agree_even_on_different_rings, 3, OVER_BOTH) {
    for (int large = 0; large <= 2; large += 2) {
        ncclComm_t comm = copy_of(self);
        size_t count = self->rank == large ? LARGE : 8;
        ncclResult_t got = ncclSuccess;
        if (self->rank == 0)
            got = ncclSend(buffer(), count, ncclInt32, 2, comm, self->stream);
        if (self->rank == 2)
            got = ncclRecv(buffer(), count, ncclInt32, 0, comm, self->stream);
        expect_both(self, comm, got, "Send/Recv(count 8, int32)",
                    "Send/Recv(count 1048576, int32)");
    }
}

static void expect_loss(struct rank *self, ncclResult_t got, const char *words) {
    REFUSED(rank_await_error(self->comm, got), ncclRemoteError, words);
    NCCL(ncclCommAbort(self->comm));
    self->comm = NULL;
    device_wait(self->stream);
}

RANKS_TEST(a_death_is_named_along_a_chain_of_ranks_that_wait, 6, OVER_TCP) {
    (void)buffer();
    job_barrier();
    if (self->rank == 0)
        _exit(0);
    expect_loss(self, ncclRecv(buffer(), 8, ncclInt32, self->rank - 1, self->comm, self->stream),
                "needs rank 0 (host host0, pid");
}

/* Each rank's neighbours in any algorithm are late, and wait for the one that is not. */
RANKS_TEST(a_death_is_named_though_every_rank_between_is_late, 8, OVER_BOTH) {
    ncclComm_t pause;
    (void)buffer();
    NCCL(ncclCommSplit(self->comm, self->rank == 5, 0, &pause, NULL));
    job_barrier();
    if (self->rank == 5)
        _exit(0);
    if (self->rank == 0)
        expect_loss(self, sum(self, self->comm, LARGE), "needs rank 5 (host host2, pid");
    NCCL(sum(self, pause, 8));
    NCCL(ncclCommDestroy(pause));
}

RANKS_TEST(an_idle_death_is_not_given_the_text_of_an_earlier_refusal, 2, OVER_TCP) {
    REFUSED(ncclCommCount(self->comm, NULL), ncclInvalidArgument, "NULL");
    job_barrier();
    if (self->rank == 0)
        _exit(0);
    expect_loss(self, ncclSuccess, "has lost rank 0 (host host0");
}

RANKS_TEST(a_rank_that_leaves_after_its_last_call_fails_nobody, 3, OVER_TCP) {
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    if (self->rank == 2) {
        NCCL(ncclCommFinalize(self->comm));
        _exit(0);
    }
    /* Long enough for the wait to be looked into. */
    base_sleep(self->rank * 700 * MILLISECOND);
    NCCL(self->rank ? ncclSend(buffer(), 8, ncclInt32, 0, self->comm, self->stream)
                    : ncclRecv(buffer(), 8, ncclInt32, 1, self->comm, self->stream));
    NCCL(ncclCommFinalize(self->comm));
}

/* The late rank makes its call once another has complained of it. */
static void *await_complaint(void *words) {
    while (!strstr(ncclGetLastError(NULL), words))
        base_sleep(MILLISECOND);
    job_barrier();
    return NULL;
}

static void be_late(struct rank *self, int late, const char *words,
                    ncclResult_t (*call)(const struct rank *, ncclComm_t)) {
    pthread_t thread;
    setenv("BRAID_PATIENCE", "1", true);
    ncclComm_t comm = copy_of(self);
    if (self->rank == late)
        job_barrier();
    else
        CHECK(pthread_create(&thread, NULL, await_complaint, (void *)words) == 0);
    NCCL(call(self, comm));
    CHECK(self->rank == late || pthread_join(thread, NULL) == 0);
    NCCL(ncclCommDestroy(comm));
}

static ncclResult_t large_sum(const struct rank *self, ncclComm_t comm) {
    return sum(self, comm, LARGE);
}

RANKS_TEST(every_rank_names_the_one_that_is_late_and_waits_on, 4, OVER_TCP) {
    be_late(self, 2, "s in AllReduce(count 1048576, int32, sum) for rank 2 (host host2", large_sum);
}

static ncclResult_t message(const struct rank *self, ncclComm_t comm) {
    return self->rank ? ncclSend(buffer(), 8, ncclInt32, 0, comm, self->stream)
                      : ncclRecv(buffer(), 8, ncclInt32, 1, comm, self->stream);
}

RANKS_TEST(a_receive_names_its_late_sender, 2, OVER_SHM) {
    be_late(self, 1, "s in Send/Recv(count 8, int32) for rank 1 (host host0", message);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_ranks_see_both_calls_whatever_one_of_them_changes),
        cmocka_unit_test(eight_floats_match_32_bytes_and_no_fewer),
        cmocka_unit_test(a_difference_is_caught_when_nobody_sends),
        cmocka_unit_test(a_difference_is_caught_when_nobody_receives),
        cmocka_unit_test(a_difference_in_the_very_last_call_fails_the_end_of_the_communicator),
        cmocka_unit_test(a_slot_left_by_an_earlier_difference_does_not_take_the_blame),
        cmocka_unit_test(nor_does_it_pass_for_the_data_of_a_later_call),
        cmocka_unit_test(a_difference_is_found_deep_in_a_group_however_the_ranks_group),
        cmocka_unit_test(a_rank_that_only_sent_and_has_gone_is_still_compared),
        cmocka_unit_test(the_ends_of_a_send_must_agree_even_on_different_rings),
        cmocka_unit_test(a_death_is_named_along_a_chain_of_ranks_that_wait),
        cmocka_unit_test(a_death_is_named_though_every_rank_between_is_late),
        cmocka_unit_test(an_idle_death_is_not_given_the_text_of_an_earlier_refusal),
        cmocka_unit_test(a_rank_that_leaves_after_its_last_call_fails_nobody),
        cmocka_unit_test(every_rank_names_the_one_that_is_late_and_waits_on),
        cmocka_unit_test(a_receive_names_its_late_sender),
    };
    return RUN_TESTS(tests, argc, argv);
}
