/* Taking up a node that was off when the command started. To look for one takes many seconds, and
 * memory and files that last as long as the command, so a process apart does that. */
#include "ssh/private.h"

#include <stdlib.h>
#include <unistd.h>

bool remote_is_away(const struct remote_node *node) {
    return node->fault && !node->logged_in && !node->refused;
}

static struct remote_node as_first_listed(const struct remote_node *node) {
    return (struct remote_node){.host = node->host,
                                .name = node->name,
                                .slots = node->slots,
                                .port = node->port,
                                .recalled = node->recalled,
                                .known = node->recalled ? node->known : NULL};
}

/* It shares no connection with the command, and has no terminal. */
static _Noreturn void look_for(struct remote *remote, const struct remote_node *node) {
    closefrom(STDERR_FILENO + 1);
    remote->nodes[0] = as_first_listed(node);
    remote->count = 1;
    remote->folder = NULL;
    remote->sockets = (struct texts){0};
    (void)remote_connect(remote);
    if (!remote_is_away(remote->nodes))
        dprintf(STDOUT_FILENO, "back\n");
    remote_close(remote);
    _Exit(CLI_OK);
}

bool remote_scout(struct remote *remote, const struct remote_node *node,
                  struct remote_process *scout) {
    int in;
    int out;
    int err;
    pid_t pid = cli_fork_with_pipes(&in, &out, &err);
    if (pid < 0)
        return false;
    if (pid == 0)
        look_for(remote, node);
    *scout = (struct remote_process){.pid = pid, .error_fd = err, .status = -1};
    channel_open(&scout->channel, out, in);
    return true;
}

void remote_rejoin(struct remote *remote, struct remote_node *node, bool as_root) {
    remote->unattended = true;
    remote_log_out(remote, node);
    *node = as_first_listed(node);
    (void)remote_connect(remote);
    if (as_root)
        (void)remote_gain_root(remote, true);
}
