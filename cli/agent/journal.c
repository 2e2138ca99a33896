/* A node's journals, and its transactions. A change is written to a journal before it is made. */
#include "agent/change.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FORMAT_OF_FILES = 1, FORMAT_WITH_SETTINGS = 2, JOURNAL_MAX = 64 << 20 };

static struct transaction {
    struct journal journal;
    struct pending_change pending; /* outlasts the commit, in case another node's fails */
    bool begun, locked;
} transactions[NODE_SCOPES];

/* BRAID_STATE_DIR may be shared between nodes, so there a journal is named for a device. */
static const char *find_journal(enum node_scope scope) {
    const char *kind = scope == NODE_USER ? "keys" : "journal";
    const char *folder = setting_text(SETTING_STATE_DIR);
    const char *fresh = NULL;
    if (!folder && scope == NODE_SYSTEM)
        return NODE_PATH("/var/lib/braid/journal.json");
    if (!folder)
        folder = NODE_PATH("%s/.local/state/braid", cli_getenv("HOME"));
    ARRAY_EACH (link, node_links()) {
        const char *path = cli_format("%s/%s-%s.json", folder, kind, link->mac);
        if (!*link->mac || (*link->kind && strcmp(link->kind, "veth") != 0))
            continue;
        if (access(path, F_OK) == 0)
            return path;
        if (!fresh)
            fresh = path;
    }
    return fresh ? fresh : cli_format("%s/%s.json", folder, kind);
}

static const char *path_of(enum node_scope scope) {
    static const char *paths[NODE_SCOPES];
    if (!paths[scope])
        paths[scope] = find_journal(scope);
    return paths[scope];
}

const char *node_journal_read(enum node_scope scope, struct journal **journal) {
    const char *path = path_of(scope);
    const char *text = cli_file_read(path, JOURNAL_MAX, NULL);
    json_error_t error;
    *journal = NULL;
    if (!text)
        return errno == ENOENT ? NULL : cli_format("cannot read %s: %m", path);
    const json_t *json = cli_json_keep(json_loads(text, 0, &error));
    if (!json)
        return cli_format("%s:%d: %s", path, error.line, error.text);
    const json_t *format = json_object_get(json, "format");
    intmax_t number = json_integer_value(format);
    if (json_is_integer(format) && number != FORMAT_OF_FILES && number != FORMAT_WITH_SETTINGS)
        return cli_format("%s has format %jd, and this braid reads formats %d and %d; use the "
                          "braid that wrote it",
                          path, number, FORMAT_OF_FILES, FORMAT_WITH_SETTINGS);
    struct journal *read = cli_new(1, sizeof *read);
    const char *why = schema_unpack(&journal_schema, json, read);
    if (why)
        return cli_format("%s is damaged: %s", path, why);
    *journal = read;
    return NULL;
}

/* NULL removes it. Only its owner may read it, since it may hold a file with the Wi-Fi's password.
 */
static const char *save(enum node_scope scope, const struct journal *journal) {
    const char *path = path_of(scope);
    bool done;
    if (journal) {
        const json_t *json = cli_json_keep(schema_pack(&journal_schema, journal));
        const char *text = cli_keep(json_dumps(json, JSON_INDENT(1)));
        done = cli_file_write(path, text, strlen(text), 0600);
    } else {
        done = unlink(path) == 0 || errno == ENOENT;
    }
    return done ? NULL : cli_format("cannot write %s: %m", path);
}

bool node_journal_merge(const struct journal *journal, const struct journal *target,
                        struct saved_file *file) {
    const char *old_block = node_block_of(journal, file->path);
    const char *block = node_block_of(target, file->path);
    size_t size;
    /* It may have become a link, as when it is moved to a folder of dotfiles. */
    char *real = realpath(file->path, NULL);
    if (!block && target && file->state && file->state->bytes &&
        ARRAY_FIND(target->shared, file->path))
        block = node_block_found(base64_decode(file->state->bytes, &size));
    if (real)
        file->path = cli_keep(real);
    bool was_there = file->state;
    if (!node_file_read(file->path, &file->state))
        return false;
    if (!file->state || !file->state->bytes)
        return true;
    const char *text = base64_decode(file->state->bytes, &size);
    if (strlen(text) != size)
        return false;
    text = node_block_replace(text, old_block, block ? block : "");
    file->state->bytes = base64_encode(text, strlen(text));
    if (!*text && !was_there)
        file->state = NULL;
    return true;
}

const char *node_journal_undo(enum node_scope scope, const struct journal *journal) {
    const struct pending_change *pending = journal->pending;
    struct snapshot undo = pending->undo;
    undo.files = (__typeof__(undo.files)){0};
    ARRAY_EACH (saved, pending->undo.files) {
        struct saved_file file = *saved;
        const char *digest = node_path_digest(file.path);
        bool edited = strcmp(digest, pairs_value(journal->written, file.path)) != 0 &&
                      strcmp(digest, node_file_digest(file.state)) != 0;
        if (!edited || !ARRAY_FIND(journal->shared, file.path) ||
            node_journal_merge(journal, pending->previous, &file))
            *ARRAY_ADD(undo.files) = file;
    }
    NODE_TRY(node_snapshot_restore(&undo));
    return save(scope, pending->previous);
}

