/* The command line. Flags that nccl-tests has keep their short and long names, but for -n. */
#include "cmd/bench/bench.h"

#include <stdlib.h>
#include <string.h>

#define BYTES_MAX ((uint64_t)1 << 40)
#define USUAL_LEAST ((uint64_t)1 << 10)
#define USUAL_MOST ((uint64_t)16 << 20)
#define USUAL_STEP_BATCH ((uint64_t)4 << 30)
#define MILLION 1000000
#define UNSET UINT64_MAX

static struct remote remote;
static struct bench_options section; /* the one that is being parsed */
/* Of each kind, the last option that it was given; or NULL. */
static struct given { const char *for_run, *for_sweep, *for_model, *average; } given;

static bool is_all(struct cli_value value) {
    return strcmp(value.text, "all") == 0;
}

static void take_sizes(struct cli_value value) {
    struct texts sizes = texts_split(value.text);
    if (section.size_count + sizes.count > BENCH_SIZES_MAX)
        cli_refuse("--sizes takes at most %d sizes", BENCH_SIZES_MAX);
    ARRAY_EACH (size, sizes)
        section.sizes[section.size_count++] = cli_option_size(value.option, *size, 0, BYTES_MAX);
}

static void take_type(struct cli_value value) {
    struct texts names = {0};
    for (int type = 0; type < ncclNumTypes; type++)
        *ARRAY_ADD(names) = element_types[type].name;
    section.type = is_all(value) ? BENCH_ALL : (int)cli_option_choice("type", value.text, names);
}

static void take_reduction(struct cli_value value) {
    struct texts names = {.items = (const char **)reduction_names, .count = REDUCTION_COUNT};
    section.reduction =
        is_all(value) ? BENCH_ALL : (int)cli_option_choice("operator", value.text, names);
}

static void take_root(struct cli_value value) {
    section.root = is_all(value) ? BENCH_ALL
                                 : (int)cli_option_number("-r", value.text, 0, BENCH_RANKS_MAX - 1);
}

static void take_field(struct cli_value value) {
    for (enum model_field field = 0; field < MODEL_FIELDS; field++)
        if (strcmp(value.option + strlen("--"), model_fields[field].flag) == 0)
            section.model.shape[field] =
                cli_option_number(value.option, value.text, 1, model_fields[field].most);
}

static void take_batches(struct cli_value value) {
    struct model_batches *batches = value.context;
    struct texts list = texts_split(value.text);
    if (batches->count + list.count > MODEL_BATCHES_MAX)
        cli_refuse("%s takes at most %d numbers", value.option, MODEL_BATCHES_MAX);
    ARRAY_EACH (tokens, list)
        batches->tokens[batches->count++] =
            cli_option_number(value.option, *tokens, 1, MODEL_TOKENS_MAX);
}

static void take_library(struct cli_value value) {
    bool against = strcmp(value.option, "--against") == 0;
    if (!*value.text)
        cli_refuse("the library's name is empty");
    if (against && section.library_count == BENCH_LIBRARIES_MAX)
        cli_refuse("give --against at most %d times", BENCH_LIBRARIES_MAX - 1);
    section.libraries[against ? section.library_count++ : 0].path = value.text;
}

static void take_setting(struct cli_value value) {
    struct library_choice *library = &section.libraries[section.library_count - 1];
    size_t length = strcspn(value.text, "=");
    if (!length || !value.text[length] || length >= BASE_TEXT_MAX)
        cli_refuse("--with is '%s', and should be NAME=VALUE", value.text);
    if (library->settings.count == LIBRARY_SETTINGS_MAX)
        cli_refuse("a library takes at most %d of --with", LIBRARY_SETTINGS_MAX);
    *ARRAY_ADD(library->settings) = value.text;
}

static void take_json(struct cli_value value) {
    section.json = true;
    section.json_lines = strcmp(value.option, "--json-lines") == 0;
}

/* Options for the whole run, only for operations, and only for steps. */
#define RUN .given = &given.for_run
#define SWEEP .given = &given.for_sweep
#define MODEL .given = &given.for_model

