/* The command line of `braid top`, and its loop. */
#include "cmd/top/top.h"

#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ssh/remote.h"

/* For a node to answer. */
#define PATIENCE (10 * SECOND)

/* One node's samples. */
struct feed {
    struct remote_process *agent; /* or NULL */
    struct remote_process scout;  /* with a pid while it looks for a node that has yet to answer */
    json_t *latest, *previous;
    const char *error; /* why there are not two */
    bool asked;
    int64_t due; /* the reply if `asked`, and otherwise the next request */
    bool fresh;  /* it has reported or failed since the view was last shown */
};

struct top {
    struct remote remote;
    bool once, json, prometheus, local, sudo;
    const char *listen;
    uint32_t interval, stuck;
    int listener;
    struct feed feeds[REMOTE_NODES_MAX];
    struct top_view view;
    struct cluster cluster;   /* as the file has it now */
    const char *cluster_text; /* from which that was read, or "" */
    uint32_t mark;            /* what was kept after it is the view's */
};

/* A node that is lost is tried again, since it may only be restarting. */
static void lose_feed(const struct top *top, struct feed *feed, const char *why) {
    if (feed->agent)
        remote_abandon(feed->agent);
    if (feed->scout.pid)
        remote_abandon(&feed->scout);
    json_decref(feed->latest);
    json_decref(feed->previous);
    *feed = (struct feed){
        .error = why, .fresh = true, .due = base_now() + PATIENCE + top->interval * SECOND};
}

/* `braid up` may run while this does. */
static void reload_cluster(struct top *top) {
    const char *text = cluster_file_text();
    if (top->cluster_text && strcmp(text ? text : "", top->cluster_text) == 0)
        return;
    top->cluster_text = text ? text : "";
    (void)cluster_file_load(&top->cluster);
    top->mark = cli_keep_mark();
}

/* A file of 0.1.0 knows its nodes only by name. */
static const struct cluster_node *find_known(const struct top *top,
                                             const struct remote_node *node) {
    const struct cluster_node *known = cluster_find(&top->cluster, &node->identity);
    return known ? known : ARRAY_FIND(top->cluster.nodes, node->host);
}

static void ask_for_sample(struct top *top, struct remote_node *node, struct feed *feed) {
    const char *fault = node->fault;
    feed->agent = remote_agent(&top->remote, node, top->sudo);
    if (node->fault != fault) /* its text must outlive the view */
        top->mark = cli_keep_mark();
    if (!feed->agent) {
        lose_feed(top, feed, node->fault);
        return;
    }
    struct sample_request wanted = top_request_for(&top->cluster, find_known(top, node));
    json_t *request = remote_request("sample", &sample_request_schema, &wanted);
    const char *line = cli_keep(json_dumps(request, JSON_COMPACT));
    json_decref(request);
    channel_send(&feed->agent->channel, CHANNEL_REQUEST, 0, line, strlen(line));
    feed->asked = true;
    feed->due = base_now() + PATIENCE;
}

static void hear_scout(struct top *top, struct remote_node *node, struct feed *feed) {
    bool is_back = queue_length(&feed->scout.channel.received);
    if (is_back) {
        remote_rejoin(&top->remote, node, top->sudo);
        top->mark = cli_keep_mark(); /* the login must outlive the view */
    }
    lose_feed(top, feed, node->fault ? node->fault : feed->error);
    if (!node->fault)
        feed->due = base_now();
}

static void advance_feed(struct top *top, struct remote_node *node, struct feed *feed) {
    json_t *reply = feed->agent ? remote_take_reply(feed->agent) : NULL;
    bool is_due = base_now() >= feed->due;
    if (reply) {
        json_decref(feed->previous);
        feed->previous = feed->latest;
        feed->latest = reply;
        feed->fresh |= feed->previous != NULL; /* rates need two samples */
        feed->asked = false;
        feed->due = base_now() + top->interval * SECOND;
    } else if (feed->agent && (remote_is_lost(feed->agent) || (feed->asked && is_due))) {
        lose_feed(top, feed, "it does not answer");
        remote_change_way(node);
    } else if (feed->scout.pid) {
        if (feed->scout.status >= 0)
            hear_scout(top, node, feed);
    } else if (is_due && feed->error && remote_is_away(node) &&
               remote_scout(&top->remote, node, &feed->scout)) {
        feed->due = INT64_MAX;
    } else if (is_due) {
        ask_for_sample(top, node, feed);
    }
}

/* Returns whether every node has been heard from, or given up. */
static bool gather(struct top *top) {
    struct remote_process *agents[REMOTE_NODES_MAX];
    int64_t until = base_now() + 200 * MILLISECOND;
    bool all = true;
    for (uint32_t i = 0; i < top->remote.count; i++) {
        struct feed *feed = &top->feeds[i];
        agents[i] = feed->scout.pid ? &feed->scout : feed->agent;
        until = MIN(until, feed->due);
    }
    int milliseconds = (int)MAX((until - base_now()) / MILLISECOND + 1, 0);
    (void)remote_poll(agents, top->remote.count, -1, milliseconds);
    while (waitpid(-1, NULL, WNOHANG) > 0) { /* abandoned agents */
    }
    for (uint32_t i = 0; i < top->remote.count; i++) {
        advance_feed(top, &top->remote.nodes[i], &top->feeds[i]);
        all &= top->feeds[i].fresh;
    }
    return all;
}

