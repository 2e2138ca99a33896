/* Times and checks one row of an operation. */
#include "cmd/bench/trial.h"

#include <stdlib.h>

/* Some iterations, from the first cell on: issued afresh on each run, or captured once. */
struct batch {
    uint32_t iterations;
    bool only_gaps; /* with none of the calls */
    struct device_graph graph;
};

/* Whole groups, and enough for two of them back to back if results are checked. */
static uint64_t cell_count(const struct bench_options *options, const struct bench_row *row) {
    uint64_t fitting = TRIAL_ROOM / (trial_cell_size(row->bytes) * options->grouped);
    uint32_t in_a_batch = options->pause_ms ? 1 : row->iterations;
    return options->grouped * MAX(MIN(fitting, in_a_batch), options->checks ? 2 : 1);
}

uint32_t bench_within_batch_bytes(const struct bench_options *options, uint64_t bytes,
                                  uint32_t asked, uint32_t least) {
    if (!options->batch_bytes || !bytes)
        return asked;
    uint64_t fitting = options->batch_bytes / (bytes * options->grouped);
    return (uint32_t)MIN(asked, MAX(fitting, least));
}

uint64_t bench_buffer_size(const struct bench_options *options) {
    uint64_t group = trial_cell_size(options->most_bytes) * options->grouped;
    uint64_t all_timed = MIN(group, TRIAL_ROOM) * options->iterations;
    return MAX(group * (options->checks ? 2 : 1), MIN(all_timed, TRIAL_ROOM));
}

static void verify(struct trial *trial, const struct batch *batch) {
    trial_verify(trial, (uint64_t)batch->iterations * trial->self->options->grouped);
}

static void issue(const struct trial *trial, const struct batch *batch) {
    const struct bench_options *options = trial->self->options;
    uint64_t cell = 0;
    for (uint32_t i = 0; i < batch->iterations; i++) {
        if (options->gap_us)
            device_spin(&trial->self->device, options->gap_us);
        if (batch->only_gaps)
            continue;
        if (options->grouped > 1)
            LIBRARY_CALL(trial->library, ncclGroupStart, );
        for (uint32_t j = 0; j < options->grouped; j++) {
            struct operation_call call = trial_call(trial, cell);
            trial->row->operation->issue(trial->library, &call);
            cell = cell + 1 == trial->cells ? 0 : cell + 1;
        }
        if (options->grouped > 1)
            LIBRARY_CALL(trial->library, ncclGroupEnd, );
    }
}

static struct batch batch_make(const struct trial *trial, struct batch batch) {
    if (trial->self->options->replays) {
        device_begin_capture(&trial->self->device);
        issue(trial, &batch);
        batch.graph = device_end_capture(&trial->self->device);
    }
    return batch;
}

/* Gives the times for one call, on this rank. */
static struct bench_figure batch_run(const struct trial *trial, const struct batch *batch,
                                     uint32_t times) {
    double calls = (double)MAX(batch->iterations, 1) * trial->self->options->grouped * times;
    bench_turn_to(trial->self, trial->library);
    int64_t start = base_now();
    for (uint32_t i = 0; i < times; i++) {
        if (batch->graph.instance)
            device_replay(&trial->self->device, batch->graph);
        else
            issue(trial, batch);
    }
    int64_t issued = base_now();
    bench_wait(trial->self, trial->library);
    return (struct bench_figure){.microseconds = (double)(base_now() - start) / MICROSECOND / calls,
                                 .host_microseconds =
                                     (double)(issued - start) / MICROSECOND / calls};
}

static struct batch batch_make_warm(const struct trial *trial, uint32_t iterations) {
    const struct bench_options *options = trial->self->options;
    uint32_t warmups = bench_within_batch_bytes(options, trial->row->bytes, options->warmups, 1);
    batch_run(trial, &(struct batch){.iterations = warmups}, 1);
    struct batch batch = batch_make(trial, (struct batch){.iterations = iterations});
    if (options->replays)
        batch_run(trial, &batch, 1); /* A graph's first launch also uploads it. */
    return batch;
}

struct traffic {
    uint64_t payload, wire;
};

static struct traffic traffic_so_far(const struct library *library) {
    struct traffic traffic = {0};
    if (library->braidCommGetTraffic)
        LIBRARY_CALL(library, braidCommGetTraffic, library->comm, &traffic.payload, &traffic.wire);
    return traffic;
}

/* Only after a barrier is all of it sure to have left. So the barrier's few bytes count too. */
static void note_traffic(const struct library *library, struct traffic before, uint64_t calls,
                         struct bench_figure *figure) {
    struct traffic after = traffic_so_far(library);
    figure->has_traffic = library->braidCommGetTraffic != NULL;
    figure->payload_bytes = (double)(after.payload - before.payload) / (double)calls;
    figure->wire_bytes = (double)(after.wire - before.wire) / (double)calls;
}

