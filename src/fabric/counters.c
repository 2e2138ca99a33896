/* A device's traffic and errors. RDMA goes round the network device's own counters, so those of its
 * RDMA port are added. */
#include "fabric/sysfs.h"

#include <stdlib.h>

enum { ROCE_LOSSES = 3 }; /* the first of fabric_loss_names */

const char *const fabric_loss_names[FABRIC_LOSS_COUNTERS] = {"packet_seq_err", "out_of_sequence",
                                                             "local_ack_timeout_err",
                                                             "rx_crc_errors", "rx_missed_errors"};

/* The top byte is dropped, so that sums of counters cannot overflow. */
static int64_t parse(const char *line) {
    return (int64_t)(strtoull(line, NULL, 10) & (UINT64_MAX >> 8));
}

static int64_t read_net(const struct fabric_device *device, const struct fabric_sysfs *sysfs,
                        const char *name) {
    char line[32];
    SYSFS_READ(sysfs, line, SYSFS_NET "statistics/%s", device->nic.name, name);
    return parse(line);
}

static int64_t read_rdma(const struct fabric_rdma_port *port, const struct fabric_sysfs *sysfs,
                         const char *folder, const char *name) {
    char line[32] = "";
    if (port->device[0])
        SYSFS_READ(sysfs, line, SYSFS_PORT "%s/%s", port->device, port->number, folder, name);
    return parse(line);
}

struct fabric_counters fabric_read_counters(const struct fabric_device *device,
                                            const struct fabric_sysfs *sysfs) {
    const struct fabric_rdma_port *port = &device->rdma;
    /* The two RDMA data counters count words of four bytes. */
    struct fabric_counters counters = {
        .tx_bytes = read_net(device, sysfs, "tx_bytes") +
                    4 * read_rdma(port, sysfs, "counters", "port_xmit_data"),
        .rx_bytes = read_net(device, sysfs, "rx_bytes") +
                    4 * read_rdma(port, sysfs, "counters", "port_rcv_data"),
        .errors = read_net(device, sysfs, "rx_errors") + read_net(device, sysfs, "tx_errors") +
                  read_rdma(port, sysfs, "counters", "port_rcv_errors") +
                  read_rdma(port, sysfs, "counters", "symbol_error")};
    for (size_t i = 0; i < ROCE_LOSSES; i++) {
        counters.losses[i] = read_rdma(port, sysfs, "hw_counters", fabric_loss_names[i]);
        counters.errors += counters.losses[i];
    }
    for (size_t i = ROCE_LOSSES; i < FABRIC_LOSS_COUNTERS; i++)
        counters.losses[i] = read_net(device, sysfs, fabric_loss_names[i]);
    return counters;
}

static bool add_count(const struct fabric_nic *nic, const char *name, uint64_t *sum) {
    char line[32];
    bool known =
        SYSFS_READ(&fabric_own_sysfs, line, SYSFS_PORT "%s", nic->rdma_name, nic->rdma_port, name);
    *sum += (uint64_t)parse(line);
    return known;
}

/* A sender goes back on a NAK, when its timer runs out, or sooner by adaptive retransmission, which
 * older cards lack. The bytes come first, so that they never run ahead of their losses. */
bool fabric_read_rdma_sends(const struct fabric_nic *nic, struct fabric_rdma_sends *sends) {
    uint64_t words = 0;
    *sends = (struct fabric_rdma_sends){0};
    if (!add_count(nic, "counters/port_xmit_data", &words) ||
        !add_count(nic, "hw_counters/packet_seq_err", &sends->resends) ||
        !add_count(nic, "hw_counters/local_ack_timeout_err", &sends->resends))
        return false;
    (void)add_count(nic, "hw_counters/roce_adp_retrans", &sends->resends);
    sends->bytes = 4 * words;
    return true;
}
