/* The table, or the same as JSON. In the table every line but a row starts with '#'. */
#include "cmd/bench/step.h"

#include <math.h>
#include <string.h>

static const char *const place_keys[BENCH_PLACES] = {"out_of_place", "in_place"};

static bool has_place(const struct bench_row *row, enum bench_place place) {
    return place == BENCH_OUT_OF_PLACE || row->has_in_place;
}

static const char *data_name(const struct bench_options *options) {
    return options->data ? options->data : "pattern";
}

/* Both bandwidths are in GB/s. */
static double algorithm_bandwidth(const struct bench_row *row, const struct bench_figure *figure) {
    return (double)row->bytes / figure->microseconds / 1e3;
}

static double bus_bandwidth(const struct bench_options *options, const struct bench_row *row,
                            const struct bench_figure *figure) {
    int passes = row->operation->passes;
    double factor = passes ? (double)passes * (options->ranks - 1) / options->ranks : 1;
    return algorithm_bandwidth(row, figure) * factor;
}

struct bench_figure bench_report_rival(const struct bench_options *options,
                                       const struct bench_row *row, enum bench_place place) {
    struct bench_figure best = row->figures[1][place];
    for (uint32_t i = 2; i < options->library_count; i++) {
        uint64_t wrong = best.wrong + row->figures[i][place].wrong;
        if (row->figures[i][place].microseconds < best.microseconds)
            best = row->figures[i][place];
        best.wrong = wrong;
    }
    return best;
}

/* Above 1 where the first library is the faster. */
static double ratio(const struct bench_options *options, const struct bench_row *row,
                    enum bench_place place) {
    return bench_report_rival(options, row, place).microseconds /
           row->figures[0][place].microseconds;
}

static double mean_ratio(const struct bench_report *report) {
    return exp(report->log_ratio_sum / (double)report->figure_count);
}

static bool take_turns_on_a_gpu(const struct bench_member *members, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        const struct device_identity *device = &members[i].device;
        for (uint32_t j = 0; j < i && !device->has_mps; j++)
            if (memcmp(device->uuid, members[j].device.uuid, sizeof device->uuid) == 0)
                return true;
    }
    return false;
}

static void note(const struct bench_report *report, const char *text) {
    if (report->json)
        json_array_append_new(json_object_get(report->json, "notes"), json_string(text));
    else
        fprintf(report->file, "# Note: %s\n", text);
}

static void add_notes(const struct bench_report *report, const struct bench_member *members) {
    const struct bench_rank *self = report->self;
    if (self->device.is_gpu && take_turns_on_a_gpu(members, self->options->ranks))
        note(report, "ranks share a GPU without MPS, so they take turns on it. The results are "
                     "right, but very slow. For real times, first run nvidia-cuda-mps-control -d.");
    if (self->hosts_separated && !self->options->separate_hosts)
        note(report, "NCCL takes one rank of a host on each GPU, so --separate-hosts is in force, "
                     "for every library.");
    else if (self->hosts_separated)
        note(report, "each rank counts as a separate host, so they share no memory.");
    if (!self->options->checks)
        note(report, "results are not checked (-c 0).");
}

/* The table */

static void print_heading(const struct bench_report *report) {
    FILE *file = report->file;
    bool against = report->self->options->library_count > 1;
    fprintf(file, "#\n#%47s%23s%13s%21s", "", "out-of-place", "", "in-place");
    if (against)
        fprintf(file, "%15s%26s%26s", "", "against, out-of-place", "against, in-place");
    fprintf(file, "\n#%11s %12s %8s %7s %5s", "size", "count", "type", "redop", "root");
    for (int place = 0; place < BENCH_PLACES; place++)
        fprintf(file, " %11s %7s %7s %7s", "time", "algbw", "busbw", "#wrong");
    for (int place = 0; against && place < BENCH_PLACES; place++)
        fprintf(file, " %11s %6s %7s", "time", "ratio", "#wrong");
    if (report->self->options->host_time)
        fprintf(file, " %9s", "host(us)");
    if (report->self->options->pause_ms)
        fprintf(file, " %9s", "quiet(%)");
    if (report->self->options->data)
        fprintf(file, " %12s %12s", "payload(B)", "wire(B)");
    if (report->self->options->data && against)
        fprintf(file, " %12s", "against(B)");
    fprintf(file, "\n#%11s %12s %22s", "(B)", "(elements)", "");
    for (int place = 0; place < BENCH_PLACES; place++)
        fprintf(file, "%*s %7s %7s", place ? 20 : 12, "(us)", "(GB/s)", "(GB/s)");
    if (against)
        fprintf(file, "%20s%27s", "(us)", "(us)");
    fputc('\n', file);
}

