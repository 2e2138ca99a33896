/* The ping and ARP probes. The UDP echo service answers only packets that carry this run's token,
 * and ends with the process. */
#include "agent/node.h"

#include <errno.h>
#include <net/if.h>
#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PACKET_MAX = 1 << 16, ROUND_TRIPS = 15 };

static char token[NODE_TOKEN + 1];
static int service;

/* The answer leaves from the address, and by the device, that the packet came to. */
static void echo_packet(void) {
    static uint8_t packet[PACKET_MAX];
    _Alignas(struct cmsghdr) uint8_t arrival[128];
    struct sockaddr_storage from;
    struct iovec data = {packet, sizeof packet};
    struct msghdr message = {&from, sizeof from, &data, 1, arrival, sizeof arrival, 0};
    ssize_t size = recvmsg(service, &message, 0);
    data.iov_len = (size_t)size;
    if (size >= ICMP_MINLEN + NODE_TOKEN && !sodium_memcmp(packet + ICMP_MINLEN, token, NODE_TOKEN))
        (void)sendmsg(service, &message, 0);
}

static void *serve(void *unused) {
    while (poll(&(struct pollfd){service, POLLIN, 0}, 1, -1) >= 0 || errno == EINTR)
        echo_packet();
    return unused;
}

/* On any address, and within BRAID_PORTS as a job's would be. Returns the port, or 0. */
static uint16_t open_port(int type, int *fd) {
    char *end = getenv("BRAID_PORTS");
    long port = end ? strtol(end, &end, 10) : 0;
    long last = end && *end == '-' ? strtol(end + 1, NULL, 10) : port;
    /* Both families have the port in the same place, and zeros for any address. */
    struct sockaddr_in6 address = {.sin6_family = AF_INET6};
    type |= SOCK_CLOEXEC | SOCK_NONBLOCK;
    if ((*fd = socket(AF_INET6, type, 0)) < 0)
        *fd = socket(address.sin6_family = AF_INET, type, 0);
    (void)setsockopt(*fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    (void)setsockopt(*fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, &(int){1}, sizeof(int));
    for (; *fd >= 0 && port <= MIN(last, UINT16_MAX); port++) {
        address.sin6_port = htons((uint16_t)port);
        if (bind(*fd, (struct sockaddr *)&address, sizeof address) == 0 &&
            getsockname(*fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0)
            return ntohs(address.sin6_port);
    }
    return 0;
}

const char *node_serve(const struct serve_request *request, struct probe_ports *reply) {
    pthread_t thread;
    base_format(token, sizeof token, "%s", request->token);
    reply->udp = open_port(SOCK_DGRAM, &service);
    if (!reply->udp)
        return cli_format("cannot listen on a port: %m");
    NODE_TRY(node_tcp_listen(token, &reply->tcp));
    return node_cause(base_thread_start("braid-echo", serve, NULL, &thread));
}

/* Both ICMP and UDP are tried, since a firewall may drop either, and ICMP may need root. Packets
 * leave by the target's device, but the sockets are not tied to it: ARP may lead the answer to its
 * twin, and that is no silence. */
struct pinger {
    const struct probe_target *target;
    uint16_t number; /* which tells its answers from another's */
    int sockets[2];
    bool six;
    uint32_t kept_header;            /* what a raw socket leaves before an answer */
    uint32_t headers, full, largest; /* sizes are those of the whole IP packet */
};
enum { NUMBER_AT = 6 }; /* ICMP's sequence number */

static void send_by_device(const struct pinger *pinger, bool udp, struct iovec data) {
    const struct probe_target *target = pinger->target;
    _Alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof(struct in_pktinfo))] = {0};
    struct sockaddr_storage to;
    socklen_t size = node_place(target->to, target->device, udp ? target->udp : 0, &to);
    struct msghdr message = {
        .msg_name = &to, .msg_namelen = size, .msg_iov = &data, .msg_iovlen = 1};
    if (target->device && !pinger->six) { /* a link-local address names its device */
        struct in_pktinfo way = {.ipi_ifindex = (int)if_nametoindex(target->device)};
        struct cmsghdr header = {CMSG_LEN(sizeof way), IPPROTO_IP, IP_PKTINFO};
        if (!way.ipi_ifindex)
            return;
        memcpy(control, &header, sizeof header);
        memcpy(control + CMSG_LEN(0), &way, sizeof way);
        message.msg_control = control;
        message.msg_controllen = sizeof control;
    }
    if (size)
        (void)sendmsg(pinger->sockets[udp], &message, 0);
}

static void send_ping(const struct pinger *pinger, uint32_t size) {
    static uint8_t packet[PACKET_MAX];
    uint32_t sum = 0;
    memset(packet, 0, ICMP_MINLEN);
    packet[0] = pinger->six ? ICMP6_ECHO_REQUEST : ICMP_ECHO;
    memcpy(packet + NUMBER_AT, &pinger->number, sizeof pinger->number);
    memcpy(packet + ICMP_MINLEN, token, NODE_TOKEN);
    for (size_t i = 0; i < ICMP_MINLEN + NODE_TOKEN; i += 2) /* the rest is zeros */
        sum += (uint32_t)packet[i] << 8 | packet[i + 1];
    sum = (sum & 0xffff) + (sum >> 16);
    sum = ~(sum + (sum >> 16));
    packet[2] = (uint8_t)(sum >> 8);
    packet[3] = (uint8_t)sum;
    for (uint32_t udp = 0; udp < 2; udp++)
        if (pinger->sockets[udp] >= 0)
            send_by_device(pinger, udp, (struct iovec){packet, size - pinger->headers - 8 * udp});
}

