/* The command line of `braid cp`, its progress and its report. */
#include "cmd/cp/cp.h"

#include <limits.h>
#include <unistd.h>

struct command {
    struct map map;
    struct launch_job job;
    uint32_t first_relay; /* the ranks before it are this machine and the hosts */
    struct texts paths;
    bool image, checksum, json;

    bool failed, line_open;
    int64_t sending_since, sent_at, shown_at;
    const struct cp_outcome *outcomes[REMOTE_NODES_MAX];
};

static const char *name_of(const struct command *command, uint32_t rank) {
    return command->job.nodes.items[rank]->name;
}

static void clear_line(struct command *command) {
    if (command->line_open)
        fputs("\r\033[K", stderr);
    command->line_open = false;
}

/* In place on a terminal, and otherwise as a line now and then. */
static void show_progress(struct command *command, const struct cp_progress *progress) {
    char text[BASE_TEXT_MAX];
    bool sending = !progress->comparing;
    bool terminal = isatty(STDERR_FILENO);
    uint64_t done = (uint64_t)progress->done;
    uint64_t total = (uint64_t)progress->total;
    int64_t now = base_now();
    if (sending && !command->sending_since)
        command->sending_since = now;
    if (!command->shown_at)
        command->shown_at = now;
    if (!total || !done || (!terminal && now - command->shown_at < 2 * SECOND))
        return;
    command->shown_at = now;
    double rate = (double)done * SECOND / (double)MAX(now - command->sending_since, 1);
    base_format(text, sizeof text, "%s %s of %s (%.0f%%)", sending ? "sent" : "compared",
                cli_size_text(done), cli_size_text(total), 100.0 * (double)done / (double)total);
    if (sending && now - command->sending_since > SECOND / 2)
        base_append(text, sizeof text, ", %.0f MB/s, %.0f s left", rate / 1e6,
                    (double)(total - done) / rate);
    fprintf(stderr, terminal ? "\r%s\033[K" : "braid cp: %s\n", text);
    command->line_open = terminal;
}

static int hear(void *listener, uint32_t rank, bool is_error, const char *line, size_t size) {
    struct command *command = listener;
    if (command->failed || command->map.remote.interruption || rank >= command->job.nodes.count)
        return LAUNCH_GO_ON;
    const char *name = name_of(command, rank);
    json_t *json = is_error ? NULL : json_loadb(line, size, 0, NULL);
    struct cp_message message = {0};
    const char *why =
        json_is_object(json) ? schema_unpack(&cp_message_schema, json, &message) : NULL;
    json_decref(json);
    if (why || message.error) {
        clear_line(command);
        command->failed = true;
        return CLI_FAIL(CLI_FAULT, "%s: %s", name, cli_printable(why ? why : message.error));
    }
    if (message.progress) {
        show_progress(command, message.progress);
    } else if (message.outcome) {
        command->outcomes[rank] = message.outcome;
        command->sent_at = base_now();
    } else {
        clear_line(command);
        fprintf(stderr, "[%s] %.*s\n", name, (int)size, line);
    }
    return LAUNCH_GO_ON;
}

static double sending_seconds(const struct command *command) {
    int64_t time = command->outcomes[0]->moved ? command->sent_at - command->sending_since : 0;
    return (double)time / SECOND;
}

static int print_json(const struct command *command) {
    const struct cp_outcome *source = command->outcomes[0];
    json_t *nodes = json_array();
    for (uint32_t rank = 1; rank < command->first_relay; rank++) {
        const struct cp_outcome *outcome = command->outcomes[rank];
        json_array_append_new(nodes, json_pack("{so sI sI ss?}", "name",
                                               cli_json_text(name_of(command, rank)),
                                               "written_bytes", (json_int_t)outcome->moved,
                                               "skipped_files", (json_int_t)outcome->skipped_files,
                                               "untouched_because", outcome->idle));
    }
    json_t *relays = json_array();
    for (uint32_t rank = command->first_relay; rank < command->job.nodes.count; rank++)
        json_array_append_new(relays, cli_json_text(name_of(command, rank)));
    json_t *report =
        json_pack("{sI sI sI sf so so}", "files", (json_int_t)source->files, "bytes",
                  (json_int_t)source->bytes, "sent_bytes", (json_int_t)source->moved, "seconds",
                  sending_seconds(command), "nodes", nodes, "relays", relays);
    return cli_json_print(stdout, report);
}

