/* Changes to devices, addresses, routes and traffic control. */
#include "util/netlink_socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <net/if.h>
#include <string.h>
#include <unistd.h>

#include <linux/filter.h>
#include <linux/if_ether.h>
#include <linux/pkt_cls.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <linux/tc_act/tc_mirred.h>
#include <linux/veth.h>

/* Devices */

static struct nlmsghdr *begin_link(struct netlink *netlink, uint16_t type, bool create,
                                   struct ifinfomsg header) {
    return netlink_begin(netlink, type, create, &header, sizeof header);
}

/* Leaves IFLA_LINKINFO open. */
static struct nlattr *describe(struct nlmsghdr *message, struct netlink_device device) {
    mnl.attr_put_strz(message, IFLA_IFNAME, device.name);
    mnl.attr_put_u32(message, IFLA_MTU, device.mtu);
    mnl.attr_put_u32(message, IFLA_TXQLEN, 1000);
    struct nlattr *info = mnl.attr_nest_start(message, IFLA_LINKINFO);
    mnl.attr_put_strz(message, IFLA_INFO_KIND, device.kind);
    return info;
}

bool netlink_add(struct netlink *netlink, struct netlink_device device) {
    enum { FORWARD_LLDP = 0x4000 };
    struct nlmsghdr *message =
        begin_link(netlink, RTM_NEWLINK, true, (struct ifinfomsg){.ifi_index = device.index});
    struct nlattr *info = describe(message, device);
    if (strcmp(device.kind, "bridge") == 0) {
        /* A cable passes everything, and says nothing of its own. */
        struct nlattr *data = mnl.attr_nest_start(message, IFLA_INFO_DATA);
        uint16_t forwarded = device.is_switch ? 0 : FORWARD_LLDP;
        mnl.attr_put(message, IFLA_BR_GROUP_FWD_MASK, sizeof forwarded, &forwarded);
        mnl.attr_put(message, IFLA_BR_MCAST_SNOOPING, sizeof(uint8_t), &(uint8_t){0});
        mnl.attr_nest_end(message, data);
    }
    mnl.attr_nest_end(message, info);
    return netlink_exchange(netlink, message, NULL, NULL);
}

bool netlink_add_veth(struct netlink *netlink, struct netlink_device device,
                      struct netlink_device peer, int peer_namespace) {
    struct nlmsghdr *message =
        begin_link(netlink, RTM_NEWLINK, true, (struct ifinfomsg){.ifi_index = device.index});
    struct nlattr *info = describe(message, device);
    struct nlattr *data = mnl.attr_nest_start(message, IFLA_INFO_DATA);
    struct nlattr *other = mnl.attr_nest_start(message, VETH_INFO_PEER);
    (void)mnl.nlmsg_put_extra_header(message, sizeof(struct ifinfomsg));
    mnl.attr_put_strz(message, IFLA_IFNAME, peer.name);
    mnl.attr_put_u32(message, IFLA_MTU, peer.mtu);
    mnl.attr_put_u32(message, IFLA_NET_NS_FD, (uint32_t)peer_namespace);
    mnl.attr_nest_end(message, other);
    mnl.attr_nest_end(message, data);
    mnl.attr_nest_end(message, info);
    return netlink_exchange(netlink, message, NULL, NULL);
}

static bool set_number(struct netlink *netlink, struct ifinfomsg header, uint16_t type,
                       uint32_t value) {
    struct nlmsghdr *message = begin_link(netlink, RTM_SETLINK, false, header);
    mnl.attr_put_u32(message, type, value);
    return netlink_exchange(netlink, message, NULL, NULL);
}

bool netlink_set(struct netlink *netlink, int index, bool up, int bridge) {
    struct ifinfomsg header = {
        .ifi_index = index, .ifi_flags = up ? IFF_UP : 0, .ifi_change = IFF_UP};
    return set_number(netlink, header, IFLA_MASTER, (uint32_t)bridge);
}

bool netlink_set_mtu(struct netlink *netlink, int index, uint32_t mtu) {
    return set_number(netlink, (struct ifinfomsg){.ifi_index = index}, IFLA_MTU, mtu);
}

bool netlink_send_singly(struct netlink *netlink, int index, bool singly) {
    return set_number(netlink, (struct ifinfomsg){.ifi_index = index}, IFLA_GSO_MAX_SEGS,
                      singly ? 1 : UINT16_MAX);
}

