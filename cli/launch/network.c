/* The network for the plain TCP of Gloo, Ray and the like, which cannot cross a switchless ring. */
#include "launch/private.h"

#include "cluster/probe.h"
#include "util/subnet.h"

/* Enough for one lost SYN or ARP request. */
enum { PROBE_MILLISECONDS = 2500 };

bool launch_share_subnet(const struct job_address *a, const struct job_address *b) {
    struct fabric_address own;
    struct fabric_address other;
    bool known = address_parse(a->address, &own) && address_parse(b->address, &other);
    own.prefix = (uint8_t)MIN(a->prefix, 128);
    return known && fabric_address_on_link(&own, &other);
}

static json_t *make_dial(const struct launch_node *node, struct launch_probes probes) {
    struct probe_request dial = {.milliseconds = PROBE_MILLISECONDS};
    ARRAY_EACH (probe, probes) {
        if (probe->from != node)
            continue;
        *ARRAY_ADD(dial.targets) =
            (struct probe_target){.to = probe->target->address,
                                  .tcp = probe->to->facts.probe_port,
                                  .token = probe->to->facts.token,
                                  .source = probe->source->address,
                                  .fabric = probe->source->network == JOB_FABRIC};
    }
    return remote_request("dial", &probe_request_schema, &dial);
}

bool launch_probe_all(struct launcher *launcher, struct launch_probes probes) {
    LAUNCH_EACH (node, launcher)
        node->remote->request = make_dial(node, probes);
    if (!launch_ask(launcher))
        return false;
    LAUNCH_EACH (node, launcher) {
        struct probe_reply dialled;
        uint32_t next = 0;
        const char *why = remote_unpack_reply(&probe_reply_schema, node->remote->reply, &dialled);
        if (why)
            return launch_fail_job(launcher, node, cli_format("%s: %s", node->remote->name, why));
        ARRAY_EACH (probe, probes)
            if (probe->from == node && next < dialled.results.count)
                probe->reached = !*dialled.results.items[next++].failure;
    }
    return true;
}

/* The address of a node that is likeliest to be on one network with `model`; or NULL. */
static const struct job_address *counterpart(const struct job_address *model,
                                             const struct launch_node *node) {
    const struct job_address *best = NULL;
    int best_score = 2; /* the length of a prefix alone says nothing */
    ARRAY_EACH (other, node->facts.addresses) {
        if ((model->network == JOB_CONTROL) != (other->network == JOB_CONTROL))
            continue;
        int score = 8 * launch_share_subnet(model, other) + 4 * (model->network == other->network) +
                    2 * (model->prefix == other->prefix) +
                    (strcmp(model->device, other->device) == 0);
        if (score > best_score) {
            best = other;
            best_score = score;
        }
    }
    return best;
}

/* One network that might serve, and its place among the probes. */
struct candidate {
    const struct job_address *model;
    size_t first_probe, end_probe;
    const char *why; /* it does not serve; or NULL */
};

/* Gives each node its counterpart of `model`. Returns NULL, or what is missing. */
static const char *assign_addresses(struct launcher *launcher, const struct job_address *model) {
    LAUNCH_EACH (node, launcher) {
        node->address = node == launcher->nodes ? model : counterpart(model, node);
        if (!node->address)
            return cli_format("%s has no device like it", node->remote->name);
    }
    return NULL;
}

/* Every node is to probe every other on the counterparts of `model`. */
static struct candidate add_probes(struct launcher *launcher, const struct job_address *model,
                                   struct launch_probes *probes) {
    struct candidate candidate = {model, probes->count, 0, assign_addresses(launcher, model)};
    LAUNCH_EACH (from, launcher)
        LAUNCH_EACH (to, launcher)
            if (to != from && !candidate.why)
                *ARRAY_ADD(*probes) =
                    (struct launch_probe){from, to, from->address, to->address, false};
    candidate.end_probe = probes->count;
    return candidate;
}

static const char *find_fault(const struct candidate *candidate, struct launch_probes probes) {
    for (size_t i = candidate->first_probe; i < candidate->end_probe; i++) {
        const struct launch_probe *probe = &probes.items[i];
        if (!probe->reached)
            return cli_format("%s does not reach %s at %s", probe->from->remote->name,
                              probe->to->remote->name, probe->target->address);
    }
    return candidate->why;
}

/* Tries all the networks of one kind at once, since each that fails takes the probes' whole time,
 * and on a ring every half does. On success each node has its `address`. */
