/* Waits on many nodes' processes at once: shell commands and agents alike. */
#include "ssh/private.h"

#include <sys/wait.h>
#include <unistd.h>

enum {
    OUTPUT_MAX = 16 << 20,
    ERRORS_KEPT = 1 << 16,
    INPUT_PIECE = 1 << 18,
    EVENTS_EACH = CHANNEL_EVENTS + 1
};

static struct remote *interrupted;

static void on_signal(int number) {
    interrupted->interruption = number;
    interrupted->interruptions++;
}

void remote_defer_signals(struct remote *remote, int flags) {
    interrupted = remote;
    cli_signals_catch(on_signal, flags);
}

static bool read_errors(struct remote_process *process) {
    bool more = channel_read_into(&process->error_fd, &process->errors);
    if (queue_length(&process->errors) > ERRORS_KEPT)
        queue_drop(&process->errors, queue_length(&process->errors) - ERRORS_KEPT);
    return more;
}

/* The process's end counts, and not that of its pipes, which a shared connection may hold open. */
static void transfer(struct remote_process *process) {
    siginfo_t child = {0};
    bool exited =
        waitid(P_PID, (id_t)process->pid, &child, WEXITED | WNOHANG | WNOWAIT) != 0 || child.si_pid;
    process->heard = channel_transfer(&process->channel);
    bool more_errors = read_errors(process);
    if (exited && !process->heard && !more_errors)
        process->status = child.si_code == CLD_EXITED ? child.si_status : 128 + child.si_status;
}

bool remote_poll(struct remote_process *const *processes, uint32_t count, int fd,
                 int milliseconds) {
    struct pollfd events[1 + EVENTS_EACH * REMOTE_NODES_MAX];
    nfds_t used = 1;
    events[0] = (struct pollfd){fd, POLLIN, 0};
    for (uint32_t i = 0; i < count; i++) {
        if (!processes[i])
            continue;
        channel_events(&processes[i]->channel, &events[used]);
        events[used + CHANNEL_EVENTS] = (struct pollfd){processes[i]->error_fd, POLLIN, 0};
        used += EVENTS_EACH;
        if (processes[i]->channel.in < 0) /* it is about to exit */
            milliseconds = MIN(milliseconds, 1);
    }
    poll(events, used, milliseconds);
    for (uint32_t i = 0; i < count; i++)
        if (processes[i])
            transfer(processes[i]);
    return events[0].revents;
}

static const char *text_of(const struct queue *queue) {
    const char *front = queue->bytes ? (const char *)queue_front(queue) : "";
    return cli_format("%.*s", (int)queue_length(queue), front);
}

const char *remote_errors_of(const struct remote_process *process) {
    return text_of(&process->errors);
}

const char *remote_task_complaint(const struct remote_task *task) {
    const char *last = NULL;
    if (task->status < 0)
        return "it did not answer in time";
    ARRAY_EACH (line, texts_split_at(task->err, "\r\n"))
        last = **line ? *line : last;
    return last ? cli_printable(cli_format("%.500s", last))
                : cli_format("the command there ended with status %d", task->status);
}

bool remote_is_lost(const struct remote_process *agent) {
    return agent->status >= 0 || agent->channel.garbled;
}

const char *remote_complaint(const struct remote_process *agent) {
    if (agent->channel.garbled)
        return "the connection garbles what it carries; --rsh must not use a terminal";
    return remote_task_complaint(
        &(struct remote_task){.status = agent->status, .err = text_of(&agent->errors)});
}

/* Both kinds of wait: each node's process stays in `pending` until `is_done` says so. */
struct batch {
    struct remote_process *pending[REMOTE_NODES_MAX];
    bool (*is_done)(struct remote_node *node, struct remote_process *process);
};

void remote_show_progress(const char *doing, const char *names, uint32_t count) {
    if (!doing || !isatty(STDERR_FILENO))
        return;
    if (count)
        fprintf(stderr, "\r\033[K%s (%u left: %s)", doing, count, names);
    else
        fputs("\r\033[K", stderr);
}

/* With no batch it clears the line. */
static void show_progress(const struct remote *remote, const char *doing,
                          const struct batch *batch) {
    char names[40] = "";
    uint32_t count = 0;
    for (uint32_t i = 0; batch && i < remote->count; i++)
        if (batch->pending[i])
            base_append(names, sizeof names, "%s%s", count++ ? ", " : "", remote->nodes[i].name);
    remote_show_progress(doing, names, count);
}

static void await_batch(struct remote *remote, const char *doing, struct batch *batch,
                        int64_t patience) {
    int64_t deadline = base_now() + patience;
    for (uint32_t shown = 0;;) {
        uint32_t left = 0;
        for (uint32_t i = 0; i < remote->count; i++) {
            if (batch->pending[i] && batch->is_done(&remote->nodes[i], batch->pending[i]))
                batch->pending[i] = NULL;
            left += batch->pending[i] != NULL;
        }
        if (!left || base_now() >= deadline || remote->interruption)
            break;
        if (left != shown)
            show_progress(remote, doing, batch);
        shown = left;
        if (remote_poll(batch->pending, remote->count, remote->prompts, 100)) {
            show_progress(remote, doing, NULL);
            remote_prompt_answer(remote);
            deadline = base_now() + patience;
            shown = 0;
        }
    }
    show_progress(remote, doing, NULL);
}

