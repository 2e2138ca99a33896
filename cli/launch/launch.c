/* The launcher: has the agents start the ranks, prints what they say, and ends the whole job at the
 * first failure. */
#include "launch/private.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

static void send_to_all(struct launcher *launcher, enum channel_kind kind) {
    LAUNCH_EACH (node, launcher)
        channel_send(&node->agent->channel, kind, 0, NULL, 0);
}

/* A thread of its own, since the main one waits for as long as the reader of its output does. */
static void *send_heartbeats(void *argument) {
    struct launcher *launcher = argument;
    for (int64_t due = 0; !launcher->over; base_sleep(JOB_HEARTBEAT / 10)) {
        if (base_now() < due)
            continue;
        due = base_now() + JOB_HEARTBEAT;
        send_to_all(launcher, CHANNEL_HEARTBEAT);
    }
    return NULL;
}

static void write_all(struct launcher *launcher, int fd, const uint8_t *bytes, size_t size) {
    const struct remote *remote = launcher->job->remote;
    while (size) {
        struct pollfd event = {fd, POLLOUT, 0};
        if (poll(&event, 1, 100) <= 0) {
            if (remote->interruption)
                return;
            continue;
        }
        ssize_t written = write(fd, bytes, remote->interruption ? MIN(size, PIPE_BUF) : size);
        if (written < 0 && errno == EPIPE)
            launch_end_job(launcher, 128 + SIGPIPE, 0);
        if (written < 0 && errno != EAGAIN && errno != EINTR) {
            if (launcher->status == LAUNCH_GO_ON)
                launch_fail_job(launcher, CLI_FAULT, cli_format("cannot write the output: %m"));
            return;
        }
        bytes += MAX(written, 0);
        size -= (size_t)MAX(written, 0);
    }
}

static void print(struct launcher *launcher, const struct channel_frame *frame) {
    static struct queue text;
    const struct launch_job *job = launcher->job;
    bool is_error = frame->kind == CHANNEL_STDERR;
    char label[16] = "";
    if (!job->unlabelled)
        base_format(label, sizeof label, "[%u] ", frame->rank);
    for (const char *line = frame->bytes, *end = line + frame->size; line < end;) {
        const char *newline = memchr(line, '\n', (size_t)(end - line));
        size_t size = (size_t)((newline ? newline : end) - line);
        int status = job->hear ? job->hear(job->listener, frame->rank, is_error, line, size) : 0;
        if (job->hear && status != LAUNCH_GO_ON)
            launch_end_job(launcher, status, 0);
        if (!job->hear) {
            channel_append(&text, label, strlen(label));
            channel_append(&text, line, size);
            channel_append(&text, "\n", 1);
        }
        line += size + 1;
    }
    write_all(launcher, is_error ? STDERR_FILENO : STDOUT_FILENO, queue_front(&text),
              queue_length(&text));
    queue_drop(&text, queue_length(&text));
}

static void take_frame(struct launcher *launcher, struct launch_node *node,
                       const struct channel_frame *frame) {
    if (frame->kind == CHANNEL_STDOUT || frame->kind == CHANNEL_STDERR)
        print(launcher, frame);
    if (frame->kind != CHANNEL_EXIT || !node->running)
        return;
    struct reader reader = reader_on(frame->bytes, frame->size);
    int status = (int)get_u32(&reader);
    node->running--;
    if (status != 0)
        launch_fail_job(launcher, WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                        cli_format("rank %u on %s %s", frame->rank, node->remote->name,
                                   cli_ending_text(status)));
}

static void lose(struct launcher *launcher, struct launch_node *node, const char *why) {
    /* One whose ranks have all finished is no longer needed. */
    if (node->running)
        launch_fail_job(launcher, CLI_FAULT, cli_format("lost %s: %s", node->remote->name, why));
    node->lost = true;
    node->running = 0;
}

/* `waited` leaves out the time spent on output, in which no node could be heard. */
static void hear_from(struct launcher *launcher, struct launch_node *node, int64_t waited) {
    node->silence = node->agent->heard ? 0 : node->silence + waited;
    for (struct channel_frame frame; channel_next(&node->agent->channel, &frame);)
        take_frame(launcher, node, &frame);
    if (remote_is_lost(node->agent))
        lose(launcher, node, remote_complaint(node->agent));
    else if (node->silence > setting_number(SETTING_TIMEOUT) * SECOND)
        lose(launcher, node,
             cli_format("it has been silent for %jd s (BRAID_TIMEOUT)", (node->silence / SECOND)));
}

static void poll_agents(struct launcher *launcher) {
    enum { POLL_MS = 50 };
    struct remote_process *agents[REMOTE_NODES_MAX];
    if (launcher->terminate_at && base_now() >= launcher->terminate_at) {
        launcher->terminate_at = 0;
        send_to_all(launcher, CHANNEL_TERMINATE);
    }
    LAUNCH_EACH (node, launcher)
        agents[node - launcher->nodes] = node->lost ? NULL : node->agent;
    int64_t before = base_now();
    remote_poll(agents, launcher->count, -1, POLL_MS);
    int64_t waited = MIN(base_now() - before, 2 * MILLISECOND * POLL_MS);
    if (launcher->job->remote->interruption)
        launch_end_job(launcher, 128 + launcher->job->remote->interruption, 0);
    LAUNCH_EACH (node, launcher)
        if (!node->lost)
            hear_from(launcher, node, waited);
}

