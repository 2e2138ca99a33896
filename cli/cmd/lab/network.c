/* Builds the hub and the nodes. Between calls the supervisor is in the hub's namespace. */
#include "cmd/lab/lab.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/if_tun.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
    LOOPBACK = 1,
    /* The kernel is slow to report carrier on a veth whose two ends have the same index. */
    FIRST_HUB_INDEX = 1000,
    READY_WITHIN_SECONDS = 30,
};

struct builder {
    struct lab *lab;
    int next_index;
    int cables[LAB_NODES_MAX + LAB_SWITCHES_MAX]; /* the bridge of each segment */
    int shared[LAB_SLOTS];                        /* those of management and Wi-Fi */
};

static int open_namespace(void) {
    int fd = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
    LAB_MUST(fd >= 0, "cannot open a network namespace: %m");
    return fd;
}

void lab_network_enter(int namespace) {
    LAB_MUST(setns(namespace, CLONE_NEWNET) == 0, "cannot enter a network namespace: %m");
}

/* For all devices of the current namespace, present and future. A new namespace inherits some of
 * these from the machine, so none is left to chance. A kernel may have no IPv6. */
static void configure(const char *family, const char *name, const char *value) {
    static const char *const scopes[] = {"all", "default"};
    for (size_t i = 0; i < COUNT_OF(scopes); i++) {
        const char *path = cli_format("/proc/sys/net/%s/conf/%s/%s", family, scopes[i], name);
        LAB_MUST(cli_file_set(path, value) || (errno == ENOENT && strcmp(family, "ipv6") == 0),
                 "cannot write %s in the lab: %m", path);
    }
}

static struct netlink *open_netlink(void) {
    struct netlink *netlink = netlink_open();
    LAB_MUST(netlink, "cannot open a netlink socket: %m");
    return netlink;
}

static int add_to_hub(struct builder *builder, const char *kind, bool is_switch) {
    int index = builder->next_index++;
    const char *name = cli_format("%s%d", kind, index);
    LAB_MUST(netlink_add(builder->lab->hub,
                         (struct netlink_device){kind, name, index, LAB_MTU_MAX, is_switch}) &&
                 netlink_set(builder->lab->hub, index, true, 0),
             "cannot make a device of the kind %s: %m; the kernel must have that module", kind);
    return index;
}

static void limit(struct netlink *netlink, int index, uint64_t rate) {
    LAB_MUST(!rate || netlink_limit(netlink, index, rate),
             "cannot limit a rate: %m; the kernel must have the module sch_tbf");
}

static struct subnet gateway_of(const struct lab_device *device) {
    return (struct subnet){(device->ipv4.address & ~0xffU) | 1, device->ipv4.prefix};
}

/* The spine is the bridge of the one segment. */
static void add_leaf(struct builder *builder, struct lab_leaf *leaf) {
    struct netlink *hub = builder->lab->hub;
    leaf->bridge = add_to_hub(builder, "bridge", true);
    leaf->uplink = builder->next_index++;
    const char *name = cli_format("up%d", leaf->uplink);
    const char *far = cli_format("down%d", leaf->uplink);
    LAB_MUST(netlink_add_veth(
                 hub, (struct netlink_device){"veth", name, leaf->uplink, .mtu = LAB_MTU_MAX},
                 (struct netlink_device){"veth", far, .mtu = LAB_MTU_MAX},
                 builder->lab->namespace) &&
                 netlink_set(hub, leaf->uplink, true, leaf->bridge) &&
                 netlink_set(hub, (int)if_nametoindex(far), true, builder->cables[0]),
             "cannot join a leaf switch to the spine: %m; the kernel must have the module veth");
}

static void build_hub(struct builder *builder) {
    struct lab *lab = builder->lab;
    configure("ipv6", "disable_ipv6", "1");
    configure("ipv4", "forwarding", "0");
    configure("ipv4", "arp_ignore", "1");
    lab->hub = open_netlink();
    for (uint32_t segment = 0; segment < lab->segment_count; segment++)
        builder->cables[segment] = add_to_hub(builder, "bridge", lab->is_switch[segment]);
    for (uint32_t leaf = 0; leaf < lab->leaf_count; leaf++)
        add_leaf(builder, &lab->leaves[leaf]);
    for (uint32_t slot = LAB_MANAGEMENT; slot <= LAB_WIFI; slot++) {
        const struct lab_device *device = &lab->nodes[0].devices[slot];
        if (!lab->has[slot])
            continue;
        /* The gateway answers ARP, and leads nowhere. */
        builder->shared[slot] = add_to_hub(builder, "bridge", true);
        LAB_MUST(netlink_add_address(lab->hub, builder->shared[slot], gateway_of(device)),
                 "cannot give the gateway its address: %m");
    }
}

