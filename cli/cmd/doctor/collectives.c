/* The last checks: real collectives on all nodes, by `braid bench`. One is only checked; with
 * --deep more are timed, on Braid and then on NCCL. */
#include "cmd/doctor/doctor.h"

#include <string.h>

#include "launch/launch.h"

enum { LARGE_LEAST = 1 << 20, LARGE_MOST = 64 << 20 };
/* For one large call on the slowest half, so that a slow cluster does not make the timing long. */
#define LARGE_SECONDS 0.02

/* Returns whether no rank failed. Wrong data explains the other ranks' endings. */
static bool judge(struct doctor *doctor, const struct doctor_rank *ranks) {
    bool any_wrong = false;
    bool well = true;
    EACH_NODE (node, &doctor->map)
        any_wrong |= doctor_saw_wrong(&ranks[node->index]);
    EACH_NODE (node, &doctor->map) {
        const char *complaint = doctor_complaint(&ranks[node->index]);
        well &= !complaint;
        if (doctor_saw_wrong(&ranks[node->index]))
            FIND(doctor, "wrong-data", .key = "", .node = node, .breaks = true, .seen = complaint,
                 .mend = "trust no job's results on these nodes, and " DOCTOR_TELL_US
                         ". A long soak names the path",
                 .confirm = "braid doctor --deep --soak 600");
        else if (complaint && !any_wrong)
            FIND(doctor, "collective", .key = "", .node = node, .breaks = true, .seen = complaint,
                 .mend = "run it again with NCCL_DEBUG=INFO, and " DOCTOR_TELL_US,
                 .confirm = "braid bench all_reduce --hosts ...");
    }
    return well;
}

/* Runs it on all nodes. Returns rank 0 if all went well, and otherwise NULL. */
static const struct doctor_rank *run_on_braid(struct doctor *doctor, const char *arguments,
                                              const char *doing) {
    struct doctor_rank *ranks = cli_new(REMOTE_NODES_MAX, sizeof *ranks);
    const struct map_node *first = map_next_node(&doctor->map, NULL);
    uint32_t lost = remote_count_faults(&doctor->map.remote);
    doctor_enlist_all(doctor, ranks, NULL, cli_format("bench " DOCTOR_JOB_FLAGS " %s", arguments));
    doctor_run(doctor, ranks, doing, 0);
    bool well = judge(doctor, ranks);
    if (well && lost != remote_count_faults(&doctor->map.remote))
        doctor->skipped = "a node was lost";
    return well && !doctor->skipped ? &ranks[first->index] : NULL;
}

static bool is_in_vain(struct doctor *doctor) {
    if (doctor->broken)
        doctor->skipped = "it would only meet the faults above";
    return doctor->broken;
}

void doctor_collective(struct doctor *doctor) {
    if (is_in_vain(doctor))
        return;
    const struct doctor_rank *first = run_on_braid(
        doctor, "all_reduce -b 4K -e 1M -f 16 --iters 2 -w 1", "Running an all-reduce");
    struct bench_line heading;
    if (!first)
        return;
    doctor_line(doctor, first, 0, &bench_line_schema, &heading);
    bool on_gpu = heading.device && strcmp(heading.device, "gpu") == 0;
    doctor->summary =
        cli_format("all-reduces of 4 KiB to 1 MiB on %u rank%s, in %s memory, were right",
                   first->ranks, first->ranks == 1 ? "" : "s", on_gpu ? "GPU" : "host");
}

static bool all_have_gpus(struct doctor *doctor) {
    EACH_NODE (node, &doctor->map)
        if (!doctor->gpus[node->index].model)
            return false;
    return true;
}

static uint64_t large_size(const struct doctor *doctor) {
    uint64_t bytes = LARGE_MOST;
    ARRAY_EACH (measurement, doctor->results.measurements) {
        double rate = measurement->gbps * 1e9 / 8;
        while (bytes > LARGE_LEAST && (double)bytes > rate * LARGE_SECONDS)
            bytes /= 2;
    }
    return bytes;
}

