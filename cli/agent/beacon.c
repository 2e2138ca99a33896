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
enum way { BY_BROADCAST, BY_LLDP, BY_UDP4, BY_UDP6, WAYS };
enum { HALVES_MAX = 16, FRAME_MAX = 1500 };

static const uint8_t nearest_bridge[6] = {0x01, 0x80, 0xc2, 0, 0, 0x0e};
static const struct in6_addr all_nodes = {.s6_addr = {0xff, 0x02, [15] = 1}};

static struct ear {
    const char *name;
    int index, sockets[WAYS];
    json_t *heard; /* {names: {NAME: whether by LLDP}, strangers: {MAC: {name, port, switch}}} */
} ears[HALVES_MAX];
static uint32_t ear_count;
static const char *prefix; /* of this run's names */
static uint16_t udp_port;

static socklen_t address_for(const struct ear *ear, enum way way, bool sending,
                             struct sockaddr_storage *address) {
    struct sockaddr_in four = {AF_INET, htons(udp_port), {sending ? INADDR_BROADCAST : 0}, {0}};
    struct sockaddr_in6 six = {AF_INET6, htons(udp_port), 0, sending ? all_nodes : in6addr_any,
                               (uint32_t)ear->index};
    struct sockaddr_ll link = {.sll_family = AF_PACKET,
                               .sll_protocol = htons(way == BY_LLDP ? LLDP_TYPE : PROBE_TYPE),
                               .sll_ifindex = ear->index,
                               .sll_halen = 6,
                               .sll_addr = {255, 255, 255, 255, 255, 255}};
    if (way == BY_LLDP)
        memcpy(link.sll_addr, nearest_bridge, sizeof nearest_bridge);
    if (way == BY_UDP4)
        return memcpy(address, &four, sizeof four), sizeof four;
    if (way == BY_UDP6)
        return memcpy(address, &six, sizeof six), sizeof six;
    return memcpy(address, &link, sizeof link), sizeof link;
}

static int open_socket(const struct ear *ear, enum way way) {
    static const int yes = 1;
    static const int no = 0;
    struct sockaddr_storage address;
    struct packet_mreq group = {ear->index, PACKET_MR_MULTICAST, sizeof nearest_bridge, {0}};
    socklen_t size = address_for(ear, way, false, &address);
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
    if (setsockopt(fd, SOL_SOCKET, SO_BINDTOIFINDEX, &ear->index, sizeof ear->index) == 0 &&
        bind(fd, (struct sockaddr *)&address, size) == 0)
        return fd;
    close(fd);
    return -1;
}

/* Real ports take seconds to train, and one with no cable never does. */
static bool raise_halves(void) {
    json_t *waiting = cli_json_keep(json_object());
    int64_t patience = SECOND;
    JSON_EACH (device, node_survey_devices()) {
        if (!json_object_get(device, "port") || cli_flag_at(device, "up") ||
            !node_device_raise(device))
            continue;
        json_object_set(waiting, cli_text_at(device, "name"), json_true());
        patience = cli_number_at(device, "max_link_width") ? 15 * SECOND : patience;
    }
    bool any = json_object_size(waiting);
    for (int64_t end = base_now() + patience; json_object_size(waiting) && base_now() < end;) {
        base_sleep(50 * MILLISECOND);
        JSON_EACH (device, node_devices())
            if (cli_flag_at(device, "carrier"))
                json_object_del(waiting, cli_text_at(device, "name"));
    }
    return any;
}

/* {token, port, raise} */
const char *node_listen(const json_t *request, json_t *reply) {
    if (cli_flag_at(request, "raise"))
        raise_halves();
    prefix = cli_format("braid %.32s ", cli_text_at(request, "token"));
    udp_port = (uint16_t)cli_number_at(request, "port");
    ear_count = 0;
    JSON_EACH (device, node_survey_devices()) {
        if (!json_object_get(device, "port") || !cli_flag_at(device, "up") ||
            ear_count == HALVES_MAX)
            continue;
        struct ear *ear = &ears[ear_count++];
        *ear = (struct ear){.name = cli_text_at(device, "name"),
                            .index = (int)cli_number_at(device, "index"),
                            .heard = cli_json_keep(json_pack("{s{} s{}}", "names", "strangers"))};
        for (enum way way = 0; way < WAYS; way++)
            ear->sockets[way] = open_socket(ear, way);
        json_object_set(reply, "raw", json_boolean(ear->sockets[BY_LLDP] >= 0));
    }
    return NULL;
}

static uint8_t *put_field(uint8_t *at, int type, const void *value, size_t size) {
    *at++ = (uint8_t)(type << 1);
    *at++ = (uint8_t)size;
    return mempcpy(at, value, size);
}

