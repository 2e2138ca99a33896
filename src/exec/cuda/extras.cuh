// What only some programs do around a task's arithmetic: unpack its sources before, and pack its
// destinations and normalise its rows after. Packed slots stand in the arithmetic as scratch, which
// stays in the GPU's cache. It takes more registers, so it has kernels of its own.
#pragma once

#include "exec/cuda/combine.cuh"
#include "exec/cuda/norm.cuh"
#include "exec/cuda/pack.cuh"

// Beside a Work, in shared memory.
struct Extras {
    union {
        Packer packer;
        float squares[LINK_BULK_PAYLOAD / VEC_BYTES];
    };
    uint8_t *slots[2 * PLAN_FAN_MAX];
    uint32_t lengths[PLAN_FAN_MAX]; // of the packed sources
    uint8_t types[PLAN_FAN_MAX];    // likewise: their senders'
    uint32_t packed;                // a bit for each end that scratch stands in for
    uint32_t length;                // of the packed destinations; 0 if they went as they were
    uint32_t unsound;               // the source that could not be unpacked
    Rows rows;                      // to normalise
    bool adds_directly;             // they are what the task makes, and nothing is packed
};

// By the sync warp, once it has described the work.
DEVICE void describe_extras(const kernel_launch &launch, const exec_task &task, const exec_end &end,
                            Work &work, Extras &extras) {
    uint32_t index = threadIdx.x;
    bool source = index < task.step->sources;
    link_header header = source && end.packs ? header_of(end) : link_header{};
    bool packed = end.packs && (!source || header.encoding == LINK_PACKED);
    uint32_t all_packed = __ballot_sync(WHOLE_WARP, packed);
    if (packed) {
        uint32_t scratch_slot = blockIdx.x * launch.scratch_slots + (source ? index + 1 : 0);
        extras.slots[index] = end.data;
        work.data[index] = launch.scratch + size_t{scratch_slot} * LINK_BULK_PAYLOAD;
    }
    if (source) {
        extras.lengths[index] = header.length;
        extras.types[index] = exec_signature_type(header.signature);
    }
    if (index == 0) {
        extras.packed = all_packed;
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
