/* What a worker's next task touches. Both executors walk a program with these and nothing else, so
 * they cannot disagree about a slot. Both C and CUDA compile this. */
#pragma once

#include "exec/program.h"
#include "exec/quantise.h"

struct exec_task {
    const struct exec_call *call;
    const struct plan_lane *lane;
    const struct plan_step *step;
    struct plan_cursor cursor;
    uint32_t bytes;
};

/* One source or destination of a task. Only `data` and `scaled` apply to a user's buffer. */
struct exec_end {
    uint8_t *data;
    uint32_t *awaited, *released; /* the slot's two words; NULL for a buffer */
    uint32_t awaited_value, released_value;
    uint32_t sequence, peer, counter;
    bool scaled;
    uint8_t packs; /* as its port */
};

BOTH_SIDES struct exec_task exec_task_of(const struct exec_program *program,
                                         const struct exec_worker *worker) {
    const struct exec_lane *lane = &EXEC_ARRAY(program, exec_lane, lanes)[worker->lane];
    struct exec_task task;
    task.call = &EXEC_ARRAY(program, exec_call, calls)[lane->call];
    task.lane = &lane->plan;
    task.cursor = worker->cursor;
    task.step = &EXEC_ARRAY(program, plan_step, steps)[lane->plan.first_step + task.cursor.step];
    task.bytes = plan_task_bytes(task.lane, task.step, &task.cursor);
    return task;
}

BOTH_SIDES struct exec_end exec_slot_of(uint8_t *ring, uint32_t channel, bool sends, uint32_t peer,
                                        uint64_t sequence) {
    uint32_t place = link_place(channel, sequence);
    uint32_t *freed = (uint32_t *)(ring + link_freed_at(place));
    uint32_t *ready = (uint32_t *)(ring + link_ready_at(place));
    struct exec_end end;
    end.data = ring + link_payload_at(channel, place);
    end.awaited = sends ? freed : ready;
    end.released = sends ? ready : freed;
    end.released_value = link_lap(channel, sequence) + 1;
    end.awaited_value = end.released_value - sends;
    end.sequence = (uint32_t)sequence;
    end.peer = peer;
    end.counter = 0;
    end.scaled = false;
    end.packs = LINK_PLAIN;
    return end;
}

/* `index` counts the sources, then the destinations. */
BOTH_SIDES struct exec_end exec_end_of(const struct exec_program *program, const uint64_t *counters,
                                       const struct exec_task *task, uint32_t index) {
    const struct plan_operand *operand =
        &EXEC_ARRAY(program, plan_operand, operands)[task->step->first_operand + index];
    struct exec_end end = {NULL, NULL, NULL, 0, 0, 0, 0, 0, false, LINK_PLAIN};
    if (operand->place != PLAN_PORT) {
        bool input = operand->place == PLAN_INPUT;
        /* The buffer of an empty message may be NULL. */
        if (task->bytes)
            end.data = (input ? (uint8_t *)task->call->input : task->call->output) + operand->at +
                       plan_task_offset(task->lane, &task->cursor);
        end.scaled = input && task->call->arithmetic.scales;
        return end;
    }
    const struct exec_port *port = &EXEC_ARRAY(program, exec_port, ports)[operand->port];
    uint32_t counter = exec_counter_of(&port->plan);
    end = exec_slot_of(port->ring, port->plan.channel, port->plan.sends, port->plan.peer,
                       counters[counter] + port->skip +
                           plan_task_slot(task->lane, &port->plan, operand, &task->cursor));
    end.counter = counter;
    end.packs = port->packs;
    return end;
}

/* Whether the task quantises that end, a buffer, as it reads it. */
BOTH_SIDES bool exec_quantises_source(const struct exec_program *program,
                                      const struct exec_task *task, uint32_t index) {
    return task->step->quantises_input && index < task->step->sources &&
           EXEC_ARRAY(program, plan_operand, operands)[task->step->first_operand + index].place ==
               PLAN_INPUT;
}

BOTH_SIDES struct link_header *exec_header_at(const struct exec_end *end) {
    return (struct link_header *)end->data - 1;
}

BOTH_SIDES struct link_header exec_header_for(const struct link_signature *signature,
                                              uint32_t bytes, const struct exec_end *end) {
    struct link_header header = {*signature, end->sequence, bytes, LINK_PLAIN, {0}, {0}};
    return header;
}

BOTH_SIDES enum exec_fault_kind exec_header_check(const struct link_header *due, uint32_t packs,
                                                  const struct link_header *header) {
    if (!exec_signatures_match(header->signature, due->signature))
        return EXEC_MISMATCH;
    bool fits = header->encoding == LINK_PLAIN && header->length == due->length;
    if (packs == LINK_QUANTISED)
        fits = header->encoding == packs && header->length == quant_length(due->length);
    else if (packs == LINK_PACKED)
        fits |= header->encoding == packs && header->length < due->length;
    return header->sequence == due->sequence && fits ? EXEC_NO_FAULT : EXEC_BAD_SLOT;
}

/* Puts the worker on its first task in `lane` or a later lane of the track. */
BOTH_SIDES void exec_worker_enter(const struct exec_program *program, struct exec_worker *worker,
                                  uint32_t lane) {
    const struct exec_lane *lanes = EXEC_ARRAY(program, exec_lane, lanes);
    while (lane != EXEC_NO_LANE &&
           !plan_cursor_start(&lanes[lane].plan, worker->member, &worker->cursor))
        lane = lanes[lane].next;
    worker->lane = lane;
}

BOTH_SIDES void exec_worker_advance(const struct exec_program *program,
                                    struct exec_worker *worker) {
    const struct exec_lane *lane = &EXEC_ARRAY(program, exec_lane, lanes)[worker->lane];
    if (!plan_cursor_advance(&lane->plan, worker->member, worker->team_size, &worker->cursor))
        exec_worker_enter(program, worker, lane->next);
}
