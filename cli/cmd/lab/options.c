/* The command line, outside a lab and inside one. */
#include "cmd/lab/lab.h"

#include <ctype.h>
#include <string.h>

#include "util/options.h"

#define RATE_LEAST ((uint64_t)100 * 1000)
#define RATE_MOST ((uint64_t)400 * 1000 * 1000 * 1000)

static struct lab lab;
static uint32_t per_node = 1;
static uint32_t nodes_named; /* one more than the highest node that an option mentions */
static bool no_management;
static const char *report_path;
static const char *needs_rdma; /* an option that was given */

static uint64_t parse_rate(struct cli_value value) {
    uint64_t rate;
    if (!cli_parse_rate(value.text, &rate) || (rate && rate < RATE_LEAST) || rate > RATE_MOST)
        cli_refuse("%s is '%s', and must be bits a second from 100K to 400G, or 0", value.option,
                   value.text);
    return rate;
}

static double parse_share(struct cli_value value) {
    char *end;
    double share = strtod(value.text, &end);
    bool is_percent = end > value.text && *end == '%';
    share /= is_percent ? 100 : 1;
    if (!isdigit((unsigned char)value.text[0]) || end[is_percent] || share > 1)
        cli_refuse("%s is '%s', and must be from 0 to 1, or from 0%% to 100%%", value.option,
                   value.text);
    return share;
}

/* Takes the WHERE off WHERE=VALUE. */
static struct lab_place split_place(struct cli_value *value) {
    struct lab_place place = {LAB_ANY, LAB_ANY, LAB_ANY, false};
    const char *equals = strchr(value->text, '=');
    if (!equals)
        return place;
    if (!lab_place_parse(value->text, (size_t)(equals - value->text), &place) || place.management)
        cli_refuse("%s is '%s', and before the = must come NODE, NODE.PORT or NODE.PORT.HALF",
                   value->option, value->text);
    nodes_named = MAX(nodes_named, (uint32_t)place.node + 1);
    value->text = equals + 1;
    return place;
}

/* A PCIe link is written where a port would be. */
static void set_slot(struct lab_node *node, uint32_t slot, struct cli_value value) {
    struct lab_device *half = &node->devices[slot];
    if (strcmp(value.option, "--pcie-rate") == 0)
        node->pcie_rates[slot / LAB_HALVES] = parse_rate(value);
    else if (strcmp(value.option, "--memlock") == 0)
        node->memlock = cli_option_size(value.option, value.text, 0, (uint64_t)1 << 40);
    else if (strcmp(value.option, "--mtu") == 0)
        half->mtu = cli_option_number(value.option, value.text, 1280, LAB_MTU_MAX);
    else if (strcmp(value.option, "--rate") == 0)
        half->rate = parse_rate(value);
    else if (strcmp(value.option, "--loss") == 0)
        half->loss = parse_share(value);
    else if (strcmp(value.option, "--stale") == 0)
        half->stale = parse_share(value);
    else
        half->failed_connects = cli_option_number(value.option, value.text, 0, 1000000);
}

static void take_for_place(struct cli_value value) {
    struct lab_place place = split_place(&value);
    for (uint32_t node = 0; node < LAB_NODES_MAX; node++)
        for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++)
            if (lab_place_covers(place, node, slot))
                set_slot(&lab.nodes[node], slot, value);
    if (strcmp(value.option, "--pcie-rate") == 0 && place.half != LAB_ANY)
        cli_refuse("--pcie-rate takes NODE or NODE.LINK, since the ports share the links");
    if (strcmp(value.option, "--memlock") == 0 && place.port != LAB_ANY)
        cli_refuse("--memlock takes a whole node");
}

static void take_management_rate(struct cli_value value) {
    lab.management_rate = parse_rate(value);
}

static void take_ranks(struct cli_value value) {
    struct texts nodes = texts_split(value.text);
    if (nodes.count > LAB_RANKS_MAX)
        cli_refuse("a lab runs at most %d ranks", LAB_RANKS_MAX);
    lab.rank_count = 0;
    ARRAY_EACH (text, nodes) {
        uint32_t node = cli_option_number("a node of --ranks", *text, 0, LAB_NODES_MAX - 1);
        lab.ranks[lab.rank_count++].node = node;
        nodes_named = MAX(nodes_named, node + 1);
    }
}

