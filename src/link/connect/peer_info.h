/* All that another process needs to connect to this one. It travels only sealed, since it holds the
 * key: whoever has shared a rendezvous with a process may connect to it from then on. */
#pragma once

#include "bootstrap/bootstrap.h"
#include "link/protocol/map.h"

struct link_peer_info {
    uint64_t node; /* random and not 0; it also names the process's local socket */
    uint8_t key[BOOTSTRAP_KEY_BYTES];
    uint16_t port;
    uint64_t namespace;
    char host[LINK_HOST_MAX]; /* NCCL_HOSTID, or the host's name */
    uint32_t pid;
    uint64_t job; /* a hash of its user and of BRAID_JOB */
    bool shares_memory;
    bool writes_directly; /* lets an executor use a shared ring with no thread between */
    bool rdma_only;       /* a peer that RDMA has never reached fails the init */
    bool spares_management;
    bool trusts_lan;
    int8_t tcp_threads; /* for bulk TCP, as set; or -1 */
    uint16_t cores;
    char rdma_trouble[BASE_TEXT_MAX]; /* why RDMA hardware is out of use; else empty */
    uint32_t version;                 /* of the fabric, which changes only by fabric_update */
    struct fabric fabric;
};

/* Everything but the port. Opens the RDMA devices, and leaves out those that cannot be used. */
result link_peer_info_make(struct link_peer_info *info);
/* The fabric that this process now has, given the one that it had. */
result link_peer_info_rescan(const struct fabric *known, struct fabric *updated);
void link_peer_info_encode(const struct link_peer_info *info, struct writer *writer);
void link_peer_info_decode(struct reader *reader, struct link_peer_info *info);
bool link_peer_info_has_rdma(const struct link_peer_info *info);
bool link_peers_share_memory(const struct link_peer_info *a, const struct link_peer_info *b);
