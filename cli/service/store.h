/* What a machine holds of jobs, in the user's state folder:
 *
 *     jobs/NAME/      on a job's head: `lock`, `ledger.json`, the log, and until it ends
 * `spec.json` heads/NAME      elsewhere: the way to that head, unless the cluster file has it
 *     ranks/HOST.PID  on each node: the ledger, for as long as an agent runs ranks of any job
 *     stopped/NAME    `braid stop` came here while the head was out of reach
 *
 * A keeper holds its `lock`, and an agent its file in ranks/. A lock names its process, and cannot
 * outlive it. */
#pragma once

#include "service/record.h"

const char *store_path(const char *name, const char *file);
/* Takes the job's lock, which stays open. False, with errno EAGAIN if another process has it. */
bool store_lock(const char *name, int *fd);
/* The job's keeper, or 0. A keeper must not ask of its own job, since that would drop the lock. */
pid_t store_keeper(const char *name);

/* False if this machine is not that job's head. */
bool store_load(const char *name, struct job_ledger *ledger);
/* The same, with the record brought in line with whether a keeper lives. */
bool store_look(const char *name, struct job_ledger *ledger);
bool store_save(struct job_ledger *ledger);
void store_set_state(struct job_record *record, const char *state);
/* The jobs whose head this is, and those whose ranks run here. */
struct list_reply store_list(void);

/* NULL forgets it. */
void store_note_head(const char *name, const struct job_contact *head);
const char *store_heads_folder(void);
/* For one job, or with NULL for all. */
struct job_contacts store_heads(const char *name);

/* For an agent: ends what an earlier start of the job has left here, and shows the job as running
 * until store_leave. Returns NULL, or what went wrong. */
const char *store_join(const struct job_ledger *ledger, const struct job_contact *head);
void store_leave(void);
/* Ends the ranks of that job. Returns NULL, or what went wrong. */
const char *store_end_ranks(const char *name, int64_t started_ms, bool *found);
/* Ends the job's keeper likewise. */
const char *store_end_keeper(const char *name, bool *found);

void store_leave_word_to_stop(const char *name);
/* A job's first try takes the word away, since it was meant for an earlier job. */
bool store_has_word_to_stop(const struct job_ledger *ledger);