static void take_decoys(struct cli_value value) {
    struct texts all = TEXTS_OF(lab_kinds[LAB_WIFI], lab_kinds[LAB_DOCKER], lab_kinds[LAB_VPN]);
    struct texts chosen = value.text ? texts_split(value.text) : all;
    ARRAY_EACH (name, chosen)
        if (!ARRAY_FIND(all, *name))
            cli_refuse("no decoy is called '%s'; choose from wifi, docker and vpn", *name);
    for (size_t slot = LAB_WIFI; slot < LAB_SLOTS; slot++)
        lab.has[slot] = ARRAY_FIND(chosen, lab_kinds[slot]);
}

static void take_addressing(struct cli_value value) {
    struct texts modes = TEXTS_OF("30", "24", "planes", "link-local", "none");
    const char **mode = ARRAY_FIND(modes, value.text);
    if (!mode)
        cli_refuse("--addresses is '%s'; choose from 30, 24, planes, link-local and none",
                   value.text);
    lab.addressing = (enum lab_addressing)(mode - modes.items);
}

static const struct cli_option options[] = {
    {.help = "Ranks:"},
    {"--ranks=NODE,...", "The node of each rank, in order (every node)", .take = take_ranks},
    {"--per-node=N", "N consecutive ranks for each of those (1)",
     .number = {&per_node, 1, LAB_RANKS_MAX}},
    {.help = "Network:"},
    {"--addresses=MODE", "The halves' IPv4: 30, 24, planes, link-local or none (30)",
     .take = take_addressing},
    {"--no-ipv6", "Turn IPv6 off", .flag = &lab.no_ipv6},
    {"--no-management", "Leave out the management network", .flag = &no_management},
    {"--twin-arp", "Let a half answer ARP for its twin", .flag = &lab.twin_arp},
    {"--mixed-names", "Name the devices of odd nodes differently", .flag = &lab.mixed_names},
    {"--mtu=[WHERE=]N", "The halves' MTU (9000)", .take = take_for_place},
    {"--decoys[=wifi,docker,vpn]", "Add such devices (all three)", .take = take_decoys},
    {.help = "Limits, in bits a second each way, such as 400M:"},
    {"--rate=[WHERE=]RATE", "For each half", .take = take_for_place},
    {"--pcie-rate=[NODE[.LINK]=]RATE", "For each PCIe link, which a node's ports share",
     .take = take_for_place},
    {"--management-rate=RATE", "For each management device", .take = take_management_rate},
    {.help = "RDMA, where a SHARE is such as 0.001 or 0.1%:"},
    {"--rdma", "Give each node an emulated ConnectX-7", .flag = &lab.rdma},
    {"--loss=[WHERE=]SHARE", "Lose RoCE packets on their way there", .take = take_for_place,
     .given = &needs_rdma},
    {"--stale=[WHERE=]SHARE", "Let writes there leave a cache line as it was",
     .take = take_for_place, .given = &needs_rdma},
    {"--failed-connects=[WHERE=]N", "Time out each half's first N moves to RTR",
     .take = take_for_place, .given = &needs_rdma},
    {"--memlock=[NODE=]SIZE", "What a process may pin (no limit)", .take = take_for_place,
     .given = &needs_rdma},
    {.help = "Running:"},
    {"--keep-going", "Let the other ranks run on when one fails", .flag = &lab.keep_going},
    {"--timeout=SECONDS", "End the ranks, and fail, after this long",
     .number = {&lab.timeout, 0, 1000000}},
    {"--json", "Print the report, and send the ranks' stdout to stderr", .flag = &lab.json},
    {"--report=FILE", "Write the report to a file", .text = &report_path},
    {0},
};

static void settle(struct texts operands) {
    if (operands.count)
        lab_topology_parse(operands.items[0], &lab);
    if (operands.count < 2)
        cli_refuse("give a topology and a command: braid lab ring:4 -- braid bench all_reduce");
    if (nodes_named > lab.node_count)
        cli_refuse("an option names node %u, and the nodes are 0 to %u", nodes_named - 1,
                   lab.node_count - 1);
    if (needs_rdma && !lab.rdma)
        cli_refuse("%s goes with --rdma", needs_rdma);
    if (lab.json && report_path)
        cli_refuse("give --json or --report, not both");
    if (!lab.rank_count)
        for (; lab.rank_count < lab.node_count; lab.rank_count++)
            lab.ranks[lab.rank_count].node = lab.rank_count;
    lab.rank_count *= per_node;
    if (lab.rank_count > LAB_RANKS_MAX)
        cli_refuse("that is %u ranks, and a lab runs at most %d", lab.rank_count, LAB_RANKS_MAX);
    for (uint32_t rank = lab.rank_count; rank-- > 0;)
        lab.ranks[rank] = lab.ranks[rank / per_node];
    *ARRAY_ADD(operands) = NULL;
    lab.command = (char **)operands.items + 1;
    lab.has[LAB_MANAGEMENT] = !no_management;
    for (uint32_t node = 0; node < lab.node_count; node++)
        lab_topology_settle(&lab, node);
}

