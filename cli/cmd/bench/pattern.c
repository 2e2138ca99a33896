#include "cmd/bench/pattern.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

const struct element_type element_types[ncclNumTypes] = {
    [ncclInt8] = {"int8", 1, true, 0, 0},          [ncclUint8] = {"uint8", 1, false, 0, 0},
    [ncclInt32] = {"int32", 4, true, 0, 0},        [ncclUint32] = {"uint32", 4, false, 0, 0},
    [ncclInt64] = {"int64", 8, true, 0, 0},        [ncclUint64] = {"uint64", 8, false, 0, 0},
    [ncclFloat16] = {"half", 2, true, 10, 15},     [ncclFloat32] = {"float", 4, true, 23, 127},
    [ncclFloat64] = {"double", 8, true, 52, 1023}, [ncclBfloat16] = {"bfloat16", 2, true, 7, 127},
    [ncclFloat8e4m3] = {"f8e4m3", 1, true, 3, 7},  [ncclFloat8e5m2] = {"f8e5m2", 1, true, 2, 15},
};

const char *const reduction_names[REDUCTION_COUNT + 1] = {"sum", "prod",   "max", "min",
                                                          "avg", "mulsum", "none"};

uint64_t pattern_mix(uint64_t value) {
    for (int round = 0; round < 3; round++)
        value = ((value ^ value >> 31) + 1) * 0x9e3779b97f4a7c15; /* 2^64 over the golden ratio */
    return value ^ value >> 31;
}

uint64_t pattern_hash(uint64_t hash, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        hash = pattern_mix(hash + ((const uint8_t *)bytes)[i]);
    return hash;
}

static uint64_t noise(uint32_t rank, uint32_t index) {
    return pattern_mix((uint64_t)rank << 32 | index);
}

uint8_t *pattern_entry(const struct pattern *pattern, uint32_t table, size_t index) {
    return pattern->tables + (table * pattern->length + index) * pattern->type->size;
}

static void store(const struct pattern *pattern, uint32_t table, uint32_t index, uint64_t bits) {
    memcpy(pattern_entry(pattern, table, index), &bits, pattern->type->size);
}

static int scale_of(uint32_t rank) {
    return rank % 2 ? 2 : -1;
}

/* Integers */

/* Cuts to the type's width, and extends the sign if it has one. */
static uint64_t wrap(const struct element_type *type, uint64_t bits) {
    uint64_t top = (uint64_t)1 << (8 * type->size - 1);
    bits &= top | (top - 1);
    return type->is_signed ? (bits ^ top) - top : bits;
}

static uint64_t fold_integers(const struct pattern *pattern, uint64_t total, uint64_t value) {
    bool above = pattern->type->is_signed ? (int64_t)value > (int64_t)total : value > total;
    switch (pattern->reduction) {
    case REDUCTION_PROD:
        return total * value;
    case REDUCTION_MAX:
        return above ? value : total;
    case REDUCTION_MIN:
        return above ? total : value;
    default:
        return total + value;
    }
}

/* Arithmetic that wraps is exact in any order, so these take any bits. Data that is only moved does
 * too, whatever its type. */
static void make_integers(const struct pattern *pattern, uint32_t index) {
    const struct element_type *type = pattern->type;
    uint64_t total = 0;
    for (uint32_t rank = 0; rank < pattern->ranks; rank++) {
        /* Odd factors keep a product from sinking to 0. */
        uint64_t value = wrap(type, noise(rank, index) | (pattern->reduction == REDUCTION_PROD));
        store(pattern, rank, index, value);
        if (pattern->reduction == REDUCTION_MULSUM)
            value *= (uint64_t)scale_of(rank);
        total = wrap(type, rank ? fold_integers(pattern, total, value) : value);
    }
    if (pattern->reduction == REDUCTION_AVG && pattern->ranks > 1)
        total =
            type->is_signed ? (uint64_t)((int64_t)total / pattern->ranks) : total / pattern->ranks;
    store(pattern, pattern->ranks, index, total);
}

