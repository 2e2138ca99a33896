/* The launcher: has the agents start the ranks, prints what they say, and ends the whole job at the
 * first failure. */
#include "launch/private.h"

#include <limits.h>
#include <sodium.h>
#include <unistd.h>

static void send_to_all(struct launcher *launcher, enum channel_kind kind) {
    LAUNCH_EACH (node, launcher)
        channel_send(&node->agent->channel, kind, 0, NULL, 0);
}

/* A thread of its own, since the main one waits for as long as the reader of its output does. */
static void *send_heartbeats(void *argument) {
    struct launcher *launcher = argument;
    for (int64_t due = 0; !launcher->over; base_sleep(JOB_HEARTBEAT / 10)) {
        if (base_now() < due)
            continue;
        due = base_now() + JOB_HEARTBEAT;
        send_to_all(launcher, CHANNEL_HEARTBEAT);
    }
    return NULL;
}

static void take_start(struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    if (++launcher->ranks_started != launcher->ranks)
        return;
    launcher->started_at = base_now();
    if (job->started)
        job->started(job->listener);
    if (job->service && !job->service->check.port)
        launch_become_ready(launcher);
}

static void take_frame(struct launcher *launcher, struct launch_node *node,
                       const struct channel_frame *frame) {
    struct reader reader = reader_on(frame->bytes, frame->size);
    switch (frame->kind) {
    case CHANNEL_STDOUT:
    case CHANNEL_STDERR:
        launch_print(launcher, node, frame);
        break;
    case CHANNEL_RUNNING:
        take_start(launcher);
        break;
    case CHANNEL_REPORT:
        launch_take_report(launcher, node, frame);
        break;
    case CHANNEL_REPLY:
        launch_take_dial(node, frame);
        break;
    case CHANNEL_FAULT:
        launch_fail_job(launcher, node,
                        cli_format("%s: %.*s", node->remote->name, (int)frame->size, frame->bytes));
        break;
    case CHANNEL_EXIT:
        node->running -= node->running > 0;
        launch_take_exit(launcher, node, frame->rank, (int)get_u32(&reader));
        break;
    default:
        break;
    }
}

/* `waited` leaves out the time spent on output, in which no node could be heard. */
static void hear_from(struct launcher *launcher, struct launch_node *node, int64_t waited) {
    enum { SSH_FAILED = 255 };
    node->silence = node->agent->heard ? 0 : node->silence + waited;
    for (struct channel_frame frame; channel_next(&node->agent->channel, &frame);)
        take_frame(launcher, node, &frame);
    if (node->agent->status == SSH_FAILED && !queue_length(&node->agent->errors))
        launch_lose(launcher, node, "the connection was closed, as when a node shuts down");
    else if (remote_is_lost(node->agent))
        launch_lose(launcher, node, remote_complaint(node->agent));
}

static void poll_agents(struct launcher *launcher) {
    enum { POLL_MS = 50 };
    struct remote_process *agents[REMOTE_NODES_MAX];
    if (launcher->terminate_at && base_now() >= launcher->terminate_at) {
        launcher->terminate_at = 0;
        launcher->terminated_at = base_now();
        send_to_all(launcher, CHANNEL_TERMINATE);
    }
    LAUNCH_EACH (node, launcher)
        agents[node - launcher->nodes] = node->lost ? NULL : node->agent;
    int64_t before = base_now();
    remote_poll(agents, launcher->count, -1, POLL_MS);
    int64_t waited = MIN(base_now() - before, 2 * MILLISECOND * POLL_MS);
    if (launcher->job->remote->interruption)
        launch_end_job(launcher, 128 + launcher->job->remote->interruption, 0);
    LAUNCH_EACH (node, launcher)
        if (!node->lost)
            hear_from(launcher, node, waited);
    launch_judge_silence(launcher);
}

static bool start_agents(struct launcher *launcher) {
    struct remote *remote = launcher->job->remote;
    ARRAY_EACH (chosen, launcher->job->nodes) {
        struct remote_node *target = *chosen;
        if (!target->library)
            return launch_fail_job(
                launcher, NULL,
                cli_format("%s has no libnccl.so.2 beside %s", target->name, target->command));
        struct remote_process *agent = remote_agent(remote, target, false);
        if (!agent)
            return false;
        launcher->nodes[launcher->count++] = (struct launch_node){.remote = target, .agent = agent};
    }
    return true;
}

static void start_rank(const struct launcher *launcher, const struct launch_place *place) {
    struct texts words = {0};
    struct texts command = {0};
    struct queue payload = {0};
    launch_rank_describe(launcher, place, &words, &command);
    TEXTS_ADD(&words, "");
    texts_add_all(&words, command);
    ARRAY_EACH (word, words)
        channel_append(&payload, *word, strlen(*word) + 1);
    channel_send(&place->node->agent->channel, CHANNEL_START, place->rank, queue_front(&payload),
                 queue_length(&payload));
    queue_free(&payload);
}

