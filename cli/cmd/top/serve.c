/* --listen: as much HTTP as a scrape needs. A client gets two seconds. */
#include "cmd/top/top.h"

#include <netdb.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE (2 * SECOND)

int top_listen(const char *place) {
    struct addrinfo *found;
    uint64_t port;
    const char *colon = strrchr(place, ':');
    int bracket = *place == '[';
    const char *host = colon && colon - place > bracket
                           ? cli_format("%.*s", (int)(colon - place) - 2 * bracket, place + bracket)
                           : "127.0.0.1";
    const char *service = colon ? colon + 1 : place;
    if (!cli_parse_number(service, &port) || !port || port > UINT16_MAX)
        exit(CLI_FAIL(CLI_USAGE, "--listen takes [ADDRESS:]PORT, not '%s'", place));
    int error = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return CLI_FAIL(-1, "cannot listen on %s: %s", place, gai_strerror(error));
    int fd = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    bool listening = fd >= 0 &&
                     setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
                     bind(fd, found->ai_addr, found->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0;
    if (!listening)
        cli_say("cannot listen on %s: %m", place);
    freeaddrinfo(found);
    return listening ? fd : -1;
}

static bool await(int fd, short event, int64_t deadline) {
    int64_t left = (deadline - base_now()) / MILLISECOND;
    return left > 0 && poll(&(struct pollfd){fd, event, 0}, 1, (int)left) > 0;
}

static void send_all(int fd, const char *bytes, size_t size, int64_t deadline) {
    for (ssize_t sent; size && await(fd, POLLOUT, deadline); size -= (size_t)sent, bytes += sent)
        if ((sent = send(fd, bytes, size, MSG_NOSIGNAL)) < 0)
            return;
}

void top_serve(int listener, const struct top_view *view) {
    char text[8192] = "";
    char *body = NULL;
    size_t size = 0;
    int64_t deadline = base_now() + PATIENCE;
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return;
    for (size_t used = 0; !strstr(text, "\r\n\r\n") && await(fd, POLLIN, deadline);) {
        ssize_t got = read(fd, text + used, sizeof text - 1 - used);
        if (got <= 0)
            break;
        used += (size_t)got;
    }
    bool wanted = cli_starts_with(text, "GET /metrics ") || cli_starts_with(text, "GET /metrics?");
    FILE *file = open_memstream(&body, &size);
    if (file && wanted)
        top_metrics_print(file, view);
    if (file && fclose(file) == 0) {
        base_format(text, sizeof text,
                    "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                    "Content-Length: %zu\r\nConnection: close\r\n\r\n",
                    wanted ? "200 OK" : "404 Not Found", size);
        send_all(fd, text, strlen(text), deadline);
        send_all(fd, body, size, deadline);
    }
    free(body);
    close(fd);
}
