// The kernel that runs a program. Workers are dealt into a share for each sync warp, and blocks
// never wait for each other. A sync warp has a thread for each end of a task, which waits for its
// slot and hands it on. The block's copy threads move the data between two barriers.
//
// Ordering: the sync warp acquires a slot's word at system scope, and the barrier extends that to
// the copy threads; the second barrier puts their writes before the sync warp's release.
#include "exec/cuda/extras.cuh"
#include "exec/cuda/small_kernel.cuh"
#include "exec/cuda/turns.cuh"

namespace {

static_assert(2 * PLAN_FAN_MAX <= KERNEL_WARP, "a thread for each end of a task");

enum Verdict { GO_ON, DONE, HALT };

struct SyncWarp {
    const kernel_launch &launch;
    exec_program *program;
    uint32_t share; // has a worker in every `launch.shares`, from this one
    Shares shares{launch, share, !program->collectives};
    uint32_t turn = share; // the worker whose task is at hand
    uint32_t waiting = 0;  // workers of this warp with tasks left
    uint32_t collectives = launch.state->collectives;

    __device__ exec_worker *worker() const {
        return &EXEC_ARRAY(program, exec_worker, workers)[turn];
    }

    __device__ void add_workers(uint32_t new_shares) {
        for (uint32_t left = new_shares; left; left &= left - 1)
            waiting += (program->worker_count + launch.shares - __ffs(left)) / launch.shares;
    }

    __device__ void pass_turn() {
        turn += launch.shares;
        if (turn >= program->worker_count)
            turn = share = shares.after(share);
    }

    __device__ Verdict enter() {
        if (!shares.enter(EXEC_ARRAY(program, exec_call, calls)->signature))
            return HALT;
        return shares.held ? GO_ON : DONE;
    }

    // Goes round the warp's workers until one has every slot that its task needs.
    __device__ Verdict find_task(exec_task &task, exec_end &end) {
        if (!waiting)
            return DONE;
        // Workers that another warp has too may change under one that does not hold them.
        if (!shares.has_entered && (!__isShared(program) || launch.shares > gridDim.x))
            if (Verdict verdict = enter(); verdict != GO_ON)
                return verdict;
        for (uint32_t polls = 0, round = 0;; pass_turn()) {
            round += turn == shares.first();
            if (worker()->lane == EXEC_NO_LANE)
                continue;
            task = exec_task_of(program, worker());
            end = lane_number() < task.step->sources + task.step->destinations
                      ? exec_end_of(program, counters_of(launch), &task, lane_number())
                      : exec_end{};
            if (!shares.has_entered)
                if (Verdict verdict = enter(); verdict != GO_ON)
                    return verdict;
            bool ready =
                end.awaited && lane_number() >= task.step->sources && is_prefetched(end.counter) &&
                has_room(room_of(launch, end.counter).load(memory_order_relaxed), end.sequence);
            do {
                ready = ready || is_ready(end);
                if (__all_sync(WHOLE_WARP, ready))
                    return GO_ON;
            } while (waiting == 1 && ++polls % POLLS_BETWEEN_CHECKS);
            if (waiting > 1 && round % POLLS_BETWEEN_CHECKS != POLLS_BETWEEN_CHECKS - 1)
                continue;
            if (must_halt(launch, task.call->signature, &end))
                return HALT;
            add_workers(shares.reconsider());
            if (!shares.held)
                return DONE;
        }
    }

    // DONE only once the warp has left.
    __device__ Verdict next_task(exec_task &task, exec_end &end) {
        for (;;) {
            Verdict verdict = find_task(task, end);
            if (verdict != DONE || !shares.leave())
                return verdict;
            waiting = 0;
            add_workers(shares.held);
            turn = share = shares.first();
        }
    }

