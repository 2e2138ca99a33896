#include "agent/node.h"

#include <libgen.h>
#include <limits.h>
#include <netinet/in.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "util/docker.h"

#define PATIENCE (30 * SECOND)

const char *serving_identity(void) {
    return cli_format("%s %s", cli_file_line("/proc/sys/kernel/random/boot_id"),
                      cli_link_target("/proc/self/ns/net"));
}

static int64_t host_memory(const char *key) {
    return strtoll(node_field("/proc/meminfo", key), NULL, 10) * 1024;
}

/* A GB10 gives "[N/A]". */
static bool read_gpu_memory(struct serving_node *node) {
    char *rest;
    struct remote_task task = node_run(
        "nvidia-smi --query-gpu=memory.total,memory.free --format=csv,noheader,nounits", PATIENCE);
    int64_t total = strtoll(task.out, &rest, 10);
    if (task.status || total <= 0 || *rest != ',')
        return false;
    node->memory_total = total << 20;
    node->memory_available = node->memory_free = strtoll(rest + 1, NULL, 10) << 20;
    return true;
}

static const char *docker_trouble(void) {
    struct remote_task task = node_run("docker version --format '{{.Server.Version}}'", PATIENCE);
    if (task.status == 127)
        return "Docker is not installed; install it, or give --no-container";
    if (task.status && strstr(task.err, "permission denied"))
        return "this user may not use Docker; run `sudo usermod -aG docker $USER` there, and log "
               "in again";
    return task.status ? cli_format("Docker does not answer: %s", remote_task_complaint(&task))
                       : NULL;
}

static const char *program_trouble(const char *program, const char *path) {
    const char *line =
        cli_format("PATH=%s:$PATH; command -v %s", cli_quote(path), cli_quote(program));
    if (node_run(line, PATIENCE).status == 0)
        return NULL;
    return cli_format("%s is not on the PATH; install it, or leave out --no-container", program);
}

static bool is_taken(int64_t port) {
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    bool taken = fd >= 0 && bind(fd, (struct sockaddr *)&any, sizeof any) != 0;
    close(fd);
    return taken;
}

const char *node_serving(const struct serving_request *request, struct serving_node *reply) {
    struct docker_image image;
    *reply = (struct serving_node){.identity = serving_identity(),
                                   .home = cli_getenv("HOME"),
                                   .port_taken = is_taken(request->port),
                                   .memory_total = host_memory("MemTotal:"),
                                   .memory_available = host_memory("MemAvailable:"),
                                   .memory_free = host_memory("MemFree:")};
    reply->unified = !read_gpu_memory(reply);
    if (reply->memory_total <= 0)
        return "/proc/meminfo gives no MemTotal";
    if (request->program)
        reply->trouble = program_trouble(request->program, request->path);
    if (!request->image)
        return NULL;
    reply->trouble = docker_trouble();
    reply->has_image = !reply->trouble && !docker_inspect(request->image, &image);
    if (reply->has_image)
        reply->layers = image.RootFS.Layers;
    return NULL;
}

/* Of the file system on which the path is, or would be made. */
static int64_t disk_free(const char *path) {
    struct statvfs disk = {0};
    char *known = cli_format("%s/", path);
    while (statvfs(cli_format("%s/", known), &disk) != 0 && strrchr(known, '/'))
        *strrchr(known, '/') = '\0';
    return (int64_t)(disk.f_bavail * disk.f_frsize);
}

static bool holds(const char *path, const struct serving_file *file) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_size == file->size && access(path, R_OK) == 0 &&
           (!file->time || status.st_mtime == file->time);
}

const char *serving_cache_of(const char *cache, const char *repository) {
    char moved[PATH_MAX];
    const char *link = cli_format("%s/%s", cache, repository);
    if (!*cli_link_target(link) || !realpath(link, moved) ||
        !cli_ends_with(moved, cli_format("/%s", repository)))
        return cache;
    return cli_format("%s", dirname(moved));
}

struct holding serving_holding(const char *place, const char *folder, struct serving_files files) {
    if (cli_starts_with(place, "~/"))
        place = cli_format("%s%s", cli_getenv("HOME"), place + 1);
    const char *repository = cli_format("%.*s", (int)strcspn(folder, "/"), folder);
    place = serving_cache_of(place, repository);
    struct holding holding = {.path = place,
                              .writable = access(place, W_OK) == 0,
                              .whole = true,
                              .disk_free = disk_free(place)};
    ARRAY_EACH (file, files) {
        if (holds(cli_format("%s/%s/%s", place, folder, file->path), file))
            continue;
        holding.whole = false;
        /* Another revision may have brought the blob, and then only a link is missing. */
        if (!file->blob ||
            !holds(cli_format("%s/%s/blobs/%s", place, repository, file->blob), file))
            holding.missing += file->size;
    }
    /* An engine would load the shards of an older model that lie beside these. */
    ARRAY_EACH (name, texts_in_folder(place, "model*.safetensors*"))
        holding.whole &= strcmp(folder, ".") != 0 || ARRAY_FIND(files, *name);
    return holding;
}

const char *node_holding(const struct holding_request *request, struct holding_reply *reply) {
    ARRAY_EACH (place, request->places)
        *ARRAY_ADD(reply->places) = serving_holding(*place, request->folder, request->files);
    return NULL;
}

const char *node_drop_caches(const struct nothing *request, struct nothing *reply) {
    (void)request, (void)reply;
    return cli_file_set(node_under_root("/proc/sys/vm/drop_caches"), "1\n") ? NULL
                                                                            : cli_format("%m");
}
