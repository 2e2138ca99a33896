/* A TCP path whose every byte is encrypted and authenticated. Records are sealed and opened side by
 * side, and leave and land in order. A put is opened in the path's own memory, and reaches its
 * place only once it is authentic. */
#include "transport/tcp/record.h"

#include <errno.h>
#include <sodium.h>

enum {
    QUEUE_DEPTH = 16,
    /* With this much queued, all the threads have work. */
    CONGESTED_BYTES = 768 << 10,
    /* What one flush or poll works through, so that the owner's other paths get their turns. */
    BYTES_PER_TURN = 512 << 10,
};

#define FORGED "a message was altered on its way"
#define NO_MEMORY "this process is out of memory"

/* The counts are the records' numbers, which are too wide ever to repeat. */
struct direction {
    uint8_t key[TRANSPORT_KEY_BYTES];
    uint64_t oldest, next; /* the records between these have had their tasks started */
    struct tcp_record records[QUEUE_DEPTH];
};

struct sealed_path {
    struct transport_path base;
    struct direction out, in;
    size_t queued;      /* bytes of bodies, on the way out */
    size_t oldest_sent; /* bytes of the oldest record that the kernel has taken */
    int send_error;

    uint8_t head[TCP_HEAD_BYTES];
    size_t head_arrived;
    struct tcp_record *arriving; /* its head is open, and its body still coming; or NULL */
    size_t body_arrived;
    /* Why nothing more will be read. It breaks the path once all before it has been delivered. */
    char ending[BASE_TEXT_MAX];
};

static struct tcp_record *record_at(struct direction *direction, uint64_t number) {
    return &direction->records[number % QUEUE_DEPTH];
}

static bool is_full(const struct direction *direction) {
    return direction->next - direction->oldest == QUEUE_DEPTH;
}

static struct tcp_record *begin_record(struct direction *direction) {
    struct tcp_record *record = record_at(direction, direction->next);
    record->key = direction->key;
    record->number = direction->next;
    return record;
}

static bool enqueue(struct transport_path *base, struct tcp_frame frame, const uint8_t *body) {
    struct sealed_path *path = (struct sealed_path *)base;
    if (is_full(&path->out))
        return false;
    struct tcp_record *record = begin_record(&path->out);
    record->frame = frame;
    if (!tcp_record_make_room(record)) {
        transport_break(base, NO_MEMORY);
        return false;
    }
    /* A control message's bytes are the caller's again at once. */
    record->source =
        frame.tag == TCP_CTRL_MSG_TAG ? memcpy(record->body, body, frame.length) : body;
    tcp_record_start_sealing(record);
    path->out.next++;
    path->queued += frame.length;
    base->congested = path->queued >= CONGESTED_BYTES;
    return true;
}

static bool sealed_put(struct transport_path *path, const struct transport_put *put) {
    return transport_admit_put(path, put) &&
           enqueue(path, (struct tcp_frame){put->tag, put->length}, put->bytes);
}

static bool sealed_ctrl_msg(struct transport_path *path, const uint8_t *ctrl_msg, uint32_t length) {
    return transport_admit_ctrl_msg(path, length) &&
           enqueue(path, (struct tcp_frame){TCP_CTRL_MSG_TAG, length}, ctrl_msg);
}

static bool sealed_pad(struct transport_path *base) {
    static uint8_t zeros[TCP_PAD_BYTES];
    const struct direction *out = &((struct sealed_path *)base)->out;
    return out->next - out->oldest < TCP_PADS_QUEUED_MAX && !transport_is_broken(base) &&
           enqueue(base, (struct tcp_frame){TCP_PAD_TAG, sizeof zeros}, zeros);
}

/* Describes the unsent bytes of the first records that are sealed. Returns the count of pieces. */
static size_t gather(struct sealed_path *path, struct iovec pieces[2 * QUEUE_DEPTH]) {
    size_t count = 0;
    size_t bytes = 0;
    size_t skip = path->oldest_sent;
    for (uint64_t i = path->out.oldest; i != path->out.next && bytes < BYTES_PER_TURN; i++) {
        struct tcp_record *record = record_at(&path->out, i);
        /* What is ready leaves before this thread takes on any sealing. */
        if (count ? !record->task.done : !tcp_cipher_task_finish(&record->task))
            break;
        count += tcp_add_piece(&pieces[count], record->head, sizeof record->head, &skip);
        count += tcp_add_piece(&pieces[count], record->body, tcp_record_body_bytes(record), &skip);
        bytes += record->frame.length;
    }
    return count;
}

static void count_sent(struct sealed_path *path, size_t bytes) {
    path->oldest_sent += bytes;
    for (; path->out.oldest != path->out.next; path->out.oldest++) {
        const struct tcp_record *record = record_at(&path->out, path->out.oldest);
        size_t whole = sizeof record->head + tcp_record_body_bytes(record);
        if (path->oldest_sent < whole)
            break;
        path->oldest_sent -= whole;
        path->queued -= record->frame.length;
    }
    path->base.congested = path->queued >= CONGESTED_BYTES;
}

static bool sealed_flush(struct transport_path *base) {
    struct sealed_path *path = (struct sealed_path *)base;
    struct iovec pieces[2 * QUEUE_DEPTH];
    if (path->out.oldest == path->out.next || path->send_error)
        return true;
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = gather(path, pieces)};
    ssize_t sent =
        message.msg_iovlen ? sendmsg(base->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) : 0;
    /* The poll reports it, once it has delivered what the other end sent before it went. */
    if (sent < 0 && errno != EAGAIN && errno != EINTR)
        path->send_error = errno;
    count_sent(path, (size_t)MAX(sent, 0));
    return path->out.oldest == path->out.next || path->send_error;
}

