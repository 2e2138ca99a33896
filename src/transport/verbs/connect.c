/* Making, joining and closing queue pairs. */
#include "transport/verbs/path.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    INLINE_WANTED = 256,
    /* A ConnectX counts its limit in blocks of 64 bytes, and such a request takes this many. */
    BLOCKS_A_REQUEST = 8,
    PACKET_NUMBER_MASK = 0xffffff,
    QUEUE_PAIR_MAX = 0xffffff,
    RNR_TIMER_640_US = 12,
    HOPS_MAX = 64,
    HEADER_BYTES = 84, /* of a write with immediate, over IPv6 */
};

struct transport_verbs_options transport_verbs_options_from_settings(void) {
    return (struct transport_verbs_options){
        .depth = (uint32_t)setting_number(SETTING_VERBS_DEPTH),
        .traffic_class = (uint8_t)setting_number(SETTING_IB_TC),
        .service_level = (uint8_t)setting_number(SETTING_IB_SL),
        .timeout = (uint8_t)setting_number(SETTING_IB_TIMEOUT),
        .retries = (uint8_t)setting_number(SETTING_IB_RETRY_CNT),
        .rnr_retries = (uint8_t)setting_number(SETTING_VERBS_RNR_RETRY),
    };
}

static size_t ctrl_msgs_bytes(const struct verbs_path *path) {
    return (size_t)2 * path->own.depth * VERBS_CTRL_MSG_STRIDE;
}

static size_t buffer_bytes(const struct verbs_path *path) {
    return ctrl_msgs_bytes(path) + 2 * (size_t)VERBS_STAGE_BYTES + VERBS_PAD_BYTES_MAX;
}

uint32_t transport_verbs_device(const struct transport_path *path) {
    return 1U << ((const struct verbs_path *)path)->domain->index;
}

void verbs_close(struct transport_path *base) {
    struct verbs_path *path = (struct verbs_path *)base;
    /* Once the queue pair is gone the NIC drops its packets, which makes this the fence. */
    if (path->queue_pair)
        verbs.destroy_qp(path->queue_pair);
    if (path->completions)
        verbs.destroy_cq(path->completions);
    if (path->ctrl_msgs_registration)
        verbs.dereg_mr(path->ctrl_msgs_registration);
    if (path->stage.in_registration)
        verbs.dereg_mr(path->stage.in_registration);
    if (path->ctrl_msgs)
        munmap(path->ctrl_msgs, buffer_bytes(path));
    verbs_domain_release(path->domain);
    free(path->confirmed_by);
    free(path);
}

/* Breaks the path if `error`, an errno value from `call`, is not 0. */
static bool succeeded(struct verbs_path *path, const char *call, int error) {
    errno = error;
    if (error)
        transport_break(&path->base, "%s on %s: %m", call, path->domain->context->device->name);
    if (error == ENOMEM)
        verbs_advise_on_memlock(path->base.fault);
    if (error == ETIMEDOUT)
        base_append(path->base.fault, sizeof path->base.fault,
                    ", as when the peer's address does not answer ARP or neighbour discovery");
    return !error;
}

static int error_unless(const void *made) {
    return made ? 0 : errno ? errno : EIO;
}

static bool query_port(struct verbs_path *path) {
    struct ibv_port_attr port = {0};
    int error =
        verbs.query_port(path->domain->context, path->port, (struct _compat_ibv_port_attr *)&port);
    path->own.lid = port.lid;
    path->own.mtu = port.active_mtu;
    while (path->options.packet_max && path->own.mtu > IBV_MTU_256 &&
           (128U << path->own.mtu) + HEADER_BYTES > path->options.packet_max)
        path->own.mtu--;
    path->own.needs_gid = port.flags & IBV_QPF_GRH_REQUIRED;
    if (succeeded(path, "ibv_query_port", error) && port.state != IBV_PORT_ACTIVE)
        transport_break(&path->base, "port %u of %s is down; check its cable", path->port,
                        path->domain->context->device->name);
    return !transport_is_broken(&path->base);
}

/* A ConnectX lists each address twice, once for each version. */
static bool is_other_version(const struct verbs_path *path) {
    char type[32];
    return !path->infiniband &&
           base_read_line(type, sizeof type, "%s/ports/%u/gid_attrs/types/%u",
                          path->domain->context->device->ibdev_path, path->port, path->gid_index) &&
           (strcmp(type, "RoCE v2") != 0) != path->options.roce_v1;
}

/* GIDs move when a port flaps. With a stale index, packets would leave under another address,
 * and be dropped in silence. */
