/* Jobs that go on: revoke, shrink and grow. */
#include <stdlib.h>
#include <unistd.h>

#include "support/call.h"

/* The child takes the parent's place. */
static void adopt(struct rank *self, ncclComm_t child, int rank, int size) {
    NCCL(ncclCommDestroy(self->comm));
    self->comm = child;
    struct rank now = rank_in(self, child);
    CHECK(now.rank == rank && now.size == size);
    call_try(&now, (struct call){ALL_REDUCE, ncclInt32, .count = 200000});
}

static ncclResult_t sum(const struct rank *self) {
    static void *word;
    word = word ? word : device_allocate(sizeof(int));
    return ncclAllReduce(word, word, 1, ncclInt32, ncclSum, self->comm, self->stream);
}

RANKS_TEST(survivors_shrink_twice_as_each_rank_0_dies, 4, OVER_BOTH) {
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    job_barrier();
    for (int lost = 0; lost < 2; lost++) {
        ncclComm_t child;
        if (self->rank == lost) {
            NCCL(ncclCommFinalize(self->comm));
            _exit(0);
        }
        REFUSED(rank_await_error(self->comm, sum(self)), ncclRemoteError, "rank 0 (host host0");
        NCCL(ncclCommShrink(self->comm, (int[]){0}, 1, &child, NULL,
                            lost ? NCCL_SHRINK_DEFAULT : NCCL_SHRINK_ABORT));
        device_wait(self->stream);
        NCCL(ncclCommFinalize(self->comm));
        adopt(self, child, self->rank - lost - 1, 3 - lost);
    }
}

RANKS_TEST(a_shrink_needs_nothing_of_the_excluded_and_spares_the_parent, 4, OVER_TCP) {
    ncclComm_t children[3] = {NULL};
    if (self->rank % 2 == 0)
        NCCL(ncclCommShrink(self->comm, (int[]){3, 1}, 2, &children[0], NULL, 0));
    /* The ranks have now made different numbers of shrinks. */
    for (int i = 1; i < 3 && self->rank != 3; i++)
        NCCL(ncclCommShrink(self->comm, (int[]){3}, 1, &children[i], NULL, 0));
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    for (int i = 0; i < 3; i++) {
        if (!children[i])
            continue;
        struct rank child = rank_in(self, children[i]);
        CHECK(child.rank == (i ? self->rank : self->rank / 2));
        call_try(&child, (struct call){ALL_GATHER, ncclInt32, .count = 100});
        NCCL(ncclCommDestroy(children[i]));
    }
}

RANKS_TEST(a_shrink_names_a_survivor_that_aborts_instead, 3, OVER_TCP) {
    ncclComm_t child;
    job_barrier();
    if (self->rank == 0) {
        REFUSED(ncclCommShrink(self->comm, (int[]){2}, 1, &child, NULL, 0), ncclRemoteError,
                "ncclCommShrink needs rank 1 (host host1");
        CHECK(!child && strstr(ncclGetLastError(NULL), "it aborted its communicator"));
    }
    NCCL(ncclCommAbort(self->comm));
    self->comm = NULL;
    job_barrier();
}

RANKS_TEST(bad_arguments_to_shrink_revoke_and_grow_are_named, 3, OVER_SHM) {
    ncclComm_t comm = self->comm;
    ncclComm_t child;
    int other = (self->rank + 1) % 3;
    REFUSED(ncclCommShrink(comm, &other, 0, &child, NULL, 0), ncclInvalidArgument, "Count is 0");
    REFUSED(ncclCommShrink(comm, NULL, 1, &child, NULL, 0), ncclInvalidArgument, "List is NULL");
    REFUSED(ncclCommShrink(comm, &self->rank, 1, &child, NULL, 0), ncclInvalidArgument, "itself");
    REFUSED(ncclCommShrink(comm, (int[]){3}, 1, &child, NULL, 1), ncclInvalidArgument, "rank is 3");
    REFUSED(ncclCommShrink(comm, &other, 1, &child, NULL, 2), ncclInvalidArgument, "Flags is 2");
    REFUSED(ncclCommRevoke(comm, 1), ncclInvalidArgument, "revokeFlags is 1");
    REFUSED(ncclCommGrow(comm, 3, NULL, -1, &child, NULL), ncclInvalidArgument, "nRanks is 3");
    REFUSED(ncclCommGrow(comm, 4, NULL, 0, &child, NULL), ncclInvalidArgument, "passes -1");
    REFUSED(ncclCommGrow(NULL, 4, NULL, 3, &child, NULL), ncclInvalidArgument, "id is NULL");
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
}

