/* The links' state for the whole process. Private to this folder.
 *
 * Three kinds of thread meet here. The progress thread turns the sessions, and never blocks or
 * calls CUDA. The control thread makes connections. Application threads open groups and rings, and
 * may turn the sessions too, as may TCP's threads. One recursive lock guards it all, and none holds
 * it while blocking. */
#pragma once

#include "link/arena.h"
#include "link/connect/peer_info.h"
#include "link/protocol/mesh.h"

/* Another process, or this one. */
struct link_peer {
    struct link_contact contact;
    bool introduced; /* a relayed path can come before the card does */
    struct link_peer_info info;
    struct link_arena *arena;              /* if it shares memory with us */
    struct link_ipc_mapping *ipc_mappings; /* its bays, for cuda_ipc.c */
    uint32_t users;                        /* members of groups */
    struct transport_tcp_peer tcp;
    int64_t wanted_at;             /* when a group first had it; or 0 */
    int64_t starved_at;            /* since when its call has found no descriptor here; or 0 */
    bool trusted;                  /* its paths have carried a checked exchange */
    char trouble[BASE_TEXT_MAX];   /* why the latest call to it failed */
    struct link_block *relay_pool; /* transit rings that are ready for it */
    bool wants_relay_rings;
    uint32_t rdma_devices; /* that have had a path to it; mr.c's */

    /* The control thread's. */
    bool in_control; /* it has business with the peer, which must not be freed meanwhile */
    bool dialled, reported;
    bool arp_broke_probe; /* ARP has kept a call from answering, between two devices that are cabled
                           */
    bool sharing_failed;  /* one end could not make or take their shared memory */
    struct link_probe *probe;
    struct link_conn *conns;
    int64_t probed_at, warned_at, liveness_probe_at;
    int64_t refused_at;        /* when its port last refused a call by a way that had worked */
    int64_t probes_refused_at; /* since when it has refused probes, and accepted none; or 0 */
};

struct link_member {
    struct link_peer *peer; /* NULL for the group's own rank */
    struct link_pair *pair;
    bool direct, untried;
    struct link_block *own_ipc_set; /* see cuda_ipc.c */
    /* These are indexed by `sends` first. */
    uint8_t *ipc_rings[2];
    struct link_ring_set *ring_sets[2];
    struct link_block *blocks[2][LINK_CHANNELS];
    uint8_t *rings[2][LINK_CHANNELS];
};

struct link_group {
    struct link_group *next;
    struct link_request request;
    uint64_t id;
    bool derived, needs_driving, writes_to_peers, joined, freed;
    struct queue view; /* this rank's greeting */
    struct link_member members[];
};

struct link_engine {
    struct link_peer_info info; /* the control thread changes its devices, with the lock */
    struct transport_verbs_options verbs;

    pthread_mutex_t lock;
    atomic_uint waiting; /* threads that want the lock, which the progress thread lets in first */
    struct link_mesh mesh;
    struct link_group *groups;
    int64_t ticked_at;
    bool in_flight; /* what the watchers said at the last tick */

    pthread_t progress, control;
    int progress_bell, control_bell; /* eventfds */
    atomic_bool stopping, napping, woken;
    _Atomic int64_t driven_at;
    struct bootstrap_loop loop; /* the control thread's alone */
};

extern struct link_engine link_engine;

/* engine.c */
result link_engine_start(void);

void link_ring_bell(int bell);
void link_silence_bell(int bell);
/* These three with the lock held. The first gives NULL if memory has run out. */
struct link_peer *link_peer_find(const struct link_peer_info *info);
void link_peer_introduce(struct link_peer *peer, const struct link_peer_info *info);
/* Appends the paths that slots take now. */
void link_peer_describe_paths(const struct link_peer *peer, char *text, size_t size);

/* relay_pool.c: transit rings, which the control thread makes and the mesh takes */
struct link_block *link_relay_pool_take(struct link_contact *contact);
void link_relay_pool_give(struct link_contact *contact, struct link_block *ring);
void link_relay_pool_fill(struct link_peer *peer);
void link_relay_pool_forget(struct link_peer *peer);

/* mr.c, without the lock */
/* Before the ring is opened. */
void link_mr_register_ring(struct link_peer *peer, struct link_block *ring);
/* Before the path is adopted. */
void link_mr_register_for_path(struct link_peer *peer, const struct transport_path *queue_pair);
/* Frees the pinned memory that rings out of use still count for. */
void link_mr_reclaim(void);

/* progress.c */
/* Turns the sessions once, unless another thread has the lock. */
void link_stand_in(void);
void *link_progress_run(void *unused);
/* How long to nap in a wait that has lasted `waited`: `least`, or more where that is a small share.
 */
int64_t link_backoff(int64_t waited, int64_t least);
/* Turns the sessions until `done`, which is called with the lock held. False after `deadline`. */
bool link_await(bool (*done)(void *context), void *context, int64_t deadline);

/* group.c, with the lock held */
bool link_group_is_delivered(const struct link_group *group);
void link_groups_tick(void);

/* cuda_ipc.c, without the lock */
void link_cuda_ipc_offer(struct link_group *group, struct link_member *member,
                         struct writer *hello);
void link_cuda_ipc_take(struct link_group *group, struct link_member *member, struct reader *hello);
void link_cuda_ipc_settle(struct link_member *member, bool accepted);
void link_cuda_ipc_forget(struct link_peer *peer);

/* A rank's greeting opens with a byte that says whether the paths are untried, and its offer of a
 * bay. Later come a byte that says whether it has opened the other's, and its view of the group. */
enum { LINK_OPENING_BYTES = 2 + LINK_IPC_HANDLE_BYTES, LINK_VIEW_AT = LINK_OPENING_BYTES + 1 };

/* view.c, with the lock held */
size_t link_view_bytes(uint32_t size);
bool link_view_make(struct link_group *group);

#define EACH_MEMBER(member, group)                                                                 \
    for (__typeof__(&(group)->members[0]) member = (group)->members;                               \
         member < (group)->members + (group)->request.size; member++)                              \
        if (member->peer)

static inline uint32_t link_rank_of(const struct link_group *group,
                                    const struct link_member *member) {
    return (uint32_t)(member - group->members);
}

static inline struct link_session *link_session_of(const struct link_member *member) {
    return &member->peer->contact.session;
}

/* connect/: the control thread's work. The last four are for other threads, with the lock. */
void *link_control_run(void *unused);
extern const struct bootstrap_handler link_answer_handler;
void link_control_path_lost(struct link_contact *contact, const struct link_path *path);
void link_control_forget(struct link_peer *peer);
void link_report_traffic(struct link_peer *peer);
void link_report_telemetry(int64_t now);
