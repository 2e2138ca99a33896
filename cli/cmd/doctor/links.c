/* The first checks: logins, ports, cables, speeds and PCIe. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { CONNECTX_SPEED = 200000, HOT_CELSIUS = 105, CORRECTED_ERRORS_MAX = 100 };

void doctor_logins(struct doctor *doctor) {
    struct remote *remote = &doctor->map.remote;
    for (struct map_node *node = doctor->map.nodes; node < doctor->map.nodes + remote->count;
         node++)
        if (node->remote->fault)
            FIND(doctor, "unreachable", .key = node->name, .node = node,
                 .seen = node->remote->fault,
                 .mend = node->remote->cure ? node->remote->cure
                                            : "see that it is on, and that ssh reaches it",
                 .confirm = cli_format("ssh %s true", cli_quote(node->name)));
    doctor->summary =
        cli_format("%u of %u nodes", remote->count - remote_count_faults(remote), remote->count);
}

static void check_ports_exist(struct doctor *doctor, struct map_node *node) {
    const char *product = node->inventory.product;
    bool expected = strstr(product, "Spark") || strstr(product, "GX10") || node->setup.plan ||
                    (node->remote->known && node->remote->known->halves.count);
    if (node->half_count || map_find_double(&doctor->map, node))
        return;
    expected |= map_next_half(&doctor->map, NULL) != NULL;
    if (node->inventory.container && (expected || node->inventory.rdma_devices.count))
        FIND(doctor, "container", .key = node->name, .node = node, .breaks = true,
             .seen = "this container does not see the fabric's ports",
             .mend = "docker run --network host --device /dev/infiniband --ulimit memlock=-1 ...",
             .confirm = ON(node, "ip link"));
    else if (expected && doctor->map.remote.count > 1)
        FIND(doctor, "no-nic", .node = node, .breaks = true,
             .seen = "it has no fabric port. With no cable in it, the ConnectX leaves the PCI bus",
             .mend = ON(node, "plug the cable in, then: sudo reboot"),
             .confirm = ON(node, "lspci -d 15b3:"));
}

static struct subnet intended_address(const struct map_half *half) {
    const struct device_state *planned = map_planned(half);
    return planned && planned->addresses.count ? subnet_parse(planned->addresses.items[0])
                                               : half->address;
}

/* A half of another node that, by the addresses, should be at the other end. One that is out of
 * touch too is the likeliest. */
static struct map_half *intended_partner(struct map *map, const struct map_half *half) {
    struct map_half *found = NULL;
    EACH_HALF (other, map)
        if (other->node != half->node &&
            subnet_joins(intended_address(half), intended_address(other)) &&
            (!found || !other->segment))
            found = other;
    return found;
}

/* The half as `braid up` saw it, if it was cabled then; or NULL. */
static const struct cluster_half *remembered(const struct map *map, const struct map_half *half) {
    const struct cluster_node *known = half->node->remote->known;
    const struct cluster_half *kept = known ? ARRAY_FIND(known->halves, half->name) : NULL;
    return kept && cluster_far_end(&map->remote.cluster, known, kept) ? kept : NULL;
}

static const char *remembered_far_end(const struct map *map, const struct map_half *half) {
    const struct cluster_half *kept = remembered(map, half);
    return kept ? cluster_far_end(&map->remote.cluster, half->node->remote->known, kept) : NULL;
}

/* Whether `braid up` saw the two, of different nodes, on one cable or switch. */
static bool were_joined(const struct map *map, const struct map_half *a, const struct map_half *b) {
    return a->node != b->node && remembered(map, a) && remembered(map, b) &&
           remembered(map, a)->segment == remembered(map, b)->segment;
}

/* Then it is no loss, and doctor_addresses names its route. */
static bool shadows_a_live_half(const struct map_half *half) {
    HALVES_OF (other, half->node)
        if (other->segment && subnet_overlaps(other->address, half->address))
            return true;
    return false;
}

