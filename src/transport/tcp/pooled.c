/* A TCP path whose socket is served by the pool, as a NIC would serve it. One core copies only so
 * much through the kernel, so a fast link needs several streams, and each peer a thread.
 *
 * The path's owner and the pool pass messages through two queues, each with one writer at a time.
 * The pool runs an ordinary TCP path inside. */
#include "transport/admit.h"

#include <stdlib.h>

#include "base/queue.h"
#include "transport/tcp/pool.h"
#include "transport/tcp/tcp.h"

enum { QUEUE_DEPTH = 64 };

struct message {
    const uint8_t *bytes; /* of a put that goes out; NULL for a pad */
    uint32_t tag, length;
    bool is_ctrl_msg;
    uint8_t ctrl_msg[TRANSPORT_CTRL_MSG_MAX];
};

struct handover {
    _Alignas(64) atomic_uint written;
    _Alignas(64) atomic_uint read;
    struct message messages[QUEUE_DEPTH];
};

struct pooled_path {
    struct transport_path base;
    struct tcp_job *job;
    _Atomic int64_t *workers_unsent;
    unsigned queued; /* messages in `out`, of which the pool sees those that were flushed */
    struct handover out, in;
    struct transport_sink sink; /* the owner's; the pool uses only `locate` */
    atomic_bool has_sink;
    atomic_bool failed;     /* `inner` has broken, and all that came before is in the queue */
    atomic_uint flushed;    /* messages that the kernel has whole */
    _Atomic int64_t unsent; /* this path's part of its thread's */

    /* The pool's. */
    _Alignas(64) struct transport_path *inner;
    struct queue overflow; /* arrivals that `in` had no room for */
    int64_t handed;        /* bytes of puts that `inner` still has */
    /* This poll has asked where a put goes. That is work only if bytes came: the sender of the rest
     * may be waiting for this core. */
    bool located;
};

static void count_unsent(struct pooled_path *path, int64_t bytes) {
    if (!bytes)
        return;
    atomic_fetch_add_explicit(&path->unsent, bytes, memory_order_relaxed);
    atomic_fetch_add_explicit(path->workers_unsent, bytes, memory_order_relaxed);
}

static struct message *next_free(struct handover *handover, unsigned written) {
    return written - atomic_load_explicit(&handover->read, memory_order_acquire) < QUEUE_DEPTH
               ? &handover->messages[written % QUEUE_DEPTH]
               : NULL;
}

static const struct message *next_full(struct handover *handover) {
    unsigned read = atomic_load_explicit(&handover->read, memory_order_relaxed);
    return read != handover->written ? &handover->messages[read % QUEUE_DEPTH] : NULL;
}

/* The pool's side. */

static uint8_t *locate(void *owner, uint32_t tag, uint32_t length) {
    struct pooled_path *path = owner;
    path->located = true;
    return path->sink.locate(path->sink.owner, tag, length);
}

static struct message *next_arrival(struct pooled_path *path) {
    return next_free(&path->in, atomic_load_explicit(&path->in.written, memory_order_relaxed));
}

static void hand_over(struct pooled_path *path, const struct message *message) {
    struct message *entry = queue_length(&path->overflow) ? NULL : next_arrival(path);
    if (entry) {
        memcpy(entry, message,
               offsetof(struct message, ctrl_msg) + message->is_ctrl_msg * message->length);
        path->in.written++;
    } else if (!queue_push(&path->overflow, message, sizeof *message)) {
        transport_break(path->inner, "this process is out of memory");
    }
}

static void on_put(void *owner, uint32_t tag, uint32_t length) {
    hand_over(owner, &(struct message){.tag = tag, .length = length});
}

static void on_ctrl_msg(void *owner, const uint8_t *ctrl_msg, uint32_t length) {
    struct message message = {.length = length, .is_ctrl_msg = true};
    memcpy(message.ctrl_msg, ctrl_msg, length);
    hand_over(owner, &message);
}

static bool pass_down(struct transport_path *inner, const struct message *message) {
    if (message->is_ctrl_msg)
        return inner->ops->ctrl_msg(inner, message->ctrl_msg, message->length);
    if (!message->bytes)
        return inner->ops->pad(inner);
    struct transport_put put = {
        .bytes = message->bytes, .length = message->length, .tag = message->tag};
    return inner->ops->put(inner, &put);
}

static bool send_queued(void *context, bool *finished) {
    struct pooled_path *path = context;
    struct transport_path *inner = path->inner;
    int64_t handed = path->handed;
    for (const struct message *message; (message = next_full(&path->out)); path->out.read++) {
        if (!pass_down(inner, message))
            break;
        path->handed += message->is_ctrl_msg ? 0 : message->length;
    }
    bool moved = path->handed != handed;
    bool sent = inner->ops->flush(inner);
    *finished = transport_is_broken(inner) || (sent && !next_full(&path->out));
    if (!sent)
        return moved;
    moved = path->handed;
    count_unsent(path, -path->handed);
    path->handed = 0;
    atomic_store_explicit(&path->flushed, path->out.read, memory_order_release);
    return moved;
}

