/* Communicators end, well and badly, and nothing hangs. */
#include <unistd.h>

#include "support/call.h"

/* In host memory the call gives the error. On the GPU it comes later, and the stream is held. */
static void expect_failure(struct rank *self, ncclResult_t got, ncclResult_t code,
                           const char *words) {
    REFUSED(rank_await_error(self->comm, got), code, words);
    CHECK(!device_is_gpu() || device_query(self->stream) == DEVICE_BUSY);
    NCCL(ncclCommAbort(self->comm));
    self->comm = NULL;
    device_wait(self->stream);
}

static ncclResult_t all_reduce(struct rank *self, size_t count) {
    static void *buffer;
    buffer = buffer ? buffer : device_allocate(1024);
    return ncclAllReduce(buffer, buffer, count, ncclUint8, ncclSum, self->comm, self->stream);
}

static void outlive_a_peer(struct rank *self) {
    job_barrier();
    if (self->rank == 1)
        _exit(0);
    expect_failure(self, all_reduce(self, 8), ncclRemoteError, "needs rank 1 (host host");
}

RANKS_TEST(a_peer_that_vanishes_from_shared_memory_is_named, 2, OVER_SHM) {
    outlive_a_peer(self);
}

RANKS_TEST(a_peer_that_vanishes_from_tcp_is_named, 2, OVER_TCP) {
    outlive_a_peer(self);
}

RANKS_TEST(a_peer_that_aborts_is_named, 2, OVER_TCP) {
    job_barrier();
    if (self->rank == 0) {
        expect_failure(self, all_reduce(self, 8), ncclRemoteError, "aborted its communicator");
        return;
    }
    NCCL(ncclCommAbort(self->comm));
    self->comm = NULL;
}

RANKS_TEST(calls_that_differ_are_both_shown, 2, OVER_SHM) {
    expect_failure(self, all_reduce(self, 8 + (size_t)self->rank), ncclInvalidUsage,
                   self->rank ? "rank 0 is in AllReduce(count 8, uint8, sum)"
                              : "rank 1 is in AllReduce(count 9, uint8, sum)");
}

static void *abort_soon(void *comm) {
    base_sleep(200 * MILLISECOND);
    NCCL(ncclCommAbort(comm));
    return NULL;
}

RANKS_TEST(abort_from_another_thread_releases_a_call_that_waits, 2, OVER_TCP) {
    if (self->rank == 0) {
        pthread_t thread;
        /* Held in a group, the call keeps the communicator alive however late this thread runs. */
        NCCL(ncclGroupStart());
        NCCL(all_reduce(self, 8));
        CHECK(pthread_create(&thread, NULL, abort_soon, self->comm) == 0);
        ncclResult_t got = ncclGroupEnd();
        CHECK(got == ncclInvalidUsage || (device_is_gpu() && got == ncclSuccess));
        device_wait(self->stream);
        CHECK(pthread_join(thread, NULL) == 0);
        self->comm = NULL;
    }
    job_barrier();
}

RANKS_TEST(a_rank_may_exit_before_its_last_data_is_received, 2, OVER_TCP) {
    struct call call = {BROADCAST, ncclInt32, .count = 1000};
    if (self->rank == 1)
        base_sleep(200 * MILLISECOND);
    call_try(self, call);
    if (self->rank == 0)
        self->comm = NULL;
}

GPU_RANKS_TEST(a_rank_may_exit_before_its_last_kernel_starts, 2, OVER_TCP) {
    struct call call = {BROADCAST, ncclInt32, .count = 1000};
    call_open(&call, self);
    call_fill(&call);
    if (self->rank == 0)
        device_dawdle(self->stream);
    call_issue(&call, self->stream);
    if (self->rank == 0)
        self->comm = NULL;
    else
        call_check(&call);
}

RANKS_TEST(a_finalized_communicator_takes_no_more_calls, 2, OVER_TCP) {
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    NCCL(ncclCommFinalize(self->comm));
    REFUSED(all_reduce(self, 8), ncclInvalidUsage, "finalized");
    REFUSED(ncclCommFinalize(self->comm), ncclInvalidArgument, "finalized already");
    NCCL(ncclCommFinalize(NULL));
    NCCL(ncclCommAbort(NULL));
}

RANKS_TEST(rings_that_pass_from_communicator_to_communicator_start_clean, 3, OVER_BOTH) {
    for (int i = 0; i < 30; i++) {
        struct rank next = {(self->rank + i) % 3, 3, NULL, self->stream};
        NCCL(ncclCommInitRank(&next.comm, 3, rank_share_id(self, i % 3), next.rank));
        call_try(&next, (struct call){ALL_REDUCE, ncclInt32, .count = i % 3 ? 100 : 400000});
        job_barrier();
        NCCL(i % 2 ? ncclCommAbort(next.comm) : ncclCommDestroy(next.comm));
    }
}

GPU_RANKS_TEST(the_process_exits_cleanly_after_a_device_reset, 2, OVER_TCP) {
    call_try(self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    NCCL(ncclCommDestroy(self->comm));
    self->comm = NULL;
    device_reset();
    base_sleep(50 * MILLISECOND);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_peer_that_vanishes_from_shared_memory_is_named),
        cmocka_unit_test(a_peer_that_vanishes_from_tcp_is_named),
        cmocka_unit_test(a_peer_that_aborts_is_named),
        cmocka_unit_test(calls_that_differ_are_both_shown),
        cmocka_unit_test(abort_from_another_thread_releases_a_call_that_waits),
        cmocka_unit_test(a_rank_may_exit_before_its_last_data_is_received),
        cmocka_unit_test(a_rank_may_exit_before_its_last_kernel_starts),
        cmocka_unit_test(a_finalized_communicator_takes_no_more_calls),
        cmocka_unit_test(rings_that_pass_from_communicator_to_communicator_start_clean),
        cmocka_unit_test(the_process_exits_cleanly_after_a_device_reset),
    };
    return RUN_TESTS(tests, argc, argv);
}
