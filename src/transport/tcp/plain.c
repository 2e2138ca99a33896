/* Puts and control messages as frames on a stream socket. Everything queued leaves in one system
 * call, and a small frame arrives in one; the body of a large one is read straight into its place.
 */
#include "transport/tcp/frame.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    QUEUE_DEPTH = 32,
    INBOX_BYTES = 20 << 10,
    READS_PER_POLL = 4, /* so that sending gets its turn under a flood */
};

struct outgoing {
    struct tcp_frame frame;
    const uint8_t *body;
    uint8_t ctrl_msg[TRANSPORT_CTRL_MSG_MAX];
};

struct tcp_path {
    struct transport_path base;
    struct outgoing queue[QUEUE_DEPTH];
    uint32_t head, tail;
    size_t head_sent; /* bytes of the oldest frame that the kernel has taken */
    int send_error;

    struct tcp_frame arriving; /* a put whose body is still coming, if its length is not 0 */
    uint32_t arrived;
    bool dropping;
    uint32_t inbox_used;
    uint8_t inbox[INBOX_BYTES];
};

static struct outgoing *enqueue(struct transport_path *base, uint32_t tag, uint32_t length) {
    struct tcp_path *path = (struct tcp_path *)base;
    if (path->tail - path->head == QUEUE_DEPTH)
        return NULL;
    struct outgoing *entry = &path->queue[path->tail++ % QUEUE_DEPTH];
    entry->frame = (struct tcp_frame){tag, length};
    return entry;
}

static bool tcp_put(struct transport_path *path, const struct transport_put *put) {
    struct outgoing *entry =
        transport_admit_put(path, put) ? enqueue(path, put->tag, put->length) : NULL;
    if (!entry)
        return false;
    entry->body = put->bytes;
    path->congested |= put->length >= TCP_UNSENT_BYTES / 2;
    return true;
}

static bool tcp_ctrl_msg(struct transport_path *path, const uint8_t *ctrl_msg, uint32_t length) {
    struct outgoing *entry =
        transport_admit_ctrl_msg(path, length) ? enqueue(path, TCP_CTRL_MSG_TAG, length) : NULL;
    if (entry)
        entry->body = memcpy(entry->ctrl_msg, ctrl_msg, length);
    return entry;
}

static bool tcp_pad(struct transport_path *base) {
    static uint8_t zeros[TCP_PAD_BYTES];
    const struct tcp_path *path = (struct tcp_path *)base;
    if (path->tail - path->head >= TCP_PADS_QUEUED_MAX || transport_is_broken(base))
        return false;
    enqueue(base, TCP_PAD_TAG, sizeof zeros)->body = zeros;
    return true;
}

static bool tcp_flush(struct transport_path *base) {
    struct tcp_path *path = (struct tcp_path *)base;
    if (path->head == path->tail || path->send_error)
        return true;

    struct iovec pieces[2 * QUEUE_DEPTH];
    struct msghdr message = {.msg_iov = pieces};
    size_t skip = path->head_sent;
    for (uint32_t i = path->head; i != path->tail; i++) {
        const struct outgoing *entry = &path->queue[i % QUEUE_DEPTH];
        size_t *count = &message.msg_iovlen;
        *count += tcp_add_piece(&pieces[*count], &entry->frame, sizeof entry->frame, &skip);
        *count += tcp_add_piece(&pieces[*count], entry->body, entry->frame.length, &skip);
    }
    ssize_t sent = sendmsg(base->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) {
        /* The poll reports it, once it has delivered what the other end sent before it went. */
        if (errno != EAGAIN && errno != EINTR)
            path->send_error = errno;
        return path->send_error;
    }
    path->head_sent += (size_t)sent;
    while (path->head != path->tail) {
        size_t whole =
            sizeof(struct tcp_frame) + path->queue[path->head % QUEUE_DEPTH].frame.length;
        if (path->head_sent < whole)
            return false;
        path->head_sent -= whole;
        path->head++;
    }
    base->congested = false;
    return true;
}

/* Where the rest of the arriving put goes, or NULL if it is not wanted. */
static uint8_t *place(struct tcp_path *path, const struct transport_sink *sink) {
    if (!path->arriving.length || path->dropping)
        return NULL;
    uint8_t *start = sink->locate(sink->owner, path->arriving.tag, path->arriving.length);
    path->dropping = !start;
    return start ? start + path->arrived : NULL;
}

