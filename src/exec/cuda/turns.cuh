// Finding a task, waiting for its slots and handing them on take as long as moving a slot's bytes.
// So a block with several workers has two sync warps, which take turns with its copy threads.
#pragma once

#include "exec/cuda/common.cuh"

// In shared memory. The functions are for a whole sync warp, unless they say otherwise.
struct Turns {
    using Word = cuda::atomic_ref<uint32_t, cuda::thread_scope_block>;
    static constexpr uint32_t NOBODY = KERNEL_SYNC_WARPS, CLOSED = NOBODY + 1;

    uint32_t holder;  // a sync warp's number; or CLOSED once the copy threads have gone
    uint32_t present; // sync warps

    // For the copy threads, between their two barriers.
    DEVICE uint32_t whose() {
        return Word(holder).load(memory_order_relaxed);
    }

    // False if the copy threads have gone.
    DEVICE bool begin() {
        uint32_t before = NOBODY;
        if (lane_number() == 0)
            while ((before = atomicCAS(&holder, NOBODY, sync_warp_number())) < NOBODY)
                __nanosleep(40);
        return __shfl_sync(WHOLE_WARP, before, 0) == NOBODY;
    }

    // `goes_on` is what the latest barrier gave. The copy threads go at the first false.
    DEVICE void end(bool goes_on) {
        if (lane_number() == 0)
            Word(holder).store(goes_on ? NOBODY : CLOSED, memory_order_relaxed);
    }

    // The last to leave sends the copy threads away.
    DEVICE void leave() {
        const bool is_last =
            lane_number() == 0 && Word(present).fetch_sub(1, cuda::memory_order_acq_rel) == 1;
        if (__any_sync(WHOLE_WARP, is_last) && begin())
            block_sync_and(false);
    }
};
