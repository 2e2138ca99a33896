/* The request "sample". */
#include "agent/node.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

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
    ARRAY_SORT(sample->devices);
}

/* An idle GPU, and clocks that were set on purpose, are left out. */
static struct texts name_throttles(const int64_t *reasons) {
    static const struct {
        unsigned bits;
        const char *name;
    } known[] = {{NVML_POWER_CAP, "power_cap"},
                 {NVML_SLOWDOWN, "slowdown"},
                 {NVML_THERMAL, "thermal"},
                 {NVML_POWER_BRAKE, "power_brake"}};
    struct texts names = {0};
    for (size_t i = 0; reasons && i < COUNT_OF(known); i++)
        if (*reasons & known[i].bits)
            *ARRAY_ADD(names) = known[i].name;
    return names;
}

static void sample_gpus(struct sample *sample) {
    struct nvml_gpus gpus = {0};
    (void)nvml_read(&gpus);
    ARRAY_EACH (gpu, gpus) {
        double *watts = gpu->milliwatts ? CLI_BOX(double, (double)*gpu->milliwatts / 1000) : NULL;
        *ARRAY_ADD(sample->gpus) =
            (struct sample_gpu){.gpu = gpu->index,
                                .uuid = gpu->uuid,
                                .celsius = gpu->celsius,
                                .watts = watts,
                                .megahertz = gpu->clock,
                                .throttled = name_throttles(gpu->throttling)};
    }
}

const char *sample_node(const struct nothing *request, struct sample *reply) {
    static bool yielded;
    (void)request;
    if (!yielded)
        (void)!nice(10);
    yielded = true;
    reply->namespace = cli_format("%016" PRIx64, fabric_namespace());
    sample_gpus(reply); /* first, since NVML is slow to start */
    sample_processes(reply);
    reply->at = (double)base_now() / SECOND;
    sample_devices(reply);
    return NULL;
}
