/* What the files of the agent's part in a job share. */
#pragma once

#include "agent/node.h"

/* Beyond this, the ranks wait for the launcher to take their output. */
enum { JOB_BACKLOG_MAX = 1 << 20 };

/* job_output.c: one of a rank's two streams */

struct job_output {
    int fd;
    enum channel_kind kind;
    uint32_t rank;
    struct queue held;  /* the start of a line */
    int64_t held_since; /* or 0 */
    bool is_open;       /* part of that line has been sent */
    bool awaits_mark;   /* nothing is sent before JOB_RUNNING_MARK */
};

/* Reads once, and returns whether anything came. At the mark it sends CHANNEL_RUNNING. */
bool job_output_read(struct job_output *output, struct channel *channel);
/* Sends the whole lines, and by `flush` a line that has been waiting for its end. */
void job_output_send(struct job_output *output, struct channel *channel, enum job_flush flush);
/* Sends all that is left, and ends the line. */
void job_output_finish(struct job_output *output, struct channel *channel);

/* job_docker.c */

/* Returns NULL, or what went wrong. */
const char *job_docker_open(const struct job_request *request, struct job_docker *docker);
/* Whether that is what `docker run` says when it may not raise a limit. */
bool job_docker_refused_limit(const struct queue *errors);
/* Takes JOB_MEMLOCK_FLAG out of a command. False if it is not there. */
bool job_docker_drop_limit(struct texts *command);
/* Kills and removes the job's containers, however they stand. */
void job_docker_kill(const struct job_docker *docker);

/* job_memory.c */

void job_memory_uncache(struct texts folders);
/* Returns NULL, or how the node has fallen below the floor. */
const char *job_memory_lack(int64_t floor);

/* job_report.c */

/* Starts the thread that makes the check. Returns NULL, or what went wrong. */
const char *job_check_start(const struct job_request *request);
/* Sends CHANNEL_REPORT. Returns whether one of the job's communicators has failed. `pages` is
 * the containers' folder for them, or NULL. */
bool job_report_send(struct channel *channel, const struct job_request *request, const char *pages);
