/* `braid up` and `braid down`. */
#pragma once

#include "cmd/map/map.h"

#define UP_PATIENCE (240 * SECOND)

struct up {
    struct map map;
    bool yes, dry, force, json, skip_missing, no_persist;
    enum { UP_ROUTES_AS_BEFORE, UP_ROUTES_ON, UP_ROUTES_OFF } routes;
    uint32_t mtu; /* 0 unless it was asked for */
    uint32_t listen_seconds;
    bool recovered;

    /* For each node: {devices: {NAME: state}, address}, and whether that differs from today. */
    json_t *plans[REMOTE_NODES_MAX];
    bool changes[REMOTE_NODES_MAX];
    /* The files that would change, each with "write", "edit", "remove" or "restore". */
    json_t *files[REMOTE_NODES_MAX];
    /* The {cluster} that each node, and this machine, remembered before. */
    json_t *recalled[REMOTE_NODES_MAX], *recalled_here;
};

/* options.c */

bool up_parse(struct up *up, bool down, int argc, char **argv);
/* Returns an exit status. */
int up_confirm(const struct up *up);
/* False, with a message, while a job runs. */
bool up_check_idle(struct up *up);
/* Like remote_ask, but names each request that failed. */
bool up_ask(struct up *up, const char *doing, bool as_root, json_t **requests, json_t **replies);
bool up_ask_all(struct up *up, const char *doing, bool as_root, json_t *request, json_t **replies);

/* back.c. `what` is "restore", to before the first `up`, or "recover", to before the one on trial.
 */

json_t *up_going_back(const struct up *up, const char *what, bool user, bool dry);
/* Sets the plans and files to what that would do. False, with a message, if it may not be done. */
bool up_review(struct up *up, const char *what, bool *any);
/* Shows what an earlier run left on trial, if `any`, asks, and undoes it. Returns an exit status.
 */
int up_recover(struct up *up, FILE *out, bool *any);

/* plan.c, which does no I/O. Returns NULL, or why there is no plan. */
const char *up_plan(struct up *up);

/* show.c */

/* Lists the plans of the nodes that change, and the files. Returns whether there is anything. */
bool up_show(struct up *up, FILE *file);
json_t *up_describe(struct up *up, bool applied);

/* keys.c */

/* With `dry`, only adds to `files`. */
bool up_share_keys(struct up *up, bool dry);
void up_try_logins(struct up *up);
bool up_remember(struct up *up);
bool up_remember_as_before(struct up *up);

/* prove.c */

bool up_prove(struct up *up);
