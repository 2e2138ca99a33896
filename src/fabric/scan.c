/* Network devices, asked of the kernel and not of sysfs, which may show another namespace's. */
#include "fabric/fabric.h"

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

enum {
    SIOC_WIRELESS_NAME = 0x8b01, /* SIOCGIWNAME, whose header clashes with net/if.h */
    DATA_SPEED = 25000,          /* Mbit/s from which a device is surely meant for data */
};

static bool ask(int fd, const char *name, unsigned long request, void *data, struct ifreq *answer) {
    *answer = (struct ifreq){.ifr_data = data};
    base_format(answer->ifr_name, sizeof answer->ifr_name, "%s", name);
    return ioctl(fd, request, answer) == 0;
}

static bool has_default_route(const char *name) {
    char line[256];
    char wanted[FABRIC_NAME_MAX + 16];
    bool found = false;
    base_format(wanted, sizeof wanted, "%s\t00000000\t", name);
    FILE *routes = fopen("/proc/thread-self/net/route", "re");
    while (routes && !found && fgets(line, sizeof line, routes))
        found = strncmp(line, wanted, strlen(wanted)) == 0;
    if (routes)
        (void)fclose(routes);
    return found;
}

static bool is_last_resort(int fd, const char *name) {
    struct ifreq answer;
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    if (ask(fd, name, SIOC_WIRELESS_NAME, NULL, &answer))
        return true;
    if (ask(fd, name, SIOCGIFHWADDR, NULL, &answer) &&
        answer.ifr_hwaddr.sa_family != ARPHRD_ETHER &&
        answer.ifr_hwaddr.sa_family != ARPHRD_INFINIBAND)
        return true;
    return ask(fd, name, SIOCETHTOOL, &driver, &answer) &&
           (strcmp(driver.driver, "bridge") == 0 || strcmp(driver.driver, "tun") == 0);
}

static bool is_fast(const struct fabric_nic *nic) {
    return nic->role != FABRIC_LAST_RESORT && (nic->rdma_name[0] || nic->speed >= DATA_SPEED);
}

static void describe(int fd, const char *name, struct fabric_nic *nic) {
    struct ifreq answer;
    struct ethtool_cmd link = {.cmd = ETHTOOL_GSET};
    *nic = (struct fabric_nic){.index = if_nametoindex(name)};
    base_format(nic->name, sizeof nic->name, "%s", name);
    if (ask(fd, name, SIOCGIFMTU, NULL, &answer))
        nic->mtu = (uint32_t)answer.ifr_mtu;
    if (ask(fd, name, SIOCGIFHWADDR, NULL, &answer))
        memcpy(nic->mac, answer.ifr_hwaddr.sa_data, sizeof nic->mac);
    if (ask(fd, name, SIOCETHTOOL, &link, &answer) && link.speed_hi <= INT16_MAX)
        nic->speed = (uint32_t)link.speed_hi << 16 | link.speed;
    fabric_add_bus(nic, "/sys");
    if (is_last_resort(fd, name))
        nic->role = FABRIC_LAST_RESORT;
    else if (!is_fast(nic) && has_default_route(name))
        nic->role = FABRIC_MANAGEMENT;
}

static bool is_usable(const struct ifaddrs *entry, struct fabric_address *address) {
    struct fabric_address mask;
    if ((entry->ifa_flags & (IFF_UP | IFF_RUNNING | IFF_LOOPBACK)) != (IFF_UP | IFF_RUNNING) ||
        !fabric_address_from_socket(entry->ifa_addr, address) ||
        !fabric_address_from_socket(entry->ifa_netmask, &mask))
        return false;
    bool v4 = fabric_address_is_v4(address);
    address->prefix = v4 ? 96 : 0;
    for (size_t i = v4 ? 12 : 0; i < sizeof mask.bytes; i++)
        address->prefix += (uint8_t)__builtin_popcount(mask.bytes[i]);
    return true;
}

