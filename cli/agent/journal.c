/* The journals: one for the network, kept by root, and one for the user's keys. Each is
 *
 *     format    1
 *     before    the state in which the first `braid up` found all that any has changed
 *     written   each file's digest as `braid up` left it; "edited" once another has changed it
 *     shared    the files of which only a block is ours
 *     plan      each device's state as `braid up` left it
 *     pending   while a change is on trial: the state to `undo` it to, and the `previous` journal
 *
 * A change is written here before it is made. */
#include "agent/node.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FORMAT = 1, JOURNAL_MAX = 64 << 20 };

static struct transaction {
    json_t *journal, *pending; /* `pending` outlasts the commit, in case another node's fails */
    bool locked;
} transactions[NODE_SCOPES];

/* BRAID_STATE_DIR may be shared between nodes, so there a journal is named for a device. */
static const char *find_journal(enum node_scope scope) {
    const char *kind = scope == NODE_USER ? "keys" : "journal";
    const char *folder = setting_text(SETTING_STATE_DIR);
    const char *fresh = NULL;
    if (!folder && scope == NODE_SYSTEM)
        return node_path("/var/lib/braid/journal.json");
    folder = folder ? folder : node_path("%s/.local/state/braid", node_home());
    JSON_EACH (device, node_survey_devices()) {
        const char *path = cli_format("%s/%s-%s.json", folder, kind, cli_text_at(device, "mac"));
        const char *type = cli_text_at(device, "kind");
        if (!*cli_text_at(device, "mac") || (*type && strcmp(type, "veth") != 0))
            continue;
        if (access(path, F_OK) == 0)
            return path;
        fresh = fresh ? fresh : path;
    }
    return fresh ? fresh : cli_format("%s/%s.json", folder, kind);
}

static const char *path_of(enum node_scope scope) {
    static const char *paths[NODE_SCOPES];
    return paths[scope] ? paths[scope] : (paths[scope] = find_journal(scope));
}

json_t *node_journal_read(enum node_scope scope, const char **why) {
    const char *path = path_of(scope);
    const char *text = cli_file_read(path, JOURNAL_MAX, NULL);
    json_error_t error;
    *why = text || errno == ENOENT ? NULL : cli_format("cannot read %s: %m", path);
    json_t *journal = text ? cli_json_keep(json_loads(text, 0, &error)) : NULL;
    if (text && !journal)
        *why = cli_format("%s:%d: %s", path, error.line, error.text);
    else if (text && cli_number_at(journal, "format") != FORMAT)
        *why = cli_format("%s has format %jd, and this braid reads format %d; use the braid that "
                          "wrote it",
                          path, (intmax_t)cli_number_at(journal, "format"), FORMAT);
    return *why ? NULL : journal;
}

/* Only its owner may read it, since it may hold a file with the Wi-Fi's password. */
static const char *save(enum node_scope scope, const json_t *journal) {
    const char *path = path_of(scope);
    const char *text =
        json_is_object(journal) ? cli_keep(json_dumps(journal, JSON_INDENT(1))) : NULL;
    bool done =
        text ? cli_file_write(path, text, strlen(text), 0600) : !unlink(path) || errno == ENOENT;
    return done ? NULL : cli_format("cannot write %s: %m", path);
}

static const char *roll_back(enum node_scope scope, const json_t *pending) {
    if (!pending)
        return NULL;
    NODE_TRY(node_state_restore(json_object_get(pending, "undo")));
    return save(scope, json_object_get(pending, "previous"));
}

/* Held until this process and its guardian have ended. The name is the network namespace's own, so
 * nodes that share a folder do not share a lock. */
static const char *lock(enum node_scope scope) {
    const char *path = cli_format("%s.lock", path_of(scope));
    if (transactions[scope].locked)
        return NULL;
    (void)cli_folder_make(cli_format("%.*s", (int)(strrchr(path, '/') - path), path), 0755);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return cli_format("cannot write %s: %m", path);
    for (int tries = 0; flock(fd, LOCK_EX | LOCK_NB) != 0; tries++, base_sleep(20 * MILLISECOND))
        if (tries == 150)
            return "another `braid up` or `braid down` is at work here";
    transactions[scope].locked = true;
    return NULL;
}

/* A process apart, which undoes the change if this one is killed. */
static const char *post_guardian(enum node_scope scope) {
    int life[2];
    const char *why;
    pid_t pid = pipe2(life, O_CLOEXEC) == 0 ? fork() : -1;
    if (pid < 0)
        return cli_format("cannot start a process: %m");
    if (pid > 0)
        return close(life[0]) == 0 ? NULL : "cannot close a pipe";
    setsid();
    close(life[1]);
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    for (char byte; read(life[0], &byte, 1) != 0;) {
    }
    _Exit(roll_back(scope, json_object_get(node_journal_read(scope, &why), "pending")) != NULL);
}

