/* `braid plan`: its arguments, and the choice of the algorithm. */
#include "cmd/plan/study.h"

#include <math.h>

#define SIZE_MOST ((uint64_t)1 << 40)
#define RATE_LEAST 100000
#define RATE_MOST 400000000000
#define LATENCY_MOST 1e6
#define SPARK_RATE ((uint64_t)(PLAN_SPARK_BANDWIDTH / LAB_HALVES) * 8000000)

static const struct operation_name {
    const char *name;
    enum plan_operation operation;
} operation_names[] = {
    {"all_reduce", PLAN_ALL_REDUCE},
    {"all_gather", PLAN_ALL_GATHER},
    {"reduce_scatter", PLAN_REDUCE_SCATTER},
    {"broadcast", PLAN_BROADCAST},
    {"reduce", PLAN_REDUCE},
    {"alltoall", PLAN_ALL_TO_ALL},
    {"gather", PLAN_GATHER},
    {"scatter", PLAN_SCATTER},
    {"send", PLAN_SEND},
};

enum {
    RANKS = 256,
    PER_NODE,
    ROOT,
    IN_PLACE,
    DETERMINISTIC,
    RATE,
    PCIE_RATE,
    WIRE,
    LATENCY,
    LEAVES_UNKNOWN,
    ALGORITHM,
    SHOW,
    CHECK,
    JSON
};

static const struct argp_option flags[] = {
    {.doc = "The call:"},
    {"ranks", RANKS, "NODE,...", 0, "The node of each rank, in order (every node)", 0},
    {"per-node", PER_NODE, "N", 0, "N consecutive ranks for each of those (1)", 0},
    {"root", ROOT, "RANK", 0, "Where the operation has one (0)", 0},
    {"in-place", IN_PLACE, 0, 0, "The two buffers overlap", 0},
    {"deterministic", DETERMINISTIC, 0, 0, "As with BRAID_DETERMINISTIC=1", 0},
    {"leaves-unknown", LEAVES_UNKNOWN, 0, 0, "As if no rank were told its leaf switch", 0},
    {.doc = "Speeds, a Spark's unless given. Rates are bits a second each way, such as 400M:"},
    {"rate", RATE, "RATE", 0, "For each of a port's two halves (96G)", 0},
    {"pcie-rate", PCIE_RATE, "RATE", 0,
     "For each of the two PCIe links, which a node's ports share (96G)", 0},
    {"wire", WIRE, "WIRE", 0, "rdma, tcp or fast-tcp, which sets a message's cost (rdma)", 0},
    {"latency", LATENCY, "US", 0, "Microseconds for each hop (the wire's: 6.5, 20 or 24)", 0},
    {.doc = "The report:"},
    {"algorithm", ALGORITHM, "NAME", 0, "Show this one in place of the planner's choice", 0},
    {"show", SHOW, "RANK|all", 0, "Whose schedule to print (0)", 0},
    {"check", CHECK, 0, 0, "Prove all the ranks' schedules, or fail", 0},
    {"json", JSON, 0, 0, "Print it as JSON", 0},
    {0},
};

struct request {
    struct study *study;
    uint32_t per_node;
    bool has_root;
};

static void take_operation(const struct argp_state *state, struct study *study, const char *text) {
    char names[BASE_TEXT_MAX] = "";
    for (size_t i = 0; i < COUNT_OF(operation_names); i++) {
        base_append(names, sizeof names, "%s%s", i ? ", " : "", operation_names[i].name);
        if (strcmp(text, operation_names[i].name) == 0) {
            study->operation = operation_names[i].name;
            study->call.operation = operation_names[i].operation;
        }
    }
    if (!study->operation)
        argp_error(state, "no operation is called '%s'; choose from %s", text, names);
}

static void take_argument(const struct argp_state *state, struct study *study, const char *text) {
    char why[BASE_TEXT_MAX];
    if (state->arg_num == 1)
        study->cabling = text;
    if (state->arg_num == 0)
        take_operation(state, study, text);
    else if (state->arg_num == 1 && !lab_cabling_parse(text, STUDY_NODES_MAX, &study->cables, why))
        argp_error(state, "%s", why);
    else if (state->arg_num == 2)
        study->size = cli_option_size(state, "SIZE", text, 0, SIZE_MOST);
    else if (state->arg_num > 2)
        argp_error(state, "'%s' is one argument too many", text);
}

