#include "plan/survey.h"

#include <math.h>
#include <stdlib.h>

#define NOMINAL_BYTES ((uint64_t)1 << 30) /* so large that the rounding of parts does not show */

/* Nothing tells how fast a spine is. A leaf's uplink is taken to have a quarter of its hosts'
 * bandwidth, and one host's at least. Other jobs share it, so its load counts for a little even
 * where something else is the limit. */
#define OVERSUBSCRIPTION 4.0F
#define SPINE_TOLL 0.125F

/* RDMA's are fitted to the best times reported on Sparks, as docs/plan.md tells. TCP's were
 * measured over a loopback, and are the least to expect. Shared memory's are nominal. */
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

struct survey_books {
    const struct plan_network *network;
    struct plan_schedule schedule;
    struct plan_set leaders;
    uint32_t by_hops[PLAN_HOPS_MAX + 1], hops_max;
    struct load loads[PLAN_RANKS_MAX];
    uint64_t sent[PLAN_RANKS_MAX]; /* by one rank to each peer; zero between ranks */
    float busiest, busiest_uplink, most_handling;
    float longest_step;  /* as a share of the call's bytes */
    struct flow flows[]; /* by the two leaders; zero between surveys */
};

struct survey_books *survey_books_open(const struct plan_network *network) {
    size_t size = network->size;
    struct survey_books *books = calloc(1, sizeof *books + size * size * sizeof *books->flows);
    if (!books)
        return NULL;
    books->network = network;
    for (uint32_t rank = 0; rank < size; rank++)
        set_put(&books->leaders, network->leaders[rank], true);
    return books;
}

void survey_books_close(struct survey_books *books) {
    if (books)
        plan_schedule_free(&books->schedule);
    free(books);
}

void survey_hop(struct plan_survey *survey, uint32_t from, uint32_t to, uint32_t copies) {
    const struct plan_pair *pair = network_pair(survey->network, from, to);
    double rate = pair_shares_host(pair) ? pair->bandwidth : survey->network->bandwidths[to];
    survey->latency += pair->latency;
    survey->handled += 2 * plan_wires[pair->wire].message;
    survey->crowding += (copies - 1.0) * plan_wires[pair->wire].message;
    /* A relay has the whole of a slot before it passes that on. */
    survey->per_chunk_byte += MAX(1.0 / pair->bandwidth, copies / rate);
    survey->per_chunk_byte += (pair->hops - 1.0) / pair->bandwidth;
}

uint32_t survey_farthest(struct plan_survey *survey) {
    uint32_t near = survey->network->slowest[0], far = survey->network->slowest[1];
    if (plan_operation_has_root(survey->operation)) {
        float most = -1;
        near = far = survey->root;
        for (uint32_t rank = 0; rank < survey->size; rank++)
            if (rank != near && network_pair(survey->network, near, rank)->latency > most) {
                most = network_pair(survey->network, near, rank)->latency;
                far = rank;
            }
    }
    if (near != far)
        survey_hop(survey, near, far, 1);
    return far;
}

static void add_load(float *most, float *load, float time) {
    *load += time;
    *most = MAX(*most, *load);
}

/* Between two hosts with no relay. It takes all that there is between them. */
static void add_crossing(struct survey_books *books, uint32_t from, uint32_t to, float share) {
    const struct plan_network *network = books->network;
    const uint32_t ends[2] = {from, to};
    books->busiest = MAX(books->busiest, share / network_pair(network, from, to)->bandwidth);
    for (uint32_t end = 0; end < 2; end++) {
        float time = share / network->bandwidths[ends[end]];
        uint32_t leaf = network->leaves[ends[end]];
        add_load(&books->busiest, &books->loads[ends[end]].cables[end], time);
        if (network->leaves[from] != network->leaves[to])
            add_load(&books->busiest_uplink, &books->loads[leaf].uplink[end],
                     time / MAX(network->leaf_hosts[leaf] / OVERSUBSCRIPTION, 1));
    }
}

static void add_flow(struct survey_books *books, uint32_t from, uint32_t to, float share) {
    uint32_t index = from * books->network->size + to;
    if (books->flows[index].share == 0) {
        uint32_t hops = network_pair(books->network, from, to)->hops;
        books->flows[index].next = books->by_hops[hops];
        books->by_hops[hops] = index;
        books->hops_max = MAX(books->hops_max, hops);
    }
    books->flows[index].share += share;
}

static void add_traffic(struct plan_survey *survey, uint32_t from, uint32_t to, uint32_t slots,
                        float share) {
    const struct plan_network *network = survey->network;
    const struct plan_pair *pair = network_pair(network, from, to);
    struct survey_books *books = survey->books;
    if (network->cabled && !survey->may_relay && !set_has(&network->near[from], to))
        survey->barred = true;
    float handling = (float)slots * plan_wires[pair->wire].message;
    add_load(&books->most_handling, &books->loads[from].handling, handling);
    add_load(&books->most_handling, &books->loads[to].handling, handling);
    if (network->flat) {
        add_crossing(books, from, to, share);
    } else if (network->leaders[from] != network->leaders[to]) {
        add_flow(books, network->leaders[from], network->leaders[to], share);
    } else {
        add_load(&books->busiest, &books->loads[from].memory[0], share / pair->bandwidth);
        add_load(&books->busiest, &books->loads[to].memory[1], share / pair->bandwidth);
    }
}

