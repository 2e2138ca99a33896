/* Plans each node's control address and its routes. No I/O. */
#include "cmd/up/up.h"

#include <string.h>

/* Every route has the same MTU, so that a connection can move from one to another. */
enum { LAN_MTU = 1500 };

static struct control_plan *plan_of(struct up *up, const struct map_node *node) {
    return up->changes[node->index].extras.control;
}

/* A node keeps its address, since services and ssh's files hold it. */
static void choose_addresses(struct up *up) {
    struct texts taken = {0};
    const char *block = subnet_text(up->control_block);
    EACH_NODE (node, &up->map) {
        const struct control_plan *last = up_last_extras(node)->control;
        struct control_plan *plan = CLI_BOX(struct control_plan, .block = block);
        up->changes[node->index].extras.control = plan;
        if (last && strcmp(last->block, block) == 0 && !ARRAY_FIND(taken, last->address))
            plan->address = *ARRAY_ADD(taken) = last->address;
    }
    struct subnet next = up->control_block;
    EACH_NODE (node, &up->map) {
        while (!plan_of(up, node)->address) {
            next.address++;
            if (!ARRAY_FIND(taken, subnet_address_text(next)))
                plan_of(up, node)->address = subnet_address_text(next);
        }
    }
}

/* The device that holds the node's management address, and that address with its prefix. */
static const struct inventory_device *find_lan(const struct map_node *node, struct subnet *own) {
    ARRAY_EACH (device, node->inventory.devices) {
        ARRAY_EACH (address, device->addresses) {
            *own = subnet_parse(*address);
            if (*device->mac && strcmp(subnet_address_text(*own), node->inventory.management) == 0)
                return device;
        }
    }
    return NULL;
}

/* The route names no management address, so it outlives a new lease. */
static void route_by_lan(struct up *up, const struct map_node *from, const struct map_node *to) {
    struct subnet near;
    struct subnet far;
    const struct inventory_device *device = find_lan(from, &near);
    const struct inventory_device *target = find_lan(to, &far);
    if (!device || !target || !subnet_joins(near, far))
        return;
    *ARRAY_ADD(plan_of(up, from)->lan) =
        (struct control_route){plan_of(up, to)->address, device->name, target->mac, 0};
}

/* One route for each port that leads nearer. No packet ever goes back, so none can go round. */
static void route_by_fabric(struct up *up, struct map_node *from, const struct map_node *to,
                            const struct map_way *ways_of_to) {
    int64_t metric = 0;
    int64_t last_port = -1;
    HALVES_OF (half, from) {
        EACH_NODE (next, &up->map) {
            if (half->port == last_port ||
                ways_of_to[next->index].distance >= ways_of_to[from->index].distance)
                continue;
            const struct map_half *partner = map_partner(half, next);
            if (!partner || !partner->target.prefix)
                continue;
            last_port = half->port;
            *ARRAY_ADD(plan_of(up, from)->fabric) =
                (struct control_route){plan_of(up, to)->address, half->name,
                                       subnet_address_text(partner->target), ++metric};
            if (next != to)
                (void)ARRAY_PUT(plan_of(up, next)->forwarding, partner->name);
        }
    }
}

static int64_t least_mtu(struct up *up) {
    int64_t mtu = LAN_MTU;
    EACH_HALF (half, &up->map)
        if (half->segment)
            mtu = MIN(mtu, up_state_of(up, half)->mtu);
    EACH_NODE (node, &up->map)
        ARRAY_EACH (route, plan_of(up, node)->lan)
            mtu = MIN(mtu, ARRAY_FIND(node->inventory.devices, route->device)->mtu);
    return mtu;
}

void up_plan_control(struct up *up) {
    choose_addresses(up);
    EACH_NODE (to, &up->map) {
        struct map_way ways[REMOTE_NODES_MAX];
        map_find_ways(&up->map, to, ways);
        EACH_NODE (from, &up->map) {
            if (from == to)
                continue;
            route_by_fabric(up, from, to, ways);
            route_by_lan(up, from, to);
        }
    }
    int64_t mtu = least_mtu(up);
    EACH_NODE (node, &up->map)
        plan_of(up, node)->mtu = mtu;
}
