/* What the launcher must know of a node before it starts ranks there. */
#include "agent/node.h"

#include <ifaddrs.h>
#include <pwd.h>
#include <sodium.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bootstrap/bootstrap.h"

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

/* The library has no use for this device, and may not list it. */
static void add_control_address(struct job_addresses *addresses) {
    struct ifaddrs *all;
    struct fabric_address address;
    if (getifaddrs(&all) != 0)
        return;
    for (const struct ifaddrs *at = all; at && !addresses->count; at = at->ifa_next)
        if (strcmp(at->ifa_name, CONTROL_DEVICE) == 0 && at->ifa_addr &&
            at->ifa_addr->sa_family == AF_INET &&
            fabric_address_from_socket(at->ifa_addr, &address))
            *ARRAY_ADD(*addresses) = (struct job_address){.device = CONTROL_DEVICE,
                                                          .address = address_text(&address),
                                                          .rdma = "",
                                                          .prefix = 8 * sizeof address.bytes,
                                                          .network = JOB_CONTROL};
    freeifaddrs(all);
}

struct job_addresses job_list_addresses(void) {
    struct fabric *fabric = cli_new(1, sizeof *fabric);
    struct job_addresses addresses = {0};
    add_control_address(&addresses);
    if (fabric_scan(fabric) != OK)
        return addresses;
    for (enum job_network network = 0; network < JOB_NETWORKS; network++)
        for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++)
            if (!nic->infiniband && network_of(nic) == network &&
                strcmp(nic->name, CONTROL_DEVICE) != 0)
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
    return NULL;
}

const char *job_expand_home(const char *path, const char *home) {
    return cli_starts_with(path, "~/") ? cli_format("%s%s", home, path + 1) : path;
}

/* A container that is booted anew keeps its kernel's id, but its first process is younger. */
static const char *name_this_boot(void) {
    enum { START_TIME = 20 }; /* the field of proc_pid_stat(5), counted from the name */
    const char *name_end = strrchr(cli_file_line("/proc/1/stat"), ')');
    struct texts fields = texts_split_at(name_end, " ");
    return cli_format("%s %s", NODE_READ("/proc/sys/kernel/random/boot_id"),
                      fields.count > START_TIME ? fields.items[START_TIME] : "");
}

static const char *digest_weights(const char *place) {
    const char *folder = job_expand_home(place, cli_getenv("HOME"));
    uint8_t digest[crypto_generichash_BYTES_MIN];
    struct texts lines = {0};
    struct stat status;
    ARRAY_EACH (pattern, TEXTS_OF("*.safetensors", "pytorch_model*.bin"))
        ARRAY_EACH (name, texts_in_folder(folder, *pattern))
            if (stat(cli_format("%s/%s", folder, *name), &status) == 0)
                TEXTS_ADD(&lines, cli_format("%s/%jd/%jd/", *name, (intmax_t)status.st_size,
                                             (intmax_t)status.st_mtime));
    const char *text = cli_format("%s", lines.count ? texts_join(lines, "") : "");
    crypto_generichash(digest, sizeof digest, (const uint8_t *)text, strlen(text), NULL, 0);
    return cli_hex(digest, sizeof digest);
}

const char *job_gather_facts(const struct job_request *request, struct job_facts *facts) {
    const struct passwd *user = getpwuid(getuid());
    *facts = (struct job_facts){.path = cli_getenv("PATH"),
                                .hostname = cli_hostname(),
                                .home = cli_getenv("HOME"),
                                .user = cli_format("%s", user ? user->pw_name : "braid"),
                                .uid = getuid(),
                                .gid = user ? user->pw_gid : getgid(),
                                .weights = request->weights ? digest_weights(request->weights) : "",
                                .has_systemd = node_has("/run/systemd/system"),
                                .boot = name_this_boot(),
                                .addresses = job_list_addresses()};
    if (request->wants_network)
        NODE_TRY(gather_network(facts));
    if (request->wants_id) {
        struct bootstrap_id id;
        NODE_TRY(node_cause(bootstrap_id_create_fresh(&id)));
        facts->id = cli_hex(id.bytes, sizeof id);
    }
    return NULL;
}
