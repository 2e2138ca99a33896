/* Proves that plain TCP leads from one node to another. The far end answers with a token, since the
 * same address can be another machine's, or this one's own. */
#include "cmd/run/private.h"

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <sodium.h>
#include <unistd.h>

/* Enough for one lost SYN or ARP request. */
#define PATIENCE (2500 * MILLISECOND)

result run_probe_listen(struct run_probe *probe) {
    uint8_t random[RUN_TOKEN_LENGTH / 2];
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(probe->token, sizeof probe->token, random, sizeof random);
    result outcome = bootstrap_loop_listen(&probe->board, NULL, &probe->port);
    if (outcome != OK)
        probe->port = 0;
    return outcome;
}

void run_probe_serve(const struct run_probe *probe) {
    for (int fd; (fd = accept4(probe->board.listeners[0].fd, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        (void)send(fd, probe->token, RUN_TOKEN_LENGTH, MSG_DONTWAIT | MSG_NOSIGNAL);
        close(fd);
    }
}

static socklen_t parse_address(const char *text, uint16_t port, struct sockaddr_storage *socket) {
    struct fabric_address address = fabric_loopback;
    if (inet_pton(AF_INET, text, address.bytes + 12) != 1)
        inet_pton(AF_INET6, text, address.bytes);
    return fabric_address_to_socket(&address, port, 0, socket);
}

/* Whether routing would send from `from`'s subnet at all. Linux answers for any of its addresses on
 * any device, so a call by the default route could seem to prove a fabric. */
static bool leaves_by_fabric(const struct sockaddr_storage *to, socklen_t size,
                             const json_t *devices) {
    struct sockaddr_storage source;
    struct fabric_address address;
    char text[FABRIC_ADDRESS_TEXT_MAX] = "";
    socklen_t length = sizeof source;
    int fd = socket(to->ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool routed = connect(fd, (const struct sockaddr *)to, size) == 0 &&
                  getsockname(fd, (struct sockaddr *)&source, &length) == 0 &&
                  fabric_address_from_socket((struct sockaddr *)&source, &address);
    close(fd);
    if (routed)
        fabric_address_text(&address, text);
    JSON_EACH (device, devices)
        if (strcmp(cli_text_at(device, "address"), text) == 0)
            return cli_number_at(device, "kind") == RUN_FABRIC;
    return routed;
}

static int dial(const json_t *call, const json_t *devices) {
    struct sockaddr_storage from;
    struct sockaddr_storage to;
    socklen_t from_size = parse_address(cli_text_at(call, "from"), 0, &from);
    socklen_t to_size =
        parse_address(cli_text_at(call, "to"), (uint16_t)cli_number_at(call, "port"), &to);
    if (cli_flag_at(call, "fabric") && !leaves_by_fabric(&to, to_size, devices))
        return -1;
    int fd = socket(to.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || (bind(fd, (struct sockaddr *)&from, from_size) == 0 &&
                   (connect(fd, (struct sockaddr *)&to, to_size) == 0 || errno == EINPROGRESS)))
        return fd;
    close(fd);
    return -1;
}

json_t *run_probe_make(const struct run_probe *probe, const json_t *calls) {
    size_t count = json_array_size(calls);
    size_t waiting = 0;
    struct pollfd *events = cli_allocate(count + 1, sizeof *events);
    json_t *devices = cli_json_keep(run_devices_survey());
    json_t *reached = json_array();
    JSON_EACH (call, calls) {
        events[call_at] = (struct pollfd){dial(call, devices), POLLIN, 0};
        waiting += events[call_at].fd >= 0;
        json_array_append_new(reached, json_false());
    }
    events[count] = (struct pollfd){probe->board.listeners[0].fd, POLLIN, 0};
    for (int64_t deadline = base_now() + PATIENCE; waiting && base_now() < deadline;) {
        poll(events, count + 1, 50);
        run_probe_serve(probe);
        JSON_EACH (call, calls) {
            char token[RUN_TOKEN_LENGTH + 1] = "";
            if (!events[call_at].revents)
                continue;
            if (read(events[call_at].fd, token, RUN_TOKEN_LENGTH) > 0 &&
                strcmp(token, cli_text_at(call, "token")) == 0)
                json_array_set_new(reached, call_at, json_true());
            close(events[call_at].fd);
            events[call_at].fd = -1;
            waiting--;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (events[i].fd >= 0)
            close(events[i].fd);
    free(events);
    return reached;
}

/* Unless BRAID_PORTS says otherwise, below the ports that the kernel gives to outgoing calls, and
 * at random, so that jobs that start together seldom clash. */
uint16_t run_probe_free_port(void) {
    enum { FIRST = 29500, COUNT = 2000, TRIES = 100 };
    struct bootstrap_loop *board = cli_allocate(1, sizeof *board);
    uint16_t port = 0;
    for (int i = 0; i < TRIES && !port && !setting_text(SETTING_PORTS); i++) {
        port = (uint16_t)(FIRST + 2 * randombytes_uniform(COUNT / 2));
        port = bootstrap_loop_listen_at(board, NULL, port) ? port : 0;
    }
    if (!port && bootstrap_loop_listen(board, NULL, &port) != OK)
        port = FIRST;
    bootstrap_loop_close(board);
    free(board);
    return port;
}