const char *node_journal_remove(enum node_scope scope) {
    (void)unlink(cli_format("%s.lock", path_of(scope)));
    return save(scope, NULL);
}

/* The lock is named for the journal, so nodes that share a folder do not share a lock. */
const char *node_journal_lock(enum node_scope scope) {
    const char *path = cli_format("%s.lock", path_of(scope));
    if (transactions[scope].locked)
        return NULL;
    (void)cli_folder_make(dirname(cli_format("%s", path)), 0755);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return cli_format("cannot write %s: %m", path);
    for (int tries = 0; flock(fd, LOCK_EX | LOCK_NB) != 0; tries++) {
        if (tries == 150)
            return "another `braid up` or `braid down` is at work here";
        base_sleep(20 * MILLISECOND);
    }
    transactions[scope].locked = true;
    return NULL;
}

/* The guardian is a process apart, which undoes the change if this one is killed. */
static const char *start_guardian(enum node_scope scope) {
    int parent[2];
    pid_t pid = pipe2(parent, O_CLOEXEC) == 0 ? fork() : -1;
    if (pid < 0)
        return cli_format("cannot start a process: %m");
    if (pid > 0)
        return close(parent[0]) == 0 ? NULL : "cannot close a pipe";
    setsid();
    close(parent[1]);
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    for (char byte; read(parent[0], &byte, 1) != 0;) {
    }
    struct journal *journal;
    const char *why = node_journal_read(scope, &journal);
    if (journal && journal->pending)
        why = node_journal_undo(scope, journal);
    _Exit(why ? CLI_FAULT : CLI_OK);
}

static const char *begin(enum node_scope scope) {
    struct transaction *transaction = &transactions[scope];
    struct journal *previous;
    if (transaction->begun)
        return transaction->journal.pending ? NULL : "the change is already committed";
    NODE_TRY(node_journal_lock(scope));
    NODE_TRY(node_journal_read(scope, &previous));
    if (previous && previous->pending)
        return "an earlier `braid up` was cut short here; run this one again";
    NODE_TRY(start_guardian(scope));
    transaction->journal = (struct journal){.format = FORMAT_OF_FILES};
    if (previous)
        transaction->journal = *(struct journal *)schema_copy(&journal_schema, previous);
    transaction->pending = (struct pending_change){.previous = previous};
    transaction->journal.pending = &transaction->pending;
    transaction->begun = true;
    return NULL;
}

/* A snapshot keeps what it saw first. These add to both: that for `braid down`, and that for undo.
 */

static void save_file(struct journal *journal, const char *path, struct file_state *state) {
    struct snapshot *snapshots[] = {&journal->before, &journal->pending->undo};
    for (size_t i = 0; i < COUNT_OF(snapshots); i++)
        if (!ARRAY_FIND(snapshots[i]->files, path))
            *ARRAY_ADD(snapshots[i]->files) = (struct saved_file){path, state};
}

static void save_device(struct journal *journal, struct device_state state) {
    struct snapshot *snapshots[] = {&journal->before, &journal->pending->undo};
    for (size_t i = 0; i < COUNT_OF(snapshots); i++)
        if (!ARRAY_FIND(snapshots[i]->devices, state.name))
            *ARRAY_ADD(snapshots[i]->devices) = state;
}

static void make_folders(struct journal *journal, const char *path, mode_t mode) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        const char *folder = cli_format("%.*s", (int)(slash - path), path);
        if (mkdir(folder, mode) != 0)
            continue;
        *ARRAY_ADD(journal->before.folders) = folder;
        *ARRAY_ADD(journal->pending->undo.folders) = folder;
    }
}

/* `block` is NULL unless the file is shared. */
static const char *write_file(enum node_scope scope, const char *path, const char *bytes,
                              mode_t mode, const char *block) {
    bool shared = block;
    struct journal *journal = &transactions[scope].journal;
    struct file_state *now;
    char *real = bytes ? realpath(path, NULL) : NULL;
    if (real)
        path = cli_keep(real);
    if (!cli_json_keep(json_string(path)))
        return cli_format("the journal cannot name %s, which is not UTF-8; rename it",
                          cli_printable(path));
    if (!node_file_read(path, &now))
        return cli_format("cannot read %s: %m", path);
    struct file_state next = {.bytes = bytes ? base64_encode(bytes, strlen(bytes)) : NULL};
    const char *old_digest = node_file_digest(now);
    const char *new_digest = node_file_digest(bytes ? &next : NULL);
    if (strcmp(new_digest, old_digest) == 0)
        return NULL;
    NODE_TRY(begin(scope));

    /* To go back to the first copy would lose what someone else has written since. */
    const struct saved_file *first = ARRAY_FIND(journal->before.files, path);
    bool differs = first && strcmp(pairs_value(journal->written, path), old_digest) != 0;
    bool edited = differs && (shared || first->state);
    /* No journal will hold these bytes. Neither manager reads a name that ends so. */
    const char *kept = cli_format("%s.%.8s~", path, old_digest);
    if (differs && !shared && now && link(path, kept) != 0 && errno != EEXIST)
        return cli_format("cannot keep %s, which was edited, as %s: %m", path, kept);
    ARRAY_PUT(journal->written, path)->value = edited ? JOURNAL_EDITED : new_digest;
    if (shared) {
        ARRAY_PUT(journal->shared, path)->shared = true;
        ARRAY_PUT(journal->blocks, path)->value = block;
    }
    save_file(journal, path, now);
    make_folders(journal, path, scope == NODE_USER ? 0700 : 0755);
    NODE_TRY(save(scope, journal));

    if (shared && now)
        mode = (mode_t)now->mode;
    bool done = bytes ? cli_file_write(path, bytes, strlen(bytes), mode) : unlink(path) == 0;
    return done ? NULL : cli_format("cannot write %s: %m", path);
}

