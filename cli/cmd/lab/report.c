/* The ranks' endings, and the counters for each device. */
#include "cmd/lab/rdma.h"

#include <sys/wait.h>

#include "util/text.h"

static json_t *number_if(bool known, json_int_t number) {
    return known ? json_integer(number) : json_null();
}

static json_t *json_of_rank(const struct lab_rank *rank, uint32_t number) {
    return json_pack(
        "{s:i, s:i, s:b, s:o, s:o}", "rank", number, "node", rank->node, "running", rank->pid != 0,
        "exit", number_if(!rank->pid && WIFEXITED(rank->status), WEXITSTATUS(rank->status)),
        "signal", number_if(!rank->pid && WIFSIGNALED(rank->status), WTERMSIG(rank->status)));
}

static json_t *json_of_cable(const struct lab_node *node, uint32_t slot) {
    const struct lab_port *port = slot < LAB_MANAGEMENT ? &node->ports[slot / LAB_HALVES] : NULL;
    if (!port || port->leads == LAB_UNCABLED)
        return json_null();
    return port->leads == LAB_TO_SWITCH ? json_sprintf("s%u", port->far)
                                        : json_sprintf("%u.%u", port->far, port->far_port);
}

static json_t *json_of_address(const struct lab_device *device) {
    char text[INET_ADDRSTRLEN];
    return device->prefix
               ? json_sprintf("%s/%u", lab_address_text(device->address, text), device->prefix)
               : json_null();
}

static json_t *json_of_rdma_half(const struct cx_half *half) {
    json_t *object = json_pack("{s:s}", "name", half->name);
#define ADD(counter)                                                                               \
    json_object_set_new(object, #counter, json_integer((json_int_t)half->counters.counter))
    ADD(tx_bytes);
    ADD(rx_bytes);
    ADD(writes);
    ADD(unaligned_writes);
    ADD(sends);
    ADD(reads);
    ADD(doorbells);
    ADD(lost_packets);
    ADD(timeouts);
    ADD(rnr);
    ADD(stale_writes);
#undef ADD
    return object;
}

static json_t *json_of_rdma_node(const struct cx_node *node) {
    return json_pack("{s:I, s:I}", "peak_pinned_bytes", (json_int_t)node->pinned_peak,
                     "peak_inbound_bytes", (json_int_t)node->inbound_peak);
}

static json_t *json_of_node(const struct lab *lab, uint32_t number) {
    const struct lab_node *node = &lab->nodes[number];
    const struct cx_node *nic = lab->rdma ? &lab->connectx->nodes[number] : NULL;
    json_t *devices = json_array();
    for (uint32_t slot = 0; slot < LAB_SLOTS; slot++) {
        const struct lab_device *device = &node->devices[slot];
        struct netlink_state state;
        /* The command may have removed a device. */
        if (!device->name[0] || !netlink_query(node->netlink, device->index, &state))
            continue;
        json_array_append_new(
            devices, json_pack("{s:s, s:s, s:o, s:o, s:o, s:o, s:i, s:b, s:b, s:I, s:I, s:I, s:I}",
                               "name", device->name, "kind", lab_kinds[slot], "port",
                               number_if(slot < LAB_MANAGEMENT, slot / LAB_HALVES), "half",
                               number_if(slot < LAB_MANAGEMENT, slot % LAB_HALVES), "cable",
                               json_of_cable(node, slot), "address", json_of_address(device), "mtu",
                               state.mtu, "carrier", state.running, "cut", device->cut, "tx_bytes",
                               (json_int_t)state.tx_bytes, "rx_bytes", (json_int_t)state.rx_bytes,
                               "tx_packets", (json_int_t)state.tx_packets, "rx_packets",
                               (json_int_t)state.rx_packets));
        if (nic && slot < LAB_MANAGEMENT)
            json_object_set_new(json_array_get(devices, json_array_size(devices) - 1), "rdma",
                                json_of_rdma_half(&nic->halves[slot]));
    }
    return json_pack("{s:i, s:o, s:o, s:o*}", "node", number, "name",
                     json_sprintf("node%u", number), "devices", devices, "rdma",
                     nic ? json_of_rdma_node(nic) : NULL);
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
