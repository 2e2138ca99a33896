/* Buffers that overlap other than in NCCL's in-place forms: the right data, or an error that names
 * the overlap, at every size alike. */
#include <stdlib.h>

#include "support/call.h"

enum { RANKS = 3, LARGEST = 3 << 19, ROOM = 5 * LARGEST };
static const size_t counts[] = {16 << 10, LARGEST};

static uint32_t *memory, *image;

static uint32_t value(int rank, size_t index) {
    return (uint32_t)index * 2654435761U + (uint32_t)rank * 40503U;
}

static uint32_t sum_of(size_t index) {
    return value(0, index) + value(1, index) + value(2, index);
}

/* Afterwards the test changes `image` into what it expects. */
static void fill(const struct rank *self, size_t count) {
    memory = memory ? memory : device_allocate(ROOM * sizeof *memory);
    CHECK((image = image ? image : malloc(ROOM * sizeof *image)));
    for (size_t i = 0; i < 5 * count; i++)
        image[i] = value(self->rank, i);
    device_put(memory, image, 5 * count * sizeof *image, self->stream);
}

static void expect(size_t at, size_t count, int rank, size_t from) {
    for (size_t i = 0; i < count; i++)
        image[at + i] = rank < RANKS ? value(rank, from + i) : sum_of(from + i);
}

static void check(const struct rank *self, size_t count) {
    uint32_t *got = malloc(5 * count * sizeof *got);
    CHECK(got);
    device_get(got, memory, 5 * count * sizeof *got, self->stream);
    for (size_t i = 0; i < 5 * count; i++)
        if (got[i] != image[i])
            JOB_FAIL("with a count of %zu, element %zu is wrong", count, i);
    free(got);
}

#define ON(self) (self)->comm, (self)->stream

static void pass_on(const struct rank *self, size_t count, size_t shift, bool receives_first) {
    NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        if (i == receives_first)
            NCCL(ncclSend(memory, count, ncclUint32, (self->rank + 1) % RANKS, ON(self)));
        else
            NCCL(ncclRecv(memory + shift, count, ncclUint32, (self->rank + 2) % RANKS, ON(self)));
    }
    NCCL(ncclGroupEnd());
}

RANKS_TEST(a_send_and_a_receive_may_share_a_buffer, RANKS, OVER_BOTH) {
    for (size_t i = 0; i < 2 * COUNT_OF(counts); i++) {
        size_t count = counts[i / 2];
        size_t shift = i % 2 ? count / 2 + 1 : 0;
        fill(self, count);
        if (self->rank == 1)
            base_sleep(20 * MILLISECOND);
        pass_on(self, count, shift, i % 2);
        expect(shift, count, (self->rank + 2) % RANKS, 0);
        check(self, count);
    }
}

GPU_RANKS_TEST(so_they_may_in_a_graph, RANKS, OVER_BOTH) {
    fill(self, LARGEST);
    device_capture(self->stream);
    pass_on(self, LARGEST, 0, false);
    struct device_graph graph = device_end_capture(self->stream);
    device_replay(graph, self->stream);
    device_replay(graph, self->stream);
    expect(0, LARGEST, (self->rank + 1) % RANKS, 0);
    check(self, LARGEST);
    device_forget(graph);
}

static void try_shifted(const struct rank *self, enum call_operation operation, size_t count,
                        size_t in, size_t out) {
    size_t own = in + (size_t)self->rank * count;
    fill(self, count);
    if (operation == ALL_REDUCE) {
        NCCL(ncclAllReduce(memory + in, memory + out, count, ncclUint32, ncclSum, ON(self)));
        expect(out, count, RANKS, in);
    } else if (operation == REDUCE_SCATTER) {
        NCCL(ncclReduceScatter(memory + in, memory + out, count, ncclUint32, ncclSum, ON(self)));
        expect(out, count, RANKS, own);
    } else if (operation == REDUCE) {
        NCCL(ncclReduce(memory + in, memory + out, count, ncclUint32, ncclSum, 1, ON(self)));
        expect(out, self->rank == 1 ? count : 0, RANKS, in);
    } else if (operation == BROADCAST) {
        NCCL(ncclBroadcast(memory + in, memory + out, count, ncclUint32, 1, ON(self)));
        expect(out, count, 1, in);
    } else if (operation == SCATTER) {
        NCCL(ncclScatter(memory + in, memory + out, count, ncclUint32, 1, ON(self)));
        expect(out, count, 1, own);
    } else {
        NCCL(operation == ALL_GATHER
                 ? ncclAllGather(memory + in, memory + out, count, ncclUint32, ON(self))
             : operation == GATHER
                 ? ncclGather(memory + in, memory + out, count, ncclUint32, 1, ON(self))
                 : ncclAlltoAll(memory + in, memory + out, count, ncclUint32, ON(self)));
        for (int rank = 0; rank < RANKS && (operation != GATHER || self->rank == 1); rank++)
            expect(out + (size_t)rank * count, count, rank, operation == ALL_TO_ALL ? own : in);
    }
    check(self, count);
}

