#include "util/nvml.h"

#include <dlfcn.h>

enum { SUCCESS = 0, DRIVER_NOT_LOADED = 9, SENSOR_GPU = 0, CLOCK_SM = 1 };
enum { GPUS_MAX = 16, UUID_MAX = 96 };

static void *library;

/* Calls a function that the driver may lack, with the `types` of its parameters. */
#define CALL(name, types, ...)                                                                     \
    (dlsym(library, name) ? ((int(*) types)dlsym(library, name))(__VA_ARGS__) : DRIVER_NOT_LOADED)

static int start(void) {
    static int status = DRIVER_NOT_LOADED;
    if (!library && (library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL)))
        status = CALL("nvmlInit_v2", (void), );
    return status;
}

static const int64_t *read_figure(const char *name, void *device) {
    unsigned values[2] = {0}; /* nvmlUtilization_t has two, of which the GPU's is first */
    return CALL(name, (void *, unsigned *), device, values) == SUCCESS ? CLI_BOX(int64_t, values[0])
                                                                       : NULL;
}

static const int64_t *read_sensor(const char *name, void *device, int sensor) {
    unsigned value = 0;
    int status = CALL(name, (void *, int, unsigned *), device, sensor, &value);
    return status == SUCCESS ? CLI_BOX(int64_t, value) : NULL;
}

static const int64_t *read_throttle_reasons(void *device) {
    unsigned long long reasons = 0;
    const char *name = "nvmlDeviceGetCurrentClocksEventReasons";
    if (!dlsym(library, name)) /* its name in older drivers */
        name = "nvmlDeviceGetCurrentClocksThrottleReasons";
    int status = CALL(name, (void *, unsigned long long *), device, &reasons);
    return status == SUCCESS ? CLI_BOX(int64_t, (int64_t)reasons) : NULL;
}

static void read_gpu(void *device, int index, struct nvml_gpu *gpu) {
    *gpu =
        (struct nvml_gpu){.celsius = read_sensor("nvmlDeviceGetTemperature", device, SENSOR_GPU),
                          .milliwatts = read_figure("nvmlDeviceGetPowerUsage", device),
                          .clock = read_sensor("nvmlDeviceGetClockInfo", device, CLOCK_SM),
                          .max_clock = read_sensor("nvmlDeviceGetMaxClockInfo", device, CLOCK_SM),
                          .replays = read_figure("nvmlDeviceGetPcieReplayCounter", device),
                          .busy = read_figure("nvmlDeviceGetUtilizationRates", device),
                          .throttling = read_throttle_reasons(device),
                          .uuid = cli_new(UUID_MAX, 1),
                          .index = index};
    (void)CALL("nvmlDeviceGetUUID", (void *, char *, unsigned), device, gpu->uuid, UUID_MAX);
}

int nvml_read(struct nvml_gpus *gpus) {
    int status = start();
    void *device;
    if (status != SUCCESS)
        return status == DRIVER_NOT_LOADED ? 0 : status;
    /* A GPU that has fallen off the bus has no handle, and those after it still do. */
    for (unsigned index = 0; index < GPUS_MAX; index++)
        if (CALL("nvmlDeviceGetHandleByIndex_v2", (unsigned, void **), index, &device) == SUCCESS)
            read_gpu(device, (int)index, ARRAY_ADD(*gpus));
    return 0;
}
