/* What the launcher must know of a node before it starts ranks there. */
#include "agent/node.h"

#include <sodium.h>
#include <unistd.h>

#include "bootstrap/bootstrap.h"
#include "telemetry/telemetry.h"
#include "util/docker.h"

static enum job_network network_of(const struct fabric_nic *nic) {
    if (nic->wireless)
        return JOB_WIFI;
    if (nic->role == FABRIC_DATA)
        return JOB_FABRIC;
    return nic->role == FABRIC_MANAGEMENT ? JOB_WIRED : JOB_OTHER;
}

/* IPv6 serves only a device with no IPv4. The kernel lists IPv4 first. */
static void add_addresses(struct job_addresses *addresses, const struct fabric_nic *nic) {
    bool secondary = false;
    for (uint32_t i = 0; i < nic->address_count; i++) {
        const struct fabric_address *address = &nic->addresses[i];
        if (fabric_address_is_scoped(address) || (secondary && !fabric_address_is_v4(address)))
            continue;
        *ARRAY_ADD(*addresses) = (struct job_address){.device = nic->name,
                                                      .address = address_text(address),
                                                      .rdma = nic->rdma_name,
                                                      .prefix = address->prefix,
                                                      .network = network_of(nic),
                                                      .secondary = secondary};
        secondary = true;
    }
}

struct job_addresses job_list_addresses(void) {
    struct fabric *fabric = cli_new(1, sizeof *fabric);
    struct job_addresses addresses = {0};
    if (fabric_scan(fabric) != OK)
        return addresses;
    for (enum job_network network = 0; network < JOB_NETWORKS; network++)
        for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++)
            if (!nic->infiniband && network_of(nic) == network)
                add_addresses(&addresses, nic);
    return addresses;
}

/* Unless BRAID_PORTS says otherwise, below the kernel's ephemeral ports, and at random, so that
 * jobs that start together seldom clash. */
static uint16_t find_free_port(void) {
    enum { FIRST = 29500, COUNT = 2000, TRIES = 100 };
    struct bootstrap_loop *loop = cli_allocate(1, sizeof *loop);
    uint16_t port = 0;
    for (int i = 0; i < TRIES && !port && !setting_text(SETTING_PORTS); i++) {
        port = (uint16_t)(FIRST + 2 * randombytes_uniform(COUNT / 2));
        if (!bootstrap_loop_listen_at(loop, NULL, port))
            port = 0;
    }
    if (!port && bootstrap_loop_listen(loop, NULL, &port) != OK)
        port = FIRST;
    bootstrap_loop_close(loop);
    free(loop);
    return port;
}

static const char *gather_network(struct job_facts *facts) {
    uint8_t random[NODE_TOKEN / 2];
    randombytes_buf(random, sizeof random);
    facts->token = cli_hex(random, sizeof random);
    NODE_TRY(node_tcp_listen(facts->token, &facts->probe_port));
    facts->free_port = find_free_port();
    facts->addresses = job_list_addresses();
    return NULL;
}

static const char *gather_docker(const char *name, struct job_docker *docker) {
    struct docker_image image;
    const char *why = docker_inspect(name, &image);
    if (why)
        return cli_format("docker cannot show the image %s: %s; `braid cp --image` sends one", name,
                          why);
    docker->image = image.name;
    docker->layers = image.RootFS.Layers;
    ARRAY_EACH (setting, image.Config.Env)
        if (cli_starts_with(*setting, "LD_PRELOAD="))
            docker->preload = strchr(*setting, '=') + 1;
    docker->pages = mkdtemp(cli_format(TELEMETRY_JOB_FOLDERS "XXXXXX"));
    docker->failures = cli_state_folder(TELEMETRY_FAILURES);
    docker->has_rdma = access("/dev/infiniband", F_OK) == 0;
    docker->has_gpu = access("/dev/nvidiactl", F_OK) == 0;
    return NULL;
}

const char *job_gather_facts(const struct job_request *request, struct job_facts *facts) {
    *facts = (struct job_facts){.path = cli_getenv("PATH")};
    if (request->wants_network)
        NODE_TRY(gather_network(facts));
    if (request->wants_id) {
        struct bootstrap_id id;
        NODE_TRY(node_cause(bootstrap_id_create_fresh(&id)));
        facts->id = cli_hex(id.bytes, sizeof id);
    }
    return request->image ? gather_docker(request->image, &facts->docker) : NULL;
}
