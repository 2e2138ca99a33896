/* Asking the nodes what they have. */
#include "cmd/map/map.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

struct map_node *map_next_node(struct map *map, struct map_node *node) {
    for (node = node ? node + 1 : map->nodes; node < map->nodes + map->remote.count; node++)
        if (node->known && !node->remote->fault)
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

void *map_ask(struct map *map, const char *doing, bool as_root, json_t *request,
              const struct schema *schema) {
    return remote_call(&map->remote, doing, as_root, request, schema, MAP_PATIENCE);
}

static struct inventory *read_inventories(struct map *map) {
    return map_ask(map, "Looking at the nodes", false, BARE_REQUEST("inventory"),
                   &inventory_schema);
}

static void read_half(struct map_half *half, const struct inventory_device *device) {
    half->device = device;
    half->mtu = device->mtu;
    half->speed = device->speed;
    half->carrier = device->carrier;
    half->address = (struct subnet){0};
    ARRAY_EACH (address, device->addresses)
        if (!half->address.prefix && subnet_parse(*address).prefix < 32)
            half->address = subnet_parse(*address);
}

static int by_place(const void *left, const void *right) {
    const struct map_half *a = left;
    const struct map_half *b = right;
    return (int)(a->port != b->port ? a->port - b->port : a->half - b->half);
}

static void find_halves(struct map_node *node) {
    ARRAY_EACH (device, node->inventory.devices) {
        if (!device->is_half || node->half_count == MAP_HALVES_MAX)
            continue;
        struct map_half *half = &node->halves[node->half_count++];
        *half = (struct map_half){.node = node,
                                  .name = device->name,
                                  .quoted = cli_quote(device->name),
                                  .switch_name = "",
                                  .switch_port = "",
                                  .port = device->port,
                                  .half = device->half,
                                  .was_up = device->up};
        read_half(half, device);
        /* A second card numbers its ports from 0 again. */
        half->port += half->port < 0 ? 0 : half->half / 2 * 2;
        half->half %= half->port < 0 ? MAP_HALVES_MAX : 2;
    }
    qsort(node->halves, node->half_count, sizeof node->halves[0], by_place);
}

const struct map_node *map_find_double(struct map *map, const struct map_node *node) {
    EACH_NODE (other, map)
        if (other < node && strcmp(other->inventory.identity, node->inventory.identity) == 0)
            return other;
    return NULL;
}

void map_read_nodes(struct map *map) {
    const struct inventory *inventories = read_inventories(map);
    const struct setup *setups =
        map_ask(map, "Reading their set-up", true, BARE_REQUEST("setup"), &setup_schema);
    map->token = cli_format("%08x%08x", randombytes_random(), randombytes_random());
    for (uint32_t i = 0; i < map->remote.count; i++) {
        struct map_node *node = &map->nodes[i];
        *node = (struct map_node){.remote = &map->remote.nodes[i],
                                  .name = map->remote.nodes[i].name,
                                  .index = i,
                                  .known = inventories[i].hostname && setups[i].manager,
                                  .inventory = inventories[i],
                                  .setup = setups[i]};
        if (node->known && !map_find_double(map, node))
            find_halves(node);
    }
}

void map_refresh(struct map *map) {
    const struct inventory *inventories = read_inventories(map);
    EACH_NODE (node, map) {
        if (!inventories[node->index].hostname) /* the wait was interrupted */
            continue;
        node->inventory = inventories[node->index];
        HALVES_OF (half, node) {
            const struct inventory_device *device = ARRAY_FIND(node->inventory.devices, half->name);
            if (device && device->driver)
                read_half(half, device);
        }
    }
}

const char *map_find_job(struct map *map) {
    EACH_NODE (node, map)
        if (node->setup.jobs.count)
            return cli_format("%s on %s", node->setup.jobs.items[0], node->name);
    return NULL;
}
