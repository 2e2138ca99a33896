/* Batches of probes between nodes. */
#include "cmd/map/map.h"

bool map_serve(struct map *map) {
    json_t *replies[REMOTE_NODES_MAX];
    uint32_t faults = remote_count_faults(&map->remote);
    map_ask(map, "Listening", false, json_pack("{ss ss}", "do", "serve", "token", map->token),
            replies);
    EACH_NODE (node, map)
        map_unpack(map, node->index, replies[node->index], &probe_ports_schema, &node->ports);
    return faults == remote_count_faults(&map->remote);
}

struct probe *map_batch_add(struct map_batch *batch, const struct map_node *node) {
    struct probe *probe = cli_keep(cli_allocate(1, sizeof *probe));
    probe->target = (struct probe_target){.device = "", .to = "", .offer = "", .buffer = ""};
    *ARRAY_ADD(batch->probes[node->index]) = probe;
    return probe;
}

struct probe *map_aim(struct map *map, struct map_batch *batch, const struct map_node *from,
                      const char *device, const struct map_node *to, const char *address) {
    struct probe *probe = map_batch_add(batch, from);
    probe->target.device = device;
    probe->target.to = address ? address : "";
    probe->target.udp = map->nodes[to->index].ports.udp;
    probe->target.tcp = map->nodes[to->index].ports.tcp;
    return probe;
}

/* An error in place of the results is every probe's failure, and no fault of the node. */
static void take_results(struct map *map, struct map_batch *batch, uint32_t index,
                         enum probe_kind kind, const json_t *reply) {
    const char *error = json_string_value(json_object_get(reply, "error"));
    struct probe_reply answer = {0};
    if (!error)
        map_unpack(map, index, reply, &probe_reply_schemas[kind], &answer);
    for (uint32_t i = 0; i < batch->probes[index].count; i++) {
        struct probe_result *outcome = &batch->probes[index].items[i]->result;
        if (i < answer.results.count)
            *outcome = answer.results.items[i];
        else
            outcome->failure = error ? error : "the node was lost";
        if (!outcome->failure)
            outcome->failure = "";
    }
}

void map_batch_run(struct map *map, struct map_batch *batch, enum probe_kind kind,
                   const char *doing, int64_t milliseconds) {
    json_t *requests[REMOTE_NODES_MAX] = {0};
    json_t *replies[REMOTE_NODES_MAX];
    EACH_NODE (node, map) {
        struct probe_request request = {.token = map->token, .milliseconds = milliseconds};
        ARRAY_EACH (probe, batch->probes[node->index])
            *ARRAY_ADD(request.targets) = (*probe)->target;
        if (request.targets.count)
            requests[node->index] = schema_pack_into(json_pack("{ss}", "do", probe_names[kind]),
                                                     &probe_request_schema, &request);
    }
    /* ICMP may need root. The rest must be as the user's jobs will find it. */
    (void)remote_ask(&map->remote, doing, kind == PROBE_PING, requests, replies,
                     90 * SECOND + milliseconds * MILLISECOND);
    for (uint32_t i = 0; i < map->remote.count; i++)
        take_results(map, batch, i, kind, replies[i]);
    *batch = (struct map_batch){0};
}
