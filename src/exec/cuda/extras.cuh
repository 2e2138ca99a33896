// What only some programs do around a task's arithmetic: unpack its sources before, and pack its
// destinations and normalise its rows after. Packed slots stand in the arithmetic as scratch, which
// stays in the GPU's cache. A quantised task has arithmetic of its own. All this takes more
// registers, so it has kernels of its own.
#pragma once

#include "exec/cuda/combine.cuh"
#include "exec/cuda/norm.cuh"
#include "exec/cuda/pack.cuh"
#include "exec/cuda/quantise.cuh"

// The copy threads', in shared memory.
union Workspace {
    Packer packer;
    Quantiser quantiser;
    float squares[LINK_BULK_PAYLOAD / VEC_BYTES];
};

// Beside a Work, in shared memory.
struct Extras {
    uint8_t *slots[2 * PLAN_FAN_MAX]; // the packed ones; or scratch for each quantised source
    uint32_t lengths[PLAN_FAN_MAX];   // of the packed sources
    uint8_t types[PLAN_FAN_MAX];      // likewise: their senders'
    uint32_t packed;                  // a bit for each end that scratch stands in for
    uint32_t length;                  // of the packed destinations; 0 if they went as they were
    uint32_t unsound;                 // the source that could not be unpacked
    Rows rows;                        // to normalise
    bool adds_directly;               // they are what the task makes, and nothing is packed
    bool only_packs;                  // or unpacks: see Shortcut
    const uint8_t *addend;            // with that: a buffer to add while unpacking; or null
    bool is_quantised;
    Quantising quantising;
};

DEVICE uint8_t *scratch_for(const kernel_launch &launch, uint32_t index, bool source) {
    uint32_t scratch_slot = blockIdx.x * launch.scratch_slots + (source ? index + 1 : 0);
    return launch.scratch + size_t{scratch_slot} * LINK_BULK_PAYLOAD;
}

// A task needs neither scratch nor combine() if it only copies between one buffer and packed slots,
// since that buffer can stand in for them. Nor does one that adds a packed slot to a buffer.
struct Shortcut {
    bool applies;
    uint8_t *plain; // stands in for all the packed ends; null for the destinations' scratch
    const uint8_t *addend;
};

// By the sync warp. `packed` has a bit for each packed end.
DEVICE Shortcut find_shortcut(const Work &work, const exec_task &task, const exec_end &end,
                              uint32_t packed) {
    const uint32_t others = ~packed & (~0U >> (KERNEL_WARP - work.sources - work.destinations));
    const uint32_t sources = others & ((1U << work.sources) - 1);
    const bool adds = work.sources == 2 && __popc(sources) == 1 && work.type != EXEC_FLOAT32 &&
                      task.bytes % (2 * PACK_GROUP) == 0;
    const uint32_t buffers = adds ? others - sources : others;
    Shortcut shortcut;
    shortcut.applies = work.is_simple && !work.scaled && !(others & work.slots) &&
                       (adds ? __popc(buffers) <= 1 : work.sources == 1 && __popc(buffers) == 1);
    shortcut.plain = shuffle_pointer(buffers ? end.data : nullptr, __ffs(buffers) - 1);
    shortcut.addend = shuffle_pointer(adds ? end.data : nullptr, __ffs(sources) - 1);
    return shortcut;
}

// By the sync warp, in one trip to host memory. Only sources may want theirs.
DEVICE link_header fetch_header(const exec_end &end, bool is_wanted) {
    const uint32_t lane = lane_number();
    const uint8_t *payload = shuffle_pointer(is_wanted ? end.data : nullptr, lane / 2);
    uint4 half = make_uint4(0, 0, 0, 0), halves[2];
    __syncwarp(); // Another thread has acquired the slot.
    if (payload)
        half = load_coherent(payload - sizeof(link_header) + lane % 2 * VEC_BYTES);
#pragma unroll
    for (uint32_t i = 0; i < 2; i++) {
        const auto word = [=](uint32_t own) { return __shfl_sync(WHOLE_WARP, own, 2 * lane + i); };
        halves[i] = make_uint4(word(half.x), word(half.y), word(half.z), word(half.w));
    }
    link_header header;
    memcpy(&header, halves, sizeof header);
    return header;
}

