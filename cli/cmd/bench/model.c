/* What a model's steps need of its shape. */
#include "cmd/bench/model.h"

const char *const model_mode_names[MODEL_MODES] = {"tensor_parallel", "pipeline_parallel",
                                                   "expert_parallel"};

static void demand_fields(const struct model_options *model, enum model_mode mode) {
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
        cli_refuse("%s needs %s; or give --model", model_mode_names[mode], missing);
    if (mode == MODEL_EXPERT && !model->shape[MODEL_EXPERTS] && !model->shape[MODEL_TOP_K])
        cli_refuse("%s needs a mixture of experts, and %s names none; if it is one, give %s",
                   model_mode_names[mode], model->path, missing);
    cli_refuse("%s needs %s, which %s does not give", model_mode_names[mode], missing, model->path);
}

static void demand_at_most(const struct model_options *model, enum model_field part,
                           enum model_field whole) {
    if (model->shape[whole] && model->shape[part] > model->shape[whole])
        cli_refuse("--%s is %u, which is above the %u of --%s", model_fields[part].flag,
                   model->shape[part], model->shape[whole], model_fields[whole].flag);
}

void model_settle(struct model_options *model) {
    if (model->read_as)
        model->is_half = strcmp(model->read_as, "half") == 0;
    else if (model->path)
        model_config_read(model);
    for (uint32_t i = 0; i < model->mode_count; i++)
        demand_fields(model, model->modes[i]);
    if (model->shape[MODEL_TOP_K] && !model->shape[MODEL_EXPERT_LAYERS])
        model->shape[MODEL_EXPERT_LAYERS] = model->shape[MODEL_LAYERS];
    demand_at_most(model, MODEL_TOP_K, MODEL_EXPERTS);
    demand_at_most(model, MODEL_EXPERT_LAYERS, MODEL_LAYERS);
    if (!model->decode.count && !model->prefill.count) {
        model->decode = (struct model_batches){3, {1, 8, 64}};
        model->prefill = (struct model_batches){2, {512, 2048}};
    }
}

void model_add_words(const struct model_options *model, struct texts *words) {
    if (!model->path)
        return;
    TEXTS_ADD(words, model->is_half ? "--model-read=half" : "--model-read=bfloat16");
    for (enum model_field field = 0; field < MODEL_FIELDS; field++)
        if (model->shape[field])
            TEXTS_ADD(words, cli_format("--%s=%u", model_fields[field].flag, model->shape[field]));
}
