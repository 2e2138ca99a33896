// The kernels that run a small program: the same steps, slots and arithmetic as any program's, with
// as few trips to memory, one after another, as can be. Every warp works out its own addresses, so
// the sync warp only says when.
#pragma once

#include "exec/cuda/norm.cuh"
#include "exec/cuda/shares.cuh"
#include "exec/cuda/small_kernel.h"

static_assert(SMALL_VECS * KERNEL_COPY_THREADS * VEC_BYTES == LINK_SMALL_PAYLOAD,
              "one pass moves a slot");

DEVICE uint32_t counter_of_ring(const small_program &small, uint32_t ring) {
    plan_port port{0, uint16_t(ring / 2), uint8_t(small.channel), uint8_t(ring % 2)};
    return exec_counter_of(&port);
}

// Each thread of a warp holds one ring's counter.
DEVICE uint64_t load_counters(const kernel_launch &launch, const small_program &small) {
    uint32_t counter = counter_of_ring(small, threadIdx.x % KERNEL_WARP);
    return counter < launch.counters ? counters_of(launch)[counter] : 0;
}

DEVICE uint32_t chunk_bytes(const small_program &small, const small_step &step, uint32_t chunk) {
    uint32_t before = chunk * small.chunk_bytes;
    return step.bytes > before ? min(step.bytes - before, small.chunk_bytes) : 0;
}

// Where the copy threads go on, when the block turns to another share.
struct SmallTurn {
    uint32_t step, chunk;
};

struct SmallSyncWarp {
    const kernel_launch &launch;
    const small_program &small;
    const uint32_t lane = threadIdx.x;
    const uint32_t aborted = must_not_write(launch); // the longest trip starts first
    const bool is_message = small.signature.words[1] & EXEC_SIGNATURE_MESSAGE;
    const uint64_t counters = load_counters(launch, small);
    const uint32_t collectives = launch.state->collectives;
    const uint32_t counter = counter_of_ring(small, lane);
    const uint32_t rooms =
        counter < launch.counters ? room_of(launch, counter).load(memory_order_relaxed) : 0;
    // Each thread looks after one end of the small program, through all the steps.
    const small_end own = small.ends[min(lane, small.end_count - 1U)];
    const bool is_slot = lane < small.end_count && own.ring != SMALL_BUFFER;
    Shares shares{launch, is_message};
    uint32_t steps_done = 0; // each thread counts those of one share
    bool halts = false;

    // False if the block halts, or should look at its other shares.
    DEVICE bool await(const exec_end &end, bool ready, uint32_t share) {
        for (uint32_t polls = 1; !__all_sync(WHOLE_WARP, ready = ready || is_ready(end)); polls++) {
            if (polls % POLLS_BETWEEN_CHECKS)
                continue;
            halts = must_halt(launch, small.signature, end);
            shares.reconsider();
            if (halts || shares.held != 1U << share)
                return false;
        }
        return true;
    }

    // Until the share is done, or a barrier with the copy threads has given false.
    DEVICE void run_share(uint32_t share, SmallTurn turn) {
        const uint64_t sequence =
            __shfl_sync(WHOLE_WARP, counters, own.ring) + own.first + turn.chunk;
        const bool known_free =
            has_room(__shfl_sync(WHOLE_WARP, rooms, own.ring), sequence) && own.ring % 2;
        const exec_end slot =
            exec_slot_of(own.at, LINK_COLLECTIVE_SMALL, own.ring % 2, own.ring / 2, sequence);
        for (const small_step *step = &small.steps[turn.step];; step++) {
            uint32_t index = lane - step->first_end;
            exec_end end =
                is_slot && index < step->sources + step->destinations ? slot : exec_end{};
            if (!block_sync_and(!halts && shares.held && await(end, known_free, share)))
                return;
            halts = !block_sync_and(write_and_check_headers(
                launch, small.signature, collectives, chunk_bytes(small, *step, turn.chunk), end,
                step->first_end, step->sources, step->destinations));
            if (halts)
                return;
            release(end, index < step->sources);
            shares.may_give_back = false;
            steps_done += lane == share;
            if (step->is_last)
                break;
        }
        shares.held &= ~(1U << share);
    }

