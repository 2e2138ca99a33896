/* The buffers and the data of one kind of call, in one library.
 *
 * The buffers are cut into cells, and consecutive calls use consecutive cells, each with data of
 * its own. So calls can follow one another with nothing between, and still be checked afterwards.
 */
#pragma once

#include "cmd/bench/bench.h"

enum { TRIAL_ROOM = 32 << 20 }; /* up to here, every timed call has a cell to itself */

struct trial {
    struct bench_rank *self;
    const struct library *library;
    const struct pattern *pattern;
    const struct bench_row *row;
    enum bench_place place;
    ncclRedOp_t op;
    uint64_t offset; /* of the first cell, in both of the rank's buffers */
    uint64_t cells;
    uint64_t seed; /* of the first cell's data */
    uint64_t wrong;
};

uint64_t trial_cell_size(uint64_t bytes);
/* Gives every cell new inputs, and spoils its output. */
void trial_fill(struct trial *trial);
struct operation_call trial_call(const struct trial *trial, uint64_t cell);
/* Counts the wrong elements that so many calls have left. */
void trial_verify(struct trial *trial, uint64_t calls);
