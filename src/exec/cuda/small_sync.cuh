// The sync warp of a small kernel: it waits for slots, checks their headers, and hands them on.
//
// One warp runs 100 instructions in 0.3 us. So it works out all its steps at once, a thread for
// each end, and it closes the launch while the last slots are on their way from host memory.
#pragma once

#include "exec/cuda/shares.cuh"
#include "exec/cuda/small_board.cuh"

struct SmallSyncWarp {
    const kernel_launch &launch;
    const small_program &small;
    SmallBoard &board;
    // All these trips to memory are under way before any is waited for, the longest first.
    uint32_t halts = must_not_write(launch);
    Shares shares{launch, blockIdx.x, !small.collectives};
    const uint32_t collectives = DeviceWord(launch.state->collectives).load(memory_order_relaxed);
    // This thread's end, in the share at hand.
    uint32_t *awaited = nullptr;
    uint32_t awaited_value = 0, role = SMALL_BUFFER;
    uint32_t waiters = 0; // the whole warp's: a bit for each end that may not be ready

    // Threads beyond the call's ends take its last, and have no part in any step.
    DEVICE static const small_end &own_end(const small_program &small, uint32_t share) {
        const small_share &own = small.shares[share];
        return small.ends[own.first_end + min(thread_number(), own.end_count - 1U)];
    }

    // It reads only the arguments, and so need not wait for the kernel before.
    DEVICE static small_end prepare(const small_program &small, SmallBoard &board) {
        if (threadIdx.x < KERNEL_BLOCKS_MAX)
            board.next_steps[threadIdx.x] = 0;
        if (threadIdx.x == 0)
            board.share = blockIdx.x;
        return own_end(small, blockIdx.x);
    }

    DEVICE const link_signature &signature_of(uint32_t share) const {
        return small.signatures[small.shares[share].call];
    }

    DEVICE static uint32_t peer_of(const small_end &end) {
        return end.counter / (2 * LINK_CHANNELS);
    }

    // The counters stand still until the last block has left. `finished` counts collectives.
    DEVICE void find_slots(const small_end &own, uint32_t number, uint32_t finished) {
        const small_share &share = small.shares[number];
        const uint64_t counter = __ldcg(&counters_of(launch)[own.counter]);
        const uint32_t room = room_of(launch, own.counter).load(memory_order_relaxed);
        const uint32_t start = chunk_start(share);
        const uint32_t length = bytes_in_chunk(own.vecs * VEC_BYTES, start, share.chunk_bytes);
        const bool sends = is_outgoing(own);
        const uint32_t source_rank = __shfl_sync(WHOLE_WARP, peer_of(own), own.source);
        role = own.role;
        const uint32_t word = sends                    ? link_freed_at(0)
                              : role == SMALL_RECEIVES ? link_ready_at(0)
                                                       : link_forwarded_at(0);

        const uint64_t sequence = counter + (own.first + share.chunk);
        const uint32_t place = link_place(LINK_COLLECTIVE_SMALL, sequence);
        board.data[thread_number()] =
            own.at + (role == SMALL_BUFFER ? start : link_payload_at(LINK_COLLECTIVE_SMALL, place));
        board.tails[thread_number()] =
            make_uint4(sequence, length, sends ? role | source_rank << 16 : LINK_PLAIN,
                       __shfl_sync(WHOLE_WARP, uint32_t(sequence), own.source));
        awaited = reinterpret_cast<uint32_t *>(own.at + (word + place * LINK_LINE));
        awaited_value = link_lap(LINK_COLLECTIVE_SMALL, sequence) + !sends;
        waiters =
            __ballot_sync(WHOLE_WARP, role != SMALL_BUFFER && !(sends && has_room(room, sequence)));
        const link_signature stamped = exec_stamped(signature_of(number), finished + share.earlier);
        if (thread_number() == 0)
            memcpy(&board.stamped, &stamped, sizeof stamped);
    }

    // Now and then during a wait. False if the block halts, or should look at its other shares.
    DEVICE bool may_wait_on(uint32_t ends) {
        // While the link lacks the slot to forward, the peer that it goes to is not to blame.
        const uint32_t others = ends & __ballot_sync(WHOLE_WARP, role != SMALL_AWAITS_LINK);
        exec_end end{};
        end.awaited = (others ? others : ends) >> thread_number() & 1 ? awaited : nullptr;
        end.awaited_value = awaited_value;
        end.peer = peer_of(own_end(small, board.share));
        halts = must_halt(launch, signature_of(board.share), &end);
        shares.reconsider();
        return !halts && shares.held == 1U << board.share;
    }

    // Returns those of the ends that are still not ready after a while.
    DEVICE uint32_t poll(uint32_t ends) const {
#pragma unroll 1
        for (uint32_t polls = 0; ends && polls < POLLS_BETWEEN_CHECKS; polls++) {
            const bool waits = ends >> thread_number() & 1;
            ends = __ballot_sync(WHOLE_WARP, waits && SystemWord(*awaited).load(
                                                          memory_order_acquire) != awaited_value);
        }
        return ends;
    }

    // Two threads look after the header of each of a step's ends, and take half of it each.
    struct HeaderHalf {
        uint8_t *at;
        uint4 due;
        bool is_read, is_written;
    };

