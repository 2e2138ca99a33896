/* Stands in for CUDA's driver, to test the benchmark's own staging, waiting and capturing where
 * there is no GPU. It has one stream, whose work runs as late as CUDA allows. */
#include "mock_gpu.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "cmd/bench/cuda_driver.h"

#define DECLARE(name, ...) unsigned name(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE)
#define UNUSED __attribute__((unused))

enum { INVALID_VALUE = 1, ILLEGAL_IN_CAPTURE = 900 };

struct work {
    void (*run)(const void *argument);
    _Alignas(8) char argument[96];
};

struct CUgraph_st {
    size_t count;
    struct work works[4096];
};

static struct CUgraph_st stream;
static struct CUgraph_st *capture;

void mock_gpu_enqueue(void (*run)(const void *argument), const void *argument, size_t size) {
    struct CUgraph_st *queue = capture ? capture : &stream;
    if (queue->count == sizeof queue->works / sizeof *queue->works ||
        size > sizeof queue->works->argument)
        abort();
    queue->works[queue->count].run = run;
    memcpy(queue->works[queue->count++].argument, argument, size);
}

void *mock_gpu_memory(unsigned long long pointer) {
    void *bytes;
    if (!(pointer & MOCK_GPU_MARK))
        abort();
    pointer &= ~MOCK_GPU_MARK;
    memcpy(&bytes, &pointer, sizeof bytes);
    return bytes;
}

struct copy {
    void *to;
    const void *from; /* or NULL, to set */
    size_t size;
    unsigned char value;
};

static void run_copy(const void *argument) {
    const struct copy *copy = argument;
    if (copy->from)
        memcpy(copy->to, copy->from, copy->size);
    else
        memset(copy->to, copy->value, copy->size);
}

static unsigned enqueue_copy(struct copy copy) {
    mock_gpu_enqueue(run_copy, &copy, sizeof copy);
    return 0;
}

unsigned cuInit(unsigned flags) {
    return flags ? INVALID_VALUE : 0;
}

unsigned cuGetErrorString(UNUSED unsigned error, const char **text) {
    return *text = "the mock refuses", 0;
}

unsigned cuDeviceGetCount(int *count) {
    return *count = 1, 0;
}

unsigned cuDeviceGet(int *device, int ordinal) {
    return *device = 0, ordinal ? INVALID_VALUE : 0;
}

unsigned cuDeviceGetName(char *name, int size, UNUSED int device) {
    return strncpy(name, "Mock GPU", (size_t)size), 0;
}

unsigned cuDeviceGetUuid_v2(struct CUuuid_st *uuid, UNUSED int device) {
    return memset(uuid, 7, 16), 0;
}

unsigned cuDeviceGetAttribute(int *value, unsigned attribute, UNUSED int device) {
    if (attribute == DRIVER_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)
        return *value = getenv("MOCK_WATCHDOG") != NULL, 0;
    return *value = attribute == DRIVER_ATTRIBUTE_MPS_ENABLED && getenv("MOCK_MPS"), 0;
}

unsigned cuDevicePrimaryCtxRetain(struct CUctx_st **context, UNUSED int device) {
    return *context = (struct CUctx_st *)&stream, 0;
}

unsigned cuCtxSetCurrent(struct CUctx_st *context) {
    return context ? 0 : INVALID_VALUE;
}

unsigned cuMemAlloc_v2(driver_pointer *pointer, size_t size) {
    return *pointer = (uintptr_t)malloc(size) | MOCK_GPU_MARK, 0;
}

unsigned cuMemFree_v2(driver_pointer pointer) {
    return free(mock_gpu_memory(pointer)), 0;
}

unsigned cuMemcpyHtoDAsync_v2(driver_pointer to, const void *from, size_t size,
                              UNUSED struct CUstream_st *handle) {
    return enqueue_copy((struct copy){mock_gpu_memory(to), from, size, 0});
}

unsigned cuMemcpyDtoHAsync_v2(void *to, driver_pointer from, size_t size,
                              UNUSED struct CUstream_st *handle) {
    return enqueue_copy((struct copy){to, mock_gpu_memory(from), size, 0});
}

unsigned cuMemsetD8Async(driver_pointer to, unsigned char value, size_t size,
                         UNUSED struct CUstream_st *handle) {
    return enqueue_copy((struct copy){mock_gpu_memory(to), NULL, size, value});
}

unsigned cuStreamCreate(struct CUstream_st **handle, UNUSED unsigned flags) {
    return *handle = (struct CUstream_st *)&stream, 0;
}

unsigned cuStreamSynchronize(UNUSED struct CUstream_st *handle) {
    if (capture)
        return ILLEGAL_IN_CAPTURE;
    for (size_t i = 0; i < stream.count; i++)
        stream.works[i].run(stream.works[i].argument);
    return stream.count = 0, 0;
}

unsigned cuStreamQuery(struct CUstream_st *handle) {
    static bool asked;
    asked = !asked;
    return asked || getenv("MOCK_STUCK") ? DRIVER_NOT_READY : cuStreamSynchronize(handle);
}

unsigned cuStreamBeginCapture_v2(UNUSED struct CUstream_st *handle, UNUSED unsigned mode) {
    if (capture)
        return ILLEGAL_IN_CAPTURE;
    return capture = calloc(1, sizeof *capture), 0;
}

unsigned cuStreamEndCapture(UNUSED struct CUstream_st *handle, struct CUgraph_st **graph) {
    return *graph = capture, capture = NULL, *graph ? 0 : INVALID_VALUE;
}

unsigned cuGraphInstantiateWithFlags(struct CUgraphExec_st **instance, struct CUgraph_st *graph,
                                     UNUSED unsigned long long flags) {
    return *instance = (struct CUgraphExec_st *)graph, 0;
}

unsigned cuGraphLaunch(struct CUgraphExec_st *instance, UNUSED struct CUstream_st *handle) {
    struct CUgraph_st *graph = (struct CUgraph_st *)instance;
    for (size_t i = 0; i < graph->count; i++)
        mock_gpu_enqueue(graph->works[i].run, graph->works[i].argument,
                         sizeof graph->works[i].argument);
    /* As if a library had fixed its sequence numbers at capture. */
    if (getenv("MOCK_GRAPHS_RUN_ONCE"))
        graph->count = 0;
    return 0;
}

unsigned cuGraphExecDestroy(struct CUgraphExec_st *instance) {
    return instance ? 0 : INVALID_VALUE;
}

unsigned cuGraphDestroy(struct CUgraph_st *graph) {
    return free(graph), 0;
}
