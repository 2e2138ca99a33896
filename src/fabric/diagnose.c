#include "fabric/diagnose.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

struct clue {
    enum fabric_cause cause;
    const struct fabric_nic *nic; /* that has the address, or is in its subnet; or NULL */
};

/* Whether the kernel would send there from the address `own`. Connecting UDP sends nothing. */
static bool is_routed_from(const struct fabric_address *own, const struct fabric_address *to) {
    struct sockaddr_storage place;
    struct fabric_address source;
    socklen_t size = fabric_address_to_socket(to, 1, 0, &place);
    int fd = BASE_OPEN(socket(place.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    bool is_routed = fd >= 0 && connect(fd, (struct sockaddr *)&place, size) == 0 &&
                     getsockname(fd, (struct sockaddr *)&place, &size) == 0 &&
                     fabric_address_from_socket((struct sockaddr *)&place, &source) &&
                     memcmp(source.bytes, own->bytes, sizeof own->bytes) == 0;
    if (fd >= 0)
        close(fd);
    return is_routed;
}

/* Of Docker's or Podman's default subnet. The first address is the host's own. */
static bool is_a_containers(const struct fabric_address *address) {
    const uint8_t *v4 = address->bytes + 12;
    return fabric_address_is_v4(address) && (v4[2] || v4[3] != 1) &&
           ((v4[0] == 172 && v4[1] == 17) || (v4[0] == 10 && v4[1] == 88));
}

static struct clue weigh_on_link(const struct fabric_nic *nic, const struct fabric_address *own,
                                 const struct fabric_miss *miss) {
    uint8_t mac[6];
    bool is_own = memcmp(own->bytes, miss->address.bytes, sizeof own->bytes) == 0;
    /* Every host that has Docker has its bridge, with the same address. */
    if (is_own)
        return (struct clue){nic->role == FABRIC_LAST_RESORT ? FABRIC_NO_ROUTE : FABRIC_OWN_ADDRESS,
                             nic};
    if (!miss->error || miss->error == ECONNREFUSED)
        return (struct clue){miss->error ? FABRIC_REFUSED : FABRIC_STRANGER, nic};
    /* ARP passes a firewall, so a host that answers it is there. */
    if (fabric_neighbour_mac(nic, &miss->address, mac))
        return (struct clue){miss->error == ETIMEDOUT ? FABRIC_DROPPED : FABRIC_REJECTED, nic};
    if (!fabric_address_is_v4(own))
        return (struct clue){miss->error == EACCES ? FABRIC_REJECTED : FABRIC_SILENT, nic};
    if (nic->joins_containers || nic->down)
        return (struct clue){nic->down ? FABRIC_NO_CARRIER : FABRIC_IN_A_CONTAINER, nic};
    if (fabric_has_asked_for(nic, &miss->address))
        return (struct clue){FABRIC_NO_NEIGHBOUR, nic};
    return (struct clue){is_routed_from(own, &miss->address) ? FABRIC_HELD_BACK : FABRIC_DIVERTED,
                         nic};
}

static struct clue weigh(const struct fabric *own, const struct fabric_miss *miss) {
    struct clue best = {FABRIC_NO_ADDRESS, NULL};
    for (const struct fabric_nic *nic = own->nics; nic < own->nics + own->count; nic++) {
        for (uint32_t a = 0; a < nic->address_count && !nic->infiniband; a++) {
            if (!fabric_address_on_link(&nic->addresses[a], &miss->address))
                continue;
            struct clue clue = weigh_on_link(nic, &nic->addresses[a], miss);
            if (memcmp(nic->addresses[a].bytes, miss->address.bytes, sizeof miss->address.bytes) ==
                0)
                return clue;
            best = clue.cause > best.cause ? clue : best;
        }
    }
    if (best.nic)
        return best;
    best.cause = !miss->error                      ? FABRIC_STRANGER
                 : miss->error == ECONNREFUSED     ? FABRIC_REFUSED
                 : is_a_containers(&miss->address) ? FABRIC_IN_A_CONTAINER
                 : miss->error == ETIMEDOUT        ? FABRIC_SILENT
                                                   : FABRIC_NO_ROUTE;
    return best;
}

static bool is_in_range(const char *range, uint16_t port) {
    char *end;
    unsigned long low = strtoul(range, &end, 10);
    return *end == '-' && port >= low && port <= strtoul(end + 1, NULL, 10);
}

static bool is_comm_id_port(uint16_t port) {
    const char *comm_id_env = setting_text(SETTING_COMM_ID);
    const char *colon = comm_id_env ? strrchr(comm_id_env, ':') : NULL;
    return colon && strtoul(colon + 1, NULL, 10) == port;
}

void fabric_advise_on_firewall(uint16_t port, char *text, size_t size) {
    const char *range = setting_text(SETTING_PORTS);
    if (is_comm_id_port(port))
        base_append(text, size, "open that port to the job's nodes only");
    else if (!range)
        base_append(text, size,
                    "set BRAID_PORTS=29600-29699 on every node, and open those TCP ports to the "
                    "job's nodes only");
    else if (is_in_range(range, port))
        base_append(text, size, "open the TCP ports of BRAID_PORTS=%s to the job's nodes only",
                    range);
    else
        base_append(text, size, "BRAID_PORTS=%s is not set there too: set it on every node", range);
}

static void describe(struct clue clue, const char *address, uint16_t port,
                     char text[BASE_TEXT_MAX]) {
    const char *device = clue.nic ? clue.nic->name : "";
    switch (clue.cause) {
    case FABRIC_NO_ADDRESS:
        base_format(text, BASE_TEXT_MAX, "it has no address that is usable here");
        break;
    case FABRIC_NO_ROUTE:
        base_format(text, BASE_TEXT_MAX,
                    "no route leads to %s; give the nodes addresses in one subnet, as `braid up` "
                    "does",
                    address);
        break;
    case FABRIC_NO_CARRIER:
        base_format(text, BASE_TEXT_MAX, "%s, which leads to %s, has no carrier; check its cable",
                    device, address);
        break;
    case FABRIC_DIVERTED:
        base_format(text, BASE_TEXT_MAX,
                    "another route keeps %s from %s, which is in its subnet; `ip route get %s` "
                    "shows it",
                    address, device, address);
        break;
    case FABRIC_HELD_BACK:
        base_format(text, BASE_TEXT_MAX,
                    "a firewall on this host lets no TCP out to port %u of %s; ", port, address);
        fabric_advise_on_firewall(port, text, BASE_TEXT_MAX);
        break;
    case FABRIC_IN_A_CONTAINER:
        base_format(
            text, BASE_TEXT_MAX,
            "its address %s is private to a container on another host; " FABRIC_CONTAINER_CURE,
            address);
        break;
    case FABRIC_SILENT:
        base_format(text, BASE_TEXT_MAX,
                    "%s is silent, and ARP cannot tell why; if it answers ping, a firewall drops "
                    "TCP port %u: ",
                    address, port);
        fabric_advise_on_firewall(port, text, BASE_TEXT_MAX);
        break;
    case FABRIC_NO_NEIGHBOUR:
        base_format(text, BASE_TEXT_MAX,
                    "nothing answers ARP for %s on %s, so that host is down, or is not on this "
                    "network; `braid doctor` checks the cables",
                    address, device);
        break;
    case FABRIC_OWN_ADDRESS:
        base_format(text, BASE_TEXT_MAX,
                    "its address %s is also that of %s here; give each node its own, as `braid "
                    "up` does",
                    address, device);
        break;
    case FABRIC_DROPPED:
    case FABRIC_REJECTED:
        base_format(text, BASE_TEXT_MAX, "%s is up, and a firewall %s TCP to its port %u; ",
                    address, clue.cause == FABRIC_DROPPED ? "there or here drops" : "rejects",
                    port);
        fabric_advise_on_firewall(port, text, BASE_TEXT_MAX);
        break;
    default:
        text[0] = '\0';
    }
}

enum fabric_cause fabric_diagnose(const struct fabric *own, const struct fabric_miss *misses,
                                  uint32_t count, uint16_t port, char text[BASE_TEXT_MAX]) {
    struct clue best = {FABRIC_NO_ADDRESS, NULL};
    char address[FABRIC_ADDRESS_TEXT_MAX] = "";
    for (const struct fabric_miss *miss = misses; miss < misses + count; miss++) {
        struct clue clue = weigh(own, miss);
        if (clue.cause > best.cause) {
            best = clue;
            fabric_address_text(&miss->address, address);
        }
    }
    describe(best, address, port, text);
    /* A container's subnet repeats on every host, so no other cause on it is the real one. */
    if (own->is_isolated && best.cause < FABRIC_DROPPED)
        base_format(text, BASE_TEXT_MAX,
                    "this process is in a container with a network of its own, which does not "
                    "reach %s; " FABRIC_CONTAINER_CURE,
                    address[0] ? address : "other hosts");
    return best.cause;
}

bool fabric_error_is_local(int error) {
    return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
}
