// The kernels that run a small program: the same steps, slots and arithmetic as any program's, with
// as few trips to memory, one after another, as can be. They take little of a multiprocessor, so
// that they can start beside the model's kernel: what is not in flight waits in shared memory.
#pragma once

#include "exec/cuda/small_copy.cuh"
#include "exec/cuda/small_sync.cuh"

DEVICE void run_small_prefetch_warp(const kernel_launch &launch, const small_program &small) {
    await_previous_kernel();
    write_call_log(launch, small.call_count, [&](uint32_t call) { return small.signatures[call]; });
    const bool has_ring = lane_number() < small.ring_count;
    const small_ring ring = small.rings[lane_number()];
    const small_end &end = small.ends[has_ring ? ring.end : 0];
    prefetch_room(launch, has_ring && is_outgoing(end) ? end.at : nullptr, end.counter, ring.slots);
}

template <class Element, bool NORMALISES>
DEVICE void run_small(const kernel_launch &launch, const small_program &small) {
    __shared__ SmallBoard board;
    if (threadIdx.x < KERNEL_WARP) {
        const small_end own = SmallSyncWarp::prepare(small, board);
        await_previous_kernel();
        SmallSyncWarp{launch, small, board}.run(own);
    } else if (!is_prefetch_warp()) {
        SmallCopyThread<Element, NORMALISES>{small, board}.run();
    } else if (blockIdx.x == 0) {
        run_small_prefetch_warp(launch, small);
    }
}

#define SMALL_KERNEL(name, registers, Element, normalises)                                         \
    KERNEL(registers)                                                                              \
    name(const __grid_constant__ kernel_launch launch,                                             \
         const __grid_constant__ small_program small) {                                            \
        run_small<Element, normalises>(launch, small);                                             \
    }

SMALL_KERNEL(braid_small_float32, 40, float, false)
SMALL_KERNEL(braid_small_float16, 40, __half, false)
SMALL_KERNEL(braid_small_bfloat16, 40, __nv_bfloat16, false)
SMALL_KERNEL(braid_small_norm_float32, 64, float, true)
SMALL_KERNEL(braid_small_norm_float16, 64, __half, true)
SMALL_KERNEL(braid_small_norm_bfloat16, 64, __nv_bfloat16, true)
