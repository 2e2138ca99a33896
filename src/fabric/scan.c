/* Network devices, asked of the kernel and not of sysfs, which may show another namespace's. */
#include "fabric/sysfs.h"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SIOC_WIRELESS_NAME = 0x8b01 }; /* SIOCGIWNAME, whose header clashes with net/if.h */

static bool ask(int fd, const char *name, unsigned long request, void *data, struct ifreq *answer) {
    *answer = (struct ifreq){.ifr_data = data};
    base_format(answer->ifr_name, sizeof answer->ifr_name, "%s", name);
    return ioctl(fd, request, answer) == 0;
}

struct fabric_device *fabric_find_device(const struct fabric_devices *devices, const char *name) {
    for (uint32_t i = 0; i < devices->count; i++)
        if (strcmp(devices->items[i].nic.name, name) == 0)
            return &devices->items[i];
    return NULL;
}

/* The kernel prints an IPv4 address as a number in this host's byte order. False for no router. */
static bool read_router(const char *hex, bool v6, struct fabric_address *router) {
    *router = fabric_loopback;
    if (v6) {
        (void)sodium_hex2bin(router->bytes, sizeof router->bytes, hex, strlen(hex), NULL, NULL,
                             NULL);
    } else {
        uint32_t word = (uint32_t)strtoul(hex, NULL, 16);
        memcpy(router->bytes + sizeof router->bytes - sizeof word, &word, sizeof word);
    }
    return hex[strspn(hex, "0")];
}

/* A default route is one whose prefix has no bits. */
static void mark_default_routes(struct fabric_devices *devices, bool v6) {
    enum { DEVICE_V4, PREFIX_V6, ROUTER_V4, ROUTER_V6 = 4, MASK_V4 = 7, DEVICE_V6 = 9 };
    char line[256];
    FILE *routes =
        fopen(v6 ? "/proc/thread-self/net/ipv6_route" : "/proc/thread-self/net/route", "re");
    if (!routes)
        return;
    while (fgets(line, sizeof line, routes)) {
        const char *fields[DEVICE_V6 + 1];
        char *rest;
        for (size_t i = 0; i < COUNT_OF(fields); i++)
            fields[i] = strtok_r(i ? NULL : line, " \t\n", &rest);
        if (!fields[DEVICE_V6] ||
            strcmp(fields[v6 ? PREFIX_V6 : MASK_V4], v6 ? "00" : "00000000") != 0)
            continue;
        struct fabric_device *device =
            fabric_find_device(devices, fields[v6 ? DEVICE_V6 : DEVICE_V4]);
        if (!device || device->has_default_route)
            continue;
        device->has_default_route = true;
        device->has_default_router =
            read_router(fields[v6 ? ROUTER_V6 : ROUTER_V4], v6, &device->default_router);
    }
    (void)fclose(routes);
}

/* Wi-Fi drivers may lack the old ioctl, and a container may lack sysfs. udev's prefix remains. */
static bool is_wireless(int fd, const char *name, const struct fabric_sysfs *sysfs) {
    struct ifreq answer;
    char path[PATH_MAX];
    return strncmp(name, "wl", 2) == 0 || ask(fd, name, SIOC_WIRELESS_NAME, NULL, &answer) ||
           access(sysfs_path(sysfs, path, SYSFS_NET "wireless", name), F_OK) == 0;
}

/* In Mbit/s, or 0 if unknown. An overlay stands in for the hardware, and so outranks the kernel. */
static uint32_t speed_of(int fd, const char *name, const struct fabric_sysfs *sysfs) {
    struct ifreq answer;
    struct ethtool_cmd link = {.cmd = ETHTOOL_GSET};
    char line[16];
    if (sysfs->overlay && SYSFS_READ(sysfs, line, SYSFS_NET "speed", name))
        return (uint32_t)MAX(strtol(line, NULL, 10), 0);
    if (!ask(fd, name, SIOCETHTOOL, &link, &answer) || link.speed_hi > INT16_MAX)
        return 0;
    return (uint32_t)link.speed_hi << 16 | link.speed;
}

