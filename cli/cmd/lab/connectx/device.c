/* Listing, opening and querying devices. */
#include "nic.h"

#include <endian.h>
#include <stddef.h>
#include <sys/eventfd.h>

#undef ibv_get_device_list
#undef ibv_query_port

enum {
    ROCE_HEADERS_MAX = 96, /* what the kernel sets aside of a network device's MTU */
    WIDTH_2X = 16,
    SPEED_100G_A_LANE = 128,
    PHYSICAL_DISABLED = 3,
    PHYSICAL_LINK_UP = 5,
};

static struct cx_half *half_of(const struct ibv_context *context) {
    return ((const struct cx_context *)context)->device->half;
}

/* In the order of their PCI addresses. */
struct ibv_device **ibv_get_device_list(int *num_devices) {
    static const uint32_t order[CX_HALVES] = {0, 2, 1, 3};
    struct cx_device *devices = cx_devices();
    struct ibv_device **list = devices ? calloc(CX_HALVES + 1, sizeof(struct ibv_device *)) : NULL;
    for (uint32_t i = 0; list && i < CX_HALVES; i++)
        list[i] = &devices[order[i]].verbs;
    if (num_devices)
        *num_devices = list ? CX_HALVES : 0;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {
    free((void *)list);
}

const char *ibv_get_device_name(struct ibv_device *device) {
    return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device) {
    return ((struct cx_device *)device)->half->guid;
}

int ibv_get_device_index(struct ibv_device *device) {
    return (int)((struct cx_device *)device)->number;
}

int ibv_fork_init(void) {
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return IBV_FORK_UNNEEDED;
}

static void free_context(struct cx_context *context) {
    for (struct cx_event *event = TAILQ_FIRST(&context->events), *next; event; event = next) {
        next = TAILQ_NEXT(event, in_context);
        free(event);
    }
    close(context->verbs.cmd_fd);
    close(context->verbs.async_fd);
    free(context);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct cx_context *context = cx_allocate(sizeof *context);
    if (!context)
        return NULL;
    context->verbs = (struct ibv_context){.device = device,
                                          .ops = {.poll_cq = cx_poll_cq,
                                                  .req_notify_cq = cx_req_notify_cq,
                                                  .post_send = cx_post_send,
                                                  .post_recv = cx_post_recv},
                                          .cmd_fd = eventfd(0, EFD_CLOEXEC),
                                          .async_fd = eventfd(0, EFD_CLOEXEC),
                                          .num_comp_vectors = 1,
                                          .mutex = PTHREAD_MUTEX_INITIALIZER};
    int error = context->verbs.cmd_fd < 0 || context->verbs.async_fd < 0 ? errno : 0;
    context->device = (struct cx_device *)device;
    context->port_changes = context->device->half->port_changes;
    context->gid_changes = context->device->half->gid_changes;
    TAILQ_INIT(&context->events);

    struct cx_engine *engine = context->device->engine;
    cx_engine_lock(engine);
    if (!error)
        error = cx_engine_start(engine);
    if (!error)
        LIST_INSERT_HEAD(&engine->contexts, context, in_engine);
    cx_engine_unlock(engine);
    if (!error)
        return &context->verbs;
    free_context(context);
    return CX_REFUSE(error);
}

int ibv_close_device(struct ibv_context *context) {
    struct cx_context *own = (struct cx_context *)context;
    own->closing = true;
    for (struct cx_resource *resource; (resource = LIST_FIRST(&own->resources));)
        resource->destroy(resource->object);
    cx_engine_lock(own->device->engine);
    LIST_REMOVE(own, in_engine);
    cx_engine_unlock(own->device->engine);
    free_context(own);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr) {
    const struct cx_device *device = ((struct cx_context *)context)->device;
    *device_attr = (struct ibv_device_attr){
        .fw_ver = CX_FIRMWARE,
        .node_guid = device->half->guid,
        .sys_image_guid = cx_lab->nodes[device->node].halves[0].guid,
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~(uint64_t)0xfff,
        .vendor_id = 0x2c9,
        .vendor_part_id = CX_PART,
        .max_qp = CX_QUEUE_PAIRS,
        .max_qp_wr = CX_QUEUE_MAX,
        .device_cap_flags =
            IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN,
        .max_sge = CX_PIECES_MAX,
        .max_sge_rd = CX_PIECES_MAX,
        .max_cq = 1 << 24,
        .max_cqe = CX_COMPLETIONS_MAX,
        .max_mr = CX_KEYS,
        .max_pd = 1 << 23,
        .max_qp_rd_atom = CX_READS_MAX,
        .max_res_rd_atom = CX_READS_MAX * CX_QUEUE_PAIRS,
        .max_qp_init_rd_atom = CX_READS_MAX,
        .atomic_cap = IBV_ATOMIC_NONE,
        .max_pkeys = 1,
        .phys_port_cnt = 1};
    return 0;
}

/* Callers may have the oldest form of the structure, which ends with `flags`. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr) {
    const struct cx_half *half = half_of(context);
    bool active = half->port_changes % 2;
    struct ibv_port_attr port = {.state = active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                                 .max_mtu = IBV_MTU_4096,
                                 .active_mtu = IBV_MTU_4096,
                                 .gid_tbl_len = CX_GIDS,
                                 .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
                                 .max_msg_sz = CX_MESSAGE_MAX,
                                 .pkey_tbl_len = 1,
                                 .active_width = WIDTH_2X,
                                 .active_speed = SPEED_100G_A_LANE,
                                 .phys_state = active ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED,
                                 .link_layer = IBV_LINK_LAYER_ETHERNET,
                                 .flags = IBV_QPF_GRH_REQUIRED};
    if (port_num != 1)
        return errno = EINVAL;
    while (port.active_mtu > IBV_MTU_256 &&
           (128U << port.active_mtu) + ROCE_HEADERS_MAX > half->mtu)
        port.active_mtu--;
    memcpy(port_attr, &port, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size) {
    const struct cx_half *half = half_of(context);
    if (port_num != 1 || gid_index >= CX_GIDS || flags || entry_size < sizeof *entry)
        return EINVAL;
    uint32_t version = half->gids[gid_index].version;
    if (!version)
        return ENODATA;
    *entry = (struct ibv_gid_entry){half->gids[gid_index].value, gid_index, port_num,
                                    version == 1 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2,
                                    (uint32_t)half->netdev};
    return 0;
}

/* An empty entry reads as zeros. */
int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid) {
    struct ibv_gid_entry entry = {0};
    if (ibv_query_gid_ex(context, port_num, (uint32_t)index, &entry, 0) == EINVAL) {
        errno = EINVAL;
        return -1;
    }
    *gid = entry.gid;
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey) {
    (void)context;
    if (port_num != 1 || index != 0) {
        errno = EINVAL;
        return -1;
    }
    *pkey = htobe16(0xffff);
    return 0;
}
