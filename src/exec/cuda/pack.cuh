// exec/pack.h's format on the GPU. All of a block's copy threads call these together; a warp takes
// a group at a time, and a thread a unit. The plain side is device memory, aligned to 16.
#pragma once

#include "exec/cuda/common.cuh"
#include "exec/pack.h"

// In shared memory. Escapes gather here, so that they cross to host memory in whole lines.
struct alignas(VEC_BYTES) Packer {
    pack_head head;
    uint8_t escapes[PACK_ESCAPES_MAX + VEC_BYTES];
    uint32_t counts[PACK_EXPONENTS];
    uint8_t codes[PACK_EXPONENTS];
    uint32_t covered;
};

// The sum of `count` over the threads of the warp that come before this one.
DEVICE uint32_t count_before(uint32_t count, uint32_t lane) {
    uint32_t sum = count;
#pragma unroll
    for (uint32_t distance = 1; distance < KERNEL_WARP; distance *= 2) {
        uint32_t earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
        sum += lane >= distance ? earlier : 0;
    }
    return sum - count;
}

// Rounds `bytes` up to whole vectors, which slots and scratch have room for.
template <bool FROM_SHARED>
DEVICE void copy_vecs(void *to, const void *from, uint32_t bytes, uint32_t copy_thread) {
    for (uint32_t i = copy_thread; i * VEC_BYTES < bytes; i += KERNEL_COPY_THREADS) {
        const uint4 *vec = static_cast<const uint4 *>(from) + i;
        static_cast<uint4 *>(to)[i] =
            FROM_SHARED ? *vec : load_coherent(reinterpret_cast<const uint8_t *>(vec));
    }
}

