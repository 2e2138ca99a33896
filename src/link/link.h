/* Ordered, exactly-once streams of slots between the ranks of a communicator.
 *
 * Connections, keys and threads belong to the process and start with its first group, so further
 * groups are cheap. One application thread at a time uses a group; functions that any thread may
 * call say so. */
#pragma once

#include "base/base.h"
#include "bootstrap/bootstrap.h"
#include "link/network.h"
#include "link/pool.h"
#include "link/slot.h"
#include "link/tier.h"
#include "link/word.h"

/* The links' lock, which is not recursive. The callbacks of a request run under it, and other
 * threads take it to share data with them. Its holder must not block, and of this file's functions
 * may call only those that end in `_locked`, on whatever thread. */
void link_lock(void);
void link_unlock(void);
/* Whether the caller runs in a signal handler, or in the exit that one has begun, and its thread
 * was in the middle of something that a further call would wait for. It must then make none. */
bool link_is_interrupted(void);

/* The ranks of one communicator, as one of them sees them. */
struct link_group;
struct link_member;

enum { LINK_IPC_HANDLE_BYTES = 80 };

struct link_memory;

/* Ring sets in the executor's own memory, each with the rings from one rank to another of the same
 * host. The first two give NULL where that cannot be had, which is no error. */
struct link_cuda_ipc {
    /* A ring set with zeroed heads, and an IPC handle for the peer to open it with. */
    struct link_block *(*make)(struct link_memory *memory, uint8_t handle[LINK_IPC_HANDLE_BYTES]);
    uint8_t *(*open)(struct link_memory *memory, const uint8_t handle[LINK_IPC_HANDLE_BYTES],
                     bool same_process);
    void (*close)(struct link_memory *memory, uint8_t *ring_set); /* of another process */
};

/* Where a channel's ring lies in such a ring set; with LINK_CHANNELS, the ring set's size. */
static inline size_t link_cuda_ipc_ring_at(uint32_t channel) {
    size_t at = 0;
    while (channel)
        at += link_ring_bytes(--channel);
    return at;
}

/* Memory that an executor can reach. It must outlive the process's use of Braid. */
struct link_memory {
    struct link_pool rings;
    /* Makes shared memory reachable, and gives the executor's address for it. Both may be NULL. */
    result (*pin)(struct link_memory *memory, uint8_t *bytes, size_t size, uint8_t **view);
    void (*unpin)(struct link_memory *memory, uint8_t *bytes);
    const struct link_cuda_ipc *cuda_ipc; /* or NULL */
};

enum { LINK_RANK_CONFIG_BYTES = 18 };

struct link_request {
    const struct bootstrap_id *id;
    uint32_t size, rank;
    struct link_network network;
    struct link_memory *memory;
    /* A word for each rank, which becomes 1 when no more slots will come from that rank. */
    uint32_t *gone;
    /* Called about once a millisecond while the group is awake, on any thread, with the links
     * locked. It returns whether work is in flight that will not drive the links itself. */
    bool (*on_tick)(void *owner);
    /* Called after that. A group that has been idle for a second sleeps, and costs next to nothing.
     * It is woken by link_group_wake, by a peer's slot, message or loss, and within a tick by a
     * change of `started`, which the executor must make whenever it begins to use the rings. */
    bool (*is_idle)(void *owner);
    const uint32_t *started;
    /* Called like `on_tick`, with what a peer has passed to link_group_send_oob_locked. May be
     * NULL. */
    void (*on_oob_msg)(void *owner, uint32_t peer, struct reader *message);
    void *owner;
    /* Called like `on_tick`, to copy or add `source` to a slot whose encoding asks for that. False,
     * with nothing done, if the two are not of one call. NULL if no slot ever asks. */
    bool (*merge)(struct link_header *slot, const struct link_header *source);
    const atomic_bool *cancel; /* ends a join that is waiting, when it turns true; or NULL */
    uint8_t rank_config[LINK_RANK_CONFIG_BYTES]; /* for the other ranks to read with
                                                    link_group_rank_config */
};

/* Joins the rendezvous, and connects to the other ranks. Blocks until all have done the same. */
result link_group_join(const struct link_request *request, struct link_group **group);
/* The same with no rendezvous, for ranks that all belong to `parent`, which may have been left.
 * `parent_ranks` has an entry for each rank of the new group. They must agree on `name`, which
 * tells the group from all others that are made of that parent. */
result link_group_derive(struct link_group *parent, uint64_t name, const uint32_t *parent_ranks,
                         const struct link_request *request, struct link_group **group);

