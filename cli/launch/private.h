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
    struct launch_node *accused; /* the one that its ranks named in their latest error, or NULL */
    int64_t accused_at;
    json_t *report; /* its latest job_report, or NULL */
    bool is_asked;  /* about silent nodes, and has yet to reply */

    struct job_facts facts;
    const struct job_address *address; /* on the network that joins every pair, or NULL */
    struct texts nccl_settings;
};

/* How surely a failure is the cause of the others. */
enum launch_weight {
    LAUNCH_HEARSAY = 1, /* a rank failed because it had lost another */
    LAUNCH_FIRST_HAND,  /* a rank exited, or hangs */
    LAUNCH_CERTAIN,     /* a rank was killed, or a node is lost or out of memory */
};

struct launch_cause {
    enum launch_weight weight;
    const struct launch_node *node; /* that went first, or NULL */
    char why[2 * BASE_MESSAGE_MAX];
};

struct launcher {
    struct launch_job *job;
    struct launch_node *nodes;
    uint32_t count, ranks;
    struct cluster remembered; /* the cluster file, whichever nodes were named */
    int status;                /* LAUNCH_GO_ON until something fails */
    struct launch_cause cause; /* with no weight if the job was ended on purpose */
    int64_t terminate_at, give_up_at;
    int64_t terminated_at, started_at, ready_at; /* 0 until then */
    uint32_t ranks_started;
    uint32_t nonce; /* tells this job's containers from those of another of its name */
    atomic_bool over;
};

#define LAUNCH_EACH(node, launcher)                                                                \
    for (struct launch_node *node = (launcher)->nodes;                                             \
         node < (launcher)->nodes + (launcher)->count; node++)

/* failure.c. The first failure ends the job. The others follow from it within moments, and not
 * always in their order, so the cause is told when all are in. */

/* The ranks are told to end after `delay`. */
void launch_end_job(struct launcher *launcher, int status, int64_t delay);
void launch_blame(struct launcher *launcher, enum launch_weight weight,
                  const struct launch_node *node, int status, const char *why);
/* For a fault that nothing else can have caused. `node` may be NULL. Returns false. */
bool launch_fail_job(struct launcher *launcher, const struct launch_node *node, const char *why);
void launch_take_exit(struct launcher *launcher, const struct launch_node *node, uint32_t rank,
                      int wait_status);
/* The other node that one of the library's errors names, or NULL. */
struct launch_node *launch_find_accused(const struct launcher *launcher,
                                        const struct launch_node *teller, const char *error,
                                        size_t size);
/* Says the cause, and keeps it for `braid doctor --report`. */
void launch_tell_cause(struct launcher *launcher);
/* Sends each node its `request`, before any rank starts. A node that is lost fails the job. */
bool launch_ask(struct launcher *launcher);

/* open.c */

bool launch_wants_network(const struct launch_job *job);
/* Gives each node its `facts`. False if the job has failed. */
bool launch_open(struct launcher *launcher);
/* Puts off a service's restart if the nodes lack what its last start had. */
bool launch_match_last_start(struct launcher *launcher);

/* output.c */

void launch_print(struct launcher *launcher, struct launch_node *node,
                  const struct channel_frame *frame);
/* Ends a line that a rank has left open. */
void launch_end_line(struct launcher *launcher);

/* silence.c */

/* Fails the job if nodes that are silent are also cut off from the rest. */
void launch_judge_silence(struct launcher *launcher);
void launch_take_dial(struct launch_node *node, const struct channel_frame *frame);
/* The connection to a node has ended, or is given up. */
void launch_lose(struct launcher *launcher, struct launch_node *node, const char *why);

/* health.c: whether a service is ready, has failed or hangs */
void launch_take_report(struct launcher *launcher, struct launch_node *node,
                        const struct channel_frame *frame);
void launch_become_ready(struct launcher *launcher);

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

#define LAUNCH_ID_SETTING "BRAID_RUN_ID" /* it holds the rendezvous's secret */
struct launch_place {
    const struct launch_node *node, *master;
    uint32_t rank, local_rank, node_rank;
};
void launch_rank_describe(const struct launcher *launcher, const struct launch_place *place,
                          struct texts *settings, struct texts *command);

/* docker.c */
bool launch_docker_check_images(struct launcher *launcher);
/* The host's side of each -v. */
struct texts launch_docker_volumes(const struct launch_job *job);
/* Puts the rank's command in a container, and leaves only the settings that go by stdin. */
void launch_docker_wrap(const struct launcher *launcher, const struct launch_place *place,
                        struct texts *settings, struct texts *command);
