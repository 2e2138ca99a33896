/* The command line of `braid run`. */
#include "cmd/run/run.h"

#include "service/service.h"

static struct map map;
static struct launch_job job = {.remote = &map.remote};
static enum { BY_HOSTS, BY_CABLES, UNSAID } order = UNSAID;
static uint32_t local_ranks;
static bool detach, is_service, in_foreground;
static struct launch_service service;
static uint32_t stuck_seconds = LAUNCH_STUCK_SECONDS;
static const char *service_option, *floor_option; /* one that was given, or NULL */
static int unit_at; /* the place of --print-unit among the arguments, or 0 */

/* Every user can read a command line, so NAME=VALUE becomes NAME there. */
static void hide_value(const char *setting) {
    char *value = strchr(setting, '=');
    memset(value, 0, strlen(value));
}

static void take_setting(struct cli_value value) {
    const char *text = value.text;
    if (!*text || *text == '=')
        cli_refuse("-e takes NAME or NAME=VALUE");
    if (strchr(text, '=') && launch_setting_is_secret(text)) {
        *ARRAY_ADD(job.settings) = cli_format("%s", text);
        *ARRAY_ADD(job.unlisted) = launch_setting_name(text);
        hide_value(text);
    } else if (strchr(text, '=')) {
        *ARRAY_ADD(job.settings) = text;
    } else if (getenv(text)) {
        *ARRAY_ADD(job.settings) = cli_format("%s=%s", text, getenv(text));
        *ARRAY_ADD(job.unlisted) = text;
    } else {
        cli_say("warning: %s is not set here, so -e passes nothing on", text);
    }
}

static void take_order(struct cli_value value) {
    order = cli_option_choice("order", value.text, TEXTS_OF("hosts", "cables"));
}

static void take_volume(struct cli_value value) {
    TEXTS_ADD(&job.docker_flags, "-v", value.text);
}

static void take_ready(struct cli_value value) {
    const char *path = strchrnul(value.text, '/');
    const char *port = cli_format("%.*s", (int)(path - value.text), value.text);
    if (!*port || port[strspn(port, "0123456789")] || strchr(path, ' ') ||
        strcmp(path, cli_printable(path)) != 0)
        cli_refuse("--ready takes a port and a path, as in 8000/health");
    service.check.port = cli_option_number(value.option, port, 1, UINT16_MAX);
    service.check.path = *path ? path : "/";
}

static void take_print_unit(struct cli_value value) {
    if (unit_at)
        cli_refuse("give --print-unit once");
    unit_at = value.at;
}

static const struct cli_option options[] = {
    {.help = "Ranks:"},
    {"-n --ranks=N", "Start N ranks on this machine, in place of one on each node",
     .number = {&local_ranks, 1, LAUNCH_RANKS_MAX}},
    {"-e --env=NAME[=VALUE]", "Set a variable for the ranks, or pass on its value here",
     .take = take_setting},
    {"--fill",
     "Fill in {rank}, {ranks}, {node}, {nodes}, {master}, {port} and {address}; {{rank}} stays "
     "{rank}",
     .flag = &job.fill},
    {"--worker-arg=ARG", "Add an argument for every rank but 0; may be repeated",
     .repeated = &job.worker_arguments},
    {"--no-labels", "Do not put the rank before each line", .flag = &job.unlabelled},
    {.help = "Nodes:"},
    REMOTE_OPTIONS(&map.remote),
    {"--order=hosts|cables",
     "Number the ranks as the hosts are listed, or to suit the cables (hosts, if you name them)",
     .take = take_order},
    {.help = "Network and library:"},
    {"--network=DEVICE",
     "The first node's device for plain TCP, or none (the best that joins every pair)",
     .text = &job.network},
    {"--master-port=PORT", "The value of MASTER_PORT (a free one)",
     .number = {&job.master_port, 1, UINT16_MAX}},
    {"--nccl[=LIB]", "Run on NVIDIA's library, the program's own or LIB, set up for this cabling",
     .flag = &job.on_nccl, .text = &job.nccl_library},
    {"--any-nccl", "Let a rank use another NCCL than Braid", .flag = &job.any_nccl},
    {.help = "Containers:"},
    {"--docker=IMAGE", "Run each rank in a container, in place of its entry point",
     .text = &job.image},
    {"-v --volume=FROM:TO", "Mount a folder of each node in it", .take = take_volume},
    {"--docker-arg=ARG", "Give `docker run` an argument; may be repeated",
     .repeated = &job.docker_flags},
    {"--force", "Go on though the nodes' images differ", .flag = &job.force},
    {.help = "Long jobs:"},
    {"--detach", "Hand the job to its first node; see `braid status`, `logs` and `stop`",
     .flag = &detach},
    {"--name=NAME", "The job's name (the program's)", .text = &job.name},
    {"--memory-floor=SIZE",
     "End the job when a node has less memory available; 0 for never (1G for a service)",
     .size = {&job.memory_floor, 0, INT64_MAX}, .given = &floor_option},
    {.help = "Services:"},
    {"--service", "Detach, and start every rank again when one exits, fails or hangs",
     .flag = &is_service},
    {"--ready=PORT/PATH", "It is ready once the first node answers this by HTTP (once it runs)",
     .take = take_ready, .given = &service_option},
    {"--stuck=SECONDS", "How long it may then hang; 0 for ever (180)",
     .number = {&stuck_seconds, 0, 86400}, .given = &service_option},
    {"--at-boot", "Start it even after every node has been rebooted", .flag = &service.at_boot,
     .given = &service_option},
    {"--foreground", "Keep it from this process, as a unit of your own must",
     .flag = &in_foreground, .given = &service_option},
    {"--print-unit", "Print such a unit, for this machine's systemd", .take = take_print_unit},
    {0},
};

