#include "util/hf_config.h"

#include <math.h>
#include <string.h>

enum { NAMES_MAX = 9 };

/* Where a multimodal model keeps its language model, and where a model keeps its experts. */
static const char *const inner_names[] = {"thinker_config",  "text_config", "llm_config",
                                          "language_config", "ffn_config",  "moe"};

/* "top_k" is not among them: it is a setting for sampling. */
static const char *const size_names[][NAMES_MAX] = {
    [HF_LAYERS] = {"num_hidden_layers", "n_layer", "n_layers", "num_layers"},
    [HF_HIDDEN] = {"hidden_size", "d_model", "n_embd", "n_embed", "dim"},
    [HF_VOCAB] = {"padded_vocab_size", "vocab_size"},
    [HF_EXPERTS] = {"n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"},
    [HF_TOP_K] = {"num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_top_k",
                  "moe_topk", "moe_k", "top_k_experts"},
    [HF_HEADS] = {"num_attention_heads", "n_head", "n_heads", "num_heads"},
    [HF_KV_HEADS] = {"num_key_value_heads", "n_kv_heads", "num_kv_heads", "n_head_kv",
                     "multi_query_group_num", "num_attention_groups"},
};

/* Python writes these, and they are not JSON. No value that is read here can be one. */
static void blank_out(char *text, const char *word) {
    for (char *at = text; (at = strstr(at, word));) {
        memset(at, '0', strlen(word));
        memcpy(at, "0.", 2); // NOLINT(bugprone-not-null-terminated-result): in mid-text
    }
}

static const json_t *inner_of(const json_t *object) {
    for (size_t i = 0; i < COUNT_OF(inner_names); i++)
        if (json_is_object(json_object_get(object, inner_names[i])))
            return json_object_get(object, inner_names[i]);
    return NULL;
}

struct hf_config hf_config_parse(const char *path, char *text, size_t size) {
    struct hf_config config = {.path = path};
    json_error_t error;
    blank_out(text, "Infinity");
    blank_out(text, "NaN");
    const json_t *level =
        cli_json_keep(json_loadb(text, size, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error));
    if (!level)
        cli_refuse("%s is not JSON: line %d: %s", path, error.line, cli_printable(error.text));
    if (!json_is_object(level))
        cli_refuse("%s does not hold a JSON object", path);
    for (; level && config.depth < HF_CONFIG_DEPTH; level = inner_of(level))
        config.levels[config.depth++] = level;
    return config;
}

static const json_t *member(const json_t *object, const char *name) {
    const json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

const json_t *hf_config_find(const struct hf_config *config, const char *name) {
    const json_t *value = NULL;
    for (uint32_t level = config->depth; !value && level-- > 0;)
        value = member(config->levels[level], name);
    return value;
}

static uint32_t number_of(const struct hf_config *config, const char *name, const json_t *value,
                          uint32_t most) {
    double number = json_number_value(value);
    if (!json_is_number(value) || number < 0 || number > most || number != floor(number))
        cli_refuse("in %s, %s should be a whole number of at most %u", config->path, name, most);
    return (uint32_t)number;
}

uint32_t hf_config_number(const struct hf_config *config, const char *name, uint32_t most) {
    const json_t *value = hf_config_find(config, name);
    return value ? number_of(config, name, value, most) : 0;
}

/* Some models list a number for each layer or modality. */
uint32_t hf_config_size(const struct hf_config *config, enum hf_size size, uint32_t most) {
    for (uint32_t level = config->depth; level-- > 0;)
        for (const char *const *name = size_names[size]; *name; name++) {
            const json_t *value = member(config->levels[level], *name);
            if (json_is_array(value))
                value = json_array_get(value, 0);
            if (value)
                return number_of(config, *name, value, most);
        }
    /* A hybrid model may only list its layers. */
    size_t blocks = json_array_size(hf_config_find(config, "layers_block_type"));
    return size == HF_LAYERS && blocks <= most ? (uint32_t)blocks : 0;
}

const char *hf_config_type(const struct hf_config *config) {
    const json_t *type = hf_config_find(config, "dtype");
    const char *name = json_string_value(type ? type : hf_config_find(config, "torch_dtype"));
    return name ? name : "";
}
