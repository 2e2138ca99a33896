/* What should be the same on every node, and settings that lead jobs astray. */
#include "cmd/doctor/doctor.h"

#include <string.h>

#include "fabric/fabric.h"

#define UPDATE                                                                                     \
    "sudo apt update && sudo apt dist-upgrade && sudo fwupdmgr refresh && sudo fwupdmgr upgrade"

/* Reports the nodes that differ from the most common value. One with none is passed over. */
static void compare(struct doctor *doctor, const char **values, const char *what,
                    struct finding finding) {
    const struct map_node *usual = NULL;
    uint32_t most = 0;
    EACH_NODE (node, &doctor->map) {
        uint32_t count = 0;
        EACH_NODE (other, &doctor->map)
            count += *values[node->index] && strcmp(values[node->index], values[other->index]) == 0;
        usual = count > most ? node : usual;
        most = MAX(most, count);
    }
    EACH_NODE (node, &doctor->map) {
        if (!usual || !*values[node->index] ||
            strcmp(values[node->index], values[usual->index]) == 0)
            continue;
        finding.node = node;
        finding.key = what;
        finding.seen = cli_format("%s is %s on %s, and %s on %s", what, values[node->index],
                                  node->name, values[usual->index], usual->name);
        doctor_find(doctor, finding);
    }
}

/* Only an image that is built for GPUs is likely to be a job's. */
static void compare_image(struct doctor *doctor, const char *tag, bool cuda) {
    const char *values[REMOTE_NODES_MAX];
    EACH_NODE (node, &doctor->map) {
        const struct health_image *image = ARRAY_FIND(doctor->health[node->index].images, tag);
        values[node->index] = image ? cli_format("%.12s", image->layers) : "";
    }
    compare(doctor, values, cli_format("the digest of the layers of %s", tag),
            (struct finding){
                "image-differs", cuda ? DOCTOR_FAULT : DOCTOR_ADVICE,
                .mend = cli_format("docker save %s | ssh NODE docker load", cli_quote(tag)),
                .confirm = cli_format("on each: docker image inspect -f '{{.RootFS.Layers}}' %s",
                                      cli_quote(tag))});
}

void doctor_versions(struct doctor *doctor) {
    enum { BUILD, DRIVER, SYSTEM, KERNEL, FIRMWARE, KINDS };
    const char *values[KINDS][REMOTE_NODES_MAX];
    struct ARRAY_OF(struct health_image) images = {0};
    /* Builds for two architectures can share only their version. */
    bool mixed = false;
    EACH_NODE (node, &doctor->map)
        mixed |=
            strcmp(node->remote->machine, map_next_node(&doctor->map, NULL)->remote->machine) != 0;
    EACH_NODE (node, &doctor->map) {
        const char *build = doctor->health[node->index].installed;
        values[BUILD][node->index] =
            cli_format("%.*s", (int)strcspn(build, mixed ? "-" : ""), build);
        values[DRIVER][node->index] = node->inventory.gpu_driver;
        values[SYSTEM][node->index] = node->inventory.os;
        values[KERNEL][node->index] = node->inventory.kernel;
        values[FIRMWARE][node->index] = node->half_count ? node->halves[0].device->firmware : "";
        ARRAY_EACH (image, doctor->health[node->index].images)
            if (!ARRAY_FIND(images, image->tag))
                *ARRAY_ADD(images) = *image;
    }
    compare(doctor, values[BUILD], "the installed Braid",
            (struct finding){"library-differs", .mend = "install the same package on every node",
                             .confirm = "on each: braid node build"});
    compare(doctor, values[DRIVER], "the GPU driver",
            (struct finding){"driver-differs", .mend = "on each: " UPDATE,
                             .confirm = "on each: cat /proc/driver/nvidia/version"});
    compare(doctor, values[SYSTEM], "the system",
            (struct finding){"system-differs", DOCTOR_ADVICE, .mend = "on each: " UPDATE,
                             .confirm = "on each: cat /etc/os-release"});
    compare(doctor, values[KERNEL], "the kernel",
            (struct finding){"system-differs", DOCTOR_ADVICE, .mend = "on each: " UPDATE,
                             .confirm = "on each: uname -r"});
    compare(doctor, values[FIRMWARE], "the NIC's firmware",
            (struct finding){"firmware-differs", DOCTOR_ADVICE, .mend = "on each: " UPDATE,
                             .confirm = "on each: ibv_devinfo | grep fw_ver"});
    ARRAY_EACH (image, images)
        compare_image(doctor, image->tag, image->cuda);
}

