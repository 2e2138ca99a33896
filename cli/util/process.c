/* For the subcommands that start processes and outlive them. */
#include "cli.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

void cli_signals_take(sigset_t *awaited, sigset_t *usual) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
    signal(SIGCHLD, SIG_DFL);
    sigemptyset(awaited);
    sigaddset(awaited, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        /* What nohup or a shell has set aside stays so. */
        struct sigaction action;
        if (sigaction(endings[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(awaited, endings[i]);
    }
    sigprocmask(SIG_BLOCK, awaited, usual);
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
