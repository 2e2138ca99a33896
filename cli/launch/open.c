/* The request "job-open": what the nodes are told of a job, and what their replies mean for it. */
#include "launch/private.h"

#include <unistd.h>

bool launch_wants_network(const struct launch_job *job) {
    return !job->own && !(job->network && strcmp(job->network, "none") == 0);
}

struct job_record launch_describe(const struct launch_job *job) {
    struct job_record record = {.name = job->name,
                                .state = "starting",
                                .head = cli_hostname(),
                                .url = job->service ? job->service->url : NULL,
                                .running = true,
                                .service = job->service,
                                .at_boot = job->service && job->service->at_boot,
                                .started_ms = cli_time_ms()};
    record.since_ms = record.started_ms;
    ARRAY_EACH (node, job->nodes)
        TEXTS_ADD(&record.nodes, (*node)->name);
    return record;
}

static enum job_flush choose_flush(const struct launch_job *job) {
    if (job->hear)
        return JOB_FLUSH_NONE;
    return isatty(STDOUT_FILENO) ? JOB_FLUSH_ALL : JOB_FLUSH_BARS;
}

/* Often enough that a hang is told from one late answer. */
static int64_t choose_check_seconds(const struct launch_service *service) {
    enum { USUAL = 30 };
    return service->stuck_seconds ? MIN(service->stuck_seconds / 4 + 1, USUAL) : USUAL;
}

static struct job_request make_request(const struct launch_job *job) {
    struct job_request request = {
        .folder = job->origin.folder,
        .image = job->image,
        .timeout_seconds = setting_is_given(SETTING_TIMEOUT) ? setting_number(SETTING_TIMEOUT) : 0,
        .wants_network = launch_wants_network(job) || job->on_nccl,
        .flush = choose_flush(job),
        .ledger = job->ledger,
        .head = job->head,
        .volumes = launch_docker_volumes(job),
        .uncache = job->uncache,
        .weights = job->weights,
        .memory_floor = (int64_t)job->memory_floor,
        .check_seconds = job->service ? choose_check_seconds(job->service) : 0};
    if (!job->own && !job->ledger) {
        request.ledger = cli_new(1, sizeof *request.ledger);
        request.ledger->record = launch_describe(job);
    }
    return request;
}

static void warn_of_folders(const struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    LAUNCH_EACH (node, launcher)
        if (node->facts.folder && !job->own && !job->image)
            cli_say("warning: %s has no folder %s, so its ranks start in %s", node->remote->name,
                    cli_printable(job->origin.folder), cli_printable(node->facts.folder));
}

/* A service lasts as long as its cluster does: while any node has stayed up. */
static const char *find_reason_to_end(const struct launcher *launcher) {
    const struct job_ledger *ledger = launcher->job->ledger;
    bool all_rebooted = ledger->boots.count == launcher->count && !ledger->record.at_boot;
    LAUNCH_EACH (node, launcher) {
        if (node->facts.stopped)
            return cli_format("it was stopped on %s while its head was out of reach",
                              node->remote->name);
        all_rebooted = all_rebooted &&
                       strcmp(node->facts.boot, ledger->boots.items[node - launcher->nodes]) != 0;
    }
    return all_rebooted ? "every node has been rebooted, and it was not started with --at-boot"
                        : NULL;
}

static bool may_go_on(struct launcher *launcher) {
    struct job_ledger *ledger = launcher->job->ledger;
    const char *why = find_reason_to_end(launcher);
    ledger->is_over = why;
    ledger->boots = (struct texts){0};
    LAUNCH_EACH (node, launcher)
        TEXTS_ADD(&ledger->boots, node->facts.boot);
    return !why || launch_fail_job(launcher, NULL, why);
}

/* Each rank reads its own part of the weights, so a mixture would answer wrongly. */
static bool match_weights(struct launcher *launcher) {
    struct job_ledger *ledger = launcher->job->ledger;
    const struct launch_node *changed = NULL;
    struct texts now = {0};
    bool are_alike = true;
    LAUNCH_EACH (node, launcher) {
        if (now.count < ledger->weights.count &&
            strcmp(node->facts.weights, ledger->weights.items[now.count]) != 0)
            changed = changed ? changed : node;
        are_alike &= strcmp(node->facts.weights, launcher->nodes->facts.weights) == 0;
        TEXTS_ADD(&now, node->facts.weights);
    }
    if (changed && !are_alike)
        return launch_fail_job(launcher, changed,
                               cli_format("the model's weights on %s have changed, and differ from "
                                          "another node's; run `braid serve` again",
                                          changed->remote->name));
    ledger->weights = now;
    return true;
}

/* Just after a boot, a node may lack its routes or its drivers. A service that began then would
 * stay for weeks on the LAN, or without RDMA. */
bool launch_match_last_start(struct launcher *launcher) {
    enum { PUT_OFF_MAX = 6 };
    struct job_ledger *ledger = launcher->job->ledger;
    if (!match_weights(launcher))
        return false;
    const struct job_address *address = launcher->nodes->address;
    int64_t network = address ? address->network : 0;
    int64_t devices = 0;
    LAUNCH_EACH (node, launcher)
        devices += node->facts.docker.has_gpu + node->facts.docker.has_rdma;
    const char *lack = NULL;
    if (ledger->starts && devices < ledger->devices)
        lack = "a node lacks the /dev/infiniband or the GPU that its container had";
    if (ledger->starts && network > ledger->network)
        lack = "the network that its plain TCP had no longer joins every pair";
    if (lack && ledger->put_off++ < PUT_OFF_MAX)
        return launch_fail_job(launcher, NULL, lack);
    if (lack)
        cli_say("warning: %s, and it starts without", lack);
    ledger->network = network;
    ledger->devices = devices;
    ledger->put_off = 0;
    return true;
}

bool launch_open(struct launcher *launcher) {
    const struct launch_job *job = launcher->job;
    struct job_request request = make_request(job);
    const struct launch_node *culprit = NULL;
    const char *faults = NULL;
    request.ranks = launcher->ranks;
    LAUNCH_EACH (node, launcher) {
        bool is_first = node == launcher->nodes;
        request.wants_id = is_first && strcmp(job->program.items[0], "braid") == 0;
        request.check =
            is_first && job->service && job->service->check.port ? &job->service->check : NULL;
        node->remote->request = remote_request("job-open", &job_request_schema, &request);
    }
    if (!launch_ask(launcher))
        return false;
    LAUNCH_EACH (node, launcher) {
        const char *why = remote_unpack_reply(&job_facts_schema, node->remote->reply, &node->facts);
        if (!why)
            continue;
        culprit = culprit ? culprit : node;
        faults = cli_join(faults, ". ", cli_format("%s: %s", node->remote->name, why));
    }
    if (faults)
        return launch_fail_job(launcher, culprit, faults);
    warn_of_folders(launcher);
    return !job->ledger || may_go_on(launcher);
}