/* Returns whether it was at fault. */
static bool check_pin(struct doctor *doctor, struct map_node *node, const char *name) {
    const struct health_pin *pin = ARRAY_FIND(doctor->health[node->index].pins, name);
    const char *list = pin ? pin->value : "";
    const char *wifi = NULL;
    bool rdma = strcmp(name, "NCCL_IB_HCA") == 0;
    bool wired = false;
    if (!*list || (rdma && !node->inventory.rdma_devices.count))
        return false;
    ARRAY_EACH (device, node->inventory.devices) {
        const char *own = rdma ? device->rdma : device->name;
        if (!own || !device->carrier || !fabric_list_allows(list, own, 1))
            continue;
        wifi = device->wireless ? own : wifi;
        wired |= !device->wireless;
    }
    if (!wired)
        FIND(doctor, "interface-setting", .key = name, .node = node,
             .seen =
                 cli_format("%s is '%s' in %s, which names %s", name, list, pin->where,
                            wifi ? cli_format("only Wi-Fi, %s", wifi) : "no device with a link"),
             .mend = ON(node, "unset %s; Braid needs no such setting", name),
             .confirm = ON(node, "ip -brief link"));
    return !wired;
}

static void check_memory(struct doctor *doctor, struct map_node *node) {
    const struct health *health = &doctor->health[node->index];
    int64_t available = health->memory_available;
    if (available && available < health->memory_total / 25)
        FIND(doctor, "low-memory", DOCTOR_ADVICE, .node = node,
             .seen = cli_format("only %s is available. A GB10's GPU shares it, and the node "
                                "freezes when it runs out",
                                cli_size_text((uint64_t)available)),
             .mend =
                 ON(node, "stop what holds it; see: ps aux --sort=-rss | head; du -sh /dev/shm"),
             .confirm = ON(node, "free -h"));
    if (health->removes_ipc)
        FIND(doctor, "remove-ipc", DOCTOR_ADVICE, "", node,
             .seen = "logind removes the user's shared memory at the last logout, which kills "
                     "ranks that outlive it",
             .mend = cli_format("on each: sudo loginctl enable-linger %s",
                                cli_quote(node->remote->user)),
             .confirm = cli_format("on each: loginctl show-user %s -p Linger",
                                   cli_quote(node->remote->user)));
}

void doctor_settings(struct doctor *doctor) {
    static const char *const names[] = {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_IB_HCA"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *values[REMOTE_NODES_MAX];
        bool faulty = false;
        EACH_NODE (node, &doctor->map) {
            const struct health_pin *pin = ARRAY_FIND(doctor->health[node->index].pins, names[i]);
            values[node->index] = pin && *pin->value ? pin->value : "unset";
            faulty |= check_pin(doctor, node, names[i]);
        }
        if (!faulty)
            compare(
                doctor, values, names[i],
                (struct finding){
                    "settings-differ", DOCTOR_ADVICE,
                    .mend = cli_format("on each: unset %s; Braid needs no such setting", names[i]),
                    .confirm = cli_format("on each: printenv %s; cat ~/.nccl.conf /etc/nccl.conf",
                                          names[i])});
    }
    EACH_NODE (node, &doctor->map)
        check_memory(doctor, node);
}
