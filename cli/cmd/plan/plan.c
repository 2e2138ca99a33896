/* `braid plan`: its arguments, the choice of the algorithm, and the schedules. */
#include "cmd/plan/study.h"

#include <math.h>

#include "util/options.h"

#define SIZE_MOST ((uint64_t)1 << 40)
#define RATE_LEAST 100000
#define RATE_MOST 400000000000
#define LATENCY_MOST 1e6
#define SPARK_RATE ((uint64_t)(PLAN_SPARK_BANDWIDTH / LAB_HALVES) * 8000000)

static const char *const operation_names[] = {[PLAN_ALL_REDUCE] = "all_reduce",
                                              [PLAN_ALL_GATHER] = "all_gather",
                                              [PLAN_REDUCE_SCATTER] = "reduce_scatter",
                                              [PLAN_BROADCAST] = "broadcast",
                                              [PLAN_REDUCE] = "reduce",
                                              [PLAN_ALL_TO_ALL] = "alltoall",
                                              [PLAN_GATHER] = "gather",
                                              [PLAN_SCATTER] = "scatter",
                                              [PLAN_SEND] = "send"};

static struct study study;
static uint32_t per_node = 1;
static bool has_root;

static void take_ranks(struct cli_value value) {
    struct texts nodes = texts_split(value.text);
    if (nodes.count > PLAN_RANKS_MAX)
        cli_refuse("--ranks has more than %d ranks", PLAN_RANKS_MAX);
    study.rank_count = 0;
    ARRAY_EACH (node, nodes)
        study.nodes[study.rank_count++] =
            cli_option_number("a node of --ranks", *node, 0, STUDY_NODES_MAX - 1);
}

static void take_rate(struct cli_value value) {
    uint64_t *rate = value.context;
    if (!cli_parse_rate(value.text, rate) || *rate < RATE_LEAST || *rate > RATE_MOST)
        cli_refuse("%s is '%s', and must be bits a second from 100K to 400G", value.option,
                   value.text);
}

static void take_wire(struct cli_value value) {
    for (study.wire = 0; study.wire < PLAN_WIRES; study.wire++)
        if (study_wire_names[study.wire] && strcmp(value.text, study_wire_names[study.wire]) == 0)
            return;
    cli_refuse("--wire is '%s', and must be rdma, tcp or fast-tcp", value.text);
}

static void take_latency(struct cli_value value) {
    const char *text = value.text;
    char *end;
    study.latency = strtod(text, &end);
    if (end == text || *end || text[strspn(text, "0123456789.")] || study.latency > LATENCY_MOST)
        cli_refuse("--latency is '%s', and must be microseconds from 0 to %.0f", text,
                   LATENCY_MOST);
}

static void take_shown(struct cli_value value) {
    study.shown = strcmp(value.text, "all") == 0
                      ? STUDY_ALL_RANKS
                      : cli_option_number(value.option, value.text, 0, PLAN_RANKS_MAX - 1);
}

static const struct cli_option options[] = {
    {.help = "The call:"},
    {"--ranks=NODE,...", "The node of each rank, in order (every node)", .take = take_ranks},
    {"--per-node=N", "N consecutive ranks for each of those (1)",
     .number = {&per_node, 1, PLAN_RANKS_MAX}},
    {"--root=RANK", "Where the operation has one (0)", .flag = &has_root,
     .number = {&study.call.root, 0, PLAN_RANKS_MAX - 1}},
    {"--in-place", "The two buffers overlap", .flag = &study.call.in_place},
    {"--deterministic", "As with BRAID_DETERMINISTIC=1", .flag = &study.deterministic},
    {"--leaves-unknown", "As if no rank were told its leaf switch", .flag = &study.leaves_unknown},
    {.help = "Speeds, a Spark's unless given. Rates are bits a second each way, such as 400M:"},
    {"--rate=RATE", "For each of a port's two halves (96G)", .take = take_rate,
     .context = &study.rate},
    {"--pcie-rate=RATE", "For each of the two PCIe links, which a node's ports share (96G)",
     .take = take_rate, .context = &study.pcie_rate},
    {"--wire=WIRE", "rdma, tcp or fast-tcp, which sets a message's cost (rdma)", .take = take_wire},
    {"--latency=US", "Microseconds for each hop (the wire's: 6.5, 20 or 24)", .take = take_latency},
    {.help = "The report:"},
    {"--algorithm=NAME", "Show this one in place of the planner's choice", .text = &study.forced},
    {"--show=RANK|all", "Whose schedule to print (0)", .take = take_shown},
    {"--check", "Prove all the ranks' schedules, or fail", .flag = &study.check},
    {"--json", "Print it as JSON", .flag = &study.json},
    {0},
};

static void take_operands(struct texts operands) {
    struct texts names = {.items = (const char **)operation_names,
                          .count = COUNT_OF(operation_names)};
    if (operands.count > 0)
        study.call.operation = cli_option_choice("operation", operands.items[0], names);
    if (operands.count > 1)
        lab_cabling_parse(operands.items[1], STUDY_NODES_MAX, &study.cables);
    if (operands.count < 3)
        cli_refuse("give an operation, a topology and a size: braid plan all_reduce ring:4 16K");
    study.operation = operands.items[0];
    study.cabling = operands.items[1];
    study.size = cli_option_size("SIZE", operands.items[2], 0, SIZE_MOST);
    if (operands.count > 3)
        cli_refuse("'%s' is one argument too many", operands.items[3]);
}

