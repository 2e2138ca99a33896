/* The driver is declared here and opened at run time, so the tests build without CUDA. */
#include "support/device.h"

#include <dlfcn.h>

#include "base/base.h"
#include "support/job.h"

static void *find(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    void *function = driver ? dlsym(driver, name) : NULL;
    if (!function)
        JOB_FAIL("%s", dlerror());
    return function;
}

static void check(const char *name, int code) {
    if (code)
        JOB_FAIL("%s gave CUDA error %d", name, code);
}

#define DRIVER(name, parameters, ...) ((int(*) parameters)find(name))(__VA_ARGS__)
#define CUDA(name, parameters, ...) check(name, DRIVER(name, parameters, __VA_ARGS__))

bool device_is_gpu(void) {
    return setting_is(SETTING_DEVICE, "gpu");
}

void device_start(void) {
    void *context;
    if (!device_is_gpu())
        return;
    CUDA("cuInit", (unsigned), 0);
    CUDA("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
    CUDA("cuCtxSetCurrent", (void *), context);
}

cudaStream_t device_stream(void) {
    enum { NON_BLOCKING = 1 };
    cudaStream_t stream = NULL;
    if (device_is_gpu())
        CUDA("cuStreamCreate", (cudaStream_t *, unsigned), &stream, NON_BLOCKING);
    return stream;
}

void *device_allocate(size_t size) {
    void *bytes;
    CHECK(ncclMemAlloc(&bytes, size) == ncclSuccess);
    return bytes;
}

void device_put(void *to, const void *from, size_t size, cudaStream_t stream) {
    if (size && device_is_gpu())
        CUDA("cuMemcpyHtoDAsync_v2", (void *, const void *, size_t, void *), to, from, size,
             stream);
    else if (size)
        memcpy(to, from, size);
}

void device_get(void *to, const void *from, size_t size, cudaStream_t stream) {
    device_wait(stream);
    if (size && device_is_gpu())
        CUDA("cuMemcpyDtoHAsync_v2", (void *, const void *, size_t, void *), to, from, size,
             stream);
    else if (size)
        memcpy(to, from, size);
    device_wait(stream);
}

void device_wait(cudaStream_t stream) {
    if (device_is_gpu())
        CUDA("cuStreamSynchronize", (void *), stream);
}

int device_query(cudaStream_t stream) {
    return device_is_gpu() ? DRIVER("cuStreamQuery", (void *), stream) : 0;
}

void device_capture(cudaStream_t stream) {
    CUDA("cuStreamBeginCapture_v2", (void *, int), stream, 0);
}

struct device_graph device_end_capture(cudaStream_t stream) {
    struct device_graph made;
    CUDA("cuStreamEndCapture", (void *, void **), stream, &made.graph);
    CUDA("cuGraphInstantiateWithFlags", (void **, void *, uint64_t), &made.instance, made.graph, 0);
    return made;
}

void device_replay(struct device_graph graph, cudaStream_t stream) {
    CUDA("cuGraphLaunch", (void *, void *), graph.instance, stream);
}

void device_forget(struct device_graph graph) {
    CUDA("cuGraphExecDestroy", (void *), graph.instance);
    CUDA("cuGraphDestroy", (void *), graph.graph);
}

static void dawdle(void *unused) {
    (void)unused;
    base_sleep(100 * MILLISECOND);
}

void device_dawdle(cudaStream_t stream) {
    CUDA("cuLaunchHostFunc", (void *, void (*)(void *), void *), stream, dawdle, NULL);
}

void *device_event(void) {
    enum { DISABLE_TIMING = 2 };
    void *event;
    CUDA("cuEventCreate", (void **, unsigned), &event, DISABLE_TIMING);
    return event;
}

int device_query_event(void *event) {
    return DRIVER("cuEventQuery", (void *), event);
}

void device_drop_context(void) {
    CUDA("cuCtxSetCurrent", (void *), NULL);
}

bool device_has_context(void) {
    void *context;
    CUDA("cuCtxGetCurrent", (void **), &context);
    return context;
}

void device_reset(void) {
    if (device_is_gpu())
        CUDA("cuDevicePrimaryCtxReset_v2", (int), 0);
}
