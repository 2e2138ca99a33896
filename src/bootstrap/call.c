/* One call: the handshake, then sealed messages, each with its length in front. It reads no byte
 * beyond the message in hand, so its socket can pass to a wire between two messages. */
#include "bootstrap/board.h"

#include <errno.h>
#include <unistd.h>

union descriptor_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

void bootstrap_call_fail(struct bootstrap_call *call, int error) {
    if (call->state == BOOTSTRAP_OVER)
        return;
    call->error = errno = error;
    if (error)
        base_format(call->why, sizeof call->why, "%m");
    call->state = BOOTSTRAP_OVER;
}

static void refuse(struct bootstrap_call *call, const char *why) {
    base_format(call->why, sizeof call->why, "%s", why);
    bootstrap_call_fail(call, 0);
}

static void flush(struct bootstrap_call *call) {
    while (queue_length(&call->out) && call->state != BOOTSTRAP_OVER) {
        struct iovec piece = {queue_front(&call->out), queue_length(&call->out)};
        struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
        union descriptor_space space = {0};
        if (call->fd_to_send >= 0) {
            space.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)),
                                            .cmsg_level = SOL_SOCKET,
                                            .cmsg_type = SCM_RIGHTS};
            memcpy(CMSG_DATA(&space.header), &call->fd_to_send, sizeof(int));
            message.msg_control = &space;
            message.msg_controllen = sizeof space;
        }
        ssize_t sent = sendmsg(call->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0) {
            if (errno != EAGAIN && errno != EINTR)
                bootstrap_call_fail(call, errno);
            return;
        }
        call->fd_to_send = -1;
        queue_drop(&call->out, (size_t)sent);
    }
    if (call->hanging_up)
        call->state = BOOTSTRAP_OVER;
}

static void send_raw(struct bootstrap_call *call, const uint8_t *bytes, size_t length) {
    if (!queue_push(&call->out, bytes, length))
        bootstrap_call_fail(call, ENOMEM);
    flush(call);
}

static void keep_descriptors(struct bootstrap_call *call, struct msghdr *message) {
    const struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
        if (call->received_fd >= 0)
            close(call->received_fd);
        memcpy(&call->received_fd, CMSG_DATA(header) + at, sizeof(int));
        (void)BASE_OWN(call->received_fd);
    }
}

/* Whether call->in holds `length` bytes, after reading towards that. */
static bool fill(struct bootstrap_call *call, size_t length) {
    size_t missing = length - MIN(length, queue_length(&call->in));
    if (!missing)
        return true;
    struct iovec piece = {queue_extend(&call->in, missing), missing};
    if (!piece.iov_base) {
        bootstrap_call_fail(call, ENOMEM);
        return false;
    }
    union descriptor_space space;
    struct msghdr message = {
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space};
    base_fork_hold();
    ssize_t got = recvmsg(call->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got > 0)
        keep_descriptors(call, &message);
    base_fork_allow();
    call->dropped_fd |= got > 0 && (message.msg_flags & MSG_CTRUNC);
    if (got == 0)
        refuse(call, "the other end closed the connection");
    else if (got < 0 && errno != EAGAIN && errno != EINTR)
        bootstrap_call_fail(call, errno);
    call->in.end -= (uint32_t)(missing - (size_t)MAX(got, 0));
    return queue_length(&call->in) == length;
}

void bootstrap_call_begin(struct bootstrap_call *call) {
    call->state = BOOTSTRAP_GREETING;
    if (call->cipher.role == BOOTSTRAP_CALLER)
        send_raw(call, call->cipher.hellos[BOOTSTRAP_CALLER], BOOTSTRAP_HELLO_BYTES);
}

static void send_proof(struct bootstrap_call *call) {
    uint8_t proof[BOOTSTRAP_PROOF_BYTES];
    bootstrap_cipher_prove(&call->cipher, proof);
    send_raw(call, proof, sizeof proof);
}

