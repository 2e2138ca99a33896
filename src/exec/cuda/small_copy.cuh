// The copy threads of a small kernel.
#pragma once

#include "exec/cuda/norm.cuh"
#include "exec/cuda/small_board.cuh"

// Makes the compiler work out again what follows from a value, and not hold all that in registers.
DEVICE void forget(uint32_t &value) {
    asm volatile("" : "+r"(value));
}

// To shared memory, through no register.
DEVICE void start_copy(uint32_t to, const uint8_t *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE uint32_t shared_address(const void *place) {
    return __cvta_generic_to_shared(place);
}

DEVICE uint4 load_shared(uint32_t address) {
    uint4 vec;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(vec.x), "=r"(vec.y), "=r"(vec.z), "=r"(vec.w)
                 : "r"(address)
                 : "memory");
    return vec;
}

DEVICE uint8_t *load_shared_pointer(uint32_t address) {
    uint8_t *pointer;
    asm volatile("ld.shared.u64 %0, [%1];" : "=l"(pointer) : "r"(address) : "memory");
    return pointer;
}

DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// A thread stages, sums and stores the same vectors, so none waits for another.
template <class Element, bool NORMALISES> struct SmallCopyThread {
    static constexpr uint32_t ROWS = 6; // of a whole slot. So many loads are in flight at once
    static constexpr uint32_t ROW_BYTES = SMALL_COPY_THREADS * VEC_BYTES;
    static_assert(ROWS * ROW_BYTES >= LINK_SMALL_PAYLOAD);

    const small_program &program;
    const SmallBoard &board;
    // In one register: where the share's chunk starts in the buffers, plus the step's number.
    uint32_t position = 0;
    uint32_t bytes = 0; // of the step at hand
    static_assert(SMALL_STEPS_MAX <= VEC_BYTES);

    DEVICE uint32_t start() const {
        return position - position % VEC_BYTES;
    }

    DEVICE const small_step &step_at_hand() {
        forget(position);
        return program.steps[position % VEC_BYTES];
    }

    DEVICE static uint32_t own_offset() {
        return copy_thread_number() * VEC_BYTES;
    }

    DEVICE uint32_t pass_bytes() const {
        return program.pass_rows * ROW_BYTES;
    }

    // `offset` is counted from the start of the pass.
    DEVICE uint4 &staged(uint32_t source, uint32_t offset) const {
        extern __shared__ uint4 stage[];
        return *reinterpret_cast<uint4 *>(reinterpret_cast<uint8_t *>(stage) +
                                          source * pass_bytes() + offset);
    }

    DEVICE uint8_t *in_buffer(const small_step &step, uint32_t index) const {
        return program.ends[step.first_of_call + step.first_end + index].at + start();
    }

    DEVICE static void start_copies(uint32_t to, const uint8_t *from, uint32_t length) {
#pragma unroll 1
        for (uint32_t at = own_offset(); at < length; at += ROW_BYTES)
            start_copy(to + at, from + at);
    }

    // Only starts the copies.
    DEVICE void stage_buffers(const small_step &step, uint32_t pass) const {
#pragma unroll 1
        for (uint32_t left = ((1U << step.sources) - 1) ^ step.slots; left; left &= left - 1) {
            const uint32_t source = __ffs(left) - 1;
            start_copies(shared_address(&staged(source, 0)), in_buffer(step, source) + pass,
                         min(bytes - pass, pass_bytes()));
        }
    }

    // Goes through this thread's vectors of some sources, two rows at a time.
    struct Walk {
        uint32_t sources, at;

        DEVICE uint32_t source() const {
            return __ffs(sources) - 1;
        }

        DEVICE void advance(uint32_t length) {
            at += 2 * ROW_BYTES;
            if (at >= length)
                sources &= sources - 1, at = own_offset();
        }
    };

    // Through registers, since only such a load has the system's scope.
    DEVICE void stage_slots(const small_step &step, uint32_t pass, uint32_t slots) const {
        const uint32_t length = min(bytes - pass, pass_bytes());
        for (Walk stored{own_offset() < length ? slots : 0, own_offset()}; stored.sources;) {
            uint4 vecs[ROWS] = {};
            Walk loaded = stored;
#pragma unroll
            for (uint32_t i = 0; i < ROWS && loaded.sources; i += 2, loaded.advance(length)) {
                const uint8_t *from =
                    board.data[step.first_end + loaded.source()] + (pass + loaded.at);
                vecs[i] = load_coherent(from);
                if (loaded.at + ROW_BYTES < length)
                    vecs[i + 1] = load_coherent(from + ROW_BYTES);
            }
            forget(stored.sources);
#pragma unroll
            for (uint32_t i = 0; i < ROWS && stored.sources; i += 2, stored.advance(length)) {
                staged(stored.source(), stored.at) = vecs[i];
                if (stored.at + ROW_BYTES < length)
                    staged(stored.source(), stored.at + ROW_BYTES) = vecs[i + 1];
            }
        }
    }

    DEVICE uint4 sum(uint32_t sources, uint32_t at) const {
        Floats<Element> totals = Floats<Element>::of(staged(0, at));
#pragma unroll 1
        for (uint32_t source = 1; source < sources; source++)
            totals = totals.plus(staged(source, at));
        return totals.rounded();
    }

    DEVICE static float *squares() {
        __shared__ float of_vecs[LINK_SMALL_PAYLOAD / VEC_BYTES];
        return of_vecs;
    }

    DEVICE uint4 &residual_of(const uint8_t *output) const {
        return *reinterpret_cast<uint4 *>(program.norm.residual + (output - program.output));
    }

    DEVICE const uint4 &weight_at(uint32_t at) const {
        return *reinterpret_cast<const uint4 *>(program.norm.weight + at % program.norm.row_bytes);
    }

    DEVICE void prefetch_for_norm(const uint8_t *output) const {
        for (uint32_t at = own_offset(); at < bytes; at += ROW_BYTES)
            asm volatile("prefetch.L1 [%0]; prefetch.L1 [%1];" ::"l"(&residual_of(output + at)),
                         "l"(&weight_at(at)));
    }

    DEVICE void normalise(uint8_t *output) const {
        Norm<Element>::make_factors(program.norm, squares(), bytes);
        for (uint32_t at = own_offset(); at < bytes; at += ROW_BYTES)
            *reinterpret_cast<uint4 *>(output + at) =
                Norm<Element>::scale(residual_of(output + at), weight_at(at),
                                     squares()[(at - at % program.norm.row_bytes) / VEC_BYTES]);
    }

    DEVICE void store_pass(const small_step &step, uint32_t pass) const {
        const uint32_t length = min(bytes - pass, pass_bytes());
        const uint32_t first = step.first_end + step.sources;
        if (step.sources > 1) {
#pragma unroll 1
            for (uint32_t at = own_offset(); at < length; at += ROW_BYTES)
                staged(0, at) = sum(step.sources, at);
        }
#pragma unroll 1
        for (uint32_t end = first; end < first + step.destinations; end++) {
            uint8_t *to = board.data[end] + pass;
            const bool is_normalised = NORMALISES && end + 1 == step.first_end + step.last_touch;
#pragma unroll 1
            for (uint32_t at = own_offset(); at < length; at += ROW_BYTES) {
                if (is_normalised)
                    squares()[(pass + at) / VEC_BYTES] =
                        Norm<Element>::add(staged(0, at), residual_of(to + at));
                else
                    __stwb(reinterpret_cast<uint4 *>(to + at), staged(0, at));
            }
        }
    }

    // The next two run nearly all steps. All that can be worked out before the slots are ready is,
    // since 100 instructions take 0.3 us here.

    // Where the board has the step's destinations, in shared memory.
    struct Destinations {
        uint32_t first, last;
    };

    DEVICE Destinations destinations_of(const small_step &step) const {
        Destinations all;
        all.first = shared_address(&board.data[step.first_end + step.sources]);
        all.last = all.first + step.destinations * sizeof *board.data;
        forget(all.first), forget(all.last);
        return all;
    }

    DEVICE bool copy_buffer(const small_step &step) const {
        const uint32_t stage = shared_address(&staged(0, 0));
        const uint8_t *buffer = in_buffer(step, 0);
        await_previous_kernel();
        start_copies(stage, buffer, bytes);
        const Destinations all = destinations_of(step);
        const uint32_t first_at = own_offset();
        await_copies();
        if (!block_sync_and(true))
            return false;
#pragma unroll 1
        for (uint32_t to = all.first; to < all.last; to += sizeof *board.data) {
            uint8_t *place = load_shared_pointer(to);
#pragma unroll 1
            for (uint32_t at = first_at; at < bytes; at += ROW_BYTES)
                __stwb(reinterpret_cast<uint4 *>(place + at), load_shared(stage + at));
        }
        return block_sync_and(true);
    }

    template <bool ADDS> DEVICE bool copy_slot(const small_step &step) const {
        const uint32_t at = own_offset();
        const int32_t left = bytes - at;
        uint32_t stage = shared_address(&staged(0, at));
        uint32_t from = shared_address(&board.data[step.first_end + (step.slots >> 1)]);
        const Destinations all = destinations_of(step);
        forget(stage), forget(from);
        await_previous_kernel();
        if (ADDS) {
            start_copies(stage - at, in_buffer(step, step.slots == 1), bytes);
            await_copies();
        }
        if (!block_sync_and(true))
            return false;

        uint4 vecs[ROWS] = {};
        const auto each_row = [&](auto function) {
#pragma unroll
            for (uint32_t row = 0; row < ROWS && int32_t(row * ROW_BYTES) < left; row++)
                function(vecs[row], row * ROW_BYTES);
        };
        const uint8_t *slot = load_shared_pointer(from) + at;
        each_row([&](uint4 &vec, uint32_t row) { vec = load_coherent(slot + row); });
        if (ADDS)
            each_row([&](uint4 &vec, uint32_t row) {
                vec = add_vecs<Element>(vec, load_shared(stage + row));
            });
#pragma unroll 1
        for (uint32_t to = all.first; to < all.last; to += sizeof *board.data) {
            uint8_t *place = load_shared_pointer(to) + at;
            each_row([&](uint4 &vec, uint32_t row) {
                __stwb(reinterpret_cast<uint4 *>(place + row), vec);
            });
        }
        return block_sync_and(true);
    }

    // False if the sync warp has called the step off.
    DEVICE bool run_step() {
        const small_step &step = step_at_hand();
        bytes = bytes_in_chunk(step.bytes, start(), step.chunk_bytes);
        if (step.is_short && !step.slots)
            return copy_buffer(step);
        if (step.is_short)
            return step.sources > 1 ? copy_slot<true>(step) : copy_slot<false>(step);
        const bool normalises = NORMALISES && step.last_touch;
        await_previous_kernel();
        if (normalises)
            prefetch_for_norm(in_buffer(step, step.last_touch - 1));
        uint32_t pass = 0;
        do {
            stage_buffers(step, pass); // they need not wait for the slots
            const bool goes_on = pass || block_sync_and(true);
            stage_slots(step, pass, goes_on ? step.slots : 0);
            await_copies();
            if (!goes_on)
                return false;
            forget(pass);
            store_pass(step_at_hand(), pass);
            pass += pass_bytes();
        } while (pass < bytes);
        if (!block_sync_and(true))
            return false;
        if (normalises)
            normalise(in_buffer(step, step.last_touch - 1));
        return true;
    }

    DEVICE void run() {
        position = chunk_start(program.shares[blockIdx.x]) + program.shares[blockIdx.x].first_step;
        for (;;) {
            while (run_step() && !step_at_hand().is_last)
                position++;
            if (!block_sync_and(true))
                return;
            position =
                chunk_start(program.shares[board.share]) + next_step(program, board, board.share);
        }
    }
};
