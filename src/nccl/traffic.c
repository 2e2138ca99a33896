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
