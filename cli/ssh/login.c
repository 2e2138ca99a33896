/* The first contact with each node: who we are there, and where this build is. */
#include "ssh/private.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#define LOGIN_PATIENCE (45 * SECOND)
#define STAGE_PATIENCE (300 * SECOND)
#define STAGE "\"${XDG_CACHE_HOME:-$HOME/.cache}/braid/builds\""
enum { FILE_MAX = 1 << 30 };

static void prepare(struct remote *remote) {
    struct rlimit files;
    REMOTE_EACH (node, remote)
        if (!node->local && !remote_leave_sudo(remote))
            exit(CLI_FAULT);
    char *folder = cli_format("/tmp/braid-XXXXXX"); /* short, since it holds sockets */
    if (!mkdtemp(folder) || symlink(remote_own_command(), cli_format("%s/askpass", folder)) != 0)
        exit(CLI_FAIL(CLI_FAULT, "cannot make a folder in /tmp: %m"));
    remote->folder = folder;
    const char *why = remote->remembered ? NULL : cluster_file_load(&remote->cluster);
    if (why && !remote->enrolling)
        cli_say("warning: cannot use %s: %s", cluster_file_path(), why);
    remote_prompt_listen(remote);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL);
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < 16 * (rlim_t)remote->count) {
        files.rlim_cur = MIN(files.rlim_max, 16 * (rlim_t)remote->count);
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
}

/* Takes the best of the builds that described themselves: this very one or, on another
 * architecture, one of this version and protocol. */
static void take_build(struct remote_node *node, const char *out) {
    struct utsname own;
    bool foreign = uname(&own) == 0 && strcmp(own.machine, node->machine) != 0;
    for (const char *at = out; !node->command && (at = strstr(at, "\n{")); at++) {
        struct remote_build found;
        json_t *json = cli_json_keep(json_loads(at, JSON_DISABLE_EOF_CHECK, NULL));
        if (schema_unpack(&remote_build_schema, json, &found))
            continue; /* a login script printed it */
        if (found.protocol != CHANNEL_PROTOCOL)
            continue;
        if (foreign ? !cli_starts_with(found.build, BRAID_VERSION "-")
                    : strcmp(found.build, remote_own_build()) != 0)
            continue;
        node->command = found.command;
        node->library = found.library;
        node->identity = found.identity;
    }
}

static void take_greeting(struct remote *remote, struct remote_node *node) {
    const struct remote_task *task = &node->task;
    static const char mark[] = "\nbraid-login ";
    struct utsname own;
    const char *at = strstr(task->out, mark);
    if (!at || task->status < 0) {
        remote_fail_login(remote, node);
        return;
    }
    at += strlen(mark);
    char *rest = cli_format("%.*s  ", (int)strcspn(at, "\n"), at);
    node->logged_in = true;
    node->command = NULL;
    node->is_root = strcmp(strsep(&rest, " "), "0") == 0;
    node->may_sudo |= node->is_root;
    node->machine = cli_printable(strsep(&rest, " "));
    node->user = cli_printable(strsep(&rest, " "));
    take_build(node, at);
    if (!node->command && uname(&own) == 0 && strcmp(own.machine, node->machine) != 0)
        remote_fail(remote, node,
                    "it lacks braid " BRAID_VERSION ", and is %s where this machine is %s; install "
                    "that version there, from the same source, or run this command on a node",
                    node->machine, own.machine);
}

/* This command's own path may be anybody's there, as in /tmp, and what is found may run as root. */
static void greet(struct remote *remote) {
    const char *line = cli_format(
        "echo; echo braid-login \"$(id -u)\" \"$(uname -m)\" \"$(id -un 2>/dev/null)\"; "
        "o=$(find -L %s -prune \\( -user 0 -o -user \"$(id -u)\" \\) ! -perm -002 2>/dev/null); "
        "for c in \"$o\" \"$(command -v braid)\" \"$HOME/.local/bin/braid\" " STAGE "/%s/braid; do "
        "[ -x \"$c\" ] && \"$c\" node build 2>/dev/null | "
        "{ read -r l; printf '%%s\\n' \"$l\"; case $l in *%s*) ;; *) false; esac; } && break; "
        "done </dev/null; true",
        cli_quote(remote_own_command()), remote_own_build(), remote_own_build());
    REMOTE_EACH (node, remote)
        node->task = (struct remote_task){.line = node->logged_in || node->fault ? NULL : line};
    remote_run_all(remote, "Logging in", LOGIN_PATIENCE);
    REMOTE_EACH (node, remote)
        if (node->task.line)
            take_greeting(remote, node);
}

