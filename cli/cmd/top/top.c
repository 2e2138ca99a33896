/* The command line of `braid top`, and its loop. */
#include "cmd/top/top.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cmd/run/run.h"

/* Beyond its interval. */
#define PATIENCE (10 * SECOND)

enum { ONCE = 256, JSON, PROMETHEUS, LISTEN, STUCK, LOCAL, SUDO, REPORT_MAX = 64 << 20 };

static const struct argp_option flags[] = {
    {.doc = "What to show:"},
    {"once", ONCE, 0, 0, "Print once, and exit with 1 if anything is degraded", 0},
    {"json", JSON, 0, 0, "The same in JSON", 0},
    {"prometheus", PROMETHEUS, 0, 0, "Print metrics once, in Prometheus's text format", 0},
    {"listen", LISTEN, "[ADDRESS:]PORT", 0, "Serve those metrics at /metrics (on 127.0.0.1)", 0},
    {"interval", 'i', "SECONDS", 0, "The time between samples (1)", 0},
    {"stuck", STUCK, "SECONDS", 0, "A collective that has run this long is a problem (5)", 0},
    {"local", LOCAL, 0, 0, "Only this machine, though a cluster is remembered", 0},
    {"sudo", SUDO, 0, 0, "Also other users' jobs, such as those of root in a container", 0},
    {0},
};

struct feed {
    struct remote_process process;
    struct queue lines;
    int64_t heard_at;
    bool fresh; /* it has reported or failed since the view was last shown */
};

struct top {
    struct remote remote;
    bool once, json, prometheus, local, sudo;
    const char *listen;
    uint32_t interval, stuck;
    int listener;
    struct feed feeds[REMOTE_NODES_MAX];
    json_t *reports;
};

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct top *top = state->input;
    bool *switches[] = {[0] = &top->once,
                        [JSON - ONCE] = &top->json,
                        [PROMETHEUS - ONCE] = &top->prometheus,
                        [LOCAL - ONCE] = &top->local,
                        [SUDO - ONCE] = &top->sudo};
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = &top->remote;
    else if (key == 'i')
        top->interval = cli_option_number(state, "-i", text, 1, 3600);
    else if (key == STUCK)
        top->stuck = cli_option_number(state, "--stuck", text, 1, 1000000);
    else if (key == LISTEN)
        top->listen = text;
    else if (key >= ONCE && key <= SUDO)
        *switches[key - ONCE] = true;
    else if (key != ARGP_KEY_END)
        return ARGP_ERR_UNKNOWN;
    else if ((top->json && top->prometheus) || (top->listen && (top->json || top->once)))
        argp_error(state,
                   "choose one of --json, --prometheus and --listen, which goes on for ever");
    else if (top->local && top->remote.count)
        argp_error(state, "give --local or the hosts, not both");
    return 0;
}

static void set_report(struct top *top, uint32_t index, json_t *report) {
    cli_set_text(report, "name", top->remote.nodes[index].name);
    json_array_set_new(top->reports, index, report);
    top->feeds[index].heard_at = base_now();
    top->feeds[index].fresh = true;
}

static void stop_feed(struct feed *feed) {
    if (!feed->process.pid)
        return;
    close(feed->process.in);
    close(feed->process.err);
    if (feed->process.out >= 0)
        close(feed->process.out);
    kill(-feed->process.pid, SIGKILL);
    waitpid(feed->process.pid, NULL, WNOHANG);
    queue_free(&feed->lines);
    feed->process = (struct remote_process){.out = -1};
}

static void start_feed(struct top *top, uint32_t index) {
    struct remote_node *node = &top->remote.nodes[index];
    struct feed *feed = &top->feeds[index];
    feed->process.out = -1;
    feed->heard_at = base_now();
    if (!node->fault && remote_spawn(&top->remote, node,
                                     cli_format("exec %s top-node %u", cli_quote(node->command),
                                                1000 * top->interval),
                                     top->sudo, &feed->process))
        fcntl(feed->process.out, F_SETFL, O_NONBLOCK);
    else
        set_report(top, index, json_pack("{so}", "error", cli_json_text(node->fault)));
}

