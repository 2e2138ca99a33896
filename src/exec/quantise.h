/* A slot of 16-bit floats as 8-bit codes. Both C and CUDA compile this, and get the same bits.
 *
 * Each block of 128 elements keeps its two largest finite magnitudes. The second is its scale, and
 * an element becomes one of 125 even steps each way from zero up to that. The largest has a code of
 * its own, so that an outlier neither changes nor costs its neighbours their precision. So have the
 * infinities and NaN. A payload, whose length depends on nothing but the plain one, is:
 *
 *   the plain length as a u32, and zeros up to QUANT_SCALES_AT
 *   a word of scales for each block, and zeros up to a whole line
 *   128 codes for each block, of which the last is filled up with zeros
 *
 * Any bytes of that length decode to something, so only the length needs a check. */
#pragma once

#include <string.h>

#include "exec/float_bits.h"
#include "exec/program.h"

enum {
    QUANT_BLOCK = 128,
    QUANT_BLOCK_BYTES = 2 * QUANT_BLOCK, /* plain */
    QUANT_RUN = 8,                       /* elements whose codes lie together */
    QUANT_SCALES_AT = 16,
    QUANT_CODES_AT_MAX = LINK_BULK_PAYLOAD / QUANT_BLOCK_BYTES * 4 + LINK_LINE,

    /* A code is QUANT_ZERO plus a level. These levels take either sign. */
    QUANT_ZERO = 128,
    QUANT_STEPS = 125,
    QUANT_OUTLIER = 126,
    QUANT_INFINITY = 127,
    QUANT_NAN_CODE = 0,

    /* A word of scales is two elements: the scale in its low half, and the largest in its high. */
    QUANT_MAGNITUDES = 0x7fff7fff,
    QUANT_HAS_SPECIALS = 0x8000, /* the block has an infinity or a NaN */
};

/* Floats from 2^23 on have no fraction. So adding this rounds a level, and leaves its code. */
#define QUANT_ROUNDER (0x1p23F + QUANT_ZERO)

BOTH_SIDES bool quant_takes(uint32_t type) {
    return type == EXEC_BFLOAT16 || type == EXEC_FLOAT16;
}

BOTH_SIDES uint32_t quant_blocks(uint32_t bytes) {
    return (bytes + QUANT_BLOCK_BYTES - 1) / QUANT_BLOCK_BYTES;
}

BOTH_SIDES uint32_t quant_codes_at(uint32_t bytes) {
    return (QUANT_SCALES_AT + 4 * quant_blocks(bytes) + LINK_LINE - 1) / LINK_LINE * LINK_LINE;
}

BOTH_SIDES uint32_t quant_length(uint32_t bytes) {
    return quant_codes_at(bytes) + quant_blocks(bytes) * QUANT_BLOCK;
}

/* The first element of a block's `run`-th run of codes. Runs come from its two halves in turn, so
 * that eight GPU threads with 16 codes each read and write their elements in whole sectors. */
BOTH_SIDES uint32_t quant_run_start(uint32_t run) {
    return run / 2 * QUANT_RUN + run % 2 * (QUANT_BLOCK / 2);
}

/* Magnitudes are elements without their signs, and compare as integers. */
BOTH_SIDES uint32_t quant_infinite_magnitude(uint32_t type) {
    return type == EXEC_BFLOAT16 ? 0x7f80 : 0x7c00;
}

/* A scale is at least 2^-100 in bf16, and above zero in fp16, so that its steps are normal fp32. */
BOTH_SIDES uint32_t quant_scales(uint32_t type, uint32_t largest, uint32_t second,
                                 bool has_specials) {
    uint32_t least = type == EXEC_BFLOAT16 ? (127 - 100) << 7 : 1;
    return largest << 16 | (second > least ? second : least) |
           (has_specials ? (uint32_t)QUANT_HAS_SPECIALS : 0);
}

BOTH_SIDES float quant_steps_in_one(float scale) {
    return (float)QUANT_STEPS / scale;
}

/* For a finite value. The code is the low byte. */
BOTH_SIDES uint32_t quant_code(float value, float steps_in_one) {
    const float most = QUANT_OUTLIER;
    float level = value * steps_in_one;
    level = level < most ? level : most;
    level = level > -most ? level : -most;
    return float_bits(level + QUANT_ROUNDER);
}

/* The caller rounds this to the element type. The scale and the outlier then come back exactly. */
BOTH_SIDES float quant_value(uint32_t code, float scale, float largest) {
    float level = float_from_bits(float_bits(0x1p23F) | code) - QUANT_ROUNDER;
    float step = scale * (1.0F / QUANT_STEPS);
    float outlier_step = largest * (1.0F / QUANT_OUTLIER);
    return level * (__builtin_fabsf(level) > (float)QUANT_STEPS ? outlier_step : step);
}

/* These two correct what those two gave, in a block with QUANT_HAS_SPECIALS. */

BOTH_SIDES uint32_t quant_special_code(float value, uint32_t code) {
    const uint32_t infinity = 0x7f800000, bits = float_bits(value);
    if ((bits & INT32_MAX) < infinity)
        return code;
    if ((bits & INT32_MAX) > infinity)
        return QUANT_NAN_CODE;
    return bits == infinity ? QUANT_ZERO + QUANT_INFINITY : QUANT_ZERO - QUANT_INFINITY;
}

BOTH_SIDES float quant_special_value(uint32_t code, float value) {
    return code == QUANT_NAN_CODE                ? float_from_bits(INT32_MAX)
           : code == QUANT_ZERO + QUANT_INFINITY ? float_from_bits(0x7f800000)
           : code == QUANT_ZERO - QUANT_INFINITY ? float_from_bits(0xff800000)
                                                 : value;
}
