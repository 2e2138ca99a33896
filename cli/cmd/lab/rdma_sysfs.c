/* A ConnectX's files in sysfs. The supervisor writes them under LAB_RDMA_SYS, and a node sees them
 * in /sys, which is what their links name. */
#include "cmd/lab/rdma.h"

#include <fcntl.h>
#include <stddef.h>

#define DRAFT CX_FOLDER "/draft"
#define NO_GID "0000:0000:0000:0000:0000:0000:0000:0000"

/* The two `data` counters count words of four bytes. */
static const struct {
    const char *name;
    size_t offset;
    uint64_t unit;
} counters[] = {
    {"counters/port_xmit_data", offsetof(struct cx_counters, tx_bytes), 4},
    {"counters/port_rcv_data", offsetof(struct cx_counters, rx_bytes), 4},
    {"counters/port_xmit_packets", offsetof(struct cx_counters, tx_packets), 1},
    {"counters/port_rcv_packets", offsetof(struct cx_counters, rx_packets), 1},
    {"hw_counters/local_ack_timeout_err", offsetof(struct cx_counters, timeouts), 1},
    {"hw_counters/packet_seq_err", offsetof(struct cx_counters, naks), 1},
    {"hw_counters/rnr_nak_retry_err", offsetof(struct cx_counters, rnr), 1},
    {"hw_counters/out_of_sequence", offsetof(struct cx_counters, out_of_sequence), 1},
    {"hw_counters/out_of_buffer", offsetof(struct cx_counters, out_of_buffer), 1},
};

/* Replaces a file whole, so that a reader never finds it empty. */
static void put(const char *folder, const char *name, const char *text) {
    const char *path = cli_format("%s/%s", folder, name);
    LAB_MUST(cli_file_set(DRAFT, cli_format("%s\n", text)) && rename(DRAFT, path) == 0,
             "cannot write %s: %m", path);
}

static const char *make_folder(const char *parent, const char *name) {
    return lab_files_make_folder(cli_format("%s/%s", parent, name));
}

/* What changes */

static const char *port_of(const struct lab *lab, uint32_t node, uint32_t slot) {
    return cli_format(LAB_RDMA_SYS "/%s/infiniband/%s/ports/1", node,
                      lab->nodes[node].devices[slot].pci,
                      lab->connectx->nodes[node].halves[slot].name);
}

void lab_rdma_sysfs_show_port(const struct lab *lab, uint32_t node, uint32_t slot) {
    const char *port = port_of(lab, node, slot);
    bool active = lab->connectx->nodes[node].halves[slot].port_changes % 2;
    put(port, "state", active ? "4: ACTIVE" : "1: DOWN");
    put(port, "phys_state", active ? "5: LinkUp" : "3: Disabled");
}

/* In groups of two bytes, with every zero. */
static const char *hex_text(const void *bytes, size_t size) {
    const char *text = "";
    for (const uint8_t *at = bytes; at < (const uint8_t *)bytes + size; at += 2)
        text = cli_join(text, ":", cli_format("%02x%02x", at[0], at[1]));
    return text;
}

/* The kernel refuses to read the attributes of an empty entry. Here they are absent. */
void lab_rdma_sysfs_show_gid(const struct lab *lab, uint32_t node, uint32_t slot, uint32_t index,
                             const char *netdev) {
    const struct cx_gid *gid = &lab->connectx->nodes[node].halves[slot].gids[index];
    const char *port = port_of(lab, node, slot);
    if (gid->version) {
        put(port, cli_format("gid_attrs/types/%u", index),
            gid->version == 1 ? "IB/RoCE v1" : "RoCE v2");
        put(port, cli_format("gid_attrs/ndevs/%u", index), netdev);
    } else {
        unlink(cli_format("%s/gid_attrs/types/%u", port, index));
        unlink(cli_format("%s/gid_attrs/ndevs/%u", port, index));
    }
    put(port, cli_format("gids/%u", index),
        gid->version ? hex_text(&gid->value, sizeof gid->value) : NO_GID);
}

void lab_rdma_sysfs_show_counters(const struct lab *lab, uint32_t node, uint32_t slot) {
    static uint64_t shown[CX_NODES][CX_HALVES][COUNT_OF(counters)];
    const uint8_t *all = (const uint8_t *)&lab->connectx->nodes[node].halves[slot].counters;
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        uint64_t value = *(const _Atomic uint64_t *)(all + counters[i].offset) / counters[i].unit;
        if (value != shown[node][slot][i])
            put(port_of(lab, node, slot), counters[i].name, cli_format("%ju", value));
        shown[node][slot][i] = value;
    }
}

/* What stays */

static void make_port(const char *port) {
    static const char *const folders[] = {"gids",  "gid_attrs/types", "gid_attrs/ndevs",
                                          "pkeys", "counters",        "hw_counters"};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        make_folder(port, folders[i]);
    put(port, "link_layer", "Ethernet");
    put(port, "rate", "200 Gb/sec (2X NDR)");
    put(port, "lid", "0x0");
    put(port, "pkeys/0", "0xffff");
    put(port, "gids/0", NO_GID);
    put(port, "counters/port_rcv_errors", "0");
    put(port, "counters/symbol_error", "0");
    for (size_t i = 0; i < COUNT_OF(counters); i++)
        put(port, counters[i].name, "0");
    /* As links to one file, the empty entries take one page. */
    int gids = open(cli_format("%s/gids", port), O_PATH | O_CLOEXEC);
    for (uint32_t index = 1; index < CX_GIDS; index++)
        LAB_MUST(linkat(gids, "0", gids, cli_format("%u", index), 0) == 0,
                 "cannot make the GIDs of %s: %m", port);
    close(gids);
}

