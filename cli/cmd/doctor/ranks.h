/* `braid doctor-rank gpu|soak MILLISECONDS ARGUMENT...`: the programs that `braid doctor --deep`
 * runs on nodes. The arguments are those of `braid bench`, whose launcher watches the rank. Each
 * prints one line of JSON. */
#pragma once

#include "cmd/bench/bench.h"
#include "cmd/doctor/results.h"

/* A soak's buffers, as `-e`, must have this much for each of a rank's peers. */
enum { SOAK_BYTES_FOR_A_PEER = 8 << 20 };

extern int64_t doctor_rank_duration;

/* Prints a rank's line, or ends the rank. */
static inline void doctor_rank_print(FILE *file, const struct schema *schema, const void *line) {
    if (!cli_json_line(file, schema_pack(schema, line), JSON_COMPACT))
        bench_fail(CLI_FAULT, "cannot write its result: %m");
}

/* gpu_rank.c. Prints a struct result_gpu. */
bench_program doctor_gpu_rank;

/* soak_rank.c. Prints a struct soak_line at the end, or as soon as it meets wrong data. */
bench_program doctor_soak_rank;
