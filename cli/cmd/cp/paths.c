/* Paths, as both ends of a copy handle them. */
#include "cmd/cp/cp.h"

#include <pwd.h>
#include <unistd.h>

const char *cp_path_join(const char *folder, const char *name) {
    bool slash = *folder && *name && !cli_ends_with(folder, "/");
    return cli_format("%s%s%s", folder, slash ? "/" : "", name);
}

const char *cp_path_folder(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? cli_format("%.*s", MAX((int)(slash - path), 1), path) : "";
}

const char *cp_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *cp_path_below(const char *path, const char *folder) {
    if (!cli_starts_with(path, folder))
        return NULL;
    const char *rest = path + strlen(folder);
    if (!*rest || cli_ends_with(folder, "/"))
        return rest;
    return *rest == '/' ? rest + 1 : NULL;
}

bool cp_path_is_at_home(const char *path) {
    return cp_path_below(path, "~") != NULL;
}

const char *cp_path_expand(const char *path) {
    if (!cp_path_is_at_home(path))
        return path;
    if (*cli_getenv("HOME") != '/')
        cp_fail("HOME is not set, so %s leads nowhere", path);
    return cli_format("%s%s", cli_getenv("HOME"), path + 1);
}

static const char *name_of_user(uid_t id) {
    struct passwd user;
    struct passwd *found = NULL;
    char room[4096];
    (void)getpwuid_r(id, &user, room, sizeof room, &found);
    return found ? cli_format("%s", found->pw_name) : cli_format("%u", id);
}

/* The path, or else the nearest folder above it that can be seen, with no link in it. */
static const char *find_nearest(const char *path) {
    char real[PATH_MAX];
    while (*path && strcmp(path, "/") != 0 && !realpath(path, real))
        path = cp_path_folder(path);
    return *path && strcmp(path, "/") != 0 ? cli_format("%s", real) : "/";
}

/* A container leaves root's files all over a cache, and in a home one command may take them all
 * back. Elsewhere the root may be a folder such as /opt, of which no more is taken than is needed.
 */
static const char *cure_by_owning(const char *real, const char *root) {
    const char *user = cli_quote(name_of_user(geteuid()));
    const char *real_root = find_nearest(root);
    const char *in_home = cp_path_below(real_root, find_nearest(cli_getenv("HOME")));
    bool is_at_home = in_home && *in_home && *cli_getenv("HOME");
    bool is_root = strcmp(real, real_root) == 0;
    if (is_at_home && cp_path_below(real, real_root))
        return cli_format("Run there: sudo chown -R %s: %s", user, cli_quote(real_root));
    if (is_root && access(root, F_OK) != 0 && errno == ENOENT)
        return cli_format("Run there: sudo install -d -o %s %s", user, cli_quote(root));
    return cli_format("If it is meant to be yours, run there: sudo chown %s%s: %s",
                      is_root ? "" : "-R ", user, cli_quote(real));
}

struct cp_left cp_path_denied(const char *path, const char *root) {
    struct stat status = {0};
    const char *real = find_nearest(path);
    (void)stat(real, &status);
    if (status.st_uid == geteuid())
        return (struct cp_left){real,
                                cli_format("is closed by its mode, %03o", status.st_mode & 0777),
                                cli_format("Run there: chmod u+%s %s",
                                           S_ISDIR(status.st_mode) ? "rwx" : "r", cli_quote(real))};
    return (struct cp_left){real, cli_format("belongs to %s", name_of_user(status.st_uid)),
                            cure_by_owning(real, root)};
}
