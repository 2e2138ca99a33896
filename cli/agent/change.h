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
/* What is done to each file of `edits`, which are paths with their new text, or with NULL to remove
 * the file. One that is already so is left out. */
struct pairs node_edits_describe(struct pairs edits);

/* block.c. `old_block` is what Braid last wrote in the file, or NULL if no journal says. */

struct journal;
/* A text with `block`, which may be empty, in place of the lines of the old one. */
const char *node_block_replace(const char *text, const char *old_block, const char *block);
/* The lines of a text that look like an old block's. */
const char *node_block_found(const char *text);
/* The journal may be NULL. */
const char *node_block_of(const struct journal *journal, const char *path);

/* setting.c */

/* NULL if the node has no such thing, or it is not Braid's to change. */
const char *node_setting_get(const char *name);
bool node_setting_differs(struct pair setting);
const char *node_setting_set(struct pair setting);
/* These add a line for the user, unless nothing would change. */
void node_setting_describe(struct pair setting, struct pairs *actions);
void node_settings_describe(const struct device_state *state, struct pairs *actions);

/* control.c */

#define CONTROL_PLAN "/etc/braid/control"

/* A NULL plan removes the files. */
const char *node_control_edit(const struct control_plan *plan, struct pairs *edits);
/* These add lines for the user. `last` may be NULL. */
void node_control_describe(const struct control_plan *plan, struct pairs *actions);
void node_control_describe_removal(const struct extras *last, struct pairs *actions);
bool node_control_owns(const char *path);
mode_t node_control_mode(const char *path);
/* These go by the files that are there. `reload` if those have changed. */
const char *node_control_stop(void);
const char *node_control_start(bool reload);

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
 * `ours` write those. */

const char *node_netplan_profiles(struct inventory_devices devices, struct net_profiles *profiles);
const char *node_netplan_edit(struct inventory_devices devices, struct device_states planned,
                              bool ours, struct pairs *edits);
/* Adds a line for the bonds, bridges and VLANs that would go with those devices. */
const char *node_netplan_dependents(struct inventory_devices devices, struct device_states planned,
                                    struct pairs *actions);
const char *node_keyfile_profiles(struct inventory_devices devices, struct net_profiles *profiles);
const char *node_keyfile_edit(struct inventory_devices devices, struct device_states planned,
                              bool ours, struct pairs *edits);
/* The file to which Ubuntu's NetworkManager moves our profile of a device. */
const char *node_keyfile_moved(const char *device);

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
    TEXT(manager, OPTIONAL), PAIRS(settings, OPTIONAL));

/* Does all that it can, and returns the first thing that went wrong. */
const char *node_snapshot_restore(const struct snapshot *snapshot);

/* journal.c. Root keeps one journal for the network, and the user one for the keys. */

enum node_scope { NODE_SYSTEM, NODE_USER, NODE_SCOPES };

struct shared_file {
    const char *path;
    bool shared;
};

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
    PAIRS(blocks, OPTIONAL), /* and what each block was. Release 0.1.0 did not say */
    POINTER(net_plan, plan, OPTIONAL), POINTER(extras, extras, OPTIONAL), /* the last ones */
    POINTER(pending_change, pending, OPTIONAL)); /* until the change is committed */

/* Gives NULL if there is none, and on failure. */
const char *node_journal_read(enum node_scope scope, struct journal **journal);
/* The lock is held until this process and its guardian have ended. */
const char *node_journal_lock(enum node_scope scope);
/* Sets the state to which a shared file goes back, if someone else has changed it since: what it
 * holds now, with the block of `target`, or with none for NULL. False if it is to stay as it is. */
bool node_journal_merge(const struct journal *journal, const struct journal *target,
                        struct saved_file *file);
const char *node_journal_undo(enum node_scope scope, const struct journal *journal);
const char *node_journal_remove(enum node_scope scope);

/* The rest open a transaction, unless one is open. It is undone if this process ends, however that
 * happens, before node_commit. */

/* NULL bytes remove the file. */
const char *node_journal_write_file(enum node_scope scope, const char *path, const char *bytes,
                                    mode_t mode);
/* The same for a file of the user's, of which only `block` is ours. */
const char *node_journal_write_shared(const char *path, const char *bytes, const char *block);
/* Saves a file of the system's, whether or not it then changes. */
const char *node_journal_save_file(const char *path);
const char *node_journal_set(struct pair setting);
/* Sets it, and forgets it: what the owner does with it from then on is not Braid's to undo. */
const char *node_journal_release(struct pair setting);
/* Saves the devices that the plan is about to change. */
const char *node_journal_record_plan(const struct net_plan *plan, const char *manager);
const char *node_journal_record_extras(const struct extras *extras);
