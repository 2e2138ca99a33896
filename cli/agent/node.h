/* `braid node`: what runs on each node for map, up, down and doctor. It looks and acts, and the
 * command at the other end does the judging. One thread, but for those of the probes. */
#pragma once

#include "agent/requests.h"
#include "fabric/device.h"
#include "ssh/remote.h"
#include "util/subnet.h"

/* Passes on what went wrong. */
#define NODE_TRY(call)                                                                             \
    do {                                                                                           \
        const char *why_ = (call);                                                                 \
        if (why_)                                                                                  \
            return why_;                                                                           \
    } while (0)

/* host.c */

/* A path under BRAID_ROOT. In /sys, /proc and /dev, that is only for what exists there. */
const char *node_under_root(const char *path);
#define NODE_PATH(...) node_under_root(cli_format(__VA_ARGS__))
/* The same rule, for src/fabric. */
struct fabric_sysfs node_sysfs(void);
bool node_has(const char *path);
/* Like node_has, these look under the root. */
#define NODE_READ(...) cli_printable(cli_file_line(NODE_PATH(__VA_ARGS__)))
#define node_field(path, key) cli_file_field(node_under_root(path), key)
#define node_list(folder, pattern) texts_in_folder(node_under_root(folder), pattern)
/* Runs a line for the shell here. */
struct remote_task node_run(const char *line, int64_t patience);
/* Returns NULL, or the line and its complaint. */
const char *node_must_run(const char *line);
const char *node_digest(const void *bytes, size_t size);
/* NULL, or the cause of a failure of the library's. */
const char *node_cause(result outcome);

enum { NODE_FILE_MAX = 1 << 20 };

/* links.c. These list the caller's namespace, and end the command if the kernel refuses. Where
 * netlink_load fails, the C library lists the links, and the other lists are empty. */

/* The devices, as far as `addresses6`. */
struct inventory_devices node_links(void);
struct inventory_devices node_links_by_libc(void);
/* Those of note, from all tables but the local one and the control address's. */
struct netlink_routes node_routes(void);
/* What would have to be put back on a device. That leaves out what IPv6 makes by itself. */
struct saved_entries node_entries_of(int64_t index);

/* inventory.c, health.c */

struct inventory_devices node_inventory_devices(void);
struct texts node_jobs(void);
bool node_process_uses_braid(const char *pid);

/* What the rest of the agent needs of the files that change a node; see change.h */

/* Brings a device up until this process ends, or a plan takes it over. */
bool node_device_raise(const struct inventory_device *device);
void node_devices_lower(void);
/* Whether a change is uncommitted. */
bool node_journal_is_open(void);

/* tcp_probe.c */

enum { NODE_TOKEN = 16 };
/* Listens on every address, within BRAID_PORTS, in a thread of its own. Returns NULL, or what went
 * wrong. */
const char *node_tcp_listen(const char *token, int64_t *port);
/* Frees the port, if there is one. */
void node_tcp_close(void);
/* Returns its size, or 0 for a text that is no address. `device` may be NULL. */
socklen_t node_place(const char *text, const char *device, int64_t port,
                     struct sockaddr_storage *place);
/* A socket that does not block, aimed at the target's address from its device and source. Returns
 * -1, with errno, on failure. */
int node_connect(const struct probe_target *target, int64_t port, int type, int protocol);

/* rank.c */

/* Ends the rank, if one runs, and removes its files. */
void node_rank_end(void);
