/* What the entry points may ask of a communicator. */
#include "comm/private.h"

#include <sodium.h>

bool comm_is_live(const struct comm *comm) {
    return comm->magic == COMM_MAGIC;
}

result comm_check_ready(const struct comm *comm, const char *function) {
    /* In this order: work in the background changes the state before it ends. */
    if (comm->pending)
        return FAIL(ERR_ARGUMENT,
                    "%s: comm is busy; poll ncclCommGetAsyncError until it gives something other "
                    "than ncclInProgress",
                    function);
    switch (atomic_load(&comm->state)) {
    case COMM_CONNECTING:
    case COMM_TESTING:
        return FAIL(ERR_ARGUMENT, "%s: comm cannot be used until the group that makes it has ended",
                    function);
    case COMM_INIT_FAILED:
        return FAIL(ERR_ARGUMENT, "%s: comm could not be made, and must be aborted", function);
    case COMM_DESTROYED:
        return comm_check(comm);
    default:
        return OK;
    }
}

result comm_check_not_finalized(const struct comm *comm, const char *function) {
    enum comm_state state = comm->state;
    if (state == COMM_FINALIZED || state == COMM_STOPPED_FINALIZED)
        return FAIL(ERR_USAGE, "%s: comm has been finalized", function);
    return OK;
}

result comm_check(const struct comm *comm) {
    enum comm_state state = comm->state;
    if (comm_state_is_stopped(state))
        return FAIL(ERR_USAGE, "rank %u: the communicator has been %s", comm->rank,
                    state == COMM_DESTROYED ? "aborted" : "revoked, or stopped by a shrink");
    if (comm->error != OK)
        return FAIL(comm->error, "this communicator has failed, and must be aborted or shrunk: %s",
                    comm->why);
    return OK;
}

result comm_async_error(const struct comm *comm) {
    if (comm->pending)
        return COMM_IN_PROGRESS;
    result error = comm->async_error;
    if (error != OK || comm_is_stopped(comm))
        return error;
    if (comm->error == OK && comm->state == COMM_READY &&
        comm->calls_at_loss == (uint64_t)comm->calls + 1) {
        base_outdate_error();
        return ERR_REMOTE;
    }
    return comm->error;
}

uint32_t comm_size(const struct comm *comm) {
    return comm->size;
}

uint32_t comm_rank(const struct comm *comm) {
    return comm->rank;
}

int comm_device_ordinal(const struct comm *comm) {
    return comm->device->ordinal;
}

const struct comm_config *comm_config_of(const struct comm *comm) {
    return &comm->config;
}

uint64_t comm_hash_bytes(const void *bytes, size_t size) {
    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    crypto_generichash((uint8_t *)digest, sizeof digest, bytes, size, NULL, 0);
    return digest[0];
}

uint64_t comm_hash(const struct comm *comm) {
    return comm_hash_bytes(comm->secret, sizeof comm->secret);
}

uint64_t comm_bytes(const struct comm *comm) {
    return link_group_ring_bytes(comm->links) + comm->exec->status_block->size;
}

void comm_traffic(const struct comm *comm, uint64_t *payload, uint64_t *wire) {
    link_group_traffic(comm->links, payload, wire);
}

void comm_describe_paths(const struct comm *comm, uint32_t peer, char *text, size_t size) {
    link_group_describe_paths(comm->links, peer, text, size);
}

void comm_set_suspended(struct comm *comm, bool suspended) {
    comm->reports_suspended = suspended;
}

bool comm_is_suspended(const struct comm *comm) {
    return comm->reports_suspended;
}
