/* Becoming root on the nodes, and ceasing to be root here. */
#include "ssh/private.h"

#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define PATIENCE (45 * SECOND)
enum { SUDO_TRIES = 3 };

/* Root is meant if it has a cluster of its own, or if every host names its user. */
static bool is_root_meant(const struct remote *remote) {
    bool users_named = remote->count;
    for (uint32_t i = 0; i < remote->count; i++)
        users_named &= remote->nodes[i].local || strchr(remote->nodes[i].host, '@');
    return users_named || access(cluster_file_path(), F_OK) == 0;
}

static bool has_own_home(const struct passwd *user) {
    return strcmp(cli_getenv("HOME"), user->pw_dir) == 0;
}

bool remote_leave_sudo(const struct remote *remote) {
    const struct passwd *user = getuid() == 0 ? getpwnam(cli_getenv("SUDO_USER")) : NULL;
    /* `sudo -E` keeps HOME, and then the cluster file is the user's. */
    if (!user || user->pw_uid == 0 || remote->rsh || (is_root_meant(remote) && !has_own_home(user)))
        return true;
    const char *name = cli_format("%s", user->pw_name);
    uid_t uid = user->pw_uid;
    gid_t gid = user->pw_gid;
    setenv("HOME", user->pw_dir, 1);
    setenv("USER", name, 1);
    setenv("LOGNAME", name, 1);
    setenv("XDG_RUNTIME_DIR", cli_format("/run/user/%u", uid), 0);
    if (initgroups(name, gid) != 0 || setgid(gid) != 0 || setuid(uid) != 0)
        return CLI_FAIL(false, "cannot become %s again: %m; run this without sudo", name);
    (void)prctl(PR_SET_DUMPABLE, 1); /* or the files of /proc/self stay root's */
    cli_say("going on as %s: braid needs no sudo before it, and asks when it needs root", name);
    return true;
}

/* sudo says "a password is required", and sudo-rs "interactive authentication is required". After
 * a wrong one they say "incorrect password attempt" and "Authentication failed". */
static bool wants_password(const struct remote_node *node) {
    return strcasestr(node->task.err, "password") || strcasestr(node->task.err, "authentication");
}

/* Returns the first node that still lacks root. */
static struct remote_node *try_sudo(struct remote *remote, const char *password, const char **why) {
    const char *line = password ? "true" : "LC_ALL=C sudo -k -n true";
    struct remote_node *lacking = NULL;
    REMOTE_EACH (node, remote) {
        node->task =
            (struct remote_task){node->fault || node->may_sudo ? NULL : line, .as_root = password};
        if (node->task.line)
            node->sudo_password = password;
    }
    remote_run_all(remote, "Trying sudo", PATIENCE);
    REMOTE_EACH (node, remote) {
        node->may_sudo |= node->task.line && node->task.status == 0;
        if (node->task.line && !node->may_sudo && !lacking) {
            lacking = node;
            *why = remote_task_complaint(&node->task);
        }
    }
    return lacking;
}

/* `remark` goes before the question, and NULL asks none. */
static struct remote_node *ask_for_sudo(struct remote *remote, const char *remark,
                                        const char **why) {
    struct remote_node *node = try_sudo(remote, NULL, why);
    const char *known = remote->password;
    REMOTE_EACH (other, remote)
        known = other->may_sudo && other->sudo_password ? other->sudo_password : known;
    if (node && remark && known && wants_password(node))
        node = try_sudo(remote, known, why);
    if (remote->unattended)
        return node;
    for (int tries = 0; node && remark && wants_password(node) && tries < SUDO_TRIES; tries++) {
        const struct remote_node *asked = node;
        const char *password =
            cli_ask(cli_format("%s[sudo] password for %s on %s%s: ", remark, node->user, node->name,
                               remote->count > 1 ? " (it is tried on the other nodes too)" : ""),
                    true);
        if (!password || !*password)
            break;
        node = try_sudo(remote, password, why);
        tries = node == asked ? tries : -1;
    }
    return node;
}

bool remote_gain_root(struct remote *remote, bool ask) {
    const char *why = "";
    const struct remote_node *node = ask_for_sudo(remote, ask ? "" : NULL, &why);
    REMOTE_EACH (other, remote)
        if (ask && !other->may_sudo)
            remote_fail(remote, other, "%s cannot use sudo there%s%s", other->user,
                        other == node ? ": " : "", other == node ? why : "");
    return !node;
}

void remote_offer_root(struct remote *remote, const char *purpose) {
    const char *why = "";
    const char *remark = cli_format("Root is needed %s; Enter goes on without it.\n", purpose);
    /* Once it has been declined, it is not asked for again. */
    remote->root_declined |=
        ask_for_sudo(remote, remote->root_declined ? NULL : remark, &why) != NULL;
}
