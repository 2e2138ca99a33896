/* What one rank does in a call. It holds no pointers, and both C and CUDA compile it.
 *
 * A schedule is a few lanes that progress independently. A lane is a list of steps, run once for
 * each chunk of the message, so its size does not depend on the message's. A step reads its
 * sources, reduces them in order if there are several, and writes its destinations.
 *
 * One step on one chunk is a task. A lane takes its chunks in batches of `width`, and runs a step
 * on the whole batch before the next step: that order numbers the slots, and the checker proves
 * that it cannot deadlock. Only tasks of the same chunk share memory, so an executor may deal the
 * positions of a batch among several workers, each keeping that order among its own tasks. */
#pragma once

#include <stdbool.h>

#include "link/slot.h"

enum { PLAN_FAN_MAX = 16 }; /* sources of a step, and likewise its destinations */

enum plan_place {
    PLAN_INPUT,  /* the send buffer. An operator's scale applies to whatever is read from it */
    PLAN_OUTPUT, /* the receive buffer */
    PLAN_PORT,   /* a slot: from the peer as a source, to it as a destination */
};

struct plan_operand {
    uint64_t
        at; /* where chunk 0 lies in a buffer; or how often the lane has used the port so far */
    uint32_t port;
    uint32_t place;
};

struct plan_step {
    uint64_t bytes;         /* in all its chunks together. Chunks beyond that are empty */
    uint32_t first_operand; /* the sources, then the destinations */
    uint8_t sources, destinations;
    uint8_t finishes : 1; /* this completes a reduction, so the operator's epilogue applies */
    /* See plan_quantise. The first is for its result, and the second for what it reads of the
     * input. */
    uint8_t quantises : 1, quantises_input : 1;
    /* In a schedule of rows: 1 + the operand that is the last use of some of the output; or 0. */
    uint8_t last_touch;
};

/* A ring that a lane uses. No two lanes of a call share one. */
struct plan_port {
    uint32_t uses; /* for each chunk */
    uint16_t peer;
    uint8_t channel, sends;
};

struct plan_lane {
    uint64_t chunks;
    uint32_t chunk_bytes, width;
    uint32_t first_step, steps;
    uint32_t first_port, ports;
};

/* Where a worker stands in a lane. */
struct plan_cursor {
    uint64_t batch; /* its first chunk */
    uint32_t step, position;
};

BOTH_SIDES uint32_t plan_batch_width(const struct plan_lane *lane, uint64_t batch) {
    return lane->chunks - batch < lane->width ? (uint32_t)(lane->chunks - batch) : lane->width;
}

/* For the worker that has positions `member`, `member + team_size` and so on. Both return false
 * when it has no task left in the lane. */
BOTH_SIDES bool plan_cursor_start(const struct plan_lane *lane, uint32_t member,
                                  struct plan_cursor *cursor) {
    cursor->batch = 0;
    cursor->step = 0;
    cursor->position = member;
    return member < plan_batch_width(lane, 0);
}

BOTH_SIDES bool plan_cursor_advance(const struct plan_lane *lane, uint32_t member,
                                    uint32_t team_size, struct plan_cursor *cursor) {
    cursor->position += team_size;
    if (cursor->position < plan_batch_width(lane, cursor->batch))
        return true;
    cursor->position = member;
    if (++cursor->step < lane->steps)
        return true;
    cursor->step = 0;
    cursor->batch += lane->width;
    return cursor->batch + member < lane->chunks;
}

/* How far into each of its buffer operands the task begins. */
BOTH_SIDES uint64_t plan_task_offset(const struct plan_lane *lane,
                                     const struct plan_cursor *cursor) {
    return (cursor->batch + cursor->position) * lane->chunk_bytes;
}

BOTH_SIDES uint32_t plan_task_bytes(const struct plan_lane *lane, const struct plan_step *step,
                                    const struct plan_cursor *cursor) {
    uint64_t offset = plan_task_offset(lane, cursor);
    uint64_t left = step->bytes > offset ? step->bytes - offset : 0;
    return left < lane->chunk_bytes ? (uint32_t)left : lane->chunk_bytes;
}

/* The task's slot on a port, counted from the first that the lane uses there. */
BOTH_SIDES uint64_t plan_task_slot(const struct plan_lane *lane, const struct plan_port *port,
                                   const struct plan_operand *operand,
                                   const struct plan_cursor *cursor) {
    return cursor->batch * port->uses + operand->at * plan_batch_width(lane, cursor->batch) +
           cursor->position;
}
