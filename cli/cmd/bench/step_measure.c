/* Times and checks a model's steps. A server waits for each step, so each is timed alone. That also
 * lets every one have new data, and be checked. */
#include "cmd/bench/step.h"

#include <stdlib.h>

/* A step in one library. */
struct runner {
    struct bench_rank *self;
    const struct library *library;
    const struct step *step;
    struct trial *trials; /* for each of its calls */
    struct device_graph graph;
};

static void barrier(const struct runner *runner) {
    bench_exchange(runner->self, runner->library, NULL, 0, NULL);
}

/* Gives the time on this rank. */
static struct bench_figure run_once(const struct runner *runner) {
    struct bench_rank *self = runner->self;
    const struct step *step = runner->step;
    for (uint32_t i = 0; i < step->call_count; i++)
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
    for (uint32_t i = 0; self->options->checks && i < step->call_count; i++)
        trial_verify(&runner->trials[i], step->calls[i].repeats);
    return figure;
}

static void runner_open(struct runner *runner, const struct pattern *patterns, bool in_graph) {
    struct bench_rank *self = runner->self;
    const struct step *step = runner->step;
    runner->trials = cli_allocate(step->call_count, sizeof *runner->trials);
    for (uint32_t i = 0; i < step->call_count; i++) {
        const struct step_call *call = &step->calls[i];
        runner->trials[i] = (struct trial){.self = self,
                                           .library = runner->library,
                                           .pattern = &patterns[call->data],
                                           .row = &call->row,
                                           .op = ncclSum,
                                           .send = self->send + call->offset,
                                           .receive = self->receive + call->offset,
                                           .cells = call->cells};
    }
    if (in_graph) {
        run_once(runner); /* A library may connect the ranks at the first call of each kind. */
        device_begin_capture(&self->device);
        step_issue_layers(step, runner->trials);
        runner->graph = device_end_capture(&self->device);
    }
    /* A graph's first launch also uploads it. */
    uint32_t warmups = MAX(self->options->warmups, (uint32_t)in_graph);
    warmups = bench_within_batch_bytes(self->options, step->total_bytes, warmups, 1);
    for (uint32_t i = 0; i < warmups; i++)
        run_once(runner);
}

/* Gives the wrong elements of all ranks. */
static uint64_t runner_close(const struct runner *runner) {
    struct bench_figure own = {0};
    for (uint32_t i = 0; i < runner->step->call_count; i++)
        own.wrong += runner->trials[i].wrong;
    if (runner->graph.instance)
        device_forget(runner->graph);
    free(runner->trials);
    return figure_pool(runner->self, own).wrong;
}

static struct bench_figure time_round(const struct runner *runner, uint32_t iterations) {
    struct bench_figure *figures = cli_allocate(iterations, sizeof *figures);
    for (uint32_t i = 0; i < iterations; i++)
        figures[i] = run_once(runner);
    struct bench_figure own = figure_median(figures, iterations);
    free(figures);
    return figure_pool(runner->self, own);
}

static void measure(struct bench_rank *self, const struct step *step,
                    const struct pattern *patterns, bool in_graph, struct bench_row *row) {
    const struct bench_options *options = self->options;
    uint32_t count = options->library_count;
    struct runner runners[BENCH_LIBRARIES_MAX];
    struct bench_figure *times = cli_allocate((size_t)count * options->rounds, sizeof *times);
    row->iterations = bench_within_batch_bytes(options, step->total_bytes, options->iterations, 2);
    for (uint32_t i = 0; i < count; i++) {
        runners[i] = (struct runner){self, &self->libraries[i], .step = step};
        runner_open(&runners[i], patterns, in_graph);
    }
    /* The libraries take turns, and turns at going first, so that drift falls on all alike. */
    for (uint32_t turn = 0; turn < options->rounds * count; turn++) {
        uint32_t round = turn / count;
        uint32_t i = (round + turn) % count;
        times[i * options->rounds + round] = time_round(&runners[i], row->iterations);
    }
    for (uint32_t i = 0; i < count; i++) {
        struct bench_figure *figure = &row->figures[i][BENCH_OUT_OF_PLACE];
        *figure = figure_median(&times[(size_t)i * options->rounds], options->rounds);
        figure->wrong = runner_close(&runners[i]);
    }
    free(times);
}

static void run_step(struct bench_rank *self, struct step *step, const struct pattern *patterns,
                     struct bench_report *report) {
    struct bench_row row = {0};
    bool in_graph = self->device.is_gpu && !self->options->model.eager &&
                    step->batch == STEP_DECODE && step_has_layers(step);
    for (uint32_t i = 0; i < step->call_count; i++) {
        step->calls[i].row.call.rank = (int)self->rank;
        step->calls[i].row.call.stream = self->device.stream;
    }
    self->doing = model_mode_names[step->mode];
    measure(self, step, patterns, in_graph, &row);
    if (self->rank == 0)
        step_report_row(report, step, in_graph, &row);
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
        step_report_heading(report);
    struct step step;
    for (uint32_t index = 0; step_make(options, index, &step); index++) {
        run_step(self, &step, patterns, report);
        free(step.calls);
    }
    for (enum step_data data = 0; data < STEP_DATA_KINDS; data++)
        pattern_free(&patterns[data]);
}
