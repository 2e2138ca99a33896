/* The map as SVG: nodes round a circle, with any switches in its middle. */
#include "cmd/map/map.h"

#include <math.h>
#include <string.h>

enum { WIDTH = 440, LINE = 18, MARGIN = 20 };

struct point {
    double x, y;
};

struct canvas {
    FILE *file;
    struct point places[REMOTE_NODES_MAX], middle;
    double height; /* of a node's box */
};

static void paint_text(FILE *file, struct point at, const char *attributes, const char *text) {
    fprintf(file, "<text x=\"%.0f\" y=\"%.0f\"%s>", at.x, at.y, attributes);
    /* By way of JSON, which makes it valid UTF-8. */
    for (text = json_string_value(cli_json_keep(cli_json_text(cli_printable(text)))); *text; text++)
        if (strchr("<>&\"'", *text))
            fprintf(file, "&#%d;", *text);
        else
            fputc(*text, file);
    fputs("</text>\n", file);
}

/* Where a line from a node's centre leaves its box, and a little more. */
static struct point edge_towards(const struct canvas *canvas, struct point from, struct point to,
                                 double more) {
    double dx = to.x - from.x;
    double dy = to.y - from.y;
    double share = 1 / MAX(MAX(fabs(dx) / (WIDTH / 2.0), fabs(dy) / (canvas->height / 2)), 1);
    share += more / MAX(hypot(dx, dy), 1);
    return (struct point){from.x + share * dx, from.y + share * dy};
}

static void paint_cable(const struct canvas *canvas, const struct map_half *half, struct point to,
                        double shift) {
    struct point from = canvas->places[half->node->index];
    from.y += shift;
    to.y += shift;
    fprintf(canvas->file,
            "<path d=\"M%.0f %.0fL%.0f %.0f\" stroke=\"#76b900\" stroke-width=\"5\"/>\n", from.x,
            from.y, to.x, to.y);
    struct point label = edge_towards(canvas, from, to, 34);
    label.y -= 7;
    paint_text(canvas->file, label, " text-anchor=\"middle\"", cli_format("port %jd", half->port));
}

static void paint_box(FILE *file, struct point centre, double width, double height) {
    fprintf(file,
            "<rect x=\"%.0f\" y=\"%.0f\" width=\"%.0f\" height=\"%.0f\" rx=\"8\" fill=\"#f6f8fa\" "
            "stroke=\"#57606a\"/>\n",
            centre.x - width / 2, centre.y - height / 2, width, height);
}

static void paint_node(const struct canvas *canvas, struct map_node *node) {
    struct point centre = canvas->places[node->index];
    struct point at = {centre.x - WIDTH / 2.0 + 12, centre.y - canvas->height / 2 + 22};
    paint_box(canvas->file, centre, WIDTH, canvas->height);
    paint_text(canvas->file, at, " font-weight=\"bold\"",
               cli_format("%s  %s", node->name, node->inventory.management));
    HALVES_OF (half, node) {
        at.y += LINE;
        paint_text(canvas->file, at, half->segment ? "" : " fill=\"#8c959f\"",
                   cli_format("%jd %-14s %-18s MTU %-4jd %s", half->port, half->name,
                              half->address.prefix ? subnet_text(half->address) : "-", half->mtu,
                              half->carrier ? cli_format("%g Gb/s", (double)half->speed / 1000)
                                            : "no link"));
    }
}

static void paint_segment(const struct canvas *canvas, struct map *map,
                          const struct map_segment *segment, uint32_t *switches) {
    struct point hub = {canvas->middle.x, canvas->middle.y};
    hub.y += segment->kind == MAP_SWITCH ? 50.0 * (*switches)++ : 0;
    /* The two cables of a pair would otherwise lie on each other. */
    double shift =
        map->remote.count == 2 && map->segment_count == 2 ? 40.0 * segment->index - 20 : 0;
    EACH_HALF (half, map) {
        const struct map_half *partner = map_next_partner(map, half);
        const struct map_half *twin = map_twin(half);
        if (half->segment != segment || !partner ||
            (twin && twin < half && twin->segment == segment))
            continue;
        struct point own = canvas->places[half->node->index];
        struct point far = canvas->places[partner->node->index];
        if (segment->kind == MAP_SWITCH)
            paint_cable(canvas, half, hub, 0);
        else
            paint_cable(canvas, half, (struct point){(own.x + far.x) / 2, (own.y + far.y) / 2},
                        shift);
    }
    if (segment->kind != MAP_SWITCH)
        return;
    paint_box(canvas->file, hub, 160, 36);
    hub.y += 4;
    paint_text(canvas->file, hub, " text-anchor=\"middle\"",
               *segment->name ? segment->name : "switch");
}

void map_paint(struct map *map, FILE *file) {
    struct map_node *order[REMOTE_NODES_MAX + 1];
    struct canvas canvas = {.file = file};
    uint32_t count = map_order(map, order);
    uint32_t switches = 0;
    for (uint32_t i = 0; i < count; i++)
        canvas.height = MAX(canvas.height, LINE * (order[i]->half_count + 2.0));
    double radius = MAX(1, 0.7 / sin(M_PI / MAX(count, 2)));
    struct point reach = {radius * WIDTH, count > 2 ? radius * (canvas.height + 110) : 0};
    canvas.middle =
        (struct point){reach.x + WIDTH / 2.0 + MARGIN, reach.y + canvas.height / 2 + 3 * MARGIN};
    for (uint32_t i = 0; i < count; i++)
        canvas.places[order[i]->index] =
            (struct point){canvas.middle.x - reach.x * cos(2 * M_PI * i / count),
                           canvas.middle.y - reach.y * sin(2 * M_PI * i / count)};
    fprintf(file,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 %.0f %.0f\" "
            "font-family=\"monospace\" "
            "font-size=\"12\" xml:space=\"preserve\">\n<rect width=\"100%%\" height=\"100%%\" "
            "fill=\"white\"/>\n",
            2 * canvas.middle.x, 2 * canvas.middle.y);
    paint_text(file, (struct point){MARGIN, 1.5 * MARGIN}, " font-size=\"16\"",
               cli_format("The cluster is %s", map_shape(map)));
    for (uint32_t i = 0; i < map->segment_count; i++)
        paint_segment(&canvas, map, &map->segments[i], &switches);
    for (uint32_t i = 0; i < count; i++)
        paint_node(&canvas, order[i]);
    fputs("</svg>\n", file);
}
