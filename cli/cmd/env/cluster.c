/* --cluster: a launcher that gives every node the same flags needs the library at the same path. */
#include "cmd/env/env.h"

#include <string.h>

#define PATIENCE (60 * SECOND)
#define MARK "braid-library="

/* By a rename, so that a job that has the old file keeps it. */
static const char *line_for(const struct remote_node *node, const char *folder) {
    return cli_format(
        "set -e; from=%s; to=%s/braid; mkdir -p \"$to\"; cd \"$to\"; "
        "if ! cmp -s \"$from\" libnccl.so.2; then "
        "new=$(mktemp .new.XXXXXX); trap 'rm -f \"$new\"' EXIT; "
        "cp \"$from\" \"$new\"; chmod 644 \"$new\"; mv -fT \"$new\" libnccl.so.2; fi; "
        "ln -sfT libnccl.so.2 libnccl.so; "
        "printf '" MARK "%%s/libnccl.so.2' \"$PWD\"",
        cli_quote(node->library), folder);
}

static const char *place_on_all(struct remote *remote, const char *folder) {
    const char *path = NULL;
    REMOTE_EACH (node, remote)
        node->task = (struct remote_task){.line = line_for(node, folder)};
    remote_run_all(remote, "Placing the library", PATIENCE);
    REMOTE_EACH (node, remote) {
        const char *mark = node->task.status == 0 ? strstr(node->task.out, MARK) : NULL;
        const char *own = mark ? mark + strlen(MARK) : NULL;
        if (!own)
            remote_fail(remote, node, "cannot put the library in place: %s",
                        remote_task_complaint(&node->task));
        else if (path && strcmp(own, path) != 0)
            remote_fail(remote, node,
                        "the library is at %s, and elsewhere at %s; the nodes need "
                        "one user, with one home folder",
                        cli_printable(own), cli_printable(path));
        else
            path = own;
    }
    return remote_count_faults(remote) ? NULL : path;
}

int env_place_library(struct remote *remote, const char *folder, struct env_library *library) {
    int status = remote_choose(remote);
    if (status != CLI_OK)
        return status;
    library->path = remote_connect(remote) ? place_on_all(remote, folder) : NULL;
    remote_close(remote);
    if (!library->path)
        return CLI_FAULT;
    REMOTE_EACH (node, remote)
        if (!ARRAY_FIND(library->machines, node->machine))
            *ARRAY_ADD(library->machines) = node->machine;
    return CLI_OK;
}
