/* The command line of `braid cp`. */
#include "cmd/cp/cp.h"

#include <unistd.h>

struct command {
    struct cp_request request;
    struct map map;
    struct launch_job job;
    struct cp_report report;
};

/* A node may lack this folder, and its rank would then start in another. */
static const char *from_root(const char *path) {
    char folder[PATH_MAX];
    if (*path == '/')
        return path;
    if (!getcwd(folder, sizeof folder))
        exit(CLI_FAIL(CLI_FAULT, "cannot find the working folder: %m"));
    return cp_path_join(folder, path);
}

/* As for scp, a colon before any slash ends a host. Returns that colon, or NULL. */
static const char *end_of_host(const char *path) {
    const char *bracket = strstr(path, "]:");
    const char *colon = bracket ? bracket + 1 : strchr(path, ':');
    return colon && colon > path && colon < path + strcspn(path, "/") ? colon : NULL;
}

/* scp puts a folder inside one that exists, and this command fills DEST. So it does not guess. */
static _Noreturn void refuse_host(const struct cp_request *request, const char *colon) {
    char real[PATH_MAX];
    const char *typed = request->destination;
    const char *path =
        colon[1] == '/' || colon[1] == '~' ? colon + 1 : cp_path_join("~", colon + 1);
    if ((cli_ends_with(path, "/") || strcmp(path, "~") == 0) && realpath(request->source, real))
        path = cp_path_join(path, cp_path_name(real));
    cli_refuse("nodes are named by --hosts, and not in DEST: type `braid cp %s %s --hosts %s`, or "
               "./%s for a name with a colon",
               cli_quote(request->source), cli_quote(path),
               cli_quote(cli_format("%.*s", (int)(colon - typed), typed)), typed);
}

static int check_paths(struct cp_request *request) {
    struct stat status;
    const char *colon = end_of_host(request->destination);
    if (colon)
        refuse_host(request, colon);
    if (*request->destination == '~' && !cp_path_is_at_home(request->destination))
        cli_refuse("only ~/ stands for a node's home; give %s in full", request->destination);
    if (stat(request->source, &status) != 0) {
        if (errno == ENOENT && end_of_host(request->source))
            cli_refuse("%s is not on this machine; run `braid cp` on the node that has it",
                       request->source);
        return CLI_FAIL(CLI_FAULT, "cannot read %s: %m", request->source);
    }
    if (!S_ISDIR(status.st_mode) && !S_ISREG(status.st_mode))
        return CLI_FAIL(CLI_USAGE, "%s is neither a folder nor a file", request->source);
    request->source = from_root(request->source);
    if (!cp_path_is_at_home(request->destination))
        request->destination = from_root(request->destination);
    return CLI_OK;
}

static void parse(struct command *command, int argc, char **argv) {
    struct cp_request *request = &command->request;
    const struct cli_option options[] = {
        {.help = "Copying:"},
        CP_OPTIONS(request),
        {"--json", "Print the report in JSON", .flag = &command->report.json},
        /* What users of cp and scp type, and this command does unasked. */
        {.form = "-r --recursive"},
        {.form = "-R --recurse"},
        {.form = "-a --archive"},
        {.form = "-p --preserve"},
        {.help = "Nodes:"},
        REMOTE_OPTIONS(&command->map.remote),
        {0}};
    const struct cli_syntax syntax = {
        .options = options,
        .operands = "SOURCE DEST\n--image IMAGE",
        .help = "Make DEST on every node hold what the folder or file SOURCE holds here, by one "
                "broadcast over the fabric. What is there already is skipped, and a copy that was "
                "cut short resumes. Older files are replaced, and listed. Newer ones, and those "
                "from another source, are left and listed, with status 1.\v"
                "Examples:\n"
                "  braid cp ~/.cache/huggingface/hub ~/.cache/huggingface/hub\n"
                "  braid cp llama '~/models/llama' --exclude '*.bin' --dry-run\n"
                "  braid cp --image vllm/vllm-openai:latest --hosts b,c,d"};
    struct texts paths = cli_parse(&syntax, argc, argv);
    if (ARRAY_FIND(paths, "") || ARRAY_FIND(request->excluded, "") ||
        ARRAY_FIND(request->included, ""))
        cli_refuse("a name is empty");
    if (request->image && (paths.count != 1 || *paths.items[0] == '-'))
        cli_refuse("name one image");
    if (request->image && (request->excluded.count || request->included.count))
        cli_refuse("an image is sent whole, so --exclude and --include do not go with --image");
    if (!request->image && paths.count > 2)
        cli_refuse("give one SOURCE, not %u: name their folder, and choose with --include. Put a "
                   "pattern in quotes",
                   paths.count - 1);
    if (!request->image && paths.count != 2)
        cli_refuse("give SOURCE, which is here, and DEST, its path on each node");
    request->source = paths.items[0];
    request->destination = paths.items[paths.count - 1];
}

static void choose_program(const struct command *command, struct texts *words) {
    const struct cp_request *request = &command->request;
    TEXTS_ADD(words, "braid", "cp-rank");
    if (request->image)
        TEXTS_ADD(words, "--image");
    if (request->checksum)
        TEXTS_ADD(words, "--checksum");
    if (request->force)
        TEXTS_ADD(words, "--force");
    if (request->dry_run)
        TEXTS_ADD(words, "--dry-run");
    ARRAY_EACH (pattern, request->excluded)
        TEXTS_ADD(words, "--exclude", *pattern);
    ARRAY_EACH (pattern, request->included)
        TEXTS_ADD(words, "--include", *pattern);
    TEXTS_ADD(words, cli_format("%u", command->report.first_relay), request->source,
              request->destination);
}

static bool arrange(struct launch_job *job) {
    struct command *command = job->listener;
    return cp_choose_relays(&command->map, job);
}

static int hear(void *listener, uint32_t rank, bool is_error, const char *line, size_t size) {
    struct command *command = listener;
    return cp_report_hear(&command->report, rank, is_error, line, size);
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
    command.report.request = &command.request;
    command.report.job = job;
    parse(&command, argc, argv);
    int status = command.request.image ? CLI_OK : check_paths(&command.request);
    if (status != CLI_OK || (status = remote_choose(remote)) != CLI_OK)
        return status;
    if (!remote_add_local(remote, 1))
        return CLI_FAULT;
    REMOTE_EACH (node, remote)
        node->slots = 1;
    command.report.first_relay = remote->count;
    choose_program(&command, &job->program);
    status = launch_run(job);
    status = cp_report_print(&command.report, status == CLI_OK);
    if (remote->interruption)
        cli_end_by_signal(remote->interruption);
    return status;
}
