/* One step of a model under vLLM: the calls that it makes, with nothing between them. */
#pragma once

#include "cmd/bench/trial.h"

/* In an uneven step, rank 0 has a prompt and each other rank decodes one sequence. */
enum step_batch { STEP_DECODE, STEP_PREFILL, STEP_UNEVEN, STEP_BATCHES };
extern const char *const step_batch_names[STEP_BATCHES];

/* What a call carries. The first two have the model's type. */
enum step_data { STEP_SUMMED, STEP_MOVED, STEP_FLOATS, STEP_INTS, STEP_LONGS, STEP_DATA_KINDS };
ncclDataType_t step_data_type(const struct bench_options *options, enum step_data data);

/* A call that the step makes `repeats` times. */
struct step_call {
    struct bench_row row;
    enum step_data data;
    uint32_t repeats;
    uint64_t cells, offset; /* in both of the rank's buffers */
};

struct step {
    enum model_mode mode;
    enum step_batch batch;
    uint32_t tokens;
    bool in_graph; /* its layers are replayed */
    struct ARRAY_OF(struct step_call) calls;
    uint64_t buffer_size;
    uint64_t total_calls, total_bytes; /* with the repeats */
};
struct steps ARRAY_OF(struct step);

/* step.c */

/* Those that the section times. */
struct steps step_list(const struct bench_options *options);

/* These take a trial for each of the step's calls. vLLM may capture the layers' calls in a graph,
 * and issues the tail's afresh in every step. */

bool step_has_layers(const struct step *step);
void step_issue_layers(const struct step *step, const struct trial *trials);
void step_issue_tail(const struct step *step, const struct trial *trials);