static void describe(int fd, struct fabric_device *device, const struct fabric_sysfs *sysfs) {
    struct fabric_nic *nic = &device->nic;
    struct ifreq answer;
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    bool is_tunnel = false;
    if (ask(fd, nic->name, SIOCGIFINDEX, NULL, &answer))
        nic->index = (uint32_t)answer.ifr_ifindex;
    if (ask(fd, nic->name, SIOCGIFMTU, NULL, &answer))
        nic->mtu = (uint32_t)answer.ifr_mtu;
    if (ask(fd, nic->name, SIOCGIFHWADDR, NULL, &answer)) {
        sa_family_t type = answer.ifr_hwaddr.sa_family;
        memcpy(nic->mac, answer.ifr_hwaddr.sa_data, sizeof nic->mac);
        is_tunnel = type != ARPHRD_ETHER && type != ARPHRD_INFINIBAND;
    }
    if (ask(fd, nic->name, SIOCETHTOOL, &driver, &answer)) {
        base_format(device->driver, sizeof device->driver, "%.32s", driver.driver);
        base_format(device->firmware, sizeof device->firmware, "%.32s", driver.fw_version);
    }
    nic->speed = device->up ? speed_of(fd, nic->name, sysfs) : 0;
    nic->wireless = is_wireless(fd, nic->name, sysfs);
    fabric_add_bus(device, sysfs);
    bool is_bridge = strcmp(device->driver, "bridge") == 0;
    nic->joins_containers = is_bridge && fabric_list_allows("docker,br-,podman,cni", nic->name, 0);
    /* The last two only hold addresses, such as the control address of `braid up`. */
    if (nic->wireless || is_tunnel || is_bridge || strcmp(device->driver, "tun") == 0 ||
        strcmp(device->driver, "dummy") == 0 || strcmp(device->driver, "ifb") == 0)
        nic->role = FABRIC_LAST_RESORT;
}

static void add_address(struct fabric_nic *nic, const struct ifaddrs *entry) {
    struct fabric_address address;
    struct fabric_address mask;
    if (!fabric_address_from_socket(entry->ifa_addr, &address) ||
        !fabric_address_from_socket(entry->ifa_netmask, &mask))
        return;
    bool v4 = fabric_address_is_v4(&address);
    address.prefix = v4 ? 96 : 0;
    for (size_t i = v4 ? 12 : 0; i < sizeof mask.bytes; i++)
        address.prefix += (uint8_t)__builtin_popcount(mask.bytes[i]);
    if (nic->address_count < FABRIC_ADDRESSES_MAX)
        nic->addresses[nic->address_count++] = address;
    else if (fabric_address_is_scoped(&address))
        nic->addresses[FABRIC_ADDRESSES_MAX - 1] = address;
}

/* Returns false if memory runs out. */
static bool add_entry(struct fabric_devices *devices, const struct ifaddrs *entry) {
    struct fabric_device fresh = {.nic.down = !(entry->ifa_flags & IFF_RUNNING),
                                  .up = entry->ifa_flags & IFF_UP};
    /* An address may have a label, such as eth0:1. */
    base_format(fresh.nic.name, sizeof fresh.nic.name, "%.*s", (int)strcspn(entry->ifa_name, ":"),
                entry->ifa_name);
    struct fabric_device *device = fabric_find_device(devices, fresh.nic.name);
    if (!device) {
        if (!RESERVE(devices->items, devices->capacity, devices->count + 1))
            return false;
        device = &devices->items[devices->count++];
        *device = fresh;
    }
    add_address(&device->nic, entry);
    return true;
}

static result list_addresses(struct fabric_devices *devices) {
    struct ifaddrs *entries;
    bool has_room = true;
    if (getifaddrs(&entries) != 0)
        return FAIL(ERR_SYSTEM, "cannot list the network devices: %m");
    for (const struct ifaddrs *entry = entries; entry && has_room; entry = entry->ifa_next)
        if (!(entry->ifa_flags & IFF_LOOPBACK))
            has_room = add_entry(devices, entry);
    freeifaddrs(entries);
    return has_room ? OK : FAIL(ERR_SYSTEM, "cannot list the network devices: out of host memory");
}

/* The halves of a port are the same function of two PCI domains. */
static void find_twin(const struct fabric_devices *devices, struct fabric_device *device) {
    const char *function = strchr(device->pci, ':');
    for (uint32_t i = 0; i < devices->count && function; i++) {
        const struct fabric_device *other = &devices->items[i];
        if (other != device && fabric_share_a_port(&device->nic, &other->nic) &&
            strcmp(other->pci, device->pci) != 0 && strstr(other->pci, function))
            memcpy(device->nic.twin, other->nic.name, sizeof device->nic.twin);
    }
    device->nic.has_twin = device->nic.twin[0];
}

