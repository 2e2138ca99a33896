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

/* {arguments, settings, rank, ranks, id}. The first two are text for the shell. */
const char *node_rank_start(const json_t *request, json_t *reply) {
    static struct remote here = {.prompts = -1, .nodes[0] = {.name = "this node", .local = true}};
    size_t size;
    const char *id = base64_decode(cli_text_at(request, "id"), &size);
    (void)reply;
    node_rank_end();
    folder = mkdtemp(cli_format("/tmp/braid-XXXXXX"));
    if (!folder || !id || (size && !cli_file_write(cli_format("%s/id", folder), id, size, 0600)))
        return cli_format("cannot write in /tmp: %m");
    /* With a state folder of its own, it cannot replace the record of a real job's failure. */
    const char *line = cli_format(
        "unset LOCAL_RANK LOCAL_WORLD_SIZE NCCL_COMM_ID NCCL_DEBUG_FILE; cd %s && "
        "export RANK=%jd WORLD_SIZE=%jd BRAID_TIMEOUT=15 BRAID_STATE_DIR=%s %s && "
        "exec %s %s >out 2>err",
        folder, (intmax_t)cli_number_at(request, "rank"), (intmax_t)cli_number_at(request, "ranks"),
        folder, cli_text_at(request, "settings"), cli_quote(remote_own_command()),
        cli_text_at(request, "arguments"));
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

static json_t *read_lines(void) {
    json_t *lines = json_array();
    char *rest = text_in("out", NULL);
    for (const char *line; (line = strsep(&rest, "\n"));)
        json_array_append_new(lines, json_loads(line, 0, NULL));
    return lines;
}

/* The log goes into reports, so it has only what the command and the libraries say of the job.
 * Anything else in the process may print secrets. */
static void read_log(json_t *reply) {
    static const char *const speakers[] = {"braid bench: ", "braid doctor-rank: "};
    static const char *const marks[] = {
        " braid error: ", " braid warning: ", " braid INFO: ", " NCCL WARN "};
    json_t *log = json_array();
    char *rest = text_in("err", NULL);
    for (const char *line; (line = strsep(&rest, "\n"));) {
        const char *kept = NULL;
        for (size_t i = 0; i < COUNT_OF(marks); i++)
            kept = !kept && strstr(line, marks[i]) ? strstr(line, marks[i]) + 1 : kept;
        for (size_t i = 0; i < COUNT_OF(speakers); i++) {
            if (!cli_starts_with(line, speakers[i]))
                continue;
            kept = line;
            if (!json_object_get(reply, "complaint"))
                cli_set_text(reply, "complaint", cli_printable(line + strlen(speakers[i])));
        }
        if (kept && json_array_size(log) < LOG_LINES_MAX)
            json_array_append_new(log, cli_json_text(cli_printable(cli_format("%.1000s", kept))));
    }
    json_object_set_new(reply, "log", log);
}

/* {milliseconds, wants_id, stop}. Gives {id}, or once the rank has ended {status, lines, log,
 * complaint}, or else nothing. */
const char *node_rank_wait(const json_t *request, json_t *reply) {
    int64_t deadline = base_now() + cli_number_at(request, "milliseconds") * MILLISECOND;
    if (!rank.pid)
        return "no rank was started";
    while (!has_ended() && !cli_flag_at(request, "stop")) {
        size_t size;
        const char *id = cli_flag_at(request, "wants_id") ? text_in("id", &size) : NULL;
        if (id)
            cli_set_text(reply, "id", base64_encode(id, size));
        if (id || base_now() > deadline)
            return NULL;
        base_sleep(10 * MILLISECOND);
    }
    json_object_set(reply, "stopped", json_boolean(!has_ended()));
    cli_set_number(reply, "status", reap());
    json_object_set_new(reply, "lines", read_lines());
    read_log(reply);
    node_rank_end();
    return NULL;
}
