/* Runs a function on several ranks, each a forked process. The test's own process must leave CUDA
 * and communicators alone, since neither survives a fork. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { JOB_RANKS_MAX = 32, JOB_SHARE_MAX = 256 };

/* Fails the test unless every rank returns, or exits with 0, within the hang guard. */
void job_run(int size, void (*body)(int rank, void *context), void *context);

/* For ranks that another program has started. They all name one file, which is empty at first. */
void job_join(const char *path, int rank, int size);

/* The rest is for the ranks. cmocka's assertions do not cross a fork, so they use these. */

_Noreturn void job_fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define JOB_FAIL(...) job_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : JOB_FAIL("%s", #condition))

/* From now on the rank passes only by exiting with this status. */
void job_expect_exit(int status);

/* Waits for every rank. */
void job_barrier(void);
/* Every rank calls it, and gets the bytes that rank `from` has. */
void job_share(void *bytes, size_t size, int from);
