/* `braid node`: the far end of the commands that reach nodes. It reads one JSON request a line,
 * {"do": NAME, ...}, and answers each in a line, until its input ends. */
#include "agent/node.h"

#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A change on trial is undone after this long with no word from the command that made it. */
enum { SILENCE_SECONDS = 300, REQUEST_MAX = 16 << 20 };

static const struct {
    const char *name;
    node_handler *handle;
} handlers[] = {
    {"inventory", node_inventory}, {"setup", node_setup},
    {"health", node_health},       {"counters", node_counters},
    {"listen", node_listen},       {"announce", node_announce},
    {"heard", node_heard},         {"neighbours", node_neighbours},
    {"serve", node_serve},         {"ping", node_ping},
    {"dial", node_dial},           {"arp", node_arp},
    {"flow", node_flow},           {"rdma-open", node_rdma_open},
    {"rdma-join", node_rdma_join}, {"rank-start", node_rank_start},
    {"rank-wait", node_rank_wait}, {"apply", node_apply},
    {"keys", node_keys},           {"trust", node_trust},
    {"remember", node_remember},   {"commit", node_commit},
    {"undo", node_undo},           {"recover", node_recover},
    {"restore", node_restore},     {"recall", node_recall},
    {"find-nccl", node_find_nccl},
};

static volatile sig_atomic_t stopped;

static void on_signal(int number) {
    stopped = number;
}

static void answer(const json_t *request) {
    json_t *reply = json_object();
    const char *why = "this braid knows no such request; use the same version everywhere";
    for (size_t i = 0; i < COUNT_OF(handlers); i++)
        if (strcmp(handlers[i].name, cli_text_at(request, "do")) == 0)
            why = handlers[i].handle(request, reply);
    if (why)
        cli_set_text(reply, "error", why);
    putchar('\x1e');
    (void)json_dumpf(reply, stdout, JSON_COMPACT);
    putchar('\n');
    (void)fflush(stdout);
    json_decref(reply);
}

/* NULL at the end of the input, on a signal, or after too long a silence. */
static const char *read_line(struct remote_bytes *line) {
    int64_t deadline = base_now() + SILENCE_SECONDS * SECOND;
    for (line->size = 0; !line->size || line->bytes[line->size - 1] != '\n';) {
        if (stopped || (node_journal_is_open() && base_now() > deadline) ||
            line->size > REQUEST_MAX || !RESERVE(line->bytes, line->capacity, line->size + 4097))
            return NULL;
        if (poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 1000) <= 0)
            continue;
        ssize_t size = read(STDIN_FILENO, line->bytes + line->size, 4096);
        if (size <= 0)
            return NULL;
        line->bytes[line->size += (uint32_t)size] = '\0';
    }
    return line->bytes;
}

static int serve(void) {
    struct remote_bytes line = {0};
    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, on_signal);
    signal(SIGINT, on_signal);
    signal(SIGTERM, on_signal);
    for (const char *text; (text = read_line(&line));) {
        /* What comes before the request is a password that sudo did not want after all. */
        const char *start = strstr(text, "{\"do\"");
        answer(cli_json_keep(json_loads(start ? start : text, 0, NULL)));
    }
    free(line.bytes);
    node_rank_end();
    const char *why = node_journal_is_open() ? node_undo(NULL, NULL) : NULL;
    node_devices_lower();
    return why ? CLI_FAIL(CLI_FAULT, "%s", why) : CLI_OK;
}

int cli_node(int argc, char **argv) {
    if (sodium_init() < 0)
        return CLI_FAIL(CLI_FAULT, "cannot start libsodium");
    if (argc == 1 && !isatty(STDIN_FILENO))
        return serve();
    if (argc != 2 || strcmp(argv[1], "build") != 0)
        return CLI_FAIL(CLI_USAGE, "other braid commands run this one, on each node");
    json_t *build = cli_json_keep(json_object());
    cli_set_text(build, "build", remote_own_build());
    cli_set_text(build, "command", remote_own_command());
    cli_set_text(build, "library", remote_own_library());
    return json_dumpf(build, stdout, JSON_COMPACT) == 0 && puts("") >= 0 ? CLI_OK : CLI_FAULT;
}
