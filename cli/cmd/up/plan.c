/* From the map to what each half should be. A segment whose addresses fit keeps them. Any other
 * gets a fresh /24 for each plane, in which the node at place N of the list is host N + 1. */
#include "cmd/up/up.h"

#include <stdlib.h>
#include <string.h>

#include <linux/rtnetlink.h>

enum { USUAL_MTU = 9000, HOSTS_MAX = 254 };

struct planner {
    struct up *up;
    struct map *map;
    bool routes;
    bool *kept; /* for each segment */
    struct subnet targets[REMOTE_NODES_MAX][MAP_HALVES_MAX];
    struct subnet *used;
    uint32_t used_count, used_capacity;
};

static struct subnet *target_of(struct planner *planner, const struct map_half *half) {
    return &planner->targets[half->node->index][half - half->node->halves];
}

static json_t *state_of(const struct up *up, const struct map_half *half) {
    return json_object_get(json_object_get(up->plans[half->node->index], "devices"), half->name);
}

static bool fits(struct map *map, const struct map_half *half) {
    if (!half->address.prefix || map_rival_route(half) || *cli_text_at(half->facts, "master"))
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
        JSON_EACH (route, json_object_get(node->survey, "routes")) {
            bool rival = subnet_overlaps(subnet_parse(cli_text_at(route, "to")), half->address);
            HALVES_OF (other, node)
                if (other->segment && strcmp(other->name, cli_text_at(route, "device")) == 0)
                    rival &= other->segment != half->segment && !*cli_text_at(route, "via");
            if (rival)
                return false;
        }
    }
    return true;
}

static void use(struct planner *planner, struct subnet subnet) {
    if (!RESERVE(planner->used, planner->used_capacity, planner->used_count + 1))
        cli_keep(NULL);
    planner->used[planner->used_count++] = subnet;
}

static void use_all(struct planner *planner, const json_t *texts) {
    JSON_EACH (text, texts)
        use(planner, subnet_parse(json_is_string(text) ? json_string_value(text) : ""));
}

/* Whether what a device has now is about to go. */
static bool is_replaced(const struct planner *planner, struct map_node *node, const char *device) {
    HALVES_OF (half, node)
        if (strcmp(half->name, device) == 0)
            return half->segment && !planner->kept[half->segment->index];
    return false;
}

static void find_used(struct planner *planner, struct map_node *node) {
    JSON_EACH (device, json_object_get(node->survey, "devices"))
        if (!is_replaced(planner, node, cli_text_at(device, "name")))
            use_all(planner, json_object_get(device, "addresses"));
    JSON_EACH (route, json_object_get(node->survey, "routes"))
        if (!is_replaced(planner, node, cli_text_at(route, "device")))
            use(planner, subnet_parse(cli_text_at(route, "to")));
    /* What is not up now may be so tomorrow. */
    JSON_EACH (profile, json_object_get(node->setup, "profiles")) {
        const char *device =
            json_string_value(json_array_get(json_object_get(profile, "devices"), 0));
        if (device && is_replaced(planner, node, device))
            continue;
        use_all(planner, json_object_get(profile, "addresses"));
        use_all(planner, json_object_get(profile, "routes"));
    }
    use(planner, subnet_parse(cli_text_at(json_object_get(node->setup, "plan"), "address")));
}

/* All zeros if there is none left. */
static struct subnet take_subnet(struct planner *planner) {
    static const char *const pools[] = {"10.207.0.0/16", "172.30.0.0/16", "192.168.128.0/17",
                                        "198.18.0.0/16"};
    for (size_t i = 0; i < COUNT_OF(pools); i++) {
        struct subnet pool = subnet_parse(pools[i]);
        for (struct subnet next = {pool.address, 24}; subnet_overlaps(next, pool);
             next.address += 256) {
            uint32_t at = 0;
            while (at < planner->used_count && !subnet_overlaps(next, planner->used[at]))
                at++;
            if (at == planner->used_count)
                return use(planner, next), next;
        }
    }
    return (struct subnet){0};
}

static bool choose_addresses(struct planner *planner, const struct map_segment *segment) {
    struct subnet planes[MAP_PLANES_MAX] = {0};
    EACH_HALF (half, planner->map) {
        struct subnet *plane = &planes[half->plane];
        if (half->segment != segment || planner->kept[segment->index])
            continue;
        if (!plane->prefix && !(*plane = take_subnet(planner)).prefix)
            return false;
        *target_of(planner, half) = (struct subnet){plane->address + half->node->index + 1, 24};
    }
    return true;
}