// By the sync warp, once it has described the work.
DEVICE void describe_extras(const kernel_launch &launch, const exec_program *program,
                            const exec_task &task, const exec_end &end, Work &work,
                            Extras &extras) {
    const uint32_t index = lane_number();
    const bool source = index < task.step->sources;
    bool packed = end.packs == LINK_PACKED;
    const link_header header = fetch_header(end, source && packed);
    if (source && packed) {
        packed = header.encoding == LINK_PACKED;
        extras.lengths[index] = header.length;
        extras.types[index] = exec_signature_type(header.signature);
    }
    const uint32_t all_packed = __ballot_sync(WHOLE_WARP, packed);
    __syncwarp();
    const Shortcut shortcut = find_shortcut(work, task, end, all_packed);
    const bool only_packs = all_packed && shortcut.applies;
    if (packed) {
        extras.slots[index] = end.data;
        work.data[index] = only_packs && shortcut.plain
                               ? shortcut.plain
                               : scratch_for(launch, index, source && !only_packs);
    }
    const bool quantised = __any_sync(WHOLE_WARP, end.packs == LINK_QUANTISED);
    const uint32_t quantised_sources =
        __ballot_sync(WHOLE_WARP, exec_quantises_source(program, &task, index));
    if (quantised && source)
        extras.slots[index] = scratch_for(launch, index, source);
    if (index == 0) {
        extras.packed = all_packed;
        extras.only_packs = only_packs;
        extras.addend = only_packs ? shortcut.addend : nullptr;
        extras.is_quantised = quantised;
        extras.quantising.sources = quantised_sources;
        extras.quantising.result = task.step->quantises;
        extras.adds_directly = !all_packed && task.step->last_touch > task.step->sources;
    }
    if (index + 1 == max(uint32_t{task.step->last_touch}, 1U))
        extras.rows = Rows::of(task, task.step->last_touch ? end.data : nullptr);
}

// For data that did not shrink. Rounds `bytes` up to whole vectors.
DEVICE void copy_slot(uint8_t *to, const uint8_t *from, uint32_t bytes, uint32_t copy_thread) {
    constexpr uint32_t ROWS = 8;
#pragma unroll 1
    for (uint32_t first = copy_thread * VEC_BYTES; first < bytes; first += ROWS * STRIDE) {
        uint4 vecs[ROWS] = {};
#pragma unroll
        for (uint32_t row = 0; row < ROWS; row++)
            if (first + row * STRIDE < bytes)
                vecs[row] = __ldcg(reinterpret_cast<const uint4 *>(from + first + row * STRIDE));
#pragma unroll
        for (uint32_t row = 0; row < ROWS; row++)
            if (first + row * STRIDE < bytes)
                __stwb(reinterpret_cast<uint4 *>(to + first + row * STRIDE), vecs[row]);
    }
}

// False if a source could not be unpacked.
DEVICE bool combine_through_scratch(const Work &work, Extras &extras, Workspace &workspace,
                                    uint32_t copy_thread) {
    const uint32_t sources = extras.packed & ((1U << work.sources) - 1);
    const uint32_t destinations = extras.packed - sources;
    for (uint32_t left = sources; left; left &= left - 1) {
        uint32_t i = __ffs(left) - 1;
        const Unpacking job{extras.slots[i], extras.lengths[i], work.bytes, work.data[i],
                            extras.addend};
        if (!pack_format_of(extras.types[i]).size ||
            !unpack_slot(extras.types[i], workspace.packer, job)) {
            if (copy_thread == 0)
                extras.unsound = i;
            return false;
        }
    }
    if (!extras.only_packs) {
        combine(work, copy_thread);
        copy_sync_and(true);
    }
    if (destinations) {
        const uint8_t *plain = work.data[__ffs(destinations) - 1];
        uint32_t length = pack_slots(work.type, workspace.packer, plain, work.bytes, extras.slots,
                                     destinations, copy_thread);
        for (uint32_t left = length ? 0 : destinations; left; left &= left - 1)
            copy_slot(extras.slots[__ffs(left) - 1], plain, work.bytes, copy_thread);
        if (copy_thread == 0)
            extras.length = length;
    }
    return true;
}

// By the copy threads, up to their second barrier with the sync warp and beyond. False if the block
// halts.
DEVICE bool combine_with_extras(const Work &work, Extras &extras, Workspace &workspace,
                                uint32_t copy_thread) {
    if (extras.is_quantised) {
        combine_quantised(work, extras.quantising, workspace.quantiser, extras.slots, copy_thread);
        if (copy_thread == 0)
            extras.length = quant_length(work.bytes);
        return block_sync_and(true);
    }
    const bool sound =
        extras.adds_directly || combine_through_scratch(work, extras, workspace, copy_thread);
    const Rows rows = extras.rows; // the sync warp soon describes the next task
    const bool direct = extras.adds_directly;
    if (sound && rows.output) {
        if (!direct)
            copy_sync_and(true); // the packer's memory becomes the squares'
        rows.with_type([&](auto norm) {
            rows.add(norm, direct ? work.data : &extras.rows.output, direct ? work.sources : 1,
                     direct ? work.destinations : 0, workspace.squares, copy_thread);
        });
    }
    if (!block_sync_and(sound))
        return false;
    if (rows.output)
        rows.with_type([&](auto norm) { rows.scale(norm, workspace.squares, copy_thread); });
    return true;
}
