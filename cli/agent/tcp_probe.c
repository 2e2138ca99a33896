#include "agent/tcp_probe.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/cause.h"
#include "bootstrap/bootstrap.h"

static const struct schema target_schema =
    SCHEMA_STRUCT(tcp_target, SCHEMA_FIELD(tcp_target, to, &text_schema),
                  SCHEMA_FIELD(tcp_target, tcp, &number_schema),
                  SCHEMA_FIELD(tcp_target, device, &text_schema, SCHEMA_OPTIONAL),
                  SCHEMA_FIELD(tcp_target, source, &text_schema, SCHEMA_OPTIONAL),
                  SCHEMA_FIELD(tcp_target, token, &text_schema, SCHEMA_OPTIONAL),
                  SCHEMA_FIELD(tcp_target, fabric, &flag_schema, SCHEMA_OPTIONAL));
const struct schema tcp_dial_schema =
    SCHEMA_STRUCT(tcp_dial, SCHEMA_FIELD(tcp_dial, targets, SCHEMA_ARRAY(&target_schema)),
                  SCHEMA_FIELD(tcp_dial, milliseconds, &number_schema));
static const struct schema result_schema =
    SCHEMA_STRUCT(tcp_result, SCHEMA_FIELD(tcp_result, failure, &text_schema));
const struct schema tcp_dialled_schema =
    SCHEMA_STRUCT(tcp_dialled, SCHEMA_FIELD(tcp_dialled, results, SCHEMA_ARRAY(&result_schema)));

static struct {
    struct bootstrap_loop loop;
    char token[NODE_TOKEN + 1];
    pthread_t thread;
    bool listening;
} server;

static void *stream_zeros(void *argument) {
    static const uint8_t zeros[1 << 18];
    static const struct timeval timeout = {.tv_sec = 5};
    char token[NODE_TOKEN];
    int fd = *(int *)argument;
    free(argument);
    /* A deep queue would still be draining during the next measurement. */
    (void)setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){sizeof zeros}, sizeof(int));
    if (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0 &&
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0 &&
        recv(fd, token, sizeof token, MSG_WAITALL) == sizeof token &&
        sodium_memcmp(token, server.token, sizeof token) == 0)
        while (send(fd, zeros, sizeof zeros, MSG_NOSIGNAL) > 0) {
        }
    close(fd);
    return NULL;
}

/* Runs until node_tcp_close shuts the listener down. */
static void *accept_clients(void *unused) {
    struct pollfd listener = {server.loop.listeners[0].fd, POLLIN, 0};
    while (poll(&listener, 1, -1) < 0 || !(listener.revents & POLLHUP)) {
        pthread_t thread;
        int *fd = cli_allocate(1, sizeof *fd);
        *fd = accept4(listener.fd, NULL, NULL, SOCK_CLOEXEC);
        if (*fd >= 0 && base_thread_start("probe-client", stream_zeros, fd, &thread) == OK) {
            pthread_detach(thread);
            continue;
        }
        if (*fd >= 0)
            close(*fd);
        free(fd);
    }
    return unused;
}

const char *node_tcp_listen(const char *token, uint16_t *port) {
    node_tcp_close();
    base_format(server.token, sizeof server.token, "%s", token);
    result outcome = bootstrap_loop_listen(&server.loop, NULL, port);
    if (outcome == OK)
        outcome = base_thread_start("probe", accept_clients, NULL, &server.thread);
    struct base_cause cause;
    server.listening = base_catch(outcome, &cause) == OK;
    return server.listening ? NULL : cli_format("%s", cause.text);
}

void node_tcp_close(void) {
    if (!server.listening)
        return;
    shutdown(server.loop.listeners[0].fd, SHUT_RDWR);
    pthread_join(server.thread, NULL);
    bootstrap_loop_close(&server.loop);
    memset(&server.loop, 0, sizeof server.loop);
    server.listening = false;
}

static bool resolve(const char *host, const char *device, uint16_t port, struct addrinfo **found) {
    static const struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    if (device && cli_starts_with(host, "fe80:"))
        host = cli_format("%s%%%s", host, device);
    bool resolved = getaddrinfo(host, cli_format("%u", port), &numeric, found) == 0;
    errno = EINVAL;
    return resolved;
}

static bool bind_source(int fd, const char *from, const char *device) {
    struct addrinfo *source;
    if (device && *device &&
        setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, device, (socklen_t)strlen(device)))
        return false;
    if (!from)
        return true;
    if (!resolve(from, device, 0, &source))
        return false;
    bool bound = bind(fd, source->ai_addr, source->ai_addrlen) == 0;
    freeaddrinfo(source);
    return bound;
}