/* The folder appears whole, by a rename. Nodes that share a home race for it, and all win. */
static struct remote_task staging_task(void) {
    size_t sizes[2] = {0};
    const char *library = remote_own_library();
    const char *first = cli_file_read(remote_own_command(), FILE_MAX, &sizes[0]);
    const char *second = library ? cli_file_read(library, FILE_MAX, &sizes[1]) : NULL;
    if (!first || !second)
        return (struct remote_task){0};
    char *both = cli_new(sizes[0] + sizes[1], 1);
    memcpy(mempcpy(both, first, sizes[0]), second, sizes[1]);
    const char *line = cli_format(
        "set -e; umask 022; s=" STAGE "; b=%s; mkdir -p \"$s\"; t=$(mktemp -d \"$s/.XXXXXX\"); "
        "trap 'rm -rf \"$t\"' EXIT; cat >\"$t/both\"; mkdir \"$t/$b\"; cd \"$t/$b\"; "
        "head -c %zu ../both >braid; tail -c +%zu ../both >libnccl.so.2; chmod 755 braid; "
        "./braid node build | grep -q \"$b\"; cd /; "
        "[ ! -e \"$s/$b\" ] || \"$s/$b/braid\" node build | grep -q \"$b\" || rm -rf \"$s/$b\"; "
        "mv \"$t/$b\" \"$s/\" 2>/dev/null || true; echo; \"$s/$b/braid\" node build",
        remote_own_build(), sizes[0], sizes[0] + 1);
    return (struct remote_task){.line = line, .input = both, .input_size = sizes[0] + sizes[1]};
}

static void stage(struct remote *remote) {
    struct remote_task task = {0};
    REMOTE_EACH (node, remote) {
        bool lacks = !node->fault && !node->command;
        if (lacks && !task.line && !(task = staging_task()).line)
            remote_fail(remote, node,
                        "it lacks this braid, and there is no libnccl.so.2 beside "
                        "%s to copy with it",
                        remote_own_command());
        node->task = lacks ? task : (struct remote_task){0};
    }
    remote_run_all(remote, "Copying braid", STAGE_PATIENCE);
    REMOTE_EACH (node, remote) {
        if (node->task.line)
            take_build(node, node->task.out);
        if (node->task.line && !node->command)
            remote_fail(remote, node, "cannot put braid in ~/.cache/braid there: %s",
                        remote_task_complaint(&node->task));
    }
}

void remote_log_out(struct remote *remote, struct remote_node *node) {
    for (size_t i = 0; i < COUNT_OF(node->agents); i++)
        if (node->agents[i].pid)
            (void)remote_reap(&node->agents[i], remote_agent_grace(remote));
    remote_hang_up(node->way.socket);
    node->way = (struct remote_way){0};
    node->logged_in = false;
    node->passwords_tried = 0;
}

void remote_tell_of_detour(const struct remote *remote, const struct remote_node *node) {
    if (node->detour && !node->fault && !remote->hushed)
        cli_say("%s is reached %s", node->name, node->detour);
}

void remote_remove(struct remote *remote, struct remote_node *node) {
    remote_log_out(remote, node);
    remote->count--;
    memmove(node, node + 1, (size_t)(remote->nodes + remote->count - node) * sizeof *node);
}

/* Returns whether another way should be sought. Machines that share a host key are told apart only
 * here, after the login. */
static bool check_identity(struct remote *remote, struct remote_node *node) {
    const char *why = remote_cluster_check(remote, node);
    if (!why) {
        if (!remote->prefers_management) /* remote_gather may find a better way */
            remote_tell_of_detour(remote, node);
        return false;
    }
    if (remote->rsh) {
        node->cure = "name the nodes in `braid up --hosts`";
        remote_fail(remote, node, "unreachable: %s", why);
        return false;
    }
    ARRAY_PUT(node->strangers, remote_way_text(&node->way, node->host))->value = why;
    remote_log_out(remote, node);
    node->identity = (struct identity){0};
    node->may_sudo = false;
    return true;
}

bool remote_connect(struct remote *remote) {
    if (!remote->folder)
        prepare(remote);
    remote_cluster_match(remote);
    for (bool again = true; again;) {
        bool is_new[REMOTE_NODES_MAX] = {0};
        for (uint32_t i = 0; i < remote->count; i++)
            is_new[i] = !remote->nodes[i].logged_in || remote->nodes[i].local;
        remote_search_ways(remote);
        greet(remote);
        stage(remote);
        again = false;
        REMOTE_EACH (node, remote)
            if (is_new[node - remote->nodes] && !node->fault && node->identity.hostname)
                again |= check_identity(remote, node);
    }
    return remote_count_faults(remote) == 0;
}

void remote_close(struct remote *remote) {
    if (!remote->folder)
        return;
    /* All are told first, so that they finish together. */
    int64_t deadline = base_now() + remote_agent_grace(remote);
    REMOTE_EACH (node, remote)
        for (size_t i = 0; i < COUNT_OF(node->agents); i++)
            if (node->agents[i].pid)
                channel_close_output(&node->agents[i].channel);
    REMOTE_EACH (node, remote)
        for (size_t i = 0; i < COUNT_OF(node->agents); i++)
            if (node->agents[i].pid)
                (void)remote_reap(&node->agents[i], MAX(deadline - base_now(), 0));
    while (remote->sockets.count)
        remote_hang_up(remote->sockets.items[--remote->sockets.count]);
    if (remote->prompts >= 0)
        close(remote->prompts);
    cli_folder_remove(remote->folder);
    remote->folder = NULL;
}
