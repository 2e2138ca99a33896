/* Finds and reads the pages that ranks publish. /proc shows a container's processes too. A page is
 * another process's word, so nothing in it is trusted. */
#include "cmd/top/top.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static json_t *text_of(const char *field, size_t size) {
    char text[BASE_MESSAGE_MAX];
    base_format(text, sizeof text, "%.*s", (int)size, field);
    for (char *at = text; *at; at++)
        if ((unsigned char)*at < ' ' || (unsigned char)*at >= 0x7f)
            *at = '?';
    return json_string(text);
}
#define TEXT_OF(field) text_of(field, sizeof(field))

static json_t *id_of(uint64_t id) {
    return json_sprintf("%016" PRIx64, id);
}

static double seconds_between(int64_t earlier, int64_t later) {
    return MAX(((double)later - (double)earlier) / SECOND, 0);
}

/* A process that was stopped in the middle of a change is taken as it is. */
static bool read_page(int fd, struct telemetry_page *page) {
    enum { TRIES = 4 };
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return false;
    for (int i = 0; i < TRIES; i++) {
        uint32_t after;
        if (pread(fd, page, sizeof *page, 0) != sizeof *page || page->magic != TELEMETRY_MAGIC ||
            pread(fd, &after, sizeof after, offsetof(struct telemetry_page, version)) !=
                sizeof after)
            return false;
        if (after == page->version && after % 2 == 0)
            break;
    }
    return true;
}

static void add_rates(json_t *now, const json_t *earlier_ranks) {
    const json_t *before = top_find(earlier_ranks, now, "key");
    double seconds = top_real_at(now, "at") - top_real_at(before, "at");
    if (!before || seconds <= 0)
        return;
    double calls = top_real_at(now, "calls") - top_real_at(before, "calls");
    double busy = top_real_at(now, "busy_seconds") - top_real_at(before, "busy_seconds");
    json_object_set_new(now, "calls_per_second", json_real(calls / seconds));
    json_object_set_new(now, "busy", json_real(MIN(busy / seconds, 1)));
}

static json_t *describe_rank(const struct telemetry_comm *comm, int64_t now) {
    json_t *waits = json_array();
    for (uint32_t i = 0; i < MIN(comm->wait_count, TELEMETRY_WAITS_MAX); i++)
        json_array_append_new(waits, json_integer(comm->waits[i]));
    return json_pack("{so so so sI sI sI sI sf sf sf sb sb so so so}", "key",
                     json_sprintf("%" PRIx64 "/%u", comm->id, comm->rank), "id", id_of(comm->id),
                     "name", TEXT_OF(comm->name), "rank", (json_int_t)comm->rank, "size",
                     (json_int_t)comm->size, "calls", (json_int_t)comm->calls, "collectives",
                     (json_int_t)comm->collectives, "at", seconds_between(0, comm->at),
                     "busy_seconds", seconds_between(0, comm->busy), "seconds",
                     comm->since ? seconds_between(comm->since, now) : 0, "running",
                     comm->running != 0, "is_message", comm->is_message != 0, "waits_for", waits,
                     "call", TEXT_OF(comm->call), "error", TEXT_OF(comm->error));
}

static void add_process(json_t *processes, const json_t *before, int fd, pid_t pid) {
    static struct telemetry_page page;
    if (!read_page(fd, &page))
        return;
    int64_t now = base_now();
    json_t *devices = json_array();
    json_t *ranks = json_array();
    json_t *process =
        json_pack("{so so sI so so sf sb so so}", "id", id_of(page.links.process), "namespace",
                  id_of(page.links.namespace), "pid", (json_int_t)(pid ? (uint32_t)pid : page.pid),
                  "host", TEXT_OF(page.links.host), "job", TEXT_OF(page.job), "silent_seconds",
                  seconds_between(page.at, now), "on_management", page.links.on_management != 0,
                  "devices", devices, "ranks", ranks);
    for (uint32_t i = 0; i < MIN(page.links.device_count, TELEMETRY_DEVICES_MAX); i++) {
        const struct telemetry_device *device = &page.links.devices[i];
        json_array_append_new(devices,
                              json_pack("{so sI sb sb}", "device", TEXT_OF(device->name),
                                        "failovers", (json_int_t)device->failovers, "out",
                                        device->out != 0, "for_data", device->for_data != 0));
    }
    for (uint32_t i = 0; i < MIN(page.comm_count, TELEMETRY_COMMS_MAX); i++) {
        if (seconds_between(page.comms[i].at, page.at) * SECOND > TELEMETRY_EXPIRY)
            continue;
        json_t *rank = describe_rank(&page.comms[i], now);
        add_rates(rank, json_object_get(top_find(before, process, "id"), "ranks"));
        json_array_append_new(ranks, rank);
    }
    if (!top_find(processes, process, "id"))
        json_array_append(processes, process);
    json_decref(process);
}

/* Anyone may read the names of a process's threads. */
static bool uses_braid(const char *pid) {
    char text[BASE_TEXT_MAX];
    bool found = false;
    base_format(text, sizeof text, "/proc/%s/task", pid);
    DIR *folder = opendir(text);
    for (const struct dirent *entry; folder && !found && (entry = readdir(folder));)
        found = base_read_line(text, sizeof text, "/proc/%s/task/%s/comm", pid, entry->d_name) &&
                strcmp(text, "braid-progress") == 0;
    if (folder)
        closedir(folder);
    return found;
}

/* Returns whether the process may be looked into. */
static bool search_process(json_t *processes, const json_t *before, pid_t pid) {
    char path[PATH_MAX];
    base_format(path, sizeof path, "/proc/%d/fd", pid);
    DIR *folder = opendir(path);
    if (!folder)
        return errno != EACCES;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        ssize_t length = readlinkat(dirfd(folder), entry->d_name, path, sizeof path - 1);
        path[MAX(length, 0)] = '\0';
        if (!cli_starts_with(path, "/memfd:" TELEMETRY_NAME) &&
            !strstr(path, "/" TELEMETRY_NAME "-"))
            continue;
        int fd = openat(dirfd(folder), entry->d_name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (fd >= 0) {
            add_process(processes, before, fd, pid);
            close(fd);
        }
    }
    closedir(folder);
    return true;
}

/* A rank holds its file's lock for as long as it lives. */
static void search_folders(json_t *processes, const json_t *before) {
    glob_t found;
    if (glob(TELEMETRY_JOB_FOLDERS "*/" TELEMETRY_NAME "-*", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int fd = open(found.gl_pathv[i], O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
        if (fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) != 0)
            add_process(processes, before, fd, 0);
        if (fd >= 0)
            close(fd);
    }
    globfree(&found);
}

json_t *top_pages_sample(const json_t *before, uint32_t *hidden) {
    json_t *processes = json_array();
    size_t closed = 0;
    DIR *folder = opendir("/proc");
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        uint64_t pid;
        if (cli_parse_number(entry->d_name, &pid) && uses_braid(entry->d_name))
            closed += !search_process(processes, before, (pid_t)pid);
    }
    if (folder)
        closedir(folder);
    size_t open_to_us = json_array_size(processes);
    search_folders(processes, before);
    *hidden = (uint32_t)(closed - MIN(closed, json_array_size(processes) - open_to_us));
    return processes;
}
