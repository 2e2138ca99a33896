/* What lies beyond the nodes of a map, and what to type to bring it in. */
#include "cmd/map/map.h"

#include <string.h>

static bool is_ours(struct map *map, const char *address) {
    EACH_NODE (node, map)
        ARRAY_EACH (device, node->inventory.devices)
            if (inventory_has_address(device, address))
                return true;
    return false;
}

static bool may_hide_others(const struct map_half *half) {
    return half->carrier && (!half->segment || half->segment->kind != MAP_CABLE);
}

/* The ports at which a machine that is not on the map answers a ping. */
static struct texts list_ports_with_strangers(struct map *map) {
    struct texts ports = {0};
    EACH_HALF (half, map)
        if (may_hide_others(half) && !half->node->remote->request)
            half->node->remote->request = REQUEST("neighbours", neighbour_request, false);
    const struct neighbour_report *reports =
        map_ask(map, "Listening for other nodes", true, EACH_ITS_OWN, &neighbour_report_schema);
    EACH_NODE (node, map) {
        ARRAY_EACH (found, reports[node->index].found) {
            const struct map_half *half = map_find_half(node, found->value);
            if (half && !is_ours(map, found->name))
                (void)ARRAY_PUT(ports, map_port_text(half));
        }
    }
    return ports;
}

static const char *list_some(struct texts ports) {
    enum { SHOWN_MAX = 4 };
    uint32_t more = ports.count - MIN(ports.count, SHOWN_MAX);
    ports.count -= more;
    return cli_format(more ? "%s and %u more" : "%s", texts_join(ports, ", "), more);
}

void map_give_hints(struct map *map) {
    const struct remote *remote = &map->remote;
    struct texts hosts = {0};
    struct texts silent = {0};
    struct texts unlinked = {0};
    /* The user has chosen these nodes; or a node that is lost would pass for a new one. */
    if ((!remote->remembered && !remote->nodes->local) || remote->count < 2 ||
        remote_count_faults(remote))
        return;
    struct texts answering = list_ports_with_strangers(map);
    EACH_NODE (node, map)
        *ARRAY_ADD(hosts) = node->remote->host;
    EACH_HALF (half, map) {
        const struct map_half *twin = map_twin(half);
        if (half->segment || (twin && twin->segment) || ARRAY_FIND(answering, map_port_text(half)))
            continue;
        bool has_link = half->carrier || (twin && twin->carrier);
        (void)ARRAY_PUT(*(has_link ? &silent : &unlinked), map_port_text(half));
    }
    const char *naming = cli_format("`braid up --hosts %s`",
                                    cli_quote(cli_join(texts_join(hosts, ","), ",", "NEW")));
    if (answering.count)
        cli_say("other machines answer on %s. To add them, run %s%s", list_some(answering),
                remote->rsh ? "" : "`braid up --discover`, or name them: ", naming);
    else if (silent.count)
        cli_say("a link, but no answer, on %s. To add a node there, name it: %s", list_some(silent),
                naming);
    else if (unlinked.count)
        cli_say("no link on %s. A fresh node's ports are down, so to add one, name it: %s",
                list_some(unlinked), naming);
}