static bool check_gid(struct verbs_path *path, const struct fabric_address *address) {
    union ibv_gid listed;
    char text[FABRIC_ADDRESS_TEXT_MAX];
    if (address->gid_index == FABRIC_NO_GID ||
        verbs.query_gid(path->domain->context, path->port, path->gid_index, &listed) != 0 ||
        memcmp(listed.raw, address->bytes, sizeof listed.raw) != 0 || is_other_version(path))
        transport_break(&path->base,
                        "GID %d of %s is not %s; its addresses have changed since init",
                        address->gid_index, path->domain->context->device->name,
                        fabric_address_text(address, text));
    return !transport_is_broken(&path->base);
}

static struct ibv_mr *register_buffers(struct verbs_path *path, uint8_t *bytes, size_t size,
                                       int access) {
    struct ibv_mr *handle = verbs.reg_mr(path->domain->protection, bytes, size, access);
    if (!handle)
        verbs_explain_registration(path->domain, size, path->base.fault);
    return handle;
}

/* The stage is made with the path, so that no later put can fail for want of pinned memory. */
static bool create_buffers(struct verbs_path *path) {
    struct verbs_stage *stage = &path->stage;
    void *buffers =
        mmap(NULL, buffer_bytes(path), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED)
        return succeeded(path, "mmap", errno);
    /* Copy-on-write after a fork would part these pages from the ones that the NIC writes. */
    (void)madvise(buffers, buffer_bytes(path), MADV_DONTFORK);
    path->ctrl_msgs = buffers;
    stage->out = path->ctrl_msgs + ctrl_msgs_bytes(path);
    stage->in = stage->out + VERBS_STAGE_BYTES;
    path->ctrl_msgs_registration = register_buffers(
        path, path->ctrl_msgs, ctrl_msgs_bytes(path) + VERBS_STAGE_BYTES, IBV_ACCESS_LOCAL_WRITE);
    if (!path->ctrl_msgs_registration)
        return false;
    stage->in_registration =
        register_buffers(path, stage->in, VERBS_STAGE_BYTES + VERBS_PAD_BYTES_MAX,
                         IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    return stage->in_registration;
}

static bool create_queues(struct verbs_path *path) {
    uint32_t depth = path->own.depth;
    path->confirmed_by = calloc(depth, sizeof *path->confirmed_by);
    if (!succeeded(path, "calloc", error_unless(path->confirmed_by)))
        return false;
    path->completions = verbs.create_cq(path->domain->context, (int)(2 * depth),
                                        (void *)&path->fatal_event, path->domain->channel, 0);
    if (!succeeded(path, "ibv_create_cq", error_unless(path->completions)))
        return false;
    /* No query gives the inline limit: ask for less until the device agrees. */
    for (uint32_t wanted = INLINE_WANTED;; wanted /= 2) {
        struct ibv_qp_init_attr shape = {.qp_context = (void *)&path->fatal_event,
                                         .send_cq = path->completions,
                                         .recv_cq = path->completions,
                                         .cap = {depth, depth, 1, 1, wanted},
                                         .qp_type = IBV_QPT_RC};
        path->queue_pair = verbs.create_qp(path->domain->protection, &shape);
        path->inline_max = shape.cap.max_inline_data;
        if (path->queue_pair || !wanted)
            return succeeded(path, "ibv_create_qp", error_unless(path->queue_pair));
    }
}

static bool start_receiving(struct verbs_path *path) {
    struct ibv_qp_attr state = {.qp_state = IBV_QPS_INIT,
                                .port_num = path->port,
                                .qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    if (!succeeded(path, "the move to INIT", verbs.modify_qp(path->queue_pair, &state, mask)))
        return false;
    verbs_post_receives(path, 1);
    return !transport_is_broken(&path->base);
}

struct transport_path *transport_verbs_open(const struct fabric_nic *nic,
                                            const struct fabric_address *address,
                                            const struct transport_verbs_options *options,
                                            struct writer *offer, char why[BASE_TEXT_MAX]) {
    struct verbs_domain *domain = verbs_domain_hold(nic->rdma_name, why);
    if (!domain)
        return NULL;
    struct verbs_path *path = calloc(1, sizeof *path);
    if (!path) {
        base_format(why, BASE_TEXT_MAX, "out of host memory");
        verbs_domain_release(domain);
        return NULL;
    }
    uint32_t deepest =
        (uint32_t)MIN(domain->limits.max_qp_wr / BLOCKS_A_REQUEST, domain->limits.max_cqe / 2);
    *path =
        (struct verbs_path){.base = {.ops = &verbs_ops,
                                     .fd = domain->channel ? domain->channel->fd : -1,
                                     .confirms = true,
                                     .counters = 1 + (domain->index << 8 | nic->rdma_port)},
                            .domain = domain,
                            .options = *options,
                            .own = {.first_packet = randombytes_random() & PACKET_NUMBER_MASK,
                                    .domain = domain->index,
                                    .depth = MAX(MIN(options->depth, deepest), VERBS_DEPTH_MIN)},
                            .port = nic->rdma_port,
                            .falls = domain->falls[nic->rdma_port],
                            .gid_index = (uint8_t)address->gid_index,
                            .infiniband = nic->infiniband};
    memcpy(path->own.gid.raw, address->bytes, sizeof path->own.gid.raw);
    if (!query_port(path) || !check_gid(path, address) || !create_buffers(path) ||
        !create_queues(path) || !start_receiving(path)) {
        base_format(why, BASE_TEXT_MAX, "%s", path->base.fault);
        verbs_close(&path->base);
        return NULL;
    }
    put_u32(offer, path->queue_pair->qp_num);
    put_u32(offer, path->own.first_packet);
    put_u32(offer, path->own.domain);
    put_u32(offer, path->own.depth);
    put_u32(offer, path->own.mtu);
    put_u16(offer, path->own.lid);
    put_u8(offer, path->own.needs_gid);
    put_bytes(offer, path->own.gid.raw, sizeof path->own.gid.raw);
    put_u64(offer, (uintptr_t)path->stage.in);
    put_u32(offer, path->stage.in_registration->rkey);
    return &path->base;
}

struct ibv_ah_attr verbs_peer_address(const struct verbs_path *path) {
    struct ibv_ah_attr address = {.sl = path->options.service_level, .port_num = path->port};
    if (path->infiniband)
        address.dlid = path->peer.lid;
    if (!path->infiniband || path->own.needs_gid || path->peer.needs_gid ||
        path->peer.gid.global.subnet_prefix != path->own.gid.global.subnet_prefix) {
        address.is_global = 1;
        address.grh = (struct ibv_global_route){.dgid = path->peer.gid,
                                                .sgid_index = path->gid_index,
                                                .hop_limit = HOPS_MAX,
                                                .traffic_class = path->options.traffic_class};
    }
    return address;
}

static bool read_offer(struct verbs_path *path, struct reader *offer) {
    struct verbs_endpoint *peer = &path->peer;
    peer->queue_pair = get_count(offer, QUEUE_PAIR_MAX);
    peer->first_packet = get_count(offer, PACKET_NUMBER_MASK);
    peer->domain = get_count(offer, TRANSPORT_DOMAINS_MAX - 1);
    peer->depth = get_u32(offer);
    peer->mtu = get_count(offer, IBV_MTU_4096);
    peer->lid = get_u16(offer);
    peer->needs_gid = get_u8(offer);
    get_bytes(offer, peer->gid.raw, sizeof peer->gid.raw);
    peer->stage_address = get_u64(offer);
    peer->stage_key = get_u32(offer);
    if (offer->failed || peer->depth < VERBS_DEPTH_MIN || peer->mtu < IBV_MTU_256)
        transport_break(&path->base, "the peer's queue pair is described wrongly");
    return !transport_is_broken(&path->base);
}

static void start_sending(struct verbs_path *path) {
    struct ibv_qp_attr receiving = {.qp_state = IBV_QPS_RTR,
                                    .path_mtu = MIN(path->own.mtu, path->peer.mtu),
                                    .dest_qp_num = path->peer.queue_pair,
                                    .rq_psn = path->peer.first_packet,
                                    .ah_attr = verbs_peer_address(path),
                                    .max_dest_rd_atomic = 1,
                                    .min_rnr_timer = RNR_TIMER_640_US};
    int receiving_mask = IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_AV | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS,
                                  .sq_psn = path->own.first_packet,
                                  .timeout = path->options.timeout,
                                  .retry_cnt = path->options.retries,
                                  .rnr_retry = path->options.rnr_retries,
                                  .max_rd_atomic = 1};
    int sending_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    path->base.pad_bytes = 128U << receiving.path_mtu;
    if (succeeded(path, "the move to RTR",
                  verbs.modify_qp(path->queue_pair, &receiving, receiving_mask)) &&
        succeeded(path, "the move to RTS",
                  verbs.modify_qp(path->queue_pair, &sending, sending_mask)))
        path->credits = path->peer.depth;
}

void transport_verbs_connect(struct transport_path *path, struct reader *offer) {
    if (read_offer((struct verbs_path *)path, offer))
        start_sending((struct verbs_path *)path);
}
