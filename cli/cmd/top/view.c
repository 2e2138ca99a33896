/* From the nodes' reports to communicators, who waits for whom, and what is wrong. */
#include "cmd/top/top.h"

#include <stdarg.h>

/* A page is written ten times a second. */
#define FROZEN_SECONDS 2.0
/* A call that has run this long is waiting, and not merely busy. */
#define WAITING_SECONDS 1.0
/* How much less of its time a straggler spends in calls than every other rank. */
#define STRAGGLER_MARGIN 0.25

PRINTF_LIKE(2, 3)
static void add_problem(json_t *view, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    json_t *text = json_vsprintf(format, arguments);
    va_end(arguments);
    if (text && !cli_json_lists(json_object_get(view, "problems"), json_string_value(text)))
        json_array_append(json_object_get(view, "problems"), text);
    json_decref(text);
}

static void copy_members(json_t *to, const json_t *from, const char *const *keys) {
    for (; *keys; keys++) {
        json_t *value = json_object_get(from, *keys);
        json_object_set(to, *keys, value ? value : json_null());
    }
}
#define COPY_MEMBERS(to, from, ...) copy_members(to, from, (const char *[]){__VA_ARGS__, NULL})

/* Emulated nodes see each other's processes, and a container may have a network of its own. */
static const json_t *home_of(const json_t *reports, const json_t *process) {
    const json_t *home = top_find(reports, process, "namespace");
    JSON_EACH (report, reports)
        if (!home && top_find(json_object_get(report, "processes"), process, "id"))
            home = report;
    return home;
}

static const char *state_of(const json_t *process, const json_t *rank) {
    if (*cli_text_at(rank, "error"))
        return "failed";
    if (top_real_at(process, "silent_seconds") > FROZEN_SECONDS)
        return "frozen";
    if (cli_flag_at(rank, "running") && top_real_at(rank, "seconds") > WAITING_SECONDS)
        return "waiting";
    return cli_flag_at(rank, "running") || top_real_at(rank, "calls_per_second") > 0 ? "active"
                                                                                     : "idle";
}

static void add_rank(json_t *view, const char *node, const json_t *process, const json_t *seen) {
    json_t *comms = json_object_get(view, "communicators");
    json_t *comm = top_find(comms, seen, "id");
    if (!comm) {
        json_array_append_new(comms, comm = json_pack("{s[] sn}", "ranks", "straggler"));
        COPY_MEMBERS(comm, seen, "id", "name", "size");
        COPY_MEMBERS(comm, process, "job");
    }
    json_t *rank = json_pack("{ss ss}", "node", node, "state", state_of(process, seen));
    COPY_MEMBERS(rank, process, "pid");
    COPY_MEMBERS(rank, seen, "rank", "call", "is_message", "seconds", "calls", "collectives",
                 "calls_per_second", "busy", "busy_seconds", "waits_for", "error");
    json_t *ranks = json_object_get(comm, "ranks");
    size_t at = 0;
    while (at < json_array_size(ranks) &&
           cli_number_at(json_array_get(ranks, at), "rank") < cli_number_at(rank, "rank"))
        at++;
    json_array_insert_new(ranks, at, rank);
}

static bool is_in(const json_t *rank, const char *state) {
    return strcmp(cli_text_at(rank, "state"), state) == 0;
}

/* An executor knows only which neighbour it needs next. The cause is whoever has yet to come. */
static void find_awaited(json_t *rank, const json_t *ranks) {
    json_t *late = json_array();
    JSON_EACH (other, is_in(rank, "waiting") && !cli_flag_at(rank, "is_message") ? ranks : NULL)
        if (is_in(other, "frozen") ||
            cli_number_at(other, "collectives") < cli_number_at(rank, "collectives"))
            json_array_append(late, json_object_get(other, "rank"));
    if (json_array_size(late) || !is_in(rank, "waiting"))
        json_object_set(rank, "waits_for", late);
    json_decref(late);
}

/* The others sit in their calls until it arrives, so it is the one that spends least time there. */
static void find_straggler(json_t *comm) {
    const json_t *ranks = json_object_get(comm, "ranks");
    const json_t *least = NULL;
    JSON_EACH (rank, ranks) {
        if (!json_is_real(json_object_get(rank, "busy")) && !is_in(rank, "frozen"))
            return;
        if (!least || top_real_at(rank, "busy") < top_real_at(least, "busy"))
            least = rank;
    }
    JSON_EACH (rank, ranks)
        if (rank != least &&
            top_real_at(rank, "busy") < top_real_at(least, "busy") + STRAGGLER_MARGIN)
            return;
    if (json_array_size(ranks) > 1)
        json_object_set(comm, "straggler", json_object_get(least, "rank"));
}

