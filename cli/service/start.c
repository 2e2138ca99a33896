/* Hands a job to its keeper, and follows it until it runs or is ready. */
#include "service/private.h"

#include <unistd.h>

#define KEEP_PATIENCE (90 * SECOND)

/* The log is read once, though its first lines and the rest are shown at different times. */
static struct {
    struct remote_node *head;
    struct log_cursor cursor;
    struct queue unshown;
} follower;

static bool choose_name(struct launch_job *job, bool named) {
    const char *stem = job->name;
    struct job_records records = service_list(job->remote);
    if (remote_count_faults(job->remote) || job->remote->interruption)
        return false;
    for (uint32_t number = 2;; job->name = cli_format("%.50s-%u", stem, number++)) {
        const struct job_record *other = service_find(records, job->name);
        if (!(other && other->running) && !store_keeper(job->name))
            return true;
        if (named)
            return CLI_FAIL(false, "a job called %s is running; `braid stop %s` ends it", stem,
                            stem);
    }
}

/* The keeper's own whole lines are shown now, and the ranks' too with `all`. */
static void show_log(bool all) {
    struct queue kept = {0};
    const char *at = (const char *)queue_front(&follower.unshown);
    for (size_t left = queue_length(&follower.unshown); left;) {
        const char *newline = memchr(at, '\n', left);
        size_t size = newline ? (size_t)(newline + 1 - at) : left;
        bool is_own = newline && size > strlen(KEEPER_NAME) &&
                      memcmp(at, KEEPER_NAME ":", strlen(KEEPER_NAME ":")) == 0;
        if (all || is_own)
            (void)fwrite(at, size, 1, stderr);
        else
            channel_append(&kept, at, size);
        at += size;
        left -= size;
    }
    queue_free(&follower.unshown);
    follower.unshown = kept;
}

/* False if the head is lost or a signal has come. */
static bool read_on(struct remote *remote, struct log_reply *reply) {
    size_t size = 0;
    const char *why = service_read_log(remote, follower.head, &follower.cursor, reply);
    if (why)
        return !remote->interruption &&
               CLI_FAIL(false, "lost %s: %s; `braid status` shows how the job stands",
                        follower.head->name, why);
    const char *bytes = base64_decode(reply->bytes, &size);
    channel_append(&follower.unshown, bytes, size);
    return true;
}

static bool has_ended(const struct log_reply *reply) {
    return !reply->ledger.record.running && reply->at_end;
}

/* Reads until the ranks have started or the job has ended. */
static bool await_start(struct launch_job *job, struct remote_node *head, struct log_reply *reply) {
    follower.head = head;
    follower.cursor = (struct log_cursor){.name = job->name};
    queue_free(&follower.unshown);
    do {
        if (!read_on(job->remote, reply))
            return false;
        follower.cursor.waits = true;
    } while (!reply->ledger.starts && !has_ended(reply));
    return true;
}

static int status_of_failure(const struct job_record *record) {
    if (record->stopped)
        cli_say("%s was stopped", record->name);
    else if (!record->exit)
        cli_say("%s's keeper was killed", record->name);
    return record->exit && *record->exit ? (int)*record->exit : CLI_FAULT;
}

static bool hand_to_head(struct launch_job *job) {
    struct remote *remote = job->remote;
    struct remote_node *head = job->nodes.items[0];
    struct job_record record = launch_describe(job);
    struct job_contact contact = {head->host, head->port, remote->rsh};
    record.head = head->name;
    job->head = strcmp(head->host, "localhost") == 0 ? NULL : cli_copy(&contact, sizeof contact);
    head->request = REQUEST("job-keep", keep_request, record, spec_to_text(job));
    struct keep_reply *replies = remote_call(remote, "Starting the job", false, EACH_ITS_OWN,
                                             &keep_reply_schema, KEEP_PATIENCE);
    ARRAY_EACH (remark, replies[head - remote->nodes].remarks)
        cli_say("%s: %s", head->name, *remark);
    return !head->fault && !remote->interruption;
}