/* From inside a lab. The first operand is the verb. */
static int run_control(enum lab_verb verb, int argc, char **argv) {
    static bool silent;
    static const struct cli_option control_options[] = {
        {"--silent", "Cut without a loss of carrier", .flag = &silent}, {0}};
    static const struct cli_syntax syntax = {
        .options = control_options,
        .operands = "cut WHERE\nmend WHERE\nlose WHERE SHARE\nreport",
        .help = "From inside a lab: cut or mend a cable (NODE.PORT), a half (NODE.PORT.HALF), "
                "NODE.management or all of a NODE; lose a SHARE, such as 1%, of the packets on "
                "their way there; or print the devices' counters as JSON."};
    struct texts operands = cli_parse(&syntax, argc, argv);
    uint32_t wanted = verb == LAB_REPORT ? 1 : verb == LAB_LOSE ? 3 : 2;
    struct lab_request request = {.verb = silent ? LAB_CUT_SILENTLY : verb};
    if (silent && verb != LAB_CUT)
        cli_refuse("--silent goes with cut");
    if (verb == LAB_LOSE && operands.count == 2)
        cli_refuse("say what share of the packets to lose, such as 1%%, or 0");
    if (operands.count < wanted)
        cli_refuse("say where: NODE, NODE.PORT, NODE.PORT.HALF or NODE.management");
    if (operands.count > wanted)
        cli_refuse("'%s' is one argument too many", operands.items[wanted]);
    const char *where = operands.items[verb != LAB_REPORT];
    if (verb != LAB_REPORT && !lab_place_parse(where, strlen(where), &request.place))
        cli_refuse("'%s' is not NODE, NODE.PORT, NODE.PORT.HALF or NODE.management", where);
    if (verb == LAB_LOSE)
        request.share = parse_share((struct cli_value){"the share", .text = operands.items[2]});
    return lab_control_ask(request);
}

int cli_lab(int argc, char **argv) {
    static const struct cli_syntax syntax = {
        .options = options,
        .operands = "TOPOLOGY -- COMMAND...\ncut [--silent] WHERE\nmend WHERE\nlose WHERE SHARE\n"
                    "report\nexec NODE COMMAND...",
        .command_at = 2,
        .help =
            "Run a command on each node of an emulated cluster. TOPOLOGY is pair, ring:N, "
            "chain:N, switch:N, leaves:LxN, or cables such as 0.0-1.1,1.0-s0,2.0-s0, where an "
            "end is NODE.PORT or a switch.\v"
            "WHERE is NODE, NODE.PORT or NODE.PORT.HALF, each counted from 0. Run cut, mend, lose, "
            "report and exec from inside the lab.\n\n"
            "Example:\n"
            "  braid lab ring:4 -- braid bench all_reduce"};
    static const char *const verbs[] = {
        [LAB_CUT] = "cut", [LAB_MEND] = "mend", [LAB_LOSE] = "lose", [LAB_REPORT] = "report"};
    for (enum lab_verb verb = 0; argc > 1 && verb < COUNT_OF(verbs); verb++)
        if (verbs[verb] && strcmp(argv[1], verbs[verb]) == 0)
            return run_control(verb, argc, argv);
    if (argc > 1 && strcmp(argv[1], "exec") == 0)
        return lab_exec(argc, argv);

    for (uint32_t node = 0; node < LAB_NODES_MAX; node++)
        for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++)
            lab.nodes[node].devices[slot].mtu = 9000;
    settle(cli_parse(&syntax, argc, argv));
    if (lab.json)
        lab.report = stdout;
    if (report_path && !(lab.report = fopen(report_path, "we")))
        return CLI_FAIL(CLI_USAGE, "cannot write %s: %m", report_path);
    lab_run(&lab);
}
