// What all kernels that run a program share: recording calls and faults, checking headers, and
// barriers.
//
// Accesses to one line of host memory go there one after another, unless they are one
// instruction's. So a warp's threads share out the words of a header or of a call log entry.
#pragma once

#undef NDEBUG
#include <cassert>
#include <cuda/atomic>

#include "exec/cuda/kernel.h"
#include "exec/task.h"

using SystemWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;
using DeviceWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;
using cuda::memory_order_acquire;
using cuda::memory_order_relaxed;
using cuda::memory_order_release;

#define DEVICE __device__ __forceinline__
// Moves the code out of the way: a short kernel waits for its instructions as it does for data.
#define RARELY(condition) __builtin_expect(bool(condition), false)
#define KERNEL(registers) extern "C" __global__ __maxnreg__(registers) void

constexpr uint32_t WHOLE_WARP = ~0U;
constexpr uint32_t VEC_BYTES = sizeof(uint4);
constexpr uint32_t POLLS_BETWEEN_CHECKS = 64; // for an abort, and for a peer that has gone
constexpr uint32_t SMALL_SLOTS = 1 << LINK_SMALL_SLOTS_LOG2;
constexpr uint32_t SPARE_ROOM = 2; // slots known free beyond another call like this one

// Every thread, before it touches any memory but its arguments and its block's. No kernel lets the
// next one start early: programs written for NCCL may read the output without such a wait.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 10 * KERNEL_EARLY_START_FROM
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// threadIdx.x, read anew each time. Else the compiler holds all that follows from it in registers.
DEVICE uint32_t thread_number() {
    uint32_t number;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
    return number;
}

DEVICE uint32_t lane_number() {
    return thread_number() % KERNEL_WARP;
}

// For a sync warp: 1 if it was the prefetch warp.
DEVICE uint32_t sync_warp_number() {
    return thread_number() >= KERNEL_WARP;
}

DEVICE uint32_t copy_thread_number() {
    return thread_number() - KERNEL_WARP;
}

DEVICE uint32_t thread_count() {
    uint32_t count;
    asm volatile("mov.u32 %0, %%ntid.x;" : "=r"(count));
    return count;
}

DEVICE uint8_t *shuffle_pointer(const uint8_t *pointer, uint32_t from) {
    return reinterpret_cast<uint8_t *>(
        __shfl_sync(WHOLE_WARP, reinterpret_cast<uintptr_t>(pointer), from));
}

DEVICE uint64_t *counters_of(const kernel_launch &launch) {
    return reinterpret_cast<uint64_t *>(launch.state + 1);
}

DEVICE void advance_counter(const kernel_launch &launch, uint32_t counter, uint64_t slots) {
    atomicAdd(reinterpret_cast<unsigned long long *>(&counters_of(launch)[counter]), slots);
}

DEVICE DeviceWord room_of(const kernel_launch &launch, uint32_t counter) {
    return DeviceWord(reinterpret_cast<uint32_t *>(counters_of(launch) + launch.counters)[counter]);
}

// Nothing keeps a bulk ring's room current, so it would seem right whenever the sequence wraps.
DEVICE bool is_prefetched(uint32_t counter) {
    return link_slots(counter / 2 % LINK_CHANNELS) == SMALL_SLOTS;
}

// Whether the prefetch warp saw the slot free. Writes cannot overtake the load they depend on.
DEVICE bool has_room(uint32_t room, uint32_t sequence) {
    return room - sequence - 1 < SMALL_SLOTS;
}

// For places that others write again and again.
DEVICE uint4 load_coherent(const uint8_t *from) {
    uint4 vec;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(vec.x), "=r"(vec.y), "=r"(vec.z), "=r"(vec.w)
                 : "l"(from)
                 : "memory");
    return vec;
}

