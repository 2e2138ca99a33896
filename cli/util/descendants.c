#include "util/descendants.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli.h"

/* One that sleeps in a driver, or is another user's, may outlast even SIGKILL. */
#define KILL_TIMEOUT (5 * SECOND)

struct process {
    pid_t pid, parent;
};

static uint32_t list_processes(struct process **all) {
    uint32_t count = 0;
    uint32_t capacity = 0;
    DIR *folder = opendir("/proc");
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        char line[BASE_TEXT_MAX];
        uint64_t pid;
        if (!cli_parse_number(entry->d_name, &pid) ||
            !base_read_line(line, sizeof line, "/proc/%s/stat", entry->d_name))
            continue;
        const char *rest = strrchr(line, ')'); /* ") STATE PARENT" */
        if (rest && strlen(rest) > 4 && RESERVE(*all, capacity, count + 1))
            (*all)[count++] = (struct process){(pid_t)pid, (pid_t)strtol(rest + 4, NULL, 10)};
    }
    if (folder)
        closedir(folder);
    return count;
}

void descendants_walk(void (*visit)(pid_t pid, void *context), void *context) {
    struct process *all = NULL;
    uint32_t count = list_processes(&all);
    uint32_t found = 0; /* they gather at the front */
    for (uint32_t searched = 0; searched <= found && found < count; searched++) {
        pid_t parent = searched ? all[searched - 1].pid : getpid();
        for (uint32_t i = found; i < count; i++) {
            if (all[i].parent != parent)
                continue;
            struct process child = all[i];
            all[i] = all[found];
            all[found++] = child;
            visit(child.pid, context);
        }
    }
    free(all);
}

static void send_signal(pid_t pid, void *number) {
    kill(pid, *(int *)number);
    kill(pid, SIGCONT);
}

void descendants_signal(int number) {
    descendants_walk(send_signal, &number);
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