static uint64_t take_rate(const struct argp_state *state, const char *option, const char *text) {
    uint64_t rate;
    if (!cli_parse_rate(text, &rate) || rate < RATE_LEAST || rate > RATE_MOST)
        argp_error(state, "%s is '%s', and must be bits a second from 100K to 400G", option, text);
    return rate;
}

static double take_latency(const struct argp_state *state, const char *text) {
    char *end;
    double latency = strtod(text, &end);
    if (end == text || *end || text[strspn(text, "0123456789.")] || latency > LATENCY_MOST)
        argp_error(state, "--latency is '%s', and must be microseconds from 0 to %.0f", text,
                   LATENCY_MOST);
    return latency;
}

static uint8_t take_wire(const struct argp_state *state, const char *text) {
    uint8_t wire = 0;
    while (wire < PLAN_WIRES &&
           (!study_wire_names[wire] || strcmp(text, study_wire_names[wire]) != 0))
        wire++;
    if (wire == PLAN_WIRES)
        argp_error(state, "--wire is '%s', and must be rdma, tcp or fast-tcp", text);
    return wire;
}

static void take_ranks(const struct argp_state *state, struct study *study, char *list) {
    for (study->rank_count = 0; list && study->rank_count < PLAN_RANKS_MAX; study->rank_count++)
        study->nodes[study->rank_count] = cli_option_number(
            state, "a node of --ranks", strsep(&list, ","), 0, STUDY_NODES_MAX - 1);
    if (list)
        argp_error(state, "--ranks has more than %d ranks", PLAN_RANKS_MAX);
}

static void place_ranks(const struct argp_state *state, struct study *study, uint32_t per_node) {
    uint32_t nodes = study->cables.node_count;
    if (!study->rank_count)
        for (; study->rank_count < nodes; study->rank_count++)
            study->nodes[study->rank_count] = study->rank_count;
    study->rank_count *= per_node;
    if (study->rank_count > PLAN_RANKS_MAX)
        argp_error(state, "that is %u ranks, and a communicator has at most %d", study->rank_count,
                   PLAN_RANKS_MAX);
    for (uint32_t rank = study->rank_count; rank-- > 0;) {
        study->nodes[rank] = study->nodes[rank / per_node];
        if (study->nodes[rank] >= nodes)
            argp_error(state, "--ranks names node %u, and the nodes are 0 to %u",
                       study->nodes[rank], nodes - 1);
    }
}

