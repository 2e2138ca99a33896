/* The collectives, send and receive. */
#include "nccl/entry.h"

/* Of one buffer. No memory is this large, and nothing that is derived from it overflows. */
#define BUFFER_BYTES_MAX ((uint64_t)1 << 48)

struct arguments {
    const char *function;
    enum plan_operation operation;
    const void *sendbuff;
    void *recvbuff;
    size_t count;
    ncclDataType_t datatype;
    ncclRedOp_t op;
    int root;
    ncclComm_t comm;
    cudaStream_t stream;
};

static result take_operator(const struct arguments *given, struct comm_call *call) {
    enum exec_type type = (enum exec_type)given->datatype;
    uint32_t op = (uint32_t)given->op;
    call->reduction = MIN(op, COMM_SCALED_SUM);
    if (op < ncclNumOps) {
        call->arithmetic = op == ncclAvg ? exec_average(type, comm_size(call->comm))
                                         : (struct exec_arithmetic){.type = (uint8_t)type,
                                                                    .reduce_op = (uint8_t)op};
        return OK;
    }
    const struct exec_arithmetic *made = comm_scaled_sum_find(call->comm, op - ncclNumOps);
    if (!made)
        return FAIL(ERR_ARGUMENT, "%s: op is %d, which is neither built in nor made for this comm",
                    given->function, (int)given->op);
    if (made->type != type)
        return FAIL(ERR_ARGUMENT, "%s: op was made for %s, and datatype is %s", given->function,
                    exec_type_name(made->type), exec_type_name(type));
    call->arithmetic = *made;
    return OK;
}

static result check_buffer(const struct arguments *given, const char *argument,
                           const void *buffer) {
    size_t size = exec_type_size((enum exec_type)given->datatype);
    TRY(entry_check_pointer(given->function, argument, buffer));
    if (plan_operation_reduces(given->operation) && (uintptr_t)buffer % size)
        return FAIL(ERR_ARGUMENT, "%s: %s is %p, which is not aligned to its %zu-byte elements",
                    given->function, argument, buffer, size);
    return OK;
}

static result check_buffers(const struct arguments *given, uint32_t ranks, uint32_t rank) {
    size_t size = exec_type_size((enum exec_type)given->datatype);
    if (given->count > BUFFER_BYTES_MAX / size / ranks)
        return FAIL(ERR_ARGUMENT, "%s: count is %zu, which is more than any buffer holds",
                    given->function, given->count);
    struct plan_call plan = {given->operation, (uint32_t)given->root, given->count * size, false};
    struct plan_buffers needed = plan_call_buffers(&plan, ranks, rank);
    if (needed.input)
        TRY(check_buffer(given, "sendbuff", given->sendbuff));
    return needed.output ? check_buffer(given, "recvbuff", given->recvbuff) : OK;
}

/* All else in the config tunes NCCL's insides. */
static result take_event(const char *function, const ncclCollConfig_t *config, void **event) {
    if (!config)
        return OK;
    TRY(entry_check_head(function, config, offsetof(ncclCollConfig_t, ext), NCCL_API_MAGIC,
                         "NCCL_COLLCONFIG_INITIALIZER"));
    if (config->size >= sizeof *config)
        *event = config->launchCompletionEvent;
    return OK;
}

static result check_and_submit(const struct arguments *given, const ncclCollConfig_t *config) {
    struct comm_call call = {.operation = given->operation,
                             .root = (uint32_t)given->root,
                             .count = given->count,
                             .input = given->sendbuff,
                             .output = given->recvbuff,
                             .stream = given->stream};
    TRY(entry_check_comm(given->function, given->comm, &call.comm));
    TRY(entry_check_type(given->function, given->datatype));
    TRY(take_operator(given, &call));
    uint32_t ranks = comm_size(call.comm);
    if (call.root >= ranks)
        return FAIL(ERR_ARGUMENT, "%s: %s is %d, and must be from 0 to %u", given->function,
                    given->operation >= PLAN_SEND ? "peer" : "root", given->root, ranks - 1);
    TRY(check_buffers(given, ranks, comm_rank(call.comm)));
    TRY(take_event(given->function, config, &call.event));
    TRY(comm_check_not_finalized(call.comm, given->function));
    return comm_submit(&call);
}

static ncclResult_t submit(const struct arguments *given, const ncclCollConfig_t *config) {
    return entry_result_among(given->comm, check_and_submit(given, config));
}

/* The arguments are those of struct arguments, after `function`. */
#define SUBMIT_WITH(config, ...) submit(&(struct arguments){&__func__[1], __VA_ARGS__}, config)
#define SUBMIT(...) SUBMIT_WITH(NULL, __VA_ARGS__)

TWIN(ncclAllReduce);
ncclResult_t pncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                            ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                            cudaStream_t stream) {
    return SUBMIT(PLAN_ALL_REDUCE, sendbuff, recvbuff, count, datatype, op, 0, comm, stream);
}

