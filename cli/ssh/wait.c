/* Feeds and drains many nodes' processes at once. */
#include "ssh/private.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OUTPUT_MAX = 16 << 20, BLOCK = 1 << 16 };
/* It sets a reply apart from what a login script prints. */
#define REPLY_MARK "\x1e"

struct exchange {
    struct remote_agent *agent; /* NULL once it is over */
    const char *input;
    size_t left;
    bool for_reply; /* it is over at the end of a reply, and not only when the process ends */
    bool ended;
};

static int *interruption;

static void on_signal(int number) {
    *interruption = number;
}

void remote_defer_signals(struct remote *remote) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
    interruption = &remote->interruption;
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (signal(endings[i], on_signal) == SIG_IGN)
            signal(endings[i], SIG_IGN);
}

static void drain(int *fd, struct remote_bytes *into) {
    char block[BLOCK];
    ssize_t size = -1;
    while (*fd >= 0 && (size = read(*fd, block, sizeof block)) > 0) {
        if (into->size >= OUTPUT_MAX ||
            !RESERVE(into->bytes, into->capacity, into->size + (size_t)size + 1))
            return;
        memcpy(into->bytes + into->size, block, (size_t)size);
        into->bytes[into->size += (uint32_t)size] = '\0';
    }
    if (size == 0) {
        close(*fd);
        *fd = -1;
    }
}

static const char *take_text(struct remote_bytes *from) {
    const char *text = from->bytes ? cli_keep(from->bytes) : "";
    *from = (struct remote_bytes){0};
    return text;
}

static const char *find_reply(const char *text) {
    const char *mark = text ? strstr(text, REPLY_MARK "{") : NULL;
    return mark && strchr(mark, '\n') ? mark + 1 : NULL;
}

/* The process's end counts, and not that of its pipes, which a shared connection may hold open. */
static void advance(struct exchange *exchange) {
    struct remote_agent *agent = exchange->agent;
    struct remote_process *process = &agent->process;
    siginfo_t ending = {0};
    ssize_t sent = exchange->left ? write(process->in, exchange->input, exchange->left) : 0;
    if (sent > 0) {
        exchange->input += sent;
        exchange->left -= (size_t)sent;
    } else if (errno != EAGAIN) {
        exchange->left = 0;
    }
    if (!exchange->left && !exchange->for_reply && process->in >= 0) {
        close(process->in);
        process->in = -1;
    }
    exchange->ended =
        waitid(P_PID, (id_t)process->pid, &ending, WEXITED | WNOHANG | WNOWAIT) || ending.si_pid;
    drain(&process->out, &agent->out);
    drain(&process->err, &agent->err);
    if (exchange->ended || (exchange->for_reply && find_reply(agent->out.bytes)))
        exchange->agent = NULL;
}

static void show_progress(const struct remote *remote, const char *doing,
                          const struct exchange *exchanges) {
    char waiting[40] = "";
    uint32_t count = 0;
    if (!doing || !isatty(STDERR_FILENO))
        return;
    for (uint32_t i = 0; exchanges && i < remote->count; i++)
        if (exchanges[i].agent)
            base_append(waiting, sizeof waiting, "%s%s", count++ ? ", " : "",
                        remote->nodes[i].name);
    if (count)
        fprintf(stderr, "\r\033[K%s (%u left: %s)", doing, count, waiting);
    else
        fputs("\r\033[K", stderr);
}

static void pump(struct remote *remote, const char *doing, struct exchange *exchanges,
                 int64_t patience) {
    struct pollfd events[1 + 3 * REMOTE_NODES_MAX];
    int64_t deadline = base_now() + patience;
    for (uint32_t shown = 0; base_now() < deadline && !remote->interruption;) {
        nfds_t count = 1;
        int nap = 100;
        events[0] = (struct pollfd){.fd = remote->prompts, .events = POLLIN};
        for (struct exchange *one = exchanges; one < exchanges + remote->count; one++) {
            if (one->agent)
                advance(one);
            if (!one->agent)
                continue;
            const struct remote_process *process = &one->agent->process;
            events[count++] = (struct pollfd){one->left ? process->in : -1, POLLOUT, 0};
            events[count++] = (struct pollfd){process->out, POLLIN, 0};
            events[count++] = (struct pollfd){process->err, POLLIN, 0};
            nap = process->out < 0 ? 1 : nap;
        }
        if (count == 1)
            break;
        if (count != shown)
            show_progress(remote, doing, exchanges);
        shown = (uint32_t)count;
        if (poll(events, count, nap) > 0 && events[0].revents) {
            show_progress(remote, doing, NULL);
            remote_prompt_answer(remote);
            deadline = base_now() + patience;
            shown = 0;
        }
    }
    show_progress(remote, doing, NULL);
}

