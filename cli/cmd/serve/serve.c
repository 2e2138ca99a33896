/* The command line of `braid serve`, and its steps. */
#include "cmd/serve/serve.h"

#include <ctype.h>

#include "service/service.h"

static struct serve serve = {.options = {.port = 8000,
                                         .stuck_seconds = LAUNCH_STUCK_SECONDS,
                                         .memory_floor = LAUNCH_MEMORY_FLOOR}};
static const char *engine_name = "vllm";
static bool no_container;

static void take_variable(struct cli_value value) {
    const char *letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    size_t length = strspn(value.text, letters);
    const char *name = cli_format("%.*s", (int)length, value.text);
    if (!length || isdigit((unsigned char)*name) ||
        (value.text[length] && value.text[length] != '='))
        cli_refuse("-e takes NAME or NAME=VALUE");
    if (value.text[length] && launch_setting_is_secret(value.text))
        cli_refuse("every user of a node can read a command line; export %s, and give -e %s", name,
                   name);
    TEXTS_ADD(&serve.options.variables, value.text);
}

static void take_volume(struct cli_value value) {
    TEXTS_ADD(&serve.options.docker_flags, "-v", value.text);
}

static const struct cli_option rows[] = {
    {.help = "Model and engine:"},
    {"--revision=REV", "The model's branch, tag or commit (main)", .text = &serve.options.revision},
    {"--engine=vllm|sglang", "The engine (vllm)", .text = &engine_name},
    {"--image=IMAGE", "A Docker image that has the engine (its makers' own)",
     .text = &serve.options.image},
    {"--no-container", "Run the engine that is installed on each node", .flag = &no_container},
    {"-e --env=NAME[=VALUE]", "Set a variable for the engine, or pass on its value here",
     .take = take_variable},
    {"-v --volume=FROM:TO", "Mount a folder of each node in the container", .take = take_volume},
    {"--docker-arg=ARG", "Give `docker run` an argument; may be repeated",
     .repeated = &serve.options.docker_flags},
    {"--force", "Go on though the sums say that the model does not fit",
     .flag = &serve.options.force},
    {.help = "Endpoint:"},
    {"--port=PORT", "The endpoint's port (8000)", .number = {&serve.options.port, 1, UINT16_MAX}},
    {"--lan", "Listen on every address, and ask for an API key", .flag = &serve.options.lan},
    {.help = "Service:"},
    {"--name=NAME", "The service's name (the model's)", .text = &serve.options.name},
    {"--at-boot", "Start it when the nodes boot, too", .flag = &serve.options.at_boot},
    {"--stuck=SECONDS", "Start again after a hang of this length, or 0 for never (180)",
     .number = {&serve.options.stuck_seconds, 0, 86400}},
    {"--memory-floor=SIZE",
     "Start again when a node has less memory available, or 0 for never (1G)",
     .size = {&serve.options.memory_floor, 0, INT64_MAX}},
    {"--no-trial", "Ask only for /health, of a model that neither writes nor embeds text",
     .flag = &serve.options.no_trial},
    {.help = "Nodes:"},
    REMOTE_OPTIONS(&serve.map.remote),
    {"--network=DEVICE", "This node's device for the engine's own messages (as for `braid run`)",
     .text = &serve.options.network},
    {.help = "Report:"},
    {"--dry-run", "Show the plan and the engine's commands, and change nothing",
     .flag = &serve.options.dry_run},
    {"--json", "Print the report in JSON", .flag = &serve.options.json},
    {0},
};

static void check_options(struct serve_options *options) {
    if (no_container && (options->image || options->docker_flags.count))
        cli_refuse("--no-container takes no --image, -v or --docker-arg");
    if (options->image && (!*options->image || *options->image == '-'))
        cli_refuse("'%s' is no image's name", options->image);
    if (options->name && !service_name_is_valid(options->name))
        cli_refuse("a service's name has up to 63 letters, digits, '_', '.' and '-', and begins "
                   "with neither of the last two");
    options->engine = engine_named(engine_name);
    if (!options->image && !no_container)
        options->image = options->engine->image;
    engine_check(options->engine, options->arguments);
    if (options->lan && options->engine->key_line && serve_given(&serve, ENGINE_FILE))
        cli_refuse("%s takes one %s, and --lan needs it for the key; give the file's settings as "
                   "arguments",
                   options->engine->name, options->engine->flags[ENGINE_FILE][0]);
}

static void parse(struct serve_options *options, int argc, char **argv) {
    static const struct cli_syntax syntax = {
        .options = rows,
        .operands = "MODEL [-- ENGINE-ARGUMENT...]",
        .needs_operand = true,
        .help = "Serve a model from every node, at an OpenAI-compatible endpoint that starts again "
                "after a failure. MODEL is a name on Hugging Face, or a folder.\v"
                "The image and the model are fetched once, and sent over the fabric. HF_TOKEN, "
                "HF_HOME, HF_ENDPOINT and HF_HUB_OFFLINE have their usual meanings.\n\n"
                "Examples:\n"
                "  braid serve Qwen/Qwen3-235B-A22B-FP8\n"
                "  braid serve ./llama --lan --at-boot -- --max-model-len 32768"};
    int own = 1;
    while (own < argc && strcmp(argv[own], "--") != 0)
        own++;
    for (int i = own + 1; i < argc; i++)
        TEXTS_ADD(&options->arguments, argv[i]);
    struct texts operands = cli_parse(&syntax, own, argv);
    if (operands.count > 1)
        cli_refuse("name one model; the engine's arguments come after a --");
    options->model = operands.items[0];
    check_options(options);
}

