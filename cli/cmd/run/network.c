/* The network for the plain TCP of Gloo, Ray and the like, which cannot cross a switchless ring. */
#include "cmd/run/private.h"

#include <arpa/inet.h>
#include <unistd.h>

static enum run_kind kind_of(const struct fabric_nic *nic) {
    if (cli_starts_with(nic->name, "wl") ||
        access(cli_format("/sys/class/net/%s/wireless", nic->name), F_OK) == 0)
        return RUN_WIFI;
    return nic->role == FABRIC_DATA         ? RUN_FABRIC
           : nic->role == FABRIC_MANAGEMENT ? RUN_WIRED
                                            : RUN_OTHER;
}

/* IPv6 serves only a device with no IPv4. The kernel lists IPv4 first. */
static void add_addresses(json_t *devices, const struct fabric_nic *nic, enum run_kind kind) {
    bool secondary = false;
    for (const struct fabric_address *address = nic->addresses;
         address < nic->addresses + nic->address_count; address++) {
        char text[FABRIC_ADDRESS_TEXT_MAX];
        if (fabric_address_is_scoped(address) || (secondary && !fabric_address_is_v4(address)))
            continue;
        json_array_append_new(devices,
                              json_pack("{so ss si si so sb}", "device", cli_json_text(nic->name),
                                        "address", fabric_address_text(address, text), "prefix",
                                        address->prefix, "kind", kind, "rdma",
                                        cli_json_text(nic->rdma_name), "secondary", secondary));
        secondary = true;
    }
}

json_t *run_devices_survey(void) {
    static struct fabric fabric;
    json_t *devices = json_array();
    if (fabric_scan(&fabric) != OK)
        return devices;
    for (enum run_kind kind = 0; kind < RUN_KINDS; kind++)
        for (const struct fabric_nic *nic = fabric.nics; nic < fabric.nics + fabric.count; nic++)
            if (!nic->infiniband && kind_of(nic) == kind)
                add_addresses(devices, nic, kind);
    return devices;
}

static struct fabric_address parse_address(const json_t *device) {
    struct fabric_address address = fabric_loopback;
    if (inet_pton(AF_INET, cli_text_at(device, "address"), address.bytes + 12) != 1)
        inet_pton(AF_INET6, cli_text_at(device, "address"), address.bytes);
    address.prefix = (uint8_t)MIN(cli_number_at(device, "prefix"), 128);
    return address;
}

bool run_devices_share_subnet(const json_t *a, const json_t *b) {
    struct fabric_address own = parse_address(a);
    struct fabric_address other = parse_address(b);
    return fabric_address_on_link(&own, &other);
}

