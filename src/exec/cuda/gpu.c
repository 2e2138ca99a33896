/* The life of a communicator's executor on the GPU. */
#include "exec/cuda/gpu.h"

static result open_inside(struct gpu_exec *gpu) {
    size_t size = sizeof(struct kernel_state) +
                  exec_counter_count(gpu->base.size) * (sizeof(uint64_t) + sizeof(uint32_t));
    CUstream own;
    gpu->token = KERNEL_FIRST_TOKEN;
    TRY(link_pool_take(&gpu->device->device_memory, size, &gpu->state));
    CUDA_TRY(cuEventCreate, &gpu->order, CU_EVENT_DISABLE_TIMING);
    CUDA_TRY(cuEventCreate, &gpu->bridge, CU_EVENT_DISABLE_TIMING);
    CUDA_TRY(cuStreamCreate, &own, CU_STREAM_NON_BLOCKING);
    gpu->base.own_stream = own;
    CUDA_TRY(cuMemsetD32Async, (CUdeviceptr)gpu->state->bytes, 0, size / sizeof(uint32_t), own);
    CUDA_TRY(cuStreamGetId, own, &gpu->stream_id);
    return CUDA_CALL(cuEventRecord, gpu->order, own);
}

static result gpu_open(struct exec *exec) {
    struct gpu_exec *gpu = (struct gpu_exec *)exec;
    struct gpu_visit visit;
    gpu->device = (struct gpu_device *)exec->device;
    if (!gpu_enter(gpu->device, &visit))
        return gpu_context_lost();
    result outcome = open_inside(gpu);
    gpu_leave(&visit);
    return outcome;
}

static result gpu_record(struct exec *exec, void *event, void *stream) {
    struct gpu_visit visit;
    if (!gpu_enter(((struct gpu_exec *)exec)->device, &visit))
        return gpu_context_lost();
    result outcome = CUDA_CALL(cuEventRecord, event, stream);
    gpu_leave(&visit);
    return outcome;
}

static CUresult query(struct gpu_exec *gpu) {
    struct gpu_visit visit;
    if (!gpu_enter(gpu->device, &visit))
        return CUDA_SUCCESS;
    CUresult state = cuda.cuEventQuery(gpu->order);
    gpu_leave(&visit);
    return state;
}

static result gpu_is_idle(struct exec *exec, bool *idle) {
    CUresult state = query((struct gpu_exec *)exec);
    *idle = state != CUDA_ERROR_NOT_READY;
    return *idle ? cuda_result("cuEventQuery", state) : OK;
}

/* What was launched before now is released quietly. A graph that is launched later finds the mark
 * that this queues behind it, and fails, since nobody is left to ask for an error. */
static void gpu_abort(struct exec *exec) {
    struct gpu_exec *gpu = (struct gpu_exec *)exec;
    struct gpu_visit visit;
    if (!gpu->graphs || !gpu_enter(gpu->device, &visit))
        return;
    CUdeviceptr owner = (CUdeviceptr)(gpu->state->bytes + offsetof(struct kernel_state, owner));
    (void)cuda.cuStreamWaitEvent(exec->own_stream, gpu->order, 0);
    (void)cuda.cuMemsetD32Async(owner, KERNEL_DESTROYED, 1, exec->own_stream);
    (void)cuda.cuEventRecord(gpu->order, exec->own_stream);
    gpu_leave(&visit);
}

static bool gpu_is_released(struct exec *exec) {
    struct gpu_exec *gpu = (struct gpu_exec *)exec;
    return !gpu->graphs && query(gpu) != CUDA_ERROR_NOT_READY;
}

static void gpu_close(struct exec *exec) {
    struct gpu_exec *gpu = (struct gpu_exec *)exec;
    struct gpu_visit visit;
    link_pool_give(gpu->state);
    exec_give_all(gpu->stores);
    exec_give_all(gpu->scratch);
    if (!gpu->device || !gpu_enter(gpu->device, &visit))
        return;
    if (gpu->order)
        (void)cuda.cuEventDestroy(gpu->order);
    if (gpu->bridge)
        (void)cuda.cuEventDestroy(gpu->bridge);
    if (exec->own_stream)
        (void)cuda.cuStreamDestroy(exec->own_stream);
    if (gpu->side)
        (void)cuda.cuStreamDestroy(gpu->side);
    gpu_leave(&visit);
}

const struct exec_backend gpu_backend = {
    .exec_size = sizeof(struct gpu_exec),
    .find = gpu_device_find,
    .allocate = gpu_allocate,
    .release = gpu_release,
    .open = gpu_open,
    .run = gpu_run,
    .close = gpu_close,
    .record = gpu_record,
    .is_idle = gpu_is_idle,
    .abort = gpu_abort,
    .is_released = gpu_is_released,
};

result exec_cuda_load(const struct exec_backend **backend) {
    bool present;
    TRY(cuda_driver_open(&present));
    *backend = present ? &gpu_backend : NULL;
    return OK;
}
