/* Jobs that belong to the cluster: detached jobs, and services, which start again when they fail.
 *
 * Such a job has a keeper on its first node, the head. The keeper is `braid run-keeper`, in a unit
 * of the user's systemd where there is one. It runs the launcher once for each start, and writes
 * the job's record and log. Every other command reaches those through the head's agent. */
#pragma once

#include "launch/launch.h"
#include "service/record.h"

bool service_name_is_valid(const char *name);

/* start.c */

/* Hands the job to its head. `job->remote` must be connected, and stays so. Returns an exit status,
 * having said why, once every rank's program runs or the start has failed. A name that is in use is
 * refused if `named`, and otherwise gets a number. */
int service_start(struct launch_job *job, bool named);
/* Then waits until the service is ready. With `shows_log` it prints the log on stderr meanwhile.
 * If the job ends first, it says why and returns its status. A signal leaves the job running. */
int service_await(struct launch_job *job, bool shows_log);

/* Makes this process the keeper, as in a unit of the user's own making. The nodes are not yet
 * connected. Returns the job's status, or 0 after a signal. */
int service_keep_in_foreground(struct launch_job *job);

/* unit.c. Prints a system unit that runs this command with those arguments. */
int service_print_unit(const struct launch_job *job, struct texts arguments);

/* query.c */

/* Connects to this machine and the named nodes; with none named, to all that may know the job, or
 * for NULL any job. A caller that `only_reads` needs no other node for a job that is kept here.
 * Returns an exit status, which ignores nodes that fail. */
int service_connect(struct remote *remote, const char *name, bool only_reads);

/* These ask the nodes of a connected `remote`, and leave out those with a fault. */

/* By name. Jobs that have ended are among them. */
struct job_records service_list(struct remote *remote);
/* The job of that name that is running, or else the latest; or NULL. */
const struct job_record *service_find(struct job_records records, const char *name);
/* For a job that `has_log`. Returns an exit status. */
int service_print_log(struct remote *remote, const struct job_record *job, bool follows);
/* Ends the job for good, on every node. Returns an exit status, having said what came of it. */
int service_stop(struct remote *remote, const char *name);
