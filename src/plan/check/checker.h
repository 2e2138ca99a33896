/* The state of one proof. Private to this folder.
 *
 * Which task waits for which is fixed by the schedules, so one run stands for all. It has one
 * worker for each lane, the team that orders the most: if that cannot deadlock, no team can. Races
 * are judged for the team that orders the least, a worker for each position of a batch.
 *
 * Functions that return bool return false once they have said what is wrong. */
#pragma once

#include <inttypes.h>

#include "plan/plan.h"

#define CHECK_NONE UINT32_MAX

enum check_kind {
    CHECK_INPUT,    /* of the rank `left` */
    CHECK_REDUCE,   /* of `left` and `right`, in that order */
    CHECK_ROUND,    /* `left` at the end of a step, where narrow floats are rounded */
    CHECK_FINISH,   /* `left` after the operator's epilogue */
    CHECK_QUANTISE, /* `left` in 8 bits. Blocks start where the task does, which `right` tells */
};

/* An expression. Equal ones are stored once, so the same index means the same bits. The first are
 * the ranks' inputs, in rank order. */
struct check_symbol {
    uint32_t left, right;
    uint32_t inputs;
    uint8_t kind;
    bool proven; /* to have each input once */
};

/* What a range of bytes holds: a symbol, over the inputs' bytes from `origin` on. */
struct check_value {
    uint64_t origin;
    uint32_t symbol;
};

/* A range of an output buffer that no task divides. It ends where the next begins. */
struct check_cell {
    uint64_t start;
    struct check_value value;
    uint32_t writer;  /* a task */
    uint32_t readers; /* a list of the tasks that have read it since */
};

/* Only the output has cells: nothing else is ever written. */
struct check_rank {
    struct plan_buffers buffers;
    struct check_cell *cells; /* and one more, to end the last */
    uint32_t cell_count, cell_capacity;
    uint32_t first_port;
};

struct check_lane {
    const struct plan_lane *plan;
    uint32_t rank;
    struct plan_cursor cursor;
    uint32_t latest[LINK_SLOTS_MAX]; /* the last task at each position */
    bool done, queued;
};

struct check_slot {
    struct check_value value;
    uint32_t bytes, writer;
    enum { CHECK_FREE, CHECK_READY, CHECK_TAKEN } state;
};

struct check_port {
    uint32_t first_slot, other_lane;
};

struct check_task {
    uint32_t lane, step, chunk;
    uint32_t causes; /* a list of the tasks that it waited for, whatever the team */
    uint32_t search; /* the last that came by */
};

struct check_link {
    uint32_t task, next;
};

struct checker {
    const struct plan_schedule *schedules;
    const struct plan_call *calls;
    uint32_t size;
    bool reduces;
    uint32_t ordained; /* the symbol that every reduction must come to, if there is one */
    char *why;
    char where[BASE_TEXT_MAX / 4]; /* goes before what is wrong, unless a task is running */
    uint32_t running;

    struct check_rank *ranks;
    struct check_lane *lanes;
    struct check_port *ports;
    struct check_slot *slots;
    struct check_task *tasks;
    uint32_t lane_count, port_count, task_count, task_total;
    size_t end_count; /* the ports of all lanes, with any that two of them claim counted twice */

    struct check_link *links;
    struct check_symbol *symbols;
    uint32_t *buckets, *stack;
    uint32_t link_count, link_capacity, symbol_count, symbol_capacity;
    uint32_t bucket_count, stack_capacity, searches;
};

void check_say(struct checker *checker, const char *format, ...) PRINTF_LIKE(2, 3);
#define CHECK_FAIL(...) (check_say(__VA_ARGS__), false)
#define CHECK_FAIL_MEMORY(checker) CHECK_FAIL(checker, "the checker is out of memory")

/* form.c: what the executors take for granted. Makes the lanes, ports, slots and room for tasks. */
bool check_form(struct checker *checker);

/* symbol.c */
bool check_symbol_find(struct checker *checker, enum check_kind kind, uint32_t left, uint32_t right,
                       uint32_t *symbol);
/* Sets `ordained` to the sum as deterministic mode defines it. */
bool check_symbol_ordain(struct checker *checker);
/* Whether it is a finished reduction with each rank's input in it once. */
bool check_symbol_prove(struct checker *checker, uint32_t symbol);

/* order.c */
bool check_list_add(struct checker *checker, uint32_t *list, uint32_t task);
/* Whether `earlier`, which `verb` what the running task touches, is over before that begins. */
bool check_order(struct checker *checker, uint32_t earlier, const char *verb);

/* memory.c. Reads and writes are the running task's. */
bool check_memory_open(struct checker *checker, uint32_t rank);
bool check_memory_read(struct checker *checker, uint32_t rank, enum plan_place place, uint64_t at,
                       uint32_t bytes, struct check_value *value);
bool check_memory_write(struct checker *checker, uint32_t rank, uint64_t at, uint32_t bytes,
                        struct check_value value);
bool check_memory_judge(struct checker *checker, uint32_t rank);

/* run.c */
bool check_run(struct checker *checker);
