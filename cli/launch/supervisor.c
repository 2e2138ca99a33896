/* `braid run-rank KIND EXPECTED LIBRARY PROGRAM...`: runs one rank with LIBRARY (which may be
 * empty) preloaded, and leaves none of its processes behind. stdin begins with settings
 * (agent/job.h). After those, its end means "stop", and a byte "at once". KIND is "job" or
 * "service". EXPECTED is the NCCL that the rank must use: "braid" or "any". */
#include "launch/private.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "util/descendants.h"

/* Programs mostly load their libraries at the start. */
#define FIRST_AUDIT (20 * MILLISECOND)
#define LONGEST_PAUSE (2 * SECOND)

struct audit {
    char library[PATH_MAX]; /* Braid's, as /proc names it */
    char other_nccl[PATH_MAX];
    bool in_use, braid_in_use;
};

/* Whether the process has Braid's library. Notes any other NCCL in `other_nccl`. */
static bool read_maps(pid_t pid, const char *library, char other_nccl[PATH_MAX]) {
    bool has_braid = false;
    char *rest = cli_file_read(cli_format("/proc/%d/maps", pid), 1 << 30, NULL);
    for (const char *line; (line = strsep(&rest, "\n"));) {
        const char *path = strchr(line, '/');
        if (!path || !cli_starts_with(strrchr(path, '/'), "/libnccl.so"))
            continue;
        /* It says " (deleted)" after an upgrade. */
        if (strcmp(path, library) == 0 ||
            (cli_starts_with(path, library) && path[strlen(library)] == ' '))
            has_braid = true;
        else
            base_format(other_nccl, PATH_MAX, "%s", path);
    }
    return has_braid;
}

/* Some frameworks open their own copy by its path and yet call the preloaded one, so a second file
 * proves nothing. NCCL's threads do, even where it is linked statically. */
static void audit_process(pid_t pid, struct audit *audit) {
    char other_nccl[PATH_MAX] = "";
    bool of_nccl = false;
    bool has_braid = read_maps(pid, audit->library, other_nccl);
    /* A process that ends meanwhile gives only the start of its maps, and then none. */
    if (other_nccl[0] && !has_braid) {
        other_nccl[0] = '\0';
        has_braid = read_maps(pid, audit->library, other_nccl);
    }
    ARRAY_EACH (name, process_thread_names(pid)) {
        of_nccl |= cli_starts_with(*name, "NCCL ");
        audit->braid_in_use |= cli_starts_with(*name, "braid-");
    }
    if (other_nccl[0] && !audit->in_use)
        memcpy(audit->other_nccl, other_nccl, sizeof other_nccl);
    audit->in_use |= of_nccl || (other_nccl[0] && !has_braid);
}

static int refuse(const struct audit *audit) {
    return CLI_FAIL(
        CLI_FAULT,
        "this rank is on another NCCL, %s; something clears LD_PRELOAD, opens that file "
        "by its path or links it statically. --any-nccl allows it",
        audit->other_nccl[0] ? cli_printable(audit->other_nccl) : "linked into the program");
}

/* LD_PRELOAD cannot name a path that has a space or a colon; and TensorRT-LLM opens libnccl.so, a
 * link that a wheel cannot hold. Where either matters, this makes a folder of links; else NULL. */
static const char *link_plainly(const char *library) {
    if (*library != '/' || !cli_ends_with(library, "/libnccl.so.2") ||
        (!strpbrk(library, " :") &&
         access(cli_format("%.*s", (int)strlen(library) - 2, library), F_OK) == 0))
        return NULL;
    char *folder = cli_format("/tmp/braid-XXXXXX");
    if (!mkdtemp(folder) || symlink(library, cli_format("%s/libnccl.so.2", folder)) != 0 ||
        symlink(library, cli_format("%s/libnccl.so", folder)) != 0)
        exit(CLI_FAIL(CLI_FAULT, "cannot make a folder in /tmp: %m"));
    return folder;
}

static _Noreturn void exec_program(char **program, const char *library, int failure) {
    const char *slash = strrchr(library, '/');
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setpgid(0, 0); /* for scripts that end with `kill 0` */
    dup2(nothing, STDIN_FILENO);
    signal(SIGPIPE, SIG_DFL);
    cli_signals_restore();
    if (*library)
        cli_put_first("LD_PRELOAD", library);
    if (slash)
        cli_put_first("LD_LIBRARY_PATH", cli_format("%.*s", (int)(slash - library), library));
    execvp(program[0], program);
    int status = errno == ENOENT ? 127 : 126;
    cli_say("cannot run %s: %m", cli_printable(program[0]));
    (void)!write(failure, "", 1);
    _Exit(status);
}

