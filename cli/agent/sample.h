/* The reply to the request "sample", which `braid top` repeats: a node's running ranks, its network
 * devices' counters and its GPUs, at one moment. Rates are left to the command. */
#pragma once

#include "util/schema.h"

struct sample_rank_numbers ARRAY_OF(int64_t);

/* One rank of one communicator. */
SCHEMA(sample_rank,
    TEXT(id), TEXT(name), /* the communicator's */
    TEXT(call), TEXT(error), NUMBER(rank), NUMBER(size), NUMBER(calls), NUMBER(collectives),
    REAL(at), REAL(busy_seconds),
    REAL(seconds), /* since the latest call began */
    FLAG(running), FLAG(is_message),
    FIELD(struct sample_rank_numbers, waits_for, SCHEMA_ARRAY(&number_schema)));

/* A process's use of a network device. */
SCHEMA(sample_use, TEXT(device), NUMBER(failovers), FLAG(out), FLAG(for_data),
    REAL(loss, OPTIONAL));

SCHEMA(sample_process,
    TEXT(id), TEXT(namespace), TEXT(host), TEXT(job), NUMBER(pid), REAL(silent_seconds),
    FLAG(on_management), ARRAY(sample_use, devices), ARRAY(sample_rank, ranks));

SCHEMA(sample_device,
    TEXT(device), TEXT(port), FLAG(rdma), FLAG(carrier),
    NUMBER(tx_bytes), NUMBER(rx_bytes), NUMBER(errors));

/* A figure that the GPU does not report is NULL. */
SCHEMA(sample_gpu,
    NUMBER(gpu), TEXT(uuid), NUMBER_OR_NULL(celsius), REAL_OR_NULL(watts),
    NUMBER_OR_NULL(megahertz), TEXTS(throttled));
SCHEMA_LIST(sample_gpus, sample_gpu);

SCHEMA(sample,
    TEXT(namespace),
    REAL(at),       /* seconds, by the node's clock */
    NUMBER(hidden), /* processes that use Braid and cannot be read */
    ARRAY(sample_process, processes), ARRAY(sample_device, devices), STRUCT(sample_gpus, gpus));

/* sample_pages.c. Fills in `processes` and `hidden`. */
void sample_processes(struct sample *sample);
