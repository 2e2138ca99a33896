#include "support/rank.h"

#include <stdlib.h>

struct plan {
    int size;
    enum rank_wire wire;
    void (*body)(struct rank *self);
};

void rank_expect(const char *file, int line, const char *call, ncclResult_t got, ncclResult_t code,
                 const char *words) {
    if (got != code || !strstr(ncclGetLastError(NULL), words))
        job_fail(file, line, "%s gave %d and \"%s\", and not %d and \"%s\"", call, got,
                 ncclGetLastError(NULL), code, words);
}

ncclUniqueId rank_share_id(const struct rank *self, int maker) {
    ncclUniqueId id = {0};
    if (self->rank == maker)
        NCCL(ncclGetUniqueId(&id));
    job_share(&id, sizeof id, maker);
    return id;
}

struct rank rank_in(const struct rank *self, ncclComm_t comm) {
    struct rank made = {.comm = comm, .stream = self->stream};
    NCCL(ncclCommUserRank(comm, &made.rank));
    NCCL(ncclCommCount(comm, &made.size));
    return made;
}

ncclResult_t rank_settle(ncclComm_t comm, ncclResult_t returned) {
    for (; returned == ncclInProgress; base_sleep(100 * MICROSECOND))
        NCCL(ncclCommGetAsyncError(comm, &returned));
    return returned;
}

ncclResult_t rank_await_error(ncclComm_t comm, ncclResult_t returned) {
    for (; returned == ncclSuccess; base_sleep(MILLISECOND))
        NCCL(ncclCommGetAsyncError(comm, &returned));
    return returned;
}

static void be_rank(int rank, void *context) {
    const struct plan *plan = context;
    char host[16];
    bool is_apart = plan->wire == OVER_TCP || plan->wire == OVER_TCP_MIXED;
    base_format(host, sizeof host, "host%d",
                is_apart                  ? rank
                : plan->wire == OVER_BOTH ? rank / 2
                                          : 0);
    setenv("NCCL_HOSTID", host, true);
    setenv("BRAID_DEVICE", "cpu", false);
    if (plan->wire == OVER_TCP_MIXED)
        setenv("BRAID_DEVICE", rank == 1 ? "cpu" : "gpu", true);
    if (plan->wire == OVER_SHM_COPIED)
        setenv("BRAID_SHM_DIRECT", "0", true);
    if (plan->wire == OVER_BOTH)
        setenv("NCCL_P2P_DISABLE", "1", true);
    device_start();
    struct rank self = {.rank = rank, .size = plan->size, .stream = device_stream()};
    NCCL(ncclCommInitRank(&self.comm, self.size, rank_share_id(&self, 0), rank));
    plan->body(&self);
    NCCL(ncclCommDestroy(self.comm));
}

void ranks_run(int size, enum rank_wire wire, void (*body)(struct rank *self)) {
    job_run(size, be_rank, &(struct plan){size, wire, body});
}
