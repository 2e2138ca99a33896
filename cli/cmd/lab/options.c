/* The command line, outside a lab and inside one. */
#include "cmd/lab/lab.h"

#include <ctype.h>
#include <string.h>

#define RATE_LEAST ((uint64_t)100 * 1000)
#define RATE_MOST ((uint64_t)400 * 1000 * 1000 * 1000)

enum {
    RANKS = 256,
    PER_NODE,
    ADDRESSES,
    NO_IPV6,
    NO_MANAGEMENT,
    TWIN_ARP,
    MIXED_NAMES,
    MTU,
    DECOYS,
    RATE,
    PCIE_RATE,
    MANAGEMENT_RATE,
    RDMA,
    LOSS,
    STALE,
    FAILED_CONNECTS,
    MEMLOCK,
    KEEP_GOING,
    TIMEOUT,
    JSON,
    REPORT,
    SILENT,
};

static const struct argp_option flags[] = {
    {.doc = "Ranks:"},
    {"ranks", RANKS, "NODE,...", 0, "The node of each rank, in order (every node)", 0},
    {"per-node", PER_NODE, "N", 0, "N consecutive ranks for each of those (1)", 0},
    {.doc = "Network:"},
    {"addresses", ADDRESSES, "MODE", 0, "The halves' IPv4: 30, 24, planes, link-local or none (30)",
     0},
    {"no-ipv6", NO_IPV6, 0, 0, "Turn IPv6 off", 0},
    {"no-management", NO_MANAGEMENT, 0, 0, "Leave out the management network", 0},
    {"twin-arp", TWIN_ARP, 0, 0, "Let a half answer ARP for its twin", 0},
    {"mixed-names", MIXED_NAMES, 0, 0, "Name the devices of odd nodes differently", 0},
    {"mtu", MTU, "[WHERE=]N", 0, "The halves' MTU (9000)", 0},
    {"decoys", DECOYS, "wifi,docker,vpn", OPTION_ARG_OPTIONAL, "Add such devices (all three)", 0},
    {.doc = "Limits, in bits a second each way, such as 400M:"},
    {"rate", RATE, "[WHERE=]RATE", 0, "For each half", 0},
    {"pcie-rate", PCIE_RATE, "[NODE[.LINK]=]RATE", 0,
     "For each PCIe link, which a node's ports share", 0},
    {"management-rate", MANAGEMENT_RATE, "RATE", 0, "For each management device", 0},
    {.doc = "RDMA, where a SHARE is such as 0.001 or 0.1%:"},
    {"rdma", RDMA, 0, 0, "Give each node an emulated ConnectX-7", 0},
    {"loss", LOSS, "[WHERE=]SHARE", 0, "Lose RoCE packets on their way there", 0},
    {"stale", STALE, "[WHERE=]SHARE", 0, "Let writes there leave a cache line as it was", 0},
    {"failed-connects", FAILED_CONNECTS, "[WHERE=]N", 0,
     "Time out each half's first N moves to RTR", 0},
    {"memlock", MEMLOCK, "[NODE=]SIZE", 0, "What a process may pin (no limit)", 0},
    {.doc = "Running:"},
    {"keep-going", KEEP_GOING, 0, 0, "Let the other ranks run on when one fails", 0},
    {"timeout", TIMEOUT, "SECONDS", 0, "End the ranks, and fail, after this long", 0},
    {"json", JSON, 0, 0, "Print the report, and send the ranks' stdout to stderr", 0},
    {"report", REPORT, "FILE", 0, "Write the report to a file", 0},
    {0},
};

struct request {
    struct lab *lab;
    uint32_t per_node;
    uint32_t nodes_named; /* one more than the highest node that an option mentions */
    const char *report_path;
    const char *needs_rdma; /* an option that was given */
};

static uint64_t take_rate(const struct argp_state *state, const char *option, const char *text) {
    uint64_t rate;
    if (!cli_parse_rate(text, &rate) || (rate && rate < RATE_LEAST) || rate > RATE_MOST)
        argp_error(state, "%s is '%s', and must be bits a second from 100K to 400G, or 0", option,
                   text);
    return rate;
}

