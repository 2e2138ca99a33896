/* The bandwidth and latency of each half in each direction, and then of both halves together. A
 * node takes part in one cable's measurement at a time, since its ports share its PCIe links. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { TRIES = 4, FAST_SPEED = 25000, FAST_STREAMS = 8, LOSSES_MAX = 10 };
#define TWIN_SHARE 0.55 /* of its twin's rate, under which a half is far slower */
#define NOMINAL_SHARE 0.25

static bool share_cable(const struct doctor_path *a, const struct doctor_path *b) {
    return a->ends[0]->segment == b->ends[0]->segment && a->ends[0]->node == b->ends[0]->node &&
           a->ends[1]->node == b->ends[1]->node;
}

static bool clashes(struct doctor *doctor, const struct doctor_path *path) {
    for (const struct doctor_path *other = doctor->paths.items; other < path; other++)
        for (int i = 0; i < 4; i++)
            if (other->turn == path->turn && !share_cable(other, path) &&
                other->ends[i / 2]->node == path->ends[i % 2]->node)
                return true;
    return false;
}

/* Returns the number of turns. */
static uint32_t list_paths(struct doctor *doctor) {
    uint32_t turns = 0;
    EACH_HALF (half, &doctor->map) {
        struct map_half *partner = map_next_partner(&doctor->map, half);
        if (!doctor_is_sound(half) || !doctor_is_sound(partner) || !map_address_text(half) ||
            !map_address_text(partner) || doctor->walled[half->node->index] ||
            doctor->walled[partner->node->index] ||
            (partner < half && map_next_partner(&doctor->map, partner) == half))
            continue;
        struct doctor_path *path = ARRAY_ADD(doctor->paths);
        *path = (struct doctor_path){.ends = {half, partner}, .turn = 1, .suspect = {true, true}};
        while (clashes(doctor, path))
            path->turn++;
        turns = MAX(turns, path->turn);
    }
    return turns;
}

static const char *stock_test(const struct doctor_path *path) {
    struct map_half *const *ends = path->ends;
    if (!path->opened[0])
        return cli_format("%s; %s", ON(ends[0]->node, "iperf3 -s"),
                          ON(ends[1]->node, "iperf3 --bidir -P 16 --bind-dev %s -c %s",
                             ends[1]->quoted, map_address_text(ends[0])));
    return cli_format(
        "%s; %s",
        ON(ends[0]->node, "ib_write_bw -R --report_gbits -d %s", cli_quote(ends[0]->device->rdma)),
        ON(ends[1]->node, "ib_write_bw -R --report_gbits -d %s %s",
           cli_quote(ends[1]->device->rdma), map_address_text(ends[0])));
}

static const char *mend_rdma(struct doctor *doctor, const struct doctor_path *path) {
    const char *rules = NULL;
    if (doctor_detour(path->ends[0], path->ends[1]) > DOCTOR_BY_IPV6)
        return DOCTOR_MEND_ARP;
    for (int i = 0; i < 2; i++) {
        const char *own = map_firewall_opening(&doctor->map, path->ends[i]->node, MAP_BLOCKED_ROCE);
        rules = own ? cli_join(rules, "; ", own) : rules;
    }
    if (rules)
        return rules;
    return path->ends[0]->segment->kind == MAP_CABLE
               ? "on both ends, with the cable in: sudo reboot"
               : "see that the switch passes RoCE, which is UDP port 4791";
}

