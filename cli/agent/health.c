/* What only the doctor asks of a node, as the user who will run the jobs; and which jobs run. */
#include "agent/node.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "telemetry/telemetry.h"
#include "util/nvml.h"

static void set_known(json_t *object, const char *key, int64_t figure) {
    if (figure != NVML_UNKNOWN)
        cli_set_number(object, key, figure);
}

static void describe_gpus(json_t *reply) {
    struct nvml_gpu gpus[NVML_GPUS_MAX];
    int error;
    uint32_t count = nvml_read(gpus, &error);
    json_t *list = json_array();
    for (const struct nvml_gpu *gpu = gpus; gpu < gpus + count; gpu++) {
        json_t *object = json_object();
        set_known(object, "clock", gpu->megahertz);
        set_known(object, "max_clock", gpu->max_megahertz);
        set_known(object, "celsius", gpu->celsius);
        set_known(object, "replays", gpu->pcie_replays);
        set_known(object, "busy", gpu->busy_percent);
        set_known(object, "throttling", gpu->throttle_reasons);
        json_array_append_new(list, object);
    }
    json_object_set_new(reply, "gpus", list);
    cli_set_number(reply, "nvml_error", error);
}

/* By tag: a digest of its layers, and whether it is built for GPUs. */
static json_t *describe_images(void) {
    struct remote_task task = node_run("command -v docker >/dev/null && "
                                       "docker image ls -q | sort -u | xargs docker image inspect",
                                       5 * SECOND);
    json_t *images = json_object();
    JSON_EACH (image, cli_json_keep(json_loads(task.out, 0, NULL))) {
        char *layers = json_dumps(json_object_get(image, "RootFS"), JSON_SORT_KEYS);
        bool cuda = false;
        JSON_EACH (setting, json_object_get(json_object_get(image, "Config"), "Env"))
            cuda |=
                json_is_string(setting) && (cli_starts_with(json_string_value(setting), "CUDA_") ||
                                            cli_starts_with(json_string_value(setting), "NCCL_"));
        JSON_EACH (tag, layers ? json_object_get(image, "RepoTags") : NULL)
            if (json_is_string(tag))
                json_object_set_new(images, json_string_value(tag),
                                    json_pack("{ss sb}", "layers",
                                              node_digest(layers, strlen(layers)), "cuda", cuda));
        free(layers);
    }
    return images;
}

/* The settings that choose devices, wherever NCCL or a login would find them. */
static json_t *describe_pins(void) {
    static const char *const names[] = {"NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX",
                                        "GLOO_SOCKET_IFNAME"};
    json_t *pins = json_object();
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char where[PATH_MAX] = "the login's environment";
        const char *value = getenv(names[i]);
        char *in_file =
            value ? NULL
                  : setting_find_in_files(node_path("%s", ""), names[i], where, sizeof where);
        if (in_file)
            value = cli_keep(in_file);
        const char *at_login = node_field("/etc/environment", cli_format("%s=", names[i]));
        if (!value && *at_login) {
            value = at_login;
            base_format(where, sizeof where, "/etc/environment");
        }
        if (value)
            json_object_set_new(pins, names[i],
                                json_pack("{so so}", "value", cli_json_text(cli_printable(value)),
                                          "where", cli_json_text(where)));
    }
    return pins;
}

/* In bytes, or -1 for no limit. */
static int64_t lockable_memory(void) {
    struct rlimit limit;
    uint64_t rights = strtoull(node_field("/proc/self/status", "CapEff:"), NULL, 16);
    return rights >> CAP_IPC_LOCK & 1 || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
                   limit.rlim_cur == RLIM_INFINITY
               ? -1
               : (int64_t)limit.rlim_cur;
}

/* Whether logind removes this user's shared memory at the last logout, which is its default. */
static bool loses_shared_memory(const char *user) {
    const char *value = node_field("/etc/systemd/logind.conf", "RemoveIPC=");
    JSON_EACH (name, node_list("/etc/systemd/logind.conf.d")) {
        const char *later = node_field(
            cli_format("/etc/systemd/logind.conf.d/%s", json_string_value(name)), "RemoveIPC=");
        value = *later ? later : value;
    }
    return node_has(cli_format("/run/systemd/users/%u", getuid())) &&
           strtol(node_field("/proc/self/status", "Uid:"), NULL, 10) >= 1000 &&
           !node_has(cli_format("/var/lib/systemd/linger/%s", user)) &&
           (!*value || strchr("yt1", *value) || strcmp(value, "on") == 0);
}

