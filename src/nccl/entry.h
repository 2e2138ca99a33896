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

/* How every entry point that a group may hold returns. */
static inline ncclResult_t entry_result(result outcome) {
    return (ncclResult_t)comm_group_record(outcome);
}

/* In these, `function` is the entry point's name, for the message. */
result entry_check_pointer(const char *function, const char *argument, const void *pointer);
/* The first takes a communicator in any state, and the second only one that is ready for use. */
result entry_check_handle(const char *function, ncclComm_t handle, struct comm **comm);
result entry_check_comm(const char *function, ncclComm_t handle, struct comm **comm);
result entry_check_type(const char *function, ncclDataType_t datatype);
/* For NCCL's structs that grow: they begin with a size and a magic number. */
result entry_check_head(const char *function, const void *head, size_t least, uint32_t magic,
                        const char *initializer);
