/* The GPUs' health, from NVML, which comes with the driver. What a GPU does not report is null. */
#include "cmd/top/top.h"

#include "util/nvml.h"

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

static json_t *integer_or_null(int64_t figure) {
    return figure == NVML_UNKNOWN ? json_null() : json_integer(figure);
}

json_t *top_gpus_sample(void) {
    struct nvml_gpu gpus[NVML_GPUS_MAX];
    uint32_t count = nvml_read(gpus, NULL);
    json_t *list = json_array();
    for (const struct nvml_gpu *gpu = gpus; gpu < gpus + count; gpu++) {
        json_t *watts = gpu->milliwatts == NVML_UNKNOWN ? json_null()
                                                        : json_real((double)gpu->milliwatts / 1000);
        json_array_append_new(
            list, json_pack("{si so so so so so}", "gpu", (int)gpu->index, "uuid",
                            cli_json_text(gpu->uuid), "celsius", integer_or_null(gpu->celsius),
                            "watts", watts, "megahertz", integer_or_null(gpu->megahertz),
                            "throttled", name_throttles((uint64_t)MAX(gpu->throttle_reasons, 0))));
    }
    return list;
}
