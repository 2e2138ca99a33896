/* The element types. */
#include "exec/exec.h"
#include "exec/host/narrow.h"

static const struct {
    const char *name;
    size_t size;
} types[EXEC_TYPES] = {
    [EXEC_INT8] = {"int8", 1},
    [EXEC_UINT8] = {"uint8", 1},
    [EXEC_INT32] = {"int32", 4},
    [EXEC_UINT32] = {"uint32", 4},
    [EXEC_INT64] = {"int64", 8},
    [EXEC_UINT64] = {"uint64", 8},
    [EXEC_FLOAT16] = {"float16", 2},
    [EXEC_FLOAT32] = {"float32", 4},
    [EXEC_FLOAT64] = {"float64", 8},
    [EXEC_BFLOAT16] = {"bfloat16", 2},
    [EXEC_FLOAT8_E4M3] = {"float8e4m3", 1},
    [EXEC_FLOAT8_E5M2] = {"float8e5m2", 1},
};

size_t exec_type_size(enum exec_type type) {
    return types[type].size;
}

const char *exec_type_name(enum exec_type type) {
    return type < EXEC_TYPES ? types[type].name : "?";
}

struct exec_arithmetic exec_average(enum exec_type type, uint32_t ranks) {
    struct exec_arithmetic average = {.type = (uint8_t)type, .reduce_op = EXEC_SUM, .scales = true};
    double share = 1.0 / ranks;
    switch (type) {
    case EXEC_FLOAT64:
        memcpy(&average.scale, &share, sizeof share);
        break;
    case EXEC_FLOAT32:
        average.scale = float_bits((float)share);
        break;
    case EXEC_FLOAT16:
        average.scale = narrow_encode(NARROW_FLOAT16, (float)share);
        break;
    case EXEC_BFLOAT16:
        average.scale = bfloat16_encode((float)share);
        break;
    case EXEC_FLOAT8_E4M3:
        average.scale = narrow_encode(NARROW_E4M3, (float)share);
        break;
    case EXEC_FLOAT8_E5M2:
        average.scale = narrow_encode(NARROW_E5M2, (float)share);
        break;
    default:
        average.scales = false;
        average.divisor = ranks;
    }
    return average;
}
