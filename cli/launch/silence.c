/* Nodes that the launcher no longer hears. Its way to them may be all that is out, and the job
 * needs none of it. So the nodes that it still hears call the silent ones at each address, and the
 * job fails only if none answers. A user who sets BRAID_TIMEOUT has asked for a plain limit. */
#include "launch/private.h"

#include "cluster/probe.h"

enum { DIAL_MILLISECONDS = 2500, SSH_PORT = 22 };
/* Many heartbeats, and more than a dial takes. */
#define SILENT (5 * SECOND)
#define INQUIRY_PAUSE (5 * SECOND)

static struct {
    int64_t next_at;
    bool is_open, was_answered, has_warned;
} inquiry;

void launch_lose(struct launcher *launcher, struct launch_node *node, const char *why) {
    /* One whose ranks have all finished is no longer needed. */
    if (node->running)
        launch_fail_job(launcher, node, cli_format("lost %s: %s", node->remote->name, why));
    node->lost = true;
    node->running = 0;
}

static bool is_silent(const struct launch_node *node) {
    return !node->lost && node->silence > SILENT;
}

/* Bridges such as docker0 have the same address on every node. */
static bool leads_to(const struct job_address *own, const struct job_address *far) {
    if (own->network == JOB_CONTROL || far->network == JOB_CONTROL)
        return own->network == far->network;
    return strcmp(own->address, far->address) != 0 && launch_share_subnet(own, far);
}

static void add_targets(const struct launch_node *witness, const struct launch_node *silent,
                        struct probe_request *dial) {
    int64_t port = silent->remote->port ? silent->remote->port : SSH_PORT;
    ARRAY_EACH (far, silent->facts.addresses)
        ARRAY_EACH (own, witness->facts.addresses)
            if (leads_to(own, far))
                *ARRAY_ADD(dial->targets) = (struct probe_target){.to = far->address, .tcp = port};
}

static void ask_witness(const struct launcher *launcher, struct launch_node *witness) {
    struct probe_request dial = {.milliseconds = DIAL_MILLISECONDS};
    LAUNCH_EACH (node, launcher)
        if (is_silent(node))
            add_targets(witness, node, &dial);
    if (!dial.targets.count)
        return;
    json_t *request = remote_request("dial", &probe_request_schema, &dial);
    channel_send_json(&witness->agent->channel, CHANNEL_REQUEST, request);
    json_decref(request);
    witness->is_asked = true;
    inquiry.is_open = true;
}

/* A refusal too comes from a host that is up. */
void launch_take_dial(struct launch_node *node, const struct channel_frame *frame) {
    struct probe_reply reply;
    uint32_t mark = cli_keep_mark();
    json_t *json = json_loadb(frame->bytes, frame->size, 0, NULL);
    if (remote_unpack_reply(&probe_reply_schema, json, &reply))
        inquiry.was_answered = true; /* nothing has been proved */
    else
        ARRAY_EACH (dialled, reply.results)
            inquiry.was_answered |=
                !*dialled->failure || strcmp(dialled->failure, strerror(ECONNREFUSED)) == 0;
    node->is_asked = false;
    json_decref(json);
    cli_keep_release(mark);
}

static void open_inquiry(struct launcher *launcher, const struct launch_node *longest) {
    uint32_t mark = cli_keep_mark();
    if (!inquiry.has_warned) {
        launch_end_line(launcher);
        cli_say("warning: %s has been silent for %jd s; the job goes on unless the other nodes "
                "have lost it too",
                longest->remote->name, longest->silence / SECOND);
    }
    inquiry.has_warned = true;
    inquiry.was_answered = false;
    inquiry.next_at = base_now() + INQUIRY_PAUSE;
    LAUNCH_EACH (node, launcher)
        if (!node->lost && !is_silent(node) && !node->is_asked)
            ask_witness(launcher, node);
    cli_keep_release(mark);
}

void launch_judge_silence(struct launcher *launcher) {
    struct launch_node *longest = NULL;
    bool awaits_replies = false;
    LAUNCH_EACH (node, launcher) {
        if (node->running && (!longest || node->silence > longest->silence))
            longest = node;
        awaits_replies |= node->is_asked && !node->lost;
    }
    if (!longest || longest->silence <= setting_number(SETTING_TIMEOUT) * SECOND) {
        inquiry.is_open = inquiry.has_warned = false;
        return;
    }
    if (setting_is_given(SETTING_TIMEOUT)) {
        launch_lose(
            launcher, longest,
            cli_format("it has been silent for %jd s (BRAID_TIMEOUT)", longest->silence / SECOND));
    } else if (inquiry.is_open && !awaits_replies) {
        inquiry.is_open = false;
        if (!inquiry.was_answered)
            launch_lose(launcher, longest,
                        cli_format("it has been silent for %jd s, and no other node reaches it",
                                   longest->silence / SECOND));
    } else if (!inquiry.is_open && base_now() >= inquiry.next_at) {
        open_inquiry(launcher, longest);
    }
}
