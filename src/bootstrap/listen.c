/* A loop's listeners. Every port on which the library listens is opened here. */
#include "bootstrap/socket.h"

#include <ctype.h>
#include <errno.h>
#include <sodium.h>
#include <unistd.h>

static bool listen_on(struct bootstrap_loop *loop, const struct sockaddr_storage *address,
                      socklen_t size, const char *device) {
    int fd = open_socket(address->ss_family);
    if (fd < 0)
        return false;
    if (address->ss_family == AF_INET6)
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    /* Or the closed connections of the last job would hold a chosen port for a minute. */
    if (((const struct sockaddr_in *)address)->sin_port)
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (device)
        set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1);
    if ((device && !tie_to_device(fd, device)) ||
        bind(fd, (const struct sockaddr *)address, size) != 0 || listen(fd, SOMAXCONN) != 0) {
        int error = errno;
        close(fd);
        errno = error;
        return false;
    }
    loop->listeners[loop->listener_count++] = (struct bootstrap_listener){.fd = fd};
    return true;
}

static bool shares_a_subnet(const struct fabric *fabric, const struct fabric_nic *nic) {
    for (uint32_t a = 0; a < nic->address_count; a++)
        if (fabric_address_is_v4(&nic->addresses[a]) &&
            fabric_is_ambiguous(fabric, &nic->addresses[a]))
            return true;
    return false;
}

static bool lacks_a_listener(const struct bootstrap_loop *loop, const struct fabric_nic *nic) {
    for (uint32_t i = 0; i < loop->listener_count; i++)
        if (loop->listeners[i].device == nic->index)
            return false;
    /* The last place is the local socket's. */
    return loop->listener_count + 1 < BOOTSTRAP_LISTENERS_MAX;
}

/* Where devices share a subnet, routing would send every reply by the first of them. A connection
 * that a device's own listener accepts is answered by that device. */
void bootstrap_loop_listen_on_devices(struct bootstrap_loop *loop, const struct fabric *fabric,
                                      uint16_t port) {
    struct sockaddr_storage address;
    struct fabric_address any = fabric_loopback;
    int main_fd = loop->listeners[0].fd;
    memset(any.bytes + 12, 0, 4);
    socklen_t size = fabric_address_to_socket(&any, port, 0, &address);
    for (uint32_t i = 0; i < fabric->count; i++) {
        const struct fabric_nic *nic = &fabric->nics[i];
        if (!shares_a_subnet(fabric, nic) || !lacks_a_listener(loop, nic))
            continue;
        /* Only now: the kernel would otherwise be free to give out a port that is in use. */
        set_option(main_fd, SOL_SOCKET, SO_REUSEPORT, 1);
        if (listen_on(loop, &address, size, nic->name))
            loop->listeners[loop->listener_count - 1].device = nic->index;
    }
}

bool bootstrap_loop_listen_at(struct bootstrap_loop *loop, const struct fabric_address *address,
                              uint16_t port) {
    struct sockaddr_storage place;
    struct fabric_address any = {0};
    socklen_t size = fabric_address_to_socket(address ? address : &any, port, 0, &place);
    bool listening = listen_on(loop, &place, size, NULL);
    if (listening || address || errno == EADDRINUSE)
        return listening;
    any.bytes[10] = any.bytes[11] = 0xff; /* a host without IPv6 */
    size = fabric_address_to_socket(&any, port, 0, &place);
    return listen_on(loop, &place, size, NULL);
}

const char *bootstrap_port_parse(const char *text, uint16_t *port) {
    char *end;
    unsigned long number = strtoul(text, &end, 10);
    *port = (uint16_t)number;
    return isdigit((unsigned char)text[0]) && number && number <= UINT16_MAX ? end : NULL;
}

/* Rank 0 comes to listen there only after its links have taken a port. */
static bool is_kept_for_rendezvous(uint16_t port) {
    const char *comm_id_env = setting_text(SETTING_COMM_ID);
    const char *colon = comm_id_env ? strrchr(comm_id_env, ':') : NULL;
    uint16_t kept;
    return colon && bootstrap_port_parse(colon + 1, &kept) && kept == port;
}

