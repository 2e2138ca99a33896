/* `braid serve`: from a model's name to an endpoint. It plans, then supplies the nodes, and then
 * hands a service to service/. Functions that give an int give an exit status, and say why. */
#pragma once

#include "cmd/map/map.h"
#include "cmd/serve/engines.h"
#include "cmd/serve/model.h"
#include "launch/launch.h"

struct serve_options {
    const char *model, *revision, *name, *network;
    const struct engine *engine;
    const char *image;      /* NULL for no container */
    struct texts arguments; /* the engine's */
    struct texts variables; /* as given to -e */
    struct texts docker_flags;
    uint32_t port, stuck_seconds;
    uint64_t memory_floor;
    bool lan, at_boot, no_trial, force, dry_run, json;
};

struct serve_node {
    struct remote_node *remote;
    struct serving_node facts;
    const char *root;           /* where it has, or will have, the model's root */
    bool has_copy;              /* that is a copy of a folder, which Braid has made */
    bool whole;                 /* it has the model already */
    int64_t missing, disk_free; /* bytes */
};

/* The bytes of one node under a split. */
struct serve_sums {
    uint64_t total, share, weights, working, token;
    uint64_t tokens, tokens_needed; /* that the KV cache can hold, and must */
};

struct serve_split {
    uint32_t tensor, pipeline, replicas;
    const char *reason; /* why `tensor` is no larger; or NULL */
    struct serve_sums sums;
    uint32_t order[REMOTE_NODES_MAX]; /* the node of each rank */
};

struct serve {
    struct serve_options options;
    struct map map;
    uint32_t count;
    struct serve_node nodes[REMOTE_NODES_MAX]; /* as in map.remote */
    struct serve_node *head;                   /* this machine */
    struct serve_model model;
    struct serve_shape shape;
    struct serve_split split;
    double share;  /* of each node's memory, for the engine */
    bool replaces; /* a service of this name is running */
};

#define SERVE_EACH(node, serve)                                                                    \
    for (struct serve_node *node = (serve)->nodes; node < (serve)->nodes + (serve)->count; node++)

/* Below each node's home: the service's folder, with `model`, a link to the root, and `home`. */
#define SERVE_FOLDER ".cache/braid/serve"

static inline const char *serve_given(const struct serve *serve, enum engine_flag flag) {
    return engine_value(serve->options.engine, serve->options.arguments, flag);
}

/* nodes.c */

/* Gives each node its `facts`, and finds the `head` if it is among them. */
int serve_survey(struct serve *serve);
/* Whether each can run the engine and has room for the model, and the port is free. */
int serve_check_nodes(struct serve *serve);
/* A line for `sh` that runs `braid COMMAND` for some nodes. The words may have a "--". */
const char *serve_line_for(const struct serve *serve, const char *braid, struct texts command,
                           struct texts words, const bool *chosen);
/* Runs `braid serve WORDS` on the first node, with this command's output. */
int serve_hand_over(struct serve *serve, struct texts words);

/* order.c */

/* Finds the cables. */
int serve_read_cables(struct serve *serve);
/* Fills in the split's `order`. Returns whether cables join each tensor-parallel group. */
bool serve_order(const struct serve *serve, struct serve_split *split);

/* fit.c */

/* Chooses the split and the share. With `now`, the memory that is in use counts too. */
int serve_fit(struct serve *serve, bool now);
/* Whether every node has the share available now. */
bool serve_has_room(const struct serve *serve);
/* Indented lines. */
const char *serve_sums_text(const struct serve *serve);

/* supply.c */

/* Gives each node its `root`, and finds what it lacks. */
int serve_locate(struct serve *serve);
bool serve_lacks_image(const struct serve *serve, const struct serve_node *node);
/* Fetches the image and the model, and sends them. */
int serve_supply(struct serve *serve);
/* Makes the service's folder on each node, and frees the page cache. */
int serve_prepare(struct serve *serve);

/* job.c */

const char *serve_key_path(void);
/* Reads the key, or makes one; and writes what the engine needs to ask for it. NULL on failure. */
const char *serve_key_provide(const struct serve *serve);
/* The name that requests give, and the path and body of the first. */
struct serve_question {
    const char *model, *path, *body;
};
struct serve_question serve_question_for(const struct serve *serve, bool is_trial);
const char *serve_url(const struct serve *serve);
/* `key` is NULL without --lan, and in a dry run. */
struct launch_job serve_job(struct serve *serve, const char *key);

/* report.c */

void serve_show_plan(struct serve *serve, FILE *file);
int serve_report(struct serve *serve, const struct launch_job *job);
