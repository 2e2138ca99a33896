/* Where NVIDIA's NCCL is installed on this node. */
#include "agent/node.h"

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

static const char *first_match(struct texts patterns) {
    ARRAY_EACH (pattern, patterns)
        ARRAY_EACH (path, texts_glob(*pattern))
            if (access(*path, R_OK) == 0 && !is_braid(*path))
                return cli_keep(realpath(*path, NULL));
    return NULL;
}

const char *node_find_nccl(const struct nothing *request, struct nccl_location *reply) {
    static const char listed[] = "ldconfig -p | sed -n 's/.*" NAME " .*=> //p'";
    const char *home = cli_getenv("HOME");
    struct texts places = {0};
    (void)request;
    ARRAY_EACH (folder, texts_split_at(getenv("LD_LIBRARY_PATH"), ":"))
        if (**folder)
            *ARRAY_ADD(places) = cli_format("%s/" NAME, *folder);
    TEXTS_ADD(&places, cli_format("%s/nccl/build/lib/" NAME, home), /* as NVIDIA's guide has it */
              NODE_PATH("/usr/lib/*-linux-gnu/" NAME), NODE_PATH("/usr/local/lib/" NAME),
              NODE_PATH("/usr/local/cuda/lib64/" NAME),
              cli_format("%s/.local/lib/python3*/site" IN_WHEEL, home),
              NODE_PATH("/usr/local/lib/python3*/*" IN_WHEEL));
    reply->path = first_match(places);
    if (!reply->path)
        reply->path = first_match(texts_split_at(node_run(listed, 10 * SECOND).out, "\n"));
    return NULL;
}