static void check_options(void) {
    if (!job.program.count)
        cli_refuse("name a program, as in `braid run -- python3 train.py`");
    if (local_ranks && map.remote.count)
        cli_refuse("-n starts ranks here; for several on each node, write --hosts a:2,b:2");
    if (!job.image && (job.docker_flags.count || job.force))
        cli_refuse("-v, --docker-arg and --force need --docker");
    if (job.on_nccl && order != UNSAID)
        cli_refuse("--nccl sets the order that NCCL needs, so it takes no --order");
    if (service_option && !is_service && !unit_at)
        cli_refuse("%s needs --service", service_option);
    if ((detach || service.at_boot) && (unit_at || in_foreground))
        cli_refuse("a unit needs no %s", detach ? "--detach" : "--at-boot");
    if (job.image && (!*job.image || *job.image == '-'))
        cli_refuse("'%s' is no image's name", job.image);
    if (job.name && !service_name_is_valid(job.name))
        cli_refuse("a job's name has up to 63 letters, digits, '_', '.' and '-', and begins with "
                   "neither of the last two");
}

static const char *name_of(const char *program) {
    const char *name = strrchr(program, '/') ? strrchr(program, '/') + 1 : program;
    return service_name_is_valid(name) ? name : "job";
}

static bool follow_cables(struct launch_job *arranged) {
    return run_order_nodes(&map, arranged);
}

static int print_unit(int argc, char **argv) {
    struct texts arguments = {0};
    TEXTS_ADD(&arguments, "run", "--service", "--foreground");
    for (int i = 1; i < argc; i++)
        if (i != unit_at)
            *ARRAY_ADD(arguments) = argv[i];
    return service_print_unit(&job, arguments);
}

static int run_detached(bool named) {
    remote_defer_signals(job.remote, SA_RESTART);
    int status = remote_connect(job.remote) ? service_start(&job, named) : CLI_FAULT;
    if (status == CLI_OK && service.check.port) {
        cli_say("waiting until %s is ready; `braid logs -f %s` shows its output", job.name,
                job.name);
        status = service_await(&job, false);
        if (job.remote->interruption)
            cli_say("%s goes on starting; `braid stop %s` ends it", job.name, job.name);
    }
    remote_close(job.remote);
    if (job.remote->interruption)
        cli_end_by_signal(job.remote->interruption);
    if (status != CLI_OK)
        return status;
    printf("%s\n", job.name);
    cli_say("started; `braid logs -f %s` shows its output, and `braid stop %s` ends it", job.name,
            job.name);
    return cli_flush(stdout, "name");
}

int cli_run(int argc, char **argv) {
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "-- PROGRAM [ARGUMENT...]",
        .command_at = 1,
        .help = "Start a rank of a program on each node, with Braid in NCCL's place.\v"
                "The whole job ends when a rank fails, and the exit status is that rank's.\n\n"
                "Examples:\n"
                "  braid run --hosts a,b,c -- python3 train.py\n"
                "  braid run --detach --docker IMAGE -v /models:/models -- python3 batch.py\n"
                "  braid run --service --name llm --ready 8000/health -- python3 serve.py"};
    job.program = cli_parse(&syntax, argc, argv);
    check_options();
    bool named = job.name;
    job.name = named ? job.name : name_of(job.program.items[0]);
    int status =
        local_ranks ? !remote_add_local(job.remote, local_ranks) : remote_choose(job.remote);
    if (status != CLI_OK)
        return status;
    if (order == BY_CABLES || (order == UNSAID && map.remote.remembered && !job.on_nccl))
        job.arrange = follow_cables;
    service.stuck_seconds = stuck_seconds;
    job.service = is_service ? &service : NULL;
    if (is_service && !floor_option)
        job.memory_floor = LAUNCH_MEMORY_FLOOR;
    if (unit_at)
        return print_unit(argc, argv);
    if (in_foreground)
        return service_keep_in_foreground(&job);
    return detach || is_service ? run_detached(named) : launch_in_foreground(&job);
}
