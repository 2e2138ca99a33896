#include "bootstrap/socket.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

/* A stranger is an accepted call that has yet to prove the key. Of those that have not said hello,
 * as a rank does at once, only the newest are kept. With too many that have, the board accepts no
 * more and drops the oldest: but none so new that it may be a rank of a large job, on its way in.
 */
#define STRANGER_PATIENCE (60 * SECOND)
#define STRANGER_GRACE (2 * SECOND)

enum { ACCEPTS_PER_TURN = 32 };

/* Of each kind. Strangers must leave the job most of its descriptors. */
static uint32_t strangers_max(void) {
    return (uint32_t)MIN(MAX(base_descriptor_limit() / 8, ACCEPTS_PER_TURN), 1024);
}

static struct bootstrap_call *add_call(struct bootstrap_board *board, enum bootstrap_role role,
                                       const uint8_t *key, int64_t deadline) {
    struct bootstrap_call *call = malloc(sizeof *call);
    if (!call)
        return NULL;
    *call = (struct bootstrap_call){
        .next = board->calls, .deadline = deadline, .fd = -1, .fd_to_send = -1, .received_fd = -1};
    bootstrap_cipher_start(&call->cipher, role, key);
    return board->calls = call;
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

static int start_connecting(struct bootstrap_call *call, const struct bootstrap_place *place) {
    struct sockaddr_storage address;
    const struct fabric_nic *nic = place->through;
    uint32_t scope = nic ? nic->index : 0;
    socklen_t size = place->local
                         ? local_address(place->local, &address)
                         : fabric_address_to_socket(&place->address, place->port, scope, &address);
    if ((call->fd = open_socket(address.ss_family)) < 0)
        return errno;
    tune(call->fd);
    if (place->packet_max)
        set_option(call->fd, IPPROTO_TCP, TCP_MAXSEG,
                   (int)place->packet_max - (address.ss_family == AF_INET ? 40 : 60));
    if (nic)
        tie_to_device(call->fd, nic->name); /* failing that, the source address has to do */
    if (place->from) {
        struct sockaddr_storage source;
        socklen_t source_size = fabric_address_to_socket(place->from, 0, scope, &source);
        if (bind(call->fd, (struct sockaddr *)&source, source_size) != 0)
            return errno;
    }
    if (connect(call->fd, (struct sockaddr *)&address, size) != 0 && errno != EINPROGRESS)
        return errno;
    return place->local || !has_reached_itself(call->fd, &address, size) ? 0 : ECONNREFUSED;
}

struct bootstrap_call *bootstrap_board_dial(struct bootstrap_board *board,
                                            const struct bootstrap_place *place, const uint8_t *key,
                                            int64_t deadline,
                                            const struct bootstrap_handler *handler, void *owner) {
    struct bootstrap_call *call = add_call(board, BOOTSTRAP_CALLER, key, deadline);
    if (!call)
        return NULL;
    call->handler = handler;
    call->owner = owner;
    int error = start_connecting(call, place);
    if (error)
        bootstrap_call_fail(call, error);
    return call;
}

static bool is_stranger(const struct bootstrap_call *call) {
    return call->state < BOOTSTRAP_PROVEN && call->cipher.role == BOOTSTRAP_LISTENER;
}

static void turn_away(struct bootstrap_call *call) {
    reset_on_close(call->fd);
    bootstrap_call_fail(call, ETIMEDOUT);
}

/* The listener stays readable until a descriptor is free. */
static void make_room(struct bootstrap_board *board, int error) {
    struct bootstrap_call *oldest = NULL;
    LIST_EACH (call, board->calls) {
        if (is_stranger(call) && call->state == BOOTSTRAP_GREETING)
            oldest = call;
    }
    if (oldest) {
        turn_away(oldest);
        return;
    }
    if (!board->starved)
        base_warn("cannot accept a connection: %m");
    board->starved = error;
    base_sleep(10 * MILLISECOND);
}

static void accept_calls(struct bootstrap_board *board, const struct bootstrap_listener *listener) {
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        struct sockaddr_storage from = {0};
        int fd = BASE_OWN(accept4(listener->fd, (struct sockaddr *)&from, &(socklen_t){sizeof from},
                                  SOCK_NONBLOCK | SOCK_CLOEXEC));
        if (fd < 0) {
            /* After the first, the kernel may lack a descriptor for a call that is not there. */
            if (i == 0 && (errno == EMFILE || errno == ENFILE))
                make_room(board, errno);
            return;
        }
        board->starved = 0;
        struct bootstrap_call *call =
            add_call(board, BOOTSTRAP_LISTENER, board->key, base_now() + STRANGER_PATIENCE);
        if (!call) {
            close(fd);
            return;
        }
        tune(fd);
        call->fd = fd;
        if (!fabric_address_from_socket((struct sockaddr *)&from, &call->caller))
            call->caller = fabric_loopback;
        call->handler = board->handler;
        call->owner = board->owner;
        call->label = listener->label;
        bootstrap_call_begin(call);
        bootstrap_call_serve(call);
    }
}

