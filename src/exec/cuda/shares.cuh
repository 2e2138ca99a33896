// Who does each share of a program. A share can wait for a peer that waits for another share, and
// nothing makes all the blocks resident at once: a green context may have few multiprocessors, and
// other kernels may hold them. So one resident block must be enough.
//
// Each sync warp takes its own share as it starts. One that has waited long adopts those that
// nobody has taken, and goes round them all. A share that has begun never moves.
#pragma once

#include "exec/cuda/common.cuh"

// Long enough for a model's kernel to end and let the other blocks in.
constexpr uint32_t ADOPT_AFTER_US = 1000;
// Receives may be posted long before their sends, and would keep later kernels off the GPU. So
// their warps give their shares back and leave, all but the last.
constexpr uint32_t GIVE_BACK_AFTER_US = 250000;
constexpr uint32_t GAVE_BACK = 1 << 16; // in `warps_done`, above the count

// For a whole sync warp.
struct Shares {
    const kernel_launch &launch;
    // These share a register.
    uint32_t held : KERNEL_BLOCKS_MAX; // a bit for each. At first it is only presumed
    uint32_t may_give_back : 1;        // the owner clears it when it begins a task
    uint32_t has_entered : 1, gave_back : 1;
    uint32_t is_last : 1; // all the other sync warps have left
    uint32_t launches = DeviceWord(launch.state->launches).load(memory_order_relaxed); // finished
    // The first two threads claim the communicator and this warp's share. The answer takes a trip
    // to memory, and the warp can do other work before `enter` looks at it.
    uint32_t before = lane_number() < 2 ? atomicCAS(lane_number() ? &launch.state->takers[first()]
                                                                  : &launch.state->owner,
                                                    KERNEL_FREE, launch.token)
                                        : 0;

    DEVICE Shares(const kernel_launch &of, uint32_t own, bool has_only_messages)
        : launch(of), held(1U << own), may_give_back(has_only_messages), has_entered(false),
          gave_back(false), is_last(launch.shares == 1) {}

    // What is seldom needed waits here, where it takes no register.
    struct Kept {
        uint32_t launches, waiting_since;
    };

    DEVICE static Kept &kept() {
        __shared__ Kept states[KERNEL_SYNC_WARPS];
        return states[sync_warp_number()];
    }

    // Once, before any of the rest. False if the warp must touch no ring.
    DEVICE bool enter(const link_signature &signature) {
        has_entered = true;
        if (lane_number() == 0)
            kept() = {launches, 0};
        // Another launch's token is that of an intruder, which fails and does no share.
        if (__shfl_sync(WHOLE_WARP, before, 1) == launch.token)
            held = 0;
        const uint32_t owner = __shfl_sync(WHOLE_WARP, before, 0);
        if (!RARELY(owner != KERNEL_FREE && owner != launch.token))
            return true;
        if (lane_number() == 0)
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
        return shares >> lane_number() & 1;
    }

    DEVICE uint32_t vacant() const {
        return __ballot_sync(
            WHOLE_WARP,
            lane_number() < launch.shares &&
                DeviceWord(launch.state->takers[lane_number()]).load(memory_order_relaxed) ==
                    KERNEL_FREE);
    }

    // Returns those that it got.
    DEVICE uint32_t take(uint32_t shares) {
        const uint32_t taken = __ballot_sync(
            WHOLE_WARP, is_among(shares) && atomicCAS(&launch.state->takers[lane_number()],
                                                      KERNEL_FREE, launch.token) == KERNEL_FREE);
        held |= taken;
        return taken;
    }

    DEVICE uint32_t microseconds_waited() {
        uint64_t nanoseconds;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
        const uint32_t now = __shfl_sync(WHOLE_WARP, uint32_t(nanoseconds / 1000), 0) | 1;
        if (lane_number() == 0 && !kept().waiting_since)
            kept().waiting_since = now;
        __syncwarp();
        return now - kept().waiting_since;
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
            DeviceWord(launch.state->takers[lane_number()])
                .store(KERNEL_FREE, memory_order_relaxed);
        __threadfence(); // before this warp is counted as gone
        __syncwarp();
        held = 0;
        gave_back = true;
        return 0;
    }

    // For a warp with nothing left to do. The last one gets what others have given back, and
    // calls this again when it has done that.
    DEVICE uint32_t leave() {
        held = 0;
        if (is_last)
            return 0;
        uint32_t done = gave_back ? GAVE_BACK + 1 : 1;
        if (lane_number() == 0)
            done += atomicAdd(&launch.state->warps_done, done);
        done = __shfl_sync(WHOLE_WARP, done, 0);
        is_last = done % GAVE_BACK == launch.shares;
        if (!RARELY(is_last && done >= GAVE_BACK))
            return 0;
        __threadfence();
        return take((1U << launch.shares) - 1);
    }

    // By the last warp, once it has advanced the counters, which all have stopped reading.
    DEVICE void finish_launch(uint32_t collectives) const {
        if (lane_number() < launch.shares)
            launch.state->takers[lane_number()] = KERNEL_FREE;
        if (lane_number())
            return;
        launch.state->warps_done = 0;
        launch.state->collectives = collectives;
        launch.state->launches = kept().launches + 1;
        SystemWord(launch.status->finished).store(kept().launches + 1, memory_order_relaxed);
        launch.state->owner = KERNEL_FREE;
    }
};
