/* A library with the interface of NCCL 2.27, which passes its calls to Braid ($SHIM_BRAID) in host
 * memory. The last rank then commits the fault that $SHIM_FAULT names, on calls with floats.
 * With $SHIM_TRACE, each rank prints the calls that it is given. */
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mock_gpu.h"
#include "nccl.h"

enum { OWN_VERSION = NCCL_VERSION(2, 27, 5), OUTPUT_MAX = 1 << 20, BLOCK = 16384 };

static int own_rank, rank_count;

static void *find(const char *name) {
    static void *braid;
    if (!braid) {
        setenv("BRAID_DEVICE", "cpu", 1);
        braid = dlopen(getenv("SHIM_BRAID"), RTLD_NOW | RTLD_LOCAL);
    }
    return dlsym(braid, name);
}

#define BRAID(name) ((__typeof__(name) *)find(#name))

static bool commits(const char *fault) {
    const char *chosen = getenv("SHIM_FAULT");
    return own_rank == rank_count - 1 && chosen && strcmp(chosen, fault) == 0;
}

struct call {
    enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, SEND, RECV, START, END } kind;
    const void *send;
    void *receive;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int peer;
    ncclComm_t comm;
};

static ncclResult_t forward(const struct call *c) {
    switch (c->kind) {
    case ALL_REDUCE:
        return BRAID(ncclAllReduce)(c->send, c->receive, c->count, c->type, c->op, c->comm, NULL);
    case ALL_GATHER:
        return BRAID(ncclAllGather)(c->send, c->receive, c->count, c->type, c->comm, NULL);
    case REDUCE_SCATTER:
        return BRAID(ncclReduceScatter)(c->send, c->receive, c->count, c->type, c->op, c->comm,
                                        NULL);
    case BROADCAST:
        return BRAID(ncclBroadcast)(c->send, c->receive, c->count, c->type, c->peer, c->comm, NULL);
    case REDUCE:
        return BRAID(ncclReduce)(c->send, c->receive, c->count, c->type, c->op, c->peer, c->comm,
                                 NULL);
    case SEND:
        return BRAID(ncclSend)(c->send, c->count, c->type, c->peer, c->comm, NULL);
    case RECV:
        return BRAID(ncclRecv)(c->receive, c->count, c->type, c->peer, c->comm, NULL);
    default:
        return c->kind == START ? BRAID(ncclGroupStart)() : BRAID(ncclGroupEnd)();
    }
}

/* Gives what the previous call gave, if `when` holds. */
static void repeat_previous(uint8_t *output, size_t size, bool when) {
    static uint8_t previous[OUTPUT_MAX];
    for (size_t i = 0; i < size; i++) {
        uint8_t fresh = output[i];
        output[i] = when ? previous[i] : fresh;
        previous[i] = fresh;
    }
}

/* Gives whatever the first call on these buffers gave. */
static void remember(const struct call *call, size_t size) {
    static struct {
        struct call call;
        uint8_t output[BLOCK];
    } memories[256];
    size_t i = 0;
    while (memories[i].call.send &&
           (memories[i].call.send != call->send || memories[i].call.receive != call->receive))
        i++;
    if (!memories[i].call.send)
        memcpy(memories[i].output, call->receive, size);
    memories[i].call = *call;
    memcpy(call->receive, memories[i].output, size);
}

static void spoil(const struct call *call, bool back_to_back) {
    static unsigned calls;
    uint8_t *output = call->receive;
    size_t size = call->count * sizeof(float) * (size_t)(call->kind == ALL_GATHER ? rank_count : 1);
    bool seventh = ++calls == 7;
    if (commits("bit") || (commits("once") && seventh) ||
        (commits("in_place") && call->send == call->receive))
        output[size - sizeof(float)] ^= 1;
    if (commits("overrun"))
        output[size] ^= 1;
    if (commits("misplaced"))
        memcpy(output + BLOCK, output, BLOCK);
    if (commits("stale"))
        repeat_previous(output, size, back_to_back);
    if (commits("cached"))
        remember(call, size);
    if (commits("crash") && seventh)
        raise(SIGKILL);
    while (commits("hang") && seventh)
        pause();
}

/* As a lossy library would: it changes the last bit of every bf16, or the third of its fraction. */
static void blur(const struct call *call) {
    uint16_t *output = call->receive;
    for (size_t i = 0; i < call->count; i++)
        output[i] ^= commits("coarse") ? 1 << 4 : 1;
}

