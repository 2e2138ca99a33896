/* What the files of the launcher share. */
#pragma once

#include "cluster/file.h"
#include "launch/launch.h"

struct launch_node {
    struct remote_node *remote;
    struct remote_process *agent;
    int64_t silence;
    uint32_t running; /* ranks */
    bool lost;

    struct job_facts facts;
    const struct job_address *address; /* on the network that joins every pair, or NULL */
    struct texts nccl_settings;
};

struct launcher {
    struct launch_job *job;
    struct launch_node *nodes;
    uint32_t count, ranks;
    struct cluster remembered; /* the cluster file, whichever nodes were named */
    int status;                /* LAUNCH_GO_ON until something fails */
    int64_t terminate_at, give_up_at;
    atomic_bool over;
};

#define LAUNCH_EACH(node, launcher)                                                                \
    for (struct launch_node *node = (launcher)->nodes;                                             \
         node < (launcher)->nodes + (launcher)->count; node++)

/* failure.c. The first failure sets the job's status, and later ones are ignored. */

/* The ranks are told to end after `delay`. */
void launch_end_job(struct launcher *launcher, int status, int64_t delay);
/* Also says why, and keeps that for `braid doctor --report`. */
void launch_fail_job(struct launcher *launcher, int status, const char *why);
/* Sends each node its `request`, before any rank starts. A node that is lost fails the job. */
bool launch_ask(struct launcher *launcher);

/* network.c */

struct launch_probe {
    const struct launch_node *from, *to;
    const struct job_address *source, *target;
    bool reached;
};
struct launch_probes ARRAY_OF(struct launch_probe);
/* Makes them all at once. False if the job has failed. */
bool launch_probe_all(struct launcher *launcher, struct launch_probes probes);
bool launch_share_subnet(const struct job_address *a, const struct job_address *b);
/* Gives each node its `address`. */
bool launch_network_choose(struct launcher *launcher);

/* nccl.c. Gives each node its `nccl_settings`, and may change the `order` of the nodes. */
bool launch_nccl_arrange(struct launcher *launcher, uint32_t *order);

/* rank.c: what an agent is told to start */
struct launch_place {
    const struct launch_node *node, *master;
    uint32_t rank, local_rank, node_rank;
};
void launch_rank_describe(const struct launcher *launcher, const struct launch_place *place,
                          struct texts *settings, struct texts *command);

/* docker.c */
bool launch_docker_check_images(const struct launcher *launcher);
/* Puts the rank's command in a container, and leaves only docker's own settings. */
void launch_docker_wrap(const struct launch_job *job, const struct launch_place *place,
                        struct texts *settings, struct texts *command);
