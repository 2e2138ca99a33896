/* `braid doctor-rank gpu|soak MILLISECONDS ARGUMENT...`: the programs that `braid doctor --deep`
 * runs on nodes. The arguments are those of `braid bench`, whose launcher watches the rank. Each
 * prints one line of JSON. */
#pragma once

#include "cmd/bench/bench.h"

/* A soak's buffers, as `-e`, must have this much for each of a rank's peers. */
enum { SOAK_BYTES_FOR_A_PEER = 8 << 20 };

/* gpu_rank.c. Prints {model, watchdog, product_tflops, copy_gb_per_second}, or {} with no GPU. */
int doctor_gpu_rank(struct bench_rank *self, int64_t duration);

/* soak_rank.c. Prints {memory, graphs, bytes, small_laps, bulk_laps, failed_devices}; or, as soon
 * as it meets wrong data, {wrong, from}, where `from` is the sender's rank if that is known. */
int doctor_soak_rank(struct bench_rank *self, int64_t duration);

/* ranks.c. Takes the reference. */
void doctor_rank_print(FILE *file, json_t *line);
