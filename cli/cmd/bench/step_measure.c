/* Times and checks a model's steps. A server waits for each step, so each is timed alone. That also
 * lets every one have new data, and be checked. */
#include "cmd/bench/report.h"

#include <stdlib.h>

/* A step in one library. */
struct runner {
    struct bench_rank *self;
    const struct library *library;
    const struct step *step;
    struct trial *trials; /* for each of its calls */
    uint32_t iterations;
    struct device_graph graph;
};

static void barrier(const struct runner *runner) {
    bench_exchange(runner->self, runner->library, NULL, 0, NULL);
}

/* Gives the time on this rank. */
static struct bench_figure run_once(const struct runner *runner) {
    struct bench_rank *self = runner->self;
    const struct step *step = runner->step;
    for (uint32_t i = 0; i < step->calls.count; i++)
        trial_fill(&runner->trials[i]);
    barrier(runner);

    int64_t start = base_now();
    if (runner->graph.instance) {
        device_replay(&self->device, runner->graph);
        /* With NCCL_GRAPH_MIXING_SUPPORT=0, NCCL forbids a call while a graph is still running. */
        bench_wait(self, runner->library);
    } else {
        step_issue_layers(step, runner->trials);
    }
    step_issue_tail(step, runner->trials);
    bench_wait(self, runner->library);
    struct bench_figure figure = {.microseconds = (double)(base_now() - start) / MICROSECOND};

    /* No rank may take a core or the GPU for checking while another is still being timed. */
    barrier(runner);
    for (uint32_t i = 0; self->options->checks && i < step->calls.count; i++)
        trial_verify(&runner->trials[i], step->calls.items[i].repeats);
    return figure;
}

static void runner_open(struct runner *runner, const struct pattern *patterns) {
    struct bench_rank *self = runner->self;
    const struct step *step = runner->step;
    runner->trials = cli_allocate(step->calls.count, sizeof *runner->trials);
    for (uint32_t i = 0; i < step->calls.count; i++) {
        const struct step_call *call = &step->calls.items[i];
        runner->trials[i] =
            (struct trial){self,          runner->library,        &patterns[call->data], &call->row,
                           .op = ncclSum, .offset = call->offset, .cells = call->cells};
    }
    if (step->in_graph) {
        run_once(runner); /* A library may connect the ranks at the first call of each kind. */
        device_begin_capture(&self->device);
        step_issue_layers(step, runner->trials);
        runner->graph = device_end_capture(&self->device);
    }
    /* A graph's first launch also uploads it. */
    uint32_t warmups = MAX(self->options->warmups, (uint32_t)step->in_graph);
    warmups = bench_within_batch_bytes(self->options, step->total_bytes, warmups, 1);
    for (uint32_t i = 0; i < warmups; i++)
        run_once(runner);
}

/* Gives the wrong elements of all ranks. */
static uint64_t runner_close(const struct runner *runner) {
    uint64_t wrong = 0;
    for (uint32_t i = 0; i < runner->step->calls.count; i++)
        wrong += runner->trials[i].wrong;
    device_forget(runner->graph);
    free(runner->trials);
    return figure_sum_wrong(runner->self, wrong);
}

static struct bench_figure time_round(void *runners, size_t library) {
    const struct runner *runner = (struct runner *)runners + library;
    struct bench_figure *figures = cli_allocate(runner->iterations, sizeof *figures);
    for (uint32_t i = 0; i < runner->iterations; i++)
        figures[i] = run_once(runner);
    struct bench_figure middle = figure_median(figures, runner->iterations);
    free(figures);
    return middle;
}

static void run_step(struct bench_rank *self, struct step *step, const struct pattern *patterns,
                     struct bench_report *report) {
    const struct bench_options *options = self->options;
    struct runner runners[BENCH_LIBRARIES_MAX];
    struct bench_row row = {
        .step = step,
        .iterations = bench_within_batch_bytes(options, step->total_bytes, options->iterations, 2)};
    step->in_graph = self->device.is_gpu && !options->model.eager && step->batch == STEP_DECODE &&
                     step_has_layers(step);
    self->doing = model_mode_names[step->mode];
    for (uint32_t i = 0; i < options->library_count; i++) {
        runners[i] = (struct runner){self, &self->libraries[i], step, .iterations = row.iterations};
        runner_open(&runners[i], patterns);
    }
    figure_by_turns(self, time_round, runners, &row, BENCH_OUT_OF_PLACE);
    for (uint32_t i = 0; i < options->library_count; i++)
        row.figures[i][BENCH_OUT_OF_PLACE].wrong = runner_close(&runners[i]);
    if (self->rank == 0)
        bench_report_row(report, &row);
}

void step_run_all(struct bench_rank *self, struct bench_report *report) {
    const struct bench_options *options = self->options;
    struct pattern patterns[STEP_DATA_KINDS];
    for (enum step_data data = 0; data < STEP_DATA_KINDS; data++) {
        enum reduction reduction = data == STEP_SUMMED ? REDUCTION_SUM : REDUCTION_NONE;
        if (data <= STEP_MOVED)
            bench_data_make(options, step_data_type(options, data), reduction, &patterns[data]);
        else
            pattern_make(step_data_type(options, data), reduction, options->ranks, &patterns[data]);
    }
    if (self->rank == 0)
        bench_report_heading(report, NULL);
    struct steps steps = step_list(options);
    ARRAY_EACH (step, steps)
        run_step(self, step, patterns, report);
    for (enum step_data data = 0; data < STEP_DATA_KINDS; data++)
        pattern_free(&patterns[data]);
}
