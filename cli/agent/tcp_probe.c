/* The TCP probe, by which the doctor and `braid run` prove that one node reaches another. A node
 * listens, and streams zeros to a client that sends its token. So a probe can tell the right node
 * from another with the same address, and the doctor can measure bandwidth. */
#include "agent/node.h"

#include <errno.h>
#include <net/if.h>
#include <poll.h>
#include <sodium.h>
#include <unistd.h>

#include "bootstrap/bootstrap.h"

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
    int fd = (int)(intptr_t)argument;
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
        int fd = accept4(listener.fd, NULL, NULL, SOCK_CLOEXEC);
        void *argument = (void *)(intptr_t)fd; // NOLINT(performance-no-int-to-ptr)
        if (fd >= 0 && base_thread_start("probe-client", stream_zeros, argument, &thread) == OK)
            pthread_detach(thread);
        else if (fd >= 0)
            close(fd);
    }
    return unused;
}

const char *node_tcp_listen(const char *token, int64_t *port) {
    uint16_t chosen = 0;
    node_tcp_close();
    base_format(server.token, sizeof server.token, "%s", token);
    NODE_TRY(node_cause(bootstrap_loop_listen(&server.loop, NULL, &chosen)));
    NODE_TRY(node_cause(base_thread_start("probe", accept_clients, NULL, &server.thread)));
    server.listening = true;
    *port = chosen;
    return NULL;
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

socklen_t node_place(const char *text, const char *device, int64_t port,
                     struct sockaddr_storage *place) {
    struct fabric_address address;
    uint32_t scope = device ? if_nametoindex(device) : 0;
    errno = EINVAL;
    return address_parse(text, &address)
               ? fabric_address_to_socket(&address, (uint16_t)port, scope, place)
               : 0;
}

int node_connect(const struct probe_target *target, int64_t port, int type, int protocol) {
    struct sockaddr_storage to;
    struct sockaddr_storage from;
    const char *device = target->device;
    socklen_t size = node_place(target->to, device, port, &to);
    int fd = size ? socket(to.ss_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, protocol) : -1;
    if (fd < 0)
        return -1;
    bool tied = !device || !*device ||
                setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, device, (socklen_t)strlen(device)) == 0;
    bool bound =
        tied && (!target->source || bind(fd, (struct sockaddr *)&from,
                                         node_place(target->source, device, 0, &from)) == 0);
    if (bound && (connect(fd, (struct sockaddr *)&to, size) == 0 || errno == EINPROGRESS))
        return fd;
    close(fd); /* which leaves errno alone */
    return -1;
}

/* Linux answers for any of its addresses on any device, so a probe that took the default route
 * could seem to prove a fabric. */
static bool is_routed_by_fabric(const struct probe_target *target, const struct fabric *fabric) {
    struct sockaddr_storage own;
    struct fabric_address source;
    int fd = node_connect(&(struct probe_target){.to = target->to}, target->tcp, SOCK_DGRAM, 0);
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

/* Returns the socket, or -1 with errno. */
static int start_probe(const struct probe_target *target, struct fabric *fabric) {
    if (target->fabric && !fabric->count)
        (void)fabric_scan(fabric);
    if (!target->fabric || is_routed_by_fabric(target, fabric))
        return node_connect(target, target->tcp, SOCK_STREAM, 0);
    errno = ENETUNREACH;
    return -1;
}

/* Once the probe has ended, it has its outcome, and its socket is closed. */
static void advance_probe(const char *token, struct pollfd *event, struct probe_result *outcome) {
    char byte;
    int error = 0;
    (void)getsockopt(event->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (!error && token && event->events == POLLOUT) {
        (void)send(event->fd, token, strlen(token), MSG_NOSIGNAL);
        event->events = POLLIN;
        return;
    }
    /* Another program may greet its clients, but not with a zero. */
    if (!error && token && (read(event->fd, &byte, 1) != 1 || byte != 0))
        error = EKEYREJECTED;
    outcome->failure = error ? strerror(error) : "";
    close(event->fd);
    event->fd = -1;
}

const char *node_dial(const struct probe_request *request, struct probe_reply *reply) {
    int64_t deadline = base_now() + request->milliseconds * MILLISECOND;
    size_t count = request->targets.count;
    struct fabric *fabric = cli_new(1, sizeof *fabric);
    struct pollfd *events = cli_new(count, sizeof *events);
    size_t open = 0;
    for (size_t i = 0; i < count; i++) {
        events[i] = (struct pollfd){start_probe(&request->targets.items[i], fabric), POLLOUT, 0};
        const char *failure = strerror(events[i].fd < 0 ? errno : ETIMEDOUT);
        ARRAY_ADD(reply->results)->failure = failure;
        open += events[i].fd >= 0;
    }
    while (open && poll(events, count, (int)MAX((deadline - base_now()) / MILLISECOND, 0)) > 0) {
        for (size_t i = 0; i < count; i++) {
            if (!events[i].revents)
                continue;
            advance_probe(request->targets.items[i].token, &events[i], &reply->results.items[i]);
            open -= events[i].fd < 0;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (events[i].fd >= 0)
            close(events[i].fd);
    return NULL;
}