const char *node_journal_write_file(enum node_scope scope, const char *path, const char *bytes,
                                    mode_t mode) {
    return write_file(scope, path, bytes, mode, NULL);
}

const char *node_journal_write_shared(const char *path, const char *bytes, const char *block) {
    return write_file(NODE_USER, path, bytes, 0600, block);
}

const char *node_journal_save_file(const char *path) {
    struct journal *journal = &transactions[NODE_SYSTEM].journal;
    struct file_state *now;
    if (!node_file_read(path, &now))
        return cli_format("cannot read %s: %m", path);
    NODE_TRY(begin(NODE_SYSTEM));
    if (!ARRAY_FIND(journal->written, path))
        ARRAY_PUT(journal->written, path)->value = node_file_digest(now);
    save_file(journal, path, now);
    return save(NODE_SYSTEM, journal);
}

const char *node_journal_set(struct pair setting) {
    struct journal *journal = &transactions[NODE_SYSTEM].journal;
    if (!node_setting_differs(setting))
        return NULL;
    NODE_TRY(begin(NODE_SYSTEM));
    /* Release 0.1.0 would pass over the settings, and then remove their only record. */
    journal->format = FORMAT_WITH_SETTINGS;
    struct snapshot *snapshots[] = {&journal->before, &journal->pending->undo};
    for (size_t i = 0; i < COUNT_OF(snapshots); i++)
        if (!ARRAY_FIND(snapshots[i]->settings, setting.name))
            ARRAY_PUT(snapshots[i]->settings, setting.name)->value = node_setting_get(setting.name);
    NODE_TRY(save(NODE_SYSTEM, journal));
    return node_setting_set(setting);
}

const char *node_journal_release(struct pair setting) {
    struct journal *journal = &transactions[NODE_SYSTEM].journal;
    struct pairs kept = {0};
    NODE_TRY(begin(NODE_SYSTEM));
    NODE_TRY(node_journal_set(setting));
    ARRAY_EACH (first, journal->before.settings)
        if (strcmp(first->name, setting.name) != 0)
            *ARRAY_ADD(kept) = *first;
    journal->before.settings = kept;
    return save(NODE_SYSTEM, journal);
}

const char *node_journal_record_extras(const struct extras *extras) {
    struct journal *journal = &transactions[NODE_SYSTEM].journal;
    NODE_TRY(begin(NODE_SYSTEM));
    journal->extras = schema_copy(&extras_schema, extras);
    return save(NODE_SYSTEM, journal);
}

const char *node_journal_record_plan(const struct net_plan *plan, const char *manager) {
    struct journal *journal = &transactions[NODE_SYSTEM].journal;
    NODE_TRY(begin(NODE_SYSTEM));
    ARRAY_EACH (device, plan->devices)
        save_device(journal, node_device_save(device->name));
    if (manager) {
        journal->before.manager = manager;
        journal->pending->undo.manager = manager;
    }
    journal->plan = schema_copy(&net_plan_schema, plan);
    return save(NODE_SYSTEM, journal);
}

bool node_journal_is_open(void) {
    return transactions[NODE_SYSTEM].journal.pending || transactions[NODE_USER].journal.pending;
}

const char *node_commit(const struct nothing *request, struct nothing *reply) {
    (void)request, (void)reply;
    for (enum node_scope scope = 0; scope < NODE_SCOPES; scope++) {
        struct journal committed = transactions[scope].journal;
        if (!committed.pending)
            continue;
        committed.pending = NULL;
        NODE_TRY(save(scope, &committed));
        transactions[scope].journal = committed;
    }
    return NULL;
}

const char *node_undo(const struct nothing *request, struct nothing *reply) {
    const char *first = NULL;
    (void)request, (void)reply;
    for (enum node_scope scope = 0; scope < NODE_SCOPES; scope++) {
        struct transaction *transaction = &transactions[scope];
        transaction->journal.pending = &transaction->pending;
        const char *why =
            transaction->begun ? node_journal_undo(scope, &transaction->journal) : NULL;
        if (!first)
            first = why;
        transaction->begun = false;
        transaction->journal.pending = NULL;
    }
    return first;
}