static void print_library(FILE *file, const char *role, const struct library *library) {
    fprintf(file, "# %s: %s (%s)", role, library->name, library->path);
    for (uint32_t i = 0; i < library->choice->setting_count; i++)
        fprintf(file, " %s", library->choice->settings[i]);
    fputc('\n', file);
}

static void print_run(const struct bench_report *report, const struct bench_member *members) {
    const struct bench_options *options = report->self->options;
    const struct library *libraries = report->self->libraries;
    FILE *file = report->file;
    fprintf(file, "# %s on %u rank%s: %u iterations after %u to warm up", options->names,
            options->ranks, options->ranks > 1 ? "s" : "", options->iterations, options->warmups);
    if (options->grouped > 1)
        fprintf(file, ", in groups of %u calls", options->grouped);
    if (options->batch_bytes)
        fprintf(file, ", or fewer of large sizes");
    if (options->pause_ms)
        fprintf(file, ", each %s after %u ms of quiet", options->replays ? "replayed" : "alone",
                options->pause_ms);
    else if (options->replays)
        fprintf(file, ", replayed %u times from a graph", options->replays);
    if (options->rounds > 1)
        fprintf(file, ", the median of %u rounds", options->rounds);
    fputc('\n', file);
    if (options->model.mode_count)
        bench_report_model(report);
    fprintf(file, "# Data: %s\n", data_name(options));
    for (uint32_t i = 0; i < options->library_count; i++)
        print_library(file, i ? "Against" : "Library", &libraries[i]);
    if (options->library_count > 1)
        fprintf(file, "# A ratio is the %s time over the first library's\n",
                options->library_count > 2 ? "best of the others'" : "other's");
    for (uint32_t rank = 0; rank < options->ranks; rank++)
        fprintf(file, "# Rank %u: process %d on %s, %s\n", rank, members[rank].pid,
                members[rank].host, members[rank].device.name);
}

void bench_report_wrong(const struct bench_report *report, const struct bench_figure *figure) {
    if (report->self->options->checks)
        fprintf(report->file, " %7ju", (uintmax_t)figure->wrong);
    else
        fprintf(report->file, " %7s", "N/A");
}

static void print_bandwidth(FILE *file, double bandwidth) {
    fprintf(file, " %7.*f", bandwidth < 1 ? 4 : 2, bandwidth);
}

static void print_bytes(FILE *file, bool known, double bytes) {
    if (known)
        fprintf(file, " %12.0f", bytes);
    else
        fprintf(file, " %12s", "N/A");
}

static void print_traffic(const struct bench_report *report, const struct bench_row *row) {
    const struct bench_figure *own = &row->figures[0][BENCH_OUT_OF_PLACE];
    print_bytes(report->file, own->has_traffic, own->payload_bytes);
    print_bytes(report->file, own->has_traffic, own->wire_bytes);
    if (report->self->options->library_count > 1) {
        struct bench_figure other =
            bench_report_rival(report->self->options, row, BENCH_OUT_OF_PLACE);
        print_bytes(report->file, other.has_traffic, other.wire_bytes);
    }
}

static void print_row(const struct bench_report *report, const struct bench_row *row) {
    const struct bench_options *options = report->self->options;
    FILE *file = report->file;
    fprintf(file, "%12ju %12zu %8s %7s %5d", (uintmax_t)row->bytes, row->call.count,
            element_types[row->call.type].name, reduction_names[row->reduction], row->call.root);
    for (enum bench_place place = 0; place < BENCH_PLACES; place++) {
        const struct bench_figure *figure = &row->figures[0][place];
        if (!has_place(row, place)) {
            fprintf(file, " %11s %7s %7s %7s", "N/A", "N/A", "N/A", "N/A");
            continue;
        }
        fprintf(file, " %11.2f", figure->microseconds);
        print_bandwidth(file, algorithm_bandwidth(row, figure));
        print_bandwidth(file, bus_bandwidth(options, row, figure));
        bench_report_wrong(report, figure);
    }
    for (enum bench_place place = 0; options->library_count > 1 && place < BENCH_PLACES; place++) {
        if (!has_place(row, place)) {
            fprintf(file, " %11s %6s %7s", "N/A", "N/A", "N/A");
            continue;
        }
        struct bench_figure other = bench_report_rival(options, row, place);
        fprintf(file, " %11.2f %6.2f", other.microseconds, ratio(options, row, place));
        bench_report_wrong(report, &other);
    }
    if (options->host_time)
        fprintf(file, " %9.2f", row->figures[0][BENCH_OUT_OF_PLACE].host_microseconds);
    if (options->pause_ms)
        fprintf(file, " %9.1f", 100 * row->figures[0][BENCH_OUT_OF_PLACE].quiet_cpu);
    if (options->data)
        print_traffic(report, row);
    fputc('\n', file);
    fflush(file);
}

