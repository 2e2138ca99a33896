/* Whether the network is as planned, and carries full-size packets on every half. */
#include "cmd/up/up.h"

/* A ping, with the words for its failure. */
struct ping {
    const struct probe *probe;
    const char *what;
    struct map_node *from, *to;
    bool routed; /* other nodes have to forward it */
};
struct pings ARRAY_OF(struct ping);

static bool holds_plan(struct up *up, const struct map_half *half) {
    const struct device_state *state = up_state_of(up, half);
    ARRAY_EACH (address, state->addresses)
        if (!ARRAY_FIND(half->device->addresses, *address))
            return CLI_FAIL(false, "%s: %s did not get the address %s", half->node->name,
                            half->name, *address);
    return half->mtu == state->mtu || CLI_FAIL(false, "%s: %s did not keep the MTU %jd",
                                               half->node->name, half->name, state->mtu);
}

static void ping_partner(struct map *map, const struct map_half *half, struct pings *pings) {
    const struct map_half *partner = map_next_partner(map, half);
    if (!partner)
        return;
    struct probe *probe =
        map_aim(half->node, half->name, partner->node, subnet_address_text(partner->address));
    probe->target.mtu = half->mtu;
    *ARRAY_ADD(*pings) =
        (struct ping){.probe = probe,
                      .what = cli_format("%s %s to %s %s", half->node->name, half->name,
                                         partner->node->name, partner->name),
                      .from = half->node,
                      .to = partner->node};
}

/* The few subnets that hold all the fabric's addresses, one for each /16, with commas between. */
static const char *fabric_blocks(struct up *up) {
    struct pairs blocks = {0};
    const char *list = "";
    EACH_HALF (half, &up->map) {
        if (!half->segment)
            continue;
        ARRAY_EACH (address, half->device->addresses) {
            struct subnet own = subnet_parse(*address);
            struct pair *entry =
                ARRAY_PUT(blocks, subnet_text(subnet_network((struct subnet){own.address, 16})));
            struct subnet block = entry->value ? subnet_parse(entry->value) : own;
            while (block.prefix > 16 && !subnet_overlaps(block, (struct subnet){own.address, 32}))
                block.prefix--;
            entry->value = subnet_text(subnet_network(block));
        }
    }
    ARRAY_EACH (block, blocks)
        list = cli_join(list, ",", block->value);
    return list;
}

/* Every node pings each other's own address, and that of its first half. */
static void ping_by_routes(struct up *up, struct pings *pings) {
    EACH_NODE (to, &up->map) {
        const char *addresses[] = {up->changes[to->index].plan.address, NULL};
        if (!addresses[0])
            continue;
        struct map_way ways[REMOTE_NODES_MAX];
        map_find_ways(&up->map, to, ways);
        HALVES_OF (half, to)
            if (half->segment && !addresses[1])
                addresses[1] = subnet_address_text(half->address);
        EACH_NODE (from, &up->map) {
            for (size_t i = 0; i < COUNT_OF(addresses) && from != to; i++) {
                struct probe *probe = map_aim(from, NULL, to, addresses[i]);
                const char *what = cli_format("%s to %s at %s", from->name, to->name, addresses[i]);
                probe->target.mtu = 1280;
                *ARRAY_ADD(*pings) =
                    (struct ping){probe, what, from, to, .routed = ways[from->index].distance > 1};
            }
        }
    }
}

static bool has_two_cables(struct map_node *node) {
    const struct map_half *first = NULL;
    HALVES_OF (half, node) {
        if (half->segment && first && half->port != first->port)
            return true;
        if (half->segment)
            first = half;
    }
    return false;
}

/* The rules for every node that would stop some ping, so that one more run is enough. */
static const char *list_passages(struct up *up) {
    const char *passages = "";
    EACH_NODE (node, &up->map) {
        const char *passage = map_firewall_passage(&up->map, node, fabric_blocks(up));
        if (passage && has_two_cables(node))
            passages = cli_join(passages, "; ", passage);
    }
    return passages;
}

static const char *cure_of(struct up *up, const struct ping *ping) {
    struct map *map = &up->map;
    /* The answer has to come in too. */
    bool is_answer_filtered =
        !*map_firewall_of(map, ping->to)->kind && *map_firewall_of(map, ping->from)->kind;
    struct map_node *end = is_answer_filtered ? ping->from : ping->to;
    const char *opening = map_firewall_opening(map, end, MAP_BLOCKED_PING);
    const char *at_end =
        cli_format("%s; %s", map_firewall_text(map, end), opening ? opening : "run `braid doctor`");
    const char *passages = ping->routed ? list_passages(up) : "";
    if (!*passages)
        return at_end;
    return cli_format("a node between does not forward unless its packet filter is opened; %s%s",
                      passages, opening ? cli_format("; and %s", at_end) : "");
}

bool up_prove(struct up *up) {
    struct map *map = &up->map;
    struct pings pings = {0};
    int64_t milliseconds = 4000;
    bool well = true;
    map_refresh(map);
    EACH_HALF (half, map)
        well &= !half->segment || holds_plan(up, half);
    if (!well || !map_serve(map))
        return false;
    EACH_HALF (half, map) {
        ping_partner(map, half, &pings);
        /* A new MTU or profile takes a real link down for a while. */
        if (map_is_hardware(half) || *half->node->setup.manager)
            milliseconds = 30000;
    }
    ping_by_routes(up, &pings);
    map_run_probes(map, PROBE_PING, "Proving every half", milliseconds);
    if (remote_count_faults(&map->remote) || map->remote.interruption)
        return false;
    ARRAY_EACH (ping, pings) {
        intmax_t largest = ping->probe->result.largest;
        intmax_t mtu = ping->probe->target.mtu;
        if (!largest)
            return CLI_FAIL(false, "nothing passes from %s; %s", ping->what, cure_of(up, ping));
        if (largest < mtu)
            return CLI_FAIL(false,
                            "packets of %jd bytes pass from %s, and those of %jd do not; raise the "
                            "switch's MTU to 9216, or give --mtu %jd",
                            largest, ping->what, mtu, largest);
    }
    return true;
}

void up_try_control(struct up *up) {
    struct pings pings = {0};
    if (!up->control_block.prefix)
        return;
    EACH_NODE (from, &up->map) {
        EACH_NODE (to, &up->map) {
            if (from == to)
                continue;
            struct probe *probe = map_aim(from, NULL, to, up_address_of(up, to));
            probe->target.mtu = up->changes[from->index].extras.control->mtu;
            *ARRAY_ADD(pings) =
                (struct ping){.probe = probe, .what = cli_format("%s to %s", from->name, to->name)};
        }
    }
    map_run_probes(&up->map, PROBE_PING, "Trying the control addresses", 6000);
    const char *failed = "";
    ARRAY_EACH (ping, pings)
        if (!ping->probe->result.largest)
            failed = cli_join(failed, ", ", ping->what);
    if (*failed)
        cli_say("warning: the control addresses carry nothing from %s, so jobs will use another "
                "network; see `journalctl -u braid-control` on those nodes",
                failed);
    EACH_NODE (node, &up->map)
        if (up->changes[node->index].extras.control->lan.count + 1 < up->map.remote.count)
            cli_say("%s does not share a LAN with every node, so its control address may not "
                    "outlive a pulled cable",
                    node->name);
}
