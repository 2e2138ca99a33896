/* Reaches a cluster's nodes, all at once, through OpenSSH or --rsh. The usual order is:
 *
 *     static struct remote remote;   with REMOTE_OPTIONS among the options
 *     remote_choose(&remote)         which nodes
 *     remote_connect(&remote)        log in, and find or stage this build on each
 *     remote_run_all, remote_ask, or remote_agent and remote_poll
 *     remote_close(&remote)
 *
 * A node that fails is named once on stderr, gets a `fault`, and is left out from then on; the
 * caller decides whether the rest will do. For one thread. Texts live until the command ends. */
#pragma once

#include "cluster/file.h"
#include "ssh/channel.h"
#include "ssh/way.h"
#include "util/options.h"
#include "util/schema.h"

enum { REMOTE_NODES_MAX = 256, REMOTE_SLOTS_MAX = 1024, REMOTE_HOST_MAX = 255 };

/* The local end of a command on a node. */
struct remote_process {
    pid_t pid;              /* 0 if there is none */
    struct channel channel; /* its stdout and stdin */
    int error_fd;
    struct queue errors; /* the end of its stderr */
    /* From remote_poll. */
    bool heard; /* that call read from its stdout */
    int status; /* -1 until it has ended, and all its output has been read */
};

/* A line for `sh`, and what came of it. */
struct remote_task {
    const char *line; /* or NULL to leave the node out */
    bool as_root;
    const void *input; /* it advances as it is sent */
    size_t input_size;
    /* The outcome. `out` is cut at 16 MiB, and `err` is the last 64 KiB. */
    int status; /* an exit status, or -1 after a timeout or an interruption */
    const char *out, *err;
};

struct remote_node {
    const char *host; /* as --rsh gets it, with any "user@" */
    const char *name; /* for people */
    uint32_t slots;   /* from "slots=N", "host:N" or repeats; otherwise 1 */
    uint16_t port;    /* ssh's, from "port=N"; or 0 */
    bool local;       /* this machine, found with no list of hosts: no login is needed */
    bool recalled;    /* it came from the cluster file */
    const char *fault;
    const char *cure; /* of a failed login; NULL if none is known but to see that the node is on */

    /* From remote_connect. The last two are the paths of this build there. */
    const char *user, *machine, *command, *library;
    bool is_root;
    struct identity identity;
    const struct cluster_node *known; /* in the remote's `cluster`, however it was named; or NULL */

    struct remote_task task; /* for remote_run_all */
    json_t *request, *reply; /* for remote_ask */

    /* `host` may no longer lead to it, so only remote_spawn can reach it. */
    struct remote_way way;
    struct remote_ways spares; /* for remote_change_way */
    const char *detour;        /* how it was reached, if the user should hear of that */
    const char *management;    /* the address that it has now, if that is not remembered */
    struct pairs strangers;    /* the ways that led to other machines, each with what was found */

    const char *sudo_password; /* NULL where sudo asks for none */
    bool may_sudo, logged_in;
    bool refused; /* it answered, and the login failed */
    uint32_t passwords_tried;
    struct remote_process agents[2]; /* the user's, and root's */
};

struct remote {
    const char *rsh; /* NULL for OpenSSH with shared connections */
    uint32_t count;
    struct remote_node nodes[REMOTE_NODES_MAX];
    bool remembered; /* the nodes came from the cluster file */
    /* From remote_connect, even if nodes were named. Empty if the file is missing or unusable. */
    struct cluster cluster;
    /* The latest signal since remote_defer_signals, which ends waits early; and how many came. */
    int interruption, interruptions;
    bool hushed; /* the caller will name the nodes that fail */
    /* For an agent to end once its input has. With 0 it has time to undo a change. */
    int64_t agent_grace;

    /* These are set before remote_connect. */
    bool patient;            /* for a job: its logins outlast any outage that they can */
    bool enrolling;          /* for `up`, which may accept a node's new host key */
    bool prefers_management; /* the fabric is to be tried or changed */
    bool discover;           /* remote_gather adds what the cables lead to */

    const char *folder, *password;
    struct texts sockets; /* of all shared connections, the oldest first */
    uint32_t files_made;
    int prompts;
    bool root_declined;
    bool unattended; /* what has been answered is used, and nothing more is asked */
};

