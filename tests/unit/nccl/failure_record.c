/* A state folder that blocks, as one on a file server that is down does. */
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "comm/private.h"
#include "support/call.h"

static atomic_bool folder_blocks;
static atomic_bool writer_is_blocked;

/* The library calls this one. A FIFO would not do, since the writer unlinks what is in its way. */
__attribute__((visibility("default"))) int mkdir(const char *path, mode_t mode) {
    while (folder_blocks) {
        writer_is_blocked = true;
        base_sleep(MILLISECOND);
    }
    return mkdirat(AT_FDCWD, path, mode);
}

static void start(struct rank *self, const char *folder) {
    setenv("NCCL_HOSTID", self->rank ? "host1" : "host0", true);
    setenv("BRAID_DEVICE", "cpu", true);
    setenv("BRAID_STATE_DIR", folder, true);
    device_start();
    NCCL(ncclCommInitRank(&self->comm, self->size, rank_share_id(self, 0), self->rank));
}

/* The library never changes this, and so its progress thread reads it with no lock. */
__attribute__((no_sanitize_thread, noinline)) static void pretend_to_have_streams(ncclComm_t comm) {
    ((struct comm *)comm)->device->is_asynchronous = true;
}

/* Rank 1 aborts a child on which rank 0 receives. Returns what that call does. */
static ncclResult_t fail_on_rank_0(const struct rank *self, bool holds_stream, ncclComm_t *child) {
    static int word;
    NCCL(ncclCommSplit(self->comm, 0, 0, child, NULL));
    if (holds_stream)
        pretend_to_have_streams(*child);
    folder_blocks = self->rank == 0;
    job_barrier();
    if (self->rank == 1)
        return ncclCommAbort(*child);
    ncclResult_t got = ncclRecv(&word, 1, ncclInt32, 1, *child, NULL);
    while (!writer_is_blocked)
        base_sleep(MILLISECOND);
    return got;
}

static void outlast_the_timeout(int rank, void *folder) {
    struct rank self = {.rank = rank, .size = 2};
    ncclComm_t child;
    char line[BASE_MESSAGE_MAX];
    setenv("BRAID_TIMEOUT", "2", true);
    start(&self, folder);
    ncclResult_t got = fail_on_rank_0(&self, false, &child);
    if (rank == 0) {
        REFUSED(got, ncclRemoteError, "needs rank 1");
        /* Only heartbeats keep rank 1, which waits below, from giving this rank up. */
        base_sleep(2500 * MILLISECOND);
    }
    call_try(&self, (struct call){ALL_REDUCE, ncclInt32, .count = 100});
    folder_blocks = false;
    while (rank == 0 &&
           !(base_read_line(line, sizeof line, "%s/failures/rank-0.txt", (char *)folder) &&
             strstr(line, "needs rank 1")))
        base_sleep(MILLISECOND);
    if (rank == 0)
        NCCL(ncclCommAbort(child));
    NCCL(ncclCommDestroy(self.comm));
}

static void hold_a_stream(int rank, void *folder) {
    struct rank self = {.rank = rank, .size = 2};
    ncclComm_t child;
    setenv("BRAID_PATIENCE", "1", true);
    start(&self, folder);
    job_expect_exit(rank == 0);
    NCCL(fail_on_rank_0(&self, true, &child));
    if (rank == 1) {
        NCCL(ncclCommAbort(self.comm));
        return;
    }
    for (;;)
        base_sleep(SECOND);
}

static void run_in_a_fresh_folder(void (*body)(int rank, void *folder)) {
    char folder[] = "/tmp/braid-record-XXXXXX";
    char path[PATH_MAX];
    assert_non_null(mkdtemp(folder));
    job_run(2, body, folder);
    base_format(path, sizeof path, "%s/failures/rank-0.txt", folder);
    (void)unlink(path);
    base_format(path, sizeof path, "%s/failures", folder);
    (void)rmdir(path);
    assert_int_equal(rmdir(folder), 0);
}

static void a_blocked_record_stops_no_heartbeat_and_is_written_later(void **state) {
    (void)state;
    run_in_a_fresh_folder(outlast_the_timeout);
}

static void a_held_stream_ends_the_process_though_its_record_is_blocked(void **state) {
    (void)state;
    run_in_a_fresh_folder(hold_a_stream);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_blocked_record_stops_no_heartbeat_and_is_written_later),
        cmocka_unit_test(a_held_stream_ends_the_process_though_its_record_is_blocked),
    };
    return RUN_TESTS(tests, argc, argv);
}
