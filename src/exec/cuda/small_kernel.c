#include "exec/cuda/small_kernel.h"

#include "base/base.h"

enum { VEC_BYTES = 16 };

struct draft {
    const struct exec_program *program;
    const struct exec_call *call;
    struct small_program *small;
    uint32_t step_count, blocks, longest, most_sources;
    uint32_t strands_max; /* for each lane */
};

/* NULL for a slot, and in the buffer of an empty message. */
static uint8_t *address_of(const struct draft *draft, const struct plan_operand *operand) {
    uint8_t *buffer =
        operand->place == PLAN_INPUT ? (uint8_t *)draft->call->input : draft->call->output;
    return buffer && operand->place != PLAN_PORT ? buffer + operand->at : NULL;
}

static bool add_end(struct draft *draft, const struct plan_lane *lane,
                    const struct plan_operand *operand) {
    struct small_program *small = draft->small;
    if (small->end_count == SMALL_ENDS_MAX)
        return false;
    struct small_end *end = &small->ends[small->end_count++];
    if (operand->place != PLAN_PORT) {
        *end = (struct small_end){address_of(draft, operand), SMALL_BUFFER, 0, 0};
        return (uintptr_t)end->at % VEC_BYTES == 0;
    }
    const struct exec_port *port = &EXEC_ARRAY(draft->program, exec_port, ports)[operand->port];
    *end = (struct small_end){port->ring, (uint16_t)(2 * port->plan.peer + port->plan.sends),
                              (uint16_t)(operand->at * lane->chunks),
                              (uint16_t)(operand->at ? 0 : port->slots)};
    return end->ring < SMALL_RINGS && port->plan.channel == small->channel;
}

static const struct plan_operand *operands_of(const struct draft *draft,
                                              const struct plan_step *step) {
    return &EXEC_ARRAY(draft->program, plan_operand, operands)[step->first_operand];
}

static uint32_t count_operands(const struct plan_step *step) {
    return (uint32_t)step->sources + step->destinations;
}

static bool add_step(struct draft *draft, const struct plan_lane *lane,
                     const struct plan_step *step) {
    struct small_step *made = &draft->small->steps[draft->step_count++];
    *made = (struct small_step){.bytes = (uint32_t)step->bytes,
                                .first_end = (uint8_t)draft->small->end_count,
                                .sources = step->sources,
                                .destinations = step->destinations,
                                .last_touch = step->last_touch};
    for (uint32_t i = 0; i < step->sources; i++)
        made->slots |= (uint16_t)((operands_of(draft, step)[i].place == PLAN_PORT) << i);
    made->is_short =
        !step->last_touch &&
        (step->sources == 1 || (step->sources == 2 && (made->slots == 1 || made->slots == 2)));
    draft->longest = MAX(draft->longest, (uint32_t)step->bytes);
    draft->most_sources = MAX(draft->most_sources, step->sources);
    if (step->bytes % VEC_BYTES || step->sources > SMALL_STAGED_MAX ||
        2 * count_operands(step) > KERNEL_WARP ||
        (step->last_touch && step->last_touch <= step->sources))
        return false;
    for (uint32_t i = 0; i < count_operands(step); i++)
        if (!add_end(draft, lane, &operands_of(draft, step)[i]))
            return false;
    return true;
}

static bool share_memory(const struct draft *draft, const struct plan_step *a,
                         const struct plan_step *b) {
    for (uint32_t i = 0; i < count_operands(a); i++) {
        uintptr_t one = (uintptr_t)address_of(draft, &operands_of(draft, a)[i]);
        for (uint32_t j = 0; one && j < count_operands(b); j++) {
            uintptr_t other = (uintptr_t)address_of(draft, &operands_of(draft, b)[j]);
            if (other && one < other + b->bytes && other < one + a->bytes)
                return true;
        }
    }
    return false;
}

/* Steps that share no memory need not wait for each other's trips to the host, since every slot has
 * its own place and words. Gives each step a strand, and returns how many there are. */