static void run(const void *argument) {
    static struct call latest; /* whose output is due when the groups end */
    static int depth;
    static bool back_to_back;
    const struct call *call = argument;
    if (forward(call) != ncclSuccess)
        abort();
    depth += (call->kind == START) - (call->kind == END);
    if (call->receive)
        latest = *call;
    if (depth || !latest.receive)
        return;
    if (latest.type == ncclFloat32)
        spoil(&latest, back_to_back);
    else if (latest.type == ncclBfloat16 && (commits("fine") || commits("coarse")))
        blur(&latest);
    else if (commits("figures"))
        ((uint8_t *)latest.receive)[16] ^= 1;
    back_to_back = latest.type == ncclFloat32;
    latest.receive = NULL;
}

static void unmark(void *pointer) {
    uintptr_t address;
    memcpy(&address, pointer, sizeof address);
    address &= ~MOCK_GPU_MARK;
    memcpy(pointer, &address, sizeof address);
}

static void trace(const struct call *call) {
    static const char *const names[] = {"all_reduce", "all_gather", "reduce_scatter",
                                        "broadcast",  "reduce",     "send",
                                        "recv",       "start",      "end"};
    if (getenv("SHIM_TRACE"))
        dprintf(STDOUT_FILENO, "shim: rank %d calls %s %zu %d %d\n", own_rank, names[call->kind],
                call->count, call->type, call->peer);
}

static ncclResult_t submit(struct call call) {
    trace(&call);
    /* Through the dynamic linker, as NCCL's calls to itself are. */
    int version;
    if (ncclGetVersion(&version) != ncclSuccess || version != OWN_VERSION)
        return ncclInternalError;
    if (commits("error") && call.type == ncclFloat32)
        return ncclSystemError;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    __typeof__(mock_gpu_enqueue) *enqueue = driver ? dlsym(driver, "mock_gpu_enqueue") : NULL;
    unmark(&call.send);
    unmark(&call.receive);
    if (enqueue)
        enqueue(run, &call, sizeof call);
    else
        run(&call);
    return ncclSuccess;
}

#define STREAM __attribute__((unused)) cudaStream_t stream

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, STREAM) {
    return submit((struct call){ALL_REDUCE, sendbuff, recvbuff, count, datatype, op, 0, comm});
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, STREAM) {
    return submit((struct call){ALL_GATHER, sendbuff, recvbuff, sendcount, datatype, 0, 0, comm});
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, STREAM) {
    return submit(
        (struct call){REDUCE_SCATTER, sendbuff, recvbuff, recvcount, datatype, op, 0, comm});
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, STREAM) {
    return submit((struct call){BROADCAST, sendbuff, recvbuff, count, datatype, 0, root, comm});
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, STREAM) {
    return submit((struct call){REDUCE, sendbuff, recvbuff, count, datatype, op, root, comm});
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, STREAM) {
    return submit((struct call){SEND, sendbuff, NULL, count, datatype, 0, peer, comm});
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, STREAM) {
    return submit((struct call){RECV, NULL, recvbuff, count, datatype, 0, peer, comm});
}

ncclResult_t ncclGroupStart(void) {
    return submit((struct call){.kind = START});
}

ncclResult_t ncclGroupEnd(void) {
    return submit((struct call){.kind = END});
}

ncclResult_t ncclGetVersion(int *version) {
    *version = OWN_VERSION;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return BRAID(ncclGetErrorString)(result);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    return BRAID(ncclGetUniqueId)(uniqueId);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    const char *host = getenv("NCCL_HOSTID");
    const char *stack = getenv("NCCL_SET_STACK_SIZE");
    own_rank = rank;
    rank_count = nranks;
    dprintf(STDOUT_FILENO, "shim: host %s stack %s\n", host ? host : "unset",
            stack ? stack : "unset");
    return BRAID(ncclCommInitRank)(comm, nranks, commId, rank);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    return BRAID(ncclCommDestroy)(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    dprintf(STDOUT_FILENO, "shim: abort\n");
    return BRAID(ncclCommAbort)(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    *asyncError = ncclRemoteError;
    return commits("async") ? ncclSuccess : BRAID(ncclCommGetAsyncError)(comm, asyncError);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    return BRAID(ncclRedOpCreatePreMulSum)(op, scalar, datatype, residence, comm);
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    return BRAID(ncclRedOpDestroy)(op, comm);
}
