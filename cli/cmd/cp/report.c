/* What the command shows of a copy: its progress, and then what each node got, and what was left.
 */
#include "cmd/cp/cp.h"

#include <unistd.h>

enum { LEFT_SHOWN = 20 }; /* for each node and cure */

static const char *name_of(const struct cp_report *report, uint32_t rank) {
    return report->job->nodes.items[rank]->name;
}

static void clear_line(struct cp_report *report) {
    if (report->line_open)
        fputs("\r\033[K", stderr);
    report->line_open = false;
}

/* In place on a terminal, and otherwise as a line now and then. */
static void show_progress(struct cp_report *report, const struct cp_progress *progress) {
    char text[BASE_TEXT_MAX];
    bool sending = !progress->comparing;
    bool terminal = isatty(STDERR_FILENO);
    uint64_t done = (uint64_t)progress->done;
    uint64_t total = (uint64_t)progress->total;
    int64_t now = base_now();
    if (sending && !report->sending_since)
        report->sending_since = now;
    if (!report->shown_at)
        report->shown_at = now;
    if (!total || !done || (!terminal && now - report->shown_at < 2 * SECOND))
        return;
    report->shown_at = now;
    double rate = (double)done * SECOND / (double)MAX(now - report->sending_since, 1);
    base_format(text, sizeof text, "%s %s of %s (%.0f%%)", sending ? "sent" : "compared",
                cli_size_text(done), cli_size_text(total), 100.0 * (double)done / (double)total);
    if (sending && now - report->sending_since > SECOND / 2)
        base_append(text, sizeof text, ", %.0f MB/s, %.0f s left", rate / 1e6,
                    (double)(total - done) / rate);
    fprintf(stderr, terminal ? "\r%s\033[K" : "braid cp: %s\n", text);
    report->line_open = terminal;
}

int cp_report_hear(struct cp_report *report, uint32_t rank, bool is_error, const char *line,
                   size_t size) {
    if (rank >= report->job->nodes.count)
        return LAUNCH_GO_ON;
    struct cp_rank_report *heard = &report->ranks[rank];
    const char *name = name_of(report, rank);
    json_t *json = is_error ? NULL : json_loadb(line, size, 0, NULL);
    struct cp_message message = {0};
    const char *why =
        json_is_object(json) ? schema_unpack(&cp_message_schema, json, &message) : NULL;
    json_decref(json);
    /* The user must learn of this even from a copy that has failed. */
    if (message.replaced) {
        *ARRAY_ADD(heard->replaced) = message.replaced;
        return LAUNCH_GO_ON;
    }
    if (report->failed || report->job->remote->interruption)
        return LAUNCH_GO_ON;
    if (why || message.error) {
        clear_line(report);
        report->failed = true;
        return CLI_FAIL(CLI_FAULT, "%s: %s", name, cli_printable(why ? why : message.error));
    }
    if (message.progress) {
        show_progress(report, message.progress);
    } else if (message.added) {
        *ARRAY_ADD(heard->added) = message.added;
    } else if (message.left) {
        *ARRAY_ADD(heard->left) = *message.left;
    } else if (message.outcome) {
        heard->outcome = message.outcome;
        report->sent_at = base_now();
    } else if (message.remark) {
        clear_line(report);
        cli_say("%s", cli_printable(message.remark));
    } else {
        clear_line(report);
        fprintf(stderr, "[%s] %.*s\n", name, (int)size, line);
    }
    return LAUNCH_GO_ON;
}

static double sending_seconds(const struct cp_report *report) {
    bool sent = report->ranks->outcome->moved && !report->request->dry_run;
    return sent ? (double)(report->sent_at - report->sending_since) / SECOND : 0;
}

static json_t *left_as_json(const struct cp_rank_report *rank) {
    json_t *all = json_array();
    ARRAY_EACH (left, rank->left)
        json_array_append_new(all, schema_pack(&cp_left_schema, left));
    return all;
}

static json_t *node_as_json(const struct cp_report *report, uint32_t rank) {
    const struct cp_rank_report *node = &report->ranks[rank];
    json_t *json = json_pack(
        "{so sI sI ss? so so}", "name", cli_json_text(name_of(report, rank)), "written_bytes",
        (json_int_t)node->outcome->moved, "skipped_files", (json_int_t)node->outcome->skipped_files,
        "untouched_because", node->outcome->idle, "replaced",
        schema_pack(&texts_schema, &node->replaced), "left", left_as_json(node));
    if (report->request->dry_run)
        json_object_set_new(json, "added", schema_pack(&texts_schema, &node->added));
    return json;
}

