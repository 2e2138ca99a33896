/* The command line of `braid run`. */
#include "cmd/run/private.h"

enum {
    FILL = 256,
    WORKER_ARG,
    NO_LABELS,
    NETWORK,
    MASTER_PORT,
    NCCL,
    ANY_NCCL,
    DOCKER,
    DOCKER_ARG,
    FORCE,
    DETACH,
    NAME,
    PRINT_UNIT
};

static const struct argp_option flags[] = {
    {.doc = "Ranks:"},
    {"ranks", 'n', "N", 0, "Start N ranks on this machine, in place of one on each node", 0},
    {"env", 'e', "NAME[=VALUE]", 0, "Set a variable for the ranks, or pass on its value here", 0},
    {"fill", FILL, 0, 0, "Fill in {rank}, {ranks}, {node}, {nodes}, {master}, {port} and {address}",
     0},
    {"worker-arg", WORKER_ARG, "ARG", 0, "Add an argument for every rank but 0; may be repeated",
     0},
    {"no-labels", NO_LABELS, 0, 0, "Do not put the rank before each line", 0},
    {.doc = "Network and library:"},
    {"network", NETWORK, "DEVICE", 0,
     "The first node's device for plain TCP, or none (the best that joins every pair)", 0},
    {"master-port", MASTER_PORT, "PORT", 0, "The value of MASTER_PORT (a free one)", 0},
    {"nccl", NCCL, "LIB", OPTION_ARG_OPTIONAL,
     "Run on NVIDIA's library, the program's own or LIB, set up for this cabling", 0},
    {"any-nccl", ANY_NCCL, 0, 0, "Let a rank use another NCCL than Braid", 0},
    {.doc = "Containers:"},
    {"docker", DOCKER, "IMAGE", 0, "Run each rank in a container, in place of its entry point", 0},
    {"volume", 'v', "FROM:TO", 0, "Mount a folder of each node in it", 0},
    {"docker-arg", DOCKER_ARG, "ARG", 0, "Give `docker run` an argument; may be repeated", 0},
    {"force", FORCE, 0, 0, "Go on though the nodes' images differ", 0},
    {.doc = "Long jobs:"},
    {"detach", DETACH, 0, 0, "Go on in the background; see `braid logs` and `braid stop`", 0},
    {"name", NAME, "NAME", 0, "The job's name (the program's)", 0},
    {"print-unit", PRINT_UNIT, 0, 0, "Print a systemd unit that keeps this job running", 0},
    {0},
};

struct options {
    struct run_job job;
    uint32_t local_ranks;
    bool detach;
    int unit_at; /* the place of --print-unit among the arguments, or 0 */
};

static void add_setting(const struct argp_state *state, struct run_job *job, const char *text) {
    if (!*text || *text == '=')
        argp_error(state, "-e takes NAME or NAME=VALUE");
    if (strchr(text, '=')) {
        run_words_add(&job->settings, text);
    } else if (getenv(text)) {
        run_words_add(&job->settings, cli_format("%s=%s", text, getenv(text)));
        run_words_add(&job->unlisted, text);
    } else {
        cli_say("warning: %s is not set here, so -e passes nothing on", text);
    }
}

static void settle(const struct argp_state *state, const struct options *options) {
    const struct run_job *job = &options->job;
    if (!job->program.count)
        argp_error(state, "name a program, as in `braid run -- python3 train.py`");
    if (options->local_ranks && job->remote->count)
        argp_error(state, "-n starts ranks here; for several on each node, write --hosts a:2,b:2");
    if (!job->image && (job->docker_flags.count || job->force))
        argp_error(state, "-v, --docker-arg and --force need --docker");
    if (options->detach && options->unit_at)
        argp_error(state, "a unit needs no --detach");
    if (job->image && (!*job->image || *job->image == '-'))
        argp_error(state, "'%s' is no image's name", job->image);
    if (job->name && !run_name_is_valid(job->name))
        argp_error(state, "a job's name has up to 63 letters, digits, '_', '.' and '-', and begins "
                          "with neither of the last two");
}

static error_t on_job_option(int key, const char *text, const struct argp_state *state,
                             struct run_job *job) {
    switch (key) {
    case 'e':
        add_setting(state, job, text);
        return 0;
    case FILL:
        job->fill = true;
        return 0;
    case WORKER_ARG:
        run_words_add(&job->worker_arguments, text);
        return 0;
    case NO_LABELS:
        job->unlabelled = true;
        return 0;
    case NETWORK:
        job->network = text;
        return 0;
    case MASTER_PORT:
        job->master_port = (uint16_t)cli_option_number(state, "--master-port", text, 1, UINT16_MAX);
        return 0;
    case NCCL:
        job->on_nccl = true;
        job->nccl_library = text && *text ? text : NULL;
        return 0;
    case ANY_NCCL:
        job->any_nccl = true;
        return 0;
    case DOCKER:
        job->image = text;
        return 0;
    case 'v':
        RUN_WORDS_ADD(&job->docker_flags, "-v", text);
        return 0;
    case DOCKER_ARG:
        run_words_add(&job->docker_flags, text);
        return 0;
    case FORCE:
        job->force = true;
        return 0;
    case NAME:
        job->name = text;
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct options *options = state->input;
    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[0] = options->job.remote;
        return 0;
    case 'n':
        options->local_ranks = cli_option_number(state, "-n", text, 1, RUN_RANKS_MAX);
        return 0;
    case DETACH:
        options->detach = true;
        return 0;
    case PRINT_UNIT:
        if (options->unit_at)
            argp_error(state, "give --print-unit once");
        options->unit_at = state->next - 1;
        return 0;
    case ARGP_KEY_ARG:
        run_words_add_all(&options->job.program, (const char **)state->argv + state->next - 1);
        state->next = state->argc;
        return 0;
    case ARGP_KEY_END:
        settle(state, options);
        return 0;
    default:
        return on_job_option(key, text, state, &options->job);
    }
}

static const char *name_of(const char *program) {
    const char *name = strrchr(program, '/') ? strrchr(program, '/') + 1 : program;
    return run_name_is_valid(name) ? name : "job";
}

int cli_run(int argc, char **argv) {
    static const struct argp_child children[] = {{&remote_argp, 0, "Nodes:", 1}, {0}};
    static const struct argp parser = {
        .options = flags,
        .parser = on_option,
        .children = children,
        .args_doc = "-- PROGRAM [ARGUMENT...]",
        .doc = "Start a rank of a program on each node, with Braid in NCCL's place.\v"
               "The whole job ends when a rank fails, and the exit status is that rank's.\n\n"
               "Examples:\n"
               "  braid run --hosts a,b,c -- python3 train.py\n"
               "  braid run --detach --docker IMAGE -v /models:/models -- python3 serve.py"};
    static struct remote remote;
    static struct options options = {.job.remote = &remote};
    struct run_job *job = &options.job;
    if (cli_parse_arguments(&parser, argc, argv, ARGP_IN_ORDER, &options) != 0)
        return CLI_USAGE;
    bool named = job->name;
    job->name = named ? job->name : name_of(job->program.items[0]);
    int status = options.local_ranks ? !remote_add_local(&remote, options.local_ranks)
                                     : remote_choose(&remote);
    if (status != CLI_OK)
        return status;
    if (!options.unit_at)
        return options.detach ? run_detached(job, named) : run_connect_and_launch(job);
    struct run_words arguments = {0};
    for (int i = 1; i < argc; i++)
        if (i != options.unit_at)
            run_words_add(&arguments, argv[i]);
    return run_unit_print(job, &arguments);
}