/* Splits WHERE=VALUE, and returns the value. */
static const char *take_place(const struct argp_state *state, const char *option, const char *text,
                              struct lab_place *place) {
    struct request *request = state->input;
    const char *equals = strchr(text, '=');
    *place = (struct lab_place){LAB_ANY, LAB_ANY, LAB_ANY, false};
    if (!equals)
        return text;
    if (!lab_place_parse(text, (size_t)(equals - text), place) || place->management)
        argp_error(state,
                   "%s is '%s', and before the = must come NODE, NODE.PORT or NODE.PORT.HALF",
                   option, text);
    request->nodes_named = MAX(request->nodes_named, (uint32_t)place->node + 1);
    return equals + 1;
}

static double take_share(const struct argp_state *state, const char *option, const char *text) {
    char *end;
    double share = strtod(text, &end);
    bool is_percent = end > text && *end == '%';
    share /= is_percent ? 100 : 1;
    if (!isdigit((unsigned char)text[0]) || end[is_percent] || share > 1)
        argp_error(state, "%s is '%s', and must be from 0 to 1, or from 0%% to 100%%", option,
                   text);
    return share;
}

static void set_halves(const struct argp_state *state, int key, const char *option,
                       const char *text) {
    struct lab *lab = ((struct request *)state->input)->lab;
    struct lab_place place;
    const char *value = take_place(state, option, text, &place);
    for (uint32_t node = 0; node < LAB_NODES_MAX; node++) {
        for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++) {
            struct lab_device *device = &lab->nodes[node].devices[slot];
            if (!lab_place_covers(place, node, slot))
                continue;
            if (key == MTU)
                device->mtu = cli_option_number(state, option, value, 1280, LAB_MTU_MAX);
            else if (key == RATE)
                device->rate = take_rate(state, option, value);
            else if (key == LOSS)
                device->loss = take_share(state, option, value);
            else if (key == STALE)
                device->stale = take_share(state, option, value);
            else
                device->failed_connects = cli_option_number(state, option, value, 0, 1000000);
        }
    }
}

/* A link is written where a port would be. */
static void set_pcie_rate(const struct argp_state *state, const char *text) {
    struct lab *lab = ((struct request *)state->input)->lab;
    struct lab_place place;
    uint64_t rate = take_rate(state, "--pcie-rate", take_place(state, "--pcie-rate", text, &place));
    if (place.half != LAB_ANY)
        argp_error(state, "--pcie-rate takes NODE or NODE.LINK, since the ports share the links");
    for (uint32_t node = 0; node < LAB_NODES_MAX; node++)
        for (uint32_t link = 0; link < LAB_HALVES; link++)
            if (lab_place_covers(place, node, link * LAB_HALVES))
                lab->nodes[node].pcie_rates[link] = rate;
}

static void set_memlock(const struct argp_state *state, const char *text) {
    struct lab *lab = ((struct request *)state->input)->lab;
    struct lab_place place;
    const char *value = take_place(state, "--memlock", text, &place);
    uint64_t size = cli_option_size(state, "--memlock", value, 0, (uint64_t)1 << 40);
    if (place.port != LAB_ANY)
        argp_error(state, "--memlock takes a whole node");
    for (uint32_t node = 0; node < LAB_NODES_MAX; node++)
        if (lab_place_covers(place, node, 0))
            lab->nodes[node].memlock = size;
}

static void set_ranks(const struct argp_state *state, char *list) {
    struct request *request = state->input;
    struct lab *lab = request->lab;
    for (lab->rank_count = 0; list; lab->rank_count++) {
        uint32_t node =
            cli_option_number(state, "a node of --ranks", strsep(&list, ","), 0, LAB_NODES_MAX - 1);
        if (lab->rank_count == LAB_RANKS_MAX)
            argp_error(state, "a lab runs at most %d ranks", LAB_RANKS_MAX);
        lab->ranks[lab->rank_count].node = node;
        request->nodes_named = MAX(request->nodes_named, node + 1);
    }
}

/* The place of `text` among some words, or `count`. */
static size_t find_word(const char *text, const char *const *words, size_t count) {
    size_t i = 0;
    while (i < count && strcmp(text, words[i]) != 0)
        i++;
    return i;
}

static void set_decoys(const struct argp_state *state, char *list) {
    struct lab *lab = ((struct request *)state->input)->lab;
    for (size_t slot = LAB_WIFI; slot < LAB_SLOTS; slot++)
        lab->has[slot] = !list;
    while (list) {
        const char *name = strsep(&list, ",");
        size_t slot = find_word(name, lab_kinds, LAB_SLOTS);
        if (slot < LAB_WIFI || slot == LAB_SLOTS)
            argp_error(state, "no decoy is called '%s'; choose from wifi, docker and vpn", name);
        else
            lab->has[slot] = true;
    }
}