static int print_json(const struct cp_report *report) {
    const struct cp_outcome *source = report->ranks->outcome;
    json_t *nodes = json_array();
    for (uint32_t rank = 1; rank < report->first_relay; rank++)
        json_array_append_new(nodes, node_as_json(report, rank));
    json_t *relays = json_array();
    for (uint32_t rank = report->first_relay; rank < report->job->nodes.count; rank++)
        json_array_append_new(relays, cli_json_text(name_of(report, rank)));
    json_t *json = json_pack(
        "{sI sI sI sf sb sb so so so}", "files", (json_int_t)source->files, "bytes",
        (json_int_t)source->bytes, "sent_bytes", (json_int_t)source->moved, "seconds",
        sending_seconds(report), "dry_run", report->request->dry_run, "refused", source->refused,
        "unread", left_as_json(report->ranks), "nodes", nodes, "relays", relays);
    return cli_json_print(stdout, json);
}

static const char *summary_of(const struct cp_report *report, const struct cp_rank_report *node) {
    static const char *const verbs[2][2] = {{"wrote", "would write"}, {"loaded", "would load"}};
    const struct cp_outcome *outcome = node->outcome;
    bool is_whole = !node->left.count && !report->ranks->left.count;
    if (outcome->idle)
        return outcome->idle;
    if (!outcome->changed)
        return is_whole ? "up to date" : "incomplete, and unchanged";
    int64_t skipped = outcome->skipped_files;
    return cli_format("%s %s%s%s", verbs[report->request->image][report->request->dry_run],
                      cli_size_text((uint64_t)outcome->moved),
                      skipped ? cli_format(", and had %jd of the files", skipped) : "",
                      is_whole ? "" : "; incomplete");
}

static int print_text(const struct cp_report *report) {
    const struct cp_outcome *source = report->ranks->outcome;
    bool dry_run = report->request->dry_run;
    double seconds = sending_seconds(report);
    for (uint32_t rank = 1; rank < report->first_relay && !source->refused; rank++) {
        const struct cp_rank_report *node = &report->ranks[rank];
        printf("%s: %s\n", name_of(report, rank), summary_of(report, node));
        ARRAY_EACH (path, node->added)
            printf("  would add %s\n", cli_printable(*path));
        ARRAY_EACH (path, node->replaced)
            printf("  %s %s\n", dry_run ? "would replace" : "replaced", cli_printable(*path));
    }
    if (source->moved && !dry_run)
        printf("Sent %s of %s in %.1f s, at %.0f MB/s; the checksums match\n",
               cli_size_text((uint64_t)source->moved), cli_size_text((uint64_t)source->bytes),
               seconds, (double)source->moved / MAX(seconds, 1e-3) / 1e6);
    return cli_flush(stdout, "report");
}

static const char *cure_of(const struct cp_left *left) {
    return left->cure ? left->cure : "";
}

static int by_cure(const void *a, const void *b) {
    int order = strcmp(cure_of(a), cure_of(b));
    return order ? order : array_by_name(a, b);
}

/* Each cure comes once, after the paths that it is for. */
static void print_left(const struct cp_report *report, uint32_t rank) {
    const struct cp_rank_report *node = &report->ranks[rank];
    const struct cp_left *end = node->left.items + node->left.count;
    const char *fate = report->request->dry_run ? "would be" : "were";
    qsort(node->left.items, node->left.count, sizeof *end, by_cure);
    cli_say(rank ? "on %s, these %s left as they are:"
                 : "on %s, these cannot be read, and %s left out:",
            name_of(report, rank), fate);
    uint32_t alike = 0;
    for (const struct cp_left *left = node->left.items; left < end; left++) {
        if (alike++ < LEFT_SHOWN)
            fprintf(stderr, "  %s %s\n", cli_printable(left->path), cli_printable(left->why));
        if (left + 1 < end && strcmp(cure_of(left), cure_of(left + 1)) == 0)
            continue;
        if (alike > LEFT_SHOWN)
            fprintf(stderr, "  and %u more, which --json lists\n", alike - LEFT_SHOWN);
        if (left->cure)
            fprintf(stderr, "    %s\n", cli_printable(left->cure));
        alike = 0;
    }
}

static int print_failure(const struct cp_report *report) {
    for (uint32_t rank = 1; rank < report->first_relay && !report->request->dry_run; rank++)
        ARRAY_EACH (path, report->ranks[rank].replaced)
            cli_say("%s: replaced %s", name_of(report, rank), cli_printable(*path));
    return CLI_FAULT;
}

int cp_report_print(struct cp_report *report, bool job_succeeded) {
    clear_line(report);
    if (!job_succeeded)
        return print_failure(report);
    for (uint32_t rank = 0; rank < report->first_relay; rank++)
        if (!report->ranks[rank].outcome)
            return CLI_FAIL(print_failure(report), "%s ended without a report",
                            name_of(report, rank));
    int status = report->json ? print_json(report) : print_text(report);
    for (uint32_t rank = 0; rank < report->first_relay; rank++) {
        if (report->ranks[rank].left.count) {
            print_left(report, rank);
            status = CLI_FAULT;
        }
    }
    if (report->ranks->outcome->refused)
        cli_say("nothing %s copied to any node, since DEST has another source's files",
                report->request->dry_run ? "would be" : "was");
    return status;
}
