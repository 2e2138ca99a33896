#include "plan/cost/cost.h"

#include <math.h>
#include <stdlib.h>

#define NOMINAL_BYTES ((uint64_t)1 << 30) /* so large that the rounding of parts does not show */

/* Nothing tells how fast a spine is. A leaf's uplink is taken to have a quarter of its hosts'
 * bandwidth, and one host's at least. Other jobs share it, so its load counts for a little even
 * where something else is the limit. */
#define OVERSUBSCRIPTION 4.0F
#define SPINE_TOLL 0.125F

/* Where hosts are the limit, a cable with more than its share still leaves striping less room to
 * even out their PCIe links. So what it has above the mean counts for a little. */
#define CABLE_TOLL 0.125F

/* RDMA's are fitted to the best times reported on Sparks, as docs/internals/predictions.md tells.
 * TCP's were measured over a loopback, and are the least to expect. Shared memory's are nominal. */
const struct plan_wire_costs plan_wires[PLAN_WIRES] = {
    [PLAN_OVER_RDMA] = {.latency = 6.5F,
                        .message = 0.125F,
                        .launch = 1.3F,
                        .staging = 0.19F / 1024,
                        .staged_bytes = 78 * 1024},
    [PLAN_IN_MEMORY] = {.latency = 3, .message = 0.125F},
    [PLAN_OVER_TCP] = {.latency = 20, .message = 7},
    [PLAN_OVER_FAST_TCP] = {.latency = 24, .message = 1}};

enum { RELAY_WAYS = 2 };

/* The traffic from one host to another. Those that have any are listed by their hops. */
struct flow {
    float share;
    uint32_t next; /* an index; none is 0, since that flow would be from a host to itself */
};

/* In microseconds for each byte of the call, sending and then receiving. */
struct load {
    float cables[2]; /* of a host, kept by its leader */
    float memory[2]; /* of a rank, with the others of its host */
    float uplink[2]; /* of a leaf switch, kept by its first rank */
    float handling;  /* of a rank, in microseconds for each chunk */
};

struct cost_workspace {
    const struct plan_network *network;
    struct plan_schedule schedule;
    struct plan_set leaders;
    uint32_t by_hops[PLAN_HOPS_MAX + 1], hops_max;
    struct load loads[PLAN_RANKS_MAX];
    uint64_t sent[PLAN_RANKS_MAX]; /* by one rank to each peer; zero between ranks */
    float busiest, busiest_uplink, most_handling;
    struct crossings {
        float most, sum;
        uint32_t count;
    } crossings;
    float longest_step;  /* as a share of the call's bytes */
    struct flow flows[]; /* by the two leaders; zero between estimates */
};

struct cost_workspace *cost_workspace_open(const struct plan_network *network) {
    size_t size = network->size;
    struct cost_workspace *workspace =
        calloc(1, sizeof *workspace + size * size * sizeof *workspace->flows);
    if (!workspace)
        return NULL;
    workspace->network = network;
    for (uint32_t rank = 0; rank < size; rank++)
        set_put(&workspace->leaders, network->leaders[rank], true);
    return workspace;
}

void cost_workspace_close(struct cost_workspace *workspace) {
    if (workspace)
        plan_schedule_free(&workspace->schedule);
    free(workspace);
}

void cost_add_hop(struct plan_cost *cost, uint32_t from, uint32_t to, uint32_t copies) {
    const struct plan_pair *pair = network_pair(cost->network, from, to);
    double rate = pair_shares_host(pair) ? pair->bandwidth : cost->network->bandwidths[to];
    cost->latency += pair->latency;
    cost->handled += 2 * plan_wires[pair->wire].message;
    cost->crowding += (copies - 1.0) * plan_wires[pair->wire].message;
    /* A relay has the whole of a slot before it passes that on. */
    cost->per_chunk_byte += MAX(1.0 / pair->bandwidth, copies / rate);
    cost->per_chunk_byte += (pair->hops - 1.0) / pair->bandwidth;
}

uint32_t cost_add_farthest_hop(struct plan_cost *cost) {
    uint32_t near = cost->network->slowest[0], far = cost->network->slowest[1];
    if (plan_operation_has_root(cost->operation)) {
        float most = -1;
        near = far = cost->root;
        for (uint32_t rank = 0; rank < cost->size; rank++)
            if (rank != near && network_pair(cost->network, near, rank)->latency > most) {
                most = network_pair(cost->network, near, rank)->latency;
                far = rank;
            }
    }
    if (near != far)
        cost_add_hop(cost, near, far, 1);
    return far;
}

