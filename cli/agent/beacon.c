/* Finds which halves hear which, with no addresses. Each half sends its name in three ways:
 *   as an Ethernet broadcast, which passes a switch and no firewall sees, but needs root;
 *   as LLDP, which a cable passes and a switch does not, and needs root too;
 *   as a UDP broadcast, in IPv4 and IPv6, which any user may send. */
#include "agent/node.h"

#include <arpa/inet.h>
#include <netinet/icmp6.h>
#include <netpacket/packet.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum { PROBE_TYPE = 0x88b5 /* IEEE's, for local experiments */, LLDP_TYPE = 0x88cc };
enum { END, CHASSIS, PORT, LIFETIME, PORT_TEXT, SYSTEM_NAME, CAPABILITIES = 7 }; /* LLDP's fields */
enum method { BY_BROADCAST, BY_LLDP, BY_UDP4, BY_UDP6, METHODS };
enum { HALVES_MAX = 16, FRAME_MAX = 1500 };

static const uint8_t nearest_bridge[6] = {0x01, 0x80, 0xc2, 0, 0, 0x0e};
static const struct in6_addr all_nodes = {.s6_addr = {0xff, 0x02, [15] = 1}};

static struct listener {
    int index, sockets[METHODS];
    struct beacon_half heard;
} listeners[HALVES_MAX];
static uint32_t listener_count;
static const char *prefix; /* of this run's names */
static uint16_t udp_port;

static socklen_t address_for(const struct listener *listener, enum method method, bool sending,
                             struct sockaddr_storage *address) {
    struct sockaddr_in four = {AF_INET, htons(udp_port), {sending ? INADDR_BROADCAST : 0}, {0}};
    struct sockaddr_in6 six = {AF_INET6, htons(udp_port), 0, sending ? all_nodes : in6addr_any,
                               (uint32_t)listener->index};
    struct sockaddr_ll link = {.sll_family = AF_PACKET,
                               .sll_protocol = htons(method == BY_LLDP ? LLDP_TYPE : PROBE_TYPE),
                               .sll_ifindex = listener->index,
                               .sll_halen = 6,
                               .sll_addr = {255, 255, 255, 255, 255, 255}};
    if (method == BY_LLDP)
        memcpy(link.sll_addr, nearest_bridge, sizeof nearest_bridge);
    if (method == BY_UDP4)
        return memcpy(address, &four, sizeof four), sizeof four;
    if (method == BY_UDP6)
        return memcpy(address, &six, sizeof six), sizeof six;
    return memcpy(address, &link, sizeof link), sizeof link;
}

static int open_socket(const struct listener *listener, enum method method) {
    static const int yes = 1;
    static const int no = 0;
    struct sockaddr_storage address;
    struct packet_mreq group = {listener->index, PACKET_MR_MULTICAST, sizeof nearest_bridge, {0}};
    socklen_t size = address_for(listener, method, false, &address);
    int fd = socket(address.ss_family, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    /* Each of these fails harmlessly on the kinds of socket that it is not for. */
    memcpy(group.mr_address, nearest_bridge, sizeof nearest_bridge);
    (void)setsockopt(fd, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &group, sizeof group);
    (void)setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &yes, sizeof yes);
    (void)setsockopt(fd, IPPROTO_IPV6, IPV6_MULTICAST_LOOP, &no, sizeof no);
    (void)setsockopt(fd, SOL_SOCKET, SO_BROADCAST, &yes, sizeof yes);
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (setsockopt(fd, SOL_SOCKET, SO_BINDTOIFINDEX, &listener->index, sizeof listener->index) ==
            0 &&
        bind(fd, (struct sockaddr *)&address, size) == 0)
        return fd;
    close(fd);
    return -1;
}

