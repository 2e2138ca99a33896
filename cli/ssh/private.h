/* What the files of cli/ssh share. */
#pragma once

#include "ssh/remote.h"

/* nodes.c */

static inline int64_t remote_agent_grace(const struct remote *remote) {
    return remote->agent_grace ? remote->agent_grace : 90 * SECOND;
}

/* cluster.c */

/* Gives each named node that is yet to be reached the entry that has its name. */
void remote_cluster_match(struct remote *remote);
/* After a login, settles `known`. Returns NULL, or why this is not the machine that was meant. */
const char *remote_cluster_check(struct remote *remote, struct remote_node *node);

/* ways.c */

/* The search for a way to one of the cluster's nodes. */
struct remote_search {
    const struct cluster_node *entry;
    struct remote_node *node; /* NULL for one that only leads to others */
    const char *host;
    struct remote_ways ways;  /* the best first */
    struct remote_way pinned; /* what its ways have in common */
    uint32_t running;
    int64_t next_at;    /* when another way may be tried beside those that are running */
    bool active, found; /* the second once a way leads to the right host key */
    const char *socket; /* of its shared connection, once others can go through it */
};

/* Lists the ways from this machine, which is `self` unless that is NULL. */
void remote_ways_list(struct remote *remote, struct remote_search *search,
                      const struct cluster_node *self);
/* Adds those over the cables that it shares with `neighbour`, and that this machine is not on. */
void remote_ways_through(struct remote_search *search, const struct remote_search *neighbour,
                         const struct cluster_node *self);
/* Whether there would be any. */
bool remote_ways_lead(const struct cluster_node *from, const struct cluster_node *to,
                      const struct cluster_node *self);
/* "10.207.0.2", "10.207.2.3 through spark2", or else the host's name. */
const char *remote_way_text(const struct remote_way *way, const char *host);

/* search.c */

/* Gives a `way` or a fault to each known node that is not logged in to. */
void remote_search_ways(struct remote *remote);

/* refusal.c */

enum remote_refusal {
    REMOTE_NO_ANSWER,
    REMOTE_NO_SSHD,
    REMOTE_UNKNOWN_KEY,
    REMOTE_CHANGED_KEY,
    REMOTE_DENIED
};
/* From what ssh printed. */
enum remote_refusal remote_refusal_in(const char *errors);
/* Faults a node whose login failed, with the cure that fits. */
void remote_fail_login(struct remote *remote, struct remote_node *node);
/* Likewise after all its ways have failed. */
void remote_fail_ways(struct remote *remote, struct remote_node *node, struct remote_ways ways);

/* spawn.c */

/* Chooses where its shared connection will be, unless that is done. */
void remote_give_socket(struct remote *remote, struct remote_way *way);
/* Logs in with no question, and leaves the way's shared connection open. False, with errno, if no
 * process could be started. */
bool remote_attempt(struct remote *remote, const char *host, uint16_t port, struct remote_way *way,
                    struct remote_process *process);
/* Ends a shared connection, if there is one. */
void remote_hang_up(const char *socket);

/* wait.c */

/* The end of its stderr. */
const char *remote_errors_of(const struct remote_process *process);
/* Shows what is awaited, on a terminal. With no names it clears the line. */
void remote_show_progress(const char *doing, const char *names, uint32_t count);

/* login.c */

/* Ends a node's agents and its connection, so that remote_connect logs in afresh. */
void remote_log_out(struct remote *remote, struct remote_node *node);
void remote_tell_of_detour(const struct remote *remote, const struct remote_node *node);

/* prompt.c */

void remote_prompt_listen(struct remote *remote);
/* In a child that is about to become ssh. */
void remote_prompt_direct(const struct remote *remote, const struct remote_node *node);
void remote_prompt_answer(struct remote *remote);
