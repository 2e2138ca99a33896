#include "telemetry/telemetry.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static struct telemetry_page *page;

/* A memfd leaves nothing behind, but only its owner and root can reach it. */
static int open_page(uint64_t process) {
    char path[PATH_MAX];
    const char *folder = setting_text(SETTING_PULSE_DIR);
    base_format(path, sizeof path, "%s/" TELEMETRY_NAME "-%016" PRIx64, folder ? folder : "",
                process);
    int fd = folder ? BASE_OWN(open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644)) : -1;
    if (fd >= 0 && fchmod(fd, 0644) == 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
        return fd;
    if (fd >= 0)
        close(fd);
    return BASE_OWN(memfd_create(TELEMETRY_NAME, MFD_CLOEXEC));
}

static void make_page(uint64_t process) {
    const char *job = setting_text(SETTING_JOB);
    int fd = open_page(process);
    if (fd < 0)
        return;
    /* Allocated now, since a full file system would otherwise end the process with SIGBUS. */
    void *bytes = fallocate(fd, 0, 0, sizeof *page) == 0
                      ? mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                      : MAP_FAILED;
    if (bytes == MAP_FAILED) {
        close(fd);
        return;
    }
    madvise(bytes, sizeof *page, MADV_DONTFORK);
    page = bytes;
    page->pid = (uint32_t)getpid();
    base_format(page->job, sizeof page->job, "%s", job ? job : program_invocation_short_name);
    page->magic = TELEMETRY_MAGIC;
}

void telemetry_put_links(const struct telemetry_links *links, int64_t now) {
    static bool tried;
    if (!tried)
        make_page(links->process);
    tried = true;
    if (!page)
        return;
    page->version++;
    page->links = *links;
    page->at = now;
    page->version++;
}

void telemetry_put_comm(const struct telemetry_comm *comm) {
    struct telemetry_comm *place = NULL;
    if (!page)
        return;
    for (struct telemetry_comm *at = page->comms; at < page->comms + page->comm_count; at++)
        if ((at->id == comm->id && at->rank == comm->rank) ||
            (!place && page->at - at->at > TELEMETRY_EXPIRY))
            place = at;
    if (!place && page->comm_count == TELEMETRY_COMMS_MAX)
        return;
    page->version++;
    *(place ? place : &page->comms[page->comm_count++]) = *comm;
    page->version++;
}

void telemetry_state_path(char *path, size_t size, const char *name) {
    const char *own = setting_text(SETTING_STATE_DIR);
    const char *usual = getenv("XDG_STATE_HOME");
    if (own)
        base_format(path, size, "%s", own);
    else if (usual && *usual == '/')
        base_format(path, size, "%s/braid", usual);
    else
        base_home_path(path, size, ".local/state/braid");
    if (path[0])
        base_append(path, size, "/%s", name);
}

/* One file for each rank number, so that the folder cannot grow without bound. */
static int open_failure(uint32_t rank) {
    char path[PATH_MAX];
    telemetry_state_path(path, sizeof path, TELEMETRY_FAILURES);
    if (!path[0])
        return -1;
    base_append(path, sizeof path, "/rank-%u.txt", rank);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        (void)mkdir(path, 0755);
    }
    unlink(path); /* a container's root may own the last one */
    return open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
}

void telemetry_save_failure(uint32_t rank, const char *why) {
    static bool saved; /* the first failure is the cause of the rest */
    char when[32];
    struct tm parts;
    int fd = page && !saved ? open_failure(rank) : -1;
    saved = true;
    if (fd < 0)
        return;
    strftime(when, sizeof when, "%FT%TZ", gmtime_r(&(time_t){time(NULL)}, &parts));
    dprintf(fd, "%s: job %s, process %u on %s: %s\n", when, page->job, page->pid, page->links.host,
            why);
    for (const struct telemetry_comm *at = page->comms; at < page->comms + page->comm_count; at++)
        if (page->at - at->at <= TELEMETRY_EXPIRY)
            dprintf(fd, "communicator %08" PRIx64 " %s: rank %u of %u, %" PRIu64 " calls, %s %s\n",
                    at->id >> 32, at->name, at->rank, at->size, at->calls,
                    at->running ? "in" : "the last being", at->call);
    for (uint32_t i = 0; i < page->links.device_count; i++) {
        const struct telemetry_device *device = &page->links.devices[i];
        dprintf(fd, "device %s: %s, %u failovers\n", device->name, device->out ? "out" : "working",
                device->failovers);
    }
    close(fd);
}
