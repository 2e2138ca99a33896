/* The rows of a model's steps, for report.c's table or JSON. */
#include "cmd/bench/step.h"

void step_report_heading(const struct bench_report *report) {
    const struct bench_options *options = report->self->options;
    if (options->json)
        return;
    fprintf(report->file, "#\n#%17s %8s %7s %6s %6s %12s %12s %7s", "step", "batch", "tokens",
            "graph", "calls", "size(B)", "time(us)", "#wrong");
    if (options->library_count > 1)
        fprintf(report->file, " %12s %6s %7s", "against(us)", "ratio", "#wrong");
    fputc('\n', report->file);
    fflush(report->file);
}

static void print_row(const struct bench_report *report, const struct step *step, bool in_graph,
                      const struct bench_row *row) {
    const struct bench_options *options = report->self->options;
    const struct bench_figure *own = &row->figures[0][BENCH_OUT_OF_PLACE];
    fprintf(report->file, "%18s %8s %7u %6s %6ju %12ju %12.1f", model_mode_names[step->mode],
            step_batch_names[step->batch], step->tokens, in_graph ? "yes" : "no",
            (uintmax_t)step->total_calls, (uintmax_t)step->total_bytes, own->microseconds);
    bench_report_wrong(report, own);
    if (options->library_count > 1) {
        struct bench_figure other = bench_report_rival(options, row, BENCH_OUT_OF_PLACE);
        fprintf(report->file, " %12.1f %6.2f", other.microseconds,
                other.microseconds / own->microseconds);
        bench_report_wrong(report, &other);
    }
    fputc('\n', report->file);
    fflush(report->file);
}

void step_report_row(struct bench_report *report, const struct step *step, bool in_graph,
                     const struct bench_row *row) {
    const struct bench_options *options = report->self->options;
    bench_report_count(report, row);
    if (!options->json) {
        print_row(report, step, in_graph, row);
        return;
    }
    json_t *object =
        json_pack("{s:s, s:s, s:i, s:b, s:I, s:I, s:i}", "operation", model_mode_names[step->mode],
                  "batch", step_batch_names[step->batch], "tokens", step->tokens, "graph", in_graph,
                  "calls", (json_int_t)step->total_calls, "size", (json_int_t)step->total_bytes,
                  "iterations", row->iterations);
    json_object_update_new(object, bench_report_figures(options, row, BENCH_OUT_OF_PLACE));
    bench_report_json_row(report, object);
}
