/* The GPUs' speed, each against the best of its model. gpu_rank.c is what the nodes run. */
#include "cmd/doctor/doctor.h"

#include <string.h>

/* A GPU under this share of the best of its model is far slower. */
#define SLOW_SHARE 0.75

enum speed { PRODUCT, COPY, SPEEDS };

static double speed_of(const struct result_gpu *gpu, enum speed speed) {
    if (speed == COPY)
        return gpu->copy_gb_per_second;
    return gpu->product_tflops ? *gpu->product_tflops : 0;
}

static void take_timing(struct doctor *doctor, const struct map_node *node,
                        const struct doctor_rank *rank) {
    struct result_gpu *best = &doctor->gpus[node->index];
    struct result_gpu gpu;
    if (doctor_complaint(rank)) {
        doctor->bad_gpu[node->index] = true;
        FIND(doctor, "gpu-fails", .node = node, .breaks = true, .seen = doctor_complaint(rank),
             .mend = ON(node, "stop what else uses the GPU; if it stays: " DOCTOR_POWER_CYCLE),
             .confirm = ON(node, "nvidia-smi; sudo dmesg | grep Xid"));
    }
    if (!doctor_line(doctor, rank, 0, &result_gpu_schema, &gpu) || !gpu.model)
        return;
    if (speed_of(best, PRODUCT) > speed_of(&gpu, PRODUCT))
        gpu.product_tflops = best->product_tflops;
    gpu.copy_gb_per_second = MAX(gpu.copy_gb_per_second, best->copy_gb_per_second);
    gpu.node = node->name;
    *best = gpu;
}

/* On one node, or on all for NULL. */
static void time_gpus(struct doctor *doctor, const struct map_node *only) {
    struct doctor_rank ranks[REMOTE_NODES_MAX] = {0};
    struct map *map = &doctor->map;
    EACH_NODE (node, map)
        if (!only || node == only)
            ranks[node->index] = (struct doctor_rank){
                .arguments = "doctor-rank gpu 1000 all_reduce " DOCTOR_JOB_FLAGS,
                .first = node,
                .ranks = 1};
    const char *doing =
        only ? cli_format("Timing the GPU of %s again", only->name) : "Timing the GPUs";
    doctor_announce(doing);
    doctor_run(doctor, ranks, doing, 0);
    EACH_NODE (node, map)
        take_timing(doctor, node, &ranks[node->index]);
}

/* What shows that the node's GPU is far slower than the best of its model; or NULL. */
static const char *slowness(struct doctor *doctor, const struct map_node *node) {
    static const char *const names[] = {"the matrix product", "the copy"};
    static const char *const units[] = {"TFLOP/s", "GB/s"};
    const struct result_gpu *gpu = &doctor->gpus[node->index];
    const char *seen = NULL;
    for (enum speed speed = 0; gpu->model && speed < SPEEDS; speed++) {
        const struct map_node *best = node;
        EACH_NODE (other, &doctor->map) {
            const struct result_gpu *rival = &doctor->gpus[other->index];
            if (rival->model && strcmp(rival->model, gpu->model) == 0 &&
                speed_of(rival, speed) > speed_of(&doctor->gpus[best->index], speed))
                best = other;
        }
        double most = speed_of(&doctor->gpus[best->index], speed);
        if (speed_of(gpu, speed) < SLOW_SHARE * most)
            seen = cli_join(seen, "; ",
                            cli_format("%s runs at %.3g %s, and on %s at %.3g", names[speed],
                                       speed_of(gpu, speed), units[speed], best->name, most));
    }
    return seen;
}

/* Other work can slow any one timing. A second may also raise the best, and so make new suspects.
 */
static void retry_suspects(struct doctor *doctor) {
    bool retried[REMOTE_NODES_MAX] = {0};
    for (bool again = true; again;) {
        again = false;
        EACH_NODE (node, &doctor->map) {
            if (retried[node->index] || !slowness(doctor, node))
                continue;
            retried[node->index] = true;
            again = true;
            time_gpus(doctor, node);
        }
    }
}

void doctor_gpu_speed(struct doctor *doctor) {
    struct result_deep *deep = doctor->results.deep;
    size_t watchdogs = 0;
    time_gpus(doctor, NULL);
    retry_suspects(doctor);
    EACH_NODE (node, &doctor->map) {
        const struct result_gpu *gpu = &doctor->gpus[node->index];
        if (!gpu->model)
            continue;
        *ARRAY_ADD(deep->gpus) = *gpu;
        watchdogs += gpu->watchdog;
        if (slowness(doctor, node))
            FIND(doctor, "gpu-slow", .node = node,
                 .seen = cli_format("%s. Every other node waits for it", slowness(doctor, node)),
                 .mend = ON(node, "stop what else uses the GPU; if it stays: " DOCTOR_POWER_CYCLE),
                 .confirm = ON(node, "nvidia-smi -q -d CLOCK,PERFORMANCE,PIDS"));
        if (gpu->watchdog)
            FIND(doctor, "gpu-watchdog", DOCTOR_ADVICE, "", node,
                 .seen = "the GPU has a kernel execution timeout, as when it drives a display. The "
                         "driver may then end a kernel that waits some seconds for a late rank",
                 .mend = "on each, to stop the desktop: sudo systemctl isolate multi-user.target",
                 .confirm = "on each: nvidia-smi --query-gpu=display_active --format=csv");
    }
    if (deep->gpus.count)
        doctor->summary = cli_format("%u timed; %s a watchdog", deep->gpus.count,
                                     watchdogs ? cli_format("%zu with", watchdogs) : "none has");
    else if (!doctor_count(doctor, DOCTOR_FAULT, doctor->check))
        doctor->skipped = "no GPU is in use, so the soak is in host memory";
}
