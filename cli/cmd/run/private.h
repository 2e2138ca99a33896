/* What the files of `braid run` share. */
#pragma once

#include "cluster/file.h"
#include "cmd/run/run.h"

enum { RUN_RANKS_MAX = BOOTSTRAP_RANKS_MAX };
_Static_assert((int)RUN_RANKS_MAX <= (int)JOB_RANKS_MAX, "one node may have all the ranks");

/* Where a container finds the command, the library and the job's folders. */
#define RUN_MOUNT "/opt/braid"

struct run_node {
    struct remote_node *remote;
    struct remote_process *agent;
    int64_t silence;
    uint32_t running; /* ranks */
    bool lost;

    struct job_facts facts;
    const struct job_address *address; /* on the network that joins every pair, or NULL */
    struct texts nccl_settings;
};

struct run_launcher {
    struct run_job *job;
    struct run_node *nodes;
    uint32_t count, ranks;
    struct cluster remembered; /* the cluster file, whichever nodes were named */
    int status;                /* RUN_GO_ON until something fails */
    int64_t terminate_at, give_up_at;
    atomic_bool over;
};

#define RUN_EACH(node, launcher)                                                                   \
    for (struct run_node *node = (launcher)->nodes; node < (launcher)->nodes + (launcher)->count;  \
         node++)

/* failure.c. The first failure sets the job's status, and later ones are ignored. */

/* The ranks are told to end after `delay`. */
void run_end_job(struct run_launcher *launcher, int status, int64_t delay);
/* Also says why, and keeps that for `braid doctor --report`. */
void run_fail_job(struct run_launcher *launcher, int status, const char *why);
/* As remote_ask, before any rank starts. A node that is lost fails the job. */
bool run_ask(struct run_launcher *launcher, json_t **requests, json_t **replies);

/* network.c */

struct run_probe {
    const struct run_node *from, *to;
    const struct job_address *source, *target;
    bool reached;
};
struct run_probes ARRAY_OF(struct run_probe);
/* Makes them all at once. False if the job has failed. */
bool run_probe_all(struct run_launcher *launcher, struct run_probes probes);
bool run_share_subnet(const struct job_address *a, const struct job_address *b);
/* Gives each node its `address`. */
bool run_network_choose(struct run_launcher *launcher);

/* nccl.c. Gives each node its `nccl_settings`, and may change the `order` of the nodes. */
bool run_nccl_arrange(struct run_launcher *launcher, uint32_t *order);

/* rank.c: what an agent is told to start */
struct run_place {
    const struct run_node *node, *master;
    uint32_t rank, local_rank, node_rank;
};
void run_rank_describe(const struct run_launcher *launcher, const struct run_place *place,
                       struct texts *settings, struct texts *command);

/* docker.c */
bool run_docker_check_images(const struct run_launcher *launcher);
/* Puts the rank's command in a container, and leaves only docker's own settings. */
void run_docker_wrap(const struct run_job *job, const struct run_place *place,
                     struct texts *settings, struct texts *command);

/* detach.c */
int run_detached(struct run_job *job, bool named);
bool run_name_is_valid(const char *name);

/* unit.c. `arguments` are those of `braid run`, without --print-unit. */
int run_unit_print(const struct run_job *job, struct texts arguments);