template <uint32_t TYPE> struct Packing {
    static constexpr uint32_t WARPS = KERNEL_COPY_THREADS / KERNEL_WARP;

    DEVICE static bool choose_codes(Packer &packer, const uint8_t *plain, uint32_t bytes,
                                    uint32_t copy_thread) {
        if (copy_thread < PACK_EXPONENTS)
            packer.counts[copy_thread] = 0;
        if (copy_thread < sizeof packer.head / VEC_BYTES)
            reinterpret_cast<uint4 *>(&packer.head)[copy_thread] = {copy_thread ? 0 : bytes, 0, 0,
                                                                    0};
        if (copy_thread == 0)
            packer.covered = 0;
        copy_sync_and(true);
        for (uint32_t i = copy_thread; i < PACK_SAMPLES; i += KERNEL_COPY_THREADS)
            atomicAdd(&packer.counts[pack_sample(pack_format_of(TYPE), plain, bytes, i)], 1);
        copy_sync_and(true);
        if (copy_thread < PACK_EXPONENTS && (packer.codes[copy_thread] = pack_code_for(
                                                 packer.counts, copy_thread)) != PACK_ESCAPE) {
            packer.head.common[packer.codes[copy_thread]] = copy_thread;
            atomicAdd(&packer.covered, packer.counts[copy_thread]);
        }
        copy_sync_and(true);
        return packer.covered >= PACK_SAMPLES_COVERED;
    }

    DEVICE static void pack_group(Packer &packer, const uint8_t *plain, uint32_t group,
                                  uint32_t lane, uint8_t *const *slots, uint32_t slot_mask) {
        const pack_format format = pack_format_of(TYPE);
        uint32_t in[PACK_UNIT], out[PACK_UNIT];
        auto *unit = reinterpret_cast<const uint4 *>(plain) + (group * 32 + lane) * 2 * format.size;
#pragma unroll
        for (uint32_t i = 0; i < 2 * format.size; i++) {
            uint4 vec = unit[i];
            memcpy(&in[4 * i], &vec, VEC_BYTES);
        }
        uint32_t escaping = pack_unit(format, packer.codes, in, out);
        for (uint32_t left = slot_mask; left; left &= left - 1) {
            auto *words = reinterpret_cast<uint32_t *>(slots[__ffs(left) - 1]);
#pragma unroll
            for (uint32_t word = 0; word < pack_width(format); word++)
                __stwb(&words[pack_unit_at(format, group, lane) + 32 * word], out[word]);
        }
        uint32_t count = __popc(escaping);
        uint32_t first = count_before(count, lane);
        uint32_t start = 0;
        if (lane == KERNEL_WARP - 1)
            packer.head.starts[group] = start = atomicAdd(&packer.head.escapes, first + count);
        first += __shfl_sync(WHOLE_WARP, start, KERNEL_WARP - 1);
        if (first + count <= PACK_ESCAPES_MAX)
            pack_unit_escapes(format, in, escaping, packer.escapes + first);
    }

    // Into each of the slots in the mask. Returns the packed length, or 0 if it does not shrink.
    DEVICE static uint32_t pack(Packer &packer, const uint8_t *plain, uint32_t bytes,
                                uint8_t *const *slots, uint32_t slot_mask, uint32_t copy_thread) {
        const pack_format format = pack_format_of(TYPE);
        if (!pack_is_worth_it(format, bytes, 0) || !choose_codes(packer, plain, bytes, copy_thread))
            return 0;
        uint32_t groups = pack_layout_of(format, bytes, 0).groups;
        for (uint32_t group = copy_thread / KERNEL_WARP; group < groups; group += WARPS)
            pack_group(packer, plain, group, copy_thread % KERNEL_WARP, slots, slot_mask);
        copy_sync_and(true);
        uint32_t escapes = packer.head.escapes;
        if (!pack_is_worth_it(format, bytes, escapes))
            return 0;
        if (copy_thread < VEC_BYTES)
            packer.escapes[escapes + copy_thread] = 0;
        copy_sync_and(true);
        pack_layout layout = pack_layout_of(format, bytes, escapes);
        for (uint32_t left = slot_mask; left; left &= left - 1) {
            uint8_t *slot = slots[__ffs(left) - 1];
            copy_vecs<true>(slot, &packer.head, sizeof packer.head, copy_thread);
            copy_vecs<true>(slot + layout.escapes_at, packer.escapes, escapes, copy_thread);
            copy_vecs<false>(slot + layout.rest_at, plain + layout.rest_from,
                             bytes - layout.rest_from, copy_thread);
        }
        return layout.length;
    }

    DEVICE static bool unpack_group(const Packer &packer, const uint8_t *slot, uint8_t *plain,
                                    uint32_t group, uint32_t lane) {
        const pack_format format = pack_format_of(TYPE);
        uint32_t in[PACK_UNIT], out[PACK_UNIT];
        auto *words = reinterpret_cast<uint32_t *>(const_cast<uint8_t *>(slot));
#pragma unroll
        for (uint32_t word = 0; word < pack_width(format); word++)
            in[word] = SystemWord(words[pack_unit_at(format, group, lane) + 32 * word])
                           .load(memory_order_relaxed);
        uint32_t count = unpack_count_escapes(format, in);
        uint32_t first = packer.head.starts[group] + count_before(count, lane);
        if (first + count > packer.head.escapes)
            return false;
        unpack_unit(format, packer.head.common, packer.escapes + first, in, out);
        auto *unit = reinterpret_cast<uint4 *>(plain) + (group * 32 + lane) * 2 * format.size;
#pragma unroll
        for (uint32_t i = 0; i < 2 * format.size; i++)
            unit[i] = {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]};
        return true;
    }

    // Trusts nothing in the slot. All get false if it is not the packing of so many bytes.
    DEVICE static bool unpack(Packer &packer, const uint8_t *slot, uint32_t length, uint8_t *plain,
                              uint32_t bytes, uint32_t copy_thread) {
        const pack_format format = pack_format_of(TYPE);
        copy_vecs<false>(&packer.head, slot, sizeof packer.head, copy_thread);
        copy_sync_and(true);
        bool sound = pack_head_fits(format, &packer.head, bytes, length);
        if (sound) {
            pack_layout layout = pack_layout_of(format, bytes, packer.head.escapes);
            copy_vecs<false>(packer.escapes, slot + layout.escapes_at, packer.head.escapes,
                             copy_thread);
            copy_vecs<false>(plain + layout.rest_from, slot + layout.rest_at,
                             bytes - layout.rest_from, copy_thread);
            copy_sync_and(true);
            for (uint32_t group = copy_thread / KERNEL_WARP; group < layout.groups; group += WARPS)
                sound &= unpack_group(packer, slot, plain, group, copy_thread % KERNEL_WARP);
        }
        return copy_sync_and(sound);
    }
};

DEVICE uint32_t pack_slots(uint32_t type, Packer &packer, const uint8_t *plain, uint32_t bytes,
                           uint8_t *const *slots, uint32_t slot_mask, uint32_t copy_thread) {
    return type == EXEC_BFLOAT16
               ? Packing<EXEC_BFLOAT16>::pack(packer, plain, bytes, slots, slot_mask, copy_thread)
           : type == EXEC_FLOAT16
               ? Packing<EXEC_FLOAT16>::pack(packer, plain, bytes, slots, slot_mask, copy_thread)
               : Packing<EXEC_FLOAT32>::pack(packer, plain, bytes, slots, slot_mask, copy_thread);
}

DEVICE bool unpack_slot(uint32_t type, Packer &packer, const uint8_t *slot, uint32_t length,
                        uint8_t *plain, uint32_t bytes, uint32_t copy_thread) {
    return type == EXEC_BFLOAT16
               ? Packing<EXEC_BFLOAT16>::unpack(packer, slot, length, plain, bytes, copy_thread)
           : type == EXEC_FLOAT16
               ? Packing<EXEC_FLOAT16>::unpack(packer, slot, length, plain, bytes, copy_thread)
               : Packing<EXEC_FLOAT32>::unpack(packer, slot, length, plain, bytes, copy_thread);
}