/* `unopened` is the half whose own device refused, or NULL if it is the traffic that fails. */
static void report_failure(struct doctor *doctor, struct doctor_path *path,
                           const struct probe *probe, struct map_half *unopened) {
    const char *failure = probe ? probe->result.failure : "";
    if (!*failure || (path->failed && !unopened))
        return;
    path->failed = true;
    if (path->ends[0]->node->remote->fault || path->ends[1]->node->remote->fault)
        return;
    if (unopened)
        FIND(doctor, "rdma-fails", .key = "unopened", .half = unopened, .breaks = true,
             .seen = cli_format("its RDMA device is listed, but cannot be used: %s", failure),
             .mend = ON(unopened->node, "sudo apt install ibverbs-providers; if it is "
                                        "there already: sudo reboot"),
             .confirm =
                 ON(unopened->node, "ibv_devinfo -v -d %s", cli_quote(unopened->device->rdma)));
    else
        FIND(doctor, "rdma-fails", .key = "", .half = path->ends[0], .other = path->ends[1],
             .breaks = true, .seen = cli_format("IP passes, but RDMA does not: %s", failure),
             .mend = mend_rdma(doctor, path), .confirm = stock_test(path));
}

struct probe *doctor_probe_end(const struct doctor_path *path, int end) {
    struct probe *probe = map_add_probe(path->ends[end]->node);
    probe->target.queue_pair = path->opened[end]->result.queue_pair;
    return probe;
}

static void open_paths(struct doctor *doctor) {
    ARRAY_EACH (path, doctor->paths) {
        if (doctor->no_rdma[path->ends[0]->node->index] ||
            doctor->no_rdma[path->ends[1]->node->index])
            continue;
        for (int i = 0; i < 2; i++) {
            const struct map_half *end = path->ends[i];
            path->opened[i] =
                map_aim(end->node, end->name, end->node, doctor_address(end, path->ends[!i]));
            path->opened[i]->target.roce_v1 =
                doctor_detour(end, path->ends[!i]) == DOCTOR_BY_ROCE_V1;
        }
    }
    map_run_probes(&doctor->map, PROBE_RDMA_OPEN, "Opening RDMA", 0);
    ARRAY_EACH (path, doctor->paths) {
        report_failure(doctor, path, path->opened[0], path->ends[0]);
        report_failure(doctor, path, path->opened[1], path->ends[1]);
        for (int i = 0; i < 2 && path->opened[0] && !path->failed; i++) {
            path->joins[i] = doctor_probe_end(path, i);
            path->joins[i]->target.offer = path->opened[!i]->result.offer;
            path->joins[i]->target.buffer = path->opened[!i]->result.buffer;
        }
    }
    map_run_probes(&doctor->map, PROBE_RDMA_JOIN, "Opening RDMA", 0);
    ARRAY_EACH (path, doctor->paths)
        for (int i = 0; i < 2; i++)
            report_failure(doctor, path, path->joins[i], NULL);
}

static void add_flow(struct doctor_path *path, int to) {
    const struct map_half *near = path->ends[to];
    const struct map_half *far = path->ends[!to];
    if (path->opened[0]) {
        path->flow = doctor_probe_end(path, to);
        doctor_probe_end(path, !to)->target.sends = true;
        return;
    }
    path->flow = doctor_aim_tcp(near, far);
    path->flow->target.streams = near->speed >= FAST_SPEED ? FAST_STREAMS : 1;
}

/* The best of the cable's other halves. */
static double twin_rate(struct doctor *doctor, const struct doctor_path *path, int to) {
    double best = 0;
    ARRAY_EACH (other, doctor->paths)
        best = other != path && share_cable(other, path) ? MAX(best, other->gbps[to]) : best;
    return best;
}

/* What the link and the PCIe lanes should give, or 0 for what is not fast hardware. */
static double nominal_rate(const struct doctor_path *path) {
    double least = 1e9;
    for (int i = 0; i < 2; i++) {
        const struct map_half *half = path->ends[i];
        double lanes =
            (double)(half->device->current_link_width * half->device->current_link_speed);
        least = MIN(least,
                    half->speed >= FAST_SPEED ? MIN((double)half->speed / 1000, 0.87 * lanes) : 0);
    }
    return least;
}

static bool is_wanted(struct doctor *doctor, const struct doctor_path *path, int to) {
    ARRAY_EACH (other, doctor->paths)
        if (share_cable(other, path) && other->suspect[to])
            return true;
    return false;
}