/* Floats. No value here comes near a type's largest. */

/* The power of two that the last place of `value` is worth. */
static int last_place(const struct element_type *type, double value) {
    int least = 1 - type->bias;
    return (value == 0 ? least : MAX(ilogb(value), least)) - type->fraction_bits;
}

static double round_to(const struct element_type *type, double value) {
    int place = last_place(type, value);
    return ldexp(nearbyint(ldexp(value, -place)), place);
}

uint64_t pattern_encode(const struct element_type *type, double value) {
    int place = last_place(type, value);
    /* The leading 1, where there is one, adds the last 1 to the exponent. */
    uint64_t exponent = (uint64_t)(place + type->fraction_bits + type->bias - 1);
    return (uint64_t)(value < 0) << (8 * type->size - 1) |
           ((exponent << type->fraction_bits) + (uint64_t)nearbyint(ldexp(fabs(value), -place)));
}

/* Whole numbers, small enough for every partial sum to be exact. Where the type has too few bits
 * for all ranks to add something, they take turns. */
static double make_term(const struct pattern *pattern, uint32_t turn, uint64_t random) {
    int bits = pattern->type->fraction_bits + (pattern->reduction != REDUCTION_MULSUM);
    uint64_t room = (uint64_t)1 << bits;
    uint64_t terms = MIN(pattern->tolerance ? 2 : pattern->ranks, room);
    if (turn >= terms)
        return 0;
    double size = (double)(1 + (random >> 1) % (room / terms));
    return random % 2 && !pattern->tolerance ? -size : size;
}

static double make_float(const struct pattern *pattern, uint32_t rank, uint32_t index) {
    uint64_t random = noise(rank, index);
    uint32_t turn = (rank + index) % pattern->ranks;
    double sign = random % 2 ? -1 : 1;
    switch (pattern->reduction) {
    case REDUCTION_PROD:
        /* One rank brings a fraction, four a power of two, and all a sign. */
        return ldexp(turn ? sign : sign * (1 + (double)(random >> 1 & 3) / 4),
                     turn < 4 ? (int)((random >> 3) % 3) - 1 : 0);
    case REDUCTION_MAX:
    case REDUCTION_MIN:
        return round_to(pattern->type, sign * ldexp((double)(random >> 11 | 1ULL << 47), -48));
    default:
        return make_term(pattern, turn, random);
    }
}

static void make_floats(const struct pattern *pattern, uint32_t index) {
    double total = 0;
    for (uint32_t rank = 0; rank < pattern->ranks; rank++) {
        double value = make_float(pattern, rank, index);
        store(pattern, rank, index, pattern_encode(pattern->type, value));
        if (pattern->reduction == REDUCTION_MULSUM)
            total += value * scale_of(rank);
        else if (rank && pattern->reduction == REDUCTION_PROD)
            total *= value;
        else if (rank && pattern->reduction == REDUCTION_MAX)
            total = fmax(total, value);
        else if (rank && pattern->reduction == REDUCTION_MIN)
            total = fmin(total, value);
        else
            total += value;
    }
    if (pattern->reduction == REDUCTION_AVG)
        total *= round_to(pattern->type, 1.0 / pattern->ranks);
    store(pattern, pattern->ranks, index, pattern_encode(pattern->type, total));
}

void pattern_make(ncclDataType_t type, enum reduction reduction, uint32_t ranks,
                  struct pattern *pattern) {
    *pattern = (struct pattern){&element_types[type], reduction, ranks, .length = PATTERN_TABLE};
    bool floats = pattern->type->bias && reduction != REDUCTION_NONE;
    /* Only a division by other than a power of two must round. With two positive terms, the result
     * is then within 2 of the last place whether a library divides first or last. */
    if (floats && reduction == REDUCTION_AVG && (ranks & (ranks - 1)))
        pattern->tolerance = 2;
    pattern->tables = cli_allocate((ranks + 1) * pattern->length, pattern->type->size);
    for (uint32_t index = 0; index < PATTERN_TABLE; index++)
        (floats ? make_floats : make_integers)(pattern, index);
}

