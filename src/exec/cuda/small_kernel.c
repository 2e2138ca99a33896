#include "exec/cuda/small_kernel.h"

#include "base/base.h"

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
static uint8_t *address_of(const struct draft *draft, const struct plan_operand *operand) {
    uint8_t *buffer =
        operand->place == PLAN_INPUT ? (uint8_t *)draft->call->input : draft->call->output;
    return buffer && operand->place != PLAN_PORT ? buffer + operand->at : NULL;
}

static const struct plan_operand *operands_of(const struct draft *draft,
                                              const struct plan_step *step) {
    return &EXEC_ARRAY(draft->program, plan_operand, operands)[step->first_operand];
}

static uint32_t count_operands(const struct plan_step *step) {
    return (uint32_t)step->sources + step->destinations;
}

static const struct exec_port *port_of(const struct draft *draft,
                                       const struct plan_operand *operand) {
    return &EXEC_ARRAY(draft->program, exec_port, ports)[operand->port];
}

static struct small_end end_for(struct draft *draft, const struct plan_step *step,
                                const struct plan_operand *operand) {
    if (operand->place != PLAN_PORT) {
        draft->failed |= (uintptr_t)address_of(draft, operand) % VEC_BYTES != 0;
        return (struct small_end){.at = address_of(draft, operand), .role = SMALL_BUFFER};
    }
    const struct exec_port *port = port_of(draft, operand);
    draft->failed |= link_payload_max(port->plan.channel) != LINK_SMALL_PAYLOAD;
    return (struct small_end){.at = port->ring,
                              .counter = (uint16_t)exec_counter_of(&port->plan),
                              .role = port->plan.sends ? SMALL_SENDS : SMALL_RECEIVES,
                              .first = (uint16_t)(port->skip + operand->at * draft->lane->chunks),
                              .vecs = (uint16_t)(step->bytes / VEC_BYTES)};
}

static uint32_t next_end(const struct draft *draft) {
    return draft->end_count - draft->first_of_call;
}

static void open_step(struct draft *draft, uint64_t bytes, uint8_t last_touch) {
    draft->failed |= draft->step_count == SMALL_STEPS_MAX;
    if (draft->failed)
        return;
    draft->step = &draft->small->steps[draft->step_count++];
    *draft->step = (struct small_step){.bytes = (uint32_t)bytes,
                                       .chunk_bytes = (uint16_t)draft->lane->chunk_bytes,
                                       .first_end = (uint8_t)next_end(draft),
                                       .first_of_call = (uint8_t)draft->first_of_call,
                                       .last_touch = last_touch,
                                       .is_short = !last_touch};
    draft->longest = MAX(draft->longest, (uint32_t)MIN(bytes, draft->lane->chunk_bytes));
}

enum side { AWAITED, SOURCE, DESTINATION };

/* To the latest step, in the order of the sides. */
static void add_end(struct draft *draft, enum side side, struct small_end end) {
    struct small_step *step = draft->step;
    draft->failed = draft->failed || draft->end_count == SMALL_ENDS_MAX ||
                    next_end(draft) == SMALL_CALL_ENDS_MAX ||
                    2 * (step->sources + step->destinations) == KERNEL_WARP ||
                    (side == SOURCE && step->sources == SMALL_STAGED_MAX);
    if (draft->failed)
        return;
    uint32_t is_slot = end.role != SMALL_BUFFER;
    step->ends |= 1U << next_end(draft);
    draft->small->ends[draft->end_count++] = end;
    if (side == AWAITED) {
        step->first_end++;
        return;
    }
    step->headers |= (uint16_t)(is_slot << (step->sources + step->destinations));
    if (side == DESTINATION) {
        step->destinations++;
        step->sends |= is_slot;
        return;
    }
    step->slots = step->headers;
    step->sources++;
    step->is_short &= step->sources == 1 || (step->sources == 2 && __builtin_parity(step->slots));
    draft->most_sources = MAX(draft->most_sources, step->sources);
}

/* Whether the link can make the step's slots: by a copy of one, or by its sum with a buffer. A sum
 * of fp32 would keep the payload of a NaN, where another rank's kernel does not. */
static bool is_forwarded(const struct draft *draft, const struct plan_step *step) {
    const struct exec_arithmetic *arithmetic = &draft->call->arithmetic;
    uint32_t slots[2] = {0, 0}; /* that it receives, and that it sends */
    for (uint32_t i = 0; i < count_operands(step); i++) {
        const struct plan_operand *operand = &operands_of(draft, step)[i];
        if (operand->place == PLAN_PORT && !port_of(draft, operand)->can_forward)
            return false;
        slots[i >= step->sources] += operand->place == PLAN_PORT;
    }
    bool adds =
        step->sources == 2 && exec_sums_floats(arithmetic) && arithmetic->type != EXEC_FLOAT32;
    return slots[0] == 1 && slots[1] && (step->sources == 1 || adds) && !step->last_touch &&
           step->bytes <= SMALL_FORWARDED_MAX;
}

