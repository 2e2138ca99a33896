/* From the map to what each half should be. A segment whose addresses fit keeps them. Any other
 * gets a fresh /24 for each plane, in which the node at place N of the list is host N + 1. */
#include "cmd/up/up.h"

#include <string.h>

#include <linux/rtnetlink.h>

enum { USUAL_MTU = 9000, HOSTS_MAX = 254 };

struct planner {
    struct up *up;
    struct map *map;
    bool routes;
    bool hands_off; /* no half is to change */
    struct ARRAY_OF(struct subnet) used;
};

static struct up_change *change_of(const struct planner *planner, const struct map_node *node) {
    return &planner->up->changes[node->index];
}

/* From the last `braid up --routes`, or NULL. */
static const char *last_address_of(const struct map_node *node) {
    return node->setup.plan ? node->setup.plan->address : NULL;
}

static bool fits(struct map *map, const struct map_half *half) {
    if (!half->address.prefix || map_rival_route(half) || *half->device->master)
        return false;
    EACH_HALF (other, map) {
        const struct map_half *partner = map_partner(half, other->node);
        bool near =
            other->segment == half->segment || (other->node == half->node && other->segment);
        if (other != half && near &&
            (other->address.address == half->address.address ||
             (other->node == half->node && subnet_overlaps(half->address, other->address))))
            return false;
        if (partner && !subnet_joins(half->address, partner->address))
            return false;
    }
    return true;
}

/* With routes, every node must be able to give the half's subnet to its segment alone. */
static bool is_routable(struct map *map, const struct map_half *half) {
    EACH_NODE (node, map) {
        ARRAY_EACH (route, node->inventory.routes) {
            bool rival = subnet_overlaps(subnet_parse(route->to), half->address);
            const struct map_half *other = map_find_half(node, route->device);
            if (other && other->segment)
                rival &= other->segment != half->segment && !*route->via;
            else if (other && map_planned(other))
                rival &= !ARRAY_FIND(map_planned(other)->routes, route->to);
            if (rival)
                return false;
        }
    }
    return true;
}

static void use_all(struct planner *planner, struct texts subnets) {
    ARRAY_EACH (text, subnets)
        *ARRAY_ADD(planner->used) = subnet_parse(*text);
}

/* Whether what a device has now is about to go. */
static bool is_replaced(struct map_node *node, const char *device) {
    const struct map_half *half = map_find_half(node, device);
    return half && half->segment && !half->segment->kept;
}

static void find_used(struct planner *planner, struct map_node *node) {
    ARRAY_EACH (device, node->inventory.devices)
        if (!is_replaced(node, device->name) && strcmp(device->name, CONTROL_DEVICE) != 0)
            use_all(planner, device->addresses);
    ARRAY_EACH (route, node->inventory.routes)
        if (!is_replaced(node, route->device))
            *ARRAY_ADD(planner->used) = subnet_parse(route->to);
    /* What is not up now may be so tomorrow. */
    ARRAY_EACH (profile, node->setup.profiles) {
        if (profile->devices.count && is_replaced(node, profile->devices.items[0]))
            continue;
        use_all(planner, profile->addresses);
        use_all(planner, profile->routes);
    }
    if (last_address_of(node))
        *ARRAY_ADD(planner->used) = subnet_parse(last_address_of(node));
}

static bool is_used(const struct planner *planner, struct subnet subnet) {
    ARRAY_EACH (used, planner->used)
        if (subnet_overlaps(subnet, *used))
            return true;
    return false;
}

/* All zeros if there is none left. */
static struct subnet take_subnet(struct planner *planner) {
    static const char *const pools[] = {"10.207.0.0/16", "172.30.0.0/16", "192.168.128.0/17",
                                        "198.18.0.0/16"};
    for (size_t i = 0; i < COUNT_OF(pools); i++) {
        struct subnet pool = subnet_parse(pools[i]);
        for (struct subnet next = {pool.address, 24}; subnet_overlaps(next, pool);
             next.address += 256) {
            if (is_used(planner, next))
                continue;
            *ARRAY_ADD(planner->used) = next;
            return next;
        }
    }
    return (struct subnet){0};
}

/* The first block that a node has, and that nothing else has come to use. */
static struct subnet keep_control_block(struct planner *planner) {
    EACH_NODE (node, planner->map) {
        const struct control_plan *last = up_last_extras(node)->control;
        if (last && !is_used(planner, subnet_parse(last->block)))
            return *ARRAY_ADD(planner->used) = subnet_parse(last->block);
    }
    return (struct subnet){0};
}

static bool choose_addresses(struct planner *planner, const struct map_segment *segment) {
    struct subnet planes[MAP_PLANES_MAX] = {0};
    EACH_HALF (half, planner->map) {
        struct subnet *plane = &planes[half->plane];
        if (half->segment != segment || segment->kept)
            continue;
        if (!plane->prefix)
            *plane = take_subnet(planner);
        if (!plane->prefix)
            return false;
        half->target = (struct subnet){plane->address + half->node->index + 1, 24};
    }
    return true;
}

