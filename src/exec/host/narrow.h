/* Floats of 16 and 8 bits, to and from fp32, as the GPU converts them: to nearest even, with the
 * 8-bit kinds saturating. There are no branches and no subnormal fp32 on the way, so that loops of
 * these vectorise and do not depend on the thread's flush-to-zero mode. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "exec/float_bits.h"

#define NARROW_INLINE static inline __attribute__((always_inline))

struct narrow_format {
    uint32_t exponent_bits, fraction_bits;
    uint32_t finite_max; /* the code of the largest finite value */
    bool has_infinity, saturates;
};

#define NARROW_FLOAT16 ((struct narrow_format){5, 10, 0x7bff, true, false})
#define NARROW_E4M3 ((struct narrow_format){4, 3, 0x7e, false, true})
#define NARROW_E5M2 ((struct narrow_format){5, 2, 0x7b, true, true})

enum { FLOAT_FRACTION_BITS = 23, FLOAT_BIAS = 127, FLOAT_INFINITY = 0x7f800000 };

/* What turns the format's exponent field into fp32's. */
NARROW_INLINE uint32_t narrow_rebias(struct narrow_format format) {
    return (FLOAT_BIAS + 1 - (1U << (format.exponent_bits - 1))) << FLOAT_FRACTION_BITS;
}

/* The fp32 whose last place is worth the format's least subnormal. */
NARROW_INLINE uint32_t narrow_anchor(struct narrow_format format) {
    return narrow_rebias(format) +
           ((1 + FLOAT_FRACTION_BITS - format.fraction_bits) << FLOAT_FRACTION_BITS);
}

NARROW_INLINE float narrow_decode(struct narrow_format format, uint32_t code) {
    uint32_t sign_at = format.exponent_bits + format.fraction_bits;
    uint32_t size = code & ((1U << sign_at) - 1);
    uint32_t anchor = narrow_anchor(format);
    uint32_t normal =
        (size << (FLOAT_FRACTION_BITS - format.fraction_bits)) + narrow_rebias(format);
    uint32_t subnormal = float_bits(float_from_bits(anchor + size) - float_from_bits(anchor));
    uint32_t bits = size >> format.fraction_bits ? normal : subnormal;
    bits = size > format.finite_max ? FLOAT_INFINITY : bits;
    bits = size > format.finite_max + format.has_infinity ? INT32_MAX : bits;
    return float_from_bits(bits | (code >> sign_at) << 31);
}

NARROW_INLINE uint32_t round_off(uint32_t bits, uint32_t places) {
    return (bits + (1U << (places - 1)) - 1 + (bits >> places & 1)) >> places;
}

NARROW_INLINE uint32_t narrow_encode(struct narrow_format format, float value) {
    uint32_t sign_at = format.exponent_bits + format.fraction_bits;
    uint32_t size = float_bits(value) & INT32_MAX;
    uint32_t anchor = narrow_anchor(format);
    uint32_t most = format.finite_max + !format.saturates;
    uint32_t normal =
        round_off(size - narrow_rebias(format), FLOAT_FRACTION_BITS - format.fraction_bits);
    uint32_t subnormal = float_bits(float_from_bits(size) + float_from_bits(anchor)) - anchor;
    uint32_t code = size < narrow_rebias(format) + (1U << FLOAT_FRACTION_BITS) ? subnormal : normal;
    code = (code < most ? code : most) | (float_bits(value) >> 31) << sign_at;
    return size > FLOAT_INFINITY ? (1U << sign_at) - 1 : code;
}

NARROW_INLINE float bfloat16_decode(uint32_t code) {
    return float_from_bits(code << 16);
}

NARROW_INLINE uint32_t bfloat16_encode(float value) {
    return (float_bits(value) & INT32_MAX) > FLOAT_INFINITY ? INT16_MAX
                                                            : round_off(float_bits(value), 16);
}
