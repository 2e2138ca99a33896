/* A stand-in for NVML with one GPU, whose figures come from the environment. */
#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

static unsigned figure(const char *name, unsigned usual) {
    const char *given = getenv(name);
    return given ? (unsigned)strtoul(given, NULL, 0) : usual;
}

int nvmlInit_v2(void) {
    return (int)figure("GPU_ERROR", 0);
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) {
    *gpu = NULL;
    return index ? 2 : 0;
}

int nvmlDeviceGetClockInfo(void *gpu, int which, unsigned *clock) {
    *clock = figure("GPU_CLOCK", 2400);
    return gpu || which != 1;
}

int nvmlDeviceGetMaxClockInfo(void *gpu, int which, unsigned *clock) {
    *clock = 3000;
    return gpu || which != 1;
}

int nvmlDeviceGetPcieReplayCounter(void *gpu, unsigned *count) {
    *count = figure("GPU_REPLAYS", 0);
    return gpu != NULL;
}

int nvmlDeviceGetUtilizationRates(void *gpu, unsigned rates[2]) {
    rates[0] = rates[1] = figure("GPU_BUSY", 0);
    return gpu != NULL;
}

int nvmlDeviceGetCurrentClocksEventReasons(void *gpu, unsigned long long *reasons) {
    *reasons = figure("GPU_REASONS", 0);
    return gpu != NULL;
}
