#include "support/number.h"

#include <math.h>
#include <string.h>

static const struct format {
    size_t size;
    bool is_signed;
    int fraction_bits, bias; /* both 0 for integers */
    double largest;          /* of the types that C does not have */
} formats[ncclNumTypes] = {
    [ncclInt8] = {1, true, 0, 0, 0},          [ncclUint8] = {1, false, 0, 0, 0},
    [ncclInt32] = {4, true, 0, 0, 0},         [ncclUint32] = {4, false, 0, 0, 0},
    [ncclInt64] = {8, true, 0, 0, 0},         [ncclUint64] = {8, false, 0, 0, 0},
    [ncclFloat16] = {2, true, 10, 15, 65504}, [ncclFloat32] = {4, true, 23, 127, 0},
    [ncclFloat64] = {8, true, 52, 1023, 0},   [ncclBfloat16] = {2, true, 7, 127, 0x1.fep127},
    [ncclFloat8e4m3] = {1, true, 3, 7, 448},  [ncclFloat8e5m2] = {1, true, 2, 15, 57344},
};

size_t number_size(ncclDataType_t type) {
    return formats[type].size;
}

bool number_is_float(ncclDataType_t type) {
    return formats[type].bias;
}

/* Sign-extended, where the type is a signed integer. */
static uint64_t bits_of(ncclDataType_t type, const void *element) {
    uint64_t bits = 0;
    uint64_t sign = (uint64_t)1 << (8 * formats[type].size - 1);
    memcpy(&bits, element, formats[type].size);
    return formats[type].is_signed && !number_is_float(type) ? (bits ^ sign) - sign : bits;
}

/* As ldexp, for the exponents of normal doubles, and many times as fast under emulation. */
static double scaled(double value, int exponent) {
    double power;
    memcpy(&power, &(uint64_t){(uint64_t)(exponent + 1023) << 52}, sizeof power);
    return value * power;
}

static double read_narrow(const struct format *format, uint32_t code) {
    uint32_t sign = 1U << (8 * format->size - 1);
    uint32_t one = 1U << format->fraction_bits;
    int exponent = (int)((code & (sign - 1)) / one);
    double size = scaled(code % one + (exponent ? one : 0),
                         (exponent ? exponent : 1) - format->bias - format->fraction_bits);
    if (size > format->largest)
        size = code % one ? NAN : INFINITY;
    return code & sign ? -size : size;
}

static uint32_t narrow_code(const struct format *format, double value) {
    uint32_t sign = 1U << (8 * format->size - 1);
    if (isnan(value))
        return sign - 1;
    double size =
        fmin(fabs(value), format->size == 1 ? format->largest : scaled(1, format->bias + 1));
    int exponent = size < scaled(1, 1 - format->bias) ? 1 - format->bias : ilogb(size);
    /* A fraction that rounds up to 2 carries into the exponent, and from there to infinity. */
    uint32_t code = (uint32_t)nearbyint(scaled(size, format->fraction_bits - exponent)) +
                    ((uint32_t)(exponent + format->bias - 1) << format->fraction_bits);
    return signbit(value) ? code | sign : code;
}

static double read_float(ncclDataType_t type, const void *element) {
    float single;
    double whole;
    if (type == ncclFloat32)
        return memcpy(&single, element, sizeof single), single;
    if (type == ncclFloat64)
        return memcpy(&whole, element, sizeof whole), whole;
    return read_narrow(&formats[type], (uint32_t)bits_of(type, element));
}

static void write_float(ncclDataType_t type, void *element, double value) {
    if (type == ncclFloat32)
        memcpy(element, &(float){(float)value}, sizeof(float));
    else if (type == ncclFloat64)
        memcpy(element, &value, sizeof value);
    else
        memcpy(element, &(uint32_t){narrow_code(&formats[type], value)}, formats[type].size);
}

double number_read(ncclDataType_t type, const void *element) {
    if (number_is_float(type))
        return read_float(type, element);
    uint64_t bits = bits_of(type, element);
    return formats[type].is_signed ? (double)(int64_t)bits : (double)bits;
}

void number_write(ncclDataType_t type, void *element, double value) {
    if (number_is_float(type))
        write_float(type, element, value);
    else
        memcpy(element, &(int64_t){(int64_t)value}, formats[type].size);
}

static double round_to(ncclDataType_t type, double value) {
    uint64_t element = 0;
    write_float(type, &element, value);
    return read_float(type, &element);
}

static void reduce_floats(ncclDataType_t type, ncclRedOp_t op, const uint8_t *elements,
                          const uint8_t *scales, int count, void *result) {
    ncclDataType_t wide = type == ncclFloat64 ? ncclFloat64 : ncclFloat32;
    double total = 0;
    for (size_t i = 0; i < (size_t)count; i++) {
        double value = read_float(type, elements + i * number_size(type));
        if (scales || op == ncclAvg) {
            double scale = scales ? read_float(type, scales + i * number_size(type))
                                  : round_to(type, 1.0 / count);
            value = round_to(type, round_to(wide, value * scale));
        }
        if (i && op == ncclProd)
            total = round_to(wide, total * value);
        else if (i && op != ncclMax && op != ncclMin)
            total = round_to(wide, total + value);
        else if (!i || isnan(total) || (op == ncclMax ? value > total : value < total))
            total = value;
    }
    write_float(type, result, total);
}

static void reduce_integers(ncclDataType_t type, ncclRedOp_t op, const uint8_t *elements,
                            const uint8_t *scales, int count, void *result) {
    uint64_t total = 0;
    uint64_t sign = (uint64_t)formats[type].is_signed << 63; /* flipping it orders them unsigned */
    for (size_t i = 0; i < (size_t)count; i++) {
        uint64_t value = bits_of(type, elements + i * number_size(type));
        if (scales)
            value *= bits_of(type, scales + i * number_size(type));
        if (i && op == ncclProd)
            total *= value;
        else if (op != ncclMax && op != ncclMin)
            total += value;
        else if (!i || (op == ncclMax) == ((value ^ sign) > (total ^ sign)))
            total = value;
    }
    total = bits_of(type, &total);
    if (op == ncclAvg)
        total =
            formats[type].is_signed ? (uint64_t)((int64_t)total / count) : total / (unsigned)count;
    memcpy(result, &total, number_size(type));
}

void number_reduce(ncclDataType_t type, ncclRedOp_t op, const void *elements, const void *scales,
                   int count, void *total) {
    (number_is_float(type) ? reduce_floats : reduce_integers)(type, op, elements, scales, count,
                                                              total);
}

bool number_is_same(ncclDataType_t type, const void *left, const void *right) {
    return memcmp(left, right, number_size(type)) == 0 ||
           (number_is_float(type) && isnan(read_float(type, left)) &&
            isnan(read_float(type, right)));
}
