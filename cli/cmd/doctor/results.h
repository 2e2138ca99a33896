/* What the doctor finds and measures. The schemas are those of --json, which docs/doctor.md gives,
 * and of the lines that the doctor's ranks print. */
#pragma once

#include "util/schema.h"

struct result_place {
    const char *node, *interface; /* the second may be NULL */
};

struct result_finding {
    const char *level, *code, *check;
    const char *node, *interface; /* of the first place, or NULL */
    struct ARRAY_OF(struct result_place) places;
    const char *cause, *seen, *mend, *confirm, *at_switch;
};

struct result_check {
    const char *check, *outcome, *note;
};

struct result_measurement {
    const char *from, *to, *wire;
    double gbps, back_gbps, both_halves_gbps, round_trip_us;
    double write_8_us, write_8192_us; /* 0 unless --deep has timed them */
};

/* Also the line of `doctor-rank gpu`, which has no node, and no model where there is no GPU. */
struct result_gpu {
    const char *model;
    bool watchdog;
    double *product_tflops; /* NULL in a build with no kernels */
    double copy_gb_per_second;
    const char *node;
};

struct result_soak {
    struct texts in_host_memory;
    int64_t bytes, small_laps, bulk_laps; /* 0 if no rank finished */
    bool sound;
    const char *from, *to; /* NULL for the whole cluster, which alone has `ways` */
    struct texts *ways;
};

struct result_timing {
    double time_us, busbw;
    int64_t wrong; /* only in the benchmark's lines */
};

struct result_collective {
    const char *operation;
    int64_t bytes;
    bool graph;
    struct result_timing *braid, *nccl; /* or NULL */
};

struct result_deep {
    struct ARRAY_OF(struct result_gpu) gpus;
    struct ARRAY_OF(struct result_soak) soaks;
    struct ARRAY_OF(struct result_collective) collectives;
    const char **nccl; /* NULL unless it was tried; then its version, or NULL */
};

struct results {
    bool healthy;
    struct ARRAY_OF(struct result_finding) findings;
    struct ARRAY_OF(struct result_check) checks;
    struct ARRAY_OF(struct result_measurement) measurements;
    struct result_deep *deep; /* NULL without --deep */
};

/* The line of `doctor-rank soak`. It has either `wrong` or `memory`, and what follows that. */
struct soak_line {
    const char *wrong;
    int64_t *from;      /* the rank that sent the wrong data; NULL if that is unknown */
    const char *memory; /* "gpu" or "host" */
    bool graphs;
    int64_t bytes, small_laps, bulk_laps;
    struct texts failed_devices;
};

struct bench_library_name {
    const char *name;
};

/* A line of `braid bench --json-lines`: the heading of a step, which has `device`, or a row. */
struct bench_line {
    const char *device;
    struct bench_library_name library;
    int64_t graph_replays;
    struct result_timing *out_of_place;
    const char *operation;
    int64_t size;
};

extern const struct schema results_schema, result_gpu_schema, soak_line_schema, bench_line_schema;

/* Prints a rank's line, or ends the rank. */
void doctor_rank_print(FILE *file, const struct schema *schema, const void *line);