static bool try_networks(struct launcher *launcher, enum job_network kind, const char **tried) {
    const char *wanted = launcher->job->network;
    struct launch_probes probes = {0};
    struct candidate *candidates =
        cli_new(launcher->nodes->facts.addresses.count + 1, sizeof *candidates);
    size_t count = 0;
    ARRAY_EACH (model, launcher->nodes->facts.addresses) {
        /* Gloo works on Wi-Fi, and not on a device's second address. */
        int64_t network = model->secondary ? JOB_OTHER : model->network;
        if (network == kind && (!wanted || strcmp(wanted, model->device) == 0))
            candidates[count++] = add_probes(launcher, model, &probes);
    }
    if (probes.count && !launch_probe_all(launcher, probes))
        return false;
    for (const struct candidate *one = candidates; one < candidates + count; one++) {
        const char *why = find_fault(one, probes);
        if (!why)
            return !assign_addresses(launcher, one->model);
        *tried = cli_join(*tried, "; ", cli_format("on %s, %s", one->model->device, why));
    }
    return false;
}

bool launch_warn_of_network(const char *host, const struct job_address *address) {
    if (address->network == JOB_WIFI)
        cli_say("warning: Gloo, Ray and other plain TCP will use Wi-Fi (%s on %s), which "
                "is slow and drops out; join the nodes' Ethernet ports",
                address->device, host);
    else if (address->secondary)
        cli_say("warning: %s joins every pair, but is not the first address of %s on %s, which "
                "Gloo, UCX and Open MPI may take; if they cannot connect, join the nodes' "
                "Ethernet ports",
                address->address, address->device, host);
    return address->network == JOB_WIFI || address->secondary;
}

/* A service runs for weeks, and will meet what only the control addresses outlive. Any job counts
 * on outliving a pulled cable, so it is told too, where systemd lets `braid up` cure that. */
static void warn_of_choice(const struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    const struct job_address *address = launcher->nodes->address;
    LAUNCH_EACH (node, launcher)
        if (launch_warn_of_network(node->remote->name, node->address))
            return;
    bool matters =
        job->service || (address->network == JOB_FABRIC && launcher->nodes->facts.has_systemd);
    if (!matters || job->network || job->on_nccl || address->network == JOB_CONTROL)
        return;
    cli_say("warning: Gloo, Ray and other plain TCP will use %s, %s; `braid up` gives the nodes "
            "private addresses that outlive both a pulled cable and an outage of the LAN, and "
            "--network chooses another device",
            address->device,
            address->network == JOB_FABRIC ? "and stall while its cable is out"
                                           : "where the LAN's other hosts reach them");
}

bool launch_network_choose(struct launcher *launcher) {
    /* These sockets carry prompts and check nobody, so the private networks come first. NCCL may
     * have to send its data on this network, so it needs a real device. */
    static const enum job_network usual[] = {JOB_CONTROL, JOB_FABRIC, JOB_WIRED, JOB_WIFI,
                                             JOB_OTHER};
    static const enum job_network for_nccl[] = {JOB_FABRIC, JOB_WIRED, JOB_CONTROL, JOB_WIFI,
                                                JOB_OTHER};
    static const struct job_address loopback = {.device = "lo", .address = "127.0.0.1"};
    const struct launch_job *job = launcher->job;
    const enum job_network *order = job->on_nccl ? for_nccl : usual;
    const char *tried = NULL;
    if (launcher->count == 1 && !job->network) {
        launcher->nodes->address = &loopback;
        return true;
    }
    for (int turn = 0; turn < JOB_NETWORKS; turn++) {
        if (try_networks(launcher, order[turn], &tried)) {
            warn_of_choice(launcher);
            return true;
        }
        if (launcher->status != LAUNCH_GO_ON)
            return false;
    }
    if (!tried)
        return launch_fail_job(
            launcher, launcher->nodes,
            cli_format("%s has no device %s%swith an address", launcher->nodes->remote->name,
                       job->network ? job->network : "", job->network ? " " : ""));
    return launch_fail_job(
        launcher, NULL,
        cli_format("no network joins every pair of nodes, as Gloo, Ray and PyTorch's store need: "
                   "%s. Join the nodes' Ethernet ports, run `braid up --routes`, or open the "
                   "firewall (see BRAID_PORTS); `--network none` goes on without",
                   tried));
}
