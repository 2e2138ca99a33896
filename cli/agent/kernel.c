/* Devices, addresses and routes, as the kernel lists them. This takes the kernel's own macros and
 * not libmnl, because `braid doctor` must work in a container that lacks that library. */
#include "agent/node.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <linux/rtnetlink.h>

enum { ATTRIBUTES = 64 };

struct attributes {
    const struct rtattr *at[ATTRIBUTES];
    const struct nlmsghdr *message;
};

typedef void reader(const void *header, const struct attributes *found, json_t *into);

static struct attributes split(const uint8_t *bytes, size_t size) {
    struct attributes found = {0};
    for (size_t at = 0; at + sizeof(struct rtattr) <= size;) {
        const struct rtattr *one = (const struct rtattr *)(bytes + at);
        if (one->rta_len < sizeof *one || at + one->rta_len > size)
            break;
        if ((one->rta_type & NLA_TYPE_MASK) < ATTRIBUTES)
            found.at[one->rta_type & NLA_TYPE_MASK] = one;
        at += RTA_ALIGN(one->rta_len);
    }
    return found;
}

static size_t size_of(const struct rtattr *attribute) {
    return attribute ? attribute->rta_len - RTA_LENGTH(0) : 0;
}

static uint32_t number_of(const struct rtattr *attribute) {
    uint32_t number = 0;
    if (size_of(attribute) >= sizeof number)
        memcpy(&number, RTA_DATA(attribute), sizeof number);
    return number;
}

static const char *text_of(const struct rtattr *attribute) {
    return attribute ? cli_format("%.*s", (int)size_of(attribute), (char *)RTA_DATA(attribute))
                     : "";
}

static const char *address_of(const struct rtattr *attribute) {
    char text[INET6_ADDRSTRLEN];
    if (size_of(attribute) == sizeof(struct in6_addr))
        return cli_format("%s", inet_ntop(AF_INET6, RTA_DATA(attribute), text, sizeof text));
    return attribute ? subnet_address_text((struct subnet){ntohl(number_of(attribute)), 32}) : "";
}

static const char *name_of(uint32_t index) {
    char name[IF_NAMESIZE];
    return index && if_indextoname(index, name) ? cli_format("%s", name) : "";
}

static void dump(uint16_t type, uint8_t family, size_t header_size, reader *take, json_t *into) {
    static _Alignas(8) uint8_t bytes[1 << 16];
    struct {
        struct nlmsghdr header;
        struct ifinfomsg body; /* the longest, and each begins with the family */
    } request = {{(uint32_t)NLMSG_LENGTH(header_size), type, NLM_F_REQUEST | NLM_F_DUMP, 1, 0},
                 {.ifi_family = family}};
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    ssize_t size = fd < 0 ? -1 : send(fd, &request, request.header.nlmsg_len, 0);
    while (size > 0 && (size = recv(fd, bytes, sizeof bytes, 0)) > 0) {
        for (size_t at = 0; at + NLMSG_HDRLEN <= (size_t)size;) {
            const struct nlmsghdr *message = (const struct nlmsghdr *)(bytes + at);
            size_t start = NLMSG_SPACE(header_size);
            if (message->nlmsg_type < NLMSG_MIN_TYPE || message->nlmsg_len < start) {
                close(fd);
                return;
            }
            struct attributes found = split(bytes + at + start, message->nlmsg_len - start);
            found.message = message;
            take(NLMSG_DATA(message), &found, into);
            at += NLMSG_ALIGN(message->nlmsg_len);
        }
    }
    exit(CLI_FAIL(CLI_FAULT, "cannot list the network's devices and routes: %m"));
}

static void take_link(const void *header, const struct attributes *found, json_t *devices) {
    const struct ifinfomsg *link = header;
    const struct rtattr *info = found->at[IFLA_LINKINFO];
    const struct rtattr *hardware = found->at[IFLA_ADDRESS];
    const char *mac = "";
    for (size_t i = 0; link->ifi_type == ARPHRD_ETHER && i < size_of(hardware); i++)
        mac = cli_join(mac, ":", cli_format("%02x", ((uint8_t *)RTA_DATA(hardware))[i]));
    json_t *device =
        json_pack("{si sI sb sb s[] s[] s[]}", "index", link->ifi_index, "mtu",
                  (json_int_t)number_of(found->at[IFLA_MTU]), "up", link->ifi_flags & IFF_UP,
                  "carrier", link->ifi_flags & IFF_RUNNING, "addresses", "leased", "addresses6");
    cli_set_text(device, "name", text_of(found->at[IFLA_IFNAME]));
    cli_set_text(device, "mac", mac);
    cli_set_text(device, "master", name_of(number_of(found->at[IFLA_MASTER])));
    cli_set_text(device, "kind",
                 info ? text_of(split(RTA_DATA(info), size_of(info)).at[IFLA_INFO_KIND]) : "");
    if (strstr(cli_text_at(device, "kind"), "vlan") && !found->at[IFLA_LINK_NETNSID])
        cli_set_text(device, "parent", name_of(number_of(found->at[IFLA_LINK])));
    json_array_append_new(devices, device);
}

static const char *own_address(const struct ifaddrmsg *header, const struct attributes *found) {
    return cli_format("%s/%u",
                      address_of(found->at[found->at[IFA_LOCAL] ? IFA_LOCAL : IFA_ADDRESS]),
                      header->ifa_prefixlen);
}

