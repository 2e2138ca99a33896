/* The command line. Flags that nccl-tests has keep their received and long names, but for -n. */
#include "cmd/bench/bench.h"

#include <stdlib.h>
#include <string.h>

#define BYTES_MAX ((uint64_t)1 << 40)
#define USUAL_LEAST ((uint64_t)1 << 10)
#define USUAL_MOST ((uint64_t)16 << 20)
#define USUAL_STEP_BATCH ((uint64_t)4 << 30)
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
    return operation < OPERATION_COUNT ? operations[operation].name
                                       : model_mode_names[operation - OPERATION_COUNT];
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
    if (options->operation_count || options->model.mode_count)
        argp_error(state, "give one operation or a list with commas, not also '%s'", list);
    if (strcmp(list, "all") == 0) {
        for (; options->operation_count < OPERATION_COUNT; options->operation_count++)
            options->operations[options->operation_count] = &operations[options->operation_count];
        return;
    }
    for (const char *name; (name = strsep(&list, ","));) {
        int chosen =
            choose(state, "operation", name, operation_name, OPERATION_COUNT + MODEL_MODES);
        if (chosen >= OPERATION_COUNT) {
            model_add_mode(state, &options->model, (enum model_mode)(chosen - OPERATION_COUNT));
            continue;
        }
        const struct operation *operation = &operations[chosen];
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

static void settle_steps(const struct argp_state *state, struct bench_options *options) {
    if (options->operation_count)
        argp_error(state, "a model's steps cannot be in one list with %s; put --then between them",
                   options->operations[0]->name);
    if (options->sweep_flag)
        argp_error(state, "a model's shape gives the calls of its steps, so they take no --%s",
                   options->sweep_flag);
    if (options->type == BENCH_UNSET)
        options->type = options->model.is_half ? ncclFloat16 : ncclBfloat16;
    if (options->type != ncclFloat16 && options->type != ncclBfloat16 &&
        options->type != ncclFloat32)
        argp_error(state, "for a model's steps, the type (-d) is half, bfloat16 or float");
    if (!options->has_average)
        options->average = BENCH_SLOWEST;
    if (!options->batch_bytes)
        options->batch_bytes = USUAL_STEP_BATCH;
}

static void settle(const struct argp_state *state, struct bench_options *options) {
    model_settle(state, &options->model);
    if (options->model.mode_count)
        settle_steps(state, options);
    if (options->type == BENCH_UNSET)
        options->type = ncclFloat32;
    settle_sizes(state, options);
    settle_data(state, options);
    if (!options->rounds)
        options->rounds = options->library_count > 1 && !options->pause_ms ? 5 : 1;
    if (!options->is_later)
        bench_launchers_settle(state, &remote, options);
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
        options->has_average = true;
        return 0;
    case 'c':
        options->checks = cli_option_number(state, "-c", text, 0, 1000000);
        return 0;
    default:
        return on_call_option(key, text, state);
    }
}

/* The options that hold for every section. */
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

static void note_sweep_flag(int key, struct bench_options *options) {
    static const int keys[] = {'b', 'e', 'f',   'i',          'o',   'r',
                               'm', 'G', SIZES, OUT_OF_PLACE, PAUSE, HOST_TIME};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        for (size_t j = 0; keys[i] == key && j < COUNT_OF(flags); j++)
            if (flags[j].key == key)
                options->sweep_flag = flags[j].name;
}

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct bench_options *options = state->input;
    note_sweep_flag(key, options);
    if (on_run_option(key, text, state) == 0) {
        if (options->is_later)
            argp_error(state, "ranks, libraries, -T and the form of the report go before --then");
        return 0;
    }
    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[0] = &remote;
        state->child_inputs[1] = &options->model;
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

