/* From who heard whom, to segments and planes. */
#include "cmd/map/map.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

static struct map_half *group_of(struct map_half *half) {
    while (half->group)
        half = half->group;
    return half;
}

static void unite(struct map_half *a, struct map_half *b) {
    a = group_of(a);
    b = group_of(b);
    if (a != b)
        *(a < b ? &b->group : &a->group) = a < b ? a : b;
}

/* From "3 enp1s0f0np0". */
static struct map_half *half_named(struct map *map, const char *text) {
    char *name;
    unsigned long index = strtoul(text, &name, 10);
    if (index >= map->remote.count || *name != ' ' || map->remote.nodes[index].fault)
        return NULL;
    return map_find_half(&map->nodes[index], name + 1);
}

static bool has_company(struct map *map, struct map_half *half) {
    EACH_HALF (other, map)
        if (other->node != half->node && group_of(other) == group_of(half))
            return true;
    return false;
}

/* Only those that have heard no other node take their addresses' word. */
static void unite_by_address(struct map *map) {
    EACH_HALF (half, map)
        half->faulted = half->carrier && !has_company(map, half);
    EACH_HALF (half, map) {
        EACH_HALF (other, map)
            if (half->faulted && other->carrier && other->node != half->node &&
                subnet_joins(half->address, other->address))
                unite(half, other);
        if (half->faulted && map_twin(half) && map_twin(half)->carrier)
            unite(half, map_twin(half));
    }
    EACH_HALF (half, map)
        half->faulted = false;
}

/* Devices that name no port are numbered by the cables that they are on. */
static void number_ports(struct map_node *node) {
    int64_t next = 0;
    HALVES_OF (half, node)
        next = MAX(next, half->port + 1);
    HALVES_OF (half, node) {
        if (half->port >= 0)
            continue;
        int64_t count = 0;
        HALVES_OF (other, node) {
            if (other->port < 0 && group_of(other) == group_of(half) && count < 2) {
                other->port = next;
                other->half = count++;
            }
        }
        next++;
    }
}

static uint32_t plane_of(const struct map_half *half) {
    uint32_t plane = (uint32_t)half->half;
    int64_t counted = -1;
    HALVES_OF (other, half->node) {
        if (other->segment == half->segment && other->port < half->port && other->port != counted) {
            plane += 2;
            counted = other->port;
        }
    }
    return plane;
}

static void settle(struct map *map) {
    map->segment_count = 0;
    EACH_NODE (node, map)
        number_ports(node);
    EACH_HALF (half, map) {
        if (half->group || !has_company(map, half))
            continue;
        struct map_segment *segment = &map->segments[map->segment_count];
        const struct map_node *last = NULL;
        *segment = (struct map_segment){.index = map->segment_count++, .name = ""};
        EACH_HALF (member, map) {
            if (group_of(member) != half)
                continue;
            member->segment = segment;
            segment->node_count += member->node != last;
            last = member->node;
        }
    }
    EACH_HALF (half, map) {
        half->plane = plane_of(half);
        if (half->segment && (half->segment->node_count > 2 || half->plane > 1))
            half->segment->kind = MAP_SWITCH;
    }
}

void map_infer(struct map *map) {
    unite_by_address(map);
    settle(map);
}

static bool is_one_of_ours(struct map *map, const char *mac) {
    EACH_HALF (half, map)
        if (strcmp(half->device->mac, mac) == 0)
            return true;
    return false;
}

/* LLDP crosses a cable and stops at a switch, which may also send its own. */
static void classify_segment(struct map *map, struct map_half *half,
                             const struct beacon_half *heard) {
    struct map_segment *segment = half->segment;
    ARRAY_EACH (sender, heard->switches) {
        if (is_one_of_ours(map, sender->mac))
            continue;
        segment->kind = MAP_SWITCH;
        segment->name = half->switch_name = sender->name;
        half->switch_port = sender->port;
    }
    ARRAY_EACH (peer, heard->peers) {
        const struct map_half *other = half_named(map, peer->name);
        if (other && other->node != half->node && peer->by_lldp && segment->kind == MAP_UNTOLD)
            segment->kind = MAP_CABLE;
    }
}

static const struct beacon_half *heard_by(const struct beacon_report *reports,
                                          const struct map_half *half) {
    static const struct beacon_half nothing;
    const struct beacon_half *heard = ARRAY_FIND(reports[half->node->index].halves, half->name);
    return heard ? heard : &nothing;
}

void map_find_cables(struct map *map, bool raise, uint32_t seconds) {
    bool any_down = false;
    EACH_HALF (half, map)
        any_down |= !half->was_up;
    map_ask(map, raise && any_down ? "Waiting for the ports to come up" : "Listening", true,
            REQUEST("listen", listen_request, .token = map->token,
                    .port = 20000 + randombytes_uniform(10000), .raise = raise && any_down),
            &nothing_schema);
    int64_t milliseconds = MAX(1000 * seconds, 300);
    EACH_NODE (node, map)
        node->remote->request = REQUEST("announce", announce_request, node->index, milliseconds);
    (void)remote_ask(&map->remote, "Following the cables", true, EACH_ITS_OWN,
                     60 * SECOND + milliseconds * MILLISECOND);
    const struct beacon_report *reports =
        map_ask(map, "Following the cables", true, BARE_REQUEST("heard"), &beacon_report_schema);
    map->probed = true;
    EACH_NODE (node, map)
        map->probed &= reports[node->index].raw;
    if (raise && any_down)
        map_refresh(map);

    EACH_HALF (half, map)
        ARRAY_EACH (peer, heard_by(reports, half)->peers)
            if (half_named(map, peer->name))
                unite(half, half_named(map, peer->name));
    if (!map->probed)
        unite_by_address(map);
    settle(map);
    EACH_HALF (half, map)
        if (half->segment)
            classify_segment(map, half, heard_by(reports, half));
    for (uint32_t i = 0; i < map->segment_count && map->probed; i++)
        if (map->segments[i].kind == MAP_UNTOLD)
            map->segments[i].kind = MAP_SWITCH;
}
