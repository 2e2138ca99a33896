/* Devices, addresses and routes, as the kernel lists them. */
#include "agent/node.h"

#include <arpa/inet.h>
#include <errno.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <linux/rtnetlink.h>

#include "util/netlink_socket.h"

struct listed {
    const struct nlmsghdr *message;
    const void *header;
    struct netlink_attributes attributes;
};
struct listing ARRAY_OF(struct listed);

static int on_message(const struct nlmsghdr *message, void *data) {
    ARRAY_ADD(*(struct listing *)data)->message = cli_copy(message, message->nlmsg_len);
    return MNL_CB_OK;
}

/* Returns an errno value. EINTR means that the table changed while the kernel was listing it. */
static int try_dump(uint16_t type, unsigned header_size, struct listing *listing) {
    static const struct ifinfomsg any_family; /* the longest of the headers */
    struct netlink *netlink = netlink_open();
    if (!netlink)
        return errno;
    struct nlmsghdr *request = netlink_begin(netlink, type, false, &any_family, header_size);
    request->nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP;
    listing->count = 0;
    int error = netlink_exchange(netlink, request, on_message, listing) ? 0 : errno;
    netlink_close(netlink);
    return error;
}

static struct listing dump(uint16_t type, unsigned header_size) {
    enum { TRIES = 100 };
    struct listing listing = {0};
    int error = EINTR;
    if (netlink_load())
        return listing;
    for (int i = 0; i < TRIES && error == EINTR; i++)
        error = try_dump(type, header_size, &listing);
    if (error)
        exit(CLI_FAIL(CLI_FAULT, "cannot list the network's devices and routes: %s",
                      strerror(error)));
    ARRAY_EACH (one, listing) {
        one->header = mnl.nlmsg_get_payload(one->message);
        one->attributes = netlink_parse(one->message, header_size);
    }
    return listing;
}

static uint32_t number_of(const struct nlattr *attribute) {
    return attribute ? *(uint32_t *)mnl.attr_get_payload(attribute) : 0;
}

static const char *text_of(const struct nlattr *attribute) {
    return attribute ? mnl.attr_get_payload(attribute) : "";
}

static const char *address_of(int family, const struct nlattr *attribute) {
    char text[INET6_ADDRSTRLEN];
    bool known = attribute && inet_ntop(family, mnl.attr_get_payload(attribute), text, sizeof text);
    return known ? cli_format("%s", text) : "";
}

static const char *device_of(const struct nlattr *attribute) {
    char name[IF_NAMESIZE];
    return attribute && if_indextoname(number_of(attribute), name) ? cli_format("%s", name) : "";
}

static struct inventory_device read_link(const struct listed *listed) {
    const struct ifinfomsg *header = listed->header;
    const struct nlattr *const *at = listed->attributes.at;
    struct netlink_attributes info = {0};
    if (at[IFLA_LINKINFO])
        (void)mnl.attr_parse_nested(at[IFLA_LINKINFO], netlink_on_attribute, &info);
    struct inventory_device link = {.name = text_of(at[IFLA_IFNAME]),
                                    .kind = text_of(info.at[IFLA_INFO_KIND]),
                                    .mac = "",
                                    .master = device_of(at[IFLA_MASTER]),
                                    .index = header->ifi_index,
                                    .mtu = number_of(at[IFLA_MTU]),
                                    .up = header->ifi_flags & IFF_UP,
                                    .carrier = header->ifi_flags & IFF_RUNNING};
    if (header->ifi_type == ARPHRD_ETHER && at[IFLA_ADDRESS])
        link.mac = netlink_mac_text(mnl.attr_get_payload(at[IFLA_ADDRESS]));
    if (strstr(link.kind, "vlan") && !at[IFLA_LINK_NETNSID] && *device_of(at[IFLA_LINK]))
        link.parent = device_of(at[IFLA_LINK]);
    return link;
}

static struct netlink_address read_address(const struct listed *listed) {
    const struct ifaddrmsg *header = listed->header;
    const struct nlattr *const *at = listed->attributes.at;
    /* On a point-to-point link, IFA_ADDRESS is the peer's. */
    const char *own = address_of(header->ifa_family, at[at[IFA_LOCAL] ? IFA_LOCAL : IFA_ADDRESS]);
    return (struct netlink_address){.address = cli_format("%s/%u", own, header->ifa_prefixlen),
                                    .message =
                                        base64_encode(listed->message, listed->message->nlmsg_len),
                                    .leased = !(header->ifa_flags & IFA_F_PERMANENT),
                                    .of_note = header->ifa_family == AF_INET};
}

