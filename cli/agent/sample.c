/* The request "sample". */
#include "agent/sample.h"

#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "fabric/fabric.h"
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

static int64_t read_counter(const char *folder, const char *name) {
    char line[32];
    uint64_t number;
    if (!base_read_line(line, sizeof line, "%s/%s", folder, name) ||
        !cli_parse_number(line, &number))
        return 0;
    return (int64_t)(number & (UINT64_MAX >> 8));
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

static bool find_rdma_port(const char *device, char port[PATH_MAX]) {
    base_format(port, PATH_MAX, "%s/device/infiniband", device);
    DIR *folder = opendir(port);
    const struct dirent *entry = NULL;
    while (folder && (entry = readdir(folder)) && !is_visible(entry)) {
    }
    if (entry)
        base_append(port, PATH_MAX, "/%s/ports/%jd", entry->d_name,
                    (intmax_t)read_counter(device, "dev_port") + 1);
    if (folder)
        closedir(folder);
    return entry;
}

/* RDMA bypasses a network device's own counters, so those of its RDMA port are added. */
static struct sample_device read_device(const char *name) {
    static const char *const rdma_errors[] = {
        "counters/port_rcv_errors", "counters/symbol_error", "hw_counters/packet_seq_err",
        "hw_counters/out_of_sequence", "hw_counters/local_ack_timeout_err"};
    char port[PATH_MAX];
    char label[32] = "";
    const char *folder = cli_format("/sys/class/net/%s", name);
    base_read_line(label, sizeof label, "%s/phys_port_name", folder);
    struct sample_device device = {.device = name,
                                   .port = cli_format("%s", label),
                                   .rdma = find_rdma_port(folder, port),
                                   .carrier = read_counter(folder, "carrier") != 0,
                                   .tx_bytes = read_counter(folder, "statistics/tx_bytes"),
                                   .rx_bytes = read_counter(folder, "statistics/rx_bytes"),
                                   .errors = read_counter(folder, "statistics/rx_errors") +
                                             read_counter(folder, "statistics/tx_errors")};
    if (!device.rdma)
        return device;
    /* These two count words of four bytes. */
    device.tx_bytes += 4 * read_counter(port, "counters/port_xmit_data");
    device.rx_bytes += 4 * read_counter(port, "counters/port_rcv_data");
    for (size_t i = 0; i < COUNT_OF(rdma_errors); i++)
        device.errors += read_counter(port, rdma_errors[i]);
    return device;
}

static void sample_devices(struct sample *sample) {
    struct dirent **entries = NULL;
    int count = scandir("/sys/class/net", &entries, is_visible, alphasort);
    for (int i = 0; i < count; i++) {
        const struct dirent *entry = cli_keep(entries[i]);
        *ARRAY_ADD(sample->devices) = read_device(entry->d_name);
    }
    free((void *)entries);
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
