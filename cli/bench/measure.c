/* Times and checks one row.
 *
 * The buffers are cut into cells, and consecutive calls use consecutive cells, each with data of
 * its own. So calls can follow one another with nothing between, and still be checked afterwards.
 */
#include "bench/bench.h"

#include <stdlib.h>
#include <string.h>

enum {
    GUARD = 64, /* bytes after an output, which no call may touch */
    POISON = 0xa5,
    CELL_ALIGNMENT = 256,
    ROOM_FOR_SMALL = 32 << 20, /* up to here, every timed call has a cell to itself */
};

struct trial {
    struct bench_rank *self;
    const struct library *library;
    const struct pattern *pattern;
    const struct bench_row *row;
    enum bench_place place;
    ncclRedOp_t op;
    uint64_t cells;
    uint64_t seed; /* of the first cell's data */
    uint64_t wrong;
};

/* Some iterations, from the first cell on: issued afresh on each run, or captured once. */
struct batch {
    uint32_t iterations;
    struct device_graph graph;
};

static uint64_t cell_size(uint64_t bytes) {
    return ROUND_UP(bytes + GUARD, CELL_ALIGNMENT);
}

/* Whole groups, and enough for two of them back to back if results are checked. */
static uint64_t cell_count(const struct bench_options *options, const struct bench_row *row) {
    uint64_t fitting = ROOM_FOR_SMALL / (cell_size(row->bytes) * options->grouped);
    uint32_t in_a_batch = options->pause_ms ? 1 : row->iterations;
    return options->grouped * MAX(MIN(fitting, in_a_batch), options->checks ? 2 : 1);
}

/* No fewer than `least`, unless fewer were asked for. */
static uint32_t within_batch_bytes(const struct bench_options *options, uint64_t bytes,
                                   uint32_t asked, uint32_t least) {
    if (!options->batch_bytes || !bytes)
        return asked;
    uint64_t fitting = options->batch_bytes / (bytes * options->grouped);
    return (uint32_t)MIN(asked, MAX(fitting, least));
}

uint64_t bench_buffer_size(const struct bench_options *options) {
    uint64_t group = cell_size(options->most_bytes) * options->grouped;
    uint64_t all_timed = MIN(group, ROOM_FOR_SMALL) * options->iterations;
    return MAX(group * (options->checks ? 2 : 1), MIN(all_timed, ROOM_FOR_SMALL));
}

static size_t share_size(const struct trial *trial) {
    return trial->row->call.count * trial->pattern->type->size;
}

static uint32_t send_shares(const struct trial *trial) {
    return trial->row->operation->sends_shares ? trial->self->options->ranks : 1;
}

static uint32_t receive_shares(const struct trial *trial) {
    return trial->row->operation->source == SOURCE_EACH ? trial->self->options->ranks : 1;
}

static uint8_t *receive_cell(const struct trial *trial, uint64_t cell) {
    return trial->self->receive + cell * cell_size(trial->row->bytes);
}

/* In place, the smaller buffer is this rank's share of the larger. */
static uint8_t *input_of(const struct trial *trial, uint64_t cell) {
    if (trial->place == BENCH_OUT_OF_PLACE)
        return trial->self->send + cell * cell_size(trial->row->bytes);
    bool smaller = send_shares(trial) < receive_shares(trial);
    return receive_cell(trial, cell) + (smaller ? trial->self->rank * share_size(trial) : 0);
}

static uint8_t *output_of(const struct trial *trial, uint64_t cell) {
    bool smaller = trial->place == BENCH_IN_PLACE && receive_shares(trial) < send_shares(trial);
    return receive_cell(trial, cell) + (smaller ? trial->self->rank * share_size(trial) : 0);
}

