/* One connection: the handshake, then sealed messages, each with its length in front. It reads no
 * byte beyond the message in hand, so its socket can pass to a transport between two messages. */
#include "bootstrap/loop.h"

#include <errno.h>
#include <unistd.h>

union descriptor_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

void bootstrap_conn_fail(struct bootstrap_conn *conn, int error) {
    if (conn->state == BOOTSTRAP_OVER)
        return;
    conn->error = errno = error;
    if (error)
        base_format(conn->why, sizeof conn->why, "%m");
    conn->state = BOOTSTRAP_OVER;
}

static void refuse(struct bootstrap_conn *conn, const char *why) {
    base_format(conn->why, sizeof conn->why, "%s", why);
    bootstrap_conn_fail(conn, 0);
}

static void flush(struct bootstrap_conn *conn) {
    while (queue_length(&conn->out) && conn->state != BOOTSTRAP_OVER) {
        struct iovec piece = {queue_front(&conn->out), queue_length(&conn->out)};
        struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
        union descriptor_space space = {0};
        if (conn->fd_to_send >= 0) {
            space.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)),
                                            .cmsg_level = SOL_SOCKET,
                                            .cmsg_type = SCM_RIGHTS};
            memcpy(CMSG_DATA(&space.header), &conn->fd_to_send, sizeof(int));
            message.msg_control = &space;
            message.msg_controllen = sizeof space;
        }
        ssize_t sent = sendmsg(conn->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0) {
            if (errno != EAGAIN && errno != EINTR)
                bootstrap_conn_fail(conn, errno);
            return;
        }
        conn->fd_to_send = -1;
        queue_drop(&conn->out, (size_t)sent);
    }
    if (conn->closing)
        conn->state = BOOTSTRAP_OVER;
}

static void send_raw(struct bootstrap_conn *conn, const uint8_t *bytes, size_t length) {
    if (!queue_push(&conn->out, bytes, length))
        bootstrap_conn_fail(conn, ENOMEM);
    flush(conn);
}

static void keep_descriptors(struct bootstrap_conn *conn, struct msghdr *message) {
    const struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
        if (conn->received_fd >= 0)
            close(conn->received_fd);
        memcpy(&conn->received_fd, CMSG_DATA(header) + at, sizeof(int));
        conn->received_fd = BASE_OWN(conn->received_fd);
    }
}

