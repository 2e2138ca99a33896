/* A put is one memcpy into the receiver's memory, followed by an entry in a shared queue: the
 * shape of an RDMA write with immediate. */
#include "transport/admit.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { QUEUE_DEPTH = 128, CTRL_MSG_TAG = 1 << TRANSPORT_TAG_BITS };

struct entry {
    _Alignas(64) _Atomic uint32_t number; /* its place in the stream, from 1; written last */
    uint32_t tag, length;
    uint8_t ctrl_msg[TRANSPORT_CTRL_MSG_MAX];
};

struct direction {
    _Alignas(64) _Atomic uint32_t taken;
    _Alignas(64) _Atomic uint32_t closed; /* by the end that takes; on a line that stays cached */
    struct entry entries[QUEUE_DEPTH];
};

_Static_assert(2 * sizeof(struct direction) <= TRANSPORT_SHM_BYTES, "both queues fit");

struct shm_path {
    struct transport_path base;
    struct direction *mapping, *out, *in;
    uint32_t sent, room_until, taken;
};

static bool peer_has_closed(const struct shm_path *path) {
    return atomic_load_explicit(&path->out->closed, memory_order_acquire);
}

static struct entry *next_free(struct shm_path *path) {
    /* The poll reports it, once it has delivered what the other end sent before it went. */
    if (peer_has_closed(path))
        return NULL;
    if (path->sent == path->room_until)
        path->room_until =
            atomic_load_explicit(&path->out->taken, memory_order_acquire) + QUEUE_DEPTH;
    return path->sent == path->room_until ? NULL : &path->out->entries[path->sent % QUEUE_DEPTH];
}

static bool send_entry(struct shm_path *path, uint32_t tag, uint8_t *to, const uint8_t *bytes,
                       uint32_t length) {
    struct entry *entry = next_free(path);
    if (!entry)
        return false;
    memcpy(to ? to : entry->ctrl_msg, bytes, length);
    entry->tag = tag;
    entry->length = length;
    atomic_store_explicit(&entry->number, ++path->sent, memory_order_release);
    return true;
}

static bool shm_put(struct transport_path *path, const struct transport_put *put) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): a target's address is always a number */
    uint8_t *to = (uint8_t *)(uintptr_t)(put->target->address + put->offset);
    return transport_admit_put(path, put) &&
           send_entry((struct shm_path *)path, put->tag, to, put->bytes, put->length);
}

static bool shm_ctrl_msg(struct transport_path *path, const uint8_t *ctrl_msg, uint32_t length) {
    return transport_admit_ctrl_msg(path, length) &&
           send_entry((struct shm_path *)path, CTRL_MSG_TAG, NULL, ctrl_msg, length);
}

static bool shm_flush(struct transport_path *path) {
    (void)path;
    return true;
}

static bool has_hung_up(int lifeline) {
    uint8_t byte;
    return recv(lifeline, &byte, 1, MSG_DONTWAIT) >= 0 || (errno != EAGAIN && errno != EINTR);
}

static bool shm_poll(struct transport_path *base, const struct transport_sink *sink,
                     bool thorough) {
    struct shm_path *path = (struct shm_path *)base;
    /* Asked first: whatever the other end sent before it went is then in the queue. */
    bool closed = peer_has_closed(path);
    bool gone = thorough && base->fd >= 0 && has_hung_up(base->fd);
    uint32_t before = path->taken;
    while (path->taken - before < QUEUE_DEPTH && !transport_is_broken(base)) {
        const struct entry *entry = &path->in->entries[path->taken % QUEUE_DEPTH];
        if (atomic_load_explicit(&entry->number, memory_order_acquire) != path->taken + 1)
            break;
        uint32_t tag = entry->tag;
        uint32_t length = entry->length;
        if (transport_put_fits(tag, length))
            sink->on_put(sink->owner, tag, length);
        else if (tag == CTRL_MSG_TAG && transport_ctrl_msg_fits(length))
            sink->on_ctrl_msg(sink->owner, entry->ctrl_msg, length);
        else
            transport_break(base, "the peer sent a malformed message");
        path->taken++;
    }
    if (closed)
        transport_break(base, "the peer closed the connection");
    if (gone)
        transport_break(base, "the peer's process has ended");
    if (path->taken == before)
        return false;
    atomic_store_explicit(&path->in->taken, path->taken, memory_order_release);
    return true;
}

static void shm_close(struct transport_path *base) {
    struct shm_path *path = (struct shm_path *)base;
    atomic_store_explicit(&path->in->closed, true, memory_order_release);
    munmap(path->mapping, TRANSPORT_SHM_BYTES);
    if (base->fd >= 0)
        close(base->fd);
    free(path);
}

struct transport_path *transport_shm_open(int memfd, enum transport_shm_side side, int lifeline) {
    static const struct transport_ops ops = {"shm",     shm_put, shm_ctrl_msg, shm_flush, shm_poll,
                                             shm_close, NULL,    NULL,         NULL};
    struct shm_path *path = calloc(1, sizeof *path);
    struct direction *queues =
        path ? mmap(NULL, TRANSPORT_SHM_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0)
             : MAP_FAILED;
    if (queues == MAP_FAILED) {
        free(path);
        if (lifeline >= 0)
            close(lifeline);
        return NULL;
    }
    (void)madvise(queues, TRANSPORT_SHM_BYTES, MADV_DONTFORK);
    *path = (struct shm_path){.base = {.ops = &ops, .fd = lifeline},
                              .mapping = queues,
                              .out = &queues[side == TRANSPORT_SHM_SECOND],
                              .in = &queues[side == TRANSPORT_SHM_FIRST]};
    return &path->base;
}