static void judge_rank(json_t *view, const json_t *comm, const json_t *rank, double patience) {
    char who[BASE_TEXT_MAX];
    char awaited[BASE_TEXT_MAX] = "";
    base_format(who, sizeof who, "%s: rank %jd on %s", cli_text_at(comm, "job"),
                (intmax_t)cli_number_at(rank, "rank"), cli_text_at(rank, "node"));
    JSON_EACH (other, json_object_get(rank, "waits_for"))
        base_append(awaited, sizeof awaited, "%s%jd", other_at ? ", " : " for rank ",
                    (intmax_t)json_integer_value(other));
    if (is_in(rank, "failed"))
        add_problem(view, "%s has failed: %s", who, cli_text_at(rank, "error"));
    if (is_in(rank, "frozen"))
        add_problem(view, "%s is frozen: its process, %jd, is stopped or gets no time", who,
                    (intmax_t)cli_number_at(rank, "pid"));
    /* A pipeline's stages wait in a receive whenever they have no work. */
    if (is_in(rank, "waiting") && !cli_flag_at(rank, "is_message") &&
        top_real_at(rank, "seconds") >= patience)
        add_problem(view, "%s has waited %.0f s%s", who, top_real_at(rank, "seconds"), awaited);
}

static void add_half(json_t *view, json_t *node, const json_t *report, const json_t *seen) {
    const char *name = cli_text_at(node, "name");
    const char *device = cli_text_at(seen, "device");
    bool for_data =
        cli_flag_at(seen, "carrier") && (cli_flag_at(seen, "rdma") || *cli_text_at(seen, "port"));
    bool out = false;
    int64_t failovers = 0;
    JSON_EACH (process, json_object_get(report, "processes")) {
        const json_t *used = top_find(json_object_get(process, "devices"), seen, "device");
        if (strcmp(cli_text_at(process, "namespace"), cli_text_at(report, "namespace")) != 0)
            continue;
        for_data |= cli_flag_at(used, "for_data");
        out |= cli_flag_at(used, "out");
        failovers += cli_number_at(used, "failovers");
    }
    if (out)
        add_problem(view, "%s: %s is out, %s; traffic goes another way", name, device,
                    cli_flag_at(seen, "carrier") ? "though it has carrier" : "with no carrier");
    if (!for_data)
        return;
    json_t *half = json_deep_copy(seen);
    json_object_set_new(half, "out", json_boolean(out));
    cli_set_number(half, "failovers", failovers);
    json_array_append_new(json_object_get(node, "halves"), half);
    if (cli_number_at(seen, "new_errors"))
        add_problem(view, "%s: %s has had %jd new errors", name, device,
                    (intmax_t)cli_number_at(seen, "new_errors"));
}

static void add_node(json_t *view, const json_t *reports, const json_t *report) {
    const char *name = cli_text_at(report, "name");
    json_t *node = json_pack("{ss s[] s[] sI}", "name", name, "halves", "gpus", "hidden_processes",
                             (json_int_t)cli_number_at(report, "hidden"));
    json_array_append_new(json_object_get(view, "nodes"), node);
    COPY_MEMBERS(node, report, "error");
    if (json_object_get(report, "error"))
        add_problem(view, "%s: %s", name, cli_text_at(report, "error"));
    JSON_EACH (half, json_object_get(report, "halves"))
        add_half(view, node, report, half);
    JSON_EACH (gpu, json_object_get(report, "gpus")) {
        json_array_append(json_object_get(node, "gpus"), gpu);
        /* A GPU under load meets its power cap as a matter of course. */
        JSON_EACH (reason, json_object_get(gpu, "throttled"))
            if (json_is_string(reason) && strcmp(json_string_value(reason), "power_cap") != 0)
                add_problem(view, "%s: GPU %jd is throttled (%s)", name,
                            (intmax_t)cli_number_at(gpu, "gpu"), json_string_value(reason));
    }
    JSON_EACH (process, json_object_get(report, "processes")) {
        if (home_of(reports, process) != report)
            continue;
        bool at_home = top_find(reports, process, "namespace");
        JSON_EACH (rank, json_object_get(process, "ranks"))
            add_rank(view, at_home ? name : cli_text_at(process, "host"), process, rank);
        if (cli_flag_at(process, "on_management"))
            add_problem(view, "%s: %s sends data over the management network", name,
                        cli_text_at(process, "job"));
    }
}

json_t *top_view_make(const json_t *reports, double patience) {
    json_t *view =
        json_pack("{sb s[] s[] s[]}", "degraded", false, "problems", "communicators", "nodes");
    JSON_EACH (report, reports)
        add_node(view, reports, report);
    JSON_EACH (comm, json_object_get(view, "communicators")) {
        const json_t *ranks = json_object_get(comm, "ranks");
        JSON_EACH (rank, ranks) {
            find_awaited(rank, ranks);
            judge_rank(view, comm, rank, patience);
        }
        find_straggler(comm);
    }
    json_object_set_new(view, "degraded",
                        json_boolean(json_array_size(json_object_get(view, "problems"))));
    return view;
}
