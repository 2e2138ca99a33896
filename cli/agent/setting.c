/* What `braid up` changes that is no file's text. A setting's name is its kind, a space and its
 * subject, such as "linger me". The journal keeps its first value. */
#include "agent/change.h"

#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BUILDS "/usr/local/lib/braid-builds"
#define COMMAND "/usr/local/bin/braid"
/* /usr/local/bin comes first on the PATH, and must not hide a package that is installed later. */
#define COMMAND_START                                                                              \
    "#!/bin/sh\n" WRITTEN_BY_UP "[ ! -x /usr/bin/braid ] || exec /usr/bin/braid \"$@\"\n"          \
    "exec " BUILDS "/"

enum { BUILD_MAX = 1 << 30 };

/* "sysctl DEVICE/NAME" */

static const char *sysctl_path(const char *subject) {
    return cli_format("/proc/sys/net/ipv4/conf/%s", subject);
}

static const char *get_sysctl(const char *subject) {
    const char *value = cli_file_line(sysctl_path(subject));
    return *value ? value : NULL;
}

static const char *set_sysctl(const char *subject, const char *value) {
    const char *path = sysctl_path(subject);
    return cli_file_set(path, value) ? NULL : cli_format("cannot write %s: %m", path);
}

static struct pair describe_sysctl(const char *subject, const char *value) {
    int device = (int)strcspn(subject, "/");
    return (struct pair){cli_format("set     %s=%s on", basename(subject), value),
                         cli_format("%.*s", device, subject)};
}

/* "linger USER" and "docker USER", which are "yes" or "no" */

static bool is_yes(const char *value) {
    return strcmp(value, "yes") == 0;
}

static const char *get_linger(const char *user) {
    if (!getpwnam(user) || !node_has("/run/systemd/seats"))
        return NULL; /* logind is not running */
    return node_has(cli_format("/var/lib/systemd/linger/%s", user)) ? "yes" : "no";
}

static const char *set_linger(const char *user, const char *value) {
    return node_must_run(cli_format("loginctl %s-linger -- %s",
                                    is_yes(value) ? "enable" : "disable", cli_quote(user)));
}

static struct pair describe_linger(const char *user, const char *value) {
    return (struct pair){is_yes(value) ? "let     services and shared memory outlive a logout "
                                         "(linger), for"
                                       : "end     lingering for",
                         user};
}

static const char *get_docker(const char *user) {
    const struct passwd *account = getpwnam(user);
    const struct group *group = getgrnam("docker");
    if (!account || !account->pw_uid || !group || account->pw_gid == group->gr_gid)
        return NULL;
    for (char **member = group->gr_mem; *member; member++)
        if (strcmp(*member, user) == 0)
            return "yes";
    return "no";
}

static const char *set_docker(const char *user, const char *value) {
    return node_must_run(
        cli_format("gpasswd --%s %s docker", is_yes(value) ? "add" : "delete", cli_quote(user)));
}

static struct pair describe_docker(const char *user, const char *value) {
    return (struct pair){is_yes(value) ? "add     to the group docker, which is as good as root:"
                                       : "remove  from the group docker:",
                         user};
}

/* "builds braid", which is "yes" or "no": the folder of the builds that the command has run */

/* The owner may have made a command of their own from a link to a build, or from our script. */
static bool owner_uses_builds(void) {
    char real[PATH_MAX];
    if (node_setting_get("path braid") || !realpath(NODE_PATH(COMMAND), real))
        return false;
    const char *text = cli_file_read(real, NODE_FILE_MAX, NULL);
    return strstr(real, BUILDS "/") ||
           (text && cli_starts_with(text, "#!") && strstr(text, BUILDS));
}

static const char *get_builds(const char *subject) {
    (void)subject;
    if (owner_uses_builds())
        return NULL;
    return node_has(BUILDS) ? "yes" : "no";
}

static const char *set_builds(const char *subject, const char *value) {
    const char *path = NODE_PATH(BUILDS);
    (void)subject;
    if (is_yes(value))
        return cli_folder_make(path, 0755) ? NULL : cli_format("cannot make %s: %m", path);
    cli_folder_remove(path);
    return node_has(BUILDS) ? cli_format("cannot remove %s", path) : NULL;
}

