/* One interface over shared memory, TCP and verbs.
 *
 * A path is one reliable connection between two processes. It carries puts, which land in memory
 * that the receiver named beforehand, and control messages, which are a few bytes handed over as
 * they arrive. Both arrive in the order of sending. Nothing blocks: a path that is full says so.
 * One thread at a time uses a path. */
#pragma once

#include "base/base.h"
#include "fabric/fabric.h"

enum {
    TRANSPORT_CTRL_MSG_MAX = 496,
    TRANSPORT_PUT_MAX = 1 << 20,
    /* A put over verbs, from or to memory that is not registered. */
    TRANSPORT_STAGED_MAX = 132 << 10,
    TRANSPORT_TAG_BITS = 24,
    TRANSPORT_DOMAINS_MAX = 16, /* RDMA devices in one process */
};

/* Plain numbers, since a device that comes back has them rewritten while paths read them. */
struct transport_keys {
    _Atomic uint32_t opening; /* of the device that they belong to, or 0; stored last */
    _Atomic uint32_t local, remote;
};

/* Memory that puts read or write, with its keys for each RDMA device that it is registered with. */
struct transport_region {
    uint8_t *base;
    size_t size;
    struct transport_keys keys[TRANSPORT_DOMAINS_MAX];
};

/* What a sender must know of the receiver's memory. Over shared memory, `address` is where the
 * sender has mapped it. A key is 0 where the memory is not registered. */
struct transport_target {
    uint64_t address;
    uint32_t keys[TRANSPORT_DOMAINS_MAX];
};

/* The bytes must stay unchanged until the receiver has them, or the path is closed. */
struct transport_put {
    const uint8_t *bytes; /* inside `region` */
    uint32_t length;      /* from 1 to TRANSPORT_PUT_MAX */
    uint32_t tag;
    const struct transport_region *region;
    const struct transport_target *target;
    uint64_t offset; /* from the target's address */
    bool confirm;    /* count it in the path's `confirmed`, if the path keeps that */
};

/* Where a path hands what arrives. None of these may call the path back. */
struct transport_sink {
    /* Where a put goes, or NULL to drop it; where the transport cannot write it directly. It is
     * asked again for each piece of a put, so the owner may withdraw the memory between polls. A
     * put that was dropped still counts as landed. */
    uint8_t *(*locate)(void *owner, uint32_t tag, uint32_t length);
    void (*on_put)(void *owner, uint32_t tag, uint32_t length);
    void (*on_ctrl_msg)(void *owner, const uint8_t *ctrl_msg, uint32_t length);
    void *owner;
};

/* Running counts of what has been sent, which wrap. `lost` falls when a packet turns out to have
 * arrived after all. */
struct transport_packets {
    uint32_t sent, lost;
    int64_t since_acknowledged; /* the time since the other host last acknowledged any */
};

struct transport_path;

struct transport_ops {
    const char *name;
    /* These two queue the message and return true, or return false if there is no room now or the
     * path is broken. A message that is empty or too long breaks it. */
    bool (*put)(struct transport_path *path, const struct transport_put *put);
    bool (*ctrl_msg)(struct transport_path *path, const uint8_t *ctrl_msg, uint32_t length);
    /* Starts what is queued on its way. Returns true once the path needs no more such calls. */
    bool (*flush)(struct transport_path *path);
    /* Delivers what has arrived, and returns whether anything had. A `thorough` poll may spend a
     * system call on finding out whether the other end is still there. */
    bool (*poll)(struct transport_path *path, const struct transport_sink *sink, bool thorough);
    /* Frees the path. This is the fence: afterwards it neither writes nor reads any region. Over
     * shared memory the sender does the writing, and finishes a put that it has begun. */
    void (*close)(struct transport_path *path);
    /* Queues `pad_bytes` that the other end drops unseen, so that there are large packets to count.
     * False if enough is queued already. NULL where there is no network. */
    bool (*pad)(struct transport_path *path);
    /* Asks the kernel for this path's own counts. NULL where it has none. */
    bool (*count)(const struct transport_path *path, struct transport_packets *packets);
    /* Before the owner sleeps on `fd`, which paths may share. It says whether that may have been
     * readable since it last asked. False if it must poll them all once more, and then ask again.
     * NULL where `fd` needs no such care. */
    bool (*arm)(struct transport_path *path, bool was_readable);
};

struct transport_path {
    const struct transport_ops *ops;
    int fd;                    /* turns readable when a poll is worth while, or -1 */
    char fault[BASE_TEXT_MAX]; /* empty until the path breaks; then it only needs closing */
    /* The owner's to set: what it queues now can wait, and need not make the other end's `fd`
     * readable. */
    bool hushed;
    /* It has enough queued to keep busy. More could go sooner by another path. */
    bool congested;
    /* The NIC itself tells when a put has arrived, and a poll then adds its bytes here. */
    bool confirms;
    uint64_t confirmed;
    /* A hint of the bytes that a new put would wait behind, on this path and others; or NULL. */
    const _Atomic int64_t *load;
    uint32_t pad_bytes;
    /* Equal, unless it is 0, for paths whose packets are only counted together, by their device. */
    uint32_t counters;
};

