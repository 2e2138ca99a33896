/* The deep checks of paths: a raw write on each, a soak of each alone, and a soak of the whole
 * cluster. soak_rank.c is what the nodes run. */
#include "cmd/doctor/doctor.h"

#include <string.h>

#include "cmd/doctor/ranks.h"

/* Of the soak's length. The whole cluster has the rest. */
#define PATHS_SHARE (2.0 / 3)
/* So that the library logs its paths to each peer. */
#define LOG_PATHS "NCCL_DEBUG=INFO NCCL_DEBUG_FILE="
#define AGAIN "braid doctor --deep --soak 600"

static bool is_fit(const struct doctor *doctor, const struct map_half *half) {
    return doctor_is_sound(half) && !half->node->remote->fault &&
           !doctor->bad_gpu[half->node->index];
}

/* Gives out turns in which no node has two paths, since a node has one GPU, and its ports share
 * PCIe links. Returns how many. */
static uint32_t assign_turns(struct doctor *doctor) {
    ARRAY_EACH (path, doctor->paths)
        path->turn = 0;
    for (uint32_t count = 0;; count++) {
        bool busy[REMOTE_NODES_MAX] = {0};
        bool any = false;
        ARRAY_EACH (path, doctor->paths) {
            struct map_half *const *ends = path->ends;
            if (path->turn || !is_fit(doctor, ends[0]) || !is_fit(doctor, ends[1]) ||
                busy[ends[0]->node->index] || busy[ends[1]->node->index])
                continue;
            path->turn = count + 1;
            busy[ends[0]->node->index] = true;
            busy[ends[1]->node->index] = true;
            any = true;
        }
        if (!any)
            return count;
    }
}

#define EACH_PATH_IN_TURN(one, doctor, number)                                                     \
    ARRAY_EACH (one, (doctor)->paths)                                                              \
        if ((one)->turn == (number))

static const char *name_of(const struct doctor_path *path) {
    return cli_format("between %s and %s", doctor_name(path->ends[0]), doctor_name(path->ends[1]));
}

/* Raw writes */

static void time_writes(struct doctor *doctor, uint32_t turn, uint32_t bytes) {
    EACH_PATH_IN_TURN (path, doctor, turn) {
        if (!path->opened[0])
            continue;
        path->flow = doctor_probe_end(path, 0);
        path->flow->target.write_bytes = bytes;
        doctor_probe_end(path, 1)->target.sends = true;
    }
    map_run_probes(&doctor->map, PROBE_FLOW, "Timing writes", 0);
    EACH_PATH_IN_TURN (path, doctor, turn) {
        struct result_measurement *measurement =
            &doctor->results.measurements.items[path - doctor->paths.items];
        if (!path->opened[0])
            continue;
        if (*path->flow->result.failure)
            FIND(doctor, "path-fails", .key = name_of(path), .half = path->ends[0],
                 .other = path->ends[1], .breaks = true,
                 .seen = cli_format("a write failed: %s", path->flow->result.failure),
                 .mend = "plug the cable in again, or replace it", .confirm = AGAIN);
        else if (bytes == 8)
            measurement->write_8_us = path->flow->result.round_trip / 2;
        else
            measurement->write_8192_us = path->flow->result.round_trip / 2;
    }
}

void doctor_writes(struct doctor *doctor) {
    uint32_t turns = assign_turns(doctor);
    double least = 1e9;
    double most = 0;
    for (uint32_t turn = 1; turn <= turns; turn++) {
        time_writes(doctor, turn, 8);
        time_writes(doctor, turn, 8192);
    }
    ARRAY_EACH (measurement, doctor->results.measurements) {
        double time = measurement->write_8_us;
        least = time > 0 ? MIN(least, time) : least;
        most = MAX(most, time);
    }
    if (most > 0)
        doctor->summary =
            cli_format("an RDMA write of 8 bytes takes %.1f to %.1f us one way", least, most);
    else if (!doctor_count(doctor, DOCTOR_FAULT, doctor->check))
        doctor->skipped = "no path has RDMA";
}

/* Soaks */