static enum lab_addressing take_addressing(const struct argp_state *state, const char *text) {
    static const char *const modes[] = {"30", "24", "planes", "link-local", "none"};
    size_t mode = find_word(text, modes, COUNT_OF(modes));
    if (mode == COUNT_OF(modes))
        argp_error(state, "--addresses is '%s'; choose from 30, 24, planes, link-local and none",
                   text);
    return (enum lab_addressing)mode;
}

static void settle(const struct argp_state *state) {
    struct request *request = state->input;
    struct lab *lab = request->lab;
    if (!lab->command)
        argp_error(state,
                   "give a topology and a command: braid lab ring:4 -- braid bench all_reduce");
    if (request->nodes_named > lab->node_count)
        argp_error(state, "an option names node %u, and the nodes are 0 to %u",
                   request->nodes_named - 1, lab->node_count - 1);
    if (request->needs_rdma && !lab->rdma)
        argp_error(state, "%s goes with --rdma", request->needs_rdma);
    if (lab->json && request->report_path)
        argp_error(state, "give --json or --report, not both");
    if (!lab->rank_count)
        for (; lab->rank_count < lab->node_count; lab->rank_count++)
            lab->ranks[lab->rank_count].node = lab->rank_count;
    lab->rank_count *= request->per_node;
    if (lab->rank_count > LAB_RANKS_MAX)
        argp_error(state, "that is %u ranks, and a lab runs at most %d", lab->rank_count,
                   LAB_RANKS_MAX);
    for (uint32_t rank = lab->rank_count; rank-- > 0;)
        lab->ranks[rank] = lab->ranks[rank / request->per_node];
    lab_topology_settle(lab);
}

static void take_argument(struct argp_state *state, const char *text) {
    struct lab *lab = ((struct request *)state->input)->lab;
    char why[BASE_TEXT_MAX];
    if (lab->node_count) {
        lab->command = &state->argv[state->next - 1];
        state->next = state->argc;
    } else if (!lab_topology_parse(text, lab, why)) {
        argp_error(state, "%s", why);
    }
}

