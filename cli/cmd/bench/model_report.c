/* The model, for the head of report.c's table or JSON. */
#include "cmd/bench/bench.h"

static json_t *json_of_model(const struct bench_options *options) {
    const struct model_options *model = &options->model;
    json_t *object =
        json_pack("{s:o, s:s}", "path", model->path ? cli_json_text(model->path) : json_null(),
                  "type", element_types[options->type].name);
    for (enum model_field field = 0; field < MODEL_FIELDS; field++)
        json_object_set_new(object, model_fields[field].key,
                            model->shape[field] ? json_integer(model->shape[field]) : json_null());
    return object;
}

void bench_report_model(const struct bench_report *report) {
    const struct bench_options *options = report->self->options;
    const struct model_options *model = &options->model;
    if (report->json) {
        json_object_set_new(report->json, "model", json_of_model(options));
        return;
    }
    fprintf(report->file, "# Model: %s", element_types[options->type].name);
    for (enum model_field field = 0; field < MODEL_FIELDS; field++)
        if (model->shape[field])
            fprintf(report->file, ", %s %u", model_fields[field].flag, model->shape[field]);
    if (model->path)
        fprintf(report->file, " (%s)", cli_printable(model->path));
    fputc('\n', report->file);
}
