/* A node's inventory. src/fabric says which devices are for data. The halves are those of them that
 * take a cable, less one by which the node is reached, which `braid up` must leave alone. */
#include "agent/node.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

/* The words of SSH_CONNECTION that describe this end. */
enum { SESSION_ADDRESS = 2, SESSION_PORT = 3 };

struct listing {
    struct fabric_sysfs sysfs;
    struct fabric_devices fabric;
    struct inventory_devices devices;
    struct netlink_routes routes;
};

static int64_t number_in(const char *text) {
    return strtoll(text, NULL, 10);
}

static const char *session_word(uint32_t word) {
    struct texts words = texts_split_at(getenv("SSH_CONNECTION"), " ");
    return word < words.count ? texts_split_at(words.items[word], "%").items[0] : "";
}

static void describe_rdma(struct inventory_device *device, const struct fabric_rdma_port *port,
                          const struct fabric_sysfs *sysfs) {
    struct fabric_gid gid;
    device->rdma = cli_printable(port->device);
    device->rdma_state = cli_printable(port->state);
    if (port->firmware[0])
        device->firmware = cli_printable(port->firmware);
    for (int index = 0; fabric_read_gid(sysfs, port, index, &gid); index++)
        if (strcmp(gid.netdev, device->name) == 0)
            *ARRAY_ADD(device->gids) =
                (struct inventory_gid){index, cli_printable(gid.text), gid.is_v2};
}

static void describe_hardware(struct listing *listing, struct inventory_device *device) {
    const struct fabric_device *hardware = fabric_find_device(&listing->fabric, device->name);
    if (!hardware || !*device->mac)
        return;
    device->driver = cli_printable(hardware->driver);
    device->firmware = cli_printable(hardware->firmware);
    device->port_name = cli_printable(hardware->port_name);
    device->pci = cli_printable(hardware->pci);
    device->speed = hardware->nic.speed;
    device->wireless = hardware->nic.wireless;
    if (hardware->rdma.device[0])
        describe_rdma(device, &hardware->rdma, &listing->sysfs);
}

/* Whether `upper` is the device, or a bond, bridge or VLAN on top of it. */
static bool is_under(const struct listing *listing, const char *device, const char *upper) {
    struct texts stack = {0};
    *ARRAY_ADD(stack) = device;
    for (uint32_t i = 0; i < stack.count; i++) {
        const struct inventory_device *lower = ARRAY_FIND(listing->devices, stack.items[i]);
        ARRAY_EACH (other, listing->devices)
            if (strcmp(other->name, lower->master) == 0 ||
                (other->parent && strcmp(other->parent, lower->name) == 0))
                (void)ARRAY_PUT(stack, other->name);
    }
    return ARRAY_FIND(stack, upper);
}

static bool has_default_route(const struct listing *listing, const char *device) {
    ARRAY_EACH (route, listing->routes)
        if (!subnet_is_claim(subnet_parse(route->to)) && is_under(listing, device, route->device))
            return true;
    return false;
}

static bool carries_session(const struct listing *listing, const char *device) {
    const char *address = session_word(SESSION_ADDRESS);
    ARRAY_EACH (other, listing->devices)
        if (inventory_has_address(other, address) && is_under(listing, device, other->name))
            return true;
    return false;
}

/* The lab's cables are veths. */
static bool takes_a_cable(const struct inventory_device *device) {
    return device->driver && !device->wireless &&
           (!*device->kind || strcmp(device->kind, "veth") == 0);
}

static bool has_global_address(const struct inventory_device *device) {
    ARRAY_EACH (address, device->addresses6)
        if (!cli_starts_with(*address, "fe80:"))
            return true;
    return device->addresses.count;
}

static bool can_be_reached_otherwise(const struct listing *listing) {
    ARRAY_EACH (device, listing->devices)
        if ((takes_a_cable(device) || device->wireless) && device->carrier &&
            has_global_address(device) &&
            fabric_find_device(&listing->fabric, device->name)->nic.role != FABRIC_DATA)
            return true;
    return false;
}

/* A default route on a fast port is only a mistake, unless the node is reached by it. A slow port
 * is left alone beside a fabric, and at any sign of another use, such as being a container's veth.
 */
static bool is_half(const struct listing *listing, const struct inventory_device *device) {
    const struct fabric_device *hardware = fabric_find_device(&listing->fabric, device->name);
    if (!takes_a_cable(device) || hardware->nic.role != FABRIC_DATA)
        return false;
    bool routed = has_default_route(listing, device->name);
    bool session = carries_session(listing, device->name);
    if (fabric_device_is_fast(hardware))
        return !routed || (!session && can_be_reached_otherwise(listing));
    if (listing->fabric.has_fabric)
        return false;
    return !routed && !session && !*device->master && !cli_starts_with(device->name, "veth");
}

static bool comes_before(const struct inventory_device *a, const struct inventory_device *b) {
    int order = strverscmp(a->pci, b->pci);
    if (!order && strlen(a->name) != strlen(b->name))
        return strlen(a->name) < strlen(b->name);
    return (order ? order : strcmp(a->name, b->name)) < 0;
}

