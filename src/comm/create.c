/* Making communicators. */
#include "comm/private.h"

#include <sodium.h>
#include <stdlib.h>

static void announce(struct comm *comm) {
    enum { PEERS_LISTED = 16 };
    char text[BASE_MESSAGE_MAX / 2];
    bool gpu = false;
    (void)exec_uses_gpu(&gpu);
    plan_topology_describe(comm->topology, text, sizeof text);
    base_info("rank %u of %u%s%s is ready, with buffers in %s memory; the ranks form %s",
              comm->rank, comm->size, comm->config.name[0] ? " in " : "", comm->config.name,
              gpu ? "GPU" : "host", text);
    for (uint32_t distance = 1; distance < MIN(comm->size, PEERS_LISTED); distance++) {
        link_group_explain(comm->links, (comm->rank + distance) % comm->size, text, sizeof text);
        base_info("rank %u reaches %s", comm->rank, text);
    }
}

result comm_make(struct exec_device *device, uint32_t size, uint32_t rank,
                 const struct comm_config *config, struct comm **made) {
    struct comm *comm = malloc(sizeof *comm);
    if (!(*made = comm))
        return FAIL_MEMORY();
    *comm = (struct comm){.magic = COMM_MAGIC,
                          .size = size,
                          .rank = rank,
                          .device = device,
                          .config = *config,
                          .mailbox = comm_mailbox_make(size),
                          .watch = comm_watch_make(size),
                          .callers = 1};
    return comm->mailbox && comm->watch ? exec_open(device, size, &comm->exec) : FAIL_MEMORY();
}

static struct link_request request_for(struct comm_birth *birth) {
    struct comm *comm = birth->comm;
    struct link_request request = {.id = &birth->id,
                                   .size = comm->size,
                                   .rank = comm->rank,
                                   .memory = &comm->device->memory,
                                   .gone = exec_gone(comm->exec->status),
                                   .watch = comm_watch,
                                   .hear = comm_hear,
                                   .watcher = comm,
                                   .cancel = birth->parent ? &birth->cancelled : &comm->given_up};
    comm_write_note(request.note);
    return request;
}

static result bring_up(struct comm *comm) {
    comm->exec->links = comm->links;
    /* An abort does these two the other way round, so that one of us sees to the leaving. */
    comm->joined = true;
    if (comm->given_up) {
        link_group_leave(comm->links, "it aborted its communicator");
        return FAIL(ERR_USAGE, "rank %u: the communicator was aborted during its init", comm->rank);
    }
    comm_exit_enrol(comm);
    telemetry_trace_prepare();
    TRY(comm_make_topology(comm));
    TRY(comm_agree_on_packing(comm));
    for (uint32_t peer = 0; peer < comm->size; peer++)
        comm->exec->speed =
            MAX(comm->exec->speed, link_group_reach(comm->links, comm->rank, peer).speed);
    TRY(comm_try_paths(comm));
    announce(comm);
    return OK;
}

result comm_join(struct comm_birth *birth) {
    struct comm *comm = birth->comm;
    struct link_request request = request_for(birth);
    TRY(link_group_join(&request, &comm->links));
    crypto_generichash(comm->secret, sizeof comm->secret, birth->id.bytes, sizeof birth->id.bytes,
                       NULL, 0);
    return bring_up(comm);
}

result comm_derive(struct comm_birth *birth) {
    struct comm *comm = birth->comm;
    struct link_request request = request_for(birth);
    /* The children of one split differ in their colors. */
    uint64_t name = birth->name + (uint64_t)birth->color;
    crypto_generichash(comm->secret, sizeof comm->secret, (const uint8_t *)&name, sizeof name,
                       birth->parent->secret, sizeof comm->secret);
    TRY(link_group_derive(birth->parent->links, name, birth->partners, &request, &comm->links));
    return bring_up(comm);
}

result comm_create(const struct comm_order *order, const struct bootstrap_id *id, uint32_t size,
                   uint32_t rank, int ordinal) {
    struct exec_device *device;
    struct comm_birth *birth;
    TRY(base_fork_claim());
    TRY(exec_device_find(ordinal, &device));
    TRY(comm_birth_make(order, NULL, &birth));
    birth->run = comm_join;
    birth->id = *id;
    return comm_birth_submit(birth, device, size, rank);
}

uint64_t comm_hash(const struct comm *comm) {
    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    crypto_generichash((uint8_t *)digest, sizeof digest, comm->secret, sizeof comm->secret, NULL,
                       0);
    return digest[0];
}

uint64_t comm_bytes(const struct comm *comm) {
    return link_group_ring_bytes(comm->links) + comm->exec->status_block->size;
}
