/* Launching a group's programs: a kernel for each communicator. */
#include "exec/cuda/gpu.h"
#include "exec/cuda/small_kernel.h"

struct grid {
    uint32_t blocks, shares, copy_threads, shared_bytes;
};

static result launch(struct gpu_exec *gpu, enum gpu_kernel kernel, struct grid grid, uint32_t bytes,
                     void *second, void *third) {
    struct kernel_launch first = {.state = (struct kernel_state *)gpu->state->bytes,
                                  .status = gpu->base.status,
                                  .scratch = gpu->scratch ? gpu->scratch->bytes : NULL,
                                  .scratch_slots = gpu->base.program->scratch_slots,
                                  .shares = grid.shares,
                                  .token = gpu->token,
                                  .counters = exec_counter_count(gpu->base.size),
                                  .bytes = bytes,
                                  .captured = gpu->captured,
                                  .writes_to_peers = link_group_writes_to_peers(gpu->base.links)};
    void *arguments[] = {&first, second, third};
    CUlaunchAttribute attributes[] = {
        /* The kernel may start while the one before it ends, and waits for that itself. */
        {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
         .value.programmaticStreamSerializationAllowed = 1},
        /* Else its fences and the model's wait for each other's writes. */
        {.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
         .value.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE}};
    CUlaunchConfig config = {.gridDimX = grid.blocks,
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = grid.copy_threads + KERNEL_HELPERS,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = grid.shared_bytes,
                             .hStream = gpu->stream,
                             .attrs = attributes,
                             .numAttrs = gpu->device->starts_early ? COUNT_OF(attributes) : 0};
    return CUDA_CALL(cuLaunchKernelEx, &config, gpu->device->kernels[kernel], arguments, NULL);
}

static result store_program(struct gpu_exec *gpu) {
    const struct exec_program *program = gpu->base.program;
    TRY(exec_grow(&gpu->base, &gpu->stores, (size_t)1 << (32 - __builtin_clz(program->bytes - 1))));
    for (uint32_t at = 0; at < program->bytes; at += KERNEL_4K_BYTES) {
        uint8_t *to = gpu->stores->bytes + at;
        TRY(launch(gpu, GPU_STORE, (struct grid){1, 1, KERNEL_COPY_THREADS, 0},
                   MIN(program->bytes - at, KERNEL_4K_BYTES), (uint8_t *)program + at,
                   (void *)&to));
    }
    return OK;
}

_Static_assert((int)KERNEL_4K_BYTES <= (int)EXEC_PROGRAM_SLACK, "CUDA reads whole arguments");

static enum gpu_kernel small_kernel_for(const struct exec_program *program, enum exec_type type) {
    enum gpu_kernel first = program->normalises ? GPU_SMALL_NORM_FLOAT32 : GPU_SMALL_FLOAT32;
    return type == EXEC_FLOAT16 ? first + 1 : type == EXEC_BFLOAT16 ? first + 2 : first;
}

/* Whether nearly all its tasks are those of simple.cuh. */
static bool is_simple(const struct exec_call *call) {
    bool moves = call->signature.words[1] & EXEC_SIGNATURE_MOVES;
    return (moves || exec_sums_floats(&call->arithmetic)) &&
           ((uintptr_t)call->input | (uintptr_t)call->output | call->signature.words[0]) % 16 == 0;
}

/* A bulk call waits on the network, and meanwhile each of its blocks keeps a multiprocessor from
 * the model. So it gets only the blocks that its fastest path can use. */
static uint32_t blocks_for(const struct gpu_exec *gpu, uint32_t most) {
    enum { SPEED_OF_A_BLOCK = 60000 };
    const struct exec_program *program = gpu->base.program;
    const struct exec_lane *lanes = EXEC_ARRAY(program, exec_lane, lanes);
    bool is_bulk = false;
    bool are_simple = true;
    for (uint32_t i = 0; i < program->lane_count; i++) {
        const struct plan_lane *lane = &lanes[i].plan;
        is_bulk |= lane->ports && (lane->chunk_bytes > LINK_SMALL_PAYLOAD ||
                                   lane->chunks > 2 * (uint64_t)lane->width);
    }
    for (uint32_t i = 0; i < program->call_count; i++) {
        const struct exec_call *call = &EXEC_ARRAY(program, exec_call, calls)[i];
        are_simple &= is_simple(call) || call->signature.words[0] <= LINK_BULK_PAYLOAD;
    }
    uint32_t enough = MAX(DIVIDE_UP(gpu->base.speed, SPEED_OF_A_BLOCK), EXEC_BULK_BLOCKS_MIN);
    return is_bulk ? MIN(are_simple ? enough : 2 * enough, most) : most;
}

