/* Starts a job's ranks on this node, watches them, and ends them. */
#include "agent/job_parts.h"

#include <limits.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "service/store.h"
#include "util/descendants.h"

enum {
    OUTAGE_BACKLOG_MAX = 64 << 20, /* the ranks go on while the launcher cannot be reached */
    STREAMS = 2,
};
#define OUTAGE (2 * SECOND)
#define REPORT_PERIOD SECOND
/* After a service's failure here, for the launcher to end the job. It may be out of reach. */
#define LAUNCHERS_TURN (3 * SECOND / 2)

struct rank {
    uint32_t number;
    struct texts settings, command;
    pid_t pid; /* of its `braid run-rank` or docker; 0 once that has ended */
    int input; /* closing it tells the rank to stop */
    struct job_output outputs[STREAMS];
};

static struct {
    bool is_open, is_service;
    struct job_request request;
    struct job_docker docker;
    int64_t heard_at, heartbeat_at, guard_at, report_at, terminate_at, kill_at;
    struct rank ranks[JOB_RANKS_MAX];
    uint32_t count, running;
    bool may_have_left_containers;
    struct rlimit usual_files;
} job;

/* Returns NULL, or where the ranks start in its place. */
static const char *enter_folder(const char *wanted) {
    char here[PATH_MAX];
    if (chdir(wanted) == 0) {
        setenv("PWD", wanted, 1);
        return NULL;
    }
    return cli_format("%s", getcwd(here, sizeof here) ? here : "the login's folder");
}

const char *job_open(const struct job_request *request, struct job_facts *reply) {
    job.is_open = true;
    job.request = *request;
    job.is_service = request->ledger && request->ledger->record.service;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    getrlimit(RLIMIT_NOFILE, &job.usual_files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){job.usual_files.rlim_max, job.usual_files.rlim_max});
    /* This comes first, since an earlier start's ranks may hold ports and memory. */
    if (request->ledger)
        NODE_TRY(store_join(request->ledger, request->head));
    NODE_TRY(job_gather_facts(request, reply));
    reply->stopped = request->ledger && store_has_word_to_stop(request->ledger);
    reply->folder = enter_folder(request->folder);
    if (request->image)
        NODE_TRY(job_docker_open(request, &job.docker));
    reply->docker = job.docker;
    job_memory_uncache(request->uncache);
    NODE_TRY(job_memory_lack(request->memory_floor));
    return request->check && job.is_service ? job_check_start(request) : NULL;
}

bool job_is_open(void) {
    return job.is_open;
}

int64_t job_timeout(void) {
    return job.request.timeout_seconds * SECOND;
}

static _Noreturn void exec_rank(struct rank *rank) {
    if (!job.request.image)
        ARRAY_EACH (setting, rank->settings)
            putenv((char *)*setting);
    *ARRAY_ADD(rank->command) = NULL;
    const char *program = rank->command.items[0] ? rank->command.items[0] : "";
    if (setrlimit(RLIMIT_NOFILE, &job.usual_files) == 0)
        execvp(program, (char **)rank->command.items);
    _Exit(CLI_FAIL(127, "cannot run %s: %m", program));
}

/* `docker inspect` would show them, and Docker would keep them on the disk. */
static void send_unlisted(const struct rank *rank) {
    if (job.request.image)
        ARRAY_EACH (setting, rank->settings)
            (void)!write(rank->input, *setting, strlen(*setting) + 1);
    (void)!write(rank->input, "", 1);
}

/* In a session of its own, so that what kills this agent's group leaves `braid run-rank` to tidy
 * up. */
static bool fork_rank(struct rank *rank) {
    struct job_output *outputs = rank->outputs;
    outputs[0] = (struct job_output){.kind = CHANNEL_STDOUT, .rank = rank->number};
    outputs[1] =
        (struct job_output){.kind = CHANNEL_STDERR, .rank = rank->number, .awaits_mark = true};
    rank->pid = cli_fork_with_pipes(&rank->input, &outputs[0].fd, &outputs[1].fd);
    if (rank->pid == 0)
        exec_rank(rank);
    if (rank->pid > 0)
        send_unlisted(rank);
    return rank->pid > 0;
}

static bool start_rank(const struct channel_frame *frame) {
    struct rank rank = {.number = frame->rank};
    const char *word = memcpy(cli_new(frame->size + 1, 1), frame->bytes, frame->size);
    const char *end = word + frame->size;
    for (; word < end && *word; word += strlen(word) + 1)
        *ARRAY_ADD(rank.settings) = word;
    for (word++; word < end; word += strlen(word) + 1)
        *ARRAY_ADD(rank.command) = word;
    if (job.count == JOB_RANKS_MAX)
        return CLI_FAIL(false, "a node may have %d ranks", JOB_RANKS_MAX);
    node_tcp_close(); /* the ranks may need every port of BRAID_PORTS */
    if (!fork_rank(&rank))
        return CLI_FAIL(false, "cannot start rank %u: %m; see `ulimit -n` and `ulimit -u`",
                        frame->rank);
    job.ranks[job.count++] = rank;
    job.running++;
    return true;
}

static void terminate_ranks(bool at_once) {
    if (job.kill_at)
        return;
    job.kill_at = base_now() + (job.is_service ? JOB_SERVICE_GRACE + SECOND : 3 * JOB_GRACE);
    for (uint32_t i = 0; i < job.count; i++) {
        if (at_once)
            (void)!write(job.ranks[i].input, "", 1);
        close(job.ranks[i].input);
    }
}

static void terminate_soon(void) {
    if (job.is_service && !job.terminate_at)
        job.terminate_at = base_now() + LAUNCHERS_TURN;
}

