// The kernels that run a brief: the same steps, slots and arithmetic as any program's, with as few
// trips to memory, one after another, as can be. Every warp works out its own addresses, so the
// clerk only says when.
#pragma once

#include "exec/cuda/brief.h"
#include "exec/cuda/norm.cuh"

static_assert(BRIEF_PACKS * KERNEL_MOVERS * PACK == LINK_SMALL_PAYLOAD, "one pass moves a slot");

DEVICE uint32_t counter_of_way(const brief &brief, uint32_t way) {
    plan_port port{0, uint16_t(way / 2), uint8_t(brief.channel), uint8_t(way % 2)};
    return exec_counter_of(&port);
}

// Each thread of a warp holds one way's counter.
DEVICE uint64_t load_counters(const kernel_launch &launch, const brief &brief) {
    uint32_t counter = counter_of_way(brief, threadIdx.x % KERNEL_WARP);
    return counter < launch.counters ? counters_of(launch)[counter] : 0;
}

DEVICE uint32_t chunk_bytes(const brief &brief, const brief_step &step, uint32_t chunk) {
    uint32_t before = chunk * brief.chunk_bytes;
    return step.bytes > before ? min(step.bytes - before, brief.chunk_bytes) : 0;
}

DEVICE void be_brief_clerk(const kernel_launch &launch, const brief &brief) {
    const uint32_t lane = threadIdx.x;
    const uint32_t chunk = brief.chunks[blockIdx.x];
    const uint64_t counters = load_counters(launch, brief);
    const uint32_t collectives = launch.state->collectives;
    const uint32_t counter = counter_of_way(brief, lane);
    const uint32_t rooms =
        counter < launch.counters ? room_of(launch, counter).load(memory_order_relaxed) : 0;
    // Each thread looks after one end of the brief, through all the steps.
    const brief_end own = brief.ends[min(lane, brief.end_count - 1U)];
    const bool is_slot = lane < brief.end_count && own.way != BRIEF_BUFFER;
    uint32_t number = 0;
    bool go_on = __all_sync(WHOLE_WARP, lane || claim(launch, brief.signature, number));
    const uint64_t sequence = __shfl_sync(WHOLE_WARP, counters, own.way) + own.first + chunk;
    const bool roomy = has_room(__shfl_sync(WHOLE_WARP, rooms, own.way), sequence) && own.way % 2;
    const exec_end slot =
        exec_slot_of(own.at, LINK_COLLECTIVE_SMALL, own.way % 2, own.way / 2, sequence);

    for (const brief_step *step = &brief.steps[brief.first_steps[blockIdx.x]];; step++) {
        uint32_t index = lane - step->first_end;
        bool source = index < step->sources;
        exec_end end = is_slot && index < step->sources + step->destinations ? slot : exec_end{};
        bool ready = roomy;
        for (uint32_t polls = 1; go_on && !__all_sync(WHOLE_WARP, ready = ready || is_ready(end));
             polls++)
            go_on = polls % POLLS_BETWEEN_CHECKS || !is_hopeless(launch, brief.signature, end);
        if (step->is_last)
            let_next_kernel_start();
        if (!meet(go_on) ||
            !meet(do_headers(launch, brief.signature, collectives, chunk_bytes(brief, *step, chunk),
                             end, step->first_end, step->sources, step->destinations)))
            return halt(launch);
        release(end, source);
        if (step->is_last)
            break;
    }
    if (!is_last_to_finish(launch, lane))
        return;
    if (is_slot && own.slots)
        advance_counter(launch, counter_of_way(brief, own.way), own.slots);
    if (lane == 0)
        sign_off(launch, number,
                 collectives + !(brief.signature.words[1] & EXEC_SIGNATURE_MESSAGE));
}

