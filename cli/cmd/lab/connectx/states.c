/* A queue pair's moves from state to state. */
#include "nic.h"

#include <time.h>

enum {
    FOR_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    FOR_RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    FOR_RTS = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
              IBV_QP_MAX_QP_RD_ATOMIC,
    WHILE_SENDING = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER,
};

static bool may_move(enum ibv_qp_state from, enum ibv_qp_state to, int mask) {
    static const struct {
        enum ibv_qp_state from, to;
        int required, optional;
    } moves[] = {
        {IBV_QPS_RESET, IBV_QPS_INIT, FOR_INIT, 0},
        {IBV_QPS_INIT, IBV_QPS_INIT, 0, FOR_INIT},
        {IBV_QPS_INIT, IBV_QPS_RTR, FOR_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
        {IBV_QPS_RTR, IBV_QPS_RTS, FOR_RTS, WHILE_SENDING},
        {IBV_QPS_RTS, IBV_QPS_RTS, 0, WHILE_SENDING},
    };
    mask &= ~IBV_QP_STATE;
    for (size_t i = 0; i < sizeof moves / sizeof moves[0]; i++)
        if (moves[i].from == from && moves[i].to == to)
            return (mask & ~moves[i].optional) == moves[i].required;
    return !mask && (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET));
}

/* Takes the attributes that the mask names, and returns whether they are all in range. */
static bool merge(struct ibv_qp_attr *all, const struct ibv_qp_attr *given, int mask) {
#define TAKE(bit, field) all->field = mask & (bit) ? given->field : all->field
    TAKE(IBV_QP_STATE, qp_state);
    TAKE(IBV_QP_PKEY_INDEX, pkey_index);
    TAKE(IBV_QP_PORT, port_num);
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    TAKE(IBV_QP_AV, ah_attr);
    TAKE(IBV_QP_PATH_MTU, path_mtu);
    TAKE(IBV_QP_DEST_QPN, dest_qp_num);
    TAKE(IBV_QP_RQ_PSN, rq_psn);
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
    TAKE(IBV_QP_TIMEOUT, timeout);
    TAKE(IBV_QP_RETRY_CNT, retry_cnt);
    TAKE(IBV_QP_RNR_RETRY, rnr_retry);
    TAKE(IBV_QP_SQ_PSN, sq_psn);
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
#undef TAKE
    const struct ibv_ah_attr *path = &all->ah_attr;
    if (mask & IBV_QP_AV &&
        (!path->is_global || path->port_num != 1 || path->grh.sgid_index >= CX_GIDS ||
         all->path_mtu < IBV_MTU_256 || all->path_mtu > IBV_MTU_4096))
        return false;
    return (!(mask & IBV_QP_PORT) || all->port_num == 1) && all->pkey_index == 0 &&
           all->dest_qp_num <= CX_NUMBER_MASK && all->max_dest_rd_atomic <= CX_READS_MAX &&
           all->max_rd_atomic <= CX_READS_MAX && all->min_rnr_timer < 32 && all->timeout < 32 &&
           all->retry_cnt < 8 && all->rnr_retry < 8;
}

static int find_route(const struct cx_device *device, const struct ibv_qp_attr *attributes,
                      struct cx_route *route) {
    const struct ibv_global_route *header = &attributes->ah_attr.grh;
    const struct cx_gid *source = &device->half->gids[header->sgid_index];
    *route = (struct cx_route){.number = attributes->dest_qp_num,
                               .version = source->version,
                               .mtu = 128U << attributes->path_mtu,
                               .gid = header->dgid};
    if (!route->version)
        return ENODATA;
    if (device->half->connects_to_fail > 0 && device->half->connects_to_fail-- > 0) {
        nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
        return ETIMEDOUT;
    }
    return cx_resolve(device, source, route);
}

/* A peer that does not exist is no error: the packets for it are lost. */
static int meet_peer(struct cx_qp *qp, struct cx_route route) {
    struct cx_queue_pair *peer = &cx_lab->queue_pairs[route.number % CX_QUEUE_PAIRS];
    route.node = qp->device->node;
    if (route.number && peer->number == route.number) {
        qp->peer_requests_size = (size_t)peer->depth * peer->stride;
        qp->peer_requests = cx_map_requests(route.number, qp->peer_requests_size, 0);
        if (!qp->peer_requests && errno != ENOENT)
            return errno;
        qp->peer = qp->peer_requests ? peer : NULL;
        route.node = peer->node;
    }
    qp->shared->route = route;
    return 0;
}

static int move(struct cx_qp *qp, enum ibv_qp_state from, const struct ibv_qp_attr *attributes,
                struct cx_route route) {
    struct cx_queue_pair *shared = qp->shared;
    enum ibv_qp_state to = attributes->qp_state;
    if (to == IBV_QPS_RESET) {
        cx_reset(qp);
        return 0;
    }
    if (to == IBV_QPS_ERR) {
        cx_fail(qp, IBV_WC_WR_FLUSH_ERR);
        return 0;
    }
    if (shared->state != from) /* It has failed meanwhile. */
        return EINVAL;
    int error = to == IBV_QPS_RTR ? meet_peer(qp, route) : 0;
    if (error)
        return error;
    qp->attributes = *attributes;
    shared->send_psn = attributes->sq_psn & CX_NUMBER_MASK;
    shared->receive_psn = attributes->rq_psn & CX_NUMBER_MASK;
    shared->rnr_retries = attributes->rnr_retry;
    shared->state = to;
    return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask) {
    struct cx_qp *own = (struct cx_qp *)qp;
    struct ibv_qp_attr all = own->attributes;
    struct cx_route route = {0};
    enum ibv_qp_state from = all.qp_state = own->shared->state;
    if (!merge(&all, attr, attr_mask) || !may_move(from, all.qp_state, attr_mask))
        return errno = EINVAL;
    int error = attr_mask & IBV_QP_AV ? find_route(own->device, &all, &route) : 0;
    if (error)
        return errno = error;
    if (all.qp_state == IBV_QPS_RESET || all.qp_state == IBV_QPS_ERR)
        cx_linger(own);
    cx_engine_lock(own->device->engine);
    error = move(own, from, &all, route);
    cx_engine_unlock(own->device->engine);
    if (error)
        return errno = error;
    qp->state = all.qp_state;
    cx_notify(own->device->engine->wakeup);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr) {
    const struct cx_qp *own = (struct cx_qp *)qp;
    *attr = own->attributes;
    attr->qp_state = attr->cur_qp_state = own->shared->state;
    attr->cap = own->cap;
    *init_attr = (struct ibv_qp_init_attr){.qp_context = qp->qp_context,
                                           .send_cq = qp->send_cq,
                                           .recv_cq = qp->recv_cq,
                                           .cap = own->cap,
                                           .qp_type = qp->qp_type,
                                           .sq_sig_all = own->signals_all};
    if (attr_mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    return 0;
}
