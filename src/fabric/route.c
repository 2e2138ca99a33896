/* Where the kernel would send a packet. It is asked, since rules may choose a table by the source.
 */
#include "fabric/fabric.h"

#include <linux/rtnetlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct route_message {
    struct nlmsghdr header;
    struct rtmsg route;
    uint8_t attributes[512];
};

static void put_attribute(struct route_message *message, uint16_t type, const void *value,
                          size_t size) {
    struct rtattr *attribute = (struct rtattr *)((uint8_t *)message + message->header.nlmsg_len);
    *attribute = (struct rtattr){(uint16_t)RTA_LENGTH(size), type};
    memcpy(RTA_DATA(attribute), value, size);
    message->header.nlmsg_len += (uint32_t)RTA_SPACE(size);
}

/* The answer takes the place of the request. Returns the length of its attributes, or 0. */
static size_t ask(struct route_message *message) {
    int fd = BASE_OPEN(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
    if (fd < 0)
        return 0;
    ssize_t got = send(fd, message, message->header.nlmsg_len, 0);
    if (got > 0)
        got = recv(fd, message, sizeof *message, MSG_DONTWAIT);
    close(fd);
    got -= (ssize_t)offsetof(struct route_message, attributes);
    return got > 0 && message->header.nlmsg_type == RTM_NEWROUTE ? (size_t)got : 0;
}

struct route {
    uint32_t device; /* its index; 0 if there is no route */
    bool has_router;
    struct fabric_address router;
};

/* `tie` is the device that the socket is tied to; or NULL. */
static struct route find_route(const struct fabric_nic *tie, const struct fabric_address *from,
                               const struct fabric_address *to) {
    bool v4 = fabric_address_is_v4(to);
    size_t size = v4 ? 4 : sizeof to->bytes;
    size_t start = sizeof to->bytes - size;
    struct route_message message = {
        .header = {.nlmsg_len = offsetof(struct route_message, attributes),
                   .nlmsg_type = RTM_GETROUTE,
                   .nlmsg_flags = NLM_F_REQUEST},
        .route = {.rtm_family = v4 ? AF_INET : AF_INET6,
                  .rtm_dst_len = (uint8_t)(8 * size),
                  .rtm_src_len = (uint8_t)(8 * size)}};
    put_attribute(&message, RTA_DST, to->bytes + start, size);
    put_attribute(&message, RTA_SRC, from->bytes + start, size);
    if (tie)
        put_attribute(&message, RTA_OIF, &tie->index, sizeof tie->index);
    size_t length = ask(&message);

    struct route route = {.router = *to};
    for (size_t offset = 0; offset + sizeof(struct rtattr) <= length;) {
        struct rtattr *at = (struct rtattr *)(message.attributes + offset);
        if (at->rta_len < sizeof *at || offset + at->rta_len > length)
            break;
        offset += RTA_ALIGN(at->rta_len);
        if (at->rta_type == RTA_GATEWAY && RTA_PAYLOAD(at) == size) {
            memcpy(route.router.bytes + start, RTA_DATA(at), size);
            route.has_router = true;
        } else if (at->rta_type == RTA_OIF && RTA_PAYLOAD(at) == sizeof route.device) {
            memcpy(&route.device, RTA_DATA(at), sizeof route.device);
        }
    }
    return route;
}

bool fabric_find_router(const struct fabric_nic *nic, const struct fabric_address *from,
                        const struct fabric_address *to, struct fabric_address *router) {
    struct route route = find_route(nic, from, to);
    *router = route.router;
    return route.has_router && route.device == nic->index;
}

bool fabric_routes_by(const struct fabric_nic *nic, const struct fabric_address *from,
                      const struct fabric_address *to) {
    struct route route = find_route(NULL, from, to);
    return route.has_router && route.device == nic->index;
}

static bool find_on_link_route(const struct fabric_nic *nic, uint32_t to) {
    enum { DEVICE, DESTINATION, ROUTER, MASK = 7 };
    char line[256];
    bool found = false;
    FILE *routes = fopen("/proc/thread-self/net/route", "re");
    if (!routes)
        return false;
    while (!found && fgets(line, sizeof line, routes)) {
        const char *fields[MASK + 1];
        char *rest = line;
        for (size_t i = 0; i < COUNT_OF(fields); i++)
            fields[i] = strsep(&rest, "\t");
        found = fields[MASK] && strcmp(fields[ROUTER], "00000000") == 0 &&
                strcmp(fields[DEVICE], nic->name) != 0 &&
                (to & strtoul(fields[MASK], NULL, 16)) == strtoul(fields[DESTINATION], NULL, 16);
    }
    (void)fclose(routes);
    return found;
}

bool fabric_may_route_elsewhere(const struct fabric_nic *nic, const struct fabric_address *from,
                                const struct fabric_address *to) {
    uint32_t word;
    struct route route = find_route(NULL, from, to);
    memcpy(&word, to->bytes + sizeof to->bytes - sizeof word, sizeof word);
    return (route.device && route.device != nic->index) ||
           BASE_MAY_OPEN(find_on_link_route(nic, word));
}