static void print_verdict(const struct bench_report *report) {
    const struct bench_options *options = report->self->options;
    fputs("#\n", report->file);
    if (options->operation_count)
        fprintf(report->file, "# Mean bus bandwidth: %.4g GB/s\n",
                report->bus_sum / (double)report->figure_count);
    if (options->library_count > 1)
        fprintf(report->file, "# Geometric mean of the ratios: %.2f\n", mean_ratio(report));
    for (uint32_t i = 0; options->checks && i < options->library_count; i++)
        fprintf(report->file, "# Wrong values%s: %ju %s\n", i ? " from the other library" : "",
                (uintmax_t)report->wrong[i], report->wrong[i] ? "FAILED" : "OK");
}

/* JSON */

static json_t *json_of_wrong(const struct bench_options *options, uint64_t wrong) {
    return options->checks ? json_integer((json_int_t)wrong) : json_null();
}

static json_t *json_of_library(const struct library *library) {
    json_t *settings = json_array();
    for (uint32_t i = 0; i < library->choice->setting_count; i++)
        json_array_append_new(settings, cli_json_text(library->choice->settings[i]));
    return json_pack("{s:o, s:o, s:o}", "name", cli_json_text(library->name), "path",
                     cli_json_text(library->path), "settings", settings);
}

/* A failure to write shows at the end, in the stream's error flag. */
static void print_json_line(FILE *file, json_t *object) {
    (void)json_dumpf(object, file, JSON_COMPACT | JSON_REAL_PRECISION(6));
    json_decref(object);
    fputc('\n', file);
    fflush(file);
}

static json_t *json_of_run(const struct bench_rank *self, const struct bench_member *members) {
    const struct bench_options *options = self->options;
    json_t *ranks = json_array();
    json_t *others = json_array();
    for (uint32_t i = 1; i < options->library_count; i++)
        json_array_append_new(others, json_of_library(&self->libraries[i]));
    for (uint32_t rank = 0; rank < options->ranks; rank++)
        json_array_append_new(ranks,
                              json_pack("{s:o, s:i, s:o}", "host",
                                        cli_json_text(members[rank].host), "pid", members[rank].pid,
                                        "device", cli_json_text(members[rank].device.name)));
    return json_pack(
        "{s:s, s:o, s:i, s:s, s:o, s:O*, s:o, s:i, s:i, s:i, s:i, s:i, s:i, s:b, s:o, s:[], s:[]}",
        "operation", options->names, "data", cli_json_text(data_name(options)), "ranks",
        options->ranks, "device", self->device.is_gpu ? "gpu" : "cpu", "library",
        json_of_library(&self->libraries[0]), "against", json_array_get(others, 0), "others",
        others, "pause_ms", options->pause_ms, "iterations", options->iterations, "warmups",
        options->warmups, "grouped", options->grouped, "graph_replays", options->replays, "rounds",
        options->rounds, "separate_hosts", self->hosts_separated, "members", ranks, "notes",
        "rows");
}

static json_t *json_of_bytes(const struct bench_figure *figure, double bytes) {
    return figure->has_traffic ? json_integer(llround(bytes)) : json_null();
}

static json_t *json_of_figure(const struct bench_options *options, const struct bench_row *row,
                              const struct bench_figure *figure) {
    if (options->model.mode_count)
        return json_pack("{s:f, s:o}", "time_us", figure->microseconds, "wrong",
                         json_of_wrong(options, figure->wrong));
    return json_pack("{s:f, s:f, s:o*, s:f, s:f, s:o, s:o, s:o}", "time_us", figure->microseconds,
                     "host_us", figure->host_microseconds, "quiet_cpu",
                     options->pause_ms ? json_real(figure->quiet_cpu) : NULL, "algbw",
                     algorithm_bandwidth(row, figure), "busbw", bus_bandwidth(options, row, figure),
                     "wrong", json_of_wrong(options, figure->wrong), "payload_bytes",
                     json_of_bytes(figure, figure->payload_bytes), "wire_bytes",
                     json_of_bytes(figure, figure->wire_bytes));
}

