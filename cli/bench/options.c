/* The command line. Flags that nccl-tests has keep their letters and long names, but for -n. */
#include "bench/bench.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define BYTES_MAX ((uint64_t)1 << 40)
#define USUAL_LEAST ((uint64_t)1 << 10)
#define USUAL_MOST ((uint64_t)16 << 20)
#define UNSET UINT64_MAX

enum {
    ITERS = 256,
    ROUNDS,
    JSON,
    LIB,
    AGAINST,
    SEPARATE_HOSTS,
    ID_FILE,
    SIZES,
    PAUSE,
    BATCH_BYTES,
    OUT_OF_PLACE,
    HOST_TIME,
    WITH,
    DATA,
    JSON_LINES
};

static struct remote remote;

static const struct argp_option flags[] = {
    {.doc = "Ranks:"},
    {"ranks", 'n', "N", 0, "Start N ranks on this host (2)", 0},
    {"separate-hosts", SEPARATE_HOSTS, 0, 0,
     "Give each rank its own NCCL_HOSTID, so that they use the network and share no memory", 0},
    {"id-file", ID_FILE, "FILE", 0,
     "Be rank $RANK of $WORLD_SIZE, and meet the others through a file that all can reach", 0},
    {.doc = "Calls:"},
    {"minbytes", 'b', "SIZE", 0, "The first size (1K)", 0},
    {"maxbytes", 'e', "SIZE", 0, "The last size (16M)", 0},
    {"stepfactor", 'f', "N", 0, "Multiply the size by N (2)", 0},
    {"stepbytes", 'i', "SIZE", 0, "Or add SIZE to it", 0},
    {"sizes", SIZES, "LIST", 0, "Or just these sizes, such as 1K,64K,1M", 0},
    {"out-of-place", OUT_OF_PLACE, 0, 0, "Leave out the calls in place", 0},
    {"datatype", 'd', "TYPE", 0,
     "int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2 or "
     "all (float)",
     0},
    {"op", 'o', "OPERATOR", 0, "sum, prod, max, min, avg, mulsum or all (sum)", 0},
    {"root", 'r', "RANK", 0, "The root, or all (0)", 0},
    {"data", DATA, "DATA", 0,
     "pattern, gaussian, random (bytes) or a FILE of raw elements; also show the bytes on the wire "
     "(pattern)",
     0},
    {.doc = "Timing and checking:"},
    {"iters", ITERS, "N", 0, "Timed iterations (20)", 0},
    {"warmup_iters", 'w', "N", 0, "Iterations before those (5)", 0},
    {"agg_iters", 'm', "N", 0, "Calls in each iteration, as one group (1)", 0},
    {"cudagraph", 'G', "N", 0, "Capture the iterations in a CUDA graph, and replay it N times", 0},
    {"batch-bytes", BATCH_BYTES, "SIZE", 0,
     "Time fewer iterations, but two at least, where they would add up to more", 0},
    {"pause", PAUSE, "MS", 0, "Time each iteration alone, after this much quiet", 0},
    {"host-time", HOST_TIME, 0, 0, "Also show the time to issue a call, without the wait", 0},
    {"rounds", ROUNDS, "N", 0, "Time N times and take the median (1, or 5 with --against)", 0},
    {"average", 'a', "0..3", 0, "The time of rank 0, the mean, the least or the most (1)", 0},
    {"check", 'c', "N", 0, "Checks on changing data; 0 checks nothing (1)", 0},
    {"timeout", 'T', "SECONDS", 0, "Give up when a batch of calls takes this long", 0},
    {.doc = "Libraries and output:"},
    {"lib", LIB, "LIB", 0, "The library to time (Braid's libnccl.so.2)", 0},
    {"against", AGAINST, "LIB", 0,
     "Time this one too, by turns, and print the ratios; up to 3 times. 'braid' is Braid's own", 0},
    {"with", WITH, "NAME=VALUE", 0, "A setting for the last --against, or before any, for --lib",
     0},
    {"json", JSON, 0, 0, "Print JSON in place of the table", 0},
    {"json-lines", JSON_LINES, 0, 0,
     "Print a line of JSON for the run, and one for each row as it comes", 0},
    {0},
};

