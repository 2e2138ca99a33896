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

void fabric_assign_roles(struct fabric_devices *devices) {
    bool has_fabric = devices->has_infiniband;
    bool is_certain = devices->has_infiniband; /* the fabric is known by more than its names */
    for (uint32_t i = 0; i < devices->count; i++) {
        const struct fabric_device *device = &devices->items[i];
        has_fabric |= proves_a_fabric(device);
        is_certain |= proves_a_fabric(device) && is_fast_beyond_doubt(device);
    }
    for (uint32_t i = 0; i < devices->count; i++) {
        struct fabric_device *device = &devices->items[i];
        bool for_data = has_fabric ? fabric_device_is_fast(device) : !looks_like_management(device);
        if (is_certain && is_known_to_be_slow(device))
            for_data = false;
        if (device->nic.role != FABRIC_LAST_RESORT)
            device->nic.role = for_data ? FABRIC_DATA : FABRIC_MANAGEMENT;
    }
}