static struct bench_figure time_alone(struct trial *trial) {
    uint32_t count = trial->row->iterations;
    struct bench_figure *figures = cli_allocate(count, sizeof *figures);
    struct batch batch = batch_make_warm(trial, 1);
    for (uint32_t i = 0; i < count; i++) {
        trial_fill(trial);
        double quiet_cpu = bench_pause(trial->self, trial->library);
        struct traffic before = traffic_so_far(trial->library);
        figures[i] = batch_run(trial, &batch, 1);
        figures[i].quiet_cpu = quiet_cpu;
        bench_exchange(trial->self, trial->library, NULL, 0, NULL);
        note_traffic(trial->library, before, trial->self->options->grouped, &figures[i]);
        if (trial->self->options->checks)
            verify(trial, &batch);
    }
    device_forget(batch.graph);
    struct bench_figure middle = figure_median(figures, count);
    free(figures);
    return middle;
}

/* For each call. A gap lasts longer than it spins, by its kernel's start and end. */
static double time_gaps(const struct trial *trial, uint32_t times) {
    batch_run(trial, &(struct batch){.iterations = 1, .only_gaps = true}, 1); /* loads the kernel */
    struct batch gaps =
        batch_make(trial, (struct batch){.iterations = trial->row->iterations, .only_gaps = true});
    double first = batch_run(trial, &gaps, times).microseconds;
    double second = batch_run(trial, &gaps, times).microseconds;
    device_forget(gaps.graph);
    return MIN(first, second);
}

static struct bench_figure time_back_to_back(struct trial *trial) {
    const struct bench_options *options = trial->self->options;
    uint32_t times = MAX(options->replays, 1);
    uint64_t calls = (uint64_t)trial->row->iterations * options->grouped * times;
    double gap = options->gap_us ? time_gaps(trial, times) : 0;
    struct batch batch = batch_make_warm(trial, trial->row->iterations);
    trial_fill(trial);
    bench_exchange(trial->self, trial->library, NULL, 0, NULL);
    struct traffic before = traffic_so_far(trial->library);
    struct bench_figure figure = batch_run(trial, &batch, times);
    /* On a busy machine the gaps alone may have taken longer, and rates need a time above 0. */
    figure.microseconds = MAX(figure.microseconds - gap, 0.001);

    /* No rank may take a core or the GPU for checking while another is still being timed. */
    bench_exchange(trial->self, trial->library, NULL, 0, NULL);
    note_traffic(trial->library, before, calls, &figure);
    /* A reduction in place that came round to a cell again has reduced its own result. */
    bool compounded = trial->place == BENCH_IN_PLACE && trial->row->reduction != REDUCTION_NONE &&
                      calls > trial->cells;
    if (options->checks && !compounded)
        verify(trial, &batch);
    device_forget(batch.graph);
    return figure;
}

/* The same calls, or the same graph, on the same addresses with new data, and with no barrier. */
static void check(struct trial *trial) {
    const struct bench_options *options = trial->self->options;
    struct batch batch = batch_make(
        trial, (struct batch){.iterations = (uint32_t)(trial->cells / options->grouped)});
    for (uint32_t pass = 0; pass < 2 * options->checks; pass++) {
        trial_fill(trial);
        batch_run(trial, &batch, 1);
        verify(trial, &batch);
    }
    device_forget(batch.graph);
}

static struct bench_figure time_round(void *trials, size_t library) {
    struct trial *trial = (struct trial *)trials + library;
    return trial->self->options->pause_ms ? time_alone(trial) : time_back_to_back(trial);
}

static void measure_place(struct bench_rank *self, const struct pattern *pattern,
                          struct bench_row *row, enum bench_place place) {
    const struct bench_options *options = self->options;
    struct trial trials[BENCH_LIBRARIES_MAX];
    bool scales = row->reduction == REDUCTION_MULSUM;
    uint64_t scalar = pattern_scalar(pattern, self->rank);
    for (uint32_t i = 0; i < options->library_count; i++) {
        const struct library *library = &self->libraries[i];
        ncclRedOp_t op = row->reduction < REDUCTION_MULSUM ? (ncclRedOp_t)row->reduction : ncclSum;
        if (scales)
            LIBRARY_CALL(library, ncclRedOpCreatePreMulSum, &op, &scalar, row->call.type,
                         ncclScalarHostImmediate, library->comm);
        trials[i] = (struct trial){
            self, library, pattern, row, place, op, .cells = cell_count(options, row)};
    }
    figure_by_turns(self, time_round, trials, row, place);
    for (uint32_t i = 0; i < options->library_count; i++) {
        if (options->checks)
            check(&trials[i]);
        row->figures[i][place].wrong = figure_sum_wrong(self, trials[i].wrong);
        if (scales)
            LIBRARY_CALL(trials[i].library, ncclRedOpDestroy, trials[i].op,
                         trials[i].library->comm);
    }
}

void bench_measure(struct bench_rank *self, const struct pattern *pattern, struct bench_row *row) {
    row->iterations =
        bench_within_batch_bytes(self->options, row->bytes, self->options->iterations, 2);
    measure_place(self, pattern, row, BENCH_OUT_OF_PLACE);
    if (row->has_in_place)
        measure_place(self, pattern, row, BENCH_IN_PLACE);
}
