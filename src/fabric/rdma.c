/* RDMA ports and their GIDs, from sysfs. A GID's index differs between nodes and moves when a port
 * flaps, so it is always looked up by type and address. */
#include "fabric/sysfs.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <stdlib.h>
#include <unistd.h>

/* A table is nearly all empty, and each entry is a file. So a search may end after a long gap. */
enum { PORTS_MAX = 8, LONG_GAP = 16 };

static void visit_device(const struct fabric_sysfs *sysfs, const char *name,
                         fabric_port_visitor *visit, void *context) {
    struct fabric_rdma_port port = {0};
    base_format(port.device, sizeof port.device, "%s", name);
    SYSFS_READ(sysfs, port.firmware, SYSFS_RDMA "fw_ver", name);
    for (port.number = 1; port.number <= PORTS_MAX; port.number++) {
        char layer[32];
        if (!SYSFS_READ(sysfs, port.state, SYSFS_PORT "state", name, port.number))
            continue;
        SYSFS_READ(sysfs, layer, SYSFS_PORT "link_layer", name, port.number);
        port.infiniband = strcmp(layer, "InfiniBand") == 0;
        visit(sysfs, &port, context);
    }
}

void fabric_visit_rdma_ports(const struct fabric_sysfs *sysfs, fabric_port_visitor *visit,
                             void *context) {
    char folder[PATH_MAX];
    struct dirent **entries;
    int count = scandir(sysfs_path(sysfs, folder, "class/infiniband"), &entries, NULL, alphasort);
    if (count < 0)
        return;
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.')
            visit_device(sysfs, entries[i]->d_name, visit, context);
        free(entries[i]);
    }
    free(entries);
}

bool fabric_read_gid(const struct fabric_sysfs *sysfs, const struct fabric_rdma_port *port,
                     int index, struct fabric_gid *gid) {
    static const uint8_t unused[16];
    const char *device = port->device;
    char type[32];
    *gid = (struct fabric_gid){0};
    if (index >= FABRIC_GIDS_MAX ||
        !SYSFS_READ(sysfs, gid->text, SYSFS_PORT "gids/%d", device, port->number, index) ||
        inet_pton(AF_INET6, gid->text, gid->bytes) != 1)
        return false;
    if (memcmp(gid->bytes, unused, sizeof unused) == 0 ||
        !SYSFS_READ(sysfs, type, SYSFS_PORT "gid_attrs/types/%d", device, port->number, index))
        return true;
    gid->is_v2 = strcmp(type, "RoCE v2") == 0;
    SYSFS_READ(sysfs, gid->netdev, SYSFS_PORT "gid_attrs/ndevs/%d", device, port->number, index);
    return true;
}

static bool is_active(const struct fabric_rdma_port *port) {
    return strcmp(port->state, "4: ACTIVE") == 0;
}

/* Which network device a port belongs to */

static void pair_by_name(struct fabric_devices *devices, const char *name,
                         const struct fabric_rdma_port *port) {
    for (uint32_t i = 0; i < devices->count; i++)
        if (!devices->items[i].rdma.device[0] && strcmp(devices->items[i].nic.name, name) == 0)
            devices->items[i].rdma = *port;
}

/* Older cards have several ports on one PCI function. `dev_port` counts them from 0. */
static bool shares_pci_function(const struct fabric_sysfs *sysfs, const char *name,
                                const struct fabric_rdma_port *port) {
    char path[PATH_MAX];
    char number[16];
    if (access(sysfs_path(sysfs, path, SYSFS_RDMA "device/net/%s", port->device, name), F_OK) != 0)
        return false;
    SYSFS_READ(sysfs, number, SYSFS_NET "dev_port", name);
    return strtoul(number, NULL, 10) + 1 == port->number;
}

/* Some onboard gigabit ports offer iWARP, which no job can use. */
static bool is_iwarp(const struct fabric_sysfs *sysfs, const struct fabric_rdma_port *port) {
    char type[32];
    SYSFS_READ(sysfs, type, SYSFS_RDMA "node_type", port->device);
    return strcmp(type, "4: RNIC") == 0;
}

/* A port that is down has no GIDs, Soft-RoCE has no PCI function, and a VLAN has only GIDs. */
static void pair_port(const struct fabric_sysfs *sysfs, const struct fabric_rdma_port *port,
                      void *context) {
    struct fabric_devices *devices = context;
    struct fabric_gid gid;
    char parent[FABRIC_NAME_MAX + 1];
    if (port->infiniband) {
        devices->has_infiniband |= is_active(port);
        return;
    }
    if (is_iwarp(sysfs, port))
        return;
    for (uint32_t i = 0; i < devices->count; i++)
        if (shares_pci_function(sysfs, devices->items[i].nic.name, port))
            pair_by_name(devices, devices->items[i].nic.name, port);
    if (SYSFS_READ(sysfs, parent, SYSFS_RDMA "parent", port->device))
        pair_by_name(devices, parent, port);
    for (int index = 0, gap = 0; gap < LONG_GAP && fabric_read_gid(sysfs, port, index, &gid);
         index++) {
        gap = gid.netdev[0] ? 0 : gap + 1;
        pair_by_name(devices, gid.netdev, port);
    }
}

