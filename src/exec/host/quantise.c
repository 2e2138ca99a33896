/* Goes through a task a block at a time. cuda/quantise.cuh takes the same steps. */
#include "exec/host/quantise.h"

#include "base/base.h"

struct block {
    const struct host_loops *loops;
    uint32_t type;
    uint16_t elements[QUANT_BLOCK];
    uint8_t codes[QUANT_BLOCK]; /* in the order of the elements */
    uint32_t scales;
};

/* Of those below `limit`, and other than the one at `except`. */
static uint16_t largest_magnitude(const uint16_t *elements, uint16_t limit, uint16_t except) {
    int16_t largest = 0;
    for (uint16_t i = 0; i < (uint16_t)QUANT_BLOCK; i++) {
        int16_t magnitude = (int16_t)(elements[i] & INT16_MAX);
        magnitude = (int16_t)(((magnitude < limit) & (i != except)) ? magnitude : 0);
        largest = (int16_t)(magnitude > largest ? magnitude : largest);
    }
    return (uint16_t)largest;
}

static uint32_t find_scales(const struct block *block) {
    uint16_t infinite = (uint16_t)quant_infinite_magnitude(block->type);
    uint16_t largest = largest_magnitude(block->elements, infinite, QUANT_BLOCK);
    uint16_t place = 0;
    while (place < QUANT_BLOCK && (block->elements[place] & INT16_MAX) != largest)
        place++;
    return quant_scales(block->type, largest, largest_magnitude(block->elements, infinite, place),
                        largest_magnitude(block->elements, UINT16_MAX, QUANT_BLOCK) >= infinite);
}

/* The scale, and then the largest. */
static void widen_scales(const struct block *block, float wide[2]) {
    const uint16_t magnitudes[] = {block->scales & INT16_MAX, block->scales >> 16 & INT16_MAX};
    block->loops->widen(wide, magnitudes, COUNT_OF(magnitudes));
}

static void encode(struct block *block) {
    float values[QUANT_BLOCK];
    float scales[2];
    block->scales = find_scales(block);
    widen_scales(block, scales);
    block->loops->widen(values, block->elements, QUANT_BLOCK);
    float steps_in_one = quant_steps_in_one(scales[0]);
    for (uint32_t i = 0; i < QUANT_BLOCK; i++)
        block->codes[i] = (uint8_t)quant_code(values[i], steps_in_one);
    for (uint32_t i = 0; block->scales & QUANT_HAS_SPECIALS && i < QUANT_BLOCK; i++)
        block->codes[i] = (uint8_t)quant_special_code(values[i], block->codes[i]);
}

static void decode(struct block *block) {
    float values[QUANT_BLOCK];
    float scales[2];
    widen_scales(block, scales);
    for (uint32_t i = 0; i < QUANT_BLOCK; i++)
        values[i] = quant_value(block->codes[i], scales[0], scales[1]);
    for (uint32_t i = 0; block->scales & QUANT_HAS_SPECIALS && i < QUANT_BLOCK; i++)
        values[i] = quant_special_value(block->codes[i], values[i]);
    block->loops->narrow(block->elements, values, QUANT_BLOCK);
}

/* Where one block of a task lies. */
struct place {
    size_t scales_at, codes_at; /* in a slot */
    size_t offset, bytes;       /* in a buffer */
};

static void read_slot(struct block *block, const uint8_t *slot, const struct place *place) {
    memcpy(&block->scales, slot + place->scales_at, sizeof block->scales);
    for (uint32_t at = 0; at < QUANT_BLOCK; at += QUANT_RUN)
        memcpy(block->codes + quant_run_start(at / QUANT_RUN), slot + place->codes_at + at,
               QUANT_RUN);
}

static void write_slot(const struct block *block, uint8_t *slot, const struct place *place) {
    memcpy(slot + place->scales_at, &block->scales, sizeof block->scales);
    for (uint32_t at = 0; at < QUANT_BLOCK; at += QUANT_RUN)
        memcpy(slot + place->codes_at + at, block->codes + quant_run_start(at / QUANT_RUN),
               QUANT_RUN);
}

static void read_source(struct block *block, const struct host_work *work,
                        struct host_quantising quantising, uint32_t source,
                        const struct place *place) {
    if (quantising.slots >> source & 1) {
        read_slot(block, work->data[source], place);
    } else {
        memset(block->elements, 0, sizeof block->elements);
        memcpy(block->elements, work->data[source] + place->offset, place->bytes);
    }
    if (quantising.sources >> source & 1)
        encode(block);
    if ((quantising.slots | quantising.sources) >> source & 1)
        decode(block);
}

static void combine_block(struct block *block, const struct host_work *work,
                          struct host_quantising quantising, const struct place *place) {
    float totals[QUANT_BLOCK];
    float values[QUANT_BLOCK];
    for (uint32_t source = 0; source < work->source_count; source++) {
        read_source(block, work, quantising, source, place);
        if (work->source_count > 1)
            block->loops->widen(source ? values : totals, block->elements, QUANT_BLOCK);
        if (source)
            block->loops->reduce_op[EXEC_SUM](totals, totals, values, QUANT_BLOCK);
    }
    if (work->source_count > 1)
        block->loops->narrow(block->elements, totals, QUANT_BLOCK);
    if (quantising.result)
        encode(block);
    bool is_decoded = !quantising.result;
    for (uint32_t i = 0, end = work->source_count; i < work->destination_count; i++, end++) {
        if (quantising.slots >> end & 1) {
            write_slot(block, work->data[end], place);
            continue;
        }
        if (!is_decoded)
            decode(block);
        is_decoded = true;
        memcpy(work->data[end] + place->offset, block->elements, place->bytes);
    }
}

void host_combine_quantised(const struct host_instructions *instructions,
                            const struct host_work *work, struct host_quantising quantising) {
    struct block block = {.loops = &instructions->types[work->arithmetic->type],
                          .type = work->arithmetic->type};
    struct place place = {QUANT_SCALES_AT, quant_codes_at(work->bytes), 0, 0};
    for (uint32_t i = 0, end = work->source_count; i < work->destination_count; i++, end++)
        if (quantising.slots >> end & 1)
            memcpy(memset(work->data[end], 0, place.codes_at), &work->bytes, sizeof work->bytes);
    for (; place.offset < work->bytes; place.offset += QUANT_BLOCK_BYTES) {
        place.bytes = MIN(work->bytes - place.offset, QUANT_BLOCK_BYTES);
        combine_block(&block, work, quantising, &place);
        place.scales_at += sizeof block.scales;
        place.codes_at += QUANT_BLOCK;
    }
}
