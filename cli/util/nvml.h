/* The GPUs' health, from NVML, which comes with the driver and is opened on first use. For one
 * thread. */
#pragma once

#include "util/schema.h"

/* A figure that the GPU does not report is NULL. The fields are those of the doctor's report. */
SCHEMA(nvml_gpu,
    NUMBER_OR_NULL(clock, OPTIONAL), NUMBER_OR_NULL(max_clock, OPTIONAL), /* MHz */
    NUMBER_OR_NULL(celsius, OPTIONAL), NUMBER_OR_NULL(replays, OPTIONAL),
    NUMBER_OR_NULL(busy, OPTIONAL),       /* per cent */
    NUMBER_OR_NULL(throttling, OPTIONAL), /* the bits below, and others */
    FIELD(const int64_t *, milliwatts, NULL), FIELD(char *, uuid, NULL), FIELD(int, index, NULL));
SCHEMA_LIST(nvml_gpus, nvml_gpu);

/* Reasons for a low clock. */
enum { NVML_POWER_CAP = 0x04, NVML_SLOWDOWN = 0x08, NVML_THERMAL = 0x60, NVML_POWER_BRAKE = 0x80 };

/* Adds the GPUs. Returns the status with which NVML failed to start, or 0. Having no driver is no
 * error. */
int nvml_read(struct nvml_gpus *gpus);