/* Gives every cell new inputs, and spoils its output. */
static void fill(struct trial *trial) {
    struct bench_rank *self = trial->self;
    trial->seed = self->fills;
    self->fills += trial->cells;
    device_set(&self->device, self->receive, POISON, trial->cells * cell_size(trial->row->bytes));
    for (uint64_t cell = 0; cell < trial->cells; cell++) {
        uint8_t *bytes = device_edit(&self->device, input_of(trial, cell));
        struct pattern_share share = {self->rank, 0, trial->seed + cell, trial->row->call.count};
        for (; share.share < send_shares(trial); share.share++)
            pattern_write(trial->pattern, share, bytes + share.share * share_size(trial));
        device_commit(&self->device, input_of(trial, cell), send_shares(trial) * share_size(trial));
    }
}

static uint32_t source_table(const struct trial *trial, uint32_t share) {
    uint32_t ranks = trial->self->options->ranks;
    switch (trial->row->operation->source) {
    case SOURCE_ROOT:
        return (uint32_t)trial->row->call.root;
    case SOURCE_EACH:
        return share;
    case SOURCE_PREVIOUS:
        return (trial->self->rank + ranks - 1) % ranks;
    default:
        return ranks;
    }
}

/* Each rank describes its first wrong result itself, since a faulty library may lose the count. */
static void count_wrong(struct trial *trial, uint64_t wrong, const char *what) {
    struct bench_rank *self = trial->self;
    trial->wrong += wrong;
    if (!self->saw_wrong)
        cli_say("rank %u: wrong result from %s in %s of %ju bytes (%s, %s, %s place): %s",
                self->rank, trial->library->path, trial->row->operation->name,
                (uintmax_t)trial->row->bytes, trial->pattern->type->name,
                reduction_names[trial->row->reduction],
                trial->place == BENCH_IN_PLACE ? "in" : "out of", what);
    self->saw_wrong = true;
}

static void verify_cell(struct trial *trial, uint64_t cell) {
    struct bench_rank *self = trial->self;
    const struct operation *operation = trial->row->operation;
    size_t start = (size_t)(output_of(trial, cell) - receive_cell(trial, cell));
    size_t end = trial->place == BENCH_IN_PLACE ? trial->row->bytes
                                                : receive_shares(trial) * share_size(trial);
    const uint8_t *bytes = device_read(&self->device, receive_cell(trial, cell), end + GUARD);
    uint64_t overrun = 0;
    for (size_t i = end; i < end + GUARD; i++)
        overrun += bytes[i] != POISON;
    if (overrun)
        count_wrong(trial, DIVIDE_UP(overrun, trial->pattern->type->size),
                    "it wrote past the end of the output");
    if (operation->only_to_root && trial->row->call.root != (int)self->rank)
        return;

    for (uint32_t i = 0; i < receive_shares(trial); i++) {
        struct pattern_share share = {source_table(trial, i),
                                      operation->sends_shares ? self->rank : 0, trial->seed + cell,
                                      trial->row->call.count};
        struct pattern_mismatch first;
        char what[BASE_TEXT_MAX];
        uint64_t wrong =
            pattern_compare(trial->pattern, share, bytes + start + i * share_size(trial), &first);
        if (!wrong)
            continue;
        base_format(what, sizeof what, "element %zu is %#jx, and should be %#jx",
                    i * share.count + first.index, (uintmax_t)first.found,
                    (uintmax_t)first.expected);
        count_wrong(trial, wrong, what);
    }
}

static void verify(struct trial *trial, const struct batch *batch) {
    uint64_t calls = (uint64_t)batch->iterations * trial->self->options->grouped;
    for (uint64_t cell = 0; cell < MIN(calls, trial->cells); cell++)
        verify_cell(trial, cell);
}

static void issue(const struct trial *trial, uint32_t iterations) {
    const struct bench_options *options = trial->self->options;
    struct operation_call call = trial->row->call;
    uint64_t cell = 0;
    call.op = trial->op;
    for (uint32_t i = 0; i < iterations; i++) {
        if (options->grouped > 1)
            LIBRARY_CALL(trial->library, ncclGroupStart, );
        for (uint32_t j = 0; j < options->grouped; j++) {
            call.send = input_of(trial, cell);
            call.receive = output_of(trial, cell);
            trial->row->operation->issue(trial->library, &call);
            cell = cell + 1 == trial->cells ? 0 : cell + 1;
        }
        if (options->grouped > 1)
            LIBRARY_CALL(trial->library, ncclGroupEnd, );
    }
}

