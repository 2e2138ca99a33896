// The sync warp of a small kernel: it waits for slots, checks their headers, and hands them on.
#pragma once

#include "exec/cuda/shares.cuh"
#include "exec/cuda/small_board.cuh"

// Each thread looks after one end of the small program, through all the steps.
struct SmallSyncWarp {
    struct RingState {
        uint64_t counter;
        uint32_t room;
    };

    const kernel_launch &launch;
    const small_program &small;
    SmallBoard &board;
    // All these trips to memory are under way before any is waited for, the longest first.
    uint32_t halts = must_not_write(launch);
    Shares shares{launch, is_message()};
    const uint32_t collectives = DeviceWord(launch.state->collectives).load(memory_order_relaxed);
    RingState ring = load_ring_state();

    // It reads only the arguments, and so need not wait for the kernel before.
    DEVICE static void prepare(const small_program &small, SmallBoard &board) {
        const small_end none{nullptr, SMALL_BUFFER, 0, 0};
        board.ends[threadIdx.x] = threadIdx.x < small.end_count ? small.ends[threadIdx.x] : none;
        if (threadIdx.x < gridDim.x)
            board.next_steps[threadIdx.x] = small.first_steps[threadIdx.x];
        if (threadIdx.x == 0)
            board.share = blockIdx.x;
        __syncwarp();
    }

    DEVICE bool is_message() const {
        return small.signature.words[1] & EXEC_SIGNATURE_MESSAGE;
    }

    // The counters stand still until the last block has left.
    DEVICE RingState load_ring_state() const {
        const uint32_t counter =
            counter_of_ring(small, board.ends[thread_number()].ring % SMALL_RINGS);
        return {counters_of(launch)[counter], room_of(launch, counter).load(memory_order_relaxed)};
    }

    DEVICE void find_slots(uint32_t share) {
        const small_end &own = board.ends[thread_number()];
        const uint64_t sequence = ring.counter + own.first + small.chunks[share];
        const bool sends = own.ring % 2;
        board.known_free[thread_number()] = sends && has_room(ring.room, sequence);
        exec_end end = exec_slot_of(own.at, LINK_COLLECTIVE_SMALL, sends, own.ring / 2, sequence);
        if (own.ring == SMALL_BUFFER) {
            end.data = own.at + chunk_start(small, share);
            end.awaited = end.released = nullptr;
        }
        board.slots[thread_number()] = end;
    }

    // False if the block halts, or should look at its other shares.
    DEVICE bool await(bool is_needed, const uint32_t &share) {
        const exec_end &slot = board.slots[thread_number()];
        bool ready = !is_needed || board.known_free[thread_number()];
        for (uint32_t polls = 1; !__all_sync(WHOLE_WARP, ready = ready || is_ready(slot));
             polls++) {
            if (polls % POLLS_BETWEEN_CHECKS)
                continue;
            halts = must_halt(launch, small.signature, ready ? nullptr : &slot);
            shares.reconsider();
            if (halts || shares.held != 1U << share)
                return false;
        }
        return true;
    }

    // Two threads look after the header of each of a step's ends, and take half of it each.
    struct HeaderHalf {
        uint8_t *at; // or null
        uint4 due;
    };

    DEVICE link_header due_header(const small_step &step, const exec_end &end) const {
        return exec_header_for(&board.stamped,
                               chunk_bytes(small, step, chunk_start(small, board.share)), &end);
    }

    DEVICE HeaderHalf find_header(const small_step &step) const {
        const uint32_t index = thread_number() / 2, half = thread_number() % 2;
        const exec_end &end = board.slots[(step.first_end + index) % SMALL_ENDS_MAX];
        const link_header due = due_header(step, end);
        uint4 halves[2];
        memcpy(halves, &due, sizeof due);
        HeaderHalf own{nullptr, half ? halves[1] : halves[0]};
        if (index < step.sources + step.destinations && end.awaited)
            own.at = reinterpret_cast<uint8_t *>(exec_header_at(&end)) + half * VEC_BYTES;
        return own;
    }

    // Only the commonest case is judged here: a header that is due, bit for bit.
    DEVICE bool exchange_headers(const small_step &step, const HeaderHalf &own) const {
        const bool is_source = thread_number() / 2 < step.sources;
        uint32_t differs = 0;
        if (own.at && !is_source)
            __stwb(reinterpret_cast<uint4 *>(own.at), own.due);
        if (own.at && is_source) {
            const uint4 got = load_coherent(own.at);
            // The link fills in what follows the encoding.
            differs = thread_number() % 2 ? got.z & UINT16_MAX
                                          : (got.z ^ own.due.z) | (got.w ^ own.due.w);
            differs |= (got.x ^ own.due.x) | (got.y ^ own.due.y);
        }
        return !__any_sync(WHOLE_WARP, differs) || check_headers(step);
    }

    // If a header is wrong, nothing is published and the stream is held, so nobody sees what the
    // copy threads made of the slot.
    DEVICE bool check_headers(const small_step &step) const {
        const exec_end &end = board.slots[thread_number()];
        exec_fault_kind fault = EXEC_NO_FAULT;
        if (thread_number() - step.first_end < step.sources && end.awaited) {
            const uint8_t *at = reinterpret_cast<uint8_t *>(exec_header_at(&end));
            const uint4 halves[2] = {load_coherent(at), load_coherent(at + VEC_BYTES)};
            const link_header due = due_header(step, end);
            link_header header;
            memcpy(&header, halves, sizeof header);
            if ((fault = exec_header_check(&due, false, &header)))
                fail(launch, {small.signature, exec_unstamped(header.signature), end.peer,
                              uint32_t(fault)});
        }
        return !__any_sync(WHOLE_WARP, fault);
    }

    // Until the share is done, or a barrier with the copy threads has given false.
    DEVICE void run_share(uint32_t number) {
        for (;;) {
            const small_step &step = small.steps[number];
            const uint32_t index = thread_number() - step.first_end;
            const bool is_needed = index < step.sources + step.destinations;
            if (!block_sync_and(!halts && shares.held && await(is_needed, board.share)))
                return;
            halts = !block_sync_and(exchange_headers(step, find_header(step)));
            if (halts)
                return;
            if (is_needed)
                release(board.slots[thread_number()], index < step.sources);
            shares.may_give_back = false;
            number++;
            if (step.is_last)
                break;
            if (thread_number() == 0)
                board.next_steps[board.share] = number;
        }
        shares.held &= ~(1U << board.share);
    }

    DEVICE void finish() const {
        const small_end &own = board.ends[thread_number()];
        if (own.slots)
            advance_counter(launch, counter_of_ring(small, own.ring), own.slots);
        shares.finish_launch(board.collectives + !is_message());
    }

    // After each turn, one more barrier tells the copy threads whether another follows.
    DEVICE void run() {
        find_slots(blockIdx.x);
        if (thread_number() == 0) {
            board.collectives = collectives;
            board.stamped = exec_stamped(small.signature, collectives);
        }
        halts = !shares.enter(small.signature) || __any_sync(WHOLE_WARP, halts);
        __syncwarp();
        for (uint32_t number = small.first_steps[blockIdx.x];;) {
            run_share(number);
            if (halts || (!shares.held && !shares.leave()))
                break;
            const uint32_t share = shares.after(board.share);
            __syncwarp();
            if (thread_number() == 0)
                board.share = share;
            number = board.next_steps[share];
            ring = load_ring_state();
            find_slots(share);
            block_sync_and(true);
        }
        if (halts)
            halt(launch);
        else if (shares.is_last)
            finish();
        block_sync_and(false);
    }
};
