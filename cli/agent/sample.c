/* The request "sample". */
#include "agent/node.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static bool has_ipv4(const struct fabric_nic *nic) {
    for (uint32_t i = 0; i < nic->address_count; i++)
        if (fabric_address_is_v4(&nic->addresses[i]))
            return true;
    return false;
}

static bool has_had_carrier(const struct fabric_nic *nic) {
    return strtol(NODE_READ("/sys/class/net/%s/carrier_up_count", nic->name), NULL, 10) > 0;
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
                                   .had_carrier = has_had_carrier(&device->nic),
                                   .has_address = has_ipv4(&device->nic),
                                   .tx_bytes = counters.tx_bytes,
                                   .rx_bytes = counters.rx_bytes,
                                   .errors = counters.errors};
    }
    free(devices.items);
    ARRAY_SORT(sample->devices);
}

/* Any packet makes the kernel ask by ARP, and later check what it has learnt. Unlike an answer to
 * the packet, that needs no root and passes the far end's firewall. */
static void call_neighbours(const struct sample_neighbours *half) {
    enum { DISCARD_PORT = 9 };
    ARRAY_EACH (address, half->addresses) {
        struct probe_target target = {.to = *address, .device = half->device};
        int fd = node_connect(&target, DISCARD_PORT, SOCK_DGRAM, 0);
        if (fd < 0)
            continue;
        (void)send(fd, "", 0, 0);
        close(fd);
    }
}

/* One that was not asked for, since this node's own rules stopped the packet, proves nothing. */
static bool is_unanswered(const struct sample_neighbours *half) {
    struct fabric_nic nic = {0};
    bool has_asked = false;
    base_format(nic.name, sizeof nic.name, "%s", half->device);
    ARRAY_EACH (text, half->addresses) {
        struct fabric_address address;
        if (!address_parse(*text, &address))
            continue;
        if (fabric_neighbour_mac(&nic, &address, (uint8_t[6]){0}))
            return false;
        has_asked |= fabric_has_asked_for(&nic, &address);
    }
    return has_asked;
}

static void check_neighbours(const struct sample_request *request, struct sample *sample) {
    static int64_t call_at;
    int64_t now = base_now();
    int64_t deadline = now + 200 * MILLISECOND;
    bool is_due = now >= call_at;
    call_at = is_due ? now + 5 * SECOND : call_at;
    ARRAY_EACH (half, request->halves)
        if (is_due || is_unanswered(half))
            call_neighbours(half);
    ARRAY_EACH (half, request->halves) {
        struct sample_device *device = ARRAY_FIND(sample->devices, half->device);
        while (device && device->carrier && (device->unanswered = is_unanswered(half)) &&
               base_now() < deadline)
            base_sleep(5 * MILLISECOND);
    }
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

const char *sample_node(const struct sample_request *request, struct sample *reply) {
    static bool yielded;
    if (!yielded)
        (void)!nice(10);
    yielded = true;
    reply->namespace = cli_format("%016" PRIx64, fabric_namespace());
    sample_gpus(reply); /* first, since NVML is slow to start */
    sample_processes(reply);
    reply->at = (double)base_now() / SECOND;
    sample_devices(reply);
    check_neighbours(request, reply);
    return NULL;
}
