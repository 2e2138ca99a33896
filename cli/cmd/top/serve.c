/* --listen: as much HTTP as a scrape needs. One thread serves all clients at once, so none waits
 * for another, nor for a node that is slow to answer. */
#include "cmd/top/top.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE (10 * SECOND) /* for a client's whole exchange */
enum { CLIENTS_MAX = 256, REQUEST_MAX = 8192 };

struct client {
    int fd; /* -1 for a free place */
    int64_t came_at;
    size_t received, sent, size;
    char *answer; /* NULL until the request has come */
    char request[REQUEST_MAX];
};

static struct {
    pthread_mutex_t lock;
    char *metrics; /* under the lock */
    int listener;
    struct client clients[CLIENTS_MAX];
} server = {.lock = PTHREAD_MUTEX_INITIALIZER};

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

static void dismiss(struct client *client) {
    close(client->fd);
    free(client->answer);
    client->fd = -1;
    client->answer = NULL;
}

/* Returns false if memory has run out. */
static bool make_answer(struct client *client) {
    bool wanted = cli_starts_with(client->request, "GET /metrics ") ||
                  cli_starts_with(client->request, "GET /metrics?");
    pthread_mutex_lock(&server.lock);
    const char *body = wanted ? server.metrics : "";
    int size = asprintf(&client->answer,
                        "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                        "Content-Length: %zu\r\nConnection: close\r\n\r\n%s",
                        wanted ? "200 OK" : "404 Not Found", strlen(body), body);
    pthread_mutex_unlock(&server.lock);
    if (size < 0)
        client->answer = NULL;
    client->size = (size_t)size;
    return client->answer;
}

/* Returns whether there is more to do. */
static bool advance(struct client *client) {
    if (!client->answer) {
        size_t room = REQUEST_MAX - 1 - client->received;
        ssize_t got = read(client->fd, client->request + client->received, room);
        if (got < 0)
            return errno == EAGAIN;
        client->received += (size_t)got;
        client->request[client->received] = '\0';
        bool is_whole = !got || (size_t)got == room || strstr(client->request, "\r\n\r\n") ||
                        strstr(client->request, "\n\n");
        if (!is_whole)
            return true;
        if (!make_answer(client))
            return false;
    }
    ssize_t sent =
        send(client->fd, client->answer + client->sent, client->size - client->sent, MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN;
    client->sent += (size_t)sent;
    return client->sent < client->size;
}

/* With no place or no descriptor free, the client that has stayed longest makes way. */
static void admit(void) {
    struct client *place = NULL;
    struct client *oldest = NULL;
    for (struct client *client = server.clients; client < server.clients + CLIENTS_MAX; client++) {
        if (client->fd < 0)
            place = client;
        else if (!oldest || client->came_at < oldest->came_at)
            oldest = client;
    }
    int fd = place ? accept4(server.listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1;
    if (fd >= 0)
        *place = (struct client){.fd = fd, .came_at = base_now()};
    else if (oldest && (!place || errno == EMFILE || errno == ENFILE))
        dismiss(oldest);
    else if (errno != EAGAIN)
        base_sleep(10 * MILLISECOND);
}

static void *serve(void *unused) {
    struct pollfd events[CLIENTS_MAX + 1] = {[CLIENTS_MAX] = {server.listener, POLLIN, 0}};
    for (size_t i = 0; i < CLIENTS_MAX; i++)
        server.clients[i].fd = -1;
    for (;;) {
        for (size_t i = 0; i < CLIENTS_MAX; i++) {
            const struct client *client = &server.clients[i];
            events[i] = (struct pollfd){client->fd, client->answer ? POLLOUT : POLLIN, 0};
        }
        (void)poll(events, COUNT_OF(events), 1000);
        int64_t now = base_now();
        for (size_t i = 0; i < CLIENTS_MAX; i++) {
            struct client *client = &server.clients[i];
            if (client->fd >= 0 &&
                ((events[i].revents && !advance(client)) || now - client->came_at > PATIENCE))
                dismiss(client);
        }
        if (events[CLIENTS_MAX].revents)
            admit();
    }
    return unused;
}

bool top_serve(int listener, const struct top_view *view) {
    char *metrics = NULL;
    size_t size;
    pthread_t thread;
    FILE *file = open_memstream(&metrics, &size);
    if (file)
        top_metrics_print(file, view);
    if (!file || fclose(file) != 0)
        return CLI_FAIL(false, "cannot print the metrics: %m");
    pthread_mutex_lock(&server.lock);
    char *before = server.metrics;
    server.metrics = metrics;
    pthread_mutex_unlock(&server.lock);
    if (before) {
        free(before);
        return true;
    }
    server.listener = listener;
    int error = base_thread_try("braid-metrics", serve, NULL, &thread);
    return !error || CLI_FAIL(false, "cannot start a thread: %s", strerror(error));
}