static int on_link(const struct nlmsghdr *message, void *data) {
    const struct ifinfomsg *header = mnl.nlmsg_get_payload(message);
    struct netlink_attributes found = netlink_parse(message, sizeof *header);
    struct netlink_state *state = data;
    struct rtnl_link_stats64 counters = {0};
    netlink_read(found.at[IFLA_STATS64], &counters, sizeof counters);
    *state = (struct netlink_state){.up = header->ifi_flags & IFF_UP,
                                    .running = header->ifi_flags & IFF_RUNNING,
                                    .tx_bytes = counters.tx_bytes,
                                    .rx_bytes = counters.rx_bytes,
                                    .tx_packets = counters.tx_packets,
                                    .rx_packets = counters.rx_packets};
    netlink_read(found.at[IFLA_MTU], &state->mtu, sizeof state->mtu);
    return MNL_CB_OK;
}

bool netlink_query(struct netlink *netlink, int index, struct netlink_state *state) {
    *state = (struct netlink_state){0};
    return netlink_exchange(
        netlink, begin_link(netlink, RTM_GETLINK, false, (struct ifinfomsg){.ifi_index = index}),
        on_link, state);
}

/* Addresses and routes */

bool netlink_add_address(struct netlink *netlink, int index, struct subnet own) {
    bool link_local = own.address >> 16 == (169 << 8 | 254);
    struct ifaddrmsg header = {.ifa_family = AF_INET,
                               .ifa_prefixlen = own.prefix,
                               .ifa_scope = link_local ? RT_SCOPE_LINK : RT_SCOPE_UNIVERSE,
                               .ifa_index = (uint32_t)index};
    struct nlmsghdr *message = netlink_begin(netlink, RTM_NEWADDR, true, &header, sizeof header);
    mnl.attr_put_u32(message, IFA_LOCAL, htonl(own.address));
    if (own.prefix < 31)
        mnl.attr_put_u32(message, IFA_BROADCAST, htonl(own.address | UINT32_MAX >> own.prefix));
    return netlink_exchange(netlink, message, NULL, NULL);
}

bool netlink_add_route(struct netlink *netlink, int index, const struct netlink_route *route) {
    struct rtmsg header = {.rtm_family = AF_INET,
                           .rtm_dst_len = subnet_parse(route->to).prefix,
                           .rtm_protocol = RTPROT_STATIC,
                           .rtm_type = RTN_UNICAST};
    struct nlmsghdr *message = netlink_begin(netlink, RTM_NEWROUTE, false, &header, sizeof header);
    message->nlmsg_flags |= NLM_F_CREATE | NLM_F_APPEND;
    mnl.attr_put_u32(message, RTA_TABLE, RT_TABLE_MAIN);
    mnl.attr_put_u32(message, RTA_DST, htonl(subnet_parse(route->to).address));
    mnl.attr_put_u32(message, RTA_OIF, (uint32_t)index);
    mnl.attr_put_u32(message, RTA_PRIORITY, (uint32_t)route->metric);
    mnl.attr_put_u32(message, RTA_GATEWAY, htonl(subnet_parse(route->via).address));
    if (*route->source)
        mnl.attr_put_u32(message, RTA_PREFSRC, htonl(subnet_parse(route->source).address));
    return netlink_exchange(netlink, message, NULL, NULL);
}

struct entry {
    const struct nlmsghdr *message;
    uint32_t age;
    int index;
};

static uint32_t time_left(uint32_t seconds, uint32_t age) {
    return seconds == UINT32_MAX ? seconds : seconds - MIN(seconds, age);
}

/* Each of these two begins the request, and takes out of `rest` what is not to be copied as it is.
 * To add what has expired, it returns NULL. */

static struct nlmsghdr *replay_address(struct netlink *netlink, struct entry entry, bool add,
                                       struct netlink_attributes *rest) {
    struct ifaddrmsg header = *(struct ifaddrmsg *)mnl.nlmsg_get_payload(entry.message);
    struct ifa_cacheinfo life = {.ifa_prefered = UINT32_MAX, .ifa_valid = UINT32_MAX};
    header.ifa_index = (uint32_t)entry.index;
    struct nlmsghdr *message =
        netlink_begin(netlink, add ? RTM_NEWADDR : RTM_DELADDR, add, &header, sizeof header);
    *rest = netlink_parse(entry.message, sizeof header);
    netlink_read(rest->at[IFA_CACHEINFO], &life, sizeof life);
    rest->at[IFA_CACHEINFO] = NULL;
    life.ifa_prefered = time_left(life.ifa_prefered, entry.age);
    life.ifa_valid = time_left(life.ifa_valid, entry.age);
    mnl.attr_put(message, IFA_CACHEINFO, sizeof life, &life);
    return add && !life.ifa_valid ? NULL : message;
}