static int by_preference(const void *left, const void *right) {
    const struct fabric_nic *a = left;
    const struct fabric_nic *b = right;
    if (a->role != b->role)
        return a->role < b->role ? -1 : 1;
    if (a->speed != b->speed)
        return a->speed > b->speed ? -1 : 1;
    return a->index != b->index ? (a->index < b->index ? -1 : 1)
                                : strcmp(a->rdma_name, b->rdma_name);
}

/* The default route's device is kept, however many containers' devices seem faster. */
static int by_need(const void *left, const void *right) {
    const struct fabric_nic *a = left;
    const struct fabric_nic *b = right;
    int order = (b->role == FABRIC_MANAGEMENT) - (a->role == FABRIC_MANAGEMENT);
    return order ? order : by_preference(a, b);
}

/* The entry for a device. When the table is full, a better device displaces the worst. */
static struct fabric_nic *find_or_add(struct fabric *fabric, int fd, const char *label) {
    char name[FABRIC_NAME_MAX];
    base_format(name, sizeof name, "%.*s", (int)strcspn(label, ":"), label);
    for (uint32_t i = 0; i < fabric->count; i++)
        if (strcmp(fabric->nics[i].name, name) == 0)
            return &fabric->nics[i];

    struct fabric_nic nic;
    describe(fd, name, &nic);
    if (fabric->count == FABRIC_NICS_MAX) {
        qsort(fabric->nics, fabric->count, sizeof nic, by_need);
        if (by_need(&nic, &fabric->nics[fabric->count - 1]) > 0)
            return NULL;
        fabric->count--;
    }
    fabric->nics[fabric->count] = nic;
    return &fabric->nics[fabric->count++];
}

static void add_address(struct fabric_nic *nic, const struct fabric_address *address) {
    if (nic->address_count < FABRIC_ADDRESSES_MAX)
        nic->addresses[nic->address_count++] = *address;
    else if (fabric_address_is_scoped(address))
        nic->addresses[FABRIC_ADDRESSES_MAX - 1] = *address;
}

void fabric_assign_roles(struct fabric *fabric) {
    bool any_fast = false;
    for (uint32_t i = 0; i < fabric->count; i++)
        any_fast |= is_fast(&fabric->nics[i]);
    for (uint32_t i = 0; i < fabric->count && any_fast; i++) {
        struct fabric_nic *nic = &fabric->nics[i];
        nic->role = is_fast(nic) ? FABRIC_DATA : MAX(nic->role, FABRIC_MANAGEMENT);
    }
}

result fabric_scan(struct fabric *fabric) {
    struct ifaddrs *entries;
    *fabric = (struct fabric){0};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return FAIL(ERR_SYSTEM, "cannot open a socket: %m; see `ulimit -n`");
    if (getifaddrs(&entries) != 0) {
        result error = FAIL(ERR_SYSTEM, "cannot list the network devices: %m");
        close(fd);
        return error;
    }
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        struct fabric_address address;
        struct fabric_nic *nic =
            is_usable(entry, &address) ? find_or_add(fabric, fd, entry->ifa_name) : NULL;
        if (nic)
            add_address(nic, &address);
    }
    freeifaddrs(entries);
    close(fd);
    fabric_add_rdma(fabric, "/sys");
    fabric_assign_roles(fabric);
    qsort(fabric->nics, fabric->count, sizeof fabric->nics[0], by_preference);
    return fabric_apply_settings(fabric);
}

uint64_t fabric_namespace(void) {
    char boot[64];
    char identity[BASE_TEXT_MAX];
    struct stat network = {0};
    if (!base_read_line(boot, sizeof boot, "/proc/sys/kernel/random/boot_id"))
        (void)gethostname(boot, sizeof boot - 1);
    (void)stat("/proc/thread-self/ns/net", &network);
    base_format(identity, sizeof identity, "%.63s %ju", boot, (uintmax_t)network.st_ino);

    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)identity,
                       strlen(identity), NULL, 0);
    return digest[0];
}