void survey_stream(struct plan_survey *survey, uint32_t from, uint32_t to, uint32_t steps,
                   float share) {
    if (!steps)
        return;
    survey->books->longest_step = MAX(survey->books->longest_step, share);
    add_traffic(survey, from, to, steps, (float)steps * share);
}

/* The first hosts on up to two shortest ways, as the links use both. Returns how many there are:
 * none for a cable, and none where the relays are not ranks. */
static uint32_t find_stops(const struct survey_books *books, uint32_t from, uint32_t to,
                           uint32_t hops, uint32_t stops[RELAY_WAYS]) {
    const struct plan_network *network = books->network;
    uint32_t count = 0;
    if (hops == 1)
        return 0;
    EACH_NEIGHBOUR (via, network, from, &books->leaders) {
        if (via != to &&
            network_pair(network, from, via)->hops + network_pair(network, via, to)->hops <= hops)
            stops[count++] = via;
        if (count == RELAY_WAYS)
            break;
    }
    return count;
}

/* Cuts each relayed flow in two shorter ones, the longest first, until all lie on cables. */
static void settle_flows(struct survey_books *books) {
    const struct plan_network *network = books->network;
    for (; books->hops_max; books->hops_max--) {
        for (uint32_t *list = &books->by_hops[books->hops_max]; *list;) {
            uint32_t from = *list / network->size, to = *list % network->size;
            struct flow flow = books->flows[*list];
            books->flows[*list].share = 0;
            *list = flow.next;
            uint32_t stops[RELAY_WAYS];
            uint32_t ways = find_stops(books, from, to, books->hops_max, stops);
            if (!ways)
                add_crossing(books, from, to, flow.share);
            for (uint32_t way = 0; way < ways; way++) {
                add_flow(books, from, stops[way], flow.share / (float)ways);
                add_flow(books, stops[way], to, flow.share / (float)ways);
            }
        }
    }
}

static void enter_schedule(struct plan_survey *survey, uint32_t rank) {
    struct survey_books *books = survey->books;
    const struct plan_schedule *schedule = &books->schedule;
    for (uint32_t s = 0; s < schedule->step_count; s++) {
        const struct plan_step *step = &schedule->steps[s];
        const struct plan_operand *to = &schedule->operands[step->first_operand + step->sources];
        books->longest_step = MAX(books->longest_step, (float)step->bytes / (float)NOMINAL_BYTES);
        for (uint32_t i = 0; i < step->destinations; i++)
            if (to[i].place == PLAN_PORT)
                books->sent[schedule->ports[to[i].port].peer] += step->bytes;
    }
    for (uint32_t p = 0; p < schedule->port_count; p++) {
        const struct plan_port *port = &schedule->ports[p];
        if (!port->sends || !books->sent[port->peer])
            continue;
        add_traffic(survey, rank, port->peer, port->uses,
                    (float)books->sent[port->peer] / (float)NOMINAL_BYTES);
        books->sent[port->peer] = 0;
    }
}

static result read_schedules(struct plan_survey *survey, const struct plan_algorithm *algorithm) {
    struct plan_call call = {algorithm->operation, survey->root, NOMINAL_BYTES, true};
    for (uint32_t rank = 0; !survey->barred && rank < survey->size; rank++) {
        plan_schedule_clear(&survey->books->schedule);
        TRY(plan_emit(algorithm, survey->topology, &call, rank, &survey->books->schedule));
        enter_schedule(survey, rank);
    }
    return OK;
}

static struct plan_profile profile_of(const struct plan_survey *survey, bool small_only) {
    const struct survey_books *books = survey->books;
    float piece = books->longest_step > 0 ? books->longest_step : 1;
    float per_byte = survey->waits_for_spine ? books->busiest + books->busiest_uplink
                                             : MAX(books->busiest, books->busiest_uplink) +
                                                   SPINE_TOLL * books->busiest_uplink;
    per_byte = MAX(per_byte, (float)survey->per_chunk_byte * survey->in_series * piece);
    return (struct plan_profile){
        .latency = survey->barred ? INFINITY : (float)survey->latency,
        .handling = books->most_handling,
        /* The latency includes one message at each end of each hop. */
        .posting = (float)MAX(books->most_handling - survey->handled, survey->crowding),
        .per_byte = per_byte,
        .filling = (float)MAX(survey->per_chunk_byte - per_byte / piece, 0),
        .piece = piece,
        /* Small rings are too shallow to hide the latency. */
        .stalls = survey->stalls || small_only};
}

result survey_run(struct survey_books *books, const struct plan_topology *topology,
                  const struct plan_algorithm *algorithm, uint32_t root, bool recount,
                  struct plan_profile *profile) {
    bool ordered = topology->deterministic && plan_operation_reduces(algorithm->operation);
    struct plan_survey survey = {.topology = topology,
                                 .network = books->network,
                                 .operation = algorithm->operation,
                                 .size = topology->size,
                                 .root = root,
                                 .variant = algorithm->variant,
                                 .may_relay = ordered,
                                 .books = books};
    memset(books->loads, 0, survey.size * sizeof *books->loads);
    books->busiest = books->busiest_uplink = books->most_handling = books->longest_step = 0;
    if (!algorithm->path(&survey) || (ordered && !survey.keeps_order))
        survey.barred = true;
    else if (survey.count && !recount)
        survey.count(&survey);
    else if (algorithm->operation < PLAN_SEND) /* only two ranks make those calls */
        TRY(read_schedules(&survey, algorithm));
    settle_flows(books);
    *profile = profile_of(&survey, survey.size > algorithm->bulk_ranks_max);
    return OK;
}