static void advance(struct tcp_path *path, const struct transport_sink *sink, uint32_t bytes) {
    path->arrived += bytes;
    if (path->arrived < path->arriving.length)
        return;
    if (path->arriving.tag != TCP_PAD_TAG)
        sink->on_put(sink->owner, path->arriving.tag, path->arriving.length);
    path->arriving.length = path->arrived = 0;
    path->dropping = false;
}

/* Takes what it can from the front of `bytes`, and returns how much that was. */
static uint32_t take(struct tcp_path *path, const struct transport_sink *sink, const uint8_t *bytes,
                     uint32_t available) {
    struct tcp_frame frame;
    if (path->arriving.length) {
        uint32_t length = MIN(available, path->arriving.length - path->arrived);
        uint8_t *to = place(path, sink);
        if (to)
            memcpy(to, bytes, length);
        advance(path, sink, length);
        return length;
    }
    if (available < sizeof frame)
        return 0;
    memcpy(&frame, bytes, sizeof frame);
    if (!tcp_frame_is_well_formed(frame)) {
        transport_break(&path->base, "the peer sent a malformed message");
        return 0;
    }
    if (frame.tag != TCP_CTRL_MSG_TAG) {
        path->arriving = frame;
        path->dropping = frame.tag == TCP_PAD_TAG;
        return sizeof frame;
    }
    if (available < sizeof frame + frame.length)
        return 0;
    sink->on_ctrl_msg(sink->owner, bytes + sizeof frame, frame.length);
    return sizeof frame + frame.length;
}

static void empty_inbox(struct tcp_path *path, const struct transport_sink *sink) {
    uint32_t at = 0;
    for (uint32_t taken = 1; taken && at < path->inbox_used && !transport_is_broken(&path->base);
         at += taken)
        taken = take(path, sink, path->inbox + at, path->inbox_used - at);
    path->inbox_used -= at;
    memmove(path->inbox, path->inbox + at, path->inbox_used);
}

/* Returns the bytes read. `more` says whether the socket may hold others. */
static size_t read_once(struct tcp_path *path, const struct transport_sink *sink, bool *more) {
    uint8_t *direct = place(path, sink);
    size_t wanted = direct ? path->arriving.length - path->arrived : 0;
    /* A large put is likely followed by another: take its header, and leave its body for later. */
    size_t spare = direct ? sizeof(struct tcp_frame) : INBOX_BYTES - path->inbox_used;
    struct iovec pieces[] = {{direct, wanted}, {path->inbox + path->inbox_used, spare}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 2};
    ssize_t got = direct ? recvmsg(path->base.fd, &message, MSG_DONTWAIT)
                         : recv(path->base.fd, pieces[1].iov_base, spare, MSG_DONTWAIT);
    *more = got > 0 && (size_t)got == wanted + spare;
    if (got == 0)
        transport_break(&path->base, "the peer closed the connection");
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        errno = path->send_error;
    if (got < 0 && errno)
        transport_break(&path->base, "%m");
    if (got <= 0)
        return 0;

    size_t placed = MIN((size_t)got, wanted);
    if (placed)
        advance(path, sink, (uint32_t)placed);
    path->inbox_used += (uint32_t)((size_t)got - placed);
    empty_inbox(path, sink);
    return (size_t)got;
}

static bool tcp_poll(struct transport_path *base, const struct transport_sink *sink,
                     bool thorough) {
    (void)thorough;
    size_t total = 0;
    bool more = true;
    for (int i = 0; i < READS_PER_POLL && more && !transport_is_broken(base); i++)
        total += read_once((struct tcp_path *)base, sink, &more);
    return total > 0;
}

static void tcp_close(struct transport_path *path) {
    tcp_socket_close(path->fd);
    free(path);
}

struct transport_path *tcp_plain_open(int fd) {
    static const struct transport_ops ops = {"tcp",     tcp_put, tcp_ctrl_msg, tcp_flush, tcp_poll,
                                             tcp_close, tcp_pad, tcp_count,    NULL};
    struct tcp_path *path = calloc(1, sizeof *path);
    if (!path) {
        close(fd);
        return NULL;
    }
    tcp_socket_tune(fd);
    path->base.ops = &ops;
    path->base.fd = fd;
    path->base.pad_bytes = TCP_PAD_BYTES;
    return &path->base;
}