static error_t on_rdma_option(int key, const char *text, const struct argp_state *state) {
    struct request *request = state->input;
    switch (key) {
    case RDMA:
        request->lab->rdma = true;
        return 0;
    case LOSS:
        request->needs_rdma = "--loss";
        break;
    case STALE:
        request->needs_rdma = "--stale";
        break;
    case FAILED_CONNECTS:
        request->needs_rdma = "--failed-connects";
        break;
    case MEMLOCK:
        request->needs_rdma = "--memlock";
        set_memlock(state, text);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    set_halves(state, key, request->needs_rdma, text);
    return 0;
}

static error_t on_network_option(int key, char *text, const struct argp_state *state) {
    struct lab *lab = ((struct request *)state->input)->lab;
    switch (key) {
    case ADDRESSES:
        lab->addressing = take_addressing(state, text);
        return 0;
    case NO_IPV6:
        lab->no_ipv6 = true;
        return 0;
    case NO_MANAGEMENT:
        lab->has[LAB_MANAGEMENT] = false;
        return 0;
    case TWIN_ARP:
        lab->twin_arp = true;
        return 0;
    case MIXED_NAMES:
        lab->mixed_names = true;
        return 0;
    case DECOYS:
        set_decoys(state, text);
        return 0;
    case MTU:
        set_halves(state, key, "--mtu", text);
        return 0;
    case RATE:
        set_halves(state, key, "--rate", text);
        return 0;
    case PCIE_RATE:
        set_pcie_rate(state, text);
        return 0;
    case MANAGEMENT_RATE:
        lab->management_rate = take_rate(state, "--management-rate", text);
        return 0;
    default:
        return on_rdma_option(key, text, state);
    }
}

static error_t on_option(int key, char *text, struct argp_state *state) {
    struct request *request = state->input;
    switch (key) {
    case RANKS:
        set_ranks(state, text);
        return 0;
    case PER_NODE:
        request->per_node = cli_option_number(state, "--per-node", text, 1, LAB_RANKS_MAX);
        return 0;
    case KEEP_GOING:
        request->lab->keep_going = true;
        return 0;
    case TIMEOUT:
        request->lab->timeout = cli_option_number(state, "--timeout", text, 0, 1000000);
        return 0;
    case JSON:
        request->lab->json = true;
        return 0;
    case REPORT:
        request->report_path = text;
        return 0;
    case ARGP_KEY_ARG:
        take_argument(state, text);
        return 0;
    case ARGP_KEY_END:
        settle(state);
        return 0;
    default:
        return on_network_option(key, text, state);
    }
}

/* From inside a lab */

struct control {
    enum lab_verb verb;
    struct lab_place place;
};

static error_t on_errand_option(int key, char *text, struct argp_state *state) {
    struct control *control = state->input;
    switch (key) {
    case SILENT:
        if (control->verb != LAB_CUT && control->verb != LAB_CUT_SILENTLY)
            argp_error(state, "--silent goes with cut");
        control->verb = LAB_CUT_SILENTLY;
        return 0;
    case ARGP_KEY_ARG:
        if (state->arg_num > (control->verb != LAB_REPORT))
            argp_error(state, "'%s' is one argument too many", text);
        if (state->arg_num && !lab_place_parse(text, strlen(text), &control->place))
            argp_error(state, "'%s' is not NODE, NODE.PORT, NODE.PORT.HALF or NODE.management",
                       text);
        return 0;
    case ARGP_KEY_END:
        if (control->verb != LAB_REPORT && state->arg_num < 2)
            argp_error(state, "say where: NODE, NODE.PORT, NODE.PORT.HALF or NODE.management");
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static int run_errand(enum lab_verb verb, int argc, char **argv) {
    static const struct argp_option errand_flags[] = {
        {"silent", SILENT, 0, 0, "Cut without a loss of carrier", 0}, {0}};
    static const struct argp parser = {
        .options = errand_flags,
        .parser = on_errand_option,
        .args_doc = "cut WHERE\nmend WHERE\nreport",
        .doc = "From inside a lab: cut or mend a cable (NODE.PORT), a half (NODE.PORT.HALF), "
               "NODE.management or all of a NODE; or print the devices' counters as JSON."};
    struct control control = {.verb = verb};
    if (cli_parse_arguments(&parser, argc, argv, 0, &control) != 0)
        return CLI_USAGE;
    return lab_control_ask(control.verb, control.place);
}

int cli_lab(int argc, char **argv) {
    static const char *const words[] = {"cut", "mend", "report"};
    static const enum lab_verb verbs[] = {LAB_CUT, LAB_MEND, LAB_REPORT};
    static const struct argp parser = {
        .options = flags,
        .parser = on_option,
        .args_doc = "TOPOLOGY -- COMMAND...\ncut [--silent] WHERE\nmend WHERE\nreport\nexec NODE "
                    "COMMAND...",
        .doc = "Run a command on each node of an emulated cluster. TOPOLOGY is pair, ring:N, "
               "chain:N, switch:N, leaves:LxN, or cables such as 0.0-1.1,1.0-s0,2.0-s0, where an "
               "end is NODE.PORT or a switch.\v"
               "WHERE is NODE, NODE.PORT or NODE.PORT.HALF, each counted from 0. Run cut, mend, "
               "report and exec from inside the lab.\n\n"
               "Example:\n"
               "  braid lab ring:4 -- braid bench all_reduce"};
    size_t word = argc > 1 ? find_word(argv[1], words, COUNT_OF(words)) : COUNT_OF(words);
    if (word < COUNT_OF(words))
        return run_errand(verbs[word], argc, argv);
    if (argc > 1 && strcmp(argv[1], "exec") == 0)
        return lab_exec(argc, argv);

    static struct lab lab;
    struct request request = {.lab = &lab, .per_node = 1};
    lab.has[LAB_MANAGEMENT] = true;
    for (uint32_t node = 0; node < LAB_NODES_MAX; node++)
        for (uint32_t slot = 0; slot < LAB_MANAGEMENT; slot++)
            lab.nodes[node].devices[slot].mtu = 9000;
    if (cli_parse_arguments(&parser, argc, argv, ARGP_IN_ORDER, &request) != 0)
        return CLI_USAGE;
    if (lab.json)
        lab.report = stdout;
    if (request.report_path && !(lab.report = fopen(request.report_path, "we")))
        return CLI_FAIL(CLI_USAGE, "cannot write %s: %m", request.report_path);
    lab_run(&lab);
}
