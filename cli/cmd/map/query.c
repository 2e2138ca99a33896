/* Questions about a map. No I/O. */
#include "cmd/map/map.h"

#include <string.h>

struct map_half *map_find_half(const struct map_node *node, const char *name) {
    HALVES_OF (half, (struct map_node *)node)
        if (strcmp(half->name, name) == 0)
            return half;
    return NULL;
}

struct map_half *map_partner(const struct map_half *half, struct map_node *other) {
    struct map_half *partner = NULL;
    if (!half->segment || other == half->node)
        return NULL;
    HALVES_OF (candidate, other) {
        bool joined = subnet_joins(half->address, candidate->address);
        bool level = candidate->plane == half->plane;
        if (candidate->segment != half->segment)
            continue;
        if (joined && level)
            return candidate;
        if (joined || (level && !partner))
            partner = candidate;
    }
    return partner;
}

struct map_half *map_next_partner(struct map *map, const struct map_half *half) {
    for (uint32_t step = 1; step < map->remote.count; step++) {
        struct map_node *node = &map->nodes[(half->node->index + step) % map->remote.count];
        if (!node->remote->fault && map_partner(half, node))
            return map_partner(half, node);
    }
    return NULL;
}

struct map_half *map_twin(const struct map_half *half) {
    HALVES_OF (other, half->node)
        if (other != half && other->port == half->port && half->port >= 0)
            return other;
    return NULL;
}

const struct netlink_route *map_rival_route(const struct map_half *half) {
    ARRAY_EACH (route, half->node->inventory.routes)
        if (strcmp(route->device, half->name) != 0 &&
            subnet_overlaps(subnet_parse(route->to), half->address))
            return route;
    return NULL;
}

const struct netlink_route *map_default_route(const struct map_half *half) {
    ARRAY_EACH (route, half->node->inventory.routes)
        if (strcmp(route->device, half->name) == 0 && !subnet_is_claim(subnet_parse(route->to)))
            return route;
    return NULL;
}

const struct device_state *map_planned(const struct map_half *half) {
    const struct net_plan *plan = half->node->setup.plan;
    return plan ? ARRAY_FIND(plan->devices, half->name) : NULL;
}

const struct net_profile *map_profile(const struct map_node *node, const char *device) {
    const struct net_profile *found = NULL;
    ARRAY_EACH (profile, node->setup.profiles)
        if (ARRAY_FIND(profile->devices, device))
            found = profile;
    return found;
}

const char *map_boot_trouble(const struct map_half *half) {
    const char *address = subnet_text(half->address);
    bool dynamic =
        ARRAY_FIND(half->device->leased, address) || cli_starts_with(address, "169.254.");
    const char *why = "no netplan file or NetworkManager profile holds its address";
    ARRAY_EACH (profile, half->node->setup.profiles) {
        int64_t mtu = profile->mtu ? profile->mtu : 1500;
        const char *file = profile->file;
        if (!ARRAY_FIND(profile->devices, half->name) ||
            !(ARRAY_FIND(profile->addresses, address) || (dynamic && profile->dynamic)))
            continue;
        if (profile->manual)
            why = cli_format("%s has autoconnect=false", file);
        else if (mtu != half->mtu)
            why = cli_format("%s gives the MTU %jd, not %jd", file, mtu, half->mtu);
        else
            return NULL;
    }
    return why;
}

const char *map_address_text(const struct map_half *half) {
    return half->address.prefix ? subnet_address_text(half->address) : map_link_local_text(half);
}

const char *map_link_local_text(const struct map_half *half) {
    ARRAY_EACH (address, half->device->addresses6)
        if (cli_starts_with(*address, "fe80:"))
            return *address;
    return NULL;
}

const char *map_port_text(const struct map_half *half) {
    return cli_format("%s port %jd", half->node->name, half->port);
}

bool map_is_hardware(const struct map_half *half) {
    return half->device->max_link_width > 0;
}

void map_find_ways(struct map *map, struct map_node *from, struct map_way *ways) {
    struct map_node *queue[REMOTE_NODES_MAX] = {from};
    for (uint32_t i = 0; i < map->remote.count; i++)
        ways[i] = (struct map_way){.distance = i == from->index ? 0 : -1};
    for (uint32_t head = 0, tail = 1; head < tail; head++) {
        const struct map_way *here = &ways[queue[head]->index];
        HALVES_OF (half, queue[head]) {
            EACH_NODE (node, map) {
                struct map_half *partner = map_partner(half, node);
                if (!partner || ways[node->index].distance >= 0)
                    continue;
                ways[node->index] = (struct map_way){here->distance + 1, head ? here->first : half,
                                                     head ? here->next : partner};
                queue[tail++] = node;
            }
        }
    }
}

const char *map_shape(struct map *map) {
    struct map_way ways[REMOTE_NODES_MAX];
    uint32_t count = 0;
    uint32_t switches = 0;
    bool whole = true;
    EACH_NODE (node, map) {
        if (!count++)
            map_find_ways(map, node, ways);
        whole &= ways[node->index].distance >= 0;
    }
    for (uint32_t i = 0; i < map->segment_count; i++)
        switches += map->segments[i].kind == MAP_SWITCH;
    if (count < 2)
        return count ? "one node" : "no node";
    if (!whole)
        return cli_format("%u nodes, %s", count,
                          map->segment_count ? "not all joined" : "with no cable between them");
    if (switches == map->segment_count)
        return cli_format("%u nodes on %s", count, switches == 1 ? "a switch" : "switches");
    if (switches || map->segment_count > count)
        return cli_format("%u nodes on %u cables and switches", count, map->segment_count);
    if (count == 2)
        return map->segment_count == 1 ? "a pair" : "a pair with two cables";
    return cli_format("a %s of %u", map->segment_count == count ? "ring" : "chain", count);
}
