/* Asking the nodes what they have. */
#include "cmd/map/map.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE (90 * SECOND)

struct map_node *map_next_node(struct map *map, struct map_node *node) {
    for (node = node ? node + 1 : map->nodes; node < map->nodes + map->remote.count; node++)
        if (node->survey && !node->remote->fault)
            return node;
    return NULL;
}

struct map_half *map_next_half(struct map *map, struct map_half *half) {
    if (half && half + 1 < half->node->halves + half->node->half_count)
        return half + 1;
    struct map_node *node = map_next_node(map, half ? half->node : NULL);
    while (node && !node->half_count)
        node = map_next_node(map, node);
    return node ? node->halves : NULL;
}

void map_ask(struct map *map, const char *doing, bool as_root, json_t *request, json_t **replies) {
    int64_t patience = PATIENCE + cli_number_at(request, "milliseconds") * MILLISECOND;
    (void)remote_ask_all(&map->remote, doing, as_root, request, replies, patience);
    for (uint32_t i = 0; i < map->remote.count; i++)
        if (json_object_get(replies[i], "error"))
            remote_fail(&map->remote, &map->remote.nodes[i], "%s",
                        cli_text_at(replies[i], "error"));
}

static void read_half(struct map_half *half, const json_t *device) {
    half->facts = device;
    half->mtu = cli_number_at(device, "mtu");
    half->speed = cli_number_at(device, "speed");
    half->carrier = cli_flag_at(device, "carrier");
    half->address = (struct subnet){0};
    JSON_EACH (address, json_object_get(device, "addresses"))
        if (!half->address.prefix && json_is_string(address) &&
            subnet_parse(json_string_value(address)).prefix < 32)
            half->address = subnet_parse(json_string_value(address));
}

static int by_place(const void *left, const void *right) {
    const struct map_half *a = left;
    const struct map_half *b = right;
    return (int)(a->port != b->port ? a->port - b->port : a->half - b->half);
}

static void find_halves(struct map_node *node) {
    JSON_EACH (device, json_object_get(node->survey, "devices")) {
        if (!json_object_get(device, "port") || node->half_count == MAP_HALVES_MAX)
            continue;
        struct map_half *half = &node->halves[node->half_count++];
        *half = (struct map_half){.node = node,
                                  .name = cli_text_at(device, "name"),
                                  .switch_name = "",
                                  .switch_port = "",
                                  .port = cli_number_at(device, "port"),
                                  .half = cli_number_at(device, "half"),
                                  .was_up = cli_flag_at(device, "up")};
        read_half(half, device);
        /* A second card numbers its ports from 0 again. */
        half->port += half->port < 0 ? 0 : half->half / 2 * 2;
        half->half %= half->port < 0 ? MAP_HALVES_MAX : 2;
    }
    qsort(node->halves, node->half_count, sizeof node->halves[0], by_place);
}

const struct map_node *map_find_double(struct map *map, const struct map_node *node) {
    EACH_NODE (other, map)
        if (other < node && json_equal(json_object_get(other->survey, "identity"),
                                       json_object_get(node->survey, "identity")))
            return other;
    return NULL;
}

void map_survey(struct map *map) {
    json_t *surveys[REMOTE_NODES_MAX];
    json_t *setups[REMOTE_NODES_MAX];
    map->token = cli_format("%08x%08x", randombytes_random(), randombytes_random());
    map_ask(map, "Looking at the nodes", false, json_pack("{ss}", "do", "survey"), surveys);
    map_ask(map, "Reading their set-up", true, json_pack("{ss}", "do", "setup"), setups);
    for (uint32_t i = 0; i < map->remote.count; i++) {
        struct map_node *node = &map->nodes[i];
        *node = (struct map_node){.remote = &map->remote.nodes[i],
                                  .name = map->remote.nodes[i].name,
                                  .index = i,
                                  .survey = surveys[i],
                                  .setup = setups[i]};
        if (!map_find_double(map, node))
            find_halves(node);
    }
}

void map_refresh(struct map *map) {
    json_t *surveys[REMOTE_NODES_MAX];
    map_ask(map, "Looking at the nodes", false, json_pack("{ss}", "do", "survey"), surveys);
    EACH_NODE (node, map)
        node->survey = surveys[node->index] ? surveys[node->index] : node->survey;
    EACH_HALF (half, map)
        JSON_EACH (device, json_object_get(half->node->survey, "devices"))
            if (strcmp(cli_text_at(device, "name"), half->name) == 0)
                read_half(half, device);
}

const char *map_find_job(struct map *map) {
    EACH_NODE (node, map)
        JSON_EACH (job, json_object_get(node->setup, "jobs"))
            return cli_format("%s on %s", json_string_value(job), node->name);
    return NULL;
}
