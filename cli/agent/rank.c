/* This node's rank of one of the doctor's jobs, which run under `braid bench`'s launcher. The
 * command at the other end carries rank 0's id to the others. One rank runs at a time. */
#include "agent/node.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "cluster/probe.h"

enum { LOG_LINES_MAX = 48 };
/* A rank that is told to end first releases its kernels. */
#define GRACE (5 * SECOND)

static const char *folder;
static struct remote_process rank;

static char *text_in(const char *name, size_t *size) {
    return cli_file_read(cli_format("%s/%s", folder, name), 16 * NODE_FILE_MAX, size);
}

/* `arguments` and `settings` are text for the shell. */
const char *node_rank_start(const json_t *request, json_t *reply) {
    static struct remote here = {.prompts = -1, .nodes[0] = {.name = "this node", .local = true}};
    const char *arguments;
    const char *settings;
    const char *id;
    int number;
    int count;
    size_t size;
    (void)reply;
    NODE_TRY(cli_unpack(request, "{ss ss si si ss}", "arguments", &arguments, "settings", &settings,
                        "rank", &number, "ranks", &count, "id", &id));
    id = base64_decode(id, &size);
    node_rank_end();
    folder = mkdtemp(cli_format("/tmp/braid-XXXXXX"));
    if (!folder || !id || (size && !cli_file_write(cli_format("%s/id", folder), id, size, 0600)))
        return cli_format("cannot write in /tmp: %m");
    /* With a state folder of its own, it cannot replace the record of a real job's failure. */
    const char *line = cli_format(
        "unset LOCAL_RANK LOCAL_WORLD_SIZE NCCL_COMM_ID NCCL_DEBUG_FILE; cd %s && "
        "export RANK=%d WORLD_SIZE=%d BRAID_TIMEOUT=15 BRAID_STATE_DIR=%s %s && "
        "exec %s %s >out 2>err",
        folder, number, count, folder, settings, cli_quote(remote_own_command()), arguments);
    return remote_spawn(&here, here.nodes, line, false, &rank) ? NULL : here.nodes[0].fault;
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
        (void)node_run(cli_format("rm -rf %s", folder), 10 * SECOND);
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
const char *node_rank_wait(const json_t *request, json_t *reply) {
    int milliseconds;
    int wants_id;
    int stop;
    NODE_TRY(cli_unpack(request, "{si sb sb}", "milliseconds", &milliseconds, "wants_id", &wants_id,
                        "stop", &stop));
    int64_t deadline = base_now() + milliseconds * MILLISECOND;
    if (!rank.pid)
        return "no rank was started";
    while (!has_ended() && !stop) {
        size_t size;
        const char *id = wants_id ? text_in("id", &size) : NULL;
        if (id)
            schema_pack_into(reply, &rank_progress_schema,
                             &(struct rank_progress){.id = base64_encode(id, size)});
        if (id || base_now() > deadline)
            return NULL;
        base_sleep(10 * MILLISECOND);
    }
    struct rank_ending ending = {.stopped = !has_ended()};
    ending.status = reap();
    read_lines(&ending);
    read_log(&ending);
    node_rank_end();
    schema_pack_into(reply, &rank_progress_schema, &(struct rank_progress){.ending = &ending});
    return NULL;
}
