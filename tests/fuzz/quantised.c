/* A quantised slot from the wire. Any bytes of the right length must decode within their bounds, to
 * values that a further hop changes once at most. */
#include "exec/host/quantise.h"
#include "exec/task.h"
#include "fuzz.h"

static void copy(const struct exec_arithmetic *sum, void *from, void *to, uint32_t bytes,
                 struct host_quantising quantising) {
    struct host_work work = {sum, bytes, 1, 1, .data = {from, to}};
    host_combine_quantised(host_instructions(0), &work, quantising);
}

bool fuzz_quantised(struct reader *input) {
    struct exec_arithmetic sum = {.type = get_u8(input) % 2 ? EXEC_BFLOAT16 : EXEC_FLOAT16};
    struct link_header due = {.length = 2 * get_count(input, LINK_BULK_PAYLOAD / 2)};
    struct link_header header = {.encoding = get_u8(input)};
    header.length = (uint32_t)input->left;
    if (input->failed || !due.length || exec_header_check(&due, LINK_QUANTISED, &header))
        return false;
    uint8_t *slot = memcpy(malloc(header.length), input->bytes, header.length);
    uint8_t *once = malloc(due.length);
    uint8_t *twice = malloc(due.length);
    copy(&sum, slot, once, due.length, (struct host_quantising){.slots = 1});
    copy(&sum, once, once, due.length, (struct host_quantising){.result = true});
    copy(&sum, once, slot, due.length, (struct host_quantising){.slots = 2, .result = true});
    copy(&sum, slot, twice, due.length, (struct host_quantising){.slots = 1});
    FUZZ_CHECK(memcmp(once, twice, due.length) == 0);
    free(slot);
    free(once);
    free(twice);
    return true;
}

void fuzz_quantised_seed(uint32_t number, struct writer *seed) {
    uint32_t count = 1 + number * 21;
    put_u8(seed, (uint8_t)number);
    put_u32(seed, count);
    put_u8(seed, LINK_QUANTISED);
    for (uint32_t i = 0; i < quant_length(2 * count); i++)
        put_u8(seed, (uint8_t)((i + number) * 2654435761U >> 24));
}