static const char *type_name(int type) {
    return element_types[type].name;
}

static const char *reduction_name(int reduction) {
    return reduction_names[reduction];
}

static const char *operation_name(int operation) {
    return operations[operation].name;
}

static int choose(const struct argp_state *state, const char *what, const char *text,
                  const char *(*name_of)(int), int count) {
    char names[BASE_TEXT_MAX] = "";
    for (int i = 0; i < count; i++) {
        if (strcmp(text, name_of(i)) == 0)
            return i;
        base_append(names, sizeof names, "%s%s", i ? ", " : "", name_of(i));
    }
    argp_error(state, "no %s is called '%s'; choose from %s", what, text, names);
    return 0;
}

static void choose_operations(const struct argp_state *state, char *list) {
    struct bench_options *options = state->input;
    if (options->operation_count)
        argp_error(state, "give one operation or a list with commas, not also '%s'", list);
    if (strcmp(list, "all") == 0) {
        for (; options->operation_count < OPERATION_COUNT; options->operation_count++)
            options->operations[options->operation_count] = &operations[options->operation_count];
        return;
    }
    for (const char *name; (name = strsep(&list, ","));) {
        const struct operation *operation =
            &operations[choose(state, "operation", name, operation_name, OPERATION_COUNT)];
        for (uint32_t i = 0; i < options->operation_count; i++)
            if (options->operations[i] == operation)
                argp_error(state, "%s is listed twice", name);
        options->operations[options->operation_count++] = operation;
    }
}

static void choose_sizes(const struct argp_state *state, char *list) {
    struct bench_options *options = state->input;
    for (const char *size; (size = strsep(&list, ","));) {
        if (options->size_count == BENCH_SIZES_MAX)
            argp_error(state, "--sizes takes at most %d sizes", BENCH_SIZES_MAX);
        options->sizes[options->size_count++] =
            cli_option_size(state, "--sizes", size, 0, BYTES_MAX);
    }
}

static void add_setting(const struct argp_state *state, struct library_choice *library,
                        const char *text) {
    size_t length = strcspn(text, "=");
    if (!length || !text[length] || length >= BASE_TEXT_MAX)
        argp_error(state, "--with is '%s', and should be NAME=VALUE", text);
    if (library->setting_count == LIBRARY_SETTINGS_MAX)
        argp_error(state, "a library takes at most %d of --with", LIBRARY_SETTINGS_MAX);
    library->settings[library->setting_count++] = text;
}

static uint32_t from_launcher(const struct argp_state *state, const char *name, uint32_t least,
                              uint32_t most, uint32_t usual) {
    const char *text = getenv(name);
    return text && *text ? cli_option_number(state, name, text, least, most) : usual;
}

static void settle_ranks(const struct argp_state *state, struct bench_options *options) {
    static char lab_file[PATH_MAX];
    const char *lab = getenv("BRAID_LAB_SCRATCH");
    bool launched = getenv("RANK") && getenv("WORLD_SIZE");
    struct meet_id id;
    if (remote.count && (options->ranks || options->id_file))
        argp_error(state, "the hosts give the ranks, so they cannot go with -n or --id-file");
    REMOTE_EACH (node, &remote)
        options->ranks += node->slots;
    if (options->ranks > BENCH_RANKS_MAX)
        argp_error(state, "that makes %u ranks, and there may be %d", options->ranks,
                   BENCH_RANKS_MAX);
    if (options->id_file && options->ranks)
        argp_error(state, "-n starts every rank here, so it cannot go with --id-file");
    if (options->id_file && !launched)
        argp_error(state, "--id-file needs RANK and WORLD_SIZE in the environment");
    if (options->ranks || !launched) {
        options->ranks = options->ranks ? options->ranks : 2;
        options->own_ranks = options->locals = options->memory_sharers = options->ranks;
        return;
    }
    if (!options->id_file && lab && !run_id_take(&id)) {
        base_format(lab_file, sizeof lab_file, "%s/bench.id", lab);
        options->id_file = lab_file;
    }
    options->own_ranks = 1;
    options->ranks = from_launcher(state, "WORLD_SIZE", 1, BENCH_RANKS_MAX, 1);
    options->first_rank = from_launcher(state, "RANK", 0, options->ranks - 1, 0);
    options->locals = from_launcher(state, "LOCAL_WORLD_SIZE", 1, options->ranks, 1);
    options->first_local = from_launcher(state, "LOCAL_RANK", 0, options->ranks - 1, 0);
    options->memory_sharers = lab ? options->ranks : options->locals;
    options->meets = !options->id_file && options->ranks > 1;
    if (options->meets && !run_id_take(&id) && !(options->place = bench_launchers_place(options)))
        argp_error(state,
                   "this is one rank of %u: set MASTER_ADDR to rank 0's host or give --id-file "
                   "to join the others, or give -n to start ranks here",
                   options->ranks);
}