/* A Spark has one NUMA node, so the NIC is on that of the machine's first NVIDIA device. */
static const char *numa_node(void) {
    ARRAY_EACH (device, texts_glob("/sys/bus/pci/devices/*"))
        if (strcmp(CLI_READ("%s/vendor", *device), "0x10de") == 0 &&
            *CLI_READ("%s/numa_node", *device))
            return CLI_READ("%s/numa_node", *device);
    return "-1";
}

static void make_pci_device(const char *folder, const char *class, uint32_t vendor, uint32_t part) {
    static const char *numa;
    numa = numa ? numa : numa_node();
    put(folder, "max_link_speed", "32.0 GT/s PCIe");
    put(folder, "current_link_speed", "32.0 GT/s PCIe");
    put(folder, "max_link_width", "4");
    put(folder, "current_link_width", "4");
    put(folder, "class", class);
    put(folder, "vendor", cli_format("0x%04x", vendor));
    put(folder, "device", cli_format("0x%04x", part));
    put(folder, "subsystem_vendor", cli_format("0x%04x", vendor));
    put(folder, "subsystem_device", "0x0000");
    put(folder, "numa_node", numa);
    lab_files_make_link(folder, "subsystem", "/sys/bus/pci");
}

static void make_half(const struct lab *lab, uint32_t node, uint32_t slot, const char *root) {
    const struct lab_device *device = &lab->nodes[node].devices[slot];
    const struct cx_half *halves = lab->connectx->nodes[node].halves;
    const char *name = halves[slot].name;
    const char *shown = cli_format("/sys/%s", device->pci);
    const char *function = make_folder(root, device->pci);
    make_pci_device(function, "0x020000", CX_VENDOR, CX_PART);
    lab_files_make_link(make_folder(function, "net"), device->name,
                        cli_format("/sys/class/net/%s", device->name));

    const char *rdma = make_folder(function, cli_format("infiniband/%s", name));
    put(rdma, "fw_ver", CX_FIRMWARE);
    put(rdma, "hca_type", "MT4129");
    put(rdma, "node_type", "1: CA");
    put(rdma, "node_guid", hex_text(&halves[slot].guid, sizeof(uint64_t)));
    put(rdma, "sys_image_guid", hex_text(&halves[0].guid, sizeof(uint64_t)));
    lab_files_make_link(rdma, "device", shown);
    make_port(make_folder(rdma, "ports/1"));
    lab_rdma_sysfs_show_port(lab, node, slot);
    lab_files_make_link(make_folder(root, "class/infiniband"), name,
                        cli_format("%s/infiniband/%s", shown, name));

    const char *place = cli_format("infiniband_verbs/uverbs%u", slot);
    const char *verbs = make_folder(function, place);
    put(verbs, "ibdev", name);
    lab_files_make_link(verbs, "device", shown);
    lab_files_make_link(make_folder(root, "class/infiniband_verbs"), cli_format("uverbs%u", slot),
                        cli_format("%s/%s", shown, place));
}

static bool machine_has_bus(uint32_t domain, uint32_t bus) {
    return access(cli_format("/sys/class/pci_bus/%04x:%02x", domain, bus), F_OK) == 0;
}

/* The addresses are a Spark's, but for those that the machine's own devices have. */
static void make_pcie_link(struct lab *lab, uint32_t node, uint32_t link, const char *root) {
    enum { STEP = 0x10, LAST_BUS = 0xf0 };
    uint32_t domain = 0;
    uint32_t root_bus = 0;
    while (machine_has_bus(domain, 1) || machine_has_bus(domain + 2, 1))
        domain += STEP;
    domain += 2 * link;
    while (root_bus < LAST_BUS && machine_has_bus(domain, root_bus))
        root_bus += STEP;
    const char *bridge =
        cli_format("devices/pci%04x:%02x/%04x:%02x:00.0", domain, root_bus, domain, root_bus);
    const char *bus = cli_format("%s/pci_bus/%04x:01", bridge, domain);
    make_pci_device(make_folder(root, bridge), "0x060400", 0x10de, 0x22ce);
    make_folder(root, bus);
    lab_files_make_link(make_folder(root, "class/pci_bus"), cli_format("%04x:01", domain),
                        cli_format("/sys/%s", bus));
    for (uint32_t port = 0; port < LAB_PORTS; port++) {
        struct lab_device *device = &lab->nodes[node].devices[port * LAB_HALVES + link];
        base_format(device->pci, sizeof device->pci, "%s/%04x:01:00.%u", bridge, domain, port);
    }
}

void lab_rdma_sysfs_make(struct lab *lab, uint32_t node) {
    const char *root = cli_format(LAB_RDMA_SYS, node);
    for (uint32_t link = 0; link < CX_LINKS; link++)
        make_pcie_link(lab, node, link, root);
    for (uint32_t slot = 0; slot < CX_HALVES; slot++)
        make_half(lab, node, slot, root);
}
