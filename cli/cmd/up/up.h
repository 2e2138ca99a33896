/* `braid up` and `braid down`. */
#pragma once

#include "cluster/file.h"
#include "cluster/messages.h"
#include "cmd/map/map.h"

#define UP_TIMEOUT (240 * SECOND)
#define UP_CURES TEXTS_OF("linger", "memlock", "docker", "path")

/* What is to change on a node. */
struct up_change {
    struct net_plan plan;
    const struct schema *device_schema; /* planned or saved; NULL if there is no plan */
    bool network;                       /* the plan differs from what the node has */
    struct extras extras;
    struct pairs files, actions; /* as in the agent's replies */
};

struct up {
    struct map map;
    bool yes, dry, force, json, skip_missing, no_persist, docker_group;
    const char *routes; /* the last of --routes and --no-routes; NULL keeps them as they are */
    uint32_t mtu;       /* 0 unless it was asked for */
    uint32_t listen_seconds;
    struct texts *without; /* NULL keeps what the last run was given */
    FILE *out;             /* for the text */
    bool recovered;
    bool only_remembers; /* nothing but the cluster file is to change, which needs no yes */
    struct survey surveys[REMOTE_NODES_MAX];
    struct subnet control_block; /* all zeros if the nodes get no control address */
    struct up_change changes[REMOTE_NODES_MAX];

    /* `down` of some nodes has a second struct, for the rest of their cluster. */
    struct up *rest;
    bool retiring;           /* this is that one */
    bool other_cluster_here; /* this machine's cluster file is not of these nodes */

    /* The cluster files of the nodes and of this machine, once they are about to be replaced. */
    bool recalled;
    struct cluster_text old_clusters[REMOTE_NODES_MAX], old_cluster_here;
};

/* NULL if the plan leaves the half alone. */
static inline struct device_state *up_state_of(const struct up *up, const struct map_half *half) {
    return ARRAY_FIND(up->changes[half->node->index].plan.devices, half->name);
}

/* The address by which all nodes reach this one, or NULL. */
static inline const char *up_address_of(const struct up *up, const struct map_node *node) {
    const struct up_change *change = &up->changes[node->index];
    return change->extras.control ? change->extras.control->address : change->plan.address;
}

/* up.c */

/* Plans from the map, and lists what would change. False, with a message, on failure. */
bool up_prepare(struct up *up);
/* Makes that change on every node, or on none. Returns an exit status. */
int up_carry_out(struct up *up);

/* retire.c */

/* Connects `rest` to the other nodes of the cluster, and sets its `retiring` if there are any. */
bool up_find_rest(struct up *leaving, struct up *rest);
bool up_plan_rest(struct up *leaving, struct up *rest);

/* options.c */

/* Parses the arguments, runs the command, and prints its JSON. Returns an exit status. */
int up_main(bool down, int argc, char **argv, int (*run)(struct up *up));
/* Returns an exit status. */
int up_confirm(const struct up *up);
/* False, with a message, while a job runs. */
bool up_check_idle(struct up *up);

/* ask.c */

/* Like remote_call, but a node that fails is only named. `replies` has a struct for each node. */
bool up_ask(struct up *up, const char *doing, bool as_root, json_t *request,
            const struct schema *schema, void *replies);
/* The same for a request that has no reply. */
bool up_tell(struct up *up, const char *doing, bool as_root, json_t *request);
bool up_survey(struct up *up);

/* plan.c and control.c, which do no I/O */

/* Returns NULL, or why there is no plan. */
const char *up_plan(struct up *up);
/* `address` has no prefix. */
bool up_keeps_address(const struct device_state *state, const char *address);
void up_plan_control(struct up *up);

/* extras.c */

/* What the last `braid up` gave the node; all zeros if nothing. */
const struct extras *up_last_extras(const struct map_node *node);
bool up_wants_control(struct up *up);
void up_plan_extras(struct up *up);
/* Names the nodes on which only the user's word was lacking for the group docker. */
void up_mention_docker_group(struct up *up);
bool up_apply_extras(struct up *up, bool dry);
bool up_settle(struct up *up);

/* show.c */

void up_list(struct up_change *change, struct pairs files, struct pairs actions);
bool up_does_anything(const struct up_change *change);
/* Lists the plans of the nodes that change, and the files. Returns whether there is anything. */
bool up_show(struct up *up);
json_t *up_describe(struct up *up, bool applied);

/* rollback.c. `wholly` and `user` are as in rollback_request. */

/* Sets the changes to what going back would do. False, with a message, if it may not be done. */
bool up_review(struct up *up, bool wholly, bool *any);
bool up_roll_back(struct up *up, bool wholly, bool user, const char *doing);
/* Shows what an earlier run left uncommitted, if `any`, asks, and undoes it. Returns an exit
 * status. */
int up_recover(struct up *up, bool *any);

/* keys.c */

/* With `dry`, only adds to the changes' files. */
bool up_share_keys(struct up *up, bool dry);
void up_try_logins(struct up *up);

/* remember.c: the cluster file, here and on every node */

/* These two add the file to the changes of the nodes on which it would change. */
bool up_list_remembering(struct up *up);
void up_list_forgetting(struct up *up);
bool up_remember(struct up *up);
bool up_remember_as_before(struct up *up);
/* With `missing` nodes, it keeps what a later `braid down` needs to find them. */
bool up_forget(struct up *up, uint32_t missing);

/* prove.c */

bool up_prove(struct up *up);
/* The fabric is of use without the control addresses, so a failure is only told. */
void up_try_control(struct up *up);
