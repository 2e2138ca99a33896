#include "util/descendants.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* One that sleeps in a driver, or is another user's, may outlast even SIGKILL. */
#define KILL_TIMEOUT (5 * SECOND)

struct process {
    pid_t pid, parent;
};

struct pids descendants_list(void) {
    struct pids found = {0};
    struct ARRAY_OF(struct process) all = {0};
    ARRAY_EACH (name, texts_in_folder("/proc", "[0-9]*")) {
        const char *rest = strrchr(CLI_READ("/proc/%s/stat", *name), ')'); /* ") STATE PARENT" */
        if (rest && strlen(rest) > 4)
            *ARRAY_ADD(all) =
                (struct process){(pid_t)strtol(*name, NULL, 10), (pid_t)strtol(rest + 4, NULL, 10)};
    }
    for (uint32_t searched = 0; searched <= found.count; searched++) {
        pid_t parent = searched ? found.items[searched - 1] : getpid();
        ARRAY_EACH (process, all) {
            if (process->parent == parent) {
                *ARRAY_ADD(found) = process->pid;
                process->parent = -1; /* A reused pid could otherwise make a circle. */
            }
        }
    }
    return found;
}

void descendants_signal(int number) {
    uint32_t mark = cli_keep_mark();
    ARRAY_EACH (pid, descendants_list()) {
        kill(*pid, number);
        kill(*pid, SIGCONT);
    }
    cli_keep_release(mark);
}

static bool any_left(void) {
    pid_t pid;
    while ((pid = waitpid(-1, NULL, WNOHANG)) > 0) {
    }
    return pid == 0;
}

void descendants_end(int64_t grace) {
    int64_t kill_at = base_now() + grace;
    if (grace && any_left())
        descendants_signal(SIGTERM);
    while (any_left() && base_now() < kill_at + KILL_TIMEOUT) {
        if (base_now() >= kill_at)
            descendants_signal(SIGKILL);
        base_sleep(2 * MILLISECOND);
    }
}

struct texts process_thread_names(pid_t pid) {
    struct texts names = texts_glob(cli_format("/proc/%d/task/*/comm", pid));
    ARRAY_EACH (name, names)
        *name = cli_file_line(*name);
    return names;
}
