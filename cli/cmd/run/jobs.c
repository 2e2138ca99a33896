/* `braid status`, `logs` and `stop`. */
#include "cmd/run/run.h"

#include "service/service.h"

static struct remote remote;

SCHEMA(status_report, STRUCT(job_records, jobs), TEXTS(unreachable));

/* NULL if none is given. */
static const char *parse_name(const struct cli_syntax *syntax, int argc, char **argv) {
    struct texts names = cli_parse(syntax, argc, argv);
    if (names.count && !service_name_is_valid(names.items[0]))
        cli_refuse("'%s' is no job's name", names.items[0]);
    if (names.count > 1)
        cli_refuse("name one job, not also '%s'", names.items[1]);
    return names.count ? names.items[0] : NULL;
}

static int connect_for(const char *name, bool only_reads) {
    remote_defer_signals(&remote, 0);
    remote.agent_grace = JOB_GRACE;
    return service_connect(&remote, name, only_reads);
}

static int finish(int status) {
    remote_close(&remote);
    if (remote.interruption)
        cli_end_by_signal(remote.interruption);
    return status;
}

static int refuse_name(const char *name) {
    return CLI_FAIL(CLI_FAULT, "no job is called %s%s; `braid status` lists them", name,
                    remote_count_faults(&remote) ? " on the nodes that answer" : "");
}

static const char *age_of(int64_t time_ms) {
    int64_t seconds = MAX(cli_time_ms() - time_ms, 0) / 1000;
    if (seconds < 120)
        return cli_format("%jd s", seconds);
    if (seconds < 120 * 60)
        return cli_format("%jd min", seconds / 60);
    return seconds < 48 * 3600 ? cli_format("%jd h", seconds / 3600)
                               : cli_format("%jd days", seconds / (24 * 3600));
}

static const char *state_of(const struct job_record *job) {
    if (job->exit)
        return cli_format("exited with status %jd", *job->exit);
    return strcmp(job->state, "lost") == 0 ? "its keeper was killed" : job->state;
}

static void print_detail(const char *text) {
    printf("  %s\n", cli_printable(text));
}

static void print_job(const struct job_record *job, int width) {
    const struct job_failure *failure = job->failure;
    const char *kind = job->service ? "service" : "job";
    printf("%-*s  %-7s  %-22s  %8s  %8jd  %s\n", width, cli_printable(job->name), kind,
           cli_printable(state_of(job)), age_of(job->since_ms), job->restarts,
           cli_printable(texts_join(job->nodes, ",")));
    if (job->url && job->running)
        print_detail(job->url);
    if (job->at_boot && job->running)
        print_detail("it starts at boot");
    if (!job->has_log && job->head)
        print_detail(cli_format("it is run from %s", job->head));
    if (failure)
        print_detail(cli_format("%s ago%s: %s", age_of(failure->at_ms),
                                failure->node ? cli_format(", %s went first", failure->node) : "",
                                failure->why));
    if (job->obstacle)
        print_detail(cli_format("it cannot start yet: %s", job->obstacle));
}

/* Of one job, or for NULL of all. */
static int print_status(const char *name, bool as_json) {
    struct status_report report = {0};
    int width = (int)strlen("NAME");
    ARRAY_EACH (job, service_list(&remote)) {
        if (name && strcmp(job->name, name) != 0)
            continue;
        *ARRAY_ADD(report.jobs) = *job;
        width = MAX(width, (int)strlen(job->name));
    }
    REMOTE_EACH (node, &remote)
        if (node->fault)
            TEXTS_ADD(&report.unreachable, node->name);
    if (name && !report.jobs.count)
        return refuse_name(name);
    if (as_json)
        return cli_json_print(stdout, schema_pack(&status_report_schema, &report));
    if (!report.jobs.count)
        return CLI_FAIL(CLI_OK, "there is no job%s",
                        report.unreachable.count ? " on the nodes that answer" : "");
    printf("%-*s  %-7s  %-22s  %8s  %8s  %s\n", width, "NAME", "KIND", "STATE", "FOR", "RESTARTS",
           "NODES");
    ARRAY_EACH (job, report.jobs)
        print_job(job, width);
    return cli_flush(stdout, "report");
}

