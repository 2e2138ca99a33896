/* A TCP path whose socket is served by a thread of a shared pool, as a NIC would serve it. One core
 * copies only so much through the kernel, so a fast link needs several streams, each on its own.
 *
 * The path's owner and the pump pass messages through two queues, each with one writer. The pump
 * runs an ordinary TCP path inside. */
#include "wire/admit.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/queue.h"

/* Waking a thread takes longer than sending a slot does, so it stays up between those of a burst.
 */
#define SPIN_AFTER_PUT (500 * MICROSECOND)

enum { PUMPS_MAX = 16, PATHS_EACH_MAX = 256, QUEUE_DEPTH = 64 };

struct message {
    const uint8_t *bytes; /* of a put that goes out */
    uint32_t tag, length;
    bool is_note;
    uint8_t note[WIRE_NOTE_MAX];
};

struct handover {
    _Alignas(64) atomic_uint written;
    _Alignas(64) atomic_uint read;
    struct message messages[QUEUE_DEPTH];
};

struct pump_path {
    struct wire_path base;
    struct pump *pump;
    unsigned rung_for;
    struct handover out, in;
    struct wire_sink sink; /* the owner's; the pump uses only `locate` */
    atomic_bool has_sink;
    atomic_bool failed;  /* `inner` has broken, and all that came before is in the queue */
    atomic_uint flushed; /* messages that the kernel has whole */

    /* The pump's. */
    struct wire_path *inner;
    struct queue overflow; /* arrivals that `in` had no room for */
    int64_t handed;        /* bytes of puts that `inner` still has */
    bool backed_up, saw_put;
    /* This pass has asked where a put goes. That is work only if bytes came: the sender of the rest
     * may be waiting for this core. */
    bool located;
};

struct pump {
    pthread_t thread;
    pthread_mutex_t lock; /* held while it serves the paths; never while it waits */
    atomic_uint wanting;  /* threads that want the lock */
    int bell;
    atomic_bool roused, stopping;
    uint32_t count;
    struct pump_path *paths[PATHS_EACH_MAX];
    struct wire_thread load; /* far from the lock, which it takes all the time */
};

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static struct pump *pumps[PUMPS_MAX];

static struct message *next_free(struct handover *handover) {
    unsigned written = atomic_load_explicit(&handover->written, memory_order_relaxed);
    return written - atomic_load_explicit(&handover->read, memory_order_acquire) < QUEUE_DEPTH
               ? &handover->messages[written % QUEUE_DEPTH]
               : NULL;
}

static const struct message *next_full(struct handover *handover) {
    unsigned read = atomic_load_explicit(&handover->read, memory_order_relaxed);
    return read != handover->written ? &handover->messages[read % QUEUE_DEPTH] : NULL;
}

/* The pump's side. */

static uint8_t *locate(void *owner, uint32_t tag, uint32_t length) {
    struct pump_path *path = owner;
    path->located = true;
    return path->sink.locate(path->sink.owner, tag, length);
}

static void hand_over(struct pump_path *path, const struct message *message) {
    struct message *entry = queue_length(&path->overflow) ? NULL : next_free(&path->in);
    if (entry) {
        memcpy(entry, message, offsetof(struct message, note) + message->is_note * message->length);
        path->in.written++;
    } else if (!queue_push(&path->overflow, message, sizeof *message)) {
        wire_break(path->inner, "this process is out of memory");
    }
}

static void landed(void *owner, uint32_t tag, uint32_t length) {
    hand_over(owner, &(struct message){.tag = tag, .length = length});
}

static void noted(void *owner, const uint8_t *note, uint32_t length) {
    struct message message = {.length = length, .is_note = true};
    memcpy(message.note, note, length);
    hand_over(owner, &message);
}

static void pump_out(struct pump_path *path) {
    struct wire_path *inner = path->inner;
    for (const struct message *message; (message = next_full(&path->out)); path->out.read++) {
        struct wire_put put = {
            .bytes = message->bytes, .length = message->length, .tag = message->tag};
        if (message->is_note ? !inner->ops->note(inner, message->note, message->length)
                             : !inner->ops->put(inner, &put))
            break;
        path->saw_put |= !message->is_note;
        path->handed += message->is_note ? 0 : message->length;
    }
    path->backed_up = !inner->ops->flush(inner);
    if (path->backed_up)
        return;
    wire_count_unsent(&path->base, -path->handed);
    path->handed = 0;
    atomic_store_explicit(&path->flushed, path->out.read, memory_order_release);
}