static void settle_sizes(const struct argp_state *state, struct bench_options *options) {
    bool ranged = options->least_bytes != UNSET || options->most_bytes != UNSET ||
                  options->step_bytes || options->step_factor;
    if (options->size_count && ranged)
        argp_error(state, "give a list (--sizes) or a range (-b, -e, -f, -i), not both");
    for (uint32_t i = 0; i < options->size_count; i++)
        options->most_bytes = MAX(i ? options->most_bytes : 0, options->sizes[i]);
    if (options->least_bytes == UNSET)
        options->least_bytes = MIN(USUAL_LEAST, options->most_bytes);
    if (options->most_bytes == UNSET)
        options->most_bytes = MAX(USUAL_MOST, options->least_bytes);
    if (options->least_bytes > options->most_bytes)
        argp_error(state, "the first size (-b) is above the last (-e)");
    if (options->step_bytes && options->step_factor)
        argp_error(state, "give a factor (-f) or a step (-i), not both");
    if (!options->step_factor)
        options->step_factor = 2;
}

static void settle_data(const struct argp_state *state, const struct bench_options *options) {
    if (bench_data_is_pattern(options))
        return;
    if (options->type == BENCH_ALL || !element_types[options->type].bias ||
        element_types[options->type].size == 1)
        argp_error(state, "with this --data, the type (-d) is half, bfloat16, float or double");
    if (options->reduction != REDUCTION_SUM)
        argp_error(state, "with this --data, the operator (-o) is sum");
}

static void settle(const struct argp_state *state, struct bench_options *options) {
    settle_sizes(state, options);
    settle_data(state, options);
    if (!options->rounds)
        options->rounds = options->library_count > 1 && !options->pause_ms ? 5 : 1;
    if (!options->is_later)
        settle_ranks(state, options);
    if (options->root >= (int)options->ranks)
        argp_error(state, "the root (-r) is %d, and the ranks are 0 to %u", options->root,
                   options->ranks - 1);
}

