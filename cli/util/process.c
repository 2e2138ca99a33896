/* For the subcommands that start processes and outlive them. */
#include "cli.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const int endings[] = {SIGINT, SIGTERM, SIGHUP};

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

void cli_signals_take(sigset_t *awaited, sigset_t *usual) {
    signal(SIGCHLD, SIG_DFL);
    sigemptyset(awaited);
    sigaddset(awaited, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (!is_ignored(endings[i]))
            sigaddset(awaited, endings[i]);
    sigprocmask(SIG_BLOCK, awaited, usual);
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

const char *cli_ending_text(int status, char text[BASE_TEXT_MAX]) {
    if (WIFEXITED(status))
        base_format(text, BASE_TEXT_MAX, "exited with status %d", WEXITSTATUS(status));
    else if (sigabbrev_np(WTERMSIG(status)))
        base_format(text, BASE_TEXT_MAX, "was killed by SIG%s", sigabbrev_np(WTERMSIG(status)));
    else
        base_format(text, BASE_TEXT_MAX, "was killed by signal %d", WTERMSIG(status));
    return text;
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
