/* What the entry points share. Each checks its arguments, translates, and calls the layer below. */
#pragma once

#include "braid.h"
#include "comm/comm.h"
#include "nccl_recent.h"

/* Makes ncclX a weak alias of pncclX, whose definition must follow and match the public header. */
#define TWIN(name)                                                                                 \
    extern __typeof__(name) p##name;                                                               \
    extern __typeof__(name) name __attribute__((weak, alias("p" #name)))

_Static_assert((int)ERR_REMOTE == (int)ncclRemoteError, "results pass through");
_Static_assert((int)COMM_IN_PROGRESS == (int)ncclInProgress, "results pass through");
_Static_assert((int)EXEC_TYPES == (int)ncclNumTypes, "types pass through");
_Static_assert((int)COMM_AVERAGE == (int)ncclAvg, "operators pass through");
_Static_assert(sizeof(struct bootstrap_id) == sizeof(ncclUniqueId), "ids pass through");

/* For a result that another thread may have logged. The caller may end the process on an error, so
 * its log line and failure record are written first. */
static inline ncclResult_t entry_flushed(result outcome) {
    if (outcome != OK && outcome != COMM_IN_PROGRESS)
        base_flush();
    return (ncclResult_t)outcome;
}

/* How every entry point that a group may hold returns. */
static inline ncclResult_t entry_result(result outcome) {
    return entry_flushed(comm_group_record(outcome));
}

/* The same, for a call that the other ranks of `handle` make too. */
ncclResult_t entry_result_among(ncclComm_t handle, result outcome);

/* In these, `function` is the entry point's name, for the message. */
result entry_check_pointer(const char *function, const char *argument, const void *pointer);
/* The first takes a communicator in any state, and the second only one that is ready for use. */
result entry_check_handle(const char *function, ncclComm_t handle, struct comm **comm);
result entry_check_comm(const char *function, ncclComm_t handle, struct comm **comm);
result entry_check_type(const char *function, ncclDataType_t datatype);
/* For NCCL's structs that grow: they begin with a size and a magic number. */
result entry_check_head(const char *function, const void *head, size_t least, uint32_t magic,
                        const char *initializer);