static void start_ranks(struct launcher *launcher, const uint32_t *order) {
    struct launch_place place = {.master = launcher->nodes};
    for (; place.node_rank < launcher->count; place.node_rank++) {
        struct launch_node *node = &launcher->nodes[order[place.node_rank]];
        place.node = node;
        node->running = node->remote->slots;
        for (place.local_rank = 0; place.local_rank < node->running; place.local_rank++) {
            start_rank(launcher, &place);
            place.rank++;
        }
    }
}

static bool launch(struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    uint32_t order[REMOTE_NODES_MAX];
    for (uint32_t i = 0; i < REMOTE_NODES_MAX; i++)
        order[i] = i;
    if (!launch_open(launcher) || (job->image && !launch_docker_check_images(launcher)) ||
        (launch_wants_network(job) && !launch_network_choose(launcher)) ||
        (job->ledger && !launch_match_last_start(launcher)) ||
        (job->on_nccl && !launch_nccl_arrange(launcher, order)))
        return false;
    start_ranks(launcher, order);
    LAUNCH_EACH (node, launcher)
        while (node->running && job->remote->interruptions < 2 &&
               (launcher->status == LAUNCH_GO_ON || base_now() < launcher->give_up_at))
            poll_agents(launcher);
    return true;
}

/* remote_close waits for the others. */
static void abandon_stuck_agents(struct launcher *launcher) {
    LAUNCH_EACH (node, launcher) {
        if (node->running && launcher->job->remote->interruptions < 2)
            cli_say("%s has yet to confirm that its ranks have ended", node->remote->name);
        if (node->lost || node->running)
            remote_abandon(node->agent);
    }
}

static struct launch_origin take_origin(const struct launch_job *job) {
    char folder[PATH_MAX];
    struct launch_origin origin = {
        .folder = cli_format("%s", getcwd(folder, sizeof folder) ? folder : ""),
        .path = getenv("PATH")};
    launch_settings_inherit(&origin.settings);
    if (!job->image && !job->own)
        launch_settings_inherit_places(&origin.settings);
    return origin;
}

static uint32_t count_ranks(const struct launch_job *job) {
    uint32_t ranks = 0;
    ARRAY_EACH (node, job->nodes)
        ranks += (*node)->slots;
    return ranks;
}

int launch_settle(struct launch_job *job) {
    if (job->arrange && (!job->arrange(job) || job->remote->interruption))
        return CLI_FAULT;
    job->arrange = NULL;
    if (!job->nodes.count)
        REMOTE_EACH (node, job->remote)
            *ARRAY_ADD(job->nodes) = node;
    if (!job->origin.folder)
        job->origin = take_origin(job);
    if (count_ranks(job) > LAUNCH_RANKS_MAX)
        return CLI_FAIL(CLI_USAGE, "that makes %u ranks, and a job may have %d", count_ranks(job),
                        LAUNCH_RANKS_MAX);
    return CLI_OK;
}

static int run_connected(struct launch_job *job) {
    static struct launcher launcher;
    pthread_t thread;
    job->remote->agent_grace = JOB_GRACE;
    int status = launch_settle(job);
    if (status != CLI_OK)
        return status;
    launcher.job = job;
    (void)cluster_file_load(&launcher.remembered);
    launcher.status = LAUNCH_GO_ON;
    launcher.nodes = cli_new(job->remote->count, sizeof *launcher.nodes);
    launcher.ranks = count_ranks(job);
    launcher.nonce = randombytes_uniform(1 << 24);
    /* Without SA_RESTART, so that a reader who has stopped reading cannot hold an interrupt up. */
    remote_defer_signals(job->remote, 0);
    bool beating = start_agents(&launcher) &&
                   base_thread_start("heartbeat", send_heartbeats, &launcher, &thread) == OK;
    bool launched = beating && launch(&launcher);
    launcher.over = true;
    if (beating)
        pthread_join(thread, NULL);
    launch_end_line(&launcher);
    launch_tell_cause(&launcher);
    abandon_stuck_agents(&launcher);
    return launcher.status != LAUNCH_GO_ON ? launcher.status : launched ? CLI_OK : CLI_FAULT;
}

int launch_run(struct launch_job *job) {
    remote_defer_signals(job->remote, SA_RESTART);
    job->remote->patient = true;
    bool connected = remote_connect(job->remote);
    if (job->ledger)
        job->ledger->shut_out = !connected;
    int status = connected ? run_connected(job) : CLI_FAULT;
    remote_close(job->remote);
    return status;
}

int launch_in_foreground(struct launch_job *job) {
    int status = launch_run(job);
    if (job->remote->interruption)
        cli_end_by_signal(job->remote->interruption);
    return status;
}
