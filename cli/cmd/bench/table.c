/* The report, for people. Every line but a row starts with '#'. */
#include "cmd/bench/report.h"

static void print_library(FILE *file, const char *role, const struct library *library) {
    fprintf(file, "# %s: %s (%s)", role, library->name, library->path);
    ARRAY_EACH (setting, library->choice->settings)
        fprintf(file, " %s", *setting);
    fputc('\n', file);
}

static void print_model(FILE *file, const struct bench_options *options) {
    const struct model_options *model = &options->model;
    fprintf(file, "# Model: %s", element_types[options->type].name);
    for (enum model_field field = 0; field < MODEL_FIELDS; field++)
        if (model->shape[field])
            fprintf(file, ", %s %u", model_fields[field].flag, model->shape[field]);
    if (model->path)
        fprintf(file, " (%s)", cli_printable(model->path));
    fputc('\n', file);
}

/* Pairs that have the same share a line. */
static void print_paths(FILE *file, const char *title, struct bench_paths paths) {
    struct pairs lines = {0};
    ARRAY_EACH (path, paths) {
        struct pair *line = ARRAY_PUT(lines, path->over);
        line->value = cli_join(line->value, ", ", cli_format("%jd-%jd", path->from, path->to));
    }
    ARRAY_EACH (line, lines)
        fprintf(file, "# %s %s: %s\n", title, line->value, line->name);
}

void bench_table_begin(const struct bench_report *report) {
    const struct bench_member *members = report->members;
    const struct bench_options *options = report->options;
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
    if (options->gap_us)
        fprintf(file, ", with gaps of %u us taken off", options->gap_us);
    if (options->rounds > 1)
        fprintf(file, ", the median of %u rounds", options->rounds);
    fputc('\n', file);
    if (options->model.mode_count)
        print_model(file, options);
    fprintf(file, "# Data: %s\n", options->data ? options->data : "pattern");
    if (options->error_percent)
        fprintf(file, "# Sums may have a root mean square error of %u%%\n", options->error_percent);
    for (uint32_t i = 0; i < options->library_count; i++)
        print_library(file, i ? "Against" : "Library", &libraries[i]);
    if (options->library_count > 1)
        fprintf(file, "# A ratio is the %s time over the first library's\n",
                options->library_count > 2 ? "best of the others'" : "other's");
    for (uint32_t rank = 0; rank < options->ranks; rank++)
        fprintf(file, "# Rank %u: process %d on %s, %s\n", rank, members[rank].pid,
                members[rank].host, members[rank].device.name);
    print_paths(file, "Paths", report->paths);
    ARRAY_EACH (note, report->notes)
        fprintf(file, "# Note: %s\n", *note);
}

static void print_heading(const struct bench_report *report) {
    FILE *file = report->file;
    bool against = report->options->library_count > 1;
    fprintf(file, "#\n#%47s%23s%13s%21s", "", "out-of-place", "", "in-place");
    if (against)
        fprintf(file, "%15s%26s%26s", "", "against, out-of-place", "against, in-place");
    fprintf(file, "\n#%11s %12s %8s %7s %5s", "size", "count", "type", "redop", "root");
    for (int place = 0; place < BENCH_PLACES; place++)
        fprintf(file, " %11s %7s %7s %7s", "time", "algbw", "busbw", "#wrong");
    for (int place = 0; against && place < BENCH_PLACES; place++)
        fprintf(file, " %11s %6s %7s", "time", "ratio", "#wrong");
    if (report->options->host_time)
        fprintf(file, " %9s", "host(us)");
    if (report->options->pause_ms)
        fprintf(file, " %9s", "quiet(%)");
    if (report->options->data)
        fprintf(file, " %12s %12s", "payload(B)", "wire(B)");
    if (report->options->data && against)
        fprintf(file, " %12s", "against(B)");
    fprintf(file, "\n#%11s %12s %22s", "(B)", "(elements)", "");
    for (int place = 0; place < BENCH_PLACES; place++)
        fprintf(file, "%*s %7s %7s", place ? 20 : 12, "(us)", "(GB/s)", "(GB/s)");
    if (against)
        fprintf(file, "%20s%27s", "(us)", "(us)");
}

