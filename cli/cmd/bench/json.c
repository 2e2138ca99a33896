/* The report, for --json and --json-lines. */
#include "cmd/bench/report.h"

#include <math.h>

static json_t *json_of_wrong(const struct bench_options *options, uint64_t wrong) {
    return options->checks ? json_integer((json_int_t)wrong) : json_null();
}

static json_t *json_of_library(const struct library *library) {
    return json_pack("{s:o, s:o, s:o}", "name", cli_json_text(library->name), "path",
                     cli_json_text(library->path), "settings",
                     schema_pack(&texts_schema, &library->choice->settings));
}

static json_t *json_of_model(const struct bench_options *options) {
    const struct model_options *model = &options->model;
    json_t *object = json_object();
    cli_set_text(object, "path", model->path);
    cli_set_text(object, "type", element_types[options->type].name);
    for (enum model_field field = 0; field < MODEL_FIELDS; field++)
        json_object_set_new(object, model_fields[field].key,
                            model->shape[field] ? json_integer(model->shape[field]) : json_null());
    return object;
}

json_t *bench_json_run(const struct bench_report *report) {
    const struct bench_rank *self = report->self;
    const struct bench_options *options = report->options;
    json_t *members = json_array();
    json_t *others = json_array();
    for (uint32_t i = 1; i < options->library_count; i++)
        json_array_append_new(others, json_of_library(&self->libraries[i]));
    for (uint32_t rank = 0; rank < options->ranks; rank++) {
        const struct bench_member *member = &report->members[rank];
        json_array_append_new(members, json_pack("{s:o, s:i, s:o}", "host",
                                                 cli_json_text(member->host), "pid", member->pid,
                                                 "device", cli_json_text(member->device.name)));
    }
    return json_pack("{s:s, s:o, s:i, s:s, s:o, s:O*, s:o, s:i, s:i, s:i, s:i, s:i, s:i, s:b, s:o, "
                     "s:o, s:o, s:o*, s:o*, s:i, s:i}",
                     "operation", options->names, "data",
                     cli_json_text(options->data ? options->data : "pattern"), "ranks",
                     options->ranks, "device", self->device.is_gpu ? "gpu" : "cpu", "library",
                     json_of_library(&self->libraries[0]), "against", json_array_get(others, 0),
                     "others", others, "pause_ms", options->pause_ms, "iterations",
                     options->iterations, "warmups", options->warmups, "grouped", options->grouped,
                     "graph_replays", options->replays, "rounds", options->rounds, "separate_hosts",
                     self->hosts_separated, "members", members, "paths",
                     schema_pack(&bench_paths_schema, &report->paths), "notes",
                     schema_pack(&texts_schema, &report->notes), "rows", report->rows, "model",
                     options->model.mode_count ? json_of_model(options) : NULL, "gap_us",
                     options->gap_us, "multiprocessors", self->device.multiprocessors);
}

json_t *bench_json_document(const struct bench_report *report) {
    json_t *document = bench_json_run(report);
    if (report->options->operation_count)
        json_object_set_new(document, "mean_busbw", json_real(report->mean_bus_bandwidth));
    if (report->options->library_count > 1)
        json_object_set_new(document, "mean_ratio", json_real(report->mean_ratio));
    if (report->later_paths.count)
        json_object_set_new(document, "later_paths",
                            schema_pack(&bench_paths_schema, &report->later_paths));
    json_object_set_new(document, "wrong", json_of_wrong(report->options, report->all_wrong));
    return document;
}

static json_t *json_of_bytes(const struct bench_figure *figure, double bytes) {
    return figure->has_traffic ? json_integer(llround(bytes)) : json_null();
}

static json_t *json_of_figure(const struct bench_options *options,
                              const struct bench_figure *figure) {
    if (options->model.mode_count)
        return json_pack("{s:f, s:o}", "time_us", figure->microseconds, "wrong",
                         json_of_wrong(options, figure->wrong));
    return json_pack("{s:f, s:f, s:o*, s:f, s:f, s:o, s:o, s:o}", "time_us", figure->microseconds,
                     "host_us", figure->host_microseconds, "quiet_cpu",
                     options->pause_ms ? json_real(figure->quiet_cpu) : NULL, "algbw",
                     figure->algorithm_bandwidth, "busbw", figure->bus_bandwidth, "wrong",
                     json_of_wrong(options, figure->wrong), "payload_bytes",
                     json_of_bytes(figure, figure->payload_bytes), "wire_bytes",
                     json_of_bytes(figure, figure->wire_bytes));
}

static json_t *json_of_place(const struct bench_options *options, const struct bench_row *row,
                             enum bench_place place) {
    json_t *figure = json_of_figure(options, &row->figures[0][place]);
    if (options->library_count == 1)
        return figure;
    json_t *others = json_array();
    for (uint32_t i = 1; i < options->library_count; i++)
        json_array_append_new(others, json_of_figure(options, &row->figures[i][place]));
    json_object_set_new(figure, "against", json_of_figure(options, &row->rivals[place]));
    json_object_set_new(figure, "others", others);
    json_object_set_new(figure, "ratio", json_real(row->ratios[place]));
    return figure;
}

static json_t *json_of_step(const struct bench_options *options, const struct bench_row *row) {
    const struct step *step = row->step;
    json_t *object =
        json_pack("{s:s, s:s, s:i, s:b, s:I, s:I, s:i}", "operation", model_mode_names[step->mode],
                  "batch", step_batch_names[step->batch], "tokens", step->tokens, "graph",
                  step->in_graph, "calls", (json_int_t)step->total_calls, "size",
                  (json_int_t)step->total_bytes, "iterations", row->iterations);
    json_object_update_new(object, json_of_place(options, row, BENCH_OUT_OF_PLACE));
    return object;
}

json_t *bench_json_row(const struct bench_options *options, const struct bench_row *row) {
    if (row->step)
        return json_of_step(options, row);
    return json_pack("{s:s, s:i, s:I, s:I, s:s, s:s, s:i, s:o, s:o}", "operation",
                     row->operation->name, "iterations", row->iterations, "size",
                     (json_int_t)row->bytes, "count", (json_int_t)row->call.count, "type",
                     element_types[row->call.type].name, "redop", reduction_names[row->reduction],
                     "root", row->call.root, "out_of_place",
                     json_of_place(options, row, BENCH_OUT_OF_PLACE), "in_place",
                     row->has_in_place ? json_of_place(options, row, BENCH_IN_PLACE) : json_null());
}