    __device__ static void describe(const exec_task &task, const exec_end &end, Work &work) {
        uint32_t slots = __ballot_sync(WHOLE_WARP, end.awaited != nullptr);
        uint32_t scaled = __ballot_sync(WHOLE_WARP, end.scaled);
        const bool is_whole = __all_sync(
            WHOLE_WARP, (reinterpret_cast<uintptr_t>(end.data) | task.bytes) % VEC_BYTES == 0);
        work.data[lane_number()] = end.data;
        if (lane_number())
            return;
        work.slots = slots;
        work.scaled = scaled;
        work.bytes = task.bytes;
        work.sources = task.step->sources;
        work.destinations = task.step->destinations;
        work.type = task.call->arithmetic.type;
        work.reduce_op = task.call->arithmetic.reduce_op;
        work.divisor = task.step->finishes ? task.call->arithmetic.divisor : 0;
        work.arithmetic = &task.call->arithmetic;
        const bool copies = work.sources == 1 && !scaled && !work.divisor;
        work.is_simple = is_whole && (copies || exec_sums_floats(work.arithmetic));
    }

    __device__ void hand_on(const exec_task &task, const exec_end &end) {
        release(end, lane_number() < task.step->sources);
        __syncwarp();
        if (lane_number() == 0)
            exec_worker_advance(program, worker());
        __syncwarp();
        shares.may_give_back = false;
        waiting -= worker()->lane == EXEC_NO_LANE;
        pass_turn();
    }

    __device__ void finish() const {
        if (!shares.is_last)
            return;
        const exec_port *ports = EXEC_ARRAY(program, exec_port, ports);
        for (uint32_t p = lane_number(); p < program->port_count; p += KERNEL_WARP)
            advance_counter(launch, exec_counter_of(&ports[p].plan), ports[p].slots);
        shares.finish_launch(collectives + program->collectives);
    }
};

// After the copy threads. A packed slot's length is known only now.
DEVICE void finish_extras(const kernel_launch &launch, const exec_task &task, const exec_end &end,
                          const Extras &extras, bool sound) {
    if (!sound && lane_number() == extras.unsound)
        fail(launch, {task.call->signature, {}, end.peer, EXEC_BAD_SLOT});
    if (sound && end.packs && lane_number() >= task.step->sources && extras.length)
        __stwb(reinterpret_cast<uint4 *>(end.data) - 1,
               make_uint4(end.sequence, extras.length, end.packs, 0));
}

// False if the warp must halt.
template <bool EXTRAS>
DEVICE bool run_task(const SyncWarp &sync_warp, const exec_task &task, const exec_end &end,
                     Turns &turns, Extras *extras) {
    const kernel_launch &launch = sync_warp.launch;
    if (!turns.begin())
        return false;
    if (!block_sync_and(true)) {
        turns.end(false);
        return false;
    }
    const bool expected = write_and_check_headers(
        launch, task.call->signature, sync_warp.collectives + task.call->earlier, task.bytes, end,
        0, task.step->sources, task.step->destinations);
    const bool go_on = block_sync_and(expected);
    turns.end(go_on);
    if (EXTRAS && expected)
        finish_extras(launch, task, end, *extras, go_on);
    return go_on;
}

template <bool EXTRAS>
DEVICE void run_sync_warp(SyncWarp sync_warp, Turns &turns, Work &work, Extras *extras) {
    sync_warp.add_workers(sync_warp.shares.held);
    for (;;) {
        exec_task task;
        exec_end end;
        const Verdict verdict = sync_warp.next_task(task, end);
        if (verdict == DONE)
            return sync_warp.finish();
        if (verdict == GO_ON) {
            SyncWarp::describe(task, end, work);
            if (EXTRAS)
                describe_extras(sync_warp.launch, sync_warp.program, task, end, work, *extras);
        }
        if (verdict == HALT || !run_task<EXTRAS>(sync_warp, task, end, turns, extras))
            return halt(sync_warp.launch);
        sync_warp.hand_on(task, end);
    }
}

DEVICE void run_prefetch_warp(const kernel_launch &launch, const exec_program *program) {
    if (blockIdx.x)
        return;
    write_call_log(launch, program->call_count, [&](uint32_t call) {
        return EXEC_ARRAY(program, exec_call, calls)[call].signature;
    });
    for (uint32_t first = 0; first < program->port_count; first += KERNEL_WARP) {
        uint32_t index = first + threadIdx.x % KERNEL_WARP;
        const exec_port &port =
            EXEC_ARRAY(program, exec_port, ports)[min(index, program->port_count - 1)];
        uint32_t counter = exec_counter_of(&port.plan);
        bool sends = index < program->port_count && port.plan.sends && is_prefetched(counter);
        prefetch_room(launch, sends ? port.ring : nullptr, counter, uint32_t(port.slots));
    }
}

// It begins with a barrier, so the block may still be writing the program.
template <bool EXTRAS> DEVICE void run(const kernel_launch &launch, exec_program *program) {
    __shared__ Turns turns;
    __shared__ Work works[KERNEL_SYNC_WARPS];
    Extras *extras = nullptr;
    Workspace *workspace = nullptr;
    if constexpr (EXTRAS) {
        __shared__ Extras of_each[KERNEL_SYNC_WARPS];
        __shared__ Workspace of_both;
        extras = of_each;
        workspace = &of_both;
    }
    if (threadIdx.x == 0)
        turns = {Turns::NOBODY, blockIdx.x + gridDim.x < launch.shares ? 2U : 1U};
    __syncthreads();
    await_previous_kernel();
    if (is_prefetch_warp())
        run_prefetch_warp(launch, program);
    if (threadIdx.x < KERNEL_WARP || is_prefetch_warp()) {
        const uint32_t own = sync_warp_number(), share = blockIdx.x + own * gridDim.x;
        if (share >= launch.shares)
            return;
        run_sync_warp<EXTRAS>({launch, program, share}, turns, works[own], extras + EXTRAS * own);
        return turns.leave();
    }
    // This overlaps the sync warps' first look at the slots.
    bool go_on = threadIdx.x != KERNEL_WARP || !must_not_write(launch);
    while (block_sync_and(go_on)) {
        const uint32_t whose = turns.whose();
        if constexpr (EXTRAS) {
            if (!combine_with_extras(works[whose], extras[whose], *workspace, copy_thread_number()))
                return;
        } else {
            combine(works[whose], copy_thread_number());
            if (!block_sync_and(true))
                return;
        }
    }
}

template <uint32_t BYTES> struct Argument { uint4 vecs[BYTES / VEC_BYTES]; };

template <bool EXTRAS, uint32_t BYTES>
DEVICE void run_argument(const kernel_launch &launch, const Argument<BYTES> &argument) {
    __shared__ Argument<BYTES> copy;
    // One address for each warp at a time: constant memory serves a warp's addresses one by one.
    for (uint32_t i = threadIdx.x / KERNEL_WARP; i < launch.bytes / VEC_BYTES;
         i += KERNEL_THREADS / KERNEL_WARP)
        if (threadIdx.x % KERNEL_WARP == 0)
            copy.vecs[i] = argument.vecs[i];
    run<EXTRAS>(launch, reinterpret_cast<exec_program *>(&copy));
}

} // namespace