static inline bool transport_is_broken(const struct transport_path *path) {
    return path->fault[0] != '\0';
}

/* Records the first fault of a path. */
void transport_break(struct transport_path *path, const char *format, ...) PRINTF_LIKE(2, 3);

/* Some transports have work that is done apart from a path's `ops`, and threads that help with it.
 * The paths' owner does its share by these two calls, between its turns of flushing and polling,
 * and holding no lock. Any thread may. They return whether bytes of a put moved. */
bool transport_progress_receives(int64_t now);
bool transport_progress_sends(int64_t now);
/* Before the first path is opened. While the owner is held up, those threads call `turn`, which
 * should poll and flush the paths in its place unless another thread is doing so. */
void transport_start(void (*turn)(void));
/* Ends those threads, as the process exits. */
void transport_stop(void);

/* One core copies only so much through the kernel, so a fast link takes several TCP streams. */
struct transport_tcp_stream {
    uint8_t threads; /* that share the streams to its peer; 0 for a lone stream */
    uint8_t number;  /* among those streams */
    bool for_bulk;   /* it is not the first on its link, and small slots leave it alone */
};

/* Zero it once, and pass the same for all the streams to one peer. */
struct transport_tcp_peer {
    uint32_t number;
};

/* Whether a process with that many peers gains by several streams to each. */
bool transport_tcp_suits_streams(uint32_t peers);
/* `speed` is a link's, in Mbit/s. */
bool transport_tcp_outruns_a_stream(uint32_t speed);
/* For one of `processes` that share `cores`. It is 0 where one stream is enough. */
uint32_t transport_tcp_usual_threads(uint32_t cores, uint32_t processes, uint32_t speed);
/* Takes over a connected socket. NULL if memory has run out. With `threads`, the first `locate`
 * that the path is polled with may be called on any thread, at any time until the close. One thread
 * at a time may call this. */
struct transport_path *transport_tcp_open(int fd, struct transport_tcp_stream stream,
                                          struct transport_tcp_peer *peer);

enum { TRANSPORT_KEY_BYTES = 32 };
/* One end's `out` is the other's `in`. No key may ever serve another path or direction. */
struct transport_tcp_keys {
    uint8_t out[TRANSPORT_KEY_BYTES], in[TRANSPORT_KEY_BYTES];
};
/* Takes over a connected socket, for a path that encrypts and authenticates all that it carries. It
 * breaks at the first byte that is not the other end's. NULL if memory has run out. */
struct transport_path *transport_tcp_open_sealed(int fd, const struct transport_tcp_keys *keys);

/* A shared-memory path lives in the first TRANSPORT_SHM_BYTES of a zeroed memfd, which stays the
 * caller's. It takes over `lifeline`, a socket whose closing shows that the other end has gone.
 * TRANSPORT_SHM_LOOP, with no lifeline (-1), joins a process to itself. NULL, with errno, on
 * failure. */
enum { TRANSPORT_SHM_BYTES = 1 << 18 };
enum transport_shm_side { TRANSPORT_SHM_FIRST, TRANSPORT_SHM_SECOND, TRANSPORT_SHM_LOOP };
struct transport_path *transport_shm_open(int memfd, enum transport_shm_side side, int lifeline);

struct transport_verbs_options {
    uint32_t depth;      /* of the send and receive queues; the device may allow less */
    uint32_t packet_max; /* in bytes, with the headers; 0 leaves it to the port */
    bool roce_v1;        /* the address's GID is of that version, and not of v2 */
    uint8_t traffic_class, service_level, timeout, retries, rnr_retries;
};

struct transport_verbs_options transport_verbs_options_from_settings(void);
/* Opens a device, for as long as it exists. False, with the cause, if RDMA cannot use it. */
bool transport_verbs_prepare(const char *device, char why[BASE_TEXT_MAX]);
/* Makes one end of a path, and describes it for the other end. NULL, with the cause, on failure. */
struct transport_path *transport_verbs_open(const struct fabric_nic *nic,
                                            const struct fabric_address *address,
                                            const struct transport_verbs_options *options,
                                            struct writer *offer, char why[BASE_TEXT_MAX]);
/* Joins the path to the other end's offer, or breaks it. May block for a second. A path must send
 * nothing until both ends have done this. */
void transport_verbs_connect(struct transport_path *path, struct reader *offer);

/* A descriptor that turns readable when an open device has news; -1 where there can be none. */
int transport_verbs_watch(void);
/* Has paths break whose port has gone down or whose device has vanished, and lets go of such a
 * device, so that it can be opened again. It may block. Returns when it is next due, news or no. */
int64_t transport_verbs_tend(int64_t now);

/* Devices are bits. This is that of a path from transport_verbs_open. */
uint32_t transport_verbs_device(const struct transport_path *path);
#define TRANSPORT_ALL_DEVICES UINT32_MAX
/* Registers a region with those of the open `devices` that do not know it yet. False, with the
 * cause, if that fails for any, or would leave too little of the memlock limit for paths. */
bool transport_region_register(struct transport_region *region, uint32_t devices,
                               char why[BASE_TEXT_MAX]);
void transport_region_forget(struct transport_region *region, uint32_t devices);
struct transport_target transport_region_target(const struct transport_region *region,
                                                const uint8_t *at);