void bench_table_heading(const struct bench_report *report, const struct operation *operation) {
    if (report->options->operation_count > 1)
        fprintf(report->file, "#\n# %s\n", operation->name);
    if (operation)
        print_heading(report);
    else
        fprintf(report->file, "#\n#%17s %8s %7s %6s %6s %12s %12s %7s", "step", "batch", "tokens",
                "graph", "calls", "size(B)", "time(us)", "#wrong");
    if (!operation && report->options->library_count > 1)
        fprintf(report->file, " %12s %6s %7s", "against(us)", "ratio", "#wrong");
    fputc('\n', report->file);
}

static void print_wrong(const struct bench_report *report, const struct bench_figure *figure) {
    if (report->options->checks)
        fprintf(report->file, " %7ju", figure->wrong);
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

static void print_rival(const struct bench_report *report, const struct bench_row *row,
                        enum bench_place place) {
    const struct bench_figure *rival = &row->rivals[place];
    fprintf(report->file, row->step ? " %12.1f %6.2f" : " %11.2f %6.2f", rival->microseconds,
            row->ratios[place]);
    print_wrong(report, rival);
}

static void print_call(const struct bench_report *report, const struct bench_row *row) {
    const struct bench_options *options = report->options;
    const struct bench_figure *own = &row->figures[0][BENCH_OUT_OF_PLACE];
    const struct bench_figure *rival = &row->rivals[BENCH_OUT_OF_PLACE];
    FILE *file = report->file;
    fprintf(file, "%12ju %12zu %8s %7s %5d", row->bytes, row->call.count,
            element_types[row->call.type].name, reduction_names[row->reduction], row->call.root);
    for (enum bench_place place = 0; place < BENCH_PLACES; place++) {
        const struct bench_figure *figure = &row->figures[0][place];
        if (!bench_row_has(row, place)) {
            fprintf(file, " %11s %7s %7s %7s", "N/A", "N/A", "N/A", "N/A");
            continue;
        }
        fprintf(file, " %11.2f", figure->microseconds);
        print_bandwidth(file, figure->algorithm_bandwidth);
        print_bandwidth(file, figure->bus_bandwidth);
        print_wrong(report, figure);
    }
    for (enum bench_place place = 0; options->library_count > 1 && place < BENCH_PLACES; place++) {
        if (bench_row_has(row, place))
            print_rival(report, row, place);
        else
            fprintf(file, " %11s %6s %7s", "N/A", "N/A", "N/A");
    }
    if (options->host_time)
        fprintf(file, " %9.2f", own->host_microseconds);
    if (options->pause_ms)
        fprintf(file, " %9.1f", 100 * own->quiet_cpu);
    if (!options->data)
        return;
    print_bytes(file, own->has_traffic, own->payload_bytes);
    print_bytes(file, own->has_traffic, own->wire_bytes);
    if (options->library_count > 1)
        print_bytes(file, rival->has_traffic, rival->wire_bytes);
}

static void print_step(const struct bench_report *report, const struct bench_row *row) {
    const struct step *step = row->step;
    const struct bench_figure *own = &row->figures[0][BENCH_OUT_OF_PLACE];
    fprintf(report->file, "%18s %8s %7u %6s %6ju %12ju %12.1f", model_mode_names[step->mode],
            step_batch_names[step->batch], step->tokens, step->in_graph ? "yes" : "no",
            step->total_calls, step->total_bytes, own->microseconds);
    print_wrong(report, own);
    if (report->options->library_count > 1)
        print_rival(report, row, BENCH_OUT_OF_PLACE);
}

void bench_table_row(const struct bench_report *report, const struct bench_row *row) {
    (row->step ? print_step : print_call)(report, row);
    fputc('\n', report->file);
    fflush(report->file);
}

void bench_table_end(const struct bench_report *report) {
    const struct bench_options *options = report->options;
    fputs("#\n", report->file);
    print_paths(report->file, "By the end, paths", report->later_paths);
    if (options->operation_count)
        fprintf(report->file, "# Mean bus bandwidth: %.4g GB/s\n", report->mean_bus_bandwidth);
    if (options->library_count > 1)
        fprintf(report->file, "# Geometric mean of the ratios: %.2f\n", report->mean_ratio);
    for (uint32_t i = 0; options->checks && i < options->library_count; i++)
        fprintf(report->file, "# Wrong values%s: %ju %s\n", i ? " from the other library" : "",
                report->wrong[i], report->wrong[i] ? "FAILED" : "OK");
}
