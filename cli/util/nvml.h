/* The GPUs' health, from NVML, which comes with the driver and is opened on first use. For one
 * thread. */
#pragma once

#include <stdint.h>

enum { NVML_GPUS_MAX = 16, NVML_UUID_MAX = 96, NVML_UNKNOWN = -1 };

/* A figure that the GPU does not report is NVML_UNKNOWN. */
struct nvml_gpu {
    uint32_t index;
    char uuid[NVML_UUID_MAX];
    int64_t celsius, milliwatts, megahertz, max_megahertz, pcie_replays, busy_percent;
    int64_t throttle_reasons; /* NVML's nvmlClocksEventReason bits */
};

/* Returns how many GPUs there are. `error`, which may be NULL, gets the status with which NVML
 * failed to start, or 0. Having no driver is no error. */
uint32_t nvml_read(struct nvml_gpu gpus[NVML_GPUS_MAX], int *error);
