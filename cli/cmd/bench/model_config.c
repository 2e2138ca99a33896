/* Reads a model's shape from a Hugging Face config.json. */
#include "cmd/bench/model.h"

#include <string.h>
#include <sys/stat.h>

#include "util/hf_config.h"

const struct model_field_form model_fields[MODEL_FIELDS] = {
    [MODEL_LAYERS] = {"layers", "layers", 1024},
    [MODEL_HIDDEN] = {"hidden", "hidden", 1 << 20},
    [MODEL_VOCAB] = {"vocab", "vocab", 1 << 24},
    [MODEL_EXPERTS] = {"experts", "experts", 1 << 16},
    [MODEL_TOP_K] = {"top-k", "top_k", 1024},
    [MODEL_EXPERT_LAYERS] = {"expert-layers", "expert_layers", 1024},
};

static struct hf_config load(const char *path) {
    struct stat status;
    size_t size = 0;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        path = cli_format("%s/config.json", path);
    char *text = cli_file_read(path, HF_CONFIG_MAX, &size);
    if (!text)
        cli_refuse("--model takes a config.json or its folder, and cannot read %s: %s", path,
                   strerror(errno));
    return hf_config_parse(path, text, size);
}

static uint32_t read_layer_count(const struct hf_config *config, const char *name) {
    return hf_config_number(config, name, model_fields[MODEL_LAYERS].most);
}

static bool lists(const json_t *layers, uint32_t layer) {
    JSON_EACH (each, layers)
        if (json_is_number(each) && json_number_value(each) == layer)
            return true;
    return false;
}

/* Whether the layer is at `place` in its period, if the file gives one. */
static bool is_at(const struct hf_config *config, const char *period_name, uint32_t layer,
                  uint32_t place) {
    uint32_t period = read_layer_count(config, period_name);
    return !period || layer % period == place % period;
}

static bool is_expert_block(const json_t *block) {
    return json_is_string(block) && strcmp(json_string_value(block), "moe") == 0;
}

/* Other hybrid models list only what stands in the place of attention. */
static bool lists_expert_blocks(const struct hf_config *config) {
    JSON_EACH (block, hf_config_find(config, "layers_block_type"))
        if (is_expert_block(block))
            return true;
    return false;
}

static bool has_experts(const struct hf_config *config, uint32_t layer) {
    const json_t *frequency = hf_config_find(config, "moe_layer_freq");
    const json_t *chosen = hf_config_find(config, "moe_layers");
    const char *kind =
        json_string_value(json_array_get(hf_config_find(config, "mlp_layer_types"), layer));
    const char *letters = json_string_value(hf_config_find(config, "hybrid_override_pattern"));
    if (letters)
        return layer < strlen(letters) && letters[layer] == 'E';
    if (lists_expert_blocks(config))
        return is_expert_block(json_array_get(hf_config_find(config, "layers_block_type"), layer));
    if (kind)
        return strcmp(kind, "dense") != 0;
    if (json_is_array(chosen))
        return lists(chosen, layer);
    if (json_is_array(frequency))
        return json_number_value(json_array_get(frequency, layer)) != 0;
    return layer >= read_layer_count(config, "first_k_dense_replace") &&
           layer >= read_layer_count(config, "num_dense_layers") &&
           layer >= read_layer_count(config, "moe_layer_start_index") &&
           !lists(hf_config_find(config, "mlp_only_layers"), layer) &&
           is_at(config, "moe_layer_freq", layer, 0) &&
           is_at(config, "decoder_sparse_step", layer + 1, 0) &&
           is_at(config, "interleave_moe_layer_step", layer + 1, 0) &&
           is_at(config, "expert_layer_period", layer,
                 read_layer_count(config, "expert_layer_offset"));
}

static uint32_t count_expert_layers(const struct hf_config *config, uint32_t layers) {
    uint32_t count = 0;
    for (uint32_t layer = 0; layer < layers; layer++)
        count += has_experts(config, layer);
    if (layers && !count)
        cli_refuse("by %s, none of the %u layers has experts; give --expert-layers", config->path,
                   layers);
    return count;
}

void model_config_read(struct model_options *model) {
    static const enum hf_size sizes[MODEL_EXPERT_LAYERS] = {[MODEL_LAYERS] = HF_LAYERS,
                                                            [MODEL_HIDDEN] = HF_HIDDEN,
                                                            [MODEL_VOCAB] = HF_VOCAB,
                                                            [MODEL_EXPERTS] = HF_EXPERTS,
                                                            [MODEL_TOP_K] = HF_TOP_K};
    struct hf_config config = load(model->path);
    uint32_t *shape = model->shape;
    for (enum model_field field = 0; field < MODEL_EXPERT_LAYERS; field++)
        if (!shape[field])
            shape[field] = hf_config_size(&config, sizes[field], model_fields[field].most);
    if (shape[MODEL_TOP_K] && !shape[MODEL_EXPERT_LAYERS])
        shape[MODEL_EXPERT_LAYERS] = count_expert_layers(&config, shape[MODEL_LAYERS]);
    /* vLLM runs a model of any other type, float32 included, in bfloat16. */
    model->is_half = strcmp(hf_config_type(&config), "float16") == 0;
}
