/* Communicators come and go, and the process ends up as it was. */
#include "support/call.h"
#include "support/usage.h"

/* By id and by split, blocking and not, destroyed and aborted. */
static void come_and_go(struct rank *self, int turn) {
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = turn % 3 != 0;
    ncclResult_t started = turn % 2
                               ? ncclCommSplit(self->comm, 0, 0, &comm, &config)
                               : ncclCommInitRankConfig(&comm, self->size, rank_share_id(self, 0),
                                                        self->rank, &config);
    NCCL(rank_settle(comm, started));
    struct rank made = rank_in(self, comm);
    call_try(&made, (struct call){ALL_REDUCE, ncclInt32, .count = 10});
    if (turn % 5 == 0)
        job_barrier();
    NCCL(turn % 5 ? ncclCommDestroy(comm) : ncclCommAbort(comm));
}

RANKS_TEST(a_thousand_communicators_leave_no_memory_descriptor_or_thread, 3, OVER_BOTH) {
    /* A pool keeps the most rings that were ever in use or closing at once, which timing decides.
     * One that leaked would take a gigabyte. */
    enum { WARM = 30, HEAP_SLACK = 16 << 10, SLOTS_SLACK = 128 << 20 };
    for (int turn = 0; turn < WARM; turn++)
        come_and_go(self, turn);
    struct usage before = usage_now();
    for (int turn = 0; turn < 1000; turn++)
        come_and_go(self, turn);
    /* Peers confirm a close, and threads end, a moment after the call has returned. */
    struct usage after = usage_now();
    for (int64_t deadline = base_now() + 20 * SECOND;
         after.threads > before.threads || after.descriptors > before.descriptors ||
         (!device_is_gpu() && after.heap > before.heap + HEAP_SLACK) ||
         after.slots > before.slots + SLOTS_SLACK;
         after = usage_now()) {
        if (base_now() > deadline)
            JOB_FAIL("threads %zu to %zu, descriptors %zu to %zu, heap %zu to %zu, slots %zu "
                     "to %zu",
                     before.threads, after.threads, before.descriptors, after.descriptors,
                     before.heap, after.heap, before.slots, after.slots);
        base_sleep(10 * MILLISECOND);
    }
    job_barrier();
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_thousand_communicators_leave_no_memory_descriptor_or_thread),
    };
    return RUN_TESTS(tests, argc, argv);
}
