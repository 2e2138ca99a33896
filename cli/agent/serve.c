/* `braid node`: the one agent, at the far end of every command that reaches nodes. It answers the
 * requests of requests.h, one at a time, and runs a job's ranks, until its input ends.
 * ssh/channel.h has the framing. */
#include "agent/node.h"

#include <sodium.h>
#include <unistd.h>

/* A change on trial is undone after this long with no word from the command that made it. */
#define TRIAL_TIMEOUT (300 * SECOND)

/* Each handler gets a function that takes and gives JSON. */
#define ADAPTER(name, handler, takes, gives)                                                       \
    static const char *handler##_json(const json_t *json, json_t *answer) {                        \
        struct takes request;                                                                      \
        struct gives reply = {0};                                                                  \
        NODE_TRY(schema_unpack(&takes##_schema, json, &request));                                  \
        NODE_TRY(handler(&request, &reply));                                                       \
        schema_pack_into(answer, &gives##_schema, &reply);                                         \
        return NULL;                                                                               \
    }
AGENT_REQUESTS(ADAPTER)

#define ROW(name, handler, takes, gives) {name, handler##_json},
static const struct {
    const char *name;
    const char *(*handle)(const json_t *request, json_t *reply);
} handlers[] = {AGENT_REQUESTS(ROW)};

static void answer(struct channel *channel, const struct channel_frame *frame) {
    json_t *request = json_loadb(frame->bytes, frame->size, 0, NULL);
    json_t *reply = json_object();
    const char *name = json_string_value(json_object_get(request, "do"));
    const char *why = "this braid knows no such request; use the same version everywhere";
    uint32_t mark = cli_keep_mark();
    for (size_t i = 0; name && i < COUNT_OF(handlers); i++)
        if (strcmp(handlers[i].name, name) == 0)
            why = handlers[i].handle(request, reply);
    if (why)
        cli_set_text(reply, "error", why);
    channel_send_json(channel, CHANNEL_REPLY, reply);
    /* `braid top` and `logs` repeat these for days. The others may keep what they have made. */
    if (name && (strcmp(name, "sample") == 0 || strcmp(name, "job-log") == 0))
        cli_keep_release(mark);
    json_decref(reply);
    json_decref(request);
}

/* Returns whether to go on. */
static bool take_frames(struct channel *channel) {
    for (struct channel_frame frame; channel_next(channel, &frame);) {
        if (!job_obey(&frame))
            return false;
        if (frame.kind == CHANNEL_REQUEST)
            answer(channel, &frame);
    }
    if (channel->garbled)
        cli_say("the connection garbles what it carries; --rsh must not use a terminal");
    return true;
}

static bool may_wait_longer(int64_t silence) {
    if (job_timeout() && silence >= job_timeout())
        return CLI_FAIL(false, "the launcher was silent for %jd s (BRAID_TIMEOUT)",
                        (job_timeout() / SECOND));
    return !node_journal_is_open() || silence < TRIAL_TIMEOUT;
}

static void run_loop(struct channel *channel, int signals) {
    enum { OWN_EVENTS = CHANNEL_EVENTS + 1 };
    static struct pollfd events[OWN_EVENTS + JOB_EVENTS_MAX];
    int64_t heard_at = base_now();
    while (channel->in >= 0 && channel->out >= 0 && may_wait_longer(base_now() - heard_at)) {
        channel_events(channel, events);
        events[CHANNEL_EVENTS] = (struct pollfd){signals, POLLIN, 0};
        nfds_t count = job_events(channel, events + OWN_EVENTS);
        poll(events, OWN_EVENTS + count, job_is_open() ? JOB_TICK / MILLISECOND : 1000);
        int ending = cli_signals_read(signals);
        if (ending) {
            cli_say("it got SIG%s", sigabbrev_np(ending));
            return;
        }
        job_advance(channel, events + OWN_EVENTS, count);
        if (!channel_transfer(channel))
            continue;
        if (!take_frames(channel))
            return;
        heard_at = base_now();
    }
}

static int serve(void) {
    struct channel channel;
    signal(SIGPIPE, SIG_IGN);
    int signals = cli_signals_take();
    channel_open(&channel, STDIN_FILENO, STDOUT_FILENO);
    run_loop(&channel, signals);
    channel_close(&channel);
    job_close(&channel);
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
    struct remote_build own = {remote_own_build(), remote_own_command(), remote_own_library(),
                               CHANNEL_PROTOCOL, identity_of_this_machine()};
    json_t *build = schema_pack(&remote_build_schema, &own);
    return cli_json_line(stdout, build, JSON_COMPACT) ? CLI_OK : CLI_FAULT;
}