static struct nlmsghdr *replay_route(struct netlink *netlink, struct entry entry, bool add,
                                     struct netlink_attributes *rest) {
    struct rtmsg header = *(struct rtmsg *)mnl.nlmsg_get_payload(entry.message);
    struct rta_cacheinfo life = {0};
    header.rtm_flags &= RTNH_F_ONLINK; /* the others are the kernel's reports */
    struct nlmsghdr *message =
        netlink_begin(netlink, add ? RTM_NEWROUTE : RTM_DELROUTE, false, &header, sizeof header);
    message->nlmsg_flags |= add ? NLM_F_CREATE | NLM_F_APPEND : 0;
    *rest = netlink_parse(entry.message, sizeof header);
    /* A next hop that is one of the kernel's objects may not also be spelt out. */
    if (rest->at[RTA_NH_ID])
        rest->at[RTA_GATEWAY] = rest->at[RTA_VIA] = NULL;
    else if (rest->at[RTA_OIF])
        mnl.attr_put_u32(message, RTA_OIF, (uint32_t)entry.index);
    netlink_read(rest->at[RTA_CACHEINFO], &life, sizeof life);
    rest->at[RTA_OIF] = rest->at[RTA_CACHEINFO] = NULL;
    if (!life.rta_expires)
        return message;
    uint32_t left =
        time_left((uint32_t)(MAX(life.rta_expires, 0) / sysconf(_SC_CLK_TCK)), entry.age);
    mnl.attr_put_u32(message, RTA_EXPIRES, left);
    return add && !left ? NULL : message;
}

bool netlink_replay(struct netlink *netlink, int index, const char *message, int64_t age,
                    bool add) {
    size_t size = 0;
    const struct nlmsghdr *listed = (const void *)base64_decode(message, &size);
    struct entry entry = {listed, (uint32_t)MIN(MAX(age, 0), INT32_MAX), index};
    struct netlink_attributes rest;
    if (!listed || size < NLMSG_SPACE(sizeof(struct rtmsg)) || size > NETLINK_BUFFER_SIZE / 2 ||
        listed->nlmsg_len != size) {
        errno = EBADMSG;
        return false;
    }
    struct nlmsghdr *request = listed->nlmsg_type == RTM_NEWADDR
                                   ? replay_address(netlink, entry, add, &rest)
                                   : replay_route(netlink, entry, add, &rest);
    if (!request) {
        errno = ETIME;
        return false;
    }
    for (size_t type = 0; type < COUNT_OF(rest.at); type++)
        if (rest.at[type])
            mnl.attr_put(request, (uint16_t)type, mnl.attr_get_payload_len(rest.at[type]),
                         mnl.attr_get_payload(rest.at[type]));
    return netlink_exchange(netlink, request, NULL, NULL);
}

/* Traffic control */

static struct nlmsghdr *begin_control(struct netlink *netlink, uint16_t type, const char *kind,
                                      struct tcmsg header) {
    struct nlmsghdr *message = netlink_begin(netlink, type, true, &header, sizeof header);
    mnl.attr_put_strz(message, TCA_KIND, kind);
    return message;
}

bool netlink_limit(struct netlink *netlink, int index, uint64_t rate) {
    uint64_t bytes = rate / 8;
    /* The bucket holds a whole segmentation-offload packet, and 4 ms for a timer that comes late.
     * The queue is deep enough that TCP is held back by it, and not by losses. */
    uint64_t burst = MAX(bytes / 250, 80 << 10);
    struct tc_tbf_qopt settings = {
        .rate = {.linklayer = TC_LINKLAYER_ETHERNET, .rate = (uint32_t)MIN(bytes, UINT32_MAX)},
        .limit = (uint32_t)MIN(MAX(bytes / 4, 16 << 20), 256 << 20)};
    struct nlmsghdr *message =
        begin_control(netlink, RTM_NEWQDISC, "tbf",
                      (struct tcmsg){.tcm_ifindex = index, .tcm_parent = TC_H_ROOT});
    struct nlattr *options = mnl.attr_nest_start(message, TCA_OPTIONS);
    mnl.attr_put(message, TCA_TBF_PARMS, sizeof settings, &settings);
    mnl.attr_put(message, TCA_TBF_RATE64, sizeof bytes, &bytes);
    mnl.attr_put_u32(message, TCA_TBF_BURST, (uint32_t)burst);
    mnl.attr_nest_end(message, options);
    return netlink_exchange(netlink, message, NULL, NULL);
}