static int connect_from(const char *from, const char *to, const char *device, uint16_t port,
                        int type, int protocol) {
    struct addrinfo *address;
    if (!resolve(to, device, port, &address))
        return -1;
    int fd = socket(address->ai_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, protocol);
    bool started =
        fd >= 0 && bind_source(fd, from, device) &&
        (connect(fd, address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS);
    int error = errno;
    freeaddrinfo(address);
    if (!started && fd >= 0)
        close(fd);
    errno = error;
    return started ? fd : -1;
}

int node_connect(const char *to, const char *device, uint16_t port, int type, int protocol) {
    return connect_from(NULL, to, device, port, type, protocol);
}

struct probe {
    const struct tcp_target *target;
    int error; /* ETIMEDOUT until it has ended */
};

/* Linux answers for any of its addresses on any device, so a probe that took the default route
 * could seem to prove a fabric. */
static bool is_routed_by_fabric(const struct probe *probe, const struct fabric *fabric) {
    struct sockaddr_storage own;
    struct fabric_address source;
    int fd = node_connect(probe->target->to, "", (uint16_t)probe->target->tcp, SOCK_DGRAM, 0);
    if (fd < 0)
        return false;
    bool routed = getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0 &&
                  fabric_address_from_socket((struct sockaddr *)&own, &source);
    close(fd);
    for (const struct fabric_nic *nic = fabric->nics; nic < fabric->nics + fabric->count; nic++)
        for (uint32_t i = 0; routed && i < nic->address_count; i++)
            if (memcmp(nic->addresses[i].bytes, source.bytes, sizeof source.bytes) == 0)
                return nic->role == FABRIC_DATA;
    return routed;
}

/* Returns the socket, or -1 if the probe has failed already. */
static int start_probe(struct probe *probe, struct fabric *fabric) {
    if (probe->target->fabric && !fabric->count)
        (void)fabric_scan(fabric);
    if (probe->target->fabric && !is_routed_by_fabric(probe, fabric)) {
        probe->error = ENETUNREACH;
        return -1;
    }
    int fd = connect_from(probe->target->source, probe->target->to, probe->target->device,
                          (uint16_t)probe->target->tcp, SOCK_STREAM, 0);
    probe->error = fd < 0 ? errno : ETIMEDOUT;
    return fd;
}

static void advance_probe(struct probe *probe, struct pollfd *event) {
    char byte;
    int error = 0;
    (void)getsockopt(event->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (!error && probe->target->token && event->events == POLLOUT) {
        (void)send(event->fd, probe->target->token, strlen(probe->target->token), MSG_NOSIGNAL);
        event->events = POLLIN;
        return;
    }
    /* Another program may greet its clients, but not with a zero. */
    if (!error && probe->target->token && (read(event->fd, &byte, 1) != 1 || byte != 0))
        error = EKEYREJECTED;
    probe->error = error;
    close(event->fd);
    event->fd = -1;
}

static void run_probes(struct probe *probes, size_t count, int64_t deadline) {
    struct fabric *fabric = cli_allocate(1, sizeof *fabric);
    struct pollfd *events = cli_allocate(count, sizeof *events);
    size_t open = 0;
    for (size_t i = 0; i < count; i++) {
        events[i] = (struct pollfd){start_probe(&probes[i], fabric), POLLOUT, 0};
        open += events[i].fd >= 0;
    }
    while (open && poll(events, count, (int)MAX((deadline - base_now()) / MILLISECOND, 0)) > 0) {
        for (size_t i = 0; i < count; i++) {
            if (!events[i].revents)
                continue;
            advance_probe(&probes[i], &events[i]);
            open -= events[i].fd < 0;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (events[i].fd >= 0)
            close(events[i].fd);
    free(events);
    free(fabric);
}

const char *node_dial(const json_t *request, json_t *reply) {
    struct tcp_dial dial;
    struct tcp_dialled dialled = {0};
    const char *why = schema_unpack(&tcp_dial_schema, request, &dial);
    if (why)
        return why;
    uint32_t count = dial.targets.count;
    struct probe *probes = cli_keep(cli_allocate(count, sizeof *probes));
    for (uint32_t i = 0; i < count; i++)
        probes[i].target = &dial.targets.items[i];
    run_probes(probes, count, base_now() + dial.milliseconds * MILLISECOND);
    for (uint32_t i = 0; i < count; i++)
        ARRAY_ADD(dialled.results)->failure = probes[i].error ? strerror(probes[i].error) : "";
    schema_pack_into(reply, &tcp_dialled_schema, &dialled);
    return NULL;
}
