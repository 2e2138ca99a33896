/* Whether a service is ready, has failed or hangs, by what its nodes report. Until it is ready, a
 * rank may rightly wait for a long time: its peers load weights and compile kernels. */
#include "launch/private.h"

/* A later start may take this many times `stuck_seconds`, beyond twice what the first took. */
enum { START_PATIENCE = 10 };

static struct {
    int64_t alive_at; /* when it last answered, or made a call */
    uint64_t calls;
    bool has_warned; /* of a mistaken check */
} health;

static struct job_report report_of(const struct launch_node *node) {
    struct job_report report;
    bool is_good = node->report && !schema_unpack(&job_report_schema, node->report, &report);
    return is_good ? report : (struct job_report){0};
}

void launch_become_ready(struct launcher *launcher) {
    launcher->ready_at = health.alive_at = base_now();
    launch_end_line(launcher);
    if (launcher->job->ready)
        launcher->job->ready(launcher->job->listener);
}

static void find_errors(struct launcher *launcher, const struct launch_node *node) {
    ARRAY_EACH (process, report_of(node).processes) {
        ARRAY_EACH (rank, process->ranks) {
            if (!*rank->error)
                continue;
            const struct launch_node *accused =
                launch_find_accused(launcher, node, rank->error, strlen(rank->error));
            launch_blame(
                launcher, accused ? LAUNCH_HEARSAY : LAUNCH_FIRST_HAND, accused ? accused : node,
                CLI_FAULT,
                cli_format("a communicator failed on %s: %s", node->remote->name, rank->error));
        }
    }
}

/* The node whose rank of that communicator has started the fewest collectives, or has stopped. */
static const struct launch_node *find_late(const struct launcher *launcher,
                                           const struct sample_rank *waiting) {
    const struct launch_node *late = NULL;
    int64_t fewest = waiting->collectives;
    LAUNCH_EACH (node, launcher) {
        ARRAY_EACH (process, report_of(node).processes) {
            ARRAY_EACH (rank, process->ranks) {
                int64_t count = process->silent_seconds > 1 ? -1 : rank->collectives;
                if (strcmp(rank->id, waiting->id) != 0 || count >= fewest)
                    continue;
                late = node;
                fewest = count;
            }
        }
    }
    return late;
}

static void blame_stuck_call(struct launcher *launcher, const struct launch_node *node,
                             const struct sample_rank *rank) {
    const struct launch_node *late = find_late(launcher, rank);
    const char *why =
        cli_format("%s has been in %s for %.0f s", node->remote->name, rank->call, rank->seconds);
    if (late && late != node)
        why = cli_format("%s hangs: %s, waiting for it", late->remote->name, why);
    launch_blame(launcher, LAUNCH_FIRST_HAND, late ? late : node, CLI_FAULT, why);
}

/* A send or a receive may wait for ever: that is how a pipeline's stage idles. */
static void find_hangs(struct launcher *launcher, const struct launch_node *node, double limit) {
    ARRAY_EACH (process, report_of(node).processes) {
        if (process->ranks.count && process->silent_seconds > limit)
            launch_blame(launcher, LAUNCH_FIRST_HAND, node, CLI_FAULT,
                         cli_format("%s hangs: its process %jd has not run for %.0f s",
                                    node->remote->name, process->pid, process->silent_seconds));
        ARRAY_EACH (rank, process->ranks)
            if (rank->running && !rank->is_message && rank->seconds > limit &&
                process->silent_seconds <= 1)
                blame_stuck_call(launcher, node, rank);
    }
}

/* A server with a long queue is slow to answer, but its ranks go on making calls. So may idle ranks
 * whose server has gone. */
static void note_life(const struct job_report *first) {
    uint64_t calls = 0;
    ARRAY_EACH (process, first->processes)
        ARRAY_EACH (rank, process->ranks)
            calls += (uint64_t)rank->calls;
    if (first->answers || (calls != health.calls && !first->is_closed))
        health.alive_at = base_now();
    health.calls = calls;
}

static void judge_first_node(struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    const struct launch_node *node = launcher->nodes;
    struct job_report report = report_of(node);
    int64_t limit = job->service->stuck_seconds;
    int64_t first_took = job->ledger->ready_seconds;
    note_life(&report);
    int64_t waited =
        (base_now() - (launcher->ready_at ? health.alive_at : launcher->started_at)) / SECOND;
    if (report.is_mistaken && !launcher->ready_at && !health.has_warned) {
        launch_end_line(launcher);
        cli_say("warning: the server gives %s, and is not ready until it gives one of 2xx",
                report.complaint);
        health.has_warned = true;
    }
    if (!report.complaint || !limit)
        return;
    /* A stuck collective says more, and so gets a moment longer to be reported. */
    if (launcher->ready_at && waited > limit + 2)
        launch_blame(launcher, LAUNCH_FIRST_HAND, node, CLI_FAULT,
                     cli_format("%s has answered no request for %jd s: %s", node->remote->name,
                                waited, report.complaint));
    if (!launcher->ready_at && first_took && waited > 2 * first_took + START_PATIENCE * limit)
        launch_blame(launcher, LAUNCH_FIRST_HAND, NULL, CLI_FAULT,
                     cli_format("it is not ready after %jd s, where its first start took %jd s: %s",
                                waited, first_took, report.complaint));
}

void launch_take_report(struct launcher *launcher, struct launch_node *node,
                        const struct channel_frame *frame) {
    const struct launch_service *service = launcher->job->service;
    if (!service || launcher->terminated_at)
        return;
    json_decref(node->report);
    node->report = json_loadb(frame->bytes, frame->size, 0, NULL);
    uint32_t mark = cli_keep_mark();
    find_errors(launcher, node);
    if (launcher->ready_at && service->stuck_seconds &&
        base_now() > launcher->ready_at + service->stuck_seconds * SECOND)
        find_hangs(launcher, node, (double)service->stuck_seconds);
    if (node == launcher->nodes && launcher->started_at)
        judge_first_node(launcher);
    bool answers = report_of(node).answers;
    cli_keep_release(mark);
    if (answers && launcher->started_at && !launcher->ready_at && launcher->status == LAUNCH_GO_ON)
        launch_become_ready(launcher);
}
