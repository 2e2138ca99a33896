/* From a peer's GID to a MAC, as the kernel does it in the move to RTR. */
#include "nic.h"

#include <linux/neighbour.h>
#include <linux/rtnetlink.h>
#include <netinet/in.h>
#include <time.h>

#define PATIENCE CX_SECOND

enum { USABLE = NUD_PERMANENT | NUD_NOARP | NUD_REACHABLE | NUD_PROBE | NUD_STALE | NUD_DELAY };

struct message {
    struct nlmsghdr header;
    union {
        struct rtmsg route;
        struct ndmsg neighbour;
        struct nlmsgerr outcome;
        uint8_t bytes[1024];
    };
};

_Static_assert(sizeof(struct rtmsg) == sizeof(struct ndmsg), "attributes start at one offset");
#define BARE_LENGTH NLMSG_LENGTH(sizeof(struct rtmsg))

struct query {
    int socket, netdev;
    uint8_t family, size;
    uint8_t address[sizeof(struct in6_addr)]; /* of the peer, and then of the next hop */
};

static struct rtattr *attribute_at(struct message *message, size_t offset) {
    return (struct rtattr *)((uint8_t *)message + offset);
}

static void put(struct message *message, uint16_t type, const void *value, uint16_t size) {
    struct rtattr *attribute = attribute_at(message, message->header.nlmsg_len);
    *attribute = (struct rtattr){(uint16_t)RTA_LENGTH(size), type};
    memcpy(RTA_DATA(attribute), value, size);
    message->header.nlmsg_len += (uint32_t)RTA_SPACE(size);
}

static bool get(struct message *message, uint16_t type, void *value, size_t size) {
    for (size_t at = BARE_LENGTH; at + RTA_SPACE(size) <= message->header.nlmsg_len;) {
        struct rtattr *attribute = attribute_at(message, at);
        if (attribute->rta_type == type && attribute->rta_len == RTA_LENGTH(size)) {
            memcpy(value, RTA_DATA(attribute), size);
            return true;
        }
        at += RTA_ALIGN(MAX(attribute->rta_len, 1U));
    }
    return false;
}

/* The answer takes the place of the request. Returns an errno value. */
static int ask(const struct query *query, struct message *message) {
    message->header.nlmsg_flags |= NLM_F_REQUEST;
    if (send(query->socket, message, message->header.nlmsg_len, 0) < 0 ||
        recv(query->socket, message, sizeof *message, 0) < 0)
        return errno;
    message->header.nlmsg_len = MIN(message->header.nlmsg_len, (uint32_t)sizeof *message);
    return message->header.nlmsg_type == NLMSG_ERROR ? -message->outcome.error : 0;
}

static int find_next_hop(struct query *query, bool *by_router) {
    struct message message = {
        .header = {.nlmsg_len = BARE_LENGTH, .nlmsg_type = RTM_GETROUTE},
        .route = {.rtm_family = query->family, .rtm_dst_len = (uint8_t)(8 * query->size)}};
    put(&message, RTA_DST, query->address, query->size);
    put(&message, RTA_OIF, &query->netdev, sizeof query->netdev);
    int error = ask(query, &message);
    *by_router = !error && get(&message, RTA_GATEWAY, query->address, query->size);
    return error;
}

static struct message about_neighbour(const struct query *query, uint16_t type) {
    struct message message = {
        .header = {.nlmsg_len = BARE_LENGTH, .nlmsg_type = type},
        .neighbour = {.ndm_family = query->family, .ndm_ifindex = query->netdev}};
    put(&message, NDA_DST, query->address, query->size);
    return message;
}

static bool look_up(const struct query *query, uint8_t mac[ETH_ALEN]) {
    struct message message = about_neighbour(query, RTM_GETNEIGH);
    return ask(query, &message) == 0 && message.neighbour.ndm_state & USABLE &&
           get(&message, NDA_LLADDR, mac, ETH_ALEN);
}

/* NTF_USE has the kernel ask for the address, as if it had a packet for it. */
static int find_neighbour(const struct query *query, uint8_t mac[ETH_ALEN]) {
    if (look_up(query, mac))
        return 0;
    struct message message = about_neighbour(query, RTM_NEWNEIGH);
    message.header.nlmsg_flags = NLM_F_CREATE | NLM_F_ACK;
    message.neighbour.ndm_flags = NTF_USE;
    int error = ask(query, &message);
    int64_t deadline = cx_now() + PATIENCE;
    while (!error && !look_up(query, mac)) {
        error = cx_now() > deadline ? ETIMEDOUT : 0;
        nanosleep(&(struct timespec){.tv_nsec = CX_MILLISECOND}, NULL);
    }
    return error;
}

static int ask_kernel(int netdev, struct cx_route *route) {
    const union ibv_gid *gid = &route->gid;
    struct query query = {.socket = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE),
                          .netdev = netdev,
                          .family = cx_is_ipv4(gid) ? AF_INET : AF_INET6,
                          .size = cx_is_ipv4(gid) ? sizeof(struct in_addr) : sizeof *gid};
    if (query.socket < 0)
        return errno;
    memcpy(query.address, gid->raw + sizeof *gid - query.size, query.size);
    int error = find_next_hop(&query, &route->by_router);
    if (!error)
        error = find_neighbour(&query, route->mac);
    close(query.socket);
    return error;
}

int cx_resolve(const struct cx_device *device, const struct cx_gid *source,
               struct cx_route *route) {
    static const uint8_t link_local[8] = {0xfe, 0x80};
    const union ibv_gid *gid = &route->gid;
    const uint8_t *raw = gid->raw;
    if (source->version == 1 && memcmp(raw, link_local, sizeof link_local) == 0) {
        const uint8_t within[] = {raw[8] ^ 2, raw[9], raw[10], raw[13], raw[14], raw[15]};
        memcpy(route->mac, within, ETH_ALEN);
        return 0;
    }
    if (cx_is_ipv4(&source->value) != cx_is_ipv4(gid))
        return EINVAL;
    /* Nobody is asked for an address of the node's own. */
    for (uint32_t i = 0; i < CX_HALVES; i++) {
        const struct cx_half *half =
            &cx_lab->nodes[device->node].halves[(device->number + i) % CX_HALVES];
        if (cx_has_gid(half, gid, source->version)) {
            memcpy(route->mac, half->mac, ETH_ALEN);
            return 0;
        }
    }
    return ask_kernel(device->half->netdev, route);
}
