/* The inside of a group. Private to this layer. */
#pragma once

#include "link/peer.h"

struct link_member {
    struct link_peer *peer; /* NULL for the group's own rank */
    struct link_pair *pair;
    bool direct, untried;
    struct link_network network;    /* that the two ranks ask for */
    struct link_block *own_ipc_set; /* see cuda_ipc.c */
    /* These are indexed by `sends` first. */
    uint8_t *ipc_rings[2];
    struct link_ring_set *ring_sets[2];
    struct link_block *blocks[2][LINK_CHANNELS];
    uint8_t *rings[2][LINK_CHANNELS];
};

struct link_group {
    struct link_group *next, **previous_next;
    struct link_request request;
    uint64_t id;
    bool derived, needs_driving, writes_to_peers, joined, freed;
    struct queue view; /* this rank's part of the hello */

    /* For sleep.c. */
    atomic_bool asleep;
    bool stirred;     /* since the last tick */
    uint32_t started; /* the executor's word, as of then */
    uint32_t sleeper; /* its place among them */
    int64_t busy_at;
    struct link_group *next_awake;

    struct link_member members[];
};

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

/* demands.c. Once the ranks have shared their views. */
result link_group_check_paths(struct link_group *group);

/* The rest need the lock. */

/* Adds a group with no members to the process's list. NULL if memory has run out. */
struct link_group *link_group_make(const struct link_request *request, uint64_t id);
/* The head of that list. */
struct link_group *link_groups(void);
/* Calls the `on_tick` of each group that is awake, and reclaims those that have been freed. Returns
 * whether work is in flight that needs the progress thread. */
bool link_groups_tick(int64_t now);

/* wait.c. As link_liveness_await, and it names a peer that is late. */
int64_t link_member_await(struct link_group *group, const struct link_member *member);
