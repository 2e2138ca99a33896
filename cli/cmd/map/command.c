/* `braid map`. */
#include "cmd/map/map.h"

static int write_picture(struct map *map, const char *path) {
    FILE *file = fopen(path, "we");
    if (file)
        map_paint(map, file);
    return file && fclose(file) == 0 ? CLI_OK : CLI_FAIL(CLI_FAULT, "cannot write %s: %m", path);
}

static void drop_doubles(struct remote *remote) {
    for (uint32_t i = remote->count; i-- > 0;) {
        const struct remote_node *first = remote_find_double(remote, &remote->nodes[i]);
        if (!first)
            continue;
        cli_say("%s is %s again, which is drawn once", remote->nodes[i].name, first->name);
        remote_remove(remote, &remote->nodes[i]);
    }
}

int cli_map(int argc, char **argv) {
    static struct map map;
    static bool json;
    static const char *svg;
    static uint32_t seconds;
    static const struct cli_option options[] = {
        {"--json", "Print JSON in place of the drawing", .flag = &json},
        {"--svg=FILE", "Write a picture too", .text = &svg},
        {"--listen=SECONDS", "Wait for a switch to give its name, as most do in 30 s",
         .number = {&seconds, 0, 600}},
        {"--discover", "Add the nodes that the cables lead to", .flag = &map.remote.discover},
        REMOTE_OPTIONS(&map.remote),
        {0}};
    static const struct cli_syntax syntax = {
        .options = options,
        .help = "Find which port is cabled to which, and draw the cluster. No address is needed.\v"
                "Example:\n  braid map --hosts spark1,spark2,spark3 --svg cluster.svg"};
    cli_parse(&syntax, argc, argv);
    if (remote_gather(&map.remote, true) != CLI_OK)
        return CLI_FAULT;
    drop_doubles(&map.remote);
    remote_offer_root(&map.remote, "for LLDP, and to try ports that are down");
    map_read_nodes(&map);
    map_find_cables(&map, true, seconds);

    int status = svg ? write_picture(&map, svg) : CLI_OK;
    if (json)
        status |= cli_json_print(stdout, map_describe(&map));
    else
        map_draw(&map, stdout);
    status |= fflush(stdout) != 0 || remote_count_faults(&map.remote);
    map_give_hints(&map);
    remote_close(&map.remote);
    return status ? CLI_FAULT : CLI_OK;
}
