/* The local process behind a command on a node. */
#include "ssh/private.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROOT_MARK "braid-is-root."

/* ssh gives '%' a meaning in these options, and a link-local address has one. */
static const char *escape_tokens(const char *text) {
    return texts_join(texts_split_at(text, "%"), "%%");
}

static void add_route(const struct remote_way *way, const char *host, struct texts *words) {
    const char *target = way->address ? way->address : remote_without_user(host);
    if (way->address)
        TEXTS_ADD(words, cli_format("-oHostName=%s", escape_tokens(way->address)));
    /* ssh's own %h would put the name of a neighbour's interface into a shell command as it is. The
     * inner ProxyCommand keeps ssh from dialling "neighbour" if that connection has ended. */
    if (way->through)
        TEXTS_ADD(words,
                  cli_format("-oProxyCommand=ssh -oProxyCommand=false -S %s -W %s:%%p neighbour",
                             way->through, escape_tokens(cli_quote(cli_format("[%s]", target)))));
    else if (way->direct)
        TEXTS_ADD(words, "-oProxyCommand=none");
}

static void add_trust(const struct remote_way *way, struct texts *words) {
    if (way->alias)
        TEXTS_ADD(words, cli_format("-oHostKeyAlias=%s", way->alias));
    if (way->trust == REMOTE_TRUST_USUAL)
        return;
    TEXTS_ADD(words, "-oNoHostAuthenticationForLocalhost=no",
              way->trust == REMOTE_TRUST_ASK ? "-oStrictHostKeyChecking=ask"
                                             : "-oStrictHostKeyChecking=yes");
    if (way->keys)
        TEXTS_ADD(words, cli_format("-oUserKnownHostsFile=%s", way->keys),
                  "-oGlobalKnownHostsFile=/dev/null", "-oCheckHostIP=no", "-oUpdateHostKeys=no");
}

void remote_give_socket(struct remote *remote, struct remote_way *way) {
    if (!way->socket)
        way->socket = *ARRAY_ADD(remote->sockets) =
            cli_format("%s/%u", remote->folder, remote->files_made++);
}

/* The destination is always the host's name, so that the user's configuration for it holds. */
static void add_ssh(struct remote *remote, const char *host, uint16_t port, struct remote_way *way,
                    struct texts *words) {
    remote_give_socket(remote, way);
    /* A shared connection outlives a command that was killed by a minute at most. */
    TEXTS_ADD(words, "-T", "-oControlMaster=auto", "-oControlPersist=60", "-oConnectTimeout=10",
              cli_format("-oControlPath=%s", way->socket));
    if (remote->patient)
        TEXTS_ADD(words, "-oServerAliveInterval=0", "-oTCPKeepAlive=no");
    else
        TEXTS_ADD(words, "-oServerAliveInterval=5", "-oServerAliveCountMax=6");
    /* These undo what a user's configuration may ask for interactive logins. */
    TEXTS_ADD(words, "-oClearAllForwardings=yes", "-oRemoteCommand=none");
    if (way->port || port)
        TEXTS_ADD(words, cli_format("-p%u", way->port ? way->port : port));
    /* `up` can give its key to no such name in ~/.ssh/config. */
    if (way->address && cluster_is_loopback(remote_without_user(host)))
        TEXTS_ADD(words, "-oIdentityFile=~/.ssh/braid_ed25519");
    add_route(way, host, words);
    add_trust(way, words);
    TEXTS_ADD(words, "--", host);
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

static char **choose_words(struct remote *remote, struct remote_node *node, const char *line) {
    struct texts words = {0};
    if (node->local)
        TEXTS_ADD(&words, "/bin/sh", "-c");
    else if (remote->rsh)
        TEXTS_ADD(&words, "/bin/sh", "-c", cli_format("%s \"$@\"", remote->rsh), "--rsh",
                  node->host);
    else
        TEXTS_ADD(&words, "ssh");
    if (!node->local && !remote->rsh)
        add_ssh(remote, node->host, node->port, &node->way, &words);
    /* The user's login shell may be of any kind. */
    TEXTS_ADD(&words, cli_format("exec sh -c %s", cli_quote(line)), NULL);
    return (char **)words.items;
}

/* `node` is the one for which ssh may ask questions, or NULL. */
static bool start(const struct remote *remote, const struct remote_node *node, char **words,
                  struct remote_process *process) {
    int in;
    int out;
    int err;
    pid_t pid = cli_fork_with_pipes(&in, &out, &err);
    if (pid < 0)
        return false;
    if (pid == 0) {
        if (node)
            remote_prompt_direct(remote, node);
        execvp(words[0], words);
        dprintf(STDERR_FILENO, "cannot run %s: %m; install openssh-client, or give --rsh\n",
                words[0]);
        _Exit(127);
    }
    *process = (struct remote_process){.pid = pid, .error_fd = err, .status = -1};
    channel_open(&process->channel, out, in);
    return true;
}

bool remote_spawn(struct remote *remote, struct remote_node *node, const char *line, bool as_root,
                  struct remote_process *process) {
    const char *sudo = NULL;
    /* With -k, sudo always reads the password, which would otherwise reach the command. */
    if (as_root && !node->is_root)
        sudo = node->sudo_password ? "sudo -k -S -p '' --" : "sudo -n --";
    /* sudo-rs reads past the password, so the input waits until the command has started. */
    bool sends_password = sudo && node->sudo_password;
    if (sends_password)
        line = cli_format("printf " ROOT_MARK "; %s", line);
    if (!start(remote, node, choose_words(remote, node, with_settings(line, sudo)), process)) {
        remote_fail(remote, node, "cannot start a process: %m; see `ulimit -n` and `ulimit -u`");
        return false;
    }
    if (sends_password) {
        dprintf(process->channel.out, "%s\n", node->sudo_password);
        process->channel.awaited = ROOT_MARK;
    }
    return true;
}

bool remote_attempt(struct remote *remote, const char *host, uint16_t port, struct remote_way *way,
                    struct remote_process *process) {
    struct texts words = {0};
    /* The reason for a refusal is read from what ssh says, which a user's LogLevel could hide. */
    TEXTS_ADD(&words, "ssh", "-n", "-oBatchMode=yes", "-oLogLevel=INFO");
    add_ssh(remote, host, port, way, &words);
    TEXTS_ADD(&words, "exit 0", NULL);
    return start(remote, NULL, (char **)words.items, process);
}

void remote_hang_up(const char *socket) {
    if (!socket || access(socket, F_OK) != 0)
        return;
    /* Not "exit", which would cut short an agent that is still putting things back. */
    (void)remote_run_here(cli_format("exec ssh -S %s -O stop node", socket), 2 * SECOND);
    unlink(socket);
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
