/* The agent's part in a job of `braid run`, `cp` or `bench`. The launcher sends the request
 * "job-open", perhaps "dial", and then a CHANNEL_START for each rank. The agent passes on the
 * ranks' output and exit statuses, and ends the ranks when the launcher says so or hangs up. */
#pragma once

#include "agent/sample.h"
#include "service/record.h"
#include "ssh/channel.h"

#define JOB_HEARTBEAT (SECOND / 4)
/* How often the agent looks at the memory. */
#define JOB_TICK (50 * MILLISECOND)
/* From SIGTERM to SIGKILL. A service's ranks must all be gone within 5 s of a failure. */
#define JOB_GRACE (5 * SECOND)
#define JOB_SERVICE_GRACE (2 * SECOND)

/* A rank's stdin and stderr are all that lead into its container. First on stdin come the settings
 * that Docker must not know, each with a NUL, and one more NUL. The supervisor writes this line on
 * stderr once the program runs, and kills the program at once if a further byte comes on stdin. */
#define JOB_RUNNING_MARK "\036braid-running\n"
/* The flag of `docker run` that the agent takes away if the daemon may not raise the limit. */
#define JOB_MEMLOCK_FLAG "--ulimit", "memlock=-1:-1"

/* How the first node asks a service, by HTTP, whether it answers. Any status of 2xx is a yes. */
SCHEMA(job_check,
    TEXT(address, OPTIONAL), NUMBER(port), /* with no address, 127.0.0.1 */
    TEXT(path, OPTIONAL),                  /* for GET, until it is ready and every 30 s after */
    /* If given, it is ready only once this JSON, by POST, has been answered too. */
    TEXT(trial_path, OPTIONAL), TEXT(trial_body, OPTIONAL),
    TEXT(bearer, OPTIONAL)); /* an API key */

SCHEMA(job_request,
    TEXT(folder),            /* to start in, if the node has it */
    TEXT(image, OPTIONAL),   /* Docker's */
    NUMBER(timeout_seconds), /* of the launcher's silence; 0 for no limit */
    NUMBER(ranks), FLAG(wants_network), FLAG(wants_id),
    NUMBER(flush),                       /* enum job_flush */
    POINTER(job_ledger, ledger, OPTIONAL), /* for `braid status` to find, while the job runs */
    POINTER(job_contact, head, OPTIONAL),  /* for `braid logs` to find, afterwards too */
    TEXTS(volumes),                        /* the host's side of each -v */
    TEXTS(uncache), TEXT(weights, OPTIONAL), NUMBER(memory_floor), /* as in launch_job */
    POINTER(job_check, check, OPTIONAL), NUMBER(check_seconds));

/* Which lines are passed on before they have ended. */
enum job_flush { JOB_FLUSH_NONE, JOB_FLUSH_BARS, JOB_FLUSH_ALL };

/* In order of preference for plain TCP. The first is the device that `braid up` adds. */
enum job_network { JOB_CONTROL, JOB_FABRIC, JOB_WIRED, JOB_WIFI, JOB_OTHER, JOB_NETWORKS };

/* An address that programs can use. */
SCHEMA(job_address,
    TEXT(device), TEXT(address),
    TEXT(rdma),       /* the device's RDMA name, or "" */
    NUMBER(prefix),   /* as in fabric_address */
    NUMBER(network),  /* enum job_network */
    FLAG(secondary)); /* it is not the device's first */
SCHEMA_LIST(job_addresses, job_address);

SCHEMA(job_docker,
    TEXT(image, OPTIONAL), TEXT(id, OPTIONAL), /* its name on this node, and its id */
    TEXTS(layers),
    TEXT(preload, OPTIONAL),                         /* the image's LD_PRELOAD */
    TEXT(pages, OPTIONAL), TEXT(failures, OPTIONAL), /* the folders for telemetry and failures */
    TEXT(label, OPTIONAL),                           /* by which the agent finds its containers */
    FLAG(has_rdma), FLAG(has_gpu));

/* The reply to "job-open". */
SCHEMA(job_facts,
    TEXT(path),         /* the login's PATH, or "" */
    TEXT(hostname), TEXT(home), TEXT(user), NUMBER(uid), NUMBER(gid),
    TEXT(boot),             /* it differs after each boot */
    TEXT(folder, OPTIONAL), /* where the ranks start, if that is not the launcher's */
    TEXT(weights),          /* a digest of their files' names, sizes and times */
    FLAG(has_systemd),
    FLAG(stopped),          /* `braid stop` has been here while the job's head was down */
    STRUCT(job_addresses, addresses),
    TEXT(id, OPTIONAL), /* for one rendezvous, with `wants_id` */
    /* With `wants_network`: the TCP probe's token and port, and a port for MASTER_PORT. */
    TEXT(token, OPTIONAL), NUMBER(probe_port), NUMBER(free_port),
    /* With `image`. */
    STRUCT(job_docker, docker));

/* What a node sees of a service. */
SCHEMA(job_report,
    FLAG(answers),             /* the latest check was answered */
    TEXT(complaint, OPTIONAL), /* or why not */
    FLAG(is_closed),           /* nothing listens on the port */
    FLAG(is_mistaken),         /* the server finds fault with the check itself */
    ARRAY(sample_process, processes));

/* A path that begins with "~/", in that home. */
const char *job_expand_home(const char *path, const char *home);

/* job_facts.c */

/* This machine's, in order of preference. */
struct job_addresses job_list_addresses(void);
/* Starts the TCP probe's listener if need be. Returns NULL, or what went wrong. */
const char *job_gather_facts(const struct job_request *request, struct job_facts *facts);

/* job.c, for the agent's loop */

bool job_is_open(void);
/* How long the launcher may be silent, or 0 for no limit. */
int64_t job_timeout(void);
/* Takes every frame, and obeys CHANNEL_START and CHANNEL_TERMINATE. Returns false, having said why,
 * if it cannot. */
bool job_obey(const struct channel_frame *frame);

enum { JOB_RANKS_MAX = 1024, JOB_EVENTS_MAX = 2 * JOB_RANKS_MAX };
/* Fills in what to poll for, and returns the count. */
nfds_t job_events(struct channel *channel, struct pollfd events[JOB_EVENTS_MAX]);
/* Sends output, exit statuses and heartbeats. */
void job_advance(struct channel *channel, const struct pollfd *events, nfds_t count);
/* Ends the ranks and all that they started, and removes the job's folder. */
void job_close(struct channel *channel);
