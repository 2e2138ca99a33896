/* A stand-in for libibverbs.so.1 with ConnectX-7s behind it: what its files share.
 *
 * Locks are taken in this order: an engine's, a queue pair's, a completion queue's `polling`, its
 * `pushing`, and a context's. Posting and polling never take an engine's. */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <sys/uio.h>

#include "shared.h"

#define CX_NEVER INT64_MAX
#define CX_MICROSECOND ((int64_t)1000)
#define CX_MILLISECOND (1000 * CX_MICROSECOND)
#define CX_SECOND (1000 * CX_MILLISECOND)
/* What a call that makes an object returns when it fails. */
#define CX_REFUSE(error) (errno = (error), NULL)

/* As mlx5 reports them. */
enum {
    CX_QUEUE_MAX = 32768,
    CX_PIECES_MAX = 30,
    CX_COMPLETIONS_MAX = (1 << 22) - 1,
    CX_READS_MAX = 16,
    CX_MESSAGE_MAX = 1 << 30,
    CX_NUMBER_MASK = 0xffffff, /* of queue pairs and packets */
};

/* The thread that does one PCIe link's work for this process. */
struct cx_engine {
    pthread_mutex_t lock; /* held while it works, so that taking it is a fence */
    _Atomic uint32_t waiters;
    bool started;
    struct cx_wakeup *wakeup;
    LIST_HEAD(, cx_context) contexts;
    LIST_HEAD(, cx_qp) queue_pairs;
};

struct cx_device {
    struct ibv_device verbs;
    struct cx_half *half;
    struct cx_engine *engine;
    uint32_t node, number;
};

/* Something that ibv_close_device destroys, if the application has not. */
struct cx_resource {
    LIST_ENTRY(cx_resource) in_context;
    void *object;
    void (*destroy)(void *object);
};

struct cx_event {
    struct ibv_async_event verbs;
    TAILQ_ENTRY(cx_event) in_context;
};

struct cx_context {
    struct ibv_context verbs; /* whose mutex guards the two lists */
    struct cx_device *device;
    TAILQ_HEAD(, cx_event) events;
    LIST_HEAD(, cx_resource) resources; /* newest first, so each precedes what it needs */
    LIST_ENTRY(cx_context) in_engine;
    uint32_t port_changes, gid_changes; /* that it has been told of */
    bool closing;
};

struct cx_pd {
    struct ibv_pd verbs; /* whose handle is unique in the lab */
    struct cx_resource resource;
    _Atomic uint32_t users;
};

struct cx_completion {
    struct ibv_wc verbs;
    struct cx_qp *qp;
    uint64_t frees; /* the send requests up to this one, or 0 for a receive */
};

struct cx_cq {
    struct ibv_cq verbs;
    struct cx_resource resource;
    struct cx_completion *entries;
    _Atomic uint32_t users;
    _Atomic bool overrun;
    uint32_t events_given;
    uint32_t notices_unread, notices_given; /* the events of its channel */
    TAILQ_ENTRY(cx_cq) in_channel;
    CX_OWN_LINE pthread_mutex_t pushing;
    bool armed; /* under that */
    CX_OWN_LINE _Atomic uint64_t pushed;
    CX_OWN_LINE pthread_mutex_t polling;
    LIST_HEAD(, cx_qp) senders;
    CX_OWN_LINE _Atomic uint64_t polled;
};

struct cx_receive {
    uint64_t id;
    uint32_t piece_count;
    struct ibv_sge *pieces;
};

struct cx_qp {
    struct ibv_qp verbs;
    struct cx_resource resource;
    struct cx_device *device;
    struct cx_queue_pair *shared;
    struct ibv_qp_cap cap;
    bool signals_all;
    size_t pinned;
    uint32_t events_given;
    uint8_t *requests;
    struct cx_receive *receives;
    struct ibv_sge *receive_pieces;
    LIST_ENTRY(cx_qp) in_cq;

    /* Under the engine's lock. */
    LIST_ENTRY(cx_qp) in_engine;
    struct ibv_qp_attr attributes;
    struct cx_queue_pair *peer; /* NULL if there was none of that number at the move to RTR */
    uint8_t *peer_requests;
    size_t peer_requests_size;
    uint64_t answers_seen;
    uint32_t retries;
    int64_t retry_at; /* or 0 */

    CX_OWN_LINE pthread_mutex_t posting;
    _Atomic uint64_t completed; /* send requests, under the send CQ's `pushing` */
    _Atomic uint64_t freed;     /* of those, by polling */
    CX_OWN_LINE _Atomic uint64_t receives_posted;
    CX_OWN_LINE _Atomic uint64_t receives_taken;
    CX_OWN_LINE _Atomic uint64_t receives_freed;
};

/* process.c */

extern struct cx_lab *cx_lab;
/* This process's CX_HALVES devices, or NULL with errno set. */
struct cx_device *cx_devices(void);
/* What an `owner` holds for this process. */
uint32_t cx_owner(void);
/* Charges whole pages against the memlock limit, or refuses. */
bool cx_pin(size_t bytes);
void cx_unpin(size_t bytes);
size_t cx_pages(uint64_t address, size_t length);
/* Zeroed, and on a cache line. */
void *cx_allocate(size_t size);
int64_t cx_now(void);
bool cx_happens(uint64_t chance);
void cx_raise_peak(_Atomic int64_t *peak, int64_t value);
uint32_t cx_power_of_two(uint32_t least);

/* context.c */

void cx_adopt(struct ibv_context *context, struct cx_resource *resource, void *object,
              void (*destroy)(void *));