static result launch_program(struct gpu_exec *gpu) {
    struct exec_program *program = gpu->base.program;
    uint32_t most = gpu->base.blocks_max;
    uint32_t blocks = MIN(program->worker_count, most);
    if (program->packing_blocks)
        blocks = MIN(blocks, program->packing_blocks);
    struct small_program small;
    struct small_needs needs;
    gpu->token = MAX(gpu->token + 1, KERNEL_FIRST_TOKEN);
    if (small_program_make(program, most, &small, &needs))
        return launch(
            gpu, small_kernel_for(program, needs.type),
            (struct grid){needs.blocks, needs.blocks, needs.copy_threads, needs.stage_bytes}, 0,
            &small, NULL);

    bool extras = program->scratch_slots || program->normalises;
    blocks = extras ? blocks : blocks_for(gpu, blocks);
    uint32_t shares =
        MIN(MIN(KERNEL_SYNC_WARPS * blocks, program->worker_count), KERNEL_BLOCKS_MAX);
    struct grid grid = {blocks, shares, KERNEL_COPY_THREADS, 0};
    TRY(exec_grow(&gpu->base, &gpu->scratch,
                  (size_t)most * program->scratch_slots * LINK_BULK_PAYLOAD));
    if (program->bytes <= KERNEL_4K_BYTES)
        return launch(gpu,
                      extras                              ? GPU_RUN_EXTRAS
                      : program->bytes <= KERNEL_1K_BYTES ? GPU_RUN_1K
                                                          : GPU_RUN_4K,
                      grid, program->bytes, program, NULL);
    TRY(store_program(gpu));
    return launch(gpu, extras ? GPU_RUN_EXTRAS_STORED : GPU_RUN_STORED, grid, program->bytes,
                  (void *)&gpu->stores->bytes, NULL);
}

static bool shares_a_stream(const struct exec *list, const struct exec *exec) {
    LIST_EACH (other, list) {
        if (other == exec || other->device != exec->device)
            continue;
        for (uint32_t i = 0; i < other->stream_count; i++)
            for (uint32_t j = 0; j < exec->stream_count; j++)
                if (other->streams[i] == exec->streams[j])
                    return true;
    }
    return false;
}

static result check_captures(const struct exec *exec) {
    struct gpu_capture first;
    struct gpu_capture other;
    if (exec->stream_count > 1)
        TRY(gpu_capture_of(exec->streams[0], &first));
    for (uint32_t i = 1; i < exec->stream_count; i++) {
        TRY(gpu_capture_of(exec->streams[i], &other));
        if (other.id != first.id)
            return FAIL(ERR_USAGE, "in a group, a communicator's streams must all be captured into "
                                   "one graph, or none be captured");
    }
    return OK;
}

/* Kernels of one group may wait for each other, so two must not queue on one stream. */
static result fork_streams(const struct exec *list, struct gpu_exec *gpu) {
    const struct exec *exec = &gpu->base;
    TRY(check_captures(exec));
    gpu->stream = exec->streams[0];
    if (shares_a_stream(list, exec)) {
        if (!gpu->side)
            CUDA_TRY(cuStreamCreate, &gpu->side, CU_STREAM_NON_BLOCKING);
        gpu->stream = gpu->side;
    }
    for (uint32_t i = gpu->stream == exec->streams[0]; i < exec->stream_count; i++) {
        CUDA_TRY(cuEventRecord, gpu->bridge, exec->streams[i]);
        CUDA_TRY(cuStreamWaitEvent, gpu->stream, gpu->bridge, 0);
    }
    return OK;
}

static result enqueue(const struct exec *list, struct gpu_exec *gpu) {
    struct gpu_capture capture;
    (void)list;
    if (!gpu->base.program->worker_count)
        return OK;
    TRY(gpu_capture_of(gpu->stream, &capture));
    TRY(gpu_order_before(gpu, &capture));
    if (!capture.graph && link_group_needs_driving(gpu->base.links))
        link_wake();
    gpu->captured = capture.graph;
    TRY(launch_program(gpu));
    return gpu_order_after(gpu, &capture);
}

static result join_streams(const struct exec *list, struct gpu_exec *gpu) {
    const struct exec *exec = &gpu->base;
    uint32_t first = gpu->stream == exec->streams[0];
    (void)list;
    if (first < exec->stream_count)
        CUDA_TRY(cuEventRecord, gpu->bridge, gpu->stream);
    for (uint32_t i = first; i < exec->stream_count; i++)
        CUDA_TRY(cuStreamWaitEvent, exec->streams[i], gpu->bridge, 0);
    return OK;
}

static result for_each(struct exec *list, result (*step)(const struct exec *, struct gpu_exec *)) {
    LIST_EACH (exec, list) {
        struct gpu_exec *gpu = (struct gpu_exec *)exec;
        struct gpu_visit visit;
        if (!gpu_enter(gpu->device, &visit))
            return gpu_context_lost();
        result outcome = step(list, gpu);
        gpu_leave(&visit);
        TRY(outcome);
    }
    return OK;
}

result gpu_run(struct exec *list) {
    if (!list->next && list->stream_count == 1) {
        ((struct gpu_exec *)list)->stream = list->streams[0];
        return for_each(list, enqueue);
    }
    TRY(for_each(list, fork_streams));
    TRY(for_each(list, enqueue));
    return for_each(list, join_streams);
}
