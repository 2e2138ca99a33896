/* A model's files, wherever they are, and its shape. */
#pragma once

#include "agent/serving.h"
#include "util/hf_config.h"

enum { MODEL_FILES_MAX = 20000 };

struct serve_divided {
    const char *what;
    uint32_t count;
};

struct serve_shape {
    uint32_t layers, heads, kv_heads, context;
    uint64_t weights; /* bytes, once loaded */
    /* For one token: the layers that cache it, and the numbers that each keeps for a KV head. */
    uint32_t caching_layers, cached_numbers;
    /* Each must divide evenly among the ranks of a tensor-parallel group. */
    struct ARRAY_OF(struct serve_divided) divided;
};

struct serve_model {
    const char *name; /* that requests give */
    /* The files are in ROOT/FOLDER, and no link among them leads out of ROOT. For a hub's model
     * these are the cache, and "REPOSITORY/snapshots/COMMIT". Otherwise FOLDER is ".". */
    const char *root, *folder;
    const char *repository, *commit; /* or NULL */
    const char *revision;            /* the branch or tag that is at `commit`; or NULL */
    struct serving_files files;      /* those that an engine needs */
    uint64_t weight_bytes;           /* on the disk */
    struct hf_config config;
};

/* model.c. An int is an exit status, and its cause has been said. */

/* `typed` is a folder, or a name on the hub. No weights are read, and nothing is written. */
int serve_model_find(const char *typed, const char *revision, struct serve_model *model);
/* Whether it has a template for chats. It must be on this node. */
bool serve_model_chats(const struct serve_model *model);

/* shape.c */

int serve_shape_read(const struct serve_model *model, struct serve_shape *shape);

/* hub.c: Hugging Face's hub, or HF_ENDPOINT, by curl */

struct hub_failure {
    const char *why; /* NULL for success */
    int status;      /* HTTP's, or 0 if no server answered */
};

const char *hub_cache(void);
bool hub_is_offline(void);
/* Gives the model its `commit`, and all its `files`. */
struct hub_failure hub_list(struct serve_model *model, const char *revision);
struct hub_failure hub_read(const struct serve_model *model, const char *path, char **text,
                            size_t *size);

struct remote_process;
/* Starts to fetch a file from `offset` on. It arrives on the process's channel. */
bool hub_open(const struct serve_model *model, const char *path, int64_t offset,
              struct remote_process *process);
/* Once the process has ended. It is reaped. */
struct hub_failure hub_close(struct remote_process *process);

/* download.c */

/* Puts what the cache lacks into it, as Hugging Face's own tools would. */
int serve_download(const struct serve_model *model);
