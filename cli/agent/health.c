/* What only the doctor asks of a node, as the user who will run the jobs; and which jobs run. */
#include "agent/node.h"

#include <dlfcn.h>
#include <limits.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "telemetry/telemetry.h"

static void describe_images(struct health *health) {
    struct remote_task task = node_run("command -v docker >/dev/null && "
                                       "docker image ls -q | sort -u | xargs docker image inspect",
                                       5 * SECOND);

    JSON_EACH (image, cli_json_keep(json_loads(task.out, 0, NULL))) {
        char *layers = json_dumps(json_object_get(image, "RootFS"), JSON_SORT_KEYS);
        bool cuda = false;
        JSON_EACH (setting, json_object_get(json_object_get(image, "Config"), "Env"))
            cuda |=
                json_is_string(setting) && (cli_starts_with(json_string_value(setting), "CUDA_") ||
                                            cli_starts_with(json_string_value(setting), "NCCL_"));
        JSON_EACH (tag, layers ? json_object_get(image, "RepoTags") : NULL)
            if (json_is_string(tag))
                *ARRAY_ADD(health->images) = (struct health_image){
                    json_string_value(tag), node_digest(layers, strlen(layers)), cuda};
        free(layers);
    }
}

/* The settings that choose devices, wherever NCCL or a login would find them. */
static void describe_pins(struct health *health) {
    static const char *const names[] = {"NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX",
                                        "GLOO_SOCKET_IFNAME"};

    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char where[PATH_MAX] = "the login's environment";
        const char *value = getenv(names[i]);
        char *in_file =
            value ? NULL
                  : setting_find_in_files(node_under_root(""), names[i], where, sizeof where);
        if (in_file)
            value = cli_keep(in_file);
        const char *at_login = node_field("/etc/environment", cli_format("%s=", names[i]));
        if (!value && *at_login) {
            value = at_login;
            base_format(where, sizeof where, "/etc/environment");
        }
        if (value)
            *ARRAY_ADD(health->pins) =
                (struct health_pin){names[i], cli_printable(value), cli_format("%s", where)};
    }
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
    ARRAY_EACH (name, node_list("/etc/systemd/logind.conf.d", "*")) {
        const char *later =
            node_field(cli_format("/etc/systemd/logind.conf.d/%s", *name), "RemoveIPC=");
        value = *later ? later : value;
    }
    return node_has(cli_format("/run/systemd/users/%u", getuid())) &&
           strtol(node_field("/proc/self/status", "Uid:"), NULL, 10) >= 1000 &&
           !node_has(cli_format("/var/lib/systemd/linger/%s", user)) &&
           (!*value || strchr("yt1", *value) || strcmp(value, "on") == 0);
}

/* What failed jobs left of their last state, for the report. */
static void describe_failures(struct health *health) {
    enum { FILES_MAX = 64, TEXT_MAX = 1 << 16 };
    char folder[PATH_MAX];
    telemetry_state_path(folder, sizeof folder, TELEMETRY_FAILURES);
    if (!*folder)
        return;
    struct texts paths = texts_glob(cli_format("%s/*.txt", folder));
    paths.count = MIN(paths.count, FILES_MAX);
    ARRAY_EACH (path, paths) {
        const char *text = cli_file_read(*path, TEXT_MAX, NULL);
        if (text)
            *ARRAY_ADD(health->failures) = (struct pair){cli_printable(basename(*path)), text};
    }
}

static int64_t meminfo_bytes(const char *key) {
    return strtoll(node_field("/proc/meminfo", key), NULL, 10) << 10;
}

static bool can_open_verbs(void) {
    ARRAY_EACH (name, node_list("/dev/infiniband", "uverbs*"))
        if (access(NODE_PATH("/dev/infiniband/%s", *name), R_OK | W_OK) == 0)
            return true;
    return false;
}

static const char *installed_build(void) {
    const char *said = node_run("PATH=$PATH:$HOME/.local/bin; braid node build", 10 * SECOND).out;
    const json_t *build = json_object_get(cli_json_keep(json_loads(said, 0, NULL)), "build");
    return json_is_string(build) ? json_string_value(build) : "";
}

const char *node_health(const struct health_request *request, struct health *reply) {
    *reply = (struct health){.memory_total = meminfo_bytes("MemTotal:"),
                             .memory_available = meminfo_bytes("MemAvailable:"),
                             .cma_total = meminfo_bytes("CmaTotal:"),
                             .cma_free = meminfo_bytes("CmaFree:"),
                             .memlock = lockable_memory(),
                             .verbs_files = can_open_verbs(),
                             .verbs_library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_LOCAL),
                             .removes_ipc = loses_shared_memory(request->user),
                             .installed = installed_build()};
    describe_pins(reply);
    describe_images(reply);
    describe_failures(reply);
    reply->nvml_error = nvml_read(&reply->gpus);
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
    if (node_process_uses_braid(pid))
        return true;
    const char *maps = cli_file_read(cli_format("/proc/%s/maps", pid), 16 << 20, NULL);
    return maps && strstr(maps, "/libnccl") &&
           (strstr(maps, "/dev/infiniband/uverbs") || strstr(maps, "/dev/shm/nccl-"));
}

struct texts node_jobs(void) {
    struct texts jobs = {0};
    struct stat own = {0};
    (void)stat("/proc/self/ns/net", &own);
    ARRAY_EACH (entry, node_list("/proc/self/..", "[0-9]*")) {
        const char *pid = *entry;
        struct stat network;
        /* One with a network of its own does not use these ports. */
        if ((stat(cli_format("/proc/%s/ns/net", pid), &network) != 0 ||
             network.st_ino == own.st_ino) &&
            is_job(pid))
            *ARRAY_ADD(jobs) = cli_format("%s (pid %s)", NODE_READ("/proc/%s/comm", pid), pid);
    }
    return jobs;
}