static uint32_t find_strands(const struct draft *draft, const struct plan_step *steps,
                             uint32_t count, uint8_t *strands) {
    uint8_t firsts[SMALL_STEPS_MAX]; /* the first step that each is tied to */
    for (uint32_t s = 0; s < count; s++) {
        firsts[s] = (uint8_t)s;
        for (uint32_t other = 0; other < s; other++) {
            if (firsts[s] == firsts[other] || !share_memory(draft, &steps[s], &steps[other]))
                continue;
            uint8_t kept = MIN(firsts[s], firsts[other]), lost = MAX(firsts[s], firsts[other]);
            for (uint32_t i = lost; i <= s; i++)
                firsts[i] = firsts[i] == lost ? kept : firsts[i];
        }
    }
    uint32_t found = 0;
    for (uint32_t s = 0; s < count; s++)
        strands[s] = firsts[s] == s ? (uint8_t)(found++ % draft->strands_max) : strands[firsts[s]];
    return MIN(found, draft->strands_max);
}

static bool add_lane(struct draft *draft, const struct plan_lane *lane) {
    struct small_program *small = draft->small;
    const struct plan_step *steps = &EXEC_ARRAY(draft->program, plan_step, steps)[lane->first_step];
    uint8_t strands[SMALL_STEPS_MAX];
    if (lane->chunk_bytes != small->chunk_bytes ||
        draft->step_count + lane->steps > SMALL_STEPS_MAX)
        return false;
    uint32_t count = find_strands(draft, steps, lane->steps, strands);
    for (uint32_t strand = 0; strand < count; strand++) {
        for (uint32_t chunk = 0; chunk < lane->chunks; chunk++) {
            small->first_steps[draft->blocks] = (uint8_t)draft->step_count;
            small->chunks[draft->blocks++] = (uint8_t)chunk;
        }
        for (uint32_t s = 0; s < lane->steps; s++)
            if (strands[s] == strand && !add_step(draft, lane, &steps[s]))
                return false;
        small->steps[draft->step_count - 1].is_last = true;
    }
    return true;
}

static bool add_workers(struct draft *draft) {
    const struct exec_program *program = draft->program;
    const struct exec_worker *workers = EXEC_ARRAY(program, exec_worker, workers);
    for (uint32_t i = 0; i < program->worker_count; i++) {
        const struct exec_lane *lane = &EXEC_ARRAY(program, exec_lane, lanes)[workers[i].lane];
        if (lane->next != EXEC_NO_LANE || lane->plan.chunks != workers[i].team_size ||
            (workers[i].member == 0 && !add_lane(draft, &lane->plan)))
            return false;
    }
    return true;
}

static struct small_needs size_blocks(const struct draft *draft) {
    struct small_program *small = draft->small;
    uint32_t vecs = MAX(MIN(draft->longest, small->chunk_bytes) / VEC_BYTES, 1);
    uint32_t rows = DIVIDE_UP(vecs, SMALL_COPY_THREADS);
    uint32_t threads = MIN(ROUND_UP(vecs, KERNEL_WARP), SMALL_COPY_THREADS);
    uint32_t sources = MAX(draft->most_sources, 1);
    uint32_t passes = DIVIDE_UP(rows, SMALL_STAGED_MAX / sources);
    small->pass_rows = (uint16_t)DIVIDE_UP(rows, passes);
    /* A short step stages a whole chunk of one source. */
    uint32_t staged = MAX(small->pass_rows * sources, rows);
    return (struct small_needs){.blocks = draft->blocks,
                                .copy_threads = threads,
                                .stage_bytes = staged * SMALL_COPY_THREADS * VEC_BYTES,
                                .sums = sources > 1};
}

bool small_program_make(const struct exec_program *program, uint32_t blocks_max,
                        struct small_program *small, struct small_needs *needs) {
    struct draft draft = {program, EXEC_ARRAY(program, exec_call, calls), small,
                          .strands_max = blocks_max / program->worker_count};
    const struct exec_arithmetic *arithmetic = &draft.call->arithmetic;
    small->signature = draft.call->signature;
    small->norm = draft.call->norm;
    small->output = draft.call->output;
    small->chunk_bytes = EXEC_ARRAY(program, exec_lane, lanes)->plan.chunk_bytes;
    small->end_count = 0;
    small->channel = program->port_count ? EXEC_ARRAY(program, exec_port, ports)->plan.channel : 0;
    if (program->call_count > 1 || !draft.strands_max || arithmetic->scales ||
        arithmetic->divisor || link_payload_max(small->channel) != LINK_SMALL_PAYLOAD ||
        small->chunk_bytes > LINK_SMALL_PAYLOAD || !add_workers(&draft))
        return false;
    *needs = size_blocks(&draft);
    return !needs->sums || arithmetic->reduce_op == EXEC_SUM;
}
