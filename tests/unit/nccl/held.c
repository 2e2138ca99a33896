/* A stream that a failure holds. Host memory has none, so there the device is told that it is
 * asynchronous: the same watch then runs on the same status words. */
#include <stdlib.h>

#include "comm/private.h"
#include "support/call.h"

static ncclComm_t fail_a_call(struct rank *self, const char *policy) {
    ncclComm_t comm;
    static void *word;
    word = device_allocate(sizeof(int));
    setenv("BRAID_PATIENCE", "1", true);
    setenv("BRAID_ON_FAILURE", policy, true);
    NCCL(ncclCommSplit(self->comm, 0, 0, &comm, NULL));
    ((struct comm *)comm)->device->is_asynchronous = true;
    job_barrier();
    NCCL(self->rank == 3 ? ncclCommAbort(comm)
                         : ncclRecv(word, 1, ncclInt32, 3, comm, self->stream));
    return comm;
}

/* One rank asks for nothing, as a server does; one is told to wait; one revokes in time. */
RANKS_TEST(a_held_stream_ends_the_process_unless_it_is_released_or_may_wait, 4, OVER_SHM) {
    if (self->rank == 0)
        job_expect_exit(1);
    ncclComm_t comm = fail_a_call(self, self->rank == 1 ? "wait" : "exit");
    if (self->rank == 3)
        return;
    while (self->rank == 0)
        base_sleep(SECOND);
    ncclResult_t error = rank_await_error(comm, ncclSuccess);
    REFUSED(error, ncclRemoteError, self->rank == 1 ? "stream is held" : "the process ends");
    if (self->rank == 2)
        NCCL(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    base_sleep(1500 * MILLISECOND);
    CHECK(!device_is_gpu() || (device_query(self->stream) == DEVICE_BUSY) == (self->rank == 1));
    NCCL(ncclCommAbort(comm));
    device_wait(self->stream);
}

static void wait_for_ever(void) {
    for (;;)
        base_sleep(SECOND);
}

static pthread_t receiver;

static void *receive(void *comm) {
    static int word;
    return ncclRecv(&word, 1, ncclInt32, 0, comm, NULL) == ncclSuccess ? &word : NULL;
}

static void expect_the_word(void) {
    void *word;
    CHECK(pthread_join(receiver, &word) == 0 && word && *(int *)word == 7);
}

/* A thread in a call plays the kernel. Rank 1's call can finish, and rank 2's cannot. */
static void exit_with_a_call_in_flight(int rank, void *unused) {
    struct rank self = {.rank = rank};
    (void)unused;
    setenv("BRAID_DEVICE", "cpu", true);
    setenv("BRAID_PATIENCE", "1", true);
    setenv("BRAID_SHM_DIRECT", "0", true);
    /* As a runtime that waits for its streams would. */
    if (rank > 0)
        CHECK(atexit(rank == 1 ? expect_the_word : wait_for_ever) == 0);
    NCCL(ncclCommInitRank(&self.comm, 3, rank_share_id(&self, 0), rank));
    struct comm *inside = (struct comm *)self.comm;
    inside->device->is_asynchronous = rank > 0;
    job_expect_exit(rank == 2);
    if (rank > 0) {
        uint32_t before = word_observe(&inside->exec->status->started);
        CHECK(pthread_create(&receiver, NULL, receive, self.comm) == 0);
        while (word_observe(&inside->exec->status->started) == before)
            base_sleep(MILLISECOND);
    }
    job_barrier();
    if (rank > 0)
        return;
    base_sleep(20 * MILLISECOND);
    NCCL(ncclSend(&(int){7}, 1, ncclInt32, 1, self.comm, NULL));
    REFUSED(ncclRecv(&rank, 1, ncclInt32, 2, self.comm, NULL), ncclRemoteError, "rank 2 (host");
}

static void an_exit_lets_a_call_finish_and_does_not_hang_on_one_that_cannot(void **state) {
    (void)state;
    job_run(3, exit_with_a_call_in_flight, NULL);
}

static void write_a_checkpoint(void) {
    base_sleep(2500 * MILLISECOND);
}

static void exit_slowly(int rank, void *unused) {
    struct rank self = {.rank = rank};
    (void)unused;
    setenv("BRAID_PATIENCE", "1", true);
    device_start();
    CHECK(atexit(write_a_checkpoint) == 0);
    NCCL(ncclCommInitRank(&self.comm, 1, rank_share_id(&self, 0), rank));
    ((struct comm *)self.comm)->device->is_asynchronous = true;
}

static void an_exit_with_no_call_unfinished_may_take_its_time(void **state) {
    (void)state;
    job_run(1, exit_slowly, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_held_stream_ends_the_process_unless_it_is_released_or_may_wait),
        cmocka_unit_test(an_exit_lets_a_call_finish_and_does_not_hang_on_one_that_cannot),
        cmocka_unit_test(an_exit_with_no_call_unfinished_may_take_its_time),
    };
    return RUN_TESTS(tests, argc, argv);
}