/* Real ports take seconds to train, and one with no cable never does. */
static bool raise_halves(void) {
    struct inventory_devices devices = node_inventory_devices();
    struct texts raised = {0};
    int64_t patience = SECOND;
    ARRAY_EACH (device, devices) {
        if (!device->is_half || device->up || !node_device_raise(device))
            continue;
        *ARRAY_ADD(raised) = device->name;
        patience = device->max_link_width ? 15 * SECOND : patience;
    }
    int64_t end = base_now() + patience;
    for (bool waiting = raised.count; waiting && base_now() < end;) {
        base_sleep(50 * MILLISECOND);
        waiting = false;
        ARRAY_EACH (link, node_links())
            waiting |= !link->carrier && ARRAY_FIND(raised, link->name);
    }
    return raised.count;
}

const char *node_listen(const struct listen_request *request, struct nothing *reply) {
    (void)reply;
    if (request->raise)
        raise_halves();
    prefix = cli_format("braid %.32s ", request->token);
    udp_port = (uint16_t)request->port;
    listener_count = 0;
    ARRAY_EACH (device, node_inventory_devices()) {
        if (!device->is_half || !device->up || listener_count == HALVES_MAX)
            continue;
        struct listener *listener = &listeners[listener_count++];
        *listener = (struct listener){.index = (int)device->index, .heard.name = device->name};
        for (enum method method = 0; method < METHODS; method++)
            listener->sockets[method] = open_socket(listener, method);
    }
    return NULL;
}

static uint8_t *put_field(uint8_t *at, int type, const void *value, size_t size) {
    *at++ = (uint8_t)(type << 1);
    *at++ = (uint8_t)size;
    return mempcpy(at, value, size);
}

static void send_name(const struct listener *listener, int node) {
    enum { BY_NAME = 5, LOCALLY_ASSIGNED = 7 };
    uint8_t frame[FRAME_MAX];
    char host[64] = "";
    (void)gethostname(host, sizeof host - 1);
    const char *name = cli_format("%s%d %s", prefix, node, listener->heard.name);
    const char *chassis = cli_format("%cbraid %s", LOCALLY_ASSIGNED, host);
    const char *port = cli_format("%c%s", BY_NAME, listener->heard.name);
    uint8_t *at = put_field(frame, CHASSIS, chassis, strlen(chassis));
    at = put_field(at, PORT, port, strlen(port));
    at = put_field(at, LIFETIME, (uint8_t[]){0, 5}, 2); /* seconds, so that a switch soon forgets */
    at = put_field(at, PORT_TEXT, name, strlen(name));
    at = put_field(at, END, "", 0);
    for (enum method method = 0; method < METHODS; method++) {
        struct sockaddr_storage address;
        socklen_t size = address_for(listener, method, true, &address);
        if (listener->sockets[method] >= 0)
            (void)sendto(listener->sockets[method], frame, (size_t)(at - frame), 0,
                         (struct sockaddr *)&address, size);
    }
}

static void take_frame(struct listener *listener, enum method method, const uint8_t *frame,
                       size_t size, const uint8_t *mac) {
    enum { BRIDGE_OR_ROUTER = 0x14 };
    const char *texts[SYSTEM_NAME + 1] = {"", "", "", "", "", ""};
    bool is_switch = false;
    for (size_t at = 0, length; at + 2 <= size && frame[at] >> 1 != END; at += 2 + length) {
        int type = frame[at] >> 1;
        length = (size_t)(frame[at] & 1) << 8 | frame[at + 1];
        if (at + 2 + length > size)
            return;
        if (type <= SYSTEM_NAME)
            texts[type] = cli_format("%.*s", (int)length, (const char *)frame + at + 2);
        is_switch |= type == CAPABILITIES && length == 4 && frame[at + 5] & BRIDGE_OR_ROUTER;
    }
    if (cli_starts_with(texts[PORT_TEXT], prefix)) {
        ARRAY_PUT(listener->heard.peers, texts[PORT_TEXT] + strlen(prefix))->by_lldp |=
            method == BY_LLDP;
    } else if (method == BY_LLDP && is_switch && !cli_starts_with(texts[PORT_TEXT], "braid ")) {
        /* Subtype 3 is a hardware address, which is no text. */
        const char *port =
            texts[PORT][0] && texts[PORT][0] != 3 ? texts[PORT] + 1 : texts[PORT_TEXT];
        const char *sender = netlink_mac_text(mac);
        *ARRAY_PUT(listener->heard.switches, sender) =
            (struct beacon_switch){sender, cli_printable(texts[SYSTEM_NAME]), cli_printable(port)};
    }
}