/* One job: of a path's two ends, or of all nodes. */
struct soak {
    struct doctor *doctor;
    const struct doctor_rank *ranks;
    const struct doctor_path *path; /* or NULL */
};

static bool takes_part(const struct soak *soak, const struct map_node *node) {
    return !soak->path || node == soak->path->ends[0]->node || node == soak->path->ends[1]->node;
}

#define EACH_MEMBER(one, soak)                                                                     \
    EACH_NODE (one, &(soak)->doctor->map)                                                          \
        if (takes_part(soak, one))

static struct soak_line line_of(const struct soak *soak, const struct map_node *node) {
    struct soak_line line;
    doctor_line(soak->doctor, &soak->ranks[node->index], 0, &soak_line_schema, &line);
    return line;
}

static const char *arguments_for(double seconds, uint32_t ranks) {
    return cli_format("doctor-rank soak %.0f all_reduce -e %ju " DOCTOR_JOB_FLAGS, seconds * 1000,
                      (uintmax_t)(ranks - 1) * SOAK_BYTES_FOR_A_PEER);
}

/* How the library reaches a peer, in its own words; or "". */
static const char *paths_to(const struct doctor_rank *rank, uint32_t peer) {
    const char *over =
        strstr(doctor_log_after(rank, cli_format(" reaches rank %u (", peer)), " over ");
    return over ? over + strlen(" over ") : "";
}

/* A fault that `node` saw. One of a path is laid at both its ends, with that node's first. */
static void blame(const struct soak *soak, const struct map_node *node, struct finding finding) {
    const struct doctor_path *path = soak->path;
    finding.node = node;
    finding.key = "";
    if (path) {
        finding.half = path->ends[path->ends[1]->node == node];
        finding.other = path->ends[path->ends[1]->node != node];
        finding.key = name_of(path);
    }
    finding.breaks = true;
    finding.confirm = AGAIN;
    doctor_find(soak->doctor, finding);
}

/* Where the wrong data that a node got came from. */
static const char *source_of(const struct soak *soak, const struct map_node *node) {
    const struct doctor_rank *rank = &soak->ranks[node->index];
    const int64_t *from = line_of(soak, node).from;
    if (soak->path && from)
        return cli_format("from %s to %s", doctor_name(soak->path->ends[!rank->rank]),
                          doctor_name(soak->path->ends[rank->rank]));
    if (soak->path)
        return name_of(soak->path);
    EACH_MEMBER (sender, soak) {
        uint32_t number = soak->ranks[sender->index].rank;
        const char *paths = paths_to(rank, number);
        if (from && *from == number)
            return cli_format("from %s to %s%s", sender->name, node->name,
                              *paths ? cli_format(", which reaches it over %s", paths) : "");
    }
    return cli_format("on %s", node->name);
}

static void blame_data(const struct soak *soak, const struct map_node *node, const char *what) {
    blame(soak, node,
          (struct finding){"wrong-data", .seen = cli_format("%s, %s", source_of(soak, node), what),
                           .mend = "trust no job's results on these nodes, and " DOCTOR_TELL_US});
}

/* Each of these returns whether the node met a fault, which then explains what the later ones see.
 */

static bool judge_data(const struct soak *soak, const struct map_node *node) {
    const char *wrong = line_of(soak, node).wrong;
    if (wrong)
        blame_data(soak, node, wrong);
    return wrong;
}

/* The library's test at init, and the ranks' own exchanges, are checked too. */
static bool judge_other_data(const struct soak *soak, const struct map_node *node) {
    const struct doctor_rank *rank = &soak->ranks[node->index];
    if (doctor_saw_wrong(rank))
        blame_data(soak, node, doctor_complaint(rank));
    return doctor_saw_wrong(rank);
}

static bool judge_ending(const struct soak *soak, const struct map_node *node) {
    const char *complaint = doctor_complaint(&soak->ranks[node->index]);
    if (complaint)
        blame(soak, node,
              (struct finding){"soak-fails", .seen = complaint, .mend = DOCTOR_TELL_US});
    return complaint;
}