json_t *bench_report_figures(const struct bench_options *options, const struct bench_row *row,
                             enum bench_place place) {
    json_t *figure = json_of_figure(options, row, &row->figures[0][place]);
    if (options->library_count == 1)
        return figure;
    struct bench_figure best = bench_report_rival(options, row, place);
    json_t *others = json_array();
    for (uint32_t i = 1; i < options->library_count; i++)
        json_array_append_new(others, json_of_figure(options, row, &row->figures[i][place]));
    json_object_set_new(figure, "against", json_of_figure(options, row, &best));
    json_object_set_new(figure, "others", others);
    json_object_set_new(figure, "ratio", json_real(ratio(options, row, place)));
    return figure;
}

static json_t *json_of_row(const struct bench_options *options, const struct bench_row *row) {
    json_t *object =
        json_pack("{s:s, s:i, s:I, s:I, s:s, s:s, s:i}", "operation", row->operation->name,
                  "iterations", row->iterations, "size", (json_int_t)row->bytes, "count",
                  (json_int_t)row->call.count, "type", element_types[row->call.type].name, "redop",
                  reduction_names[row->reduction], "root", row->call.root);
    for (enum bench_place place = 0; place < BENCH_PLACES; place++)
        json_object_set_new(object, place_keys[place],
                            has_place(row, place) ? bench_report_figures(options, row, place)
                                                  : json_null());
    return object;
}

void bench_report_begin(struct bench_report *report, const struct bench_member *members) {
    if (report->self->options->json) {
        report->json = json_of_run(report->self, members);
        add_notes(report, members);
        if (report->self->options->model.mode_count)
            bench_report_model(report);
        if (report->self->options->json_lines) {
            json_object_del(report->json, "rows");
            print_json_line(report->file, report->json);
            report->json = NULL;
        }
        return;
    }
    print_run(report, members);
    add_notes(report, members);
}

void bench_report_operation(const struct bench_report *report) {
    if (report->self->options->json)
        return;
    if (report->self->options->operation_count > 1)
        fprintf(report->file, "#\n# %s\n", report->self->operation->name);
    print_heading(report);
    fflush(report->file);
}

void bench_report_count(struct bench_report *report, const struct bench_row *row) {
    const struct bench_options *options = report->self->options;
    for (enum bench_place place = 0; place < BENCH_PLACES && has_place(row, place); place++) {
        if (options->operation_count)
            report->bus_sum += bus_bandwidth(options, row, &row->figures[0][place]);
        if (options->library_count > 1)
            report->log_ratio_sum += log(ratio(options, row, place));
        report->figure_count++;
        for (uint32_t i = 0; i < options->library_count; i++)
            report->wrong[i] += row->figures[i][place].wrong;
    }
}

void bench_report_json_row(const struct bench_report *report, json_t *row) {
    if (report->json)
        json_array_append_new(json_object_get(report->json, "rows"), row);
    else
        print_json_line(report->file, row);
}

void bench_report_row(struct bench_report *report, const struct bench_row *row) {
    bench_report_count(report, row);
    if (report->self->options->json)
        bench_report_json_row(report, json_of_row(report->self->options, row));
    else
        print_row(report, row);
}

int bench_report_end(struct bench_report *report) {
    uint64_t wrong = 0;
    int status = CLI_OK;
    for (uint32_t i = 0; i < BENCH_LIBRARIES_MAX; i++)
        wrong += report->wrong[i];
    if (report->json) {
        if (report->self->options->operation_count)
            json_object_set_new(report->json, "mean_busbw",
                                json_real(report->bus_sum / (double)report->figure_count));
        if (report->self->options->library_count > 1)
            json_object_set_new(report->json, "mean_ratio", json_real(mean_ratio(report)));
        json_object_set_new(report->json, "wrong", json_of_wrong(report->self->options, wrong));
        status = cli_json_print(report->file, report->json);
    } else {
        if (!report->self->options->json_lines)
            print_verdict(report);
        if (fflush(report->file) != 0 || ferror(report->file))
            status = CLI_FAIL(CLI_FAULT, "cannot write the report: %m");
    }
    return wrong ? CLI_FAULT : status;
}