static bool start(struct remote *remote, struct remote_node *node, const char *line, bool as_root,
                  struct remote_process *process) {
    return remote_spawn(remote, node, line, as_root, process) &&
           fcntl(process->in, F_SETFL, O_NONBLOCK) == 0 &&
           fcntl(process->out, F_SETFL, O_NONBLOCK) == 0 &&
           fcntl(process->err, F_SETFL, O_NONBLOCK) == 0;
}

void remote_run_all(struct remote *remote, const char *doing, struct remote_task *tasks,
                    int64_t patience) {
    struct exchange exchanges[REMOTE_NODES_MAX] = {0};
    struct remote_agent runs[REMOTE_NODES_MAX] = {0};
    uint32_t count = remote->count;
    for (uint32_t i = 0; i < count; i++)
        if (tasks[i].line && !remote->nodes[i].fault &&
            start(remote, &remote->nodes[i], tasks[i].line, tasks[i].as_root, &runs[i].process))
            exchanges[i] =
                (struct exchange){&runs[i], tasks[i].input, tasks[i].input_size, false, false};
    pump(remote, doing, exchanges, patience);
    for (uint32_t i = 0; i < count; i++) {
        int status = runs[i].process.pid ? remote_reap(&runs[i].process, 0) : -1;
        tasks[i].status = exchanges[i].ended ? status : -1;
        tasks[i].out = take_text(&runs[i].out);
        tasks[i].err = take_text(&runs[i].err);
    }
}

const char *remote_task_complaint(const struct remote_task *task) {
    const char *last = NULL;
    char *rest = cli_format("%s", task->err);
    if (task->status < 0)
        return "it did not answer in time";
    for (const char *line; (line = strsep(&rest, "\r\n"));)
        last = *line ? line : last;
    return last ? cli_printable(cli_format("%.500s", last))
                : cli_format("the command there ended with status %d", task->status);
}

static json_t *take_reply(struct remote *remote, struct remote_node *node,
                          struct remote_agent *agent, bool ended) {
    const char *text = find_reply(take_text(&agent->out));
    json_t *reply = text ? json_loads(text, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    if (reply)
        return cli_json_keep(reply);
    /* An agent whose input ends puts back what it has not been told to keep. */
    int status = remote_reap(&agent->process, remote->interruption ? 90 * SECOND : 0);
    struct remote_task task = {.status = ended ? status : -1, .err = take_text(&agent->err)};
    if (!remote->interruption)
        remote_fail(remote, node, "lost: %s", remote_task_complaint(&task));
    return NULL;
}

bool remote_ask(struct remote *remote, const char *doing, bool as_root, json_t **requests,
                json_t **replies, int64_t patience) {
    struct exchange exchanges[REMOTE_NODES_MAX] = {0};
    struct remote_agent *agents[REMOTE_NODES_MAX] = {0};
    uint32_t count = remote->count;
    bool well = true;
    for (uint32_t i = 0; i < count; i++) {
        struct remote_node *node = &remote->nodes[i];
        struct remote_agent *agent = &node->agents[as_root && node->may_sudo && !node->is_root];
        if (requests[i] && !node->fault && !remote->interruption &&
            (agent->process.pid ||
             start(remote, node, cli_format("exec %s node", cli_quote(node->command)),
                   agent != node->agents, &agent->process))) {
            char *text = json_dumps(requests[i], JSON_COMPACT);
            const char *line = cli_format("%s\n", (char *)cli_keep(text));
            exchanges[i] = (struct exchange){agents[i] = agent, line, strlen(line), true, false};
        }
    }
    pump(remote, doing, exchanges, patience);
    for (uint32_t i = 0; i < count; i++) {
        json_t *request = requests[i];
        requests[i] = NULL;
        replies[i] =
            agents[i] ? take_reply(remote, &remote->nodes[i], agents[i], exchanges[i].ended) : NULL;
        well &= !request || (replies[i] && !json_object_get(replies[i], "error"));
        json_decref(request);
    }
    return well;
}

bool remote_ask_all(struct remote *remote, const char *doing, bool as_root, json_t *request,
                    json_t **replies, int64_t patience) {
    json_t *requests[REMOTE_NODES_MAX] = {0};
    for (uint32_t i = 0; i < remote->count; i++)
        requests[i] = remote->nodes[i].fault ? NULL : json_incref(request);
    json_decref(request);
    return remote_ask(remote, doing, as_root, requests, replies, patience);
}
