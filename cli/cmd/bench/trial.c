#include "cmd/bench/trial.h"

enum {
    GUARD = 64, /* bytes after an output, which no call may touch */
    POISON = 0xa5,
    CELL_ALIGNMENT = 256,
};

uint64_t trial_cell_size(uint64_t bytes) {
    return ROUND_UP(bytes + GUARD, CELL_ALIGNMENT);
}

static size_t share_size(const struct trial *trial) {
    return trial->row->call.count * trial->pattern->type->size;
}

static uint32_t send_shares(const struct trial *trial) {
    return trial->row->operation->sends_shares ? trial->self->options->ranks : 1;
}

static uint32_t receive_shares(const struct trial *trial) {
    return trial->row->operation->source == SOURCE_EACH ? trial->self->options->ranks : 1;
}

static uint8_t *receive_cell(const struct trial *trial, uint64_t cell) {
    return trial->self->receive + trial->offset + cell * trial_cell_size(trial->row->bytes);
}

/* In place, the smaller buffer is this rank's share of the larger. */
static uint8_t *input_of(const struct trial *trial, uint64_t cell) {
    if (trial->place == BENCH_OUT_OF_PLACE)
        return trial->self->send + trial->offset + cell * trial_cell_size(trial->row->bytes);
    bool smaller = send_shares(trial) < receive_shares(trial);
    return receive_cell(trial, cell) + (smaller ? trial->self->rank * share_size(trial) : 0);
}

static uint8_t *output_of(const struct trial *trial, uint64_t cell) {
    bool smaller = trial->place == BENCH_IN_PLACE && receive_shares(trial) < send_shares(trial);
    return receive_cell(trial, cell) + (smaller ? trial->self->rank * share_size(trial) : 0);
}

void trial_fill(struct trial *trial) {
    struct bench_rank *self = trial->self;
    trial->seed = self->fills;
    self->fills += trial->cells;
    device_set(&self->device, receive_cell(trial, 0), POISON,
               trial->cells * trial_cell_size(trial->row->bytes));
    for (uint64_t cell = 0; cell < trial->cells; cell++) {
        uint8_t *bytes = device_edit(&self->device, input_of(trial, cell));
        struct pattern_share share = {self->rank, 0, trial->seed + cell, trial->row->call.count};
        for (; share.share < send_shares(trial); share.share++)
            pattern_write(trial->pattern, share, bytes + share.share * share_size(trial));
        device_commit(&self->device, input_of(trial, cell), send_shares(trial) * share_size(trial));
    }
}

static uint32_t source_table(const struct trial *trial, uint32_t share) {
    uint32_t ranks = trial->self->options->ranks;
    switch (trial->row->operation->source) {
    case SOURCE_ROOT:
        return (uint32_t)trial->row->call.root;
    case SOURCE_EACH:
        return share;
    case SOURCE_PREVIOUS:
        return (trial->self->rank + ranks - 1) % ranks;
    default:
        return ranks;
    }
}

/* Each rank describes its first wrong result itself, since a faulty library may lose the count. */
static void count_wrong(struct trial *trial, uint64_t wrong, const char *what) {
    struct bench_rank *self = trial->self;
    trial->wrong += wrong;
    if (!self->saw_wrong)
        cli_say("rank %u: wrong result from %s in %s of %ju bytes (%s, %s, %s place): %s",
                self->rank, trial->library->path, trial->row->operation->name, trial->row->bytes,
                trial->pattern->type->name, reduction_names[trial->row->reduction],
                trial->place == BENCH_IN_PLACE ? "in" : "out of", what);
    if (!self->saw_wrong && trial->row->reduction != REDUCTION_NONE &&
        setting_is(SETTING_PACK, "8bit"))
        cli_say("BRAID_PACK=8bit rounds large sums; to check those, add --data gaussian --error 5");
    self->saw_wrong = true;
}

static void verify_cell(struct trial *trial, uint64_t cell) {
    struct bench_rank *self = trial->self;
    const struct operation *operation = trial->row->operation;
    size_t start = (size_t)(output_of(trial, cell) - receive_cell(trial, cell));
    size_t end = trial->place == BENCH_IN_PLACE ? trial->row->bytes
                                                : receive_shares(trial) * share_size(trial);
    const uint8_t *bytes = device_read(&self->device, receive_cell(trial, cell), end + GUARD);
    uint64_t overrun = 0;
    for (size_t i = end; i < end + GUARD; i++)
        overrun += bytes[i] != POISON;
    if (overrun)
        count_wrong(trial, DIVIDE_UP(overrun, trial->pattern->type->size),
                    "it wrote past the end of the output");
    if (operation->only_to_root && trial->row->call.root != (int)self->rank)
        return;
    if (operation->skips_first_rank && self->rank == 0)
        return;

    for (uint32_t i = 0; i < receive_shares(trial); i++) {
        struct pattern_share share = {source_table(trial, i),
                                      operation->sends_shares ? self->rank : 0, trial->seed + cell,
                                      trial->row->call.count};
        struct pattern_mismatch first;
        char what[BASE_TEXT_MAX];
        uint64_t wrong =
            pattern_compare(trial->pattern, share, bytes + start + i * share_size(trial), &first);
        if (!wrong)
            continue;
        base_format(what, sizeof what, "element %zu is %#jx, and should be %#jx",
                    i * share.count + first.index, first.found, first.expected);
        count_wrong(trial, wrong, what);
    }
}

void trial_verify(struct trial *trial, uint64_t calls) {
    for (uint64_t cell = 0; cell < MIN(calls, trial->cells); cell++)
        verify_cell(trial, cell);
}

struct operation_call trial_call(const struct trial *trial, uint64_t cell) {
    struct operation_call call = trial->row->call;
    call.send = input_of(trial, cell);
    call.receive = output_of(trial, cell);
    call.op = trial->op;
    call.rank = (int)trial->self->rank;
    call.stream = trial->self->device.stream;
    return call;
}