static struct cli_option options[] = {
    {.help = "Ranks:"},
    {"-n --ranks=N", "Start N ranks on this host (2, if no cluster is remembered)", RUN,
     .number = {&section.ranks, 1, BENCH_RANKS_MAX}},
    {"--separate-hosts",
     "Give each rank its own NCCL_HOSTID, so that they use the network and share no memory", RUN,
     .flag = &section.separate_hosts},
    {"--id-file=FILE",
     "Be rank $RANK of $WORLD_SIZE, and meet the others through a file that all can reach", RUN,
     .text = &section.id_file},
    {.help = "Nodes, for a rank on each:"},
    REMOTE_OPTIONS(&remote),
    {.help = "Calls:"},
    {"-b --minbytes=SIZE", "The first size (1K)", SWEEP,
     .size = {&section.least_bytes, 0, BYTES_MAX}},
    {"-e --maxbytes=SIZE", "The last size (16M)", SWEEP,
     .size = {&section.most_bytes, 0, BYTES_MAX}},
    {"-f --stepfactor=N", "Multiply the size by N (2)", SWEEP,
     .number = {&section.step_factor, 2, 1 << 20}},
    {"-i --stepbytes=SIZE", "Or add SIZE to it", SWEEP,
     .size = {&section.step_bytes, 1, BYTES_MAX}},
    {"--sizes=LIST", "Or just these sizes, such as 1K,64K,1M", SWEEP, .take = take_sizes},
    {"--out-of-place", "Leave out the calls in place", SWEEP, .flag = &section.out_of_place_only},
    {"-d --datatype=TYPE",
     "int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2 or "
     "all (float)",
     .take = take_type},
    {"-o --op=OPERATOR", "sum, prod, max, min, avg, mulsum or all (sum)", SWEEP,
     .take = take_reduction},
    {"-r --root=RANK", "The root, or all (0)", SWEEP, .take = take_root},
    {"--data=DATA",
     "pattern, gaussian, random (bytes) or a FILE of raw elements; also show the bytes on the wire "
     "(pattern)",
     .text = &section.data},
    {.help = "A model, for its steps:"},
    {"--model=PATH", "A Hugging Face config.json, or its folder. Flags override it", MODEL,
     .text = &section.model.path},
    {"--layers=N", "Layers", MODEL, .take = take_field},
    {"--hidden=N", "The hidden size", MODEL, .take = take_field},
    {"--vocab=N", "Tokens in the vocabulary", MODEL, .take = take_field},
    {"--experts=N", "Routed experts in a layer", MODEL, .take = take_field},
    {"--top-k=N", "Experts that each token goes to", MODEL, .take = take_field},
    {"--expert-layers=N", "Layers that have experts (all)", MODEL, .take = take_field},
    {"--decode=LIST", "Sequences in each decode step to time (1,8,64)", MODEL, .take = take_batches,
     .context = &section.model.decode},
    {"--prefill=LIST", "Tokens in each prefill step to time (512,2048)", MODEL,
     .take = take_batches, .context = &section.model.prefill},
    {"--eager", "Use no CUDA graph for decode steps", MODEL, .flag = &section.model.eager},
    {"--model-read=TYPE", NULL, MODEL, .text = &section.model.read_as},
    {.help = "Timing and checking:"},
    {"--iters=N", "Timed iterations (20)", .number = {&section.iterations, 1, MILLION}},
    {"-w --warmup_iters=N", "Iterations before those (5)",
     .number = {&section.warmups, 0, MILLION}},
    {"-m --agg_iters=N", "Calls in each iteration, as one group (1)", SWEEP,
     .number = {&section.grouped, 1, 1024}},
    {"-G --cudagraph=N", "Capture the iterations in a CUDA graph, and replay it N times", SWEEP,
     .number = {&section.replays, 0, MILLION}},
    {"--batch-bytes=SIZE",
     "Time fewer iterations, but two at least, where they would add up to more",
     .size = {&section.batch_bytes, 1, BYTES_MAX}},
    {"--pause=MS", "Time each iteration alone, after this much quiet", SWEEP,
     .number = {&section.pause_ms, 1, 3600000}},
    {"--gap=US",
     "Work for this long before each iteration, as a model does, and take that off the time", SWEEP,
     .number = {&section.gap_us, 1, MILLION}},
    {"--host-time", "Also show the time to issue a call, without the wait", SWEEP,
     .flag = &section.host_time},
    {"--rounds=N", "Time N times and take the median (1, or 5 with --against)",
     .number = {&section.rounds, 1, 1000}},
    {"-a --average=0..3", "The time of rank 0, the mean, the least or the most (1)",
     .number = {&section.average, 0, BENCH_SLOWEST}, .given = &given.average},
    {"-c --check=N", "Checks on changing data; 0 checks nothing (1)",
     .number = {&section.checks, 0, MILLION}},
    {"--error=PERCENT",
     "With --data, accept 16-bit sums whose root mean square error is within this",
     .number = {&section.error_percent, 1, 50}},
    {"-T --timeout=SECONDS", "Give up when a batch of calls takes this long", RUN,
     .number = {&section.timeout, 0, MILLION}},
    {.help = "Libraries and output:"},
    {"--lib=LIB", "The library to time (Braid's libnccl.so.2)", RUN, .take = take_library},
    {"--against=LIB",
     "Time this one too, by turns, and print the ratios; up to 3 times. 'braid' is Braid's own",
     RUN, .take = take_library},
    {"--with=NAME=VALUE", "A setting for the last --against, or before any, for --lib", RUN,
     .take = take_setting},
    {"--json", "Print JSON in place of the table", RUN, .take = take_json},
    {"--json-lines", "Print a line of JSON for the run, and one for each row as it comes", RUN,
     .take = take_json},
    {0},
};

