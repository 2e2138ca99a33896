/* From a schedule's steps to a small program's, with their ends. Here a step may go to the link. */
#include "exec/cuda/small_draft.h"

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

void small_draft_add_step(struct draft *draft, const struct plan_step *step) {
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
