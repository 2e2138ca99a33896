/* Finds the nodes that lie between this machine and the hosts, so that a copy stays on the cables.
 * No other node is logged in to unless a host needs one. */
#include "cmd/cp/cp.h"

#include "cluster/file.h"

/* A machine that is listed twice has its cables under the first of its names. */
static const struct map_node *machine_of(struct map *map, const struct map_node *node) {
    const struct map_node *first = node->known ? map_find_double(map, node) : NULL;
    return first ? first : node;
}

static bool is_plugged_in(const struct map_node *node) {
    for (uint32_t i = 0; i < node->half_count; i++)
        if (node->halves[i].carrier)
            return true;
    return false;
}

struct reach {
    int cables;        /* that lead from here to each host, in all */
    struct texts lost; /* the hosts that have a cable, and to which none leads */
};

/* The first `named` nodes are this machine and the hosts. */
static struct reach measure_reach(struct map *map, uint32_t named) {
    struct map_way ways[REMOTE_NODES_MAX];
    struct reach reach = {0};
    map_find_ways(map, map->nodes, ways);
    for (uint32_t i = 1; i < named && is_plugged_in(map->nodes); i++) {
        const struct map_node *machine = machine_of(map, &map->nodes[i]);
        if (ways[machine->index].distance >= 0)
            reach.cables += ways[machine->index].distance;
        else if (is_plugged_in(machine))
            TEXTS_ADD(&reach.lost, map->nodes[i].name);
    }
    return reach;
}

static void add_remembered(struct remote *remote) {
    struct cluster cluster;
    (void)cluster_file_load(&cluster);
    ARRAY_EACH (entry, cluster.nodes) {
        const char *why;
        struct remote_node *node = remote_add(remote, entry->host, &why);
        if (!node || node->slots)
            continue;
        node->slots = 1;
        node->port = (uint16_t)entry->port;
    }
    (void)remote_connect(remote);
}

static struct reach survey(struct map *map, uint32_t named) {
    map_read_nodes(map);
    map_find_cables(map, false, 0);
    return measure_reach(map, named);
}

static struct reach search(struct map *map, uint32_t named) {
    static void (*const sources[])(struct remote *) = {add_remembered, remote_explore};
    struct reach reach = survey(map, named);
    for (size_t i = 0; i < COUNT_OF(sources) && reach.lost.count; i++) {
        uint32_t count = map->remote.count;
        sources[i](&map->remote);
        if (map->remote.count > count)
            reach = survey(map, named);
    }
    return reach;
}

/* A node that no host needs for its shortest way leaves the map, so that of two ways one stays. */
static bool keep_if_needed(struct map *map, uint32_t named, struct map_node *node,
                           struct reach with) {
    if (!node->known)
        return false;
    node->known = false;
    struct reach without = measure_reach(map, named);
    node->known = without.lost.count > with.lost.count || without.cables > with.cables;
    return node->known;
}

static void warn_of_lost(const struct remote *remote, struct texts lost) {
    for (uint32_t i = 0; i < remote->count; i++)
        if (remote->nodes[i].fault)
            cli_say("%s cannot relay: %s", remote->nodes[i].name, remote->nodes[i].fault);
    cli_say("warning: found no way over the cables to %s, so the copy takes the management "
            "network; `braid up` remembers the nodes between, and `braid map` shows the cables",
            texts_join(lost, ", "));
}

bool cp_choose_relays(struct map *map, struct launch_job *job) {
    struct remote *remote = &map->remote;
    uint32_t named = remote->count;
    struct texts relays = {0};
    remote->hushed = true;
    struct reach reach = search(map, named);
    remote->hushed = false;
    if (remote->interruption)
        return false;
    for (struct remote_node *node = remote->nodes; node < remote->nodes + named; node++) {
        if (node->fault)
            return CLI_FAIL(false, "%s: %s", node->name, node->fault);
        *ARRAY_ADD(job->nodes) = node;
    }
    for (struct map_node *node = map->nodes + named; node < map->nodes + remote->count; node++) {
        if (!keep_if_needed(map, named, node, reach))
            continue;
        *ARRAY_ADD(job->nodes) = node->remote;
        TEXTS_ADD(&relays, node->name);
    }
    if (relays.count)
        cli_say("the copy passes through %s, where nothing is kept", texts_join(relays, ", "));
    if (reach.lost.count)
        warn_of_lost(remote, reach.lost);
    return true;
}