static void free_call(struct bootstrap_call *call) {
    if (call->fd >= 0)
        close(call->fd);
    if (call->received_fd >= 0)
        close(call->received_fd);
    queue_free(&call->in);
    queue_free(&call->out);
    free(call);
}

/* Ends calls that are overdue, and frees those that are over. Returns whether there were any. */
static bool sweep(struct bootstrap_board *board) {
    struct bootstrap_call *over = NULL;
    uint32_t silent = 0;
    uint32_t greeted = 0;
    uint32_t most = strangers_max();
    int64_t now = base_now();
    for (struct bootstrap_call **at = &board->calls; *at;) {
        struct bootstrap_call *call = *at;
        bool in_grace = now <= call->deadline - STRANGER_PATIENCE + STRANGER_GRACE;
        if (is_stranger(call) &&
            (call->state == BOOTSTRAP_GREETING ? ++silent > most : ++greeted > most && !in_grace))
            turn_away(call);
        else if (call->state < BOOTSTRAP_PROVEN && now > call->deadline)
            bootstrap_call_fail(call, ETIMEDOUT);
        if (call->state != BOOTSTRAP_OVER) {
            at = &call->next;
            continue;
        }
        *at = call->next;
        call->next = over;
        over = call;
    }
    /* A handler may hang up on any call that it has not yet been told is over. */
    LIST_EACH (call, over) {
        if (!call->hanging_up && call->handler->ended)
            call->handler->ended(call);
    }
    bool any = over;
    while (over) {
        struct bootstrap_call *next = over->next;
        free_call(over);
        over = next;
    }
    return any;
}

static short wanted_events(const struct bootstrap_call *call) {
    if (call->state == BOOTSTRAP_CONNECTING || call->hanging_up)
        return POLLOUT;
    return queue_length(&call->out) ? POLLIN | POLLOUT : POLLIN;
}

void bootstrap_board_serve(struct bootstrap_board *board, int wake_fd, int64_t until) {
    if (sweep(board))
        return;
    size_t count = 1;
    uint32_t strangers = 0;
    LIST_EACH (call, board->calls) {
        count++;
        strangers += is_stranger(call) && call->state == BOOTSTRAP_PROVING;
    }
    bool crowded = strangers > strangers_max();
    uint32_t listeners = crowded ? 0 : board->listener_count;
    count += listeners;
    if (crowded)
        until = MIN(until, base_now() + STRANGER_GRACE / 20);
    if (!RESERVE(board->polled, board->polled_capacity, count)) {
        base_sleep(10 * MILLISECOND);
        return;
    }

    struct pollfd *polled = board->polled;
    *polled++ = (struct pollfd){.fd = wake_fd, .events = POLLIN};
    for (uint32_t i = 0; i < listeners; i++)
        *polled++ = (struct pollfd){.fd = board->listeners[i].fd, .events = POLLIN};
    LIST_EACH (call, board->calls) {
        *polled++ = (struct pollfd){.fd = call->fd, .events = wanted_events(call)};
        if (call->state < BOOTSTRAP_PROVEN)
            until = MIN(until, call->deadline);
    }
    int64_t wait = MAX(0, MIN(until - base_now(), 60 * SECOND));
    if (poll(board->polled, count, (int)DIVIDE_UP(wait, MILLISECOND)) > 0) {
        /* Calls that handlers add go in front of the ones that were polled. */
        polled = board->polled + 1 + listeners;
        LIST_EACH (call, board->calls) {
            if (polled++->revents)
                bootstrap_call_serve(call);
        }
        for (uint32_t i = 0; i < MIN(listeners, board->listener_count); i++)
            if (board->polled[1 + i].revents)
                accept_calls(board, &board->listeners[i]);
    }
    sweep(board);
}

void bootstrap_board_stop_listening(struct bootstrap_board *board) {
    for (uint32_t i = 0; i < board->listener_count; i++) {
        /* A child that has just been forked may still hold the socket. */
        shutdown(board->listeners[i].fd, SHUT_RDWR);
        close(board->listeners[i].fd);
    }
    board->listener_count = 0;
}

void bootstrap_board_close(struct bootstrap_board *board) {
    bootstrap_board_stop_listening(board);
    while (board->calls) {
        struct bootstrap_call *next = board->calls->next;
        free_call(board->calls);
        board->calls = next;
    }
    free(board->polled);
    board->polled = NULL;
    board->polled_capacity = 0;
}
