/* Starts a job's ranks on their nodes, for `braid run`, `cp` and `bench --hosts`.
 *
 * Three kinds of process take part, and each ends what it started when its input ends:
 *
 *     the launcher   one, where the user is                            launch.c
 *     an agent       one on each node, at the far end of ssh           agent/job.c
 *     a supervisor   one for each rank, inside its container if any    supervisor.c */
#pragma once

#include "agent/job.h"
#include "bootstrap/bootstrap.h"
#include "ssh/remote.h"

/* Where a container finds the command, the library and the job's folders. */
#define LAUNCH_MOUNT "/opt/braid"
#define LAUNCH_MOUNTED_LIBRARY LAUNCH_MOUNT "/lib/libnccl.so.2"

enum { LAUNCH_GO_ON = -1, LAUNCH_RANKS_MAX = BOOTSTRAP_RANKS_MAX };
_Static_assert((int)LAUNCH_RANKS_MAX <= (int)JOB_RANKS_MAX, "one node may have all the ranks");

/* A service ends at any rank's exit, a failed communicator or a hang, and then starts again. */
SCHEMA(launch_service,
    STRUCT(job_check, check), /* with no port, it is ready once its ranks run */
    NUMBER(stuck_seconds),    /* of a hang, once it is ready; 0 for no limit */
    FLAG(at_boot),            /* it starts even after every node has been rebooted */
    TEXT(url, OPTIONAL)); /* for `braid status` to show */
enum { LAUNCH_STUCK_SECONDS = 180 };
#define LAUNCH_MEMORY_FLOOR (UINT64_C(1) << 30)

/* What a job takes from the place where it was typed. */
struct launch_origin {
    const char *folder, *path;
    struct texts settings; /* NAME=VALUE */
};

struct launch_job {
    struct remote *remote; /* a node runs as many ranks as it has slots */
    /* Called once those have logged in, and false to give up. It may fill in `nodes`. */
    bool (*arrange)(struct launch_job *job);
    /* Those that run ranks, in the ranks' order. If empty, all of `remote` as they are listed. */
    struct ARRAY_OF(struct remote_node *) nodes;
    const char *name;
    struct texts program, head_arguments, worker_arguments; /* the last two: for rank 0, the rest */
    struct texts settings;                                  /* NAME=VALUE, from the user */
    const char *network;  /* a device, "none", or NULL to choose */
    uint32_t master_port; /* or 0 to choose */
    bool fill, unlabelled, any_nccl;
    bool on_nccl;
    const char *nccl_library; /* NULL or "" for the program's own */

    const char *image;
    struct texts docker_flags; /* in the source of a -v, "~/" is each node's home */
    bool force;
    bool as_user; /* the container runs as each node's user */

    /* Names among the settings whose values stay out of command lines, units and Docker. */
    struct texts unlisted;
    /* Each node drops the files in these folders from its page cache, before each start. */
    struct texts uncache;
    /* A model's folder on each node, or NULL. No restart mixes new weights there with old ones. */
    const char *weights;
    uint64_t memory_floor;          /* the job ends when a node has fewer bytes available; or 0 */
    struct launch_service *service; /* or NULL */
    struct launch_origin origin;    /* with no `folder`, this process's */

    /* A keeper's, or NULL. The launcher gives it `failure`, `boots`, `shut_out` and `is_over`. */
    struct job_ledger *ledger;
    struct job_contact *head; /* where that keeper is, if it is on a node */

    /* The program is this command. Its ranks get no library, and need no network. */
    bool own;
    /* Takes each line that a rank prints, and returns LAUNCH_GO_ON or the status to end with. */
    int (*hear)(void *listener, uint32_t rank, bool is_error, const char *line, size_t size);
    /* Called once every rank's program runs; and once a service is ready. */
    void (*started)(void *listener);
    void (*ready)(void *listener);
    void *listener;
};

/* Connects, runs the job and closes. Returns the status of the first failure, or 0; a signal is
 * left in `remote->interruption`. */
int launch_run(struct launch_job *job);
/* The same, but it ends the command by any signal that came. */
int launch_in_foreground(struct launch_job *job);
/* Calls `arrange`, and settles `nodes` and `origin`. The nodes must have logged in. Returns an exit
 * status, and says why. launch_run does this by itself. */
int launch_settle(struct launch_job *job);
/* What `braid status` shows of a job that is about to start. */
struct job_record launch_describe(const struct launch_job *job);
/* A word that `fill` will leave as it is now. */
const char *launch_escape(const char *word);
/* An id for one rendezvous, in a rank whose program is "braid". False anywhere else. */
bool launch_id_take(struct bootstrap_id *id);

/* settings.c: what a rank's environment gets, as NAME=VALUE */

void launch_settings_for_library(struct texts *settings, const char *library);
void launch_settings_for_network(struct texts *settings, const char *device, const char *address);
struct launch_shape {
    bool complete;   /* each node reaches every other directly */
    bool ring;       /* it is not complete, and neighbours in rank share a cable */
    bool switchless; /* some device leads to only part of the cluster */
};
/* What NVIDIA's library must be told of such a cabling. */
void launch_settings_for_nccl(struct texts *settings, struct launch_shape shape);
/* Those of this process's BRAID_ and NCCL_ variables that mean the same on every node. */
void launch_settings_inherit(struct texts *settings);
/* Those that say where a program's modules and models are, which mean nothing in a container. */
void launch_settings_inherit_places(struct texts *settings);
/* The NAME of NAME=VALUE. */
const char *launch_setting_name(const char *setting);
/* Whether that is a name such as HF_TOKEN or VLLM_API_KEY. */
bool launch_setting_is_secret(const char *setting);

/* network.c. Returns whether there was cause. */
bool launch_warn_of_network(const char *host, const struct job_address *address);
