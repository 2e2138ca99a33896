/* The benchmark's own declarations of CUDA's driver agree with cuda.h. Compiling is the test. */
#include "cmd/bench/cuda_driver.h"

#if __has_include(<cuda.h>)
#include <cuda.h>

#define QUOTE(name) #name
#define SAME_FUNCTION(name, ...)                                                                   \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), unsigned(__VA_ARGS__)), #name);  \
    _Static_assert(sizeof #name == sizeof QUOTE(name), "cuda.h has a later version of " #name);
#define SAME_VALUE(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #theirs)

DRIVER_FUNCTIONS(SAME_FUNCTION)
SAME_VALUE(DRIVER_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY);
SAME_VALUE(DRIVER_NO_DEVICE, CUDA_ERROR_NO_DEVICE);
SAME_VALUE(DRIVER_NOT_READY, CUDA_ERROR_NOT_READY);
SAME_VALUE(DRIVER_ATTRIBUTE_MULTIPROCESSOR_COUNT, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME_VALUE(DRIVER_ATTRIBUTE_KERNEL_EXEC_TIMEOUT, CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT);
SAME_VALUE(DRIVER_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_INTEGRATED);
SAME_VALUE(DRIVER_ATTRIBUTE_MPS_ENABLED, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
SAME_VALUE(DRIVER_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME_VALUE(DRIVER_CAPTURE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL);
#endif
