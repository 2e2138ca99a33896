#include "service/store.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cluster/file.h"
#include "service/service.h"
#include "telemetry/telemetry.h"

enum { FILE_MAX = 1 << 20, NAME_LENGTH_MAX = 63 };
/* From SIGTERM to SIGKILL: longer than each takes to end its own ranks by force. */
#define AGENT_PATIENCE (4 * JOB_GRACE)
#define KEEPER_PATIENCE (8 * JOB_GRACE)

static const char *own_entry; /* in ranks/ */

bool service_name_is_valid(const char *name) {
    size_t length =
        strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");
    return length && !name[length] && length <= NAME_LENGTH_MAX && *name != '.' && *name != '-';
}

static const char *path_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    telemetry_state_path(path, sizeof path, folder);
    return cli_format("%s/%s", path, name);
}

const char *store_path(const char *name, const char *file) {
    return path_in("jobs", cli_format("%s/%s", name, file));
}

static bool read_json(const char *path, const struct schema *schema, void *value) {
    const char *text = cli_file_read(path, FILE_MAX, NULL);
    json_t *json = text ? json_loads(text, 0, NULL) : NULL;
    bool is_good = json && !schema_unpack(schema, json, value);
    json_decref(json);
    return is_good;
}

static const char *text_of(const struct schema *schema, const void *value) {
    json_t *json = schema_pack(schema, value);
    const char *text = cli_keep(json_dumps(json, JSON_INDENT(2)));
    json_decref(json);
    return text;
}

static bool write_json(const char *path, const struct schema *schema, const void *value) {
    const char *text = text_of(schema, value);
    return cli_file_write(path, text, strlen(text), 0600);
}

static int lock_file(const char *path) {
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0)
        return fd;
    int error = errno == EACCES ? EAGAIN : errno;
    close(fd);
    errno = error;
    return -1;
}

static pid_t holder_of(const char *path) {
    struct flock wanted = {.l_type = F_WRLCK};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    bool is_held = fcntl(fd, F_GETLK, &wanted) == 0 && wanted.l_type != F_UNLCK;
    close(fd);
    return is_held ? wanted.l_pid : 0;
}

static bool is_freed(const char *path, pid_t pid, int64_t patience) {
    for (int64_t deadline = base_now() + patience; holder_of(path) == pid;) {
        if (base_now() > deadline)
            return false;
        base_sleep(10 * MILLISECOND);
    }
    return true;
}

static const char *end_holder(const char *path, int64_t patience, bool *found) {
    pid_t pid = holder_of(path);
    if (pid <= 0)
        return NULL;
    *found = true;
    if (kill(pid, SIGTERM) != 0 && errno != ESRCH)
        return cli_format("cannot signal process %d: %m", pid);
    kill(pid, SIGCONT);
    if (is_freed(path, pid, patience))
        return NULL;
    kill(pid, SIGKILL);
    return is_freed(path, pid, JOB_GRACE) ? NULL : cli_format("process %d does not end", pid);
}

bool store_lock(const char *name, int *fd) {
    bool has_folder = cli_state_folder("jobs") && cli_folder_make(store_path(name, ""), 0700);
    *fd = has_folder ? lock_file(store_path(name, "lock")) : -1;
    return *fd >= 0;
}

pid_t store_keeper(const char *name) {
    return holder_of(store_path(name, "lock"));
}

const char *store_end_keeper(const char *name, bool *found) {
    return end_holder(store_path(name, "lock"), KEEPER_PATIENCE, found);
}

/* Release 0.1.0 kept only the log, and a line once the job had ended. */
static bool load_old(const char *name, struct job_ledger *ledger) {
    struct stat log;
    uint64_t *status = cli_new(1, sizeof *status);
    const char *line = cli_file_line(store_path(name, "status"));
    if (stat(store_path(name, "log"), &log) != 0)
        return false;
    *ledger = (struct job_ledger){.kept = true, .starts = 1};
    struct job_record *record = &ledger->record;
    *record = (struct job_record){.name = name, .head = cli_hostname(), .has_log = true};
    record->exit = cli_parse_number(line, status) ? (int64_t *)status : NULL;
    store_set_state(record, record->exit ? "exited" : *line ? "stopped" : "running");
    record->started_ms = record->since_ms = log.st_mtime * 1000;
    return true;
}

bool store_load(const char *name, struct job_ledger *ledger) {
    if (!read_json(store_path(name, "ledger.json"), &job_ledger_schema, ledger))
        return load_old(name, ledger);
    return !ledger->machine || strcmp(ledger->machine, cli_hostname()) == 0;
}

/* The lock is read first, since a keeper writes how the job ended before it lets go. */
bool store_look(const char *name, struct job_ledger *ledger) {
    bool is_kept = store_keeper(name);
    if (!store_load(name, ledger))
        return false;
    if (ledger->record.running && !is_kept)
        ledger->record.state = "lost";
    ledger->record.running = is_kept;
    return true;
}