static json_t *empty_state(void) {
    return json_pack("{s{} s[] s{}}", "files", "folders", "devices");
}

static const char *begin(enum node_scope scope) {
    struct transaction *open = &transactions[scope];
    const char *why;
    if (open->pending)
        return NULL;
    NODE_TRY(lock(scope));
    json_t *previous = node_journal_read(scope, &why);
    NODE_TRY(why);
    if (json_object_get(previous, "pending"))
        return "an earlier `braid up` was cut short here; run this one again";
    NODE_TRY(post_guardian(scope));
    open->journal =
        cli_json_keep(previous ? json_deep_copy(previous)
                               : json_pack("{si so s{} s{}}", "format", FORMAT, "before",
                                           empty_state(), "written", "shared"));
    open->pending =
        cli_json_keep(json_pack("{so sO?}", "undo", empty_state(), "previous", previous));
    json_object_set(open->journal, "pending", open->pending);
    return NULL;
}

/* The two states that a change must be noted in. */
static json_t *state_at(enum node_scope scope, int which) {
    return which ? json_object_get(transactions[scope].pending, "undo")
                 : json_object_get(transactions[scope].journal, "before");
}

static void note(enum node_scope scope, const char *kind, const char *name, json_t *state) {
    for (int which = 0; which < 2; which++)
        if (!json_object_get(json_object_get(state_at(scope, which), kind), name))
            json_object_set(json_object_get(state_at(scope, which), kind), name, state);
}

static void make_folders(enum node_scope scope, const char *path) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        const char *folder = cli_format("%.*s", (int)(slash - path), path);
        if (mkdir(folder, scope == NODE_USER ? 0700 : 0755) == 0)
            for (int which = 0; which < 2; which++)
                json_array_append_new(json_object_get(state_at(scope, which), "folders"),
                                      cli_json_text(folder));
    }
}

const char *node_journal_put(enum node_scope scope, const char *path, const char *bytes,
                             mode_t mode, bool shared) {
    char *real = bytes ? realpath(path, NULL) : NULL;
    path = real ? cli_keep(real) : path;
    json_t *now = node_file_state(path);
    if (!now)
        return cli_format("cannot read %s: %m", path);
    const char *digest = node_file_digest(
        bytes ? cli_json_keep(json_pack("{ss}", "bytes", base64_encode(bytes, strlen(bytes))))
              : json_null());
    if (strcmp(digest, node_file_digest(now)) == 0)
        return NULL;
    NODE_TRY(begin(scope));
    json_t *journal = transactions[scope].journal;
    json_t *written = json_object_get(journal, "written");
    const json_t *first = json_object_get(json_object_get(state_at(scope, 0), "files"), path);
    /* To go back to the first journal's copy would lose what another has written since. */
    bool differs = first && strcmp(cli_text_at(written, path), node_file_digest(now)) != 0;
    bool edited = differs && (shared || !json_is_null(first));
    /* No journal will hold these bytes. Neither manager reads a name that ends so. */
    const char *kept = cli_format("%s.%.8s~", path, node_file_digest(now));
    if (differs && !shared && json_is_object(now) && link(path, kept) != 0 && errno != EEXIST)
        return cli_format("cannot keep %s, which was edited, as %s: %m", path, kept);
    cli_set_text(written, path, edited ? "edited" : digest);
    if (shared)
        json_object_set(json_object_get(journal, "shared"), path, json_true());
    note(scope, "files", path, now);
    make_folders(scope, path);
    NODE_TRY(save(scope, journal));
    mode = shared && json_is_object(now) ? (mode_t)cli_number_at(now, "mode") : mode;
    bool done = bytes ? cli_file_write(path, bytes, strlen(bytes), mode) : unlink(path) == 0;
    return done ? NULL : cli_format("cannot write %s: %m", path);
}

const char *node_journal_note_network(const json_t *plan, const char *manager) {
    const char *name;
    json_t *state;
    NODE_TRY(begin(NODE_SYSTEM));
    json_object_foreach (json_object_get(plan, "devices"), name, state)
        note(NODE_SYSTEM, "devices", name, node_device_state(name));
    for (int which = 0; which < 2 && *manager; which++)
        cli_set_text(state_at(NODE_SYSTEM, which), "manager", manager);
    json_object_set_new(transactions[NODE_SYSTEM].journal, "plan", json_deep_copy(plan));
    return save(NODE_SYSTEM, transactions[NODE_SYSTEM].journal);
}

