/* The packing of a slot, in host memory. */
#include <math.h>

#include "base/base.h"
#include "exec/host/narrow.h"
#include "exec/host/pack.h"
#include "support/test.h"

enum { BYTES = LINK_BULK_PAYLOAD };

static _Alignas(16) uint8_t plain[BYTES], packed[BYTES], back[BYTES];
static uint64_t state = 1;

static uint32_t random_word(void) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

static void fill_gaussian(enum exec_type type) {
    uint32_t size = pack_format_of(type).size;
    for (size_t at = 0; at < BYTES; at += size) {
        float value = 0.02F * sqrtf(-2 * logf((float)((random_word() >> 8) + 1) / 0x1p24F)) *
                      cosf((float)random_word() * 0x1p-32F * 6.2831853F);
        uint32_t bits = type == EXEC_FLOAT32    ? float_bits(value)
                        : type == EXEC_BFLOAT16 ? bfloat16_encode(value)
                                                : narrow_encode(NARROW_FLOAT16, value);
        memcpy(plain + at, &bits, size);
    }
}

static uint32_t round_trip(enum exec_type type, uint32_t bytes) {
    uint32_t length = host_pack(type, plain, bytes, packed);
    assert_in_range(length, 1, bytes - 1);
    memset(back, 0xa5, BYTES);
    assert_true(host_unpack(type, packed, length, back, bytes));
    assert_memory_equal(back, plain, bytes);
    assert_true(bytes == BYTES || back[bytes] == 0xa5);
    return length;
}

static void gaussian_data_shrinks_by_most_of_its_exponent(void **unused) {
    (void)unused;
    static const struct {
        enum exec_type type;
        double most;
    } cases[] = {{EXEC_BFLOAT16, 0.71}, {EXEC_FLOAT16, 0.90}, {EXEC_FLOAT32, 0.86}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        fill_gaussian(cases[i].type);
        assert_true(round_trip(cases[i].type, BYTES) < cases[i].most * BYTES);
        for (uint32_t bytes = 32768; bytes < BYTES; bytes += 9004)
            round_trip(cases[i].type, bytes);
    }
}

/* So NaNs with any payload, infinities, zeros and denormals too. */
static void every_16_bit_pattern_comes_back(void **unused) {
    (void)unused;
    static const enum exec_type types[] = {EXEC_BFLOAT16, EXEC_FLOAT16, EXEC_FLOAT32};
    for (size_t t = 0; t < COUNT_OF(types); t++) {
        fill_gaussian(types[t]);
        for (uint32_t pattern = 0; pattern <= UINT16_MAX;) {
            for (size_t at = 2; at < BYTES; at += 64, pattern++)
                memcpy(plain + at, &pattern, 2);
            round_trip(types[t], BYTES);
        }
    }
}

static void what_does_not_shrink_is_left_alone(void **unused) {
    (void)unused;
    fill_gaussian(EXEC_BFLOAT16);
    assert_int_equal(host_pack(EXEC_INT32, plain, BYTES, packed), 0);
    assert_int_equal(host_pack(EXEC_BFLOAT16, plain, 2000, packed), 0);
    assert_int_equal(host_pack(EXEC_BFLOAT16, plain, 0, packed), 0);
    for (size_t at = 0; at < BYTES; at++)
        plain[at] = (uint8_t)random_word();
    assert_int_equal(host_pack(EXEC_BFLOAT16, plain, BYTES, packed), 0);
    /* The samples alone look packable. */
    for (uint32_t i = 0; i < PACK_SAMPLES; i++)
        memset(plain + (size_t)2 * (i * 64 + i * 37 % 64), 0, 2);
    assert_int_equal(host_pack(EXEC_BFLOAT16, plain, BYTES, packed), 0);
}

static void no_length_in_a_slot_is_trusted(void **unused) {
    (void)unused;
    struct pack_head *head = (struct pack_head *)packed;
    fill_gaussian(EXEC_BFLOAT16);
    uint32_t length = round_trip(EXEC_BFLOAT16, BYTES);
    assert_false(host_unpack(EXEC_BFLOAT16, packed, length - 16, back, BYTES));
    assert_false(host_unpack(EXEC_BFLOAT16, packed, 8, back, BYTES));
    assert_false(host_unpack(EXEC_BFLOAT16, packed, length, back, BYTES - 2));
    assert_false(host_unpack(EXEC_FLOAT32, packed, length, back, BYTES));
    head->starts[5] = (uint16_t)head->escapes;
    assert_false(host_unpack(EXEC_BFLOAT16, packed, length, back, BYTES));
    round_trip(EXEC_BFLOAT16, BYTES);
    head->escapes += 1U << 31;
    assert_false(host_unpack(EXEC_BFLOAT16, packed, length, back, BYTES));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gaussian_data_shrinks_by_most_of_its_exponent),
        cmocka_unit_test(every_16_bit_pattern_comes_back),
        cmocka_unit_test(what_does_not_shrink_is_left_alone),
        cmocka_unit_test(no_length_in_a_slot_is_trusted),
    };
    return RUN_TESTS(tests, argc, argv);
}