    DEVICE HeaderHalf find_header(const small_step &step) const {
        const uint32_t index = thread_number() / 2, half = thread_number() % 2;
        const uint32_t end = (step.first_end + index) % SMALL_CALL_ENDS_MAX;
        HeaderHalf own;
        own.at = board.data[end] - (2 - half) * VEC_BYTES;
        own.due = *(half ? &board.tails[end] : &board.stamped);
        own.is_read = step.slots >> index & 1;
        own.is_written = (step.headers ^ step.slots) >> index & 1;
        return own;
    }

    // Only the commonest case is judged here: a header that is due, bit for bit.
    DEVICE static bool is_due(const HeaderHalf &own, uint4 got) {
        // The link fills in what follows the encoding.
        uint32_t differs =
            thread_number() % 2 ? got.z & UINT16_MAX : (got.z ^ own.due.z) | (got.w ^ own.due.w);
        differs |= (got.x ^ own.due.x) | (got.y ^ own.due.y);
        return !__any_sync(WHOLE_WARP, own.is_read && differs);
    }

    // If a header is wrong, nothing is published and the stream is held, so nobody sees what the
    // copy threads made of the slot.
    DEVICE bool check_headers(bool is_in_step) const {
        exec_fault_kind fault = EXEC_NO_FAULT;
        if (is_in_step && role == SMALL_RECEIVES) {
            const uint8_t *at = board.data[thread_number()] - sizeof(link_header);
            const uint4 halves[2] = {load_coherent(at), load_coherent(at + VEC_BYTES)};
            const uint4 due_halves[2] = {board.stamped, board.tails[thread_number()]};
            link_header header, due;
            memcpy(&header, halves, sizeof header);
            memcpy(&due, due_halves, sizeof due);
            if ((fault = exec_header_check(&due, false, &header)))
                fail(launch, {signature_of(board.share), exec_unstamped(header.signature),
                              peer_of(own_end(small, board.share)), uint32_t(fault)});
        }
        return !__any_sync(WHOLE_WARP, fault);
    }

    // Freeing a slot needs no fence: every load from it has fed a store before the barrier.
    DEVICE void hand_on(const small_step &step, bool is_in_step) const {
        constexpr uint32_t APART = LINK_SLOTS_MAX * LINK_LINE / sizeof *awaited;
        if (step.sends && is_in_step && role < SMALL_RECEIVES)
            SystemWord(awaited[APART]).store(awaited_value + 1, memory_order_release);
        if (is_in_step && role == SMALL_RECEIVES)
            SystemWord(*(awaited - APART)).store(awaited_value, memory_order_relaxed);
    }

    // The block may find that it has shares again.
    DEVICE void leave() {
        if (shares.leave() || !shares.is_last)
            return;
        if (thread_number() < small.ring_count) {
            const small_ring ring = small.rings[thread_number()];
            advance_counter(launch, small.ends[ring.end].counter, ring.slots);
        }
        shares.finish_launch(board.collectives + small.collectives);
    }

    // Has the copy threads give up the step that they are waiting to begin.
    DEVICE void call_off(uint32_t number) {
        if (thread_number() == 0)
            board.next_steps[board.share] = number;
        block_sync_and(false);
    }

    // Until the share is done, or a barrier with the copy threads has given false. Returns whether
    // the block has left.
    DEVICE bool run_share(uint32_t number) {
        for (bool goes_on = !halts && shares.held; goes_on;) {
            const small_step &step = small.steps[number];
            const HeaderHalf own = find_header(step);
            if (const uint32_t late = poll(step.ends & waiters); RARELY(late)) {
                goes_on = may_wait_on(late);
                continue;
            }
            block_sync_and(true);
            const bool is_in_step = step.ends >> thread_number() & 1;
            uint4 got = make_uint4(0, 0, 0, 0);
            if (own.is_written)
                __stwb(reinterpret_cast<uint4 *>(own.at), own.due);
            if (own.is_read)
                got = load_coherent(own.at);
            shares.may_give_back = false;
            if (step.is_last)
                shares.held &= ~(1U << board.share);
            const bool leaves = !shares.held && !step.sends;
            if (leaves)
                leave();
            bool are_sound = !step.slots || is_due(own, got);
            if (RARELY(!are_sound))
                are_sound = check_headers(is_in_step);
            halts = !block_sync_and(are_sound);
            if (halts)
                return false;
            hand_on(step, is_in_step);
            if (step.is_last)
                return leaves;
            number++;
        }
        call_off(number);
        return false;
    }

    // After each turn, one more barrier tells the copy threads whether another follows.
    DEVICE void run(const small_end &own) {
        find_slots(own, blockIdx.x, collectives);
        if (thread_number() == 0)
            board.collectives = collectives;
        halts = !shares.enter(small.signatures[0]) || __any_sync(WHOLE_WARP, halts);
        __syncwarp();
        for (uint32_t number = small.shares[blockIdx.x].first_step;;) {
            const bool has_left = run_share(number);
            if (!halts && !shares.held && !has_left)
                leave();
            if (halts || !shares.held)
                break;
            const uint32_t share = shares.after(board.share);
            __syncwarp();
            if (thread_number() == 0)
                board.share = share;
            number = next_step(small, board, share);
            find_slots(own_end(small, share), share, board.collectives);
            block_sync_and(true);
        }
        if (halts)
            halt(launch);
        block_sync_and(false);
    }
};
