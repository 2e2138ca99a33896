/* `braid run-node`: a job's agent on one node. It starts the keepers and passes on their output. It
 * ends them when the launcher says so, hangs up or falls silent. */
#include "cmd/run/private.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <poll.h>
#include <sodium.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/cause.h"
#include "telemetry/telemetry.h"

/* Beyond this, the ranks wait for the launcher to take their output. */
enum { BACKLOG_MAX = 1 << 20, STREAMS = 2, FIXED_EVENTS = 4 };

struct rank {
    uint32_t number;
    pid_t pid; /* 0 once it has ended */
    int lifeline;
    int streams[STREAMS];
    struct queue partial[STREAMS];
};

struct agent {
    struct run_channel channel;
    struct run_probe probe;
    struct run_words settings;
    struct rank ranks[RUN_RANKS_MAX];
    uint32_t count, running;
    int signals;
    sigset_t usual_signals;
    struct rlimit usual_files;
    const char *pages; /* the folder in which containers publish, or NULL */
    int64_t heard_at, beat_at, kill_at;
    bool abandoned;
};

static void add_id(json_t *hello) {
    struct bootstrap_id id;
    char text[2 * sizeof id + 1];
    struct base_cause cause;
    if (base_catch(bootstrap_id_create_fresh(&id), &cause) == OK)
        cli_set_text(hello, "id", sodium_bin2hex(text, sizeof text, id.bytes, sizeof id));
    else
        cli_set_text(hello, "error", cause.text);
}

static json_t *greet(struct agent *agent, const json_t *request) {
    json_t *hello = json_object();
    const char *image = cli_text_at(request, "image");
    /* Where the launcher's folder is missing, the ranks start where the login did. */
    if (chdir(cli_text_at(request, "folder")) == 0)
        setenv("PWD", cli_text_at(request, "folder"), 1);
    cli_set_text(hello, "path", getenv("PATH"));
    struct base_cause cause;
    if (cli_flag_at(request, "network") &&
        base_catch(run_probe_listen(&agent->probe), &cause) != OK)
        cli_set_text(hello, "error", cause.text);
    if (agent->probe.port) {
        json_object_set_new(hello, "devices", run_devices_survey());
        cli_set_text(hello, "token", agent->probe.token);
        cli_set_number(hello, "port", agent->probe.port);
        cli_set_number(hello, "free_port", run_probe_free_port());
    }
    if (cli_flag_at(request, "id"))
        add_id(hello);
    if (*image) {
        agent->pages = mkdtemp(cli_format(TELEMETRY_JOB_FOLDERS "XXXXXX"));
        cli_set_text(hello, "pages", agent->pages);
        run_docker_survey(image, hello);
    }
    return hello;
}

static void answer(struct agent *agent, const json_t *request) {
    json_t *reply =
        strcmp(cli_text_at(request, "do"), "hello") == 0
            ? greet(agent, request)
            : json_pack("{so}", "reached",
                        run_probe_make(&agent->probe, json_object_get(request, "calls")));
    run_channel_send_json(&agent->channel, RUN_ANSWER, reply);
    agent->heard_at = base_now();
}

static _Noreturn void become(struct agent *agent, const struct run_words *command, int in, int out,
                             int err) {
    setsid(); /* so that what kills this agent's group leaves the keeper to tidy up */
    signal(SIGPIPE, SIG_DFL);
    sigprocmask(SIG_SETMASK, &agent->usual_signals, NULL);
    for (uint32_t i = 0; i < agent->settings.count; i++)
        putenv((char *)agent->settings.items[i]);
    if (dup2(in, STDIN_FILENO) >= 0 && dup2(out, STDOUT_FILENO) >= 0 &&
        dup2(err, STDERR_FILENO) >= 0 && setrlimit(RLIMIT_NOFILE, &agent->usual_files) == 0)
        execvp(command->items[0], (char **)command->items);
    _Exit(CLI_FAIL(127, "cannot run %s: %m", command->items[0]));
}

static void start(struct agent *agent, const struct run_record *record) {
    struct run_words command = run_record_words(record);
    int in[2];
    int out[2];
    int err[2];
    pid_t pid = -1;
    if (agent->probe.port)
        bootstrap_loop_close(&agent->probe.board);
    agent->probe.port = 0;
    if (!command.count || agent->count == RUN_RANKS_MAX || pipe2(in, O_CLOEXEC) != 0 ||
        pipe2(out, O_CLOEXEC) != 0 || pipe2(err, O_CLOEXEC) != 0 || (pid = fork()) < 0) {
        cli_say("cannot start rank %u: %m; see `ulimit -n` and `ulimit -u`", record->rank);
        agent->abandoned = true;
        return;
    }
    if (pid == 0)
        become(agent, &command, in[0], out[1], err[1]);
    close(in[0]);
    close(out[1]);
    close(err[1]);
    fcntl(out[0], F_SETFL, O_NONBLOCK);
    fcntl(err[0], F_SETFL, O_NONBLOCK);
    agent->ranks[agent->count++] = (struct rank){
        .number = record->rank, .pid = pid, .lifeline = in[1], .streams = {out[0], err[0]}};
    agent->running++;
}

static void terminate(struct agent *agent) {
    if (agent->kill_at)
        return;
    agent->kill_at = base_now() + 3 * RUN_GRACE;
    for (struct rank *rank = agent->ranks; rank < agent->ranks + agent->count; rank++)
        close(rank->lifeline);
}

