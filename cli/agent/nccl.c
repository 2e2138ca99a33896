/* Where NVIDIA's NCCL is installed on this node. */
#include "agent/node.h"

#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NAME "libnccl.so.2"
#define IN_WHEEL "-packages/nvidia/nccl/lib/" NAME

/* Braid has the same file name. NCCL is far too large to be read here, and need not be. */
static bool is_braid(const char *path) {
    static const char mark[] = "braidGetVersion";
    size_t size;
    const char *bytes = cli_file_read(path, 32 << 20, &size);
    return bytes && memmem(bytes, size, mark, strlen(mark));
}

static const char *first_match(const char *pattern) {
    const char *path = NULL;
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0)
        return NULL;
    for (size_t i = 0; i < found.gl_pathc && !path; i++)
        if (access(found.gl_pathv[i], R_OK) == 0 && !is_braid(found.gl_pathv[i]))
            path = cli_keep(realpath(found.gl_pathv[i], NULL));
    globfree(&found);
    return path;
}

static const char *search(void) {
    const char *places[] = {
        cli_format("%s/nccl/build/lib/" NAME, node_home()), /* as NVIDIA's guide builds it */
        node_path("/usr/lib/*-linux-gnu/" NAME),
        node_path("/usr/local/lib/" NAME),
        node_path("/usr/local/cuda/lib64/" NAME),
        cli_format("%s/.local/lib/python3*/site" IN_WHEEL, node_home()),
        node_path("/usr/local/lib/python3*/*" IN_WHEEL)};
    const char *path = NULL;
    char *rest = cli_format("%s", getenv("LD_LIBRARY_PATH") ? getenv("LD_LIBRARY_PATH") : "");
    for (const char *folder; !path && (folder = strsep(&rest, ":"));)
        path = *folder ? first_match(cli_format("%s/" NAME, folder)) : NULL;
    for (size_t i = 0; !path && i < COUNT_OF(places); i++)
        path = first_match(places[i]);
    rest =
        path ? NULL
             : cli_format(
                   "%s", node_run("ldconfig -p | sed -n 's/.*" NAME " .*=> //p'", 10 * SECOND).out);
    for (const char *line; !path && (line = strsep(&rest, "\n"));)
        path = first_match(line);
    return path;
}

const char *node_find_nccl(const struct nothing *request, struct nccl_location *reply) {
    (void)request;
    reply->path = search();
    return NULL;
}
