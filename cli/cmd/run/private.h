/* What the files of cli/cmd/run share. */
#pragma once

#include "cmd/run/run.h"

enum {
    RUN_RANKS_MAX = BOOTSTRAP_RANKS_MAX,
    RUN_LINE_MAX = 1 << 20, /* a longer line of output is cut in pieces */
    RUN_TOKEN_LENGTH = 16,
};

#define RUN_HEARTBEAT (SECOND / 4)
/* From SIGTERM to SIGKILL. */
#define RUN_GRACE (5 * SECOND)
/* Where a container finds the command, the library and the job's folders. */
#define RUN_MOUNT "/opt/braid"

/* channel.c: records between the launcher and an agent. Arguments and output are any bytes, so
 * they do not go in JSON. */

enum run_record_kind {
    RUN_BEAT,
    RUN_ASK,       /* JSON, with "do" */
    RUN_ANSWER,    /* JSON */
    RUN_SETTINGS,  /* words for the environment of the next rank to start, or of its docker */
    RUN_START,     /* words: a rank's command */
    RUN_STDOUT,    /* whole lines */
    RUN_STDERR,    /* whole lines */
    RUN_ENDED,     /* a wait status */
    RUN_TERMINATE, /* all ranks */
};

struct run_record {
    enum run_record_kind kind;
    uint32_t rank, size;
    const char *bytes; /* until the next read */
};

struct run_channel {
    int in, out; /* neither blocks; -1 once it has ended */
    struct queue received, unsent;
    bool synchronised; /* what a login script prints is behind us */
};

void run_channel_open(struct run_channel *channel, int in, int out);
void run_channel_send(struct run_channel *channel, enum run_record_kind kind, uint32_t rank,
                      const void *bytes, size_t size);
/* Takes the reference. */
void run_channel_send_json(struct run_channel *channel, enum run_record_kind kind, json_t *value);
void run_channel_send_words(struct run_channel *channel, enum run_record_kind kind, uint32_t rank,
                            const struct run_words *words);
void run_channel_flush(struct run_channel *channel);
/* Returns whether anything came. */
bool run_channel_read(struct run_channel *channel);
bool run_channel_next(struct run_channel *channel, struct run_record *record);
struct run_words run_record_words(const struct run_record *record);
json_t *run_record_json(const struct run_record *record);

/* The launcher's view. */

struct run_node {
    struct remote_node *remote;
    struct remote_process process;
    struct run_channel channel;
    struct queue complaints; /* the stderr of ssh and the agent */
    int64_t silence;
    uint32_t running;
    bool lost;
    json_t *answer;

    json_t *hello;
    const json_t *device; /* on the network that joins every pair, or NULL */
    struct run_words nccl_settings;
};

struct run_launcher {
    struct run_job *job;
    struct run_node *nodes;
    uint32_t count, ranks;
    const json_t *remembered; /* the cluster file, whichever nodes were named; or NULL */
    bool launched;
    int status; /* RUN_GO_ON until something fails */
    int64_t terminate_at, give_up_at;
    pthread_mutex_t sending;
    atomic_bool over;
};

#define RUN_EACH(node, launcher)                                                                   \
    for (struct run_node *node = (launcher)->nodes; node < (launcher)->nodes + (launcher)->count;  \
         node++)

/* launch.c. Takes a request for each node, and waits for each `answer`. False if a node is lost. */
bool run_ask(struct run_launcher *launcher, json_t **requests);

/* network.c */
bool run_network_choose(struct run_launcher *launcher);
/* A call for the agent's "probe", from a device of one node to one of another. */
json_t *run_probe_call(const json_t *from, const struct run_node *node, const json_t *to);
bool run_devices_share_subnet(const json_t *a, const json_t *b);

/* probe.c, on a node */
struct run_probe {
    struct bootstrap_loop board;
    uint16_t port;
    char token[RUN_TOKEN_LENGTH + 1];
};
result run_probe_listen(struct run_probe *probe);
/* Answers the calls that wait. */
void run_probe_serve(const struct run_probe *probe);
/* Makes the calls, and gives for each whether the right node answered. */
json_t *run_probe_make(const struct run_probe *probe, const json_t *calls);
uint16_t run_probe_free_port(void);

/* nccl.c. Gives each node its `nccl_settings`, and may change the `order` of the nodes. */
bool run_nccl_arrange(struct run_launcher *launcher, uint32_t *order);

/* rank.c: what an agent is told to start */
struct run_place {
    const struct run_node *node, *master;
    uint32_t rank, local_rank, node_rank;
};
void run_rank_describe(const struct run_launcher *launcher, const struct run_place *place,
                       struct run_words *settings, struct run_words *command);

/* docker.c */
/* On a node: adds what the launcher must know of the image and the devices. */
void run_docker_survey(const char *image, json_t *hello);
bool run_docker_check_images(const struct run_launcher *launcher);
/* Puts the keeper's command in a container, and leaves only docker's own settings. */
void run_docker_wrap(const struct run_job *job, const struct run_place *place,
                     struct run_words *settings, struct run_words *command);

/* family.c: the processes below this one, which must be a subreaper */
/* Calls `visit` for each, and returns how many there are. */
uint32_t run_family_walk(void (*visit)(pid_t pid, void *context), void *context);
uint32_t run_family_signal(int number);
/* Ends them all: by SIGTERM, and by SIGKILL after `grace`. */
void run_family_end(int64_t grace);

/* detach.c */
int run_detached(struct run_job *job, bool named);
bool run_name_is_valid(const char *name);

/* unit.c. `arguments` are those of `braid run`, without --print-unit. */
int run_unit_print(const struct run_job *job, const struct run_words *arguments);