static void obey(struct agent *agent) {
    if (run_channel_read(&agent->channel))
        agent->heard_at = base_now();
    for (struct run_record record; run_channel_next(&agent->channel, &record);) {
        if (record.kind == RUN_ASK)
            answer(agent, run_record_json(&record));
        else if (record.kind == RUN_SETTINGS)
            agent->settings = run_record_words(&record);
        else if (record.kind == RUN_START && !agent->kill_at)
            start(agent, &record);
        else if (record.kind == RUN_TERMINATE)
            terminate(agent);
    }
}

/* Sends the whole lines, or with `last` everything. Returns whether there was more to read. */
static bool pass_on(struct agent *agent, struct rank *rank, int stream, bool last) {
    struct queue *partial = &rank->partial[stream];
    bool more = run_read_into(&rank->streams[stream], partial);
    const uint8_t *front = queue_front(partial);
    size_t size = queue_length(partial);
    const uint8_t *newline = size ? memrchr(front, '\n', size) : NULL;
    if (more || !last)
        size = newline ? (size_t)(newline + 1 - front) : size >= RUN_LINE_MAX ? size : 0;
    if (size && !agent->abandoned)
        run_channel_send(&agent->channel, stream ? RUN_STDERR : RUN_STDOUT, rank->number, front,
                         size);
    queue_drop(partial, size);
    return more;
}

static void bury(struct agent *agent, struct rank *rank, int status) {
    enum { READS_MAX = 64 }; /* more than a pipe holds; an orphan may go on writing */
    uint8_t bytes[sizeof(uint32_t)];
    struct writer writer = writer_on(bytes, sizeof bytes);
    for (int stream = 0; stream < STREAMS; stream++)
        for (int reads = 0; reads < READS_MAX && pass_on(agent, rank, stream, true); reads++) {
        }
    put_u32(&writer, (uint32_t)status);
    if (!agent->abandoned)
        run_channel_send(&agent->channel, RUN_ENDED, rank->number, bytes, sizeof bytes);
    rank->pid = 0;
    agent->running--;
}

static void take_signals(struct agent *agent) {
    int status;
    for (struct signalfd_siginfo got; read(agent->signals, &got, sizeof got) > 0;)
        if (got.ssi_signo != SIGCHLD)
            agent->abandoned = CLI_FAIL(true, "it got SIG%s", sigabbrev_np((int)got.ssi_signo));
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        for (struct rank *rank = agent->ranks; rank < agent->ranks + agent->count; rank++)
            if (rank->pid == pid)
                bury(agent, rank, status);
}

static void turn(struct agent *agent) {
    static struct pollfd events[FIXED_EVENTS + STREAMS * RUN_RANKS_MAX];
    struct run_channel *channel = &agent->channel;
    bool has_room = agent->abandoned || queue_length(&channel->unsent) < BACKLOG_MAX;
    nfds_t count = 0;
    events[count++] = (struct pollfd){channel->in, POLLIN, 0};
    events[count++] =
        (struct pollfd){queue_length(&channel->unsent) ? channel->out : -1, POLLOUT, 0};
    events[count++] = (struct pollfd){agent->signals, POLLIN, 0};
    events[count++] =
        (struct pollfd){agent->probe.port ? agent->probe.board.listeners[0].fd : -1, POLLIN, 0};
    for (uint32_t i = 0; has_room && i < STREAMS * agent->count; i++)
        events[count++] =
            (struct pollfd){agent->ranks[i / STREAMS].streams[i % STREAMS], POLLIN, 0};
    poll(events, count, RUN_HEARTBEAT / MILLISECOND);

    if (events[3].revents)
        run_probe_serve(&agent->probe);
    for (nfds_t i = 0; i + FIXED_EVENTS < count; i++)
        if (events[i + FIXED_EVENTS].revents)
            pass_on(agent, &agent->ranks[i / STREAMS], (int)(i % STREAMS), false);
    take_signals(agent);
    obey(agent);
    run_channel_flush(channel);
    if (base_now() > agent->beat_at && !queue_length(&channel->unsent)) {
        run_channel_send(channel, RUN_BEAT, 0, NULL, 0);
        agent->beat_at = base_now() + RUN_HEARTBEAT;
    }
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    (void)remove(path);
    return 0;
}

int cli_run_node(int argc, char **argv) {
    static struct agent agent;
    sigset_t awaited;
    uint64_t seconds;
    if (argc != 2 || !cli_parse_number(argv[1], &seconds) || sodium_init() < 0)
        return CLI_FAIL(CLI_USAGE, "`braid run` runs this command, on each node");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signal(SIGPIPE, SIG_IGN);
    cli_signals_take(&awaited, &agent.usual_signals);
    agent.signals = signalfd(-1, &awaited, SFD_CLOEXEC | SFD_NONBLOCK);
    getrlimit(RLIMIT_NOFILE, &agent.usual_files);
    setrlimit(RLIMIT_NOFILE,
              &(struct rlimit){agent.usual_files.rlim_max, agent.usual_files.rlim_max});
    run_channel_open(&agent.channel, STDIN_FILENO, STDOUT_FILENO);
    agent.heard_at = base_now();
    while (!agent.abandoned || agent.running) {
        turn(&agent);
        agent.abandoned |= agent.channel.in < 0 || agent.channel.out < 0;
        if (!agent.abandoned && (uint64_t)((base_now() - agent.heard_at) / SECOND) >= seconds)
            agent.abandoned = CLI_FAIL(true, "the launcher was silent for %ju s (BRAID_TIMEOUT)",
                                       (uintmax_t)seconds);
        if (agent.abandoned)
            terminate(&agent);
        if (agent.kill_at && base_now() > agent.kill_at && run_family_signal(SIGKILL) &&
            agent.abandoned)
            break;
    }
    run_family_end(0);
    if (agent.pages)
        nftw(agent.pages, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    return CLI_OK;
}
