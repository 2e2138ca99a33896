/* The keeper: runs a job's launcher, writes down what it prints, and for a service runs it again.
 * Each try is a process of its own, so a year of restarts leaves nothing behind in this one. The
 * launcher writes the ledger while it lives, and the keeper in between. */
#include "service/private.h"

#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <pwd.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SPEC_MAX = 16 << 20, STREAMS = 2 };
#define FIRST_PAUSE SECOND
#define LONGEST_PAUSE (60 * SECOND)
/* A try that starts no rank costs little, and a node that is back should not wait. */
#define LONGEST_PAUSE_FOR_NODES (15 * SECOND)
/* A service that was ready for this long begins its back-off anew. */
#define STEADY (60 * SECOND)

struct keeper {
    struct launch_job *job;
    struct job_ledger ledger;
    bool echoes;
    int signals, ending; /* the signal that has asked for an end, or 0 */
    int64_t pause, tried_at;
    int64_t idle_tries; /* in a row, that started no rank */
};

static void note(const struct keeper *keeper, const char *text) {
    const char *line = cli_format(KEEPER_NAME ": %s: %s\n", cli_time_text(cli_time_ms()), text);
    log_append(keeper->job->name, line, strlen(line));
    if (keeper->echoes)
        fputs(line, stderr);
}

/* In the launcher's process. */

static void on_start(void *listener) {
    struct keeper *keeper = listener;
    struct job_record *record = &keeper->ledger.record;
    record->restarts = keeper->ledger.starts++;
    record->obstacle = NULL;
    record->nodes = launch_describe(keeper->job).nodes;
    store_set_state(record, record->service ? "starting" : "running");
    (void)store_save(&keeper->ledger);
}

static void on_ready(void *listener) {
    struct keeper *keeper = listener;
    int64_t seconds = (base_now() - keeper->tried_at) / SECOND + 1;
    if (!keeper->ledger.ready_seconds)
        keeper->ledger.ready_seconds = seconds;
    if (keeper->job->service->check.port)
        cli_say("%s: ready after %jd s", cli_time_text(cli_time_ms()), seconds);
    store_set_state(&keeper->ledger.record, "ready");
    (void)store_save(&keeper->ledger);
}

static struct job_failure *failure_of_login(const struct remote *remote) {
    struct job_failure *failure = cli_new(1, sizeof *failure);
    failure->at_ms = cli_time_ms();
    failure->why = "its launcher could not start";
    for (uint32_t i = remote->count; i-- > 0;) {
        if (!remote->nodes[i].fault)
            continue;
        failure->node = remote->nodes[i].name;
        failure->why = cli_format("%s: %s", failure->node, remote->nodes[i].fault);
    }
    return failure;
}

static _Noreturn void launch(struct keeper *keeper) {
    struct launch_job *job = keeper->job;
    struct job_record *record = &keeper->ledger.record;
    struct job_failure *earlier = record->failure;
    int64_t starts = keeper->ledger.starts;
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    ARRAY_EACH (setting, job->origin.settings)
        if (cli_starts_with(*setting, "BRAID_"))
            putenv((char *)*setting);
    job->ledger = &keeper->ledger;
    job->started = on_start;
    job->ready = on_ready;
    job->listener = keeper;
    int status = launch_run(job);
    bool has_cause = record->failure != earlier;
    if (status != CLI_OK && !has_cause && !job->remote->interruption)
        record->failure = failure_of_login(job->remote);
    /* What brought a service down stays in sight while it cannot come back. */
    if (starts && keeper->ledger.starts == starts && record->failure != earlier &&
        !keeper->ledger.is_over) {
        record->obstacle = record->failure->why;
        record->failure = earlier;
    }
    (void)store_save(&keeper->ledger);
    _Exit(status);
}

/* In the keeper's own. */

static bool pass_on(const struct keeper *keeper, int *from, int to) {
    static struct queue text;
    bool more = channel_read_into(from, &text);
    if (more)
        log_append(keeper->job->name, queue_front(&text), queue_length(&text));
    if (more && keeper->echoes)
        (void)!write(to, queue_front(&text), queue_length(&text));
    queue_drop(&text, queue_length(&text));
    return more;
}