RANKS_TEST(every_collective_reads_its_input_before_it_writes_over_it, RANKS, OVER_SHM) {
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        for (enum call_operation operation = 0; operation < SHIFT; operation++) {
            try_shifted(self, operation, counts[i], 0, counts[i] / 2 + 1);
            /* That is in place on rank 0 alone. */
            if (operation == ALL_GATHER || operation == REDUCE_SCATTER)
                try_shifted(self, operation, counts[i], 0, 0);
        }
    }
}

RANKS_TEST(a_group_of_collectives_that_share_buffers_runs_them_in_order, RANKS, OVER_SHM) {
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        size_t count = counts[i];
        fill(self, count);
        NCCL(ncclGroupStart());
        NCCL(ncclReduceScatter(memory, memory + 4 * count, count, ncclUint32, ncclSum, ON(self)));
        NCCL(ncclAllGather(memory + 4 * count, memory, count, ncclUint32, ON(self)));
        NCCL(ncclGroupEnd());
        expect(0, RANKS * count, RANKS, 0);
        expect(4 * count, count, RANKS, (size_t)self->rank * count);
        check(self, count);
    }
}

RANKS_TEST(of_two_receives_into_one_place_the_later_stays, RANKS, OVER_SHM) {
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        size_t count = counts[i];
        fill(self, count);
        if (self->rank == 1)
            base_sleep(20 * MILLISECOND);
        NCCL(ncclGroupStart());
        if (self->rank)
            NCCL(ncclSend(memory, count, ncclUint32, 0, ON(self)));
        for (int from = 1; from < RANKS && self->rank == 0; from++) {
            NCCL(ncclRecv(memory + from, count, ncclUint32, from, ON(self)));
            expect((size_t)from, count, from, 0);
        }
        NCCL(ncclGroupEnd());
        check(self, count);
    }
}

RANKS_TEST(a_message_to_oneself_may_move_within_its_buffer, 1, OVER_SHM) {
    fill(self, LARGEST);
    NCCL(ncclGroupStart());
    NCCL(ncclSend(memory, LARGEST, ncclUint32, 0, ON(self)));
    NCCL(ncclRecv(memory + 5, LARGEST, ncclUint32, 0, ON(self)));
    NCCL(ncclGroupEnd());
    expect(5, LARGEST, 0, 0);
    check(self, LARGEST);
}

RANKS_TEST(what_has_no_right_answer_is_refused_and_named, 2, OVER_SHM) {
    ncclComm_t other;
    NCCL(ncclCommSplit(self->comm, 0, 0, &other, NULL));
    fill(self, 64);
    NCCL(ncclGroupStart());
    NCCL(ncclRecv(memory, 8, ncclUint32, !self->rank, ON(self)));
    NCCL(ncclAllReduce(memory + 7, memory + 32, 8, ncclUint32, ncclSum, ON(self)));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage,
            ") overlaps Recv's recvbuff (call 1 of the group, 32");
    NCCL(ncclGroupStart());
    NCCL(ncclRecv(memory, 8, ncclUint32, !self->rank, ON(self)));
    NCCL(ncclSend(memory, 8, ncclUint32, !self->rank, other, self->stream));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "Send's sendbuff (call 2 of the group, 32 bytes at");
    REFUSED(braidAllReduceRmsNorm(memory, memory, memory + 4, memory + 64, 2, 8, 0, ncclFloat32,
                                  ON(self)),
            ncclInvalidUsage, "AllReduce's residual (64 bytes at");
    check(self, 64);
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    NCCL(ncclCommDestroy(other));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_send_and_a_receive_may_share_a_buffer),
        cmocka_unit_test(so_they_may_in_a_graph),
        cmocka_unit_test(every_collective_reads_its_input_before_it_writes_over_it),
        cmocka_unit_test(a_group_of_collectives_that_share_buffers_runs_them_in_order),
        cmocka_unit_test(of_two_receives_into_one_place_the_later_stays),
        cmocka_unit_test(a_message_to_oneself_may_move_within_its_buffer),
        cmocka_unit_test(what_has_no_right_answer_is_refused_and_named),
    };
    return RUN_TESTS(tests, argc, argv);
}
