/* A job whose ranks have a communicator. */
#pragma once

#include "base/base.h"
#include "braid.h"
#include "nccl_recent.h"
#include "support/device.h"
#include "support/job.h"
#include "support/test.h"

struct rank {
    int rank, size;
    ncclComm_t comm; /* destroyed after the body, unless that sets it to NULL */
    cudaStream_t stream;
};

enum rank_wire {
    OVER_SHM,        /* on a GPU, in its memory */
    OVER_SHM_COPIED, /* by the progress threads, as a NIC would */
    OVER_TCP,
    OVER_TCP_MIXED, /* rank 1 in host memory, and the others on a GPU */
    OVER_BOTH,      /* two ranks to a host, which meet in host memory */
};

void ranks_run(int size, enum rank_wire wire, void (*body)(struct rank *self));
/* Every rank calls it, and gets one fresh id, which `maker` has made. */
ncclUniqueId rank_share_id(const struct rank *self, int maker);
/* The rank that a communicator makes of this process, on the stream that it has. */
struct rank rank_in(const struct rank *self, ncclComm_t comm);
/* Given what a call has returned, polls until the communicator is no longer in progress. */
ncclResult_t rank_settle(ncclComm_t comm, ncclResult_t returned);
/* Given the same, waits for the communicator's error. Host memory has it at once, and a GPU later.
 */
ncclResult_t rank_await_error(ncclComm_t comm, ncclResult_t returned);

#define NCCL(call) rank_expect(__FILE__, __LINE__, #call, call, ncclSuccess, "")
/* The call must give `code`, and leave a message that contains `words`. */
#define REFUSED(call, code, words) rank_expect(__FILE__, __LINE__, #call, call, code, words)
void rank_expect(const char *file, int line, const char *call, ncclResult_t got, ncclResult_t code,
                 const char *words);

/* Defines a test whose body runs on each rank, as `self`. */
#define RANKS_TEST(name, size, wire)                                                               \
    static void name##_body(struct rank *self);                                                    \
    static void name(void **state) {                                                               \
        (void)state;                                                                               \
        ranks_run(size, wire, name##_body);                                                        \
    }                                                                                              \
    static void name##_body(struct rank *self)
/* The same, for a test that is skipped in host memory. */
#define GPU_RANKS_TEST(name, size, wire)                                                           \
    static void name##_body(struct rank *self);                                                    \
    static void name(void **state) {                                                               \
        (void)state;                                                                               \
        SKIP_WITHOUT_GPU();                                                                        \
        ranks_run(size, wire, name##_body);                                                        \
    }                                                                                              \
    static void name##_body(struct rank *self)