/* The path is made again too soon for the warning of a lost one, and this is worth knowing. */
static const char *tell_of_forgery(void) {
    static atomic_flag told = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&told))
        base_warn("outside the fabric, " FORGED
                  ". It was not used, and is sent again by a new connection; look for faulty "
                  "equipment or an intruder on that network");
    return FORGED;
}

static void stop_reading(struct sealed_path *path, const char *why) {
    base_format(path->ending, sizeof path->ending, "%s", why);
}

static void take_head(struct sealed_path *path) {
    struct tcp_record *record = begin_record(&path->in);
    path->head_arrived = path->body_arrived = 0;
    if (!tcp_record_open_head(record, path->head))
        stop_reading(path, tell_of_forgery());
    else if (!tcp_frame_is_well_formed(record->frame))
        stop_reading(path, "the peer sent a malformed message");
    else if (!tcp_record_make_room(record))
        stop_reading(path, NO_MEMORY);
    else
        path->arriving = record;
}

/* Reads towards the end of the arriving body, and of the head after it. Returns the bytes read, and
 * `more` says whether the socket may hold others. */
static size_t read_once(struct sealed_path *path, bool *more) {
    *more = false;
    if (path->head_arrived == sizeof path->head && !is_full(&path->in))
        take_head(path);
    if (path->ending[0] || path->head_arrived == sizeof path->head)
        return 0;
    struct tcp_record *record = path->arriving;
    size_t missing = record ? tcp_record_body_bytes(record) - path->body_arrived : 0;
    struct iovec pieces[] = {
        {record ? record->body + path->body_arrived : NULL, missing},
        {path->head + path->head_arrived, sizeof path->head - path->head_arrived}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = COUNT_OF(pieces)};
    ssize_t got = recvmsg(path->base.fd, &message, MSG_DONTWAIT);
    if (got == 0)
        stop_reading(path, "the peer closed the connection");
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        errno = path->send_error;
    if (got < 0 && errno)
        base_format(path->ending, sizeof path->ending, "%m");
    if (got <= 0)
        return 0;

    size_t of_body = MIN((size_t)got, missing);
    path->body_arrived += of_body;
    path->head_arrived += (size_t)got - of_body;
    if (record && of_body == missing) {
        tcp_record_start_opening(record);
        path->in.next++;
        path->arriving = NULL;
    }
    *more = path->head_arrived == sizeof path->head;
    return (size_t)got;
}

static void hand_over(const struct tcp_record *record, const struct transport_sink *sink) {
    struct tcp_frame frame = record->frame;
    if (frame.tag == TCP_CTRL_MSG_TAG) {
        sink->on_ctrl_msg(sink->owner, record->body, frame.length);
    } else if (frame.tag != TCP_PAD_TAG) {
        uint8_t *place = sink->locate(sink->owner, frame.tag, frame.length);
        if (place)
            memcpy(place, record->body, frame.length);
        sink->on_put(sink->owner, frame.tag, frame.length);
    }
}

/* Returns the bytes of the records that it delivered. */
static size_t deliver(struct sealed_path *path, const struct transport_sink *sink) {
    size_t bytes = 0;
    while (path->in.oldest != path->in.next && bytes < BYTES_PER_TURN &&
           !transport_is_broken(&path->base)) {
        struct tcp_record *record = record_at(&path->in, path->in.oldest);
        if (!tcp_cipher_task_finish(&record->task))
            break;
        if (record->is_authentic)
            hand_over(record, sink);
        else
            transport_break(&path->base, "%s", tell_of_forgery());
        bytes += record->frame.length;
        path->in.oldest++;
    }
    return bytes;
}

static bool sealed_poll(struct transport_path *base, const struct transport_sink *sink,
                        bool thorough) {
    struct sealed_path *path = (struct sealed_path *)base;
    size_t bytes = 0;
    (void)thorough;
    for (bool more = !transport_is_broken(base); more && bytes < BYTES_PER_TURN;)
        bytes += read_once(path, &more);
    bytes += deliver(path, sink);
    if (path->ending[0] && path->in.oldest == path->in.next)
        transport_break(base, "%s", path->ending);
    return bytes > 0;
}

static void end_direction(struct direction *direction) {
    for (uint64_t i = direction->next; i-- > direction->oldest;)
        tcp_cipher_task_cancel(&record_at(direction, i)->task);
    for (uint32_t i = 0; i < QUEUE_DEPTH; i++)
        tcp_record_free(&direction->records[i]);
    sodium_memzero(direction->key, sizeof direction->key);
}

static void sealed_close(struct transport_path *base) {
    struct sealed_path *path = (struct sealed_path *)base;
    end_direction(&path->out);
    end_direction(&path->in);
    tcp_socket_close(base->fd);
    free(path);
}

struct transport_path *transport_tcp_open_sealed(int fd, const struct transport_tcp_keys *keys) {
    static const struct transport_ops ops = {"sealed tcp", sealed_put,  sealed_ctrl_msg,
                                             sealed_flush, sealed_poll, sealed_close,
                                             sealed_pad,   tcp_count,   NULL};
    struct sealed_path *path = calloc(1, sizeof *path);
    if (!path) {
        tcp_socket_close(fd);
        return NULL;
    }
    tcp_cipher_pool_start();
    tcp_socket_tune(fd);
    memcpy(path->out.key, keys->out, sizeof path->out.key);
    memcpy(path->in.key, keys->in, sizeof path->in.key);
    path->base.ops = &ops;
    path->base.fd = fd;
    path->base.pad_bytes = TCP_PAD_BYTES;
    return &path->base;
}