#define REMOTE_EACH(node, remote)                                                                  \
    for (struct remote_node *node = (remote)->nodes; node < (remote)->nodes + (remote)->count;     \
         node++)

/* nodes.c */

/* What follows any "user@". */
const char *remote_without_user(const char *host);
/* Whether it is an IPv4 or IPv6 address, with or without a "%zone". */
bool remote_is_address(const char *name);
/* This machine alone, with no login. */
struct remote *remote_here(void);
/* Puts this machine first among the nodes. False, with a message, if there are too many. */
bool remote_add_local(struct remote *remote, uint32_t slots);
void remote_fail_for(struct remote *remote, struct remote_node *node, const char *why);
#define remote_fail(remote, node, ...) remote_fail_for(remote, node, cli_format(__VA_ARGS__))
uint32_t remote_count_faults(const struct remote *remote);
/* Returns the node, which may be one that was there, or NULL and says `why`. */
struct remote_node *remote_add(struct remote *remote, const char *host, const char **why);
/* A node that is listed earlier and has turned out to be the same machine, or NULL. */
struct remote_node *remote_find_double(struct remote *remote, const struct remote_node *node);

/* hosts.c */

/* Rows for a table of options. `count` stays 0 if neither of the first two is given. */
// clang-format off
#define REMOTE_OPTIONS(remote)                                                                     \
    {"--hosts=A,B,...", "The nodes (those that `braid up` remembered)",                            \
     .take = remote_take_option, .context = (remote)},                                             \
    {"--hostfile=FILE", "The nodes, from an MPI host file or an Ansible inventory",                 \
     .take = remote_take_option, .context = (remote)},                                             \
    {"--rsh=CMD", "Reach a node by CMD HOST SHELL-COMMAND (ssh)",                                  \
     .take = remote_take_option, .context = (remote)}
// clang-format on
void remote_take_option(struct cli_value value);

/* neighbours.c */

/* Connects as remote_connect does. With no nodes named it takes the remembered cluster, or else
 * this machine and all that its cables lead to. Returns an exit status, which ignores faulted
 * nodes. */
int remote_gather(struct remote *remote, bool raise);
/* Adds and connects all that the cables lead to from nodes that are connected, without sudo. */
void remote_explore(struct remote *remote);

/* cluster.c: the file in which `braid up` remembers a cluster */

/* False, with a message, if it is there and unusable. Adds no node if it is not there. */
bool remote_cluster_recall(struct remote *remote);
/* With no nodes named, takes the remembered cluster. Returns an exit status, and says why. */
int remote_choose(struct remote *remote);

/* login.c */

/* Returns whether every node is ready. It may ask for passwords, and about host keys. Nodes that
 * were added since the last call are connected by another. It makes SIGPIPE harmless. */
bool remote_connect(struct remote *remote);
/* Logs out of a node and takes it off the list. Those after it move. */
void remote_remove(struct remote *remote, struct remote_node *node);
void remote_close(struct remote *remote);

/* rejoin.c: for a command that outlasts a node's absence */

/* Whether a node has a fault because it has yet to answer.
 *
 * One that refused a login is not away, since more tries might lock the account. */
bool remote_is_away(const struct remote_node *node);
/* Starts a process that looks for such a node, and prints something if it is no longer away. It
 * neither waits nor keeps memory. */
bool remote_scout(struct remote *remote, const struct remote_node *node,
                  struct remote_process *scout);
/* Clears its fault and connects it, with no question. With `as_root` it needs sudo too. */
void remote_rejoin(struct remote *remote, struct remote_node *node, bool as_root);

/* search.c */

/* For a node that was lost: the next remote_agent goes by another of its ways, each in its turn.
 * It neither waits nor keeps memory. */
void remote_change_way(struct remote_node *node);

/* sudo.c */

/* Under sudo, goes on as the user who ran it, whose cluster and ssh keys are the ones meant.
 * remote_choose, remote_gather and remote_connect call it. False, with a message, if that fails. */
bool remote_leave_sudo(const struct remote *remote);
/* Lets `as_root` be used. Asks for one password, and for more only where that one is refused. With
 * `ask` false it asks nothing and faults nobody. Returns whether all ready nodes have `may_sudo`.
 */
bool remote_gain_root(struct remote *remote, bool ask);
/* The same where root only helps: an empty answer goes on without it, and nobody is faulted. */
void remote_offer_root(struct remote *remote, const char *purpose);