/* What was asked for; else what `braid up` chose before; else what an adopted segment agrees on. */
static int64_t choose_mtu(const struct planner *planner, const struct map_half *half) {
    int64_t earlier = 0;
    bool agreed = half->segment->kept;
    EACH_HALF (other, planner->map) {
        if (other->segment != half->segment)
            continue;
        agreed &= other->mtu == half->mtu;
        const struct device_state *last = map_planned(other);
        if (last && last->addresses.count)
            earlier = MAX(earlier, last->mtu);
    }
    if (planner->up->mtu)
        return planner->up->mtu;
    if (earlier)
        return earlier;
    return agreed ? half->mtu : USUAL_MTU;
}

static struct device_state without_routes(const struct device_state *last) {
    struct device_state state = *last;
    state.routes = (struct netlink_routes){0};
    state.addresses.count = MIN(state.addresses.count, 1);
    state.addresses.capacity = state.addresses.count;
    return state;
}

/* A half with no cable is cleared, lest it hold a route. One that leads to an unlisted node is left
 * alone, or as `braid up` made it, less the routes of --routes. */
static void plan_half(struct planner *planner, const struct map_half *half) {
    struct device_states *states = &change_of(planner, half->node)->plan.devices;
    const struct device_state *last = map_planned(half);
    const struct net_profile *profile = map_profile(half->node, half->name);
    if (half->segment) {
        struct device_state *state = ARRAY_PUT(*states, half->name);
        state->up = true;
        state->mtu = choose_mtu(planner, half);
        *ARRAY_ADD(state->addresses) = subnet_text(half->target);
        /* With Linux's defaults, a half would answer ARP for its twin. */
        ARRAY_PUT(state->settings, "arp_ignore")->value = "1";
        ARRAY_PUT(state->settings, "arp_announce")->value = "2";
    } else if (half->carrier) {
        if (last)
            *ARRAY_ADD(*states) = without_routes(last);
    } else if (last || half->address.prefix || (profile && profile->addresses.count)) {
        *ARRAY_ADD(*states) =
            (struct device_state){.name = half->name, .up = half->was_up, .mtu = half->mtu};
    }
}

/* The nodes keep their addresses where they all have one, and no two the same. */
static bool choose_node_addresses(struct planner *planner) {
    struct texts seen = {0};
    bool keep = true;
    EACH_NODE (node, planner->map) {
        const char *address = last_address_of(node);
        change_of(planner, node)->plan.address = address;
        if (address && !ARRAY_FIND(seen, address))
            *ARRAY_ADD(seen) = address;
        else
            keep = false;
    }
    if (keep)
        return true;
    struct subnet block = take_subnet(planner);
    EACH_NODE (node, planner->map)
        change_of(planner, node)->plan.address =
            subnet_address_text((struct subnet){block.address + node->index + 1, 32});
    return block.prefix;
}

static void add_route(struct planner *planner, const struct map_way *way, const char *to) {
    struct device_state *state = up_state_of(planner->up, way->first);
    *ARRAY_ADD(state->routes) =
        (struct netlink_route){.to = cli_format("%s/32", to),
                               .via = subnet_address_text(way->next->target),
                               .source = change_of(planner, way->first->node)->plan.address,
                               .device = way->first->name,
                               .table = RT_TABLE_MAIN,
                               .protocol = RTPROT_STATIC};
}

/* A node's own address is on each half that its routes leave by, which needs no dummy device. The
 * way back may be another, hence the loose filter. The halves' addresses get routes too, since
 * Gloo, UCX and Open MPI are given a device and take its first. */
static void plan_routes(struct planner *planner, struct map_node *node) {
    struct map_way ways[REMOTE_NODES_MAX];
    const char *own = change_of(planner, node)->plan.address;
    map_find_ways(planner->map, node, ways);
    EACH_NODE (other, planner->map) {
        const struct map_way *way = &ways[other->index];
        if (way->distance <= 0)
            continue;
        (void)ARRAY_PUT(up_state_of(planner->up, way->first)->addresses, cli_format("%s/32", own));
        add_route(planner, way, change_of(planner, other)->plan.address);
        HALVES_OF (far, other)
            if (far->segment && !map_partner(far, node))
                add_route(planner, way, subnet_address_text(far->target));
    }
    HALVES_OF (half, node) {
        if (!half->segment)
            continue;
        struct device_state *state = up_state_of(planner->up, half);
        ARRAY_PUT(state->settings, "forwarding")->value = "1";
        ARRAY_PUT(state->settings, "rp_filter")->value = "2";
    }
}

static bool has_route(const struct map_node *node, const struct netlink_route *wanted) {
    ARRAY_EACH (route, node->inventory.routes)
        if (strcmp(route->to, wanted->to) == 0 && strcmp(route->via, wanted->via) == 0)
            return true;
    return false;
}