static void place_ranks(void) {
    uint32_t nodes = study.cables.node_count;
    if (!study.rank_count)
        for (; study.rank_count < nodes; study.rank_count++)
            study.nodes[study.rank_count] = study.rank_count;
    study.rank_count *= per_node;
    if (study.rank_count > PLAN_RANKS_MAX)
        cli_refuse("that is %u ranks, and a communicator has at most %d", study.rank_count,
                   PLAN_RANKS_MAX);
    for (uint32_t rank = study.rank_count; rank-- > 0;) {
        study.nodes[rank] = study.nodes[rank / per_node];
        if (study.nodes[rank] >= nodes)
            cli_refuse("--ranks names node %u, and the nodes are 0 to %u", study.nodes[rank],
                       nodes - 1);
    }
}

static void settle(void) {
    enum { ELEMENT_MAX = 8 };
    struct plan_call *call = &study.call;
    place_ranks();
    if (study.latency < 0)
        study.latency = plan_wires[study.wire].latency;
    uint32_t size = study.rank_count;
    if (has_root && !study_has_root(&study))
        cli_refuse("%s has no root", study.operation);
    if (call->root >= size || (study.shown >= size && study.shown != STUDY_ALL_RANKS))
        cli_refuse("%s must be a rank from 0 to %u", call->root >= size ? "--root" : "--show",
                   size - 1);
    if (call->operation == PLAN_SEND && (size != 2 || call->in_place))
        cli_refuse("a send goes from rank 0 to rank 1 of two, and not in place; name their "
                   "nodes as in --ranks 0,2");
    call->root = call->operation == PLAN_SEND ? 1 : call->root;
    /* The size is the larger buffer's. Shares are rounded up to suit any type. */
    call->bytes = 1;
    struct plan_buffers buffers = plan_call_buffers(call, size, call->root);
    uint64_t shares = MAX(buffers.input, buffers.output);
    call->bytes = shares > 1 ? ROUND_UP(DIVIDE_UP(study.size, shares), ELEMENT_MAX) : study.size;
    study.size = call->bytes * shares;
}

static int pick_algorithm(void) {
    struct texts names = {0};
    study.algorithm = plan_choose(study.topology, &study.call);
    for (uint32_t i = 0; i < plan_algorithm_count; i++) {
        const struct plan_algorithm *algorithm = &plan_algorithms[i];
        if (algorithm->operation != study.call.operation)
            continue;
        double time = plan_predict(algorithm, study.topology, &study.call);
        *ARRAY_ADD(study.predictions) = (struct study_prediction){algorithm->name, time};
        if (isfinite(time))
            *ARRAY_ADD(names) = algorithm->name;
        if (study.forced && strcmp(algorithm->name, study.forced) == 0)
            study.algorithm = algorithm;
    }
    if (study.forced && !ARRAY_FIND(names, study.forced))
        return CLI_FAIL(CLI_USAGE, "no algorithm called '%s' applies to this %s; choose from %s",
                        study.forced, study.operation, texts_join(names, ", "));
    study.predicted = plan_predict(study.algorithm, study.topology, &study.call);
    return CLI_OK;
}

/* All the schedules of a ring have steps as the square of its ranks, so few are kept. */
static int make_schedules(void) {
    enum { SHOWN_MAX = 256 };
    static struct plan_call calls[PLAN_RANKS_MAX];
    char why[BASE_TEXT_MAX];
    if (study.shown == STUDY_ALL_RANKS && study.rank_count > SHOWN_MAX)
        return CLI_FAIL(CLI_USAGE, "--show all takes at most %d ranks", SHOWN_MAX);
    for (uint32_t rank = 0; rank < study.rank_count; rank++) {
        const struct plan_algorithm *algorithm = study.algorithm;
        calls[rank] = study.call;
        if (study.call.operation == PLAN_SEND && rank == study.call.root) {
            calls[rank] = (struct plan_call){PLAN_RECEIVE, 0, study.call.bytes, false};
            algorithm = plan_choose(study.topology, &calls[rank]);
        }
        if (plan_emit(algorithm, study.topology, &calls[rank], rank, &study.schedules[rank]) != OK)
            return CLI_FAIL(CLI_FAULT, "out of host memory");
        study_carry(&study, rank);
        if (!study.check && !study_shows(&study, rank))
            plan_schedule_free(&study.schedules[rank]);
    }
    if (study.check &&
        !plan_check(study.schedules, calls, study.rank_count, study.deterministic, why))
        study.disproof = cli_format("%s", why);
    return CLI_OK;
}

static int report(void) {
    plan_topology_describe(study.topology, study.shape, sizeof study.shape);
    if (!study.json)
        study_print(&study);
    int status =
        study.json ? cli_json_print(stdout, study_describe(&study)) : cli_flush(stdout, "report");
    return study.disproof ? CLI_FAIL(CLI_FAULT, "not proven: %s", study.disproof) : status;
}

int cli_plan(int argc, char **argv) {
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "OPERATION TOPOLOGY SIZE",
        .help =
            "Show the schedule, the bytes on each link and the predicted time of one call.\v"
            "OPERATION is all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, "
            "gather, scatter or send. TOPOLOGY is pair, ring:N, chain:N, switch:N, leaves:LxN, or "
            "cables "
            "such as 0.0-1.1,1.0-s0,2.0-s0, as for `braid lab`. SIZE, such as 16K, is that of the "
            "larger buffer, as for `braid bench`.\n\n"
            "Example:\n"
            "  braid plan all_reduce ring:4 16K"};
    study.rate = study.pcie_rate = SPARK_RATE;
    study.latency = -1;
    take_operands(cli_parse(&syntax, argc, argv));
    settle();
    int status = study_connect(&study);
    status = status ? status : pick_algorithm();
    status = status ? status : make_schedules();
    return status ? status : report();
}
