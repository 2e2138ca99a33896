/* The residual add and RMSNorm that may follow an all-reduce, with the GPU's order of sums. */
#include "exec/exec.h"
#include "exec/host/combine.h"

enum { VEC_BYTES = 16, VECS = EXEC_NORM_SEGMENT / VEC_BYTES, ELEMENTS_MAX = EXEC_NORM_SEGMENT / 2 };

struct row {
    const struct host_loops *loops;
    uint32_t size; /* of an element */
};

static void widen(const struct row *row, float *wide, const uint8_t *elements, uint32_t bytes) {
    if (row->loops->widen)
        row->loops->widen(wide, elements, bytes / row->size);
    else
        memcpy(wide, elements, bytes);
}

static void narrow(const struct row *row, uint8_t *elements, const float *wide, uint32_t bytes) {
    if (row->loops->narrow)
        row->loops->narrow(elements, wide, bytes / row->size);
    else
        memcpy(elements, wide, bytes);
}

/* Adds one segment into the residual, and the squares of each of its 16-byte vectors to `sums`. */
static void add_segment(const struct row *row, const uint8_t *sum, uint8_t *residual,
                        uint32_t bytes, float sums[VECS]) {
    float values[ELEMENTS_MAX];
    float others[ELEMENTS_MAX];
    float squares[VECS] = {0};
    uint32_t count = bytes / row->size;
    widen(row, values, sum, bytes);
    widen(row, others, residual, bytes);
    row->loops->reduce_op[EXEC_SUM](values, values, others, count);
    narrow(row, residual, values, bytes);
    widen(row, values, residual, bytes);
    for (uint32_t i = 0; i < count; i++)
        squares[i * row->size / VEC_BYTES] += values[i] * values[i];
    for (uint32_t i = 0; i < VECS; i++)
        sums[i] += squares[i];
}

static float sum_by_halves(float sums[VECS]) {
    for (uint32_t half = VECS / 2; half; half /= 2)
        for (uint32_t i = 0; i < half; i++)
            sums[i] += sums[i + half];
    return sums[0];
}

static void scale_segment(const struct row *row, uint8_t *output, const uint8_t *residual,
                          const uint8_t *weight, float factor, uint32_t bytes) {
    float values[ELEMENTS_MAX];
    float weights[ELEMENTS_MAX];
    widen(row, values, residual, bytes);
    widen(row, weights, weight, bytes);
    row->loops->scale(values, values, &factor, bytes / row->size);
    row->loops->reduce_op[EXEC_PRODUCT](values, values, weights, bytes / row->size);
    narrow(row, output, values, bytes);
}

void host_normalise(const struct host_instructions *instructions, const struct exec_call *call,
                    uint8_t *rows, uint32_t bytes) {
    const struct exec_norm *norm = &call->norm;
    const struct row row = {&instructions->types[call->arithmetic.type],
                            (uint32_t)exec_type_size(call->arithmetic.type)};
    for (uint8_t *output = rows; output < rows + bytes; output += norm->row_bytes) {
        uint8_t *residual = norm->residual + (output - call->output);
        float sums[VECS] = {0};
        for (uint32_t at = 0; at < norm->row_bytes; at += EXEC_NORM_SEGMENT)
            add_segment(&row, output + at, residual + at,
                        MIN(norm->row_bytes - at, EXEC_NORM_SEGMENT), sums);
        float factor = exec_norm_factor(norm, sum_by_halves(sums), norm->row_bytes / row.size);
        for (uint32_t at = 0; at < norm->row_bytes; at += EXEC_NORM_SEGMENT)
            scale_segment(&row, output + at, residual + at, norm->weight + at, factor,
                          MIN(norm->row_bytes - at, EXEC_NORM_SEGMENT));
    }
}
