// Who does each block's share of a program. A share can wait for a peer that waits for another
// share, and nothing makes all the blocks resident at once: a green context may have few
// multiprocessors, and other kernels may hold them. So one resident block must be enough.
//
// A block takes its own share as it starts. One that has waited long adopts those that nobody has
// taken, and goes round them all. A share that has begun never moves.
#pragma once

#include "exec/cuda/common.cuh"

// Long enough for a model's kernel to end and let the other blocks in.
constexpr uint32_t ADOPT_AFTER_US = 1000;
// Receives may be posted long before their sends, and would keep later kernels off the GPU. So
// their blocks give their shares back and leave, all but the last.
constexpr uint32_t GIVE_BACK_AFTER_US = 250000;
constexpr uint32_t GAVE_BACK = 1 << 16; // in `blocks_done`, above the count

// For a whole sync warp.
struct Shares {
    const kernel_launch &launch;
    bool may_give_back;               // the owner clears it when it begins a task
    uint32_t held = 1U << blockIdx.x; // a bit for each. At first it is only presumed
    uint32_t launches = DeviceWord(launch.state->launches).load(memory_order_relaxed); // finished
    // The first two threads claim the communicator and this block's share. The answer takes a trip
    // to memory, and the warp can do other work before `enter` looks at it.
    uint32_t before =
        thread_number() < 2
            ? atomicCAS(thread_number() ? &launch.state->takers[blockIdx.x] : &launch.state->owner,
                        KERNEL_FREE, launch.token)
            : 0;
    uint32_t waiting_since = 0;
    bool has_entered = false;
    bool gave_back = false;
    bool is_last = gridDim.x == 1; // all the other blocks have left

    // `launches` waits here, where it takes no register.
    DEVICE static uint32_t &launches_before() {
        __shared__ uint32_t count;
        return count;
    }

    // Once, before any of the rest. False if the block must touch no ring.
    DEVICE bool enter(const link_signature &signature) {
        has_entered = true;
        if (thread_number() == 0)
            launches_before() = launches;
        // Another launch's token is that of an intruder, which fails and does no share.
        if (__shfl_sync(WHOLE_WARP, before, 1) == launch.token)
            held = 0;
        const uint32_t owner = __shfl_sync(WHOLE_WARP, before, 0);
        if (owner == KERNEL_FREE || owner == launch.token)
            return true;
        if (thread_number() == 0)
            refuse_launch(launch, signature, owner);
        __syncwarp();
        return false;
    }

    DEVICE uint32_t first() const {
        return __ffs(held) - 1;
    }

    DEVICE uint32_t after(uint32_t share) const {
        const uint32_t later = held & ~1U << share;
        return later ? __ffs(later) - 1 : first();
    }

    DEVICE bool is_among(uint32_t shares) const {
        return shares >> thread_number() & 1;
    }

    DEVICE uint32_t vacant() const {
        return __ballot_sync(
            WHOLE_WARP,
            thread_number() < gridDim.x &&
                DeviceWord(launch.state->takers[thread_number()]).load(memory_order_relaxed) ==
                    KERNEL_FREE);
    }

    // Returns those that it got.
    DEVICE uint32_t take(uint32_t shares) {
        const uint32_t taken = __ballot_sync(
            WHOLE_WARP, is_among(shares) && atomicCAS(&launch.state->takers[thread_number()],
                                                      KERNEL_FREE, launch.token) == KERNEL_FREE);
        held |= taken;
        return taken;
    }

    DEVICE uint32_t microseconds_waited() {
        uint64_t nanoseconds;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
        const uint32_t now = __shfl_sync(WHOLE_WARP, uint32_t(nanoseconds / 1000), 0) | 1;
        if (!waiting_since)
            waiting_since = now;
        return now - waiting_since;
    }

    // Now and then during a wait. Returns the share that it has adopted, as a bit: only one, so
    // that the resident blocks divide them. If it has given its shares back, `held` is 0.
    DEVICE uint32_t reconsider() {
        const uint32_t waited = is_last ? 0 : microseconds_waited();
        if (waited < ADOPT_AFTER_US)
            return 0;
        if (!may_give_back || waited < GIVE_BACK_AFTER_US) {
            const uint32_t shares = vacant();
            return take(shares & (0 - shares));
        }
        if (is_among(held))
            DeviceWord(launch.state->takers[thread_number()])
                .store(KERNEL_FREE, memory_order_relaxed);
        __threadfence(); // before this block is counted as gone
        __syncwarp();
        held = 0;
        gave_back = true;
        return 0;
    }

    // For a block with nothing left to do. The last one gets what others have given back, and
    // calls this again when it has done that.
    DEVICE uint32_t leave() {
        held = 0;
        if (is_last)
            return 0;
        uint32_t done = gave_back ? GAVE_BACK + 1 : 1;
        if (thread_number() == 0)
            done += atomicAdd(&launch.state->blocks_done, done);
        done = __shfl_sync(WHOLE_WARP, done, 0);
        is_last = done % GAVE_BACK == gridDim.x;
        if (!is_last || done < GAVE_BACK)
            return 0;
        __threadfence();
        return take((1U << gridDim.x) - 1);
    }

    // By the last block, once it has advanced the counters, which all have stopped reading.
    DEVICE void finish_launch(uint32_t collectives) const {
        if (thread_number() < gridDim.x)
            launch.state->takers[thread_number()] = KERNEL_FREE;
        if (thread_number())
            return;
        launch.state->blocks_done = 0;
        launch.state->collectives = collectives;
        launch.state->launches = launches_before() + 1;
        SystemWord(launch.status->finished).store(launches_before() + 1, memory_order_relaxed);
        launch.state->owner = KERNEL_FREE;
    }
};
