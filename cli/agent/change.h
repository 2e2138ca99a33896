/* The parts of the agent that change a node, from the bottom up. Each uses only those above it
 * here. A function that returns a text returns NULL, or what went wrong. */
#pragma once

#include "agent/node.h"

#define WRITTEN_BY_UP "# Written by `braid up`, and removed by `braid down`.\n"

/* file.c. The state of a file that is not there is a NULL pointer. */

SCHEMA(file_state,
    TEXT(link, OPTIONAL), TEXT(bytes, OPTIONAL), /* in base64; one of them is NULL */
    NUMBER(mode, WITH(bytes)), NUMBER(user, WITH(bytes)), NUMBER(group, WITH(bytes)));

/* False, with errno, if the file is there and cannot be read. */
bool node_file_read(const char *path, struct file_state **state);
bool node_file_matches(const char *path, const struct file_state *state);
const char *node_file_digest(const struct file_state *state);
/* The digest of what is at the path now. */
const char *node_path_digest(const char *path);
const char *node_file_restore(const char *path, const struct file_state *state);
/* A text with our block, which may be empty, in place of the one that it had. */
const char *node_block_replace(const char *text, const char *block);

/* device.c */

struct device_state node_device_save(const char *name);
/* Removes what the state lacks and, with `adding`, adds what it has. */
const char *node_device_set(const struct device_state *state, bool adding);

/* yaml.c */

/* Every scalar becomes a string. A mapping's member NODE_YAML_LINE is its line. */
const char *node_yaml_read(const char *path, json_t **value);
#define NODE_YAML_LINE "\n"
/* The file's text without the definitions that `ids` lists; NULL where nothing else is left. */
const char *node_yaml_without(const char *path, struct texts ids, const char **text);

/* netplan.c and keyfile.c. Their edits take the planned devices out of all files but ours, and with
 * `ours` write those. An edit is a path with its new text, or with NULL to remove the file. */

const char *node_netplan_profiles(struct inventory_devices devices, struct net_profiles *profiles);
const char *node_netplan_edit(struct inventory_devices devices, struct device_states planned,
                              bool ours, struct pairs *edits);
const char *node_keyfile_profiles(struct inventory_devices devices, struct net_profiles *profiles);
const char *node_keyfile_edit(struct inventory_devices devices, struct device_states planned,
                              bool ours, struct pairs *edits);

/* networkd.c */

bool node_networkd_is_masked(void);
const char *node_networkd_generate(struct device_states states);
const char *node_networkd_reload(struct device_states states, bool ours);

/* manager.c */

#define NETPLAN "netplan"
#define NETWORK_MANAGER "NetworkManager"

/* One of those two, or NULL. */
const char *node_manager_find(struct inventory_devices devices);
bool node_manager_is_running(const char *manager);
/* Has the manager read its files again, and act on the devices of `states` alone. One that is not
 * running is never started, since it would take up the other devices too. */
const char *node_manager_reload(const char *manager, bool running, struct device_states states,
                                bool ours);
/* Waits for the devices to get their addresses. Returns the name of one that did not, or NULL. */
const char *node_manager_await(struct device_states states, int64_t timeout);

/* snapshot.c: the files and devices that a change touches, as they were before it */

struct saved_file {
    const char *path;
    struct file_state *state;
};

SCHEMA(snapshot,
    FIELD(struct ARRAY_OF(struct saved_file), files,
          SCHEMA_MAP(saved_file, offsetof(struct saved_file, state),
                     SCHEMA_POINTER(&file_state_schema))),
    TEXTS(folders), /* that the change made */
    FIELD(struct device_states, devices, SCHEMA_MAP(device_state, 0, &saved_device_schema)),
    TEXT(manager, OPTIONAL));

/* Does all that it can, and returns the first thing that went wrong. */
const char *node_snapshot_restore(const struct snapshot *snapshot);

/* journal.c. Root keeps one journal for the network, and the user one for the keys. */

enum node_scope { NODE_SYSTEM, NODE_USER, NODE_SCOPES };

struct shared_file {
    const char *path;
    bool shared;
};

struct journal;
static const struct schema journal_schema;
SCHEMA(pending_change, STRUCT(snapshot, undo), POINTER(journal, previous));

/* In place of a file's digest, once someone else has changed the file. */
#define JOURNAL_EDITED "edited"

SCHEMA(journal,
    NUMBER(format),
    STRUCT(snapshot, before), /* all that any `braid up` has changed, as it was first found */
    PAIRS(written),           /* each file's digest as `braid up` left it */
    /* The files of which only a block is ours. */
    FIELD(struct ARRAY_OF(struct shared_file), shared,
          SCHEMA_MAP(shared_file, offsetof(struct shared_file, shared), &flag_schema)),
    POINTER(net_plan, plan, OPTIONAL),           /* the last one */
    POINTER(pending_change, pending, OPTIONAL)); /* until the change is committed */

/* Gives NULL if there is none, and on failure. */
const char *node_journal_read(enum node_scope scope, struct journal **journal);
/* The lock is held until this process and its guardian have ended. */
const char *node_journal_lock(enum node_scope scope);
const char *node_journal_undo(enum node_scope scope, const struct pending_change *pending);
const char *node_journal_remove(enum node_scope scope);

/* These two open a transaction, unless one is open. It is undone if this process ends, however that
 * happens, before node_commit. */

/* NULL bytes remove the file. `shared` marks one of which only a block is ours. */
const char *node_journal_write_file(enum node_scope scope, const char *path, const char *bytes,
                                    mode_t mode, bool shared);
/* Saves the devices that the plan is about to change. */
const char *node_journal_record_plan(const struct net_plan *plan, const char *manager);
