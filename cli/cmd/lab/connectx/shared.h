/* The emulated ConnectX-7s of one lab, as a file that the supervisor and every user of the stand-in
 * libibverbs map. The supervisor writes the devices' state, and clears up after dead processes.
 *
 * A request stays in its sender's send queue until a thread of the receiving process, the
 * responder, carries it out. No lock is shared between processes, so a process that is stopped or
 * killed holds up no other. Times are nanoseconds on the monotonic clock. */
#pragma once

#include <infiniband/verbs.h>
#include <linux/futex.h>
#include <net/ethernet.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CX_FOLDER "/run/braid-lab/rdma"
#define CX_STATE_FILE CX_FOLDER "/state"
#define CX_QUEUES CX_FOLDER "/queues"
#define CX_QUEUE_FILE CX_QUEUES "/%u" /* a send queue, by its queue pair's number */
#define CX_FIRMWARE "28.45.4028"
#define CX_CERTAIN ((uint64_t)1 << 32) /* the chance of what always happens */
#define CX_OWN_LINE _Alignas(CX_LINE)

enum {
    CX_LINE = 64,
    CX_NODES = 64,
    CX_LINKS = 2,  /* PCIe links of a node */
    CX_HALVES = 4, /* of a node. Half N is behind link N % CX_LINKS */
    CX_GIDS = 255,
    CX_PROCESSES = 1024,
    CX_QUEUE_PAIRS = 1 << 16,
    CX_FIRST_NUMBER = 0x100, /* of a queue pair, whose entry is at its number % CX_QUEUE_PAIRS */
    CX_KEYS = 1 << 18,
    CX_BUCKETS = 4096,
    CX_VENDOR = 0x15b3,
    CX_PART = 0x1021,
};

/* One direction of a half or a PCIe link. See pace.c. */
struct cx_meter {
    uint64_t rate; /* bits a second */
    CX_OWN_LINE _Atomic uint64_t buckets[CX_BUCKETS];
};

struct cx_gid {
    union ibv_gid value;
    _Atomic uint32_t version; /* of RoCE, or 0 for an empty entry */
};

struct cx_counters {
    CX_OWN_LINE _Atomic uint64_t writes, unaligned_writes, sends, reads, doorbells, cq_events;
    CX_OWN_LINE _Atomic uint64_t tx_bytes, tx_packets;
    CX_OWN_LINE _Atomic uint64_t rx_bytes, rx_packets, copied_bytes, copying_ns;
    CX_OWN_LINE _Atomic uint64_t lost_packets, timeouts, rnr, naks; /* of what it sent */
    _Atomic uint64_t out_of_sequence, out_of_buffer, stale_writes;  /* of what it received */
    _Atomic uint64_t traffic_class, service_level; /* of the queue pair that posted last */
};

struct cx_half {
    char name[16];
    int netdev; /* its index */
    uint8_t mac[ETH_ALEN];
    uint64_t guid;                /* in network order */
    _Atomic uint64_t loss, stale; /* chances, for what arrives here */
    _Atomic uint32_t segment;     /* that its packets reach, or 0 */
    _Atomic uint32_t mtu;
    _Atomic uint32_t port_changes; /* odd while the port is active */
    _Atomic uint32_t gid_changes, gids_used;
    _Atomic int64_t connects_to_fail;
    struct cx_gid gids[CX_GIDS];
    struct cx_counters counters;
    struct cx_meter out, in;
};

struct cx_node {
    uint64_t network; /* the inode of its namespace */
    uint64_t memlock; /* bytes, or 0 */
    _Atomic int64_t pinned_peak;
    CX_OWN_LINE _Atomic int64_t inbound, inbound_peak; /* posted toward it, and not delivered */
    struct cx_half halves[CX_HALVES];
    struct cx_meter out[CX_LINKS], in[CX_LINKS];
};

/* How others reach one of a process's NIC threads. */
struct cx_wakeup {
    CX_OWN_LINE _Atomic uint32_t asleep; /* a futex */
    _Atomic bool notified;               /* of anything but a new request */
    _Atomic bool worked;                 /* since the supervisor last looked */
};

/* Process N holds a record lock on byte N of the file, which shows that it is alive. */
struct cx_process {
    _Atomic pid_t pid; /* 0 if the entry is free */
    struct cx_wakeup wakeups[CX_LINKS];
};