static void send_name(const struct ear *ear, int64_t node) {
    enum { BY_NAME = 5, LOCALLY_ASSIGNED = 7 };
    uint8_t frame[FRAME_MAX];
    char host[64] = "";
    (void)gethostname(host, sizeof host - 1);
    const char *name = cli_format("%s%jd %s", prefix, (intmax_t)node, ear->name);
    const char *chassis = cli_format("%cbraid %s", LOCALLY_ASSIGNED, host);
    const char *port = cli_format("%c%s", BY_NAME, ear->name);
    uint8_t *at = put_field(frame, CHASSIS, chassis, strlen(chassis));
    at = put_field(at, PORT, port, strlen(port));
    at = put_field(at, LIFETIME, (uint8_t[]){0, 5}, 2); /* seconds, so that a switch soon forgets */
    at = put_field(at, PORT_TEXT, name, strlen(name));
    at = put_field(at, END, "", 0);
    for (enum way way = 0; way < WAYS; way++) {
        struct sockaddr_storage address;
        socklen_t size = address_for(ear, way, true, &address);
        if (ear->sockets[way] >= 0)
            (void)sendto(ear->sockets[way], frame, (size_t)(at - frame), 0,
                         (struct sockaddr *)&address, size);
    }
}

static void take_frame(struct ear *ear, enum way way, const uint8_t *frame, size_t size,
                       const uint8_t *mac) {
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
    json_t *names = json_object_get(ear->heard, "names");
    if (cli_starts_with(texts[PORT_TEXT], prefix)) {
        const char *name = texts[PORT_TEXT] + strlen(prefix);
        json_object_set(names, name, json_boolean(way == BY_LLDP || cli_flag_at(names, name)));
    } else if (way == BY_LLDP && !cli_starts_with(texts[PORT_TEXT], "braid ")) {
        /* Subtype 3 is a hardware address, which is no text. */
        const char *port =
            texts[PORT][0] && texts[PORT][0] != 3 ? texts[PORT] + 1 : texts[PORT_TEXT];
        json_object_set_new(json_object_get(ear->heard, "strangers"),
                            cli_format("%02x:%02x:%02x:%02x:%02x:%02x", mac[0], mac[1], mac[2],
                                       mac[3], mac[4], mac[5]),
                            json_pack("{so so sb}", "name",
                                      cli_json_text(cli_printable(texts[SYSTEM_NAME])), "port",
                                      cli_json_text(cli_printable(port)), "switch", is_switch));
    }
}

static void collect(void) {
    enum { FRAMES_MAX = 4096 };
    uint8_t frame[FRAME_MAX];
    for (struct ear *ear = ears; ear < ears + ear_count; ear++) {
        for (enum way way = 0; way < WAYS; way++) {
            for (int count = 0; count < FRAMES_MAX && ear->sockets[way] >= 0; count++) {
                struct sockaddr_ll from = {0};
                ssize_t size = recvfrom(ear->sockets[way], frame, sizeof frame, 0,
                                        (struct sockaddr *)&from, &(socklen_t){sizeof from});
                if (size < 0)
                    break;
                take_frame(ear, way, frame, (size_t)size, from.sll_addr);
            }
        }
    }
}

/* {node, milliseconds} */
const char *node_announce(const json_t *request, json_t *reply) {
    int64_t gap = 25 * MILLISECOND;
    int64_t end = base_now() + cli_number_at(request, "milliseconds") * MILLISECOND;
    (void)reply;
    do {
        for (uint32_t i = 0; i < ear_count; i++)
            send_name(&ears[i], cli_number_at(request, "node"));
        base_sleep(gap);
        gap = MIN(2 * gap, SECOND / 2);
        collect();
    } while (base_now() < end);
    return NULL;
}

const char *node_heard(const json_t *request, json_t *reply) {
    json_t *halves = json_object();
    (void)request;
    collect();
    for (struct ear *ear = ears; ear < ears + ear_count; ear++) {
        json_object_set(halves, ear->name, ear->heard);
        for (enum way way = 0; way < WAYS; way++)
            if (ear->sockets[way] >= 0)
                close(ear->sockets[way]);
    }
    ear_count = 0;
    json_object_set_new(reply, "halves", halves);
    return NULL;
}

/* The link-local addresses that answer a ping to all nodes. */
static void ping_all_nodes(const json_t *device, json_t *found) {
    struct sockaddr_in6 to = {.sin6_family = AF_INET6,
                              .sin6_addr = all_nodes,
                              .sin6_scope_id = (uint32_t)cli_number_at(device, "index")};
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
            if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, 20) > 0 &&
                recvfrom(fd, &answer, sizeof answer, 0, (struct sockaddr *)&from,
                         &(socklen_t){sizeof from}) > 0 &&
                answer.icmp6_type == ICMP6_ECHO_REPLY && from.sin6_scope_id == to.sin6_scope_id)
                cli_set_text(found, inet_ntop(AF_INET6, &from.sin6_addr, text, sizeof text),
                             cli_text_at(device, "name"));
        }
    }
    close(fd);
}

/* {raise}; gives {found: {ADDRESS: the device that reaches it}}. */
const char *node_neighbours(const json_t *request, json_t *reply) {
    json_t *found = json_object();
    if (cli_flag_at(request, "raise") && raise_halves())
        base_sleep(2 * SECOND); /* until the link-local addresses can be used */
    JSON_EACH (device, node_survey_devices())
        if (json_object_get(device, "port") && cli_flag_at(device, "carrier"))
            ping_all_nodes(device, found);
    json_object_set_new(reply, "found", found);
    return NULL;
}
