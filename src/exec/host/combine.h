/* The host's arithmetic: one task's sources into its destinations. Any thread may call. */
#pragma once

#include "exec/program.h"

/* The loops for one element type. They work on its wide form, which is fp32 for narrow floats and
 * otherwise the type itself. */
struct host_loops {
    /* NULL where the two forms are one. */
    void (*widen)(void *wide, const void *elements, size_t count);
    void (*narrow)(void *elements, const void *wide, size_t count);
    /* `to` may be either operand. */
    void (*reduce_op[EXEC_REDUCE_OPS])(void *to, const void *left, const void *right, size_t count);
    void (*scale)(void *to, const void *from, const void *factor, size_t count);
    void (*divide)(void *values, uint32_t divisor, size_t count); /* integers only */
};

/* loops.c, compiled once for each instruction set. */
struct host_instructions {
    const char *name;
    struct host_loops types[EXEC_TYPES];
};

/* Those that this processor has, the fastest first, and then NULL. All give the same bits. */
const struct host_instructions *host_instructions(uint32_t index);

struct host_work {
    const struct exec_arithmetic *arithmetic;
    uint32_t bytes, source_count, destination_count;
    uint32_t scaled; /* a bit for each source */
    bool finishes;
    /* The sources, then the destinations. A destination is a source exactly, or overlaps none. */
    uint8_t *data[2 * PLAN_FAN_MAX];
};

void host_combine(const struct host_instructions *instructions, const struct host_work *work);
/* norm.c. For whole rows of the call's output. */
void host_normalise(const struct host_instructions *instructions, const struct exec_call *call,
                    uint8_t *rows, uint32_t bytes);
