/* `braid node`: what runs on each node for map, up, down and doctor. It looks and acts, and the
 * command at the other end does the judging. One thread, but for those of echo.c and flow.c. */
#pragma once

#include "agent/tcp_probe.h"
#include "cluster/inventory.h"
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
bool node_has(const char *path);
/* The first line of a file, or "". Like node_has, node_list and node_link, it applies node_path. */
const char *node_read(const char *format, ...) PRINTF_LIKE(1, 2);
/* What follows `key` on the first line that begins with it, or "". */
const char *node_field(const char *path, const char *key);
/* A folder's names, in order, without the hidden ones. */
json_t *node_list(const char *folder);
/* The last part of a link's target, or "". */
const char *node_link(const char *path);
/* Runs a line for the shell here. */
struct remote_task node_run(const char *line, int64_t patience);
/* Returns NULL, or the line and its complaint. */
const char *node_must_run(const char *line);
const char *node_home(void);
const char *node_digest(const void *bytes, size_t size);

/* kernel.c */

/* Each device's name, index, kind, mac, mtu, up, carrier, master, addresses and addresses6. */
json_t *node_devices(void);
/* The IPv4 routes and the IPv6 default routes, of all tables but the local one. */
json_t *node_routes(void);
/* A device's {addresses, routes} at a `time`, each with the kernel's own `message`, which has all
 * its attributes. Those that the two above list are `of_note`; those from a server are `leased`. */
json_t *node_entries(const json_t *device);
/* The member of an array that has this "name", or NULL. */
json_t *node_named(const json_t *array, const char *name);

/* inventory.c, health.c */

struct inventory_devices node_inventory_devices(void);

/* node_devices, with `port` and `half` and more for those that are halves of a fabric port. */
json_t *node_survey_devices(void);
node_handler node_inventory, node_health, node_counters;
json_t *node_jobs(void);

/* device.c. A device's state is {up, mtu, master, addresses, routes, settings}. One that was found,
 * and not planned, also has `leased` and `entries`. */

json_t *node_device_state(const char *name);
/* Removes what the state lacks and, with `adding`, adds what it has. */
const char *node_device_set(const char *name, const json_t *state, bool adding);
/* Whether the device has all the addresses of a state. Any lease will do for another. */
bool node_device_holds(const json_t *device, const json_t *state);
/* Brings a device up until this process ends, or node_device_set takes it over. */
bool node_device_raise(const json_t *device);
void node_devices_lower(void);

/* journal.c */

enum node_scope { NODE_SYSTEM, NODE_USER, NODE_SCOPES };

/* NULL with no `why` if there is none. */
json_t *node_journal_read(enum node_scope scope, const char **why);
/* Each of these opens a transaction, unless one is open. It is undone if this process ends, however
 * that happens, before node_commit. */

/* NULL bytes remove the file. `shared` marks one of which only a block is ours. */
const char *node_journal_put(enum node_scope scope, const char *path, const char *bytes,
                             mode_t mode, bool shared);
const char *node_journal_note_network(const json_t *plan, const char *manager);
bool node_journal_is_open(void);
node_handler node_commit, node_undo, node_recover, node_restore;

/* state.c: what a journal holds of files and devices, {files, folders, devices, manager} */

/* JSON null for a file that is not there; NULL, with errno, for one that cannot be read. */
json_t *node_file_state(const char *path);
const char *node_file_digest(const json_t *state);
const char *node_state_restore(const json_t *state);
/* A text with our block, which may be empty, in place of the one that it had. */
const char *node_block_replace(const char *text, const char *block);

/* netplan.c and keyfile.c. A profile is what a manager will do at boot: {name, file, line, devices,
 * addresses, routes, mtu, dynamic}. Edits map each path to its new text, or to null. */

const char *node_netplan_profiles(const json_t *devices, json_t *profiles);
/* Takes the devices that `plan` names out of all files but ours. */
const char *node_netplan_retire(const json_t *devices, const json_t *plan, json_t *edits);
const char *node_netplan_text(const json_t *devices, const json_t *plan);
const char *node_keyfile_profiles(const json_t *devices, json_t *profiles);
const char *node_keyfile_retire(const json_t *devices, const json_t *plan, json_t *edits);
const char *node_keyfile_text(const char *name, const json_t *state);

#define NODE_NETPLAN_FILE "/etc/netplan/90-braid.yaml"
#define NODE_KEYFILES "/etc/NetworkManager/system-connections"
enum { NODE_FILE_MAX = 1 << 20 };

/* yaml.c */

/* Every scalar becomes a string. A mapping's member LINE is its line. */
const char *node_yaml_read(const char *path, json_t **value);
#define NODE_YAML_LINE "\n"
/* The file's text without the definitions that `ids` lists; NULL where nothing else is left. */
const char *node_yaml_without(const char *path, const json_t *ids, const char **text);

/* manager.c */

node_handler node_setup, node_apply;
bool node_manager_is_running(const char *manager);
/* Has the manager read its files again, and act on the devices of `states` alone. One that is not
 * running is never started, since it would take up the other devices too. */
const char *node_manager_reload(const char *manager, bool running, const json_t *states, bool ours);
/* Waits for the devices that have carrier to get their addresses. Returns one that did not. */
const char *node_manager_await(const json_t *states, int64_t patience);

/* networkd.c */

bool node_networkd_is_masked(void);
const char *node_networkd_generate(const json_t *states);
const char *node_networkd_reload(const json_t *states, bool ours);

/* keys.c, beacon.c, echo.c, flow.c, rank.c, nccl.c */

node_handler node_keys, node_trust, node_recall, node_remember;
node_handler node_listen, node_announce, node_heard, node_neighbours;
node_handler node_serve, node_ping, node_arp;
node_handler node_rdma_open, node_rdma_join, node_flow;
node_handler node_rank_start, node_rank_wait, node_find_nccl;
/* Ends the rank, if one runs, and removes its files. */
void node_rank_end(void);
