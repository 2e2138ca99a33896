/* Whether a job, as this user and in this container, can use RDMA. */
#include "cmd/doctor/doctor.h"

#include <stdlib.h>
#include <string.h>

#define MEMLOCK_LEAST ((int64_t)256 << 20)
/* From here on, the library has room for its paths, and stages the rings that do not fit. */
#define MEMLOCK_FOR_PATHS ((int64_t)8 << 20)
#define DOCKER_FLAGS "docker run --network host --device /dev/infiniband --ulimit memlock=-1 ..."

/* Whether the entry at `index`, or any for -1, is a RoCE v2 GID of the half's address. */
static bool has_gid(const struct map_half *half, int64_t index) {
    struct fabric_address found;
    ARRAY_EACH (gid, half->device->gids)
        if ((index < 0 || gid->index == index) && gid->v2 && map_address_text(half) &&
            address_parse(gid->gid, &found) &&
            strcmp(address_text(&found), map_address_text(half)) == 0)
            return true;
    return false;
}

static void check_half(struct doctor *doctor, struct map_half *half) {
    const struct health_pin *pin =
        ARRAY_FIND(doctor->health[half->node->index].pins, "NCCL_IB_GID_INDEX");
    const char *rdma = half->device->rdma;
    const char *state = half->device->rdma_state;
    if (!rdma)
        FIND(doctor, "no-rdma-device", .key = half->node->name, .half = half,
             .seen = "it has no RDMA device, so TCP is used, which is much slower",
             .mend = ON(half->node, "sudo modprobe mlx5_ib"),
             .confirm = ON(half->node, "rdma link"));
    else if (!strstr(state, "ACTIVE") || !has_gid(half, -1))
        FIND(doctor, "no-gid", .half = half,
             .seen = strstr(state, "ACTIVE")
                         ? cli_format("%s has no RoCE v2 GID for %s", rdma, map_address_text(half))
                         : cli_format("the port of %s is in the state %s", rdma, state),
             .mend = ON(half->node, "sudo ip link set %s down && sudo ip link set %s up",
                        half->quoted, half->quoted),
             .confirm = ON(half->node, "ibv_devinfo -v -d %s", cli_quote(rdma)));
    else if (pin && (!*pin->value || !has_gid(half, strtoll(pin->value, NULL, 10))))
        FIND(doctor, "stale-gid-index", DOCTOR_ADVICE, half->node->name, .half = half,
             .seen = cli_format("NCCL_IB_GID_INDEX is '%s' in %s, which is not the RoCE v2 GID of "
                                "the half's address. "
                                "Braid goes on without it, and NCCL fails",
                                pin->value, pin->where),
             .mend = ON(half->node, "unset NCCL_IB_GID_INDEX"),
             .confirm = ON(half->node, "ibv_devinfo -v -d %s", cli_quote(rdma)));
    doctor->no_rdma[half->node->index] |= !rdma || !strstr(state, "ACTIVE") || !has_gid(half, -1);
}

/* In a container these have one cause: how it was started. */
static void lacks(struct doctor *doctor, struct map_node *node, struct finding finding) {
    finding.node = node;
    if (node->inventory.container) {
        finding.code = "container";
        finding.key = node->name;
        finding.mend = DOCKER_FLAGS ", with an image that has libibverbs1 and ibverbs-providers";
    }
    doctor_find(doctor, finding);
}

static void check_node(struct doctor *doctor, struct map_node *node) {
    const struct health *health = &doctor->health[node->index];
    int64_t memlock = health->memlock;
    bool has_room = memlock < 0 || memlock >= MEMLOCK_FOR_PATHS;
    doctor->no_rdma[node->index] |= !has_room || !health->verbs_files || !health->verbs_library;
    if (!health->verbs_files)
        lacks(doctor, node,
              (struct finding){"no-verbs", .key = node->name,
                               .seen = "/dev/infiniband cannot be opened, so TCP is used",
                               .mend = ON(node, "sudo modprobe ib_uverbs"),
                               .confirm = ON(node, "ibv_devinfo")});
    if (!health->verbs_library)
        lacks(doctor, node,
              (struct finding){"no-verbs", .key = node->name,
                               .seen = "libibverbs.so.1 is missing, so TCP is used",
                               .mend = ON(node, "sudo apt install libibverbs1 ibverbs-providers"),
                               .confirm = ON(node, "ibv_devinfo")});
    if (memlock >= 0 && memlock < MEMLOCK_LEAST)
        lacks(doctor, node,
              (struct finding){
                  "memlock",
                  .seen = cli_format(
                      "only %s of memory may be locked, %s", cli_size_text((uint64_t)memlock),
                      has_room ? "so the CPU copies what RDMA would reach directly, which is slower"
                               : "too little for RDMA's buffers"),
                  .mend = ON(node, "echo '* - memlock unlimited' | sudo tee "
                                   "/etc/security/limits.d/memlock.conf, and log in again"),
                  .confirm = ON(node, "ulimit -l")});
    if (health->cma_free > health->cma_total) {
        doctor->no_rdma[node->index] = true;
        FIND(doctor, "cma", .node = node, .breaks = true,
             .seen = cli_format("CmaFree is above CmaTotal under kernel %s, with which ibv_reg_mr "
                                "fails with ENOMEM",
                                node->inventory.kernel),
             .mend = ON(node, "add kho=off to GRUB_CMDLINE_LINUX in /etc/default/grub, "
                              "then: sudo update-grub && sudo reboot"),
             .confirm = ON(node, "grep Cma /proc/meminfo"));
    }
}

void doctor_rdma(struct doctor *doctor) {
    bool any = false;
    EACH_HALF (half, &doctor->map)
        any |= half->device->rdma || strcmp(half->device->driver, "mlx5_core") == 0;
    EACH_NODE (node, &doctor->map) {
        bool own = node->inventory.rdma_devices.count;
        doctor->no_rdma[node->index] = !own || !any;
        if (own)
            check_node(doctor, node);
    }
    EACH_HALF (half, &doctor->map)
        if (any && doctor_is_sound(half))
            check_half(doctor, half);
    doctor->skipped = any ? NULL : "there is no RDMA NIC, so the rest runs over TCP";
}
