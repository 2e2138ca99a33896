/* The local process behind a command on a node. */
#include "ssh/private.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* ssh's own %h would put the name of a neighbour's interface into a shell command as it is. */
static const char *proxy_target(const struct remote_node *node) {
    const char *escaped = "";
    for (const char *at = cli_quote(cli_format("[%s]", remote_without_user(node->host))); *at; at++)
        escaped = cli_format(*at == '%' ? "%s%%%c" : "%s%c", escaped, *at);
    return escaped;
}

static void add_ssh(const struct remote *remote, const struct remote_node *node,
                    struct texts *words) {
    /* A shared connection outlives a command that was killed by a minute at most. */
    TEXTS_ADD(words, "ssh", "-T", "-oControlMaster=auto", "-oControlPersist=60",
              "-oConnectTimeout=10", "-oServerAliveInterval=5", "-oServerAliveCountMax=6");
    /* These undo what a user's configuration may ask for interactive logins. */
    TEXTS_ADD(words, "-oClearAllForwardings=yes", "-oRemoteCommand=none");
    TEXTS_ADD(words, cli_format("-oControlPath=%s", remote_socket(remote, node)));
    if (node->port)
        TEXTS_ADD(words, cli_format("-p%u", node->port));
    if (node->alias)
        TEXTS_ADD(words, cli_format("-oHostKeyAlias=%s", node->alias));
    if (node->through)
        TEXTS_ADD(words, cli_format("-oProxyCommand=ssh -S %s -W %s:%%p neighbour",
                                    remote_socket(remote, node->through), proxy_target(node)));
    TEXTS_ADD(words, "--", node->host);
}

/* A node's own value wins over this command's, and either must get past sudo. */
static const char *with_settings(const char *line, const char *sudo) {
    static const enum setting settings[] = {SETTING_STATE_DIR, SETTING_ROOT};
    const char *before = "";
    const char *passed = "";
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        const char *name = setting_name(settings[i]);
        if (setting_text(settings[i]))
            before = cli_format("%s[ -n \"$%s\" ] || export %s=%s; ", before, name, name,
                                cli_quote(setting_text(settings[i])));
        passed = cli_format("%s %s=\"$%s\"", passed, name, name);
    }
    return sudo ? cli_format("%sLC_ALL=C exec %s env%s sh -c %s", before, sudo, passed,
                             cli_quote(line))
                : cli_format("%s%s", before, line);
}

static char **choose_words(const struct remote *remote, const struct remote_node *node,
                           const char *line) {
    struct texts words = {0};
    if (node->local)
        TEXTS_ADD(&words, "/bin/sh", "-c");
    else if (remote->rsh)
        TEXTS_ADD(&words, "/bin/sh", "-c", cli_format("%s \"$@\"", remote->rsh), "--rsh",
                  node->host);
    else
        add_ssh(remote, node, &words);
    /* The user's login shell may be of any kind. */
    TEXTS_ADD(&words, cli_format("exec sh -c %s", cli_quote(line)), NULL);
    return (char **)words.items;
}

bool remote_spawn(struct remote *remote, struct remote_node *node, const char *line, bool as_root,
                  struct remote_process *process) {
    const char *sudo = NULL;
    int in;
    int out;
    int err;
    /* With -k, sudo always reads the password, which would otherwise reach the command. */
    if (as_root && !node->is_root)
        sudo = node->sudo_password ? "sudo -k -S -p '' --" : "sudo -n --";
    char **words = choose_words(remote, node, with_settings(line, sudo));
    pid_t pid = cli_fork_with_pipes(&in, &out, &err);
    if (pid < 0) {
        remote_fail(remote, node, "cannot start a process: %m; see `ulimit -n` and `ulimit -u`");
        return false;
    }
    if (pid == 0) {
        remote_prompt_direct(remote, node);
        execvp(words[0], words);
        dprintf(STDERR_FILENO, "cannot run %s: %m; install openssh-client, or give --rsh\n",
                words[0]);
        _Exit(127);
    }
    *process = (struct remote_process){.pid = pid, .error_fd = err, .status = -1};
    channel_open(&process->channel, out, in);
    if (sudo && node->sudo_password)
        dprintf(in, "%s\n", node->sudo_password);
    return true;
}

static void release(struct remote_process *process) {
    channel_close(&process->channel);
    if (process->error_fd >= 0)
        close(process->error_fd);
    queue_free(&process->errors);
    process->pid = 0;
}

int remote_reap(struct remote_process *process, int64_t patience) {
    int status = 0;
    int64_t deadline = base_now() + patience;
    channel_close_output(&process->channel);
    while (waitpid(process->pid, &status, WNOHANG) == 0) {
        if (base_now() > deadline)
            kill(-process->pid, base_now() > deadline + SECOND ? SIGKILL : SIGTERM);
        base_sleep(MILLISECOND);
    }
    release(process);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void remote_abandon(struct remote_process *process) {
    if (process->status < 0)
        kill(-process->pid, SIGTERM);
    release(process);
}
