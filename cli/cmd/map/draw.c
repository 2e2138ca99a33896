/* The map for a terminal, and as JSON. Each node is a block of its halves, and the cables run in
 * lanes down the left. */
#include "cmd/map/map.h"

#include <string.h>

struct row {
    const char *text;
    const struct map_segment *segment; /* that ends here */
    const char *edge;
};

struct lane {
    uint32_t first, last, column;
};

uint32_t map_order(struct map *map, struct map_node **order) {
    bool placed[REMOTE_NODES_MAX] = {0};
    for (uint32_t count = 0;; count++) {
        struct map_node *best = NULL;
        int best_score = 0;
        /* A neighbour of the last; or else the end of a chain; or else the first listed. */
        EACH_NODE (node, map) {
            int score = 3;
            const struct map_segment *seen = NULL;
            HALVES_OF (half, node) {
                score += count && map_partner(half, order[count - 1]) && score < 100 ? 100 : 0;
                score -= half->segment && seen && half->segment != seen && score == 3;
                seen = half->segment ? half->segment : seen;
            }
            if (!placed[node->index] && score > best_score) {
                best = node;
                best_score = score;
            }
        }
        if (!best)
            return count;
        placed[(order[count] = best)->index] = true;
    }
}

static const char *far_end(struct map *map, const struct map_half *half) {
    const struct map_half *partner = map_next_partner(map, half);
    if (!half->segment && half->carrier)
        return "hears no other node";
    if (!half->segment)
        return half->was_up || half->device->up ? "no cable" : "down";
    if (half->segment->kind == MAP_SWITCH)
        return cli_format("to %s%s%s", *half->segment->name ? half->segment->name : "a switch",
                          *half->switch_port ? " " : "", half->switch_port);
    return partner ? cli_format("to %s", map_port_text(partner)) : "hears only a twin";
}

static const char *half_text(struct map *map, const struct map_half *half, bool first) {
    const struct map_half *twin = map_twin(half);
    bool told = !first && twin && twin->segment == half->segment && twin->carrier == half->carrier;
    const char *text = cli_format(
        "%-7s %-14s %-18s MTU %-5jd %-9s %s", first ? cli_format("port %jd", half->port) : "",
        cli_printable(half->name), half->address.prefix ? subnet_text(half->address) : "-",
        half->mtu,
        half->carrier && half->speed ? cli_format("%g Gb/s", (double)half->speed / 1000) : "",
        told ? "" : far_end(map, half));
    size_t length = strlen(text);
    while (text[length - 1] == ' ')
        length--;
    return cli_format("%.*s", (int)length, text);
}

/* The port that leads to the node above comes first, so that the cables of a ring do not cross. */
static uint32_t add_node(struct map *map, struct map_node *node, struct map_node *above,
                         struct map_node *below, struct row *rows) {
    uint32_t count = 0;
    rows[count++] =
        (struct row){cli_format("%s  %s", node->name, node->inventory.management), NULL, "┏"};
    for (int rank = 0; rank < 3; rank++) {
        HALVES_OF (half, node) {
            struct map_half *twin = map_twin(half);
            const struct map_half *lead =
                twin && (!half->segment || (twin < half && twin->segment)) ? twin : half;
            int own = below && map_partner(lead, below) ? 2 : 1;
            if ((above && map_partner(lead, above) ? 0 : own) != rank)
                continue;
            bool first = !twin || twin > half;
            bool joins = first || twin->segment != half->segment;
            rows[count++] = (struct row){half_text(map, half, first), joins ? half->segment : NULL,
                                         joins && half->segment ? "┨" : "┃"};
        }
    }
    if (!node->half_count)
        rows[count++] = (struct row){"no fabric port", NULL, "┃"};
    rows[count++] = (struct row){"", NULL, "┗"};
    return count;
}

/* The shortest get the lanes nearest the nodes. Returns the number of columns. */
static uint32_t lay_lanes(struct lane *lanes, uint32_t count, uint32_t rows) {
    uint32_t columns = 0;
    for (uint32_t length = 0; length < rows; length++) {
        for (struct lane *lane = lanes; lane < lanes + count; lane++) {
            if (lane->last - lane->first != length)
                continue;
            uint32_t column = 1;
            for (const struct lane *other = lanes; other < lanes + count; other++)
                if (other->first <= lane->last && lane->first <= other->last)
                    column = MAX(column, other->column + 1);
            columns = MAX(columns, lane->column = column);
        }
    }
    return columns;
}

