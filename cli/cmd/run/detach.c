/* --detach, `braid logs` and `braid stop`. A detached job is a folder that holds its log, its exit
 * status once it has one, and a file that its launcher keeps locked. The lock names the process,
 * and cannot outlive it. */
#include "cmd/run/run.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "telemetry/telemetry.h"

enum { NAME_LENGTH_MAX = 63 };

bool run_name_is_valid(const char *name) {
    size_t length =
        strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");
    return length && !name[length] && length <= NAME_LENGTH_MAX && *name != '.' && *name != '-';
}

static const char *file_of(const char *job, const char *file) {
    char path[PATH_MAX];
    telemetry_state_path(path, sizeof path, "jobs");
    return cli_format("%s/%s/%s", path, job, file);
}

/* The launcher's process, or 0 if the job is over. */
static pid_t holder_of(int lock) {
    struct flock wanted = {.l_type = F_WRLCK};
    return fcntl(lock, F_GETLK, &wanted) == 0 && wanted.l_type != F_UNLCK ? wanted.l_pid : 0;
}

/* A name that the user did not choose gets a number if it is taken. The lock stays open. */
static bool claim_name(struct launch_job *job, bool named) {
    const char *stem = job->name;
    if (!cli_state_folder("jobs"))
        return CLI_FAIL(false, "cannot make a folder for the log: %m; see BRAID_STATE_DIR");
    for (uint32_t number = 2;; job->name = cli_format("%.50s-%u", stem, number++)) {
        mkdir(file_of(job->name, ""), 0700);
        int lock = open(file_of(job->name, "lock"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (lock >= 0 && fcntl(lock, F_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0)
            return true;
        if (lock < 0 || (errno != EAGAIN && errno != EACCES))
            return CLI_FAIL(false, "cannot lock %s: %m", file_of(job->name, "lock"));
        close(lock);
        if (named)
            return CLI_FAIL(false, "a job called %s is running; `braid stop %s` ends it", stem,
                            stem);
    }
}

static int log_fd, parent_fd;

/* Until now, the terminal has had whatever went wrong. */
static void detach(void *job) {
    const char *name = ((const struct launch_job *)job)->name;
    dprintf(STDOUT_FILENO, "%s\n", name);
    cli_say("started; `braid logs -f %s` shows its output, and `braid stop %s` ends it", name,
            name);
    setsid();
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(log_fd, STDOUT_FILENO);
    dup2(log_fd, STDERR_FILENO);
    (void)!write(parent_fd, "", 1);
}

static int run_in_background(struct launch_job *job, bool named) {
    if (!claim_name(job, named))
        return CLI_FAULT;
    const char *path = file_of(job->name, "log");
    unlink(file_of(job->name, "status"));
    (void)rename(path, file_of(job->name, "log.old"));
    log_fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (log_fd < 0)
        return CLI_FAIL(CLI_FAULT, "cannot write %s: %m", path);
    job->started = detach;
    job->listener = job;
    int status = launch_run(job);
    const char *text = job->remote->interruption ? "stopped\n" : cli_format("%d\n", status);
    cli_file_write(file_of(job->name, "status"), text, strlen(text), 0600);
    return status;
}

int run_detached(struct launch_job *job, bool named) {
    int started[2];
    int status;
    char byte;
    signal(SIGCHLD, SIG_DFL);
    pid_t pid = pipe2(started, O_CLOEXEC) == 0 ? fork() : -1;
    if (pid < 0)
        return CLI_FAIL(CLI_FAULT, "cannot start a process: %m");
    if (pid == 0) {
        /* `braid stop` must work even if this was started with it ignored. */
        signal(SIGTERM, SIG_DFL);
        parent_fd = started[1];
        return run_in_background(job, named);
    }
    close(started[1]);
    if (read(started[0], &byte, 1) == 1)
        return CLI_OK;
    return waitpid(pid, &status, 0) == pid && WIFEXITED(status) ? WEXITSTATUS(status) : CLI_FAULT;
}

SCHEMA(detached_job, TEXT(name), FLAG(running), FLAG(stopped),
       NUMBER_OR_NULL(exit), /* if it has an exit status */
       NUMBER(started_ms));
SCHEMA_LIST(detached_jobs, detached_job);

/* By name. */
static struct detached_jobs list_jobs(void) {
    struct detached_jobs jobs = {0};
    ARRAY_EACH (entry, texts_in_folder(file_of(".", ""), "*")) {
        const char *name = *entry;
        uint64_t *status = cli_new(1, sizeof *status);
        struct statx log;
        if (!run_name_is_valid(name) ||
            statx(AT_FDCWD, file_of(name, "log"), 0, STATX_BTIME | STATX_MTIME, &log) != 0)
            continue;
        struct statx_timestamp at = log.stx_mask & STATX_BTIME ? log.stx_btime : log.stx_mtime;
        int lock = open(file_of(name, "lock"), O_RDONLY | O_CLOEXEC);
        const char *line = cli_file_line(file_of(name, "status"));
        *ARRAY_ADD(jobs) =
            (struct detached_job){.name = name,
                                  .running = holder_of(lock),
                                  .stopped = strcmp(line, "stopped") == 0,
                                  .exit = cli_parse_number(line, status) ? (int64_t *)status : NULL,
                                  .started_ms = at.tv_sec * 1000 + at.tv_nsec / 1000000};
        if (lock >= 0)
            close(lock);
    }
    return jobs;
}

static const char *state_of(const struct detached_job *job) {
    if (job->running)
        return "running";
    if (job->stopped)
        return "stopped";
    return job->exit ? cli_format("exited with status %jd", *job->exit) : "its launcher was killed";
}

static int print_jobs(bool as_json) {
    struct detached_jobs jobs = list_jobs();
    if (as_json)
        return cli_json_print(stdout,
                              json_pack("{so}", "jobs", schema_pack(&detached_jobs_schema, &jobs)));
    ARRAY_EACH (job, jobs)
        printf("%-24s %s\n", job->name, state_of(job));
    return CLI_OK;
}

/* NULL if none is given. */
static const char *parse_name(const struct cli_syntax *syntax, int argc, char **argv) {
    struct texts names = cli_parse(syntax, argc, argv);
    if (names.count && !run_name_is_valid(names.items[0]))
        cli_refuse("'%s' is no job's name", names.items[0]);
    if (names.count > 1)
        cli_refuse("name one job, not also '%s'", names.items[1]);
    return names.count ? names.items[0] : NULL;
}

static int print_log(const char *name, bool follow) {
    char block[1 << 16];
    int log = open(file_of(name, "log"), O_RDONLY | O_CLOEXEC);
    if (log < 0)
        return CLI_FAIL(CLI_FAULT, "no job is called %s; `braid logs --list` lists them", name);
    int lock = open(file_of(name, "lock"), O_RDONLY | O_CLOEXEC);
    for (bool more = true; more; base_sleep(more ? 100 * MILLISECOND : 0)) {
        more = follow && holder_of(lock);
        for (ssize_t size; (size = read(log, block, sizeof block)) > 0;)
            if (fwrite(block, (size_t)size, 1, stdout) != 1 || fflush(stdout) != 0)
                return CLI_FAIL(CLI_FAULT, "cannot write the log: %m");
    }
    return CLI_OK;
}

int cli_logs(int argc, char **argv) {
    static bool follow, list, json;
    static const struct cli_option options[] = {
        {"-f --follow", "Go on until the job ends", .flag = &follow},
        {"--list", "List the jobs, and how each stands", .flag = &list},
        {"--json", "The same in JSON", .flag = &json},
        {0}};
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "[JOB]",
        .help = "Print the output of a job that `braid run --detach` started on this machine; with "
                "no name, of the latest.\vExample:\n  braid logs -f vllm"};
    const char *name = parse_name(&syntax, argc, argv);
    if (list || json)
        return print_jobs(json);
    if (name)
        return print_log(name, follow);
    struct detached_jobs jobs = list_jobs();
    const struct detached_job *latest = jobs.items;
    if (!latest)
        return CLI_FAIL(CLI_FAULT, "no job has been started here with `braid run --detach`");
    ARRAY_EACH (job, jobs)
        if (job->started_ms >= latest->started_ms)
            latest = job;
    return print_log(latest->name, follow);
}

static int stop(const char *name) {
    int lock = open(file_of(name, "lock"), O_RDONLY | O_CLOEXEC);
    if (lock < 0)
        return CLI_FAIL(CLI_FAULT, "no job is called %s; `braid logs --list` lists them", name);
    pid_t pid = holder_of(lock);
    if (pid <= 0)
        return CLI_FAIL(CLI_OK, "%s has ended already", name);
    if (kill(pid, SIGTERM) != 0)
        return CLI_FAIL(CLI_FAULT, "cannot signal %s's launcher, process %d: %m", name, pid);
    kill(pid, SIGCONT);
    for (int64_t deadline = base_now() + 12 * JOB_GRACE; holder_of(lock) == pid;) {
        if (base_now() > deadline)
            return CLI_FAIL(CLI_FAULT, "%s's launcher, process %d, has not ended", name, pid);
        base_sleep(10 * MILLISECOND);
    }
    close(lock);
    return CLI_FAIL(CLI_OK, "%s has stopped", name);
}

int cli_stop(int argc, char **argv) {
    static bool all;
    static const struct cli_option options[] = {{"--all", "Stop every such job", .flag = &all},
                                                {0}};
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "[JOB]",
        .help =
            "End a job that `braid run --detach` started on this machine, on all its nodes. The "
            "name may be left out if only one is running.\vExample:\n  braid stop vllm"};
    struct texts running = {0};
    int status = CLI_OK;
    const char *name = parse_name(&syntax, argc, argv);
    if (name)
        return all ? CLI_FAIL(CLI_USAGE, "give a name or --all, not both") : stop(name);
    struct detached_jobs jobs = list_jobs();
    ARRAY_EACH (job, jobs)
        if (job->running)
            TEXTS_ADD(&running, job->name);
    if (running.count > 1 && !all)
        return CLI_FAIL(CLI_USAGE, "several jobs are running (%s); name one, or give --all",
                        texts_quote(running));
    ARRAY_EACH (each, running)
        status |= stop(*each);
    return running.count ? status : CLI_FAIL(CLI_OK, "no detached job is running");
}