static bool receive_arrivals(void *context, bool *finished) {
    struct pooled_path *path = context;
    while (queue_length(&path->overflow)) {
        struct message *entry = next_arrival(path);
        if (!entry)
            break;
        memcpy(entry, queue_front(&path->overflow), sizeof *entry);
        queue_drop(&path->overflow, sizeof *entry);
        path->in.written++;
    }
    *finished = !queue_length(&path->overflow);
    if (!*finished || !path->has_sink)
        return false;
    struct transport_sink sink = {locate, on_put, on_ctrl_msg, path};
    path->located = false;
    bool read =
        !transport_is_broken(path->inner) && path->inner->ops->poll(path->inner, &sink, false);
    *finished = !queue_length(&path->overflow);
    if (transport_is_broken(path->inner) && *finished)
        path->failed = true;
    return read && path->located;
}

/* The owner's side. */

static bool pooled_put(struct transport_path *base, const struct transport_put *put) {
    struct pooled_path *path = (struct pooled_path *)base;
    struct message *message =
        transport_admit_put(base, put) ? next_free(&path->out, path->queued) : NULL;
    if (!message)
        return false;
    message->bytes = put->bytes;
    message->tag = put->tag;
    message->length = put->length;
    message->is_ctrl_msg = false;
    count_unsent(path, put->length);
    path->queued++;
    return true;
}

static bool pooled_ctrl_msg(struct transport_path *base, const uint8_t *ctrl_msg, uint32_t length) {
    struct pooled_path *path = (struct pooled_path *)base;
    struct message *message =
        transport_admit_ctrl_msg(base, length) ? next_free(&path->out, path->queued) : NULL;
    if (!message)
        return false;
    memcpy(message->ctrl_msg, ctrl_msg, length);
    message->length = length;
    message->is_ctrl_msg = true;
    path->queued++;
    return true;
}

static bool pooled_pad(struct transport_path *base) {
    struct pooled_path *path = (struct pooled_path *)base;
    bool has_room = path->queued - path->flushed < TCP_PADS_QUEUED_MAX;
    struct message *message =
        has_room && !transport_is_broken(base) ? next_free(&path->out, path->queued) : NULL;
    if (!message)
        return false;
    message->bytes = NULL;
    message->length = 0;
    message->is_ctrl_msg = false;
    path->queued++;
    return true;
}

/* This touches only the socket, which the kernel guards. */
static bool pooled_count(const struct transport_path *base, struct transport_packets *packets) {
    const struct transport_path *inner = ((const struct pooled_path *)base)->inner;
    return inner->ops->count(inner, packets);
}

/* What was queued together is shown together, so that it leaves in one system call. */
static bool pooled_flush(struct transport_path *base) {
    struct pooled_path *path = (struct pooled_path *)base;
    if (atomic_load_explicit(&path->out.written, memory_order_relaxed) != path->queued) {
        atomic_store_explicit(&path->out.written, path->queued, memory_order_release);
        tcp_pool_ask_to_send(path->job);
        tcp_pool_do_if_alone(path->job, true);
    }
    return path->flushed == path->queued || path->failed;
}

static bool pooled_poll(struct transport_path *base, const struct transport_sink *sink,
                        bool thorough) {
    struct pooled_path *path = (struct pooled_path *)base;
    (void)thorough;
    if (!path->has_sink) {
        path->sink = *sink;
        path->has_sink = true;
    }
    bool any = tcp_pool_do_if_alone(path->job, false);
    bool failed = path->failed;
    for (; !transport_is_broken(base); path->in.read++) {
        const struct message *message = next_full(&path->in);
        if (!message)
            break;
        any = true;
        if (message->is_ctrl_msg)
            sink->on_ctrl_msg(sink->owner, message->ctrl_msg, message->length);
        else
            sink->on_put(sink->owner, message->tag, message->length);
    }
    if (failed)
        transport_break(base, "%s", path->inner->fault);
    return any;
}

static void pooled_close(struct transport_path *base) {
    struct pooled_path *path = (struct pooled_path *)base;
    tcp_pool_remove(path->job);
    count_unsent(path, -path->unsent);
    path->inner->ops->close(path->inner);
    queue_free(&path->overflow);
    free(path);
}

struct transport_path *tcp_pooled_open(int fd, uint32_t worker, bool urgent) {
    static const struct transport_ops ops = {"pooled tcp", pooled_put,   pooled_ctrl_msg,
                                             pooled_flush, pooled_poll,  pooled_close,
                                             pooled_pad,   pooled_count, NULL};
    static const struct tcp_duties duties = {send_queued, receive_arrivals};
    struct transport_path *inner = tcp_plain_open(fd);
    struct pooled_path *path =
        inner ? aligned_alloc(_Alignof(struct pooled_path), sizeof *path) : NULL;
    if (path) {
        memset(path, 0, sizeof *path);
        path->base.ops = &ops;
        path->base.fd = urgent ? fd : -1;
        path->base.pad_bytes = inner->pad_bytes;
        path->inner = inner;
        path->job = tcp_pool_add(worker, urgent ? -1 : fd, &duties, path, &path->workers_unsent);
        path->base.load = path->workers_unsent;
    }
    if (path && path->job)
        return &path->base;
    if (inner)
        inner->ops->close(inner);
    free(path);
    return NULL;
}
