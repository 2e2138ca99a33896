/* Batches of probes between nodes. */
#include "cmd/map/map.h"

bool map_serve(struct map *map) {
    uint32_t faults = remote_count_faults(&map->remote);
    const struct probe_ports *ports = map_ask(
        map, "Listening", false, REQUEST("serve", serve_request, map->token), &probe_ports_schema);
    EACH_NODE (node, map)
        node->ports = ports[node->index];
    return faults == remote_count_faults(&map->remote);
}

struct probe *map_add_probe(struct map_node *node) {
    struct probe *probe = cli_new(1, sizeof *probe);
    probe->target.to = "";
    *ARRAY_ADD(node->probes) = probe;
    return probe;
}

struct probe *map_aim(struct map_node *from, const char *device, const struct map_node *to,
                      const char *address) {
    struct probe *probe = map_add_probe(from);
    probe->target = (struct probe_target){
        .device = device, .to = address ? address : "", .udp = to->ports.udp, .tcp = to->ports.tcp};
    return probe;
}

/* An error in place of the results is every probe's failure, and no fault of the node. */
static void take_results(struct map *map, struct map_node *node) {
    const char *error = remote_error(node->remote->reply);
    struct probe_reply answer = {0};
    if (!error)
        remote_unpack(&map->remote, node->remote, node->remote->reply, &probe_reply_schema,
                      &answer);
    for (uint32_t i = 0; i < node->probes.count; i++) {
        struct probe_result *outcome = &node->probes.items[i]->result;
        if (i < answer.results.count)
            *outcome = answer.results.items[i];
        else
            outcome->failure = error ? error : "the node was lost";
    }
    node->probes.count = 0;
}

void map_run_probes(struct map *map, enum probe_kind kind, const char *doing,
                    int64_t milliseconds) {
    static const char *const names[] = {
        [PROBE_PING] = "ping",           [PROBE_DIAL] = "dial",           [PROBE_ARP] = "arp",
        [PROBE_RDMA_OPEN] = "rdma-open", [PROBE_RDMA_JOIN] = "rdma-join", [PROBE_FLOW] = "flow"};
    EACH_NODE (node, map) {
        struct probe_request request = {.token = map->token, .milliseconds = milliseconds};
        ARRAY_EACH (probe, node->probes)
            *ARRAY_ADD(request.targets) = (*probe)->target;
        if (request.targets.count)
            node->remote->request = remote_request(names[kind], &probe_request_schema, &request);
    }
    /* ICMP may need root. The rest must be as the user's jobs will find it. */
    (void)remote_ask(&map->remote, doing, kind == PROBE_PING, EACH_ITS_OWN,
                     MAP_PATIENCE + milliseconds * MILLISECOND);
    for (uint32_t i = 0; i < map->remote.count; i++)
        take_results(map, &map->nodes[i]);
}
