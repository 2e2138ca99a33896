/* The options that describe a model. */
#include "cmd/bench/model.h"

#include <string.h>

#include "cmd/bench/pattern.h"
#include "util/text.h"

const char *const model_mode_names[MODEL_MODES] = {"tensor_parallel", "pipeline_parallel",
                                                   "expert_parallel"};

enum { FIELD = 512, MODEL = FIELD + MODEL_FIELDS, ALREADY_READ, DECODE, PREFILL, EAGER };

static const struct argp_option flags[] = {
    {"model", MODEL, "PATH", 0, "A Hugging Face config.json, or its folder. Flags override it", 0},
    {"layers", FIELD + MODEL_LAYERS, "N", 0, "Layers", 0},
    {"hidden", FIELD + MODEL_HIDDEN, "N", 0, "The hidden size", 0},
    {"vocab", FIELD + MODEL_VOCAB, "N", 0, "Tokens in the vocabulary", 0},
    {"experts", FIELD + MODEL_EXPERTS, "N", 0, "Routed experts in a layer", 0},
    {"top-k", FIELD + MODEL_TOP_K, "N", 0, "Experts that each token goes to", 0},
    {"expert-layers", FIELD + MODEL_EXPERT_LAYERS, "N", 0, "Layers that have experts (all)", 0},
    {"decode", DECODE, "LIST", 0, "Sequences in each decode step to time (1,8,64)", 0},
    {"prefill", PREFILL, "LIST", 0, "Tokens in each prefill step to time (512,2048)", 0},
    {"eager", EAGER, 0, 0, "Use no CUDA graph for decode steps", 0},
    {"model-read", ALREADY_READ, "TYPE", OPTION_HIDDEN, 0, 0},
    {0},
};

static void take_batches(const struct argp_state *state, const char *option, char *list,
                         struct model_batches *batches) {
    for (const char *tokens; (tokens = strsep(&list, ","));) {
        if (batches->count == MODEL_BATCHES_MAX)
            argp_error(state, "%s takes at most %d numbers", option, MODEL_BATCHES_MAX);
        batches->tokens[batches->count++] =
            cli_option_number(state, option, tokens, 1, MODEL_TOKENS_MAX);
    }
}

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct model_options *model = state->input;
    if (key < FIELD || key > EAGER)
        return ARGP_ERR_UNKNOWN;
    model->has_flags = true;
    if (key < MODEL) {
        const struct model_field_form *form = &model_fields[key - FIELD];
        model->shape[key - FIELD] =
            cli_option_number(state, cli_format("--%s", form->flag), text, 1, form->most);
    } else if (key == MODEL) {
        model->path = text;
    } else if (key == ALREADY_READ) {
        model->is_read = true;
        model->is_half = strcmp(text, "half") == 0;
    } else if (key == DECODE) {
        take_batches(state, "--decode", text, &model->decode);
    } else if (key == PREFILL) {
        take_batches(state, "--prefill", text, &model->prefill);
    } else {
        model->eager = true;
    }
    return 0;
}

const struct argp model_argp = {.options = flags, .parser = on_option};

void model_add_mode(const struct argp_state *state, struct model_options *model,
                    enum model_mode mode) {
    for (uint32_t i = 0; i < model->mode_count; i++)
        if (model->modes[i] == mode)
            argp_error(state, "%s is listed twice", model_mode_names[mode]);
    model->modes[model->mode_count++] = mode;
}

static void demand_fields(const struct argp_state *state, const struct model_options *model,
                          enum model_mode mode) {
    static const bool needs[MODEL_MODES][MODEL_FIELDS] = {
        [MODEL_TENSOR] = {[MODEL_LAYERS] = true, [MODEL_HIDDEN] = true, [MODEL_VOCAB] = true},
        [MODEL_PIPELINE] = {[MODEL_HIDDEN] = true},
        [MODEL_EXPERT] = {[MODEL_LAYERS] = true, [MODEL_HIDDEN] = true, [MODEL_TOP_K] = true},
    };
    const char *missing = NULL;
    for (enum model_field field = 0; field < MODEL_FIELDS; field++)
        if (needs[mode][field] && !model->shape[field])
            missing = cli_join(missing, ", ", cli_format("--%s", model_fields[field].flag));
    if (!missing)
        return;
    if (!model->path)
        argp_error(state, "%s needs %s; or give --model", model_mode_names[mode], missing);
    else if (mode == MODEL_EXPERT && !model->shape[MODEL_EXPERTS] && !model->shape[MODEL_TOP_K])
        argp_error(state, "%s needs a mixture of experts, and %s names none; if it is one, give %s",
                   model_mode_names[mode], model->path, missing);
    else
        argp_error(state, "%s needs %s, which %s does not give", model_mode_names[mode], missing,
                   model->path);
}

static void demand_at_most(const struct argp_state *state, const struct model_options *model,
                           enum model_field part, enum model_field whole) {
    if (model->shape[whole] && model->shape[part] > model->shape[whole])
        argp_error(state, "--%s is %u, which is above the %u of --%s", model_fields[part].flag,
                   model->shape[part], model->shape[whole], model_fields[whole].flag);
}

void model_settle(const struct argp_state *state, struct model_options *model) {
    if (!model->mode_count && model->has_flags)
        argp_error(state, "a model's options go with %s, %s or %s", model_mode_names[0],
                   model_mode_names[1], model_mode_names[2]);
    if (model->path && !model->is_read)
        model_config_read(state, model);
    for (uint32_t i = 0; i < model->mode_count; i++)
        demand_fields(state, model, model->modes[i]);
    if (model->shape[MODEL_TOP_K] && !model->shape[MODEL_EXPERT_LAYERS])
        model->shape[MODEL_EXPERT_LAYERS] = model->shape[MODEL_LAYERS];
    demand_at_most(state, model, MODEL_TOP_K, MODEL_EXPERTS);
    demand_at_most(state, model, MODEL_EXPERT_LAYERS, MODEL_LAYERS);
    if (!model->decode.count && !model->prefill.count) {
        model->decode = (struct model_batches){3, {1, 8, 64}};
        model->prefill = (struct model_batches){2, {512, 2048}};
    }
}

void model_add_words(const struct model_options *model, struct run_words *words) {
    if (!model->path)
        return;
    run_words_add(words, model->is_half ? "--model-read=half" : "--model-read=bfloat16");
    for (enum model_field field = 0; field < MODEL_FIELDS; field++)
        if (model->shape[field])
            run_words_add(words,
                          cli_format("--%s=%u", model_fields[field].flag, model->shape[field]));
}

static uint64_t hash_numbers(uint64_t hash, const uint32_t *numbers, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        hash = pattern_mix(hash + numbers[i]);
    return pattern_mix(hash + count);
}

uint64_t model_hash(const struct model_options *model, uint64_t hash) {
    for (uint32_t i = 0; i < model->mode_count; i++)
        hash = pattern_mix(hash + model->modes[i]);
    hash = hash_numbers(hash + model->eager, model->shape, MODEL_FIELDS);
    hash = hash_numbers(hash, model->decode.tokens, model->decode.count);
    return hash_numbers(hash, model->prefill.tokens, model->prefill.count);
}