static struct batch batch_make(const struct trial *trial, uint32_t iterations) {
    struct batch batch = {.iterations = iterations};
    if (trial->self->options->replays) {
        device_begin_capture(&trial->self->device);
        issue(trial, iterations);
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
            issue(trial, batch->iterations);
    }
    int64_t issued = base_now();
    bench_wait(trial->self, trial->library);
    return (struct bench_figure){.microseconds = (double)(base_now() - start) / MICROSECOND / calls,
                                 .host_microseconds =
                                     (double)(issued - start) / MICROSECOND / calls};
}

static void batch_free(const struct batch *batch) {
    if (batch->graph.instance)
        device_forget(batch->graph);
}

static int by_value(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double *values, uint32_t count) {
    qsort(values, count, sizeof *values, by_value);
    return (values[count / 2] + values[(count - 1) / 2]) / 2;
}

static struct bench_figure median_figure(const struct bench_figure *figures, uint32_t count) {
    double *times = cli_allocate(3 * (size_t)count, sizeof *times);
    double *host_times = times + count;
    double *shares = host_times + count;
    for (uint32_t i = 0; i < count; i++) {
        times[i] = figures[i].microseconds;
        host_times[i] = figures[i].host_microseconds;
        shares[i] = figures[i].quiet_cpu;
    }
    struct bench_figure middle = figures[0];
    middle.microseconds = median(times, count);
    middle.host_microseconds = median(host_times, count);
    middle.quiet_cpu = median(shares, count);
    free(times);
    return middle;
}

static struct batch batch_make_warm(const struct trial *trial, uint32_t iterations) {
    const struct bench_options *options = trial->self->options;
    uint32_t warmups = within_batch_bytes(options, trial->row->bytes, options->warmups, 1);
    batch_run(trial, &(struct batch){.iterations = warmups}, 1);
    struct batch batch = batch_make(trial, iterations);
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
        fill(trial);
        double quiet_cpu = bench_pause(trial->self, trial->library);
        struct traffic before = traffic_so_far(trial->library);
        figures[i] = batch_run(trial, &batch, 1);
        figures[i].quiet_cpu = quiet_cpu;
        bench_exchange(trial->self, trial->library, NULL, 0, NULL);
        note_traffic(trial->library, before, trial->self->options->grouped, &figures[i]);
        if (trial->self->options->checks)
            verify(trial, &batch);
    }
    batch_free(&batch);
    struct bench_figure middle = median_figure(figures, count);
    free(figures);
    return middle;
}

static struct bench_figure time_back_to_back(struct trial *trial) {
    const struct bench_options *options = trial->self->options;
    uint32_t times = MAX(options->replays, 1);
    uint64_t calls = (uint64_t)trial->row->iterations * options->grouped * times;
    struct batch batch = batch_make_warm(trial, trial->row->iterations);
    fill(trial);
    bench_exchange(trial->self, trial->library, NULL, 0, NULL);
    struct traffic before = traffic_so_far(trial->library);
    struct bench_figure figure = batch_run(trial, &batch, times);

    /* No rank may take a core or the GPU for checking while another is still being timed. */
    bench_exchange(trial->self, trial->library, NULL, 0, NULL);
    note_traffic(trial->library, before, calls, &figure);
    /* A reduction in place that came round to a cell again has reduced its own result. */
    bool compounded = trial->place == BENCH_IN_PLACE && trial->row->reduction != REDUCTION_NONE &&
                      calls > trial->cells;
    if (options->checks && !compounded)
        verify(trial, &batch);
    batch_free(&batch);
    return figure;
}

/* The same calls, or the same graph, on the same addresses with new data, and with no barrier. */
static void check(struct trial *trial) {
    const struct bench_options *options = trial->self->options;
    struct batch batch = batch_make(trial, (uint32_t)(trial->cells / options->grouped));
    for (uint32_t pass = 0; pass < 2 * options->checks; pass++) {
        fill(trial);
        batch_run(trial, &batch, 1);
        verify(trial, &batch);
    }
    batch_free(&batch);
}

