/* Files and devices as they were, and the way back there. */
#include "agent/node.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define BLOCK_START "# Added by `braid up`, from here\n"
#define BLOCK_END "# to here. `braid down` removes it.\n"

json_t *node_file_state(const char *path) {
    struct stat status;
    char target[PATH_MAX] = "";
    size_t size;
    if (lstat(path, &status) != 0)
        return errno == ENOENT ? json_null() : NULL;
    if (readlink(path, target, sizeof target - 1) > 0)
        return cli_json_keep(json_pack("{ss}", "link", base64_encode(target, strlen(target))));
    const char *bytes = cli_file_read(path, NODE_FILE_MAX, &size);
    if (!bytes)
        return NULL;
    return cli_json_keep(json_pack("{ss si sI sI}", "bytes", base64_encode(bytes, size), "mode",
                                   status.st_mode & 07777, "user", (json_int_t)status.st_uid,
                                   "group", (json_int_t)status.st_gid));
}

const char *node_file_digest(const json_t *state) {
    const char *text = cli_text_at(state, json_object_get(state, "link") ? "link" : "bytes");
    if (!state)
        return "unreadable";
    return json_is_null(state) ? "" : node_digest(text, strlen(text));
}

static const char *restore_file(const char *path, const json_t *state) {
    size_t size;
    bool is_link = json_object_get(state, "link");
    const char *bytes = base64_decode(cli_text_at(state, is_link ? "link" : "bytes"), &size);
    if (!bytes)
        return cli_format("the journal's copy of %s is damaged", path);
    if (json_equal(state, node_file_state(path)))
        return NULL;
    bool done = json_is_null(state) || is_link
                    ? (unlink(path) == 0 || errno == ENOENT) && (!is_link || !symlink(bytes, path))
                    : cli_file_write(path, bytes, size, (mode_t)cli_number_at(state, "mode")) &&
                          (chown(path, (uid_t)cli_number_at(state, "user"),
                                 (gid_t)cli_number_at(state, "group")) == 0 ||
                           geteuid() != 0);
    return done ? NULL : cli_format("cannot restore %s: %m", path);
}

/* It does all that it can, and returns the first thing that went wrong. */
const char *node_state_restore(const json_t *state) {
    json_t *devices = json_object_get(state, "devices");
    json_t *files = json_object_get(state, "files");
    const json_t *folders = json_object_get(state, "folders");
    const char *manager = cli_text_at(state, "manager");
    const char *first = NULL;
    const char *key;
    json_t *value;
    json_object_foreach (files, key, value) {
        const char *why = restore_file(key, value);
        first = first ? first : why;
    }
    for (size_t i = json_array_size(folders); i-- > 0;)
        if (json_is_string(json_array_get(folders, i)))
            (void)rmdir(json_string_value(json_array_get(folders, i)));
    if (*manager) {
        bool running = node_manager_is_running(manager);
        const char *why = node_manager_reload(manager, running, devices, false);
        first = first ? first : why;
        /* A manager leaves alone a device that someone else has given an address. */
        (void)node_manager_await(devices, why || !running ? 0 : 10 * SECOND);
    }
    json_object_foreach (devices, key, value) {
        const char *why = node_device_set(key, value, true);
        first = first ? first : why;
    }
    return first;
}

const char *node_block_replace(const char *text, const char *block) {
    const char *start = strstr(text, BLOCK_START);
    const char *end = start ? strstr(start, BLOCK_END) : NULL;
    const char *ours = *block ? cli_format(BLOCK_START "%s" BLOCK_END, block) : "";
    if (end)
        return cli_format("%.*s%s%s", (int)(start - text), text, ours, end + strlen(BLOCK_END));
    return cli_format("%s%s%s", text, *text && *ours && !cli_ends_with(text, "\n") ? "\n" : "",
                      ours);
}
