/* An event loop: listeners and authenticated connections, all served by one thread without
 * blocking, so that a stranger who connects and says nothing delays nobody. Only that thread may
 * use a loop. */
#pragma once

#include "base/queue.h"
#include "bootstrap/cipher.h"
#include "fabric/fabric.h"

enum {
    BOOTSTRAP_MESSAGE_MAX = 4 << 20,
    BOOTSTRAP_LISTENERS_MAX = 2 + FABRIC_NICS_MAX,
    BOOTSTRAP_SAFE_PACKET = 1280, /* what IPv6 demands of every link */
};

struct bootstrap_conn;

/* Any of these may be NULL. They may dial, send, close and detach. */
struct bootstrap_handler {
    void (*proven)(struct bootstrap_conn *conn); /* both ends hold the key */
    void (*message)(struct bootstrap_conn *conn, struct reader *message);
    void (*ended)(struct bootstrap_conn *conn); /* not by its owner; see `why`. It is then freed */
};

/* For a listener with several keys. Once the caller has said hello, it may change the cipher's. */
typedef void bootstrap_key_chooser(struct bootstrap_conn *conn);

enum bootstrap_state {
    BOOTSTRAP_CONNECTING,
    BOOTSTRAP_GREETING,
    BOOTSTRAP_PROVING,
    BOOTSTRAP_PROVEN,
    BOOTSTRAP_OVER
};

struct bootstrap_conn {
    struct bootstrap_conn *next;
    const struct bootstrap_handler *handler;
    void *owner;
    uint32_t label;   /* the owner's; an accepted connection starts with its listener's */
    int64_t deadline; /* for the handshake */
    enum bootstrap_state state;
    struct fabric_address caller; /* of an accepted connection */
    int received_fd; /* a descriptor that came with a message, for the handler to take; or -1 */
    bool dropped_fd; /* one came, and this process had no room for it */
    int error;       /* the errno value that ended it, if one did */
    char why[BASE_TEXT_MAX];

    int fd, fd_to_send;
    bool closing;
    bootstrap_key_chooser *choose_key;
    struct bootstrap_cipher cipher;
    struct queue in, out;
};

struct bootstrap_listener {
    int fd;
    uint32_t label;
    uint32_t device; /* the index of the one that it is tied to; or 0 */
};

/* Fill in the first three fields to accept connections, and zero the rest. */
struct bootstrap_loop {
    const struct bootstrap_handler *handler;
    void *owner;
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    bootstrap_key_chooser *choose_key; /* or NULL */
    struct bootstrap_listener listeners[BOOTSTRAP_LISTENERS_MAX];
    uint32_t listener_count;
    struct bootstrap_conn *conns; /* the newest first */
    atomic_int starved; /* EMFILE or ENFILE, while connections cannot be accepted for that reason */
    struct pollfd *polled;
    uint32_t polled_capacity;
};

/* Where to dial: an abstract socket of this network namespace if `local` is not 0, else TCP. */
struct bootstrap_place {
    uint64_t local;
    struct fabric_address address;
    uint16_t port;
    const struct fabric_nic *through;  /* leave by this device; NULL lets the kernel route */
    const struct fabric_address *from; /* or NULL */
    uint32_t packet_max;               /* in bytes, both ways; 0 leaves it to the devices */
};

/* Listens on a free TCP port of every address, within BRAID_PORTS. `fabric`, this node's, may be
 * NULL. */
result bootstrap_loop_listen(struct bootstrap_loop *loop, const struct fabric *fabric,
                             uint16_t *port);
/* After that, for devices that are new in `fabric`. */
void bootstrap_loop_listen_on_devices(struct bootstrap_loop *loop, const struct fabric *fabric,
                                      uint16_t port);
/* Listens on that port of `address`, or with NULL of every address. On failure, see errno. */
bool bootstrap_loop_listen_at(struct bootstrap_loop *loop, const struct fabric_address *address,
                              uint16_t port);
/* Reads a port from 1 to 65535, and returns the text after it; NULL if there is none. */
const char *bootstrap_port_parse(const char *text, uint16_t *port);
/* While this stays the same, bootstrap_loop_listen would open the same kind of listeners. */
uint64_t bootstrap_listen_conditions(const struct fabric *fabric);
/* Listens on the local socket of that name. The second logs no failure. */
result bootstrap_loop_listen_local(struct bootstrap_loop *loop, uint64_t name);
bool bootstrap_loop_try_local(struct bootstrap_loop *loop, uint64_t name);
/* NULL only when memory has run out; any other failure reaches the handler. */
struct bootstrap_conn *bootstrap_loop_dial(struct bootstrap_loop *loop,
                                           const struct bootstrap_place *place, const uint8_t *key,
                                           int64_t deadline,
                                           const struct bootstrap_handler *handler, void *owner);
/* The same over a connected socket, which it takes over. */
struct bootstrap_conn *bootstrap_loop_dial_over(struct bootstrap_loop *loop, int fd,
                                                const uint8_t *key,
                                                const struct bootstrap_handler *handler,
                                                void *owner);
/* A socket that is connected to the local listener of that name, and does not block; or -1. */
int bootstrap_connect_local(uint64_t name);
/* Waits until something happens, `wake_fd` (or -1) turns readable, or `until`; then serves. */
void bootstrap_loop_serve(struct bootstrap_loop *loop, int wake_fd, int64_t until);
void bootstrap_loop_stop_listening(struct bootstrap_loop *loop);
void bootstrap_loop_close(struct bootstrap_loop *loop);

/* `fd`, unless it is -1, travels with the message on a local connection, and must stay open till
 * then. */
void bootstrap_conn_send(struct bootstrap_conn *conn, const struct writer *message, int fd);
void bootstrap_conn_send_byte(struct bootstrap_conn *conn, uint8_t byte);
/* Sends what is queued, then closes. The handler hears no more of the connection. */
void bootstrap_conn_close(struct bootstrap_conn *conn);
/* Ends the connection and gives away its socket; -1 if that has failed, or still has a message to
 * send.
 */
int bootstrap_conn_detach(struct bootstrap_conn *conn);

/* Whether the other end's kernel has accepted it, as it does for a process that is stopped. */
static inline bool bootstrap_conn_is_accepted(const struct bootstrap_conn *conn) {
    return conn->state != BOOTSTRAP_CONNECTING && conn->state != BOOTSTRAP_OVER;
}

/* After the first, the second says whether that kernel has answered in the last three seconds. */
void bootstrap_conn_watch_host(const struct bootstrap_conn *conn);
bool bootstrap_conn_host_answers(const struct bootstrap_conn *conn);
/* This end's address. False if it has none. */
bool bootstrap_conn_source(const struct bootstrap_conn *conn, struct fabric_address *address);
/* The largest packet that is known to pass; or 0. */
uint32_t bootstrap_conn_path_mtu(const struct bootstrap_conn *conn);
/* Whether the kernel keeps having to send again, or has had packets with a gap before them. */
bool bootstrap_conn_is_losing_packets(const struct bootstrap_conn *conn);

/* For this folder. */
void bootstrap_conn_begin(struct bootstrap_conn *conn);
void bootstrap_conn_serve(struct bootstrap_conn *conn);
void bootstrap_conn_fail(struct bootstrap_conn *conn, int error);
