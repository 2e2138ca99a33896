/* The reply to the request "sample", which `braid top` repeats: a node's running ranks, its network
 * devices' counters and its GPUs, at one moment. Rates are left to the command. */
#pragma once

#include "util/schema.h"

struct sample_rank_numbers ARRAY_OF(int64_t);

/* One rank of one communicator. */
struct sample_rank {
    const char *id, *name; /* the communicator's */
    const char *call, *error;
    int64_t rank, size, calls, collectives;
    double at, busy_seconds;
    double seconds; /* since the latest call began */
    bool running, is_message;
    struct sample_rank_numbers waits_for;
};

/* A process's use of a network device. */
struct sample_use {
    const char *device;
    int64_t failovers;
    bool out, for_data;
};

struct sample_process {
    const char *id, *namespace, *host, *job;
    int64_t pid;
    double silent_seconds;
    bool on_management;
    struct ARRAY_OF(struct sample_use) devices;
    struct ARRAY_OF(struct sample_rank) ranks;
};

struct sample_device {
    const char *device, *port;
    bool rdma, carrier;
    int64_t tx_bytes, rx_bytes, errors;
};

/* A figure that the GPU does not report is NULL. */
struct sample_gpu {
    int64_t gpu;
    const char *uuid;
    const int64_t *celsius, *megahertz;
    const double *watts;
    struct texts throttled;
};
struct sample_gpus ARRAY_OF(struct sample_gpu);

struct sample {
    const char *namespace;
    double at;      /* seconds, by the node's clock */
    int64_t hidden; /* processes that use Braid and cannot be read */
    struct ARRAY_OF(struct sample_process) processes;
    struct ARRAY_OF(struct sample_device) devices;
    struct sample_gpus gpus;
};

/* sample.c */

extern const struct schema sample_schema, sample_gpu_schema;
/* The request's handler. It keeps no memory. */
const char *sample_node(const json_t *request, json_t *reply);

/* sample_pages.c. Fills in `processes` and `hidden`. */
void sample_processes(struct sample *sample);