static int bridge_of(const struct builder *builder, const struct lab_port *port) {
    return builder->lab->leaf_count ? builder->lab->leaves[port->far].bridge
                                    : builder->cables[port->segment];
}

static void add_veth(struct builder *builder, struct lab_node *node, uint32_t slot) {
    struct lab_device *device = &node->devices[slot];
    struct netlink *hub = builder->lab->hub;
    device->far_index = builder->next_index++;
    device->gains_carrier = true;
    if (slot >= LAB_MANAGEMENT)
        device->bridge = builder->shared[slot];
    else if (node->ports[slot / LAB_HALVES].leads != LAB_UNCABLED)
        device->bridge = bridge_of(builder, &node->ports[slot / LAB_HALVES]);
    const char *name = cli_format("far%d", device->far_index);
    LAB_MUST(netlink_add_veth(
                 hub, (struct netlink_device){"veth", name, device->far_index, LAB_MTU_MAX, false},
                 (struct netlink_device){"veth", device->name, 0, device->mtu, false},
                 node->namespace) &&
                 netlink_set(hub, device->far_index, device->bridge, device->bridge),
             "cannot make %s: %m; the kernel must have the module veth", device->name);
    limit(hub, device->far_index, device->rate);
}

/* The device has carrier while the supervisor holds it open, and nobody reads from it. */
static void add_tunnel(const struct lab_device *device) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    memcpy(request.ifr_name, device->name, IF_NAMESIZE);
    int fd = open("/dev/net/tun", O_RDWR | O_CLOEXEC);
    LAB_MUST(fd >= 0 && ioctl(fd, TUNSETIFF, &request) == 0,
             "cannot make a tunnel with /dev/net/tun: %m; try --decoys=wifi,docker");
}

static void add_device(struct builder *builder, struct lab_node *node, uint32_t slot) {
    struct lab_device *device = &node->devices[slot];
    if (slot == LAB_VPN)
        add_tunnel(device);
    else if (slot == LAB_DOCKER)
        LAB_MUST(netlink_add(node->netlink, (struct netlink_device){"bridge", device->name, 0,
                                                                    device->mtu, false}),
                 "cannot make %s: %m", device->name);
    else
        add_veth(builder, node, slot);

    device->index = (int)if_nametoindex(device->name);
    limit(node->netlink, device->index, device->rate);
    LAB_MUST(netlink_set_mtu(node->netlink, device->index, device->mtu) &&
                 netlink_set(node->netlink, device->index, true, 0),
             "cannot bring up %s: %m", device->name);
    LAB_MUST(!device->ipv4.prefix ||
                 netlink_add_address(node->netlink, device->index, device->ipv4),
             "cannot give %s its address: %m", device->name);
    struct netlink_route route = {"0.0.0.0/0", subnet_address_text(gateway_of(device)),
                                  .source = "", .metric = slot == LAB_WIFI ? 600 : 100};
    if (slot == LAB_MANAGEMENT || slot == LAB_WIFI)
        LAB_MUST(netlink_add_route(node->netlink, device->index, &route),
                 "cannot add a default route through %s: %m", device->name);
}

/* A limit belongs to one device. So the far ends of both ports' halves lead their packets through
 * one more device for each direction, which has the limit of the link that they share. */
static void share_pcie_link(struct builder *builder, const struct lab_node *node, uint32_t half) {
    struct netlink *hub = builder->lab->hub;
    int from_node = add_to_hub(builder, "ifb", false);
    int to_node = add_to_hub(builder, "ifb", false);
    limit(hub, from_node, node->pcie_rates[half]);
    limit(hub, to_node, node->pcie_rates[half]);
    for (uint32_t slot = half; slot < LAB_MANAGEMENT; slot += LAB_HALVES)
        LAB_MUST(netlink_divert(hub, node->devices[slot].far_index, from_node, to_node),
                 "cannot limit a PCIe link: %m; the kernel must have the modules sch_ingress, "
                 "cls_u32 and act_mirred");
}

