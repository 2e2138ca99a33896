/* `braid up` and `braid down`. */
#pragma once

#include "cluster/messages.h"
#include "cmd/map/map.h"

#define UP_TIMEOUT (240 * SECOND)

/* What is to change on a node. */
struct up_change {
    struct net_plan plan;
    const struct schema *device_schema; /* planned or saved; NULL if there is no plan */
    bool network;                       /* the plan differs from what the node has */
    struct pairs files;
};

struct up {
    struct map map;
    bool yes, dry, force, json, skip_missing, no_persist;
    const char *routes; /* the last of --routes and --no-routes; NULL keeps them as they are */
    uint32_t mtu;       /* 0 unless it was asked for */
    uint32_t listen_seconds;
    FILE *out; /* for the text */
    bool recovered;
    struct up_change changes[REMOTE_NODES_MAX];

    /* The cluster files of the nodes and of this machine, once they are about to be replaced. */
    bool recalled;
    struct cluster_text old_clusters[REMOTE_NODES_MAX], old_cluster_here;
};

/* NULL if the plan leaves the half alone. */
static inline struct device_state *up_state_of(const struct up *up, const struct map_half *half) {
    return ARRAY_FIND(up->changes[half->node->index].plan.devices, half->name);
}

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

/* plan.c, which does no I/O. Returns NULL, or why there is no plan. */
const char *up_plan(struct up *up);

/* show.c */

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

bool up_remember(struct up *up);
bool up_remember_as_before(struct up *up);
bool up_forget(struct up *up);

/* prove.c */

bool up_prove(struct up *up);
