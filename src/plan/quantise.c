/* Where a sum is quantised, so that every rank still gets the same bits.
 *
 * A value is quantised once, by the step that makes it and sends it, and that step's other
 * destinations get what the peers will decode. A step that only forwards passes the codes on. Two
 * more rules cover values that several ranks work out for themselves. The checker proves that
 * these are enough. */
#include "plan/algorithms/algorithms.h"

static const struct plan_operand *operands_of(const struct plan_schedule *schedule,
                                              const struct plan_step *step) {
    return &schedule->operands[step->first_operand];
}

static bool sends(const struct plan_schedule *schedule, const struct plan_step *step) {
    for (uint32_t i = 0; i < step->destinations; i++)
        if (operands_of(schedule, step)[step->sources + i].place == PLAN_PORT)
            return true;
    return false;
}

static bool copies_from(const struct plan_schedule *schedule, const struct plan_step *step,
                        enum plan_place place) {
    return step->sources == 1 && operands_of(schedule, step)->place == place;
}

/* A rank that has sent some of its input, and then adds it too, must add what its peers do. */
static void quantise_later_reads(const struct plan_schedule *schedule, struct plan_step *sender,
                                 const struct plan_step *end) {
    uint64_t at = operands_of(schedule, sender)->at;
    for (struct plan_step *step = sender + 1; step < end; step++)
        for (uint32_t i = 0; step->sources > 1 && i < step->sources; i++) {
            const struct plan_operand *source = &operands_of(schedule, step)[i];
            if (source->place == PLAN_INPUT && source->at == at)
                step->quantises_input = true;
        }
}

bool plan_quantise(const struct plan_algorithm *algorithm, struct plan_schedule *schedule,
                   uint32_t first_lane) {
    if (first_lane == schedule->lane_count)
        return false;
    uint32_t first_port = schedule->lanes[first_lane].first_port;
    if (first_port == schedule->port_count ||
        schedule->ports[first_port].channel != LINK_COLLECTIVE_BULK)
        return false;
    /* One rank may keep a total that another also works out, and sends. In a butterfly, either all
     * of them send it or none does. */
    bool quantises_totals =
        algorithm->operation == PLAN_ALL_REDUCE && algorithm->emit != plan_butterfly;
    for (uint32_t l = first_lane; l < schedule->lane_count; l++) {
        struct plan_step *step = &schedule->steps[schedule->lanes[l].first_step];
        for (const struct plan_step *end = step + schedule->lanes[l].steps; step < end; step++) {
            step->quantises = (sends(schedule, step) && !copies_from(schedule, step, PLAN_PORT)) ||
                              (step->finishes && quantises_totals);
            if (step->quantises && copies_from(schedule, step, PLAN_INPUT))
                quantise_later_reads(schedule, step, end);
        }
    }
    return true;
}