int cli_status(int argc, char **argv) {
    static bool json;
    static const struct cli_option options[] = {
        {"--json", "Print JSON", .flag = &json}, REMOTE_OPTIONS(&remote), {0}};
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "[JOB]",
        .help = "List the cluster's jobs and services, with why each last failed.\v"
                "The exit status is 1 if a node does not answer.\n\n"
                "Example:\n  braid status --json llm"};
    const char *name = parse_name(&syntax, argc, argv);
    int status = connect_for(name, true);
    if (status == CLI_OK)
        status = print_status(name, json);
    return finish(remote_count_faults(&remote) ? CLI_FAULT : status);
}

static int print_log(const char *name, bool follow) {
    const struct job_record *chosen = NULL;
    struct job_records jobs = service_list(&remote);
    ARRAY_EACH (job, jobs)
        if (job->has_log && (!chosen || job->started_ms >= chosen->started_ms))
            chosen = job;
    if (name)
        chosen = service_find(jobs, name);
    if (!chosen)
        return name ? refuse_name(name) : CLI_FAIL(CLI_FAULT, "no job has been detached");
    if (!chosen->has_log)
        return CLI_FAIL(CLI_FAULT, "%s is run from %s, and only that machine has its output", name,
                        cli_printable(chosen->head));
    return service_print_log(&remote, chosen, follow);
}

int cli_logs(int argc, char **argv) {
    static bool follow, list, json;
    static const struct cli_option options[] = {
        {"-f --follow", "Go on until the job ends", .flag = &follow},
        {"--list", "List the jobs, as `braid status` does", .flag = &list},
        {"--json", "The same in JSON", .flag = &json},
        REMOTE_OPTIONS(&remote),
        {0}};
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "[JOB]",
        .help = "Print the output of a detached job or a service; with no name, of the latest.\v"
                "Example:\n  braid logs -f vllm"};
    const char *name = parse_name(&syntax, argc, argv);
    int status = connect_for(list || json ? NULL : name, true);
    if (status == CLI_OK)
        status = list || json ? print_status(NULL, json) : print_log(name, follow);
    return finish(status);
}

/* A job in the foreground is someone's to interrupt, so it is stopped only by name. */
static int stop_detached(bool all) {
    struct texts running = {0};
    int status = CLI_OK;
    ARRAY_EACH (job, service_list(&remote))
        if (job->running && (job->has_log || job->service))
            (void)ARRAY_PUT(running, job->name);
    if (running.count > 1 && !all)
        return CLI_FAIL(CLI_USAGE, "several jobs are running (%s); name one, or give --all",
                        texts_quote(running));
    ARRAY_EACH (name, running)
        status |= service_stop(&remote, *name);
    if (!running.count)
        cli_say("no detached job is running%s",
                remote_count_faults(&remote) ? " on the nodes that answer" : "");
    return remote_count_faults(&remote) ? CLI_FAULT : status;
}

int cli_stop(int argc, char **argv) {
    static bool all;
    static const struct cli_option options[] = {
        {"--all", "Stop every detached job and service", .flag = &all},
        REMOTE_OPTIONS(&remote),
        {0}};
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "[JOB]",
        .help =
            "End a job or a service for good, on all its nodes. The name may be left out if only "
            "one is detached.\vExample:\n  braid stop vllm"};
    const char *name = parse_name(&syntax, argc, argv);
    if (name && all)
        cli_refuse("give a name or --all, not both");
    int status = connect_for(name, false);
    if (status == CLI_OK)
        status = name ? service_stop(&remote, name) : stop_detached(all);
    return finish(status);
}
