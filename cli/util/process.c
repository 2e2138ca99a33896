/* For the subcommands that start processes and outlive them. */
#include "util/text.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
static sigset_t usual; /* what was blocked before cli_signals_take */

/* What nohup or a shell has set aside stays so. */
static bool is_ignored(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) != 0 || action.sa_handler == SIG_IGN;
}

void cli_signals_catch(void (*handler)(int number), int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (!is_ignored(endings[i]))
            sigaction(endings[i], &action, NULL);
}

int cli_signals_take(void) {
    sigset_t awaited;
    signal(SIGCHLD, SIG_DFL);
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (!is_ignored(endings[i]))
            sigaddset(&awaited, endings[i]);
    sigprocmask(SIG_BLOCK, &awaited, &usual);
    int signals = signalfd(-1, &awaited, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signals < 0)
        exit(CLI_FAIL(CLI_FAULT, "cannot wait for signals: %m"));
    return signals;
}

int cli_signals_read(int signals) {
    for (struct signalfd_siginfo got; read(signals, &got, sizeof got) > 0;)
        if (got.ssi_signo != SIGCHLD)
            return (int)got.ssi_signo;
    return 0;
}

void cli_signals_restore(void) {
    sigprocmask(SIG_SETMASK, &usual, NULL);
}

pid_t cli_fork_with_pipes(int *in, int *out, int *err) {
    int pipes[3][2];
    sigset_t none;
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (pipe2(pipes[fd], O_CLOEXEC) != 0)
            return -1;
    pid_t pid = fork();
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        int childs_end = pipes[fd][fd != STDIN_FILENO];
        if (pid != 0)
            close(childs_end);
        else if (dup2(childs_end, fd) < 0)
            _Exit(127);
    }
    if (pid == 0) {
        setsid();
        signal(SIGPIPE, SIG_DFL);
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        return 0;
    }
    *in = pipes[STDIN_FILENO][1];
    *out = pipes[STDOUT_FILENO][0];
    *err = pipes[STDERR_FILENO][0];
    fcntl(*out, F_SETFL, O_NONBLOCK);
    fcntl(*err, F_SETFL, O_NONBLOCK);
    return pid;
}

const char *cli_ending_text(int status) {
    if (WIFEXITED(status))
        return cli_format("exited with status %d", WEXITSTATUS(status));
    const char *name = sigabbrev_np(WTERMSIG(status));
    return name ? cli_format("was killed by SIG%s", name)
                : cli_format("was killed by signal %d", WTERMSIG(status));
}

void cli_end_by_signal(int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    raise(number);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    _Exit(128 + number);
}
