/* This node's files and programs. */
#include "agent/node.h"

#include <sodium.h>
#include <unistd.h>

#include "base/cause.h"

const char *node_under_root(const char *path) {
    const char *root = setting_text(SETTING_ROOT);
    const char *moved = cli_format("%s%s", root ? root : "", path);
    bool kernels = cli_starts_with(path, "/sys/") || cli_starts_with(path, "/proc/") ||
                   cli_starts_with(path, "/dev/");
    return root && kernels && access(moved, F_OK) != 0 ? cli_format("%s", path) : moved;
}

struct fabric_sysfs node_sysfs(void) {
    const char *root = setting_text(SETTING_ROOT);
    return (struct fabric_sysfs){fabric_own_sysfs.root, root ? cli_format("%s/sys", root) : NULL};
}

bool node_has(const char *path) {
    return access(node_under_root(path), F_OK) == 0;
}

struct remote_task node_run(const char *line, int64_t patience) {
    return remote_run_here(cli_format("export LC_ALL=C PATH=\"$PATH:/usr/sbin:/sbin\"; %s", line),
                           patience);
}

const char *node_must_run(const char *line) {
    struct remote_task task = node_run(line, 180 * SECOND);
    return task.status ? cli_format("`%s` failed: %s", line, remote_task_complaint(&task)) : NULL;
}

const char *node_digest(const void *bytes, size_t size) {
    uint8_t digest[crypto_generichash_BYTES_MIN];
    crypto_generichash(digest, sizeof digest, bytes, size, NULL, 0);
    return cli_hex(digest, sizeof digest);
}

const char *node_cause(result outcome) {
    struct base_cause cause;
    return base_catch(outcome, &cause) == OK ? NULL : cli_format("%s", cause.text);
}
