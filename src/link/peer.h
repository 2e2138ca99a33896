/* Another process, or this one. Private to this layer. */
#pragma once

#include "link/arena.h"
#include "link/connect/loss.h"
#include "link/connect/nic_pair.h"
#include "link/protocol/mesh.h"

/* The commands that this layer says, beside the protocol's. */
enum {
    LINK_SAY_DEVICES = LINK_SAY_MESH_OWNER,
    LINK_SAY_TUNNEL,
    LINK_SAY_NETWORK,
    LINK_SAY_INTRODUCTION
};

/* The links' lock guards it, but for what only the control thread touches. */
struct link_peer {
    struct link_contact contact; /* first, so that the mesh's contact can be cast to its peer */
    bool introduced;             /* `info` is set; a relayed path can come before it */
    struct link_peer_info info;  /* only the control thread changes it */
    struct link_peer_info *news; /* a later version and fabric, for that thread to take; or NULL */
    struct link_arena *arena;    /* if it shares memory with us */
    struct link_ipc_mapping *ipc_mappings; /* under cuda_ipc.c's lock */
    uint32_t users;                        /* members of groups */
    struct transport_tcp_peer tcp;
    int64_t wanted_at;             /* when a group or an introduction first named it; or 0 */
    int64_t starved_at;            /* since when no descriptor has been free for it; or 0 */
    bool trusted;                  /* its paths have passed the self-test */
    bool had_rdma;                 /* or better, at some init, by a relay or not */
    char trouble[BASE_TEXT_MAX];   /* why the latest dial to it failed */
    struct link_block *relay_pool; /* transit rings that are ready for it */
    bool wants_relay_rings;
    int64_t said_late_at; /* when users were last told that it is not running */
    bool said_lost;
    int64_t report_at; /* when to say what is amiss with a cable that came late; or 0 */
    struct {
        uint32_t number; /* in the order in which peers became fit to be introduced; or 0 */
        uint32_t told;   /* it has been told of the peers up to this number */
        bool has_told_all;
    } introduction;
    struct {
        bool rests; /* its RDMA conns are given up, and not tried again */
        uint8_t traffic_class;
        bool has_changed; /* and the conns have yet to follow */
    } network;
    uint32_t rdma_devices; /* that have had a path to it; under mr.c's lock */

    /* The control thread's. */
    bool in_control; /* that thread is working on the peer, which must not be freed */
    bool dialled, reported;
    bool arp_broke_probe; /* two devices are cabled, and ARP kept their probe from answering */
    bool sharing_failed;  /* one end could not make or take their shared memory */
    struct link_probe *probe;
    struct link_nic_pairs answered; /* in any probe so far */
    struct link_check *check;       /* of whether it lives */
    struct link_conn *conns;
    struct link_loss_report loss_reports[LINK_HALVES];
    uint32_t told_version;    /* of this process's fabric */
    uint64_t chosen_versions; /* of both fabrics, summed, when the conns were last chosen */
    int64_t probed_at;        /* when every conn of the first probe had been tried; or 0 */
    int64_t probe_at;         /* with the lock: when to look for more cables */
    int64_t stepped_at, due_at;
    int64_t warned_at;
};

/* Puts the dialling end first. Returns which of the two this process is. */
int link_peer_infos(const struct link_peer *peer, const struct link_peer_info *infos[2]);

/* The rest need the lock. */

/* For the mesh. NULL if memory has run out. */
struct link_contact *link_peer_make_contact(struct link_mesh *mesh);
/* Finds or makes it. NULL if memory has run out. */
struct link_peer *link_peer_find(const struct link_peer_info *info);
void link_peer_introduce(struct link_peer *peer, const struct link_peer_info *info);
/* Has the control thread look at it now. */
void link_peer_hand_to_control(struct link_peer *peer);
/* How many times longer to wait for a peer, or between calls, since there are so many peers. */
uint32_t link_peer_crowding(void);
/* Appends why a peer that is late is thought to be. */
void link_peer_describe_lateness(const struct link_peer *peer, char *text, size_t size);
/* Appends the paths that slots take now. */
void link_peer_describe_paths(const struct link_peer *peer, char *text, size_t size);