static void collect(void) {
    enum { FRAMES_MAX = 4096 };
    uint8_t frame[FRAME_MAX];
    for (struct listener *listener = listeners; listener < listeners + listener_count; listener++) {
        for (enum method method = 0; method < METHODS; method++) {
            for (int count = 0; count < FRAMES_MAX && listener->sockets[method] >= 0; count++) {
                struct sockaddr_ll from = {0};
                ssize_t size = recvfrom(listener->sockets[method], frame, sizeof frame, 0,
                                        (struct sockaddr *)&from, &(socklen_t){sizeof from});
                if (size < 0)
                    break;
                take_frame(listener, method, frame, (size_t)size, from.sll_addr);
            }
        }
    }
}

const char *node_announce(const struct announce_request *request, struct nothing *reply) {
    (void)reply;
    int64_t gap = 25 * MILLISECOND;
    int64_t end = base_now() + request->milliseconds * MILLISECOND;
    do {
        for (uint32_t i = 0; i < listener_count; i++)
            send_name(&listeners[i], (int)request->node);
        base_sleep(gap);
        gap = MIN(2 * gap, SECOND / 2);
        collect();
    } while (base_now() < end);
    return NULL;
}

const char *node_heard(const struct nothing *request, struct beacon_report *reply) {
    (void)request;
    reply->raw = true;
    collect();
    for (struct listener *listener = listeners; listener < listeners + listener_count; listener++) {
        *ARRAY_ADD(reply->halves) = listener->heard;
        reply->raw &= listener->sockets[BY_LLDP] >= 0;
        for (enum method method = 0; method < METHODS; method++)
            if (listener->sockets[method] >= 0)
                close(listener->sockets[method]);
    }
    listener_count = 0;
    return NULL;
}

/* The link-local addresses that answer a ping to all nodes. */
static void ping_all_nodes(const struct inventory_device *device, struct pairs *found) {
    struct sockaddr_in6 to = {
        .sin6_family = AF_INET6, .sin6_addr = all_nodes, .sin6_scope_id = (uint32_t)device->index};
    struct icmp6_hdr echo = {.icmp6_type = ICMP6_ECHO_REQUEST};
    int fd = socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, IPPROTO_ICMPV6);
    fd = fd >= 0 ? fd : socket(AF_INET6, SOCK_RAW | SOCK_CLOEXEC, IPPROTO_ICMPV6);
    if (fd < 0)
        return;
    for (int round = 0; round < 2; round++) {
        (void)sendto(fd, &echo, sizeof echo, 0, (struct sockaddr *)&to, sizeof to);
        for (int64_t end = base_now() + 100 * MILLISECOND; base_now() < end;) {
            struct sockaddr_in6 from = {0};
            struct icmp6_hdr answer;
            char text[INET6_ADDRSTRLEN];
            if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, 20) <= 0 ||
                recvfrom(fd, &answer, sizeof answer, 0, (struct sockaddr *)&from,
                         &(socklen_t){sizeof from}) <= 0 ||
                answer.icmp6_type != ICMP6_ECHO_REPLY || from.sin6_scope_id != to.sin6_scope_id)
                continue;
            inet_ntop(AF_INET6, &from.sin6_addr, text, sizeof text);
            ARRAY_PUT(*found, cli_format("%s", text))->value = device->name;
        }
    }
    close(fd);
}

const char *node_neighbours(const struct neighbour_request *request,
                            struct neighbour_report *reply) {
    if (request->raise && raise_halves())
        base_sleep(2 * SECOND); /* until the link-local addresses can be used */
    ARRAY_EACH (device, node_inventory_devices())
        if (device->is_half && device->carrier)
            ping_all_nodes(device, &reply->found);
    return NULL;
}
