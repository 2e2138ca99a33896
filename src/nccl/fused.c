/* Braid's own collective: an all-reduce with the residual add and RMSNorm. */
#include "nccl/entry.h"

#include <math.h>

enum { ALIGNMENT = 16 };

static const char function[] = "braidAllReduceRmsNorm";

static result check_buffer(const char *argument, const void *buffer) {
    TRY(entry_check_pointer(function, argument, buffer));
    return (uintptr_t)buffer % ALIGNMENT
               ? FAIL(ERR_ARGUMENT, "%s: %s is %p, which is not aligned to %d bytes", function,
                      argument, buffer, ALIGNMENT)
               : OK;
}

static result check_shape(size_t rows, size_t width, ncclDataType_t datatype) {
    TRY(entry_check_type(function, datatype));
    if (datatype != ncclBfloat16 && datatype != ncclFloat16 && datatype != ncclFloat32)
        return FAIL(ERR_ARGUMENT, "%s: datatype is %s, and must be bfloat16, float16 or float32",
                    function, exec_type_name((enum exec_type)datatype));
    size_t size = exec_type_size((enum exec_type)datatype);
    if (!width || width > PLAN_ROW_MAX / size || width * size % ALIGNMENT)
        return FAIL(ERR_ARGUMENT, "%s: width is %zu, and must be a multiple of %zu, up to %zu",
                    function, width, ALIGNMENT / size, PLAN_ROW_MAX / size);
    if (rows > UINT32_MAX)
        return FAIL(ERR_ARGUMENT, "%s: rows is %zu, which is more than any buffer holds", function,
                    rows);
    return OK;
}

static result check_buffers(const struct comm_call *call) {
    TRY(check_buffer("sendbuff", call->input));
    TRY(check_buffer("recvbuff", call->output));
    TRY(check_buffer("residual", call->norm.residual));
    TRY(check_buffer("weight", call->norm.weight));
    if (call->norm.residual == call->input || call->norm.residual == call->output)
        return FAIL(ERR_ARGUMENT, "%s: residual must be apart from sendbuff and recvbuff",
                    function);
    return OK;
}

static result submit(struct comm_call *call, size_t rows, size_t width, ncclDataType_t datatype,
                     ncclComm_t comm) {
    TRY(entry_check_comm(function, comm, &call->comm));
    TRY(check_shape(rows, width, datatype));
    if (!isfinite(call->norm.epsilon) || call->norm.epsilon < 0)
        return FAIL(ERR_ARGUMENT, "%s: epsilon must be a finite number, and not negative",
                    function);
    if (rows)
        TRY(check_buffers(call));
    TRY(comm_check_not_finalized(call->comm, function));
    call->count = rows * width;
    call->arithmetic.type = (uint8_t)datatype;
    call->norm.row_bytes = (uint32_t)(width * exec_type_size((enum exec_type)datatype));
    return comm_submit(call);
}

ncclResult_t braidAllReduceRmsNorm(const void *sendbuff, void *recvbuff, void *residual,
                                   const void *weight, size_t rows, size_t width, float epsilon,
                                   ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    struct comm_call call = {.operation = PLAN_ALL_REDUCE,
                             .reduction = COMM_NORMED_SUM,
                             .input = sendbuff,
                             .output = recvbuff,
                             .norm = {residual, weight, epsilon, 0},
                             .stream = stream};
    return entry_result_among(comm, submit(&call, rows, width, datatype, comm));
}