static bool agree_in(const json_t *a, const json_t *b, const char *key) {
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

/* The device of a node that is likeliest to be on one network with `model`; or NULL. */
static const json_t *counterpart(const json_t *model, const struct run_node *node) {
    const json_t *best = NULL;
    int best_score = 2; /* the length of a prefix alone says nothing */
    JSON_EACH (device, json_object_get(node->hello, "devices")) {
        int score = 8 * run_devices_share_subnet(model, device) +
                    4 * agree_in(model, device, "kind") + 2 * agree_in(model, device, "prefix") +
                    agree_in(model, device, "device");
        if (score > best_score) {
            best = device;
            best_score = score;
        }
    }
    return best;
}

json_t *run_probe_call(const json_t *from, const struct run_node *node, const json_t *to) {
    return json_pack(
        "{ss ss sI ss sb}", "from", cli_text_at(from, "address"), "to", cli_text_at(to, "address"),
        "port", (json_int_t)cli_number_at(node->hello, "port"), "token",
        cli_text_at(node->hello, "token"), "fabric", cli_number_at(from, "kind") == RUN_FABRIC);
}

/* Has every node call every other on the counterparts of `model`. Returns NULL, and leaves each its
 * `device`, if all got through; otherwise what failed. */
static const char *try_network(struct run_launcher *launcher, const json_t *model) {
    json_t *requests[REMOTE_NODES_MAX];
    RUN_EACH(node, launcher)
    if (!(node->device = node == launcher->nodes ? model : counterpart(model, node)))
        return cli_format("%s has no device like it", node->remote->name);
    RUN_EACH(node, launcher) {
        json_t *calls = json_array();
        RUN_EACH(other, launcher)
        if (other != node)
            json_array_append_new(calls, run_probe_call(node->device, other, other->device));
        requests[node - launcher->nodes] = json_pack("{ss so}", "do", "probe", "calls", calls);
    }
    if (!run_ask(launcher, requests))
        return "a node was lost";
    RUN_EACH(node, launcher) {
        const json_t *reached = json_object_get(node->answer, "reached");
        RUN_EACH(other, launcher)
        if (other != node && !json_is_true(json_array_get(
                                 reached, (size_t)(other - launcher->nodes) - (other > node))))
            return cli_format("%s does not reach %s at %s", node->remote->name, other->remote->name,
                              cli_text_at(other->device, "address"));
    }
    return NULL;
}

bool run_warn_of_network(const char *host, const json_t *device) {
    const char *name = cli_text_at(device, "device");
    if (cli_number_at(device, "kind") == RUN_WIFI)
        return CLI_FAIL(true,
                        "warning: Gloo, Ray and other plain TCP will use Wi-Fi (%s on %s), which "
                        "is slow and drops out; join the nodes' Ethernet ports",
                        name, host);
    return cli_flag_at(device, "secondary") &&
           CLI_FAIL(true,
                    "warning: %s joins every pair, but is not the first address of %s on %s, which "
                    "Gloo, UCX and Open MPI may take; if they cannot connect, join the nodes' "
                    "Ethernet ports",
                    cli_text_at(device, "address"), name, host);
}

static void warn(const struct run_launcher *launcher) {
    RUN_EACH(node, launcher)
    if (run_warn_of_network(node->remote->name, node->device))
        return;
}

/* Wired management comes first, since TCP there outlives a pulled fabric cable. NCCL may have to
 * send its data on this network, so it gets the fabric if that will do. */
static int64_t kind_in_turn(const struct run_job *job, int64_t turn) {
    return job->on_nccl && turn <= RUN_FABRIC ? RUN_FABRIC - turn : turn;
}

bool run_network_choose(struct run_launcher *launcher) {
    const struct run_job *job = launcher->job;
    const char *tried = NULL;
    if (launcher->count == 1 && !job->network) {
        launcher->nodes->device =
            cli_json_keep(json_pack("{ssss}", "device", "lo", "address", "127.0.0.1"));
        return true;
    }
    for (int64_t turn = 0; turn < RUN_KINDS; turn++) {
        JSON_EACH (model, json_object_get(launcher->nodes->hello, "devices")) {
            const char *name = cli_text_at(model, "device");
            /* Gloo works on Wi-Fi, and not on a device's second address. */
            int64_t kind =
                cli_flag_at(model, "secondary") ? RUN_OTHER : cli_number_at(model, "kind");
            if (kind != kind_in_turn(job, turn) ||
                (job->network && strcmp(job->network, name) != 0))
                continue;
            const char *why = try_network(launcher, model);
            if (!why)
                warn(launcher);
            if (!why || launcher->status != RUN_GO_ON)
                return !why;
            tried = cli_join(tried, "; ", cli_format("on %s, %s", name, why));
        }
    }
    if (!tried)
        return CLI_FAIL(false, "%s has no device %s%swith an address",
                        launcher->nodes->remote->name, job->network ? job->network : "",
                        job->network ? " " : "");
    return CLI_FAIL(false,
                    "no network joins every pair of nodes, as Gloo, Ray and PyTorch's store need: "
                    "%s. Join the nodes' Ethernet ports, run `braid up --routes`, or open the "
                    "firewall (see BRAID_PORTS); `--network none` goes on without",
                    tried);
}