/* Returns the launcher's wait status. */
static int try_once(struct keeper *keeper) {
    int input;
    int streams[STREAMS];
    int status = W_EXITCODE(CLI_FAULT, 0);
    keeper->ledger.tries++;
    keeper->tried_at = base_now();
    (void)store_save(&keeper->ledger);
    pid_t pid = cli_fork_with_pipes(&input, &streams[0], &streams[1]);
    if (pid < 0) {
        note(keeper, cli_format("cannot start a process: %m"));
        return status;
    }
    if (pid == 0)
        launch(keeper);
    close(input);
    for (bool has_ended = false, more = true; more || !has_ended;) {
        struct pollfd events[] = {
            {streams[0], POLLIN, 0}, {streams[1], POLLIN, 0}, {keeper->signals, POLLIN, 0}};
        poll(events, COUNT_OF(events), has_ended ? 0 : 1000);
        int ending = cli_signals_read(keeper->signals);
        /* At a second signal, a launcher no longer waits for its ranks to end. */
        if (ending && !keeper->ending && !has_ended)
            kill(pid, SIGTERM);
        keeper->ending = ending ? ending : keeper->ending;
        has_ended = has_ended || waitpid(pid, &status, WNOHANG) == pid;
        more = pass_on(keeper, &streams[0], STDOUT_FILENO);
        more |= pass_on(keeper, &streams[1], STDERR_FILENO);
    }
    for (int i = 0; i < STREAMS; i++)
        if (streams[i] >= 0)
            close(streams[i]);
    return status;
}

static void blame_head(struct keeper *keeper, const char *why) {
    struct job_record *record = &keeper->ledger.record;
    struct job_failure failure = {record->head, why, cli_time_ms()};
    record->failure = cli_copy(&failure, sizeof failure);
    note(keeper, why);
}

static int64_t choose_pause(struct keeper *keeper, bool ranks_ran) {
    const struct job_record *record = &keeper->ledger.record;
    keeper->idle_tries = ranks_ran ? 0 : keeper->idle_tries + 1;
    if (!ranks_ran)
        return MIN((2 + keeper->idle_tries / 4) * SECOND, LONGEST_PAUSE_FOR_NODES);
    bool was_steady = strcmp(record->state, "ready") == 0 &&
                      (cli_time_ms() - record->since_ms) * MILLISECOND > STEADY;
    keeper->pause = was_steady ? FIRST_PAUSE : MAX(2 * keeper->pause, FIRST_PAUSE);
    keeper->pause = MIN(keeper->pause, LONGEST_PAUSE);
    return keeper->pause;
}

static void back_off(struct keeper *keeper, bool ranks_ran) {
    struct job_record *record = &keeper->ledger.record;
    int64_t pause = choose_pause(keeper, ranks_ran);
    const char *first = ranks_ran && record->failure && record->failure->node
                            ? cli_format("%s went first; ", record->failure->node)
                            : "";
    note(keeper, cli_format("%sstarting again in %jd s", first, pause / SECOND));
    store_set_state(record, "restarting");
    (void)store_save(&keeper->ledger);
    for (int64_t until = base_now() + pause; !keeper->ending && base_now() < until;) {
        poll(&(struct pollfd){keeper->signals, POLLIN, 0}, 1,
             (int)((until - base_now()) / MILLISECOND) + 1);
        keeper->ending = cli_signals_read(keeper->signals);
    }
}

/* After a signal the unit stays, since the node may be going down. `braid stop` has removed it. */
static int finish(struct keeper *keeper, int status) {
    struct job_record *record = &keeper->ledger.record;
    bool was_stopped = keeper->ending || keeper->ledger.is_over;
    if (!keeper->ending)
        keeper_retire(record);
    record->exit = was_stopped ? NULL : CLI_BOX(int64_t, status);
    record->obstacle = NULL;
    store_set_state(record, was_stopped ? "stopped" : "exited");
    (void)store_save(&keeper->ledger);
    return was_stopped ? CLI_OK : status;
}

/* A new keeper is then the new version, as its launchers' agents will be. */
static bool awaits_upgrade(const struct keeper *keeper) {
    return keeper->ledger.record.unit &&
           cli_ends_with(cli_link_target("/proc/self/exe"), " (deleted)");
}

/* Returns the job's status, or LAUNCH_GO_ON. */
static int keep_once(struct keeper *keeper) {
    struct job_ledger *ledger = &keeper->ledger;
    if (!store_load(keeper->job->name, ledger))
        return CLI_FAIL(CLI_FAULT, "cannot read %s", store_path(keeper->job->name, "ledger.json"));
    int64_t starts = ledger->starts;
    int status = try_once(keeper);
    if (!store_load(keeper->job->name, ledger))
        return CLI_FAULT;
    if (WIFSIGNALED(status) && !keeper->ending)
        blame_head(keeper, cli_format("its launcher %s", cli_ending_text(status)));
    /* One that has never been ready is more likely mistyped than unlucky. */
    if (keeper->ending || ledger->is_over || !ledger->ready_seconds)
        return finish(keeper, WIFEXITED(status) ? WEXITSTATUS(status) : CLI_FAULT);
    back_off(keeper, ledger->starts != starts);
    if (keeper->ending)
        return finish(keeper, CLI_OK);
    return awaits_upgrade(keeper) ? CLI_FAULT : LAUNCH_GO_ON;
}