/* argp takes any start of an option's name. */
static bool names_nodes(const char *word) {
    const char *name = launch_setting_name(word);
    ARRAY_EACH (option, TEXTS_OF("--hosts", "--hostfile", "--rsh"))
        if (strlen(name) > strlen("--r") && cli_starts_with(*option, name))
            return true;
    return false;
}

/* The arguments, without those that name the nodes. */
static struct texts words_for_head(int argc, char **argv) {
    struct texts words = {0};
    bool own = true;
    for (int i = 1; i < argc; i++) {
        own &= strcmp(argv[i], "--") != 0;
        if (own && names_nodes(argv[i]))
            i += !strchr(argv[i], '=');
        else
            TEXTS_ADD(&words, argv[i]);
    }
    return words;
}

/* "Qwen/Qwen3-32B" gives "qwen3-32b". */
static const char *name_for(const char *model) {
    char *name = cli_format("%.63s", strrchr(model, '/') ? strrchr(model, '/') + 1 : model);
    for (char *at = name; *at; at++)
        *at = (char)(isalnum((unsigned char)*at) || strchr("_.", *at) ? tolower(*at) : '-');
    return service_name_is_valid(name) ? name : "model";
}

#define STEP(call)                                                                                 \
    do {                                                                                           \
        int status_ = (call);                                                                      \
        if (status_ != CLI_OK)                                                                     \
            return status_;                                                                        \
    } while (0)

/* Only a service of this command's is replaced: a job of `braid run` has no URL. */
static int find_predecessor(void) {
    const struct job_record *record =
        service_find(service_list(&serve.map.remote), serve.options.name);
    serve.replaces = record && record->running;
    if (!serve.replaces)
        return CLI_OK;
    if (!record->url)
        return CLI_FAIL(CLI_FAULT, "a job called %s is running; give another --name", record->name);
    if (cli_ends_with(record->url, cli_format(":%u/v1", serve.options.port)))
        serve.head->facts.port_taken = false;
    return CLI_OK;
}

/* A GPU's driver gives memory back some time after its processes have ended. */
static int end_predecessor(void) {
    STEP(service_stop(&serve.map.remote, serve.options.name));
    for (int64_t deadline = base_now() + 30 * SECOND;; base_sleep(SECOND)) {
        STEP(serve_survey(&serve));
        if (serve_has_room(&serve) || base_now() > deadline)
            return CLI_OK;
    }
}

static int plan(struct serve_options *options) {
    STEP(serve_model_find(options->model, options->revision, &serve.model));
    STEP(serve_shape_read(&serve.model, &serve.shape));
    options->name = options->name ? options->name : name_for(serve.model.name);
    STEP(find_predecessor());
    STEP(serve_read_cables(&serve));
    STEP(serve_fit(&serve, !serve.replaces));
    return serve_locate(&serve);
}

/* The old service answers until the new one has all that it needs. */
static int start(const struct serve_options *options) {
    const char *key = NULL;
    serve_show_plan(&serve, stderr);
    if (options->lan && !(key = serve_key_provide(&serve)))
        return CLI_FAULT;
    STEP(serve_supply(&serve));
    STEP(serve.replaces ? end_predecessor() : serve_survey(&serve));
    if (!serve_has_room(&serve)) {
        STEP(serve_fit(&serve, true));
        cli_say("more memory is in use than the plan allowed for, so it changes:");
        serve_show_plan(&serve, stderr);
    }
    STEP(serve_prepare(&serve));
    struct launch_job job = serve_job(&serve, key);
    if (service_start(&job, true) != CLI_OK)
        return CLI_FAULT;
    cli_say("%s has started; waiting for an answer. Ctrl-C leaves it running", job.name);
    if (service_await(&job, true) != CLI_OK)
        return CLI_FAULT;
    return serve_report(&serve, &job);
}

static int run_connected(int argc, char **argv) {
    STEP(serve_survey(&serve));
    if (!serve.head)
        return serve_hand_over(&serve, words_for_head(argc, argv));
    STEP(plan(&serve.options));
    if (serve.options.dry_run) {
        struct launch_job job = serve_job(&serve, NULL);
        STEP(serve_report(&serve, &job));
    }
    STEP(serve_check_nodes(&serve));
    return serve.options.dry_run ? CLI_OK : start(&serve.options);
}

int cli_serve(int argc, char **argv) {
    struct remote *remote = &serve.map.remote;
    parse(&serve.options, argc, argv);
    STEP(remote_choose(remote));
    REMOTE_EACH (node, remote)
        node->slots = 1;
    int status = remote_connect(remote) ? run_connected(argc, argv) : CLI_FAULT;
    remote_close(remote);
    if (remote->interruption)
        cli_end_by_signal(remote->interruption);
    return status;
}
