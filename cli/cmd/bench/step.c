/* Which calls vLLM 0.26 makes in a step, and in what order. */
#include "cmd/bench/step.h"

/* vLLM pads the vocabulary before it shares it among the ranks. */
enum { VOCAB_PADDING = 64 };
/* A stage hands on the hidden states and the residual. */
enum { STAGE_TENSORS = 2 };
/* A token goes to its experts with its hidden states, the experts' weights and their numbers. */
enum { ROUTED_TENSORS = 3 };

const char *const step_batch_names[STEP_BATCHES] = {"decode", "prefill", "uneven"};

/* step_issue_tail makes its two halves. */
static const struct operation next_stage = {"send and receive", .source = SOURCE_PREVIOUS,
                                            .skips_first_rank = true};

ncclDataType_t step_data_type(const struct bench_options *options, enum step_data data) {
    static const ncclDataType_t types[] = {
        [STEP_FLOATS] = ncclFloat32, [STEP_INTS] = ncclInt32, [STEP_LONGS] = ncclInt64};
    return data <= STEP_MOVED ? (ncclDataType_t)options->type : types[data];
}

struct recipe {
    const struct operation *operation;
    enum step_data data;
    uint64_t count;
    uint32_t repeats;
    uint32_t root;
};

static void add(const struct bench_options *options, struct step *step, struct recipe recipe) {
    ncclDataType_t type = step_data_type(options, recipe.data);
    uint32_t shares = operation_has_shares(recipe.operation) ? options->ranks : 1;
    uint64_t bytes = recipe.count * element_types[type].size * shares;
    uint64_t cells = MIN(recipe.repeats, MAX(TRIAL_ROOM / trial_cell_size(bytes), 2));
    *ARRAY_ADD(step->calls) = (struct step_call){
        .row = {.operation = recipe.operation,
                .call = {.count = recipe.count,
                         .type = type,
                         .root = (int)recipe.root,
                         .ranks = (int)options->ranks},
                .reduction = recipe.data == STEP_SUMMED ? REDUCTION_SUM : REDUCTION_NONE,
                .bytes = bytes},
        .data = recipe.data,
        .repeats = recipe.repeats,
        .cells = cells,
        .offset = step->buffer_size};
    step->buffer_size += cells * trial_cell_size(bytes);
    step->total_calls += recipe.repeats;
    step->total_bytes += recipe.repeats * bytes;
}

static uint64_t sequences_of(const struct step *step) {
    return step->batch == STEP_DECODE ? step->tokens : 1;
}

/* Sums after the embedding, and after each layer's attention and MLP. Then each sequence's logits.
 */
static void add_tensor_parallel(const struct bench_options *options, struct step *step) {
    const uint32_t *shape = options->model.shape;
    uint64_t states = (uint64_t)step->tokens * shape[MODEL_HIDDEN];
    uint64_t logits = DIVIDE_UP(ROUND_UP(shape[MODEL_VOCAB], VOCAB_PADDING), options->ranks);
    add(options, step,
        (struct recipe){&operations[OPERATION_ALL_REDUCE], STEP_SUMMED, states,
                        .repeats = 2 * shape[MODEL_LAYERS] + 1});
    add(options, step,
        (struct recipe){&operations[OPERATION_ALL_GATHER], STEP_MOVED, sequences_of(step) * logits,
                        .repeats = 1});
}

/* The last stage tells the others each sequence's new token, and then two counts. */
static void add_pipeline_parallel(const struct bench_options *options, struct step *step) {
    const struct operation *broadcast = &operations[OPERATION_BROADCAST];
    uint64_t states = (uint64_t)step->tokens * options->model.shape[MODEL_HIDDEN];
    uint32_t last = options->ranks - 1;
    add(options, step, (struct recipe){&next_stage, STEP_MOVED, states, .repeats = STAGE_TENSORS});
    add(options, step, (struct recipe){broadcast, STEP_LONGS, sequences_of(step), 1, last});
    add(options, step, (struct recipe){broadcast, STEP_INTS, 2 * sequences_of(step), 1, last});
}

