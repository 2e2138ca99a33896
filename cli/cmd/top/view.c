/* From the nodes' samples to communicators, who waits for whom, and what is wrong. */
#include "cmd/top/top.h"

#include <stdlib.h>

/* A page is written ten times a second. */
#define FROZEN_SECONDS 2.0
/* A call that has run this long is waiting, and not merely busy. */
#define WAITING_SECONDS 1.0

/* Several processes may report the same one. */
void top_add_problem(struct top_view *view, const char *text) {
    (void)ARRAY_PUT(view->problems, text);
    view->degraded = true;
}

static const struct top_report *find_namespace(struct top_reports reports, const char *namespace) {
    ARRAY_EACH (report, reports)
        if (!report->error && strcmp(report->now.namespace, namespace) == 0)
            return report;
    return NULL;
}

static const struct top_report *first_to_list(struct top_reports reports, const char *process) {
    ARRAY_EACH (report, reports)
        if (ARRAY_FIND(report->now.processes, process))
            return report;
    return NULL;
}

static void add_rates(struct top_rank *rank, const struct sample_process *earlier) {
    const struct sample_rank *now = &rank->sample;
    ARRAY_EACH (before, earlier->ranks) {
        double seconds = now->at - before->at;
        if (before->rank != now->rank || strcmp(before->id, now->id) != 0 || seconds <= 0)
            continue;
        rank->calls_per_second = CLI_BOX(double, (double)(now->calls - before->calls) / seconds);
        rank->busy = CLI_BOX(double, MIN((now->busy_seconds - before->busy_seconds) / seconds, 1));
    }
}

static enum top_state state_of(const struct sample_process *process, const struct top_rank *rank) {
    if (*rank->sample.error)
        return TOP_FAILED;
    if (process->silent_seconds > FROZEN_SECONDS)
        return TOP_FROZEN;
    if (rank->sample.running && rank->sample.seconds > WAITING_SECONDS)
        return TOP_WAITING;
    return rank->sample.running || top_or_zero(rank->calls_per_second) > 0 ? TOP_ACTIVE : TOP_IDLE;
}

static void add_process(struct top_view *view, const struct top_report *report,
                        const struct sample_process *process, const char *node) {
    static const char *const state_names[] = {[TOP_IDLE] = "idle",
                                              [TOP_ACTIVE] = "active",
                                              [TOP_WAITING] = "waiting",
                                              [TOP_FROZEN] = "frozen",
                                              [TOP_FAILED] = "failed"};
    const struct sample_process *earlier = ARRAY_FIND(report->before.processes, process->id);
    ARRAY_EACH (sample, process->ranks) {
        struct top_comm *comm = ARRAY_PUT(view->communicators, sample->id);
        if (!comm->ranks.count) {
            comm->name = sample->name;
            comm->job = process->job;
            comm->size = sample->size;
        }
        struct top_rank *rank = ARRAY_ADD(comm->ranks);
        *rank = (struct top_rank){.sample = *sample,
                                  .process = process,
                                  .sampled_at = report->now.at,
                                  .node = node,
                                  .pid = process->pid};
        if (earlier)
            add_rates(rank, earlier);
        rank->state = state_of(process, rank);
        rank->state_name = state_names[rank->state];
    }
    if (process->on_management)
        top_add_problem(view, cli_format("%s: %s sends data over the management network",
                                         report->name, process->job));
}

static bool waits_in_collective(const struct top_rank *rank) {
    return rank->state == TOP_WAITING && !rank->sample.is_message;
}

/* An executor knows only which neighbour it needs next. The cause is whoever has yet to come. */
static void find_awaited(struct top_rank *rank, const struct top_comm *comm) {
    struct sample_rank_numbers late = {0};
    ARRAY_EACH (other, comm->ranks)
        if (waits_in_collective(rank) &&
            (other->state == TOP_FROZEN || other->sample.collectives < rank->sample.collectives))
            *ARRAY_ADD(late) = other->sample.rank;
    if (late.count || rank->state != TOP_WAITING)
        rank->sample.waits_for = late;
}

