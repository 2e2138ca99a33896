/* Asking about communicators, and ending them. */
#include "nccl/entry.h"

static result finalize(ncclComm_t handle) {
    struct comm *comm;
    TRY(entry_check_comm("ncclCommFinalize", handle, &comm));
    return comm_finalize(comm);
}

TWIN(ncclCommFinalize);
ncclResult_t pncclCommFinalize(ncclComm_t comm) {
    return comm ? entry_flushed(finalize(comm)) : ncclSuccess;
}

/* A forked child's destructors may end its copy of a handle, which must not harm the parent. And an
 * exit handler may run on a thread that a signal took in the middle of a call. */
static bool is_nothing_to_end(ncclComm_t handle) {
    return !handle || base_fork_has_inherited() || link_is_interrupted();
}

TWIN(ncclCommDestroy);
ncclResult_t pncclCommDestroy(ncclComm_t handle) {
    struct comm *comm;
    if (is_nothing_to_end(handle))
        return ncclSuccess;
    result outcome = entry_check_handle("ncclCommDestroy", handle, &comm);
    if (outcome != OK)
        return (ncclResult_t)outcome;
    return entry_flushed(comm_destroy(comm));
}

TWIN(ncclCommAbort);
ncclResult_t pncclCommAbort(ncclComm_t handle) {
    struct comm *comm;
    if (is_nothing_to_end(handle))
        return ncclSuccess;
    result outcome = entry_check_handle("ncclCommAbort", handle, &comm);
    if (outcome != OK)
        return (ncclResult_t)outcome;
    comm_abort(comm);
    return ncclSuccess;
}

static result revoke_comm(ncclComm_t handle, int flags) {
    struct comm *comm;
    TRY(entry_check_comm("ncclCommRevoke", handle, &comm));
    if (flags != NCCL_REVOKE_DEFAULT)
        return FAIL(ERR_ARGUMENT, "ncclCommRevoke: revokeFlags is %d, and must be 0", flags);
    return comm_revoke(comm);
}

TWIN(ncclCommRevoke);
ncclResult_t pncclCommRevoke(ncclComm_t comm, int revokeFlags) {
    return comm ? (ncclResult_t)revoke_comm(comm, revokeFlags) : ncclSuccess;
}

static result check_query(const char *function, ncclComm_t handle, const char *argument,
                          const void *output, struct comm **comm) {
    TRY(entry_check_comm(function, handle, comm));
    return entry_check_pointer(function, argument, output);
}

TWIN(ncclCommGetAsyncError);
ncclResult_t pncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *asyncError) {
    struct comm *comm;
    result outcome = entry_check_handle("ncclCommGetAsyncError", handle, &comm);
    if (outcome == OK)
        outcome = entry_check_pointer("ncclCommGetAsyncError", "asyncError", asyncError);
    if (outcome == OK)
        *asyncError = entry_flushed(comm_async_error(comm));
    return (ncclResult_t)outcome;
}

TWIN(ncclCommCount);
ncclResult_t pncclCommCount(ncclComm_t handle, int *count) {
    struct comm *comm;
    result outcome = check_query("ncclCommCount", handle, "count", count, &comm);
    if (outcome == OK)
        *count = (int)comm_size(comm);
    return (ncclResult_t)outcome;
}

TWIN(ncclCommUserRank);
ncclResult_t pncclCommUserRank(ncclComm_t handle, int *rank) {
    struct comm *comm;
    result outcome = check_query("ncclCommUserRank", handle, "rank", rank, &comm);
    if (outcome == OK)
        *rank = (int)comm_rank(comm);
    return (ncclResult_t)outcome;
}

TWIN(ncclCommCuDevice);
ncclResult_t pncclCommCuDevice(ncclComm_t handle, int *device) {
    struct comm *comm;
    result outcome = check_query("ncclCommCuDevice", handle, "device", device, &comm);
    if (outcome == OK)
        *device = comm_device_ordinal(comm);
    return (ncclResult_t)outcome;
}

static result query_properties(ncclComm_t handle, ncclCommProperties_t *props) {
    static const char function[] = "ncclCommQueryProperties";
    const size_t first = offsetof(ncclCommProperties_t, rank);
    const size_t oldest = offsetof(ncclCommProperties_t, ginType);
    struct comm *comm;
    TRY(check_query(function, handle, "props", props, &comm));
    TRY(entry_check_head(function, props, oldest, NCCL_API_MAGIC,
                         "NCCL_COMM_PROPERTIES_INITIALIZER"));
    /* No rank can load from another's memory, so each is a team of its own. */
    const ncclCommProperties_t all = {.rank = (int)comm_rank(comm),
                                      .nRanks = (int)comm_size(comm),
                                      .cudaDev = comm_device_ordinal(comm),
                                      .nvmlDev = comm_device_ordinal(comm),
                                      .nLsaTeams = (int)comm_size(comm),
                                      .commHash = comm_hash(comm)};
    size_t end = props->version <= NCCL_VERSION(2, 29, 3) ? oldest : MIN(props->size, sizeof all);
    memcpy((uint8_t *)props + first, (const uint8_t *)&all + first, end - first);
    return OK;
}

TWIN(ncclCommQueryProperties);
ncclResult_t pncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *props) {
    return (ncclResult_t)query_properties(comm, props);
}
