/* The reply to the request "sample", which `braid top` repeats: a node's running ranks, its network
 * devices' counters and its GPUs, at one moment. Rates are left to the command. */
#pragma once

#include "util/schema.h"

struct sample_rank_numbers ARRAY_OF(int64_t);

/* One rank of one communicator. */
SCHEMA(sample_rank,
    TEXT(id), TEXT(name), /* the communicator's */
    TEXT(call), TEXT(error), NUMBER(rank), NUMBER(size), NUMBER(calls), NUMBER(collectives),
    NUMBER(tag), /* in its process's timings */
    REAL(at), REAL(busy_seconds),
    REAL(seconds), /* since the latest call began */
    FLAG(running), FLAG(is_message),
    FIELD(struct sample_rank_numbers, waits_for, SCHEMA_ARRAY(&number_schema)));

/* A process's use of a network device. */
SCHEMA(sample_use, TEXT(device), NUMBER(failovers), FLAG(out), FLAG(for_data),
    REAL(loss, OPTIONAL));

SCHEMA(sample_process,
    TEXT(id), TEXT(namespace), TEXT(host), TEXT(job), NUMBER(pid), REAL(silent_seconds),
    FLAG(on_management), ARRAY(sample_use, devices), ARRAY(sample_rank, ranks),
    /* The latest `struct telemetry_timing`s, in order and in base64; and whether there were more. */
    TEXT(timings), FLAG(has_earlier_timings));

/* The timings go back this far at least, unless the page's ring is shorter. */
enum { SAMPLE_TIMINGS_SECONDS = 12, SAMPLE_TIMINGS_MIN = 256 };

SCHEMA(sample_device,
    TEXT(device), TEXT(port), FLAG(rdma), FLAG(carrier),
    FLAG(had_carrier), /* since the node started */
    FLAG(has_address), /* of IPv4 */
    FLAG(unanswered),  /* it asked for its neighbours by ARP, and none has answered */
    NUMBER(tx_bytes), NUMBER(rx_bytes), NUMBER(errors));

/* A figure that the GPU does not report is NULL. */
SCHEMA(sample_gpu,
    NUMBER(gpu), TEXT(uuid), NUMBER_OR_NULL(celsius), REAL_OR_NULL(watts),
    NUMBER_OR_NULL(megahertz), TEXTS(throttled));
SCHEMA_LIST(sample_gpus, sample_gpu);

/* The IPv4 addresses that should be at the far end of a half's cable. */
SCHEMA(sample_neighbours, TEXT(device), TEXTS(addresses));
SCHEMA(sample_request, ARRAY(sample_neighbours, halves, OPTIONAL));

SCHEMA(sample,
    TEXT(namespace),
    REAL(at),       /* seconds, by the node's clock */
    NUMBER(hidden), /* processes that use Braid and cannot be read */
    ARRAY(sample_process, processes), ARRAY(sample_device, devices), STRUCT(sample_gpus, gpus));

/* sample_pages.c. Fills in `processes` and `hidden`. */
void sample_processes(struct sample *sample);