static struct pair describe_builds(const char *subject, const char *value) {
    (void)subject;
    return (struct pair){is_yes(value) ? "make    the folder" : "remove  the folder", BUILDS};
}

/* "path braid", which is the build that the command runs, or "" */

static const char *get_command(const char *subject) {
    struct file_state *state;
    size_t size;
    (void)subject;
    if (node_file_read(NODE_PATH(COMMAND), &state) && !state)
        return "";
    const char *text = state ? base64_decode(state->bytes, &size) : NULL;
    if (!text || !cli_starts_with(text, COMMAND_START))
        return NULL; /* the owner has installed one there */
    text += strlen(COMMAND_START);
    return cli_format("%.*s", (int)strcspn(text, "/"), text);
}

static const char *copy_file(const char *from, const char *to, mode_t mode) {
    size_t size;
    const char *bytes = cli_file_read(from, BUILD_MAX, &size);
    return bytes && cli_file_write(to, bytes, size, mode)
               ? NULL
               : cli_format("cannot copy %s to %s: %m", from, to);
}

/* An earlier build stays, for the jobs that run it and for a change that is undone. */
static const char *set_command(const char *subject, const char *build) {
    const char *path = NODE_PATH(COMMAND);
    (void)subject;
    if (!*build)
        return unlink(path) == 0 ? NULL : cli_format("cannot remove %s: %m", path);
    if (strcmp(build, remote_own_build()) == 0) {
        NODE_TRY(copy_file(remote_own_command(), NODE_PATH(BUILDS "/%s/braid", build), 0755));
        if (remote_own_library())
            NODE_TRY(
                copy_file(remote_own_library(), NODE_PATH(BUILDS "/%s/libnccl.so.2", build), 0644));
    }
    const char *text = cli_format(COMMAND_START "%s/braid \"$@\"\n", build);
    return cli_file_write(path, text, strlen(text), 0755) ? NULL
                                                          : cli_format("cannot write %s: %m", path);
}

static struct pair describe_command(const char *subject, const char *build) {
    (void)subject;
    return *build
               ? (struct pair){"install " COMMAND ", which runs", cli_format(BUILDS "/%s", build)}
               : (struct pair){"remove  the command", COMMAND};
}

static const struct kind {
    const char *prefix;
    const char *(*get)(const char *subject);
    const char *(*set)(const char *subject, const char *value);
    struct pair (*describe)(const char *subject, const char *value);
} kinds[] = {{"sysctl ", get_sysctl, set_sysctl, describe_sysctl},
             {"linger ", get_linger, set_linger, describe_linger},
             {"docker ", get_docker, set_docker, describe_docker},
             {"builds ", get_builds, set_builds, describe_builds},
             {"path ", get_command, set_command, describe_command}};

static const struct kind *kind_of(const char *name) {
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (cli_starts_with(name, kinds[i].prefix))
            return &kinds[i];
    return NULL;
}

static const char *subject_of(const char *name) {
    return strchr(name, ' ') + 1;
}

const char *node_setting_get(const char *name) {
    return kind_of(name) ? kind_of(name)->get(subject_of(name)) : NULL;
}

bool node_setting_differs(struct pair setting) {
    const char *now = node_setting_get(setting.name);
    return now && strcmp(now, setting.value) != 0;
}

const char *node_setting_set(struct pair setting) {
    return node_setting_differs(setting)
               ? kind_of(setting.name)->set(subject_of(setting.name), setting.value)
               : NULL;
}

void node_setting_describe(struct pair setting, struct pairs *actions) {
    if (!node_setting_differs(setting))
        return;
    struct pair words = kind_of(setting.name)->describe(subject_of(setting.name), setting.value);
    struct pair *action = ARRAY_PUT(*actions, words.name);
    action->value = cli_join(action->value, " ", words.value);
}

void node_settings_describe(const struct device_state *state, struct pairs *actions) {
    ARRAY_EACH (setting, state->settings)
        node_setting_describe(
            (struct pair){cli_format("sysctl %s/%s", state->name, setting->name), setting->value},
            actions);
}
