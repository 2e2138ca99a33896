/* What follows from the figures, and which form the report takes. */
#include "cmd/bench/report.h"

#include <math.h>

static bool take_turns_on_a_gpu(const struct bench_member *members, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        const struct device_identity *device = &members[i].device;
        for (uint32_t j = 0; j < i && !device->has_mps; j++)
            if (memcmp(device->uuid, members[j].device.uuid, sizeof device->uuid) == 0)
                return true;
    }
    return false;
}

static void add_notes(struct bench_report *report) {
    const struct bench_rank *self = report->self;
    if (self->device.is_gpu && take_turns_on_a_gpu(report->members, self->options->ranks))
        TEXTS_ADD(&report->notes,
                  "ranks share a GPU without MPS, so they take turns on it. The results are "
                  "right, but very slow. For real times, first run nvidia-cuda-mps-control -d.");
    if (self->hosts_separated && !self->options->separate_hosts)
        TEXTS_ADD(&report->notes,
                  "NCCL takes one rank of a host on each GPU, so --separate-hosts is in force, "
                  "for every library.");
    else if (self->hosts_separated)
        TEXTS_ADD(&report->notes, "each rank counts as a separate host, so they share no memory.");
    if (!self->options->checks)
        TEXTS_ADD(&report->notes, "results are not checked (-c 0).");
}

/* A failure to write shows at the end, in the stream's error flag. */
static void print_json_line(FILE *file, json_t *object) {
    (void)cli_json_line(file, object, JSON_COMPACT | JSON_REAL_PRECISION(6));
}

void bench_report_begin(struct bench_report *report) {
    add_notes(report);
    if (report->options->json_lines)
        print_json_line(report->file, bench_json_run(report));
    else if (report->options->json)
        report->rows = json_array();
    else
        bench_table_begin(report);
}

void bench_report_heading(const struct bench_report *report, const struct operation *operation) {
    if (!report->options->json)
        bench_table_heading(report, operation);
    fflush(report->file);
}

static void find_bandwidths(const struct bench_row *row, struct bench_figure *figure) {
    int passes = row->operation->passes;
    int ranks = row->call.ranks;
    double factor = passes ? (double)passes * (ranks - 1) / ranks : 1;
    figure->algorithm_bandwidth = (double)row->bytes / figure->microseconds / 1e3;
    figure->bus_bandwidth = figure->algorithm_bandwidth * factor;
}

static void count_figures(struct bench_report *report, struct bench_row *row,
                          enum bench_place place) {
    const struct bench_figure *own = &row->figures[0][place];
    struct bench_figure *rival = &row->rivals[place];
    uint64_t wrong = 0;
    for (uint32_t i = 0; i < report->options->library_count; i++) {
        struct bench_figure *figure = &row->figures[i][place];
        if (!row->step)
            find_bandwidths(row, figure);
        if (i == 1 || (i > 1 && figure->microseconds < rival->microseconds))
            *rival = *figure;
        report->wrong[i] += figure->wrong;
        wrong += figure->wrong;
    }
    report->all_wrong += wrong;
    report->figure_count++;
    report->bus_sum += own->bus_bandwidth;
    if (report->options->library_count > 1) {
        rival->wrong = wrong - own->wrong;
        row->ratios[place] = rival->microseconds / own->microseconds;
        report->log_ratio_sum += log(row->ratios[place]);
    }
}

void bench_report_row(struct bench_report *report, struct bench_row *row) {
    for (enum bench_place place = 0; place < BENCH_PLACES && bench_row_has(row, place); place++)
        count_figures(report, row, place);
    if (report->rows)
        json_array_append_new(report->rows, bench_json_row(report->options, row));
    else if (report->options->json)
        print_json_line(report->file, bench_json_row(report->options, row));
    else
        bench_table_row(report, row);
}

int bench_report_end(struct bench_report *report) {
    report->mean_bus_bandwidth = report->bus_sum / (double)report->figure_count;
    report->mean_ratio = exp(report->log_ratio_sum / (double)report->figure_count);
    if (!report->options->json)
        bench_table_end(report);
    int status = report->rows ? cli_json_print(report->file, bench_json_document(report))
                              : cli_flush(report->file, "report");
    return report->all_wrong ? CLI_FAULT : status;
}
