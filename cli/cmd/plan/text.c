/* The study, for people. */
#include "cmd/plan/study.h"

#include <math.h>

enum { LISTED_MAX = 64 }; /* of steps, lanes or links. The JSON has them all */

static void print_call(const struct study *study) {
    printf("%s of %s", study->operation, cli_size_text(study->size));
    if (study->call.bytes != study->size)
        printf(" in shares of %s", cli_size_text(study->call.bytes));
    if (study_has_root(study))
        printf(", root %u", study->call.root);
    printf("%s%s, on %s with %u rank%s\n", study->call.in_place ? ", in place" : "",
           study->deterministic ? ", deterministic" : "", study->cabling, study->rank_count,
           study->rank_count == 1 ? "" : "s");
    printf("Shape: %s\n", study->shape);
}

static void print_predictions(const struct study *study) {
    const struct plan_wire_costs *wire = &plan_wires[study->wire];
    const char *chosen = study->algorithm->name;
    printf(
        "Algorithm: %s\n\nPredicted time: %.1f us. This is a model's figure, not a measurement.\n"
        "It assumes %g Gbit/s a half, %g Gbit/s a PCIe link, %g us a hop and %g us a message.\n",
        chosen, study->predicted, (double)study->rate / 1e9, (double)study->pcie_rate / 1e9,
        study->latency, (double)wire->message);
    if (wire->launch > 0)
        printf("A call between nodes also pays %g us, and %g us for each of its first %g KiB.\n",
               (double)wire->launch, (double)wire->staging * 1024,
               (double)wire->staged_bytes / 1024);
    ARRAY_EACH (each, study->predictions) {
        if (isfinite(each->microseconds))
            printf("  %c %-12s %11.1f us\n", strcmp(each->algorithm, chosen) ? ' ' : '*',
                   each->algorithm, each->microseconds);
        else
            printf("    %-12s does not apply\n", each->algorithm);
    }
}

static void print_operands(const struct plan_schedule *schedule, uint32_t first, uint32_t count,
                           const char *between) {
    for (uint32_t i = 0; i < count; i++) {
        const struct plan_operand *operand = &schedule->operands[first + i];
        fputs(i ? between : "", stdout);
        if (operand->place == PLAN_PORT)
            printf("rank %u", schedule->ports[operand->port].peer);
        else
            printf("%s@%ju", operand->place == PLAN_INPUT ? "input" : "output", operand->at);
    }
}

static void print_remainder(uint32_t count, const char *items) {
    if (count > LISTED_MAX)
        printf("    and %u more %s, which --json lists\n", count - LISTED_MAX, items);
}

static void print_lane(const struct plan_schedule *schedule, uint32_t number) {
    const struct plan_lane *lane = &schedule->lanes[number];
    printf("  lane %u: %ju chunk%s of up to %s\n", number, lane->chunks,
           lane->chunks == 1 ? "" : "s", cli_size_text(lane->chunk_bytes));
    for (uint32_t i = 0; i < MIN(lane->steps, LISTED_MAX); i++) {
        const struct plan_step *step = &schedule->steps[lane->first_step + i];
        printf("    %9s  ", cli_size_text(step->bytes));
        print_operands(schedule, step->first_operand, step->sources, " + ");
        printf(step->finishes ? " => " : " -> ");
        print_operands(schedule, step->first_operand + step->sources, step->destinations, ", ");
        printf("\n");
    }
    print_remainder(lane->steps, "steps");
}

static void print_schedule(const struct study *study, uint32_t rank) {
    const struct plan_schedule *schedule = &study->schedules[rank];
    printf("\nSchedule of rank %u, on node %u, with %s of rings:\n", rank, study->nodes[rank],
           cli_size_text(study_ring_bytes(schedule)));
    for (uint32_t i = 0; i < MIN(schedule->lane_count, LISTED_MAX); i++)
        print_lane(schedule, i);
    print_remainder(schedule->lane_count, "lanes");
}

static void print_links(struct study_links links, const char *kind) {
    uint64_t most = 0;
    ARRAY_EACH (link, links)
        most = MAX(most, link->flow.bytes);
    if (links.count)
        printf("\nBytes on each %s, at most %s:\n", kind, cli_size_text(most));
    for (uint32_t i = 0; i < MIN(links.count, LISTED_MAX); i++) {
        const struct study_link *link = &links.items[i];
        printf("  %5s -> %-5s %9s", link->from, link->to, cli_size_text(link->flow.bytes));
        if (link->flow.relayed)
            printf("  (%s relayed)", cli_size_text(link->flow.relayed));
        printf("\n");
    }
    print_remainder(links.count, "links");
}

void study_print(const struct study *study) {
    print_call(study);
    print_predictions(study);
    for (uint32_t rank = 0; rank < study->rank_count; rank++)
        if (study_shows(study, rank))
            print_schedule(study, rank);
    print_links(study_cables(study), "link");
    if (study->within_nodes)
        printf("    within nodes %9s\n", cli_size_text(study->within_nodes));
    print_links(study_uplinks(study), "uplink");
    if (study->check && !study->disproof)
        printf("\nProven: every output is right, and nothing races or deadlocks.\n");
}