/* Returns as fork does in the parent, once the program runs or has failed to. */
static pid_t start_program(char **program, const char *library) {
    int failure[2];
    char byte;
    pid_t child = pipe2(failure, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return child;
    if (child == 0)
        exec_program(program, library, failure[1]);
    close(failure[1]);
    if (read(failure[0], &byte, 1) == 0)
        fputs(JOB_RUNNING_MARK, stderr);
    close(failure[0]);
    return child;
}

/* A byte at a time, since what follows has a meaning. False if stdin ends first. */
static bool take_settings(void) {
    struct queue setting = {0};
    char byte = 1;
    while (read(STDIN_FILENO, &byte, 1) == 1 && (byte || queue_length(&setting))) {
        channel_append(&setting, &byte, 1);
        if (byte)
            continue;
        putenv(cli_format("%s", (const char *)queue_front(&setting)));
        queue_drop(&setting, queue_length(&setting));
        byte = 1;
    }
    queue_free(&setting);
    return !byte;
}

static bool is_told_to_kill(void) {
    char byte;
    return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) > 0 &&
           read(STDIN_FILENO, &byte, 1) == 1;
}

/* A failure is passed on at once, so that it comes before those that it causes. For a service,
 * every exit is one. */
static int64_t choose_grace(int status, bool is_service) {
    if (status > 0 || (status == 0 && is_service) || is_told_to_kill())
        return 0;
    return is_service ? JOB_SERVICE_GRACE : JOB_GRACE;
}

/* Returns a wait status, or -1 when told to stop. `audit` may be NULL. */
static int supervise(pid_t child, int signals, struct audit *audit) {
    int64_t begun = base_now();
    for (int64_t audit_at = begun + FIRST_AUDIT;;) {
        struct pollfd events[] = {{STDIN_FILENO, POLLIN, 0}, {signals, POLLIN, 0}};
        int64_t nap = MAX(audit_at - base_now(), 0) / MILLISECOND + 1;
        poll(events, COUNT_OF(events), audit ? (int)nap : -1);
        int ending = cli_signals_read(signals);
        int status;
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
            if (pid == child)
                return status;
        if (events[0].revents || ending)
            return -1;
        if (!audit || base_now() < audit_at)
            continue;
        uint32_t mark = cli_keep_mark();
        ARRAY_EACH (pid, descendants_list())
            audit_process(*pid, audit);
        cli_keep_release(mark);
        if (audit->in_use)
            return W_EXITCODE(refuse(audit), 0);
        int64_t pause = MAX((base_now() - begun) / 16, FIRST_AUDIT);
        audit_at = base_now() + MIN(pause, LONGEST_PAUSE);
    }
}

int cli_run_rank(int argc, char **argv) {
    static struct audit audit;
    if (argc < 5)
        return CLI_FAIL(CLI_USAGE, "`braid run` runs this command, for each rank");
    program_invocation_short_name = cli_format("braid run");
    if (!take_settings())
        return CLI_FAULT;
    const char *library = argv[3];
    bool audited = strcmp(argv[2], "braid") == 0;
    if (strchr(library, '/') && !realpath(library, audit.library))
        return CLI_FAIL(CLI_FAULT, "cannot preload %s: %m", library);
    const char *folder = link_plainly(library);
    library = folder ? cli_format("%s/libnccl.so.2", folder) : library;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signal(SIGPIPE, SIG_IGN);
    int signals = cli_signals_take();
    pid_t child = start_program(argv + 4, library);
    int status = child > 0 ? supervise(child, signals, audited ? &audit : NULL)
                           : W_EXITCODE(CLI_FAIL(CLI_FAULT, "cannot start a process: %m"), 0);
    descendants_end(choose_grace(status, strcmp(argv[1], "service") == 0));
    if (folder)
        cli_folder_remove(folder);
    if (status == 0 && audit.other_nccl[0] && !audit.braid_in_use)
        return refuse(&audit);
    if (status >= 0 && WIFEXITED(status))
        return WEXITSTATUS(status);
    prctl(PR_SET_DUMPABLE, 0);
    cli_end_by_signal(status < 0 ? SIGTERM : WTERMSIG(status));
}