/* After the head's reboot, or an earlier keeper's death. */
static int resume(struct keeper *keeper) {
    struct job_record *record = &keeper->ledger.record;
    if (strcmp(record->state, "restarting") != 0)
        blame_head(keeper,
                   cli_format("%s went down, or the job's keeper there was ended", record->head));
    if (!record->service)
        return finish(keeper, CLI_FAULT);
    store_set_state(record, "restarting");
    (void)store_save(&keeper->ledger);
    return LAUNCH_GO_ON;
}

int keeper_run(struct launch_job *job, bool echoes) {
    struct keeper keeper = {.job = job, .echoes = echoes};
    program_invocation_short_name = cli_format(KEEPER_NAME);
    /* `braid stop` must work even if this was started with SIGTERM ignored. */
    signal(SIGTERM, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    keeper.signals = cli_signals_take();
    (void)remote_own_command(); /* while its file is there */
    bool was_tried = store_load(job->name, &keeper.ledger) && keeper.ledger.tries;
    int status = was_tried ? resume(&keeper) : LAUNCH_GO_ON;
    while (status == LAUNCH_GO_ON) {
        uint32_t mark = cli_keep_mark();
        status = keep_once(&keeper);
        cli_keep_release(mark);
    }
    return status;
}

bool keeper_prepare(struct job_record record) {
    record.has_log = true;
    unlink(store_path(record.name, "status"));
    log_begin_anew(record.name);
    return store_save(&(struct job_ledger){.record = record, .kept = true});
}

void keeper_retire(const struct job_record *record) {
    unlink(store_path(record->name, "spec.json"));
    unlink(store_path(record->name, "environment"));
    if (record->unit)
        unit_remove(record->name);
}

bool keeper_detach(void) {
    signal(SIGCHLD, SIG_DFL);
    fflush(NULL);
    pid_t pid = fork();
    if (pid > 0)
        waitpid(pid, NULL, 0);
    if (pid != 0)
        return false;
    if (setsid() < 0 || fork() != 0)
        _Exit(0);
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    closefrom(STDERR_FILENO + 1);
    return true;
}

bool keeper_await(const char *name) {
    struct job_ledger ledger;
    for (int64_t deadline = base_now() + 30 * SECOND; base_now() < deadline;) {
        if (store_load(name, &ledger) && ledger.tries)
            return true;
        base_sleep(10 * MILLISECOND);
    }
    return false;
}

/* systemd gives a unit little. The ranks here get the environment of the login that began the job,
 * as those on the other nodes get a login's. That login's own connection is gone. */
static void adopt_environment(const char *name) {
    size_t size;
    char *text = cli_file_read(store_path(name, "environment"), SPEC_MAX, &size);
    if (!text)
        return;
    clearenv();
    for (char *at = text; at < text + size; at += strlen(at) + 1)
        if (!cli_starts_with(at, "SSH_"))
            putenv(at);
}

/* A user's systemd keeps the groups that the user had when it started, perhaps weeks ago. */
static void join_docker_group(const char *name) {
    const struct passwd *user = getpwuid(getuid());
    const struct group *docker = getgrnam("docker");
    if (!user || !docker || group_member(docker->gr_gid) || getegid() == docker->gr_gid)
        return;
    for (char **member = docker->gr_mem; *member; member++)
        if (strcmp(*member, user->pw_name) == 0)
            execlp("sg", "sg", "docker", "-c",
                   cli_format("exec %s run-keeper %s", cli_quote(remote_own_command()), name),
                   NULL);
}

/* Its status is for systemd, which starts it again after a failure. The job's is in the ledger. */
int cli_run_keeper(int argc, char **argv) {
    static struct remote remote;
    static struct launch_job job = {.remote = &remote};
    int lock;
    if (argc != 2 || !service_name_is_valid(argv[1]))
        return CLI_FAIL(CLI_USAGE, "`braid run` runs this command, on a job's first node");
    const char *name = argv[1];
    const char *path = store_path(name, "spec.json");
    const char *text = cli_file_read(path, SPEC_MAX, NULL);
    if (!text)
        return CLI_FAIL(errno == ENOENT ? CLI_OK : CLI_FAULT, "cannot read %s: %m", path);
    adopt_environment(name);
    const char *why = spec_from_text(text, &job);
    if (why)
        return CLI_FAIL(CLI_OK, "cannot use %s: %s", path, why);
    if (job.image)
        join_docker_group(name);
    if (!store_lock(name, &lock))
        return CLI_FAIL(errno == EAGAIN ? CLI_OK : CLI_FAULT, "cannot lock %s: %m",
                        store_path(name, "lock"));
    int status = keeper_run(&job, false);
    return access(path, F_OK) == 0 ? status : CLI_OK;
}
