/* The launcher: has the agents start the ranks, prints what they say, and ends the whole job at the
 * first failure. */
#include "cmd/run/private.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "telemetry/telemetry.h"

/* After a failure, for the other ranks to say what they saw of it. */
#define LAST_WORDS (SECOND / 2)
/* An agent that is busy with a request sends no heartbeat. */
#define LEAST_PATIENCE (10 * SECOND)

static int *interruption;
static volatile sig_atomic_t interruptions;

static void on_signal(int number) {
    *interruption = number;
    interruptions++;
}

/* Without SA_RESTART, so that a reader who has stopped reading cannot hold an interrupt up. */
static void take_signals(struct remote *remote) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
    interruption = &remote->interruption;
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (signal(endings[i], SIG_IGN) != SIG_IGN)
            sigaction(endings[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
}

/* A thread of its own, since the main one waits for as long as the reader of its output does. */
static void *beat(void *argument) {
    struct run_launcher *launcher = argument;
    for (int64_t due = 0; !launcher->over; base_sleep(RUN_HEARTBEAT / 10)) {
        if (base_now() < due)
            continue;
        due = base_now() + RUN_HEARTBEAT;
        pthread_mutex_lock(&launcher->sending);
        RUN_EACH(node, launcher)
        run_channel_send(&node->channel, RUN_BEAT, 0, NULL, 0);
        pthread_mutex_unlock(&launcher->sending);
    }
    return NULL;
}

static void end_job(struct run_launcher *launcher, int status, int64_t delay) {
    if (launcher->status != RUN_GO_ON)
        return;
    launcher->status = status;
    launcher->terminate_at = base_now() + delay;
    launcher->give_up_at = launcher->terminate_at + 4 * RUN_GRACE;
}

/* Says it, and keeps it for `braid doctor --report`. */
static void fail_job(struct run_launcher *launcher, int status, const char *why) {
    char when[32];
    if (launcher->status != RUN_GO_ON)
        return;
    cli_say("%s", why);
    end_job(launcher, status, LAST_WORDS);
    strftime(when, sizeof when, "%FT%TZ", gmtime(&(time_t){time(NULL)}));
    const char *folder = run_state_folder(TELEMETRY_FAILURES);
    const char *text = cli_format("%s: job %s, of %u ranks on %u nodes: %s\n", when,
                                  launcher->job->name, launcher->ranks, launcher->count, why);
    if (folder)
        cli_file_write(cli_format("%s/launcher.txt", folder), text, strlen(text), 0644);
}

static void write_all(struct run_launcher *launcher, int fd, const uint8_t *bytes, size_t size) {
    while (size) {
        struct pollfd event = {fd, POLLOUT, 0};
        if (poll(&event, 1, 100) <= 0) {
            if (*interruption)
                return;
            continue;
        }
        ssize_t written = write(fd, bytes, *interruption ? MIN(size, PIPE_BUF) : size);
        if (written < 0 && errno == EPIPE)
            end_job(launcher, 128 + SIGPIPE, 0);
        if (written < 0 && errno != EAGAIN && errno != EINTR) {
            if (launcher->status == RUN_GO_ON)
                fail_job(launcher, CLI_FAULT, cli_format("cannot write the output: %m"));
            return;
        }
        bytes += MAX(written, 0);
        size -= (size_t)MAX(written, 0);
    }
}

static void print(struct run_launcher *launcher, const struct run_record *record) {
    static struct queue text;
    const struct run_job *job = launcher->job;
    bool is_error = record->kind == RUN_STDERR;
    char label[16] = "";
    if (!job->unlabelled)
        base_format(label, sizeof label, "[%u] ", record->rank);
    for (const char *line = record->bytes, *end = line + record->size; line < end;) {
        const char *newline = memchr(line, '\n', (size_t)(end - line));
        size_t size = (size_t)((newline ? newline : end) - line);
        int status = job->hear ? job->hear(job->listener, record->rank, is_error, line, size) : 0;
        if (job->hear && status != RUN_GO_ON)
            end_job(launcher, status, 0);
        if (!job->hear && !(queue_push(&text, label, strlen(label)) &&
                            queue_push(&text, line, size) && queue_push(&text, "\n", 1)))
            exit(CLI_FAIL(CLI_FAULT, "out of host memory"));
        line += size + 1;
    }
    write_all(launcher, is_error ? STDERR_FILENO : STDOUT_FILENO, queue_front(&text),
              queue_length(&text));
    queue_drop(&text, queue_length(&text));
}

static void take_record(struct run_launcher *launcher, struct run_node *node,
                        const struct run_record *record) {
    if (record->kind == RUN_ANSWER)
        node->answer = run_record_json(record);
    if (record->kind == RUN_STDOUT || record->kind == RUN_STDERR)
        print(launcher, record);
    if (record->kind != RUN_ENDED || !node->running)
        return;
    char text[BASE_TEXT_MAX];
    struct reader reader = reader_on(record->bytes, record->size);
    int status = (int)get_u32(&reader);
    node->running--;
    if (status != 0)
        fail_job(launcher, WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                 cli_format("rank %u on %s %s", record->rank, node->remote->name,
                            cli_ending_text(status, text)));
}

static const char *last_complaint(struct run_node *node) {
    while (run_read_into(&node->process.err, &node->complaints)) {
    }
    struct remote_task task = {
        .err = cli_format("%.*s", (int)queue_length(&node->complaints),
                          node->complaints.bytes ? (char *)queue_front(&node->complaints) : "")};
    return *task.err ? remote_task_complaint(&task) : "the connection has closed";
}

static void lose(struct run_launcher *launcher, struct run_node *node, const char *why) {
    /* One whose ranks have all finished is no longer needed. */
    if (node->running || !launcher->launched)
        fail_job(launcher, CLI_FAULT, cli_format("lost %s: %s", node->remote->name, why));
    node->lost = true;
    node->running = 0;
}

static int64_t patience(void) {
    return setting_number(SETTING_TIMEOUT) * SECOND;
}

/* `waited` leaves out the time spent on output, in which no node could be heard. */
static void hear_from(struct run_launcher *launcher, struct run_node *node, int64_t waited) {
    enum { COMPLAINTS_KEPT = 4096 };
    siginfo_t ending = {0};
    /* A shared connection may hold the pipes open after ssh has gone. */
    waitid(P_PID, (id_t)node->process.pid, &ending, WEXITED | WNOHANG | WNOWAIT);
    bool heard = run_channel_read(&node->channel);
    node->silence = heard ? 0 : node->silence + waited;
    for (struct run_record record; run_channel_next(&node->channel, &record);)
        take_record(launcher, node, &record);
    run_read_into(&node->process.err, &node->complaints);
    if (queue_length(&node->complaints) > COMPLAINTS_KEPT)
        queue_drop(&node->complaints, queue_length(&node->complaints) - COMPLAINTS_KEPT);
    if (node->channel.in < 0 || (ending.si_pid && !heard))
        lose(launcher, node, last_complaint(node));
    else if (node->silence > (launcher->launched ? patience() : MAX(patience(), LEAST_PATIENCE)))
        lose(launcher, node,
             cli_format("it has been silent for %jd s (BRAID_TIMEOUT)",
                        (intmax_t)(node->silence / SECOND)));
}

static void turn(struct run_launcher *launcher) {
    enum { NAP_MS = 50 };
    struct pollfd events[3 * REMOTE_NODES_MAX];
    nfds_t count = 0;
    pthread_mutex_lock(&launcher->sending);
    bool terminates = launcher->terminate_at && base_now() >= launcher->terminate_at;
    launcher->terminate_at = terminates ? 0 : launcher->terminate_at;
    RUN_EACH(node, launcher) {
        struct run_channel *channel = &node->channel;
        if (node->lost)
            continue;
        if (terminates)
            run_channel_send(channel, RUN_TERMINATE, 0, NULL, 0);
        run_channel_flush(channel);
        events[count++] = (struct pollfd){channel->in, POLLIN, 0};
        events[count++] = (struct pollfd){node->process.err, POLLIN, 0};
        events[count++] =
            (struct pollfd){queue_length(&channel->unsent) ? channel->out : -1, POLLOUT, 0};
    }
    pthread_mutex_unlock(&launcher->sending);
    int64_t before = base_now();
    poll(events, count, NAP_MS);
    int64_t waited = MIN(base_now() - before, 2 * MILLISECOND * NAP_MS);
    if (*interruption)
        end_job(launcher, 128 + *interruption, 0);
    RUN_EACH(node, launcher)
    if (!node->lost)
        hear_from(launcher, node, waited);
}

bool run_ask(struct run_launcher *launcher, json_t **requests) {
    pthread_mutex_lock(&launcher->sending);
    RUN_EACH(node, launcher) {
        node->answer = NULL;
        run_channel_send_json(&node->channel, RUN_ASK, requests[node - launcher->nodes]);
    }
    pthread_mutex_unlock(&launcher->sending);
    RUN_EACH(node, launcher)
    while (!node->answer && launcher->status == RUN_GO_ON)
        turn(launcher);
    return launcher->status == RUN_GO_ON;
}

static bool start_agents(struct run_launcher *launcher) {
    struct remote *remote = launcher->job->remote;
    REMOTE_EACH (target, remote) {
        struct run_node *node = &launcher->nodes[launcher->count];
        const char *line = cli_format("exec %s run-node %jd", cli_quote(target->command),
                                      (intmax_t)(patience() / SECOND));
        if (!target->library)
            return CLI_FAIL(false, "%s has no libnccl.so.2 beside %s", target->name,
                            target->command);
        if (!remote_spawn(remote, target, line, false, &node->process))
            return false;
        node->remote = target;
        fcntl(node->process.err, F_SETFL, O_NONBLOCK);
        run_channel_open(&node->channel, node->process.out, node->process.in);
        launcher->count++;
    }
    return true;
}

static bool wants_network(const struct run_job *job) {
    return !job->own && !(job->network && strcmp(job->network, "none") == 0);
}

static bool greet(struct run_launcher *launcher) {
    const struct run_job *job = launcher->job;
    json_t *requests[REMOTE_NODES_MAX] = {0};
    char folder[PATH_MAX];
    bool well = true;
    if (!getcwd(folder, sizeof folder))
        folder[0] = '\0';
    for (uint32_t i = 0; i < launcher->count; i++)
        requests[i] = json_pack("{ss so so sb sb}", "do", "hello", "folder", cli_json_text(folder),
                                "image", cli_json_text(job->image ? job->image : ""), "network",
                                wants_network(job) || job->on_nccl, "id",
                                i == 0 && strcmp(job->program.items[0], "braid") == 0);
    if (!run_ask(launcher, requests))
        return false;
    RUN_EACH(node, launcher) {
        node->hello = node->answer;
        if (json_object_get(node->hello, "error"))
            well = CLI_FAIL(false, "%s: %s", node->remote->name, cli_text_at(node->hello, "error"));
    }
    return well;
}

static void start_ranks(struct run_launcher *launcher, const uint32_t *order) {
    struct run_place place = {.master = launcher->nodes};
    pthread_mutex_lock(&launcher->sending);
    for (; place.node_rank < launcher->count; place.node_rank++) {
        struct run_node *node = &launcher->nodes[order[place.node_rank]];
        place.node = node;
        for (place.local_rank = 0; place.local_rank < node->remote->slots; place.local_rank++) {
            struct run_words settings = {0};
            struct run_words command = {0};
            run_rank_describe(launcher, &place, &settings, &command);
            run_channel_send_words(&node->channel, RUN_SETTINGS, place.rank, &settings);
            run_channel_send_words(&node->channel, RUN_START, place.rank++, &command);
            node->running++;
        }
    }
    pthread_mutex_unlock(&launcher->sending);
    launcher->launched = true;
}

static bool launch(struct run_launcher *launcher) {
    const struct run_job *job = launcher->job;
    uint32_t order[REMOTE_NODES_MAX];
    for (uint32_t i = 0; i < REMOTE_NODES_MAX; i++)
        order[i] = i;
    if (!greet(launcher) || (job->image && !run_docker_check_images(launcher)) ||
        (wants_network(job) && !run_network_choose(launcher)) ||
        (job->on_nccl && !run_nccl_arrange(launcher, order)))
        return false;
    start_ranks(launcher, order);
    if (job->started)
        job->started(job->listener);
    RUN_EACH(node, launcher)
    while (node->running && interruptions < 2 &&
           (launcher->status == RUN_GO_ON || base_now() < launcher->give_up_at))
        turn(launcher);
    return true;
}

/* An agent whose input ends sweeps its node. */
static void dismiss_agents(struct run_launcher *launcher) {
    int64_t deadline = base_now() + RUN_GRACE;
    RUN_EACH(node, launcher) {
        if (node->running && interruptions < 2)
            cli_say("%s has yet to confirm that its ranks have ended", node->remote->name);
        if (node->channel.out >= 0)
            close(node->channel.out);
        if (node->channel.in >= 0)
            close(node->channel.in);
    }
    RUN_EACH(node, launcher) {
        bool hopeless = node->lost || node->running;
        while (waitpid(node->process.pid, NULL, WNOHANG) == 0) {
            if (hopeless || base_now() > deadline) {
                kill(-node->process.pid, SIGTERM);
                break;
            }
            base_sleep(MILLISECOND);
        }
        queue_free(&node->channel.received);
        queue_free(&node->channel.unsent);
        queue_free(&node->complaints);
    }
}

int run_launch(struct run_job *job) {
    static struct run_launcher launcher = {.sending = PTHREAD_MUTEX_INITIALIZER};
    pthread_t heart;
    launcher.job = job;
    launcher.remembered = remote_cluster_load();
    launcher.status = RUN_GO_ON;
    launcher.nodes = cli_keep(cli_allocate(job->remote->count, sizeof *launcher.nodes));
    REMOTE_EACH (node, job->remote)
        launcher.ranks += node->slots;
    if (launcher.ranks > RUN_RANKS_MAX)
        return CLI_FAIL(CLI_USAGE, "that makes %u ranks, and a job may have %d", launcher.ranks,
                        RUN_RANKS_MAX);
    take_signals(job->remote);
    bool beating =
        start_agents(&launcher) && base_thread_start("heartbeat", beat, &launcher, &heart) == OK;
    bool launched = beating && launch(&launcher);
    launcher.over = true;
    if (beating)
        pthread_join(heart, NULL);
    dismiss_agents(&launcher);
    return launcher.status != RUN_GO_ON ? launcher.status : launched ? CLI_OK : CLI_FAULT;
}

int run_connect_and_launch(struct run_job *job) {
    remote_defer_signals(job->remote);
    int status = remote_connect(job->remote) ? run_launch(job) : CLI_FAULT;
    remote_close(job->remote);
    if (job->remote->interruption)
        cli_end_by_signal(job->remote->interruption);
    return status;
}

bool run_add_local_node(struct remote *remote, uint32_t slots) {
    char name[HOST_NAME_MAX + 1] = "localhost";
    if (remote->count == REMOTE_NODES_MAX)
        return CLI_FAIL(false, "with this machine there are more than %d nodes", REMOTE_NODES_MAX);
    gethostname(name, sizeof name - 1);
    memmove(remote->nodes + 1, remote->nodes, remote->count++ * sizeof *remote->nodes);
    remote->nodes[0] = (struct remote_node){.host = "localhost",
                                            .name = cli_format("%s", name),
                                            .slots = slots,
                                            .local = true,
                                            .logged_in = true,
                                            .command = remote_own_command(),
                                            .library = remote_own_library()};
    return true;
}