static bool redirect(struct netlink *netlink, int index, uint32_t hook, int to) {
    struct tcmsg header = {.tcm_ifindex = index,
                           .tcm_parent = TC_H_MAKE(TC_H_CLSACT, hook),
                           .tcm_info = TC_H_MAKE(1U << 16, htons(ETH_P_ALL))};
    struct tc_u32_sel everything = {.flags = TC_U32_TERMINAL};
    struct tc_mirred target = {
        .action = TC_ACT_STOLEN, .eaction = TCA_EGRESS_REDIR, .ifindex = (uint32_t)to};
    struct nlmsghdr *message = begin_control(netlink, RTM_NEWTFILTER, "u32", header);
    struct nlattr *options = mnl.attr_nest_start(message, TCA_OPTIONS);
    mnl.attr_put(message, TCA_U32_SEL, sizeof everything, &everything);
    struct nlattr *actions = mnl.attr_nest_start(message, TCA_U32_ACT);
    struct nlattr *first = mnl.attr_nest_start(message, 1);
    mnl.attr_put_strz(message, TCA_ACT_KIND, "mirred");
    struct nlattr *settings = mnl.attr_nest_start(message, TCA_ACT_OPTIONS);
    mnl.attr_put(message, TCA_MIRRED_PARMS, sizeof target, &target);
    mnl.attr_nest_end(message, settings);
    mnl.attr_nest_end(message, first);
    mnl.attr_nest_end(message, actions);
    mnl.attr_nest_end(message, options);
    return netlink_exchange(netlink, message, NULL, NULL);
}

static bool add_hooks(struct netlink *netlink, int index) {
    struct tcmsg header = {
        .tcm_ifindex = index, .tcm_handle = TC_H_MAKE(TC_H_CLSACT, 0), .tcm_parent = TC_H_CLSACT};
    return netlink_exchange(netlink, begin_control(netlink, RTM_NEWQDISC, "clsact", header), NULL,
                            NULL);
}

/* Classic BPF needs no privilege beyond the namespace's, and more kernels have it than netem. */
bool netlink_lose(struct netlink *netlink, int index, double share) {
    const struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)(SKF_AD_OFF + SKF_AD_RANDOM)),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 1),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, (uint32_t)(share * (1U << 31)), 1, 0),
        BPF_STMT(BPF_RET | BPF_K, TC_ACT_SHOT), BPF_STMT(BPF_RET | BPF_K, (uint32_t)TC_ACT_UNSPEC)};
    struct tcmsg header = {.tcm_ifindex = index,
                           .tcm_handle = 1,
                           .tcm_parent = TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_INGRESS),
                           .tcm_info = TC_H_MAKE(1U << 16, htons(ETH_P_ALL))};
    if (!add_hooks(netlink, index) && errno != EEXIST)
        return false;
    struct nlmsghdr *message = begin_control(netlink, RTM_NEWTFILTER, "bpf", header);
    message->nlmsg_flags &= (uint16_t)~NLM_F_EXCL;
    struct nlattr *options = mnl.attr_nest_start(message, TCA_OPTIONS);
    mnl.attr_put(message, TCA_BPF_OPS_LEN, sizeof(uint16_t), &(uint16_t){COUNT_OF(program)});
    mnl.attr_put(message, TCA_BPF_OPS, sizeof program, program);
    mnl.attr_put_u32(message, TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT);
    mnl.attr_nest_end(message, options);
    return netlink_exchange(netlink, message, NULL, NULL);
}

bool netlink_divert(struct netlink *netlink, int index, int receiving, int sending) {
    return add_hooks(netlink, index) && redirect(netlink, index, TC_H_MIN_INGRESS, receiving) &&
           redirect(netlink, index, TC_H_MIN_EGRESS, sending);
}
