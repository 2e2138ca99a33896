/* The CUDA driver, opened at run time so that the library loads where there is none. */
#pragma once

#include <cuda.h>

#include "base/base.h"

/* cuda.h maps many of these names to versioned ones, and the table follows it. */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit)                                                                                      \
    X(cuGetErrorString)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxGetDevice)                                                                              \
    X(cuCtxGetId)                                                                                  \
    X(cuCtxPushCurrent)                                                                            \
    X(cuCtxPopCurrent)                                                                             \
    X(cuThreadExchangeStreamCaptureMode)                                                           \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleGetFunction)                                                                         \
    X(cuFuncLoad)                                                                                  \
    X(cuFuncGetAttribute)                                                                          \
    X(cuLaunchKernelEx)                                                                            \
    X(cuMemAlloc)                                                                                  \
    X(cuMemFree)                                                                                   \
    X(cuMemHostAlloc)                                                                              \
    X(cuMemHostRegister)                                                                           \
    X(cuMemHostUnregister)                                                                         \
    X(cuMemHostGetDevicePointer)                                                                   \
    X(cuMemsetD32Async)                                                                            \
    X(cuIpcGetMemHandle)                                                                           \
    X(cuIpcOpenMemHandle)                                                                          \
    X(cuIpcCloseMemHandle)                                                                         \
    X(cuCtxEnablePeerAccess)                                                                       \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamCreate)                                                                              \
    X(cuStreamDestroy)                                                                             \
    X(cuStreamGetId)                                                                               \
    X(cuStreamWaitEvent)                                                                           \
    X(cuStreamGetCaptureInfo)                                                                      \
    X(cuStreamUpdateCaptureDependencies)                                                           \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy)                                                                              \
    X(cuEventRecord)                                                                               \
    X(cuEventQuery)                                                                                \
    X(cuGraphAddEventRecordNode)                                                                   \
    X(cuGraphAddDependencies)                                                                      \
    X(cuGraphRemoveDependencies)                                                                   \
    X(cuGraphRetainUserObject)                                                                     \
    X(cuUserObjectCreate)

struct cuda_driver {
#define CUDA_FIELD(name) __typeof__(name) *(name);
    CUDA_FUNCTIONS(CUDA_FIELD)
};

extern struct cuda_driver cuda;

/* Sets `present` to false on a machine with no driver or no GPU. */
result cuda_driver_open(bool *present);
result cuda_failed(const char *function, CUresult error);

#define CUDA_CALL(function, ...) cuda_result(#function, cuda.function(__VA_ARGS__))
#define CUDA_TRY(function, ...) TRY(cuda_result(#function, cuda.function(__VA_ARGS__)))

static inline result cuda_result(const char *function, CUresult error) {
    return error == CUDA_SUCCESS ? OK : cuda_failed(function, error);
}
