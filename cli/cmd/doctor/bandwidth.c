/* The bandwidth and latency of each half in each direction, and then of both halves together. A
 * node takes part in one cable's measurement at a time, since its ports share its PCIe links. */
#include "cmd/doctor/doctor.h"

#include <string.h>

enum { TRIES = 4, FAST_SPEED = 25000, FAST_STREAMS = 8, LOSSES_MAX = 10 };
#define TWIN_SHARE 0.55 /* of its twin's rate, under which a half is far slower */
#define NOMINAL_SHARE 0.25

struct link {
    struct map_half *ends[2];
    struct probe *paths[2], *joins[2]; /* over RDMA, or NULL */
    struct probe *flow;                /* the latest */
    uint32_t round;
    double gbps[2], together, round_trip; /* gbps[i] is towards ends[i] */
    bool suspect[2], failed;
};

struct links {
    struct doctor *doctor;
    struct ARRAY_OF(struct link) all;
    uint32_t rounds;
};

static bool share_cable(const struct link *a, const struct link *b) {
    return a->ends[0]->segment == b->ends[0]->segment && a->ends[0]->node == b->ends[0]->node &&
           a->ends[1]->node == b->ends[1]->node;
}

static bool clashes(const struct links *links, const struct link *link) {
    for (const struct link *other = links->all.items; other < link; other++)
        for (int i = 0; i < 4; i++)
            if (other->round == link->round && !share_cable(other, link) &&
                other->ends[i / 2]->node == link->ends[i % 2]->node)
                return true;
    return false;
}

static void list_links(struct links *links) {
    struct doctor *doctor = links->doctor;
    EACH_HALF (half, &doctor->map) {
        struct map_half *partner = map_next_partner(&doctor->map, half);
        if (!doctor_is_sound(half) || !doctor_is_sound(partner) || !map_address_text(half) ||
            !map_address_text(partner) || doctor->walled[half->node->index] ||
            doctor->walled[partner->node->index] ||
            (partner < half && map_next_partner(&doctor->map, partner) == half))
            continue;
        struct link *link = ARRAY_ADD(links->all);
        *link = (struct link){.ends = {half, partner}, .suspect = {true, true}};
        while (clashes(links, link))
            link->round++;
        links->rounds = MAX(links->rounds, link->round + 1);
    }
}

static const char *stock_test(const struct link *link) {
    struct map_half *const *ends = link->ends;
    if (!link->paths[0])
        return cli_format("%s; %s", ON(ends[0]->node, "iperf3 -s"),
                          ON(ends[1]->node, "iperf3 --bidir -P 16 --bind-dev %s -c %s",
                             cli_quote(ends[1]->name), map_address_text(ends[0])));
    return cli_format(
        "%s; %s",
        ON(ends[0]->node, "ib_write_bw -R --report_gbits -d %s", cli_quote(ends[0]->device->rdma)),
        ON(ends[1]->node, "ib_write_bw -R --report_gbits -d %s %s",
           cli_quote(ends[1]->device->rdma), map_address_text(ends[0])));
}

/* `unopened` is the half whose own device refused, or NULL if it is the traffic that fails. */
static void report_failure(struct doctor *doctor, struct link *link, const struct probe *probe,
                           struct map_half *unopened) {
    const char *failure = probe ? probe->result.failure : "";
    if (!*failure || (link->failed && !unopened))
        return;
    link->failed = true;
    bool lax = !link->ends[0]->device->arp_ignore || !link->ends[1]->device->arp_ignore;
    if (link->ends[0]->node->remote->fault || link->ends[1]->node->remote->fault)
        return;
    if (unopened)
        FIND(doctor, "rdma-fails", .key = "unopened", .half = unopened, .breaks = true,
             .seen = cli_format("its RDMA device is listed, but cannot be used: %s", failure),
             .mend = ON(unopened->node, "sudo apt install ibverbs-providers; if it is "
                                        "there already: sudo reboot"),
             .confirm =
                 ON(unopened->node, "ibv_devinfo -v -d %s", cli_quote(unopened->device->rdma)));
    else
        FIND(doctor, "rdma-fails", .key = "", .half = link->ends[0], .other = link->ends[1],
             .breaks = true, .seen = cli_format("IP passes, but RDMA does not: %s", failure),
             .mend = lax ? "on each: sudo sysctl net.ipv4.conf.all.arp_ignore=1 && sudo ip neigh "
                           "flush all"
                         : "let UDP port 4791 through",
             .confirm = stock_test(link));
}

static struct probe *add_rdma_probe(const struct link *link, int end) {
    struct probe *probe = map_add_probe(link->ends[end]->node);
    probe->target.queue_pair = link->paths[end]->result.queue_pair;
    return probe;
}