static result listen_in_range(struct bootstrap_loop *loop, const char *range, uint16_t *port) {
    uint16_t low;
    uint16_t high;
    const char *end = bootstrap_port_parse(range, &low);
    end = end && *end == '-' ? bootstrap_port_parse(end + 1, &high) : NULL;
    if (!end || *end || low > high)
        return FAIL(ERR_ARGUMENT, "BRAID_PORTS=%s must be LOW-HIGH, with ports from 1 to 65535",
                    range);
    uint32_t count = high - low + 1U;
    uint32_t first = randombytes_uniform(count); /* ranks that start together seldom clash */
    for (uint32_t i = 0; i < count; i++) {
        *port = (uint16_t)(low + (first + i) % count);
        if (is_kept_for_rendezvous(*port))
            continue;
        if (bootstrap_loop_listen_at(loop, NULL, *port))
            return OK;
        if (errno != EADDRINUSE && errno != EACCES)
            return FAIL(ERR_SYSTEM, "cannot listen on TCP port %u: %m", *port);
    }
    return FAIL(
        ERR_SYSTEM,
        "no port of BRAID_PORTS=%s is free; a host needs one for each process, and one more "
        "for each that has made an id",
        range);
}

static result listen_on_free_port(struct bootstrap_loop *loop, uint16_t *port) {
    struct sockaddr_in6 bound = {0}; /* the port lies at the same place in both families */
    socklen_t size = sizeof bound;
    if (!bootstrap_loop_listen_at(loop, NULL, 0) ||
        getsockname(loop->listeners[loop->listener_count - 1].fd, (struct sockaddr *)&bound,
                    &size) != 0)
        return FAIL(ERR_SYSTEM, "cannot listen on a TCP port: %m");
    *port = ntohs(bound.sin6_port);
    return OK;
}

/* Launchers ask the kernel for NCCL_COMM_ID's port, so it may give that one out again. */
static result listen_anywhere(struct bootstrap_loop *loop, uint16_t *port) {
    TRY(listen_on_free_port(loop, port));
    if (!is_kept_for_rendezvous(*port))
        return OK;
    int kept = loop->listeners[--loop->listener_count].fd;
    result outcome = listen_on_free_port(loop, port);
    close(kept);
    return outcome;
}

result bootstrap_loop_listen(struct bootstrap_loop *loop, const struct fabric *fabric,
                             uint16_t *port) {
    const char *range = setting_text(SETTING_PORTS);
    TRY(range ? listen_in_range(loop, range, port) : listen_anywhere(loop, port));
    if (fabric)
        bootstrap_loop_listen_on_devices(loop, fabric, *port);
    return OK;
}

uint64_t bootstrap_listen_conditions(const struct fabric *fabric) {
    char text[BASE_MESSAGE_MAX];
    const char *range = setting_text(SETTING_PORTS);
    uint64_t digest[crypto_generichash_BYTES_MIN / 8];
    base_format(text, sizeof text, "%" PRIx64 " %.64s", fabric_namespace(), range ? range : "");
    for (uint32_t i = 0; i < fabric->count; i++)
        if (shares_a_subnet(fabric, &fabric->nics[i]))
            base_append(text, sizeof text, " %u", fabric->nics[i].index);
    crypto_generichash((uint8_t *)digest, sizeof digest, (const uint8_t *)text, strlen(text), NULL,
                       0);
    return digest[0];
}

bool bootstrap_loop_try_local(struct bootstrap_loop *loop, uint64_t name) {
    struct sockaddr_storage address;
    socklen_t size = local_address(name, &address);
    return listen_on(loop, &address, size, NULL);
}

result bootstrap_loop_listen_local(struct bootstrap_loop *loop, uint64_t name) {
    return bootstrap_loop_try_local(loop, name)
               ? OK
               : FAIL(ERR_SYSTEM, "cannot listen on a local socket: %m");
}
