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

static void compare_surveys(struct doctor *doctor, const char *key, const char *what,
                            struct finding finding) {
    const char *values[REMOTE_NODES_MAX];
    EACH_NODE (node, &doctor->map)
        values[node->index] = cli_text_at(node->survey, key);
    compare(doctor, values, what, finding);
}

/* Only an image that is built for GPUs is likely to be a job's. */
static void compare_image(struct doctor *doctor, const char *tag, bool cuda) {
    const char *values[REMOTE_NODES_MAX];
    EACH_NODE (node, &doctor->map)
        values[node->index] = cli_format(
            "%.12s", cli_text_at(json_object_get(
                                     json_object_get(doctor->health[node->index], "images"), tag),
                                 "layers"));
    compare(doctor, values, cli_format("the digest of the layers of %s", tag),
            (struct finding){
                "image-differs", cuda ? DOCTOR_FAULT : DOCTOR_ADVICE,
                .mend = cli_format("docker save %s | ssh NODE docker load", cli_quote(tag)),
                .confirm = cli_format("on each: docker image inspect -f '{{.RootFS.Layers}}' %s",
                                      cli_quote(tag))});
}

void doctor_versions(struct doctor *doctor) {
    const char *values[REMOTE_NODES_MAX];
    json_t *images = cli_json_keep(json_object());
    const char *tag;
    json_t *image;
    /* Builds for two architectures can share only their version. */
    bool mixed = false;
    EACH_NODE (node, &doctor->map)
        mixed |=
            strcmp(node->remote->machine, map_next_node(&doctor->map, NULL)->remote->machine) != 0;
    EACH_NODE (node, &doctor->map) {
        const char *build = cli_text_at(doctor->health[node->index], "installed");
        values[node->index] = cli_format("%.*s", (int)strcspn(build, mixed ? "-" : ""), build);
        json_object_update_missing(images, json_object_get(doctor->health[node->index], "images"));
    }
    compare(doctor, values, "the installed Braid",
            (struct finding){"library-differs", .mend = "install the same package on every node",
                             .confirm = "on each: braid node build"});
    compare_surveys(doctor, "gpu_driver", "the GPU driver",
                    (struct finding){"driver-differs", .mend = "on each: " UPDATE,
                                     .confirm = "on each: cat /proc/driver/nvidia/version"});
    compare_surveys(doctor, "os", "the system",
                    (struct finding){"system-differs", DOCTOR_ADVICE, .mend = "on each: " UPDATE,
                                     .confirm = "on each: cat /etc/os-release"});
    compare_surveys(doctor, "kernel", "the kernel",
                    (struct finding){"system-differs", DOCTOR_ADVICE, .mend = "on each: " UPDATE,
                                     .confirm = "on each: uname -r"});
    EACH_NODE (node, &doctor->map)
        values[node->index] =
            node->half_count ? cli_text_at(node->halves[0].facts, "firmware") : "";
    compare(doctor, values, "the NIC's firmware",
            (struct finding){"firmware-differs", DOCTOR_ADVICE, .mend = "on each: " UPDATE,
                             .confirm = "on each: ibv_devinfo | grep fw_ver"});
    json_object_foreach (images, tag, image)
        compare_image(doctor, tag, cli_flag_at(image, "cuda"));
}

/* Returns whether it was at fault. */
static bool check_pin(struct doctor *doctor, struct map_node *node, const char *name) {
    const json_t *pin = json_object_get(json_object_get(doctor->health[node->index], "pins"), name);
    const char *list = cli_text_at(pin, "value");
    const char *wifi = NULL;
    bool rdma = strcmp(name, "NCCL_IB_HCA") == 0;
    bool wired = false;
    if (!*list || (rdma && !json_array_size(json_object_get(node->survey, "rdma_devices"))))
        return false;
    JSON_EACH (device, json_object_get(node->survey, "devices")) {
        const char *own = cli_text_at(device, rdma ? "rdma" : "name");
        if (!*own || !cli_flag_at(device, "carrier") || !fabric_list_allows(list, own, 1))
            continue;
        wifi = cli_flag_at(device, "wireless") ? own : wifi;
        wired |= !cli_flag_at(device, "wireless");
    }
    if (!wired)
        FIND(doctor, "interface-setting", .key = name, .node = node,
             .seen = cli_format(
                 "%s is '%s' in %s, which names %s", name, list, cli_text_at(pin, "where"),
                 wifi ? cli_format("only Wi-Fi, %s", wifi) : "no device with a link"),
             .mend = doctor_on(node, "unset %s; Braid needs no such setting", name),
             .confirm = doctor_on(node, "ip -brief link"));
    return !wired;
}

static void check_memory(struct doctor *doctor, struct map_node *node) {
    const json_t *health = doctor->health[node->index];
    char size[CLI_SIZE_TEXT_MAX];
    int64_t available = cli_number_at(health, "MemAvailable");
    if (available && available < cli_number_at(health, "MemTotal") / 25)
        FIND(doctor, "low-memory", DOCTOR_ADVICE, .node = node,
             .seen = cli_format("only %s is available. A GB10's GPU shares it, and the node "
                                "freezes when it runs out",
                                cli_size_text((uint64_t)available, size)),
             .mend = doctor_on(
                 node, "stop what holds it; see: ps aux --sort=-rss | head; du -sh /dev/shm"),
             .confirm = doctor_on(node, "free -h"));
    if (cli_flag_at(health, "removes_ipc"))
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
            const char *value = cli_text_at(
                json_object_get(json_object_get(doctor->health[node->index], "pins"), names[i]),
                "value");
            values[node->index] = *value ? value : "unset";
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
