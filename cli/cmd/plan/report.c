/* The report: predictions, schedules, the bytes on each link, and the proof. */
#include "cmd/plan/study.h"

#include <math.h>

static json_t *describe_algorithms(const struct study *study) {
    json_t *list = json_array();
    for (uint32_t i = 0; i < plan_algorithm_count; i++) {
        const struct plan_algorithm *algorithm = &plan_algorithms[i];
        if (algorithm->operation != study->call.operation)
            continue;
        double time = plan_predict(algorithm, study->topology, &study->call);
        json_array_append_new(list, json_pack("{ss so}", "name", algorithm->name, "predicted_us",
                                              isfinite(time) ? json_real(time) : json_null()));
    }
    return list;
}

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

static json_t *describe_rank(const struct study *study, const struct plan_schedule *schedule,
                             uint32_t rank) {
    json_t *lanes = json_array();
    json_int_t rings = 0;
    for (uint32_t l = 0; l < schedule->lane_count; l++)
        json_array_append_new(lanes, describe_lane(schedule, &schedule->lanes[l]));
    for (uint32_t p = 0; p < schedule->port_count; p++)
        rings += link_ring_bytes(schedule->ports[p].channel);
    return json_pack("{si si sI so}", "rank", (int)rank, "node", (int)study->nodes[rank],
                     "ring_bytes", rings, "lanes", lanes);
}

static void carry_schedule(struct study *study, const struct plan_schedule *schedule,
                           uint32_t rank) {
    uint64_t sent[PLAN_RANKS_MAX] = {0};
    for (uint32_t s = 0; s < schedule->step_count; s++) {
        const struct plan_step *step = &schedule->steps[s];
        const struct plan_operand *to = &schedule->operands[step->first_operand + step->sources];
        for (uint32_t i = 0; i < step->destinations; i++)
            if (to[i].place == PLAN_PORT)
                sent[schedule->ports[to[i].port].peer] += step->bytes;
    }
    for (uint32_t peer = 0; peer < study->rank_count; peer++)
        if (sent[peer])
            study_carry(study, rank, peer, sent[peer]);
}

static json_t *describe_link(const char *from, const char *to, struct study_flow flow) {
    return json_pack("{ss ss sI sI}", "from", from, "to", to, "bytes", (json_int_t)flow.bytes,
                     "relayed_bytes", (json_int_t)flow.relayed);
}

/* Each direction of each cable. */
static json_t *describe_links(const struct study *study) {
    json_t *list = json_array();
    for (uint32_t i = 0; i < study->cables.node_count * LAB_PORTS; i++) {
        uint32_t node = i / LAB_PORTS, number = i % LAB_PORTS;
        const struct lab_port *port = &study->cables.ports[node][number];
        char near[24], far[24];
        if (port->leads == LAB_UNCABLED)
            continue;
        base_format(near, sizeof near, "%u.%u", node, number);
        if (port->leads == LAB_TO_SWITCH)
            base_format(far, sizeof far, "s%u", port->far);
        else
            base_format(far, sizeof far, "%u.%u", port->far, port->far_port);
        json_array_append_new(list, describe_link(near, far, study->sent[node][number]));
        if (port->leads == LAB_TO_SWITCH)
            json_array_append_new(list, describe_link(far, near, study->received[node][number]));
    }
    return list;
}

static json_t *describe_uplinks(const struct study *study) {
    json_t *list = json_array();
    for (uint32_t leaf = 0; leaf < study->cables.leaf_count; leaf++) {
        char name[24];
        base_format(name, sizeof name, "s%u", leaf);
        json_array_append_new(list, describe_link(name, "spine", study->up[leaf]));
        json_array_append_new(list, describe_link("spine", name, study->down[leaf]));
    }
    return list;
}

static bool emit(const struct study *study, uint32_t rank, struct plan_call *call,
                 struct plan_schedule *schedule) {
    const struct plan_algorithm *algorithm = study->algorithm;
    *call = study->call;
    if (call->operation == PLAN_SEND && rank == call->root) {
        *call = (struct plan_call){PLAN_RECEIVE, 0, call->bytes, false};
        algorithm = plan_choose(study->topology, call);
    }
    return plan_emit(algorithm, study->topology, call, rank, schedule) == OK;
}

/* Adds all that needs the schedules. They are kept together only for the checker. */
static bool add_schedules(struct study *study, json_t *report) {
    uint32_t size = study->rank_count;
    struct plan_schedule *schedules = cli_allocate(size, sizeof *schedules);
    struct plan_call *calls = cli_allocate(size, sizeof *calls);
    json_t *shown = json_array();
    bool good = true;
    for (uint32_t rank = 0; rank < size; rank++) {
        good = emit(study, rank, &calls[rank], &schedules[rank]);
        if (!good)
            break;
        carry_schedule(study, &schedules[rank], rank);
        if (study->shown == rank || study->shown == STUDY_ALL_RANKS)
            json_array_append_new(shown, describe_rank(study, &schedules[rank], rank));
        if (!study->check)
            plan_schedule_free(&schedules[rank]);
    }
    json_object_set_new(report, "schedules", shown);
    json_object_set_new(report, "links", describe_links(study));
    json_object_set_new(report, "uplinks", describe_uplinks(study));
    json_object_set_new(report, "bytes_within_nodes",
                        json_integer((json_int_t)study->within_nodes));
    if (good && study->check) {
        char why[BASE_TEXT_MAX];
        bool proven = plan_check(schedules, calls, size, study->deterministic, why);
        json_object_set_new(report, "check",
                            json_pack("{sb ss?}", "proven", proven, "why", proven ? NULL : why));
    }
    for (uint32_t rank = 0; rank < size; rank++)
        plan_schedule_free(&schedules[rank]);
    free(schedules);
    free(calls);
    return good;
}

json_t *study_report(struct study *study) {
    const struct plan_call *call = &study->call;
    const struct plan_wire_costs *wire = &plan_wires[study->wire];
    char shape[BASE_TEXT_MAX];
    plan_topology_describe(study->topology, shape, sizeof shape);
    json_t *report = json_pack(
        "{ss ss si ss sI sI so sb s{sI sI sf ss sf} ss sf so}", "operation", study->operation,
        "topology", study->cabling, "ranks", (int)study->rank_count, "shape", shape, "bytes",
        (json_int_t)study->size, "share_bytes", (json_int_t)call->bytes, "root",
        plan_operation_has_root(call->operation) && call->operation != PLAN_SEND
            ? json_integer(call->root)
            : json_null(),
        "in_place", call->in_place, "assumed", "rate", (json_int_t)study->rate, "pcie_rate",
        (json_int_t)study->pcie_rate, "latency_us", study->latency, "wire",
        study_wire_names[study->wire], "message_us", (double)wire->message, "algorithm",
        study->algorithm->name, "predicted_us",
        plan_predict(study->algorithm, study->topology, call), "algorithms",
        describe_algorithms(study));
    json_object_update_new(json_object_get(report, "assumed"),
                           json_pack("{sf sf sI}", "launch_us", (double)wire->launch,
                                     "staging_us_per_kib", (double)wire->staging * 1024,
                                     "staged_bytes", (json_int_t)wire->staged_bytes));
    json_object_set_new(report, "deterministic", json_boolean(study->deterministic));
    if (report && add_schedules(study, report))
        return report;
    json_decref(report);
    cli_say("out of host memory");
    return NULL;
}
