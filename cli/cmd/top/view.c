/* From the nodes' samples to communicators, who waits for whom, and what is wrong. */
#include "cmd/top/top.h"

#include <stdlib.h>

/* A page is written ten times a second. */
#define FROZEN_SECONDS 2.0
/* A call that has run this long is waiting, and not merely busy. */
#define WAITING_SECONDS 1.0
/* How much less of its time a straggler spends in calls than every other rank. */
#define STRAGGLER_MARGIN 0.25

/* Several processes may report the same one. */
static void add_problem(struct top_view *view, const char *text) {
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
        *rank = (struct top_rank){.sample = *sample, .node = node, .pid = process->pid};
        if (earlier)
            add_rates(rank, earlier);
        rank->state = state_of(process, rank);
        rank->state_name = state_names[rank->state];
    }
    if (process->on_management)
        add_problem(view, cli_format("%s: %s sends data over the management network", report->name,
                                     process->job));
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

/* The others sit in their calls until it arrives, so it is the one that spends least time there. */
static const int64_t *find_straggler(const struct top_comm *comm) {
    const struct top_rank *least = comm->ranks.items;
    if (comm->ranks.count < 2)
        return NULL;
    ARRAY_EACH (rank, comm->ranks) {
        if (!rank->busy && rank->state != TOP_FROZEN)
            return NULL;
        if (top_or_zero(rank->busy) < top_or_zero(least->busy))
            least = rank;
    }
    ARRAY_EACH (rank, comm->ranks)
        if (rank != least && top_or_zero(rank->busy) < top_or_zero(least->busy) + STRAGGLER_MARGIN)
            return NULL;
    return &least->sample.rank;
}

bool top_is_straggler(const struct top_comm *comm, const struct top_rank *rank) {
    return comm->straggler && *comm->straggler == rank->sample.rank;
}

static void judge_rank(struct top_view *view, const struct top_comm *comm,
                       const struct top_rank *rank, double stuck_seconds) {
    const struct sample_rank *sample = &rank->sample;
    const char *who = cli_format("%s: rank %jd on %s", comm->job, sample->rank, rank->node);
    char awaited[BASE_TEXT_MAX] = "";
    ARRAY_EACH (other, sample->waits_for)
        base_append(awaited, sizeof awaited, "%s%jd", *awaited ? ", " : " for rank ", *other);
    if (rank->state == TOP_FAILED)
        add_problem(view, cli_format("%s has failed: %s", who, sample->error));
    if (rank->state == TOP_FROZEN)
        add_problem(view, cli_format("%s is frozen: its process, %jd, is stopped or gets no time",
                                     who, rank->pid));
    /* A pipeline's stages wait in a receive whenever they have no work. */
    if (waits_in_collective(rank) && sample->seconds >= stuck_seconds)
        add_problem(view, cli_format("%s has waited %.0f s%s", who, sample->seconds, awaited));
}

static void add_half(struct top_view *view, struct top_node *node, const struct top_report *report,
                     const struct sample_device *now) {
    struct top_half half = {.sample = *now};
    bool for_data = now->carrier && (now->rdma || *now->port);
    ARRAY_EACH (process, report->now.processes) {
        const struct sample_use *use = ARRAY_FIND(process->devices, now->device);
        if (!use || strcmp(process->namespace, report->now.namespace) != 0)
            continue;
        for_data |= use->for_data;
        half.out |= use->out;
        half.failovers += use->failovers;
        half.loss = MAX(half.loss, use->loss);
    }
    if (half.loss > 0)
        add_problem(view, cli_format("%s: a path through %s loses %.1f%% of its packets",
                                     node->name, now->device, 100 * half.loss));
    if (half.out)
        add_problem(view, cli_format("%s: %s is out, %s; traffic goes another way", node->name,
                                     now->device,
                                     now->carrier ? "though it has carrier" : "with no carrier"));
    if (!for_data)
        return;
    const struct sample_device *before = ARRAY_FIND(report->before.devices, now->device);
    double seconds = report->now.at - report->before.at;
    if (before && seconds > 0) {
        half.tx_rate = (double)MAX(now->tx_bytes - before->tx_bytes, 0) / seconds;
        half.rx_rate = (double)MAX(now->rx_bytes - before->rx_bytes, 0) / seconds;
        half.new_errors = MAX(now->errors - before->errors, 0);
    }
    *ARRAY_ADD(node->halves) = half;
    if (half.new_errors)
        add_problem(view, cli_format("%s: %s has had %jd new errors", node->name, now->device,
                                     half.new_errors));
}

static void add_node(struct top_view *view, struct top_reports reports,
                     const struct top_report *report) {
    struct top_node *node = ARRAY_ADD(view->nodes);
    *node = (struct top_node){.name = report->name,
                              .error = report->error,
                              .gpus = report->now.gpus,
                              .hidden_processes = report->now.hidden};
    if (report->error)
        add_problem(view, cli_format("%s: %s", node->name, report->error));
    ARRAY_EACH (device, report->now.devices)
        add_half(view, node, report, device);
    /* A GPU under load meets its power cap as a matter of course. */
    ARRAY_EACH (gpu, node->gpus)
        ARRAY_EACH (reason, gpu->throttled)
            if (strcmp(*reason, "power_cap") != 0)
                add_problem(view, cli_format("%s: GPU %jd is throttled (%s)", node->name, gpu->gpu,
                                             *reason));
    /* Emulated nodes see each other's processes, and a container may have a network of its own. */
    ARRAY_EACH (process, report->now.processes) {
        const struct top_report *home = find_namespace(reports, process->namespace);
        if (home == report)
            add_process(view, report, process, node->name);
        else if (!home && first_to_list(reports, process->id) == report)
            add_process(view, report, process, process->host);
    }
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
        comm->straggler = find_straggler(comm);
    }
    return view;
}