/* The input goes in pieces, since all nodes may share one large copy. */
static bool feed_task(struct remote_node *node, struct remote_process *process) {
    struct remote_task *task = &node->task;
    struct channel *channel = &process->channel;
    while (task->input_size && !channel_backlog(channel)) {
        size_t size = MIN(task->input_size, INPUT_PIECE);
        channel_send_raw(channel, task->input, size);
        task->input = (const char *)task->input + size;
        task->input_size -= size;
    }
    if (!channel_backlog(channel))
        channel_close_output(channel);
    channel->received.end = MIN(channel->received.end, OUTPUT_MAX);
    return process->status >= 0;
}

void remote_run_all(struct remote *remote, const char *doing, int64_t patience) {
    struct remote_process processes[REMOTE_NODES_MAX] = {0};
    struct batch batch = {.is_done = feed_task};
    for (uint32_t i = 0; i < remote->count; i++) {
        struct remote_node *node = &remote->nodes[i];
        if (node->task.line && !node->fault &&
            remote_spawn(remote, node, node->task.line, node->task.as_root, &processes[i]))
            batch.pending[i] = &processes[i];
    }
    await_batch(remote, doing, &batch, patience);
    for (uint32_t i = 0; i < remote->count; i++) {
        struct remote_task *task = &remote->nodes[i].task;
        task->status = processes[i].pid ? processes[i].status : -1;
        task->out = text_of(&processes[i].channel.received);
        task->err = text_of(&processes[i].errors);
        if (processes[i].pid)
            (void)remote_reap(&processes[i], 0);
    }
}

struct remote_task remote_run_here(const char *line, int64_t patience) {
    struct remote *here = remote_here();
    here->nodes->task.line = line;
    remote_run_all(here, NULL, patience);
    return here->nodes->task;
}

struct remote_process *remote_agent(struct remote *remote, struct remote_node *node, bool as_root) {
    bool by_sudo = as_root && node->may_sudo && !node->is_root;
    struct remote_process *agent = &node->agents[by_sudo];
    if (node->fault)
        return NULL;
    if (agent->pid)
        return agent;
    const char *line = cli_format("exec %s node", cli_quote(node->command));
    return remote_spawn(remote, node, line, by_sudo, agent) ? agent : NULL;
}

json_t *remote_take_reply(struct remote_process *agent) {
    for (struct channel_frame frame; channel_next(&agent->channel, &frame);) {
        if (frame.kind != CHANNEL_REPLY)
            continue;
        json_t *reply = json_loadb(frame.bytes, frame.size, 0, NULL);
        agent->channel.garbled = !reply;
        return reply;
    }
    return NULL;
}

const char *remote_error(const json_t *reply) {
    return json_string_value(json_object_get(reply, "error"));
}

const char *remote_unpack_reply(const struct schema *schema, const json_t *reply, void *value) {
    if (remote_error(reply))
        return remote_error(reply);
    const char *why = schema_unpack(schema, reply, value);
    return why ? cli_format("in its reply, %s", why) : NULL;
}

static bool has_replied(struct remote_node *node, struct remote_process *agent) {
    node->reply = cli_json_keep(remote_take_reply(agent));
    return node->reply || remote_is_lost(agent);
}

bool remote_ask(struct remote *remote, const char *doing, bool as_root, json_t *request,
                int64_t patience) {
    struct batch batch = {.is_done = has_replied};
    struct remote_process *agents[REMOTE_NODES_MAX] = {0};
    bool well = true;
    for (uint32_t i = 0; i < remote->count; i++) {
        struct remote_node *node = &remote->nodes[i];
        const json_t *own = request && !node->fault ? request : node->request;
        if (own && !remote->interruption)
            agents[i] = batch.pending[i] = remote_agent(remote, node, as_root);
        if (agents[i])
            channel_send_json(&agents[i]->channel, CHANNEL_REQUEST, own);
        else if (own)
            well = false;
        json_decref(node->request);
        node->request = node->reply = NULL;
    }
    json_decref(request);
    await_batch(remote, doing, &batch, patience);
    REMOTE_EACH (node, remote) {
        struct remote_process *agent = agents[node - remote->nodes];
        well &= !agent || (node->reply && !remote_error(node->reply));
        if (!agent || node->reply)
            continue;
        if (!remote->interruption)
            remote_fail(remote, node, REMOTE_LOST "%s", remote_complaint(agent));
        /* An agent whose input ends puts back what it has not been told to keep. */
        (void)remote_reap(agent, remote->interruption ? remote_agent_grace(remote) : 0);
    }
    return well;
}

json_t *remote_request(const char *name, const struct schema *schema, const void *value) {
    return schema_pack_into(json_pack("{ss}", "do", name), schema, value);
}

bool remote_unpack(struct remote *remote, struct remote_node *node, const json_t *reply,
                   const struct schema *schema, void *value) {
    const char *error = reply ? remote_unpack_reply(schema, reply, value) : NULL;
    if (error)
        remote_fail(remote, node, "%s", error);
    if (error || !reply)
        memset(value, 0, schema->size);
    return reply && !error;
}

void *remote_call(struct remote *remote, const char *doing, bool as_root, json_t *request,
                  const struct schema *schema, int64_t patience) {
    char *values = cli_new(remote->count, schema->size);
    (void)remote_ask(remote, doing, as_root, request, patience);
    for (uint32_t i = 0; i < remote->count; i++)
        (void)remote_unpack(remote, &remote->nodes[i], remote->nodes[i].reply, schema,
                            values + i * schema->size);
    return values;
}
