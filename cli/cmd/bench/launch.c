/* Starts this host's ranks, and ends them all when one fails or the command is interrupted. The
 * parent touches neither CUDA nor a library, since neither survives a fork. */
#include "cmd/bench/bench.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct launcher {
    const struct bench_options *options;
    struct bench_shared *shared;
    pid_t pids[BENCH_RANKS_MAX]; /* 0 once a rank has ended */
    uint32_t running;
    int interruption;
    int64_t kill_at; /* not 0 once the ranks have been told to end */
};

static void signal_all(const struct launcher *launcher, int number) {
    for (uint32_t i = 0; i < launcher->options->own_ranks; i++)
        if (launcher->pids[i] > 0)
            kill(launcher->pids[i], number);
}

/* Returns whether this is the first failure, and so the one to speak of. */
static bool end_all(struct launcher *launcher) {
    bool first =
        atomic_compare_exchange_strong(&launcher->shared->failure, &(int){CLI_OK}, CLI_FAULT);
    if (!launcher->kill_at) {
        launcher->kill_at = base_now() + BENCH_GRACE_SECONDS * SECOND;
        signal_all(launcher, SIGTERM);
    }
    return first;
}

static void start(struct launcher *launcher, uint32_t index, const sigset_t *usual_mask) {
    pid_t parent = getpid();
    pid_t pid = fork();
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
            _exit(CLI_FAULT);
        sigprocmask(SIG_SETMASK, usual_mask, NULL);
        static struct bench_rank self;
        self = (struct bench_rank){.options = launcher->options,
                                   .shared = launcher->shared,
                                   .rank = launcher->options->first_rank + index};
        bench_fail_as(&self);
        int status = launcher->options->program(&self);
        if (status != CLI_OK)
            launcher->shared->failure = status;
        exit(CLI_OK); /* The other ranks are finishing too, and must not be cut short. */
    }
    if (pid < 0) {
        cli_say("cannot start a rank: %m; see `ulimit -u`");
        end_all(launcher);
        return;
    }
    launcher->pids[index] = pid;
    launcher->running++;
}

static bool was_not_asked_for(const struct launcher *launcher, int status) {
    bool overdue = launcher->kill_at && base_now() > launcher->kill_at;
    return WIFSIGNALED(status) && WTERMSIG(status) != SIGTERM && WTERMSIG(status) != SIGALRM &&
           !launcher->interruption && !overdue;
}

static void reap(struct launcher *launcher) {
    for (uint32_t i = 0; i < launcher->options->own_ranks; i++) {
        int status;
        char text[BASE_TEXT_MAX];
        if (!launcher->pids[i] || waitpid(launcher->pids[i], &status, WNOHANG) <= 0)
            continue;
        launcher->pids[i] = 0;
        launcher->running--;
        /* A crash is the cause, even if another rank was quicker to speak of its effect. */
        bool crashed = was_not_asked_for(launcher, status);
        if (status != 0 && (end_all(launcher) || crashed))
            cli_say("rank %u %s", launcher->options->first_rank + i, cli_ending_text(status, text));
    }
}

static void report_stall(const struct launcher *launcher) {
    const struct bench_options *options = launcher->options;
    uint32_t index = launcher->shared->library;
    const char *whose = "";
    if (index)
        whose = cli_format(", in the turn of --against number %u", index);
    else if (options->library_count > 1)
        whose = ", in the first library's turn";
    cli_say("the ranks made no progress for %u s (-T)%s", options->timeout, whose);
}

static void watch(struct launcher *launcher, const sigset_t *awaited) {
    int64_t patience = launcher->options->timeout * SECOND;
    int64_t progress_at = base_now();
    unsigned progress = 0;
    while (launcher->running) {
        int number = sigtimedwait(awaited, NULL, &(struct timespec){.tv_nsec = 200 * MILLISECOND});
        if (number > 0 && number != SIGCHLD) {
            launcher->interruption = number;
            end_all(launcher);
        }
        reap(launcher);
        if (progress != launcher->shared->progress) {
            progress = launcher->shared->progress;
            progress_at = base_now();
        }
        if (patience && base_now() - progress_at > patience && end_all(launcher))
            report_stall(launcher);
        if (launcher->kill_at && base_now() > launcher->kill_at)
            signal_all(launcher, SIGKILL);
    }
}

int bench_launch(const struct bench_options *options) {
    struct launcher launcher = {.options = options};
    launcher.shared = mmap(NULL, sizeof *launcher.shared, PROT_READ | PROT_WRITE,
                           MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (launcher.shared == MAP_FAILED)
        return CLI_FAIL(CLI_FAULT, "out of host memory");

    sigset_t awaited;
    sigset_t usual;
    cli_signals_take(&awaited, &usual);
    for (uint32_t i = 0; i < options->own_ranks && !launcher.kill_at; i++)
        start(&launcher, i, &usual);
    watch(&launcher, &awaited);
    bench_ids_remove_file(options, launcher.shared);
    if (launcher.interruption)
        cli_end_by_signal(launcher.interruption);
    return launcher.shared->failure;
}