static bool claim_here(struct launch_job *job) {
    int lock;
    job->head = NULL;
    if (store_lock(job->name, &lock) && keeper_prepare(launch_describe(job)))
        return true;
    if (errno == EAGAIN)
        return CLI_FAIL(false, "a job called %s is running; `braid stop %s` ends it", job->name,
                        job->name);
    return CLI_FAIL(false, "cannot write in %s: %m; see BRAID_STATE_DIR",
                    store_path(job->name, ""));
}

static void end_agents(struct remote *remote) {
    REMOTE_EACH (node, remote)
        for (size_t i = 0; i < COUNT_OF(node->agents); i++)
            if (node->agents[i].pid)
                (void)remote_reap(&node->agents[i], JOB_GRACE);
}

/* Logins that needed a password or this user's ssh agent cannot be made from the head. So the
 * keeper stays here, and takes over the connections that are open. */
static struct remote_node *keep_here(struct launch_job *job) {
    struct remote *remote = job->remote;
    end_agents(remote);
    unlink(store_path(job->name, "ledger.json"));
    unlink(store_path(job->name, "status"));
    if (keeper_detach()) {
        remote->prompts = -1;
        _Exit(claim_here(job) ? keeper_run(job, false) : CLI_FAULT);
    }
    if (!keeper_await(job->name))
        return CLI_FAIL(NULL, "the job's keeper has not started; see BRAID_STATE_DIR");
    if (remote->prompts >= 0)
        close(remote->prompts);
    remote->prompts = -1;
    remote->folder = NULL;
    remote->count = 0;
    return remote_add_local(remote, 1) && remote_connect(remote) ? remote->nodes : NULL;
}

static int start(struct launch_job *job) {
    struct remote_node *head = job->nodes.items[0];
    struct log_reply reply;
    if (!hand_to_head(job) || !await_start(job, head, &reply))
        return CLI_FAULT;
    const struct job_failure *failure = reply.ledger.record.failure;
    if (reply.ledger.shut_out && failure) {
        const char *why = cli_format("%s cannot log in to %s", head->name, failure->why);
        if (job->service)
            return CLI_FAIL(CLI_FAULT,
                            "%s; a service's first node must, and `braid up` gives it the keys",
                            why);
        cli_say("warning: %s; so the job needs this machine to stay up, and `braid up` cures that",
                why);
        head = keep_here(job);
        if (!head || !await_start(job, head, &reply))
            return CLI_FAULT;
    }
    store_note_head(job->name, head->known ? NULL : job->head);
    show_log(!reply.ledger.starts);
    return reply.ledger.starts ? CLI_OK : status_of_failure(&reply.ledger.record);
}

int service_start(struct launch_job *job, bool named) {
    struct remote *remote = job->remote;
    remote_defer_signals(remote, SA_RESTART);
    int status = launch_settle(job);
    if (status != CLI_OK || !choose_name(job, named))
        return status != CLI_OK ? status : CLI_FAULT;
    status = start(job);
    int interruption = remote->interruption;
    if (interruption) {
        /* A reply may be on its way, which the next request must not get. */
        end_agents(remote);
        remote->interruption = 0;
        (void)service_stop(remote, job->name);
        remote->interruption = interruption;
    }
    return status;
}

int service_await(struct launch_job *job, bool shows_log) {
    enum { KEPT_BYTES = 4096 }; /* of the ranks' output, to show if the start fails */
    for (;;) {
        struct log_reply reply;
        uint32_t mark = cli_keep_mark();
        if (!read_on(job->remote, &reply))
            return CLI_FAULT;
        bool failed = has_ended(&reply) && !reply.ledger.ready_seconds;
        show_log(shows_log || failed);
        if (failed)
            return status_of_failure(&reply.ledger.record);
        if (reply.ledger.ready_seconds)
            return CLI_OK;
        if (queue_length(&follower.unshown) > KEPT_BYTES)
            queue_drop(&follower.unshown, queue_length(&follower.unshown) - KEPT_BYTES);
        cli_keep_release(mark);
    }
}

int service_keep_in_foreground(struct launch_job *job) {
    return claim_here(job) ? keeper_run(job, true) : CLI_FAULT;
}
