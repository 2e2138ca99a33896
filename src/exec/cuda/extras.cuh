// What only some programs do around a task's arithmetic: unpack its sources before, and pack its
// destinations and normalise its rows after. Packed slots stand in the arithmetic as scratch, which
// stays in the GPU's cache. A quantised task has arithmetic of its own. All this takes more
// registers, so it has kernels of its own.
#pragma once

#include "exec/cuda/combine.cuh"
#include "exec/cuda/norm.cuh"
#include "exec/cuda/pack.cuh"
#include "exec/cuda/quantise.cuh"

// Beside a Work, in shared memory.
struct Extras {
    union {
        Packer packer;
        Quantiser quantiser;
        float squares[LINK_BULK_PAYLOAD / VEC_BYTES];
    };
    uint8_t *slots[2 * PLAN_FAN_MAX]; // the packed ones; or scratch for each quantised source
    uint32_t lengths[PLAN_FAN_MAX];   // of the packed sources
    uint8_t types[PLAN_FAN_MAX];      // likewise: their senders'
    uint32_t packed;                  // a bit for each end that scratch stands in for
    uint32_t length;                  // of the packed destinations; 0 if they went as they were
    uint32_t unsound;                 // the source that could not be unpacked
    Rows rows;                        // to normalise
    bool adds_directly;               // they are what the task makes, and nothing is packed
    bool only_packs;                  // or unpacks: one buffer stands in for all the other ends
    bool is_quantised;
    Quantising quantising;
};

DEVICE uint8_t *scratch_for(const kernel_launch &launch, uint32_t index, bool source) {
    uint32_t scratch_slot = blockIdx.x * launch.scratch_slots + (source ? index + 1 : 0);
    return launch.scratch + size_t{scratch_slot} * LINK_BULK_PAYLOAD;
}

// By the sync warp. A task that only copies between one buffer and packed slots needs no scratch,
// since that buffer can stand in for them. Null for any other task.
DEVICE uint8_t *buffer_to_stand_in(const exec_task &task, const exec_end &end, uint32_t packed) {
    const uint32_t ends = task.step->sources + task.step->destinations;
    const bool fits = threadIdx.x < ends && !end.awaited && !end.scaled &&
                      (reinterpret_cast<uintptr_t>(end.data) | task.bytes) % VEC_BYTES == 0;
    const uint32_t buffers = __ballot_sync(WHOLE_WARP, fits);
    if (task.step->sources > 1 || !buffers || uint32_t(__popc(packed)) + 1 != ends)
        return nullptr;
    return shuffle_pointer(end.data, __ffs(buffers) - 1);
}

// By the sync warp, once it has described the work.
DEVICE void describe_extras(const kernel_launch &launch, const exec_program *program,
                            const exec_task &task, const exec_end &end, Work &work,
                            Extras &extras) {
    const uint32_t index = threadIdx.x;
    const bool source = index < task.step->sources;
    bool packed = end.packs == LINK_PACKED;
    if (source && packed) {
        const link_header header = header_of(end);
        packed = header.encoding == LINK_PACKED;
        extras.lengths[index] = header.length;
        extras.types[index] = exec_signature_type(header.signature);
    }
    const uint32_t all_packed = __ballot_sync(WHOLE_WARP, packed);
    uint8_t *const buffer = buffer_to_stand_in(task, end, all_packed);
    if (packed) {
        extras.slots[index] = end.data;
        work.data[index] = buffer ? buffer : scratch_for(launch, index, source);
    }
    const bool quantised = __any_sync(WHOLE_WARP, end.packs == LINK_QUANTISED);
    const uint32_t quantised_sources =
        __ballot_sync(WHOLE_WARP, exec_quantises_source(program, &task, index));
    if (quantised && source)
        extras.slots[index] = scratch_for(launch, index, source);
    if (index == 0) {
        extras.packed = all_packed;
        extras.only_packs = buffer != nullptr;
        extras.is_quantised = quantised;
        extras.quantising.sources = quantised_sources;
        extras.quantising.result = task.step->quantises;
        extras.adds_directly = !all_packed && task.step->last_touch > task.step->sources;
    }
    if (index + 1 == max(uint32_t{task.step->last_touch}, 1U))
        extras.rows = Rows::of(task, task.step->last_touch ? end.data : nullptr);
}

// False if a source could not be unpacked.
DEVICE bool combine_through_scratch(const Work &work, Extras &extras, uint32_t copy_thread) {
    const uint32_t sources = extras.packed & ((1U << work.sources) - 1);
    const uint32_t destinations = extras.packed - sources;
    for (uint32_t left = sources; left; left &= left - 1) {
        uint32_t i = __ffs(left) - 1;
        if (!pack_format_of(extras.types[i]).size ||
            !unpack_slot(extras.types[i], extras.packer, extras.slots[i], extras.lengths[i],
                         work.data[i], work.bytes, copy_thread)) {
            if (copy_thread == 0)
                extras.unsound = i;
            return false;
        }
    }
    if (!extras.only_packs)
        combine(work, copy_thread);
    copy_sync_and(true);
    if (destinations) {
        const uint8_t *plain = work.data[__ffs(destinations) - 1];
        uint32_t length = pack_slots(work.type, extras.packer, plain, work.bytes, extras.slots,
                                     destinations, copy_thread);
        for (uint32_t left = length ? 0 : destinations; left; left &= left - 1)
            copy_vecs<false>(extras.slots[__ffs(left) - 1], plain, work.bytes, copy_thread);
        if (copy_thread == 0)
            extras.length = length;
    }
    return true;
}

// By the copy threads, up to their second barrier with the sync warp and beyond. False if the block
// halts.
DEVICE bool combine_with_extras(const Work &work, Extras &extras, uint32_t copy_thread) {
    if (extras.is_quantised) {
        combine_quantised(work, extras.quantising, extras.quantiser, extras.slots, copy_thread);
        if (copy_thread == 0)
            extras.length = quant_length(work.bytes);
        return block_sync_and(true);
    }
    const Rows rows = extras.rows; // the sync warp soon describes the next task
    const bool direct = extras.adds_directly;
    const bool sound = direct || combine_through_scratch(work, extras, copy_thread);
    if (sound && rows.output) {
        if (!direct)
            copy_sync_and(true); // the packer's memory becomes the squares'
        rows.with_type([&](auto norm) {
            rows.add(norm, direct ? work.data : &extras.rows.output, direct ? work.sources : 1,
                     direct ? work.destinations : 0, extras.squares, copy_thread);
        });
    }
    if (!block_sync_and(sound))
        return false;
    if (rows.output)
        rows.with_type([&](auto norm) { rows.scale(norm, extras.squares, copy_thread); });
    return true;
}
