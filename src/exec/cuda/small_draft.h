/* A small program in the making. Private to small_kernel.c and small_steps.c. */
#pragma once

#include "base/base.h"
#include "exec/cuda/small_kernel.h"

enum { VEC_BYTES = 16 };

struct draft {
    const struct exec_program *program;
    struct small_program *small;
    uint32_t step_count, end_count, blocks, longest, most_sources;
    uint32_t strands_max; /* for each lane */
    enum exec_type type;  /* EXEC_TYPES while no step has needed one */
    bool may_forward, has_forwarded;
    bool failed; /* the program is not of the form */

    /* What is at hand. */
    const struct exec_call *call;
    uint32_t first_of_call; /* end */
    const struct plan_lane *lane;
    struct small_step *step; /* the strand's latest; or NULL */
};

/* NULL for a slot, and in the buffer of an empty message. */
static inline uint8_t *address_of(const struct draft *draft, const struct plan_operand *operand) {
    uint8_t *buffer =
        operand->place == PLAN_INPUT ? (uint8_t *)draft->call->input : draft->call->output;
    return buffer && operand->place != PLAN_PORT ? buffer + operand->at : NULL;
}

static inline const struct plan_operand *operands_of(const struct draft *draft,
                                                     const struct plan_step *step) {
    return &EXEC_ARRAY(draft->program, plan_operand, operands)[step->first_operand];
}

static inline uint32_t count_operands(const struct plan_step *step) {
    return (uint32_t)step->sources + step->destinations;
}

static inline uint32_t next_end(const struct draft *draft) {
    return draft->end_count - draft->first_of_call;
}

/* Adds a step of the lane at hand, as one small step or as two. */
void small_draft_add_step(struct draft *draft, const struct plan_step *step);
