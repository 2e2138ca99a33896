#include "support/job.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/base.h"
#include "support/test.h"

#define HANG_GUARD (300 * SECOND)

struct shared {
    atomic_uint arrivals;
    atomic_int statuses[JOB_RANKS_MAX]; /* that the ranks should end with */
    uint8_t bytes[JOB_SHARE_MAX];
};

static struct shared *shared;
static int own_rank, job_size;

void job_fail(const char *file, int line, const char *format, ...) {
    char text[2 * BASE_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    (void)fprintf(stderr, "%s:%d: rank %d of %d: %s\n", file, line, own_rank, job_size, text);
    job_expect_exit(0);
    _exit(1);
}

void job_expect_exit(int status) {
    if (shared)
        shared->statuses[own_rank] = W_EXITCODE(status, 0);
}

void job_join(const char *path, int rank, int size) {
    own_rank = rank;
    job_size = size;
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    CHECK(size <= JOB_RANKS_MAX && fd >= 0 && ftruncate(fd, sizeof *shared) == 0);
    void *mapped = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(mapped != MAP_FAILED && close(fd) == 0);
    shared = mapped;
}

void job_barrier(void) {
    unsigned size = (unsigned)job_size;
    unsigned all = (shared->arrivals++ / size + 1) * size;
    while (shared->arrivals < all)
        base_sleep(50 * MICROSECOND);
}

void job_share(void *bytes, size_t size, int from) {
    CHECK(size <= sizeof shared->bytes);
    if (own_rank == from)
        memcpy(shared->bytes, bytes, size);
    job_barrier();
    memcpy(bytes, shared->bytes, size);
    job_barrier();
}

static _Noreturn void be_rank(int rank, void (*body)(int, void *), void *context) {
    /* cmocka's handlers would carry on with the next test in this process. */
    static const int caught[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS};
    for (size_t i = 0; i < COUNT_OF(caught); i++)
        (void)signal(caught[i], SIG_DFL);
    (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
    own_rank = rank;
    body(rank, context);
    exit(0);
}

/* Reaps the ranks, and kills those left once one has failed. Describes the first failure. */
static void reap(pid_t *pids, char why[BASE_TEXT_MAX]) {
    int64_t deadline = base_now() + HANG_GUARD;
    for (int left = job_size; left; base_sleep(MILLISECOND)) {
        for (int rank = 0; rank < job_size; rank++) {
            int status = 0;
            if (!pids[rank])
                continue;
            if (why[0])
                kill(pids[rank], SIGKILL);
            if (waitpid(pids[rank], &status, WNOHANG) == pids[rank]) {
                pids[rank] = 0;
                left--;
            }
            if (!why[0] && !pids[rank] && status != shared->statuses[rank])
                base_format(why, BASE_TEXT_MAX, "rank %d ended with status %#x", rank, status);
            else if (!why[0] && pids[rank] && base_now() > deadline)
                base_format(why, BASE_TEXT_MAX, "rank %d hangs", rank);
        }
    }
}

void job_run(int size, void (*body)(int rank, void *context), void *context) {
    pid_t pids[JOB_RANKS_MAX] = {0};
    char why[BASE_TEXT_MAX] = "";
    assert_in_range(size, 1, JOB_RANKS_MAX);
    job_size = size;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    (void)fflush(NULL);
    for (int rank = 0; rank < size; rank++) {
        assert_true((pids[rank] = fork()) >= 0);
        if (!pids[rank])
            be_rank(rank, body, context);
    }
    reap(pids, why);
    munmap(shared, sizeof *shared);
    shared = NULL;
    if (why[0])
        fail_msg("%s", why);
}