/* Returns whether any answer had come. */
static bool take_answers(struct pinger *pinger) {
    static uint8_t packet[PACKET_MAX];
    bool any = false;
    for (uint32_t udp = 0; udp < 2; udp++) {
        uint32_t skip = udp ? 0 : pinger->kept_header;
        const uint8_t *answer = packet + skip;
        for (ssize_t size; pinger->sockets[udp] >= 0 &&
                           (size = recv(pinger->sockets[udp], packet, sizeof packet, 0)) > 0;) {
            if (size < skip + ICMP_MINLEN + NODE_TOKEN ||
                (!udp && *answer != (pinger->six ? ICMP6_ECHO_REPLY : ICMP_ECHOREPLY)) ||
                memcmp(answer + NUMBER_AT, &pinger->number, sizeof pinger->number) != 0 ||
                memcmp(answer + ICMP_MINLEN, token, NODE_TOKEN) != 0)
                continue;
            pinger->largest =
                MAX(pinger->largest, (uint32_t)size - skip + pinger->headers + 8 * udp);
            any = true;
        }
    }
    return any;
}

static struct pinger open_pinger(const struct probe_target *target, uint32_t number) {
    enum { FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK, QUEUE_BYTES = 4 << 20 };
    bool six = strchr(target->to, ':');
    int family = six ? AF_INET6 : AF_INET;
    int icmp = six ? IPPROTO_ICMPV6 : IPPROTO_ICMP;
    struct pinger pinger = {.target = target,
                            .number = (uint16_t)number,
                            .sockets = {socket(family, SOCK_DGRAM | FLAGS, icmp),
                                        socket(family, SOCK_DGRAM | FLAGS, 0)},
                            .six = six,
                            .headers = six ? 40 : 20,
                            .full = (uint32_t)MIN(MAX(target->mtu, 128), UINT16_MAX)};
    if (pinger.sockets[0] < 0) {
        pinger.sockets[0] = socket(family, SOCK_RAW | FLAGS, icmp);
        pinger.kept_header = six ? 0 : pinger.headers;
        /* It gets every pinger's answers. */
        (void)setsockopt(pinger.sockets[0], SOL_SOCKET, SO_RCVBUFFORCE, &(int){QUEUE_BYTES},
                         sizeof(int));
    }
    for (int i = 0; i < 2; i++)
        (void)setsockopt(pinger.sockets[i], six ? IPPROTO_IPV6 : IPPROTO_IP,
                         six ? IPV6_MTU_DISCOVER : IP_MTU_DISCOVER, &(int){IP_PMTUDISC_PROBE},
                         sizeof(int));
    return pinger;
}

/* The best of several, in microseconds. */
static double time_round_trip(struct pinger *pinger) {
    int64_t best = SECOND;
    for (int i = 0; i < ROUND_TRIPS; i++) {
        struct pollfd events[] = {{pinger->sockets[0], POLLIN, 0}, {pinger->sockets[1], POLLIN, 0}};
        base_sleep(MILLISECOND);
        (void)take_answers(pinger);
        int64_t start = base_now();
        send_ping(pinger, 128);
        if (poll(events, 2, 50) > 0 && take_answers(pinger))
            best = MIN(best, base_now() - start);
    }
    return (double)best / MICROSECOND;
}

/* Smaller packets show how large a one can pass, where the full size does not. */
static void send_round(struct pinger *pinger, bool with_smaller) {
    static const uint32_t sizes[] = {128, 1280, 1500, 2048, 4096, 4200, 8192, 9000};
    send_ping(pinger, pinger->full);
    for (size_t i = 0; with_smaller && i < COUNT_OF(sizes); i++)
        if (sizes[i] < pinger->full && sizes[i] > pinger->largest)
            send_ping(pinger, sizes[i]);
}

const char *node_ping(const struct probe_request *request, struct probe_reply *reply) {
    struct ARRAY_OF(struct pinger) pingers = {0};
    int64_t end = base_now() + request->milliseconds * MILLISECOND;
    if (!*token && request->token) /* Root's agent runs no service. */
        base_format(token, sizeof token, "%s", request->token);
    for (uint32_t i = 0; i < request->targets.count; i++)
        *ARRAY_ADD(pingers) = open_pinger(&request->targets.items[i], i);
    int64_t nap = MILLISECOND;
    for (bool waiting = true; waiting && base_now() < end; nap = MIN(2 * nap, 200 * MILLISECOND)) {
        ARRAY_EACH (pinger, pingers)
            send_round(pinger, nap > MILLISECOND);
        base_sleep(nap);
        waiting = false;
        ARRAY_EACH (pinger, pingers) {
            (void)take_answers(pinger);
            waiting |= pinger->largest < pinger->full;
        }
    }
    ARRAY_EACH (pinger, pingers) {
        *ARRAY_ADD(reply->results) =
            (struct probe_result){.failure = "",
                                  .largest = pinger->largest,
                                  .round_trip = pinger->largest ? time_round_trip(pinger) : 0};
        close(pinger->sockets[0]);
        close(pinger->sockets[1]);
    }
    return NULL;
}

static const char *neighbour_mac(const struct probe_target *target) {
    struct fabric_nic nic = {0};
    struct fabric_address address;
    uint8_t mac[6];
    base_format(nic.name, sizeof nic.name, "%s", target->device ? target->device : "");
    return address_parse(target->to, &address) && fabric_neighbour_mac(&nic, &address, mac)
               ? netlink_mac_text(mac)
               : "";
}

const char *node_arp(const struct probe_request *request, struct probe_reply *reply) {
    ARRAY_EACH (target, request->targets)
        *ARRAY_ADD(reply->results) =
            (struct probe_result){.failure = "", .mac = neighbour_mac(target)};
    return NULL;
}