/* Small sizes as in a model's decoding, and a large one as in its prefill. */
static const char *timed_steps(struct doctor *doctor) {
    uintmax_t large = large_size(doctor);
    const char *small = cli_format("all_reduce -d bfloat16 --out-of-place --sizes 8K,64K,512K "
                                   "--iters 50 --rounds 3 --batch-bytes %ju",
                                   large);
    return cli_format("%s%s --then all_reduce,all_gather,reduce_scatter -d bfloat16 --out-of-place "
                      "--sizes %ju --iters 4 -w 1",
                      small, all_have_gpus(doctor) ? cli_format(" --then %s -G 2", small) : "",
                      large);
}

enum library { BRAID, NCCL };

static struct result_timing **timing_of(struct result_collective *row, enum library library) {
    return library == NCCL ? &row->nccl : &row->braid;
}

/* Each step of the benchmark prints a heading, and then a line for each row. */
static void take_rows(struct doctor *doctor, const struct doctor_rank *first,
                      enum library library) {
    struct result_deep *deep = doctor->results.deep;
    struct bench_line line;
    uint32_t count = 0;
    bool in_graph = false;
    for (uint32_t i = 0; doctor_line(doctor, first, i, &bench_line_schema, &line); i++) {
        if (!line.out_of_place) {
            in_graph = line.graph_replays;
            continue;
        }
        if (count == deep->collectives.count)
            *ARRAY_ADD(deep->collectives) = (struct result_collective){
                .operation = line.operation, .bytes = line.size, .graph = in_graph};
        if (!line.out_of_place->wrong)
            *timing_of(&deep->collectives.items[count], library) = line.out_of_place;
        count++;
    }
}

static const char *summarize(const struct doctor *doctor, enum library library) {
    struct result_collective *small = NULL;
    struct result_collective *large = NULL;
    ARRAY_EACH (row, doctor->results.deep->collectives) {
        if (!*timing_of(row, library) || strcmp(row->operation, "all_reduce") != 0)
            continue;
        small = small ? small : row;
        large = row;
    }
    if (!large)
        return "no all-reduce was timed";
    return cli_format("an all-reduce of %s takes %.1f us, and one of %s moves %.3g GB/s",
                      cli_size_text((uint64_t)small->bytes), (*timing_of(small, library))->time_us,
                      cli_size_text((uint64_t)large->bytes), (*timing_of(large, library))->busbw);
}

void doctor_timings(struct doctor *doctor) {
    if (doctor->map.remote.count - remote_count_faults(&doctor->map.remote) < 2)
        doctor->skipped = "there is one node";
    if (doctor->skipped || is_in_vain(doctor))
        return;
    doctor_announce("Timing collectives");
    const struct doctor_rank *first =
        run_on_braid(doctor, timed_steps(doctor), "Timing collectives");
    if (!first)
        return;
    take_rows(doctor, first, BRAID);
    doctor->summary = summarize(doctor, BRAID);
}

/* NCCL */

static struct launch_shape shape_of(struct map *map, struct map_node **order, uint32_t count) {
    struct launch_shape shape = {.complete = true, .ring = true};
    for (uint32_t i = 0; i < count; i++) {
        struct map_way ways[REMOTE_NODES_MAX];
        map_find_ways(map, order[i], ways);
        shape.ring &= ways[order[(i + 1) % count]->index].distance == 1;
        for (uint32_t other = 0; other < i; other++)
            shape.complete &= ways[order[other]->index].distance == 1;
    }
    EACH_HALF (half, map)
        shape.switchless |= half->segment && half->segment->node_count < count;
    shape.switchless &= shape.complete || shape.ring;
    shape.ring &= !shape.complete;
    return shape;
}

