/* The request "sample". */
#include "agent/sample.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "agent/node.h"
#include "util/nvml.h"

static const struct schema rank_schema = SCHEMA_STRUCT(
    sample_rank, SCHEMA_FIELD(sample_rank, id, &text_schema),
    SCHEMA_FIELD(sample_rank, name, &text_schema), SCHEMA_FIELD(sample_rank, call, &text_schema),
    SCHEMA_FIELD(sample_rank, error, &text_schema), SCHEMA_FIELD(sample_rank, rank, &number_schema),
    SCHEMA_FIELD(sample_rank, size, &number_schema),
    SCHEMA_FIELD(sample_rank, calls, &number_schema),
    SCHEMA_FIELD(sample_rank, collectives, &number_schema),
    SCHEMA_FIELD(sample_rank, at, &real_schema),
    SCHEMA_FIELD(sample_rank, busy_seconds, &real_schema),
    SCHEMA_FIELD(sample_rank, seconds, &real_schema),
    SCHEMA_FIELD(sample_rank, running, &flag_schema),
    SCHEMA_FIELD(sample_rank, is_message, &flag_schema),
    SCHEMA_FIELD(sample_rank, waits_for, SCHEMA_ARRAY(&number_schema)));

static const struct schema use_schema = SCHEMA_STRUCT(
    sample_use, SCHEMA_FIELD(sample_use, device, &text_schema),
    SCHEMA_FIELD(sample_use, failovers, &number_schema),
    SCHEMA_FIELD(sample_use, out, &flag_schema), SCHEMA_FIELD(sample_use, for_data, &flag_schema));

static const struct schema process_schema =
    SCHEMA_STRUCT(sample_process, SCHEMA_FIELD(sample_process, id, &text_schema),
                  SCHEMA_FIELD(sample_process, namespace, &text_schema),
                  SCHEMA_FIELD(sample_process, host, &text_schema),
                  SCHEMA_FIELD(sample_process, job, &text_schema),
                  SCHEMA_FIELD(sample_process, pid, &number_schema),
                  SCHEMA_FIELD(sample_process, silent_seconds, &real_schema),
                  SCHEMA_FIELD(sample_process, on_management, &flag_schema),
                  SCHEMA_FIELD(sample_process, devices, SCHEMA_ARRAY(&use_schema)),
                  SCHEMA_FIELD(sample_process, ranks, SCHEMA_ARRAY(&rank_schema)));

static const struct schema device_schema =
    SCHEMA_STRUCT(sample_device, SCHEMA_FIELD(sample_device, device, &text_schema),
                  SCHEMA_FIELD(sample_device, port, &text_schema),
                  SCHEMA_FIELD(sample_device, rdma, &flag_schema),
                  SCHEMA_FIELD(sample_device, carrier, &flag_schema),
                  SCHEMA_FIELD(sample_device, tx_bytes, &number_schema),
                  SCHEMA_FIELD(sample_device, rx_bytes, &number_schema),
                  SCHEMA_FIELD(sample_device, errors, &number_schema));

const struct schema sample_gpu_schema =
    SCHEMA_STRUCT(sample_gpu, SCHEMA_FIELD(sample_gpu, gpu, &number_schema),
                  SCHEMA_FIELD(sample_gpu, uuid, &text_schema),
                  SCHEMA_FIELD(sample_gpu, celsius, SCHEMA_POINTER(&number_schema)),
                  SCHEMA_FIELD(sample_gpu, watts, SCHEMA_POINTER(&real_schema)),
                  SCHEMA_FIELD(sample_gpu, megahertz, SCHEMA_POINTER(&number_schema)),
                  SCHEMA_FIELD(sample_gpu, throttled, &texts_schema));

const struct schema sample_schema = SCHEMA_STRUCT(
    sample, SCHEMA_FIELD(sample, namespace, &text_schema), SCHEMA_FIELD(sample, at, &real_schema),
    SCHEMA_FIELD(sample, hidden, &number_schema),
    SCHEMA_FIELD(sample, processes, SCHEMA_ARRAY(&process_schema)),
    SCHEMA_FIELD(sample, devices, SCHEMA_ARRAY(&device_schema)),
    SCHEMA_FIELD(sample, gpus, SCHEMA_ARRAY(&sample_gpu_schema)));

static int by_name(const void *left, const void *right) {
    const struct sample_device *a = left;
    const struct sample_device *b = right;
    return strcmp(a->device, b->device);
}

static void sample_devices(struct sample *sample) {
    struct fabric_sysfs sysfs = node_sysfs();
    struct fabric_devices devices;
    if (fabric_list_devices(&sysfs, &devices) != OK || !devices.count)
        return;
    ARRAY_EACH (device, devices) {
        struct fabric_counters counters = fabric_read_counters(device, &sysfs);
        *ARRAY_ADD(sample->devices) =
            (struct sample_device){.device = cli_format("%s", device->nic.name),
                                   .port = cli_format("%s", device->port_name),
                                   .rdma = device->rdma.device[0],
                                   .carrier = !device->nic.down,
                                   .tx_bytes = counters.tx_bytes,
                                   .rx_bytes = counters.rx_bytes,
                                   .errors = counters.errors};
    }
    free(devices.items);
    qsort(sample->devices.items, sample->devices.count, sizeof *sample->devices.items, by_name);
}

/* An idle GPU, and clocks that were set on purpose, are left out. */
static struct texts name_throttles(int64_t reasons) {
    static const struct {
        unsigned bits;
        const char *name;
    } known[] = {
        {0x04, "power_cap"}, {0x08, "slowdown"}, {0x20 | 0x40, "thermal"}, {0x80, "power_brake"}};
    struct texts names = {0};
    for (size_t i = 0; reasons != NVML_UNKNOWN && i < COUNT_OF(known); i++)
        if (reasons & known[i].bits)
            *ARRAY_ADD(names) = known[i].name;
    return names;
}

static void sample_gpus(struct sample *sample) {
    static struct nvml_gpu gpus[NVML_GPUS_MAX];
    static double watts[NVML_GPUS_MAX];
    uint32_t count = nvml_read(gpus, NULL);
    for (uint32_t i = 0; i < count; i++) {
        const struct nvml_gpu *gpu = &gpus[i];
        watts[i] = (double)gpu->milliwatts / 1000;
        *ARRAY_ADD(sample->gpus) = (struct sample_gpu){
            .gpu = gpu->index,
            .uuid = gpu->uuid,
            .celsius = gpu->celsius == NVML_UNKNOWN ? NULL : &gpu->celsius,
            .megahertz = gpu->megahertz == NVML_UNKNOWN ? NULL : &gpu->megahertz,
            .watts = gpu->milliwatts == NVML_UNKNOWN ? NULL : &watts[i],
            .throttled = name_throttles(gpu->throttle_reasons)};
    }
}

const char *sample_node(const json_t *request, json_t *reply) {
    static bool yielded;
    (void)request;
    if (!yielded)
        (void)!nice(10);
    yielded = true;
    uint32_t mark = cli_keep_mark();
    struct sample sample = {.namespace = cli_format("%016" PRIx64, fabric_namespace())};
    sample_gpus(&sample); /* first, since NVML is slow to start */
    sample_processes(&sample);
    sample.at = (double)base_now() / SECOND;
    sample_devices(&sample);
    schema_pack_into(reply, &sample_schema, &sample);
    cli_keep_release(mark);
    return NULL;
}
