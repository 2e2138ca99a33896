/* What the doctor finds and measures. The schemas are those of --json, which docs/doctor.md gives,
 * and of the lines that the doctor's ranks print. */
#pragma once

#include "util/schema.h"

SCHEMA(result_place, TEXT(node), TEXT(interface, DEFAULTED));

SCHEMA(result_finding,
    TEXT(level), TEXT(code), TEXT(check),
    TEXT(node, DEFAULTED), TEXT(interface, DEFAULTED), /* of the first place */
    ARRAY(result_place, places), TEXT(cause), TEXT(seen),
    TEXT(mend, DEFAULTED), TEXT(confirm, DEFAULTED), TEXT(at_switch, DEFAULTED));

SCHEMA(result_check, TEXT(check), TEXT(outcome), TEXT(note, DEFAULTED));

SCHEMA(result_measurement,
    TEXT(from), TEXT(to), TEXT(wire),
    REAL(gbps), REAL(back_gbps), REAL(both_halves_gbps), REAL(round_trip_us),
    REAL(write_8_us, OPTIONAL), REAL(write_8192_us, OPTIONAL)); /* if --deep has timed them */

/* Also the line of `doctor-rank gpu`, which has no node, and no model where there is no GPU. */
SCHEMA(result_gpu,
    TEXT(model, OPTIONAL), FLAG(watchdog, WITH(model)),
    REAL_OR_NULL(product_tflops, WITH(model)), /* NULL in a build with no kernels */
    REAL(copy_gb_per_second, WITH(model)), TEXT(node, OPTIONAL));

SCHEMA(result_soak,
    TEXTS(in_host_memory),
    NUMBER(bytes, OPTIONAL), /* 0 if no rank finished */
    NUMBER(small_laps, WITH(bytes)), NUMBER(bulk_laps, WITH(bytes)), FLAG(sound),
    TEXT(from, DEFAULTED), TEXT(to, DEFAULTED), /* NULL for the whole cluster */
    POINTER(texts, ways, OPTIONAL)); /* only for the whole cluster */

/* Only the benchmark's lines have `wrong`. */
SCHEMA(result_timing, REAL(time_us), REAL(busbw), NUMBER(wrong, OPTIONAL));

SCHEMA(result_collective,
    TEXT(operation), NUMBER(bytes), FLAG(graph),
    POINTER(result_timing, braid, OPTIONAL), POINTER(result_timing, nccl, OPTIONAL));

SCHEMA(result_deep,
    ARRAY(result_gpu, gpus), ARRAY(result_soak, soaks), ARRAY(result_collective, collectives),
    /* NULL unless it was tried; then its version, or NULL. */
    FIELD(const char **, nccl, SCHEMA_POINTER(&text_schema), OPTIONAL));

SCHEMA(results,
    FLAG(healthy), ARRAY(result_finding, findings), ARRAY(result_check, checks),
    ARRAY(result_measurement, measurements), POINTER(result_deep, deep, OPTIONAL));

/* The line of `doctor-rank soak`. It has either `wrong` or `memory`, and what follows that. */
SCHEMA(soak_line,
    TEXT(wrong, OPTIONAL),
    NUMBER_OR_NULL(from, OPTIONAL), /* the rank that sent the wrong data, if that is known */
    TEXT(memory, OPTIONAL),         /* "gpu" or "host" */
    NUMBER(bytes, WITH(memory)), NUMBER(small_laps, WITH(memory)), NUMBER(bulk_laps, WITH(memory)),
    TEXTS(failed_devices, WITH(memory)));

SCHEMA(bench_library_name, TEXT(name));

/* A line of `braid bench --json-lines`: the heading of a step, which has `device`, or a row. */
SCHEMA(bench_line,
    TEXT(device, OPTIONAL),
    STRUCT(bench_library_name, library, WITH(device)), NUMBER(graph_replays, WITH(device)),
    POINTER(result_timing, out_of_place, OPTIONAL),
    TEXT(operation, WITH(out_of_place)), NUMBER(size, WITH(out_of_place)));
