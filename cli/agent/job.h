/* The agent's part in a job of `braid run`, `cp` or `bench`. The launcher sends the request
 * "job-open", perhaps "dial", and then a CHANNEL_START for each rank. The agent passes on the
 * ranks' output and exit statuses, and ends the ranks when the launcher says so, hangs up or falls
 * silent.
 */
#pragma once

#include "ssh/channel.h"
#include "util/schema.h"

#define JOB_HEARTBEAT (SECOND / 4)
/* From SIGTERM to SIGKILL. */
#define JOB_GRACE (5 * SECOND)

/* How the first node asks a service, by HTTP, whether it answers. Any status of 2xx is a yes. */
SCHEMA(job_check,
    TEXT(address, OPTIONAL), NUMBER(port), /* with no address, 127.0.0.1 */
    TEXT(path, OPTIONAL),                  /* for GET, until it is ready and every 10 s after */
    /* If given, it is ready only once this JSON, by POST, has been answered too. */
    TEXT(trial_path, OPTIONAL), TEXT(trial_body, OPTIONAL),
    TEXT(bearer, OPTIONAL)); /* an API key */

SCHEMA(job_request,
    TEXT(folder),            /* to start in, if the node has it */
    TEXT(image, OPTIONAL),   /* Docker's */
    NUMBER(timeout_seconds), /* of the launcher's silence */
    FLAG(wants_network), FLAG(wants_id));

/* In order of preference for plain TCP. */
enum job_network { JOB_WIRED, JOB_FABRIC, JOB_WIFI, JOB_OTHER, JOB_NETWORKS };

/* An address that programs can use. */
SCHEMA(job_address,
    TEXT(device), TEXT(address),
    TEXT(rdma),       /* the device's RDMA name, or "" */
    NUMBER(prefix),   /* as in fabric_address */
    NUMBER(network),  /* enum job_network */
    FLAG(secondary)); /* it is not the device's first */
SCHEMA_LIST(job_addresses, job_address);

SCHEMA(job_docker,
    TEXT(image, OPTIONAL), /* its name on this node */
    TEXTS(layers),
    TEXT(preload, OPTIONAL),                         /* the image's LD_PRELOAD */
    TEXT(pages, OPTIONAL), TEXT(failures, OPTIONAL), /* the folders for telemetry and failures */
    FLAG(has_rdma), FLAG(has_gpu));

/* The reply to "job-open". */
SCHEMA(job_facts,
    TEXT(path),         /* the login's PATH, or "" */
    TEXT(id, OPTIONAL), /* for one rendezvous, with `wants_id` */
    /* With `wants_network`: the TCP probe's token and port, and a port for MASTER_PORT. */
    STRUCT(job_addresses, addresses), TEXT(token, OPTIONAL), NUMBER(probe_port), NUMBER(free_port),
    STRUCT(job_docker, docker)); /* with `image` */

/* job_facts.c */

/* This machine's, in order of preference. */
struct job_addresses job_list_addresses(void);
/* Starts the TCP probe's listener if need be. Returns NULL, or what went wrong. */
const char *job_gather_facts(const struct job_request *request, struct job_facts *facts);

/* job.c, for the agent's loop */

/* How long the launcher may be silent, or 0 if no job is open. */
int64_t job_timeout(void);
/* Obeys CHANNEL_START or CHANNEL_TERMINATE. Returns false, having said why, if it cannot. */
bool job_obey(const struct channel_frame *frame);

enum { JOB_RANKS_MAX = 1024, JOB_EVENTS_MAX = 2 * JOB_RANKS_MAX };
/* Fills in what to poll for, and returns the count. */
nfds_t job_events(struct channel *channel, struct pollfd events[JOB_EVENTS_MAX]);
/* Sends output, exit statuses and heartbeats. */
void job_advance(struct channel *channel, const struct pollfd *events, nfds_t count);
/* Ends the ranks and all that they started, and removes the job's folder. */
void job_close(struct channel *channel);
