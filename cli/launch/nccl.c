/* --nccl: what NVIDIA's library must be told of the cabling. It relays nothing, so neighbours in
 * rank must be neighbours by cable. */
#include "launch/private.h"

struct cabling {
    uint32_t count, joined_pairs; /* each pair counts in both directions */
    struct launch_probes probes;
    bool joined[REMOTE_NODES_MAX][REMOTE_NODES_MAX];
};

static void add_probes(struct launch_probes *probes, const struct launch_node *from,
                       const struct launch_node *to) {
    ARRAY_EACH (source, from->facts.addresses)
        ARRAY_EACH (target, to->facts.addresses)
            if (source->network == JOB_FABRIC && target->network == JOB_FABRIC &&
                launch_share_subnet(source, target))
                *ARRAY_ADD(*probes) = (struct launch_probe){from, to, source, target, false};
}

static bool find_cables(struct launcher *launcher, struct cabling *cabling) {
    LAUNCH_EACH (from, launcher)
        LAUNCH_EACH (to, launcher)
            if (to != from)
                add_probes(&cabling->probes, from, to);
    if (!launch_probe_all(launcher, cabling->probes))
        return false;
    ARRAY_EACH (probe, cabling->probes) {
        bool *joined = &cabling->joined[probe->from - launcher->nodes][probe->to - launcher->nodes];
        cabling->joined_pairs += probe->reached && !*joined;
        *joined |= probe->reached;
    }
    return true;
}

/* A node has two ports, so a walk from the first that never turns back finds any ring. */
static bool find_ring(const struct cabling *cabling, uint32_t *order) {
    bool taken[REMOTE_NODES_MAX] = {true};
    uint32_t walk[REMOTE_NODES_MAX] = {0};
    for (uint32_t i = 1; i < cabling->count; i++) {
        while (walk[i] < cabling->count &&
               (taken[walk[i]] || !cabling->joined[walk[i - 1]][walk[i]]))
            walk[i]++;
        if (walk[i] == cabling->count)
            return false;
        taken[walk[i]] = true;
    }
    if (!cabling->joined[walk[cabling->count - 1]][0])
        return false;
    memcpy(order, walk, cabling->count * sizeof *order);
    return true;
}

/* Names the cabled RDMA devices. Returns whether some device leads to only part of the cluster. */
static bool name_devices(struct launch_node *node, const struct cabling *cabling) {
    const char *list = NULL;
    bool partial = false;
    ARRAY_EACH (source, node->facts.addresses) {
        uint32_t reached = 0;
        ARRAY_EACH (probe, cabling->probes)
            reached += probe->source == source && probe->reached;
        if (!reached)
            continue;
        partial |= reached < cabling->count - 1;
        if (*source->rdma)
            list = cli_join(list, ",", source->rdma);
    }
    if (list)
        TEXTS_ADD(&node->nccl_settings, cli_format("NCCL_IB_HCA==%s", list));
    return partial;
}

static void tell_of_ring(const struct launcher *launcher, const uint32_t *order) {
    const char *names = NULL;
    for (uint32_t i = 0; i < launcher->count; i++)
        names = cli_join(names, ", ", launcher->nodes[order[i]].remote->name);
    cli_say(
        "warning: the ranks follow the ring: %s. NCCL cannot join nodes that share no cable, so "
        "all-to-all, sends and subgroups between those will fail, and some versions fail at "
        "init; `-e NCCL_IB_DISABLE=1` then falls back on TCP",
        names);
}

bool launch_nccl_arrange(struct launcher *launcher, uint32_t *order) {
    static struct cabling cabling;
    bool switchless = false;
    cabling.count = launcher->count;
    if (cabling.count == 1)
        return true;
    if (!find_cables(launcher, &cabling))
        return false;
    bool complete = cabling.joined_pairs == cabling.count * (cabling.count - 1);
    bool ring = !complete && find_ring(&cabling, order);
    if (ring)
        tell_of_ring(launcher, order);
    else if (!complete)
        cli_say("warning: these nodes' cables form neither a ring nor a full mesh, so NCCL gets "
                "NCCL_IB_DISABLE=1, and will use TCP");
    for (uint32_t i = 0; i < cabling.count && (complete || ring); i++)
        switchless |= name_devices(&launcher->nodes[i], &cabling);
    LAUNCH_EACH (node, launcher) {
        struct texts *settings = &node->nccl_settings;
        if (node->address)
            TEXTS_ADD(settings, cli_format("NCCL_SOCKET_IFNAME==%s", node->address->device));
        launch_settings_for_nccl(settings, (struct launch_shape){complete, ring, switchless});
    }
    return true;
}