static void report_lost(struct doctor *doctor, struct map_half *half, struct map_half *partner) {
    struct map_half *far = partner && !partner->segment ? partner : NULL;
    const char *key = map_port_text(far && far < half ? far : half);
    const char *ends =
        far ? cli_format("%s and %s", key, map_port_text(far < half ? half : far)) : key;
    const char *far_end = far ? NULL : remembered_far_end(&doctor->map, half);
    const char *led_to = far_end ? cli_format(", which `braid up` saw cabled to %s", far_end) : "";
    if (half->faulted || (far && !far->was_up && half->was_up))
        return;
    if (!half->was_up)
        FIND(doctor, "port-down", .key = map_port_text(half), .half = half, .breaks = true,
             .seen = "it is switched off",
             .mend = cli_format("braid up; or %s",
                                ON(half->node, "sudo ip link set %s up", half->quoted)),
             .confirm = ON(half->node, "ip link show %s", half->quoted));
    else if (!half->carrier)
        FIND(doctor, "no-carrier", .key = key, .half = half,
             .other = far && !far->carrier ? far : NULL, .breaks = true,
             .seen = cli_format("there is no link at %s%s", ends, led_to),
             .mend = "plug the cable in again, or replace it; if it was moved: braid up",
             .confirm = ON(half->node, "ethtool %s", half->quoted),
             .at_switch = far ? NULL : "see that the port is enabled, at 200 Gb/s");
    else
        FIND(doctor, "silent-link", .key = key, .half = half, .other = far, .breaks = true,
             .seen = cli_format("the lights are on at %s, but no frame from another node arrives%s",
                                ends, led_to),
             .mend = "plug the cable in again, or reboot both ends with it in; if it was moved: "
                     "braid up",
             .confirm = partner && intended_address(partner).prefix
                            ? ON(half->node, "ping -c 3 -I %s %s", half->quoted,
                                 subnet_address_text(intended_address(partner)))
                            : ON(half->node, "ping -c 3 ff02::1%%%s", half->quoted),
             .at_switch =
                 far ? NULL : "see that the port is in the same bridge and VLAN as the others");
    if (far)
        far->faulted = true;
}

static void check_link(struct doctor *doctor, struct map_half *half) {
    struct map *map = &doctor->map;
    struct map_half *partner = intended_partner(map, half);
    const struct map_half *twin = map_twin(half);
    if (half->segment || (!half->carrier && shadows_a_live_half(half)))
        return;
    /* The other end of a lone half is found by way of its twin. */
    if (!partner && twin && twin->segment && map_next_partner(map, twin))
        partner = map_twin(map_next_partner(map, twin));
    EACH_HALF (other, map)
        if (!partner && other->half == half->half && were_joined(map, half, other))
            partner = other;
    /* With carrier, it may only be that the far end is not among the nodes that were named. */
    if (partner || (twin && twin->segment) || (!half->carrier && remembered(map, half)))
        report_lost(doctor, half, partner);
}

/* A cable has moved if its half hears a node of the cluster, and none that it heard before. */
static void check_far_end(struct doctor *doctor, struct map_half *half) {
    struct map *map = &doctor->map;
    struct map_half *heard = NULL;
    EACH_HALF (other, map) {
        if (other->segment != half->segment || other->node == half->node)
            continue;
        if (were_joined(map, half, other))
            return;
        heard = !heard && other->node->remote->known ? other : heard;
    }
    if (heard && remembered(map, half))
        FIND(doctor, "cable-moved", .key = "", .half = half, .breaks = true,
             .seen = cli_format(
                 "%s is cabled to %s, and `braid up` saw it cabled to %s", map_port_text(half),
                 half->segment->kind == MAP_SWITCH ? "a switch" : map_port_text(heard),
                 remembered_far_end(map, half)),
             .mend = "braid up, which plans from the real cables; or move the cables back",
             .confirm = "braid map");
}

/* A node with no port at all has been named already. */
static void check_halves_exist(struct doctor *doctor, struct map_node *node) {
    const struct cluster_node *known = node->remote->known;
    if (!known || !node->half_count)
        return;
    ARRAY_EACH (kept, known->halves)
        if (cluster_far_end(&doctor->map.remote.cluster, known, kept) &&
            !ARRAY_FIND(node->inventory.devices, kept->name))
            FIND(doctor, "no-nic", .key = node->name, .node = node, .breaks = true,
                 .seen = cli_format("%s is gone, which `braid up` saw cabled", kept->name),
                 .mend = ON(node, "sudo reboot, with the cable in; if it was renamed: braid up"),
                 .confirm = ON(node, "lspci -d 15b3:"));
}

