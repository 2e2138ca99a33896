/* Finds and reads the pages that ranks publish. /proc shows a container's processes too. A page is
 * another process's word, so nothing in it is trusted. */
#include "agent/node.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "telemetry/telemetry.h"
#include "util/descendants.h"

static const char *text_of(const char *field, size_t size) {
    char *text = cli_format("%.*s", (int)size, field);
    for (char *at = text; *at; at++)
        if ((unsigned char)*at < ' ' || (unsigned char)*at >= 0x7f)
            *at = '?';
    return text;
}
#define TEXT_OF(field) text_of(field, sizeof(field))

static const char *id_of(uint64_t id) {
    return cli_format("%016" PRIx64, id);
}

static double seconds_between(int64_t earlier, int64_t later) {
    return MAX(((double)later - (double)earlier) / SECOND, 0);
}

/* A process that was stopped in the middle of a change is taken as it is. */
static bool read_page(int fd, struct telemetry_page *page) {
    enum { TRIES = 4, HEAD = offsetof(struct telemetry_page, timing_count) };
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return false;
    for (int i = 0; i < TRIES; i++) {
        uint32_t after;
        if (pread(fd, page, HEAD, 0) != HEAD || page->magic != TELEMETRY_MAGIC ||
            pread(fd, &after, sizeof after, offsetof(struct telemetry_page, version)) !=
                sizeof after)
            return false;
        if (after == page->version && after % 2 == 0)
            break;
    }
    if (pread(fd, (char *)page + HEAD, sizeof *page - HEAD, HEAD) != sizeof *page - HEAD)
        page->timing_count = 0;
    return true;
}

static void add_timings(struct sample_process *process, const struct telemetry_page *page) {
    enum { OVERWRITTEN = 128 }; /* the oldest may have been, while the ring was read */
    static struct telemetry_timing latest[TELEMETRY_TIMINGS - OVERWRITTEN];
    uint64_t count = page->timing_count;
    size_t taken = 0;
    for (; taken < MIN(count, COUNT_OF(latest)); taken++) {
        const struct telemetry_timing *timing =
            &page->timings[(count - 1 - taken) % TELEMETRY_TIMINGS];
        if (taken >= SAMPLE_TIMINGS_MIN &&
            seconds_between(timing->ended, page->at) > SAMPLE_TIMINGS_SECONDS)
            break;
        latest[COUNT_OF(latest) - 1 - taken] = *timing;
    }
    process->timings = base64_encode(latest + COUNT_OF(latest) - taken, taken * sizeof *latest);
    process->has_earlier_timings = taken < count;
}

static struct sample_rank describe_rank(const struct telemetry_comm *comm, int64_t now) {
    struct sample_rank rank = {.id = id_of(comm->id),
                               .name = TEXT_OF(comm->name),
                               .call = TEXT_OF(comm->call),
                               .error = TEXT_OF(comm->error),
                               .rank = comm->rank,
                               .size = comm->size,
                               .calls = (int64_t)(comm->calls & INT64_MAX),
                               .collectives = (int64_t)(comm->collectives & INT64_MAX),
                               .tag = telemetry_rank_tag(comm),
                               .at = seconds_between(0, comm->at),
                               .busy_seconds = seconds_between(0, comm->busy),
                               .seconds = comm->since ? seconds_between(comm->since, now) : 0,
                               .running = comm->running,
                               .is_message = comm->is_message};
    for (uint32_t i = 0; i < MIN(comm->wait_count, TELEMETRY_WAITS_MAX); i++)
        *ARRAY_ADD(rank.waits_for) = comm->waits[i];
    return rank;
}

/* A container's page has its own idea of its process, so `pid` is preferred unless it is 0. */
static void add_process(struct sample *sample, int fd, pid_t pid) {
    static struct telemetry_page page;
    if (!read_page(fd, &page) || ARRAY_FIND(sample->processes, id_of(page.links.process)))
        return;
    int64_t now = base_now();
    struct sample_process *process = ARRAY_ADD(sample->processes);
    *process = (struct sample_process){.id = id_of(page.links.process),
                                       .namespace = id_of(page.links.namespace),
                                       .host = TEXT_OF(page.links.host),
                                       .job = TEXT_OF(page.job),
                                       .pid = pid ? (uint32_t)pid : page.pid,
                                       .silent_seconds = seconds_between(page.at, now),
                                       .on_management = page.links.on_management};
    add_timings(process, &page);
    for (uint32_t i = 0; i < MIN(page.links.device_count, TELEMETRY_DEVICES_MAX); i++) {
        const struct telemetry_device *device = &page.links.devices[i];
        *ARRAY_ADD(process->devices) =
            (struct sample_use){.device = TEXT_OF(device->name),
                                .failovers = device->failovers,
                                .out = device->out,
                                .loss = device->loss * TELEMETRY_LOSS_UNIT,
                                .for_data = device->for_data};
    }
    for (uint32_t i = 0; i < MIN(page.comm_count, TELEMETRY_COMMS_MAX); i++)
        if (seconds_between(page.comms[i].at, page.at) * SECOND <= TELEMETRY_EXPIRY)
            *ARRAY_ADD(process->ranks) = describe_rank(&page.comms[i], now);
}

/* A process that has started Braid's links has their thread. */
bool node_process_uses_braid(const char *pid) {
    struct texts threads = process_thread_names((pid_t)strtol(pid, NULL, 10));
    return ARRAY_FIND(threads, "braid-progress");
}

/* With no pid, it is a file in a job's folder, whose lock a rank holds for as long as it lives. */
static void add_page(struct sample *sample, const char *path, pid_t pid) {
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC | (pid ? 0 : O_NOFOLLOW));
    if (fd < 0)
        return;
    if (pid || flock(fd, LOCK_SH | LOCK_NB) != 0)
        add_process(sample, fd, pid);
    close(fd);
}

/* Returns whether the process may be looked into. */
static bool search_process(struct sample *sample, const char *pid) {
    const char *folder = cli_format("/proc/%s/fd", pid);
    if (access(folder, R_OK) != 0)
        return errno != EACCES;
    ARRAY_EACH (path, texts_glob(cli_format("%s/*", folder))) {
        const char *target = cli_link_target(*path);
        if (cli_starts_with(target, "/memfd:" TELEMETRY_NAME) ||
            strstr(target, "/" TELEMETRY_NAME "-"))
            add_page(sample, *path, (pid_t)strtol(pid, NULL, 10));
    }
    return true;
}

void sample_processes(struct sample *sample) {
    size_t closed = 0;
    ARRAY_EACH (pid, texts_in_folder("/proc", "[0-9]*"))
        if (node_process_uses_braid(*pid))
            closed += !search_process(sample, *pid);
    size_t open_to_us = sample->processes.count;
    ARRAY_EACH (path, texts_glob(TELEMETRY_JOB_FOLDERS "*/" TELEMETRY_NAME "-*"))
        add_page(sample, *path, 0);
    sample->hidden = (int64_t)(closed - MIN(closed, sample->processes.count - open_to_us));
}
