/* Batches of small trials between nodes. */
#include "cmd/map/map.h"

#include <string.h>

bool map_serve(struct map *map) {
    json_t *replies[REMOTE_NODES_MAX];
    uint32_t faults = remote_count_faults(&map->remote);
    map_ask(map, "Listening", false, json_pack("{ss ss}", "do", "serve", "token", map->token),
            replies);
    EACH_NODE (node, map) {
        map->udp[node->index] = cli_number_at(replies[node->index], "udp");
        map->tcp[node->index] = cli_number_at(replies[node->index], "tcp");
    }
    return faults == remote_count_faults(&map->remote);
}

json_t *map_batch_add(struct map_batch *batch, const struct map_node *node, json_t *target) {
    json_t **targets = &batch->targets[node->index];
    *targets = *targets ? *targets : cli_json_keep(json_array());
    json_array_append_new(*targets, target);
    return target;
}

json_t *map_aim(struct map *map, struct map_batch *batch, const struct map_node *from,
                const char *device, const struct map_node *to, const char *address) {
    return map_batch_add(batch, from,
                         json_pack("{ss ss sI sI}", "device", device, "to", address, "udp",
                                   (json_int_t)map->udp[to->index], "tcp",
                                   (json_int_t)map->tcp[to->index]));
}

void map_batch_run(struct map *map, struct map_batch *batch, const char *what, const char *doing,
                   int64_t milliseconds) {
    json_t *requests[REMOTE_NODES_MAX] = {0};
    json_t *replies[REMOTE_NODES_MAX];
    EACH_NODE (node, map)
        if (batch->targets[node->index])
            requests[node->index] =
                json_pack("{ss ss sO sI}", "do", what, "token", map->token, "targets",
                          batch->targets[node->index], "milliseconds", (json_int_t)milliseconds);
    /* ICMP may need root. The rest must be as the user's jobs will find it. */
    (void)remote_ask(&map->remote, doing, strcmp(what, "ping") == 0, requests, replies,
                     90 * SECOND + milliseconds * MILLISECOND);
    for (uint32_t i = 0; i < map->remote.count; i++) {
        JSON_EACH (target, batch->targets[i]) {
            json_object_update(target,
                               json_array_get(json_object_get(replies[i], "results"), target_at));
            if (!replies[i] || json_object_get(replies[i], "error"))
                cli_set_text(target, "failure",
                             replies[i] ? cli_text_at(replies[i], "error") : "the node was lost");
        }
        batch->targets[i] = NULL;
    }
}
