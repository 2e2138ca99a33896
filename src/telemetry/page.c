/* The page that `braid top` reads. */
#include "telemetry/failure.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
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
}

result telemetry_start(uint64_t process) {
    BASE_ASSERT(base_may_block());
    if (!page)
        make_page(process);
    return telemetry_failure_start();
}

void telemetry_put_links(const struct telemetry_links *links, int64_t now) {
    if (!page)
        return;
    page->version++;
    page->links = *links;
    page->at = now;
    page->magic = TELEMETRY_MAGIC; /* readers pass over the page until it has links */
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
    if (!place)
        place = &page->comms[page->comm_count++];
    *place = *comm;
    page->version++;
}

void telemetry_save_failure(uint32_t rank, const char *why) {
    static bool saved; /* the first failure is the cause of the rest */
    if (page && !saved)
        telemetry_failure_queue(page, rank, why);
    saved = true;
}
