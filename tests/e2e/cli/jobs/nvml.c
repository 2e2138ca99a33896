/* Stands in for NVML: one GPU, or $GPUS, that reports no clock and is throttled for the reasons in
 * $THROTTLED. */
#include <stdio.h>
#include <stdlib.h>

#define DEFINE(head)                                                                               \
    head;                                                                                          \
    head
#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

DEFINE(int nvmlInit_v2(void)) {
    return 0;
}

DEFINE(int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device)) {
    const char *count = getenv("GPUS");
    *device = NULL;
    return index < (count ? strtoul(count, NULL, 10) : 1) ? 0 : INVALID_ARGUMENT;
}

DEFINE(int nvmlDeviceGetUUID(void *device, char *text, unsigned size)) {
    snprintf(text, size, "GPU-1234");
    return 0;
}

DEFINE(int nvmlDeviceGetTemperature(void *device, int sensor, unsigned *celsius)) {
    *celsius = 71;
    return 0;
}

DEFINE(int nvmlDeviceGetPowerUsage(void *device, unsigned *milliwatts)) {
    *milliwatts = 42500;
    return 0;
}

DEFINE(int nvmlDeviceGetClockInfo(void *device, int which, unsigned *megahertz)) {
    return NOT_SUPPORTED;
}

DEFINE(int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, unsigned long long *reasons)) {
    const char *text = getenv("THROTTLED");
    *reasons = text ? strtoull(text, NULL, 0) : 0;
    return 0;
}
// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)
