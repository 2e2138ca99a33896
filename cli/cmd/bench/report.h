/* A section's report, on rank 0 alone: a table, or the same as JSON. */
#pragma once

#include "cmd/bench/step.h"

struct bench_member {
    char host[64];
    int32_t pid : 31;
    bool describes_paths : 1; /* its library can */
    struct device_identity device;
};

SCHEMA(bench_path, NUMBER(from), NUMBER(to), TEXT(over));
SCHEMA_LIST(bench_paths, bench_path);

struct bench_report {
    const struct bench_rank *self;
    const struct bench_options *options;
    FILE *file;
    struct bench_member members[BENCH_RANKS_MAX];
    struct bench_paths paths, later_paths; /* the second only if they were others at the end */
    struct texts notes;
    json_t *rows; /* NULL unless the report is one JSON document */
    uint64_t wrong[BENCH_LIBRARIES_MAX], all_wrong, figure_count;
    double bus_sum, log_ratio_sum;
    double mean_bus_bandwidth, mean_ratio; /* at the end */
};

/* report.c */

void bench_report_begin(struct bench_report *report);
/* Before the rows of an operation; or with NULL, before those of the steps. */
void bench_report_heading(const struct bench_report *report, const struct operation *operation);
void bench_report_row(struct bench_report *report, struct bench_row *row);
/* Returns the exit status. */
int bench_report_end(struct bench_report *report);

/* paths.c: between each pair of ranks, or with many from each to the next. Empty unless the first
 * library is Braid. All ranks call it together. */

struct bench_paths bench_paths_gather(struct bench_rank *self, const struct bench_member *members);

/* table.c */

void bench_table_begin(const struct bench_report *report);
void bench_table_heading(const struct bench_report *report, const struct operation *operation);
void bench_table_row(const struct bench_report *report, const struct bench_row *row);
void bench_table_end(const struct bench_report *report);

/* json.c. Each gives a new reference. */

json_t *bench_json_run(const struct bench_report *report);
json_t *bench_json_row(const struct bench_options *options, const struct bench_row *row);
json_t *bench_json_document(const struct bench_report *report);

/* step_measure.c: times, checks and reports all the section's steps. All ranks call it together. */

void step_run_all(struct bench_rank *self, struct bench_report *report);