void fabric_find_rdma_ports(struct fabric_devices *devices, const struct fabric_sysfs *sysfs) {
    fabric_visit_rdma_ports(sysfs, pair_port, devices);
}

/* What a job can use */

static void claim(struct fabric_nic *nic, const struct fabric_rdma_port *port) {
    memcpy(nic->rdma_name, port->device, sizeof nic->rdma_name);
    nic->rdma_port = (uint8_t)port->number;
}

static bool is_claimed_by(const struct fabric_nic *nic, const struct fabric_rdma_port *port) {
    return nic->rdma_port == port->number && strcmp(nic->rdma_name, port->device) == 0;
}

static void attach_gid(struct fabric_nic *nic, const struct fabric_rdma_port *port, int index,
                       const struct fabric_gid *gid) {
    if (nic->rdma_name[0] && strcmp(nic->rdma_name, port->device) != 0)
        return;
    if (!gid->is_v2) {
        if (memcmp(fabric_mac_address(nic).bytes, gid->bytes, sizeof gid->bytes) == 0) {
            nic->has_roce_v1 = true;
            nic->roce_v1_index = (uint8_t)index;
        }
        return;
    }
    /* A GID can be listed although the device has no such address. That one is of no use. */
    for (uint32_t a = 0; a < nic->address_count; a++) {
        if (memcmp(nic->addresses[a].bytes, gid->bytes, sizeof gid->bytes) == 0) {
            nic->addresses[a].gid_index = (int16_t)index;
            claim(nic, port);
        }
    }
}

/* Whether the port has a network device, and a GID for every address there. */
static bool is_complete(const struct fabric *fabric, const struct fabric_rdma_port *port) {
    bool claimed = false;
    for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++) {
        if (!is_claimed_by(nic, port))
            continue;
        claimed = true;
        for (uint32_t a = 0; a < nic->address_count; a++)
            if (nic->addresses[a].gid_index == FABRIC_NO_GID)
                return false;
    }
    return claimed;
}

/* In Mbit/s. */
static uint32_t rate_of(const struct fabric_sysfs *sysfs, const struct fabric_rdma_port *port) {
    char rate[64];
    SYSFS_READ(sysfs, rate, SYSFS_PORT "rate", port->device, port->number);
    return 1000 * (uint32_t)strtoul(rate, NULL, 10);
}

static void add_roce(struct fabric *fabric, const struct fabric_sysfs *sysfs,
                     const struct fabric_rdma_port *port) {
    struct fabric_gid gid;
    for (int index = 0, gap = 0; fabric_read_gid(sysfs, port, index, &gid); index++) {
        gap = gid.netdev[0] ? 0 : gap + 1;
        if (gap == LONG_GAP && is_complete(fabric, port))
            return;
        for (uint32_t i = 0; i < fabric->count && !gap; i++)
            if (strcmp(fabric->nics[i].name, gid.netdev) == 0)
                attach_gid(&fabric->nics[i], port, index, &gid);
    }
}

static void add_infiniband(struct fabric *fabric, const struct fabric_sysfs *sysfs,
                           const struct fabric_rdma_port *port) {
    struct fabric_gid gid;
    if (fabric->count == FABRIC_NICS_MAX || !fabric_read_gid(sysfs, port, 0, &gid))
        return;
    struct fabric_nic *nic = &fabric->nics[fabric->count++];
    *nic = (struct fabric_nic){.infiniband = true, .address_count = 1, .addresses[0].prefix = 64};
    memcpy(nic->addresses[0].bytes, gid.bytes, sizeof gid.bytes);
    nic->speed = rate_of(sysfs, port);
    claim(nic, port);
}

static void add_port(const struct fabric_sysfs *sysfs, const struct fabric_rdma_port *port,
                     void *context) {
    struct fabric *fabric = context;
    if (!is_active(port))
        return;
    if (port->infiniband) {
        add_infiniband(fabric, sysfs, port);
        return;
    }
    add_roce(fabric, sysfs, port);
    /* A virtual network device may tell less than the port behind it, or nothing. */
    for (struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++)
        if (is_claimed_by(nic, port))
            nic->speed = MAX(nic->speed, rate_of(sysfs, port));
}

void fabric_add_rdma(struct fabric *fabric, const struct fabric_sysfs *sysfs) {
    fabric_visit_rdma_ports(sysfs, add_port, fabric);
}