static void check_speed(struct doctor *doctor, struct map_half *half) {
    int64_t fastest = 0;
    EACH_HALF (other, &doctor->map)
        fastest = other->segment == half->segment ? MAX(fastest, other->speed) : fastest;
    bool mixed = half->speed && half->speed < fastest;
    if (mixed || (half->speed && half->speed < CONNECTX_SPEED &&
                  strcmp(half->device->driver, "mlx5_core") == 0))
        FIND(doctor, "link-speed", mixed ? DOCTOR_FAULT : DOCTOR_ADVICE, map_port_text(half),
             .half = half, .breaks = mixed,
             .seen = cli_format("its link runs at %g Gb/s, %s %g", (double)half->speed / 1000,
                                mixed ? "and others that it talks to at" : "where a Spark's can do",
                                (double)(mixed ? fastest : CONNECTX_SPEED) / 1000),
             .mend = "use a 200 Gb/s cable, and the same speed on every port",
             .confirm = ON(half->node, "ethtool %s", half->quoted),
             .at_switch = half->segment->kind == MAP_SWITCH
                              ? "turn auto-negotiation off, and set the port's speed"
                              : NULL);
}

void doctor_links(struct doctor *doctor) {
    struct map *map = &doctor->map;
    struct map_way ways[REMOTE_NODES_MAX];
    struct map_node *first = map_next_node(map, NULL);
    EACH_NODE (node, map) {
        check_ports_exist(doctor, node);
        check_halves_exist(doctor, node);
    }
    EACH_HALF (half, map)
        if (half->segment)
            check_far_end(doctor, half);
    EACH_HALF (half, map)
        check_link(doctor, half);
    EACH_HALF (half, map)
        if (half->segment)
            check_speed(doctor, half);
    if (!map_next_half(map, NULL))
        doctor->skipped = "there is no fabric port, so jobs use TCP on the management network";
    doctor->summary = map_shape(map);
    if (doctor->skipped || doctor->broken || remote_count_faults(&map->remote))
        return;
    map_find_ways(map, first, ways);
    EACH_NODE (node, map)
        if (ways[node->index].distance < 0 && node->half_count)
            FIND(doctor, "not-joined", map->probed ? DOCTOR_FAULT : DOCTOR_ADVICE, "", node,
                 .breaks = map->probed,
                 .seen = cli_format("%s from %s to %s, even through other nodes",
                                    map->probed ? "no cable that is up was found"
                                                : "the addresses show no cable",
                                    first->name, node->name),
                 .mend = map->probed ? "plug one in, then: braid up"
                                     : "braid up, once a cable is plugged in",
                 .confirm = "braid map");
}

static void check_slot(struct doctor *doctor, struct map_half *half) {
    const struct inventory_device *device = half->device;
    const char *pci = device->pci;
    /* Both ports' functions are on one link. */
    const char *key = cli_format("%s %.*s", half->node->name, (int)strcspn(pci, "."), pci);
    const char *look = ON(half->node, "sudo lspci -vv -s %s", cli_quote(pci));
    intmax_t width = device->current_link_width;
    intmax_t speed = device->current_link_speed;
    intmax_t limit = device->celsius_limit ? device->celsius_limit : HOT_CELSIUS;
    /* A ConnectX-7 could do x16, and a GB10 gives each half four lanes. */
    intmax_t full = MIN(device->max_link_width, 4);
    if ((width && width < full) || (speed && speed < device->max_link_speed)) {
        FIND(doctor, "pcie-link", .key = key, .half = half,
             .seen = cli_format("its PCIe link trained at x%jd and %jd GT/s, not x%jd and %jd",
                                width, speed, full, device->max_link_speed),
             .mend = ON(half->node,
                        "sudo poweroff, unplug it for a minute, and start it with the cable in"),
             .confirm = cli_format("%s | grep LnkSta", look));
        half->faulted = true;
    }
    if (device->pcie_errors || device->pcie_corrected > CORRECTED_ERRORS_MAX)
        FIND(doctor, "pcie-errors", device->pcie_errors ? DOCTOR_FAULT : DOCTOR_ADVICE, key,
             .half = half,
             .seen = cli_format(
                 "its PCIe link has had %jd errors that were corrected, and %jd that were not",
                 device->pcie_corrected, device->pcie_errors),
             .mend = ON(half->node, "sudo fwupdmgr refresh && sudo fwupdmgr upgrade"),
             .confirm = cli_format("%s | grep -E 'UESta|CESta'", look));
    if (device->celsius >= limit - 5)
        FIND(doctor, "nic-hot", .key = half->node->name, .half = half,
             .seen =
                 cli_format("the NIC is at %jd C, and its limit is %jd", device->celsius, limit),
             .mend = "clear the node's vents, and do not stack it on another",
             .confirm = ON(half->node, "sensors 'mlx5-*'"));
}

void doctor_pcie(struct doctor *doctor) {
    doctor->skipped = "no fabric port is a PCI Express device";
    EACH_HALF (half, &doctor->map) {
        if (!map_is_hardware(half))
            continue;
        doctor->skipped = NULL;
        check_slot(doctor, half);
    }
}
