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

struct device_grid device_grid_of(struct device_graph graph) {
    enum { KERNEL_NODE = 0, REGISTERS = 4 };
    void *nodes[16];
    size_t count = COUNT_OF(nodes);
    struct {
        void *function;
        unsigned grid[3], block[3], shared_bytes;
        void *rest[4];
    } kernel = {0};
    CUDA("cuGraphGetNodes", (void *, void **, size_t *), graph.graph, nodes, &count);
    for (size_t i = 0; i < count; i++) {
        int type;
        CUDA("cuGraphNodeGetType", (void *, int *), nodes[i], &type);
        if (type != KERNEL_NODE)
            continue;
        CHECK(!kernel.function);
        CUDA("cuGraphKernelNodeGetParams_v2", (void *, void *), nodes[i], &kernel);
    }
    struct device_grid grid = {kernel.grid[0], kernel.block[0], 0};
    CUDA("cuFuncGetAttribute", (int *, int, void *), &grid.registers, REGISTERS, kernel.function);
    return grid;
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

void device_green_streams(unsigned processors, unsigned part, cudaStream_t *streams, size_t count) {
    enum { SM_RESOURCE = 1, IGNORE_COSCHEDULING = 1, DEFAULT_STREAM = 1, NON_BLOCKING = 1 };
    struct resource {
        uint64_t opaque[18];
    } all, parts[JOB_RANKS_MAX];
    unsigned part_count = part + 1;
    void *description;
    void *context;
    CUDA("cuDeviceGetDevResource", (int, void *, int), 0, &all, SM_RESOURCE);
    CUDA("cuDevSmResourceSplitByCount", (void *, unsigned *, void *, void *, unsigned, unsigned),
         parts, &part_count, &all, NULL, IGNORE_COSCHEDULING, processors);
    CHECK(part < part_count);
    CUDA("cuDevResourceGenerateDesc", (void **, void *, unsigned), &description, &parts[part], 1);
    CUDA("cuGreenCtxCreate", (void **, void *, int, unsigned), &context, description, 0,
         DEFAULT_STREAM);
    for (size_t i = 0; i < count; i++)
        CUDA("cuGreenCtxStreamCreate", (cudaStream_t *, void *, unsigned, int), &streams[i],
             context, NON_BLOCKING, 0);
}

void *device_early_reader(void) {
    static const char ptx[] = ".version 7.8\n.target sm_80\n.address_size 64\n"
                              ".visible .entry copy(.param .u64 to, .param .u64 from) {\n"
                              ".reg .u64 target, source; .reg .u32 word;\n"
                              "ld.param.u64 target, [to]; ld.param.u64 source, [from];\n"
                              "ld.volatile.global.u32 word, [source];\n"
                              "st.global.u32 [target], word; ret; }\n";
    void *module;
    void *function;
    CUDA("cuModuleLoadData", (void **, const void *), &module, ptx);
    CUDA("cuModuleGetFunction", (void **, void *, const char *), &function, module, "copy");
    return function;
}

void device_read_early(void *reader, void *to, const void *from, cudaStream_t stream) {
    enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
    struct {
        uint64_t id, value[8];
    } early = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    struct {
        unsigned grid[3], block[3], shared_bytes;
        void *stream, *attributes;
        unsigned attribute_count;
    } config = {{1, 1, 1}, {1, 1, 1}, 0, stream, &early, 1};
    void *arguments[] = {(void *)&to, (void *)&from};
    CUDA("cuLaunchKernelEx", (void *, void *, void **, void **), &config, reader, arguments, NULL);
}
