/* Asks nodes about their jobs. A node knows those whose head it is, and those whose ranks it runs.
 */
#include "service/private.h"

#include <unistd.h>

#define LIST_PATIENCE (20 * SECOND)
#define STOP_PATIENCE (90 * SECOND)

/* One --rsh serves all nodes, so a head that needs another is left out. */
static void add_head(struct remote *remote, const struct job_contact *head) {
    const char *why;
    if (!remote->count && !remote->rsh)
        remote->rsh = head->rsh;
    if (strcmp(remote->rsh ? remote->rsh : "", head->rsh ? head->rsh : "") != 0)
        return;
    uint32_t count = remote->count;
    struct remote_node *node = remote_add(remote, head->host, &why);
    if (node && remote->count > count)
        node->port = (uint16_t)head->port;
}

int service_connect(struct remote *remote, const char *name, bool only_reads) {
    struct job_ledger here;
    bool needs_others = !(only_reads && name && store_look(name, &here) && here.record.running);
    uint32_t first_head = REMOTE_NODES_MAX;
    if (!remote->count && needs_others) {
        if (!remote_cluster_recall(remote))
            return CLI_FAULT;
        first_head = remote->count;
        ARRAY_EACH (head, store_heads(name))
            add_head(remote, head);
    }
    if (!remote_add_local(remote, 1))
        return CLI_FAULT;
    (void)remote_connect(remote);
    for (uint32_t i = first_head + 1; i < remote->count; i++)
        if (remote->nodes[i].fault)
            cli_say("%s is a job's head; if it is gone for good, remove that job's file from %s",
                    remote->nodes[i].name, store_heads_folder());
    return CLI_OK;
}

/* One machine may be asked twice, as this one and as a node, and every node tells of a job's ranks.
 */
static void add_record(struct job_records *records, const struct job_record *record) {
    ARRAY_EACH (other, *records) {
        if (strcmp(other->name, record->name) != 0 || other->started_ms != record->started_ms)
            continue;
        /* Ranks whose keeper is gone are still to be stopped. */
        bool running = other->running || record->running;
        if (record->has_log && !other->has_log)
            *other = *record;
        other->running = running;
        return;
    }
    *ARRAY_ADD(*records) = *record;
}

struct job_records service_list(struct remote *remote) {
    struct job_records records = {0};
    struct list_reply *replies =
        remote_call(remote, "Listing the jobs", false, BARE_REQUEST("job-list"), &list_reply_schema,
                    LIST_PATIENCE);
    REMOTE_EACH (node, remote) {
        ARRAY_EACH (ledger, replies[node - remote->nodes].ledgers) {
            ledger->record.source = node;
            add_record(&records, &ledger->record);
        }
    }
    ARRAY_SORT(records);
    return records;
}

static bool comes_before(const struct job_record *a, const struct job_record *b) {
    if (a->running != b->running)
        return a->running;
    return a->has_log != b->has_log ? a->has_log : a->started_ms > b->started_ms;
}

const struct job_record *service_find(struct job_records records, const char *name) {
    const struct job_record *found = NULL;
    ARRAY_EACH (record, records)
        if (strcmp(record->name, name) == 0 && (!found || comes_before(record, found)))
            found = record;
    return found;
}

/* Not remote_ask, which keeps every reply: a log may be followed for weeks. */
const char *service_read_log(struct remote *remote, struct remote_node *head,
                             struct log_cursor *cursor, struct log_reply *reply) {
    struct remote_process *agent = remote_agent(remote, head, false);
    json_t *answer = NULL;
    if (!agent)
        return head->fault;
    json_t *request = remote_request("job-log", &log_cursor_schema, cursor);
    channel_send_json(&agent->channel, CHANNEL_REQUEST, request);
    json_decref(request);
    while (!(answer = remote_take_reply(agent))) {
        if (remote->interruption)
            return "interrupted";
        if (remote_is_lost(agent))
            return remote_complaint(agent);
        remote_poll(&agent, 1, -1, 100);
    }
    const char *why = remote_unpack_reply(&log_reply_schema, answer, reply);
    why = why ? cli_format("%s", why) : NULL;
    json_decref(answer);
    if (why)
        return why;
    cursor->file = reply->next.file;
    cursor->offset = reply->next.offset;
    return NULL;
}

int service_print_log(struct remote *remote, const struct job_record *job, bool follows) {
    struct log_cursor cursor = {.name = job->name, .waits = follows};
    /* The agent starts before the first mark, since what that keeps must stay. */
    (void)remote_agent(remote, job->source, false);
    for (bool more = true; more;) {
        struct log_reply reply = {0};
        size_t size = 0;
        uint32_t mark = cli_keep_mark();
        const char *why = service_read_log(remote, job->source, &cursor, &reply);
        if (why)
            return remote->interruption ? CLI_FAULT
                                        : CLI_FAIL(CLI_FAULT, "%s: %s", job->source->name, why);
        const char *bytes = base64_decode(reply.bytes, &size);
        if (size && (fwrite(bytes, size, 1, stdout) != 1 || fflush(stdout) != 0))
            return errno == EPIPE ? CLI_OK : CLI_FAIL(CLI_FAULT, "cannot write the log: %m");
        more = !reply.at_end || (follows && reply.ledger.record.running);
        cli_keep_release(mark);
    }
    return CLI_OK;
}

/* Returns whether any node had something to end. */
static bool ask_to_stop(struct remote *remote, struct stop_request request) {
    bool found = false;
    struct stop_reply *replies = remote_call(
        remote, "Stopping", false, remote_request("job-stop", &stop_request_schema, &request),
        &stop_reply_schema, STOP_PATIENCE);
    for (uint32_t i = 0; i < remote->count; i++)
        found |= replies[i].was_running;
    return found;
}

static bool is_ambiguous(struct job_records records, const struct job_record *job) {
    ARRAY_EACH (other, records)
        if (other != job && other->running && !job->has_log && strcmp(other->name, job->name) == 0)
            return true;
    return false;
}

/* The keeper comes first, or it would take the end of its ranks for a failure. */
int service_stop(struct remote *remote, const char *name) {
    struct job_records records = service_list(remote);
    const struct job_record *job = service_find(records, name);
    if (job && is_ambiguous(records, job))
        return CLI_FAIL(CLI_FAULT, "several jobs are called %s; interrupt the one that you mean",
                        name);
    uint32_t missing = remote_count_faults(remote);
    bool had_keeper = ask_to_stop(remote, (struct stop_request){.name = name});
    bool may_return = missing && !had_keeper && (!job || (job->service && !job->has_log));
    bool had_ranks =
        ask_to_stop(remote, (struct stop_request){.name = name,
                                                  .ranks = true,
                                                  .started_ms = job ? job->started_ms : 0,
                                                  .leaves_word = may_return});
    if (remote->interruption || remote_count_faults(remote) > missing)
        return CLI_FAULT;
    if (may_return && job)
        return CLI_FAIL(CLI_OK, "%s has stopped; its head, %s, will learn that when it is back",
                        name, job->head);
    if (may_return)
        return CLI_FAIL(CLI_FAULT,
                        "no node that answers has a job called %s; if it is a service of theirs "
                        "whose head is down, it will not start again",
                        name);
    if (!job)
        return CLI_FAIL(CLI_FAULT, "no job is called %s; `braid status` lists them", name);
    return CLI_FAIL(CLI_OK, had_keeper || had_ranks ? "%s has stopped" : "%s has ended already",
                    name);
}