static void draw_lanes(FILE *file, const struct lane *lanes, uint32_t count, uint32_t columns,
                       uint32_t at, const struct lane *own) {
    for (uint32_t column = columns; column > 0; column--) {
        const char *mark = own && column < own->column ? "─" : " ";
        for (const struct lane *lane = lanes; lane < lanes + count; lane++)
            if (lane->column == column && lane->first <= at && at <= lane->last && *mark == ' ')
                mark = "│";
        if (own && own->column == column)
            mark = at == own->last ? "╰" : "├";
        if (own && own->column == column && at == own->first)
            mark = "╭";
        fprintf(file, "%s%s", mark, own && column <= own->column ? "─" : " ");
    }
}

void map_draw(struct map *map, FILE *file) {
    struct map_node *order[REMOTE_NODES_MAX + 1] = {0};
    uint32_t nodes = map_order(map, order);
    struct row *rows = cli_new(nodes * (MAP_HALVES_MAX + 3), sizeof *rows);
    struct lane *lanes = cli_new(map->segment_count, sizeof *lanes);
    uint32_t count = 0;
    for (uint32_t i = 0; i < nodes; i++)
        count += add_node(map, order[i], i ? order[i - 1] : NULL, order[i + 1], rows + count);
    for (uint32_t at = 0; at < count; at++) {
        struct lane *lane = rows[at].segment ? &lanes[rows[at].segment->index] : NULL;
        if (lane)
            *lane = (struct lane){lane->first ? lane->first : at, at, 0};
    }
    uint32_t columns = lay_lanes(lanes, map->segment_count, count);
    fprintf(file, "The cluster is %s.\n\n", map_shape(map));
    for (uint32_t at = 0; at < count; at++) {
        draw_lanes(file, lanes, map->segment_count, columns, at,
                   rows[at].segment ? &lanes[rows[at].segment->index] : NULL);
        fprintf(file, "%s%s%s\n", rows[at].edge, *rows[at].text ? " " : "", rows[at].text);
    }
    REMOTE_EACH (node, &map->remote)
        if (node->fault)
            fprintf(file, "%s is not drawn: %s\n", node->name, node->fault);
    for (uint32_t i = 0; i < map->segment_count; i++)
        if (map->segments[i].kind == MAP_UNTOLD)
            return (void)fputs(
                "Without root, a cable cannot be told from a switch with two nodes.\n", file);
}

static json_t *describe_half(const struct map_half *half) {
    return json_pack("{ss sI sI sb sb sI sI ss? ss? ss}", "name", half->name, "port",
                     (json_int_t)half->port, "half", (json_int_t)half->half, "up", half->was_up,
                     "carrier", half->carrier, "mtu", (json_int_t)half->mtu, "speed",
                     (json_int_t)half->speed, "address",
                     half->address.prefix ? subnet_text(half->address) : NULL, "rdma",
                     half->device->rdma, "mac", half->device->mac);
}

static json_t *describe_segment(struct map *map, const struct map_segment *segment) {
    static const char *const kinds[] = {"unknown", "cable", "switch"};
    json_t *ends = json_array();
    const struct map_half *last = NULL;
    EACH_HALF (half, map) {
        if (half->segment != segment || (last && map_twin(half) == last))
            continue;
        json_array_append_new(ends,
                              json_pack("{so sI ss*}", "node", cli_json_text(half->node->name),
                                        "port", (json_int_t)half->port, "switch_port",
                                        *half->switch_port ? half->switch_port : NULL));
        last = half;
    }
    return json_pack("{ss ss* so}", "kind", kinds[segment->kind], "name",
                     *segment->name ? segment->name : NULL, "ends", ends);
}

json_t *map_describe(struct map *map) {
    json_t *nodes = json_array();
    json_t *links = json_array();
    for (struct map_node *node = map->nodes; node < map->nodes + map->remote.count; node++) {
        json_t *halves = json_array();
        HALVES_OF (half, node)
            json_array_append_new(halves, describe_half(half));
        json_t *entry = json_pack("{so ss? ss? so}", "name", cli_json_text(node->name), "hostname",
                                  node->inventory.hostname, "management",
                                  node->inventory.management, "halves", halves);
        cli_set_text(entry, "fault", node->remote->fault);
        json_array_append_new(nodes, entry);
    }
    for (uint32_t i = 0; i < map->segment_count; i++)
        json_array_append_new(links, describe_segment(map, &map->segments[i]));
    return json_pack("{ss so so}", "shape", map_shape(map), "nodes", nodes, "links", links);
}
