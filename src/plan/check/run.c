/* Runs the lanes on symbols, with the executors' own cursors and numbering of slots. */
#include "plan/check/checker.h"

#include <stdlib.h>

/* A lane's next task. */
struct task {
    struct check_lane *lane;
    const struct plan_step *step;
    const struct plan_operand *operands;
    uint32_t count, bytes;
    uint64_t offset;
};

static struct task task_of(const struct checker *checker, struct check_lane *lane) {
    const struct plan_schedule *schedule = &checker->schedules[lane->rank];
    const struct plan_step *step = &schedule->steps[lane->plan->first_step + lane->cursor.step];
    return (struct task){lane,
                         step,
                         &schedule->operands[step->first_operand],
                         step->sources + step->destinations,
                         plan_task_bytes(lane->plan, step, &lane->cursor),
                         plan_task_offset(lane->plan, &lane->cursor)};
}

static const struct plan_port *port_of(const struct checker *checker, const struct task *task,
                                       uint32_t index) {
    return &checker->schedules[task->lane->rank].ports[task->operands[index].port];
}

static const struct check_port *ring_of(const struct checker *checker, const struct task *task,
                                        uint32_t index) {
    return &checker
                ->ports[checker->ranks[task->lane->rank].first_port + task->operands[index].port];
}

static struct check_slot *slot_of(const struct checker *checker, const struct task *task,
                                  uint32_t index) {
    return &checker->slots[ring_of(checker, task, index)->first_slot +
                           plan_task_slot(task->lane->plan, port_of(checker, task, index),
                                          &task->operands[index], &task->lane->cursor)];
}

/* The first operand whose slot is not to be had yet. Every slot is taken at once, or none. */
static uint32_t find_awaited(const struct checker *checker, const struct task *task) {
    for (uint32_t i = 0; i < task->count; i++) {
        if (task->operands[i].place != PLAN_PORT)
            continue;
        const struct check_slot *slot = slot_of(checker, task, i);
        ptrdiff_t sequence = slot - &checker->slots[ring_of(checker, task, i)->first_slot];
        ptrdiff_t lap = link_slots(port_of(checker, task, i)->channel);
        if (i < task->step->sources ? slot->state == CHECK_FREE
                                    : sequence >= lap && slot[-lap].state != CHECK_TAKEN)
            return i;
    }
    return CHECK_NONE;
}

/* Before any buffer is touched, since these are what order the task. */
static bool take_slots(struct checker *checker, const struct task *task) {
    uint32_t *causes = &checker->tasks[checker->running].causes;
    for (uint32_t i = 0; i < task->step->sources; i++) {
        if (task->operands[i].place != PLAN_PORT)
            continue;
        struct check_slot *slot = slot_of(checker, task, i);
        if (slot->state == CHECK_TAKEN)
            return CHECK_FAIL(checker, "it takes a slot for the second time");
        if (slot->bytes != task->bytes)
            return CHECK_FAIL(checker, "it expects %u bytes from rank %u, and gets %u", task->bytes,
                              port_of(checker, task, i)->peer, slot->bytes);
        slot->state = CHECK_TAKEN;
        if (!check_list_add(checker, causes, slot->writer))
            return false;
    }
    return true;
}

/* Two tasks that overlap and have the same tag cover the very same bytes. */
static bool quantise(struct checker *checker, const struct task *task, struct check_value *value) {
    uint32_t tag = (uint32_t)(value->origin / 8) * LINK_BULK_PAYLOAD + task->bytes - 1;
    return check_symbol_find(checker, CHECK_QUANTISE, value->symbol, tag, &value->symbol);
}

static bool reduce_sources(struct checker *checker, const struct task *task,
                           struct check_value *total) {
    for (uint32_t i = 0; i < task->step->sources; i++) {
        const struct plan_operand *operand = &task->operands[i];
        struct check_value value;
        if (operand->place == PLAN_PORT)
            value = slot_of(checker, task, i)->value;
        else if (!check_memory_read(checker, task->lane->rank, operand->place,
                                    operand->at + task->offset, task->bytes, &value))
            return false;
        if (operand->place == PLAN_INPUT && task->step->quantises_input &&
            !quantise(checker, task, &value))
            return false;
        if (i == 0)
            *total = value;
        else if (value.origin != total->origin)
            return CHECK_FAIL(checker, "it reduces input byte %" PRIu64 " with byte %" PRIu64,
                              total->origin, value.origin);
        else if (!check_symbol_find(checker, CHECK_REDUCE, total->symbol, value.symbol,
                                    &total->symbol))
            return false;
    }
    if ((task->step->sources > 1 || task->step->finishes) &&
        !check_symbol_find(checker, task->step->finishes ? CHECK_FINISH : CHECK_ROUND,
                           total->symbol, 0, &total->symbol))
        return false;
    return !task->step->quantises || quantise(checker, task, total);
}