static void build_node(struct builder *builder, uint32_t number) {
    struct lab *lab = builder->lab;
    struct lab_node *node = &lab->nodes[number];
    LAB_MUST(unshare(CLONE_NEWNET) == 0, "cannot make node %u's network namespace: %m", number);
    node->namespace = open_namespace();
    node->netlink = open_netlink();
    configure("ipv4", "forwarding", "0");
    configure("ipv4", "rp_filter", "2"); /* as Ubuntu has it */
    configure("ipv4", "arp_filter", "0");
    configure("ipv4", "arp_ignore", lab->twin_arp ? "0" : "1");
    configure("ipv4", "arp_announce", lab->twin_arp ? "0" : "2");
    configure("ipv6", "disable_ipv6", lab->no_ipv6 ? "1" : "0");
    configure("ipv6", "accept_dad", "0"); /* or addresses would be unusable for a second or two */
    configure("ipv6", "router_solicitations", "0");
    LAB_MUST(netlink_set(node->netlink, LOOPBACK, true, 0), "cannot bring up lo: %m");

    /* Where names differ, so do indexes. */
    bool backwards = lab->mixed_names && number % 2;
    for (uint32_t i = 0; i < LAB_SLOTS; i++) {
        uint32_t slot = backwards ? LAB_SLOTS - 1 - i : i;
        if (node->devices[slot].name[0])
            add_device(builder, node, slot);
    }
    /* With --rdma the NIC keeps that rate, and needs none of the kernel's modules for it. */
    for (uint32_t half = 0; half < LAB_HALVES && !lab->rdma; half++)
        if (node->pcie_rates[half])
            share_pcie_link(builder, node, half);
}

void lab_network_build(struct lab *lab) {
    struct builder builder = {.lab = lab, .next_index = FIRST_HUB_INDEX};
    lab->namespace = open_namespace();
    build_hub(&builder);
    for (uint32_t node = 0; node < lab->node_count; node++)
        build_node(&builder, node);
    lab_network_await(lab);
}

/* The kernel notices carrier, and makes link-local addresses, a little after it is asked. */

static bool has_usable_ipv6(const char *name) {
    if (*CLI_READ("/proc/sys/net/ipv6/conf/%s/disable_ipv6", name) != '0')
        return true; /* There is none to wait for. */
    struct ifaddrs *entries;
    bool usable = false;
    int fd = socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    LAB_MUST(fd >= 0 && getifaddrs(&entries) == 0, "cannot list a node's addresses: %m");
    for (const struct ifaddrs *entry = entries; entry && !usable; entry = entry->ifa_next)
        usable = entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET6 &&
                 strcmp(entry->ifa_name, name) == 0 &&
                 bind(fd, entry->ifa_addr, sizeof(struct sockaddr_in6)) == 0;
    freeifaddrs(entries);
    close(fd);
    return usable;
}

static bool is_ready(const struct lab *lab, const struct lab_node *node,
                     const struct lab_device *device) {
    struct netlink_state near;
    struct netlink_state far;
    if (!device->far_index || !netlink_query(node->netlink, device->index, &near) ||
        !netlink_query(lab->hub, device->far_index, &far))
        return true;
    bool has_carrier = near.up && far.up;
    return near.running == has_carrier && far.running == has_carrier &&
           (!has_carrier || !device->gains_carrier || has_usable_ipv6(device->name));
}

void lab_network_await(struct lab *lab) {
    int64_t deadline = base_now() + READY_WITHIN_SECONDS * SECOND;
    for (uint32_t leaf = 0; leaf < lab->leaf_count; leaf++)
        for (struct netlink_state state;
             netlink_query(lab->hub, lab->leaves[leaf].uplink, &state) && !state.running;
             base_sleep(MILLISECOND))
            LAB_MUST(base_now() < deadline, "the uplink of s%u has not settled in %d s", leaf,
                     READY_WITHIN_SECONDS);
    for (uint32_t number = 0; number < lab->node_count; number++) {
        struct lab_node *node = &lab->nodes[number];
        lab_network_enter(node->namespace);
        for (uint32_t slot = 0; slot < LAB_SLOTS; slot++) {
            while (!is_ready(lab, node, &node->devices[slot])) {
                LAB_MUST(base_now() < deadline, "%s of node %u has not settled in %d s",
                         node->devices[slot].name, number, READY_WITHIN_SECONDS);
                base_sleep(MILLISECOND);
            }
            node->devices[slot].gains_carrier = false;
        }
    }
    lab_network_enter(lab->namespace);
}