static void add_load(float *most, float *load, float time) {
    *load += time;
    *most = MAX(*most, *load);
}

/* Between two hosts with no relay. It takes all that there is between them. */
static void add_crossing(struct cost_workspace *workspace, uint32_t from, uint32_t to,
                         float share) {
    const struct plan_network *network = workspace->network;
    const uint32_t ends[2] = {from, to};
    float on_cable = share / network_pair(network, from, to)->bandwidth;
    workspace->busiest = MAX(workspace->busiest, on_cable);
    workspace->crossings.most = MAX(workspace->crossings.most, on_cable);
    workspace->crossings.sum += on_cable;
    workspace->crossings.count++;
    for (uint32_t end = 0; end < 2; end++) {
        float time = share / network->bandwidths[ends[end]];
        uint32_t leaf = network->leaves[ends[end]];
        add_load(&workspace->busiest, &workspace->loads[ends[end]].cables[end], time);
        if (network->leaves[from] != network->leaves[to])
            add_load(&workspace->busiest_uplink, &workspace->loads[leaf].uplink[end],
                     time / MAX(network->leaf_hosts[leaf] / OVERSUBSCRIPTION, 1));
    }
}

static void add_flow(struct cost_workspace *workspace, uint32_t from, uint32_t to, float share) {
    uint32_t index = from * workspace->network->size + to;
    if (workspace->flows[index].share == 0) {
        uint32_t hops = network_pair(workspace->network, from, to)->hops;
        workspace->flows[index].next = workspace->by_hops[hops];
        workspace->by_hops[hops] = index;
        workspace->hops_max = MAX(workspace->hops_max, hops);
    }
    workspace->flows[index].share += share;
}

static void add_traffic(struct plan_cost *cost, uint32_t from, uint32_t to, uint32_t slots,
                        float share) {
    const struct plan_network *network = cost->network;
    const struct plan_pair *pair = network_pair(network, from, to);
    struct cost_workspace *workspace = cost->workspace;
    if (network->cabled && !cost->may_relay && !set_has(&network->near[from], to))
        cost->barred = true;
    float handling = (float)slots * plan_wires[pair->wire].message;
    add_load(&workspace->most_handling, &workspace->loads[from].handling, handling);
    add_load(&workspace->most_handling, &workspace->loads[to].handling, handling);
    if (network->flat) {
        add_crossing(workspace, from, to, share);
    } else if (network->leaders[from] != network->leaders[to]) {
        add_flow(workspace, network->leaders[from], network->leaders[to], share);
    } else {
        add_load(&workspace->busiest, &workspace->loads[from].memory[0], share / pair->bandwidth);
        add_load(&workspace->busiest, &workspace->loads[to].memory[1], share / pair->bandwidth);
    }
}

void cost_add_stream(struct plan_cost *cost, uint32_t from, uint32_t to, uint32_t steps,
                     float share) {
    if (!steps)
        return;
    cost->workspace->longest_step = MAX(cost->workspace->longest_step, share);
    add_traffic(cost, from, to, steps, (float)steps * share);
}

/* The first hosts on up to two shortest ways, as the links use both. Returns how many there are:
 * none for a cable, and none where the relays are not ranks. */
static uint32_t find_stops(const struct cost_workspace *workspace, uint32_t from, uint32_t to,
                           uint32_t hops, uint32_t stops[RELAY_WAYS]) {
    const struct plan_network *network = workspace->network;
    uint32_t count = 0;
    if (hops == 1)
        return 0;
    EACH_NEIGHBOUR (via, network, from, &workspace->leaders) {
        if (via != to &&
            network_pair(network, from, via)->hops + network_pair(network, via, to)->hops <= hops)
            stops[count++] = via;
        if (count == RELAY_WAYS)
            break;
    }
    return count;
}

/* Cuts each relayed flow in two shorter ones, the longest first, until all lie on cables. */
static void settle_flows(struct cost_workspace *workspace) {
    const struct plan_network *network = workspace->network;
    for (; workspace->hops_max; workspace->hops_max--) {
        for (uint32_t *list = &workspace->by_hops[workspace->hops_max]; *list;) {
            uint32_t from = *list / network->size, to = *list % network->size;
            struct flow flow = workspace->flows[*list];
            workspace->flows[*list].share = 0;
            *list = flow.next;
            uint32_t stops[RELAY_WAYS];
            uint32_t ways = find_stops(workspace, from, to, workspace->hops_max, stops);
            if (!ways)
                add_crossing(workspace, from, to, flow.share);
            for (uint32_t way = 0; way < ways; way++) {
                add_flow(workspace, from, stops[way], flow.share / (float)ways);
                add_flow(workspace, stops[way], to, flow.share / (float)ways);
            }
        }
    }
}