/* build.c */

/* This command's file, and its library's or NULL. */
const char *remote_own_command(void);
const char *remote_own_library(void);
/* Such as "0.1.0-3f9a1c22b07d5e41": the version, and a digest of both files. */
const char *remote_own_build(void);
/* Those three and CHANNEL_PROTOCOL, as `braid node build` prints them. An old build has no
 * protocol and no identity. */
SCHEMA(remote_build,
    TEXT(build), TEXT(command), TEXT(library, DEFAULTED), NUMBER(protocol, DEFAULTED),
    STRUCT(identity, identity, DEFAULTED));

/* spawn.c */

/* Starts a line for `sh` on a node; quote its words with cli_quote. The local process has a session
 * of its own, so the terminal's signals miss it. The end of its input is what the far end sees when
 * this command dies. A login script may print before the line does. */
bool remote_spawn(struct remote *remote, struct remote_node *node, const char *line, bool as_root,
                  struct remote_process *process);

/* Closes a process's pipes, and ends it by force once `patience` is spent. Returns its status. */
int remote_reap(struct remote_process *process, int64_t patience);
/* Closes its pipes and sends it SIGTERM, but does not wait. */
void remote_abandon(struct remote_process *process);

/* wait.c */

/* Waits until one of the processes (which may be NULL) or `fd` (or -1) is ready, and moves bytes to
 * and from each. Returns whether `fd` is readable. Every other wait is built on it. */
bool remote_poll(struct remote_process *const *processes, uint32_t count, int fd, int milliseconds);

/* Runs each node's `task`, and shows `doing` with the progress on a terminal. Faults nobody. */
void remote_run_all(struct remote *remote, const char *doing, int64_t patience);
struct remote_task remote_run_here(const char *line, int64_t patience);
/* The last thing that a failed task said, or how it ended. */
const char *remote_task_complaint(const struct remote_task *task);

/* A node's agent, `braid node`, which starts on first use and ends with this command. `as_root`
 * holds where `may_sudo` does. NULL if the node has a fault. */
struct remote_process *remote_agent(struct remote *remote, struct remote_node *node, bool as_root);
/* Whether nothing more will come from it; and why. */
bool remote_is_lost(const struct remote_process *agent);
const char *remote_complaint(const struct remote_process *agent);
/* A new reference, or NULL if no reply has come. */
json_t *remote_take_reply(struct remote_process *agent);
/* The reply's "error", or NULL. */
const char *remote_error(const json_t *reply);
/* Returns NULL, or that error, or which of the reply's fields is wrong. */
const char *remote_unpack_reply(const struct schema *schema, const json_t *reply, void *value);

/* A new reference to one of the requests that agent/requests.h lists. */
json_t *remote_request(const char *name, const struct schema *schema, const void *value);
#define REQUEST(name, type, ...) remote_request(name, &type##_schema, &(struct type){__VA_ARGS__})
#define BARE_REQUEST(name) REQUEST(name, nothing, 0)
/* In place of one request for all: each node's own `request`, if it has one. */
#define EACH_ITS_OWN NULL

/* How the fault of a node begins if remote_ask lost it. */
#define REMOTE_LOST "lost: "
/* Sends a request to the agent of each node with no fault, and takes the references. A `reply` is
 * NULL for a node that was left out or lost, and has "error" if the request failed. A lost node
 * gets a fault. Returns whether all that were asked succeeded. */
bool remote_ask(struct remote *remote, const char *doing, bool as_root, json_t *request,
                int64_t patience);
/* remote_ask and remote_unpack. Returns an array of the schema's structs, one for each node. */
void *remote_call(struct remote *remote, const char *doing, bool as_root, json_t *request,
                  const struct schema *schema, int64_t patience);
/* A reply that is an error, or does not fit the schema, faults the node. On failure, and for a NULL
 * reply, the value is all zeros. */
bool remote_unpack(struct remote *remote, struct remote_node *node, const json_t *reply,
                   const struct schema *schema, void *value);
/* From now on SIGINT, SIGTERM and SIGHUP only set `interruption`. `flags` are sigaction's. */
void remote_defer_signals(struct remote *remote, int flags);

/* prompt.c */

/* ssh runs this command to ask its questions. Returns only if this process is not for that. */
void remote_prompt_forward(int argc, char **argv);