bool node_journal_is_open(void) {
    return json_object_get(transactions[NODE_SYSTEM].journal, "pending") ||
           json_object_get(transactions[NODE_USER].journal, "pending");
}

const char *node_commit(const json_t *request, json_t *reply) {
    (void)request, (void)reply;
    for (enum node_scope scope = 0; scope < NODE_SCOPES; scope++) {
        json_t *kept = cli_json_keep(json_copy(transactions[scope].journal));
        if (json_object_del(kept, "pending") != 0)
            continue;
        NODE_TRY(save(scope, kept));
        transactions[scope].journal = kept;
    }
    return NULL;
}

const char *node_undo(const json_t *request, json_t *reply) {
    const char *first = NULL;
    (void)request, (void)reply;
    for (enum node_scope scope = 0; scope < NODE_SCOPES; scope++) {
        const char *why = roll_back(scope, transactions[scope].pending);
        first = first ? first : why;
        transactions[scope].journal = transactions[scope].pending = NULL;
    }
    return first;
}

static enum node_scope scope_of(const json_t *request) {
    return cli_flag_at(request, "user") ? NODE_USER : NODE_SYSTEM;
}

/* Lists what going back to `state` does to a file. One that another has changed since keeps those
 * changes if only a block of it is ours. */
static void review_file(json_t *journal, json_t *state, const char *path, json_t *reply) {
    json_t *files = json_object_get(state, "files");
    json_t *now = node_file_state(path);
    const json_t *undo = json_object_get(json_object_get(journal, "pending"), "undo");
    const json_t *unwritten = json_object_get(json_object_get(undo, "files"), path);
    const char *digest = node_file_digest(now);
    const char *written = cli_text_at(json_object_get(journal, "written"), path);
    size_t size;
    if (strcmp(digest, node_file_digest(json_object_get(files, path))) == 0)
        return;
    /* The power may have failed between the journal and the file. */
    bool edited =
        strcmp(digest, written) != 0 && !(unwritten && strcmp(written, "edited") != 0 &&
                                          strcmp(digest, node_file_digest(unwritten)) == 0);
    if (edited && now && json_object_get(json_object_get(journal, "shared"), path)) {
        const char *text = base64_decode(cli_text_at(now, "bytes"), &size);
        text = node_block_replace(text ? text : "", "");
        cli_set_text(now, "bytes", base64_encode(text, strlen(text)));
        json_object_set(files, path, now);
    } else if (edited) {
        json_array_append_new(json_object_get(reply, "edited"), cli_json_text(path));
    }
    json_object_set(json_object_get(reply, "files"), path,
                    json_boolean(!json_is_null(json_object_get(files, path))));
}

/* {user, dry, force}; gives {files, edited, devices, pending}, unless there is nothing to undo. */
static const char *go_back(const json_t *request, json_t *reply, bool wholly) {
    enum node_scope scope = scope_of(request);
    bool dry = cli_flag_at(request, "dry");
    const char *why;
    const char *path;
    json_t *file;
    json_t *journal = node_journal_read(scope, &why);
    /* Whoever held the lock may have changed the journal. */
    if (!dry && (wholly ? journal : json_object_get(journal, "pending"))) {
        NODE_TRY(lock(scope));
        journal = node_journal_read(scope, &why);
    }
    json_t *pending = json_object_get(journal, "pending");
    json_t *state = wholly ? json_object_get(journal, "before") : json_object_get(pending, "undo");
    if (!state)
        return why;
    json_object_set_new(reply, "edited", json_array());
    json_object_set_new(reply, "files", json_object());
    json_object_set(reply, "devices", json_object_get(state, "devices"));
    json_object_set(reply, "pending", json_boolean(pending));
    json_object_foreach (json_object_get(state, "files"), path, file)
        review_file(journal, state, path, reply);
    if (dry)
        return NULL;
    if (json_array_size(json_object_get(reply, "edited")) && !cli_flag_at(request, "force"))
        return "a file was edited just now";
    if (!wholly)
        return roll_back(scope, pending);
    NODE_TRY(node_state_restore(state));
    (void)unlink(cli_format("%s.lock", path_of(scope)));
    return save(scope, NULL);
}

/* Undoes a change that lost its guardian too, as in a power cut. */
const char *node_recover(const json_t *request, json_t *reply) {
    return go_back(request, reply, false);
}

const char *node_restore(const json_t *request, json_t *reply) {
    return go_back(request, reply, true);
}