static bool judge_failovers(const struct soak *soak, const struct map_node *node) {
    bool found = false;
    ARRAY_EACH (name, line_of(soak, node).failed_devices) {
        struct map_half *half = map_find_half(node, *name);
        if (half)
            FIND(soak->doctor, "path-fails", .key = "", .half = half, .breaks = true,
                 .seen = cli_format("a path through %s failed during the soak", doctor_name(half)),
                 .mend = "plug the cable in again, or replace it", .confirm = AGAIN);
        found |= half != NULL;
    }
    return found;
}

static bool judge_all(const struct soak *soak, __typeof__(judge_data) *judge_one) {
    bool found = false;
    EACH_MEMBER (node, soak)
        found |= judge_one(soak, node);
    return found;
}

static const char *device_of(const struct doctor_path *path, uint32_t end) {
    return path->opened[0] ? path->ends[end]->device->rdma : path->ends[end]->name;
}

/* The library overrides settings that would leave it no path, so they do not show what was soaked.
 */
static bool judge_paths(const struct soak *soak) {
    const struct doctor_path *path = soak->path;
    const char *paths = paths_to(&soak->ranks[path->ends[0]->node->index], 1);
    const char *wanted = cli_format("NET/%s %s to %s", path->opened[0] ? "IB" : "Socket",
                                    device_of(path, 0), device_of(path, 1));
    if (strcmp(paths, wanted) == 0)
        return false;
    blame(soak, path->ends[0]->node,
          (struct finding){"soak-fails", .mend = DOCTOR_TELL_US,
                           .seen = cli_format("the library was held to %s, and took %s", wanted,
                                              *paths ? paths : "a way that it does not name")});
    return true;
}

/* Adds the soak to the figures, and returns its entry. */
static struct result_soak *judge(const struct soak *soak) {
    struct result_soak *entry = ARRAY_ADD(soak->doctor->results.deep->soaks);
    bool finished = true;
    EACH_MEMBER (node, soak) {
        const struct doctor_rank *rank = &soak->ranks[node->index];
        struct soak_line line = line_of(soak, node);
        const char *warning = doctor_log_after(rank, "braid warning: ");
        finished &= line.memory != NULL;
        if (line.memory) {
            if (strcmp(line.memory, "host") == 0)
                *ARRAY_ADD(entry->in_host_memory) = node->name;
            entry->bytes = line.bytes;
            entry->small_laps = line.small_laps;
            entry->bulk_laps = line.bulk_laps;
        }
        if (*warning && !soak->path && !doctor_complaint(rank))
            FIND(soak->doctor, "library-warning", DOCTOR_ADVICE, "", node, .seen = warning,
                 .mend = "do as it says", .confirm = "braid bench all_reduce --hosts ...");
    }
    bool faulty = judge_all(soak, judge_data) || judge_all(soak, judge_other_data) ||
                  judge_all(soak, judge_ending) || judge_all(soak, judge_failovers) ||
                  (finished && soak->path && judge_paths(soak));
    /* One that did not finish, with no fault of its own, lost a node. */
    entry->sound = finished && !faulty;
    entry->from = soak->path ? doctor_name(soak->path->ends[0]) : NULL;
    entry->to = soak->path ? doctor_name(soak->path->ends[1]) : NULL;
    return entry;
}

static const char *memory_text(struct doctor *doctor) {
    const char *hosts = NULL;
    bool any_gpu = false;
    EACH_NODE (node, &doctor->map) {
        any_gpu |= doctor->gpus[node->index].model != NULL;
        if (!doctor->gpus[node->index].model && !doctor->bad_gpu[node->index])
            hosts = cli_join(hosts, ", ", node->name);
    }
    if (!any_gpu)
        return "in host memory, with no GPU";
    return cli_format("from kernel to kernel, eager and in graphs%s",
                      hosts ? cli_format(", but in host memory on %s, with no GPU", hosts) : "");
}