static void take_address(const void *header, const struct attributes *found, json_t *devices) {
    const struct ifaddrmsg *address = header;
    JSON_EACH (device, devices) {
        if (cli_number_at(device, "index") != address->ifa_index)
            continue;
        if (address->ifa_family == AF_INET) {
            json_t *both = json_string(own_address(address, found));
            if (!(address->ifa_flags & IFA_F_PERMANENT))
                json_array_append(json_object_get(device, "leased"), both);
            json_array_append_new(json_object_get(device, "addresses"), both);
        } else if (address->ifa_family == AF_INET6 && !(address->ifa_flags & IFA_F_TENTATIVE)) {
            json_array_append_new(json_object_get(device, "addresses6"),
                                  json_string(address_of(found->at[IFA_ADDRESS])));
        }
    }
}

static json_t *describe_route(const struct rtmsg *entry, const struct attributes *found) {
    const char *any = entry->rtm_family == AF_INET ? "0.0.0.0" : "::";
    json_t *route = json_object();
    cli_set_text(route, "to",
                 cli_format("%s/%u", found->at[RTA_DST] ? address_of(found->at[RTA_DST]) : any,
                            entry->rtm_dst_len));
    cli_set_text(route, "via", address_of(found->at[RTA_GATEWAY]));
    cli_set_text(route, "source", address_of(found->at[RTA_PREFSRC]));
    cli_set_text(route, "device", name_of(number_of(found->at[RTA_OIF])));
    cli_set_number(route, "metric", number_of(found->at[RTA_PRIORITY]));
    cli_set_number(route, "table", number_of(found->at[RTA_TABLE]));
    cli_set_number(route, "protocol", entry->rtm_protocol);
    return route;
}

/* Of IPv6, only a default route or a piece of one bears on a plan. */
static bool is_of_note(const struct rtmsg *entry) {
    return entry->rtm_family == AF_INET ||
           (entry->rtm_family == AF_INET6 && entry->rtm_type == RTN_UNICAST &&
            !subnet_is_claim((struct subnet){.prefix = entry->rtm_dst_len}));
}

static void take_route(const void *header, const struct attributes *found, json_t *routes) {
    const struct rtmsg *entry = header;
    if (entry->rtm_table != RT_TABLE_LOCAL && is_of_note(entry))
        json_array_append_new(routes, describe_route(entry, found));
}

static void save(json_t *list, json_t *entry, const struct attributes *found, bool leased,
                 bool of_note) {
    cli_set_text(entry, "message", node_encode(found->message, found->message->nlmsg_len));
    json_object_set(entry, "leased", json_boolean(leased));
    json_object_set(entry, "of_note", json_boolean(of_note));
    json_array_append_new(list, entry);
}

/* IPv6's link-local and advertised addresses are the kernel's own to make. */
static void save_address(const void *header, const struct attributes *found, json_t *saved) {
    const struct ifaddrmsg *address = header;
    bool leased = !(address->ifa_flags & IFA_F_PERMANENT);
    bool given = address->ifa_family == AF_INET6 && !leased && address->ifa_scope != RT_SCOPE_LINK;
    if (address->ifa_index == cli_number_at(saved, "index") &&
        (address->ifa_family == AF_INET || given))
        save(json_object_get(saved, "addresses"),
             json_pack("{ss}", "address", own_address(address, found)), found, leased, !given);
}

static void save_route(const void *header, const struct attributes *found, json_t *saved) {
    const struct rtmsg *entry = header;
    bool given = entry->rtm_family == AF_INET6 && entry->rtm_protocol != RTPROT_KERNEL;
    if (found->at[RTA_OIF] && number_of(found->at[RTA_OIF]) == cli_number_at(saved, "index") &&
        entry->rtm_table != RT_TABLE_LOCAL && (entry->rtm_family == AF_INET || given))
        save(json_object_get(saved, "routes"), describe_route(entry, found), found,
             entry->rtm_protocol == RTPROT_DHCP || entry->rtm_protocol == RTPROT_RA,
             is_of_note(entry));
}

json_t *node_devices(void) {
    json_t *devices = cli_json_keep(json_array());
    dump(RTM_GETLINK, AF_UNSPEC, sizeof(struct ifinfomsg), take_link, devices);
    dump(RTM_GETADDR, AF_UNSPEC, sizeof(struct ifaddrmsg), take_address, devices);
    return devices;
}

json_t *node_routes(void) {
    json_t *routes = cli_json_keep(json_array());
    dump(RTM_GETROUTE, AF_UNSPEC, sizeof(struct rtmsg), take_route, routes);
    return routes;
}

json_t *node_entries(const json_t *device) {
    json_t *saved = cli_json_keep(json_pack("{sI sI s[] s[]}", "index",
                                            (json_int_t)cli_number_at(device, "index"), "time",
                                            (json_int_t)time(NULL), "addresses", "routes"));
    dump(RTM_GETADDR, AF_UNSPEC, sizeof(struct ifaddrmsg), save_address, saved);
    dump(RTM_GETROUTE, AF_UNSPEC, sizeof(struct rtmsg), save_route, saved);
    return saved;
}

json_t *node_named(const json_t *array, const char *name) {
    JSON_EACH (item, array)
        if (strcmp(cli_text_at(item, "name"), name) == 0)
            return item;
    return NULL;
}
