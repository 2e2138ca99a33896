/* The lossless packing of a slot of floats. Both C and CUDA compile this.
 *
 * Real tensors use few of the exponents that there are. So each slot names its seven commonest, and
 * an element becomes its sign and fraction with a 3-bit code: one of those seven, or an escape,
 * whose exponent is a byte of its own further on. No number is interpreted, so every bit pattern
 * comes back as it was. A packed payload is:
 *
 *   the head
 *   for each whole group of 32 units of 32 elements: word 0 of every unit, then word 1, and so on
 *   the escapes, padded with zeros to a multiple of 16
 *   the elements that fill no group, as they are
 *
 * A unit is every 32nd vector of its group, so that a warp's accesses lie side by side. Its words
 * are the codes, and then the signs and fractions. All is done to four elements at a time, by
 * moving whole bytes. So an exponent's bits lie in its byte wherever that is cheapest. */
#pragma once

#include "exec/program.h"

#ifdef __CUDACC__
#define PACK_INLINE __host__ __device__ __forceinline__ static
#define PACK_UNROLLED _Pragma("unroll")
#else
#define PACK_INLINE static inline __attribute__((always_inline))
#define PACK_UNROLLED _Pragma("GCC unroll 32")
#endif

enum {
    PACK_UNIT = 32,
    PACK_GROUP = 32 * PACK_UNIT,
    PACK_GROUPS_MAX = LINK_BULK_PAYLOAD / 2 / PACK_GROUP,
    PACK_QUADS = PACK_UNIT / 4, /* words that have a byte of each of a unit's elements */
    PACK_VEC_BYTES = 16,
    PACK_CODE_BITS = 3,
    PACK_ESCAPE = (1 << PACK_CODE_BITS) - 1,
    PACK_ESCAPES_MAX = 16 << 10,
    PACK_EXPONENTS = 256,
    PACK_SAMPLES = 1024,
    PACK_SAMPLES_COVERED = PACK_SAMPLES * 4 / 5, /* with fewer, it would hardly shrink */
    PACK_HEAD_BYTES = 256,
};

struct pack_head {
    uint32_t bytes; /* unpacked */
    uint32_t escapes;
    uint8_t common[PACK_ESCAPE + 1];
    uint16_t starts[PACK_GROUPS_MAX]; /* each group's first escape */
    uint8_t zeros[PACK_HEAD_BYTES - 16 - 2 * PACK_GROUPS_MAX];
};

struct pack_format {
    uint32_t size, fraction_bits;
};

/* Its size is 0 for a type that is not packed. */
PACK_INLINE struct pack_format pack_format_of(uint32_t type) {
    struct pack_format bfloat16 = {2, 7}, float16 = {2, 10}, float32 = {4, 23}, none = {0, 0};
    return type == EXEC_BFLOAT16  ? bfloat16
           : type == EXEC_FLOAT16 ? float16
           : type == EXEC_FLOAT32 ? float32
                                  : none;
}

/* Or else its exponent has 8 bits. */
PACK_INLINE bool pack_is_float16(struct pack_format format) {
    return format.fraction_bits == 10;
}

/* The bits of a packed element, and so the words of a packed unit. */
PACK_INLINE uint32_t pack_width(struct pack_format format) {
    return format.fraction_bits + 1 + PACK_CODE_BITS;
}

struct pack_layout {
    uint32_t groups;
    uint32_t escapes_at, rest_at, length; /* in the packed payload */
    uint32_t rest_from;                   /* in the plain one */
};

PACK_INLINE struct pack_layout pack_layout_of(struct pack_format format, uint32_t bytes,
                                              uint32_t escapes) {
    struct pack_layout layout;
    layout.groups = bytes / format.size / PACK_GROUP;
    layout.rest_from = layout.groups * PACK_GROUP * format.size;
    layout.escapes_at = PACK_HEAD_BYTES + layout.groups * PACK_GROUP / 8 * pack_width(format);
    layout.rest_at = layout.escapes_at + (escapes + 15) / 16 * 16;
    layout.length = layout.rest_at + bytes - layout.rest_from;
    return layout;
}

PACK_INLINE bool pack_is_worth_it(struct pack_format format, uint32_t bytes, uint32_t escapes) {
    return escapes <= PACK_ESCAPES_MAX &&
           pack_layout_of(format, bytes, escapes).length < bytes - bytes / 32;
}

/* For a head from the wire. If this holds, only its `starts` can still be out of bounds. */
PACK_INLINE bool pack_head_fits(struct pack_format format, const struct pack_head *head,
                                uint32_t bytes, uint32_t length) {
    return length < bytes && head->bytes == bytes && head->escapes <= PACK_ESCAPES_MAX &&
           pack_layout_of(format, bytes, head->escapes).length == length;
}