static struct netlink_route read_route(const struct listed *listed) {
    const struct rtmsg *header = listed->header;
    const struct nlattr *const *at = listed->attributes.at;
    int family = header->rtm_family;
    const char *any = family == AF_INET ? "0.0.0.0" : "::";
    const char *to = at[RTA_DST] ? address_of(family, at[RTA_DST]) : any;
    bool is_default = header->rtm_type == RTN_UNICAST &&
                      !subnet_is_claim((struct subnet){.prefix = header->rtm_dst_len});
    return (struct netlink_route){
        .to = cli_format("%s/%u", to, header->rtm_dst_len),
        .via = address_of(family, at[RTA_GATEWAY]),
        .source = address_of(family, at[RTA_PREFSRC]),
        .device = device_of(at[RTA_OIF]),
        .message = base64_encode(listed->message, listed->message->nlmsg_len),
        .metric = number_of(at[RTA_PRIORITY]),
        .table = number_of(at[RTA_TABLE]),
        .protocol = header->rtm_protocol,
        .leased = header->rtm_protocol == RTPROT_DHCP || header->rtm_protocol == RTPROT_RA,
        .of_note = family == AF_INET || (family == AF_INET6 && is_default)};
}

static void add_address(struct inventory_device *link, const struct listed *listed) {
    const struct ifaddrmsg *header = listed->header;
    if (header->ifa_family == AF_INET) {
        struct netlink_address address = read_address(listed);
        *ARRAY_ADD(link->addresses) = address.address;
        if (address.leased)
            *ARRAY_ADD(link->leased) = address.address;
    } else if (header->ifa_family == AF_INET6 && !(header->ifa_flags & IFA_F_TENTATIVE)) {
        *ARRAY_ADD(link->addresses6) = address_of(AF_INET6, listed->attributes.at[IFA_ADDRESS]);
    }
}

struct inventory_devices node_links(void) {
    struct inventory_devices links = {0};
    if (netlink_load())
        return node_links_by_libc();
    struct listing devices = dump(RTM_GETLINK, sizeof(struct ifinfomsg));
    struct listing addresses = dump(RTM_GETADDR, sizeof(struct ifaddrmsg));
    ARRAY_EACH (device, devices) {
        struct inventory_device link = read_link(device);
        ARRAY_EACH (address, addresses)
            if (((const struct ifaddrmsg *)address->header)->ifa_index == link.index)
                add_address(&link, address);
        *ARRAY_ADD(links) = link;
    }
    return links;
}

struct netlink_routes node_routes(void) {
    struct netlink_routes routes = {0};
    ARRAY_EACH (listed, dump(RTM_GETROUTE, sizeof(struct rtmsg))) {
        struct netlink_route route = read_route(listed);
        if (route.of_note && route.table != RT_TABLE_LOCAL && route.table != CONTROL_TABLE)
            *ARRAY_ADD(routes) = route;
    }
    return routes;
}

struct saved_entries node_entries_of(int64_t index) {
    struct saved_entries entries = {.index = index, .time = time(NULL)};
    ARRAY_EACH (listed, dump(RTM_GETADDR, sizeof(struct ifaddrmsg))) {
        const struct ifaddrmsg *header = listed->header;
        bool configured = header->ifa_family == AF_INET6 && header->ifa_flags & IFA_F_PERMANENT &&
                          header->ifa_scope != RT_SCOPE_LINK;
        if (header->ifa_index == index && (header->ifa_family == AF_INET || configured))
            *ARRAY_ADD(entries.addresses) = read_address(listed);
    }
    ARRAY_EACH (listed, dump(RTM_GETROUTE, sizeof(struct rtmsg))) {
        const struct rtmsg *header = listed->header;
        const struct nlattr *device = listed->attributes.at[RTA_OIF];
        bool configured = header->rtm_family == AF_INET6 && header->rtm_protocol != RTPROT_KERNEL;
        if (!device || number_of(device) != index || header->rtm_table == RT_TABLE_LOCAL ||
            number_of(listed->attributes.at[RTA_TABLE]) == CONTROL_TABLE)
            continue;
        if (header->rtm_family == AF_INET || configured)
            *ARRAY_ADD(entries.routes) = read_route(listed);
    }
    return entries;
}
