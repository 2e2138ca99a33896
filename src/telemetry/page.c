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
static bool ended[TELEMETRY_COMMS_MAX];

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
    int fd = sizeof *page <= base_file_size_limit() ? open_page(process) : -1;
    if (fd < 0)
        return;
    /* Allocated now, since a full file system would otherwise end the process with SIGBUS. */
    void *bytes = TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, sizeof *page)) == 0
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
    /* A communicator that sleeps puts nothing. Others' times must stay those of their counts. */
    for (uint32_t i = 0; i < page->comm_count; i++)
        if (!ended[i] && !page->comms[i].running && now - page->comms[i].at > 2 * TELEMETRY_PERIOD)
            page->comms[i].at = now;
    page->magic = TELEMETRY_MAGIC; /* readers pass over the page until it has links */
    page->version++;
}

static struct telemetry_comm *find_entry(const struct telemetry_comm *comm) {
    for (struct telemetry_comm *at = page->comms; at < page->comms + page->comm_count; at++)
        if (at->id == comm->id && at->rank == comm->rank)
            return at;
    return NULL;
}

/* Of two entries, a full page keeps the one for which this is greater. */
static int64_t interest_of(const struct telemetry_comm *comm) {
    return comm->running || comm->error[0] ? INT64_MAX : comm->since;
}

/* NULL if the page has no room for it. */
static struct telemetry_comm *choose_entry(const struct telemetry_comm *comm) {
    struct telemetry_comm *dullest = page->comms;
    for (struct telemetry_comm *at = page->comms; at < page->comms + page->comm_count; at++) {
        if (ended[at - page->comms] && page->at - at->at > TELEMETRY_EXPIRY)
            return at;
        if (interest_of(at) < interest_of(dullest))
            dullest = at;
    }
    if (page->comm_count < TELEMETRY_COMMS_MAX)
        return &page->comms[page->comm_count];
    return interest_of(dullest) < interest_of(comm) ? dullest : NULL;
}

void telemetry_put_comm(const struct telemetry_comm *comm) {
    if (!page)
        return;
    struct telemetry_comm *place = find_entry(comm);
    if (!place)
        place = choose_entry(comm);
    if (!place)
        return;
    page->version++;
    page->comm_count += place == &page->comms[page->comm_count];
    *place = *comm;
    page->version++;
    ended[place - page->comms] = false;
}

void telemetry_end_comm(const struct telemetry_comm *comm) {
    const struct telemetry_comm *place = page ? find_entry(comm) : NULL;
    if (place)
        ended[place - page->comms] = true;
}

void telemetry_add_timing(const struct telemetry_timing *timing, uint64_t *latest) {
    if (!page)
        return;
    uint64_t count = atomic_load_explicit(&page->timing_count, memory_order_relaxed);
    struct telemetry_timing *own = &page->timings[(*latest - 1) % TELEMETRY_TIMINGS];
    if (*latest && count - *latest < TELEMETRY_TIMINGS && own->number == timing->number &&
        own->is_message == timing->is_message) {
        own->ended = timing->ended;
        own->microseconds += MIN(timing->microseconds, UINT32_MAX - own->microseconds);
        return;
    }
    page->timings[count % TELEMETRY_TIMINGS] = *timing;
    *latest = count + 1;
    atomic_store_explicit(&page->timing_count, count + 1, memory_order_release);
}

void telemetry_save_failure(uint32_t rank, const char *why) {
    static bool saved; /* the first failure is the cause of the rest */
    if (page && !saved)
        telemetry_failure_queue(page, rank, why);
    saved = true;
}