void cx_disown(struct ibv_context *context, struct cx_resource *resource);
void cx_engine_lock(struct cx_engine *engine);
void cx_engine_unlock(struct cx_engine *engine);

/* events.c */

void cx_raise(struct ibv_context *context, struct ibv_async_event event);
void cx_raise_port_events(struct cx_context *context);
/* These drop the events that were not read, and wait until the others are acknowledged. */
void cx_end_qp_events(struct cx_qp *qp);
void cx_end_cq_events(struct cx_cq *cq);
/* As a read of the descriptor would. False, with errno, if that would fail. */
bool cx_await_readable(int fd);

/* channels.c */

int cx_req_notify_cq(struct ibv_cq *verbs, int solicited_only);
/* For a queue that is armed, with its `pushing`. */
void cx_notify_channel(struct cx_cq *cq);
void cx_join_channel(struct cx_cq *cq);
/* Drops the events that were not read. */
void cx_leave_channel(struct cx_cq *cq);

/* engine.c */

/* With its lock. Returns an errno value. */
int cx_engine_start(struct cx_engine *engine);

/* memory.c */

/* The address in the key's process, or 0 if the key does not allow this. */
uint64_t cx_translate(uint32_t domain, struct ibv_sge piece, uint32_t access);

/* completions.c */

int cx_poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions);
/* Completes the oldest receive that is posted. With the engine's lock. */
void cx_complete_receive(struct cx_qp *qp, struct ibv_wc completion, bool is_solicited);
/* Completes the send requests that have been acknowledged. */
void cx_complete_sends(struct cx_qp *qp);
/* Fails all other requests: the first send with `status`, and the rest as flushed. */
void cx_flush(struct cx_qp *qp, enum ibv_wc_status status);
/* Takes back those that have not been polled, and forgets all requests. */
void cx_withdraw_completions(struct cx_qp *qp);

/* queue_pair.c */

/* Maps a send queue, and makes it if `flags` has O_CREAT. NULL if that fails. */
uint8_t *cx_map_requests(uint32_t number, size_t size, int flags);
/* Back to RESET. With the engine's lock. */
void cx_reset(struct cx_qp *qp);

/* neighbour.c */

/* Finds the MAC to which packets for the route's GID go. Returns an errno value, within a second.
 */
int cx_resolve(const struct cx_device *device, const struct cx_gid *source, struct cx_route *route);

/* post.c */

int cx_post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused);
int cx_post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);

/* requester.c */

/* Whether a packet from one would be taken by the other, which may be NULL. */
bool cx_reaches(const struct cx_queue_pair *from, const struct cx_queue_pair *to);
/* The same for a request, whose sequence number must be expected too. */
bool cx_is_heard(const struct cx_queue_pair *from, const struct cx_queue_pair *to);
struct cx_wakeup *cx_wakeup_of(const struct cx_queue_pair *queue_pair);
/* The first `count` requests will get no answer until they are sent again. */
void cx_await_retry(struct cx_queue_pair *requester, uint64_t count);
/* Gives the peer's thread a moment for what a NIC would already have sent. Without any lock. */
void cx_linger(const struct cx_qp *qp);
/* The rest need the engine's lock. */
/* Waits for the responder to finish the burst that it is copying. */
void cx_await_responder(const struct cx_qp *qp);
void cx_fail(struct cx_qp *qp, enum ibv_wc_status status);
/* Errors, and the retry timer. Returns when it is next needed. */
int64_t cx_run_timers(struct cx_qp *qp, int64_t now);

/* responder.c */

/* Takes at most one burst from the peer. Returns when it is next needed: 0 for at once. */
int64_t cx_respond(struct cx_qp *qp, int64_t now);

/* pace.c */

struct cx_burst {
    uint32_t bytes;
    int64_t lands_at;
};

/* Books the wire for the next burst of a message of which `left` bytes remain. The burst could
 * have left at `ready`, and the queue pair's last one landed at `previous`. */
struct cx_burst cx_book(const struct cx_queue_pair *from, const struct cx_queue_pair *to,
                        uint32_t left, int64_t ready, int64_t previous, int64_t now);

/* copy.c */

/* The memory of one end of a message. */
struct cx_span {
    uint32_t count;
    struct iovec pieces[CX_PIECES_MAX];
};

struct cx_transfer {
    struct cx_span here, there;
    pid_t pid;           /* whose memory `there` is */
    const uint8_t *held; /* inline bytes, in place of `there` */
    bool outward;        /* as for an RDMA read */
};

/* Copies part of a message. Returns an errno value. */
int cx_copy(const struct cx_transfer *transfer, uint32_t offset, uint32_t length);

static inline struct cx_half *cx_half_of(const struct cx_queue_pair *queue_pair) {
    return &cx_lab->nodes[queue_pair->node].halves[queue_pair->half];
}

static inline struct cx_request *cx_request_at(const struct cx_queue_pair *queue_pair,
                                               uint8_t *requests, uint64_t index) {
    return (struct cx_request *)(requests + index % queue_pair->depth * queue_pair->stride);
}

static inline uint32_t cx_packets(uint32_t bytes, uint32_t mtu) {
    return MAX(howmany(bytes, mtu), 1);
}

static inline bool cx_is_ipv4(const union ibv_gid *gid) {
    static const uint8_t mapped[12] = {[10] = 0xff, 0xff};
    return memcmp(gid->raw, mapped, sizeof mapped) == 0;
}

static inline bool cx_is_write(uint32_t opcode) {
    return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static inline bool cx_is_send(uint32_t opcode) {
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

/* Verbs name memory by number. */
static inline void *cx_pointer(uint64_t address) {
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}
