#include "util/nvml.h"

#include <dlfcn.h>

enum { SUCCESS = 0, DRIVER_NOT_LOADED = 9, SENSOR_GPU = 0, CLOCK_SM = 1 };
enum { GPUS_MAX = 16, UUID_MAX = 96 };

static void *library;

static int start(void) {
    static int status = DRIVER_NOT_LOADED;
    if (library)
        return status;
    library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    int (*init)(void) = library ? (int (*)(void))dlsym(library, "nvmlInit_v2") : NULL;
    if (init)
        status = init();
    return status;
}

static const int64_t *read_figure(const char *name, void *device) {
    unsigned values[2] = {0}; /* nvmlUtilization_t has two, of which the GPU's is first */
    int (*get)(void *, unsigned *) = (int (*)(void *, unsigned *))dlsym(library, name);
    return get && get(device, values) == SUCCESS ? CLI_BOX(int64_t, values[0]) : NULL;
}

static const int64_t *read_sensor(const char *name, void *device, int sensor) {
    unsigned value = 0;
    int (*get)(void *, int, unsigned *) = (int (*)(void *, int, unsigned *))dlsym(library, name);
    return get && get(device, sensor, &value) == SUCCESS ? CLI_BOX(int64_t, value) : NULL;
}

static const int64_t *read_throttle_reasons(void *device) {
    unsigned long long reasons = 0;
    void *found = dlsym(library, "nvmlDeviceGetCurrentClocksEventReasons");
    if (!found) /* its name in older drivers */
        found = dlsym(library, "nvmlDeviceGetCurrentClocksThrottleReasons");
    int (*get)(void *, unsigned long long *) = (int (*)(void *, unsigned long long *))found;
    return get && get(device, &reasons) == SUCCESS ? CLI_BOX(int64_t, (int64_t)reasons) : NULL;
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
    int (*get_uuid)(void *, char *, unsigned) =
        (int (*)(void *, char *, unsigned))dlsym(library, "nvmlDeviceGetUUID");
    if (get_uuid)
        get_uuid(device, gpu->uuid, UUID_MAX);
}

int nvml_read(struct nvml_gpus *gpus) {
    int status = start();
    void *device;
    if (status != SUCCESS)
        return status == DRIVER_NOT_LOADED ? 0 : status;
    int (*find)(unsigned, void **) =
        (int (*)(unsigned, void **))dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
    /* A GPU that has fallen off the bus has no handle, and those after it still do. */
    for (unsigned index = 0; find && index < GPUS_MAX; index++)
        if (find(index, &device) == SUCCESS)
            read_gpu(device, (int)index, ARRAY_ADD(*gpus));
    return 0;
}
