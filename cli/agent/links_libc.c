/* The devices as the C library lists them, for a container that has no libmnl. It cannot tell a
 * lease from a fixed address, nor a VLAN's parent. */
#include "agent/node.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netinet/in.h>
#include <netpacket/packet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <linux/ethtool.h>
#include <linux/sockios.h>

static void read_link(const struct ifaddrs *entry, struct inventory_device *link) {
    const struct sockaddr_ll *hardware = (const struct sockaddr_ll *)entry->ifa_addr;
    const char *folder = cli_format("/sys/class/net/%s", entry->ifa_name);
    char *master = realpath(cli_format("%s/master", folder), NULL);
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    struct ifreq request = {.ifr_data = (void *)&driver};
    *link = (struct inventory_device){.name = link->name, .kind = "", .mac = ""};
    link->master = master ? basename(cli_keep(master)) : "";
    link->index = if_nametoindex(link->name);
    link->up = entry->ifa_flags & IFF_UP;
    link->carrier = entry->ifa_flags & IFF_RUNNING;
    if (hardware && hardware->sll_hatype == ARPHRD_ETHER)
        link->mac = netlink_mac_text(hardware->sll_addr);
    base_format(request.ifr_name, sizeof request.ifr_name, "%s", link->name);
    /* A virtual device's driver is named for its kind. */
    if (access(cli_format("%s/device", folder), F_OK) != 0 && !fabric_ioctl(SIOCETHTOOL, &request))
        link->kind = cli_format("%.32s", driver.driver);
    if (!fabric_ioctl(SIOCGIFMTU, &request))
        link->mtu = request.ifr_mtu;
}

static void add_address(const struct ifaddrs *entry, struct inventory_device *link) {
    const struct sockaddr_in *mask = (const struct sockaddr_in *)entry->ifa_netmask;
    struct fabric_address address;
    if (!fabric_address_from_socket(entry->ifa_addr, &address))
        return;
    if (entry->ifa_addr->sa_family == AF_INET)
        *ARRAY_ADD(link->addresses) =
            cli_format("%s/%d", address_text(&address), __builtin_popcount(mask->sin_addr.s_addr));
    else
        *ARRAY_ADD(link->addresses6) = address_text(&address);
}

struct inventory_devices node_links_by_libc(void) {
    struct inventory_devices links = {0};
    struct ifaddrs *entries;
    if (getifaddrs(&entries) != 0)
        exit(CLI_FAIL(CLI_FAULT, "cannot list the network's devices: %m"));
    /* Every device comes before any address. An address's name may end in a label. */
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        const char *name = cli_format("%.*s", (int)strcspn(entry->ifa_name, ":"), entry->ifa_name);
        struct inventory_device *link = ARRAY_FIND(links, name);
        if (!entry->ifa_addr || entry->ifa_addr->sa_family == AF_PACKET)
            read_link(entry, ARRAY_PUT(links, name));
        else if (link)
            add_address(entry, link);
    }
    freeifaddrs(entries);
    return links;
}
