/* The inputs and the results that they must give, worked out apart from any library.
 *
 * Each rank has a table of inputs, and one more table holds their reduction. The values are such
 * that the order of the arithmetic does not matter. A buffer is a run of copies of a table, each
 * turned by an amount that depends on its place and on a seed. So the data changes with every call
 * and does not repeat within one, yet it is written and compared at the speed of memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "nccl.h"

struct element_type {
    const char *name;
    size_t size;
    bool is_signed;
    int fraction_bits, bias; /* both 0 for integers */
};
extern const struct element_type element_types[ncclNumTypes];

/* The first five have the values of ncclRedOp_t. */
enum reduction {
    REDUCTION_SUM,
    REDUCTION_PROD,
    REDUCTION_MAX,
    REDUCTION_MIN,
    REDUCTION_AVG,
    REDUCTION_MULSUM,
    REDUCTION_COUNT,
    REDUCTION_NONE = REDUCTION_COUNT,
};
extern const char *const reduction_names[REDUCTION_COUNT + 1];

/* Elements in a table of pattern_make's. */
enum { PATTERN_TABLE = 4093 };

struct pattern {
    const struct element_type *type;
    enum reduction reduction;
    uint32_t ranks;
    uint64_t tolerance; /* in units of the last place */
    size_t length;      /* of a table: a prime, so that no library's chunks line up with it */
    uint8_t *tables;
    /* For tables whose sums depend on the order: judges a result that is not the table's. */
    bool (*is_a_right_sum)(const struct pattern *pattern, size_t index, const uint8_t *element);
    /* The rest is for 16-bit sums. The root mean square error that a lossy library's share may
     * have, relative to its own; or 0. */
    double error;
    float *values; /* of each pattern of bits */
    /* For each entry, sums that are sure to be right. That spares nearly all the slow judging. */
    struct pattern_span {
        float low, high;
    } * spans;
};

/* One share of one call's data. */
struct pattern_share {
    uint32_t table; /* a rank, or the number of ranks for the reduction */
    uint32_t share;
    uint64_t seed;
    size_t count;
};

struct pattern_mismatch {
    size_t index;
    uint64_t found, expected;
};

void pattern_make(ncclDataType_t type, enum reduction reduction, uint32_t ranks,
                  struct pattern *pattern);
void pattern_free(struct pattern *pattern);
uint8_t *pattern_entry(const struct pattern *pattern, uint32_t table, size_t index);
/* The bits of the nearest float. `value` must not be beyond the type's largest. */
uint64_t pattern_encode(const struct element_type *type, double value);
/* The bits of the scalar by which a rank multiplies its input in mulsum. */
uint64_t pattern_scalar(const struct pattern *pattern, uint32_t rank);
void pattern_write(const struct pattern *pattern, struct pattern_share share, uint8_t *bytes);
/* Counts the wrong elements, and describes the first. */
uint64_t pattern_compare(const struct pattern *pattern, struct pattern_share share,
                         const uint8_t *bytes, struct pattern_mismatch *first);
/* A hash in which every bit of the value affects every bit of the result. */
uint64_t pattern_mix(uint64_t value);
/* Mixes some bytes into a hash. */
uint64_t pattern_hash(uint64_t hash, const void *bytes, size_t size);
