/* Rings in device memory, for ranks of one host whose GPUs reach each other. The receiver holds
 * them, and the sender opens them through CUDA IPC. Whatever fails here fails quietly, and the pair
 * keeps to host memory. */
#include "exec/cuda/gpu.h"

/* One for each communicator and peer, of about 9 MiB. Further ones use host memory. */
enum { RING_SETS_MAX = 32 };

struct ipc_handle {
    CUipcMemHandle handle;
    uint64_t address; /* these two are for ranks of the same process */
    CUcontext context;
};

_Static_assert(sizeof(struct ipc_handle) <= LINK_IPC_HANDLE_BYTES, "a handle fits");

static struct gpu_device *device_of(const struct link_memory *memory) {
    return memory->rings.owner;
}

/* Runs inside `make`, and so in the context, and with the pool's lock. */
static result allocate(void *owner, size_t size, uint8_t **bytes) {
    struct gpu_device *device = owner;
    CUdeviceptr address;
    if (device->ipc_count == RING_SETS_MAX || cuda.cuMemAlloc(&address, size) != CUDA_SUCCESS)
        return ERR_CUDA;
    device->ipc_count++;
    *bytes = gpu_pointer(address);
    return OK;
}

static bool clear_heads(const struct link_block *ring_set) {
    CUstream stream;
    if (cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS)
        return false;
    bool cleared = true;
    for (uint32_t channel = 0; channel < LINK_CHANNELS; channel++)
        cleared &=
            cuda.cuMemsetD32Async((CUdeviceptr)ring_set->bytes + link_cuda_ipc_ring_at(channel), 0,
                                  LINK_RING_HEAD / sizeof(uint32_t), stream) == CUDA_SUCCESS;
    cleared &= cuda.cuStreamSynchronize(stream) == CUDA_SUCCESS;
    (void)cuda.cuStreamDestroy(stream);
    return cleared;
}

static struct link_block *make(struct link_memory *memory, uint8_t bytes[LINK_IPC_HANDLE_BYTES]) {
    struct gpu_device *device = device_of(memory);
    struct gpu_visit visit;
    struct link_block *ring_set = NULL;
    struct ipc_handle ipc_handle = {.context = device->context};
    if (!gpu_enter(device, &visit))
        return NULL;
    if (link_pool_take(&device->ipc_pool, link_cuda_ipc_ring_at(LINK_CHANNELS), &ring_set) == OK) {
        ipc_handle.address = (uintptr_t)ring_set->bytes;
        if (cuda.cuIpcGetMemHandle(&ipc_handle.handle, ipc_handle.address) != CUDA_SUCCESS ||
            !clear_heads(ring_set)) {
            link_pool_give(ring_set);
            ring_set = NULL;
        }
    }
    gpu_leave(&visit);
    memcpy(bytes, &ipc_handle, sizeof ipc_handle);
    return ring_set;
}

static bool reaches(const struct gpu_device *device, CUcontext other) {
    CUresult error = other == device->context ? CUDA_SUCCESS : cuda.cuCtxEnablePeerAccess(other, 0);
    return error == CUDA_SUCCESS || error == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

static uint8_t *open_ring_set(struct link_memory *memory,
                              const uint8_t bytes[LINK_IPC_HANDLE_BYTES], bool same_process) {
    struct gpu_visit visit;
    struct ipc_handle ipc_handle;
    CUdeviceptr address = 0;
    memcpy(&ipc_handle, bytes, sizeof ipc_handle);
    if (!gpu_enter(device_of(memory), &visit))
        return NULL;
    if (same_process)
        address = reaches(device_of(memory), ipc_handle.context) ? ipc_handle.address : 0;
    else if (cuda.cuIpcOpenMemHandle(&address, ipc_handle.handle,
                                     CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != CUDA_SUCCESS)
        address = 0;
    gpu_leave(&visit);
    return gpu_pointer(address);
}

static void close_ring_set(struct link_memory *memory, uint8_t *ring_set) {
    struct gpu_visit visit;
    if (!gpu_enter(device_of(memory), &visit))
        return;
    (void)cuda.cuIpcCloseMemHandle((CUdeviceptr)ring_set);
    gpu_leave(&visit);
}

void gpu_ipc_init(struct gpu_device *device, bool integrated) {
    static const struct link_cuda_ipc operations = {make, open_ring_set, close_ring_set};
    link_pool_init(&device->ipc_pool, 0, allocate, device);
    /* Where the GPU's memory is the host's, there is nothing to gain. */
    if (!integrated && !setting_number(SETTING_P2P_DISABLE))
        device->base.memory.cuda_ipc = &operations;
}
