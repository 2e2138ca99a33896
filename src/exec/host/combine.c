/* Goes through a task in blocks that stay in the first-level cache. */
#include "exec/host/combine.h"

#include "exec/exec.h"

enum { BLOCK_BYTES = 4096 }; /* in wide form */

#if defined(__x86_64__)
extern const struct host_instructions host_instructions_avx512, host_instructions_avx2,
    host_instructions_sse2;

const struct host_instructions *host_instructions(uint32_t index) {
    static const struct host_instructions *const all[] = {
        &host_instructions_avx512, &host_instructions_avx2, &host_instructions_sse2};
    __builtin_cpu_init();
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
    index += avx512 ? 0 : __builtin_cpu_supports("avx2") ? 1 : 2;
    return index < COUNT_OF(all) ? all[index] : NULL;
}
#else
/* Every 64-bit Arm has NEON. */
extern const struct host_instructions host_instructions_neon;

const struct host_instructions *host_instructions(uint32_t index) {
    return index ? NULL : &host_instructions_neon;
}
#endif

struct combining {
    const struct host_work *work;
    const struct host_loops *loops;
    _Alignas(64) uint8_t total[BLOCK_BYTES], operand[BLOCK_BYTES], rounded[BLOCK_BYTES / 2];
    uint8_t factor[sizeof(uint64_t)];
};

/* A block of a source in wide form: where it is, or in `room`. */
static const void *fetch(struct combining *c, uint32_t source, size_t offset, size_t count,
                         void *room) {
    const void *values = c->work->data[source] + offset;
    if (c->loops->widen) {
        c->loops->widen(room, values, count);
        values = room;
    }
    if (!(c->work->scaled >> source & 1))
        return values;
    c->loops->scale(room, values, c->factor, count);
    if (c->loops->widen) {
        c->loops->narrow(c->rounded, room, count);
        c->loops->widen(room, c->rounded, count);
    }
    return room;
}

static void spread(const struct host_work *work, const uint8_t *from, size_t offset, size_t bytes) {
    for (uint32_t i = 0; i < work->destination_count; i++) {
        uint8_t *to = work->data[work->source_count + i] + offset;
        if (to != from)
            memcpy(to, from, bytes);
    }
}

static void combine_block(struct combining *c, size_t offset, size_t bytes, size_t count) {
    const struct host_work *work = c->work;
    uint8_t *destination = work->data[work->source_count] + offset;
    const void *total = fetch(c, 0, offset, count, c->total);
    for (uint32_t source = 1; source < work->source_count; source++) {
        void *to = source + 1 == work->source_count && !c->loops->narrow ? destination : c->total;
        c->loops->reduce_op[work->arithmetic->reduce_op](
            to, total, fetch(c, source, offset, count, c->operand), count);
        total = to;
    }
    if (c->loops->narrow)
        c->loops->narrow(destination, total, count);
    else if (total != destination)
        memcpy(destination, total, bytes);
    if (work->finishes && work->arithmetic->divisor)
        c->loops->divide(destination, work->arithmetic->divisor, count);
    spread(work, destination, offset, bytes);
}

void host_combine(const struct host_instructions *instructions, const struct host_work *work) {
    const struct exec_arithmetic *arithmetic = work->arithmetic;
    if (!work->bytes)
        return;
    if (work->source_count == 1 && !work->scaled && !(work->finishes && arithmetic->divisor)) {
        spread(work, work->data[0], 0, work->bytes);
        return;
    }
    struct combining c;
    c.work = work;
    c.loops = &instructions->types[arithmetic->type];
    size_t size = exec_type_size(arithmetic->type);
    if (work->scaled) {
        const void *scale = arithmetic->scale_at ? arithmetic->scale_at : &arithmetic->scale;
        memcpy(c.rounded, scale, size);
        memcpy(c.factor, scale, size);
        if (c.loops->widen)
            c.loops->widen(c.factor, c.rounded, 1);
    }
    size_t block = c.loops->widen ? BLOCK_BYTES / sizeof(float) * size : BLOCK_BYTES;
    for (size_t offset = 0; offset < work->bytes; offset += block) {
        size_t bytes = MIN(block, work->bytes - offset);
        combine_block(&c, offset, bytes, bytes / size);
    }
}
