/* The tables of --data: values like a model's, whose sums depend on the order of the arithmetic. */
#include "cmd/bench/bench.h"

#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DRAWN = 65521 }; /* elements in a table that is not from a file; a prime */

static bool is_prime(size_t number) {
    for (size_t factor = 2; factor * factor <= number; factor++)
        if (number % factor == 0)
            return false;
    return true;
}

static void allocate(struct pattern *pattern, size_t length) {
    pattern->length = length;
    pattern->tables = cli_allocate((pattern->ranks + 1) * length, pattern->type->size);
}

/* Each rank's table is from a part of its own. A file that is too long gives each part's start. */
static void read_tables(struct pattern *pattern, const char *path) {
    struct stat status;
    size_t size = pattern->type->size;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 || fstat(fd, &status) != 0)
        bench_fail(CLI_USAGE, "--data is not pattern, gaussian or random, and cannot read %s: %m",
                   path);
    if (!S_ISREG(status.st_mode))
        bench_fail(CLI_USAGE, "--data needs a regular file, and %s is not one", path);
    size_t part = (size_t)status.st_size / size / pattern->ranks;
    if (part < PATTERN_TABLE || (size_t)status.st_size % size)
        bench_fail(CLI_USAGE, "%s has %jd bytes, and must have %u or more whole elements of %s",
                   path, status.st_size, PATTERN_TABLE * pattern->ranks, pattern->type->name);
    size_t length = MIN(part, BENCH_DATA_MAX / size / pattern->ranks);
    while (!is_prime(length))
        length--;
    allocate(pattern, length);
    for (uint32_t rank = 0; rank < pattern->ranks; rank++)
        if (pread(fd, pattern_entry(pattern, rank, 0), length * size,
                  (off_t)(rank * part * size)) != (ssize_t)(length * size))
            bench_fail(CLI_FAULT, "cannot read all of %s", path);
    close(fd);
}

static void draw_tables(struct pattern *pattern, bool gaussian) {
    allocate(pattern, DRAWN);
    for (size_t i = 0; i < (size_t)pattern->ranks * DRAWN; i++) {
        uint64_t bits = pattern_mix(i);
        if (gaussian) {
            /* Twelve uniform terms: unlike libm, this gives every host the same bits. */
            uint64_t total = 0;
            for (int term = 0; term < 12; term++)
                total += (bits = pattern_mix(bits)) >> 12;
            bits = pattern_encode(pattern->type, (double)total * 0x1p-52 - 6);
        }
        memcpy(pattern_entry(pattern, 0, i), &bits, pattern->type->size);
    }
}

static double decode(const struct element_type *type, const uint8_t *element) {
    uint64_t bits = 0;
    memcpy(&bits, element, type->size);
    uint64_t one = (uint64_t)1 << type->fraction_bits;
    int exponent = (int)(bits >> type->fraction_bits) & (2 * type->bias + 1);
    double size = exponent > 2 * type->bias
                      ? INFINITY
                      : ldexp((double)(bits % one + (exponent ? one : 0)),
                              MAX(exponent, 1) - type->bias - type->fraction_bits);
    return bits >> (8 * type->size - 1) ? -size : size;
}

struct total {
    double sum, sizes; /* of the inputs, and of their absolute values */
    bool finite;       /* every input is */
};

static struct total total_of(const struct pattern *pattern, size_t index) {
    struct total total = {0, 0, true};
    for (uint32_t rank = 0; rank < pattern->ranks; rank++) {
        double value = decode(pattern->type, pattern_entry(pattern, rank, index));
        total = (struct total){total.sum + value, total.sizes + fabs(value),
                               total.finite && isfinite(value)};
    }
    return total;
}

static double largest(const struct element_type *type) {
    return ldexp(2 - ldexp(1, -type->fraction_bits), type->bias);
}

static double slack_of(const struct pattern *pattern, struct total total) {
    return ldexp(pattern->ranks - 1, -pattern->type->fraction_bits) * total.sizes;
}

/* Two terms have one right sum. With more, each addition may be off by a last place. */
static bool is_a_right_sum(const struct pattern *pattern, size_t index, const uint8_t *element) {
    struct total total = total_of(pattern, index);
    double found = decode(pattern->type, element);
    double slack = slack_of(pattern, total);
    if (!total.finite)
        return !isfinite(found);
    if (!isfinite(found))
        return total.sizes + slack >= largest(pattern->type);
    if (pattern->ranks <= 2)
        return found == decode(pattern->type, pattern_entry(pattern, pattern->ranks, index));
    return fabs(found - total.sum) <= slack;
}

static void add_tables(struct pattern *pattern) {
    double most = largest(pattern->type);
    pattern->is_a_right_sum = is_a_right_sum;
    for (size_t index = 0; index < pattern->length; index++) {
        struct total total = total_of(pattern, index);
        uint64_t bits = total.finite
                            ? pattern_encode(pattern->type, fmax(-most, fmin(total.sum, most)))
                            : UINT64_MAX;
        memcpy(pattern_entry(pattern, pattern->ranks, index), &bits, pattern->type->size);
    }
}

/* A span leaves out its ends, so it does not matter which way they are rounded. */
static void add_spans(struct pattern *pattern) {
    pattern->spans = cli_allocate(pattern->length, sizeof *pattern->spans);
    for (size_t index = 0; index < pattern->length; index++) {
        struct total total = total_of(pattern, index);
        double slack = total.finite ? slack_of(pattern, total) : 0;
        pattern->spans[index] =
            (struct pattern_span){(float)(total.sum - slack), (float)(total.sum + slack)};
    }
}

static void add_values(struct pattern *pattern) {
    pattern->values = cli_allocate(UINT16_MAX + 1, sizeof *pattern->values);
    for (uint32_t value = 0; value <= UINT16_MAX; value++) {
        uint16_t bits = (uint16_t)value;
        pattern->values[value] = (float)decode(pattern->type, (const uint8_t *)&bits);
    }
}

bool bench_data_is_pattern(const struct bench_options *options) {
    return !options->data || strcmp(options->data, "pattern") == 0;
}

void bench_data_make(const struct bench_options *options, ncclDataType_t type,
                     enum reduction reduction, struct pattern *pattern) {
    if (bench_data_is_pattern(options)) {
        pattern_make(type, reduction, options->ranks, pattern);
        return;
    }
    bool gaussian = strcmp(options->data, "gaussian") == 0;
    *pattern = (struct pattern){&element_types[type], reduction, .ranks = options->ranks};
    if (gaussian || strcmp(options->data, "random") == 0)
        draw_tables(pattern, gaussian);
    else
        read_tables(pattern, options->data);
    if (reduction == REDUCTION_NONE)
        return;
    add_tables(pattern);
    if (pattern->type->size != sizeof(uint16_t))
        return;
    add_values(pattern);
    pattern->error = options->error_percent / 100.0;
    if (pattern->ranks > 2)
        add_spans(pattern);
}
