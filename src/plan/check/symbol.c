/* Expressions over the ranks' inputs. */
#include "plan/check/checker.h"

#include <stdlib.h>

/* The bucket that holds the symbol's index plus one, or the empty one where that belongs. */
static uint32_t *bucket_of(const struct checker *checker, const struct check_symbol *wanted) {
    uint64_t key = ((uint64_t)wanted->left << 32 | wanted->right) * 8 + wanted->kind;
    key = (key ^ key >> 29) * 0x9e3779b97f4a7c15U;
    for (uint32_t at = (uint32_t)(key >> 32);; at++) {
        uint32_t *bucket = &checker->buckets[at & (checker->bucket_count - 1)];
        if (!*bucket)
            return bucket;
        const struct check_symbol *held = &checker->symbols[*bucket - 1];
        if (held->kind == wanted->kind && held->left == wanted->left &&
            held->right == wanted->right)
            return bucket;
    }
}

static bool make_room(struct checker *checker) {
    if (!RESERVE(checker->symbols, checker->symbol_capacity, checker->symbol_count + 1))
        return false;
    if (2 * checker->symbol_count < checker->bucket_count)
        return true;
    free(checker->buckets);
    checker->bucket_count = MAX(4 * checker->bucket_count, 64);
    checker->buckets = calloc(checker->bucket_count, sizeof *checker->buckets);
    for (uint32_t i = 0; checker->buckets && i < checker->symbol_count; i++)
        *bucket_of(checker, &checker->symbols[i]) = i + 1;
    return checker->buckets;
}

static bool is_finished(const struct checker *checker, uint32_t symbol) {
    while (checker->symbols[symbol].kind == CHECK_QUANTISE)
        symbol = checker->symbols[symbol].left;
    return checker->symbols[symbol].kind == CHECK_FINISH;
}

bool check_symbol_find(struct checker *checker, enum check_kind kind, uint32_t left, uint32_t right,
                       uint32_t *symbol) {
    struct check_symbol made = {.left = left, .right = right, .inputs = 1, .kind = (uint8_t)kind};
    if (kind != CHECK_INPUT) {
        made.inputs = checker->symbols[left].inputs;
        if (kind == CHECK_REDUCE)
            made.inputs += checker->symbols[right].inputs;
        if (made.inputs > checker->size)
            return CHECK_FAIL(checker, "it reduces more inputs than there are ranks");
        if ((kind != CHECK_QUANTISE && is_finished(checker, left)) ||
            (kind == CHECK_REDUCE && is_finished(checker, right)))
            return CHECK_FAIL(checker, "it works on a reduction that is already finished");
    }
    if (!make_room(checker))
        return CHECK_FAIL_MEMORY(checker);
    uint32_t *bucket = bucket_of(checker, &made);
    if (!*bucket) {
        checker->symbols[checker->symbol_count] = made;
        *bucket = ++checker->symbol_count;
    }
    *symbol = *bucket - 1;
    return true;
}

bool check_symbol_ordain(struct checker *checker) {
    uint32_t sums[PLAN_RANKS_MAX] = {0}, count = checker->size;
    for (uint32_t rank = 0; rank < count; rank++)
        sums[rank] = rank;
    do {
        uint32_t runs = DIVIDE_UP(count, PLAN_FAN_MAX);
        for (uint32_t run = 0; run < runs; run++) {
            uint32_t sum = sums[run * count / runs];
            for (uint32_t i = run * count / runs + 1; i < (run + 1) * count / runs; i++)
                if (!check_symbol_find(checker, CHECK_REDUCE, sum, sums[i], &sum))
                    return false;
            if (!check_symbol_find(checker, runs > 1 ? CHECK_ROUND : CHECK_FINISH, sum, 0,
                                   &sums[run]))
                return false;
        }
        count = runs;
    } while (count > 1);
    checker->ordained = sums[0];
    return true;
}

static bool count_inputs(struct checker *checker, uint32_t symbol, bool *seen) {
    uint32_t depth = 0;
    checker->stack[depth++] = symbol;
    while (depth) {
        const struct check_symbol *next = &checker->symbols[checker->stack[--depth]];
        if (next->kind == CHECK_REDUCE)
            checker->stack[depth++] = next->right;
        if (next->kind != CHECK_INPUT)
            checker->stack[depth++] = next->left;
        else if (seen[next->left])
            return CHECK_FAIL(checker, "has rank %u's input twice", next->left);
        else
            seen[next->left] = true;
    }
    for (uint32_t rank = 0; rank < checker->size; rank++)
        if (!seen[rank])
            return CHECK_FAIL(checker, "lacks rank %u's input", rank);
    return true;
}

bool check_symbol_prove(struct checker *checker, uint32_t symbol) {
    struct check_symbol *whole = &checker->symbols[symbol];
    if (whole->proven)
        return true;
    /* Each entry of the stack stands for at least one of the symbol's inputs. */
    bool *seen = calloc(checker->size, sizeof *seen);
    whole->proven = seen && RESERVE(checker->stack, checker->stack_capacity, checker->size)
                        ? count_inputs(checker, symbol, seen)
                        : CHECK_FAIL_MEMORY(checker);
    free(seen);
    return whole->proven && (is_finished(checker, symbol) ||
                             CHECK_FAIL(checker, "never gets the operator's epilogue"));
}
