/* The host's loops give the defined bits with each instruction set that this processor has. */
#include <sodium.h>

#include "base/base.h"
#include "exec/exec.h"
#include "exec/host/combine.h"
#include "support/number.h"
#include "support/test.h"

enum { SOURCES = 3, COUNT = 4099 }; /* several blocks, and a ragged end */

static uint8_t data[SOURCES + 2][COUNT * sizeof(uint64_t)] __attribute__((aligned(8)));

static void check(const struct host_instructions *instructions, ncclDataType_t type,
                  ncclRedOp_t op) {
    size_t size = number_size(type);
    struct exec_arithmetic arithmetic =
        op == ncclAvg ? exec_average((enum exec_type)type, SOURCES)
                      : (struct exec_arithmetic){.type = (uint8_t)type, .reduce_op = (uint8_t)op};
    struct host_work work = {.arithmetic = &arithmetic,
                             .bytes = (uint32_t)(COUNT * size),
                             .source_count = SOURCES,
                             .destination_count = 2,
                             .scaled = arithmetic.scales ? (1 << SOURCES) - 1 : 0,
                             .finishes = true,
                             .data = {data[0], data[1], data[2], data[3], data[4]}};
    randombytes_buf_deterministic(data, sizeof data,
                                  (uint8_t[randombytes_SEEDBYTES]){(uint8_t)type});
    host_combine(instructions, &work);
    assert_memory_equal(data[SOURCES], data[SOURCES + 1], work.bytes);
    for (size_t at = 0; at < work.bytes; at += size) {
        uint8_t elements[SOURCES * sizeof(uint64_t)];
        uint64_t wanted;
        for (size_t source = 0; source < SOURCES; source++)
            memcpy(elements + source * size, data[source] + at, size);
        number_reduce(type, op, elements, NULL, SOURCES, &wanted);
        if (!number_is_same(type, data[SOURCES] + at, &wanted))
            fail_msg("%s, type %d, op %d, byte %zu: %a is not %a", instructions->name, type, op, at,
                     number_read(type, data[SOURCES] + at), number_read(type, &wanted));
    }
}

static void every_instruction_set_gives_the_defined_bits(void **state) {
    (void)state;
    assert_non_null(host_instructions(0));
    for (uint32_t i = 0; host_instructions(i); i++) {
        print_message("%s\n", host_instructions(i)->name);
        for (ncclDataType_t type = 0; type < ncclNumTypes; type++)
            for (ncclRedOp_t op = 0; op < ncclNumOps; op++)
                check(host_instructions(i), type, op);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_instruction_set_gives_the_defined_bits),
    };
    return RUN_TESTS(tests, argc, argv);
}
