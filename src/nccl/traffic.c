/* What Braid tells of a communicator's traffic. */
#include "nccl/entry.h"

static result get_traffic(ncclComm_t handle, uint64_t *payload, uint64_t *wire) {
    static const char name[] = "braidCommGetTraffic";
    struct comm *comm;
    TRY(entry_check_comm(name, handle, &comm));
    TRY(entry_check_pointer(name, "payloadBytes", payload));
    TRY(entry_check_pointer(name, "wireBytes", wire));
    comm_traffic(comm, payload, wire);
    return OK;
}

ncclResult_t braidCommGetTraffic(ncclComm_t comm, uint64_t *payloadBytes, uint64_t *wireBytes) {
    return (ncclResult_t)get_traffic(comm, payloadBytes, wireBytes);
}

static result describe_paths(ncclComm_t handle, int peer, char *text, size_t size) {
    static const char name[] = "braidCommDescribePaths";
    struct comm *comm;
    TRY(entry_check_comm(name, handle, &comm));
    TRY(entry_check_pointer(name, "text", text));
    if (!size)
        return FAIL(ERR_ARGUMENT, "%s: size is 0", name);
    if ((uint32_t)peer >= comm_size(comm))
        return FAIL(ERR_ARGUMENT, "%s: peer is %d, and must be from 0 to %u", name, peer,
                    comm_size(comm) - 1);
    comm_describe_paths(comm, (uint32_t)peer, text, size);
    return OK;
}

ncclResult_t braidCommDescribePaths(ncclComm_t comm, int peer, char *text, size_t size) {
    return (ncclResult_t)describe_paths(comm, peer, text, size);
}
