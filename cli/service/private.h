/* What the files of cli/service share, and the agent's requests need of them. */
#pragma once

#include "service/service.h"
#include "service/store.h"

/* How the keeper and its launchers begin their own lines in the log. */
#define KEEPER_NAME "braid run"

/* spec.c: a job, as text */

const char *spec_to_text(const struct launch_job *job);
/* Fills in the job, and the nodes of its `remote`. The first is this machine. Returns NULL, or what
 * is wrong. */
const char *spec_from_text(const char *text, struct launch_job *job);

/* log.c */

/* Keeps the latest log of that name as log.old. */
void log_begin_anew(const char *name);
/* For the keeper. What cannot be written is dropped, since the job matters more. */
void log_append(const char *name, const void *bytes, size_t size);
/* Fills in `bytes`, `next` and `at_end`. */
void log_read(const struct log_cursor *cursor, struct log_reply *reply);

/* unit.c: the unit, of the user's own systemd, in which a head runs a keeper */

/* Returns NULL if one would outlive the user's logins, or else why not. */
const char *unit_prepare(struct texts *remarks);
const char *unit_name(const char *job);
/* Returns NULL, or what went wrong. */
const char *unit_start(const char *job);
/* It stops no process. */
void unit_remove(const char *job);

/* keeper.c */

/* Makes the job's ledger and an empty log. The caller holds the lock. False, with errno, if not. */
bool keeper_prepare(struct job_record record);
/* Runs the job until it ends or a signal comes, and returns its status. The caller holds the lock.
 * With `echoes` the output goes to stdout and stderr too. */
int keeper_run(struct launch_job *job, bool echoes);
/* Takes away what would start the job again. */
void keeper_retire(const struct job_record *record);
/* Returns in a process that has no terminal, parent or open file of the caller's: with true there,
 * and with false in the caller. */
bool keeper_detach(void);
/* Waits until a keeper that was just started has taken the job over. */
bool keeper_await(const char *name);

/* query.c */

/* Sends "job-log" to a node, and moves the cursor on. Returns NULL, or what went wrong. */
const char *service_read_log(struct remote *remote, struct remote_node *head,
                             struct log_cursor *cursor, struct log_reply *reply);
