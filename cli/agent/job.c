/* Starts a job's ranks on this node, passes on their output, and ends them. */
#include "agent/node.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "util/descendants.h"

enum {
    BACKLOG_MAX = 1 << 20, /* beyond this, the ranks wait for the launcher to take their output */
    LINE_BYTES_MAX = 1 << 20, /* a longer line is cut in pieces */
    STREAMS = 2,
};

struct rank {
    uint32_t number;
    pid_t pid; /* of its `braid run-rank` or docker; 0 once that has ended */
    int input; /* closing it tells the rank to stop */
    int streams[STREAMS];
    struct queue partial[STREAMS];
};

static struct {
    int64_t timeout, heartbeat_at, kill_at;
    struct rank ranks[JOB_RANKS_MAX];
    uint32_t count, running;
    struct rlimit usual_files;
    const char *pages;
} job;

const char *job_open(const struct job_request *request, struct job_facts *reply) {
    job.timeout = request->timeout_seconds * SECOND;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    getrlimit(RLIMIT_NOFILE, &job.usual_files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){job.usual_files.rlim_max, job.usual_files.rlim_max});
    /* Where the launcher's folder is missing, the ranks start where the login did. */
    if (chdir(request->folder) == 0)
        setenv("PWD", request->folder, 1);
    const char *why = job_gather_facts(request, reply);
    job.pages = reply->docker.pages;
    return why;
}

int64_t job_timeout(void) {
    return job.timeout;
}

static _Noreturn void exec_rank(const struct channel_frame *frame) {
    struct texts command = {0};
    char *word = memcpy(cli_allocate(frame->size + 1, 1), frame->bytes, frame->size);
    const char *end = word + frame->size;
    for (; word < end && *word; word += strlen(word) + 1)
        putenv(word);
    for (word++; word < end; word += strlen(word) + 1)
        *ARRAY_ADD(command) = word;
    *ARRAY_ADD(command) = NULL;
    const char *program = command.items[0] ? command.items[0] : "";
    if (setrlimit(RLIMIT_NOFILE, &job.usual_files) == 0)
        execvp(program, (char **)command.items);
    _Exit(CLI_FAIL(127, "cannot run %s: %m", program));
}

/* In a session of its own, so that what kills this agent's group leaves `braid run-rank` to tidy
 * up. */
static bool start_rank(const struct channel_frame *frame) {
    struct rank rank = {.number = frame->rank};
    if (job.count == JOB_RANKS_MAX)
        return CLI_FAIL(false, "a node may have %d ranks", JOB_RANKS_MAX);
    node_tcp_close(); /* the ranks may need every port of BRAID_PORTS */
    rank.pid = cli_fork_with_pipes(&rank.input, &rank.streams[0], &rank.streams[1]);
    if (rank.pid < 0)
        return CLI_FAIL(false, "cannot start rank %u: %m; see `ulimit -n` and `ulimit -u`",
                        frame->rank);
    if (rank.pid == 0)
        exec_rank(frame);
    job.ranks[job.count++] = rank;
    job.running++;
    return true;
}

static void terminate_ranks(void) {
    if (job.kill_at)
        return;
    job.kill_at = base_now() + 3 * JOB_GRACE;
    for (uint32_t i = 0; i < job.count; i++)
        close(job.ranks[i].input);
}

bool job_obey(const struct channel_frame *frame) {
    if (!job.timeout)
        return CLI_FAIL(false, "no job is open here");
    if (frame->kind == CHANNEL_TERMINATE)
        terminate_ranks();
    return job.kill_at || start_rank(frame);
}

/* Sends the whole lines, or with `last` everything. Returns whether there was more to read. */
static bool forward_output(struct channel *channel, struct rank *rank, int stream, bool last) {
    struct queue *partial = &rank->partial[stream];
    bool more = channel_read_into(&rank->streams[stream], partial);
    const uint8_t *front = queue_front(partial);
    size_t size = queue_length(partial);
    if (size && (more || !last)) {
        const uint8_t *newline = memrchr(front, '\n', size);
        if (newline)
            size = (size_t)(newline + 1 - front);
        else if (size < LINE_BYTES_MAX)
            size = 0;
    }
    if (size)
        channel_send(channel, stream ? CHANNEL_STDERR : CHANNEL_STDOUT, rank->number, front, size);
    queue_drop(partial, size);
    return more;
}

static void report_exit(struct channel *channel, struct rank *rank, int status) {
    enum { READS_MAX = 64 }; /* more than a pipe holds; an orphan may go on writing */
    uint8_t bytes[sizeof(uint32_t)];
    struct writer writer = writer_on(bytes, sizeof bytes);
    for (int stream = 0; stream < STREAMS; stream++)
        for (int i = 0; i < READS_MAX && forward_output(channel, rank, stream, true); i++) {
        }
    put_u32(&writer, (uint32_t)status);
    channel_send(channel, CHANNEL_EXIT, rank->number, bytes, sizeof bytes);
    rank->pid = 0;
    job.running--;
}

nfds_t job_events(struct channel *channel, struct pollfd events[JOB_EVENTS_MAX]) {
    nfds_t count = channel_backlog(channel) < BACKLOG_MAX ? STREAMS * job.count : 0;
    for (nfds_t i = 0; i < count; i++)
        events[i] = (struct pollfd){job.ranks[i / STREAMS].streams[i % STREAMS], POLLIN, 0};
    return count;
}

void job_advance(struct channel *channel, const struct pollfd *events, nfds_t count) {
    int status;
    if (!job.timeout) /* then the children are those of other requests */
        return;
    for (nfds_t i = 0; i < count; i++)
        if (events[i].revents)
            forward_output(channel, &job.ranks[i / STREAMS], (int)(i % STREAMS), false);
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        for (uint32_t i = 0; i < job.count; i++)
            if (job.ranks[i].pid == pid)
                report_exit(channel, &job.ranks[i], status);
    if (job.kill_at && base_now() > job.kill_at)
        descendants_signal(SIGKILL);
    if (base_now() > job.heartbeat_at && !channel_backlog(channel)) {
        channel_send(channel, CHANNEL_HEARTBEAT, 0, NULL, 0);
        job.heartbeat_at = base_now() + JOB_HEARTBEAT;
    }
}

void job_close(struct channel *channel) {
    static struct pollfd events[JOB_EVENTS_MAX];
    if (!job.timeout)
        return;
    terminate_ranks();
    /* The output is still read, so that no rank blocks on its way out. */
    while (job.running && base_now() <= job.kill_at) {
        nfds_t count = job_events(channel, events);
        poll(events, count, 10);
        job_advance(channel, events, count);
    }
    descendants_end(0);
    if (job.pages)
        cli_folder_remove(job.pages);
}
