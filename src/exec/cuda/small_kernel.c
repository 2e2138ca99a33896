/* Deals a program's lanes into a share for each block of a small kernel. */
#include "exec/cuda/small_draft.h"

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
    uint8_t strands[SMALL_STEPS_MAX] = {0};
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
                small_draft_add_step(draft, &steps[s]);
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
    small->norm = EXEC_ARRAY(program, exec_call, calls)->norm;
    small->output = EXEC_ARRAY(program, exec_call, calls)->output;
    *needs = size_blocks(&draft);
    return true;
}
