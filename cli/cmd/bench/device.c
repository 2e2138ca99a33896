#include "cmd/bench/bench.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "cmd/bench/cuda_driver.h"

static struct {
#define DRIVER_FIELD(name, ...) unsigned (*(name))(__VA_ARGS__);
    DRIVER_FUNCTIONS(DRIVER_FIELD)
} driver;

static void check(const char *function, unsigned error) {
    const char *text = NULL;
    if (!error)
        return;
    (void)driver.cuGetErrorString(error, &text);
    bench_fail(CLI_FAULT, "%s failed: %s (CUDA error %u)", function, text ? text : "unknown error",
               error);
}

#define DRIVER_CALL(function, ...) check(#function, driver.function(__VA_ARGS__))

/* Returns false on a machine with no driver or no GPU. */
static bool start_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    const char *missing = NULL;
    if (!library)
        return false;
#define DRIVER_BIND(name, ...)                                                                     \
    if (!(driver.name = (__typeof__(driver.name))dlsym(library, #name)))                           \
        missing = #name;
    DRIVER_FUNCTIONS(DRIVER_BIND)
    unsigned started = driver.cuInit ? driver.cuInit(0) : DRIVER_NO_DEVICE;
    if (started == DRIVER_NO_DEVICE || started == DRIVER_STUB_LIBRARY)
        return false;
    if (missing)
        bench_fail(CLI_FAULT, "the CUDA driver lacks %s; update it, or set BRAID_DEVICE=cpu",
                   missing);
    check("cuInit", started);
    return true;
}

/* A driver that is too old to know the attribute gives false. */
static bool has(int gpu, unsigned attribute) {
    int value;
    return driver.cuDeviceGetAttribute(&value, attribute, gpu) == 0 && value;
}

void device_open(uint32_t local_rank, struct device *device) {
    int count = 0;
    *device = (struct device){.uses_host_memory = true, .identity.name = "host memory"};
    if (!setting_is(SETTING_DEVICE, "cpu") && start_driver())
        DRIVER_CALL(cuDeviceGetCount, &count);
    if (!count && setting_is(SETTING_DEVICE, "gpu"))
        bench_fail(CLI_FAULT, "BRAID_DEVICE=gpu, and CUDA finds no GPU");
    if (!count)
        return;

    int gpu;
    struct CUctx_st *context;
    struct device_identity *identity = &device->identity;
    DRIVER_CALL(cuDeviceGet, &gpu, (int)local_rank % count);
    DRIVER_CALL(cuDevicePrimaryCtxRetain, &context, gpu);
    DRIVER_CALL(cuCtxSetCurrent, context);
    DRIVER_CALL(cuStreamCreate, &device->stream, DRIVER_STREAM_NON_BLOCKING);
    DRIVER_CALL(cuDeviceGetName, identity->name, sizeof identity->name - 1, gpu);
    DRIVER_CALL(cuDeviceGetUuid_v2, (struct CUuuid_st *)identity->uuid, gpu);
    DRIVER_CALL(cuDeviceGetAttribute, &device->multiprocessors,
                DRIVER_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu);
    identity->has_mps = has(gpu, DRIVER_ATTRIBUTE_MPS_ENABLED);
    device->uses_host_memory = has(gpu, DRIVER_ATTRIBUTE_INTEGRATED);
    device->has_watchdog = has(gpu, DRIVER_ATTRIBUTE_KERNEL_EXEC_TIMEOUT);
    device->gpu_count = (uint32_t)count;
    device->is_gpu = true;
}

void device_make_stage(struct device *device, size_t size) {
    if (device->is_gpu)
        device->stage = cli_new(size, 1);
}

uint8_t *device_allocate(const struct device *device, size_t size) {
    enum { ALIGNMENT = 4096 };
    driver_pointer address = 0;
    uint8_t *bytes = NULL;
    if (!device->is_gpu)
        bytes = aligned_alloc(ALIGNMENT, ROUND_UP(size, ALIGNMENT));
    else if (driver.cuMemAlloc_v2(&address, size) == 0)
        memcpy(&bytes, &address, sizeof bytes);
    if (!bytes)
        bench_fail(CLI_FAULT, "cannot allocate %s of %s memory; ask for smaller sizes",
                   cli_size_text(size), device->is_gpu ? "GPU" : "host");
    /* No timed call should meet a page for the first time. */
    device_set(device, bytes, 0, size);
    return bytes;
}

void device_free(const struct device *device, uint8_t *bytes) {
    if (device->is_gpu)
        DRIVER_CALL(cuMemFree_v2, (uintptr_t)bytes);
    else
        free(bytes);
}

uint8_t *device_edit(const struct device *device, uint8_t *bytes) {
    return device->is_gpu ? device->stage : bytes;
}

void device_commit(const struct device *device, uint8_t *bytes, size_t size) {
    if (!device->is_gpu || !size)
        return;
    DRIVER_CALL(cuMemcpyHtoDAsync_v2, (uintptr_t)bytes, device->stage, size, device->stream);
    DRIVER_CALL(cuStreamSynchronize, device->stream);
}

const uint8_t *device_read(const struct device *device, const uint8_t *bytes, size_t size) {
    if (!device->is_gpu)
        return bytes;
    DRIVER_CALL(cuMemcpyDtoHAsync_v2, device->stage, (uintptr_t)bytes, size, device->stream);
    DRIVER_CALL(cuStreamSynchronize, device->stream);
    return device->stage;
}

void device_set(const struct device *device, uint8_t *bytes, uint8_t value, size_t size) {
    if (!device->is_gpu) {
        memset(bytes, value, size);
        return;
    }
    DRIVER_CALL(cuMemsetD8Async, (uintptr_t)bytes, value, size, device->stream);
    DRIVER_CALL(cuStreamSynchronize, device->stream);
}

bool device_is_idle(const struct device *device) {
    unsigned state = device->is_gpu ? driver.cuStreamQuery(device->stream) : 0;
    if (state != DRIVER_NOT_READY)
        check("the stream", state);
    return state != DRIVER_NOT_READY;
}

struct CUfunc_st *device_load(const void *fatbin, const char *name) {
    struct CUmod_st *module;
    struct CUfunc_st *kernel;
    DRIVER_CALL(cuModuleLoadData, &module, fatbin);
    DRIVER_CALL(cuModuleGetFunction, &kernel, module, name);
    return kernel;
}

void device_launch(const struct device *device, struct CUfunc_st *kernel, uint32_t blocks,
                   uint32_t threads, void **arguments) {
    DRIVER_CALL(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, device->stream, arguments,
                NULL);
}

/* The driver compiles it, so the command needs no CUDA to build. */
static const char spin_ptx[] = ".version 6.0\n"
                               ".target sm_70\n"
                               ".address_size 64\n"
                               ".visible .entry spin(.param .u64 nanoseconds) {\n"
                               "    .reg .u64 now, end;\n"
                               "    .reg .pred early;\n"
                               "    ld.param.u64 end, [nanoseconds];\n"
                               "    mov.u64 now, %globaltimer;\n"
                               "    add.u64 end, end, now;\n"
                               "again:\n"
                               "    mov.u64 now, %globaltimer;\n"
                               "    setp.lt.u64 early, now, end;\n"
                               "    @early bra again;\n"
                               "    ret;\n"
                               "}\n";

void device_spin(struct device *device, uint32_t microseconds) {
    int64_t nanoseconds = microseconds * MICROSECOND;
    if (!device->is_gpu) {
        for (int64_t end = base_now() + nanoseconds; base_now() < end;)
            continue;
        return;
    }
    if (!device->spin)
        device->spin = device_load(spin_ptx, "spin");
    device_launch(device, device->spin, 1, 1, (void *[]){&nanoseconds});
}

void device_copy(const struct device *device, uint8_t *to, const uint8_t *from, size_t size) {
    DRIVER_CALL(cuMemcpyDtoDAsync_v2, (uintptr_t)to, (uintptr_t)from, size, device->stream);
}

/* In the strictest mode, which is the one that frameworks use. */
void device_begin_capture(const struct device *device) {
    DRIVER_CALL(cuStreamBeginCapture_v2, device->stream, DRIVER_CAPTURE_GLOBAL);
}

struct device_graph device_end_capture(const struct device *device) {
    struct device_graph made;
    DRIVER_CALL(cuStreamEndCapture, device->stream, &made.graph);
    DRIVER_CALL(cuGraphInstantiateWithFlags, &made.instance, made.graph, 0);
    return made;
}

void device_replay(const struct device *device, struct device_graph graph) {
    DRIVER_CALL(cuGraphLaunch, graph.instance, device->stream);
}

void device_forget(struct device_graph graph) {
    if (!graph.instance)
        return;
    DRIVER_CALL(cuGraphExecDestroy, graph.instance);
    DRIVER_CALL(cuGraphDestroy, graph.graph);
}