static void take_operations(struct texts operands) {
    struct texts names = {0};
    for (int i = 0; i < OPERATION_COUNT; i++)
        *ARRAY_ADD(names) = operations[i].name;
    if (!operands.count)
        cli_refuse("name an operation, such as all_reduce");
    struct texts chosen =
        strcmp(operands.items[0], "all") == 0 ? names : texts_split(operands.items[0]);
    for (int mode = 0; mode < MODEL_MODES; mode++)
        *ARRAY_ADD(names) = model_mode_names[mode];
    ARRAY_EACH (name, chosen) {
        uint32_t index = cli_option_choice("operation", *name, names);
        if (ARRAY_FIND(chosen, *name) != name)
            cli_refuse("%s is listed twice", *name);
        if (index < OPERATION_COUNT)
            section.operations[section.operation_count++] = &operations[index];
        else
            section.model.modes[section.model.mode_count++] = index - OPERATION_COUNT;
    }
    if (operands.count > 1)
        cli_refuse("give one operation or a list with commas, not also '%s'", operands.items[1]);
    section.names = texts_join(chosen, ",");
}

static void settle_sizes(void) {
    bool ranged = section.least_bytes != UNSET || section.most_bytes != UNSET ||
                  section.step_bytes || section.step_factor;
    if (section.size_count && ranged)
        cli_refuse("give a list (--sizes) or a range (-b, -e, -f, -i), not both");
    for (uint32_t i = 0; i < section.size_count; i++)
        section.most_bytes = MAX(i ? section.most_bytes : 0, section.sizes[i]);
    if (section.least_bytes == UNSET)
        section.least_bytes = MIN(USUAL_LEAST, section.most_bytes);
    if (section.most_bytes == UNSET)
        section.most_bytes = MAX(USUAL_MOST, section.least_bytes);
    if (section.least_bytes > section.most_bytes)
        cli_refuse("the first size (-b) is above the last (-e)");
    if (section.step_bytes && section.step_factor)
        cli_refuse("give a factor (-f) or a step (-i), not both");
    if (!section.step_factor)
        section.step_factor = 2;
}

static void settle_data(void) {
    bool is_16_bit = section.type == ncclFloat16 || section.type == ncclBfloat16;
    if (section.error_percent && (bench_data_is_pattern(&section) || !is_16_bit))
        cli_refuse("--error needs a --data other than pattern, and the type (-d) half or bfloat16");
    if (bench_data_is_pattern(&section))
        return;
    if (section.type == BENCH_ALL || !element_types[section.type].bias ||
        element_types[section.type].size == 1)
        cli_refuse("with this --data, the type (-d) is half, bfloat16, float or double");
    if (section.reduction != REDUCTION_SUM)
        cli_refuse("with this --data, the operator (-o) is sum");
}

static void settle_steps(void) {
    if (section.operation_count)
        cli_refuse("a model's steps cannot be in one list with %s; put --then between them",
                   section.operations[0]->name);
    if (given.for_sweep)
        cli_refuse("a model's shape gives the calls of its steps, so they take no %s",
                   given.for_sweep);
    if (section.type == BENCH_UNSET)
        section.type = section.model.is_half ? ncclFloat16 : ncclBfloat16;
    if (section.type != ncclFloat16 && section.type != ncclBfloat16 && section.type != ncclFloat32)
        cli_refuse("for a model's steps, the type (-d) is half, bfloat16 or float");
    if (!given.average)
        section.average = BENCH_SLOWEST;
    if (!section.batch_bytes)
        section.batch_bytes = USUAL_STEP_BATCH;
}