static void settle(const struct argp_state *state, const struct request *request) {
    enum { ELEMENT_MAX = 8 };
    struct study *study = request->study;
    struct plan_call *call = &study->call;
    if (state->arg_num < 3)
        argp_error(state,
                   "give an operation, a topology and a size: braid plan all_reduce ring:4 16K");
    place_ranks(state, study, request->per_node);
    if (study->latency < 0)
        study->latency = plan_wires[study->wire].latency;
    uint32_t size = study->rank_count;
    if (request->has_root &&
        (!plan_operation_has_root(call->operation) || call->operation == PLAN_SEND))
        argp_error(state, "%s has no root", study->operation);
    if (call->root >= size || (study->shown >= size && study->shown != STUDY_ALL_RANKS))
        argp_error(state, "%s must be a rank from 0 to %u",
                   call->root >= size ? "--root" : "--show", size - 1);
    if (call->operation == PLAN_SEND && (size != 2 || call->in_place))
        argp_error(state, "a send goes from rank 0 to rank 1 of two, and not in place; name their "
                          "nodes as in --ranks 0,2");
    call->root = call->operation == PLAN_SEND ? 1 : call->root;
    /* The size is the larger buffer's. Shares are rounded up to suit any type. */
    call->bytes = 1;
    struct plan_buffers buffers = plan_call_buffers(call, size, call->root);
    uint64_t shares = MAX(buffers.input, buffers.output);
    call->bytes = shares > 1 ? ROUND_UP(DIVIDE_UP(study->size, shares), ELEMENT_MAX) : study->size;
    study->size = call->bytes * shares;
}

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct request *request = state->input;
    struct study *study = request->study;
    switch (key) {
    case ARGP_KEY_ARG:
        take_argument(state, study, text);
        return 0;
    case RANKS:
        take_ranks(state, study, text);
        return 0;
    case PER_NODE:
        request->per_node = cli_option_number(state, "--per-node", text, 1, PLAN_RANKS_MAX);
        return 0;
    case ROOT:
        study->call.root = cli_option_number(state, "--root", text, 0, PLAN_RANKS_MAX - 1);
        request->has_root = true;
        return 0;
    case IN_PLACE:
        study->call.in_place = true;
        return 0;
    case DETERMINISTIC:
        study->deterministic = true;
        return 0;
    case RATE:
        study->rate = take_rate(state, "--rate", text);
        return 0;
    case PCIE_RATE:
        study->pcie_rate = take_rate(state, "--pcie-rate", text);
        return 0;
    case WIRE:
        study->wire = take_wire(state, text);
        return 0;
    case LEAVES_UNKNOWN:
        study->leaves_unknown = true;
        return 0;
    case LATENCY:
        study->latency = take_latency(state, text);
        return 0;
    case ALGORITHM:
        study->forced = text;
        return 0;
    case SHOW:
        study->shown = strcmp(text, "all") == 0
                           ? STUDY_ALL_RANKS
                           : cli_option_number(state, "--show", text, 0, PLAN_RANKS_MAX - 1);
        return 0;
    case CHECK:
        study->check = true;
        return 0;
    case JSON:
        study->json = true;
        return 0;
    case ARGP_KEY_END:
        settle(state, request);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static int pick_algorithm(struct study *study) {
    char names[BASE_TEXT_MAX] = "";
    study->algorithm = plan_choose(study->topology, &study->call);
    if (!study->forced)
        return CLI_OK;
    for (uint32_t i = 0; i < plan_algorithm_count; i++) {
        study->algorithm = &plan_algorithms[i];
        if (study->algorithm->operation != study->call.operation ||
            !isfinite(plan_predict(study->algorithm, study->topology, &study->call)))
            continue;
        if (strcmp(study->algorithm->name, study->forced) == 0)
            return CLI_OK;
        base_append(names, sizeof names, "%s%s", names[0] ? ", " : "", study->algorithm->name);
    }
    return CLI_FAIL(CLI_USAGE, "no algorithm called '%s' applies to this %s; choose from %s",
                    study->forced, study->operation, names);
}

static int tell(struct study *study) {
    /* All the schedules of a ring have steps as the square of its ranks. */
    enum { SHOWN_MAX = 256 };
    if (study->shown == STUDY_ALL_RANKS && study->rank_count > SHOWN_MAX)
        return CLI_FAIL(CLI_USAGE, "--show all takes at most %d ranks", SHOWN_MAX);
    json_t *report = study_report(study);
    if (!report)
        return CLI_FAULT;
    int status = CLI_OK;
    if (study->json) {
        status = cli_json_print(stdout, json_incref(report));
    } else {
        study_print(report);
        if (fflush(stdout) != 0 || ferror(stdout))
            status = CLI_FAIL(CLI_FAULT, "cannot write the report: %m");
    }
    const char *why = json_string_value(json_object_get(json_object_get(report, "check"), "why"));
    if (why)
        status = CLI_FAIL(CLI_FAULT, "not proven: %s", why);
    json_decref(report);
    return status;
}

int cli_plan(int argc, char **argv) {
    static const struct argp parser = {
        .options = flags,
        .parser = on_option,
        .args_doc = "OPERATION TOPOLOGY SIZE",
        .doc =
            "Show the schedule, the bytes on each link and the predicted time of one call.\v"
            "OPERATION is all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, "
            "gather, scatter or send. TOPOLOGY is pair, ring:N, chain:N, switch:N, leaves:LxN, or "
            "cables "
            "such as 0.0-1.1,1.0-s0,2.0-s0, as for `braid lab`. SIZE, such as 16K, is that of the "
            "larger buffer, as for `braid bench`.\n\n"
            "Example:\n"
            "  braid plan all_reduce ring:4 16K"};
    static struct study study;
    study.rate = study.pcie_rate = SPARK_RATE;
    study.latency = -1;
    struct request request = {.study = &study, .per_node = 1};
    if (cli_parse_arguments(&parser, argc, argv, 0, &request) != 0)
        return CLI_USAGE;
    int status = study_connect(&study);
    status = status ? status : pick_algorithm(&study);
    status = status ? status : tell(&study);
    plan_topology_free(study.topology);
    free(study.routes);
    return status;
}