/* What was asked for; else what `braid up` chose before; else what an adopted segment agrees on. */
static int64_t choose_mtu(const struct planner *planner, const struct map_half *half) {
    int64_t earlier = 0;
    bool agreed = planner->kept[half->segment->index];
    EACH_HALF (other, planner->map) {
        if (other->segment != half->segment)
            continue;
        agreed &= other->mtu == half->mtu;
        if (map_planned(other) && map_planned(other)->addresses.count)
            earlier = MAX(earlier, map_planned(other)->mtu);
    }
    if (planner->up->mtu || earlier)
        return planner->up->mtu ? planner->up->mtu : earlier;
    return agreed ? half->mtu : USUAL_MTU;
}

/* A half with no cable is cleared, lest it hold a route. One that leads to an unlisted node is left
 * alone, or as `braid up` made it. */
static json_t *plan_half(struct planner *planner, const struct map_half *half) {
    const json_t *earlier = json_object_get(
        json_object_get(json_object_get(half->node->setup, "plan"), "devices"), half->name);
    if (!half->segment && half->carrier)
        return json_deep_copy(earlier);
    if (!half->segment && !earlier && !half->address.prefix &&
        !(map_profile(half->node, half->name) &&
          map_profile(half->node, half->name)->addresses.count))
        return NULL;
    if (!half->segment)
        return json_pack("{sb sI s[] s[]}", "up", half->was_up, "mtu", (json_int_t)half->mtu,
                         "addresses", "routes");
    /* With Linux's defaults, a half would answer ARP for its twin. */
    return json_pack("{sb sI s[s] s[] s{ss ss}}", "up", true, "mtu",
                     (json_int_t)choose_mtu(planner, half), "addresses",
                     subnet_text(*target_of(planner, half)), "routes", "settings", "arp_ignore",
                     "1", "arp_announce", "2");
}

/* The nodes keep their addresses where they all have one, and no two the same. */
static bool choose_node_addresses(struct planner *planner) {
    json_t *seen = cli_json_keep(json_object());
    bool keep = true;
    EACH_NODE (node, planner->map) {
        const char *address = cli_text_at(json_object_get(node->setup, "plan"), "address");
        keep &= *address && !json_object_get(seen, address);
        json_object_set(seen, address, json_true());
    }
    struct subnet block = keep ? (struct subnet){0, 32} : take_subnet(planner);
    EACH_NODE (node, planner->map)
        cli_set_text(
            planner->up->plans[node->index], "address",
            keep ? cli_text_at(json_object_get(node->setup, "plan"), "address")
                 : subnet_address_text((struct subnet){block.address + node->index + 1, 32}));
    return block.prefix;
}

static void add_route(struct planner *planner, const struct map_way *way, const char *to) {
    const char *own = cli_text_at(planner->up->plans[way->first->node->index], "address");
    json_array_append_new(json_object_get(state_of(planner->up, way->first), "routes"),
                          json_pack("{ss ss ss ss si si}", "to", cli_format("%s/32", to), "via",
                                    subnet_address_text(*target_of(planner, way->next)), "source",
                                    own, "device", way->first->name, "table", RT_TABLE_MAIN,
                                    "protocol", RTPROT_STATIC));
}

/* A node's own address is on each half that its routes leave by, which needs no dummy device. The
 * way back may be another, hence the loose filter. The halves' addresses get routes too, since
 * Gloo, UCX and Open MPI are given a device and take its first. */
static void plan_routes(struct planner *planner, struct map_node *node) {
    struct map_way ways[REMOTE_NODES_MAX];
    json_t **plans = planner->up->plans;
    const char *own = cli_text_at(plans[node->index], "address");
    map_find_ways(planner->map, node, ways);
    EACH_NODE (other, planner->map) {
        const struct map_way *way = &ways[other->index];
        if (way->distance <= 0)
            continue;
        json_t *state = state_of(planner->up, way->first);
        if (json_array_size(json_object_get(state, "addresses")) == 1)
            json_array_append_new(json_object_get(state, "addresses"),
                                  json_string(cli_format("%s/32", own)));
        add_route(planner, way, cli_text_at(plans[other->index], "address"));
        HALVES_OF (far, other)
            if (far->segment && !map_partner(far, node))
                add_route(planner, way, subnet_address_text(*target_of(planner, far)));
    }
    HALVES_OF (half, node) {
        json_t *settings =
            half->segment ? json_object_get(state_of(planner->up, half), "settings") : NULL;
        cli_set_text(settings, "forwarding", "1");
        cli_set_text(settings, "rp_filter", "2");
    }
}

