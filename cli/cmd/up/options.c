/* What `up` and `down` share: their flags, their start and end, and the checks before a change. */
#include "cmd/up/up.h"

#include <string.h>

static void take_without(struct cli_value value) {
    struct up *up = value.context;
    if (!up->without)
        up->without = cli_new(1, sizeof *up->without);
    ARRAY_EACH (word, texts_split(value.text)) {
        struct texts cures = UP_CURES;
        const char *name = cli_trim(cli_format("%s", *word));
        if (ARRAY_FIND(cures, name) || strcmp(name, "control") == 0)
            (void)ARRAY_PUT(*up->without, name);
        else if (strcmp(name, "none") != 0)
            cli_refuse("--without takes control, %s or none, and not '%s'", texts_join(cures, ", "),
                       cli_printable(name));
    }
}

static void parse(struct up *up, bool down, int argc, char **argv) {
    const struct cli_option up_options[] = {
        {"-y --yes", "Do not ask", .flag = &up->yes},
        {"--dry-run", "Show the change, and stop", .flag = &up->dry},
        {"--force", "Go on while a job runs, though the users differ, or past an edited file",
         .flag = &up->force},
        {"--json", "Print the change as JSON; the text goes to stderr", .flag = &up->json},
        {"--no-persist", "Set the running kernel only", .flag = &up->no_persist},
        {"--routes", "Give each node an address that all reach over the fabric",
         .given = &up->routes},
        {"--no-routes", "Take those away again", .given = &up->routes},
        {"--without=A,B,...", "Leave out control, linger, memlock, docker or path; or none",
         .take = take_without, .context = up},
        {"--docker-group", "Join the group docker, which is as good as root, under --yes too",
         .flag = &up->docker_group},
        {"--mtu=N", "The MTU (9000)", .number = {&up->mtu, 1280, 9978}},
        {"--listen=SECONDS", "Learn each node's leaf switch; most give their name in 30 s",
         .number = {&up->listen_seconds, 1, 600}},
        {"--discover", "Add the nodes that the cables lead to", .flag = &up->map.remote.discover},
        REMOTE_OPTIONS(&up->map.remote),
        {0}};
    const struct cli_option down_options[] = {
        {"-y --yes", "Do not ask", .flag = &up->yes},
        {"--dry-run", "Show the change, and stop", .flag = &up->dry},
        {"--force", "Go on while a job runs, and overwrite files edited since", .flag = &up->force},
        {"--json", "Print the change as JSON; the text goes to stderr", .flag = &up->json},
        {"--skip-missing", "Leave out the nodes that cannot be reached", .flag = &up->skip_missing},
        REMOTE_OPTIONS(&up->map.remote),
        {0}};
    const struct cli_syntax up_syntax = {
        .options = up_options,
        .help = "Give the fabric's ports addresses that fit the cabling, prove them, and make the "
                "keys. It also offers a control address for each node, lingering, unlimited "
                "memlock, the group docker, and braid on the PATH. If anything fails, every node "
                "returns to how it was.\v"
                "Example:\n  braid up --hosts spark1,spark2,spark3"};
    const struct cli_syntax down_syntax = {
        .options = down_options,
        .help = "Put back what `braid up` found: addresses, routes, files and keys. With --hosts, "
                "the rest of the cluster stay one, and get a new key.\v"
                "Examples:\n  braid down --dry-run\n  braid down --hosts spark4"};
    cli_parse(down ? &down_syntax : &up_syntax, argc, argv);
    if (up->docker_group && (up->no_persist || (up->without && ARRAY_FIND(*up->without, "docker"))))
        cli_refuse("--docker-group goes with neither --without docker nor --no-persist");
}

int up_main(bool down, int argc, char **argv, int (*run)(struct up *up)) {
    static struct up up;
    parse(&up, down, argc, argv);
    up.map.remote.enrolling = !down;
    up.out = up.json ? stderr : stdout;
    int status = run(&up);
    remote_close(&up.map.remote);
    if (status != CLI_OK && up.map.remote.interruption)
        cli_end_by_signal(up.map.remote.interruption);
    return status == CLI_OK && up.json ? cli_json_print(stdout, up_describe(&up, !up.dry)) : status;
}

int up_confirm(const struct up *up) {
    char answer[16];
    const char *nothing = up->recovered ? "nothing more" : "nothing";
    if (up->yes)
        return CLI_OK;
    (void)fflush(stdout);
    fputs("Make these changes? [y/N] ", stderr);
    if (!fgets(answer, sizeof answer, stdin)) {
        fputc('\n', stderr);
        return CLI_FAIL(CLI_USAGE, "%s was changed, as there was no answer; give --yes", nothing);
    }
    answer[strcspn(answer, " \r\n")] = '\0';
    return !strcasecmp(answer, "y") || !strcasecmp(answer, "yes")
               ? CLI_OK
               : CLI_FAIL(CLI_FAULT, "%s was changed", nothing);
}

bool up_check_idle(struct up *up) {
    const char *job = map_find_job(&up->map);
    return !job || up->force || up->dry ||
           CLI_FAIL(false, "a job is running, %s; stop it, or give --force", job);
}