/* A later section keeps the run's options, and starts afresh with the rest. */
static void begin_section(const struct bench_options *first, struct bench_options *section) {
    if (section != first) {
        *section = *first;
        section->is_later = true;
    }
    section->next = NULL;
    section->operation_count = section->size_count = 0;
    section->least_bytes = section->most_bytes = UNSET;
    section->step_bytes = section->batch_bytes = 0;
    section->step_factor = section->replays = section->rounds = section->pause_ms = 0;
    section->type = BENCH_UNSET;
    section->model = (struct model_options){0};
    section->sweep_flag = NULL;
    section->reduction = REDUCTION_SUM;
    section->root = 0;
    section->data = NULL;
    section->iterations = 20;
    section->warmups = 5;
    section->grouped = section->checks = 1;
    section->average = BENCH_MEAN;
    section->out_of_place_only = section->host_time = section->has_average = false;
}

static bool parse_sections(const struct argp *parser, int argc, char **argv,
                           struct bench_options sections[BENCH_SECTIONS_MAX]) {
    sections->library_count = 1;
    for (int start = 0, end, count = 0; start < argc; start = end, count++) {
        for (end = start + 1; end < argc && strcmp(argv[end], "--then") != 0;)
            end++;
        if (count == BENCH_SECTIONS_MAX)
            return CLI_FAIL(false, "a run has at most %d sections", BENCH_SECTIONS_MAX);
        begin_section(sections, &sections[count]);
        argv[start] = argv[0];
        if (cli_parse_arguments(parser, end - start, argv + start, 0, &sections[count]) != 0)
            return false;
        if (count)
            sections[count - 1].next = &sections[count];
    }
    if (sections->next && sections->json && !sections->json_lines)
        return CLI_FAIL(false, "--json is for one section; with --then, give --json-lines");
    return true;
}

int bench_command(int argc, char **argv, bench_program *program) {
    static struct argp hosts;
    static const struct argp_child children[] = {{&hosts, 0, "Nodes, for a rank on each:", 1},
                                                 {&model_argp, 0, "A model, for its steps:", 2},
                                                 {0}};
    static const struct argp parser = {
        .options = flags,
        .children = children,
        .parser = on_option,
        .args_doc = "OPERATION[,...] [--then OPERATION[,...] [OPTION...]]...",
        .doc = "Time an operation at a range of sizes, and check its results. The operations are "
               "all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, gather, "
               "scatter and sendrecv, or all. tensor_parallel, pipeline_parallel and "
               "expert_parallel time the collectives of one step of a model, as vLLM makes them.\v"
               "--then starts another section, with its own calls and timing, on the same "
               "communicators. "
               "Buffers are on the GPU if there is one, and in host memory if not or with "
               "BRAID_DEVICE=cpu. The exit status is 1 if any result is wrong.\n\n"
               "Examples:\n"
               "  braid bench all_reduce -n 4\n"
               "  braid bench all_reduce --hosts a,b,c,d -d bfloat16 -b 1K -e 256M\n"
               "  braid bench tensor_parallel --hosts a,b --model config.json --decode 1,8"};
    static struct bench_options sections[BENCH_SECTIONS_MAX];
    struct run_words arguments = {0}; /* parsing changes them */
    for (int i = 1; i < argc; i++)
        run_words_add(&arguments, cli_format("%s", argv[i]));
    hosts = remote_argp;
    hosts.parser = getenv("BRAID_RUN_ID") ? ignore_hosts : hosts.parser;
    bench_launchers_adopt();
    if (!parse_sections(&parser, argc, argv, sections))
        return CLI_USAGE;
    if (remote.count)
        return bench_launch_on_hosts(&remote, sections, &arguments);
    if (!sections->libraries[0].path && !(sections->libraries[0].path = usual_library()))
        return CLI_FAULT;
    for (uint32_t i = 0; i < sections->library_count; i++)
        if (strcmp(sections->libraries[i].path, "braid") == 0 &&
            !(sections->libraries[i].path = remote_own_library()))
            return CLI_FAIL(CLI_FAULT, "Braid's libnccl.so.2 is not beside %s, or in ../lib/braid",
                            remote_own_command());
    sections->program = program;
    return bench_launch(sections);
}

int cli_bench(int argc, char **argv) {
    return bench_command(argc, argv, bench_rank_run);
}
