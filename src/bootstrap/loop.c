#include "bootstrap/socket.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

/* A stranger is an accepted connection that has yet to prove the key. Of those that have not said
 * hello, as a rank does at once, only the newest are kept. With too many that have, the loop
 * accepts no more and drops the oldest: but none so new that it may be a rank of a large job, on
 * its way in.
 */
#define STRANGER_PATIENCE (60 * SECOND)
#define STRANGER_GRACE (2 * SECOND)

enum { ACCEPTS_PER_TURN = 32 };

/* Of each kind. Strangers must leave the job most of its descriptors. */
static uint32_t strangers_max(void) {
    return (uint32_t)MIN(MAX(base_descriptor_limit() / 8, ACCEPTS_PER_TURN), 1024);
}

static struct bootstrap_conn *add_conn(struct bootstrap_loop *loop, enum bootstrap_role role,
                                       const uint8_t *key, int64_t deadline) {
    struct bootstrap_conn *conn = malloc(sizeof *conn);
    if (!conn)
        return NULL;
    *conn = (struct bootstrap_conn){
        .next = loop->conns, .deadline = deadline, .fd = -1, .fd_to_send = -1, .received_fd = -1};
    bootstrap_cipher_start(&conn->cipher, role, key);
    return loop->conns = conn;
}

static void tune(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /* A rendezvous may wait in silence for a late rank; this notices a host that went meanwhile. */
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 20);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 5);
}

/* Has closing the socket reset its connection, which frees the port and tells a caller to retry. */
static void reset_on_close(int fd) {
    (void)setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                     sizeof(struct linger));
}

/* Dialling a port of this host on which nobody listens yet, a socket may be given that very port.
 */
static bool has_reached_itself(int fd, const struct sockaddr_storage *address, socklen_t size) {
    struct sockaddr_storage own = {0};
    bool same = getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0 &&
                memcmp(&own, address, size) == 0;
    if (same)
        reset_on_close(fd);
    return same;
}

static int start_connecting(struct bootstrap_conn *conn, const struct bootstrap_place *place) {
    struct sockaddr_storage address;
    const struct fabric_nic *nic = place->through;
    uint32_t scope = nic ? nic->index : 0;
    socklen_t size = place->local
                         ? local_address(place->local, &address)
                         : fabric_address_to_socket(&place->address, place->port, scope, &address);
    conn->fd = open_socket(address.ss_family);
    if (conn->fd < 0)
        return errno;
    tune(conn->fd);
    if (place->packet_max)
        set_option(conn->fd, IPPROTO_TCP, TCP_MAXSEG,
                   (int)place->packet_max - (address.ss_family == AF_INET ? 40 : 60));
    if (nic)
        tie_to_device(conn->fd, nic->name); /* failing that, the source address has to do */
    if (place->from) {
        struct sockaddr_storage source;
        socklen_t source_size = fabric_address_to_socket(place->from, 0, scope, &source);
        if (bind(conn->fd, (struct sockaddr *)&source, source_size) != 0)
            return errno;
    }
    if (connect(conn->fd, (struct sockaddr *)&address, size) != 0 && errno != EINPROGRESS)
        return errno;
    return place->local || !has_reached_itself(conn->fd, &address, size) ? 0 : ECONNREFUSED;
}

struct bootstrap_conn *bootstrap_loop_dial(struct bootstrap_loop *loop,
                                           const struct bootstrap_place *place, const uint8_t *key,
                                           int64_t deadline,
                                           const struct bootstrap_handler *handler, void *owner) {
    struct bootstrap_conn *conn = add_conn(loop, BOOTSTRAP_CALLER, key, deadline);
    if (!conn)
        return NULL;
    conn->handler = handler;
    conn->owner = owner;
    int error = start_connecting(conn, place);
    if (error)
        bootstrap_conn_fail(conn, error);
    return conn;
}

struct bootstrap_conn *bootstrap_loop_dial_over(struct bootstrap_loop *loop, int fd,
                                                const uint8_t *key,
                                                const struct bootstrap_handler *handler,
                                                void *owner) {
    struct bootstrap_conn *conn = add_conn(loop, BOOTSTRAP_CALLER, key, INT64_MAX);
    if (!conn) {
        close(fd);
        return NULL;
    }
    conn->handler = handler;
    conn->owner = owner;
    conn->fd = fd;
    return conn;
}

int bootstrap_connect_local(uint64_t name) {
    struct sockaddr_storage address;
    socklen_t size = local_address(name, &address);
    int fd = open_socket(address.ss_family);
    if (fd < 0)
        return -1;
    if (connect(fd, (struct sockaddr *)&address, size) == 0 &&
        (!local_name_is_public(name) || bootstrap_local_peer_is_own(fd)))
        return fd;
    close(fd);
    return -1;
}

static bool is_stranger(const struct bootstrap_conn *conn) {
    return conn->state < BOOTSTRAP_PROVEN && conn->cipher.role == BOOTSTRAP_LISTENER;
}

static void turn_away(struct bootstrap_conn *conn) {
    reset_on_close(conn->fd);
    bootstrap_conn_fail(conn, ETIMEDOUT);
}

/* The listener stays readable until a descriptor is free. */
static void make_room(struct bootstrap_loop *loop, int error) {
    struct bootstrap_conn *oldest = NULL;
    LIST_EACH (conn, loop->conns) {
        if (is_stranger(conn) && conn->state == BOOTSTRAP_GREETING)
            oldest = conn;
    }
    if (oldest) {
        turn_away(oldest);
        return;
    }
    if (!loop->starved)
        base_warn("cannot accept a connection: %m");
    loop->starved = error;
    base_sleep(10 * MILLISECOND);
}

