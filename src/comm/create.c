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
    *made = comm;
    if (!comm)
        return FAIL_MEMORY();
    *comm = (struct comm){.magic = COMM_MAGIC,
                          .state = COMM_CONNECTING,
                          .size = size,
                          .rank = rank,
                          .device = device,
                          .config = *config,
                          .inbox = comm_inbox_make(size),
                          .watchdog = comm_watchdog_make(size),
                          .callers = 1};
    if (!comm->inbox || !comm->watchdog)
        return FAIL_MEMORY();
    TRY(exec_open(device, size, &comm->exec));
    if (config->blocks_max)
        comm->exec->blocks_max = MIN(comm->exec->blocks_max, config->blocks_max);
    return OK;
}

static struct link_request request_for(struct comm_init_job *job) {
    struct comm *comm = job->comm;
    struct link_request request = {.id = &job->id,
                                   .size = comm->size,
                                   .rank = comm->rank,
                                   .network = comm->config.network,
                                   .memory = &comm->device->memory,
                                   .gone = exec_gone(comm->exec->status),
                                   .on_tick = comm_watchdog_tick,
                                   .is_idle = comm_watchdog_is_idle,
                                   .started = &comm->exec->status->started,
                                   .on_oob_msg = comm_oob_receive,
                                   .merge = exec_merge,
                                   .owner = comm,
                                   .cancel = job->parent ? &job->cancelled : &comm->cancel_join};
    comm_rank_config_write(comm, request.rank_config);
    return request;
}

static result bring_up(struct comm *comm) {
    comm->exec->links = comm->links;
    /* An abort that came first could not use the links, so it has not left them. */
    if (!comm_state_apply(&comm->state, COMM_ON_CONNECTED, NULL)) {
        link_group_leave(comm->links, "it aborted its communicator");
        return FAIL(ERR_USAGE, "rank %u: the communicator was aborted during its init", comm->rank);
    }
    comm_exit_register(comm);
    telemetry_trace_prepare();
    TRY(comm_make_topology(comm));
    comm_packing_agree(comm);
    for (uint32_t peer = 0; peer < comm->size; peer++)
        comm->exec->speed =
            MAX(comm->exec->speed, link_group_reach(comm->links, comm->rank, peer).speed);
    TRY(comm_selftest(comm));
    TRY(comm_packing_try(comm));
    announce(comm);
    return OK;
}

result comm_join(struct comm_init_job *job) {
    struct comm *comm = job->comm;
    struct link_request request = request_for(job);
    TRY(link_group_join(&request, &comm->links));
    crypto_generichash(comm->secret, sizeof comm->secret, job->id.bytes, sizeof job->id.bytes, NULL,
                       0);
    return bring_up(comm);
}

result comm_derive(struct comm_init_job *job) {
    struct comm *comm = job->comm;
    struct link_request request = request_for(job);
    /* The children of one split differ in their colors. */
    const uint64_t parts[] = {job->ticket.series, job->ticket.number, (uint64_t)job->color};
    uint64_t name = comm_hash_bytes(parts, sizeof parts);
    crypto_generichash(comm->secret, sizeof comm->secret, (const uint8_t *)&name, sizeof name,
                       job->parent->secret, sizeof comm->secret);
    TRY(link_group_derive(job->parent->links, name, job->partners, &request, &comm->links));
    return bring_up(comm);
}

result comm_create(const struct comm_target *target, const struct bootstrap_id *id, uint32_t size,
                   uint32_t rank, int ordinal) {
    struct exec_device *device;
    struct comm_init_job *job;
    TRY(base_fork_claim());
    TRY(bootstrap_tell_refusal(id, (int)rank, exec_device_find(ordinal, &device)));
    TRY(comm_init_job_make(target, NULL, &job));
    job->run = comm_join;
    job->id = *id;
    return comm_init_job_submit(job, device, size, rank);
}
