/* A file as it was, and putting it back. */
#include "agent/change.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool node_file_read(const char *path, struct file_state **state) {
    struct stat status;
    const char *target = cli_link_target(path);
    size_t size;
    *state = NULL;
    if (lstat(path, &status) != 0)
        return errno == ENOENT;
    *state = cli_new(1, sizeof **state);
    if (*target) {
        (*state)->link = base64_encode(target, strlen(target));
        return true;
    }
    const char *bytes = cli_file_read(path, NODE_FILE_MAX, &size);
    if (!bytes)
        return false;
    **state = (struct file_state){.bytes = base64_encode(bytes, size),
                                  .mode = status.st_mode & 07777,
                                  .user = status.st_uid,
                                  .group = status.st_gid};
    return true;
}

bool node_file_matches(const char *path, const struct file_state *state) {
    struct file_state *now;
    return node_file_read(path, &now) &&
           schema_equal(SCHEMA_POINTER(&file_state_schema), &now, &state);
}

/* NULL in a damaged journal. */
static const char *content_of(const struct file_state *state) {
    return state->link ? state->link : state->bytes;
}

const char *node_file_digest(const struct file_state *state) {
    if (!state)
        return "";
    const char *content = content_of(state);
    return content ? node_digest(content, strlen(content)) : "damaged";
}

const char *node_path_digest(const char *path) {
    struct file_state *state;
    return node_file_read(path, &state) ? node_file_digest(state) : "unreadable";
}

const char *node_file_restore(const char *path, const struct file_state *state) {
    size_t size = 0;
    bool done;
    const char *bytes = state ? base64_decode(content_of(state), &size) : NULL;
    if (state && !bytes)
        return cli_format("the journal's copy of %s is damaged", path);
    if (node_file_matches(path, state))
        return NULL;
    if (!state || state->link) {
        done = unlink(path) == 0 || errno == ENOENT;
        if (done && state)
            done = symlink(bytes, path) == 0;
    } else {
        done = cli_file_write(path, bytes, size, (mode_t)state->mode);
        if (done && chown(path, (uid_t)state->user, (gid_t)state->group) != 0)
            done = geteuid() != 0; /* only root can give a file away */
    }
    return done ? NULL : cli_format("cannot restore %s: %m", path);
}

struct pairs node_edits_describe(struct pairs edits) {
    struct pairs files = {0};
    ARRAY_EACH (edit, edits) {
        const char *now = cli_file_read(edit->name, NODE_FILE_MAX, NULL);
        if (!edit->value && now)
            ARRAY_PUT(files, edit->name)->value = "remove";
        else if (edit->value && (!now || strcmp(now, edit->value) != 0))
            ARRAY_PUT(files, edit->name)->value = now ? "edit" : "write";
    }
    return files;
}
