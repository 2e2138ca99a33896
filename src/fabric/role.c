/* The one rule that says which devices are for data. docs/settings.md gives it in words. */
#include "fabric/device.h"

enum { DATA_SPEED = 25000 }; /* Mbit/s */

static bool is_fast_beyond_doubt(const struct fabric_device *device) {
    return device->rdma.device[0] || device->nic.speed >= DATA_SPEED;
}

bool fabric_device_is_fast(const struct fabric_device *device) {
    return device->nic.role != FABRIC_LAST_RESORT &&
           (is_fast_beyond_doubt(device) || device->nic.port);
}

/* Some slow cards name their ports too, so one that holds the default route proves no fabric. */
static bool proves_a_fabric(const struct fabric_device *device) {
    return fabric_device_is_fast(device) &&
           (is_fast_beyond_doubt(device) || !device->has_default_route);
}

/* enP7s7 is the RJ45 port of a Spark, whose ConnectX leaves the bus while it has no cable. */
static bool looks_like_management(const struct fabric_device *device) {
    const char *name = device->nic.name;
    return device->has_default_route || strcmp(name, "enP7s7") == 0 || strstr(name, "mgmt");
}

/* Whatever its port is called. A port that is down has no speed. */
static bool is_known_to_be_slow(const struct fabric_device *device) {
    return device->nic.speed && !is_fast_beyond_doubt(device);
}

/* A fabric with no carrier takes nothing from the other networks: a job may be meant for them. */
void fabric_assign_roles(struct fabric_devices *devices) {
    bool is_live = devices->has_infiniband;
    bool is_certain = devices->has_infiniband; /* the fabric is known by more than its names */
    devices->has_fabric = devices->has_infiniband;
    for (uint32_t i = 0; i < devices->count; i++) {
        const struct fabric_device *device = &devices->items[i];
        if (!proves_a_fabric(device))
            continue;
        devices->has_fabric = true;
        if (device->nic.down)
            continue;
        is_live = true;
        is_certain |= is_fast_beyond_doubt(device);
    }
    for (uint32_t i = 0; i < devices->count; i++) {
        struct fabric_device *device = &devices->items[i];
        bool for_data = proves_a_fabric(device) || !looks_like_management(device);
        if (is_live)
            for_data = fabric_device_is_fast(device);
        if (is_certain && is_known_to_be_slow(device))
            for_data = false;
        if (device->nic.role != FABRIC_LAST_RESORT)
            device->nic.role = for_data ? FABRIC_DATA : FABRIC_MANAGEMENT;
        device->nic.is_lan = !proves_a_fabric(device);
    }
}

bool fabric_nic_is_on_fabric(const struct fabric_nic *nic) {
    return nic->role == FABRIC_DATA && !nic->is_lan;
}
