/* The service that runs the engine: its command, its environment and its key. */
#include "cmd/serve/serve.h"

#include <sodium.h>
#include <sys/stat.h>

#include "util/docker.h"

/* In a container. */
#define MOUNTED_MODEL "/model"
#define MOUNTED_HOME "/home/engine"

#define KEY_FILE "braid_key.yaml"
#define GUARD_FILE "braid_guard.py"

extern const char serve_guard_source[];
__asm__(".pushsection .rodata\n"
        "serve_guard_source: .incbin \"" SERVE_GUARD "\"\n"
        ".byte 0\n"
        ".popsection");

static const char *below_home(const struct serve *serve, const char *name) {
    return cli_format(SERVE_FOLDER "/%s/%s", serve->options.name, name);
}

static const char *on_head(const struct serve *serve, const char *name) {
    return cli_format("%s/%s", serve->head->facts.home, below_home(serve, name));
}

const char *serve_key_path(void) {
    return cli_format("%s/.config/braid/api.key", cli_getenv("HOME"));
}

static const char *read_key(const char *path) {
    struct stat status;
    char *text = cli_file_read(path, 1024, NULL);
    if (!text || stat(path, &status) != 0)
        return CLI_FAIL(NULL, "cannot read %s: %m", path);
    if (status.st_mode & (S_IRWXG | S_IRWXO))
        return CLI_FAIL(NULL, "others may read %s; run `chmod 600` on it", path);
    const char *key = cli_trim(text);
    const char *allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~+/=";
    if (strlen(key) < 16 || key[strspn(key, allowed)] || *key == '-')
        return CLI_FAIL(NULL,
                        "%s should be one line of 16 or more letters, digits and -._~+/=; "
                        "remove it, and Braid makes one",
                        path);
    return key;
}

static bool write_private(const char *path, const char *text) {
    return cli_file_write(path, text, strlen(text), 0600) ||
           CLI_FAIL(false, "cannot write %s: %m", path);
}

/* One key serves every model, so that clients need no change. */
const char *serve_key_provide(const struct serve *serve) {
    const struct engine *engine = serve->options.engine;
    struct stat status;
    uint8_t random[24];
    randombytes_buf(random, sizeof random);
    if (lstat(serve_key_path(), &status) != 0 &&
        !write_private(serve_key_path(), cli_format("sk-%s\n", cli_hex(random, sizeof random))))
        return NULL;
    const char *key = read_key(serve_key_path());
    if (!key)
        return NULL;
    bool written = engine->guard
                       ? write_private(on_head(serve, "home/" GUARD_FILE), serve_guard_source)
                       : write_private(on_head(serve, "home/" KEY_FILE),
                                       cli_format("%s\"%s\"\n", engine->key_line, key));
    return written ? key : NULL;
}

struct serve_question serve_question_for(const struct serve *serve, bool is_trial) {
    const char *given = serve_given(serve, ENGINE_NAME);
    struct serve_question request = {.model = given ? given : serve->model.name,
                                     .path = "/v1/completions"};
    json_t *body = json_pack("{so}", "model", cli_json_text(request.model));
    /* Only a model of sentence-transformers has this file. */
    if (ARRAY_FIND(serve->model.files, "modules.json")) {
        request.path = "/v1/embeddings";
        cli_set_text(body, "input", "Hello");
    } else if (!is_trial && serve_model_chats(&serve->model)) {
        request.path = "/v1/chat/completions";
        json_object_set_new(body, "messages",
                            json_pack("[{ss ss}]", "role", "user", "content", "Hello"));
    } else {
        cli_set_text(body, "prompt", "Hello");
        json_object_set_new(body, "max_tokens", json_integer(is_trial ? 1 : 32));
    }
    request.body = cli_keep(json_dumps(cli_json_keep(body), 0));
    return request;
}

/* The first on the wired LAN, or else on Wi-Fi. */
static const char *lan_address(const struct serve *serve) {
    ARRAY_EACH (address, job_list_addresses())
        if (address->network != JOB_FABRIC && address->network != JOB_CONTROL &&
            !strchr(address->address, ':'))
            return address->address;
    return serve->head->remote->name;
}

const char *serve_url(const struct serve *serve) {
    return cli_format("http://%s:%u/v1", serve->options.lan ? lan_address(serve) : "127.0.0.1",
                      serve->options.port);
}

static const char *flag_with(const struct serve *serve, enum engine_flag flag, const char *value) {
    return launch_escape(cli_format("%s=%s", serve->options.engine->flags[flag][0], value));
}

static void add_unless_given(const struct serve *serve, struct texts *words, enum engine_flag flag,
                             const char *value) {
    if (!serve_given(serve, flag))
        TEXTS_ADD(words, flag_with(serve, flag, value));
}

static bool share_a_root(const struct serve *serve) {
    for (uint32_t i = 0; i < serve->count; i++)
        if (strcmp(serve->nodes[i].root, serve->head->root) != 0)
            return false;
    return true;
}

static void add_program(const struct serve *serve, struct texts *words) {
    struct texts program = engine_words(serve->options.engine->program);
    const char *below = serve->model.repository ? cli_format("/%s", serve->model.folder) : "";
    if (serve->options.image || share_a_root(serve)) {
        const char *root = serve->options.image ? MOUNTED_MODEL : serve->head->root;
        texts_add_all(words, program);
        TEXTS_ADD(words, launch_escape(cli_format("%s%s", root, below)));
        return;
    }
    const char *link = cli_quote(cli_format("%s%s", below_home(serve, "model"), below));
    TEXTS_ADD(words, "sh", "-c",
              launch_escape(cli_format("exec %s \"$HOME\"/%s \"$@\"", texts_quote(program), link)),
              program.items[0]);
}

