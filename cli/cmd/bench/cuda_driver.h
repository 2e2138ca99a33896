/* The part of CUDA's driver API that the benchmark calls, so that it builds without CUDA. A test
 * holds these declarations against cuda.h. */
#pragma once

#include <stddef.h>

struct CUctx_st;
struct CUstream_st;
struct CUgraph_st;
struct CUgraphExec_st;
struct CUuuid_st;
struct CUmod_st;
struct CUfunc_st;

enum {
    DRIVER_STUB_LIBRARY = 34,
    DRIVER_NO_DEVICE = 100,
    DRIVER_NOT_READY = 600,
    DRIVER_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    DRIVER_ATTRIBUTE_KERNEL_EXEC_TIMEOUT = 17,
    DRIVER_ATTRIBUTE_INTEGRATED = 18,
    DRIVER_ATTRIBUTE_MPS_ENABLED = 133,
    DRIVER_STREAM_NON_BLOCKING = 1,
    DRIVER_CAPTURE_GLOBAL = 0,
};

typedef unsigned long long driver_pointer;

/* Each returns a CUresult. CUDA's enumerations are `unsigned` here. */
#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuInit, unsigned)                                                                            \
    X(cuGetErrorString, unsigned, const char **)                                                   \
    X(cuDeviceGetCount, int *)                                                                     \
    X(cuDeviceGet, int *, int)                                                                     \
    X(cuDeviceGetName, char *, int, int)                                                           \
    X(cuDeviceGetUuid_v2, struct CUuuid_st *, int)                                                 \
    X(cuDeviceGetAttribute, int *, unsigned, int)                                                  \
    X(cuDevicePrimaryCtxRetain, struct CUctx_st **, int)                                           \
    X(cuCtxSetCurrent, struct CUctx_st *)                                                          \
    X(cuMemAlloc_v2, driver_pointer *, size_t)                                                     \
    X(cuMemFree_v2, driver_pointer)                                                                \
    X(cuMemcpyHtoDAsync_v2, driver_pointer, const void *, size_t, struct CUstream_st *)            \
    X(cuMemcpyDtoHAsync_v2, void *, driver_pointer, size_t, struct CUstream_st *)                  \
    X(cuMemcpyDtoDAsync_v2, driver_pointer, driver_pointer, size_t, struct CUstream_st *)          \
    X(cuModuleLoadData, struct CUmod_st **, const void *)                                          \
    X(cuModuleGetFunction, struct CUfunc_st **, struct CUmod_st *, const char *)                   \
    X(cuLaunchKernel, struct CUfunc_st *, unsigned, unsigned, unsigned, unsigned, unsigned,        \
      unsigned, unsigned, struct CUstream_st *, void **, void **)                                  \
    X(cuMemsetD8Async, driver_pointer, unsigned char, size_t, struct CUstream_st *)                \
    X(cuStreamCreate, struct CUstream_st **, unsigned)                                             \
    X(cuStreamQuery, struct CUstream_st *)                                                         \
    X(cuStreamSynchronize, struct CUstream_st *)                                                   \
    X(cuStreamBeginCapture_v2, struct CUstream_st *, unsigned)                                     \
    X(cuStreamEndCapture, struct CUstream_st *, struct CUgraph_st **)                              \
    X(cuGraphInstantiateWithFlags, struct CUgraphExec_st **, struct CUgraph_st *,                  \
      unsigned long long)                                                                          \
    X(cuGraphLaunch, struct CUgraphExec_st *, struct CUstream_st *)                                \
    X(cuGraphExecDestroy, struct CUgraphExec_st *)                                                 \
    X(cuGraphDestroy, struct CUgraph_st *)