// For a whole warp, of which some threads name a small ring that the program sends `slots` on.
// Where room is running out it saves how far the ring is free, so that the next kernel can start to
// write without first asking host memory. It is right whether or not the counter has advanced.
DEVICE void prefetch_room(const kernel_launch &launch, const uint8_t *ring, uint32_t counter,
                          uint32_t slots) {
    const uint32_t place = threadIdx.x % SMALL_SLOTS;
    uint64_t next = 0;
    if (ring) {
        next = __ldcg(reinterpret_cast<unsigned long long *>(&counters_of(launch)[counter]));
        uint32_t room = room_of(launch, counter).load(memory_order_relaxed);
        if (has_room(room, uint32_t(next) + 2 * min(slots, SMALL_SLOTS) + SPARE_ROOM))
            ring = nullptr;
    }
    for (uint32_t left = __ballot_sync(WHOLE_WARP, ring != nullptr); left; left &= left - 1) {
        const uint32_t asker = __ffs(left) - 1;
        const uint64_t sequence = __shfl_sync(WHOLE_WARP, next, asker) + place;
        uint8_t *head = shuffle_pointer(ring, asker);
        uint32_t freed =
            SystemWord(*reinterpret_cast<uint32_t *>(
                           head + link_freed_at(link_place(LINK_COLLECTIVE_SMALL, sequence))))
                .load(memory_order_relaxed);
        uint32_t taken = __ballot_sync(
            WHOLE_WARP, int32_t(freed - link_lap(LINK_COLLECTIVE_SMALL, sequence)) < 0);
        if (threadIdx.x % KERNEL_WARP == asker)
            room_of(launch, counter)
                .store(uint32_t(next) + __ffs(taken | 1 << SMALL_SLOTS) - 1, memory_order_relaxed);
    }
}

DEVICE bool is_aborted(const kernel_launch &launch) {
    return SystemWord(launch.status->abort).load(memory_order_relaxed);
}

// Records the fault, and holds the stream until the application aborts.
DEVICE void fail(const kernel_launch &launch, exec_fault fault) {
    if (atomicExch(&launch.state->faulted, 1) == 0) {
        launch.status->fault.own = fault.own;
        launch.status->fault.other = fault.other;
        launch.status->fault.peer = fault.peer;
        SystemWord(launch.status->fault.kind).store(fault.kind, memory_order_release);
    }
    while (!is_aborted(launch))
        __nanosleep(20000);
}

DEVICE bool is_ready(const exec_end &end) {
    return !end.awaited || SystemWord(*end.awaited).load(memory_order_acquire) == end.awaited_value;
}

// For a whole warp, whose task is not ready. What a peer published before it went is still good.
DEVICE bool must_halt(const kernel_launch &launch, const link_signature &signature,
                      const exec_end *end) {
    if (end && end->awaited) {
        bool gone = SystemWord(exec_gone(launch.status)[end->peer]).load(memory_order_acquire);
        if (!is_ready(*end)) {
            exec_record_wait(launch.status, signature, end->peer);
            if (gone)
                fail(launch, {signature, {}, end->peer, EXEC_PEER_GONE});
        }
    }
    return __any_sync(WHOLE_WARP, is_aborted(launch));
}

static_assert(sizeof(link_header) == 2 * VEC_BYTES && 2 * PLAN_FAN_MAX <= KERNEL_WARP,
              "two threads for the header of each source, and of each destination");

// The end that this thread and its neighbour look after, among those of `count` threads from
// `first`. Its `data` is NULL if there is none, or if it is no slot.
DEVICE exec_end end_for_pair(const exec_end &end, uint32_t first, uint32_t count) {
    const uint32_t owner = first + lane_number() / 2;
    exec_end shared{};
    uint8_t *data = shuffle_pointer(end.awaited ? end.data : nullptr, owner);
    shared.data = lane_number() / 2 < count ? data : nullptr;
    shared.sequence = __shfl_sync(WHOLE_WARP, end.sequence, owner);
    shared.peer = __shfl_sync(WHOLE_WARP, end.peer, owner);
    shared.packs = __shfl_sync(WHOLE_WARP, end.packs, owner);
    return shared;
}

