/* Contexts, with their kernels and their memory. */
#include "exec/cuda/gpu.h"

#include <stdlib.h>

enum { DEVICE_SLAB = 2 << 20 };

/* The build compiles kernel.cu into this file. */
__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        "gpu_fatbin: .incbin \"" BRAID_FATBIN "\"\n"
        ".popsection");
extern const uint8_t gpu_fatbin[] __attribute__((visibility("hidden")));

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct gpu_device *devices;

bool gpu_enter(const struct gpu_device *device, struct gpu_visit *visit) {
    CUcontext current = NULL;
    unsigned long long id = 0;
    if (cuda.cuCtxGetId(device->context, &id) != CUDA_SUCCESS || id != device->id ||
        cuda.cuCtxGetCurrent(&current) != CUDA_SUCCESS)
        return false;
    visit->pushed = current != device->context;
    if (visit->pushed && cuda.cuCtxPushCurrent(device->context) != CUDA_SUCCESS)
        return false;
    visit->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    (void)cuda.cuThreadExchangeStreamCaptureMode(&visit->mode);
    return true;
}

void gpu_leave(struct gpu_visit *visit) {
    CUcontext popped;
    (void)cuda.cuThreadExchangeStreamCaptureMode(&visit->mode);
    if (visit->pushed)
        (void)cuda.cuCtxPopCurrent(&popped);
}

result gpu_context_lost(void) {
    return FAIL(ERR_CUDA, "the communicator's CUDA context is gone; was the device reset?");
}

static result pinning_result(const char *call, CUresult error, size_t size) {
    char limits[BASE_TEXT_MAX];
    if (error != CUDA_ERROR_OUT_OF_MEMORY && error != CUDA_ERROR_OPERATING_SYSTEM)
        return cuda_result(call, error);
    base_describe_memory(limits, sizeof limits);
    return FAIL(ERR_CUDA, "%s cannot pin %zu KiB of host memory (CUDA error %d): %s", call,
                size >> 10, (int)error, limits);
}