static bool take_hello(struct bootstrap_call *call) {
    if (!fill(call, BOOTSTRAP_HELLO_BYTES))
        return false;
    bool understood = bootstrap_cipher_greet(&call->cipher, queue_front(&call->in), call->why);
    queue_drop(&call->in, BOOTSTRAP_HELLO_BYTES);
    call->state = BOOTSTRAP_PROVING;
    /* Answered even when not understood, so that the caller can name both releases. */
    if (call->cipher.role == BOOTSTRAP_LISTENER)
        send_raw(call, call->cipher.hellos[BOOTSTRAP_LISTENER], BOOTSTRAP_HELLO_BYTES);
    if (!understood)
        bootstrap_call_fail(call, 0);
    else if (call->cipher.role == BOOTSTRAP_LISTENER)
        send_proof(call);
    return true;
}

static bool take_proof(struct bootstrap_call *call) {
    if (!fill(call, BOOTSTRAP_PROOF_BYTES))
        return false;
    if (!bootstrap_cipher_verify(&call->cipher, queue_front(&call->in))) {
        refuse(call, "the Braid that answered there belongs to another job");
        return false;
    }
    queue_drop(&call->in, BOOTSTRAP_PROOF_BYTES);
    call->state = BOOTSTRAP_PROVEN;
    if (call->cipher.role == BOOTSTRAP_CALLER)
        send_proof(call);
    if (call->state == BOOTSTRAP_PROVEN && call->handler->proven)
        call->handler->proven(call);
    return true;
}

static bool take_message(struct bootstrap_call *call) {
    uint32_t length;
    if (!fill(call, sizeof length))
        return false;
    memcpy(&length, queue_front(&call->in), sizeof length);
    if (length > BOOTSTRAP_MESSAGE_MAX + BOOTSTRAP_SEAL_BYTES) {
        refuse(call, "a message was longer than the protocol allows");
        return false;
    }
    if (!fill(call, sizeof length + length))
        return false;
    uint8_t *sealed = queue_front(&call->in) + sizeof length;
    if (!bootstrap_cipher_open(&call->cipher, sealed, length)) {
        refuse(call, "a message was altered on its way");
        return false;
    }
    struct reader message = reader_on(sealed, length - BOOTSTRAP_SEAL_BYTES);
    if (call->handler->message)
        call->handler->message(call, &message);
    queue_drop(&call->in, sizeof length + length);
    return true;
}

void bootstrap_call_serve(struct bootstrap_call *call) {
    if (call->state == BOOTSTRAP_CONNECTING) {
        int error = 0;
        socklen_t size = sizeof error;
        (void)getsockopt(call->fd, SOL_SOCKET, SO_ERROR, &error, &size);
        if (error)
            bootstrap_call_fail(call, error);
        else
            bootstrap_call_begin(call);
    }
    flush(call);
    for (bool more = true; more && call->state != BOOTSTRAP_OVER && !call->hanging_up;)
        more = call->state == BOOTSTRAP_GREETING  ? take_hello(call)
               : call->state == BOOTSTRAP_PROVING ? take_proof(call)
                                                  : take_message(call);
}

void bootstrap_call_send(struct bootstrap_call *call, const struct writer *message, int fd) {
    uint32_t length = (uint32_t)message->used + BOOTSTRAP_SEAL_BYTES;
    bool too_long = message->failed || message->used > BOOTSTRAP_MESSAGE_MAX;
    uint8_t *room = too_long ? NULL : queue_extend(&call->out, sizeof length + length);
    if (!room) {
        bootstrap_call_fail(call, too_long ? EMSGSIZE : ENOMEM);
        return;
    }
    memcpy(room, &length, sizeof length);
    bootstrap_cipher_seal(&call->cipher, message->bytes, message->used, room + sizeof length);
    if (fd >= 0)
        call->fd_to_send = fd;
    flush(call);
}

void bootstrap_call_hang_up(struct bootstrap_call *call) {
    call->hanging_up = true;
    flush(call);
}

int bootstrap_call_detach(struct bootstrap_call *call) {
    int fd = call->state == BOOTSTRAP_PROVEN && !queue_length(&call->out) ? call->fd : -1;
    if (fd >= 0)
        call->fd = -1;
    call->hanging_up = true;
    call->state = BOOTSTRAP_OVER;
    return fd;
}
