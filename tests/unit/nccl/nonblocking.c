/* Communicators whose calls return before their peers have come. */
#include <stdlib.h>

#include "support/call.h"

static ncclResult_t start_init(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return ncclCommInitRankConfig(comm, size, id, rank, &config);
}

static struct rank init(const struct rank *self) {
    ncclComm_t comm;
    ncclResult_t started = start_init(&comm, self->size, rank_share_id(self, 0), self->rank);
    CHECK(started == ncclInProgress);
    NCCL(rank_settle(comm, started));
    return rank_in(self, comm);
}

static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state;
    NCCL(ncclCommGetAsyncError(comm, &state));
    return state;
}

RANKS_TEST(one_thread_starts_several_ranks_without_a_group, 1, OVER_SHM) {
    ncclComm_t comms[2];
    ncclUniqueId id = rank_share_id(self, 0);
    CHECK(start_init(&comms[0], 2, id, 0) == ncclInProgress);
    CHECK(state_of(comms[0]) == ncclInProgress);
    REFUSED(ncclSend(NULL, 0, ncclInt8, 1, comms[0], NULL), ncclInvalidArgument, "comm is busy");
    CHECK(start_init(&comms[1], 2, id, 1) == ncclInProgress);
    for (int r = 0; r < 2; r++) {
        NCCL(rank_settle(comms[r], ncclInProgress));
        CHECK(rank_in(self, comms[r]).rank == r);
    }
    for (int r = 0; r < 2; r++)
        NCCL(ncclCommDestroy(comms[r]));
}

RANKS_TEST(a_whole_life_is_polled, 3, OVER_BOTH) {
    struct rank made = init(self);
    call_try(&made, (struct call){ALL_REDUCE, ncclInt32, .count = 100000});
    CHECK(ncclCommFinalize(made.comm) == ncclInProgress);
    NCCL(rank_settle(made.comm, ncclInProgress));
    NCCL(ncclCommDestroy(made.comm));
}

RANKS_TEST(an_abort_ends_an_init_at_any_stage, 2, OVER_TCP) {
    for (int64_t delay = 0; delay < 4 * MILLISECOND; delay += 200 * MICROSECOND) {
        ncclComm_t comm;
        ncclUniqueId id = rank_share_id(self, 0);
        CHECK(start_init(&comm, 2, id, self->rank) == ncclInProgress);
        base_sleep(delay << self->rank);
        NCCL(ncclCommAbort(comm));
    }
    struct rank made = init(self);
    call_try(&made, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    NCCL(ncclCommDestroy(made.comm));
}

RANKS_TEST(an_init_that_fails_keeps_its_handle_and_its_error, 1, OVER_SHM) {
    ncclComm_t comm;
    ncclResult_t started = start_init(&comm, 2, (ncclUniqueId){"\x93\x17"}, 0);
    CHECK(started == ncclInProgress);
    ncclResult_t failure = rank_settle(comm, started);
    CHECK(failure != ncclSuccess && state_of(comm) == failure);
    REFUSED(ncclCommCount(comm, &(int){0}), ncclInvalidArgument, "could not be made");
    NCCL(ncclCommDestroy(comm));
    (void)self;
}

RANKS_TEST(a_split_gives_its_handle_when_the_parent_is_done, 2, OVER_TCP) {
    struct rank parent = init(self);
    ncclComm_t child;
    if (self->rank == 1)
        job_barrier();
    CHECK(ncclCommSplit(parent.comm, 0, -self->rank, &child, NULL) == ncclInProgress);
    if (self->rank == 0) {
        CHECK(state_of(parent.comm) == ncclInProgress);
        CHECK(!__atomic_load_n(&child, __ATOMIC_ACQUIRE));
        job_barrier();
    }
    NCCL(rank_settle(parent.comm, ncclInProgress));
    CHECK(rank_in(self, child).rank == !self->rank);
    /* It has inherited the config. */
    CHECK(ncclCommFinalize(child) == ncclInProgress);
    NCCL(ncclCommDestroy(child));
    NCCL(ncclCommDestroy(parent.comm));
}

RANKS_TEST(an_abort_ends_a_split_that_waits, 2, OVER_SHM) {
    struct rank parent = init(self);
    ncclComm_t child = NULL;
    if (self->rank == 0) {
        CHECK(ncclCommSplit(parent.comm, 0, 0, &child, NULL) == ncclInProgress);
        NCCL(ncclCommAbort(parent.comm));
        while (!strstr(ncclGetLastError(NULL), "aborted during ncclCommSplit"))
            base_sleep(MILLISECOND);
    }
    job_barrier();
    CHECK(!child);
    if (self->rank == 1)
        NCCL(ncclCommDestroy(parent.comm));
}

RANKS_TEST(a_group_of_inits_is_in_progress_and_takes_one_kind, 1, OVER_SHM) {
    ncclComm_t comms[2];
    ncclUniqueId id = rank_share_id(self, 0);
    NCCL(ncclGroupStart());
    NCCL(start_init(&comms[0], 2, id, 0));
    NCCL(ncclCommInitRank(&comms[1], 2, id, 1));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "blocking and non-blocking");
    CHECK(!comms[0] && !comms[1]);

    NCCL(ncclGroupStart());
    for (int r = 0; r < 2; r++)
        NCCL(start_init(&comms[r], 2, id, r));
    CHECK(ncclGroupEnd() == ncclInProgress);
    for (int r = 0; r < 2; r++)
        NCCL(rank_settle(comms[r], ncclInProgress));

    NCCL(ncclGroupStart());
    NCCL(ncclSend(NULL, 0, ncclInt8, 1, comms[0], NULL));
    NCCL(ncclSend(NULL, 0, ncclInt8, 0, self->comm, NULL));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "blocking and non-blocking");
    for (int r = 0; r < 2; r++)
        NCCL(ncclCommDestroy(comms[r]));
}

static void init_with_the_setting(int rank, void *blocking) {
    ncclComm_t comm;
    ncclUniqueId id;
    setenv("BRAID_DEVICE", "cpu", false);
    setenv("NCCL_COMM_BLOCKING", blocking, true);
    NCCL(ncclGetUniqueId(&id));
    if (strcmp(blocking, "1") == 0)
        NCCL(start_init(&comm, 1, id, rank));
    else
        CHECK(ncclCommInitRank(&comm, 1, id, rank) == ncclInProgress);
    NCCL(rank_settle(comm, ncclInProgress));
    NCCL(ncclCommDestroy(comm));
}

/* On the GPU, these inits also have no current context. */
static void the_setting_overrides_the_config(void **state) {
    (void)state;
    job_run(1, init_with_the_setting, "0");
    job_run(1, init_with_the_setting, "1");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_thread_starts_several_ranks_without_a_group),
        cmocka_unit_test(a_whole_life_is_polled),
        cmocka_unit_test(an_abort_ends_an_init_at_any_stage),
        cmocka_unit_test(an_init_that_fails_keeps_its_handle_and_its_error),
        cmocka_unit_test(a_split_gives_its_handle_when_the_parent_is_done),
        cmocka_unit_test(an_abort_ends_a_split_that_waits),
        cmocka_unit_test(a_group_of_inits_is_in_progress_and_takes_one_kind),
        cmocka_unit_test(the_setting_overrides_the_config),
    };
    return RUN_TESTS(tests, argc, argv);
}
