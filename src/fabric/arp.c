/* ARP, by which one half can take its twin's traffic. */
#include "fabric/fabric.h"

#include <net/if_arp.h>
#include <sys/ioctl.h>

static bool find_entry(const struct fabric_nic *nic, const struct fabric_address *address,
                       struct arpreq *entry) {
    struct sockaddr_storage socket;
    *entry = (struct arpreq){0};
    if (!fabric_address_is_v4(address))
        return false;
    fabric_address_to_socket(address, 0, 0, &socket);
    memcpy(&entry->arp_pa, &socket, sizeof entry->arp_pa);
    memcpy(entry->arp_dev, nic->name, sizeof entry->arp_dev);
    return fabric_ioctl(SIOCGARP, entry) == 0;
}

bool fabric_neighbour_mac(const struct fabric_nic *nic, const struct fabric_address *address,
                          uint8_t mac[6]) {
    struct arpreq entry;
    if (!find_entry(nic, address, &entry) || !(entry.arp_flags & ATF_COM))
        return false;
    memcpy(mac, entry.arp_ha.sa_data, 6);
    return true;
}

bool fabric_has_asked_for(const struct fabric_nic *nic, const struct fabric_address *address) {
    struct arpreq entry;
    return find_entry(nic, address, &entry);
}

static bool ignores_arp_for_others(const char *scope) {
    char line[16];
    return base_read_line(line, sizeof line, "/proc/sys/net/ipv4/conf/%s/arp_ignore", scope) &&
           strcmp(line, "0") != 0;
}

bool fabric_nic_answers_for_others(const struct fabric_nic *nic) {
    return !ignores_arp_for_others("all") && !ignores_arp_for_others(nic->name);
}

bool fabric_share_a_port(const struct fabric_nic *a, const struct fabric_nic *b) {
    return a == b || (a->port && a->port == b->port);
}

struct fabric_address fabric_mac_address(const struct fabric_nic *nic) {
    const uint8_t *mac = nic->mac;
    return (struct fabric_address){
        .bytes = {0xfe, 0x80, [8] = mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]},
        .prefix = 64,
        .gid_index = (int16_t)(nic->has_roce_v1 ? nic->roce_v1_index : FABRIC_NO_GID)};
}