/* A node that is lost is called again, since it may only be restarting. */
static void tend_feed(struct top *top, uint32_t index) {
    struct feed *feed = &top->feeds[index];
    bool overdue = base_now() - feed->heard_at > PATIENCE + top->interval * SECOND;
    if (!feed->process.pid) {
        if (overdue && !top->remote.nodes[index].fault)
            start_feed(top, index);
        return;
    }
    overdue &= !run_read_into(&feed->process.out, &feed->lines);
    for (const uint8_t *end;
         queue_length(&feed->lines) &&
         (end = memchr(queue_front(&feed->lines), '\n', queue_length(&feed->lines)));) {
        size_t size = (size_t)(end - queue_front(&feed->lines));
        json_t *report = json_loadb((char *)queue_front(&feed->lines), size, 0, NULL);
        if (json_object_get(report, "halves"))
            set_report(top, index, json_incref(report));
        json_decref(report);
        queue_drop(&feed->lines, size + 1);
    }
    if (feed->process.out < 0 || overdue || queue_length(&feed->lines) > REPORT_MAX) {
        stop_feed(feed);
        set_report(top, index, json_pack("{ss}", "error", "it does not answer"));
    }
}

/* Returns whether every node has been heard from, or given up. */
static bool gather(struct top *top, const json_t *view) {
    struct pollfd events[REMOTE_NODES_MAX + 1] = {{view ? top->listener : -1, POLLIN, 0}};
    bool all = true;
    for (uint32_t i = 0; i < top->remote.count; i++)
        events[i + 1] = (struct pollfd){top->feeds[i].process.out, POLLIN, 0};
    if (poll(events, top->remote.count + 1, 200) > 0 && events[0].revents)
        top_serve(top->listener, view);
    while (waitpid(-1, NULL, WNOHANG) > 0) {
    }
    for (uint32_t i = 0; i < top->remote.count; i++) {
        tend_feed(top, i);
        all &= top->feeds[i].fresh;
    }
    return all;
}

/* Over the last picture, in one write and with no wrapping, so that nothing flickers or scrolls. */
static void draw(const json_t *view, bool coloured) {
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

static int show(const struct top *top, json_t *view) {
    bool terminal = isatty(STDOUT_FILENO);
    bool coloured = terminal && !(getenv("NO_COLOR") && *getenv("NO_COLOR"));
    if (top->json)
        return cli_json_print(stdout, json_incref(view));
    if (top->prometheus)
        top_metrics_print(stdout, view);
    else if (terminal && !top->once)
        draw(view, coloured);
    else
        top_table_print(stdout, view, coloured);
    if (!terminal && !top->once && !top->prometheus)
        putchar('\n');
    return fflush(stdout) == 0 ? CLI_OK : CLI_FAIL(CLI_FAULT, "cannot write the report: %m");
}

static int watch(struct top *top) {
    json_t *view = NULL;
    int status = CLI_OK;
    bool single = !top->listen && (top->once || top->json || top->prometheus);
    for (int64_t due = INT64_MAX; !top->remote.interruption && status == CLI_OK;) {
        if (!gather(top, view) && base_now() < due)
            continue;
        json_decref(view);
        view = top_view_make(top->reports, top->stuck);
        status = top->listen ? CLI_OK : show(top, view);
        /* An exporter that has degradation to report has done its job. */
        if (single && cli_flag_at(view, "degraded") && (top->once || top->json))
            status = CLI_FAULT;
        if (single)
            break;
        due = base_now() + top->interval * SECOND * 5 / 4;
        for (uint32_t i = 0; i < top->remote.count; i++)
            top->feeds[i].fresh = false;
    }
    json_decref(view);
    return status;
}

int cli_top(int argc, char **argv) {
    static const struct argp_child children[] = {{&remote_argp, 0, "Nodes:", 1}, {0}};
    static const struct argp parser = {
        .options = flags,
        .parser = on_option,
        .children = children,
        .doc = "Show the running jobs, the halves and the GPUs, until interrupted. With no nodes "
               "given or remembered, it shows this machine.\v"
               "Examples:\n"
               "  braid top\n"
               "  braid top --once --hosts a,b,c || echo degraded"};
    static struct top top = {.interval = 1, .stuck = 5, .listener = -1};
    static char buffer[1 << 16];
    struct remote *remote = &top.remote;
    if (cli_parse_arguments(&parser, argc, argv, 0, &top) != 0)
        return CLI_USAGE;
    if ((!top.local && !remote->count && !remote_cluster_recall(remote)) ||
        (!remote->count && !run_add_local_node(remote, 1)) ||
        (top.listen && (top.listener = top_listen(top.listen)) < 0))
        return CLI_FAULT;
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    remote->hushed = true;
    remote_defer_signals(remote);
    remote_connect(remote);
    if (top.sudo)
        remote_gain_root(remote, true);
    top.reports = cli_json_keep(json_array());
    for (uint32_t i = 0; i < remote->count; i++) {
        json_array_append_new(top.reports, json_object());
        start_feed(&top, i);
    }
    int status = watch(&top);
    for (uint32_t i = 0; i < remote->count; i++)
        stop_feed(&top.feeds[i]);
    remote_close(remote);
    if (remote->interruption)
        cli_end_by_signal(remote->interruption);
    return status;
}
