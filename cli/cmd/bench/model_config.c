/* Reads a model's shape from a Hugging Face config.json. Each family of models has its own names.
 */
#include "cmd/bench/model.h"

#include <math.h>
#include <string.h>
#include <sys/stat.h>

const struct model_field_form model_fields[MODEL_FIELDS] = {
    [MODEL_LAYERS] = {"layers", "layers", 1024},
    [MODEL_HIDDEN] = {"hidden", "hidden", 1 << 20},
    [MODEL_VOCAB] = {"vocab", "vocab", 1 << 24},
    [MODEL_EXPERTS] = {"experts", "experts", 1 << 16},
    [MODEL_TOP_K] = {"top-k", "top_k", 1024},
    [MODEL_EXPERT_LAYERS] = {"expert-layers", "expert_layers", 1024},
};

enum { FILE_MAX = 64 << 20, DEPTH_MAX = 4, NAMES_MAX = 9 };

/* Where a multimodal model keeps its language model, and where a model keeps its experts. */
static const char *const inner_names[] = {"thinker_config",  "text_config", "llm_config",
                                          "language_config", "ffn_config",  "moe"};

/* "top_k" is not among them: it is a setting for sampling. */
static const char *const field_names[MODEL_FIELDS][NAMES_MAX] = {
    [MODEL_LAYERS] = {"num_hidden_layers", "n_layer", "n_layers", "num_layers"},
    [MODEL_HIDDEN] = {"hidden_size", "d_model", "n_embd", "n_embed", "dim"},
    [MODEL_VOCAB] = {"padded_vocab_size", "vocab_size"},
    [MODEL_EXPERTS] = {"n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"},
    [MODEL_TOP_K] = {"num_experts_per_tok", "num_experts_per_token", "experts_per_token",
                     "moe_top_k", "moe_topk", "moe_k", "top_k_experts"},
};

/* The file's object, and those within it that lead to the language model. */
struct config {
    const char *path;
    const json_t *levels[DEPTH_MAX];
    uint32_t depth;
};

/* Python writes these, and they are not JSON. No value that is read here can be one. */
static void blank_out(char *text, const char *word) {
    for (char *at = text; (at = strstr(at, word));) {
        memset(at, '0', strlen(word));
        memcpy(at, "0.", 2); // NOLINT(bugprone-not-null-terminated-result): in mid-text
    }
}