void pattern_free(struct pattern *pattern) {
    free(pattern->tables);
    free(pattern->values);
    free(pattern->spans);
}

uint64_t pattern_scalar(const struct pattern *pattern, uint32_t rank) {
    return pattern->type->bias ? pattern_encode(pattern->type, scale_of(rank))
                               : (uint64_t)scale_of(rank);
}

/* Finds element `at` of a share in its table, and returns how many more follow it there. Seeds that
 * are less than a table's length apart never give the same turn. */
static size_t locate(const struct pattern *pattern, struct pattern_share share, size_t at,
                     const uint8_t **source) {
    size_t length = pattern->length;
    uint64_t turn = pattern_mix(at / length) % length + 1571 * share.seed + 257 * share.share;
    size_t index = (at + turn) % length;
    *source = pattern_entry(pattern, share.table, index);
    return MIN(length - MAX(index, at % length), share.count - at);
}

void pattern_write(const struct pattern *pattern, struct pattern_share share, uint8_t *bytes) {
    size_t size = pattern->type->size;
    for (size_t at = 0, run; at < share.count; at += run) {
        const uint8_t *source;
        run = locate(pattern, share, at, &source);
        memcpy(bytes + at * size, source, run * size);
    }
}

static bool is_within_error(const struct pattern *pattern, struct pattern_share share,
                            const uint8_t *bytes) {
    double errors = 0;
    double sizes = 0;
    for (size_t at = 0, run; at < share.count; at += run) {
        const uint8_t *source;
        run = locate(pattern, share, at, &source);
        for (size_t i = 0; i < run; i++) {
            uint16_t bits[2];
            memcpy(&bits[0], bytes + (at + i) * sizeof *bits, sizeof *bits);
            memcpy(&bits[1], source + i * sizeof *bits, sizeof *bits);
            double found = pattern->values[bits[0]];
            double expected = pattern->values[bits[1]];
            if (!isfinite(found) != !isfinite(expected))
                return false;
            if (!isfinite(found))
                continue;
            errors += (found - expected) * (found - expected);
            sizes += expected * expected;
        }
    }
    return errors <= pattern->error * pattern->error * sizes;
}

static bool is_within_span(const struct pattern *pattern, size_t index, const uint8_t *element) {
    uint16_t bits;
    memcpy(&bits, element, sizeof bits);
    float value = pattern->values[bits];
    return value > pattern->spans[index].low && value < pattern->spans[index].high;
}

uint64_t pattern_compare(const struct pattern *pattern, struct pattern_share share,
                         const uint8_t *bytes, struct pattern_mismatch *first) {
    size_t size = pattern->type->size;
    uint64_t wrong = 0;
    if (pattern->error > 0 && is_within_error(pattern, share, bytes))
        return 0;
    for (size_t at = 0, run; at < share.count; at += run) {
        const uint8_t *source;
        run = locate(pattern, share, at, &source);
        if (memcmp(bytes + at * size, source, run * size) == 0)
            continue;
        size_t start = (size_t)(source - pattern_entry(pattern, share.table, 0)) / size;
        for (size_t i = 0; i < run; i++) {
            if (pattern->spans && is_within_span(pattern, start + i, bytes + (at + i) * size))
                continue;
            struct pattern_mismatch pair = {.index = at + i};
            memcpy(&pair.found, bytes + (at + i) * size, size);
            memcpy(&pair.expected, source + i * size, size);
            uint64_t gap = MAX(pair.found, pair.expected) - MIN(pair.found, pair.expected);
            if (gap <= pattern->tolerance)
                continue;
            if (pattern->is_a_right_sum &&
                pattern->is_a_right_sum(pattern, start + i, bytes + (at + i) * size))
                continue;
            if (!wrong++)
                *first = pair;
        }
    }
    return wrong;
}