static bool has_route(const struct map_node *node, const json_t *wanted) {
    JSON_EACH (route, json_object_get(node->survey, "routes"))
        if (json_equal(json_object_get(route, "to"), json_object_get(wanted, "to")) &&
            json_equal(json_object_get(route, "via"), json_object_get(wanted, "via")))
            return true;
    return false;
}

static bool is_settled(const struct up *up, const struct map_half *half) {
    const json_t *state = state_of(up, half);
    const json_t *earlier = json_object_get(
        json_object_get(json_object_get(half->node->setup, "plan"), "devices"), half->name);
    if (earlier &&
        !(json_equal(json_object_get(earlier, "addresses"), json_object_get(state, "addresses")) &&
          json_equal(json_object_get(earlier, "routes"), json_object_get(state, "routes"))))
        return false;
    if (!half->segment)
        return true;
    JSON_EACH (address, json_object_get(state, "addresses"))
        if (!cli_json_lists(json_object_get(half->facts, "addresses"), json_string_value(address)))
            return false;
    JSON_EACH (route, json_object_get(state, "routes"))
        if (!has_route(half->node, route) || !cli_number_at(half->facts, "forwarding"))
            return false;
    bool persists = !up->no_persist && *cli_text_at(half->node->setup, "manager");
    return half->was_up && half->mtu == cli_number_at(state, "mtu") && !map_default_route(half) &&
           !(persists && map_boot_trouble(half));
}

static bool plan_all(struct planner *planner) {
    struct up *up = planner->up;
    planner->used_count = 0;
    EACH_NODE (node, planner->map) {
        find_used(planner, node);
        up->plans[node->index] = cli_json_keep(json_pack("{s{}}", "devices"));
        HALVES_OF (half, node)
            *target_of(planner, half) = half->address;
    }
    for (uint32_t i = 0; i < planner->map->segment_count; i++)
        if (!choose_addresses(planner, &planner->map->segments[i]))
            return false;
    EACH_HALF (half, planner->map)
        json_object_set_new(json_object_get(up->plans[half->node->index], "devices"), half->name,
                            plan_half(planner, half));
    if (planner->routes && !choose_node_addresses(planner))
        return false;
    EACH_NODE (node, planner->map) {
        if (planner->routes)
            plan_routes(planner, node);
        HALVES_OF (half, node)
            up->changes[node->index] |= !is_settled(up, half);
    }
    return true;
}

/* A node that changes gets fixed addresses, which must not be a DHCP server's. */
static bool drop_leases(struct planner *planner) {
    bool any = false;
    EACH_HALF (half, planner->map) {
        if (half->segment && planner->kept[half->segment->index] &&
            planner->up->changes[half->node->index] &&
            json_array_size(json_object_get(half->facts, "leased"))) {
            planner->kept[half->segment->index] = false;
            any = true;
        }
    }
    return any;
}

static const char *check_sessions(struct up *up) {
    EACH_HALF (half, &up->map) {
        const char *session = cli_text_at(half->facts, "reached_at");
        const json_t *state = state_of(up, half);
        bool lost = *session && state && up->changes[half->node->index];
        JSON_EACH (address, json_object_get(state, "addresses"))
            lost &= !cli_starts_with(json_string_value(address), cli_format("%s/", session));
        if (lost)
            return cli_format("%s is reached at %s, on %s, which would lose that address; name the "
                              "nodes by their management addresses",
                              half->node->name, cli_printable(session), half->name);
    }
    return NULL;
}

const char *up_plan(struct up *up) {
    struct planner *planner = cli_keep(cli_allocate(1, sizeof *planner));
    planner->up = up;
    planner->map = &up->map;
    planner->kept = cli_keep(cli_allocate(up->map.segment_count, sizeof(bool)));
    if (up->map.remote.count > HOSTS_MAX)
        return cli_format("a subnet has room for %d nodes", HOSTS_MAX);
    memset(planner->kept, true, up->map.segment_count);
    planner->routes = up->routes == UP_ROUTES_ON;
    EACH_NODE (node, &up->map)
        planner->routes |= up->routes == UP_ROUTES_AS_BEFORE &&
                           *cli_text_at(json_object_get(node->setup, "plan"), "address");
    EACH_HALF (half, &up->map)
        if (half->segment &&
            (!fits(&up->map, half) || (planner->routes && !is_routable(&up->map, half))))
            planner->kept[half->segment->index] = false;
    memset(up->changes, false, sizeof up->changes);
    bool planned;
    while ((planned = plan_all(planner)) && drop_leases(planner)) {
    }
    free(planner->used);
    return planned ? check_sessions(up)
                   : "the nodes' routes leave no /24 free in 10.207.0.0/16, 172.30.0.0/16, "
                     "192.168.128.0/17 or 198.18.0.0/16";
}