static void pool_value(enum bench_average average, uint32_t rank, double value, double *pooled) {
    if (average == BENCH_MEAN)
        *pooled += (value - *pooled) / (rank + 1);
    else if (average == BENCH_FASTEST)
        *pooled = MIN(*pooled, value);
    else if (average == BENCH_SLOWEST)
        *pooled = MAX(*pooled, value);
}

/* The one figure that stands for all ranks' own. */
static struct bench_figure pool(struct bench_rank *self, struct bench_figure own) {
    struct bench_figure all[BENCH_RANKS_MAX];
    enum bench_average average = self->options->average;
    bench_exchange(self, &self->libraries[0], &own, sizeof own, all);
    struct bench_figure pooled = all[0];
    for (uint32_t rank = 1; rank < self->options->ranks; rank++) {
        pooled.wrong += all[rank].wrong;
        pool_value(average, rank, all[rank].microseconds, &pooled.microseconds);
        pool_value(average, rank, all[rank].host_microseconds, &pooled.host_microseconds);
        pool_value(average, rank, all[rank].quiet_cpu, &pooled.quiet_cpu);
        pool_value(BENCH_MEAN, rank, all[rank].payload_bytes, &pooled.payload_bytes);
        pool_value(BENCH_MEAN, rank, all[rank].wire_bytes, &pooled.wire_bytes);
    }
    return pooled;
}

static void trial_open(struct trial *trial) {
    uint64_t scalar = pattern_scalar(trial->pattern, trial->self->rank);
    enum reduction reduction = trial->row->reduction;
    trial->cells = cell_count(trial->self->options, trial->row);
    trial->op = reduction < REDUCTION_MULSUM ? (ncclRedOp_t)reduction : ncclSum;
    if (reduction == REDUCTION_MULSUM)
        LIBRARY_CALL(trial->library, ncclRedOpCreatePreMulSum, &trial->op, &scalar,
                     trial->row->call.type, ncclScalarHostImmediate, trial->library->comm);
}

static void trial_close(const struct trial *trial) {
    if (trial->row->reduction == REDUCTION_MULSUM)
        LIBRARY_CALL(trial->library, ncclRedOpDestroy, trial->op, trial->library->comm);
}

static void measure_place(struct bench_rank *self, const struct pattern *pattern,
                          struct bench_row *row, enum bench_place place) {
    const struct bench_options *options = self->options;
    uint32_t count = options->library_count;
    struct trial trials[BENCH_LIBRARIES_MAX];
    struct bench_figure *times = cli_allocate((size_t)count * options->rounds, sizeof *times);
    for (uint32_t i = 0; i < count; i++) {
        trials[i] = (struct trial){self, &self->libraries[i], pattern, row, .place = place};
        trial_open(&trials[i]);
    }
    /* The libraries take turns, and turns at going first, so that drift falls on all alike. */
    for (uint32_t round = 0; round < options->rounds; round++) {
        for (uint32_t turn = 0; turn < count; turn++) {
            uint32_t i = (round + turn) % count;
            struct bench_figure own =
                options->pause_ms ? time_alone(&trials[i]) : time_back_to_back(&trials[i]);
            times[i * options->rounds + round] = pool(self, own);
        }
    }
    for (uint32_t i = 0; i < count; i++) {
        if (options->checks)
            check(&trials[i]);
        struct bench_figure *figure = &row->figures[i][place];
        *figure = median_figure(&times[(size_t)i * options->rounds], options->rounds);
        figure->wrong = pool(self, (struct bench_figure){.wrong = trials[i].wrong}).wrong;
        trial_close(&trials[i]);
    }
    free(times);
}

void bench_measure(struct bench_rank *self, const struct pattern *pattern, struct bench_row *row) {
    row->iterations = within_batch_bytes(self->options, row->bytes, self->options->iterations, 2);
    measure_place(self, pattern, row, BENCH_OUT_OF_PLACE);
    if (row->has_in_place)
        measure_place(self, pattern, row, BENCH_IN_PLACE);
}
