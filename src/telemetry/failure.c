/* The record of a process's first failure. It is found under the links' lock, and the state folder
 * may be on a file server, so a thread of its own writes the file. */
#include "telemetry/failure.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/spool.h"

/* In the spool, the text follows this. */
struct head {
    time_t when;
    uint32_t rank;
};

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
static int open_record(uint32_t rank) {
    char path[PATH_MAX];
    telemetry_state_path(path, sizeof path, TELEMETRY_FAILURES);
    if (!path[0])
        return -1;
    base_append(path, sizeof path, "/rank-%u.txt", rank);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        base_make_folder(path, 0755);
        *slash = '/';
    }
    unlink(path); /* a container's root may own the last one */
    return base_create_file(path, O_EXCL);
}

static void write_record(const uint8_t *record, size_t size) {
    struct head head;
    struct tm parts;
    char when[32];
    BASE_ASSERT(base_may_block());
    memcpy(&head, record, sizeof head);
    int fd = open_record(head.rank);
    if (fd < 0)
        return;
    strftime(when, sizeof when, "%FT%TZ", gmtime_r(&head.when, &parts));
    dprintf(fd, "%s: %.*s", when, (int)(size - sizeof head), (const char *)record + sizeof head);
    close(fd);
}

/* Apart from the log's, so that a blocked stderr does not cost the record. */
static struct base_spool spool = {.thread_name = "braid-record", .write = write_record};

result telemetry_failure_start(void) {
    return base_spool_start(&spool);
}

static void describe(const struct telemetry_page *page, const char *why, char *text, size_t size) {
    base_format(text, size, "job %s, process %u on %s: %s\n", page->job, page->pid,
                page->links.host, why);
    for (uint32_t i = 0; i < page->comm_count; i++) {
        const struct telemetry_comm *comm = &page->comms[i];
        if (page->at - comm->at <= TELEMETRY_EXPIRY)
            base_append(text, size,
                        "communicator %08" PRIx64 " %s: rank %u of %u, %" PRIu64 " calls, %s %s\n",
                        comm->id >> 32, comm->name, comm->rank, comm->size, comm->calls,
                        comm->running ? "in" : "the last being", comm->call);
    }
    for (uint32_t i = 0; i < page->links.device_count; i++) {
        const struct telemetry_device *device = &page->links.devices[i];
        base_append(text, size, "device %s: %s, %u failovers\n", device->name,
                    device->out ? "out" : "working", device->failovers);
    }
}

void telemetry_failure_queue(const struct telemetry_page *page, uint32_t rank, const char *why) {
    static struct {
        struct head head;
        char text[2 * BASE_MESSAGE_MAX +
                  (TELEMETRY_COMMS_MAX + TELEMETRY_DEVICES_MAX) * BASE_TEXT_MAX];
    } record;
    record.head = (struct head){time(NULL), rank};
    describe(page, why, record.text, sizeof record.text);
    base_spool_add(&spool, &record, sizeof record.head + strlen(record.text));
}
