/* The processes below this one. A process group would miss those that start a session, as Ray's and
 * torchrun's workers do; a subreaper inherits even the orphans. */
#include "cmd/run/private.h"

#include <dirent.h>
#include <sys/wait.h>
#include <unistd.h>

struct relative {
    pid_t pid, parent;
};

static uint32_t list_processes(struct relative **all) {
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
            (*all)[count++] = (struct relative){(pid_t)pid, (pid_t)strtol(rest + 4, NULL, 10)};
    }
    if (folder)
        closedir(folder);
    return count;
}

uint32_t run_family_walk(void (*visit)(pid_t pid, void *context), void *context) {
    struct relative *all = NULL;
    uint32_t count = list_processes(&all);
    uint32_t found = 0; /* they gather at the front */
    for (uint32_t searched = 0; searched <= found && found < count; searched++) {
        pid_t parent = searched ? all[searched - 1].pid : getpid();
        for (uint32_t i = found; i < count; i++) {
            if (all[i].parent != parent)
                continue;
            struct relative child = all[i];
            all[i] = all[found];
            all[found++] = child;
            visit(child.pid, context);
        }
    }
    free(all);
    return found;
}

static void send_signal(pid_t pid, void *number) {
    kill(pid, *(int *)number);
    kill(pid, SIGCONT);
}

uint32_t run_family_signal(int number) {
    return run_family_walk(send_signal, &number);
}

static bool any_left(void) {
    pid_t pid;
    while ((pid = waitpid(-1, NULL, WNOHANG)) > 0) {
    }
    return pid == 0;
}

void run_family_end(int64_t grace) {
    int64_t kill_at = base_now() + grace;
    if (grace && any_left())
        run_family_signal(SIGTERM);
    /* One that sleeps in a driver, or is another user's, may outlast even SIGKILL. */
    while (any_left() && base_now() < kill_at + RUN_GRACE) {
        if (base_now() >= kill_at)
            run_family_signal(SIGKILL);
        base_sleep(2 * MILLISECOND);
    }
}