bool job_obey(const struct channel_frame *frame) {
    job.heard_at = base_now();
    if (frame->kind != CHANNEL_START && frame->kind != CHANNEL_TERMINATE)
        return true;
    if (!job.is_open)
        return CLI_FAIL(false, "no job is open here");
    if (frame->kind == CHANNEL_TERMINATE)
        terminate_ranks(false);
    return job.kill_at || start_rank(frame);
}

/* A daemon that is rootless, or itself in a container, may not lift the limit on locked memory. */
static bool retry_with_usual_limit(struct channel *channel, struct rank *rank) {
    static const char warning[] = "braid run: warning: Docker may not lift the memlock limit here, "
                                  "so the container has the daemon's own\n";
    const struct job_output *errors = &rank->outputs[1];
    if (!job.request.image || job.kill_at || !errors->awaits_mark ||
        !job_docker_refused_limit(&errors->held) || !job_docker_drop_limit(&rank->command))
        return false;
    struct rank refused = *rank;
    if (!fork_rank(rank)) {
        *rank = refused;
        return false;
    }
    close(refused.input);
    for (int stream = 0; stream < STREAMS; stream++) {
        if (refused.outputs[stream].fd >= 0)
            close(refused.outputs[stream].fd);
        queue_free(&refused.outputs[stream].held);
    }
    channel_send(channel, CHANNEL_STDERR, rank->number, warning, strlen(warning));
    return true;
}

static void take_exit(struct channel *channel, struct rank *rank, int status) {
    enum { READS_MAX = 64 }; /* more than a pipe holds; an orphan may go on writing */
    uint8_t bytes[sizeof(uint32_t)];
    struct writer writer = writer_on(bytes, sizeof bytes);
    for (struct job_output *output = rank->outputs; output < rank->outputs + STREAMS; output++)
        for (int i = 0; i < READS_MAX && job_output_read(output, channel); i++)
            job_output_send(output, channel, JOB_FLUSH_NONE);
    if (retry_with_usual_limit(channel, rank))
        return;
    for (int stream = 0; stream < STREAMS; stream++)
        job_output_finish(&rank->outputs[stream], channel);
    put_u32(&writer, (uint32_t)status);
    channel_send(channel, CHANNEL_EXIT, rank->number, bytes, sizeof bytes);
    /* A client that was killed, or that lost its daemon, has not seen its container end. */
    job.may_have_left_containers |= status != 0;
    rank->pid = 0;
    job.running--;
    terminate_soon();
}

static void guard_memory(struct channel *channel) {
    const char *lack = job_memory_lack(job.request.memory_floor);
    if (!lack)
        return;
    terminate_ranks(true);
    const char *why =
        cli_format("%s, so its ranks were killed before the node could lock up", lack);
    channel_send(channel, CHANNEL_FAULT, 0, why, strlen(why));
}

static void watch_ranks(struct channel *channel) {
    int64_t now = base_now();
    uint32_t mark = cli_keep_mark();
    if (now >= job.guard_at) {
        job.guard_at = now + JOB_TICK / 2;
        guard_memory(channel);
    }
    if (job.is_service && now >= job.report_at) {
        job.report_at = now + REPORT_PERIOD;
        if (job_report_send(channel, &job.request, job.docker.pages))
            terminate_soon();
    }
    cli_keep_release(mark);
    if (job.terminate_at && now >= job.terminate_at)
        terminate_ranks(false);
}

/* A supervisor that is stopped, or whose container is paused, has not obeyed. */
static void kill_ranks(void) {
    if (job.running)
        job_docker_kill(&job.docker);
    descendants_signal(SIGKILL);
}

nfds_t job_events(struct channel *channel, struct pollfd events[JOB_EVENTS_MAX]) {
    size_t most = base_now() > job.heard_at + OUTAGE ? OUTAGE_BACKLOG_MAX : JOB_BACKLOG_MAX;
    nfds_t count = channel_backlog(channel) < most ? STREAMS * job.count : 0;
    for (nfds_t i = 0; i < count; i++)
        events[i] = (struct pollfd){job.ranks[i / STREAMS].outputs[i % STREAMS].fd, POLLIN, 0};
    return count;
}

void job_advance(struct channel *channel, const struct pollfd *events, nfds_t count) {
    int status;
    if (!job.is_open) /* then the children are those of other requests */
        return;
    for (nfds_t i = 0; i < count; i++) {
        struct job_output *output = &job.ranks[i / STREAMS].outputs[i % STREAMS];
        if (events[i].revents)
            (void)job_output_read(output, channel);
        job_output_send(output, channel, (enum job_flush)job.request.flush);
    }
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        for (uint32_t i = 0; i < job.count; i++)
            if (job.ranks[i].pid == pid)
                take_exit(channel, &job.ranks[i], status);
    if (job.running && !job.kill_at)
        watch_ranks(channel);
    if (job.kill_at && base_now() > job.kill_at)
        kill_ranks();
    if (base_now() > job.heartbeat_at && !channel_backlog(channel)) {
        channel_send(channel, CHANNEL_HEARTBEAT, 0, NULL, 0);
        job.heartbeat_at = base_now() + JOB_HEARTBEAT;
    }
}

void job_close(struct channel *channel) {
    static struct pollfd events[JOB_EVENTS_MAX];
    if (!job.is_open)
        return;
    terminate_ranks(false);
    /* The output is still read, so that no rank blocks on its way out. */
    while (job.running && base_now() <= job.kill_at) {
        nfds_t count = job_events(channel, events);
        poll(events, count, 10);
        job_advance(channel, events, count);
    }
    descendants_end(0);
    if (job.running || job.may_have_left_containers)
        job_docker_kill(&job.docker);
    if (job.docker.pages)
        cli_folder_remove(job.docker.pages);
    store_leave();
}
