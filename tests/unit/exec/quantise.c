/* The 8-bit format of a slot, in host memory. */
#include <math.h>

#include "base/base.h"
#include "exec/host/quantise.h"
#include "support/number.h"
#include "support/test.h"

enum { COUNT = 4 * QUANT_BLOCK, GUARD = 0xa5 };

static const enum exec_type types[] = {EXEC_BFLOAT16, EXEC_FLOAT16};
static uint16_t plain[COUNT], kept[COUNT], back[COUNT + 1];

static double value_of(enum exec_type type, uint16_t element) {
    return number_read((ncclDataType_t)type, &element);
}

/* From `plain` through a slot to `back`. The sender must keep what the receiver gets. */
static void cross(uint32_t instructions, enum exec_type type, uint32_t count) {
    uint8_t slot[2 * COUNT];
    const struct exec_arithmetic sum = {.type = (uint8_t)type};
    struct host_work send = {&sum, 2 * count, 1, 2, .data = {(void *)plain, (void *)kept, slot}};
    struct host_work receive = {&sum, 2 * count, 1, 1, .data = {slot, (void *)back}};
    memset(slot, GUARD, sizeof slot);
    memset(back, GUARD, sizeof back);
    host_combine_quantised(host_instructions(instructions), &send,
                           (struct host_quantising){.slots = 4, .result = true});
    host_combine_quantised(host_instructions(instructions), &receive,
                           (struct host_quantising){.slots = 1});
    assert_int_equal(slot[quant_length(2 * count)], GUARD);
    assert_int_equal(back[count] & UINT8_MAX, GUARD);
    assert_true(memcmp(kept, back, 2 * (size_t)count) == 0);
}

static void fill_with_ramps(enum exec_type type, double most) {
    for (uint32_t i = 0; i < COUNT; i++)
        number_write((ncclDataType_t)type, &plain[i], most * ((i * 37 % 127) / 63.0 - 1));
}

static void a_full_slot_takes_little_over_half_its_bytes(void **unused) {
    (void)unused;
    assert_true(quant_length(LINK_BULK_PAYLOAD) * 1.93 < LINK_BULK_PAYLOAD);
    assert_int_equal(quant_codes_at(LINK_BULK_PAYLOAD), QUANT_CODES_AT_MAX);
}

/* Half a step, and the rounding to the element type. */
static void expect_close(enum exec_type type, double scale, uint32_t i) {
    double value = value_of(type, plain[i]);
    double rounding = type == EXEC_BFLOAT16 ? scale * 0x1p-8 : MAX(scale * 0x1p-11, 0x1p-25);
    double error = fabs(value_of(type, back[i]) - value);
    if (!(error <= MAX(scale, 0x1p-100) / QUANT_STEPS * 0.501 + rounding))
        fail_msg("%a came back as %a under a scale of %a", value, value_of(type, back[i]), scale);
}

static void the_error_is_half_a_step_at_any_scale_and_only_once(void **unused) {
    (void)unused;
    for (size_t t = 0; t < COUNT_OF(types); t++)
        for (int32_t most = (int32_t)quant_infinite_magnitude(types[t]) - 1; most >= 0;
             most -= most > 300 ? 61 : 1) {
            double scale = value_of(types[t], (uint16_t)most);
            fill_with_ramps(types[t], scale);
            cross(0, types[t], COUNT);
            for (uint32_t i = 0; i < COUNT; i++)
                expect_close(types[t], scale, i);
            memcpy(plain, back, sizeof plain);
            cross(0, types[t], COUNT);
            assert_memory_equal(back, plain, sizeof plain);
        }
}

static void an_outlier_is_exact_and_spares_its_neighbours(void **unused) {
    (void)unused;
    for (size_t t = 0; t < COUNT_OF(types); t++)
        for (uint32_t place = 0; place < QUANT_BLOCK; place++) {
            fill_with_ramps(types[t], 0.01);
            plain[place] =
                (uint16_t)((quant_infinite_magnitude(types[t]) - 1 - 20 * place) | place % 2 << 15);
            cross(0, types[t], COUNT);
            assert_int_equal(back[place], plain[place]);
            for (uint32_t i = 0; i < QUANT_BLOCK; i++)
                expect_close(types[t], 0.0101, i);
        }
}

static void any_number_of_infinities_and_nans_survive_beside_numbers(void **unused) {
    (void)unused;
    for (size_t t = 0; t < COUNT_OF(types); t++)
        for (uint32_t stride = 1; stride < 100; stride += 7) {
            uint32_t infinite = quant_infinite_magnitude(types[t]);
            fill_with_ramps(types[t], 3);
            for (uint32_t i = 0, n = 0; i < COUNT; i += stride, n++)
                plain[i] = (uint16_t)((infinite + (n % 3 ? 0 : 1 + n % 100)) | n % 2 << 15);
            cross(0, types[t], COUNT);
            for (uint32_t i = 0; i < COUNT; i++) {
                if (i % stride)
                    expect_close(types[t], 3, i);
                else
                    assert_true(number_is_same((ncclDataType_t)types[t], &back[i], &plain[i]));
            }
        }
}

static void every_instruction_set_gives_the_same_bits_at_every_length(void **unused) {
    (void)unused;
    uint16_t first[COUNT];
    for (uint32_t count = 0; count <= COUNT; count++) {
        enum exec_type type = types[count / 3 % COUNT_OF(types)];
        for (uint32_t i = 0; i < COUNT; i++)
            plain[i] = (uint16_t)((i + count * COUNT) * 2654435761U >> 16);
        cross(0, type, count);
        memcpy(first, back, sizeof first);
        /* What lies beyond the end must not count. */
        memset(plain + count, 0x7b, sizeof plain - 2 * (size_t)count);
        for (uint32_t set = 0; host_instructions(set); set++) {
            cross(set, type, count);
            assert_memory_equal(back, first, sizeof first);
        }
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_slot_takes_little_over_half_its_bytes),
        cmocka_unit_test(the_error_is_half_a_step_at_any_scale_and_only_once),
        cmocka_unit_test(an_outlier_is_exact_and_spares_its_neighbours),
        cmocka_unit_test(any_number_of_infinities_and_nans_survive_beside_numbers),
        cmocka_unit_test(every_instruction_set_gives_the_same_bits_at_every_length),
    };
    return RUN_TESTS(tests, argc, argv);
}
