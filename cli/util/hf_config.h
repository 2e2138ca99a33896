/* Reads a Hugging Face config.json. What is wrong with one ends the command as wrong usage. */
#pragma once

#include "util/options.h"

enum { HF_CONFIG_MAX = 64 << 20, HF_CONFIG_DEPTH = 4 };

/* The file's object, and those within it that lead to the language model. */
struct hf_config {
    const char *path; /* for messages */
    const json_t *levels[HF_CONFIG_DEPTH];
    uint32_t depth;
};

/* The sizes for which each family of models has its own name. */
enum hf_size { HF_LAYERS, HF_HIDDEN, HF_VOCAB, HF_EXPERTS, HF_TOP_K, HF_HEADS, HF_KV_HEADS };

/* It changes the text. */
struct hf_config hf_config_parse(const char *path, char *text, size_t size);
/* The innermost value of that name, or NULL. */
const json_t *hf_config_find(const struct hf_config *config, const char *name);
/* These give 0 if the file does not tell. */
uint32_t hf_config_number(const struct hf_config *config, const char *name, uint32_t most);
uint32_t hf_config_size(const struct hf_config *config, enum hf_size size, uint32_t most);
/* The type of the weights, such as "bfloat16"; or "". */
const char *hf_config_type(const struct hf_config *config);
