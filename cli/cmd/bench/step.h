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
    struct step_call *calls;
    uint32_t call_count;
    uint64_t buffer_size;
    uint64_t total_calls, total_bytes; /* with the repeats */
};

/* step.c */

/* Makes the section's step of that number, or returns false after the last. Free its `calls`. */
bool step_make(const struct bench_options *options, uint32_t index, struct step *step);

struct step_needs {
    uint64_t buffer, largest_call;
};
/* The most that any of the section's steps needs. */
struct step_needs step_needs(const struct bench_options *options);

/* These take a trial for each of the step's calls. vLLM may capture the layers' calls in a graph,
 * and issues the tail's afresh in every step. */

bool step_has_layers(const struct step *step);
void step_issue_layers(const struct step *step, const struct trial *trials);
void step_issue_tail(const struct step *step, const struct trial *trials);

/* step_measure.c: times, checks and reports all the section's steps. All ranks call it together. */

void step_run_all(struct bench_rank *self, struct bench_report *report);

/* step_report.c, on rank 0 alone */

void step_report_heading(const struct bench_report *report);
/* `row` has the figures, as out of place, and the iterations. */
void step_report_row(struct bench_report *report, const struct step *step, bool in_graph,
                     const struct bench_row *row);