static bool start_agents(struct launcher *launcher) {
    struct remote *remote = launcher->job->remote;
    ARRAY_EACH (chosen, launcher->job->nodes) {
        struct remote_node *target = *chosen;
        if (!target->library)
            return CLI_FAIL(false, "%s has no libnccl.so.2 beside %s", target->name,
                            target->command);
        struct remote_process *agent = remote_agent(remote, target, false);
        if (!agent)
            return false;
        launcher->nodes[launcher->count++] = (struct launch_node){.remote = target, .agent = agent};
    }
    return true;
}

static bool wants_network(const struct launch_job *job) {
    return !job->own && !(job->network && strcmp(job->network, "none") == 0);
}

/* Gives each node its `facts`. */
static bool open_job(struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    char folder[PATH_MAX];
    bool well = true;
    struct job_request request = {.folder = getcwd(folder, sizeof folder) ? folder : "",
                                  .image = job->image,
                                  .timeout_seconds = setting_number(SETTING_TIMEOUT),
                                  .wants_network = wants_network(job) || job->on_nccl};
    LAUNCH_EACH (node, launcher) {
        request.wants_id = node == launcher->nodes && strcmp(job->program.items[0], "braid") == 0;
        node->remote->request = remote_request("job-open", &job_request_schema, &request);
    }
    if (!launch_ask(launcher))
        return false;
    LAUNCH_EACH (node, launcher) {
        const char *why = remote_unpack_reply(&job_facts_schema, node->remote->reply, &node->facts);
        if (why)
            well = CLI_FAIL(false, "%s: %s", node->remote->name, why);
    }
    return well;
}

static void start_rank(const struct launcher *launcher, const struct launch_place *place) {
    struct texts words = {0};
    struct texts command = {0};
    struct queue payload = {0};
    launch_rank_describe(launcher, place, &words, &command);
    TEXTS_ADD(&words, "");
    texts_add_all(&words, command);
    ARRAY_EACH (word, words)
        channel_append(&payload, *word, strlen(*word) + 1);
    channel_send(&place->node->agent->channel, CHANNEL_START, place->rank, queue_front(&payload),
                 queue_length(&payload));
    queue_free(&payload);
}

static void start_ranks(struct launcher *launcher, const uint32_t *order) {
    struct launch_place place = {.master = launcher->nodes};
    for (; place.node_rank < launcher->count; place.node_rank++) {
        struct launch_node *node = &launcher->nodes[order[place.node_rank]];
        place.node = node;
        node->running = node->remote->slots;
        for (place.local_rank = 0; place.local_rank < node->running; place.local_rank++) {
            start_rank(launcher, &place);
            place.rank++;
        }
    }
}

static bool launch(struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    uint32_t order[REMOTE_NODES_MAX];
    for (uint32_t i = 0; i < REMOTE_NODES_MAX; i++)
        order[i] = i;
    if (!open_job(launcher) || (job->image && !launch_docker_check_images(launcher)) ||
        (wants_network(job) && !launch_network_choose(launcher)) ||
        (job->on_nccl && !launch_nccl_arrange(launcher, order)))
        return false;
    start_ranks(launcher, order);
    if (job->started)
        job->started(job->listener);
    LAUNCH_EACH (node, launcher)
        while (node->running && job->remote->interruptions < 2 &&
               (launcher->status == LAUNCH_GO_ON || base_now() < launcher->give_up_at))
            poll_agents(launcher);
    return true;
}

/* remote_close waits for the others. */
static void abandon_stuck_agents(struct launcher *launcher) {
    LAUNCH_EACH (node, launcher) {
        if (node->running && launcher->job->remote->interruptions < 2)
            cli_say("%s has yet to confirm that its ranks have ended", node->remote->name);
        if (node->lost || node->running)
            remote_abandon(node->agent);
    }
}

static int run_connected(struct launch_job *job) {
    static struct launcher launcher;
    pthread_t thread;
    job->remote->agent_grace = JOB_GRACE;
    if (job->arrange && (!job->arrange(job) || job->remote->interruption))
        return CLI_FAULT;
    if (!job->nodes.count)
        REMOTE_EACH (node, job->remote)
            *ARRAY_ADD(job->nodes) = node;
    launcher.job = job;
    (void)cluster_file_load(&launcher.remembered);
    launcher.status = LAUNCH_GO_ON;
    launcher.nodes = cli_new(job->remote->count, sizeof *launcher.nodes);
    ARRAY_EACH (node, job->nodes)
        launcher.ranks += (*node)->slots;
    if (launcher.ranks > LAUNCH_RANKS_MAX)
        return CLI_FAIL(CLI_USAGE, "that makes %u ranks, and a job may have %d", launcher.ranks,
                        LAUNCH_RANKS_MAX);
    /* Without SA_RESTART, so that a reader who has stopped reading cannot hold an interrupt up. */
    remote_defer_signals(job->remote, 0);
    bool beating = start_agents(&launcher) &&
                   base_thread_start("heartbeat", send_heartbeats, &launcher, &thread) == OK;
    bool launched = beating && launch(&launcher);
    launcher.over = true;
    if (beating)
        pthread_join(thread, NULL);
    abandon_stuck_agents(&launcher);
    return launcher.status != LAUNCH_GO_ON ? launcher.status : launched ? CLI_OK : CLI_FAULT;
}

int launch_run(struct launch_job *job) {
    remote_defer_signals(job->remote, SA_RESTART);
    int status = remote_connect(job->remote) ? run_connected(job) : CLI_FAULT;
    remote_close(job->remote);
    return status;
}

int launch_in_foreground(struct launch_job *job) {
    int status = launch_run(job);
    if (job->remote->interruption)
        cli_end_by_signal(job->remote->interruption);
    return status;
}
