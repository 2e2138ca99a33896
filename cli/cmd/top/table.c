/* The view, for people. What is wrong comes first, so that a short screen shows it. */
#include "cmd/top/top.h"

#define BOLD "\033[1m"
#define RED "\033[31m"
#define GREEN "\033[32m"
#define YELLOW "\033[33m"
#define FAINT "\033[2m"

struct pen {
    FILE *file;
    bool coloured;
    int name_width;
};

static void paint(const struct pen *pen, const char *colour, int width, const char *text) {
    bool coloured = pen->coloured && *colour;
    fprintf(pen->file, "%s%-*s%s", coloured ? colour : "", width, text, coloured ? "\033[0m" : "");
}

static void print_heading(const struct pen *pen, const char *before, const char *after) {
    char text[BASE_TEXT_MAX];
    base_format(text, sizeof text, "%s%-*s  %s", before, pen->name_width, "NODE", after);
    paint(pen, FAINT, 0, text);
    fputc('\n', pen->file);
}

static void print_rank(const struct pen *pen, const json_t *comm, const json_t *rank) {
    char note[BASE_TEXT_MAX] = "";
    const char *state = cli_text_at(rank, "state");
    fprintf(pen->file, "%4jd  %-*s  %7jd  ", (intmax_t)cli_number_at(rank, "rank"), pen->name_width,
            cli_text_at(rank, "node"), (intmax_t)cli_number_at(rank, "pid"));
    paint(pen,
          strcmp(state, "active") == 0    ? GREEN
          : strcmp(state, "idle") == 0    ? ""
          : strcmp(state, "waiting") == 0 ? YELLOW
                                          : RED,
          7, state);
    fprintf(pen->file, " %10jd %8.0f %7.0f%%  %s", (intmax_t)cli_number_at(rank, "calls"),
            top_real_at(rank, "calls_per_second"), 100 * top_real_at(rank, "busy"),
            cli_text_at(rank, "call"));
    if (strcmp(state, "waiting") == 0)
        base_format(note, sizeof note, "  waits %.0f s", top_real_at(rank, "seconds"));
    JSON_EACH (other, json_object_get(rank, "waits_for"))
        base_append(note, sizeof note, "%s%jd", other_at ? "," : " for rank ",
                    (intmax_t)json_integer_value(other));
    if (json_equal(json_object_get(comm, "straggler"), json_object_get(rank, "rank")))
        base_append(note, sizeof note, "  straggler");
    paint(pen, note[0] ? YELLOW : "", 0, note);
    fputc('\n', pen->file);
}

static void print_comm(const struct pen *pen, const json_t *comm) {
    const json_t *ranks = json_object_get(comm, "ranks");
    fputc('\n', pen->file);
    paint(pen, BOLD, 0, cli_text_at(comm, "job"));
    fprintf(pen->file, ", communicator %.8s%s%s, %jd ranks", cli_text_at(comm, "id"),
            *cli_text_at(comm, "name") ? " " : "", cli_text_at(comm, "name"),
            (intmax_t)cli_number_at(comm, "size"));
    if ((int64_t)json_array_size(ranks) < cli_number_at(comm, "size"))
        fprintf(pen->file, " (%zu in sight)", json_array_size(ranks));
    fputc('\n', pen->file);
    print_heading(pen, "RANK  ", "    PID  STATE        CALLS  CALLS/S IN CALLS  CALL");
    JSON_EACH (rank, ranks)
        print_rank(pen, comm, rank);
}

static void print_half(const struct pen *pen, const char *node, const json_t *half) {
    bool out = cli_flag_at(half, "out");
    fprintf(pen->file, "%-*s  %-15s %-4s  ", pen->name_width, node, cli_text_at(half, "device"),
            cli_text_at(half, "port"));
    paint(pen, out ? RED : GREEN, 5, out ? "out" : cli_flag_at(half, "carrier") ? "up" : "down");
    fprintf(pen->file, " %9.2f %9.2f %7jd %10jd\n", top_real_at(half, "tx_rate") * 8e-9,
            top_real_at(half, "rx_rate") * 8e-9, (intmax_t)cli_number_at(half, "errors"),
            (intmax_t)cli_number_at(half, "failovers"));
}

static void print_gpu(const struct pen *pen, const char *node, const json_t *gpu) {
    static const char *const keys[] = {"celsius", "watts", "megahertz"};
    char reasons[BASE_TEXT_MAX] = "";
    fprintf(pen->file, "%-*s  %3jd", pen->name_width, node, (intmax_t)cli_number_at(gpu, "gpu"));
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (json_is_number(json_object_get(gpu, keys[i])))
            fprintf(pen->file, " %7.0f", top_real_at(gpu, keys[i]));
        else
            fprintf(pen->file, " %7s", "-");
    }
    JSON_EACH (reason, json_object_get(gpu, "throttled"))
        base_append(reasons, sizeof reasons, "%s%s", reason_at ? ", " : "",
                    json_string_value(reason));
    fputs("  ", pen->file);
    paint(pen, reasons[0] ? YELLOW : "", 0, reasons[0] ? reasons : "no");
    fputc('\n', pen->file);
}

static void
print_parts(const struct pen *pen, const json_t *view, const char *key, const char *heading,
            void (*print)(const struct pen *pen, const char *node, const json_t *part)) {
    bool first = true;
    JSON_EACH (node, json_object_get(view, "nodes")) {
        JSON_EACH (part, json_object_get(node, key)) {
            if (first) {
                fputc('\n', pen->file);
                print_heading(pen, "", heading);
            }
            first = false;
            print(pen, part_at ? "" : cli_text_at(node, "name"), part);
        }
    }
}

void top_table_print(FILE *file, const json_t *view, bool coloured) {
    struct pen pen = {file, coloured, 5};
    const json_t *nodes = json_object_get(view, "nodes");
    const json_t *comms = json_object_get(view, "communicators");
    bool degraded = cli_flag_at(view, "degraded");
    fprintf(file, "%zu node%s, %zu communicator%s: ", json_array_size(nodes),
            json_array_size(nodes) == 1 ? "" : "s", json_array_size(comms),
            json_array_size(comms) == 1 ? "" : "s");
    paint(&pen, degraded ? RED : GREEN, 0, degraded ? "degraded" : "healthy");
    fputc('\n', file);
    JSON_EACH (problem, json_object_get(view, "problems")) {
        paint(&pen, RED, 2, "!");
        fprintf(file, "%s\n", json_string_value(problem));
    }
    JSON_EACH (node, nodes) {
        pen.name_width = MAX(pen.name_width, (int)strlen(cli_text_at(node, "name")));
        if (cli_number_at(node, "hidden_processes"))
            fprintf(file,
                    "  %s has %jd processes on Braid that are another user's; --sudo shows them\n",
                    cli_text_at(node, "name"), (intmax_t)cli_number_at(node, "hidden_processes"));
    }
    JSON_EACH (comm, comms)
        print_comm(&pen, comm);
    print_parts(&pen, view, "halves",
                "HALF            PORT  STATE  OUT Gb/s   IN Gb/s  ERRORS  FAILOVERS", print_half);
    print_parts(&pen, view, "gpus", "GPU CELSIUS   WATTS     MHz  THROTTLED", print_gpu);
}