// For the sync warp, whose threads from `first` have the sources and then the destinations. The
// data moves meanwhile, which hides the trip to host memory. If a header is wrong, nothing is
// published and the stream is held, so nobody sees what the copy threads made of it.
DEVICE bool write_and_check_headers(const kernel_launch &launch, const link_signature &signature,
                                    uint32_t collective, uint32_t bytes, const exec_end &end,
                                    uint32_t first, uint32_t sources, uint32_t destinations) {
    const link_signature stamped = exec_stamped(signature, collective);
    const uint32_t half = lane_number() % 2;
    const exec_end in = end_for_pair(end, first, sources);
    uint4 halves[2] = {};
    if (in.data)
        halves[0] = load_coherent(in.data - sizeof(link_header) + half * VEC_BYTES);

    const exec_end out = end_for_pair(end, first + sources, destinations);
    if (out.data) {
        const link_header header = exec_header_for(&stamped, bytes, &out);
        uint4 vecs[2];
        memcpy(vecs, &header, sizeof header);
        __stwb(reinterpret_cast<uint4 *>(exec_header_at(&out)) + half, half ? vecs[1] : vecs[0]);
    }

    halves[1] = {__shfl_down_sync(WHOLE_WARP, halves[0].x, 1),
                 __shfl_down_sync(WHOLE_WARP, halves[0].y, 1),
                 __shfl_down_sync(WHOLE_WARP, halves[0].z, 1), 0};
    exec_fault_kind fault = EXEC_NO_FAULT;
    if (in.data && !half) {
        const link_header due = exec_header_for(&stamped, bytes, &in);
        link_header header;
        memcpy(&header, halves, sizeof header);
        if ((fault = exec_header_check(&due, in.packs, &header)))
            fail(launch, {signature, exec_unstamped(header.signature), in.peer, uint32_t(fault)});
    }
    return !__any_sync(WHOLE_WARP, fault);
}

// Freeing a slot needs no fence: every load from it has fed a store before the barrier.
DEVICE void release(const exec_end &end, bool source) {
    if (end.released && source)
        SystemWord(*end.released).store(end.released_value, memory_order_relaxed);
    else if (end.released)
        SystemWord(*end.released).store(end.released_value, memory_order_release);
}

// Before a block's first write to a ring. What a progress thread would send is stopped by the
// links, which spares a trip to the host.
DEVICE uint32_t must_not_write(const kernel_launch &launch) {
    return launch.writes_to_peers ? SystemWord(launch.status->abort).load(memory_order_relaxed) : 0;
}

// One thread of a block that has found the communicator in other hands.
DEVICE void refuse_launch(const kernel_launch &launch, const link_signature &signature,
                          uint32_t owner) {
    assert((owner != KERNEL_DESTROYED || !launch.captured) &&
           "Braid: this graph's communicator was destroyed or aborted");
    if (owner >= KERNEL_FIRST_TOKEN)
        fail(launch, {signature, {}, 0, EXEC_OVERLAPPED});
}

// The first block's prefetch warp. It keeps its own count of launches, since finish_launch may
// already have run.
template <class SignatureOf>
DEVICE void write_call_log(const kernel_launch &launch, uint32_t calls, SignatureOf signature_of) {
    const uint32_t lane = threadIdx.x % KERNEL_WARP;
    exec_log_position log_position = launch.state->log_position;
    const uint32_t number = launch.state->logged + 1;
    // Early, since the first release of a slot waits for all earlier writes to the host.
    if (lane == 0)
        SystemWord(launch.status->started).store(number, memory_order_relaxed);
    for (uint32_t call = 0; call < calls; call++)
        exec_call_log_add(launch.status, &log_position, number, signature_of(call), lane,
                          KERNEL_WARP);
    __syncwarp();
    if (lane == 0) {
        launch.state->logged = number;
        launch.state->log_position = log_position;
    }
}

// Closes the communicator to later kernels. A small kernel may have let go of it already.
DEVICE void halt(const kernel_launch &launch) {
    if (atomicCAS(&launch.state->owner, launch.token, KERNEL_HALTED) == KERNEL_FREE)
        atomicCAS(&launch.state->owner, KERNEL_FREE, KERNEL_HALTED);
}

// __syncthreads_and on a named barrier, which threads reach from different code.
template <int BARRIER> DEVICE bool barrier_and(uint32_t threads, bool go_on) {
    uint32_t all;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, %3, %2, p; "
                 "selp.u32 %0, 1, 0, p; }"
                 : "=r"(all)
                 : "r"(uint32_t{go_on}), "r"(threads), "n"(BARRIER)
                 : "memory");
    return all;
}

// For the copy threads and one sync warp.
DEVICE bool block_sync_and(bool go_on) {
    return barrier_and<1>(thread_count() - KERNEL_WARP, go_on);
}

DEVICE bool copy_sync_and(bool go_on) {
    return barrier_and<2>(blockDim.x - KERNEL_HELPERS, go_on);
}

// A block's first warp is its sync warp, and its last the prefetch warp. The rest are copy threads.
DEVICE bool is_prefetch_warp() {
    return threadIdx.x >= blockDim.x - KERNEL_WARP;
}