/* The settings that `braid run --nccl` would give it. */
static const char *nccl_settings(struct map_node *node, struct launch_shape shape) {
    struct texts settings = {0};

    const char *devices = NULL;
    TEXTS_ADD(&settings, "NCCL_DEBUG=WARN");
    HALVES_OF (half, node)
        if (doctor_is_sound(half) && half->device->rdma)
            devices = cli_join(devices, ",", half->device->rdma);
    if (devices)
        TEXTS_ADD(&settings, cli_format("NCCL_IB_HCA==%s", devices));
    ARRAY_EACH (device, node->inventory.devices)
        if (inventory_has_address(device, node->inventory.management))
            TEXTS_ADD(&settings, cli_format("NCCL_SOCKET_IFNAME==%s", device->name));
    launch_settings_for_nccl(&settings, shape);
    return texts_quote(settings);
}

/* Gives each node's library. Returns why NCCL cannot be timed, or NULL. */
static const char *find_nccl(struct doctor *doctor, const char **paths) {
    const struct nccl_location *found = NULL;
    const char *lacking = NULL;
    if (doctor->nccl && strcmp(doctor->nccl, "none") == 0)
        return "--nccl none was given";
    if (!doctor->results.deep->collectives.count)
        return "Braid was not timed";
    if (!doctor->nccl && !all_have_gpus(doctor))
        return "it needs a GPU on every node";
    if (!doctor->nccl)
        found = map_ask(&doctor->map, "Looking for NCCL", false, BARE_REQUEST("find-nccl"),
                        &nccl_location_schema);
    EACH_NODE (node, &doctor->map) {
        paths[node->index] = found ? found[node->index].path : doctor->nccl;
        if (!paths[node->index])
            lacking = cli_join(lacking, ", ", node->name);
    }
    return lacking ? cli_format("it was not found on %s; --nccl LIB names it", lacking) : NULL;
}

void doctor_nccl(struct doctor *doctor) {
    struct doctor_rank ranks[REMOTE_NODES_MAX] = {0};
    struct map_node *order[REMOTE_NODES_MAX + 1] = {0};
    const char *paths[REMOTE_NODES_MAX];
    doctor->skipped = find_nccl(doctor, paths);
    uint32_t count = map_order(&doctor->map, order);
    if (doctor->skipped || !count)
        return;
    struct launch_shape shape = shape_of(&doctor->map, order, count);
    doctor_enlist_all(doctor, ranks, order, NULL);
    EACH_NODE (node, &doctor->map) {
        ranks[node->index].arguments =
            cli_format("bench " DOCTOR_JOB_FLAGS " --lib %s %s", cli_quote(paths[node->index]),
                       timed_steps(doctor));
        ranks[node->index].settings = nccl_settings(node, shape);
    }
    doctor_announce("Timing NCCL");
    doctor_run(doctor, ranks, "Timing NCCL", 0);

    const struct doctor_rank *first = &ranks[order[0]->index];
    struct bench_line heading;
    doctor_line(doctor, first, 0, &bench_line_schema, &heading);
    const char *name = heading.library.name;
    take_rows(doctor, first, NCCL);
    doctor->results.deep->nccl = CLI_BOX(const char *, name);
    EACH_NODE (node, &doctor->map) {
        if (!doctor_complaint(&ranks[node->index]))
            continue;
        FIND(doctor, "nccl-fails", DOCTOR_NOTE, "", node,
             .seen = doctor_complaint(&ranks[node->index]),
             .mend = shape.complete
                         ? "nothing: Braid does not need NCCL"
                         : "nothing: NCCL cannot join nodes that share no cable, and Braid can",
             .confirm = "braid run --nccl -e NCCL_DEBUG=INFO -- braid bench all_reduce -T 30");
        doctor->skipped = "it failed or hung, which is no fault of the cluster";
    }
    if (count != doctor->map.remote.count - remote_count_faults(&doctor->map.remote))
        doctor->skipped = "a node was lost";
    if (!doctor->skipped)
        doctor->summary = cli_format("%s: %s", name ? name : "NCCL", summarize(doctor, NCCL));
}
