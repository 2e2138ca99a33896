/* Loops that the compiler vectorises. The build compiles this file once for each instruction set,
 * which it names in HOST_ISA, and never fuses a multiplication with an addition. */
#include "exec/host/combine.h"
#include "exec/host/narrow.h"

/* An output is an input exactly, or overlaps none: either way the elements are independent. */
#if defined(__clang__)
#define EACH_ELEMENT                                                                               \
    _Pragma("clang loop vectorize(assume_safety)") for (size_t i = 0; i < count; i++)
#else
#define EACH_ELEMENT _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++)
#endif

#define REDUCE(name, type, expression)                                                             \
    static void name(void *to, const void *left, const void *right, size_t count) {                \
        EACH_ELEMENT {                                                                             \
            type a = ((const type *)left)[i];                                                      \
            type b = ((const type *)right)[i];                                                     \
            ((type *)to)[i] = (type)(expression);                                                  \
        }                                                                                          \
    }

/* Signed integers use the unsigned ones', which wrap. */
#define RING(name, type)                                                                           \
    REDUCE(sum_##name, type, a + b)                                                                \
    REDUCE(product_##name, type, (a) * (b))                                                        \
    static void scale_##name(void *to, const void *from, const void *factor, size_t count) {       \
        type by = *(const type *)factor;                                                           \
        EACH_ELEMENT((type *)to)[i] = (type)(((const type *)from)[i] * by);                        \
    }

/* A number wins over a NaN. */
#define FLOAT(name, type)                                                                          \
    RING(name, type)                                                                               \
    REDUCE(max_##name, type, (b > a) | __builtin_isnan(a) ? b : a)                                 \
    REDUCE(min_##name, type, (b < a) | __builtin_isnan(a) ? b : a)

#define INTEGER(name, type, quotient)                                                              \
    REDUCE(max_##name, type, b > a ? b : a)                                                        \
    REDUCE(min_##name, type, b < a ? b : a)                                                        \
    static void divide_##name(void *values, uint32_t divisor, size_t count) {                      \
        EACH_ELEMENT((type *)values)                                                               \
        [i] = (type)((quotient)((type *)values)[i] / (quotient)divisor);                           \
    }

#define CONVERT(name, type, decoded, encoded)                                                      \
    static void widen_##name(void *wide, const void *elements, size_t count) {                     \
        EACH_ELEMENT {                                                                             \
            uint32_t code = ((const type *)elements)[i];                                           \
            ((float *)wide)[i] = decoded;                                                          \
        }                                                                                          \
    }                                                                                              \
    static void narrow_##name(void *elements, const void *wide, size_t count) {                    \
        EACH_ELEMENT {                                                                             \
            float value = ((const float *)wide)[i];                                                \
            ((type *)elements)[i] = (type)(encoded);                                               \
        }                                                                                          \
    }

RING(u8, uint8_t)
RING(u32, uint32_t)
RING(u64, uint64_t)
/* Vectors cannot divide integers. A float's quotient of these truncates to the exact one. */
INTEGER(i8, int8_t, float)
INTEGER(u8, uint8_t, float)
INTEGER(i32, int32_t, double)
INTEGER(u32, uint32_t, double)
INTEGER(i64, int64_t, int64_t)
INTEGER(u64, uint64_t, uint64_t)
FLOAT(f32, float)
FLOAT(f64, double)
CONVERT(f16, uint16_t, narrow_decode(NARROW_FLOAT16, code), narrow_encode(NARROW_FLOAT16, value))
CONVERT(bf16, uint16_t, bfloat16_decode(code), bfloat16_encode(value))
CONVERT(e4m3, uint8_t, narrow_decode(NARROW_E4M3, code), narrow_encode(NARROW_E4M3, value))
CONVERT(e5m2, uint8_t, narrow_decode(NARROW_E5M2, code), narrow_encode(NARROW_E5M2, value))

#define REDUCE_OPS(ring, order)                                                                    \
    .reduce_op = {sum_##ring, product_##ring, max_##order, min_##order}, .scale = scale_##ring
#define INTEGER_ROW(ring, order)                                                                   \
    { REDUCE_OPS(ring, order), .divide = divide_##order }
#define NARROW_ROW(name)                                                                           \
    { REDUCE_OPS(f32, f32), .widen = widen_##name, .narrow = narrow_##name }

#define TABLE(isa) TABLE_NAMED(isa)
#define TABLE_NAMED(isa) host_instructions_##isa
#define QUOTE(isa) QUOTE_NAMED(isa)
#define QUOTE_NAMED(isa) #isa

const struct host_instructions TABLE(HOST_ISA) = {
    QUOTE(HOST_ISA),
    {
        [EXEC_INT8] = INTEGER_ROW(u8, i8),
        [EXEC_UINT8] = INTEGER_ROW(u8, u8),
        [EXEC_INT32] = INTEGER_ROW(u32, i32),
        [EXEC_UINT32] = INTEGER_ROW(u32, u32),
        [EXEC_INT64] = INTEGER_ROW(u64, i64),
        [EXEC_UINT64] = INTEGER_ROW(u64, u64),
        [EXEC_FLOAT16] = NARROW_ROW(f16),
        [EXEC_FLOAT32] = {REDUCE_OPS(f32, f32)},
        [EXEC_FLOAT64] = {REDUCE_OPS(f64, f64)},
        [EXEC_BFLOAT16] = NARROW_ROW(bf16),
        [EXEC_FLOAT8_E4M3] = NARROW_ROW(e4m3),
        [EXEC_FLOAT8_E5M2] = NARROW_ROW(e5m2),
    },
};