/* Where a unit's word 0 lies, in words from the start of the payload. The others are 32 apart. */
PACK_INLINE uint32_t pack_unit_at(struct pack_format format, uint32_t group, uint32_t unit) {
    return PACK_HEAD_BYTES / 4 + group * 32 * pack_width(format) + unit;
}

PACK_INLINE uint32_t pack_vecs(struct pack_format format) {
    return PACK_UNIT * format.size / PACK_VEC_BYTES;
}

/* Where one of a unit's vectors lies, in bytes from the start of the plain payload. */
PACK_INLINE uint32_t pack_vec_at(struct pack_format format, uint32_t group, uint32_t unit,
                                 uint32_t vec) {
    return ((group * pack_vecs(format) + vec) * 32 + unit) * PACK_VEC_BYTES;
}

/* Four of eight bytes, each named by a nibble of `selector` that is below 8. */
PACK_INLINE uint32_t pack_pick(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
    uint32_t picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
#else
    uint32_t picked = 0;
    PACK_UNROLLED
    for (uint32_t i = 0; i < 4; i++)
        picked |= (uint32_t)(uint8_t)(((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * i & 7))
                  << 8 * i;
#endif
    return picked;
}

/* Each byte of `rest` with the top bit of that of `tops`. */
PACK_INLINE uint32_t pack_with_tops(uint32_t rest, uint32_t tops) {
    return (rest & 0x7f7f7f7f) | (tops & 0x80808080);
}

/* Of four elements, from the highest byte of each and the next. */
PACK_INLINE uint32_t pack_exponents(struct pack_format format, uint32_t highs, uint32_t lows) {
    return pack_is_float16(format) ? highs & 0x7c7c7c7c : pack_with_tops(highs, lows);
}

/* The exponent of one of the samples. They are scattered, so as not to keep to a few columns. */
PACK_INLINE uint32_t pack_sample(struct pack_format format, const uint8_t *plain, uint32_t bytes,
                                 uint32_t index) {
    uint32_t stride = bytes / format.size / PACK_SAMPLES;
    const uint8_t *top = plain + (index * stride + index * 37 % stride + 1) * format.size - 2;
    return pack_exponents(format, top[1], top[0]);
}

/* Orders the exponents by how often they were sampled, with no ties. */
PACK_INLINE uint32_t pack_score(uint32_t exponent, uint32_t samples) {
    return samples * PACK_EXPONENTS + exponent;
}

/* The code for an exponent, given the scores of all that were sampled. */
PACK_INLINE uint32_t pack_code_for(uint32_t score, const uint32_t *scores, uint32_t count) {
    uint32_t commoner = 0;
    if (score < PACK_EXPONENTS)
        return PACK_ESCAPE;
    for (uint32_t other = 0; other < count; other++)
        commoner += scores[other] > score;
    return commoner < PACK_ESCAPE ? commoner : (uint32_t)PACK_ESCAPE;
}

/* The rest works on one unit, as arrays of words that a GPU thread keeps in registers. Values of 3
 * bits are nibbles there, in four words. */

enum { PACK_NIBBLE_WORDS = PACK_UNIT / 8, PACK_NIBBLE_ONES = 0x11111111 };

/* The fourth word goes into the bits that the other three have to spare. */
PACK_INLINE void pack_fold(const uint32_t *nibbles, uint32_t *folded) {
    PACK_UNROLLED
    for (uint32_t bit = 0; bit < PACK_CODE_BITS; bit++)
        folded[bit] = nibbles[bit] | (nibbles[3] << (3 - bit) & 8U * PACK_NIBBLE_ONES);
}

PACK_INLINE void pack_unfold(const uint32_t *folded, uint32_t *nibbles) {
    nibbles[3] = 0;
    PACK_UNROLLED
    for (uint32_t bit = 0; bit < PACK_CODE_BITS; bit++) {
        nibbles[bit] = folded[bit] & 7U * PACK_NIBBLE_ONES;
        nibbles[3] |= folded[bit] >> (3 - bit) & (uint32_t)PACK_NIBBLE_ONES << bit;
    }
}

/* A bit for each element that escapes. Its escapes are in the order of those bits. */
PACK_INLINE uint32_t pack_find_escapes(const uint32_t *codes) {
    uint32_t escaping = 0;
    PACK_UNROLLED
    for (uint32_t word = 0; word < PACK_NIBBLE_WORDS; word++)
        escaping |= ((codes[word] + PACK_NIBBLE_ONES) & 8U * PACK_NIBBLE_ONES) >> (3 - word);
    return escaping;
}

/* The element that the lowest of those bits stands for. */
PACK_INLINE uint32_t pack_first_escape(uint32_t escaping) {
#ifdef __CUDA_ARCH__
    uint32_t bit = __ffs(escaping) - 1;
#else
    uint32_t bit = (uint32_t)__builtin_ctz(escaping);
#endif
    return bit % 4 * 8 + bit / 4;
}

/* Parts the elements into their exponents, a byte each, and all else. */
PACK_INLINE void pack_split(struct pack_format format, const uint32_t *plain, uint32_t *exponents,
                            uint32_t *rest) {
    uint32_t odd_bits[PACK_NIBBLE_WORDS] = {0, 0, 0, 0}; /* what else fp16's high bytes have */
    PACK_UNROLLED
    for (uint32_t quad = 0; quad < PACK_QUADS; quad++) {
        uint32_t tops[2]; /* the highest 16 bits of each */
        PACK_UNROLLED
        for (uint32_t i = 0; i < 2; i++) {
            const uint32_t *pair = &plain[(2 * quad + i) * format.size / 2];
            tops[i] = format.size == 2 ? pair[0] : pack_pick(pair[0], pair[1], 0x7632);
            if (format.size == 4)
                rest[PACK_QUADS + 2 * quad + i] = pack_pick(pair[0], pair[1], 0x5410);
        }
        uint32_t highs = pack_pick(tops[0], tops[1], 0x7531);
        uint32_t lows = pack_pick(tops[0], tops[1], 0x6420);
        exponents[quad] = pack_exponents(format, highs, lows);
        rest[quad] = pack_is_float16(format) ? lows : pack_with_tops(lows, highs);
        odd_bits[quad / 2] |= ((highs & 0x03030303) | (highs >> 5 & 0x04040404)) << quad % 2 * 4;
    }
    if (pack_is_float16(format))
        pack_fold(odd_bits, &rest[PACK_QUADS]);
}

PACK_INLINE void pack_join(struct pack_format format, const uint32_t *exponents,
                           const uint32_t *rest, uint32_t *plain) {
    uint32_t odd_bits[PACK_NIBBLE_WORDS] = {0, 0, 0, 0};
    if (pack_is_float16(format))
        pack_unfold(&rest[PACK_QUADS], odd_bits);
    PACK_UNROLLED
    for (uint32_t quad = 0; quad < PACK_QUADS; quad++) {
        uint32_t highs = pack_with_tops(exponents[quad], rest[quad]);
        uint32_t lows = pack_with_tops(rest[quad], exponents[quad]);
        if (pack_is_float16(format)) {
            uint32_t bits = odd_bits[quad / 2] >> quad % 2 * 4;
            highs = exponents[quad] | (bits & 0x03030303) | (bits & 0x04040404) << 5;
            lows = rest[quad];
        }
        PACK_UNROLLED
        for (uint32_t i = 0; i < 2; i++) {
            uint32_t tops = pack_pick(lows, highs, i ? 0x7362 : 0x5140);
            uint32_t *pair = &plain[(2 * quad + i) * format.size / 2];
            if (format.size == 2) {
                pair[0] = tops;
                continue;
            }
            pair[0] = pack_pick(rest[PACK_QUADS + 2 * quad + i], tops, 0x5410);
            pair[1] = pack_pick(rest[PACK_QUADS + 2 * quad + i], tops, 0x7632);
        }
    }
}

/* `codes` has one for each exponent. Returns the elements that escape. */
PACK_INLINE uint32_t pack_unit(struct pack_format format, const uint8_t *codes,
                               const uint32_t *plain, uint32_t *exponents, uint32_t *packed) {
    uint32_t nibbles[PACK_NIBBLE_WORDS] = {0, 0, 0, 0};
    pack_split(format, plain, exponents, &packed[PACK_CODE_BITS]);
    PACK_UNROLLED
    for (uint32_t i = 0; i < PACK_UNIT; i++)
        nibbles[i / 8] += (uint32_t)codes[pack_pick(exponents[i / 4], 0, 0x4440 + i % 4)]
                          << i % 8 * 4;
    pack_fold(nibbles, packed);
    return pack_find_escapes(nibbles);
}

/* Gives the exponents of the elements that do not escape, and returns those that do. `common` is
 * the head's, as two words. */
PACK_INLINE uint32_t unpack_exponents(const uint32_t *common, const uint32_t *packed,
                                      uint32_t *exponents) {
    uint32_t nibbles[PACK_NIBBLE_WORDS];
    pack_unfold(packed, nibbles);
    PACK_UNROLLED
    for (uint32_t quad = 0; quad < PACK_QUADS; quad++)
        exponents[quad] = pack_pick(common[0], common[1], nibbles[quad / 2] >> quad % 2 * 16);
    return pack_find_escapes(nibbles);
}

/* These two index a unit's exponents, which must therefore be in memory. */

PACK_INLINE void pack_escapes(const uint8_t *exponents, uint32_t escaping, uint8_t *escapes) {
    for (; escaping; escaping &= escaping - 1)
        *escapes++ = exponents[pack_first_escape(escaping)];
}

PACK_INLINE void unpack_escapes(const uint8_t *escapes, uint32_t escaping, uint8_t *exponents) {
    for (; escaping; escaping &= escaping - 1)
        exponents[pack_first_escape(escaping)] = *escapes++;
}