/* `plane` is MAP_PLANES_MAX for all together. */
static void measure(struct doctor *doctor, uint32_t turn, uint32_t plane, int to) {
    bool together = plane == MAP_PLANES_MAX;
    ARRAY_EACH (path, doctor->paths) {
        path->flow = NULL;
        if (!path->failed && path->turn == turn &&
            (together || (path->ends[0]->plane == plane && is_wanted(doctor, path, to))))
            add_flow(path, to);
    }
    map_run_probes(&doctor->map, PROBE_FLOW, "Measuring each half", 0);
    ARRAY_EACH (path, doctor->paths) {
        if (!path->flow)
            continue;
        *(together ? &path->together : &path->gbps[to]) = path->flow->result.gbps;
        if (path->opened[0])
            path->round_trip = path->flow->result.round_trip;
        report_failure(doctor, path, path->flow, NULL);
    }
}

/* A busy machine can slow any one measurement, so a half must be slow every time. */
static void measure_halves(struct doctor *doctor, uint32_t turns) {
    for (int tries = 0; tries < TRIES; tries++) {
        for (uint32_t step = 0; step < turns * 2 * MAP_PLANES_MAX; step++)
            measure(doctor, 1 + step / (2 * MAP_PLANES_MAX), step % MAP_PLANES_MAX,
                    (int)(step / MAP_PLANES_MAX % 2));
        ARRAY_EACH (path, doctor->paths)
            for (int to = 0; to < 2; to++)
                path->suspect[to] &=
                    !path->failed && (path->gbps[to] <= TWIN_SHARE * twin_rate(doctor, path, to) ||
                                      path->gbps[to] < NOMINAL_SHARE * nominal_rate(path));
    }
    for (uint32_t turn = 1; turn <= turns; turn++)
        measure(doctor, turn, MAP_PLANES_MAX, 0);
}

static void time_tcp_paths(struct doctor *doctor) {
    ARRAY_EACH (path, doctor->paths)
        path->flow = path->opened[0]
                         ? NULL
                         : map_aim(path->ends[0]->node, path->ends[0]->name, path->ends[1]->node,
                                   doctor_address(path->ends[1], path->ends[0]));
    map_run_probes(&doctor->map, PROBE_PING, "Measuring each half", 2500);
    ARRAY_EACH (path, doctor->paths)
        if (path->flow)
            path->round_trip = path->flow->result.round_trip;
}

/* On a switch a half is in two paths, and is to blame if both are slow. */
static bool is_slow_elsewhere(struct doctor *doctor, const struct doctor_path *path,
                              const struct map_half *half) {
    ARRAY_EACH (other, doctor->paths)
        if (other != path && (other->suspect[0] || other->suspect[1]) &&
            (other->ends[0] == half || other->ends[1] == half))
            return true;
    return false;
}

static void judge(struct doctor *doctor, const struct doctor_path *path) {
    int to = path->suspect[0] ? 0 : 1;
    bool blamed[] = {is_slow_elsewhere(doctor, path, path->ends[0]),
                     is_slow_elsewhere(doctor, path, path->ends[1])};
    struct map_half *half = path->ends[blamed[1] && !blamed[0]];
    bool alone = path->gbps[to] <= TWIN_SHARE * twin_rate(doctor, path, to);
    if (!path->suspect[to] || path->ends[0]->node->remote->fault ||
        path->ends[1]->node->remote->fault)
        return;
    FIND(doctor, alone ? "slow-half" : "slow-link", .key = cli_format("%u", half->segment->index),
         .half = half, .other = blamed[0] == blamed[1] ? path->ends[1] : NULL,
         .seen = cli_format("%s to %s gives %.3g Gb/s, where %s %.3g", doctor_name(path->ends[!to]),
                            doctor_name(path->ends[to]), path->gbps[to],
                            alone ? "its twin gives" : "it should give about",
                            alone ? twin_rate(doctor, path, to) : nominal_rate(path)),
         .mend = "on both ends, with the cable in: sudo reboot. If it stays: sudo apt update && "
                 "sudo apt dist-upgrade && "
                 "sudo fwupdmgr refresh && sudo fwupdmgr upgrade",
         .confirm = stock_test(path));
}