static void *revoke_soon(void *comm) {
    base_sleep(50 * MILLISECOND);
    NCCL(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

RANKS_TEST(a_revoke_releases_a_call_and_leaves_a_parent, 2, OVER_TCP) {
    ncclComm_t child;
    ncclResult_t state;
    pthread_t thread;
    job_barrier();
    CHECK(pthread_create(&thread, NULL, revoke_soon, self->comm) == 0);
    if (self->rank == 0)
        CHECK(sum(self) != ncclSuccess || device_is_gpu());
    device_wait(self->stream);
    CHECK(pthread_join(thread, NULL) == 0);
    NCCL(ncclCommGetAsyncError(self->comm, &state));
    CHECK(state == ncclSuccess);
    REFUSED(sum(self), ncclInvalidUsage, "revoked");
    REFUSED(ncclCommRevoke(self->comm, 0), ncclInvalidArgument, "revoked already");
    REFUSED(ncclCommFinalize(self->comm), ncclInvalidArgument, "revoked already");
    NCCL(ncclCommSplit(self->comm, 0, -self->rank, &child, NULL));
    adopt(self, child, !self->rank, 2);
}

GPU_RANKS_TEST(a_shrink_that_aborts_releases_kernels_that_wait_for_a_live_rank, 3, OVER_BOTH) {
    ncclComm_t child;
    if (self->rank != 1) {
        NCCL(sum(self));
        CHECK(device_query(self->stream) == DEVICE_BUSY);
    }
    job_barrier();
    if (self->rank != 1) {
        NCCL(ncclCommShrink(self->comm, (int[]){1}, 1, &child, NULL, NCCL_SHRINK_ABORT));
        adopt(self, child, self->rank / 2, 2);
    }
    job_barrier();
}

/* The job's last ranks play the newcomers. */
static void grow_by_one(struct rank *self, ncclComm_t *members, int size, ncclConfig_t *config) {
    ncclUniqueId id = {0};
    ncclComm_t grown = NULL;
    ncclResult_t got = ncclSuccess;
    if (self->rank == 1)
        NCCL(ncclCommGetUniqueId(*members, &id));
    job_share(&id, sizeof id, 1);
    if (self->rank < size)
        got = ncclCommGrow(*members, size + 1, self->rank == 1 ? &id : NULL, -1, &grown, config);
    else if (self->rank == size)
        got = ncclCommGrow(NULL, size + 1, &id, size, &grown, config);
    else
        return;
    CHECK((got == ncclInProgress) == (config != NULL));
    NCCL(rank_settle(grown, got));
    NCCL(ncclCommDestroy(*members));
    *members = grown;
    struct rank now = rank_in(self, grown);
    CHECK(now.rank == self->rank && now.size == size + 1);
    call_try(&now, (struct call){ALL_GATHER, ncclInt32, .count = 100});
}

RANKS_TEST(a_communicator_grows_twice_and_its_ranks_keep_their_numbers, 4, OVER_BOTH) {
    ncclComm_t members;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    NCCL(ncclCommSplit(self->comm, self->rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &members, NULL));
    grow_by_one(self, &members, 2, NULL);
    /* A grow must not go to the standing rendezvous, where nothing would answer. */
    CHECK(setenv("NCCL_COMM_ID", "127.0.0.1:1", 1) == 0);
    grow_by_one(self, &members, 3, &config);
    NCCL(ncclCommDestroy(members));
}

/* PyTorch polls the parent and then the child, and aborts the parent without waiting for a peer. */
static ncclComm_t succeed(ncclComm_t parent, ncclResult_t returned, ncclComm_t child) {
    NCCL(rank_settle(parent, returned));
    NCCL(rank_settle(child, ncclInProgress));
    NCCL(ncclCommAbort(parent));
    return child;
}

/* The calls of PyTorch 2.15's reconfigure(). Rank 1 is dropped, and rank 4 takes its place. */
RANKS_TEST(members_grow_with_the_id_that_one_made_and_none_passes, 5, OVER_BOTH) {
    ncclComm_t comm;
    ncclComm_t child;
    ncclUniqueId id = {0};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    bool joins = self->rank == 4;
    NCCL(ncclCommSplit(self->comm, joins ? NCCL_SPLIT_NOCOLOR : 0, 0, &comm, &config));
    job_barrier();
    if (self->rank == 1) {
        NCCL(ncclCommAbort(comm));
    } else if (!joins) {
        NCCL(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
        ncclResult_t got = ncclCommShrink(comm, (int[]){1}, 1, &child, &config, NCCL_SHRINK_ABORT);
        comm = succeed(comm, got, child);
    }
    if (self->rank == 0)
        NCCL(ncclCommGetUniqueId(comm, &id));
    job_share(&id, sizeof id, 0);
    if (self->rank == 1)
        return;
    if (joins) {
        ncclResult_t got = ncclCommGrow(NULL, 4, &id, 3, &comm, &config);
        NCCL(rank_settle(comm, got));
    } else {
        ncclResult_t got = ncclCommGrow(comm, 4, NULL, -1, &child, &config);
        comm = succeed(comm, got, child);
    }
    struct rank now = rank_in(self, comm);
    CHECK(now.rank == MAX(self->rank - 1, 0) && now.size == 4);
    call_try(&now, (struct call){ALL_GATHER, ncclInt32, .count = 100});
    NCCL(ncclCommDestroy(comm));
}

RANKS_TEST(a_lone_member_grows_with_its_latest_id_and_only_once, 2, OVER_TCP) {
    ncclComm_t lone;
    ncclComm_t grown;
    ncclUniqueId id = {0};
    NCCL(ncclCommSplit(self->comm, self->rank ? NCCL_SPLIT_NOCOLOR : 0, 0, &lone, NULL));
    for (int made = 0; made < 2 && lone; made++)
        NCCL(ncclCommGetUniqueId(lone, &id));
    job_share(&id, sizeof id, 0);
    NCCL(ncclCommGrow(lone, 2, lone ? NULL : &id, lone ? -1 : 1, &grown, NULL));
    struct rank now = rank_in(self, grown);
    call_try(&now, (struct call){ALL_GATHER, ncclInt32, .count = 100});
    NCCL(ncclCommDestroy(grown));
    if (!lone)
        return;
    REFUSED(ncclCommGrow(lone, 2, NULL, -1, &grown, NULL), ncclInvalidArgument, "uniqueId is NULL");
    NCCL(ncclCommDestroy(lone));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(survivors_shrink_twice_as_each_rank_0_dies),
        cmocka_unit_test(a_shrink_needs_nothing_of_the_excluded_and_spares_the_parent),
        cmocka_unit_test(a_shrink_names_a_survivor_that_aborts_instead),
        cmocka_unit_test(bad_arguments_to_shrink_revoke_and_grow_are_named),
        cmocka_unit_test(a_revoke_releases_a_call_and_leaves_a_parent),
        cmocka_unit_test(a_shrink_that_aborts_releases_kernels_that_wait_for_a_live_rank),
        cmocka_unit_test(a_communicator_grows_twice_and_its_ranks_keep_their_numbers),
        cmocka_unit_test(members_grow_with_the_id_that_one_made_and_none_passes),
        cmocka_unit_test(a_lone_member_grows_with_its_latest_id_and_only_once),
    };
    return RUN_TESTS(tests, argc, argv);
}