/* Whether conn->in holds `length` bytes, after reading towards that. */
static bool fill(struct bootstrap_conn *conn, size_t length) {
    size_t missing = length - MIN(length, queue_length(&conn->in));
    if (!missing)
        return true;
    struct iovec piece = {queue_extend(&conn->in, missing), missing};
    if (!piece.iov_base) {
        bootstrap_conn_fail(conn, ENOMEM);
        return false;
    }
    union descriptor_space space;
    struct msghdr message = {
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space};
    base_fork_hold();
    ssize_t got = BASE_MAY_OPEN(recvmsg(conn->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
    if (got > 0)
        keep_descriptors(conn, &message);
    base_fork_allow();
    conn->dropped_fd |= got > 0 && (message.msg_flags & MSG_CTRUNC);
    if (got == 0)
        refuse(conn, "the other end closed the connection");
    else if (got < 0 && errno != EAGAIN && errno != EINTR)
        bootstrap_conn_fail(conn, errno);
    conn->in.end -= (uint32_t)(missing - (size_t)MAX(got, 0));
    return queue_length(&conn->in) == length;
}

void bootstrap_conn_begin(struct bootstrap_conn *conn) {
    conn->state = BOOTSTRAP_GREETING;
    if (conn->cipher.role == BOOTSTRAP_CALLER)
        send_raw(conn, conn->cipher.hellos[BOOTSTRAP_CALLER], BOOTSTRAP_HELLO_BYTES);
}

static void send_proof(struct bootstrap_conn *conn) {
    uint8_t proof[BOOTSTRAP_PROOF_BYTES];
    bootstrap_cipher_prove(&conn->cipher, proof);
    send_raw(conn, proof, sizeof proof);
}

static bool take_hello(struct bootstrap_conn *conn) {
    if (!fill(conn, BOOTSTRAP_HELLO_BYTES))
        return false;
    bool understood = bootstrap_cipher_greet(&conn->cipher, queue_front(&conn->in), conn->why);
    queue_drop(&conn->in, BOOTSTRAP_HELLO_BYTES);
    conn->state = BOOTSTRAP_PROVING;
    /* Answered even when not understood, so that the caller can name both releases. */
    if (conn->cipher.role == BOOTSTRAP_LISTENER)
        send_raw(conn, conn->cipher.hellos[BOOTSTRAP_LISTENER], BOOTSTRAP_HELLO_BYTES);
    if (!understood) {
        bootstrap_conn_fail(conn, 0);
    } else if (conn->cipher.role == BOOTSTRAP_LISTENER) {
        if (conn->choose_key)
            conn->choose_key(conn);
        send_proof(conn);
    }
    return true;
}

static bool take_proof(struct bootstrap_conn *conn) {
    if (!fill(conn, BOOTSTRAP_PROOF_BYTES))
        return false;
    if (!bootstrap_cipher_verify(&conn->cipher, queue_front(&conn->in))) {
        refuse(conn,
               "the Braid that answered there belongs to another job, or is done with this one");
        return false;
    }
    queue_drop(&conn->in, BOOTSTRAP_PROOF_BYTES);
    conn->state = BOOTSTRAP_PROVEN;
    if (conn->cipher.role == BOOTSTRAP_CALLER)
        send_proof(conn);
    if (conn->state == BOOTSTRAP_PROVEN && conn->handler->proven)
        conn->handler->proven(conn);
    return true;
}

static bool take_message(struct bootstrap_conn *conn) {
    uint32_t length;
    if (!fill(conn, sizeof length))
        return false;
    memcpy(&length, queue_front(&conn->in), sizeof length);
    if (length > BOOTSTRAP_MESSAGE_MAX + BOOTSTRAP_SEAL_BYTES) {
        refuse(conn, "a message was longer than the protocol allows");
        return false;
    }
    if (!fill(conn, sizeof length + length))
        return false;
    uint8_t *sealed = queue_front(&conn->in) + sizeof length;
    if (!bootstrap_cipher_open(&conn->cipher, sealed, length)) {
        refuse(conn, "a message was altered on its way");
        return false;
    }
    struct reader message = reader_on(sealed, length - BOOTSTRAP_SEAL_BYTES);
    if (conn->handler->message)
        conn->handler->message(conn, &message);
    queue_drop(&conn->in, sizeof length + length);
    return true;
}

void bootstrap_conn_serve(struct bootstrap_conn *conn) {
    if (conn->state == BOOTSTRAP_CONNECTING) {
        int error = 0;
        socklen_t size = sizeof error;
        (void)getsockopt(conn->fd, SOL_SOCKET, SO_ERROR, &error, &size);
        if (error)
            bootstrap_conn_fail(conn, error);
        else
            bootstrap_conn_begin(conn);
    }
    flush(conn);
    for (bool more = true; more && conn->state != BOOTSTRAP_OVER && !conn->closing;)
        more = conn->state == BOOTSTRAP_GREETING  ? take_hello(conn)
               : conn->state == BOOTSTRAP_PROVING ? take_proof(conn)
                                                  : take_message(conn);
}

void bootstrap_conn_send(struct bootstrap_conn *conn, const struct writer *message, int fd) {
    uint32_t length = (uint32_t)message->used + BOOTSTRAP_SEAL_BYTES;
    bool too_long = message->failed || message->used > BOOTSTRAP_MESSAGE_MAX;
    uint8_t *room = too_long ? NULL : queue_extend(&conn->out, sizeof length + length);
    if (!room) {
        bootstrap_conn_fail(conn, too_long ? EMSGSIZE : ENOMEM);
        return;
    }
    memcpy(room, &length, sizeof length);
    bootstrap_cipher_seal(&conn->cipher, message->bytes, message->used, room + sizeof length);
    if (fd >= 0)
        conn->fd_to_send = fd;
    flush(conn);
}

void bootstrap_conn_send_byte(struct bootstrap_conn *conn, uint8_t byte) {
    bootstrap_conn_send(conn, &(struct writer){.bytes = &byte, .size = 1, .used = 1}, -1);
}

void bootstrap_conn_close(struct bootstrap_conn *conn) {
    conn->closing = true;
    flush(conn);
}

bool bootstrap_conn_source(const struct bootstrap_conn *conn, struct fabric_address *address) {
    struct sockaddr_storage own = {0};
    return getsockname(conn->fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0 &&
           fabric_address_from_socket((struct sockaddr *)&own, address);
}

int bootstrap_conn_detach(struct bootstrap_conn *conn) {
    int fd = conn->state == BOOTSTRAP_PROVEN && !queue_length(&conn->out) ? conn->fd : -1;
    if (fd >= 0)
        conn->fd = -1;
    conn->closing = true;
    conn->state = BOOTSTRAP_OVER;
    return fd;
}
