/* The change, before it is made. */
#include "cmd/up/up.h"

#include <string.h>

static const char *list_of(const json_t *texts) {
    const char *list = "";
    JSON_EACH (text, texts)
        list = cli_join(list, " ", json_is_string(text) ? json_string_value(text) : "?");
    return *list ? list : "no address";
}

static const char *changed(const char *what, const char *from, const char *to) {
    return strcmp(from, to) == 0 ? cli_format("%s%s", what, to)
                                 : cli_format("%s%s -> %s", what, from, to);
}

static void show_routes(FILE *file, const struct map_half *half, const json_t *state) {
    json_t *by_gateway = cli_json_keep(json_object());
    const char *gone = "";
    const char *via;
    json_t *list;
    JSON_EACH (route, json_object_get(half->node->survey, "routes")) {
        enum { KERNELS = 2 };
        bool stays = cli_number_at(route, "protocol") == KERNELS ||
                     strcmp(cli_text_at(route, "device"), half->name) != 0;
        JSON_EACH (wanted, json_object_get(state, "routes"))
            stays |= json_equal(json_object_get(wanted, "to"), json_object_get(route, "to"));
        if (!stays)
            gone = cli_join(gone, " ", cli_text_at(route, "to"));
    }
    if (*gone)
        fprintf(file, "      remove the route%s to %s\n", strchr(gone, ' ') ? "s" : "", gone);
    JSON_EACH (route, json_object_get(state, "routes")) {
        via = cli_text_at(route, "via");
        cli_set_text(by_gateway, via,
                     cli_join(cli_text_at(by_gateway, via), " ", cli_text_at(route, "to")));
    }
    json_object_foreach (by_gateway, via, list)
        fprintf(file, "      route%s%s to %s\n", *via ? " via " : "", via, json_string_value(list));
}

static void show_half(FILE *file, const struct map_half *half, const json_t *state) {
    const char *master = cli_text_at(half->facts, "master");
    fprintf(file, "  %-14s %s, %s", cli_printable(half->name),
            changed("", list_of(json_object_get(half->facts, "addresses")),
                    list_of(json_object_get(state, "addresses"))),
            changed("MTU ", cli_format("%jd", (intmax_t)half->mtu),
                    cli_format("%jd", (intmax_t)cli_number_at(state, "mtu"))));
    if (half->was_up != cli_flag_at(state, "up"))
        fputs(half->was_up ? ", take it down" : ", bring it up", file);
    if (*master && strcmp(master, cli_text_at(state, "master")) != 0)
        fprintf(file, ", out of %s", cli_printable(master));
    fputc('\n', file);
    show_routes(file, half, state);
}

bool up_show(struct up *up, FILE *file) {
    bool any = false;
    EACH_NODE (node, &up->map) {
        const json_t *states = json_object_get(up->plans[node->index], "devices");
        const char *path;
        json_t *action;
        if (!up->changes[node->index] && !json_object_size(up->files[node->index]))
            continue;
        fprintf(file, "%s%s:\n", any ? "" : "\n", node->name);
        any = true;
        HALVES_OF (half, node)
            if (up->changes[node->index] && json_object_get(states, half->name))
                show_half(file, half, json_object_get(states, half->name));
        json_object_foreach (up->files[node->index], path, action)
            fprintf(file, "  %-7s %s\n", json_string_value(action), cli_printable(path));
    }
    if (any)
        fputc('\n', file);
    return any;
}

json_t *up_describe(struct up *up, bool applied) {
    json_t *nodes = json_array();
    bool any = false;
    EACH_NODE (node, &up->map) {
        const json_t *plan = up->plans[node->index];
        any |= up->changes[node->index] || json_object_size(up->files[node->index]);
        json_array_append_new(
            nodes, json_pack("{so sb sO? sO? sO?}", "name", cli_json_text(node->name),
                             "network_changes", up->changes[node->index], "devices",
                             json_object_get(plan, "devices"), "address",
                             json_object_get(plan, "address"), "files", up->files[node->index]));
    }
    return json_pack("{sb sb so}", "changes", any, "applied", any && applied, "nodes", nodes);
}
