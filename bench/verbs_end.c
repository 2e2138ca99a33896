#include "verbs_end.h"

#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MUST(made) ((made) ? (void)0 : err(1, "%s", #made))

struct ibv_context *end_open_device(const char *name) {
    struct ibv_context *context = NULL;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices);
    errno = ENODEV;
    for (struct ibv_device **device = devices; *device && !context; device++)
        if (strcmp(ibv_get_device_name(*device), name) == 0)
            context = ibv_open_device(*device);
    if (!context)
        err(1, "cannot open %s", name);
    ibv_free_device_list(devices);
    return context;
}

void end_open(struct end *end, const char *device, void *memory, size_t size) {
    *end = (struct end){
        .context = end_open_device(device),
        .memory = memory,
        .attributes = {
            .port_num = 1,
            .qp_access_flags = END_ACCESS,
            .path_mtu = IBV_MTU_4096,
            .ah_attr = {{.sgid_index = 3, .hop_limit = 64}, .is_global = 1, .port_num = 1},
            .max_dest_rd_atomic = 1,
            .max_rd_atomic = 1,
            .min_rnr_timer = 12,
            .timeout = 14,
            .retry_cnt = 7,
            .rnr_retry = 7}};
    MUST(end->pd = ibv_alloc_pd(end->context));
    MUST(end->mr = ibv_reg_mr(end->pd, memory, size, END_ACCESS));
    MUST(end->cq = ibv_create_cq(end->context, 2 * END_DEPTH, NULL, NULL, 0));
    struct ibv_qp_init_attr shape = {.send_cq = end->cq,
                                     .recv_cq = end->cq,
                                     .cap = {END_DEPTH, END_DEPTH, 2, 2, 0},
                                     .qp_type = IBV_QPT_RC};
    MUST(end->qp = ibv_create_qp(end->pd, &shape));
    MUST(end_move(end, IBV_QPS_INIT) == 0);
}

void end_close(struct end *end) {
    MUST(!end->qp || ibv_destroy_qp(end->qp) == 0);
    MUST(!end->mr || ibv_dereg_mr(end->mr) == 0);
    MUST(ibv_destroy_cq(end->cq) == 0);
    MUST(ibv_dealloc_pd(end->pd) == 0);
    MUST(ibv_close_device(end->context) == 0);
}

struct end_card end_card(const struct end *end) {
    struct end_card card = {
        .address = (uintptr_t)end->memory, .number = end->qp->qp_num, .key = end->mr->rkey};
    MUST(ibv_query_gid(end->context, 1, end->attributes.ah_attr.grh.sgid_index, &card.gid) == 0);
    return card;
}

int end_move(struct end *end, enum ibv_qp_state state) {
    static const int masks[IBV_QPS_UNKNOWN] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                        IBV_QP_MAX_QP_RD_ATOMIC};
    end->attributes.qp_state = state;
    return ibv_modify_qp(end->qp, &end->attributes, IBV_QP_STATE | masks[state]);
}

int end_connect(struct end *end, struct end_card peer) {
    end->peer = peer;
    end->attributes.dest_qp_num = peer.number;
    end->attributes.ah_attr.grh.dgid = peer.gid;
    int error = end_move(end, IBV_QPS_RTR);
    return error ? error : end_move(end, IBV_QPS_RTS);
}

int end_post(const struct end *end, enum ibv_wr_opcode opcode, uint32_t offset, uint32_t length,
             unsigned flags) {
    struct ibv_sge piece = {(uintptr_t)end->memory + offset, length, end->mr->lkey};
    struct ibv_send_wr request = {.wr_id = offset,
                                  .sg_list = &piece,
                                  .num_sge = length > 0,
                                  .opcode = opcode,
                                  .send_flags = flags,
                                  .imm_data = htonl(offset),
                                  .wr.rdma = {end->peer.address + offset, end->peer.key}};
    struct ibv_send_wr *refused;
    return ibv_post_send(end->qp, &request, &refused);
}

int end_receive(const struct end *end, uint32_t offset, uint32_t length) {
    struct ibv_sge piece = {(uintptr_t)end->memory + offset, length, end->mr->lkey};
    struct ibv_recv_wr request = {.wr_id = offset, .sg_list = &piece, .num_sge = length > 0};
    struct ibv_recv_wr *refused;
    return ibv_post_recv(end->qp, &request, &refused);
}

void *end_share(const char *name, size_t size) {
    char path[PATH_MAX];
    const char *folder = getenv("BRAID_LAB_SCRATCH");
    if (!folder)
        errx(2, "run this under `braid lab --rdma`");
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    MUST(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    MUST(memory != MAP_FAILED);
    close(fd);
    return memory;
}

double end_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