static json_t *load(struct config *config) {
    struct stat status;
    size_t size = 0;
    if (stat(config->path, &status) == 0 && S_ISDIR(status.st_mode))
        config->path = cli_format("%s/config.json", config->path);
    char *text = cli_file_read(config->path, FILE_MAX, &size);
    if (!text)
        cli_refuse("--model takes a config.json or its folder, and cannot read %s: %s",
                   config->path, strerror(errno));
    blank_out(text, "Infinity");
    blank_out(text, "NaN");
    json_error_t error;
    json_t *root = json_loadb(text, size, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
    if (!root)
        cli_refuse("%s is not JSON: line %d: %s", config->path, error.line,
                   cli_printable(error.text));
    if (!json_is_object(root))
        cli_refuse("%s does not hold a JSON object", config->path);
    return cli_json_keep(root);
}

static const json_t *inner_of(const json_t *object) {
    for (size_t i = 0; i < COUNT_OF(inner_names); i++)
        if (json_is_object(json_object_get(object, inner_names[i])))
            return json_object_get(object, inner_names[i]);
    return NULL;
}

static const json_t *member(const json_t *object, const char *name) {
    const json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

/* The innermost prevails. */
static const json_t *find(const struct config *config, const char *name) {
    const json_t *value = NULL;
    for (uint32_t level = config->depth; !value && level-- > 0;)
        value = member(config->levels[level], name);
    return value;
}

static uint32_t number_of(const struct config *config, const char *name, const json_t *value,
                          uint32_t most) {
    double number = json_number_value(value);
    if (!json_is_number(value) || number < 0 || number > most || number != floor(number))
        cli_refuse("in %s, %s should be a whole number of at most %u", config->path, name, most);
    return (uint32_t)number;
}

/* 0 if the file does not tell. Some models list a number for each layer or modality. */
static uint32_t read_field(const struct config *config, enum model_field field) {
    for (uint32_t level = config->depth; level-- > 0;)
        for (const char *const *name = field_names[field]; *name; name++) {
            const json_t *value = member(config->levels[level], *name);
            if (json_is_array(value))
                value = json_array_get(value, 0);
            if (value)
                return number_of(config, *name, value, model_fields[field].most);
        }
    return 0;
}

static uint32_t read_layer_count(const struct config *config, const char *name) {
    const json_t *value = find(config, name);
    return value ? number_of(config, name, value, model_fields[MODEL_LAYERS].most) : 0;
}

static bool lists(const json_t *layers, uint32_t layer) {
    JSON_EACH (each, layers)
        if (json_is_number(each) && json_number_value(each) == layer)
            return true;
    return false;
}

/* Whether the layer is at `place` in its period, if the file gives one. */
static bool is_at(const struct config *config, const char *period_name, uint32_t layer,
                  uint32_t place) {
    uint32_t period = read_layer_count(config, period_name);
    return !period || layer % period == place % period;
}

static bool is_expert_block(const json_t *block) {
    return json_is_string(block) && strcmp(json_string_value(block), "moe") == 0;
}

/* Other hybrid models list only what stands in the place of attention. */
static bool lists_expert_blocks(const struct config *config) {
    JSON_EACH (block, find(config, "layers_block_type"))
        if (is_expert_block(block))
            return true;
    return false;
}

static bool has_experts(const struct config *config, uint32_t layer) {
    const json_t *frequency = find(config, "moe_layer_freq");
    const json_t *chosen = find(config, "moe_layers");
    const char *kind = json_string_value(json_array_get(find(config, "mlp_layer_types"), layer));
    const char *letters = json_string_value(find(config, "hybrid_override_pattern"));
    if (letters)
        return layer < strlen(letters) && letters[layer] == 'E';
    if (lists_expert_blocks(config))
        return is_expert_block(json_array_get(find(config, "layers_block_type"), layer));
    if (kind)
        return strcmp(kind, "dense") != 0;
    if (json_is_array(chosen))
        return lists(chosen, layer);
    if (json_is_array(frequency))
        return json_number_value(json_array_get(frequency, layer)) != 0;
    return layer >= read_layer_count(config, "first_k_dense_replace") &&
           layer >= read_layer_count(config, "num_dense_layers") &&
           layer >= read_layer_count(config, "moe_layer_start_index") &&
           !lists(find(config, "mlp_only_layers"), layer) &&
           is_at(config, "moe_layer_freq", layer, 0) &&
           is_at(config, "decoder_sparse_step", layer + 1, 0) &&
           is_at(config, "interleave_moe_layer_step", layer + 1, 0) &&
           is_at(config, "expert_layer_period", layer,
                 read_layer_count(config, "expert_layer_offset"));
}

static uint32_t count_expert_layers(const struct config *config, uint32_t layers) {
    uint32_t count = 0;
    for (uint32_t layer = 0; layer < layers; layer++)
        count += has_experts(config, layer);
    if (layers && !count)
        cli_refuse("by %s, none of the %u layers has experts; give --expert-layers", config->path,
                   layers);
    return count;
}

/* vLLM runs a model of any other type, float32 included, in bfloat16. */
static bool is_half(const struct config *config) {
    const json_t *type = find(config, "dtype");
    const char *name = json_string_value(type ? type : find(config, "torch_dtype"));
    return name && strcmp(name, "float16") == 0;
}

void model_config_read(struct model_options *model) {
    struct config config = {.path = model->path};
    const json_t *level = load(&config);
    for (; level && config.depth < DEPTH_MAX; level = inner_of(level))
        config.levels[config.depth++] = level;

    uint32_t *shape = model->shape;
    for (enum model_field field = 0; field < MODEL_EXPERT_LAYERS; field++)
        if (!shape[field])
            shape[field] = read_field(&config, field);
    size_t blocks = json_array_size(find(&config, "layers_block_type"));
    if (!shape[MODEL_LAYERS] && blocks <= model_fields[MODEL_LAYERS].most)
        shape[MODEL_LAYERS] = (uint32_t)blocks;
    if (shape[MODEL_TOP_K] && !shape[MODEL_EXPERT_LAYERS])
        shape[MODEL_EXPERT_LAYERS] = count_expert_layers(&config, shape[MODEL_LAYERS]);
    model->is_half = is_half(&config);
}