/* How two ranks of a group reach each other, as all its ranks agreed when it was made. */
struct link_reach {
    enum link_tier tier; /* of its first hop, so never LINK_RELAY; nor worse than LINK_MANAGEMENT */
    bool is_fast_tcp;    /* the NIC pair is faster than one stream, and several serve it */
    uint32_t hops;       /* 1 for a direct path */
    uint32_t speed;      /* nominal, in Mbit/s */
};
/* These may be asked until link_group_trust. */
struct link_reach link_group_reach(const struct link_group *group, uint32_t a, uint32_t b);
/* What one rank's devices can move each way together, in Mbit/s. */
uint32_t link_group_speed(const struct link_group *group, uint32_t rank);
struct reader link_group_rank_config(const struct link_group *group, uint32_t rank);

/* The executor's address of the ring to or from a peer, made on first use. Never waits for the
 * peer. */
result link_group_ring(struct link_group *group, uint32_t peer, enum link_channel channel,
                       bool sends, uint8_t **ring);

/* Whether that ring has been made, and is one that this process's link can forward from or to. */
bool link_group_can_forward(const struct link_group *group, uint32_t peer,
                            enum link_channel channel, bool sends);

/* The size of all the rings that the group has made so far. */
uint64_t link_group_ring_bytes(const struct link_group *group);

/* The payloads of the slots that it has sent by a transport, before packing and after. */
void link_group_traffic(struct link_group *group, uint64_t *plain, uint64_t *sent);

/* Whether paths to the peer have yet to carry a checked exchange. Both ends get the same answer.
 * Until link_group_trust, slots to such a peer take each of its paths in turn. */
bool link_group_is_untried(const struct link_group *group, uint32_t peer);
void link_group_trust(struct link_group *group);

/* Any thread. Writes the paths that now carry slots to the peer, or "" if there is none. */
void link_group_describe_paths(struct link_group *group, uint32_t peer, char *text, size_t size);
/* Any thread. Writes "rank 3 (host, pid)", then the paths to it or the reason that it is gone. */
void link_group_explain(struct link_group *group, uint32_t peer, char *text, size_t size);
void link_group_explain_locked(struct link_group *group, uint32_t peer, char *text, size_t size);

/* A peer's silence counts against BRAID_TIMEOUT only while one of these is called at least once a
 * second. The second is for every peer that has yet to get a slot that was published, and
 * returns the first of those; or NULL. */
void link_group_await_locked(struct link_group *group, uint32_t peer);
const struct link_member *link_group_await_delivery_locked(struct link_group *group);
/* Whether nothing comes from the peer at present. */
bool link_group_is_silent_locked(const struct link_group *group, uint32_t peer);
/* Whether the peer was lost before it had left the group. Users are told once for each process. */
bool link_group_report_loss_locked(struct link_group *group, uint32_t peer);

/* Whether the peer's process has ended, or been silent for too long. */
bool link_group_has_lost_locked(struct link_group *group, uint32_t peer);
/* Whether it is lost, or has said why it takes no more part. */
bool link_group_has_left_locked(struct link_group *group, uint32_t peer);
/* Whether the peer has freed its group, and so will send no more out-of-band messages. */
bool link_group_is_freed_by_locked(struct link_group *group, uint32_t peer);

/* An out-of-band message arrives once and in order, also after leaving, until either end frees the
 * group. */
enum { LINK_OOB_MAX = 8 << 10 };
void link_group_send_oob_locked(struct link_group *group, uint32_t peer,
                                const struct writer *message);

/* Any thread. The group has ticks, and its rings are polled, for the next second at least. */
void link_group_wake(struct link_group *group);
void link_group_wake_locked(struct link_group *group);
/* Any thread, with no lock. The answer may be stale. */
bool link_group_is_asleep(const struct link_group *group);

/* Whether the group has rings that only move while some thread drives the links. */
bool link_group_needs_driving(const struct link_group *group);
/* Whether it has rings that lie in a peer's memory, which leaving the group does not close. */
bool link_group_writes_to_peers(const struct link_group *group);
/* Any thread. Does the progress thread's work once, and has that thread stand back for a while.
 * Returns whether anything moved. */
bool link_drive(void);
/* Whether every slot that was published has been handed to a transport. */
bool link_group_is_sent(struct link_group *group);
/* Any thread. Ends the progress thread's nap, because work is about to be in flight. */
void link_wake(void);

/* Waits until the peers have every slot that was published, or have been silent too long. */
result link_group_drain(struct link_group *group);
/* Any thread. Stops all slots and tells the peers why. Needs no peer. */
void link_group_leave(struct link_group *group, const char *reason);
void link_group_leave_locked(struct link_group *group, const char *reason);
/* Gives up a group whose executor has let go of its rings. They are reused when that is safe. */
void link_group_free(struct link_group *group);
/* Releases what was shared with processes that have ended. It calls `unpin`, which may block. */
void link_collect(void);
