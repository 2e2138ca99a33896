/* --nccl: what NVIDIA's library must be told of the cabling. It relays nothing, so neighbours in
 * rank must be neighbours by cable. */
#include "cmd/run/private.h"

struct cabling {
    uint32_t count;
    bool joined[REMOTE_NODES_MAX][REMOTE_NODES_MAX];
    uint32_t reach[REMOTE_NODES_MAX][FABRIC_NICS_MAX]; /* how many calls a device got through */
};

static bool may_be_cabled(const json_t *a, const json_t *b) {
    return cli_number_at(a, "kind") == RUN_FABRIC && cli_number_at(b, "kind") == RUN_FABRIC &&
           run_devices_share_subnet(a, b);
}

static json_t *list_calls(const struct run_launcher *launcher, const struct run_node *node) {
    json_t *calls = json_array();
    JSON_EACH (from, json_object_get(node->hello, "devices")) {
        RUN_EACH(other, launcher) {
            JSON_EACH (to, other == node ? NULL : json_object_get(other->hello, "devices")) {
                if (!may_be_cabled(from, to) || from_at >= FABRIC_NICS_MAX)
                    continue;
                json_t *call = run_probe_call(from, other, to);
                cli_set_number(call, "device", (int64_t)from_at);
                cli_set_number(call, "node", other - launcher->nodes);
                json_array_append_new(calls, call);
            }
        }
    }
    return cli_json_keep(calls);
}

static bool find_cables(struct run_launcher *launcher, struct cabling *cabling) {
    json_t *requests[REMOTE_NODES_MAX];
    json_t *calls[REMOTE_NODES_MAX] = {0};
    for (uint32_t i = 0; i < cabling->count; i++) {
        calls[i] = list_calls(launcher, &launcher->nodes[i]);
        requests[i] = json_pack("{ss sO}", "do", "probe", "calls", calls[i]);
    }
    if (!run_ask(launcher, requests))
        return false;
    for (uint32_t i = 0; i < cabling->count; i++) {
        const json_t *reached = json_object_get(launcher->nodes[i].answer, "reached");
        JSON_EACH (call, calls[i]) {
            if (!json_is_true(json_array_get(reached, call_at)))
                continue;
            cabling->joined[i][cli_number_at(call, "node")] = true;
            cabling->reach[i][cli_number_at(call, "device")]++;
        }
    }
    return true;
}

static bool is_complete(const struct cabling *cabling) {
    for (uint32_t a = 0; a < cabling->count; a++)
        for (uint32_t b = 0; b < cabling->count; b++)
            if (a != b && !cabling->joined[a][b])
                return false;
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
static bool name_devices(struct run_node *node, const uint32_t *reach, uint32_t peers) {
    const char *list = NULL;
    bool partial = false;
    JSON_EACH (device, json_object_get(node->hello, "devices")) {
        if (device_at >= FABRIC_NICS_MAX || !reach[device_at])
            continue;
        partial |= reach[device_at] < peers;
        if (*cli_text_at(device, "rdma"))
            list = cli_join(list, ",", cli_text_at(device, "rdma"));
    }
    if (list)
        run_words_add(&node->nccl_settings, cli_format("NCCL_IB_HCA==%s", list));
    return partial;
}

static void tell_of_ring(const struct run_launcher *launcher, const uint32_t *order) {
    const char *names = NULL;
    for (uint32_t i = 0; i < launcher->count; i++)
        names = cli_join(names, ", ", launcher->nodes[order[i]].remote->name);
    cli_say(
        "warning: the ranks follow the ring: %s. NCCL cannot join nodes that share no cable, so "
        "all-to-all, sends and subgroups between those will fail, and some versions fail at "
        "init; `-e NCCL_IB_DISABLE=1` then falls back on TCP",
        names);
}

bool run_nccl_arrange(struct run_launcher *launcher, uint32_t *order) {
    static struct cabling cabling;
    bool switchless = false;
    cabling.count = launcher->count;
    if (cabling.count == 1)
        return true;
    if (!find_cables(launcher, &cabling))
        return false;
    bool complete = is_complete(&cabling);
    bool ring = !complete && find_ring(&cabling, order);
    if (ring)
        tell_of_ring(launcher, order);
    else if (!complete)
        cli_say("warning: these nodes' cables form neither a ring nor a full mesh, so NCCL gets "
                "NCCL_IB_DISABLE=1, and will use TCP");
    for (uint32_t i = 0; i < cabling.count && (complete || ring); i++)
        switchless |= name_devices(&launcher->nodes[i], cabling.reach[i], cabling.count - 1);
    RUN_EACH(node, launcher) {
        struct run_words *settings = &node->nccl_settings;
        if (node->device)
            run_words_add(settings, cli_format("NCCL_SOCKET_IFNAME==%s",
                                               cli_text_at(node->device, "device")));
        run_settings_for_nccl(settings, (struct run_shape){complete, ring, switchless});
    }
    return true;
}