static void pump_in(struct pump_path *path) {
    struct message *entry;
    while (queue_length(&path->overflow) && (entry = next_free(&path->in))) {
        memcpy(entry, queue_front(&path->overflow), sizeof *entry);
        queue_drop(&path->overflow, sizeof *entry);
        path->in.written++;
    }
    if (queue_length(&path->overflow) || !path->has_sink)
        return;
    if (wire_is_broken(path->inner))
        path->failed = true;
    else if (path->inner->ops->poll(path->inner, &(struct wire_sink){locate, landed, noted, path},
                                    false))
        path->saw_put |= path->located;
}

/* Returns whether any put moved. */
static bool serve(struct pump *pump) {
    bool busy = false;
    for (uint32_t i = 0; i < pump->count; i++) {
        struct pump_path *path = pump->paths[i];
        path->saw_put = path->located = false;
        if (!path->failed) {
            pump_out(path);
            pump_in(path);
        }
        busy |= path->saw_put;
    }
    return busy;
}

static void sleep_until_needed(struct pump *pump) {
    struct pollfd fds[1 + PATHS_EACH_MAX] = {{.fd = pump->bell, .events = POLLIN}};
    nfds_t count = 1;
    int patience = -1;
    pump->load.asleep = true;
    pthread_mutex_lock(&pump->lock);
    for (uint32_t i = 0; i < pump->count; i++) {
        struct pump_path *path = pump->paths[i];
        if (path->failed)
            continue;
        if (!path->has_sink || queue_length(&path->overflow) || wire_is_broken(path->inner))
            patience = patience ? 1 : 0;
        else
            fds[count++] = (struct pollfd){path->inner->fd,
                                           (short)(POLLIN | (path->backed_up ? POLLOUT : 0)), 0};
        if (!path->backed_up && next_full(&path->out))
            patience = 0;
    }
    pthread_mutex_unlock(&pump->lock);
    eventfd_t rings;
    if (poll(fds, count, patience) > 0 && fds[0].revents)
        (void)eventfd_read(pump->bell, &rings);
    pump->load.asleep = false;
}

static void *run(void *argument) {
    struct pump *pump = argument;
    struct base_spinner spinner = {0};
    base_prefer_fast_cores();
    for (int64_t busy_at = 0; !pump->stopping;) {
        bool busy = false;
        if (!pump->wanting) {
            pthread_mutex_lock(&pump->lock);
            busy = serve(pump);
            pthread_mutex_unlock(&pump->lock);
        }
        int64_t now = base_now();
        if (busy || (pump->roused && atomic_exchange(&pump->roused, false)))
            busy_at = now;
        else if (now - busy_at < SPIN_AFTER_PUT)
            base_spin(&spinner, now, now - busy_at);
        else
            sleep_until_needed(pump);
    }
    return NULL;
}

/* The owner's side. */

static bool pump_put(struct wire_path *base, const struct wire_put *put) {
    struct pump_path *path = (struct pump_path *)base;
    struct message *message = wire_admit_put(base, put) ? next_free(&path->out) : NULL;
    if (!message)
        return false;
    message->bytes = put->bytes;
    message->tag = put->tag;
    message->length = put->length;
    message->is_note = false;
    wire_count_unsent(base, put->length);
    path->out.written++;
    return true;
}

static bool pump_note(struct wire_path *base, const uint8_t *note, uint32_t length) {
    struct pump_path *path = (struct pump_path *)base;
    struct message *message = wire_admit_note(base, length) ? next_free(&path->out) : NULL;
    if (!message)
        return false;
    memcpy(message->note, note, length);
    message->length = length;
    message->is_note = true;
    path->out.written++;
    return true;
}

/* A heartbeat costs less to send than the pump does to wake. */
static bool flush_here(struct pump_path *path) {
    struct pump *pump = path->pump;
    if (!pump->load.asleep || path->base.unsent || pthread_mutex_trylock(&pump->lock) != 0)
        return false;
    pump_out(path);
    pump_in(path); /* which is how a send that failed comes to light */
    bool settled =
        !path->backed_up && !queue_length(&path->overflow) && !wire_is_broken(path->inner);
    pthread_mutex_unlock(&pump->lock);
    return settled && path->flushed == path->out.written;
}

