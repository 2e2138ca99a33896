/* The GPUs' health, from NVML, which comes with the driver. What a GPU does not report is null. */
#include "cmd/top/top.h"

#include <dlfcn.h>

enum { NVML_SUCCESS = 0, NVML_TEMPERATURE_GPU = 0, NVML_CLOCK_SM = 1, NVML_TEXT_MAX = 96 };

static struct {
    int (*count)(unsigned *count);
    int (*handle)(unsigned index, void **device);
    int (*uuid)(void *device, char *text, unsigned size);
    int (*temperature)(void *device, int sensor, unsigned *celsius);
    int (*power)(void *device, unsigned *milliwatts);
    int (*clock)(void *device, int which, unsigned *megahertz);
    int (*throttles)(void *device, unsigned long long *reasons);
} nvml;

#define BIND(field, name) (nvml.field = (__typeof__(nvml.field))dlsym(library, name))

static bool load(void) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    int (*start)(void) = library ? (int (*)(void))dlsym(library, "nvmlInit_v2") : NULL;
    return start && BIND(count, "nvmlDeviceGetCount_v2") &&
           BIND(handle, "nvmlDeviceGetHandleByIndex_v2") && BIND(uuid, "nvmlDeviceGetUUID") &&
           BIND(temperature, "nvmlDeviceGetTemperature") &&
           BIND(power, "nvmlDeviceGetPowerUsage") && BIND(clock, "nvmlDeviceGetClockInfo") &&
           (BIND(throttles, "nvmlDeviceGetCurrentClocksEventReasons") ||
            BIND(throttles, "nvmlDeviceGetCurrentClocksThrottleReasons")) &&
           start() == NVML_SUCCESS;
}

/* An idle GPU, and clocks that were set on purpose, are left out. */
static json_t *name_throttles(unsigned long long reasons) {
    static const struct {
        unsigned bit;
        const char *name;
    } known[] = {
        {0x04, "power_cap"}, {0x08, "slowdown"}, {0x20 | 0x40, "thermal"}, {0x80, "power_brake"}};
    json_t *names = json_array();
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (reasons & known[i].bit)
            json_array_append_new(names, json_string(known[i].name));
    return names;
}

static json_t *describe(unsigned index, void *device) {
    char uuid[NVML_TEXT_MAX] = "";
    unsigned value;
    unsigned long long reasons;
    nvml.uuid(device, uuid, sizeof uuid);
    json_t *gpu = json_pack("{si so}", "gpu", (int)index, "uuid", cli_json_text(uuid));
    bool known = nvml.temperature(device, NVML_TEMPERATURE_GPU, &value) == NVML_SUCCESS;
    json_object_set_new(gpu, "celsius", known ? json_integer(value) : json_null());
    known = nvml.power(device, &value) == NVML_SUCCESS;
    json_object_set_new(gpu, "watts", known ? json_real(value / 1000.0) : json_null());
    known = nvml.clock(device, NVML_CLOCK_SM, &value) == NVML_SUCCESS;
    json_object_set_new(gpu, "megahertz", known ? json_integer(value) : json_null());
    known = nvml.throttles(device, &reasons) == NVML_SUCCESS;
    json_object_set_new(gpu, "throttled", name_throttles(known ? reasons : 0));
    return gpu;
}

json_t *top_gpus_sample(void) {
    static bool tried;
    static bool loaded;
    json_t *gpus = json_array();
    unsigned count = 0;
    loaded = tried ? loaded : load();
    tried = true;
    if (!loaded || nvml.count(&count) != NVML_SUCCESS)
        return gpus;
    for (unsigned i = 0; i < count; i++) {
        void *device;
        if (nvml.handle(i, &device) == NVML_SUCCESS)
            json_array_append_new(gpus, describe(i, device));
    }
    return gpus;
}
