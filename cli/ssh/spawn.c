/* The local process behind a command on a node. */
#include "ssh/private.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORDS_MAX = 32 };

static const char *socket_of(const struct remote *remote, const struct remote_node *node) {
    return cli_format("%s/%td", remote->folder, node - remote->nodes);
}

/* ssh's own %h would put the name of a neighbour's interface into a shell command as it is. */
static const char *proxy_target(const struct remote_node *node) {
    const char *escaped = "";
    for (const char *at = cli_quote(cli_format("[%s]", remote_without_user(node->host))); *at; at++)
        escaped = cli_format(*at == '%' ? "%s%%%c" : "%s%c", escaped, *at);
    return escaped;
}

static void ssh_words(const struct remote *remote, const struct remote_node *node,
                      const char **words) {
    /* A shared connection outlives a command that was killed by a minute at most. The last two
     * undo what a user's configuration may ask for interactive logins. */
    static const char *const usual[] = {"ssh",
                                        "-T",
                                        "-oControlMaster=auto",
                                        "-oControlPersist=60",
                                        "-oConnectTimeout=10",
                                        "-oServerAliveInterval=5",
                                        "-oServerAliveCountMax=6",
                                        "-oClearAllForwardings=yes",
                                        "-oRemoteCommand=none"};
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        *words++ = usual[i];
    *words++ = cli_format("-oControlPath=%s", socket_of(remote, node));
    if (node->port)
        *words++ = cli_format("-p%u", node->port);
    if (node->alias)
        *words++ = cli_format("-oHostKeyAlias=%s", node->alias);
    if (node->through)
        *words++ = cli_format("-oProxyCommand=ssh -S %s -W %s:%%p neighbour",
                              socket_of(remote, node->through), proxy_target(node));
    *words++ = "--";
    *words = node->host;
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

static void choose_words(const struct remote *remote, const struct remote_node *node,
                         const char *line, const char *words[WORDS_MAX]) {
    size_t count = 0;
    if (node->local || remote->rsh) {
        words[count++] = "/bin/sh";
        words[count++] = "-c";
    }
    if (remote->rsh && !node->local) {
        words[count++] = cli_format("%s \"$@\"", remote->rsh);
        words[count++] = "--rsh";
        words[count++] = node->host;
    } else if (!node->local) {
        ssh_words(remote, node, words);
    }
    while (words[count])
        count++;
    /* The user's login shell may be of any kind. */
    words[count] = cli_format("exec sh -c %s", cli_quote(line));
}

static _Noreturn void exec_words(const char **words) {
    execvp(words[0], (char **)words);
    dprintf(STDERR_FILENO, "cannot run %s: %m; install openssh-client, or give --rsh\n", words[0]);
    _Exit(127);
}

bool remote_spawn(struct remote *remote, struct remote_node *node, const char *line, bool as_root,
                  struct remote_process *process) {
    const char *words[WORDS_MAX] = {0};
    const char *sudo = NULL;
    int in;
    int out;
    int err;
    /* With -k, sudo always reads the password, which would otherwise reach the command. */
    if (as_root && !node->is_root)
        sudo = node->sudo_password ? "sudo -k -S -p '' --" : "sudo -n --";
    choose_words(remote, node, with_settings(line, sudo), words);
    pid_t pid = cli_fork_with_pipes(&in, &out, &err);
    if (pid < 0) {
        remote_fail(remote, node, "cannot start a process: %m; see `ulimit -n` and `ulimit -u`");
        return false;
    }
    if (pid == 0) {
        remote_prompt_direct(remote, node);
        exec_words(words);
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

void remote_hang_up(const struct remote *remote, const struct remote_node *node) {
    const char *path = socket_of(remote, node);
    /* Not "exit", which would cut short an agent that is still putting things back. */
    const char *words[] = {"ssh", "-S", path, "-O", "stop", "node", NULL};
    struct remote_process ssh = {.channel = {.in = -1, .out = -1}};
    if (access(path, F_OK) != 0)
        return;
    ssh.pid = cli_fork_with_pipes(&ssh.channel.out, &ssh.channel.in, &ssh.error_fd);
    if (ssh.pid == 0)
        exec_words(words);
    if (ssh.pid > 0)
        (void)remote_reap(&ssh, 2 * SECOND);
    unlink(path);
}