static bool pump_flush(struct wire_path *base) {
    struct pump_path *path = (struct pump_path *)base;
    if (path->flushed == path->out.written || path->failed ||
        (path->rung_for != path->out.written && flush_here(path)))
        return true;
    if (path->rung_for != path->out.written && path->pump->load.asleep)
        (void)eventfd_write(path->pump->bell, 1);
    path->rung_for = path->out.written;
    return false;
}

static void pump_rouse(struct wire_path *base) {
    struct pump *pump = ((struct pump_path *)base)->pump;
    if (!atomic_exchange(&pump->roused, true))
        (void)eventfd_write(pump->bell, 1);
}

static bool pump_poll(struct wire_path *base, const struct wire_sink *sink, bool thorough) {
    struct pump_path *path = (struct pump_path *)base;
    bool any = false;
    (void)thorough;
    if (!path->has_sink) {
        path->sink = *sink;
        path->has_sink = true;
    }
    bool failed = path->failed;
    for (const struct message *message; !wire_is_broken(base) && (message = next_full(&path->in));
         path->in.read++) {
        any = true;
        if (message->is_note)
            sink->noted(sink->owner, message->note, message->length);
        else
            sink->landed(sink->owner, message->tag, message->length);
    }
    if (failed)
        wire_break(base, "%s", path->inner->fault);
    return any;
}

static void lock_pump(struct pump *pump) {
    pump->wanting++;
    pthread_mutex_lock(&pump->lock);
    pump->wanting--;
}

static void unlock_pump(struct pump *pump) {
    pthread_mutex_unlock(&pump->lock);
    (void)eventfd_write(pump->bell, 1);
}

/* Taking the lock waits only for system calls that do not block. */
static void pump_close(struct wire_path *base) {
    struct pump_path *path = (struct pump_path *)base;
    struct pump *pump = path->pump;
    lock_pump(pump);
    for (uint32_t i = 0; i < pump->count; i++)
        if (pump->paths[i] == path)
            pump->paths[i] = pump->paths[--pump->count];
    unlock_pump(pump);
    wire_count_unsent(base, -base->unsent);
    path->inner->ops->close(path->inner);
    queue_free(&path->overflow);
    free(path);
}

static struct pump *start_pump(void) {
    struct pump *pump = calloc(1, sizeof *pump);
    if (!pump)
        return NULL;
    pthread_mutex_init(&pump->lock, NULL);
    pump->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (pump->bell >= 0 && base_thread_start("braid-tcp", run, pump, &pump->thread) == OK)
        return pump;
    if (pump->bell >= 0)
        close(pump->bell);
    free(pump);
    return NULL;
}

static bool attach(struct pump_path *path, uint32_t number) {
    pthread_mutex_lock(&starting);
    struct pump **entry = &pumps[number % PUMPS_MAX];
    struct pump *pump = path->pump = *entry = *entry ? *entry : start_pump();
    pthread_mutex_unlock(&starting);
    if (!pump)
        return false;
    path->base.thread = &pump->load;
    lock_pump(pump);
    bool room = pump->count < PATHS_EACH_MAX;
    if (room)
        pump->paths[pump->count++] = path;
    unlock_pump(pump);
    return room;
}

struct wire_path *wire_pump_open(int fd, uint32_t number) {
    static const struct wire_ops ops = {"pump",     pump_put,  pump_note,
                                        pump_flush, pump_poll, pump_close};
    struct wire_path *inner = wire_tcp_open(fd);
    struct pump_path *path = inner ? aligned_alloc(_Alignof(struct pump_path), sizeof *path) : NULL;
    if (path) {
        memset(path, 0, sizeof *path);
        path->base.ops = &ops;
        path->base.fd = -1;
        path->base.rouse = pump_rouse;
        path->inner = inner;
    }
    if (path && attach(path, number))
        return &path->base;
    if (inner)
        inner->ops->close(inner);
    free(path);
    return NULL;
}

void wire_pumps_stop(void) {
    pthread_mutex_lock(&starting);
    for (uint32_t i = 0; i < PUMPS_MAX; i++) {
        if (!pumps[i] || atomic_exchange(&pumps[i]->stopping, true))
            continue;
        (void)eventfd_write(pumps[i]->bell, 1);
        pthread_join(pumps[i]->thread, NULL);
    }
    pthread_mutex_unlock(&starting);
}
