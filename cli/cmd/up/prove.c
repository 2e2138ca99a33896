/* Whether the network is as planned, and carries full-size packets on every half. */
#include "cmd/up/up.h"

static bool holds_plan(struct up *up, const struct map_half *half) {
    const json_t *state =
        json_object_get(json_object_get(up->plans[half->node->index], "devices"), half->name);
    JSON_EACH (address, json_object_get(state, "addresses"))
        if (!cli_json_lists(json_object_get(half->facts, "addresses"), json_string_value(address)))
            return CLI_FAIL(false, "%s: %s did not get the address %s", half->node->name,
                            half->name, json_string_value(address));
    return half->mtu == cli_number_at(state, "mtu") ||
           CLI_FAIL(false, "%s: %s did not keep the MTU %jd", half->node->name, half->name,
                    (intmax_t)cli_number_at(state, "mtu"));
}

struct proof {
    const struct probe *probe;
    const char *what, *cure;
};
struct proofs ARRAY_OF(struct proof);

static void aim_halves(struct map *map, struct map_batch *batch, const struct map_half *half,
                       struct proofs *proofs) {
    const struct map_half *partner = map_next_partner(map, half);
    if (!partner)
        return;
    struct probe *probe = map_aim(map, batch, half->node, half->name, partner->node,
                                  subnet_address_text(partner->address));
    probe->target.mtu = half->mtu;
    *ARRAY_ADD(*proofs) =
        (struct proof){probe,
                       cli_format("%s %s to %s %s", half->node->name, half->name,
                                  partner->node->name, partner->name),
                       "see whether a firewall drops ping, and run `braid doctor`"};
}

/* The few subnets that hold all the fabric's addresses, one for each /16, with commas between. */
static const char *fabric_blocks(struct up *up) {
    json_t *blocks = cli_json_keep(json_object());
    const char *list = "";
    const char *key;
    json_t *value;
    EACH_HALF (half, &up->map) {
        JSON_EACH (address, half->segment ? json_object_get(half->facts, "addresses") : NULL) {
            struct subnet own = subnet_parse(json_string_value(address));
            key = subnet_text(subnet_network((struct subnet){own.address, 16}));
            struct subnet block =
                json_object_get(blocks, key) ? subnet_parse(cli_text_at(blocks, key)) : own;
            while (block.prefix > 16 && !subnet_overlaps(block, (struct subnet){own.address, 32}))
                block.prefix--;
            cli_set_text(blocks, key, subnet_text(subnet_network(block)));
        }
    }
    json_object_foreach (blocks, key, value)
        list = cli_join(list, ",", json_string_value(value));
    return list;
}

static void aim_routes(struct up *up, struct map_batch *batch, struct proofs *proofs) {
    const char *blocks = fabric_blocks(up);
    const char *cure =
        cli_format("a node between does not forward. Docker and ufw forbid that: on each node "
                   "run `sudo iptables -I FORWARD -s %s -d %s -j ACCEPT`",
                   blocks, blocks);
    EACH_NODE (to, &up->map) {
        const char *addresses[] = {cli_text_at(up->plans[to->index], "address"), NULL};
        HALVES_OF (half, to)
            if (half->segment && !addresses[1])
                addresses[1] = subnet_address_text(half->address);
        EACH_NODE (from, &up->map) {
            for (size_t i = 0; i < COUNT_OF(addresses) && from != to && *addresses[0]; i++) {
                struct probe *probe = map_aim(&up->map, batch, from, "", to, addresses[i]);
                probe->target.mtu = 1280;
                *ARRAY_ADD(*proofs) = (struct proof){
                    probe, cli_format("%s to %s at %s", from->name, to->name, addresses[i]), cure};
            }
        }
    }
}

bool up_prove(struct up *up) {
    struct map *map = &up->map;
    struct map_batch batch = {0};
    struct proofs proofs = {0};
    int64_t milliseconds = 4000;
    bool well = true;
    map_refresh(map);
    EACH_HALF (half, map)
        well &= !half->segment || holds_plan(up, half);
    if (!well || !map_serve(map))
        return false;
    EACH_HALF (half, map) {
        aim_halves(map, &batch, half, &proofs);
        /* A new MTU or profile takes a real link down for a while. */
        if (map_is_hardware(half) || *cli_text_at(half->node->setup, "manager"))
            milliseconds = 30000;
    }
    aim_routes(up, &batch, &proofs);
    map_batch_run(map, &batch, PROBE_PING, "Proving every half", milliseconds);
    if (remote_count_faults(&map->remote) || map->remote.interruption)
        return false;
    ARRAY_EACH (proof, proofs) {
        intmax_t largest = proof->probe->result.largest;
        if (!largest)
            return CLI_FAIL(false, "nothing passes from %s; %s", proof->what, proof->cure);
        if (largest < proof->probe->target.mtu)
            return CLI_FAIL(false,
                            "packets of %jd bytes pass from %s, and those of %jd do not; raise the "
                            "switch's MTU to 9216, or give --mtu %jd",
                            largest, proof->what, (intmax_t)proof->probe->target.mtu, largest);
    }
    return true;
}