static void enter_schedule(struct plan_cost *cost, uint32_t rank) {
    struct cost_workspace *workspace = cost->workspace;
    const struct plan_schedule *schedule = &workspace->schedule;
    for (uint32_t s = 0; s < schedule->step_count; s++) {
        const struct plan_step *step = &schedule->steps[s];
        const struct plan_operand *to = &schedule->operands[step->first_operand + step->sources];
        workspace->longest_step =
            MAX(workspace->longest_step, (float)step->bytes / (float)NOMINAL_BYTES);
        for (uint32_t i = 0; i < step->destinations; i++)
            if (to[i].place == PLAN_PORT)
                workspace->sent[schedule->ports[to[i].port].peer] += step->bytes;
    }
    for (uint32_t p = 0; p < schedule->port_count; p++) {
        const struct plan_port *port = &schedule->ports[p];
        if (!port->sends || !workspace->sent[port->peer])
            continue;
        add_traffic(cost, rank, port->peer, port->uses,
                    (float)workspace->sent[port->peer] / (float)NOMINAL_BYTES);
        workspace->sent[port->peer] = 0;
    }
}

static result read_schedules(struct plan_cost *cost, const struct plan_algorithm *algorithm) {
    struct plan_call call = {algorithm->operation, cost->root, NOMINAL_BYTES, true};
    for (uint32_t rank = 0; !cost->barred && rank < cost->size; rank++) {
        plan_schedule_clear(&cost->workspace->schedule);
        TRY(plan_emit(algorithm, cost->topology, &call, rank, &cost->workspace->schedule));
        enter_schedule(cost, rank);
    }
    return OK;
}

static float toll_for_uneven_cables(const struct cost_workspace *workspace) {
    const struct crossings *cables = &workspace->crossings;
    if (!cables->count || cables->most >= workspace->busiest)
        return 0;
    return CABLE_TOLL * (cables->most - cables->sum / (float)cables->count);
}

static struct plan_profile profile_of(const struct plan_cost *cost, bool small_only) {
    const struct cost_workspace *workspace = cost->workspace;
    float piece = workspace->longest_step > 0 ? workspace->longest_step : 1;
    float per_byte = cost->waits_for_spine ? workspace->busiest + workspace->busiest_uplink
                                           : MAX(workspace->busiest, workspace->busiest_uplink) +
                                                 SPINE_TOLL * workspace->busiest_uplink;
    per_byte += cost->goes_round_cables ? toll_for_uneven_cables(workspace) : 0;
    per_byte = MAX(per_byte, (float)cost->per_chunk_byte * cost->in_series * piece);
    return (struct plan_profile){
        .latency = cost->barred ? INFINITY : (float)cost->latency,
        .handling = workspace->most_handling,
        /* The latency includes one message at each end of each hop. */
        .posting = (float)MAX(workspace->most_handling - cost->handled, cost->crowding),
        .per_byte = per_byte,
        .filling = (float)MAX(cost->per_chunk_byte - per_byte / piece, 0),
        .piece = piece,
        /* Small rings are too shallow to hide the latency. */
        .stalls = cost->stalls || small_only};
}

result cost_estimate(struct cost_workspace *workspace, const struct plan_topology *topology,
                     const struct plan_algorithm *algorithm, uint32_t root, bool recount,
                     struct plan_profile *profile) {
    bool ordered = topology->deterministic && plan_operation_reduces(algorithm->operation);
    struct plan_cost cost = {.topology = topology,
                             .network = workspace->network,
                             .operation = algorithm->operation,
                             .size = topology->size,
                             .root = root,
                             .variant = algorithm->variant,
                             .may_relay = ordered,
                             .workspace = workspace};
    memset(workspace->loads, 0, cost.size * sizeof *workspace->loads);
    workspace->busiest = workspace->busiest_uplink = workspace->most_handling =
        workspace->longest_step = 0;
    workspace->crossings = (struct crossings){0};
    if (!algorithm->path(&cost) || (ordered && !cost.keeps_order))
        cost.barred = true;
    else if (cost.count && !recount)
        cost.count(&cost);
    else if (algorithm->operation < PLAN_SEND) /* only two ranks make those calls */
        TRY(read_schedules(&cost, algorithm));
    settle_flows(workspace);
    *profile = profile_of(&cost, cost.size > algorithm->bulk_ranks_max);
    return OK;
}
