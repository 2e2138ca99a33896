/* The ranks' buffers: what each range holds, who touched it, and what it should hold in the end. */
#include "plan/check/checker.h"

#include <stdlib.h>

enum { ELEMENT_MAX = 8 };

/* Where a byte of the input lies in the output, or the nearest end of that. */
static uint64_t input_in_output(const struct plan_buffers *buffers, uint64_t at) {
    uint64_t both = at + buffers->input_at;
    return MIN(both - MIN(both, buffers->output_at), buffers->output);
}

static bool add_cut(struct check_rank *rank, uint64_t at) {
    if (!RESERVE(rank->cells, rank->cell_capacity, rank->cell_count + 1))
        return false;
    rank->cells[rank->cell_count++] = (struct check_cell){
        .start = at, .value = {0, CHECK_NONE}, .writer = CHECK_NONE, .readers = CHECK_NONE};
    return true;
}

static bool cut_step(struct checker *checker, uint32_t r, const struct plan_lane *lane,
                     const struct plan_step *step) {
    struct check_rank *rank = &checker->ranks[r];
    for (uint32_t i = 0; step->bytes && i < step->sources + step->destinations; i++) {
        const struct plan_operand *operand =
            &checker->schedules[r].operands[step->first_operand + i];
        bool input = operand->place == PLAN_INPUT;
        if (operand->place == PLAN_PORT || (input && !checker->calls[r].in_place))
            continue;
        for (uint64_t done = 0; done < step->bytes + lane->chunk_bytes; done += lane->chunk_bytes) {
            uint64_t at = operand->at + MIN(done, step->bytes);
            if (!add_cut(rank, input ? input_in_output(&rank->buffers, at) : at))
                return false;
        }
    }
    return true;
}

static int compare_cells(const void *a, const void *b) {
    uint64_t left = ((const struct check_cell *)a)->start;
    uint64_t right = ((const struct check_cell *)b)->start;
    return (left > right) - (left < right);
}

static bool cut_output(struct checker *checker, uint32_t r) {
    const struct plan_schedule *schedule = &checker->schedules[r];
    struct check_rank *rank = &checker->ranks[r];
    bool good = add_cut(rank, rank->buffers.output);
    for (uint64_t at = 0; good && at < rank->buffers.output; at += checker->calls[r].bytes)
        good = add_cut(rank, at);
    for (uint32_t l = 0; l < schedule->lane_count; l++) {
        const struct plan_lane *lane = &schedule->lanes[l];
        for (uint32_t s = 0; good && s < lane->steps; s++)
            good = cut_step(checker, r, lane, &schedule->steps[lane->first_step + s]);
    }
    return good;
}

bool check_memory_open(struct checker *checker, uint32_t r) {
    struct check_rank *rank = &checker->ranks[r];
    const struct plan_buffers *buffers = &rank->buffers;
    if (!cut_output(checker, r))
        return CHECK_FAIL_MEMORY(checker);
    qsort(rank->cells, rank->cell_count, sizeof *rank->cells, compare_cells);
    uint32_t last = 0;
    for (uint32_t i = 1; i < rank->cell_count; i++)
        if (rank->cells[i].start != rank->cells[last].start)
            rank->cells[++last] = rank->cells[i];
    rank->cell_count = last;
    for (uint32_t i = 0; i < last && checker->calls[r].in_place; i++) {
        /* Before the input's start, this wraps round. */
        uint64_t origin = rank->cells[i].start + buffers->output_at - buffers->input_at;
        if (origin < buffers->input)
            rank->cells[i].value = (struct check_value){origin, r};
    }
    return true;
}

static struct check_cell *cell_at(const struct check_rank *rank, uint64_t at) {
    uint32_t low = 0, high = rank->cell_count;
    while (low < high) {
        uint32_t middle = (low + high + 1) / 2;
        if (rank->cells[middle].start <= at)
            low = middle;
        else
            high = middle - 1;
    }
    return &rank->cells[low];
}

static bool note_read(struct checker *checker, struct check_cell *cell) {
    return check_order(checker, cell->writer, "writes") &&
           check_list_add(checker, &cell->readers, checker->running);
}