TWIN(ncclAllReduceConfig);
ncclResult_t pncclAllReduceConfig(const void *sendbuff, void *recvbuff, size_t count,
                                  ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                  cudaStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT_WITH(config, PLAN_ALL_REDUCE, sendbuff, recvbuff, count, datatype, op, 0, comm,
                       stream);
}

TWIN(ncclAllGather);
ncclResult_t pncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                            ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return SUBMIT(PLAN_ALL_GATHER, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0, comm,
                  stream);
}

TWIN(ncclAllGatherConfig);
ncclResult_t pncclAllGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount,
                                  ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                  const ncclCollConfig_t *config) {
    return SUBMIT_WITH(config, PLAN_ALL_GATHER, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0,
                       comm, stream);
}

TWIN(ncclReduceScatter);
ncclResult_t pncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                                ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                cudaStream_t stream) {
    return SUBMIT(PLAN_REDUCE_SCATTER, sendbuff, recvbuff, recvcount, datatype, op, 0, comm,
                  stream);
}

TWIN(ncclReduceScatterConfig);
ncclResult_t pncclReduceScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount,
                                      ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                      cudaStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT_WITH(config, PLAN_REDUCE_SCATTER, sendbuff, recvbuff, recvcount, datatype, op, 0,
                       comm, stream);
}

TWIN(ncclBroadcast);
ncclResult_t pncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                            ncclDataType_t datatype, int root, ncclComm_t comm,
                            cudaStream_t stream) {
    return SUBMIT(PLAN_BROADCAST, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}

TWIN(ncclBroadcastConfig);
ncclResult_t pncclBroadcastConfig(const void *sendbuff, void *recvbuff, size_t count,
                                  ncclDataType_t datatype, int root, ncclComm_t comm,
                                  cudaStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT_WITH(config, PLAN_BROADCAST, sendbuff, recvbuff, count, datatype, ncclSum, root,
                       comm, stream);
}

TWIN(ncclBcast);
ncclResult_t pncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return SUBMIT(PLAN_BROADCAST, buff, buff, count, datatype, ncclSum, root, comm, stream);
}

TWIN(ncclReduce);
ncclResult_t pncclReduce(const void *sendbuff, void *recvbuff, size_t count,
                         ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                         cudaStream_t stream) {
    return SUBMIT(PLAN_REDUCE, sendbuff, recvbuff, count, datatype, op, root, comm, stream);
}

TWIN(ncclReduceConfig);
ncclResult_t pncclReduceConfig(const void *sendbuff, void *recvbuff, size_t count,
                               ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                               cudaStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT_WITH(config, PLAN_REDUCE, sendbuff, recvbuff, count, datatype, op, root, comm,
                       stream);
}

TWIN(ncclAlltoAll);
ncclResult_t pncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return SUBMIT(PLAN_ALL_TO_ALL, sendbuff, recvbuff, count, datatype, ncclSum, 0, comm, stream);
}

TWIN(ncclAlltoAllConfig);
ncclResult_t pncclAlltoAllConfig(const void *sendbuff, void *recvbuff, size_t count,
                                 ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config) {
    return SUBMIT_WITH(config, PLAN_ALL_TO_ALL, sendbuff, recvbuff, count, datatype, ncclSum, 0,
                       comm, stream);
}

TWIN(ncclGather);
ncclResult_t pncclGather(const void *sendbuff, void *recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
    return SUBMIT(PLAN_GATHER, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}

TWIN(ncclGatherConfig);
ncclResult_t pncclGatherConfig(const void *sendbuff, void *recvbuff, size_t count,
                               ncclDataType_t datatype, int root, ncclComm_t comm,
                               cudaStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT_WITH(config, PLAN_GATHER, sendbuff, recvbuff, count, datatype, ncclSum, root,
                       comm, stream);
}

TWIN(ncclScatter);
ncclResult_t pncclScatter(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
    return SUBMIT(PLAN_SCATTER, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}

TWIN(ncclScatterConfig);
ncclResult_t pncclScatterConfig(const void *sendbuff, void *recvbuff, size_t count,
                                ncclDataType_t datatype, int root, ncclComm_t comm,
                                cudaStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT_WITH(config, PLAN_SCATTER, sendbuff, recvbuff, count, datatype, ncclSum, root,
                       comm, stream);
}

TWIN(ncclSend);
ncclResult_t pncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                       ncclComm_t comm, cudaStream_t stream) {
    return SUBMIT(PLAN_SEND, sendbuff, NULL, count, datatype, ncclSum, peer, comm, stream);
}

TWIN(ncclRecv);
ncclResult_t pncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                       ncclComm_t comm, cudaStream_t stream) {
    return SUBMIT(PLAN_RECEIVE, NULL, recvbuff, count, datatype, ncclSum, peer, comm, stream);
}