static bool same_addresses_and_routes(const struct device_state *a, const struct device_state *b) {
    return schema_equal(&planned_device_schema,
                        &(struct device_state){.addresses = a->addresses, .routes = a->routes},
                        &(struct device_state){.addresses = b->addresses, .routes = b->routes});
}

/* Whether the half is already as the plan wants it. */
static bool is_settled(const struct up *up, const struct map_half *half) {
    const struct device_state *state = up_state_of(up, half);
    const struct device_state *last = map_planned(half);
    if (last && !same_addresses_and_routes(last, state))
        return false;
    if (!half->segment)
        return true;
    ARRAY_EACH (address, state->addresses)
        if (!ARRAY_FIND(half->device->addresses, *address))
            return false;
    ARRAY_EACH (route, state->routes)
        if (!has_route(half->node, route) || !half->device->forwarding)
            return false;
    bool persists = !up->no_persist && *half->node->setup.manager;
    return half->was_up && half->mtu == state->mtu && !map_default_route(half) &&
           !(persists && map_boot_trouble(half));
}

static bool plan_all(struct planner *planner) {
    struct up *up = planner->up;
    planner->used.count = 0;
    EACH_NODE (node, planner->map) {
        find_used(planner, node);
        up->changes[node->index].plan = (struct net_plan){0};
        HALVES_OF (half, node)
            half->target = half->address;
    }
    bool control = up_wants_control(up);
    up->control_block = control ? keep_control_block(planner) : (struct subnet){0};
    for (uint32_t i = 0; i < planner->map->segment_count; i++)
        if (!choose_addresses(planner, &planner->map->segments[i]))
            return false;
    EACH_HALF (half, planner->map)
        plan_half(planner, half);
    if (planner->routes && !choose_node_addresses(planner))
        return false;
    if (control && !up->control_block.prefix)
        up->control_block = take_subnet(planner);
    if (control && !up->control_block.prefix)
        return false;
    EACH_NODE (node, planner->map) {
        if (planner->routes)
            plan_routes(planner, node);
        HALVES_OF (half, node)
            up->changes[node->index].network |= !planner->hands_off && !is_settled(up, half);
    }
    return true;
}

/* A node that changes gets fixed addresses, which must not be a DHCP server's. */
static bool drop_leases(struct planner *planner) {
    bool any = false;
    EACH_HALF (half, planner->map) {
        if (half->segment && half->segment->kept && change_of(planner, half->node)->network &&
            half->device->leased.count) {
            half->segment->kept = false;
            any = true;
        }
    }
    return any;
}

bool up_keeps_address(const struct device_state *state, const char *address) {
    return inventory_has_address(&(struct inventory_device){.addresses = state->addresses},
                                 address);
}

static const char *check_sessions(struct up *up) {
    EACH_HALF (half, &up->map) {
        const char *session = half->device->reached_at;
        const struct device_state *state = up_state_of(up, half);
        if (!session || !state || !up->changes[half->node->index].network)
            continue;
        if (!up_keeps_address(state, session))
            return cli_format("%s is reached at %s, on %s, which would lose that address; name the "
                              "nodes by their management addresses",
                              half->node->name, cli_printable(session), half->name);
    }
    EACH_NODE (node, &up->map) {
        const struct control_plan *last = up_last_extras(node)->control;
        const struct control_plan *next = up->changes[node->index].extras.control;
        if (last && strcmp(last->address, up->surveys[node->index].session) == 0 &&
            (!next || strcmp(last->address, next->address) != 0))
            return cli_format("%s is reached at its control address, which it would lose; name the "
                              "nodes by their management addresses",
                              node->name);
    }
    return NULL;
}

const char *up_plan(struct up *up) {
    struct planner *planner = &(struct planner){.up = up, .map = &up->map};
    if (up->map.remote.count > HOSTS_MAX)
        return cli_format("a subnet has room for %d nodes", HOSTS_MAX);
    for (uint32_t i = 0; i < up->map.segment_count; i++)
        up->map.segments[i].kept = true;
    planner->routes = up->routes && strcmp(up->routes, "--routes") == 0;
    EACH_NODE (node, &up->map)
        planner->routes |= !up->routes && last_address_of(node);
    /* To retire a node changes the others' halves only where routes may have led through it. */
    planner->hands_off = up->retiring && !planner->routes;
    EACH_HALF (half, &up->map)
        if (half->segment && !planner->hands_off &&
            (!fits(&up->map, half) || (planner->routes && !is_routable(&up->map, half))))
            half->segment->kept = false;
    EACH_NODE (node, &up->map)
        up->changes[node->index] = (struct up_change){.device_schema = &planned_device_schema};
    do {
        if (!plan_all(planner))
            return "the nodes' routes leave no /24 free in 10.207.0.0/16, 172.30.0.0/16, "
                   "192.168.128.0/17 or 198.18.0.0/16";
    } while (drop_leases(planner));
    up_plan_extras(up);
    return check_sessions(up);
}
