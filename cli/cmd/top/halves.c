/* The counters of this node's halves, from sysfs. RDMA goes round a network device's own counters,
 * so those of its RDMA port are added. */
#include "cmd/top/top.h"

#include <dirent.h>
#include <limits.h>

static int64_t read_counter(const char *folder, const char *name) {
    char line[32];
    uint64_t number;
    return base_read_line(line, sizeof line, "%s/%s", folder, name) &&
                   cli_parse_number(line, &number)
               ? (int64_t)(number & (UINT64_MAX >> 8))
               : 0;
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

static json_t *read_half(const char *name) {
    static const char *const rdma_errors[] = {
        "counters/port_rcv_errors", "counters/symbol_error", "hw_counters/packet_seq_err",
        "hw_counters/out_of_sequence", "hw_counters/local_ack_timeout_err"};
    char device[PATH_MAX];
    char port[PATH_MAX];
    char label[32] = "";
    base_format(device, sizeof device, "/sys/class/net/%s", name);
    int64_t sent = read_counter(device, "statistics/tx_bytes");
    int64_t received = read_counter(device, "statistics/rx_bytes");
    int64_t errors =
        read_counter(device, "statistics/rx_errors") + read_counter(device, "statistics/tx_errors");
    bool rdma = find_rdma_port(device, port);
    if (rdma) {
        /* These two count words of four bytes. */
        sent += 4 * read_counter(port, "counters/port_xmit_data");
        received += 4 * read_counter(port, "counters/port_rcv_data");
        for (size_t i = 0; i < COUNT_OF(rdma_errors); i++)
            errors += read_counter(port, rdma_errors[i]);
    }
    base_read_line(label, sizeof label, "%s/phys_port_name", device);
    return json_pack("{so so sb sb sI sI sI}", "device", cli_json_text(name), "port",
                     cli_json_text(label), "rdma", rdma, "carrier",
                     read_counter(device, "carrier") != 0, "tx_bytes", (json_int_t)sent, "rx_bytes",
                     (json_int_t)received, "errors", (json_int_t)errors);
}

static double growth(const json_t *half, const json_t *before, const char *key) {
    return before ? MAX(top_real_at(half, key) - top_real_at(before, key), 0) : 0;
}

json_t *top_halves_sample(const json_t *before, double seconds) {
    struct dirent **entries = NULL;
    json_t *halves = json_array();
    int count = scandir("/sys/class/net", &entries, is_visible, alphasort);
    for (int i = 0; i < count; i++) {
        json_t *half = read_half(entries[i]->d_name);
        const json_t *earlier = top_find(before, half, "device");
        json_object_set_new(half, "tx_rate",
                            json_real(growth(half, earlier, "tx_bytes") / seconds));
        json_object_set_new(half, "rx_rate",
                            json_real(growth(half, earlier, "rx_bytes") / seconds));
        cli_set_number(half, "new_errors", (int64_t)growth(half, earlier, "errors"));
        json_array_append_new(halves, half);
        free(entries[i]);
    }
    free((void *)entries);
    return halves;
}
