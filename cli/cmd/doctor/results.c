#include "cmd/doctor/results.h"

#include "cmd/bench/bench.h"

#define TEXT(type, member) SCHEMA_FIELD(type, member, &text_schema)
#define TEXT_OR_NULL(type, member) SCHEMA_FIELD(type, member, &text_schema, SCHEMA_DEFAULTED)
#define REAL(type, member) SCHEMA_FIELD(type, member, &real_schema)
#define OPTIONAL(type, member, schema) SCHEMA_FIELD(type, member, schema, SCHEMA_OPTIONAL)
#define WITH(other, type, member, schema) SCHEMA_FIELD(type, member, schema, .only_with = #other)

static const struct schema place_schema =
    SCHEMA_STRUCT(result_place, TEXT(result_place, node), TEXT_OR_NULL(result_place, interface));

static const struct schema finding_schema = SCHEMA_STRUCT(
    result_finding, TEXT(result_finding, level), TEXT(result_finding, code),
    TEXT(result_finding, check), TEXT_OR_NULL(result_finding, node),
    TEXT_OR_NULL(result_finding, interface),
    SCHEMA_FIELD(result_finding, places, SCHEMA_ARRAY(&place_schema)), TEXT(result_finding, cause),
    TEXT(result_finding, seen), TEXT_OR_NULL(result_finding, mend),
    TEXT_OR_NULL(result_finding, confirm), TEXT_OR_NULL(result_finding, at_switch));

static const struct schema check_schema =
    SCHEMA_STRUCT(result_check, TEXT(result_check, check), TEXT(result_check, outcome),
                  TEXT_OR_NULL(result_check, note));

static const struct schema measurement_schema = SCHEMA_STRUCT(
    result_measurement, TEXT(result_measurement, from), TEXT(result_measurement, to),
    TEXT(result_measurement, wire), REAL(result_measurement, gbps),
    REAL(result_measurement, back_gbps), REAL(result_measurement, both_halves_gbps),
    REAL(result_measurement, round_trip_us), OPTIONAL(result_measurement, write_8_us, &real_schema),
    OPTIONAL(result_measurement, write_8192_us, &real_schema));

const struct schema result_gpu_schema =
    SCHEMA_STRUCT(result_gpu, OPTIONAL(result_gpu, model, &text_schema),
                  WITH(model, result_gpu, watchdog, &flag_schema),
                  WITH(model, result_gpu, product_tflops, SCHEMA_POINTER(&real_schema)),
                  WITH(model, result_gpu, copy_gb_per_second, &real_schema),
                  OPTIONAL(result_gpu, node, &text_schema));

static const struct schema soak_schema = SCHEMA_STRUCT(
    result_soak, SCHEMA_FIELD(result_soak, in_host_memory, &texts_schema),
    OPTIONAL(result_soak, bytes, &number_schema),
    WITH(bytes, result_soak, small_laps, &number_schema),
    WITH(bytes, result_soak, bulk_laps, &number_schema),
    SCHEMA_FIELD(result_soak, sound, &flag_schema), TEXT_OR_NULL(result_soak, from),
    TEXT_OR_NULL(result_soak, to), OPTIONAL(result_soak, ways, SCHEMA_POINTER(&texts_schema)));

static const struct schema timing_schema =
    SCHEMA_STRUCT(result_timing, REAL(result_timing, time_us), REAL(result_timing, busbw),
                  OPTIONAL(result_timing, wrong, &number_schema));

static const struct schema collective_schema =
    SCHEMA_STRUCT(result_collective, TEXT(result_collective, operation),
                  SCHEMA_FIELD(result_collective, bytes, &number_schema),
                  SCHEMA_FIELD(result_collective, graph, &flag_schema),
                  OPTIONAL(result_collective, braid, SCHEMA_POINTER(&timing_schema)),
                  OPTIONAL(result_collective, nccl, SCHEMA_POINTER(&timing_schema)));

static const struct schema deep_schema =
    SCHEMA_STRUCT(result_deep, SCHEMA_FIELD(result_deep, gpus, SCHEMA_ARRAY(&result_gpu_schema)),
                  SCHEMA_FIELD(result_deep, soaks, SCHEMA_ARRAY(&soak_schema)),
                  SCHEMA_FIELD(result_deep, collectives, SCHEMA_ARRAY(&collective_schema)),
                  OPTIONAL(result_deep, nccl, SCHEMA_POINTER(&text_schema)));

const struct schema results_schema =
    SCHEMA_STRUCT(results, SCHEMA_FIELD(results, healthy, &flag_schema),
                  SCHEMA_FIELD(results, findings, SCHEMA_ARRAY(&finding_schema)),
                  SCHEMA_FIELD(results, checks, SCHEMA_ARRAY(&check_schema)),
                  SCHEMA_FIELD(results, measurements, SCHEMA_ARRAY(&measurement_schema)),
                  OPTIONAL(results, deep, SCHEMA_POINTER(&deep_schema)));

const struct schema soak_line_schema = SCHEMA_STRUCT(
    soak_line, OPTIONAL(soak_line, wrong, &text_schema),
    OPTIONAL(soak_line, from, SCHEMA_POINTER(&number_schema)),
    OPTIONAL(soak_line, memory, &text_schema), WITH(memory, soak_line, graphs, &flag_schema),
    WITH(memory, soak_line, bytes, &number_schema),
    WITH(memory, soak_line, small_laps, &number_schema),
    WITH(memory, soak_line, bulk_laps, &number_schema),
    WITH(memory, soak_line, failed_devices, &texts_schema));

static const struct schema library_schema =
    SCHEMA_STRUCT(bench_library_name, TEXT(bench_library_name, name));

const struct schema bench_line_schema =
    SCHEMA_STRUCT(bench_line, OPTIONAL(bench_line, device, &text_schema),
                  WITH(device, bench_line, library, &library_schema),
                  WITH(device, bench_line, graph_replays, &number_schema),
                  OPTIONAL(bench_line, out_of_place, SCHEMA_POINTER(&timing_schema)),
                  WITH(out_of_place, bench_line, operation, &text_schema),
                  WITH(out_of_place, bench_line, size, &number_schema));

void doctor_rank_print(FILE *file, const struct schema *schema, const void *line) {
    json_t *json = schema_pack(schema, line);
    if (json_dumpf(json, file, JSON_COMPACT) != 0 || fputc('\n', file) == EOF || fflush(file) != 0)
        bench_fail(CLI_FAULT, "cannot write its result: %m");
    json_decref(json);
}
