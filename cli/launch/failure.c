/* How a job fails, and which node went first. */
#include "launch/private.h"

#include <sys/wait.h>

#include "telemetry/telemetry.h"

/* After a failure, for the other ranks to say what they saw of it. */
#define REPORTING_TIME (SECOND / 2)
/* A request may take this long, however short BRAID_TIMEOUT is. */
#define LEAST_PATIENCE (10 * SECOND)
/* A kept job's agents may first have to end an earlier start, and to empty the page cache. */
#define KEPT_PATIENCE (90 * SECOND)
/* A rank that has gone on for this long after an error did not fail of it. */
#define ACCUSATION_LIFE (60 * SECOND)

static int64_t grace_of(const struct launcher *launcher) {
    return launcher->job->service ? JOB_SERVICE_GRACE : JOB_GRACE;
}

void launch_end_job(struct launcher *launcher, int status, int64_t delay) {
    if (launcher->status != LAUNCH_GO_ON)
        return;
    launcher->status = status;
    launcher->terminate_at = base_now() + delay;
    launcher->give_up_at = launcher->terminate_at + 4 * grace_of(launcher);
}

void launch_blame(struct launcher *launcher, enum launch_weight weight,
                  const struct launch_node *node, int status, const char *why) {
    struct launch_cause *cause = &launcher->cause;
    bool is_first = launcher->status == LAUNCH_GO_ON;
    if (!is_first && (!cause->weight || weight <= cause->weight))
        return;
    launch_end_job(launcher, status, REPORTING_TIME);
    launcher->status = status;
    *cause = (struct launch_cause){.weight = weight, .node = node};
    base_format(cause->why, sizeof cause->why, "%s", why);
}

bool launch_fail_job(struct launcher *launcher, const struct launch_node *node, const char *why) {
    if (!launcher->terminated_at)
        launch_blame(launcher, LAUNCH_CERTAIN, node, CLI_FAULT, why);
    return false;
}

/* The library writes a peer as "rank 2 (host spark2, pid 4244)". */
struct launch_node *launch_find_accused(const struct launcher *launcher,
                                        const struct launch_node *teller, const char *error,
                                        size_t size) {
    struct launch_node *accused = NULL;
    LAUNCH_EACH (node, launcher) {
        char name[BASE_TEXT_MAX];
        base_format(name, sizeof name, "(host %s, ", node->facts.hostname);
        const char *at = node == teller ? NULL : memmem(error, size, name, strlen(name));
        if (at) {
            accused = node;
            size = (size_t)(at - error); /* the first that is named counts */
        }
    }
    return accused;
}

/* A container's first process cannot die of its own signal, so it exits as a shell would. */
static int signal_of(const struct launcher *launcher, int wait_status) {
    if (WIFSIGNALED(wait_status))
        return WTERMSIG(wait_status);
    bool is_kill = launcher->job->image && WEXITSTATUS(wait_status) == 128 + SIGKILL;
    return is_kill ? SIGKILL : 0;
}

void launch_take_exit(struct launcher *launcher, const struct launch_node *node, uint32_t rank,
                      int wait_status) {
    int number = signal_of(launcher, wait_status);
    int status = number ? 128 + number : WEXITSTATUS(wait_status);
    if (status == 0 && !launcher->job->service)
        return;
    /* Docker is slow to tell of a killed container. No SIGKILL is ours before the grace is spent.
     */
    bool is_late_news = number == SIGKILL && launcher->job->image &&
                        base_now() < launcher->terminated_at + grace_of(launcher);
    if (launcher->terminated_at && !is_late_news)
        return;
    const char *why = cli_format("rank %u on %s %s", rank, node->remote->name,
                                 cli_ending_text(number ? number : wait_status));
    status = status ? status : CLI_FAULT;
    /* Programs abort when they have lost a peer, and may kill themselves. */
    if (node->accused && base_now() < node->accused_at + ACCUSATION_LIFE)
        launch_blame(
            launcher, LAUNCH_HEARSAY, node->accused, status,
            cli_format("%s, after an error that names %s", why, node->accused->remote->name));
    else
        launch_blame(launcher, number == SIGKILL ? LAUNCH_CERTAIN : LAUNCH_FIRST_HAND, node, status,
                     why);
}

void launch_tell_cause(struct launcher *launcher) {
    const struct launch_cause *cause = &launcher->cause;
    const struct launch_job *job = launcher->job;
    if (!cause->weight)
        return;
    cli_say("%s", cause->why);
    struct job_failure failure = {.node = cause->node ? cause->node->remote->name : NULL,
                                  .why = cause->why,
                                  .at_ms = cli_time_ms()};
    if (job->ledger)
        job->ledger->record.failure = cli_copy(&failure, sizeof failure);
    const char *folder = cli_state_folder(TELEMETRY_FAILURES);
    const char *text =
        cli_format("%s: job %s, of %u ranks on %u nodes: %s\n", cli_time_text(failure.at_ms),
                   job->name, launcher->ranks, launcher->count, cause->why);
    if (folder)
        cli_file_write(cli_format("%s/launcher.txt", folder), text, strlen(text), 0644);
}

bool launch_ask(struct launcher *launcher) {
    struct remote *remote = launcher->job->remote;
    int64_t least = launcher->job->ledger ? KEPT_PATIENCE : LEAST_PATIENCE;
    remote->hushed = true;
    (void)remote_ask(remote, NULL, false, EACH_ITS_OWN,
                     MAX(setting_number(SETTING_TIMEOUT) * SECOND, least));
    if (remote->interruption)
        launch_end_job(launcher, 128 + remote->interruption, 0);
    LAUNCH_EACH (node, launcher)
        if (node->remote->fault)
            launch_fail_job(launcher, node,
                            cli_format("lost %s: %s", node->remote->name,
                                       node->remote->fault + strlen(REMOTE_LOST)));
    return launcher->status == LAUNCH_GO_ON;
}