static void settle(void) {
    if (given.for_model && !section.model.mode_count)
        cli_refuse("a model's options go with %s, %s or %s", model_mode_names[0],
                   model_mode_names[1], model_mode_names[2]);
    model_settle(&section.model);
    if (section.model.mode_count)
        settle_steps();
    if (section.type == BENCH_UNSET)
        section.type = ncclFloat32;
    settle_sizes();
    settle_data();
    if (section.gap_us && section.pause_ms)
        cli_refuse("give --gap or --pause, not both");
    if (!section.rounds)
        section.rounds = section.library_count > 1 && !section.pause_ms ? 5 : 1;
}

/* As every command does, unless the ranks are to be here, or another launcher has started this one.
 */
static void choose_hosts(const struct bench_options *first) {
    if (first->ranks || first->id_file || bench_is_launched())
        return;
    if (!remote.count && first->separate_hosts)
        return;
    if (!remote_leave_sudo(&remote) || (!remote.count && !remote_cluster_recall(&remote)))
        exit(CLI_FAULT);
}

/* Any section may give the hosts, so this comes after the last. */
static void settle_ranks(struct bench_options *each) {
    if (remote.count && (each->ranks || each->id_file))
        cli_refuse("the hosts give the ranks, so they cannot go with -n or --id-file");
    bench_launchers_settle(&remote, each);
    if (each->root >= (int)each->ranks)
        cli_refuse("the root (-r) is %d, and the ranks are 0 to %u", each->root, each->ranks - 1);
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

/* A later section keeps the run's options, and starts afresh with the rest. */
static void begin_section(void) {
    static const struct bench_options fresh = {.least_bytes = UNSET,
                                               .most_bytes = UNSET,
                                               .type = BENCH_UNSET,
                                               .iterations = 20,
                                               .warmups = 5,
                                               .grouped = 1,
                                               .checks = 1,
                                               .average = BENCH_MEAN};
    given = (struct given){0};
    memcpy(&section, &fresh, offsetof(struct bench_options, json));
}

static void parse_sections(const struct cli_syntax *syntax, int argc, char **argv,
                           struct bench_options sections[BENCH_SECTIONS_MAX]) {
    int count = 0;
    section.library_count = 1;
    for (int start = 0, end; start < argc; start = end, count++) {
        for (end = start + 1; end < argc && strcmp(argv[end], "--then") != 0;)
            end++;
        if (count == BENCH_SECTIONS_MAX)
            exit(CLI_FAIL(CLI_USAGE, "a run has at most %d sections", BENCH_SECTIONS_MAX));
        begin_section();
        argv[start] = argv[0];
        struct texts operands = cli_parse(syntax, end - start, argv + start);
        if (count && given.for_run)
            cli_refuse("ranks, libraries, -T and the form of the report go before --then");
        take_operations(operands);
        settle();
        sections[count] = section;
        sections[count].next = end < argc ? &sections[count + 1] : NULL;
    }
    choose_hosts(sections);
    for (int i = 0; i < count; i++)
        settle_ranks(&sections[i]);
    if (sections->next && sections->json && !sections->json_lines)
        exit(CLI_FAIL(CLI_USAGE, "--json is for one section; with --then, give --json-lines"));
}

int bench_command(int argc, char **argv, bench_program *program) {
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "OPERATION[,...] [--then OPERATION[,...] [OPTION...]]...",
        .help = "Time an operation at a range of sizes, and check its results. The operations are "
                "all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, gather, "
                "scatter and sendrecv, or all. tensor_parallel, pipeline_parallel and "
                "expert_parallel time the collectives of one step of a model, as vLLM makes them.\v"
                "--then starts another section, with its own calls and timing, on the same "
                "communicators. "
                "Buffers are on the GPU if there is one, and in host memory if not or with "
                "BRAID_DEVICE=cpu. The exit status is 1 if any result is wrong.\n\n"
                "Examples:\n"
                "  braid bench all_reduce\n"
                "  braid bench all_reduce -n 4\n"
                "  braid bench all_reduce --hosts a,b,c,d -d bfloat16 -b 1K -e 256M\n"
                "  braid bench tensor_parallel --hosts a,b --model config.json --decode 1,8"};
    static struct bench_options sections[BENCH_SECTIONS_MAX];
    struct texts arguments = {0}; /* parsing changes `argv` */
    for (int i = 1; i < argc; i++)
        *ARRAY_ADD(arguments) = argv[i];
    /* The ranks that --hosts starts get the same arguments, and must not start others. */
    for (size_t i = 0; i < COUNT_OF(options) && getenv("BRAID_RUN_ID"); i++)
        if (options[i].context == &remote)
            options[i].take = NULL;
    bench_launchers_adopt();
    parse_sections(&syntax, argc, argv, sections);
    if (remote.count)
        return bench_launch_on_hosts(&remote, sections, arguments);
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