/* Settings that hold the library to this path. If it fails over, the soak names the path. */
static const char *settings_for(const struct doctor_path *path, uint32_t end) {
    const char *device = cli_quote(cli_format("=%s", device_of(path, end)));
    if (path->opened[0])
        return cli_format(LOG_PATHS
                          " NCCL_NET=IB BRAID_MANAGEMENT=control NCCL_IB_DISABLE=0 NCCL_IB_HCA=%s",
                          device);
    return cli_format(
        LOG_PATHS
        " NCCL_NET=Socket BRAID_MANAGEMENT=control BRAID_TCP_THREADS=0 NCCL_SOCKET_IFNAME=%s",
        device);
}

void doctor_soak_paths(struct doctor *doctor) {
    uint32_t turns = assign_turns(doctor);
    uint32_t count = 0;
    uint32_t sound = 0;
    for (uint32_t turn = 1; turn <= turns && !doctor->map.remote.interruption; turn++) {
        struct doctor_rank ranks[REMOTE_NODES_MAX] = {0};
        double seconds = doctor->soak_seconds * PATHS_SHARE / turns;
        const char *doing = cli_format("Soaking paths, turn %u of %u", turn, turns);
        EACH_PATH_IN_TURN (path, doctor, turn) {
            doctor_announce(cli_format("%s: %s", doing, name_of(path)));
            for (uint32_t end = 0; end < 2; end++)
                ranks[path->ends[end]->node->index] =
                    (struct doctor_rank){.arguments = arguments_for(seconds, 2),
                                         .settings = settings_for(path, end),
                                         .first = path->ends[0]->node,
                                         .rank = end,
                                         .ranks = 2};
        }
        doctor_run(doctor, ranks, doing, seconds);
        EACH_PATH_IN_TURN (path, doctor, turn) {
            if (path->ends[0]->node->remote->fault || path->ends[1]->node->remote->fault)
                continue;
            sound += judge(&(struct soak){doctor, ranks, path})->sound;
            count++;
        }
    }
    if (count)
        doctor->summary = cli_format("%u of %u paths carried right data both ways, %s", sound,
                                     count, memory_text(doctor));
    else
        doctor->skipped = "no path is left to soak";
}

/* Pairs of nodes with no cable or switch in common. */
static uint32_t count_distant_pairs(struct map *map) {
    uint32_t count = 0;
    EACH_NODE (node, map) {
        struct map_way ways[REMOTE_NODES_MAX];
        map_find_ways(map, node, ways);
        for (uint32_t i = 0; i < node->index; i++)
            count += ways[i].distance > 1;
    }
    return count;
}

void doctor_soak_cluster(struct doctor *doctor) {
    struct doctor_rank ranks[REMOTE_NODES_MAX] = {0};
    struct map *map = &doctor->map;
    uint32_t count = map->remote.count - remote_count_faults(&map->remote);
    double seconds = doctor->soak_seconds * (doctor->paths.count ? 1 - PATHS_SHARE : 1);
    if (doctor->broken || count < 2) {
        doctor->skipped = count < 2 ? "there is one node" : "it would only meet the faults above";
        return;
    }
    doctor_enlist_all(doctor, ranks, NULL, arguments_for(seconds, count));
    EACH_NODE (node, map)
        ranks[node->index].settings = LOG_PATHS;
    doctor_announce("Soaking the whole cluster");
    doctor_run(doctor, ranks, "Soaking the whole cluster", seconds);
    struct result_soak *entry = judge(&(struct soak){doctor, ranks, NULL});
    uint32_t relayed = count_distant_pairs(map);
    entry->ways = cli_new(1, sizeof *entry->ways);
    EACH_NODE (node, map) {
        EACH_NODE (peer, map) {
            const char *paths = paths_to(&ranks[node->index], ranks[peer->index].rank);
            if (*paths)
                *ARRAY_ADD(*entry->ways) =
                    cli_format("%s to %s: %s", node->name, peer->name, paths);
        }
    }

    if (entry->sound)
        doctor->summary = cli_format(
            "each of %u nodes sent right data to every other%s, %s", count,
            relayed ? cli_format(", %u pair%s by relay", relayed, relayed == 1 ? "" : "s") : "",
            memory_text(doctor));
    else if (!doctor_count(doctor, DOCTOR_FAULT, doctor->check))
        doctor->skipped = "a node was lost";
}
