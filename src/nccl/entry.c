#include "nccl/entry.h"

ncclResult_t entry_result_among(ncclComm_t handle, result outcome) {
    struct comm *comm = (struct comm *)handle;
    if (outcome == ERR_ARGUMENT && comm && comm_is_live(comm))
        (void)comm_tell_refusal(comm, outcome);
    return entry_result(outcome);
}

result entry_check_pointer(const char *function, const char *argument, const void *pointer) {
    return pointer ? OK : FAIL(ERR_ARGUMENT, "%s: %s is NULL", function, argument);
}

result entry_check_handle(const char *function, ncclComm_t handle, struct comm **comm) {
    TRY(entry_check_pointer(function, "comm", handle));
    *comm = (struct comm *)handle;
    if (!comm_is_live(*comm))
        return FAIL(ERR_ARGUMENT,
                    "%s: comm is not a live communicator of Braid's: it has been destroyed, or "
                    "another library made it",
                    function);
    if (base_fork_has_inherited())
        return FAIL(ERR_USAGE, "%s: comm belongs to the process that this one was forked from",
                    function);
    if (link_is_interrupted())
        return FAIL(ERR_USAGE, "%s was called while a signal had interrupted another call",
                    function);
    return OK;
}

result entry_check_comm(const char *function, ncclComm_t handle, struct comm **comm) {
    TRY(entry_check_handle(function, handle, comm));
    return comm_check_ready(*comm, function);
}

result entry_check_head(const char *function, const void *head, size_t least, uint32_t magic,
                        const char *initializer) {
    size_t size;
    uint32_t found;
    memcpy(&size, head, sizeof size);
    memcpy(&found, (const uint8_t *)head + sizeof size, sizeof found);
    if (size >= least && found == magic)
        return OK;
    return FAIL(ERR_ARGUMENT, "%s: its struct was not set up with %s", function, initializer);
}

result entry_check_type(const char *function, ncclDataType_t datatype) {
    if ((unsigned)datatype < ncclNumTypes)
        return OK;
    return FAIL(ERR_ARGUMENT, "%s: datatype is %d, and must be from 0 to %d", function,
                (int)datatype, ncclNumTypes - 1);
}