/* Whether the latest step has that buffer's bytes in hand, and so can write them to a slot too. */
static bool has_in_hand(const struct draft *draft, const uint8_t *buffer, uint64_t bytes) {
    const struct small_step *step = draft->step;
    if (!step || step->bytes != bytes || step->last_touch)
        return false;
    for (uint32_t i = step->sources > 1 ? step->sources : 0; i < step->sources + step->destinations;
         i++) {
        const struct small_end *end =
            &draft->small->ends[draft->first_of_call + step->first_end + i];
        if (end->role == SMALL_BUFFER && end->at == buffer)
            return true;
    }
    return false;
}

/* The step's ends, by what they are. */
struct forwarding {
    struct small_end incoming, addend, outgoing[PLAN_FAN_MAX], kept[PLAN_FAN_MAX];
    uint32_t outgoing_count, kept_count;
};

static void sort_ends(struct draft *draft, const struct plan_step *step, struct forwarding *ends) {
    for (uint32_t i = 0; i < count_operands(step); i++) {
        const struct plan_operand *operand = &operands_of(draft, step)[i];
        struct small_end end = end_for(draft, step, operand);
        if (i < step->sources) {
            *(end.role == SMALL_BUFFER ? &ends->addend : &ends->incoming) = end;
        } else if (end.role == SMALL_BUFFER) {
            ends->kept[ends->kept_count++] = end;
        } else {
            ends->outgoing[ends->outgoing_count++] = end;
        }
    }
}

/* One step hands the outgoing slots to the link, and the next does the rest. */
static void add_forwarded_step(struct draft *draft, const struct plan_step *step) {
    struct forwarding ends = {0};
    bool adds = step->sources > 1;
    sort_ends(draft, step, &ends);
    if (!adds || !has_in_hand(draft, ends.addend.at, step->bytes)) {
        open_step(draft, adds ? step->bytes : 0, 0);
        if (adds)
            add_end(draft, SOURCE, ends.addend);
    }
    /* The outgoing slots come first, and then again as the ends that the next step awaits. */
    uint32_t incoming = next_end(draft) + 2 * ends.outgoing_count;
    for (uint32_t i = 0; i < ends.outgoing_count; i++) {
        ends.outgoing[i].role = adds ? SMALL_SENDS_SUM : SMALL_SENDS_COPY;
        ends.outgoing[i].source = (uint8_t)incoming;
        add_end(draft, DESTINATION, ends.outgoing[i]);
    }
    open_step(draft, ends.kept_count ? step->bytes : 0, 0);
    for (uint32_t i = 0; i < ends.outgoing_count; i++) {
        ends.outgoing[i].role = SMALL_AWAITS_LINK;
        add_end(draft, AWAITED, ends.outgoing[i]);
    }
    add_end(draft, SOURCE, ends.incoming);
    if (adds && ends.kept_count)
        add_end(draft, SOURCE, ends.addend);
    for (uint32_t i = 0; i < ends.kept_count; i++)
        add_end(draft, DESTINATION, ends.kept[i]);
}

/* A kernel has the arithmetic of one type. */
static void need_arithmetic(struct draft *draft) {
    const struct exec_arithmetic *arithmetic = &draft->call->arithmetic;
    draft->failed |= !exec_sums_floats(arithmetic) ||
                     (draft->type != EXEC_TYPES && draft->type != arithmetic->type);
    draft->type = arithmetic->type;
}

