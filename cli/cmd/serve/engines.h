/* All that Braid knows of each engine. */
#pragma once

#include "util/options.h"

enum engine_flag {
    /* Braid chooses these unless the user's arguments do, and its sums follow the user's. */
    ENGINE_TENSOR,
    ENGINE_PIPELINE,
    ENGINE_REPLICAS, /* copies of the model, each on nodes of its own */
    ENGINE_SHARE,    /* of the memory */
    ENGINE_CONTEXT,
    ENGINE_CACHE_TYPE,
    ENGINE_NAME,
    ENGINE_FILE, /* of more arguments */
    /* These are Braid's alone. */
    ENGINE_HOST,
    ENGINE_PORT,
    ENGINE_SECRET,
    ENGINE_PLACE,
    ENGINE_FLAGS
};

enum { ENGINE_WORDS_MAX = 6 };

/* Lists end at a NULL. */
struct engine {
    const char *name, *image;
    const char *program[ENGINE_WORDS_MAX]; /* the model's folder follows */
    const char *place[ENGINE_WORDS_MAX];   /* on several nodes; with the launcher's fields */
    const char *worker;                    /* for every rank but 0; or NULL */
    const char *fit_context;               /* shortens the context to what fits; or NULL */
    const char *setting;                   /* NAME=VALUE; or NULL */
    const char *key_variable;
    /* With a key, it has one of these. */
    const char *guard;    /* the flag that loads braid_guard.py */
    const char *key_line; /* what precedes the key in a file for ENGINE_FILE */
    const char *flags[ENGINE_FLAGS][ENGINE_WORDS_MAX]; /* Braid writes the first spelling */
};

/* Ends the command if there is none. */
const struct engine *engine_named(const char *name);
struct texts engine_words(const char *const *list);
/* The value that the arguments give a flag, "" if it has none; or NULL if they lack the flag. */
const char *engine_value(const struct engine *engine, struct texts arguments,
                         enum engine_flag flag);
/* Ends the command if the arguments have a flag that is Braid's alone. */
void engine_check(const struct engine *engine, struct texts arguments);
