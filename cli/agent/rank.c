/* This node's rank of one of the doctor's jobs, which run under `braid bench`'s launcher. The
 * command at the other end carries rank 0's id to the others. One rank runs at a time. */
#include "agent/node.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

enum { LOG_LINES_MAX = 48 };
/* A rank that is told to end first releases its kernels. */
#define GRACE (5 * SECOND)

static const char *folder;
static struct remote_process rank;

static char *text_in(const char *name, size_t *size) {
    return cli_file_read(cli_format("%s/%s", folder, name), 16 * NODE_FILE_MAX, size);
}

const char *node_rank_start(const struct rank_start *request, struct nothing *reply) {
    struct remote *here = remote_here();
    size_t size;
    (void)reply;
    const char *id = base64_decode(request->id, &size);
    node_rank_end();
    folder = mkdtemp(cli_format("/tmp/braid-XXXXXX"));
    if (!folder || !id || (size && !cli_file_write(cli_format("%s/id", folder), id, size, 0600)))
        return cli_format("cannot write in /tmp: %m");
    /* Its sums are checked, so they must be exact. */
    const char *exact = setting_is(SETTING_PACK, "8bit") ? "BRAID_PACK=auto" : "";
    /* With a state folder of its own, it cannot replace the record of a real job's failure. */
    const char *line =
        cli_format("unset LOCAL_RANK LOCAL_WORLD_SIZE NCCL_COMM_ID NCCL_DEBUG_FILE; cd %s && "
                   "export RANK=%jd WORLD_SIZE=%jd BRAID_TIMEOUT=15 BRAID_STATE_DIR=%s %s %s && "
                   "exec %s %s >out 2>err",
                   folder, request->rank, request->ranks, folder, exact, request->settings,
                   cli_quote(remote_own_command()), request->arguments);
    return remote_spawn(here, here->nodes, line, false, &rank) ? NULL : here->nodes->fault;
}

static bool has_ended(void) {
    siginfo_t ending = {0};
    return waitid(P_PID, (id_t)rank.pid, &ending, WEXITED | WNOHANG | WNOWAIT) || ending.si_pid;
}

static int reap(void) {
    if (!has_ended())
        kill(rank.pid, SIGTERM);
    return remote_reap(&rank, GRACE);
}

void node_rank_end(void) {
    if (rank.pid)
        (void)reap();
    if (folder)
        cli_folder_remove(folder);
    folder = NULL;
}

static void read_lines(struct rank_ending *ending) {
    char *rest = text_in("out", NULL);
    for (const char *line; (line = strsep(&rest, "\n"));)
        if (cli_json_keep(json_loads(line, 0, NULL)))
            *ARRAY_ADD(ending->lines) = line;
}

/* The log goes into reports, so it has only what the command and the libraries say of the job.
 * Anything else in the process may print secrets. */
static void read_log(struct rank_ending *ending) {
    static const char *const speakers[] = {"braid bench: ", "braid doctor-rank: "};
    static const char *const marks[] = {
        " braid error: ", " braid warning: ", " braid INFO: ", " NCCL WARN "};

    char *rest = text_in("err", NULL);
    for (const char *line; (line = strsep(&rest, "\n"));) {
        const char *kept = NULL;
        for (size_t i = 0; i < COUNT_OF(marks); i++)
            kept = !kept && strstr(line, marks[i]) ? strstr(line, marks[i]) + 1 : kept;
        for (size_t i = 0; i < COUNT_OF(speakers); i++) {
            if (!cli_starts_with(line, speakers[i]))
                continue;
            kept = line;
            if (!ending->complaint)
                ending->complaint = cli_printable(line + strlen(speakers[i]));
        }
        if (kept && ending->log.count < LOG_LINES_MAX)
            *ARRAY_ADD(ending->log) = cli_printable(cli_format("%.1000s", kept));
    }
}

/* Returns when the rank has ended or made its job's id, or else after `milliseconds`. */
const char *node_rank_wait(const struct rank_wait *request, struct rank_progress *reply) {
    int64_t deadline = base_now() + request->milliseconds * MILLISECOND;
    if (!rank.pid)
        return "no rank was started";
    while (!has_ended() && !request->stop) {
        size_t size;
        const char *id = request->wants_id ? text_in("id", &size) : NULL;
        if (id)
            reply->id = base64_encode(id, size);
        if (id || base_now() > deadline)
            return NULL;
        base_sleep(10 * MILLISECOND);
    }
    reply->ending = cli_new(1, sizeof *reply->ending);
    reply->ending->stopped = !has_ended();
    reply->ending->status = reap();
    read_lines(reply->ending);
    read_log(reply->ending);
    node_rank_end();
    return NULL;
}
