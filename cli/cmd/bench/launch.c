/* Starts this host's ranks, and ends them all when one fails or the command is interrupted. The
 * parent touches neither CUDA nor a library, since neither survives a fork. */
#include "cmd/bench/bench.h"

#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GRACE_SECONDS = 3 };
static const int endings[] = {SIGINT, SIGTERM, SIGHUP};

static struct bench_rank self;
static volatile sig_atomic_t told_to_end;

static _Noreturn void leave(int status) {
    alarm(GRACE_SECONDS);
    bench_rank_abort(&self);
    _exit(status);
}

void bench_fail(int status, const char *format, ...) {
    char message[2 * BASE_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    /* Or the parent, on hearing of another rank's end, could stop this one before it has spoken. */
    bench_defer_signals();
    if (atomic_compare_exchange_strong(&self.board->failure, &(int){CLI_OK}, status))
        cli_say("rank %u: %s", self.rank, message);
    leave(status);
}

static void on_signal(int number) {
    told_to_end = number;
}

void bench_defer_signals(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (signal(endings[i], SIG_IGN) != SIG_IGN)
            sigaction(endings[i], &action, NULL);
}

void bench_notice_signals(void) {
    if (told_to_end)
        leave(CLI_FAULT);
}

struct crew {
    const struct bench_options *options;
    struct bench_board *board;
    pid_t pids[BENCH_RANKS_MAX]; /* 0 once a rank has ended */
    uint32_t running;
    int interruption;
    int64_t kill_at; /* not 0 once the ranks have been told to end */
};

static void signal_all(const struct crew *crew, int number) {
    for (uint32_t i = 0; i < crew->options->own_ranks; i++)
        if (crew->pids[i] > 0)
            kill(crew->pids[i], number);
}

/* Returns whether this is the first failure, and so the one to speak of. */
static bool end_all(struct crew *crew) {
    bool first = atomic_compare_exchange_strong(&crew->board->failure, &(int){CLI_OK}, CLI_FAULT);
    if (!crew->kill_at) {
        crew->kill_at = base_now() + GRACE_SECONDS * SECOND;
        signal_all(crew, SIGTERM);
    }
    return first;
}

static void start(struct crew *crew, uint32_t index, const sigset_t *usual_mask) {
    pid_t parent = getpid();
    pid_t pid = fork();
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
            _exit(CLI_FAULT);
        sigprocmask(SIG_SETMASK, usual_mask, NULL);
        self = (struct bench_rank){.options = crew->options,
                                   .board = crew->board,
                                   .rank = crew->options->first_rank + index};
        int status = crew->options->program(&self);
        if (status != CLI_OK)
            crew->board->failure = status;
        exit(CLI_OK); /* The other ranks are finishing too, and must not be cut short. */
    }
    if (pid < 0) {
        cli_say("cannot start a rank: %m; see `ulimit -u`");
        end_all(crew);
        return;
    }
    crew->pids[index] = pid;
    crew->running++;
}

static bool was_not_asked_for(const struct crew *crew, int status) {
    bool overdue = crew->kill_at && base_now() > crew->kill_at;
    return WIFSIGNALED(status) && WTERMSIG(status) != SIGTERM && WTERMSIG(status) != SIGALRM &&
           !crew->interruption && !overdue;
}

static void reap(struct crew *crew) {
    for (uint32_t i = 0; i < crew->options->own_ranks; i++) {
        int status;
        char text[BASE_TEXT_MAX];
        if (!crew->pids[i] || waitpid(crew->pids[i], &status, WNOHANG) <= 0)
            continue;
        crew->pids[i] = 0;
        crew->running--;
        /* A crash is the cause, even if another rank was quicker to speak of its effect. */
        bool crashed = was_not_asked_for(crew, status);
        if (status != 0 && (end_all(crew) || crashed))
            cli_say("rank %u %s", crew->options->first_rank + i, cli_ending_text(status, text));
    }
}

static void report_stall(const struct crew *crew) {
    const struct bench_options *options = crew->options;
    uint32_t index = crew->board->library;
    char whose[BASE_TEXT_MAX] = "";
    if (index)
        base_format(whose, sizeof whose, ", in the turn of --against number %u", index);
    else if (options->library_count > 1)
        base_format(whose, sizeof whose, ", in the first library's turn");
    cli_say("the ranks made no progress for %u s (-T)%s", options->timeout, whose);
}

static void watch(struct crew *crew, const sigset_t *awaited) {
    int64_t patience = crew->options->timeout * SECOND;
    int64_t progress_at = base_now();
    unsigned progress = 0;
    while (crew->running) {
        int number = sigtimedwait(awaited, NULL, &(struct timespec){.tv_nsec = 200 * MILLISECOND});
        if (number > 0 && number != SIGCHLD) {
            crew->interruption = number;
            end_all(crew);
        }
        reap(crew);
        if (progress != crew->board->progress) {
            progress = crew->board->progress;
            progress_at = base_now();
        }
        if (patience && base_now() - progress_at > patience && end_all(crew))
            report_stall(crew);
        if (crew->kill_at && base_now() > crew->kill_at)
            signal_all(crew, SIGKILL);
    }
}

int bench_launch(const struct bench_options *options) {
    struct crew crew = {.options = options};
    crew.board =
        mmap(NULL, sizeof *crew.board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (crew.board == MAP_FAILED)
        return CLI_FAIL(CLI_FAULT, "out of host memory");

    sigset_t awaited;
    sigset_t usual;
    cli_signals_take(&awaited, &usual);
    for (uint32_t i = 0; i < options->own_ranks && !crew.kill_at; i++)
        start(&crew, i, &usual);
    watch(&crew, &awaited);
    bench_ids_withdraw(options, crew.board);
    if (crew.interruption)
        cli_end_by_signal(crew.interruption);
    return crew.board->failure;
}
