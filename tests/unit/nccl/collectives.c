/* Every operation gives exact results, on every wire that one host has. */
#include <stdlib.h>

#include "support/call.h"

#define EVERY_OPERATION(name, size, wire)                                                          \
    RANKS_TEST(name, size, wire) {                                                                 \
        call_try_all(self);                                                                        \
    }

EVERY_OPERATION(one_rank_copies, 1, OVER_SHM)
EVERY_OPERATION(two_ranks_agree_over_shared_memory, 2, OVER_SHM)
EVERY_OPERATION(two_ranks_agree_over_tcp, 2, OVER_TCP)
EVERY_OPERATION(three_ranks_agree_through_the_progress_threads, 3, OVER_SHM_COPIED)
EVERY_OPERATION(four_ranks_agree_over_tcp, 4, OVER_TCP)
EVERY_OPERATION(five_ranks_agree_on_three_hosts, 5, OVER_BOTH)

static void try_all(struct rank *self) {
    call_try_all(self);
}

/* A machine with few cores would otherwise have none. */
static void three_ranks_agree_through_tcp_threads(void **state) {
    (void)state;
    setenv("BRAID_TCP_THREADS", "2", 1);
    ranks_run(3, OVER_TCP, try_all);
    unsetenv("BRAID_TCP_THREADS");
}

RANKS_TEST(more_ranks_than_a_step_has_sources_agree, 18, OVER_SHM) {
    for (int operation = 0; operation < CALL_OPERATIONS; operation++)
        for (size_t count = 5; count < 10000; count *= 1000)
            call_try(self, (struct call){(enum call_operation)operation, ncclInt32, ncclSum, count,
                                         .root = 17});
}

RANKS_TEST(every_type_and_operator_reduces, 3, OVER_SHM) {
    static const enum call_operation operations[] = {ALL_REDUCE, REDUCE_SCATTER, REDUCE};
    for (int type = 0; type < ncclNumTypes; type++)
        for (int op = 0; op <= SCALED_SUM; op++)
            for (size_t i = 0; i < 2 * COUNT_OF(operations); i++)
                call_try(self,
                         (struct call){operations[i / 2], (ncclDataType_t)type, (ncclRedOp_t)op,
                                       i % 2 ? 150001 : 77, .root = op % 3, .in_place = type % 2});
}

RANKS_TEST(buffers_need_only_the_alignment_of_their_elements, 3, OVER_BOTH) {
    static const ncclDataType_t types[] = {ncclUint8, ncclFloat16, ncclFloat32, ncclInt64};
    for (size_t t = 0; t < COUNT_OF(types); t++)
        for (int operation = 0; operation < CALL_OPERATIONS; operation++)
            for (unsigned misalign = 1; misalign < 4; misalign++)
                call_try(self, (struct call){(enum call_operation)operation, types[t], ncclSum,
                                             misalign == 3 ? 70001 : 33, .root = 1,
                                             .in_place = misalign == 2, .misalign = misalign});
}

RANKS_TEST(counts_at_the_edges_of_packs_slots_and_rings_are_exact, 2, OVER_TCP) {
    for (size_t edge = 16; edge <= 8 << 20; edge *= 2)
        for (size_t count = edge - 1; count <= edge + 1; count++)
            call_try(self, (struct call){count % 3 ? ALL_REDUCE : SHIFT, ncclUint8, ncclSum, count,
                                         .root = 1});
}

/* Nothing waits between the calls, so a slot that is reused too early shows. */
RANKS_TEST(calls_back_to_back_keep_their_data_apart, 4, OVER_BOTH) {
    enum { CALLS = 150 };
    static struct call calls[CALLS];
    for (unsigned i = 0; i < CALLS; i++) {
        calls[i] = (struct call){(enum call_operation)(i % CALL_OPERATIONS), ncclInt32, ncclSum,
                                 i % 7 ? 1 + 37 * i : 90000 + i, .root = (int)i % 4};
        call_open(&calls[i], self);
        call_fill(&calls[i]);
    }
    for (unsigned i = 0; i < CALLS; i++)
        call_issue(&calls[i], self->stream);
    for (unsigned i = 0; i < CALLS; i++) {
        call_check(&calls[i]);
        call_close(&calls[i]);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_rank_copies),
        cmocka_unit_test(two_ranks_agree_over_shared_memory),
        cmocka_unit_test(two_ranks_agree_over_tcp),
        cmocka_unit_test(three_ranks_agree_through_the_progress_threads),
        cmocka_unit_test(four_ranks_agree_over_tcp),
        cmocka_unit_test(five_ranks_agree_on_three_hosts),
        cmocka_unit_test(three_ranks_agree_through_tcp_threads),
        cmocka_unit_test(more_ranks_than_a_step_has_sources_agree),
        cmocka_unit_test(every_type_and_operator_reduces),
        cmocka_unit_test(buffers_need_only_the_alignment_of_their_elements),
        cmocka_unit_test(counts_at_the_edges_of_packs_slots_and_rings_are_exact),
        cmocka_unit_test(calls_back_to_back_keep_their_data_apart),
    };
    return RUN_TESTS(tests, argc, argv);
}