/* With unified addressing, which every 64-bit Linux has, the GPU uses the host's address. */
static result allocate_pinned(void *owner, size_t size, uint8_t **bytes) {
    struct gpu_visit visit;
    if (!gpu_enter(owner, &visit))
        return gpu_context_lost();
    CUresult error = cuda.cuMemHostAlloc((void **)bytes, size,
                                         CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    gpu_leave(&visit);
    return pinning_result("cuMemHostAlloc", error, size);
}

static result allocate_on_device(void *owner, size_t size, uint8_t **bytes) {
    struct gpu_visit visit;
    CUdeviceptr address = 0;
    if (!gpu_enter(owner, &visit))
        return gpu_context_lost();
    result outcome = CUDA_CALL(cuMemAlloc, &address, size);
    gpu_leave(&visit);
    *bytes = gpu_pointer(address);
    return outcome;
}

static result pin(struct link_memory *memory, uint8_t *bytes, size_t size, uint8_t **view) {
    struct gpu_visit visit;
    CUdeviceptr address = 0;
    if (!gpu_enter(memory->rings.owner, &visit))
        return gpu_context_lost();
    CUresult error = cuda.cuMemHostRegister(
        bytes, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    /* Ranks of one process on two GPUs use one mapping. */
    result outcome = error == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                         ? OK
                         : pinning_result("cuMemHostRegister", error, size);
    if (outcome == OK)
        outcome = CUDA_CALL(cuMemHostGetDevicePointer, &address, bytes, 0);
    gpu_leave(&visit);
    *view = gpu_pointer(address);
    return outcome;
}

static void unpin(struct link_memory *memory, uint8_t *bytes) {
    struct gpu_visit visit;
    if (!gpu_enter(memory->rings.owner, &visit))
        return;
    (void)cuda.cuMemHostUnregister(bytes);
    gpu_leave(&visit);
}

/* All kernels are loaded now. Loading one later would wait for those that are running, and they may
 * be waiting for it. */
static result load_kernels(struct gpu_device *device) {
    static const char *const names[GPU_KERNELS] = {"braid_run_1k",
                                                   "braid_run_4k",
                                                   "braid_run_stored",
                                                   "braid_store",
                                                   "braid_small_float32",
                                                   "braid_small_float16",
                                                   "braid_small_bfloat16",
                                                   "braid_small_norm_float32",
                                                   "braid_small_norm_float16",
                                                   "braid_small_norm_bfloat16",
                                                   "braid_run_extras",
                                                   "braid_run_extras_stored"};
    CUmodule module;
    CUdevice handle;
    int processors;
    int integrated;
    int built_for;
    CUDA_TRY(cuCtxGetDevice, &handle);
    CUDA_TRY(cuDeviceGetAttribute, &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle);
    CUDA_TRY(cuDeviceGetAttribute, &integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED, handle);
    gpu_ipc_init(device, integrated);
    device->base.ordinal = handle;
    /* A program's blocks leave room for the model's. */
    device->base.workers_max = (uint32_t)MIN(KERNEL_BLOCKS_MAX, MAX(processors / 2, 1));
    CUDA_TRY(cuModuleLoadData, &module, gpu_fatbin);
    for (int i = 0; i < GPU_KERNELS; i++) {
        CUDA_TRY(cuModuleGetFunction, &device->kernels[i], module, names[i]);
        CUDA_TRY(cuFuncLoad, device->kernels[i]);
    }
    /* It is the code that counts. A newer GPU may be running the PTX for older ones. */
    CUDA_TRY(cuFuncGetAttribute, &built_for, CU_FUNC_ATTRIBUTE_PTX_VERSION, device->kernels[0]);
    device->starts_early = built_for >= KERNEL_EARLY_START_FROM;
    return OK;
}

static result add_device(CUcontext context, unsigned long long id) {
    struct gpu_visit visit;
    struct gpu_device *device = malloc(sizeof *device);
    if (!device)
        return FAIL_MEMORY();
    *device = (struct gpu_device){.base = {.backend = &gpu_backend,
                                           .is_asynchronous = true,
                                           .buffer_pool = &device->device_memory,
                                           .memory = {.pin = pin, .unpin = unpin}},
                                  .next = devices,
                                  .context = context,
                                  .id = id};
    link_pool_init(&device->base.memory.rings, EXEC_RING_SLAB, allocate_pinned, device);
    link_pool_init(&device->base.local_pool, EXEC_LOCAL_SLAB, allocate_pinned, device);
    link_pool_init(&device->device_memory, DEVICE_SLAB, allocate_on_device, device);
    bool entered = gpu_enter(device, &visit);
    result outcome = entered ? load_kernels(device) : gpu_context_lost();
    if (entered)
        gpu_leave(&visit);
    if (outcome == OK)
        devices = device;
    else
        free(device);
    return outcome;
}

/* As the CUDA runtime does, a thread with no context takes device 0's primary one. */
static result find_context(int ordinal, CUcontext *context, unsigned long long *id) {
    CUdevice device;
    if (ordinal == EXEC_CURRENT_DEVICE) {
        CUDA_TRY(cuCtxGetCurrent, context);
        if (*context && cuda.cuCtxGetId(*context, id) == CUDA_SUCCESS)
            return OK;
        ordinal = 0;
    }
    if (cuda.cuDeviceGet(&device, ordinal) != CUDA_SUCCESS)
        return FAIL(ERR_ARGUMENT, "there is no CUDA device %d", ordinal);
    CUDA_TRY(cuDevicePrimaryCtxRetain, context, device);
    return CUDA_CALL(cuCtxGetId, *context, id);
}

result gpu_device_find(int ordinal, struct exec_device **found) {
    CUcontext context;
    unsigned long long id;
    TRY(find_context(ordinal, &context, &id));
    base_lock(&lock);
    struct gpu_device *device = devices;
    while (device && device->id != id)
        device = device->next;
    result outcome = device ? OK : add_device(context, id);
    *found = (struct exec_device *)(device ? device : devices);
    base_unlock(&lock);
    return outcome;
}

result gpu_allocate(size_t size, void **bytes) {
    struct exec_device *device;
    TRY(gpu_device_find(EXEC_CURRENT_DEVICE, &device));
    return allocate_on_device(device, size, (uint8_t **)bytes);
}

result gpu_release(void *bytes) {
    struct exec_device *device;
    struct gpu_visit visit;
    TRY(gpu_device_find(EXEC_CURRENT_DEVICE, &device));
    if (!gpu_enter((struct gpu_device *)device, &visit))
        return gpu_context_lost();
    result outcome = CUDA_CALL(cuMemFree, (CUdeviceptr)bytes);
    gpu_leave(&visit);
    return outcome;
}