struct cx_key {
    _Atomic uint32_t owner; /* 1 + its process, or 0 if the entry is free */
    _Atomic uint32_t value; /* 0 unless the rest is valid */
    uint32_t domain, access;
    uint64_t iova, address, length;
};

/* An entry of a send queue. Inline bytes take the place of the pieces. */
struct cx_request {
    uint64_t id, remote_address;
    int64_t posted_at;
    uint32_t remote_key, immediate, length;
    uint8_t opcode, piece_count;
    bool is_inline : 1, signalled : 1, solicits : 1;
    struct ibv_sge pieces[];
};

/* Where a queue pair's packets go. It is fixed by the move to RTR. */
struct cx_route {
    uint32_t number;  /* of the queue pair there */
    uint32_t version; /* of RoCE */
    uint32_t mtu;     /* bytes of payload */
    uint8_t mac[ETH_ALEN];
    bool by_router; /* the MAC is a router's, which is taken to forward within its segment */
    union ibv_gid gid;
    uint32_t node; /* whose `inbound` counts them */
};

/* How far the responder has got with a send queue. Only the responder writes it. */
struct cx_progress {
    _Atomic uint32_t visits;   /* odd while the responder may touch the requester's memory */
    _Atomic uint64_t received; /* whole requests */
    uint32_t offset;           /* in the next one */
    uint32_t burst;            /* bytes that are booked to land at `due` */
    uint32_t stale_at;         /* the offset of a line that will not land, or 0 */
    uint32_t rnr_count;
    int64_t due, resumed_at;
    bool booked, nak_sent, owes_ack;
};

struct cx_queue_pair {
    CX_OWN_LINE _Atomic uint32_t owner; /* 1 + its process, or 0 if the entry is free */
    _Atomic uint32_t number, state;
    uint32_t node, half, domain;
    uint32_t depth, stride; /* of the send queue */
    uint32_t send_psn, receive_psn, rnr_retries;
    struct cx_route route;
    /* 0, or 1 + the number of requests whose fate is sealed: for those, no answer will come until
     * they are sent again. The retry timer runs only then. Either end writes it. */
    _Atomic uint64_t silence;
    _Atomic int64_t resent_at;
    _Atomic uint32_t verdict; /* the error of the first request that is not acknowledged */

    CX_OWN_LINE _Atomic uint64_t posted;
    CX_OWN_LINE _Atomic uint64_t acknowledged, answers;
    CX_OWN_LINE struct cx_progress progress;
    CX_OWN_LINE _Atomic int64_t undelivered; /* its part of `inbound` */
};

struct cx_lab {
    uint32_t node_count;
    int64_t started_at;
    uint64_t boundless_memlock; /* a limit of this or more stands for none */
    _Atomic bool cores_to_spare;
    /* Entries are taken in turn, so that a stale number or key finds nothing. */
    CX_OWN_LINE _Atomic uint32_t queue_pairs_made, keys_made, domains_made;
    struct cx_node nodes[CX_NODES];
    struct cx_process processes[CX_PROCESSES];
    struct cx_queue_pair queue_pairs[CX_QUEUE_PAIRS];
    struct cx_key keys[CX_KEYS];
};

static inline void cx_wake(struct cx_wakeup *wakeup) {
    if (wakeup->asleep && atomic_exchange(&wakeup->asleep, 0))
        syscall(SYS_futex, &wakeup->asleep, FUTEX_WAKE, 1, NULL, NULL, 0);
}

static inline void cx_notify(struct cx_wakeup *wakeup) {
    wakeup->notified = true;
    cx_wake(wakeup);
}

/* For a queue pair that will deliver nothing more. */
static inline void cx_write_off(struct cx_lab *lab, struct cx_queue_pair *queue_pair) {
    lab->nodes[queue_pair->route.node].inbound -= atomic_exchange(&queue_pair->undelivered, 0);
}

/* Whether the half has that address, for that version of RoCE. */
static inline bool cx_has_gid(const struct cx_half *half, const union ibv_gid *gid,
                              uint32_t version) {
    for (const struct cx_gid *entry = half->gids; entry < half->gids + half->gids_used; entry++)
        if (entry->version == version && memcmp(&entry->value, gid, sizeof *gid) == 0)
            return true;
    return false;
}