/* A task's bytes are worked on in any order, so it may write a range that it reads only if the two
 * coincide. */
static bool overlaps_itself(const struct checker *checker, const struct task *task,
                            const struct plan_operand *written) {
    const struct plan_buffers *buffers = &checker->ranks[task->lane->rank].buffers;
    uint64_t to = written->at + buffers->output_at;
    for (const struct plan_operand *other = task->operands; other < written; other++) {
        bool input = other->place == PLAN_INPUT;
        if (other->place == PLAN_PORT || (input && !checker->calls[task->lane->rank].in_place))
            continue;
        uint64_t from = other->at + (input ? buffers->input_at : buffers->output_at);
        if (from != to && MAX(from, to) - MIN(from, to) < task->bytes)
            return true;
    }
    return false;
}

static bool write_destinations(struct checker *checker, const struct task *task,
                               struct check_value value) {
    for (uint32_t i = task->step->sources; i < task->count; i++) {
        const struct plan_operand *operand = &task->operands[i];
        if (operand->place == PLAN_PORT) {
            struct check_slot *slot = slot_of(checker, task, i);
            if (slot->state != CHECK_FREE)
                return CHECK_FAIL(checker, "it fills a slot for the second time");
            *slot = (struct check_slot){value, task->bytes, checker->running, CHECK_READY};
        } else if (overlaps_itself(checker, task, operand)) {
            return CHECK_FAIL(checker, "it writes over part of another of its operands");
        } else if (task->bytes &&
                   !check_memory_write(checker, task->lane->rank, operand->at + task->offset,
                                       task->bytes, value)) {
            return false;
        }
    }
    return true;
}

static bool run_task(struct checker *checker, const struct task *task) {
    struct check_lane *lane = task->lane;
    uint32_t before = lane->latest[lane->cursor.position];
    checker->running = checker->task_count++;
    lane->latest[lane->cursor.position] = checker->running;
    struct check_task *record = &checker->tasks[checker->running];
    *record = (struct check_task){.lane = (uint32_t)(lane - checker->lanes),
                                  .step = lane->cursor.step,
                                  .chunk = (uint32_t)lane->cursor.batch + lane->cursor.position,
                                  .causes = CHECK_NONE};
    struct check_value value = {0, CHECK_NONE};
    bool good = (before == CHECK_NONE || check_list_add(checker, &record->causes, before)) &&
                take_slots(checker, task) &&
                (!task->bytes || reduce_sources(checker, task, &value)) &&
                write_destinations(checker, task, value);
    checker->running = CHECK_NONE;
    lane->done = !plan_cursor_advance(lane->plan, 0, 1, &lane->cursor);
    return good;
}

/* Runs the lane until it has to wait, and adds the lanes that may have waited for it to `woken`. */
static bool run_lane(struct checker *checker, struct check_lane *lane, uint32_t *woken,
                     uint32_t *count) {
    while (!lane->done) {
        struct task task = task_of(checker, lane);
        if (find_awaited(checker, &task) != CHECK_NONE)
            break;
        if (!run_task(checker, &task))
            return false;
        for (uint32_t i = 0; i < task.count; i++) {
            if (task.operands[i].place != PLAN_PORT)
                continue;
            uint32_t other = ring_of(checker, &task, i)->other_lane;
            if (!checker->lanes[other].queued)
                woken[(*count)++] = other;
            checker->lanes[other].queued = true;
        }
    }
    return true;
}

static bool report_deadlock(struct checker *checker, struct check_lane *lane) {
    struct task task = task_of(checker, lane);
    const struct plan_port *port = port_of(checker, &task, find_awaited(checker, &task));
    return CHECK_FAIL(checker,
                      "deadlock: rank %u, lane %td, step %u, chunk %" PRIu64
                      " waits for ever for %s rank %u",
                      lane->rank, lane->plan - checker->schedules[lane->rank].lanes,
                      lane->cursor.step, lane->cursor.batch + lane->cursor.position,
                      port->sends ? "room in the ring to" : "a slot from", port->peer);
}

bool check_run(struct checker *checker) {
    uint32_t *woken = calloc(checker->lane_count + 1, sizeof *woken);
    if (!woken)
        return CHECK_FAIL_MEMORY(checker);
    uint32_t count = 0;
    for (uint32_t l = checker->lane_count; l-- > 0;) {
        struct check_lane *lane = &checker->lanes[l];
        lane->done = !plan_cursor_start(lane->plan, 0, &lane->cursor);
        lane->queued = true;
        woken[count++] = l;
    }
    bool good = true;
    while (good && count) {
        struct check_lane *lane = &checker->lanes[woken[--count]];
        lane->queued = false;
        good = run_lane(checker, lane, woken, &count);
    }
    free(woken);
    for (uint32_t l = 0; good && l < checker->lane_count; l++)
        good = checker->lanes[l].done || report_deadlock(checker, &checker->lanes[l]);
    return good;
}