KERNEL(72)
braid_run_1k(const __grid_constant__ kernel_launch launch,
             const __grid_constant__ Argument<KERNEL_1K_BYTES> program) {
    run_argument<false>(launch, program);
}

KERNEL(72)
braid_run_4k(const __grid_constant__ kernel_launch launch,
             const __grid_constant__ Argument<KERNEL_4K_BYTES> program) {
    run_argument<false>(launch, program);
}

KERNEL(72) braid_run_stored(const __grid_constant__ kernel_launch launch, exec_program *program) {
    run<false>(launch, program);
}

KERNEL(96)
braid_run_extras(const __grid_constant__ kernel_launch launch,
                 const __grid_constant__ Argument<KERNEL_4K_BYTES> program) {
    run_argument<true>(launch, program);
}

KERNEL(96)
braid_run_extras_stored(const __grid_constant__ kernel_launch launch, exec_program *program) {
    run<true>(launch, program);
}

// Carries a program that is too large for one argument into device memory, a piece at a time. A
// graph keeps its kernels' arguments, so nothing on the host has to outlive the call.
KERNEL(72)
braid_store(const __grid_constant__ kernel_launch launch,
            const __grid_constant__ Argument<KERNEL_4K_BYTES> piece, uint4 *to) {
    await_previous_kernel();
    if (threadIdx.x < launch.bytes / VEC_BYTES)
        to[threadIdx.x] = piece.vecs[threadIdx.x];
}