static void add_step(struct draft *draft, const struct plan_step *step) {
    if (step->sources > 1 || step->last_touch)
        need_arithmetic(draft);
    draft->failed |=
        step->bytes % VEC_BYTES || (step->last_touch && step->last_touch <= step->sources);
    if (draft->may_forward && is_forwarded(draft, step)) {
        draft->has_forwarded = true;
        add_forwarded_step(draft, step);
        return;
    }
    open_step(draft, step->bytes, step->last_touch);
    for (uint32_t i = 0; i < count_operands(step); i++)
        add_end(draft, i < step->sources ? SOURCE : DESTINATION,
                end_for(draft, step, &operands_of(draft, step)[i]));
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

static void add_lane(struct draft *draft, const struct exec_lane *lane) {
    struct small_program *small = draft->small;
    const struct plan_step *steps =
        &EXEC_ARRAY(draft->program, plan_step, steps)[lane->plan.first_step];
    uint8_t strands[SMALL_STEPS_MAX];
    draft->lane = &lane->plan;
    draft->failed |= lane->plan.chunk_bytes > LINK_SMALL_PAYLOAD ||
                     lane->plan.chunks > lane->plan.width || lane->plan.steps > SMALL_STEPS_MAX;
    uint32_t count = draft->failed ? 0 : find_strands(draft, steps, lane->plan.steps, strands);
    for (uint32_t strand = 0; strand < count; strand++) {
        for (uint32_t chunk = 0; chunk < lane->plan.chunks; chunk++)
            small->shares[draft->blocks++] =
                (struct small_share){.chunk_bytes = (uint16_t)lane->plan.chunk_bytes,
                                     .chunk = (uint8_t)chunk,
                                     .first_step = (uint8_t)draft->step_count,
                                     .call = (uint8_t)lane->call,
                                     .earlier = (uint8_t)draft->call->earlier,
                                     .first_end = (uint8_t)draft->first_of_call};
        draft->step = NULL;
        for (uint32_t s = 0; s < lane->plan.steps; s++)
            if (strands[s] == strand)
                add_step(draft, &steps[s]);
        if (draft->failed)
            return;
        small->steps[draft->step_count - 1].is_last = true;
    }
}

static void add_call(struct draft *draft, uint32_t index) {
    const struct exec_lane *lanes = EXEC_ARRAY(draft->program, exec_lane, lanes);
    uint32_t first_share = draft->blocks;
    draft->call = &EXEC_ARRAY(draft->program, exec_call, calls)[index];
    draft->first_of_call = draft->end_count;
    draft->small->signatures[index] = draft->call->signature;
    draft->failed |= draft->call->arithmetic.scales || draft->call->arithmetic.divisor;
    for (uint32_t lane = 0; lane < draft->program->lane_count; lane++)
        if (lanes[lane].call == index)
            add_lane(draft, &lanes[lane]);
    for (uint32_t share = first_share; share < draft->blocks; share++)
        draft->small->shares[share].end_count = (uint8_t)next_end(draft);
}

/* A ring's last port has the most of its slots behind it. */
static void add_rings(struct draft *draft) {
    struct small_program *small = draft->small;
    const struct exec_port *ports = EXEC_ARRAY(draft->program, exec_port, ports);
    /* Forwarding takes a slot early, and awaits a mark that the next lap would write over. */
    uint32_t most = draft->has_forwarded ? link_slots(LINK_COLLECTIVE_SMALL) : UINT8_MAX;
    small->ring_count = 0;
    for (const struct exec_port *port = ports; port < ports + draft->program->port_count; port++) {
        uint8_t end = 0;
        uint8_t ring = 0;
        while (small->ends[end].role == SMALL_BUFFER ||
               small->ends[end].role == SMALL_AWAITS_LINK ||
               small->ends[end].counter != exec_counter_of(&port->plan))
            end++;
        while (ring < small->ring_count && small->rings[ring].end != end)
            ring++;
        draft->failed |= ring == SMALL_RINGS_MAX || port->skip + port->slots > most;
        if (draft->failed)
            return;
        small->rings[ring] = (struct small_ring){end, (uint8_t)(port->skip + port->slots)};
        small->ring_count = MAX(small->ring_count, (uint8_t)(ring + 1));
    }
}

/* The calls of a group run side by side, even where they share a ring. */
static bool add_calls(struct draft *draft) {
    for (uint32_t call = 0; call < draft->program->call_count; call++)
        add_call(draft, call);
    if (!draft->failed)
        add_rings(draft);
    return !draft->failed;
}

static struct small_needs size_blocks(const struct draft *draft) {
    struct small_program *small = draft->small;
    uint32_t vecs = MAX(draft->longest / VEC_BYTES, 1);
    uint32_t rows = DIVIDE_UP(vecs, SMALL_COPY_THREADS);
    uint32_t threads = MIN(ROUND_UP(vecs, KERNEL_WARP), SMALL_COPY_THREADS);
    uint32_t sources = MAX(draft->most_sources, 1);
    uint32_t passes = DIVIDE_UP(rows, SMALL_STAGED_MAX / sources);
    small->pass_rows = (uint8_t)DIVIDE_UP(rows, passes);
    /* A short step stages a whole chunk of one source. */
    uint32_t staged = MAX(small->pass_rows * sources, rows);
    return (struct small_needs){.blocks = draft->blocks,
                                .copy_threads = threads,
                                .stage_bytes = staged * SMALL_COPY_THREADS * VEC_BYTES,
                                .type = draft->type == EXEC_TYPES ? EXEC_FLOAT32 : draft->type};
}

static uint64_t count_chunks(const struct exec_program *program) {
    uint64_t chunks = 0;
    for (uint32_t lane = 0; lane < program->lane_count; lane++)
        chunks += EXEC_ARRAY(program, exec_lane, lanes)[lane].plan.chunks;
    return chunks;
}

bool small_program_make(const struct exec_program *program, uint32_t blocks_max,
                        struct small_program *small, struct small_needs *needs) {
    if (program->call_count > (program->normalises ? 1 : SMALL_CALLS_MAX))
        return false;
    uint64_t chunks = count_chunks(program);
    if (!chunks || chunks > blocks_max)
        return false;
    const struct draft blank = {program, small, .strands_max = blocks_max / (uint32_t)chunks,
                                .type = EXEC_TYPES};
    struct draft draft = blank;
    draft.may_forward = true;
    bool made = add_calls(&draft);
    /* Forwarding takes more steps and ends. */
    if (!made && draft.has_forwarded) {
        draft = blank;
        made = add_calls(&draft);
    }
    if (!made)
        return false;
    small->call_count = (uint8_t)program->call_count;
    small->collectives = (uint8_t)program->collectives;
    small->norm = draft.call->norm;
    small->output = draft.call->output;
    *needs = size_blocks(&draft);
    return true;
}