static error_t on_call_option(int key, const char *text, const struct argp_state *state) {
    struct bench_options *options = state->input;
    if (!text)
        return ARGP_ERR_UNKNOWN;
    bool all = strcmp(text, "all") == 0;
    switch (key) {
    case 'b':
        options->least_bytes = cli_option_size(state, "-b", text, 0, BYTES_MAX);
        return 0;
    case 'e':
        options->most_bytes = cli_option_size(state, "-e", text, 0, BYTES_MAX);
        return 0;
    case 'i':
        options->step_bytes = cli_option_size(state, "-i", text, 1, BYTES_MAX);
        return 0;
    case 'f':
        options->step_factor = cli_option_number(state, "-f", text, 2, 1 << 20);
        return 0;
    case 'd':
        options->type = all ? BENCH_ALL : choose(state, "type", text, type_name, ncclNumTypes);
        return 0;
    case 'o':
        options->reduction =
            all ? BENCH_ALL : choose(state, "operator", text, reduction_name, REDUCTION_COUNT);
        return 0;
    case DATA:
        options->data = text;
        return 0;
    case 'r':
        options->root =
            all ? BENCH_ALL : (int)cli_option_number(state, "-r", text, 0, BENCH_RANKS_MAX - 1);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static error_t on_timing_option(int key, const char *text, const struct argp_state *state) {
    struct bench_options *options = state->input;
    switch (key) {
    case ITERS:
        options->iterations = cli_option_number(state, "--iters", text, 1, 1000000);
        return 0;
    case 'w':
        options->warmups = cli_option_number(state, "-w", text, 0, 1000000);
        return 0;
    case 'm':
        options->grouped = cli_option_number(state, "-m", text, 1, 1024);
        return 0;
    case 'G':
        options->replays = cli_option_number(state, "-G", text, 0, 1000000);
        return 0;
    case ROUNDS:
        options->rounds = cli_option_number(state, "--rounds", text, 1, 1000);
        return 0;
    case BATCH_BYTES:
        options->batch_bytes = cli_option_size(state, "--batch-bytes", text, 1, BYTES_MAX);
        return 0;
    case PAUSE:
        options->pause_ms = cli_option_number(state, "--pause", text, 1, 3600000);
        return 0;
    case HOST_TIME:
        options->host_time = true;
        return 0;
    case OUT_OF_PLACE:
        options->out_of_place_only = true;
        return 0;
    case 'a':
        options->average = cli_option_number(state, "-a", text, 0, BENCH_SLOWEST);
        return 0;
    case 'c':
        options->checks = cli_option_number(state, "-c", text, 0, 1000000);
        return 0;
    default:
        return on_call_option(key, text, state);
    }
}

/* The options that hold for every step. */
static error_t on_run_option(int key, const char *text, const struct argp_state *state) {
    struct bench_options *options = state->input;
    switch (key) {
    case 'n':
        options->ranks = cli_option_number(state, "-n", text, 1, BENCH_RANKS_MAX);
        return 0;
    case SEPARATE_HOSTS:
        options->separate_hosts = true;
        return 0;
    case ID_FILE:
        options->id_file = text;
        return 0;
    case 'T':
        options->timeout = cli_option_number(state, "-T", text, 0, 1000000);
        return 0;
    case LIB:
    case AGAINST:
        if (!*text)
            argp_error(state, "the library's name is empty");
        if (key == AGAINST && options->library_count == BENCH_LIBRARIES_MAX)
            argp_error(state, "give --against at most %d times", BENCH_LIBRARIES_MAX - 1);
        options->libraries[key == LIB ? 0 : options->library_count++].path = text;
        return 0;
    case WITH:
        add_setting(state, &options->libraries[options->library_count - 1], text);
        return 0;
    case JSON:
    case JSON_LINES:
        options->json = true;
        options->json_lines = key == JSON_LINES;
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct bench_options *options = state->input;
    if (on_run_option(key, text, state) == 0) {
        if (options->is_later)
            argp_error(state, "ranks, libraries, -T and the form of the report go before --then");
        return 0;
    }
    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[0] = &remote;
        return 0;
    case SIZES:
        choose_sizes(state, text);
        return 0;
    case ARGP_KEY_ARG:
        choose_operations(state, text);
        return 0;
    case ARGP_KEY_NO_ARGS:
        argp_error(state, "name an operation, such as all_reduce");
        return 0;
    case ARGP_KEY_END:
        settle(state, options);
        return 0;
    default:
        return on_timing_option(key, text, state);
    }
}

/* `braid run --nccl` names NVIDIA's. */
static const char *usual_library(void) {
    const char *path =
        getenv("BRAID_RUN_LIBRARY") ? getenv("BRAID_RUN_LIBRARY") : remote_own_library();
    if (!path)
        cli_say("there is no libnccl.so.2 beside %s, or in ../lib/braid; give --lib",
                remote_own_command());
    return path;
}

/* The ranks that --hosts starts get the same arguments. */
// NOLINTNEXTLINE(readability-non-const-parameter)
static error_t ignore_hosts(int key, char *text, struct argp_state *state) {
    (void)key, (void)state;
    return text && key != ARGP_KEY_ARG ? 0 : ARGP_ERR_UNKNOWN;
}

/* A later step keeps the run's options, and starts afresh with the rest. */
static void begin_step(const struct bench_options *first, struct bench_options *step) {
    if (step != first) {
        *step = *first;
        step->is_later = true;
    }
    step->next = NULL;
    step->operation_count = step->size_count = 0;
    step->least_bytes = step->most_bytes = UNSET;
    step->step_bytes = step->batch_bytes = 0;
    step->step_factor = step->replays = step->rounds = step->pause_ms = 0;
    step->type = ncclFloat32;
    step->reduction = REDUCTION_SUM;
    step->root = 0;
    step->data = NULL;
    step->iterations = 20;
    step->warmups = 5;
    step->grouped = step->checks = 1;
    step->average = BENCH_MEAN;
    step->out_of_place_only = step->host_time = false;
}

static bool parse_steps(const struct argp *parser, int argc, char **argv,
                        struct bench_options steps[BENCH_STEPS_MAX]) {
    steps->library_count = 1;
    for (int start = 0, end, count = 0; start < argc; start = end, count++) {
        for (end = start + 1; end < argc && strcmp(argv[end], "--then") != 0;)
            end++;
        if (count == BENCH_STEPS_MAX)
            return CLI_FAIL(false, "a run has at most %d steps", BENCH_STEPS_MAX);
        begin_step(steps, &steps[count]);
        argv[start] = argv[0];
        if (cli_parse_arguments(parser, end - start, argv + start, 0, &steps[count]) != 0)
            return false;
        if (count)
            steps[count - 1].next = &steps[count];
    }
    if (steps->next && steps->json && !steps->json_lines)
        return CLI_FAIL(false, "--json is for one step; with --then, give --json-lines");
    return true;
}

int bench_command(int argc, char **argv, bench_program *program) {
    static struct argp hosts;
    static const struct argp_child children[] = {{&hosts, 0, "Nodes, for a rank on each:", 1}, {0}};
    static const struct argp parser = {
        .options = flags,
        .children = children,
        .parser = on_option,
        .args_doc = "OPERATION[,...] [--then OPERATION[,...] [OPTION...]]...",
        .doc =
            "Time an operation at a range of sizes, and check its results. The operations are "
            "all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, gather, "
            "scatter and sendrecv, or all.\v"
            "--then starts another step, with its own calls and timing, on the same communicators. "
            "Buffers are on the GPU if there is one, and in host memory if not or with "
            "BRAID_DEVICE=cpu. The exit status is 1 if any result is wrong.\n\n"
            "Examples:\n"
            "  braid bench all_reduce -n 4\n"
            "  braid bench all_reduce --hosts a,b,c,d -d bfloat16 -b 1K -e 256M"};
    static struct bench_options steps[BENCH_STEPS_MAX];
    struct run_words arguments = {0}; /* parsing changes them */
    for (int i = 1; i < argc; i++)
        run_words_add(&arguments, cli_format("%s", argv[i]));
    hosts = remote_argp;
    hosts.parser = getenv("BRAID_RUN_ID") ? ignore_hosts : hosts.parser;
    bench_launchers_adopt();
    if (!parse_steps(&parser, argc, argv, steps))
        return CLI_USAGE;
    if (remote.count)
        return bench_launch_on_hosts(&remote, &arguments);
    if (!steps->libraries[0].path && !(steps->libraries[0].path = usual_library()))
        return CLI_FAULT;
    for (uint32_t i = 0; i < steps->library_count; i++)
        if (strcmp(steps->libraries[i].path, "braid") == 0 &&
            !(steps->libraries[i].path = remote_own_library()))
            return CLI_FAIL(CLI_FAULT, "Braid's libnccl.so.2 is not beside %s, or in ../lib/braid",
                            remote_own_command());
    steps->program = program;
    return bench_launch(steps);
}

int cli_bench(int argc, char **argv) {
    return bench_command(argc, argv, bench_rank_run);
}