/* Batches of one size are gathered and scattered. Others take a call for each rank. */
static void add_expert_parallel(const struct bench_options *options, struct step *step) {
    const uint32_t *shape = options->model.shape;
    bool even = step->batch != STEP_UNEVEN;
    const struct operation *dispatch =
        &operations[even ? OPERATION_ALL_GATHER : OPERATION_BROADCAST];
    const struct operation *combine =
        &operations[even ? OPERATION_REDUCE_SCATTER : OPERATION_REDUCE];
    const struct recipe for_a_token[ROUTED_TENSORS + 1] = {
        {dispatch, STEP_MOVED, .count = shape[MODEL_HIDDEN]},
        {dispatch, STEP_FLOATS, .count = shape[MODEL_TOP_K]},
        {dispatch, STEP_INTS, .count = shape[MODEL_TOP_K]},
        {combine, STEP_SUMMED, .count = shape[MODEL_HIDDEN]},
    };
    for (size_t i = 0; i < COUNT_OF(for_a_token); i++) {
        for (uint32_t root = 0; root < (even ? 1 : options->ranks); root++) {
            struct recipe recipe = for_a_token[i];
            recipe.count *= root == 0 ? step->tokens : 1;
            recipe.repeats = shape[MODEL_EXPERT_LAYERS];
            recipe.root = root;
            add(options, step, recipe);
        }
    }
}

/* vLLM pads batches to one size where it replays a graph, so only a prefill is ever uneven. */
static bool is_timed(const struct bench_options *options, const struct step *step) {
    return step->batch != STEP_UNEVEN ||
           (step->mode == MODEL_EXPERT && step->tokens > 1 && options->ranks > 1);
}

struct steps step_list(const struct bench_options *options) {
    static void (*const adders[MODEL_MODES])(const struct bench_options *, struct step *) = {
        add_tensor_parallel, add_pipeline_parallel, add_expert_parallel};
    const struct model_options *model = &options->model;
    struct steps steps = {0};
    for (uint32_t i = 0; i < model->mode_count; i++) {
        for (enum step_batch batch = 0; batch < STEP_BATCHES; batch++) {
            const struct model_batches *sizes =
                batch == STEP_DECODE ? &model->decode : &model->prefill;
            for (uint32_t j = 0; j < sizes->count; j++) {
                struct step step = {model->modes[i], batch, .tokens = sizes->tokens[j]};
                if (is_timed(options, &step))
                    *ARRAY_ADD(steps) = step;
            }
        }
    }
    ARRAY_EACH (step, steps)
        adders[step->mode](options, step);
    return steps;
}

static void issue(const struct trial *trial, uint32_t repeat) {
    struct operation_call call = trial_call(trial, repeat % trial->cells);
    trial->row->operation->issue(trial->library, &call);
}

static void issue_group(const struct trial *trials, uint32_t count, uint32_t layer) {
    if (count > 1)
        LIBRARY_CALL(trials->library, ncclGroupStart, );
    for (uint32_t i = 0; i < count; i++)
        issue(&trials[i], layer);
    if (count > 1)
        LIBRARY_CALL(trials->library, ncclGroupEnd, );
}

static void issue_stage(const struct trial *trial) {
    const struct library *library = trial->library;
    int rank = (int)trial->self->rank;
    for (uint32_t i = 0; rank > 0 && i < STAGE_TENSORS; i++) {
        struct operation_call call = trial_call(trial, i);
        LIBRARY_CALL(library, ncclRecv, call.receive, call.count, call.type, rank - 1,
                     library->comm, call.stream);
    }
    for (uint32_t i = 0; rank + 1 < trial->row->call.ranks && i < STAGE_TENSORS; i++) {
        struct operation_call call = trial_call(trial, i);
        LIBRARY_CALL(library, ncclSend, call.send, call.count, call.type, rank + 1, library->comm,
                     call.stream);
    }
}

bool step_has_layers(const struct step *step) {
    return step->mode != MODEL_PIPELINE;
}

void step_issue_layers(const struct step *step, const struct trial *trials) {
    uint32_t combines = step->calls.count / (ROUTED_TENSORS + 1);
    uint32_t dispatches = ROUTED_TENSORS * combines;
    for (uint32_t i = 0; step_has_layers(step) && i < step->calls.items->repeats; i++) {
        if (step->mode == MODEL_TENSOR) {
            issue(trials, i);
        } else {
            issue_group(trials, dispatches, i);
            issue_group(trials + dispatches, combines, i);
        }
    }
}

void step_issue_tail(const struct step *step, const struct trial *trials) {
    if (step->mode == MODEL_PIPELINE)
        issue_stage(trials);
    for (uint32_t i = 1; step->mode != MODEL_EXPERT && i < step->calls.count; i++)
        issue(&trials[i], 0);
}