static int print_text(const struct command *command) {
    const struct cp_outcome *source = command->outcomes[0];
    double seconds = sending_seconds(command);
    for (uint32_t rank = 1; rank < command->first_relay; rank++) {
        const struct cp_outcome *outcome = command->outcomes[rank];
        int64_t skipped = outcome->skipped_files;
        printf("%s: ", name_of(command, rank));
        if (outcome->idle || skipped == source->files)
            puts(outcome->idle ? outcome->idle : "up to date");
        else
            printf("%s %s%s\n", command->image ? "loaded" : "wrote",
                   cli_size_text((uint64_t)outcome->moved),
                   skipped ? cli_format(", and had %jd of the files", skipped) : "");
    }
    if (source->moved)
        printf("Sent %s of %s in %.1f s, at %.0f MB/s; the checksums match\n",
               cli_size_text((uint64_t)source->moved), cli_size_text((uint64_t)source->bytes),
               seconds, (double)source->moved / MAX(seconds, 1e-3) / 1e6);
    return cli_flush(stdout, "report");
}

/* A node may lack this folder, and its rank would then start in another. */
static const char *from_root(const char *path) {
    char folder[PATH_MAX];
    return *path == '/' || !getcwd(folder, sizeof folder) ? path
                                                          : cli_format("%s/%s", folder, path);
}

static int choose_program(const struct command *command, struct launch_job *job) {
    const char *source = command->paths.items[0];
    const char *target = command->paths.items[!command->image];
    struct stat status;
    if (command->image) {
        TEXTS_ADD(&job->program, "braid", "cp-rank", "image", source, source);
        return CLI_OK;
    }
    if (stat(source, &status) != 0)
        return CLI_FAIL(CLI_FAULT, "cannot read %s: %m", source);
    if (!S_ISDIR(status.st_mode) && !S_ISREG(status.st_mode))
        return CLI_FAIL(CLI_USAGE, "%s is neither a folder nor a file", source);
    struct stat other;
    if (S_ISREG(status.st_mode) && stat(target, &other) == 0 && other.st_dev == status.st_dev &&
        other.st_ino == status.st_ino)
        return CLI_FAIL(CLI_USAGE, "%s is the file itself; give the folder to put it in", target);
    bool at_home = cli_starts_with(target, "~/") || strcmp(target, "~") == 0;
    TEXTS_ADD(&job->program, "braid", "cp-rank", command->checksum ? "compare" : "files",
              from_root(source), at_home ? target : from_root(target));
    return CLI_OK;
}

static void parse(struct command *command, int argc, char **argv) {
    const struct cli_option options[] = {
        {.help = "Copying:"},
        {"--image", "Send a Docker image, in place of a folder", .flag = &command->image},
        {"--checksum", "Compare even the files whose size and time match",
         .flag = &command->checksum},
        {"--json", "Print the report in JSON", .flag = &command->json},
        {.help = "Nodes:"},
        REMOTE_OPTIONS(&command->map.remote),
        {0}};
    const struct cli_syntax syntax = {
        .options = options,
        .operands = "SOURCE DEST\n--image IMAGE",
        .help = "Make the folder DEST on every node hold what SOURCE holds here, by one broadcast "
                "over the fabric. What is there already is skipped, and a copy that was cut short "
                "resumes.\v"
                "Examples:\n"
                "  braid cp ~/.cache/huggingface/hub ~/.cache/huggingface/hub\n"
                "  braid cp --image vllm/vllm-openai:latest --hosts b,c,d"};
    command->paths = cli_parse(&syntax, argc, argv);
    if (ARRAY_FIND(command->paths, ""))
        cli_refuse("a name is empty");
    if (command->image && (command->paths.count != 1 || *command->paths.items[0] == '-'))
        cli_refuse("name one image");
    if (!command->image && command->paths.count != 2)
        cli_refuse("give SOURCE, which is here, and DEST, the folder on each node");
}

static bool arrange(struct launch_job *job) {
    struct command *command = job->listener;
    return cp_choose_relays(&command->map, job);
}

int cli_cp(int argc, char **argv) {
    static struct command command;
    struct remote *remote = &command.map.remote;
    struct launch_job *job = &command.job;
    *job = (struct launch_job){.remote = remote,
                               .arrange = arrange,
                               .name = "cp",
                               .own = true,
                               .hear = hear,
                               .listener = &command};
    parse(&command, argc, argv);
    int status = choose_program(&command, job);
    if (status != CLI_OK || (status = remote_choose(remote)) != CLI_OK)
        return status;
    if (!remote_add_local(remote, 1))
        return CLI_FAULT;
    REMOTE_EACH (node, remote)
        node->slots = 1;
    command.first_relay = remote->count;
    TEXTS_ADD(&job->program, cli_format("%u", command.first_relay));
    status = launch_in_foreground(job);
    clear_line(&command);
    if (status != CLI_OK)
        return CLI_FAULT;
    for (uint32_t rank = 0; rank < command.first_relay; rank++)
        if (!command.outcomes[rank])
            return CLI_FAIL(CLI_FAULT, "%s ended without a report", name_of(&command, rank));
    return command.json ? print_json(&command) : print_text(&command);
}
