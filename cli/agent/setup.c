/* The request "setup": what only root may see. It holds no file's text, and so no secret. */
#include "agent/change.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The kernel's reports of GPU faults since boot; NULL if its log is not ours to read. */
static struct xid_list *find_xids(void) {
    char record[8192];
    int fd = open(NODE_PATH("/dev/kmsg"), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct xid_list *xids = cli_new(1, sizeof *xids);
    for (;;) {
        ssize_t size = read(fd, record, sizeof record - 1);
        if (size < 0 && errno == EPIPE) /* the kernel overwrote some records */
            continue;
        if (size <= 0)
            break;
        record[size] = '\0';
        for (const char *at = record; (at = strstr(at, "NVRM: Xid (")) && (at = strstr(at, "): "));)
            *ARRAY_ADD(*xids) = strtol(at + 3, NULL, 10);
    }
    close(fd);
    return xids;
}

static void describe_journal(struct setup *setup) {
    struct journal *journal;
    setup->journal_trouble = node_journal_read(NODE_SYSTEM, &journal);
    if (!journal)
        return;
    setup->plan = journal->plan;
    setup->extras = journal->extras;
    setup->pending = journal->pending;
    ARRAY_EACH (file, journal->written)
        if (strcmp(node_path_digest(file->name), file->value) != 0)
            *ARRAY_ADD(setup->edited) = file->name;
}

const char *node_setup(const struct nothing *request, struct setup *reply) {
    struct inventory_devices devices = node_inventory_devices();
    const char *manager = node_manager_find(devices);
    *reply = (struct setup){.root = geteuid() == 0,
                            .manager = manager ? manager : "",
                            .jobs = node_jobs(),
                            .xids = find_xids()};
    (void)request;
    if (manager)
        reply->profile_trouble = node_netplan_profiles(devices, &reply->profiles);
    if (!reply->profile_trouble && strcmp(reply->manager, NETWORK_MANAGER) == 0)
        reply->profile_trouble = node_keyfile_profiles(devices, &reply->profiles);
    describe_journal(reply);
    return NULL;
}