/* What failed jobs left of their last state, for the report. */
static json_t *describe_failures(void) {
    enum { FILES_MAX = 64, TEXT_MAX = 1 << 16 };
    char folder[PATH_MAX];
    glob_t found;
    json_t *files = json_object();
    telemetry_state_path(folder, sizeof folder, TELEMETRY_FAILURES);
    if (!*folder || glob(cli_format("%s/*.txt", folder), 0, NULL, &found) != 0)
        return files;
    for (size_t i = 0; i < MIN(found.gl_pathc, FILES_MAX); i++)
        cli_set_text(files, strrchr(found.gl_pathv[i], '/') + 1,
                     cli_file_read(found.gl_pathv[i], TEXT_MAX, NULL));
    globfree(&found);
    return files;
}

const char *node_health(const json_t *request, json_t *reply) {
    static const char *const memory[] = {"MemTotal", "MemAvailable", "CmaTotal", "CmaFree"};
    bool verbs = false;
    for (size_t i = 0; i < COUNT_OF(memory); i++)
        cli_set_number(reply, memory[i],
                       strtoll(node_field("/proc/meminfo", cli_format("%s:", memory[i])), NULL, 10)
                           << 10);
    JSON_EACH (name, node_list("/dev/infiniband"))
        verbs |= cli_starts_with(json_string_value(name), "uverbs") &&
                 !access(node_path("/dev/infiniband/%s", json_string_value(name)), R_OK | W_OK);
    json_object_set(reply, "verbs_files", json_boolean(verbs));
    json_object_set(reply, "verbs_library",
                    json_boolean(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_LOCAL)));
    json_object_set(reply, "removes_ipc",
                    json_boolean(loses_shared_memory(cli_text_at(request, "user"))));
    cli_set_number(reply, "memlock", lockable_memory());
    json_object_set_new(reply, "pins", describe_pins());
    json_object_set_new(reply, "images", describe_images());
    json_t *installed = json_loads(
        node_run("PATH=$PATH:$HOME/.local/bin; braid node build", 10 * SECOND).out, 0, NULL);
    cli_set_text(reply, "installed", cli_text_at(cli_json_keep(installed), "build"));
    json_object_set_new(reply, "failures", describe_failures());
    describe_gpus(reply);
    return NULL;
}

/* A job has a `braid run-rank` (or an older release's `braid run-node`), or Braid's progress
 * thread, or NCCL with an RDMA device or shared memory. */
static bool is_job(const char *pid) {
    size_t size = 0;
    const char *words = cli_file_read(cli_format("/proc/%s/cmdline", pid), NODE_FILE_MAX, &size);
    const char *command = words && strlen(words) < size && cli_ends_with(words, "braid")
                              ? words + strlen(words) + 1
                              : "";
    if (strcmp(command, "run-rank") == 0 || strcmp(command, "run-node") == 0)
        return true;
    JSON_EACH (task, node_list(cli_format("/proc/%s/task", pid)))
        if (!strcmp(node_read("/proc/%s/task/%s/comm", pid, json_string_value(task)),
                    "braid-progress"))
            return true;
    const char *maps = cli_file_read(cli_format("/proc/%s/maps", pid), 16 << 20, NULL);
    return maps && strstr(maps, "/libnccl") &&
           (strstr(maps, "/dev/infiniband/uverbs") || strstr(maps, "/dev/shm/nccl-"));
}

json_t *node_jobs(void) {
    json_t *jobs = cli_json_keep(json_array());
    struct stat own = {0};
    (void)stat("/proc/self/ns/net", &own);
    JSON_EACH (entry, node_list("/proc/self/..")) {
        const char *pid = json_string_value(entry);
        struct stat network;
        uint64_t number;
        /* One with a network of its own does not use these ports. */
        if (cli_parse_number(pid, &number) &&
            (stat(cli_format("/proc/%s/ns/net", pid), &network) != 0 ||
             network.st_ino == own.st_ino) &&
            is_job(pid))
            json_array_append_new(jobs, cli_json_text(cli_format(
                                            "%s (pid %s)", node_read("/proc/%s/comm", pid), pid)));
    }
    return jobs;
}
