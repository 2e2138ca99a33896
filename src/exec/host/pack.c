#include "exec/host/pack.h"

#include <string.h>

PACK_INLINE bool choose_codes(struct pack_format format, const uint8_t *plain, uint32_t bytes,
                              uint8_t *codes, struct pack_head *head) {
    uint32_t counts[PACK_EXPONENTS] = {0};
    uint32_t scores[PACK_EXPONENTS];
    uint32_t score_count = 0;
    uint32_t covered = 0;
    for (uint32_t i = 0; i < PACK_SAMPLES; i++)
        counts[pack_sample(format, plain, bytes, i)]++;
    for (uint32_t exponent = 0; exponent < PACK_EXPONENTS; exponent++)
        if (counts[exponent])
            scores[score_count++] = pack_score(exponent, counts[exponent]);
    for (uint32_t exponent = 0; exponent < PACK_EXPONENTS; exponent++) {
        codes[exponent] =
            (uint8_t)pack_code_for(pack_score(exponent, counts[exponent]), scores, score_count);
        if (codes[exponent] != PACK_ESCAPE) {
            head->common[codes[exponent]] = (uint8_t)exponent;
            covered += counts[exponent];
        }
    }
    return covered >= PACK_SAMPLES_COVERED;
}

PACK_INLINE uint32_t pack_as(struct pack_format format, const uint8_t *plain, uint32_t bytes,
                             uint8_t *packed) {
    struct pack_head head = {.bytes = bytes};
    uint8_t codes[PACK_EXPONENTS];
    uint8_t escapes[PACK_ESCAPES_MAX + PACK_UNIT];
    if (!pack_is_worth_it(format, bytes, 0) || !choose_codes(format, plain, bytes, codes, &head))
        return 0;
    for (uint32_t unit = 0; unit < pack_layout_of(format, bytes, 0).groups * 32; unit++) {
        uint32_t in[PACK_UNIT];
        uint32_t exponents[PACK_QUADS];
        uint32_t out[PACK_UNIT] = {0};
        if (unit % 32 == 0)
            head.starts[unit / 32] = (uint16_t)head.escapes;
        for (uint32_t vec = 0; vec < pack_vecs(format); vec++)
            memcpy((uint8_t *)in + (size_t)vec * PACK_VEC_BYTES,
                   plain + pack_vec_at(format, unit / 32, unit % 32, vec), PACK_VEC_BYTES);
        uint32_t escaping = pack_unit(format, codes, in, exponents, out);
        for (uint32_t word = 0; word < pack_width(format); word++)
            ((uint32_t *)packed)[pack_unit_at(format, unit / 32, unit % 32) + 32 * word] =
                out[word];
        pack_escapes((uint8_t *)exponents, escaping, escapes + head.escapes);
        if ((head.escapes += (uint32_t)__builtin_popcount(escaping)) > PACK_ESCAPES_MAX)
            return 0;
    }
    if (!pack_is_worth_it(format, bytes, head.escapes))
        return 0;
    struct pack_layout layout = pack_layout_of(format, bytes, head.escapes);
    memset(escapes + head.escapes, 0, 16);
    memcpy(packed, &head, sizeof head);
    memcpy(packed + layout.escapes_at, escapes, layout.rest_at - layout.escapes_at);
    memcpy(packed + layout.rest_at, plain + layout.rest_from, bytes - layout.rest_from);
    return layout.length;
}

PACK_INLINE bool unpack_as(struct pack_format format, const uint8_t *packed, uint32_t length,
                           uint8_t *plain, uint32_t bytes) {
    struct pack_head head;
    if (length < sizeof head ||
        !pack_head_fits(format, memcpy(&head, packed, sizeof head), bytes, length))
        return false;
    struct pack_layout layout = pack_layout_of(format, bytes, head.escapes);
    uint32_t common[2];
    memcpy(common, head.common, sizeof common);
    for (uint32_t unit = 0, next = 0; unit < layout.groups * 32; unit++) {
        uint32_t in[PACK_UNIT];
        uint32_t exponents[PACK_QUADS];
        uint32_t out[PACK_UNIT] = {0};
        if (unit % 32 == 0)
            next = head.starts[unit / 32];
        for (uint32_t word = 0; word < pack_width(format); word++)
            in[word] =
                ((const uint32_t *)packed)[pack_unit_at(format, unit / 32, unit % 32) + 32 * word];
        uint32_t escaping = unpack_exponents(common, in, exponents);
        uint32_t count = (uint32_t)__builtin_popcount(escaping);
        if (next + count > head.escapes)
            return false;
        unpack_escapes(packed + layout.escapes_at + next, escaping, (uint8_t *)exponents);
        pack_join(format, exponents, &in[PACK_CODE_BITS], out);
        for (uint32_t vec = 0; vec < pack_vecs(format); vec++)
            memcpy(plain + pack_vec_at(format, unit / 32, unit % 32, vec),
                   (uint8_t *)out + (size_t)vec * PACK_VEC_BYTES, PACK_VEC_BYTES);
        next += count;
    }
    memcpy(plain + layout.rest_from, packed + layout.rest_at, bytes - layout.rest_from);
    return true;
}

/* Each format gets code of its own, in which every shift is a constant. */
#define BY_TYPE(function, ...)                                                                     \
    (type == EXEC_BFLOAT16  ? function(pack_format_of(EXEC_BFLOAT16), __VA_ARGS__)                 \
     : type == EXEC_FLOAT16 ? function(pack_format_of(EXEC_FLOAT16), __VA_ARGS__)                  \
     : type == EXEC_FLOAT32 ? function(pack_format_of(EXEC_FLOAT32), __VA_ARGS__)                  \
                            : 0)

uint32_t host_pack(enum exec_type type, const uint8_t *plain, uint32_t bytes, uint8_t *packed) {
    return BY_TYPE(pack_as, plain, bytes, packed);
}

bool host_unpack(enum exec_type type, const uint8_t *packed, uint32_t length, uint8_t *plain,
                 uint32_t bytes) {
    return BY_TYPE(unpack_as, packed, length, plain, bytes);
}
