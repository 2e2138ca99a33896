/* `braid node`: what runs on each node for map, up, down and doctor. It looks and acts, and the
 * command at the other end does the judging. One thread, but for those of echo.c and flow.c. */
#pragma once

#include "agent/tcp_probe.h"
#include "cluster/inventory.h"
#include "fabric/device.h"
#include "ssh/remote.h"
#include "util/base64.h"
#include "util/subnet.h"

/* Fills in the reply. Returns NULL, or what went wrong. serve.c has the table. */
typedef const char *node_handler(const json_t *request, json_t *reply);

/* Passes on what went wrong. */
#define NODE_TRY(call)                                                                             \
    do {                                                                                           \
        const char *why_ = (call);                                                                 \
        if (why_)                                                                                  \
            return why_;                                                                           \
    } while (0)

/* host.c */

/* A path under BRAID_ROOT. In /sys, /proc and /dev, that is only for what exists there. */
const char *node_path(const char *format, ...) PRINTF_LIKE(1, 2);
/* The same rule, for src/fabric. */
struct fabric_sysfs node_sysfs(void);
bool node_has(const char *path);
/* The first line of a file, or "". Like node_has, node_list and node_link, it applies node_path. */
const char *node_read(const char *format, ...) PRINTF_LIKE(1, 2);
/* What follows `key` on the first line that begins with it, or "". */
const char *node_field(const char *path, const char *key);
/* A folder's names, in order, without the hidden ones. */
struct texts node_list(const char *folder);
/* The last part of a link's target, or "". */
const char *node_link(const char *path);
/* Runs a line for the shell here. */
struct remote_task node_run(const char *line, int64_t patience);
/* Returns NULL, or the line and its complaint. */
const char *node_must_run(const char *line);
const char *node_home(void);
const char *node_digest(const void *bytes, size_t size);

enum { NODE_FILE_MAX = 1 << 20 };

/* inventory.c, health.c */

struct inventory_devices node_inventory_devices(void);
node_handler node_inventory, node_health, node_counters;
struct texts node_jobs(void);

/* What the rest of the agent needs of the files that change a node; see change.h */

/* Brings a device up until this process ends, or a plan takes it over. */
bool node_device_raise(const struct inventory_device *device);
void node_devices_lower(void);
/* Whether a change is uncommitted. */
bool node_journal_is_open(void);
node_handler node_setup, node_apply, node_commit, node_undo, node_recover, node_restore;

/* keys.c, beacon.c, echo.c, flow.c, rank.c, nccl.c */

node_handler node_keys, node_trust, node_recall, node_remember;
node_handler node_listen, node_announce, node_heard, node_neighbours;
node_handler node_serve, node_ping, node_arp;
node_handler node_rdma_open, node_rdma_join, node_flow;
node_handler node_rank_start, node_rank_wait, node_find_nccl;
/* Ends the rank, if one runs, and removes its files. */
void node_rank_end(void);
