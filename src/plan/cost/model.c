/* The cost model. All that depends on the graph is worked out once, so a choice is a few products
 * for each algorithm. Each time is continuous in the size and never falls, and so is their least.
 *
 * Ranks must choose alike on any processor, so this uses only arithmetic that IEEE 754 defines to
 * the bit. */
#include "plan/builder.h"
#include "plan/cost/cost.h"

#include <math.h>
#include <stdlib.h>

/* On more ranks, a root takes the figures of one that is near it on the line. Each sample takes
 * time as the ranks do, so many ranks get fewer. */
enum { EXACT_RANKS_MAX = 32, ROOT_SAMPLES_MIN = 8 };

/* Less than this is the rounding of the profiles, which should not beat the table's order. */
#define MARGIN 1.0001

/* What a later chunk's messages cost beside the first's. They go several to a call. */
#define BATCHED 0.7

result model_prepare(const struct plan_network *network, struct plan_topology *topology) {
    uint32_t samples = MAX(EXACT_RANKS_MAX * EXACT_RANKS_MAX / topology->size, ROOT_SAMPLES_MIN);
    samples = MIN(topology->size, samples);
    topology->root_samples = samples;
    topology->profiles = calloc((size_t)plan_algorithm_count * samples, sizeof *topology->profiles);
    struct cost_workspace *workspace = cost_workspace_open(network);
    result outcome = topology->profiles && workspace ? OK : FAIL_MEMORY();
    for (uint32_t i = 0; outcome == OK && i < plan_algorithm_count * samples; i++) {
        const struct plan_algorithm *algorithm = &plan_algorithms[i / samples];
        uint32_t root = topology->line.ranks[DIVIDE_UP(i % samples * topology->size, samples)];
        if (i % samples && !plan_operation_has_root(algorithm->operation))
            topology->profiles[i] = topology->profiles[i - 1];
        else
            outcome =
                cost_estimate(workspace, topology, algorithm, root, false, &topology->profiles[i]);
    }
    cost_workspace_close(workspace);
    return outcome;
}

static uint32_t sample_of(const struct plan_topology *topology, const struct plan_call *call) {
    return topology->line.places[call->root] * topology->root_samples / topology->size;
}

static double predict(const struct plan_topology *topology, uint32_t row, uint32_t sample,
                      double bytes) {
    const struct plan_profile *profile = &topology->profiles[row * topology->root_samples + sample];
    bool small_only = topology->size > plan_algorithms[row].bulk_ranks_max;
    double piece = bytes * profile->piece;
    uint32_t channel = small_only ? LINK_COLLECTIVE_SMALL : LINK_COLLECTIVE_BULK;
    double chunk = plan_smooth_chunk(topology, plan_algorithms[row].operation, piece, small_only);
    double batch = plan_lane_width(channel) * chunk;
    double trips = profile->stalls && piece > batch ? piece / batch : 1;
    double trip = (double)profile->latency + profile->posting + chunk * profile->filling;
    double later_chunks = chunk > 0 ? piece / chunk - trips : 0;
    /* Threads and wires work side by side. */
    return trips * trip +
           MAX(bytes * profile->per_byte, later_chunks * profile->handling * BATCHED);
}

/* Every algorithm pays this alike, so a choice leaves it out. */
static double call_overhead(const struct plan_topology *topology, double bytes) {
    const struct plan_wire_costs *wire = &plan_wires[topology->slowest_wire];
    return wire->launch + wire->staging * MIN(bytes, wire->staged_bytes);
}

double plan_predict(const struct plan_algorithm *algorithm, const struct plan_topology *topology,
                    const struct plan_call *call) {
    uint32_t row = (uint32_t)(algorithm - plan_algorithms);
    double bytes = (double)call->bytes;
    return call_overhead(topology, bytes) +
           predict(topology, row, sample_of(topology, call), bytes);
}

const struct plan_algorithm *plan_choose(const struct plan_topology *topology,
                                         const struct plan_call *call) {
    const struct plan_algorithm *best = NULL;
    uint32_t sample = sample_of(topology, call);
    double least = INFINITY;
    for (uint32_t row = 0; row < plan_algorithm_count; row++) {
        if (plan_algorithms[row].operation != call->operation)
            continue;
        double time = predict(topology, row, sample, (double)call->bytes);
        if (time * MARGIN < least) {
            least = time;
            best = &plan_algorithms[row];
        }
    }
    return best;
}