bool store_save(struct job_ledger *ledger) {
    ledger->machine = cli_hostname();
    return write_json(store_path(ledger->record.name, "ledger.json"), &job_ledger_schema, ledger);
}

void store_set_state(struct job_record *record, const char *state) {
    if (!record->state || strcmp(record->state, state) != 0)
        record->since_ms = cli_time_ms();
    record->state = state;
    record->stopped = strcmp(state, "stopped") == 0;
    record->running = !record->stopped && strcmp(state, "exited") != 0;
}

struct entry {
    const char *path;
    struct job_ledger ledger;
};
struct entries ARRAY_OF(struct entry);

/* It removes those of agents that were killed. */
static struct entries list_entries(void) {
    struct entries entries = {0};
    const char *pattern = cli_format("%s.[0-9]*", cli_hostname());
    ARRAY_EACH (name, texts_in_folder(path_in("ranks", ""), pattern)) {
        struct entry entry = {.path = path_in("ranks", *name)};
        if (!holder_of(entry.path))
            unlink(entry.path);
        else if (read_json(entry.path, &job_ledger_schema, &entry.ledger))
            *ARRAY_ADD(entries) = entry;
    }
    return entries;
}

struct list_reply store_list(void) {
    struct list_reply list = {0};
    struct job_ledger ledger;
    ARRAY_EACH (name, texts_in_folder(path_in("jobs", ""), "*"))
        if (service_name_is_valid(*name) && store_look(*name, &ledger))
            *ARRAY_ADD(list.ledgers) = ledger;
    ARRAY_EACH (entry, list_entries())
        *ARRAY_ADD(list.ledgers) = entry->ledger;
    return list;
}

void store_note_head(const char *name, const struct job_contact *head) {
    if (head)
        (void)write_json(path_in("heads", name), &job_contact_schema, head);
    else
        unlink(path_in("heads", name));
}

const char *store_heads_folder(void) {
    return path_in("heads", "");
}

struct job_contacts store_heads(const char *name) {
    struct job_contacts heads = {0};
    struct job_contact head;
    ARRAY_EACH (each, texts_in_folder(store_heads_folder(), name ? name : "[!.]*"))
        if (read_json(path_in("heads", *each), &job_contact_schema, &head))
            *ARRAY_ADD(heads) = head;
    return heads;
}

/* The file gets its name once it is locked and whole. A job runs without one if the disk is full.
 */
static void add_own_entry(struct job_ledger ledger) {
    const char *name = cli_format("%s.%d", cli_hostname(), getpid());
    const char *draft = path_in("ranks", cli_format(".%s", name));
    ledger.record.state = "running";
    ledger.record.has_log = false;
    const char *text = text_of(&job_ledger_schema, &ledger);
    if (!cli_state_folder("ranks") || !cli_file_set(draft, text) || lock_file(draft) < 0 ||
        rename(draft, path_in("ranks", name)) != 0)
        unlink(draft);
    else
        own_entry = path_in("ranks", name);
}

const char *store_join(const struct job_ledger *ledger, const struct job_contact *head) {
    const struct job_record *record = &ledger->record;
    bool found;
    if (!service_name_is_valid(record->name))
        return "the job's name is not valid";
    ARRAY_EACH (entry, list_entries()) {
        const struct job_ledger *other = &entry->ledger;
        if (!ledger->kept || !other->kept || strcmp(other->record.name, record->name) != 0)
            continue;
        if (strcmp(other->record.head, record->head) != 0)
            return cli_format("another job called %s runs here, whose head is %s", record->name,
                              other->record.head);
        const char *why = end_holder(entry->path, AGENT_PATIENCE, &found);
        if (why)
            return cli_format("the job's earlier ranks are still here: %s", why);
    }
    /* The head's name may mean nothing here, so it serves only for want of a cluster file. */
    if (ledger->kept && ledger->tries == 1)
        store_note_head(record->name,
                        cluster_file_text() || store_keeper(record->name) ? NULL : head);
    add_own_entry(*ledger);
    return NULL;
}

void store_leave(void) {
    if (own_entry)
        unlink(own_entry);
}

const char *store_end_ranks(const char *name, int64_t started_ms, bool *found) {
    ARRAY_EACH (entry, list_entries()) {
        const struct job_record *record = &entry->ledger.record;
        bool is_meant = strcmp(record->name, name) == 0 && record->started_ms == started_ms;
        const char *why = is_meant ? end_holder(entry->path, AGENT_PATIENCE, found) : NULL;
        if (why)
            return why;
    }
    return NULL;
}

void store_leave_word_to_stop(const char *name) {
    (void)cli_file_write(path_in("stopped", name), "", 0, 0600);
}

bool store_has_word_to_stop(const struct job_ledger *ledger) {
    const char *path = path_in("stopped", ledger->record.name);
    if (ledger->tries == 1)
        unlink(path);
    return ledger->kept && access(path, F_OK) == 0;
}
