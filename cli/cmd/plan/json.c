/* The study, for --json. */
#include "cmd/plan/study.h"

static const struct schema link_schema =
    SCHEMA_OF(study_link, TEXT(from), TEXT(to), NUMBER(flow.bytes, NAMED("bytes")),
              NUMBER(flow.relayed, NAMED("relayed_bytes")));

static json_t *describe_operands(const struct plan_schedule *schedule, uint32_t first,
                                 uint32_t count) {
    json_t *list = json_array();
    for (uint32_t i = first; i < first + count; i++) {
        const struct plan_operand *operand = &schedule->operands[i];
        const char *buffer = operand->place == PLAN_INPUT ? "input" : "output";
        json_array_append_new(list,
                              operand->place == PLAN_PORT
                                  ? json_pack("{si}", "rank", schedule->ports[operand->port].peer)
                                  : json_pack("{sI}", buffer, (json_int_t)operand->at));
    }
    return list;
}

static json_t *describe_lane(const struct plan_schedule *schedule, const struct plan_lane *lane) {
    json_t *steps = json_array();
    for (uint32_t s = lane->first_step; s < lane->first_step + lane->steps; s++) {
        const struct plan_step *step = &schedule->steps[s];
        json_array_append_new(
            steps, json_pack("{sI so so sb}", "bytes", (json_int_t)step->bytes, "sources",
                             describe_operands(schedule, step->first_operand, step->sources),
                             "destinations",
                             describe_operands(schedule, step->first_operand + step->sources,
                                               step->destinations),
                             "finishes", step->finishes));
    }
    return json_pack("{sI si si so}", "chunks", (json_int_t)lane->chunks, "chunk_bytes",
                     (int)lane->chunk_bytes, "width", (int)lane->width, "steps", steps);
}

static json_t *describe_schedules(const struct study *study) {
    json_t *list = json_array();
    for (uint32_t rank = 0; rank < study->rank_count; rank++) {
        const struct plan_schedule *schedule = &study->schedules[rank];
        if (!study_shows(study, rank))
            continue;
        json_t *lanes = json_array();
        for (uint32_t l = 0; l < schedule->lane_count; l++)
            json_array_append_new(lanes, describe_lane(schedule, &schedule->lanes[l]));
        json_array_append_new(
            list, json_pack("{si si sI so}", "rank", rank, "node", study->nodes[rank], "ring_bytes",
                            (json_int_t)study_ring_bytes(schedule), "lanes", lanes));
    }
    return list;
}

static json_t *describe_links(struct study_links links) {
    return schema_pack(SCHEMA_ARRAY(&link_schema), &links);
}

static json_t *describe_assumptions(const struct study *study) {
    const struct plan_wire_costs *wire = &plan_wires[study->wire];
    return json_pack("{sI sI sf ss sf sf sf sI}", "rate", (json_int_t)study->rate, "pcie_rate",
                     (json_int_t)study->pcie_rate, "latency_us", study->latency, "wire",
                     study_wire_names[study->wire], "message_us", (double)wire->message,
                     "launch_us", (double)wire->launch, "staging_us_per_kib",
                     (double)wire->staging * 1024, "staged_bytes", (json_int_t)wire->staged_bytes);
}

json_t *study_describe(const struct study *study) {
    const struct plan_call *call = &study->call;
    json_t *root = study_has_root(study) ? json_integer(call->root) : json_null();
    json_t *check = study->check
                        ? json_pack("{sb ss?}", "proven", !study->disproof, "why", study->disproof)
                        : NULL;
    return json_pack(
        "{ss ss si ss sI sI so sb so ss sf so sb so so so sI so*}", "operation", study->operation,
        "topology", study->cabling, "ranks", study->rank_count, "shape", study->shape, "bytes",
        (json_int_t)study->size, "share_bytes", (json_int_t)call->bytes, "root", root, "in_place",
        call->in_place, "assumed", describe_assumptions(study), "algorithm", study->algorithm->name,
        "predicted_us", study->predicted, "algorithms",
        schema_pack(&study_predictions_schema, &study->predictions), "deterministic",
        study->deterministic, "schedules", describe_schedules(study), "links",
        describe_links(study_cables(study)), "uplinks", describe_links(study_uplinks(study)),
        "bytes_within_nodes", (json_int_t)study->within_nodes, "check", check);
}