static struct top_report unpack_report(const char *name, const struct feed *feed) {
    struct top_report report = {.name = name};
    const char *why = feed->error;
    if (feed->previous) {
        why = remote_unpack_reply(&sample_schema, feed->latest, &report.now);
        if (!why)
            why = remote_unpack_reply(&sample_schema, feed->previous, &report.before);
    }
    return why ? (struct top_report){.name = name, .error = why} : report;
}

/* The loop runs for days, so each view frees the memory of the one before. */
static void renew_view(struct top *top) {
    struct top_reports reports = {0};
    cli_keep_release(top->mark);
    reload_cluster(top);
    for (uint32_t i = 0; i < top->remote.count; i++) {
        struct remote_node *node = &top->remote.nodes[i];
        struct top_report *report = ARRAY_ADD(reports);
        *report = unpack_report(node->name, &top->feeds[i]);
        report->cluster = &top->cluster;
        report->known = find_known(top, node);
        top->feeds[i].fresh = false;
    }
    top->view = top_view_make(reports, top->stuck);
}

/* Over the last picture, in one write and with no wrapping, so that nothing flickers or scrolls. */
static void draw(const struct top_view *view, bool coloured) {
    struct winsize screen = {0};
    char *text = NULL;
    size_t size;
    FILE *file = open_memstream(&text, &size);
    if (!file)
        return;
    top_table_print(file, view, coloured);
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen);
    char *rest = fclose(file) == 0 ? text : NULL;
    fputs("\033[?7l\033[H", stdout);
    for (int row = 1; rest && *rest && row != screen.ws_row; row++)
        printf("\033[K%s\n", strsep(&rest, "\n"));
    printf("\033[J%s\033[?7h", rest && *rest ? "(more below; --once prints all)" : "");
    free(text);
}

static int show(const struct top *top) {
    const struct top_view *view = &top->view;
    bool terminal = isatty(STDOUT_FILENO);
    const char *no_colour = getenv("NO_COLOR");
    bool coloured = terminal && !(no_colour && *no_colour);
    if (top->json)
        return cli_json_print(stdout, schema_pack(&top_view_schema, view));
    if (top->prometheus)
        top_metrics_print(stdout, view);
    else if (terminal && !top->once)
        draw(view, coloured);
    else
        top_table_print(stdout, view, coloured);
    if (!terminal && !top->once && !top->prometheus)
        putchar('\n');
    return cli_flush(stdout, "report");
}

static int watch(struct top *top) {
    int status = CLI_OK;
    bool single = !top->listen && (top->once || top->json || top->prometheus);
    reload_cluster(top);
    for (int64_t due = INT64_MAX; !top->remote.interruption && status == CLI_OK;) {
        if (!gather(top) && base_now() < due)
            continue;
        renew_view(top);
        if (top->listen)
            status = top_serve(top->listener, &top->view) ? CLI_OK : CLI_FAULT;
        else
            status = show(top);
        /* An exporter that has degradation to report has done its job. */
        if (single)
            return top->view.degraded && (top->once || top->json) ? CLI_FAULT : status;
        due = base_now() + top->interval * SECOND * 5 / 4;
    }
    return status;
}

static void parse(struct top *top, int argc, char **argv) {
    const struct cli_option options[] = {
        {.help = "What to show:"},
        {"--once", "Print once, and exit with 1 if anything is degraded", .flag = &top->once},
        {"--json", "The same in JSON", .flag = &top->json},
        {"--prometheus", "Print metrics once, in Prometheus's text format",
         .flag = &top->prometheus},
        {"--listen=[ADDRESS:]PORT", "Serve those metrics at /metrics (on 127.0.0.1)",
         .text = &top->listen},
        {"-i --interval=SECONDS", "The time between samples (1)",
         .number = {&top->interval, 1, 3600}},
        {"--stuck=SECONDS", "A collective that has run this long is a problem (5)",
         .number = {&top->stuck, 1, 1000000}},
        {"--local", "Only this machine, though a cluster is remembered", .flag = &top->local},
        {"--sudo", "Also other users' jobs, such as those of root in a container",
         .flag = &top->sudo},
        {.help = "Nodes:"},
        REMOTE_OPTIONS(&top->remote),
        {0}};
    const struct cli_syntax syntax = {
        .options = options,
        .help = "Show the running jobs, the halves and the GPUs, until interrupted. With no nodes "
                "given or remembered, it shows this machine.\v"
                "Examples:\n"
                "  braid top\n"
                "  braid top --once --hosts a,b,c || echo degraded"};
    cli_parse(&syntax, argc, argv);
    if ((top->json && top->prometheus) || (top->listen && (top->json || top->once)))
        cli_refuse("choose one of --json, --prometheus and --listen, which goes on for ever");
    if (top->local && top->remote.count)
        cli_refuse("give --local or the hosts, not both");
}

int cli_top(int argc, char **argv) {
    static struct top top = {.interval = 1, .stuck = 5, .listener = -1};
    static char buffer[1 << 16];
    struct remote *remote = &top.remote;
    parse(&top, argc, argv);
    if ((!top.local && !remote->count && !remote_cluster_recall(remote)) ||
        (!remote->count && !remote_add_local(remote, 1)) ||
        (top.listen && (top.listener = top_listen(top.listen)) < 0))
        return CLI_FAULT;
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    remote->hushed = true;
    remote_defer_signals(remote, SA_RESTART);
    remote_connect(remote);
    if (top.sudo)
        remote_gain_root(remote, true);
    int status = watch(&top);
    for (uint32_t i = 0; i < remote->count; i++)
        lose_feed(&top, &top.feeds[i], NULL);
    remote_close(remote);
    if (remote->interruption)
        cli_end_by_signal(remote->interruption);
    return status;
}
