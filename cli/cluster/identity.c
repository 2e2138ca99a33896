#include "cluster/identity.h"

#include <ifaddrs.h>
#include <net/if_arp.h>
#include <netpacket/packet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

enum { KEY_FILE_MAX = 1 << 16 };

static struct texts list_host_keys(void) {
    const char *root = setting_text(SETTING_ROOT);
    const char *folder = cli_format("%s/etc/ssh", root ? root : "");
    struct texts keys = {0};
    ARRAY_EACH (name, texts_in_folder(folder, "ssh_host_*_key.pub")) {
        const char *text = cli_file_read(cli_format("%s/%s", folder, *name), KEY_FILE_MAX, NULL);
        struct texts words = texts_split_at(text, " \r\n");
        if (words.count > 1 && *words.items[0] && *words.items[1])
            *ARRAY_ADD(keys) = cli_printable(cli_format("%s %s", words.items[0], words.items[1]));
    }
    return keys;
}

/* Bridges, the control address's device and those of containers come and go. */
static bool is_lasting(const char *device) {
    return !cli_starts_with(device, "veth") && strcmp(device, "braid0") != 0 &&
           access(cli_format("/sys/class/net/%s/bridge", device), F_OK) != 0;
}

static struct texts list_macs(void) {
    struct texts macs = {0};
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return macs;
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        const struct sockaddr_ll *link = (const void *)entry->ifa_addr;
        if (!link || link->sll_family != AF_PACKET || link->sll_hatype != ARPHRD_ETHER ||
            !is_lasting(entry->ifa_name))
            continue;
        const uint8_t *at = link->sll_addr;
        (void)ARRAY_PUT(macs, cli_format("%02x:%02x:%02x:%02x:%02x:%02x", at[0], at[1], at[2],
                                         at[3], at[4], at[5]));
    }
    freeifaddrs(all);
    ARRAY_SORT(macs);
    return macs;
}

struct identity identity_of_this_machine(void) {
    struct utsname system = {0};
    (void)uname(&system);
    return (struct identity){.hostname = cli_printable(cli_format("%s", system.nodename)),
                             .host_keys = list_host_keys(),
                             .macs = list_macs()};
}

static uint32_t count_shared(struct texts a, struct texts b) {
    uint32_t count = 0;
    ARRAY_EACH (text, a)
        count += ARRAY_FIND(b, *text) != NULL;
    return count;
}

uint32_t identity_likeness(const struct identity *a, const struct identity *b) {
    if (!a->hostname || !b->hostname)
        return 0;
    bool keyless = !a->host_keys.count && !b->host_keys.count;
    if (!keyless && !count_shared(a->host_keys, b->host_keys))
        return 0;
    return 2 * count_shared(a->macs, b->macs) + (strcmp(a->hostname, b->hostname) == 0);
}

bool identity_shares_hardware(const struct identity *a, const struct identity *b) {
    return count_shared(a->macs, b->macs) > 0;
}
