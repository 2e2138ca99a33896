/* Starts this host's ranks, and ends them all when one fails or the command is interrupted. The
 * parent touches neither CUDA nor a library, since neither survives a fork. */
#include "cmd/bench/bench.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* This host's ranks. */
struct children {
    const struct bench_options *options;
    struct bench_shared *shared;
    pid_t pids[BENCH_RANKS_MAX]; /* 0 once a rank has ended */
    uint32_t running;
    int interruption;
    int64_t kill_at; /* not 0 once the ranks have been told to end */
};

static void signal_all(const struct children *children, int number) {
    for (uint32_t i = 0; i < children->options->own_ranks; i++)
        if (children->pids[i] > 0)
            kill(children->pids[i], number);
}

/* Returns whether this is the first failure, and so the one to speak of. */
static bool end_all(struct children *children) {
    bool first =
        atomic_compare_exchange_strong(&children->shared->failure, &(int){CLI_OK}, CLI_FAULT);
    if (!children->kill_at) {
        children->kill_at = base_now() + BENCH_GRACE_SECONDS * SECOND;
        signal_all(children, SIGTERM);
    }
    return first;
}

static void start(struct children *children, uint32_t index) {
    pid_t parent = getpid();
    pid_t pid = fork();
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
            _exit(CLI_FAULT);
        cli_signals_restore();
        static struct bench_rank self;
        self = (struct bench_rank){.options = children->options,
                                   .shared = children->shared,
                                   .rank = children->options->first_rank + index};
        bench_fail_as(&self);
        int status = children->options->program(&self);
        if (status != CLI_OK)
            children->shared->failure = status;
        exit(CLI_OK); /* The other ranks are finishing too, and must not be cut short. */
    }
    if (pid < 0) {
        cli_say("cannot start a rank: %m; see `ulimit -u`");
        end_all(children);
        return;
    }
    children->pids[index] = pid;
    children->running++;
}

static bool was_not_asked_for(const struct children *children, int status) {
    bool overdue = children->kill_at && base_now() > children->kill_at;
    return WIFSIGNALED(status) && WTERMSIG(status) != SIGTERM && WTERMSIG(status) != SIGALRM &&
           !children->interruption && !overdue;
}

static void reap(struct children *children) {
    for (uint32_t i = 0; i < children->options->own_ranks; i++) {
        int status;
        if (!children->pids[i] || waitpid(children->pids[i], &status, WNOHANG) <= 0)
            continue;
        children->pids[i] = 0;
        children->running--;
        /* A crash is the cause, even if another rank was quicker to speak of its effect. */
        bool crashed = was_not_asked_for(children, status);
        if (status != 0 && (end_all(children) || crashed))
            cli_say("rank %u %s", children->options->first_rank + i, cli_ending_text(status));
    }
}

static void report_stall(const struct children *children) {
    const struct bench_options *options = children->options;
    uint32_t index = children->shared->library;
    const char *whose = "";
    if (index)
        whose = cli_format(", in the turn of --against number %u", index);
    else if (options->library_count > 1)
        whose = ", in the first library's turn";
    cli_say("the ranks made no progress for %u s (-T)%s", options->timeout, whose);
}

static void watch(struct children *children, int signals) {
    int64_t patience = children->options->timeout * SECOND;
    int64_t progress_at = base_now();
    unsigned progress = 0;
    while (children->running) {
        poll(&(struct pollfd){signals, POLLIN, 0}, 1, 200);
        int number = cli_signals_read(signals);
        if (number) {
            children->interruption = number;
            end_all(children);
        }
        reap(children);
        if (progress != children->shared->progress) {
            progress = children->shared->progress;
            progress_at = base_now();
        }
        if (patience && base_now() - progress_at > patience && end_all(children))
            report_stall(children);
        if (children->kill_at && base_now() > children->kill_at)
            signal_all(children, SIGKILL);
    }
}

int bench_launch(const struct bench_options *options) {
    struct children children = {.options = options};
    children.shared = mmap(NULL, sizeof *children.shared, PROT_READ | PROT_WRITE,
                           MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (children.shared == MAP_FAILED)
        return CLI_FAIL(CLI_FAULT, "out of host memory");

    int signals = cli_signals_take();
    for (uint32_t i = 0; i < options->own_ranks && !children.kill_at; i++)
        start(&children, i);
    watch(&children, signals);
    bench_ids_remove_file(options, children.shared);
    if (children.interruption)
        cli_end_by_signal(children.interruption);
    return children.shared->failure;
}
