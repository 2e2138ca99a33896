/* Groups, sends and receives, and the order of calls. */
#include "support/call.h"

static void open_all(struct call *calls, size_t count, const struct rank *self) {
    for (size_t i = 0; i < count; i++) {
        calls[i].seed = (uint32_t)i;
        call_open(&calls[i], self);
        call_fill(&calls[i]);
    }
    device_wait(self->stream);
}

static void check_all(struct call *calls, size_t count) {
    for (size_t i = 0; i < count; i++)
        call_check(&calls[i]);
    for (size_t i = 0; i < count; i++)
        call_close(&calls[i]);
}

/* On the GPU, these sizes travel as a small argument, as a large one, and through device memory. */
RANKS_TEST(a_group_may_mix_any_number_of_collectives_and_messages, 3, OVER_BOTH) {
    static struct call calls[200];
    for (size_t count = 2; count <= COUNT_OF(calls); count *= 3) {
        for (size_t i = 0; i < count; i++)
            calls[i] = (struct call){(enum call_operation)(i % CALL_OPERATIONS), ncclFloat32,
                                     i % 4 ? ncclSum : SCALED_SUM, i % 11 == 1 ? 200000 : 10 * i,
                                     .root = (int)i % 3};
        open_all(calls, count, self);
        NCCL(ncclGroupStart());
        for (size_t i = 0; i < count; i++)
            call_issue(&calls[i], self->stream);
        NCCL(ncclGroupEnd());
        check_all(calls, count);
    }
}

RANKS_TEST(messages_larger_than_the_rings_all_progress_together, 4, OVER_TCP) {
    struct call calls[4];
    for (int i = 0; i < 4; i++)
        calls[i] = (struct call){SHIFT, ncclUint8, .count = 9 << 20, .root = i};
    open_all(calls, 4, self);
    NCCL(ncclGroupStart());
    for (int i = 0; i < 4; i++)
        call_issue(&calls[(i + self->rank) % 4], self->stream);
    NCCL(ncclGroupEnd());
    check_all(calls, 4);
}

RANKS_TEST(messages_match_in_order_however_the_two_ends_group_them, 2, OVER_TCP) {
    static const size_t counts[] = {3, 0, 600000, 1, 40000, 2};
    struct call calls[COUNT_OF(counts)];
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        calls[i] = (struct call){BROADCAST, ncclInt32, .count = counts[i], .in_place = true};
    open_all(calls, COUNT_OF(calls), self);
    if (self->rank == 0)
        NCCL(ncclGroupStart());
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        void *buffer = counts[i] ? calls[i].memory + calls[i].output_at : NULL;
        NCCL(self->rank ? ncclRecv(buffer, counts[i], ncclInt32, 0, self->comm, self->stream)
                        : ncclSend(buffer, counts[i], ncclInt32, 1, self->comm, self->stream));
    }
    if (self->rank == 0)
        NCCL(ncclGroupEnd());
    check_all(calls, COUNT_OF(calls));
}

RANKS_TEST(a_small_send_does_not_wait_for_its_receive, 2, OVER_TCP) {
    void *word = device_allocate(2 * sizeof(int));
    int got[2] = {self->rank, -1};
    device_put(word, got, sizeof got, self->stream);
    NCCL(ncclSend(word, 1, ncclInt32, !self->rank, self->comm, self->stream));
    NCCL(ncclRecv((int *)word + 1, 1, ncclInt32, !self->rank, self->comm, self->stream));
    device_get(got, word, sizeof got, self->stream);
    CHECK(got[1] == !self->rank);
    NCCL(ncclMemFree(word));
}

RANKS_TEST(a_group_spans_communicators_and_streams_in_any_order, 2, OVER_TCP) {
    struct rank other = *self;
    cudaStream_t streams[] = {self->stream, device_stream()};
    struct call calls[4];
    NCCL(ncclCommInitRank(&other.comm, 2, rank_share_id(self, 1), self->rank));
    for (int i = 0; i < 4; i++)
        calls[i] = (struct call){ALL_REDUCE, ncclInt32, .count = 2000000 + (size_t)i};
    open_all(calls, 2, self);
    open_all(calls + 2, 2, &other);
    NCCL(ncclGroupStart());
    for (int i = 0; i < 4; i++)
        call_issue(&calls[(i + 2 * self->rank) % 4], streams[i % 2]);
    NCCL(ncclGroupEnd());
    check_all(calls, 4);
    NCCL(ncclCommDestroy(other.comm));
}

RANKS_TEST(calls_on_different_streams_run_in_the_order_of_issue, 2, OVER_SHM) {
    cudaStream_t streams[] = {device_stream(), NULL, self->stream};
    struct call calls[30];
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        calls[i] = (struct call){ALL_REDUCE, ncclInt32, .count = i % 3 ? 100 + i : 500000};
    open_all(calls, COUNT_OF(calls), self);
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        call_issue(&calls[i], streams[i % 3]);
    check_all(calls, COUNT_OF(calls));
}

RANKS_TEST(one_thread_makes_and_drives_several_ranks, 1, OVER_SHM) {
    enum { RANKS = 3 };
    struct rank ranks[RANKS];
    struct call calls[RANKS];
    ncclComm_t comms[RANKS];
    NCCL(ncclCommInitAll(comms, RANKS, (int[RANKS]){0}));
    for (int r = 0; r < RANKS; r++) {
        ranks[r] = (struct rank){r, RANKS, comms[r], self->stream};
        calls[r] = (struct call){ALL_REDUCE, ncclInt32, .count = 3000000};
        open_all(&calls[r], 1, &ranks[r]);
    }
    NCCL(ncclGroupStart());
    for (int r = 0; r < RANKS; r++)
        call_issue(&calls[r], self->stream);
    NCCL(ncclGroupEnd());
    check_all(calls, RANKS);
    for (int r = 0; r < RANKS; r++)
        NCCL(ncclCommDestroy(comms[r]));
}

RANKS_TEST(an_error_in_a_group_drops_its_work_and_is_returned_again, 2, OVER_SHM) {
    void *word = device_allocate(sizeof(int));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no ncclGroupStart");
    NCCL(ncclGroupStart());
    NCCL(ncclGroupStart());
    if (self->rank == 0)
        NCCL(ncclAllReduce(word, word, 1, ncclInt32, ncclSum, self->comm, self->stream));
    REFUSED(ncclSend(word, 1, ncclInt32, 2, self->comm, self->stream), ncclInvalidArgument, "peer");
    NCCL(ncclGroupEnd());
    REFUSED(ncclGroupEnd(), ncclInvalidArgument, "peer");
    REFUSED(ncclSend(word, 1, ncclInt32, self->rank, self->comm, self->stream), ncclInvalidUsage,
            "no matching receive");
    call_try(self, (struct call){ALL_GATHER, ncclInt32, .count = 5});
    NCCL(ncclMemFree(word));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_group_may_mix_any_number_of_collectives_and_messages),
        cmocka_unit_test(messages_larger_than_the_rings_all_progress_together),
        cmocka_unit_test(messages_match_in_order_however_the_two_ends_group_them),
        cmocka_unit_test(a_small_send_does_not_wait_for_its_receive),
        cmocka_unit_test(a_group_spans_communicators_and_streams_in_any_order),
        cmocka_unit_test(calls_on_different_streams_run_in_the_order_of_issue),
        cmocka_unit_test(one_thread_makes_and_drives_several_ranks),
        cmocka_unit_test(an_error_in_a_group_drops_its_work_and_is_returned_again),
    };
    return RUN_TESTS(tests, argc, argv);
}