static void open_paths(struct links *links) {
    struct doctor *doctor = links->doctor;
    ARRAY_EACH (link, links->all) {
        if (doctor->no_rdma[link->ends[0]->node->index] ||
            doctor->no_rdma[link->ends[1]->node->index])
            continue;
        for (int i = 0; i < 2; i++)
            link->paths[i] = map_aim(link->ends[i]->node, link->ends[i]->name, link->ends[i]->node,
                                     doctor_address(link->ends[i], link->ends[!i]));
    }
    map_run_probes(&doctor->map, PROBE_RDMA_OPEN, "Opening RDMA", 0);
    ARRAY_EACH (link, links->all) {
        report_failure(doctor, link, link->paths[0], link->ends[0]);
        report_failure(doctor, link, link->paths[1], link->ends[1]);
        for (int i = 0; i < 2 && link->paths[0] && !link->failed; i++) {
            link->joins[i] = add_rdma_probe(link, i);
            link->joins[i]->target.offer = link->paths[!i]->result.offer;
            link->joins[i]->target.buffer = link->paths[!i]->result.buffer;
        }
    }
    map_run_probes(&doctor->map, PROBE_RDMA_JOIN, "Opening RDMA", 0);
    ARRAY_EACH (link, links->all)
        for (int i = 0; i < 2; i++)
            report_failure(doctor, link, link->joins[i], NULL);
}

static void add_flow(struct link *link, int to) {
    const struct map_half *near = link->ends[to];
    const struct map_half *far = link->ends[!to];
    if (link->paths[0]) {
        link->flow = add_rdma_probe(link, to);
        add_rdma_probe(link, !to)->target.sends = true;
        return;
    }
    link->flow = map_aim(near->node, near->name, far->node, doctor_address(far, near));
    link->flow->target.streams = near->speed >= FAST_SPEED ? FAST_STREAMS : 1;
}

/* The best of the cable's other halves. */
static double twin_rate(const struct links *links, const struct link *link, int to) {
    double best = 0;
    ARRAY_EACH (other, links->all)
        best = other != link && share_cable(other, link) ? MAX(best, other->gbps[to]) : best;
    return best;
}

/* What the link and the PCIe lanes should give, or 0 for what is not fast hardware. */
static double nominal_rate(const struct link *link) {
    double least = 1e9;
    for (int i = 0; i < 2; i++) {
        const struct map_half *half = link->ends[i];
        double lanes =
            (double)(half->device->current_link_width * half->device->current_link_speed);
        least = MIN(least,
                    half->speed >= FAST_SPEED ? MIN((double)half->speed / 1000, 0.87 * lanes) : 0);
    }
    return least;
}

static bool is_wanted(const struct links *links, const struct link *link, int to) {
    ARRAY_EACH (other, links->all)
        if (share_cable(other, link) && other->suspect[to])
            return true;
    return false;
}

/* `plane` is MAP_PLANES_MAX for all together. */
static void measure(struct links *links, uint32_t round, uint32_t plane, int to) {
    bool together = plane == MAP_PLANES_MAX;
    ARRAY_EACH (link, links->all) {
        link->flow = NULL;
        if (!link->failed && link->round == round &&
            (together || (link->ends[0]->plane == plane && is_wanted(links, link, to))))
            add_flow(link, to);
    }
    map_run_probes(&links->doctor->map, PROBE_FLOW, "Measuring each half", 0);
    ARRAY_EACH (link, links->all) {
        if (!link->flow)
            continue;
        *(together ? &link->together : &link->gbps[to]) = link->flow->result.gbps;
        if (link->paths[0])
            link->round_trip = link->flow->result.round_trip;
        report_failure(links->doctor, link, link->flow, NULL);
    }
}

/* A busy machine can slow any one measurement, so a half must be slow every time. */
static void measure_halves(struct links *links) {
    for (int tries = 0; tries < TRIES; tries++) {
        for (uint32_t step = 0; step < links->rounds * 2 * MAP_PLANES_MAX; step++)
            measure(links, step / (2 * MAP_PLANES_MAX), step % MAP_PLANES_MAX,
                    (int)(step / MAP_PLANES_MAX % 2));
        ARRAY_EACH (link, links->all)
            for (int to = 0; to < 2; to++)
                link->suspect[to] &=
                    !link->failed && (link->gbps[to] <= TWIN_SHARE * twin_rate(links, link, to) ||
                                      link->gbps[to] < NOMINAL_SHARE * nominal_rate(link));
    }
    for (uint32_t round = 0; round < links->rounds; round++)
        measure(links, round, MAP_PLANES_MAX, 0);
}

static void time_tcp_links(struct links *links) {
    ARRAY_EACH (link, links->all)
        link->flow = link->paths[0]
                         ? NULL
                         : map_aim(link->ends[0]->node, link->ends[0]->name, link->ends[1]->node,
                                   doctor_address(link->ends[1], link->ends[0]));
    map_run_probes(&links->doctor->map, PROBE_PING, "Measuring each half", 2500);
    ARRAY_EACH (link, links->all)
        if (link->flow)
            link->round_trip = link->flow->result.round_trip;
}