static bool read_input(struct checker *checker, uint32_t r, uint64_t at, uint32_t bytes) {
    const struct check_rank *rank = &checker->ranks[r];
    if (checker->reduces && at % checker->calls[r].bytes % ELEMENT_MAX)
        return CHECK_FAIL(checker, "it may begin in the middle of an element");
    if (!checker->calls[r].in_place)
        return true;
    uint64_t end = input_in_output(&rank->buffers, at + bytes);
    for (struct check_cell *cell = cell_at(rank, input_in_output(&rank->buffers, at));
         cell->start < end; cell++) {
        if (!note_read(checker, cell))
            return false;
        if (cell->writer != CHECK_NONE)
            return CHECK_FAIL(checker, "it reads input that has been overwritten in place");
    }
    return true;
}

bool check_memory_read(struct checker *checker, uint32_t r, enum plan_place place, uint64_t at,
                       uint32_t bytes, struct check_value *value) {
    if (place == PLAN_INPUT) {
        *value = (struct check_value){at, r};
        return read_input(checker, r, at, bytes);
    }
    struct check_cell *cell = cell_at(&checker->ranks[r], at);
    for (*value = cell->value; cell->start < at + bytes; cell++) {
        if (!note_read(checker, cell))
            return false;
        /* In place, that would be the input without the operator's scale. */
        if (cell->writer == CHECK_NONE)
            return CHECK_FAIL(checker, "it reads output that nothing has written");
        if (cell->value.symbol != value->symbol ||
            cell->value.origin != value->origin + (cell->start - at))
            return CHECK_FAIL(checker, "it reads parts of several results as one");
    }
    return true;
}

bool check_memory_write(struct checker *checker, uint32_t r, uint64_t at, uint32_t bytes,
                        struct check_value value) {
    for (struct check_cell *cell = cell_at(&checker->ranks[r], at); cell->start < at + bytes;
         cell++) {
        if (!check_order(checker, cell->writer, "writes"))
            return false;
        for (uint32_t link = cell->readers; link != CHECK_NONE; link = checker->links[link].next)
            if (!check_order(checker, checker->links[link].task, "reads"))
                return false;
        cell->value = (struct check_value){value.origin + (cell->start - at), value.symbol};
        cell->writer = checker->running;
        cell->readers = CHECK_NONE;
    }
    return true;
}

/* As a reduction has no one rank, its `symbol` means nothing. */
static struct check_value value_due(const struct plan_call *call, uint32_t rank, uint64_t at) {
    enum plan_operation operation = call->operation;
    bool gathers =
        operation == PLAN_ALL_GATHER || operation == PLAN_GATHER || operation == PLAN_ALL_TO_ALL;
    bool scatters = operation == PLAN_REDUCE_SCATTER || operation == PLAN_SCATTER ||
                    operation == PLAN_ALL_TO_ALL;
    return (struct check_value){at % call->bytes + (scatters ? rank * call->bytes : 0),
                                gathers ? (uint32_t)(at / call->bytes) : call->root};
}

static bool judge_cell(struct checker *checker, uint32_t r, const struct check_cell *cell) {
    struct check_value due = value_due(&checker->calls[r], r, cell->start);
    if (cell->value.symbol == CHECK_NONE)
        return CHECK_FAIL(checker, "is never written");
    if (cell->value.origin != due.origin)
        return CHECK_FAIL(checker, "comes from input byte %" PRIu64 ", not %" PRIu64,
                          cell->value.origin, due.origin);
    if (!checker->reduces)
        return cell->value.symbol == due.symbol ||
               CHECK_FAIL(checker, "comes from rank %u, not %u", cell->value.symbol, due.symbol);
    if (!check_symbol_prove(checker, cell->value.symbol))
        return false;
    if (checker->ordained != CHECK_NONE && cell->value.symbol != checker->ordained)
        return CHECK_FAIL(checker, "is not reduced and rounded as deterministic mode defines");
    if (checker->calls[r].operation == PLAN_ALL_REDUCE)
        for (const struct check_cell *first = cell_at(&checker->ranks[0], cell->start);
             first->start < cell[1].start; first++)
            if (first->value.symbol != cell->value.symbol)
                return CHECK_FAIL(checker, "is reduced or rounded in another order than on rank 0");
    return true;
}

bool check_memory_judge(struct checker *checker, uint32_t r) {
    const struct check_rank *rank = &checker->ranks[r];
    for (const struct check_cell *cell = rank->cells; cell < rank->cells + rank->cell_count; cell++)
        if (!judge_cell(checker, r, cell)) {
            char what[BASE_TEXT_MAX];
            base_format(what, sizeof what, "%s", checker->why);
            return CHECK_FAIL(checker, "rank %u: output byte %" PRIu64 " %s", r, cell->start, what);
        }
    return true;
}
