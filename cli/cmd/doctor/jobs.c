/* Runs the doctor's jobs through the nodes' agents, for a bounded time, and shows their progress.
 */
#include "cmd/doctor/doctor.h"

#include <string.h>
#include <unistd.h>

/* Beyond a job's own work. A rank that stalls ends sooner, by its -T. */
#define PATIENCE (120 * SECOND)
/* For the other ranks of a failed job to say what they saw. */
#define AFTERMATH (3 * SECOND)

void doctor_announce(const char *doing) {
    if (!isatty(STDERR_FILENO))
        cli_say("%s", cli_printable(doing));
}

void doctor_enlist_all(struct doctor *doctor, struct doctor_rank *ranks, struct map_node **order,
                       const char *arguments) {
    struct map *map = &doctor->map;
    const struct map_node *first = order ? order[0] : map_next_node(map, NULL);
    uint32_t count = map->remote.count - remote_count_faults(&map->remote);
    uint32_t rank = 0;
    EACH_NODE (node, map) {
        uint32_t index = order ? order[rank]->index : node->index;
        ranks[index] = (struct doctor_rank){
            .arguments = arguments, .first = first, .rank = rank++, .ranks = count};
    }
}

const char *doctor_complaint(const struct doctor_rank *rank) {
    const struct rank_ending *ending = &rank->ending;
    if (ending->complaint && ending->status)
        return ending->complaint;
    if (rank->overdue)
        return cli_format("rank %u did not end in time, and was stopped", rank->rank);
    if (!ending->status || ending->stopped)
        return NULL;
    return cli_format("rank %u ended with status %jd", rank->rank, ending->status);
}

bool doctor_saw_wrong(const struct doctor_rank *rank) {
    const char *complaint = doctor_complaint(rank);
    /* A peer may quote the rank that saw it, as that one's reason for leaving. */
    if (!complaint || strstr(complaint, "has left"))
        return false;
    return strstr(complaint, "wrong bytes") || strstr(complaint, "wrong result");
}

const char *doctor_log_after(const struct doctor_rank *rank, const char *mark) {
    ARRAY_EACH (line, rank->ending.log) {
        const char *at = strstr(*line, mark);
        if (at)
            return at + strlen(mark);
    }
    return "";
}

bool doctor_line(struct doctor *doctor, const struct doctor_rank *rank, uint32_t index,
                 const struct schema *schema, void *line) {
    const struct texts *lines = &rank->ending.lines;
    json_t *json = index < lines->count ? json_loads(lines->items[index], 0, NULL) : NULL;
    return remote_unpack(&doctor->map.remote, rank->remote, cli_json_keep(json), schema, line);
}

/* What to ask of a rank's node now; NULL if it is done, or still waits for its job's id. */
static json_t *next_request(const struct doctor_rank *rank, const struct doctor_rank *job) {
    bool is_over = base_now() > job->deadline;
    if (rank->ended)
        return NULL;
    if (rank->started)
        return REQUEST("rank-wait", rank_wait, .milliseconds = 1000,
                       .wants_id = rank->ranks > 1 && !job->id, .stop = is_over);
    if (is_over || (rank->rank && !job->id))
        return NULL;
    return REQUEST("rank-start", rank_start, .arguments = rank->arguments,
                   .settings = rank->settings ? rank->settings : "", .rank = rank->rank,
                   .ranks = rank->ranks, .id = job->id ? job->id : "");
}

static void take_reply(struct doctor *doctor, struct doctor_rank *rank, struct doctor_rank *job) {
    const char *error = remote_error(rank->remote->reply);
    struct rank_progress seen = {0};
    bool is_lost = !error && !remote_unpack(&doctor->map.remote, rank->remote, rank->remote->reply,
                                            &rank_progress_schema, &seen);
    rank->started = true;
    if (seen.id)
        job->id = seen.id;
    if (seen.ending)
        rank->ending = *seen.ending;
    if (error)
        rank->ending = (struct rank_ending){.status = CLI_FAULT, .complaint = error};
    rank->ended = is_lost || error || seen.ending;
    rank->overdue = rank->ending.stopped && !job->has_failed;
    if (!rank->overdue && (is_lost || doctor_complaint(rank))) {
        job->has_failed = true;
        job->deadline = MIN(job->deadline, base_now() + AFTERMATH);
    }
}

static void keep_log(struct doctor *doctor, const struct map_node *node,
                     const struct doctor_rank *rank) {
    if (doctor_complaint(rank) || *doctor_log_after(rank, "braid warning: "))
        json_array_append_new(doctor->logs,
                              json_pack("{ss so so}", "check", doctor->check, "node",
                                        cli_json_text(node->name), "log",
                                        schema_pack(&texts_schema, &rank->ending.log)));
}

void doctor_run(struct doctor *doctor, struct doctor_rank *ranks, const char *doing,
                double seconds) {
    struct remote *remote = &doctor->map.remote;
    int64_t start = base_now();
    for (uint32_t i = 0; i < remote->count; i++) {
        ranks[i].remote = &remote->nodes[i];
        ranks[i].deadline = start + (int64_t)(seconds * SECOND) + PATIENCE;
    }
    for (bool any = true; any;) {
        struct doctor_rank *asked[REMOTE_NODES_MAX];
        uint32_t count = 0;
        for (struct doctor_rank *rank = ranks; rank < ranks + remote->count; rank++)
            if (rank->arguments &&
                (rank->remote->request = next_request(rank, &ranks[rank->first->index])))
                asked[count++] = rank;
        const char *shown = cli_format("%s: %jd s", doing, (base_now() - start) / SECOND);
        shown = seconds >= 1 ? cli_format("%s of about %.0f", shown, seconds) : shown;
        (void)remote_ask(remote, shown, false, EACH_ITS_OWN, MAP_PATIENCE);
        for (uint32_t i = 0; i < count; i++)
            take_reply(doctor, asked[i], &ranks[asked[i]->first->index]);
        any = count;
    }
    EACH_NODE (node, &doctor->map)
        keep_log(doctor, node, &ranks[node->index]);
}
