/* Operators that the user makes. */
#include "nccl/entry.h"

static result create(ncclRedOp_t *op, const void *scalar, ncclDataType_t datatype,
                     ncclScalarResidence_t residence, ncclComm_t handle) {
    static const char function[] = "ncclRedOpCreatePreMulSum";
    struct comm *comm;
    TRY(entry_check_comm(function, handle, &comm));
    TRY(entry_check_pointer(function, "op", op));
    TRY(entry_check_pointer(function, "scalar", scalar));
    TRY(entry_check_type(function, datatype));
    struct exec_arithmetic arithmetic = {
        .type = (uint8_t)datatype, .reduce_op = EXEC_SUM, .scales = true};
    if (residence == ncclScalarDevice)
        arithmetic.scale_at = scalar;
    else if (residence == ncclScalarHostImmediate)
        memcpy(&arithmetic.scale, scalar, exec_type_size(arithmetic.type));
    else
        return FAIL(ERR_ARGUMENT, "%s: residence is %d, and must be 0 or 1", function,
                    (int)residence);
    uint32_t index;
    TRY(comm_scaled_sum_create(comm, &arithmetic, &index));
    *op = (ncclRedOp_t)(ncclNumOps + index);
    return OK;
}

TWIN(ncclRedOpCreatePreMulSum);
ncclResult_t pncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                       ncclScalarResidence_t residence, ncclComm_t comm) {
    return (ncclResult_t)create(op, scalar, datatype, residence, comm);
}

static result destroy(ncclRedOp_t op, ncclComm_t handle) {
    struct comm *comm;
    TRY(entry_check_comm("ncclRedOpDestroy", handle, &comm));
    if (!comm_scaled_sum_destroy(comm, (uint32_t)op - ncclNumOps))
        return FAIL(ERR_ARGUMENT, "ncclRedOpDestroy: op %d is none that was made for this comm",
                    (int)op);
    return OK;
}

TWIN(ncclRedOpDestroy);
ncclResult_t pncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    return (ncclResult_t)destroy(op, comm);
}
