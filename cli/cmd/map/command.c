/* `braid map`. */
#include "cmd/map/map.h"

enum { JSON = 0x100, SVG, LISTEN };

struct request {
    struct map map;
    bool json;
    const char *svg;
    uint32_t seconds;
};

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct request *request = state->input;
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = &request->map.remote;
    else if (key == JSON)
        request->json = true;
    else if (key == SVG)
        request->svg = text;
    else if (key == LISTEN)
        request->seconds = cli_option_number(state, "--listen", text, 0, 600);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static int write_picture(struct map *map, const char *path) {
    FILE *file = fopen(path, "we");
    if (file)
        map_paint(map, file);
    return file && fclose(file) == 0 ? CLI_OK : CLI_FAIL(CLI_FAULT, "cannot write %s: %m", path);
}

int cli_map(int argc, char **argv) {
    static const struct argp_option flags[] = {
        {"json", JSON, 0, 0, "Print JSON in place of the drawing", 0},
        {"svg", SVG, "FILE", 0, "Write a picture too", 0},
        {"listen", LISTEN, "SECONDS", 0, "Wait for a switch to give its name, as most do in 30 s",
         0},
        {0}};
    static const struct argp_child children[] = {{.argp = &remote_argp}, {0}};
    static const struct argp parser = {
        .options = flags,
        .parser = on_option,
        .children = children,
        .doc = "Find which port is cabled to which, and draw the cluster. No address is needed.\v"
               "Example:\n  braid map --hosts spark1,spark2,spark3 --svg cluster.svg"};
    static struct request request;
    struct map *map = &request.map;
    if (cli_parse_arguments(&parser, argc, argv, 0, &request) != 0)
        return CLI_USAGE;
    if (remote_gather(&map->remote, true) != CLI_OK)
        return CLI_FAULT;
    remote_offer_root(&map->remote, "for LLDP, and to try ports that are down");
    map_read_nodes(map);
    map_find_cables(map, true, request.seconds);
    remote_close(&map->remote);

    int status = request.svg ? write_picture(map, request.svg) : CLI_OK;
    if (request.json)
        status |= cli_json_print(stdout, map_describe(map));
    else
        map_draw(map, stdout);
    return status || remote_count_faults(&map->remote) || fflush(stdout) != 0 ? CLI_FAULT : CLI_OK;
}
