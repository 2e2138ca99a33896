/* Communicators that are made of others, and the other ways to make one. */
#include <unistd.h>

#include "support/call.h"

static void use_and_destroy(struct rank *self, ncclComm_t comm, int rank, int size) {
    struct rank child = rank_in(self, comm);
    CHECK(child.rank == rank && child.size == size);
    call_try(&child, (struct call){ALL_GATHER, ncclInt32, .count = 100});
    NCCL(ncclCommDestroy(comm));
}

RANKS_TEST(a_split_orders_by_key_then_rank_and_leaves_out_nocolor, 5, OVER_BOTH) {
    static const int colors[] = {7, 0, 7, NCCL_SPLIT_NOCOLOR, 7};
    static const int keys[] = {5, 0, INT_MIN, 0, 5};
    static const int ranks[] = {1, 0, 0, 0, 2};
    ncclComm_t child = self->comm;
    NCCL(ncclCommSplit(self->comm, colors[self->rank], keys[self->rank], &child, NULL));
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    if (colors[self->rank] == NCCL_SPLIT_NOCOLOR)
        CHECK(!child);
    else
        use_and_destroy(self, child, ranks[self->rank], colors[self->rank] ? 3 : 1);
}

RANKS_TEST(children_outlive_their_parent_and_split_again, 4, OVER_TCP) {
    ncclComm_t child;
    ncclComm_t grandchild;
    NCCL(ncclCommSplit(self->comm, 0, -self->rank, &child, NULL));
    NCCL(ncclCommDestroy(self->comm));
    self->comm = child;
    NCCL(ncclCommSplit(child, self->rank % 2, 0, &grandchild, NULL));
    use_and_destroy(self, grandchild, self->rank < 2, 2);
}

RANKS_TEST(a_group_holds_several_splits_of_one_parent, 4, OVER_BOTH) {
    ncclComm_t children[3];
    NCCL(ncclGroupStart());
    NCCL(ncclCommSplit(self->comm, self->rank % 2, 0, &children[0], NULL));
    NCCL(ncclCommSplit(self->comm, self->rank / 2, 0, &children[1], NULL));
    NCCL(ncclCommSplit(self->comm, self->rank / 2, 0, &children[2], NULL));
    NCCL(ncclGroupEnd());
    use_and_destroy(self, children[0], self->rank / 2, 2);
    use_and_destroy(self, children[1], self->rank % 2, 2);
    use_and_destroy(self, children[2], self->rank % 2, 2);
}

RANKS_TEST(one_thread_splits_its_several_ranks_in_a_group, 1, OVER_SHM) {
    ncclComm_t parents[3];
    ncclComm_t children[3];
    NCCL(ncclCommInitAll(parents, 3, (int[3]){0}));
    NCCL(ncclGroupStart());
    for (int r = 0; r < 3; r++)
        NCCL(ncclCommSplit(parents[r], 0, -r, &children[r], NULL));
    NCCL(ncclGroupEnd());
    for (int r = 0; r < 3; r++) {
        CHECK(rank_in(self, children[r]).rank == 2 - r);
        NCCL(ncclCommDestroy(parents[r]));
        NCCL(ncclCommDestroy(children[r]));
    }
}

RANKS_TEST(a_split_that_is_dropped_with_its_group_leaves_no_trace, 2, OVER_SHM) {
    ncclComm_t child;
    if (self->rank == 0) {
        void *word = device_allocate(sizeof(int));
        NCCL(ncclGroupStart());
        NCCL(ncclCommSplit(self->comm, 0, 0, &child, NULL));
        NCCL(ncclBcast(word, 1, ncclInt32, 0, self->comm, self->stream));
        REFUSED(ncclGroupEnd(), ncclInvalidUsage, "both make communicators and communicate");
        CHECK(!child);
        NCCL(ncclMemFree(word));
    }
    REFUSED(ncclCommSplit(self->comm, -2, 0, &child, NULL), ncclInvalidArgument, "color is -2");
    NCCL(ncclCommSplit(self->comm, 0, 0, &child, NULL));
    use_and_destroy(self, child, self->rank, 2);
}

RANKS_TEST(a_split_names_a_rank_that_will_never_call_it, 3, OVER_TCP) {
    ncclComm_t child;
    ncclComm_t whole;
    NCCL(ncclCommSplit(self->comm, 0, 0, &whole, NULL));
    job_barrier();
    if (self->rank == 1)
        NCCL(ncclCommAbort(whole));
    else
        REFUSED(ncclCommSplit(whole, 0, 0, &child, NULL), ncclRemoteError, "needs rank 1 (host");
    job_barrier();
    if (self->rank == 1)
        _exit(0);
    REFUSED(ncclCommSplit(self->comm, 0, 0, &child, NULL), ncclRemoteError, "needs rank 1 (host");
    CHECK(!child);
    NCCL(ncclCommAbort(whole));
}

RANKS_TEST(an_init_in_a_group_keeps_its_own_copy_of_the_id_and_config, 2, OVER_SHM) {
    ncclComm_t comm;
    ncclUniqueId id = rank_share_id(self, 0);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    NCCL(ncclGroupStart());
    NCCL(ncclCommInitRankScalable(&comm, 2, self->rank, 1, &id, &config));
    REFUSED(ncclCommCount(comm, &(int){0}), ncclInvalidArgument, "until the group");
    memset(&id, 0, sizeof id);
    memset(&config, 0, sizeof config);
    NCCL(ncclGroupEnd());
    use_and_destroy(self, comm, self->rank, 2);
}

RANKS_TEST(a_scalable_init_closes_the_ids_that_it_does_not_use, 3, OVER_BOTH) {
    ncclComm_t comm;
    ncclUniqueId ids[] = {rank_share_id(self, 1), rank_share_id(self, 2)};
    REFUSED(ncclCommInitRankScalable(&comm, 3, 0, 4, ids, NULL), ncclInvalidArgument, "nId is 4");
    NCCL(ncclCommInitRankScalable(&comm, 3, self->rank, 2, ids, NULL));
    use_and_destroy(self, comm, self->rank, 3);
    if (self->rank == 2)
        CHECK(ncclCommInitRank(&comm, 1, ids[1], 0) != ncclSuccess);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_split_orders_by_key_then_rank_and_leaves_out_nocolor),
        cmocka_unit_test(children_outlive_their_parent_and_split_again),
        cmocka_unit_test(a_group_holds_several_splits_of_one_parent),
        cmocka_unit_test(one_thread_splits_its_several_ranks_in_a_group),
        cmocka_unit_test(a_split_that_is_dropped_with_its_group_leaves_no_trace),
        cmocka_unit_test(a_split_names_a_rank_that_will_never_call_it),
        cmocka_unit_test(an_init_in_a_group_keeps_its_own_copy_of_the_id_and_config),
        cmocka_unit_test(a_scalable_init_closes_the_ids_that_it_does_not_use),
    };
    return RUN_TESTS(tests, argc, argv);
}