    DEVICE void finish() const {
        if (is_slot && own.slots)
            advance_counter(launch, counter_of_ring(small, own.ring), own.slots);
        shares.finish_launch(collectives + !is_message);
    }

    // After each turn, one more barrier tells the copy threads whether another follows.
    DEVICE void run(SmallTurn &next) {
        uint32_t share = blockIdx.x;
        SmallTurn turn{small.first_steps[share], small.chunks[share]};
        halts = !shares.enter(small.signature) || __any_sync(WHOLE_WARP, aborted);
        for (;;) {
            run_share(share, turn);
            if (halts || (!shares.held && !shares.leave()))
                break;
            share = shares.after(share);
            turn = {small.first_steps[share] + __shfl_sync(WHOLE_WARP, steps_done, share),
                    small.chunks[share]};
            if (lane == 0)
                next = turn;
            block_sync_and(true);
        }
        if (halts)
            halt(launch);
        else if (shares.is_last)
            finish();
        block_sync_and(false);
    }
};

template <class Element, bool NORMALISES> struct SmallCopyThread {
    static constexpr uint32_t AT_ONCE = 4; // sources whose loads are in flight together
    static constexpr uint32_t STRIDE = KERNEL_COPY_THREADS * VEC_BYTES;

    const small_program &program;
    uint32_t chunk, offset, counters;
    uint32_t bytes = 0;
    uint4 vecs[AT_ONCE][SMALL_VECS];
    uint4 residuals[SMALL_VECS], weights[SMALL_VECS];
    uint32_t row_starts[SMALL_VECS]; // in vectors

    DEVICE uint8_t *place_of(const small_end &end) const {
        if (end.ring == SMALL_BUFFER)
            return end.at + chunk * program.chunk_bytes + offset;
        uint32_t sequence = __shfl_sync(WHOLE_WARP, counters, end.ring) + end.first + chunk;
        return end.at + offset +
               link_payload_at(LINK_COLLECTIVE_SMALL, link_place(LINK_COLLECTIVE_SMALL, sequence));
    }

    // Loads vectors [from, to) of the sources of the given kinds, among the first AT_ONCE.
    DEVICE void load(const small_end *ends, uint32_t count, bool buffers, bool slots,
                     uint32_t from = 0, uint32_t to = SMALL_VECS) {
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            if (i >= count || !(ends[i].ring == SMALL_BUFFER ? buffers : slots))
                continue;
            const uint8_t *place = place_of(ends[i]);
#pragma unroll
            for (uint32_t p = from; p < to; p++)
                if (offset + p * STRIDE < bytes)
                    vecs[i][p] = load_coherent(place + p * STRIDE);
        }
    }

    // Leaves the sum in the first source's vector.
    DEVICE void sum(const small_end *ends, uint32_t sources, uint32_t p) {
        Floats<Element> totals;
        for (uint32_t first = 0; first < sources; first += AT_ONCE) {
            if (first)
                load(ends + first, sources - first, true, true, p, p + 1);
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE && first + i < sources; i++)
                totals = first + i ? totals.plus(vecs[i][p]) : totals.of(vecs[i][p]);
        }
        vecs[0][p] = totals.rounded();
    }

    DEVICE void store(uint8_t *to) const {
#pragma unroll
        for (uint32_t p = 0; p < SMALL_VECS; p++)
            if (offset + p * STRIDE < bytes)
                __stwb(reinterpret_cast<uint4 *>(to + p * STRIDE), vecs[0][p]);
    }

    DEVICE uint4 *residual_of(const uint8_t *output, uint32_t p) const {
        return reinterpret_cast<uint4 *>(program.norm.residual + (output - program.output) +
                                         p * STRIDE);
    }

    DEVICE void load_for_norm(const uint8_t *output) {
#pragma unroll
        for (uint32_t p = 0; p < SMALL_VECS; p++) {
            if (offset + p * STRIDE >= bytes)
                continue;
            uint32_t in_row = (offset + p * STRIDE) % program.norm.row_bytes;
            residuals[p] = *residual_of(output, p);
            weights[p] = *reinterpret_cast<const uint4 *>(program.norm.weight + in_row);
            row_starts[p] = (offset + p * STRIDE - in_row) / VEC_BYTES;
        }
    }

    DEVICE static float *squares() {
        __shared__ float of_vecs[LINK_SMALL_PAYLOAD / VEC_BYTES];
        return of_vecs;
    }

    DEVICE void add_residuals(const uint8_t *output) {
#pragma unroll
        for (uint32_t p = 0; p < SMALL_VECS; p++) {
            if (offset + p * STRIDE >= bytes)
                continue;
            squares()[(offset + p * STRIDE) / VEC_BYTES] =
                Norm<Element>::add(vecs[0][p], residuals[p]);
            *residual_of(output, p) = residuals[p];
        }
    }

    DEVICE void normalise(uint8_t *output) {
        Norm<Element>::make_factors(program.norm, squares(), bytes);
#pragma unroll
        for (uint32_t p = 0; p < SMALL_VECS; p++)
            if (offset + p * STRIDE < bytes)
                vecs[0][p] =
                    Norm<Element>::scale(residuals[p], weights[p], squares()[row_starts[p]]);
        store(output);
    }

    DEVICE void run_share(uint32_t first_step) {
        for (const small_step *step = &program.steps[first_step];; step++) {
            const small_end *ends = &program.ends[step->first_end];
            bytes = chunk_bytes(program, *step, chunk);
            load(ends, step->sources, true, false); // the user's buffers need not wait
            uint8_t *rows =
                NORMALISES && step->last_touch ? place_of(ends[step->last_touch - 1]) : nullptr;
            if (rows)
                load_for_norm(rows);
            if (!block_sync_and(true))
                return;
            load(ends, step->sources, false, true);
#pragma unroll
            for (uint32_t p = 0; p < SMALL_VECS; p++)
                if (step->sources > 1 && p * STRIDE < bytes)
                    sum(ends, step->sources, p);
#pragma unroll 1
            for (uint32_t i = step->sources; i < step->sources + step->destinations; i++)
                if (!NORMALISES || i + 1 != step->last_touch)
                    store(place_of(ends[i]));
            if (rows)
                add_residuals(rows);
            if (!block_sync_and(true))
                return;
            if (rows)
                normalise(rows);
            if (step->is_last)
                return;
        }
    }

    DEVICE void run(const SmallTurn &next) {
        for (uint32_t first_step = program.first_steps[blockIdx.x];;) {
            run_share(first_step);
            if (!block_sync_and(true))
                return;
            first_step = next.step;
            chunk = next.chunk;
        }
    }
};

