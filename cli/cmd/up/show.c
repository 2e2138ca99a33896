/* The change, before it is made. */
#include "cmd/up/up.h"

#include <string.h>

#include <linux/rtnetlink.h>

static const char *list_of(struct texts addresses) {
    return addresses.count ? texts_join(addresses, " ") : "no address";
}

static const char *changed(const char *what, const char *from, const char *to) {
    return strcmp(from, to) == 0 ? cli_format("%s%s", what, to)
                                 : cli_format("%s%s -> %s", what, from, to);
}

static void show_routes(FILE *file, const struct map_half *half, const struct device_state *state) {
    struct pairs by_gateway = {0};
    struct texts gone = {0};
    /* A route's first member is its destination. */
    ARRAY_EACH (route, half->node->inventory.routes)
        if (route->protocol != RTPROT_KERNEL && strcmp(route->device, half->name) == 0 &&
            !ARRAY_FIND(state->routes, route->to))
            *ARRAY_ADD(gone) = route->to;
    if (gone.count)
        fprintf(file, "      remove the route%s to %s\n", gone.count > 1 ? "s" : "",
                texts_join(gone, " "));
    ARRAY_EACH (route, state->routes) {
        struct pair *gateway = ARRAY_PUT(by_gateway, route->via);
        gateway->value = cli_join(gateway->value, " ", route->to);
    }
    ARRAY_EACH (gateway, by_gateway)
        fprintf(file, "      route%s%s to %s\n", *gateway->name ? " via " : "", gateway->name,
                gateway->value);
}

static void show_half(FILE *file, const struct map_half *half, const struct device_state *state) {
    const char *master = half->device->master;
    fprintf(file, "  %-14s %s, %s", cli_printable(half->name),
            changed("", list_of(half->device->addresses), list_of(state->addresses)),
            changed("MTU ", cli_format("%jd", half->mtu), cli_format("%jd", state->mtu)));
    if (half->was_up != state->up)
        fputs(half->was_up ? ", take it down" : ", bring it up", file);
    if (*master && (!state->master || strcmp(master, state->master) != 0))
        fprintf(file, ", out of %s", cli_printable(master));
    fputc('\n', file);
    show_routes(file, half, state);
}

void up_list(struct up_change *change, struct pairs files, struct pairs actions) {
    ARRAY_EACH (file, files)
        *ARRAY_PUT(change->files, file->name) = *file;
    ARRAY_EACH (action, actions) {
        struct pair *line = ARRAY_PUT(change->actions, action->name);
        if (!line->value || !strstr(line->value, action->value))
            line->value = cli_join(line->value, " ", action->value);
    }
}

bool up_does_anything(const struct up_change *change) {
    return change->network || change->files.count || change->actions.count;
}

bool up_show(struct up *up) {
    FILE *file = up->out;
    bool any = false;
    EACH_NODE (node, &up->map) {
        const struct up_change *change = &up->changes[node->index];
        if (!up_does_anything(change))
            continue;
        fprintf(file, "%s%s:\n", any ? "" : "\n", node->name);
        any = true;
        HALVES_OF (half, node)
            if (change->network && up_state_of(up, half))
                show_half(file, half, up_state_of(up, half));
        ARRAY_EACH (action, change->actions)
            fprintf(file, "  %s %s\n", cli_printable(action->name), cli_printable(action->value));
        ARRAY_EACH (action, change->files)
            fprintf(file, "  %-7s %s\n", action->value, cli_printable(action->name));
    }
    if (any)
        fputc('\n', file);
    return any;
}

static json_t *describe_node(const struct map_node *node, const struct up_change *change) {
    const struct control_plan *control = change->extras.control;
    json_t *actions = json_array();
    json_t *devices = NULL;
    if (change->device_schema)
        devices =
            schema_pack(SCHEMA_MAP(device_state, 0, change->device_schema), &change->plan.devices);
    ARRAY_EACH (action, change->actions) {
        struct texts words = {0};
        ARRAY_EACH (word, texts_split_at(cli_format("%s %s", action->name, action->value), " "))
            if (**word)
                *ARRAY_ADD(words) = *word;
        json_array_append_new(actions, cli_json_text(texts_join(words, " ")));
    }
    return json_pack("{so sb so? ss? ss? so so}", "name", cli_json_text(node->name),
                     "network_changes", change->network, "devices", devices, "address",
                     change->plan.address, "control_address", control ? control->address : NULL,
                     "files", schema_pack(&pairs_schema, &change->files), "actions", actions);
}

static json_t *describe_nodes(struct up *up, bool *any) {
    json_t *nodes = json_array();
    EACH_NODE (node, &up->map) {
        *any |= up_does_anything(&up->changes[node->index]);
        json_array_append_new(nodes, describe_node(node, &up->changes[node->index]));
    }
    return nodes;
}

json_t *up_describe(struct up *up, bool applied) {
    bool any = false;
    json_t *nodes = describe_nodes(up, &any);
    json_t *rest = up->rest ? describe_nodes(up->rest, &any) : NULL;
    return json_pack("{sb sb so so*}", "changes", any, "applied", any && applied, "nodes", nodes,
                     "remaining", rest);
}
