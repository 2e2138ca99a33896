/* Results have the bits that the types' definitions give, on any values. Run in host memory and on
 * the GPU against the one reference, this shows that the two executors agree. */
#include <sodium.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "support/number.h"
#include "support/rank.h"

enum { COUNT = 1 << 16 };

/* In memory that two ranks share. Each works out half of it, and checks against all of it. */
static uint8_t *wanted;

/* Two ranks cover every pair of 8-bit values, and every 16-bit value with a random partner. */
static uint8_t *make_input(ncclDataType_t type, int rank) {
    size_t size = number_size(type);
    uint8_t *input = malloc(COUNT * size);
    CHECK(input);
    randombytes_buf_deterministic(input, COUNT * size,
                                  (uint8_t[randombytes_SEEDBYTES]){(uint8_t)rank});
    for (uint32_t i = 0; i < COUNT && size + (size_t)rank <= 2; i++)
        memcpy(input + i * size, &(uint32_t){i >> 8 * rank}, size);
    return input;
}

static void check_bits(struct rank *self, ncclDataType_t type, ncclRedOp_t op,
                       const uint8_t *scales) {
    size_t size = number_size(type);
    uint8_t *inputs[2] = {make_input(type, 0), make_input(type, 1)};
    uint8_t *got = make_input(type, self->rank);
    void *buffer = device_allocate(COUNT * size);
    device_put(buffer, got, COUNT * size, self->stream);
    NCCL(ncclAllReduce(buffer, buffer, COUNT, type, op, self->comm, self->stream));
    device_get(got, buffer, COUNT * size, self->stream);
    job_barrier();
    for (size_t i = (size_t)self->rank * COUNT / 2; i < (size_t)(self->rank + 1) * COUNT / 2; i++) {
        uint8_t pair[2 * sizeof(uint64_t)];
        memcpy(pair, inputs[0] + i * size, size);
        memcpy(pair + size, inputs[1] + i * size, size);
        number_reduce(type, op, pair, scales, 2, wanted + i * size);
    }
    job_barrier();
    bool same_bits = memcmp(got, wanted, COUNT * size) == 0;
    for (size_t at = 0; !same_bits && at < COUNT * size; at += size)
        if (!number_is_same(type, got + at, wanted + at))
            JOB_FAIL("type %d, op %d: %a and %a gave %a, and not %a", type, op,
                     number_read(type, inputs[0] + at), number_read(type, inputs[1] + at),
                     number_read(type, got + at), number_read(type, wanted + at));
    NCCL(ncclMemFree(buffer));
    free(inputs[0]);
    free(inputs[1]);
    free(got);
}

RANKS_TEST(built_in_operators_round_as_defined, 2, OVER_SHM) {
    for (int type = 0; type < ncclNumTypes; type++)
        for (int op = 0; op < ncclNumOps; op++)
            check_bits(self, (ncclDataType_t)type, (ncclRedOp_t)op, NULL);
}

RANKS_TEST(a_scale_in_device_memory_is_read_when_the_call_runs, 2, OVER_SHM) {
    void *scale = device_allocate(sizeof(uint64_t));
    for (ncclDataType_t type = 0; type < ncclNumTypes; type++) {
        uint8_t scales[2 * sizeof(uint64_t)];
        size_t size = number_size(type);
        ncclRedOp_t op;
        NCCL(ncclRedOpCreatePreMulSum(&op, scale, type, ncclScalarDevice, self->comm));
        number_write(type, scales, 3.3);
        number_write(type, scales + size, -5.1);
        device_put(scale, scales + (size_t)self->rank * size, size, self->stream);
        check_bits(self, type, op, scales);
        NCCL(ncclRedOpDestroy(op, self->comm));
    }
    NCCL(ncclMemFree(scale));
}

RANKS_TEST(sums_that_round_have_the_same_bits_on_every_rank_and_run, 5, OVER_BOTH) {
    enum { MOST = 1 << 20 };
    static float values[MOST];
    float *in = device_allocate(sizeof values);
    float *out = device_allocate(sizeof values);
    for (uint32_t i = 0; i < MOST; i++)
        values[i] = 1.0F / (float)(1 + (i * 2654435761U >> (10 + self->rank)));
    device_put(in, values, sizeof values, self->stream);
    for (size_t count = 64; count <= MOST; count *= 4) {
        uint8_t digests[2][crypto_generichash_BYTES];
        for (int run = 0; run < 2; run++) {
            NCCL(ncclAllReduce(in, out, count, ncclFloat32, ncclSum, self->comm, self->stream));
            device_get(values, out, count * sizeof(float), self->stream);
            crypto_generichash(digests[run], sizeof digests[run], (uint8_t *)values,
                               count * sizeof(float), NULL, 0);
        }
        job_share(digests[0], sizeof digests[0], 0);
        CHECK(memcmp(digests[0], digests[1], sizeof digests[0]) == 0);
    }
    NCCL(ncclMemFree(in));
    NCCL(ncclMemFree(out));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(built_in_operators_round_as_defined),
        cmocka_unit_test(a_scale_in_device_memory_is_read_when_the_call_runs),
        cmocka_unit_test(sums_that_round_have_the_same_bits_on_every_rank_and_run),
    };
    wanted = mmap(NULL, COUNT * sizeof(uint64_t), PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(wanted != MAP_FAILED);
    return RUN_TESTS(tests, argc, argv);
}
