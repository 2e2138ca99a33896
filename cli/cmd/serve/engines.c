#include "cmd/serve/engines.h"

#include <ctype.h>
#include <string.h>

/* Each row follows the source of the version in its image. */
static const struct engine engines[] = {
    {.name = "vllm",
     .image = "vllm/vllm-openai:v0.26.0",
     .program = {"vllm", "serve"},
     .place = {"--nnodes={nodes}", "--node-rank={node}", "--master-addr={master}",
               "--master-port={port}"},
     .worker = "--headless",
     .fit_context = "--max-model-len=auto",
     .setting = "VLLM_NO_USAGE_STATS=1",
     .key_variable = "VLLM_API_KEY",
     .guard = "--middleware=braid_guard.RequireKey",
     .flags = {[ENGINE_TENSOR] = {"--tensor-parallel-size", "-tp"},
               [ENGINE_PIPELINE] = {"--pipeline-parallel-size", "-pp"},
               [ENGINE_REPLICAS] = {"--data-parallel-size", "-dp"},
               [ENGINE_SHARE] = {"--gpu-memory-utilization"},
               [ENGINE_CONTEXT] = {"--max-model-len"},
               [ENGINE_CACHE_TYPE] = {"--kv-cache-dtype"},
               [ENGINE_NAME] = {"--served-model-name"},
               [ENGINE_FILE] = {"--config"},
               [ENGINE_HOST] = {"--host", "--uds"},
               [ENGINE_PORT] = {"--port"},
               [ENGINE_SECRET] = {"--api-key", "--hf-token"},
               [ENGINE_PLACE] = {"--nnodes", "--node-rank", "--master-addr", "--master-port",
                                 "--headless"}}},
    {.name = "sglang",
     .image = "lmsysorg/sglang:v1.0.1",
     .program = {"python3", "-m", "sglang.launch_server", "--model-path"},
     .place = {"--nnodes={nodes}", "--node-rank={node}", "--dist-init-addr={master}:{port}"},
     .key_variable = "SGLANG_API_KEY", /* it reads the file; this has the key blanked in the log */
     .key_line = "api-key: ",
     .flags = {[ENGINE_TENSOR] = {"--tp-size", "--tensor-parallel-size", "--tp"},
               [ENGINE_PIPELINE] = {"--pp-size", "--pipeline-parallel-size"},
               [ENGINE_SHARE] = {"--mem-fraction-static"},
               [ENGINE_CONTEXT] = {"--context-length"},
               [ENGINE_CACHE_TYPE] = {"--kv-cache-dtype"},
               [ENGINE_NAME] = {"--served-model-name"},
               [ENGINE_FILE] = {"--config"},
               [ENGINE_HOST] = {"--host"},
               [ENGINE_PORT] = {"--port"},
               [ENGINE_SECRET] = {"--api-key", "--admin-api-key"},
               [ENGINE_PLACE] = {"--nnodes", "--node-rank", "--dist-init-addr"}}},
};

const struct engine *engine_named(const char *name) {
    struct texts names = {0};
    char *lower = cli_format("%s", name);
    for (char *at = lower; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    for (size_t i = 0; i < COUNT_OF(engines); i++)
        TEXTS_ADD(&names, engines[i].name);
    return &engines[cli_option_choice("engine", lower, names)];
}

struct texts engine_words(const char *const *list) {
    struct texts words = {0};
    for (; *list; list++)
        TEXTS_ADD(&words, *list);
    return words;
}

/* The name of a flag, in which vLLM takes '_' for '-'. */
static const char *name_in(const char *word) {
    char *name = cli_format("%.*s", (int)strcspn(word, "="), word);
    for (char *at = name; (at = strchr(at, '_'));)
        *at = '-';
    return name;
}

const char *engine_value(const struct engine *engine, struct texts arguments,
                         enum engine_flag flag) {
    struct texts spellings = engine_words(engine->flags[flag]);
    const char *value = NULL;
    for (uint32_t i = 0; i < arguments.count; i++) {
        const char *word = arguments.items[i];
        if (!ARRAY_FIND(spellings, name_in(word)))
            continue;
        if (strchr(word, '='))
            value = strchr(word, '=') + 1;
        else
            value = i + 1 < arguments.count ? arguments.items[i + 1] : "";
    }
    return value;
}

void engine_check(const struct engine *engine, struct texts arguments) {
    static const char *const cures[ENGINE_FLAGS] = {
        [ENGINE_HOST] = "the endpoint is on loopback, and --lan opens it, with a key",
        [ENGINE_PORT] = "give --port before the --",
        [ENGINE_SECRET] = "others can read them; --lan makes a key, and -e passes a token on",
        [ENGINE_PLACE] = "Braid gives each node its place"};
    ARRAY_EACH (word, arguments)
        for (enum engine_flag flag = ENGINE_HOST; flag < ENGINE_FLAGS; flag++)
            if (engine_value(engine, TEXTS_OF(*word), flag))
                cli_refuse("leave %s out of the engine's arguments: %s", name_in(*word),
                           cures[flag]);
}