/* On a switch a half is in two links, and is to blame if both are slow. */
static bool is_slow_elsewhere(const struct links *links, const struct link *link,
                              const struct map_half *half) {
    ARRAY_EACH (other, links->all)
        if (other != link && (other->suspect[0] || other->suspect[1]) &&
            (other->ends[0] == half || other->ends[1] == half))
            return true;
    return false;
}

static void judge(const struct links *links, const struct link *link) {
    int to = link->suspect[0] ? 0 : 1;
    bool blamed[] = {is_slow_elsewhere(links, link, link->ends[0]),
                     is_slow_elsewhere(links, link, link->ends[1])};
    struct map_half *half = link->ends[blamed[1] && !blamed[0]];
    bool alone = link->gbps[to] <= TWIN_SHARE * twin_rate(links, link, to);
    if (!link->suspect[to] || link->ends[0]->node->remote->fault ||
        link->ends[1]->node->remote->fault)
        return;
    FIND(links->doctor, alone ? "slow-half" : "slow-link",
         .key = cli_format("%u", half->segment->index), .half = half,
         .other = blamed[0] == blamed[1] ? link->ends[1] : NULL,
         .seen = cli_format("%s to %s gives %.3g Gb/s, where %s %.3g", doctor_name(link->ends[!to]),
                            doctor_name(link->ends[to]), link->gbps[to],
                            alone ? "its twin gives" : "it should give about",
                            alone ? twin_rate(links, link, to) : nominal_rate(link)),
         .mend = "on both ends, with the cable in: sudo reboot. If it stays: sudo apt update && "
                 "sudo apt dist-upgrade && "
                 "sudo fwupdmgr refresh && sudo fwupdmgr upgrade",
         .confirm = stock_test(link));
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
                 .mend =
                     half->segment->kind == MAP_SWITCH
                         ? ON(half->node, "sudo ethtool -A %s rx on tx on", cli_quote(half->name))
                         : "plug the cable in again, or replace it",
                 .confirm =
                     ON(half->node, "rdma statistic show; ethtool -S %s", cli_quote(half->name)),
                 .at_switch = half->segment->kind == MAP_SWITCH
                                  ? "turn on flow control, or PFC and ECN, on these nodes' ports"
                                  : NULL);
    }
}

static void record(struct links *links) {
    struct doctor *doctor = links->doctor;
    double least = 1e9;
    double most = 0;
    double both = 1e9;
    double round_trip = 0;
    bool rdma = true;
    ARRAY_EACH (link, links->all) {
        double cable = 0;
        if (link->failed)
            continue;
        ARRAY_EACH (other, links->all)
            cable += share_cable(other, link) ? other->together : 0;
        least = MIN(least, MIN(link->gbps[0], link->gbps[1]));
        most = MAX(most, MAX(link->gbps[0], link->gbps[1]));
        both = MIN(both, cable);
        round_trip = MAX(round_trip, link->round_trip);
        rdma &= link->paths[0] != NULL;
        struct doctor_path *path = ARRAY_ADD(doctor->paths);
        for (int i = 0; i < 2; i++) {
            path->ends[i] = link->ends[i];
            path->queue_pairs[i] = link->paths[i] ? link->paths[i]->result.queue_pair : 0;
        }
        *ARRAY_ADD(doctor->results.measurements) =
            (struct result_measurement){.from = doctor_name(link->ends[0]),
                                        .to = doctor_name(link->ends[1]),
                                        .wire = link->paths[0] ? "rdma" : "tcp",
                                        .gbps = link->gbps[1],
                                        .back_gbps = link->gbps[0],
                                        .both_halves_gbps = cable,
                                        .round_trip_us = link->round_trip};
    }
    if (most > 0)
        doctor->summary = cli_format(
            "%s: %.3g to %.3g Gb/s a half, %.3g or more with both; round trips up to %.1f us",
            rdma ? "RDMA" : "TCP", least, most, both, round_trip);
}

static const struct loss_counters *read_counters(struct map *map) {
    return map_ask(map, "Reading counters", false, BARE_REQUEST("counters"), &loss_counters_schema);
}

void doctor_bandwidth(struct doctor *doctor) {
    struct links links = {.doctor = doctor};
    list_links(&links);
    if (!links.all.count) {
        doctor->skipped = "no half is left to measure";
        return;
    }
    const struct loss_counters *before = read_counters(&doctor->map);
    open_paths(&links);
    time_tcp_links(&links);
    measure_halves(&links);
    const struct loss_counters *after = read_counters(&doctor->map);
    ARRAY_EACH (link, links.all)
        judge(&links, link);
    EACH_HALF (half, &doctor->map)
        judge_counters(doctor, half, &before[half->node->index], &after[half->node->index]);
    record(&links);
}
