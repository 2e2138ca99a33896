/* What a node sees of a service: its communicators, and on the first node whether it answers. The
 * launcher does the judging. */
#include "agent/job_parts.h"

#include <netdb.h>
#include <unistd.h>

#include "telemetry/telemetry.h"
#include "util/descendants.h"

/* A first request may wait for kernels to be compiled. */
enum { ANSWER_SECONDS = 120 };
#define EAGER_PAUSE (SECOND / 4)
/* A server logs each request that it finds fault with. */
#define MISTAKE_PAUSE (2 * SECOND)

/* The thread keeps no memory, since the agent's own releases what was kept after its marks. */
static struct {
    struct addrinfo *server;
    const char *get, *post; /* whole requests; the second may be NULL */
    const char *get_path, *post_path;
    bool repeats_post;
    atomic_bool is_of_post; /* which of the two gave `outcome` */
    int64_t pause;
    atomic_int outcome;       /* an HTTP status, or a negated errno */
    _Atomic int64_t asked_at; /* of the request that has yet to be answered, or 0 */
} check;

static int call_server(void) {
    struct timeval patience = {.tv_sec = ANSWER_SECONDS};
    int fd = socket(check.server->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    (void)setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    (void)setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (connect(fd, check.server->ai_addr, check.server->ai_addrlen) == 0)
        return fd;
    int error = errno;
    close(fd);
    return -error;
}

/* The whole answer is read, so that the server sees no client give up. */
static int ask(const char *request) {
    char start[sizeof "HTTP/1.1 200"] = "";
    char rest[4096];
    int fd = call_server();
    if (fd < 0)
        return fd;
    errno = ECONNRESET;
    bool heard = send(fd, request, strlen(request), MSG_NOSIGNAL) > 0 &&
                 recv(fd, start, sizeof start - 1, MSG_WAITALL) == sizeof start - 1;
    int error = errno == EAGAIN ? ETIMEDOUT : errno;
    while (heard && recv(fd, rest, sizeof rest, 0) > 0) {
    }
    close(fd);
    if (!heard)
        return -error;
    return cli_starts_with(start, "HTTP/1.") ? (int)strtol(start + strlen("HTTP/1.1 "), NULL, 10)
                                             : -EPROTO;
}

static bool is_yes(int outcome) {
    return outcome / 100 == 2;
}

/* A server that is starting or busy says 5xx or 429. */
static bool is_mistake(int outcome) {
    enum { TOO_MANY_REQUESTS = 429 };
    return (outcome / 100 == 3 || outcome / 100 == 4) && outcome != TOO_MANY_REQUESTS;
}

static void *make_checks(void *unused) {
    (void)unused;
    for (bool was_ready = false;;) {
        check.asked_at = base_now();
        int outcome = ask(check.get);
        bool posts = is_yes(outcome) && check.post && (!was_ready || check.repeats_post);
        if (posts)
            outcome = ask(check.post);
        check.is_of_post = posts;
        check.outcome = outcome;
        check.asked_at = 0;
        was_ready |= is_yes(outcome);
        base_sleep(was_ready ? check.pause : is_mistake(outcome) ? MISTAKE_PAUSE : EAGER_PAUSE);
    }
    return NULL;
}

static const char *make_request(const struct job_check *wanted, const char *path,
                                const char *body) {
    const char *key =
        wanted->bearer ? cli_format("Authorization: Bearer %s\r\n", wanted->bearer) : "";
    const char *content =
        body ? cli_format("Content-Type: application/json\r\nContent-Length: %zu\r\n", strlen(body))
             : "";
    return cli_format("%s %s HTTP/1.1\r\nHost: localhost:%jd\r\nConnection: close\r\n%s%s\r\n%s",
                      body ? "POST" : "GET", path, wanted->port, key, content, body ? body : "");
}

const char *job_check_start(const struct job_request *request) {
    const struct job_check *wanted = request->check;
    const char *address = wanted->address ? wanted->address : "127.0.0.1";
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    pthread_t thread;
    int error = getaddrinfo(address, cli_format("%jd", wanted->port), &hints, &check.server);
    if (error)
        return cli_format("cannot find %s: %s", address, gai_strerror(error));
    int fd = call_server();
    if (fd >= 0) {
        close(fd);
        return cli_format("another program listens on port %jd already", wanted->port);
    }
    check.get_path = wanted->path ? wanted->path : "/";
    check.post_path = wanted->trial_path;
    check.get = make_request(wanted, check.get_path, NULL);
    if (wanted->trial_path)
        check.post = make_request(wanted, wanted->trial_path, wanted->trial_body);
    /* A lone rank makes no calls, by which a long queue could be told from a hang. */
    check.repeats_post = request->ranks > 1;
    check.pause = request->check_seconds * SECOND;
    check.outcome = fd;
    return node_cause(base_thread_start("check", make_checks, NULL, &thread));
}

static const char *complaint_of(int outcome) {
    int64_t asked_at = check.asked_at;
    if (outcome < 0)
        return strerror(-outcome);
    if (!is_yes(outcome))
        return cli_format("HTTP status %d for %s", outcome,
                          check.is_of_post ? check.post_path : check.get_path);
    return asked_at && base_now() > asked_at + check.pause ? "a request is still waiting" : NULL;
}

/* Another job may have the same name. Containers are not among the descendants, but have their
 * pages in a folder of the job's own. */
static bool is_of_job(const struct sample_process *process, const char *pages) {
    if (pages)
        return access(cli_format("%s/" TELEMETRY_NAME "-%s", pages, process->id), F_OK) == 0;
    ARRAY_EACH (pid, descendants_list())
        if (*pid == process->pid)
            return true;
    return false;
}

bool job_report_send(struct channel *channel, const struct job_request *request,
                     const char *pages) {
    struct sample sample = {0};
    int outcome = check.outcome;
    struct job_report report = {.complaint = request->check ? complaint_of(outcome) : NULL,
                                .is_closed = outcome == -ECONNREFUSED,
                                .is_mistaken = is_mistake(outcome)};
    bool failed = false;
    report.answers = request->check && !report.complaint;
    sample_processes(&sample);
    ARRAY_EACH (process, sample.processes) {
        if (!is_of_job(process, pages))
            continue;
        process->timings = ""; /* large, and only for `braid top` */
        *ARRAY_ADD(report.processes) = *process;
        ARRAY_EACH (rank, process->ranks)
            failed |= *rank->error != '\0';
    }
    if (channel_backlog(channel) < JOB_BACKLOG_MAX || failed) {
        json_t *json = schema_pack(&job_report_schema, &report);
        channel_send_json(channel, CHANNEL_REPORT, json);
        json_decref(json);
    }
    return failed;
}
