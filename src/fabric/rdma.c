/* RDMA ports and their GIDs, from sysfs. A GID's index differs between nodes and moves when a port
 * flaps, so it is always looked up by type and address. */
#include "fabric/fabric.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <limits.h>
#include <stdlib.h>

enum { PORTS_MAX = 8, GIDS_MAX = 256, LONG_GAP = 16 };

struct port {
    const char *device;
    unsigned number;
    char folder[PATH_MAX];
};

static bool read_gid(const struct port *port, int index, uint8_t gid[16]) {
    char line[64];
    return base_read_line(line, sizeof line, "%s/gids/%d", port->folder, index) &&
           inet_pton(AF_INET6, line, gid) == 1;
}

static void claim(struct fabric_nic *nic, const struct port *port) {
    base_format(nic->rdma_name, sizeof nic->rdma_name, "%s", port->device);
    nic->rdma_port = (uint8_t)port->number;
}

static void attach_gid(struct fabric_nic *nic, const struct port *port, int index,
                       const uint8_t gid[16], bool is_v2) {
    if (nic->rdma_name[0] && strcmp(nic->rdma_name, port->device) != 0)
        return;
    if (!is_v2) {
        if (memcmp(fabric_mac_address(nic).bytes, gid, 16) == 0) {
            nic->has_roce_v1 = true;
            nic->roce_v1_index = (uint8_t)index;
        }
        return;
    }
    /* A GID can be listed although the device has no such address. That one is of no use. */
    for (uint32_t a = 0; a < nic->address_count; a++) {
        if (memcmp(nic->addresses[a].bytes, gid, 16) == 0) {
            nic->addresses[a].gid_index = (int16_t)index;
            claim(nic, port);
        }
    }
}

/* Whether the port has a network device, and a GID for every address there. */
static bool is_complete(const struct fabric *fabric, const struct port *port) {
    bool claimed = false;
    for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++) {
        if (nic->rdma_port != port->number || strcmp(nic->rdma_name, port->device) != 0)
            continue;
        claimed = true;
        for (uint32_t a = 0; a < nic->address_count; a++)
            if (nic->addresses[a].gid_index == FABRIC_NO_GID)
                return false;
    }
    return claimed;
}

/* A table is nearly all empty, and each entry is a file: so stop once nothing more is missing. */
static void add_roce(struct fabric *fabric, const struct port *port) {
    static const uint8_t empty[16];
    uint8_t gid[16];
    for (int index = 0, gap = 0; index < GIDS_MAX && read_gid(port, index, gid); index++) {
        char type[32];
        char netdev[FABRIC_NAME_MAX + 1];
        gap = memcmp(gid, empty, sizeof gid) == 0 ? gap + 1 : 0;
        if (gap == LONG_GAP && is_complete(fabric, port))
            return;
        if (gap ||
            !base_read_line(type, sizeof type, "%s/gid_attrs/types/%d", port->folder, index) ||
            !base_read_line(netdev, sizeof netdev, "%s/gid_attrs/ndevs/%d", port->folder, index))
            continue;
        for (uint32_t i = 0; i < fabric->count; i++)
            if (strcmp(fabric->nics[i].name, netdev) == 0)
                attach_gid(&fabric->nics[i], port, index, gid, strcmp(type, "RoCE v2") == 0);
    }
}

static void add_infiniband(struct fabric *fabric, const struct port *port) {
    struct fabric_nic nic = {.infiniband = true, .address_count = 1, .addresses[0].prefix = 64};
    char rate[64];
    if (!read_gid(port, 0, nic.addresses[0].bytes))
        return;
    if (base_read_line(rate, sizeof rate, "%s/rate", port->folder))
        nic.speed = 1000 * (uint32_t)strtoul(rate, NULL, 10);
    claim(&nic, port);
    if (fabric->count < FABRIC_NICS_MAX)
        fabric->nics[fabric->count++] = nic;
}

static void add_device(struct fabric *fabric, const char *folder, const char *device) {
    struct port port = {.device = device};
    for (port.number = 1; port.number <= PORTS_MAX; port.number++) {
        char state[32];
        char layer[32];
        base_format(port.folder, sizeof port.folder, "%s/%s/ports/%u", folder, device, port.number);
        if (!base_read_line(state, sizeof state, "%s/state", port.folder) ||
            strcmp(state, "4: ACTIVE") != 0 ||
            !base_read_line(layer, sizeof layer, "%s/link_layer", port.folder))
            continue;
        if (strcmp(layer, "InfiniBand") == 0)
            add_infiniband(fabric, &port);
        else
            add_roce(fabric, &port);
    }
}

void fabric_add_rdma(struct fabric *fabric, const char *sysfs) {
    char folder[PATH_MAX];
    struct dirent **devices;
    base_format(folder, sizeof folder, "%s/class/infiniband", sysfs);
    int count = scandir(folder, &devices, NULL, alphasort);
    if (count < 0)
        return;
    for (int i = 0; i < count; i++) {
        if (devices[i]->d_name[0] != '.')
            add_device(fabric, folder, devices[i]->d_name);
        free(devices[i]);
    }
    free(devices);
}
