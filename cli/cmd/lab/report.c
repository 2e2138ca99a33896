/* The ranks' endings, and the counters for each device. */
#include "cmd/lab/rdma.h"

#include <sys/wait.h>

static const struct schema counters_schema = SCHEMA_OF(
    cx_counters, NUMBER(tx_bytes), NUMBER(rx_bytes), NUMBER(writes), NUMBER(unaligned_writes),
    NUMBER(sends), NUMBER(reads), NUMBER(doorbells), NUMBER(cq_events), NUMBER(lost_packets),
    NUMBER(timeouts), NUMBER(rnr), NUMBER(stale_writes), NUMBER(copied_bytes), NUMBER(copying_ns),
    NUMBER(traffic_class), NUMBER(service_level));
static const struct schema nic_schema =
    SCHEMA_OF(cx_node, NUMBER(pinned_peak, NAMED("peak_pinned_bytes")),
              NUMBER(inbound_peak, NAMED("peak_inbound_bytes")));

static json_t *number_if(bool known, json_int_t number) {
    return known ? json_integer(number) : json_null();
}

static json_t *json_of_rank(const struct lab_rank *rank, uint32_t number) {
    return json_pack(
        "{s:i, s:i, s:b, s:o, s:o}", "rank", number, "node", rank->node, "running", rank->pid != 0,
        "exit", number_if(!rank->pid && WIFEXITED(rank->status), WEXITSTATUS(rank->status)),
        "signal", number_if(!rank->pid && WIFSIGNALED(rank->status), WTERMSIG(rank->status)));
}

static json_t *json_of_rdma_half(const struct cx_half *half) {
    return schema_pack_into(json_pack("{s:s}", "name", half->name), &counters_schema,
                            &half->counters);
}

static json_t *json_of_device(const struct lab_node *node, const struct cx_node *nic, uint32_t slot,
                              struct netlink_state state) {
    const struct lab_device *device = &node->devices[slot];
    bool is_half = slot < LAB_MANAGEMENT;
    return json_pack(
        "{s:s, s:s, s:o, s:o, s:s?, s:s?, s:i, s:b, s:b, s:I, s:I, s:I, s:I, s:o*}", "name",
        device->name, "kind", lab_kinds[slot], "port", number_if(is_half, slot / LAB_HALVES),
        "half", number_if(is_half, slot % LAB_HALVES), "cable",
        is_half ? lab_far_end(&node->ports[slot / LAB_HALVES]) : NULL, "address",
        device->ipv4.prefix ? subnet_text(device->ipv4) : NULL, "mtu", state.mtu, "carrier",
        state.running, "cut", device->cut, "tx_bytes", (json_int_t)state.tx_bytes, "rx_bytes",
        (json_int_t)state.rx_bytes, "tx_packets", (json_int_t)state.tx_packets, "rx_packets",
        (json_int_t)state.rx_packets, "rdma",
        nic && is_half ? json_of_rdma_half(&nic->halves[slot]) : NULL);
}

static json_t *json_of_node(const struct lab *lab, uint32_t number) {
    const struct lab_node *node = &lab->nodes[number];
    const struct cx_node *nic = lab->rdma ? &lab->connectx->nodes[number] : NULL;
    json_t *devices = json_array();
    for (uint32_t slot = 0; slot < LAB_SLOTS; slot++) {
        const struct lab_device *device = &node->devices[slot];
        struct netlink_state state;
        /* The command may have removed a device. */
        if (device->name[0] && netlink_query(node->netlink, device->index, &state))
            json_array_append_new(devices, json_of_device(node, nic, slot, state));
    }
    return json_pack("{s:i, s:o, s:o, s:o*}", "node", number, "name",
                     json_sprintf("node%u", number), "devices", devices, "rdma",
                     nic ? schema_pack(&nic_schema, nic) : NULL);
}

static json_t *json_of_uplinks(const struct lab *lab) {
    json_t *uplinks = json_array();
    for (uint32_t leaf = 0; leaf < lab->leaf_count; leaf++) {
        struct netlink_state state;
        if (netlink_query(lab->hub, lab->leaves[leaf].uplink, &state))
            json_array_append_new(uplinks,
                                  json_pack("{s:o, s:I, s:I}", "switch", json_sprintf("s%u", leaf),
                                            "tx_bytes", (json_int_t)state.tx_bytes, "rx_bytes",
                                            (json_int_t)state.rx_bytes));
    }
    return uplinks;
}

json_t *lab_report(const struct lab *lab) {
    json_t *ranks = json_array();
    json_t *nodes = json_array();
    for (uint32_t rank = 0; rank < lab->rank_count; rank++)
        json_array_append_new(ranks, json_of_rank(&lab->ranks[rank], rank));
    for (uint32_t node = 0; node < lab->node_count; node++)
        json_array_append_new(nodes, json_of_node(lab, node));
    return json_pack("{s:o, s:o, s:o}", "ranks", ranks, "nodes", nodes, "uplinks",
                     json_of_uplinks(lab));
}