template <class Element, bool NORMALISES>
DEVICE void run_small(const kernel_launch &launch, const small_program &small) {
    __shared__ SmallTurn next;
    uint32_t lane = threadIdx.x % KERNEL_WARP;
    await_previous_kernel();
    if (threadIdx.x < KERNEL_WARP) {
        SmallSyncWarp{launch, small}.run(next);
    } else if (!is_prefetch_warp()) {
        SmallCopyThread<Element, NORMALISES>{small, small.chunks[blockIdx.x],
                                             (threadIdx.x - KERNEL_WARP) * VEC_BYTES,
                                             uint32_t(load_counters(launch, small))}
            .run(next);
    } else if (blockIdx.x == 0) {
        write_call_log(launch, 1, [&](uint32_t) { return small.signature; });
        const small_end &end = small.ends[min(lane, small.end_count - 1U)];
        bool sends = lane < small.end_count && end.slots && end.ring % 2;
        prefetch_room(launch, sends ? end.at : nullptr, counter_of_ring(small, end.ring),
                      end.slots);
    }
}

#define SMALL_KERNEL(name, registers, Element, normalises)                                         \
    KERNEL(registers)                                                                              \
    name(const __grid_constant__ kernel_launch launch,                                             \
         const __grid_constant__ small_program small) {                                            \
        run_small<Element, normalises>(launch, small);                                             \
    }

SMALL_KERNEL(braid_small_float32, 64, float, false)
SMALL_KERNEL(braid_small_float16, 64, __half, false)
SMALL_KERNEL(braid_small_bfloat16, 64, __nv_bfloat16, false)
SMALL_KERNEL(braid_small_norm_float32, 96, float, true)
SMALL_KERNEL(braid_small_norm_float16, 96, __half, true)
SMALL_KERNEL(braid_small_norm_bfloat16, 96, __nv_bfloat16, true)
