/* One reliable-connected queue pair. connect.c builds it; verbs.c moves the data. */
#pragma once

#include "transport/verbs/device.h"

enum { VERBS_BATCH = 16, VERBS_CTRL_MSG_STRIDE = 512, VERBS_DEPTH_MIN = 4 };
enum { VERBS_STAGE_BUFFERS = 2, VERBS_STAGE_BYTES = VERBS_STAGE_BUFFERS * TRANSPORT_STAGED_MAX };

/* Pads land just after the incoming ring of the stage. */
enum { VERBS_PAD_BYTES_MAX = 4096 };

/* What each end tells the other. */
struct verbs_endpoint {
    uint32_t queue_pair, first_packet;
    uint32_t domain, depth;
    uint32_t mtu; /* an enum ibv_mtu */
    uint16_t lid;
    bool needs_gid; /* a virtual InfiniBand port, which a LID alone does not name */
    union ibv_gid gid;
    uint64_t stage_address; /* of its incoming ring */
    uint32_t stage_key;
};

/* See stage.c. */
struct verbs_stage {
    uint8_t *out, *in;
    struct ibv_mr *in_registration;
    uint64_t copied_out, written, copied_in; /* puts, ever */
    /* The send request that last took each buffer of `out`; and likewise of the peer's `in`, where
     * the count leaves out pads. */
    uint64_t reading[VERBS_STAGE_BUFFERS], writing[VERBS_STAGE_BUFFERS];
};

struct verbs_path {
    struct transport_path base;
    struct verbs_domain *domain;
    struct transport_verbs_options options;
    struct verbs_endpoint own, peer;
    uint8_t port, gid_index;
    bool infiniband;
    uint32_t falls; /* of its port, before it was made */
    verbs_fatal_event fatal_event;
    int64_t flushed_at; /* when a request first came back unserved, for no known cause; or 0 */

    struct ibv_cq *completions;
    atomic_bool armed; /* until any path of the domain has read its event */
    struct ibv_qp *queue_pair;
    uint32_t inline_max;
    /* A control message buffer for each place in the receive queue, then one for each in the send
     * queue, then the stage's two rings. All but the last are registered together, for local access
     * only. */
    uint8_t *ctrl_msgs;
    struct ibv_mr *ctrl_msgs_registration;
    struct verbs_stage stage;

    uint64_t queued, completed; /* send requests, ever */
    uint64_t pads;              /* among those; they alone use up no receive */
    uint64_t last_signalled;
    uint64_t to_confirm;      /* bytes, ever */
    uint64_t *confirmed_by;   /* for each place in the send queue: that count as of its request */
    uint64_t posted, emptied; /* receive requests, ever; they take the buffers in turn */
    uint32_t credits;         /* receives that the peer is known to have posted and unused */
    uint32_t owed;            /* receives posted again here, which the peer has not been told of */
    bool owes_a_buffer;       /* of the stage, so the peer is waiting for those credits */

    uint32_t batched;
    struct ibv_send_wr requests[VERBS_BATCH];
    struct ibv_sge pieces[VERBS_BATCH];
};

extern const struct transport_ops verbs_ops;

/* Posts every receive buffer that is empty, if at least `least` are. Returns how many. */
uint32_t verbs_post_receives(struct verbs_path *path, uint32_t least);
/* For a put that needs a buffer at its source, its target, or both. */
bool verbs_stage_has_room(const struct verbs_path *path, bool source, bool target);
/* These two take a buffer for the request that was queued last, and return its address. */
const uint8_t *verbs_stage_copy_out(struct verbs_path *path, const struct transport_put *put);
uint64_t verbs_stage_take_target(struct verbs_path *path);
void verbs_stage_copy_in(struct verbs_path *path, const struct transport_sink *sink, uint32_t tag,
                         uint32_t length);
void verbs_close(struct transport_path *base);
/* How to address the peer: by GID on RoCE v2, and by LID inside an InfiniBand subnet. */
struct ibv_ah_attr verbs_peer_address(const struct verbs_path *path);