static int64_t counter_value(const struct loss_counters *all, const struct loss_counter *wanted) {
    ARRAY_EACH (counter, all->counters)
        if (strcmp(counter->device, wanted->device) == 0 &&
            strcmp(counter->name, wanted->name) == 0)
            return counter->value;
    return wanted->value;
}

static void judge_counters(struct doctor *doctor, struct map_half *half,
                           const struct loss_counters *before, const struct loss_counters *after) {
    ARRAY_EACH (counter, after->counters) {
        intmax_t growth = counter->value - counter_value(before, counter);
        if (strcmp(counter->device, half->name) == 0 && growth > LOSSES_MAX &&
            doctor_is_sound(half))
            FIND(doctor, "packet-loss", .key = cli_format("%u", half->segment->index), .half = half,
                 .seen = cli_format("%s of %s rose by %jd during the measurement", counter->name,
                                    doctor_name(half), growth),
                 .mend = half->segment->kind == MAP_SWITCH
                             ? ON(half->node, "sudo ethtool -A %s rx on tx on", half->quoted)
                             : "plug the cable in again, or replace it",
                 .confirm = ON(half->node, "rdma statistic show; ethtool -S %s", half->quoted),
                 .at_switch = half->segment->kind == MAP_SWITCH
                                  ? "turn on flow control, or PFC and ECN, on these nodes' ports"
                                  : NULL);
    }
}

static void record(struct doctor *doctor) {
    double least = 1e9;
    double most = 0;
    double both = 1e9;
    double round_trip = 0;
    bool rdma = true;
    __typeof__(doctor->paths) measured = {0};
    ARRAY_EACH (path, doctor->paths) {
        double cable = 0;
        if (path->failed)
            continue;
        ARRAY_EACH (other, doctor->paths)
            cable += share_cable(other, path) ? other->together : 0;
        least = MIN(least, MIN(path->gbps[0], path->gbps[1]));
        most = MAX(most, MAX(path->gbps[0], path->gbps[1]));
        both = MIN(both, cable);
        round_trip = MAX(round_trip, path->round_trip);
        rdma &= path->opened[0] != NULL;
        *ARRAY_ADD(measured) = *path;
        *ARRAY_ADD(doctor->results.measurements) =
            (struct result_measurement){.from = doctor_name(path->ends[0]),
                                        .to = doctor_name(path->ends[1]),
                                        .wire = path->opened[0] ? "rdma" : "tcp",
                                        .gbps = path->gbps[1],
                                        .back_gbps = path->gbps[0],
                                        .both_halves_gbps = cable,
                                        .round_trip_us = path->round_trip};
    }
    doctor->paths = measured;
    if (most > 0)
        doctor->summary = cli_format(
            "%s: %.3g to %.3g Gb/s a half, %.3g or more with both; round trips up to %.1f us",
            rdma ? "RDMA" : "TCP", least, most, both, round_trip);
}

static const struct loss_counters *read_counters(struct map *map) {
    return map_ask(map, "Reading counters", false, BARE_REQUEST("counters"), &loss_counters_schema);
}

void doctor_bandwidth(struct doctor *doctor) {
    uint32_t turns = list_paths(doctor);
    if (!turns) {
        doctor->skipped = "no half is left to measure";
        return;
    }
    const struct loss_counters *before = read_counters(&doctor->map);
    open_paths(doctor);
    time_tcp_paths(doctor);
    measure_halves(doctor, turns);
    const struct loss_counters *after = read_counters(&doctor->map);
    ARRAY_EACH (path, doctor->paths)
        judge(doctor, path);
    EACH_HALF (half, &doctor->map)
        judge_counters(doctor, half, &before[half->node->index], &after[half->node->index]);
    record(doctor);
}
