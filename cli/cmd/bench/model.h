/* A model's shape, and which of its steps to time: from flags, and from a config.json. */
#pragma once

#include "util/options.h"

enum model_mode { MODEL_TENSOR, MODEL_PIPELINE, MODEL_EXPERT, MODEL_MODES };
extern const char *const model_mode_names[MODEL_MODES];

/* In the order in which a config.json is read. */
enum model_field {
    MODEL_LAYERS,
    MODEL_HIDDEN,
    MODEL_VOCAB,
    MODEL_EXPERTS,
    MODEL_TOP_K,
    MODEL_EXPERT_LAYERS,
    MODEL_FIELDS
};

struct model_field_form {
    const char *flag; /* without the dashes */
    const char *key;  /* in the report */
    uint32_t most;
};
extern const struct model_field_form model_fields[MODEL_FIELDS];

enum { MODEL_BATCHES_MAX = 16, MODEL_TOKENS_MAX = 1 << 20 };

struct model_batches {
    uint32_t count;
    uint32_t tokens[MODEL_BATCHES_MAX];
};

struct model_options {
    uint32_t mode_count;
    enum model_mode modes[MODEL_MODES];
    uint32_t shape[MODEL_FIELDS]; /* 0 where unknown */
    bool is_half;                 /* the config.json says float16 */
    const char *path;             /* as given to --model; or NULL */
    const char *read_as;          /* its type, if the command that started this one has read it */
    struct model_batches decode, prefill;
    bool eager;
};

/* model.c */

/* Reads the file and sets the defaults. What is missing or wrong ends the command. */
void model_settle(struct model_options *model);
/* Flags that give other hosts the shape, so that they need no file. */
void model_add_words(const struct model_options *model, struct texts *words);

/* model_config.c: fills in what no flag has given, as far as the file tells. */

void model_config_read(struct model_options *model);