static void accept_conns(struct bootstrap_loop *loop, const struct bootstrap_listener *listener) {
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        struct sockaddr_storage from = {0};
        int fd = BASE_OWN(accept4(listener->fd, (struct sockaddr *)&from, &(socklen_t){sizeof from},
                                  SOCK_NONBLOCK | SOCK_CLOEXEC));
        if (fd < 0) {
            /* After the first, the kernel may lack a descriptor for a connection that is not there.
             */
            if (i == 0 && (errno == EMFILE || errno == ENFILE))
                make_room(loop, errno);
            return;
        }
        loop->starved = 0;
        struct bootstrap_conn *conn =
            add_conn(loop, BOOTSTRAP_LISTENER, loop->key, base_now() + STRANGER_PATIENCE);
        if (!conn) {
            close(fd);
            return;
        }
        tune(fd);
        conn->fd = fd;
        if (!fabric_address_from_socket((struct sockaddr *)&from, &conn->caller))
            conn->caller = fabric_loopback;
        conn->handler = loop->handler;
        conn->owner = loop->owner;
        conn->choose_key = loop->choose_key;
        conn->label = listener->label;
        bootstrap_conn_begin(conn);
        bootstrap_conn_serve(conn);
    }
}

static void free_conn(struct bootstrap_conn *conn) {
    if (conn->fd >= 0)
        close(conn->fd);
    if (conn->received_fd >= 0)
        close(conn->received_fd);
    queue_free(&conn->in);
    queue_free(&conn->out);
    free(conn);
}

/* Ends connections that are overdue, and frees those that are over. Returns whether there were any.
 */
static bool sweep(struct bootstrap_loop *loop) {
    struct bootstrap_conn *over = NULL;
    uint32_t silent = 0;
    uint32_t greeted = 0;
    uint32_t most = strangers_max();
    int64_t now = base_now();
    for (struct bootstrap_conn **at = &loop->conns; *at;) {
        struct bootstrap_conn *conn = *at;
        bool in_grace = now <= conn->deadline - STRANGER_PATIENCE + STRANGER_GRACE;
        if (is_stranger(conn) &&
            (conn->state == BOOTSTRAP_GREETING ? ++silent > most : ++greeted > most && !in_grace))
            turn_away(conn);
        else if (conn->state < BOOTSTRAP_PROVEN && now > conn->deadline)
            bootstrap_conn_fail(conn, ETIMEDOUT);
        if (conn->state != BOOTSTRAP_OVER) {
            at = &conn->next;
            continue;
        }
        *at = conn->next;
        conn->next = over;
        over = conn;
    }
    /* A handler may close any connection whose end it has not yet been told of. */
    LIST_EACH (conn, over) {
        if (!conn->closing && conn->handler->ended)
            conn->handler->ended(conn);
    }
    bool any = over;
    while (over) {
        struct bootstrap_conn *next = over->next;
        free_conn(over);
        over = next;
    }
    return any;
}

static short wanted_events(const struct bootstrap_conn *conn) {
    if (conn->state == BOOTSTRAP_CONNECTING || conn->closing)
        return POLLOUT;
    return queue_length(&conn->out) ? POLLIN | POLLOUT : POLLIN;
}

void bootstrap_loop_serve(struct bootstrap_loop *loop, int wake_fd, int64_t until) {
    if (sweep(loop))
        return;
    size_t count = 1;
    uint32_t strangers = 0;
    LIST_EACH (conn, loop->conns) {
        count++;
        strangers += is_stranger(conn) && conn->state == BOOTSTRAP_PROVING;
    }
    bool crowded = strangers > strangers_max();
    uint32_t listeners = crowded ? 0 : loop->listener_count;
    count += listeners;
    if (crowded)
        until = MIN(until, base_now() + STRANGER_GRACE / 20);
    if (!RESERVE(loop->polled, loop->polled_capacity, count)) {
        base_sleep(10 * MILLISECOND);
        return;
    }

    struct pollfd *polled = loop->polled;
    *polled++ = (struct pollfd){.fd = wake_fd, .events = POLLIN};
    for (uint32_t i = 0; i < listeners; i++)
        *polled++ = (struct pollfd){.fd = loop->listeners[i].fd, .events = POLLIN};
    LIST_EACH (conn, loop->conns) {
        *polled++ = (struct pollfd){.fd = conn->fd, .events = wanted_events(conn)};
        if (conn->state < BOOTSTRAP_PROVEN)
            until = MIN(until, conn->deadline);
    }
    int64_t wait = MAX(0, MIN(until - base_now(), 60 * SECOND));
    if (base_poll(loop->polled, count, ROUND_UP(wait, MILLISECOND)) > 0) {
        /* Connections that handlers add go in front of the ones that were polled. */
        polled = loop->polled + 1 + listeners;
        LIST_EACH (conn, loop->conns) {
            if (polled++->revents)
                bootstrap_conn_serve(conn);
        }
        for (uint32_t i = 0; i < MIN(listeners, loop->listener_count); i++)
            if (loop->polled[1 + i].revents)
                accept_conns(loop, &loop->listeners[i]);
    }
    sweep(loop);
}

void bootstrap_loop_stop_listening(struct bootstrap_loop *loop) {
    for (uint32_t i = 0; i < loop->listener_count; i++) {
        /* A child that has just been forked may still hold the socket. */
        shutdown(loop->listeners[i].fd, SHUT_RDWR);
        close(loop->listeners[i].fd);
    }
    loop->listener_count = 0;
}

void bootstrap_loop_close(struct bootstrap_loop *loop) {
    bootstrap_loop_stop_listening(loop);
    while (loop->conns) {
        struct bootstrap_conn *next = loop->conns->next;
        free_conn(loop->conns);
        loop->conns = next;
    }
    free(loop->polled);
    loop->polled = NULL;
    loop->polled_capacity = 0;
}
