/* The GPUs' health, from NVML and the kernel's log. */
#include "cmd/doctor/doctor.h"

enum { REPLAYS_MAX = 100, BUSY_PERCENT = 50 };

/* Such as " at 600 of 2400 MHz"; " back" if the GPU does not report its clocks. */
static const char *clock_text(const struct nvml_gpu *gpu) {
    if (!gpu->clock || !gpu->max_clock)
        return " back";
    return cli_format(" at %jd of %jd MHz", *gpu->clock, *gpu->max_clock);
}

static bool is_busy_and_slow(const struct nvml_gpu *gpu) {
    if (!gpu->busy || !gpu->clock || !gpu->max_clock)
        return false;
    return *gpu->busy >= BUSY_PERCENT && *gpu->clock > 0 && *gpu->clock < *gpu->max_clock / 3;
}

static void check_gpu(struct doctor *doctor, const struct map_node *node,
                      const struct nvml_gpu *gpu) {
    int64_t reasons = gpu->throttling ? *gpu->throttling : 0;
    const char *heat = gpu->celsius ? cli_format(", at %jd C", *gpu->celsius) : "";
    const char *look = ON(node, "nvidia-smi -q -d CLOCK,PERFORMANCE,TEMPERATURE");
    /* The power cap is left out, since a GB10 meets it in normal use. */
    if (reasons & (NVML_SLOWDOWN | NVML_THERMAL | NVML_POWER_BRAKE))
        FIND(doctor, "gpu-throttled", .node = node,
             .seen = cli_format("the GPU is held%s by its %s%s, and every other node waits for it",
                                clock_text(gpu),
                                reasons & NVML_THERMAL ? "heat" : "power supply or heat", heat),
             .mend = reasons & NVML_THERMAL
                         ? "clear the node's vents, and do not stack it on another"
                         : ON(node, DOCTOR_POWER_CYCLE),
             .confirm = look);
    else if (is_busy_and_slow(gpu))
        FIND(doctor, "gpu-low-power", .node = node,
             .seen = cli_format("the GPU is busy, yet runs%s, and every other node waits for it",
                                clock_text(gpu)),
             .mend = ON(node, DOCTOR_POWER_CYCLE), .confirm = look);
    if (gpu->replays && *gpu->replays > REPLAYS_MAX)
        FIND(doctor, "gpu-replays", .node = node,
             .seen = cli_format("the GPU's PCIe link has replayed %jd packets", *gpu->replays),
             .mend = ON(node, DOCTOR_POWER_CYCLE),
             .confirm = ON(node, "nvidia-smi -q | grep -i replay"));
}

static void check_xids(struct doctor *doctor, const struct map_node *node) {
    ARRAY_EACH (xid, *node->setup.xids) {
        intmax_t number = *xid;
        /* These follow from a program's own bug, or from its being killed. */
        bool program = number == 13 || number == 31 || number == 43 || number == 45;
        FIND(doctor, "gpu-xid", program ? DOCTOR_ADVICE : DOCTOR_FAULT, node->name, node,
             .seen = cli_format("the driver has logged Xid %jd since boot", number),
             .mend = program ? "nothing, unless jobs fail: a program's own bug is the usual cause"
                             : ON(node, "sudo reboot"),
             .confirm = ON(node, "sudo dmesg | grep Xid"));
    }
}

void doctor_gpus(struct doctor *doctor) {
    size_t count = 0;
    bool logs = true;
    EACH_NODE (node, &doctor->map) {
        const struct health *health = &doctor->health[node->index];
        count += health->gpus.count;
        logs &= node->setup.xids != NULL;
        if (health->nvml_error)
            FIND(doctor, "gpu-driver", .node = node, .breaks = true,
                 .seen = cli_format(
                     "NVML fails to start, with error %jd, as after an update with no reboot",
                     health->nvml_error),
                 .mend = ON(node, "sudo reboot"), .confirm = ON(node, "nvidia-smi"));
        ARRAY_EACH (gpu, health->gpus)
            check_gpu(doctor, node, gpu);
        if (node->setup.xids)
            check_xids(doctor, node);
    }
    doctor->skipped = count ? NULL : "there is no GPU";
    doctor->summary =
        cli_format("%zu found%s", count, logs ? "" : "; only root can read Xid errors");
}
