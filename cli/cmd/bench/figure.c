/* From many timings, on many ranks, to one figure. */
#include "cmd/bench/bench.h"

#include <stdlib.h>

static int by_value(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double *values, uint32_t count) {
    qsort(values, count, sizeof *values, by_value);
    return (values[count / 2] + values[(count - 1) / 2]) / 2;
}

struct bench_figure figure_median(const struct bench_figure *figures, uint32_t count) {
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

static void pool_value(enum bench_average average, uint32_t rank, double value, double *pooled) {
    if (average == BENCH_MEAN)
        *pooled += (value - *pooled) / (rank + 1);
    else if (average == BENCH_FASTEST)
        *pooled = MIN(*pooled, value);
    else if (average == BENCH_SLOWEST)
        *pooled = MAX(*pooled, value);
}

/* The one figure that stands for all ranks' own. */
static struct bench_figure figure_pool(struct bench_rank *self, struct bench_figure own) {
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

/* They also take turns at going first, so that drift falls on all alike. */
void figure_by_turns(struct bench_rank *self, figure_timer *timer, void *context,
                     struct bench_row *row, enum bench_place place) {
    size_t count = self->options->library_count;
    uint32_t rounds = self->options->rounds;
    struct bench_figure *times = cli_allocate(count * rounds, sizeof *times);
    for (uint32_t round = 0; round < rounds; round++) {
        for (size_t turn = 0; turn < count; turn++) {
            size_t library = (round + turn) % count;
            times[library * rounds + round] = figure_pool(self, timer(context, library));
        }
    }
    for (size_t library = 0; library < count; library++)
        row->figures[library][place] = figure_median(&times[library * rounds], rounds);
    free(times);
}

uint64_t figure_sum_wrong(struct bench_rank *self, uint64_t own) {
    return figure_pool(self, (struct bench_figure){.wrong = own}).wrong;
}