template <class Element, bool NORMALISES> struct BriefMover {
    static constexpr uint32_t AT_ONCE = 4; // sources whose loads are in flight together
    static constexpr uint32_t STRIDE = KERNEL_MOVERS * PACK;

    const brief &program;
    uint32_t chunk, offset, counters;
    uint32_t bytes = 0;
    uint4 packs[AT_ONCE][BRIEF_PACKS];
    uint4 residuals[BRIEF_PACKS], weights[BRIEF_PACKS];
    uint32_t row_starts[BRIEF_PACKS]; // in packs

    DEVICE uint8_t *place_of(const brief_end &end) const {
        if (end.way == BRIEF_BUFFER)
            return end.at + chunk * program.chunk_bytes + offset;
        uint32_t sequence = __shfl_sync(WHOLE_WARP, counters, end.way) + end.first + chunk;
        return end.at + offset +
               link_payload_at(LINK_COLLECTIVE_SMALL, link_place(LINK_COLLECTIVE_SMALL, sequence));
    }

    // Loads packs [from, to) of the sources of the given kinds, among the first AT_ONCE.
    DEVICE void load(const brief_end *ends, uint32_t count, bool buffers, bool slots,
                     uint32_t from = 0, uint32_t to = BRIEF_PACKS) {
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            if (i >= count || !(ends[i].way == BRIEF_BUFFER ? buffers : slots))
                continue;
            const uint8_t *place = place_of(ends[i]);
#pragma unroll
            for (uint32_t p = from; p < to; p++)
                if (offset + p * STRIDE < bytes)
                    packs[i][p] = load_coherent(place + p * STRIDE);
        }
    }

    // Leaves the sum in the first source's pack.
    DEVICE void sum(const brief_end *ends, uint32_t sources, uint32_t p) {
        Floats<Element> totals;
        for (uint32_t first = 0; first < sources; first += AT_ONCE) {
            if (first)
                load(ends + first, sources - first, true, true, p, p + 1);
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE && first + i < sources; i++)
                totals = first + i ? totals.plus(packs[i][p]) : totals.of(packs[i][p]);
        }
        packs[0][p] = totals.rounded();
    }

    DEVICE void store(uint8_t *to) const {
#pragma unroll
        for (uint32_t p = 0; p < BRIEF_PACKS; p++)
            if (offset + p * STRIDE < bytes)
                __stwb(reinterpret_cast<uint4 *>(to + p * STRIDE), packs[0][p]);
    }

    DEVICE uint4 *residual_of(const uint8_t *output, uint32_t p) const {
        return reinterpret_cast<uint4 *>(program.norm.residual + (output - program.output) +
                                         p * STRIDE);
    }

    DEVICE void load_for_norm(const uint8_t *output) {
#pragma unroll
        for (uint32_t p = 0; p < BRIEF_PACKS; p++) {
            if (offset + p * STRIDE >= bytes)
                continue;
            uint32_t in_row = (offset + p * STRIDE) % program.norm.row_bytes;
            residuals[p] = *residual_of(output, p);
            weights[p] = *reinterpret_cast<const uint4 *>(program.norm.weight + in_row);
            row_starts[p] = (offset + p * STRIDE - in_row) / PACK;
        }
    }

    DEVICE static float *squares() {
        __shared__ float of_packs[LINK_SMALL_PAYLOAD / PACK];
        return of_packs;
    }

    DEVICE void add_residuals(const uint8_t *output) {
#pragma unroll
        for (uint32_t p = 0; p < BRIEF_PACKS; p++) {
            if (offset + p * STRIDE >= bytes)
                continue;
            squares()[(offset + p * STRIDE) / PACK] = Norm<Element>::add(packs[0][p], residuals[p]);
            *residual_of(output, p) = residuals[p];
        }
    }

    DEVICE void normalise(uint8_t *output) {
        Norm<Element>::make_factors(program.norm, squares(), bytes);
#pragma unroll
        for (uint32_t p = 0; p < BRIEF_PACKS; p++)
            if (offset + p * STRIDE < bytes)
                packs[0][p] =
                    Norm<Element>::scale(residuals[p], weights[p], squares()[row_starts[p]]);
        store(output);
    }

    DEVICE void run() {
        for (const brief_step *step = &program.steps[program.first_steps[blockIdx.x]];; step++) {
            const brief_end *ends = &program.ends[step->first_end];
            bytes = chunk_bytes(program, *step, chunk);
            load(ends, step->sources, true, false); // the user's buffers need not wait
            uint8_t *rows =
                NORMALISES && step->last_touch ? place_of(ends[step->last_touch - 1]) : nullptr;
            if (rows)
                load_for_norm(rows);
            if (!meet(true))
                return;
            if (step->is_last)
                let_next_kernel_start();
            load(ends, step->sources, false, true);
#pragma unroll
            for (uint32_t p = 0; p < BRIEF_PACKS; p++)
                if (step->sources > 1 && p * STRIDE < bytes)
                    sum(ends, step->sources, p);
#pragma unroll 1
            for (uint32_t i = step->sources; i < step->sources + step->destinations; i++)
                if (!NORMALISES || i + 1 != step->last_touch)
                    store(place_of(ends[i]));
            if (rows)
                add_residuals(rows);
            if (!meet(true))
                return;
            if (rows)
                normalise(rows);
            if (step->is_last)
                return;
        }
    }
};

template <class Element, bool NORMALISES>
DEVICE void run_brief(const kernel_launch &launch, const brief &brief) {
    uint32_t lane = threadIdx.x % KERNEL_WARP;
    await_previous_kernel();
    if (threadIdx.x < KERNEL_WARP) {
        be_brief_clerk(launch, brief);
    } else if (!is_scout()) {
        BriefMover<Element, NORMALISES>{brief, brief.chunks[blockIdx.x],
                                        (threadIdx.x - KERNEL_WARP) * PACK,
                                        uint32_t(load_counters(launch, brief))}
            .run();
    } else if (blockIdx.x == 0) {
        keep_journal(launch, 1, [&](uint32_t) { return brief.signature; });
        const brief_end &end = brief.ends[min(lane, brief.end_count - 1U)];
        bool sends = lane < brief.end_count && end.slots && end.way % 2;
        scout(launch, sends ? end.at : nullptr, counter_of_way(brief, end.way), end.slots);
    }
}

#define BRIEF_KERNEL(name, registers, Element, normalises)                                         \
    KERNEL(registers)                                                                              \
    name(const __grid_constant__ kernel_launch launch, const __grid_constant__ brief brief) {      \
        run_brief<Element, normalises>(launch, brief);                                             \
    }

BRIEF_KERNEL(braid_brief_float32, 64, float, false)
BRIEF_KERNEL(braid_brief_float16, 64, __half, false)
BRIEF_KERNEL(braid_brief_bfloat16, 64, __nv_bfloat16, false)
BRIEF_KERNEL(braid_brief_norm_float32, 96, float, true)
BRIEF_KERNEL(braid_brief_norm_float16, 96, __half, true)
BRIEF_KERNEL(braid_brief_norm_bfloat16, 96, __nv_bfloat16, true)
