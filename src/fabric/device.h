/* Every network device of this node, also those that are down or have no address, with its role and
 * the RDMA port behind it. fabric_scan and the command both start from this list, so a job and
 * `braid doctor` judge a device alike. Any thread may call. */
#pragma once

#include "fabric/fabric.h"

enum { FABRIC_GIDS_MAX = 256, FABRIC_LOSS_COUNTERS = 5 };

struct fabric_sysfs {
    const char *root;    /* normally /sys */
    const char *overlay; /* a tree whose entries hide those of `root`; or NULL */
};
extern const struct fabric_sysfs fabric_own_sysfs;

struct fabric_rdma_port {
    char device[FABRIC_RDMA_NAME_MAX];
    unsigned number;
    char state[32]; /* such as "4: ACTIVE" */
    char firmware[64];
    bool infiniband;
};

struct fabric_gid {
    uint8_t bytes[16];
    char text[FABRIC_ADDRESS_TEXT_MAX];
    char netdev[FABRIC_NAME_MAX + 1]; /* empty for an unused entry, and on InfiniBand */
    bool is_v2;
};

struct fabric_device {
    struct fabric_nic nic; /* without the RDMA fields, which fabric_add_rdma fills in */
    bool up;               /* switched on; `nic.down` says whether it lacks carrier */
    bool has_default_route, has_default_router;
    struct fabric_address default_router;
    char driver[33], firmware[33];
    char port_name[16];           /* such as "p0" */
    char pci[64];                 /* such as "0002:01:00.1" */
    struct fabric_rdma_port rdma; /* in any state; its `device` is empty if there is none */
};

struct fabric_devices {
    struct fabric_device *items;
    uint32_t count, capacity;
    bool has_infiniband; /* an active port */
    bool has_fabric;     /* it has fast ports, with carrier or without */
};

/* scan.c */

/* Lists all but the loopback device. The caller frees `items`. No setting applies. */
result fabric_list_devices(const struct fabric_sysfs *sysfs, struct fabric_devices *devices);
/* NULL if none has that name. */
struct fabric_device *fabric_find_device(const struct fabric_devices *devices, const char *name);

/* role.c */

/* Whether it has a port name, RDMA or 25 Gb/s, and so is surely meant for data. */
bool fabric_device_is_fast(const struct fabric_device *device);
/* Tells management from data. It leaves FABRIC_LAST_RESORT, which the kind of device decides. */
void fabric_assign_roles(struct fabric_devices *devices);

/* bus.c */

/* Finds a device's port and PCIe link. */
void fabric_add_bus(struct fabric_device *device, const struct fabric_sysfs *sysfs);

/* rdma.c */

typedef void fabric_port_visitor(const struct fabric_sysfs *sysfs,
                                 const struct fabric_rdma_port *port, void *context);
/* In the order of the devices' names. */
void fabric_visit_rdma_ports(const struct fabric_sysfs *sysfs, fabric_port_visitor *visit,
                             void *context);
/* False beyond the end of the port's table. */
bool fabric_read_gid(const struct fabric_sysfs *sysfs, const struct fabric_rdma_port *port,
                     int index, struct fabric_gid *gid);
/* Sets each device's `rdma`, and `has_infiniband`. */
void fabric_find_rdma_ports(struct fabric_devices *devices, const struct fabric_sysfs *sysfs);
/* Gives addresses their GIDs on the active RoCE ports, and adds the active InfiniBand ports. */
void fabric_add_rdma(struct fabric *fabric, const struct fabric_sysfs *sysfs);

/* counters.c */

struct fabric_counters {
    int64_t tx_bytes, rx_bytes, errors;   /* of IP and RDMA together */
    int64_t losses[FABRIC_LOSS_COUNTERS]; /* packets that were lost or damaged */
};
/* The kernel's names for `losses`. */
extern const char *const fabric_loss_names[FABRIC_LOSS_COUNTERS];
/* A counter that the device lacks reads 0. */
struct fabric_counters fabric_read_counters(const struct fabric_device *device,
                                            const struct fabric_sysfs *sysfs);

/* What an RDMA port has sent, for all its queue pairs and processes together. Counters for one
 * queue pair take CAP_NET_ADMIN. */
struct fabric_rdma_sends {
    uint64_t bytes;
    uint64_t resends; /* times that it went back for a lost packet */
};
/* False where the driver lacks mlx5's counters. It may block. */
bool fabric_read_rdma_sends(const struct fabric_nic *nic, struct fabric_rdma_sends *sends);
