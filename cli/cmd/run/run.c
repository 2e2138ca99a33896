/* The command line of `braid run`. */
#include "cmd/run/run.h"

static struct map map;
static struct launch_job job = {.remote = &map.remote};
static enum { BY_HOSTS, BY_CABLES, UNSAID } order = UNSAID;
static uint32_t local_ranks;
static bool detach;
static int unit_at; /* the place of --print-unit among the arguments, or 0 */

static void take_setting(struct cli_value value) {
    const char *text = value.text;
    if (!*text || *text == '=')
        cli_refuse("-e takes NAME or NAME=VALUE");
    if (strchr(text, '=')) {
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
    {"--fill", "Fill in {rank}, {ranks}, {node}, {nodes}, {master}, {port} and {address}",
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
    {"--detach", "Go on in the background; see `braid logs` and `braid stop`", .flag = &detach},
    {"--name=NAME", "The job's name (the program's)", .text = &job.name},
    {"--print-unit", "Print a systemd unit that keeps this job running", .take = take_print_unit},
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
    if (detach && unit_at)
        cli_refuse("a unit needs no --detach");
    if (job.image && (!*job.image || *job.image == '-'))
        cli_refuse("'%s' is no image's name", job.image);
    if (job.name && !run_name_is_valid(job.name))
        cli_refuse("a job's name has up to 63 letters, digits, '_', '.' and '-', and begins with "
                   "neither of the last two");
}

static const char *name_of(const char *program) {
    const char *name = strrchr(program, '/') ? strrchr(program, '/') + 1 : program;
    return run_name_is_valid(name) ? name : "job";
}

static bool follow_cables(struct launch_job *arranged) {
    return run_order_nodes(&map, arranged);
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
                "  braid run --detach --docker IMAGE -v /models:/models -- python3 serve.py"};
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
    if (!unit_at)
        return detach ? run_detached(&job, named) : launch_in_foreground(&job);
    struct texts arguments = {0};
    for (int i = 1; i < argc; i++)
        if (i != unit_at)
            *ARRAY_ADD(arguments) = argv[i];
    return run_unit_print(&job, arguments);
}