static void describe_slot(struct inventory_device *half) {
    const char *folder = cli_format("/sys/class/net/%s/device", half->name);
    half->current_link_width = number_in(NODE_READ("%s/current_link_width", folder));
    half->current_link_speed = number_in(NODE_READ("%s/current_link_speed", folder));
    half->max_link_width = number_in(NODE_READ("%s/max_link_width", folder));
    half->max_link_speed = number_in(NODE_READ("%s/max_link_speed", folder));
    half->pcie_errors =
        number_in(node_field(cli_format("%s/aer_dev_fatal", folder), "TOTAL_ERR_FATAL")) +
        number_in(node_field(cli_format("%s/aer_dev_nonfatal", folder), "TOTAL_ERR_NONFATAL"));
    half->pcie_corrected =
        number_in(node_field(cli_format("%s/aer_dev_correctable", folder), "TOTAL_ERR_COR"));
    ARRAY_EACH (sensor, node_list(cli_format("%s/hwmon", folder), "*")) {
        const char *path = cli_format("%s/hwmon/%s/temp1", folder, *sensor);
        half->celsius = number_in(NODE_READ("%s_input", path)) / 1000;
        half->celsius_limit = number_in(NODE_READ("%s_crit", path)) / 1000;
    }
}

static void describe_half(const struct listing *listing, struct inventory_device *half) {
    const char *session = session_word(SESSION_ADDRESS);
    ARRAY_EACH (other, listing->devices)
        half->half += other->is_half && other->port == half->port && comes_before(other, half);
    /* The second half is that even when the first is missing. */
    half->half = MAX(half->half, cli_starts_with(half->name, "enP2p"));
    /* The kernel's own link-local address outlives any plan. */
    if (carries_session(listing, half->name) && !cli_starts_with(session, "fe80:"))
        half->reached_at = session;
    half->arp_ignore =
        MAX(number_in(NODE_READ("/proc/sys/net/ipv4/conf/all/arp_ignore")),
            number_in(NODE_READ("/proc/sys/net/ipv4/conf/%s/arp_ignore", half->name)));
    half->forwarding = number_in(NODE_READ("/proc/sys/net/ipv4/conf/%s/forwarding", half->name));
    describe_slot(half);
}

static struct listing list_devices(void) {
    struct listing listing = {
        .sysfs = node_sysfs(), .devices = node_links(), .routes = node_routes()};
    if (fabric_list_devices(&listing.sysfs, &listing.fabric) != OK)
        exit(CLI_FAULT); /* It has said why. */
    if (listing.fabric.items)
        cli_keep(listing.fabric.items);
    ARRAY_EACH (device, listing.devices)
        describe_hardware(&listing, device);
    ARRAY_EACH (device, listing.devices) {
        device->is_half = is_half(&listing, device);
        if (device->is_half)
            device->port = fabric_find_device(&listing.fabric, device->name)->nic.port - 1;
    }
    ARRAY_EACH (device, listing.devices)
        if (device->is_half)
            describe_half(&listing, device);
    return listing;
}

struct inventory_devices node_inventory_devices(void) {
    return list_devices().devices;
}

static const char *management_address(const struct listing *listing) {
    const char *best = "";
    int best_score = 0;
    ARRAY_EACH (device, listing->devices) {
        if (device->is_half || !device->carrier || !device->addresses.count)
            continue;
        int score = 4 * has_default_route(listing, device->name) + 2 * takes_a_cable(device) +
                    device->wireless;
        if (score > best_score) {
            best = subnet_address_text(subnet_parse(device->addresses.items[0]));
            best_score = score;
        }
    }
    return best;
}

static const char *gpu_driver(void) {
    ARRAY_EACH (word, texts_split_at(NODE_READ("/proc/driver/nvidia/version"), " "))
        if (fnmatch("[0-9]*.[0-9]*", *word, 0) == 0)
            return *word;
    return "";
}

static void add_rdma_device(const struct fabric_sysfs *sysfs, const struct fabric_rdma_port *port,
                            void *context) {
    struct texts *names = context;
    (void)sysfs;
    (void)ARRAY_PUT(*names, cli_printable(port->device));
}

const char *node_inventory(const struct nothing *request, struct inventory *reply) {
    struct utsname system = {0};
    struct listing listing = list_devices();
    (void)request;
    (void)uname(&system);
    *reply =
        (struct inventory){.hostname = cli_printable(system.nodename),
                           .kernel = cli_format("%s", system.release),
                           .os = cli_printable(node_field("/etc/os-release", "PRETTY_NAME=")),
                           .product = NODE_READ("/sys/class/dmi/id/product_name"),
                           .gpu_driver = gpu_driver(),
                           .identity = cli_format("%jx", fabric_namespace()),
                           .management = management_address(&listing),
                           .ssh_port = number_in(session_word(SESSION_PORT)),
                           .container = node_has("/.dockerenv") || node_has("/run/.containerenv") ||
                                        getenv("KUBERNETES_SERVICE_HOST"),
                           .devices = listing.devices,
                           .routes = listing.routes,
                           .routes_trouble = netlink_load()};
    fabric_visit_rdma_ports(&listing.sysfs, add_rdma_device, &reply->rdma_devices);
    return NULL;
}

const char *node_counters(const struct nothing *request, struct loss_counters *reply) {
    struct listing listing = list_devices();
    (void)request;
    ARRAY_EACH (device, listing.devices) {
        if (!device->is_half)
            continue;
        struct fabric_counters counters =
            fabric_read_counters(fabric_find_device(&listing.fabric, device->name), &listing.sysfs);
        for (size_t i = 0; i < FABRIC_LOSS_COUNTERS; i++)
            *ARRAY_ADD(reply->counters) =
                (struct loss_counter){device->name, fabric_loss_names[i], counters.losses[i]};
    }
    return NULL;
}