static void add_arguments(const struct serve *serve, struct launch_job *job) {
    const struct engine *engine = serve->options.engine;
    const struct serve_split *split = &serve->split;
    struct texts *words = &job->program;
    add_unless_given(serve, words, ENGINE_NAME, serve->model.name);
    add_unless_given(serve, words, ENGINE_TENSOR, cli_format("%u", split->tensor));
    add_unless_given(serve, words, ENGINE_PIPELINE, cli_format("%u", split->pipeline));
    add_unless_given(serve, words, ENGINE_SHARE, cli_format("%.2f", serve->share));
    /* The engine refuses a context that its cache cannot hold, and the sums are an estimate. */
    if (engine->fit_context && !serve_given(serve, ENGINE_CONTEXT) &&
        split->sums.tokens < 2 * (uint64_t)serve->shape.context)
        TEXTS_ADD(words, engine->fit_context);
    if (serve->count > 1)
        texts_add_all(words, engine_words(engine->place));
    ARRAY_EACH (word, serve->options.arguments)
        TEXTS_ADD(words, launch_escape(*word));
    /* These come last, so they prevail over an abbreviation or a file of the user's. */
    TEXTS_ADD(&job->head_arguments,
              flag_with(serve, ENGINE_HOST, serve->options.lan ? "0.0.0.0" : "127.0.0.1"),
              flag_with(serve, ENGINE_PORT, cli_format("%u", serve->options.port)));
    if (engine->worker)
        TEXTS_ADD(&job->worker_arguments, engine->worker);
}

static void add_secret(struct launch_job *job, const char *name, const char *value) {
    TEXTS_ADD(&job->settings, launch_escape(cli_format("%s=%s", name, value)));
    TEXTS_ADD(&job->unlisted, name);
}

static void add_variables(const struct serve *serve, struct launch_job *job) {
    if (serve->options.engine->setting)
        TEXTS_ADD(&job->settings, serve->options.engine->setting);
    ARRAY_EACH (text, serve->options.variables) {
        if (strchr(*text, '='))
            TEXTS_ADD(&job->settings, launch_escape(*text));
        else if (getenv(*text))
            add_secret(job, *text, getenv(*text));
        else
            cli_say("warning: %s is not set here, so -e passes nothing on", *text);
    }
}

/* What the engine would have without the guard. */
static const char *python_path(const struct serve *serve, const struct launch_job *job) {
    struct docker_image image = {0};
    struct texts settings = {0};
    const char *path = job->image ? "" : launch_escape(cli_getenv("PYTHONPATH"));
    if (job->image && !docker_inspect(serve->options.image, &image))
        texts_add_all(&settings, image.Config.Env);
    texts_add_all(&settings, job->settings);
    ARRAY_EACH (setting, settings)
        if (cli_starts_with(*setting, "PYTHONPATH="))
            path = strchr(*setting, '=') + 1;
    return path;
}

static void add_key(const struct serve *serve, struct launch_job *job, const char *key) {
    const struct engine *engine = serve->options.engine;
    const char *home = job->image ? MOUNTED_HOME : launch_escape(on_head(serve, "home"));
    add_secret(job, engine->key_variable, key ? key : "");
    job->service->check.bearer = key;
    if (!engine->guard) {
        TEXTS_ADD(&job->head_arguments, engine->flags[ENGINE_FILE][0],
                  cli_format("%s/" KEY_FILE, home));
        return;
    }
    TEXTS_ADD(&job->settings,
              cli_format("PYTHONPATH=%s", cli_join(python_path(serve, job), ":", home)));
    TEXTS_ADD(&job->head_arguments, engine->guard);
}

/* The engine's home outlives it, so a restart finds the kernels that it has compiled. */
static void add_container(const struct serve *serve, struct launch_job *job) {
    job->image = serve->options.image;
    job->as_user = true;
    TEXTS_ADD(&job->docker_flags, "-v",
              cli_format("~/%s:" MOUNTED_MODEL ":ro", below_home(serve, "model")), "-v",
              cli_format("~/%s:" MOUNTED_HOME, below_home(serve, "home")));
    texts_add_all(&job->docker_flags, serve->options.docker_flags);
    TEXTS_ADD(&job->settings, "HOME=" MOUNTED_HOME);
}

struct launch_job serve_job(struct serve *serve, const char *key) {
    const struct serve_options *options = &serve->options;
    struct serve_question trial = serve_question_for(serve, true);
    struct launch_service service = {.check = {.port = options->port, .path = "/health"},
                                     .stuck_seconds = options->stuck_seconds,
                                     .at_boot = options->at_boot,
                                     .url = serve_url(serve)};
    if (!options->no_trial) {
        service.check.trial_path = trial.path;
        service.check.trial_body = trial.body;
    }
    struct launch_job job = {.remote = &serve->map.remote,
                             .name = options->name,
                             .network = options->network,
                             .fill = true,
                             .memory_floor = options->memory_floor,
                             .service = cli_copy(&service, sizeof service)};
    for (uint32_t rank = 0; rank < serve->count; rank++)
        *ARRAY_ADD(job.nodes) = serve->nodes[serve->split.order[rank]].remote;
    TEXTS_ADD(&job.uncache, cli_format("~/%s/.", below_home(serve, "model")));
    /* A hub's snapshot never changes, but a folder may be trained again. */
    if (!serve->model.repository)
        job.weights = cli_format("~/%s", below_home(serve, "model"));
    if (options->image)
        add_container(serve, &job);
    add_program(serve, &job.program);
    add_arguments(serve, &job);
    add_variables(serve, &job);
    if (options->lan)
        add_key(serve, &job, key);
    return job;
}