result fabric_list_devices(const struct fabric_sysfs *sysfs, struct fabric_devices *devices) {
    *devices = (struct fabric_devices){0};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return FAIL(ERR_SYSTEM, "cannot open a socket: %m; see `ulimit -n`");
    result outcome = list_addresses(devices);
    if (outcome != OK) {
        free(devices->items);
        *devices = (struct fabric_devices){0};
    }
    for (uint32_t i = 0; i < devices->count; i++)
        describe(fd, &devices->items[i], sysfs);
    close(fd);
    for (uint32_t i = 0; i < devices->count; i++)
        find_twin(devices, &devices->items[i]);
    mark_default_routes(devices, false);
    mark_default_routes(devices, true);
    fabric_find_rdma_ports(devices, sysfs);
    fabric_assign_roles(devices);
    return outcome;
}

static int by_preference(const void *left, const void *right) {
    const struct fabric_nic *a = left;
    const struct fabric_nic *b = right;
    if (a->down != b->down)
        return a->down ? 1 : -1;
    if (a->role != b->role)
        return a->role < b->role ? -1 : 1;
    if (a->speed != b->speed)
        return a->speed > b->speed ? -1 : 1;
    return a->index != b->index ? (a->index < b->index ? -1 : 1)
                                : strcmp(a->rdma_name, b->rdma_name);
}

/* The default route's device is kept, however many containers' devices seem faster. */
static int by_need(const void *left, const void *right) {
    const struct fabric_device *a = left;
    const struct fabric_device *b = right;
    int order = b->has_default_route - a->has_default_route;
    return order ? order : by_preference(&a->nic, &b->nic);
}

/* Docker, Podman and Kubernetes give a container a veth called eth0, or else a tap. */
static bool is_isolated(const struct fabric_devices *devices) {
    for (uint32_t i = 0; i < devices->count; i++) {
        const struct fabric_device *device = &devices->items[i];
        bool is_given =
            strcmp(device->driver, "tun") == 0 ||
            (strcmp(device->driver, "veth") == 0 && strncmp(device->nic.name, "eth", 3) == 0);
        if (device->nic.address_count && !is_given)
            return false;
    }
    return !devices->has_fabric;
}

/* Beside a fabric, a fast LAN is a job's last resort as a slow one is. The commands keep its role,
 * since its default route may be a mistake for them to name. */
static void demote_lans(struct fabric *fabric) {
    bool has_fabric = false;
    for (uint32_t i = 0; i < fabric->count; i++)
        has_fabric |= fabric_nic_is_on_fabric(&fabric->nics[i]) && !fabric->nics[i].down;
    for (uint32_t i = 0; i < fabric->count && has_fabric; i++)
        if (fabric->nics[i].is_lan)
            fabric->nics[i].role = MAX(fabric->nics[i].role, FABRIC_MANAGEMENT);
}

static result scan(bool with_unplugged, struct fabric *fabric) {
    struct fabric_devices devices;
    *fabric = (struct fabric){0};
    TRY(fabric_list_devices(&fabric_own_sysfs, &devices));
    if (devices.count)
        qsort(devices.items, devices.count, sizeof *devices.items, by_need);
    for (uint32_t i = 0; i < devices.count && fabric->count < FABRIC_NICS_MAX; i++) {
        struct fabric_device *device = &devices.items[i];
        bool may_return = with_unplugged && device->nic.role != FABRIC_LAST_RESORT;
        if (device->up && (!device->nic.down || may_return) && device->nic.address_count)
            fabric->nics[fabric->count++] = device->nic;
    }
    fabric->is_isolated = is_isolated(&devices);
    free(devices.items);
    fabric_add_rdma(fabric, &fabric_own_sysfs);
    demote_lans(fabric);
    qsort(fabric->nics, fabric->count, sizeof fabric->nics[0], by_preference);
    return fabric_apply_settings(fabric);
}

result fabric_scan(struct fabric *fabric) {
    return (result)BASE_MAY_OPEN(scan(false, fabric));
}

result fabric_scan_all(struct fabric *fabric) {
    return (result)BASE_MAY_OPEN(scan(true, fabric));
}

bool fabric_read_boot_id(char *text, size_t size) {
    return base_read_line(text, size, "/proc/sys/kernel/random/boot_id");
}

uint64_t fabric_namespace(void) {
    char boot[64];
    char identity[BASE_TEXT_MAX];
    struct stat network = {0};
    if (!fabric_read_boot_id(boot, sizeof boot))
        (void)gethostname(boot, sizeof boot - 1);
    (void)stat("/proc/thread-self/ns/net", &network);
    base_format(identity, sizeof identity, "%.63s %ju", boot, (uintmax_t)network.st_ino);

    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)identity,
                       strlen(identity), NULL, 0);
    return digest[0];
}
