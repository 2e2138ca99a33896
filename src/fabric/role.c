/* The one rule that says which devices are for data. docs/settings.md gives it in words. */
#include "fabric/device.h"

enum { DATA_SPEED = 25000 }; /* Mbit/s */
enum { JUMBO_MTU = 4096 };   /* no LAN of ordinary hosts has so much */

static bool is_fast_beyond_doubt(const struct fabric_device *device) {
    return device->rdma.device[0] || device->nic.speed >= DATA_SPEED;
}

bool fabric_device_is_fast(const struct fabric_device *device) {
    return device->nic.role != FABRIC_LAST_RESORT &&
           (is_fast_beyond_doubt(device) || device->nic.port);
}

/* Some slow cards name their ports too, so one that holds the default route proves no fabric. None
 * of those has a port of two halves. */
static bool proves_a_fabric(const struct fabric_device *device) {
    return fabric_device_is_fast(device) &&
           (is_fast_beyond_doubt(device) || device->nic.has_twin || !device->has_default_route);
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

/* Every network has the link-local subnets, so those show nothing. */
static bool is_link_local(const struct fabric_address *address) {
    return fabric_address_is_v4(address) ? address->bytes[12] == 169 && address->bytes[13] == 254
                                         : fabric_address_is_scoped(address);
}

static bool have_one_subnet(const struct fabric_nic *a, const struct fabric_nic *b) {
    for (uint32_t i = 0; i < a->address_count; i++)
        for (uint32_t j = 0; j < b->address_count && !is_link_local(&a->addresses[i]); j++)
            if (a->addresses[i].prefix == b->addresses[j].prefix &&
                fabric_address_on_link(&a->addresses[i], &b->addresses[j]))
                return true;
    return false;
}

/* Twins share a cable, and so a network. */
static bool share_a_network(const struct fabric_devices *devices, const struct fabric_device *a,
                            const struct fabric_device *b) {
    const struct fabric_device *twin =
        a->nic.has_twin ? fabric_find_device(devices, a->nic.twin) : a;
    return a == b || twin == b || have_one_subnet(&a->nic, &b->nic) ||
           have_one_subnet(&twin->nic, &b->nic);
}

/* The device on that one's network that has the default route, a slow one first; or NULL. */
static const struct fabric_device *find_way_out(const struct fabric_devices *devices,
                                                const struct fabric_device *device) {
    const struct fabric_device *way_out = NULL;
    for (uint32_t i = 0; i < devices->count; i++) {
        const struct fabric_device *other = &devices->items[i];
        if (other->has_default_route && share_a_network(devices, device, other) &&
            (!way_out || !fabric_device_is_fast(other)))
            way_out = other;
    }
    return way_out;
}

static bool is_for_clusters(const struct fabric_device *device) {
    return device->rdma.device[0] || device->nic.has_twin;
}

/* A tunnel's default route says nothing of the network that carries the tunnel. */
static bool may_lead_to_a_lan(const struct fabric_device *device) {
    return device->nic.role != FABRIC_LAST_RESORT || device->nic.wireless ||
           strcmp(device->driver, "bridge") == 0;
}

/* The node has a slow LAN beside it, or it has jumbo frames and the node has no plainer fabric. */
static bool is_set_up_as_a_fabric(const struct fabric_devices *devices,
                                  const struct fabric_device *device) {
    bool has_other_lan = false;
    bool has_other_fabric = false;
    for (uint32_t i = 0; i < devices->count; i++) {
        const struct fabric_device *other = &devices->items[i];
        if (share_a_network(devices, device, other))
            continue;
        if (fabric_device_is_fast(other))
            has_other_fabric |= other->nic.address_count > 0 && !find_way_out(devices, other);
        else if (may_lead_to_a_lan(other))
            has_other_lan |= other->has_default_route;
    }
    return has_other_lan || (device->nic.mtu >= JUMBO_MTU && !has_other_fabric);
}

/* The default route marks the LAN, whatever its speed. But a switch's DHCP hands one out too, so
 * hardware that is made for clusters is let off where its network was plainly set up as a fabric.
 */
static void mark_lan(const struct fabric_devices *devices, struct fabric_device *device) {
    struct fabric_nic *nic = &device->nic;
    const struct fabric_device *way_out = find_way_out(devices, device);
    nic->is_lan = way_out || !proves_a_fabric(device);
    if (!way_out || !proves_a_fabric(device) || !is_for_clusters(device))
        return;
    nic->is_lan = !is_set_up_as_a_fabric(devices, device);
    nic->has_router = nic->is_lan && fabric_device_is_fast(way_out) && way_out->has_default_router;
    nic->router = way_out->default_router;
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
        mark_lan(devices, device);
    }
}

bool fabric_nic_is_on_fabric(const struct fabric_nic *nic) {
    return nic->role == FABRIC_DATA && !nic->is_lan;
}

bool fabric_nic_has_router_at(const struct fabric_nic *nic, const struct fabric *other,
                              const struct fabric_nic *far) {
    for (uint32_t i = 0; i < other->count && nic->has_router; i++)
        if (fabric_share_a_port(&other->nics[i], far) &&
            fabric_nic_has_address(&other->nics[i], &nic->router))
            return true;
    return false;
}
