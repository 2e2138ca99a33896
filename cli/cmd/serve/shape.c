/* What a model's config says of its memory, and of how it can be split. */
#include "cmd/serve/model.h"

enum { LAYERS_MAX = 1024, HEADS_MAX = 1 << 12, WIDTH_MAX = 1 << 20, TOKENS_MAX = 1 << 30 };

static void add_divided(struct serve_shape *shape, const char *what, uint32_t count) {
    if (count)
        *ARRAY_ADD(shape->divided) = (struct serve_divided){what, count};
}

/* Quantized weights share a scale in blocks or groups, which a rank must hold whole. */
static uint32_t block_size(const struct hf_config *config) {
    const json_t *method = hf_config_find(config, "quantization_config");
    const json_t *block = json_array_get(json_object_get(method, "weight_block_size"), 0);
    double size = json_number_value(block ? block : json_object_get(method, "group_size"));
    return size >= 1 && size <= WIDTH_MAX ? (uint32_t)size : 1;
}

/* Some models list a width for each layer; the engine judges those. */
static uint32_t plain_number(const struct hf_config *config, const char *name, uint32_t most) {
    return json_is_number(hf_config_find(config, name)) ? hf_config_number(config, name, most) : 0;
}

static void list_divided(const struct hf_config *config, struct serve_shape *shape) {
    enum { VOCAB_PADDING = 64 };
    uint32_t block = block_size(config);
    add_divided(shape, "attention heads", shape->heads);
    ARRAY_EACH (name, TEXTS_OF("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads"))
        add_divided(shape, *name, plain_number(config, *name, HEADS_MAX));
    ARRAY_EACH (name, TEXTS_OF("intermediate_size", "moe_intermediate_size")) {
        uint32_t width = plain_number(config, *name, WIDTH_MAX);
        if (block > 1 && width % block == 0)
            add_divided(shape, cli_format("quantized blocks of %s", *name), width / block);
        else
            add_divided(shape, cli_format("columns of %s", *name), width);
    }
    add_divided(shape, "rows of the padded vocabulary",
                ROUND_UP(hf_config_size(config, HF_VOCAB, 1 << 24), VOCAB_PADDING));
}

/* Layers with a window or a recurrent state keep a bounded amount, which is left out. */
static uint32_t count_caching_layers(const struct hf_config *config, uint32_t layers) {
    const char *letters = json_string_value(hf_config_find(config, "hybrid_override_pattern"));
    const json_t *kinds = hf_config_find(config, "layer_types");
    uint32_t interval = plain_number(config, "full_attention_interval", LAYERS_MAX);
    uint32_t count = 0;
    for (; letters && *letters; letters++)
        count += *letters == '*';
    JSON_EACH (kind, kinds ? kinds : hf_config_find(config, "layers_block_type"))
        count += json_is_string(kind) && (strcmp(json_string_value(kind), "full_attention") == 0 ||
                                          strcmp(json_string_value(kind), "attention") == 0);
    if (!count)
        count = layers / MAX(interval, 1);
    return MIN(MAX(count, 1), layers);
}

static void read_cache(const struct hf_config *config, struct serve_shape *shape) {
    uint32_t latent = plain_number(config, "kv_lora_rank", WIDTH_MAX);
    uint32_t head = plain_number(config, "head_dim", WIDTH_MAX);
    uint32_t kv_heads = hf_config_size(config, HF_KV_HEADS, HEADS_MAX);
    shape->caching_layers = count_caching_layers(config, shape->layers);
    if (latent) { /* latent attention keeps one vector for all heads */
        shape->kv_heads = 1;
        shape->cached_numbers = latent + plain_number(config, "qk_rope_head_dim", WIDTH_MAX);
        return;
    }
    shape->kv_heads = kv_heads ? kv_heads : shape->heads;
    head = head ? head : hf_config_size(config, HF_HIDDEN, WIDTH_MAX) / shape->heads;
    shape->cached_numbers = 2 * MAX(head, 1);
}

int serve_shape_read(const struct serve_model *model, struct serve_shape *shape) {
    const struct hf_config *config = &model->config;
    /* Engines load float32 as 16 bits. */
    bool halved = strcmp(hf_config_type(config), "float32") == 0 &&
                  !hf_config_find(config, "quantization_config");
    *shape = (struct serve_shape){.layers = hf_config_size(config, HF_LAYERS, LAYERS_MAX),
                                  .heads = hf_config_size(config, HF_HEADS, HEADS_MAX),
                                  .weights = model->weight_bytes / (halved ? 2 : 1)};
    if (!shape->layers)
        return CLI_FAIL(CLI_FAULT,
                        "%s gives no number of layers, so it is no language model's; "
                        "`braid run` starts an engine by hand",
                        config->path);
    shape->heads = MAX(shape->heads, 1); /* a model without attention is split by layers */
    ARRAY_EACH (name, TEXTS_OF("max_position_embeddings", "n_positions", "max_seq_len"))
        shape->context = MAX(shape->context, plain_number(config, *name, TOKENS_MAX));
    read_cache(config, shape);
    list_divided(config, shape);
    return CLI_OK;
}