static void judge_rank(struct top_view *view, const struct top_comm *comm,
                       const struct top_rank *rank, double stuck_seconds) {
    const struct sample_rank *sample = &rank->sample;
    const char *who = cli_format("%s: rank %jd on %s", comm->job, sample->rank, rank->node);
    char awaited[BASE_TEXT_MAX] = "";
    ARRAY_EACH (other, sample->waits_for)
        base_append(awaited, sizeof awaited, "%s%jd", *awaited ? ", " : " for rank ", *other);
    if (rank->state == TOP_FAILED)
        top_add_problem(view, cli_format("%s has failed: %s", who, sample->error));
    if (rank->state == TOP_FROZEN)
        top_add_problem(view,
                        cli_format("%s is frozen: its process, %jd, is stopped or gets no time",
                                   who, rank->pid));
    /* A pipeline's stages wait in a receive whenever they have no work. */
    if (waits_in_collective(rank) && sample->seconds >= stuck_seconds)
        top_add_problem(view, cli_format("%s has waited %.0f s%s", who, sample->seconds, awaited));
}

static void add_node(struct top_view *view, struct top_reports reports,
                     const struct top_report *report) {
    struct top_node *node = ARRAY_ADD(view->nodes);
    *node = (struct top_node){.name = report->name,
                              .error = report->error,
                              .gpus = report->now.gpus,
                              .hidden_processes = report->now.hidden};
    if (report->error)
        top_add_problem(view, cli_format("%s: %s", node->name, report->error));
    else
        top_add_halves(view, node, report);
    /* A GPU under load meets its power cap as a matter of course. */
    ARRAY_EACH (gpu, node->gpus)
        ARRAY_EACH (reason, gpu->throttled)
            if (strcmp(*reason, "power_cap") != 0)
                top_add_problem(view, cli_format("%s: GPU %jd is throttled (%s)", node->name,
                                                 gpu->gpu, *reason));
    /* Emulated nodes see each other's processes, and a container may have a network of its own. */
    ARRAY_EACH (process, report->now.processes) {
        const struct top_report *home = find_namespace(reports, process->namespace);
        if (home == report)
            add_process(view, report, process, node->name);
        else if (!home && first_to_list(reports, process->id) == report)
            add_process(view, report, process, process->host);
    }
}

static void add_slow_node(struct top_view *view, const struct top_comm *comm,
                          const struct top_rank *rank) {
    const struct top_node *node = ARRAY_FIND(view->nodes, rank->node);
    struct top_slow_node *slow = ARRAY_PUT(view->slow_nodes, rank->node);
    if (*rank->delay > slow->delay)
        *slow = (struct top_slow_node){.node = rank->node,
                                       .job = comm->job,
                                       .communicator = comm->id,
                                       .rank = rank->sample.rank,
                                       .delay = *rank->delay,
                                       .gpus = node ? node->gpus : (struct sample_gpus){0}};
}

static int by_rank(const void *a, const void *b) {
    int64_t first = ((const struct top_rank *)a)->sample.rank;
    int64_t second = ((const struct top_rank *)b)->sample.rank;
    return (first > second) - (first < second);
}

struct top_view top_view_make(struct top_reports reports, double stuck_seconds) {
    struct top_view view = {0};
    ARRAY_EACH (report, reports)
        add_node(&view, reports, report);
    ARRAY_EACH (comm, view.communicators) {
        qsort(comm->ranks.items, comm->ranks.count, sizeof *comm->ranks.items, by_rank);
        ARRAY_EACH (rank, comm->ranks) {
            find_awaited(rank, comm);
            judge_rank(&view, comm, rank, stuck_seconds);
        }
        top_find_stragglers(comm);
        ARRAY_EACH (rank, comm->ranks)
            if (rank->is_slow)
                add_slow_node(&view, comm, rank);
    }
    return view;
}
