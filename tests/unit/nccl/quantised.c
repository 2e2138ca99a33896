/* BRAID_PACK=8bit: close to the true sum in half the bytes, and the same bits on every rank. */
#include <math.h>
#include <stdlib.h>

#include "comm/private.h"
#include "exec/host/narrow.h"
#include "exec/host/quantise.h"
#include "support/rank.h"

enum {
    COUNT = 12 * 50001, /* over a mebibyte, and ragged for any share */
    BYTES = 2 * COUNT,
    /* Where rank 0 has each of these. */
    OUTLIER_AT = 1000,
    INFINITY_AT = 70001,
    NAN_AT = COUNT - 1,
    OUTLIER = 8192,
};

static uint16_t input[COUNT], output[COUNT];

static float widen(ncclDataType_t type, uint16_t element) {
    return type == ncclBfloat16 ? bfloat16_decode(element) : narrow_decode(NARROW_FLOAT16, element);
}

/* Below 1, and exact in both types. */
static float value_at(int rank, uint32_t i) {
    if (rank == 0 && (i == OUTLIER_AT || i == INFINITY_AT || i == NAN_AT))
        return i == OUTLIER_AT ? OUTLIER : i == NAN_AT ? NAN : -INFINITY;
    uint64_t word = (i * 8 + (uint64_t)rank + 1) * 0x9e3779b97f4a7c15U;
    word = (word ^ word >> 31) * 0x9e3779b97f4a7c15U;
    return ((float)(word >> 55) - 255.0F) / (word >> 54 & 1 ? 512.0F : 2048.0F);
}

static void fill(ncclDataType_t type, int rank) {
    for (uint32_t i = 0; i < COUNT; i++)
        input[i] =
            (uint16_t)(type == ncclBfloat16 ? bfloat16_encode(value_at(rank, i))
                                            : narrow_encode(NARROW_FLOAT16, value_at(rank, i)));
}

/* `output` has the sums from `first` on. */
static void check_sums(const struct rank *self, ncclDataType_t type, uint32_t first,
                       uint32_t count) {
    double errors = 0;
    double squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        float due = 0;
        float got = widen(type, output[i]);
        for (int rank = 0; rank < self->size; rank++)
            due += value_at(rank, first + i);
        if (first + i == NAN_AT) {
            CHECK(isnan(got));
        } else if (first + i == INFINITY_AT) {
            CHECK(got == -INFINITY);
        } else if (first + i == OUTLIER_AT) {
            CHECK(fabsf(got - OUTLIER) <= 4);
        } else {
            CHECK(fabsf(got - due) < 0.01F * (float)self->size);
            errors += (double)(got - due) * (got - due);
            squares += (double)due * due;
        }
    }
    CHECK(errors < 0.015 * 0.015 * squares);
}

static uint64_t hash_of_output(void) {
    uint64_t hash = 0;
    for (uint32_t i = 0; i < COUNT; i++)
        hash = (hash ^ output[i]) * 0x100000001b3U;
    return hash;
}

static void check_all_have(uint64_t own) {
    uint64_t first = own;
    job_share(&first, sizeof first, 0);
    CHECK(own == first);
}

/* Since the last time: plain bytes for each on the wire, or 0 if none went. */
static double shrinking(const struct rank *self) {
    static uint64_t payload, wire;
    uint64_t payload_before = payload;
    uint64_t wire_before = wire;
    device_wait(self->stream);
    job_barrier(); /* The peers have it all, so it has all been sent. */
    NCCL(braidCommGetTraffic(self->comm, &payload, &wire));
    return wire == wire_before ? 0
                               : (double)(payload - payload_before) / (double)(wire - wire_before);
}

static uint64_t all_reduce(const struct rank *self, ncclDataType_t type, uint8_t *in,
                           uint8_t *out) {
    uint16_t guard = 0x5a5a;
    device_put(in, input, BYTES, self->stream);
    device_put(out + BYTES, &guard, sizeof guard, self->stream);
    NCCL(ncclAllReduce(in, out, COUNT, type, ncclSum, self->comm, self->stream));
    device_get(output, out, BYTES, self->stream);
    device_get(&guard, out + BYTES, sizeof guard, self->stream);
    CHECK(guard == 0x5a5a);
    return hash_of_output();
}

static void check_sums_of(const struct rank *self, ncclDataType_t type, uint8_t *in, uint8_t *out) {
    fill(type, self->rank);
    shrinking(self);
    uint64_t hash = all_reduce(self, type, in, out);
    double ratio = shrinking(self);
    CHECK(ratio > 1.85 || (ratio == 0 && self->size > 2));
    check_sums(self, type, 0, COUNT);
    check_all_have(hash);
    /* In place on some ranks, and not aligned. */
    CHECK(all_reduce(self, type, in + 2, self->rank % 2 ? out + 6 : in + 2) == hash);

    uint32_t share = COUNT / (uint32_t)self->size;
    device_put(in, input, BYTES, self->stream);
    NCCL(ncclReduceScatter(in, out, share, type, ncclSum, self->comm, self->stream));
    device_get(output, out, 2 * (size_t)share, self->stream);
    check_sums(self, type, share * (uint32_t)self->rank, share);
    NCCL(ncclReduce(in, out, COUNT, type, ncclSum, 1, self->comm, self->stream));
    device_get(output, out, BYTES, self->stream);
    if (self->rank == 1)
        check_sums(self, type, 0, COUNT);
    if (!device_is_gpu())
        return;
    device_capture(self->stream);
    NCCL(ncclAllReduce(in, out, COUNT, type, ncclSum, self->comm, self->stream));
    struct device_graph graph = device_end_capture(self->stream);
    device_replay(graph, self->stream);
    device_replay(graph, self->stream);
    device_get(output, out, BYTES, self->stream);
    CHECK(hash_of_output() == hash);
    device_forget(graph);
}

static void check_both_types(struct rank *self) {
    uint8_t *in = device_allocate(BYTES + 16);
    uint8_t *out = device_allocate(BYTES + 16);
    check_sums_of(self, ncclBfloat16, in, out);
    check_sums_of(self, ncclFloat16, in, out);
    NCCL(ncclMemFree(in));
    NCCL(ncclMemFree(out));
}

RANKS_TEST(a_pair_gets_the_same_close_sums, 2, OVER_TCP) {
    check_both_types(self);
}

RANKS_TEST(four_hosts_get_the_same_close_sums, 4, OVER_TCP) {
    check_both_types(self);
}

RANKS_TEST(ranks_that_share_hosts_get_the_same_close_sums, 6, OVER_BOTH) {
    check_both_types(self);
}

/* Any bits at all, so that every path of the format is taken. A pair adds its two quantised inputs
 * and rounds, which this works out with the host's code. */
RANKS_TEST(a_pair_gets_the_bits_of_the_hosts_arithmetic, 2, OVER_TCP) {
    static const ncclDataType_t types[] = {ncclBfloat16, ncclFloat16};
    static uint16_t inputs[2][COUNT], due[COUNT];
    uint8_t *buffer = device_allocate(BYTES + 16);
    for (size_t t = 0; t < COUNT_OF(types); t++) {
        uint64_t state = t;
        for (uint32_t i = 0; i < 2 * COUNT; i++) {
            state = state * 6364136223846793005U + 1442695040888963407U;
            /* In turn: anything, and then magnitudes that are close together, of any size. */
            uint32_t near = i % COUNT / 640 * 37 + (uint32_t)(state >> 55);
            inputs[i / COUNT][i % COUNT] =
                (uint16_t)(i / 4096 % 4 ? (near & INT16_MAX) | (state >> 39 & 0x8000)
                                        : state >> 48);
        }
        const struct exec_arithmetic sum = {.type = (uint8_t)types[t]};
        struct host_work work = {&sum, BYTES, 2, 1,
                                 .data = {(void *)inputs[0], (void *)inputs[1], (void *)due}};
        host_combine_quantised(host_instructions(0), &work, (struct host_quantising){.sources = 3});
        memcpy(input, inputs[self->rank], BYTES);
        all_reduce(self, types[t], buffer, buffer);
        CHECK(memcmp(output, due, BYTES) == 0);
    }
    NCCL(ncclMemFree(buffer));
}

static void check_exact(const struct rank *self, size_t count, ncclRedOp_t op, uint8_t *buffer) {
    device_put(buffer, input, BYTES, self->stream);
    NCCL(ncclAllReduce(buffer, buffer, count, ncclFloat16, op, self->comm, self->stream));
    device_get(output, buffer, BYTES, self->stream);
    for (uint32_t i = INFINITY_AT + 1; i < count - 1; i++)
        CHECK(widen(ncclFloat16, output[i]) == (op == ncclSum
                                                    ? value_at(0, i) + value_at(1, i)
                                                    : MAX(value_at(0, i), value_at(1, i))));
}

RANKS_TEST(small_sums_other_operators_and_moves_lose_nothing, 2, OVER_TCP) {
    uint8_t *buffer = device_allocate(BYTES);
    fill(ncclFloat16, self->rank);
    check_exact(self, (1 << 19) - 1, ncclSum, buffer);
    check_exact(self, COUNT, ncclMax, buffer);
    device_put(buffer, input, BYTES, self->stream);
    NCCL(ncclBroadcast(buffer, buffer, COUNT, ncclFloat16, 0, self->comm, self->stream));
    device_get(output, buffer, BYTES, self->stream);
    fill(ncclFloat16, 0);
    CHECK(memcmp(output, input, BYTES) == 0);
    NCCL(ncclMemFree(buffer));
}

RANKS_TEST(sums_within_one_host_lose_nothing, 2, OVER_SHM) {
    uint8_t *buffer = device_allocate(BYTES);
    fill(ncclFloat16, self->rank);
    check_exact(self, COUNT, ncclSum, buffer);
    NCCL(ncclMemFree(buffer));
}

RANKS_TEST(sums_take_twice_the_blocks_of_packing_and_eight_at_least, 2, OVER_TCP) {
    struct exec *exec = ((struct comm *)self->comm)->exec;
    uint8_t *buffer = device_allocate(BYTES + 16);
    for (int blocks = 2; blocks <= 8; blocks *= 2) {
        memset(exec->packing.blocks, blocks, sizeof exec->packing.blocks);
        fill(ncclBfloat16, self->rank);
        check_all_have(all_reduce(self, ncclBfloat16, buffer, buffer));
        CHECK(exec->program->packing_blocks == (blocks < 8 ? 8 : 16));
    }
    NCCL(ncclMemFree(buffer));
}

GPU_RANKS_TEST(the_gpu_and_the_host_read_each_others_slots, 3, OVER_TCP_MIXED) {
    uint8_t *buffer = device_allocate(BYTES + 16);
    fill(ncclBfloat16, self->rank);
    check_all_have(all_reduce(self, ncclBfloat16, buffer, buffer));
    check_sums(self, ncclBfloat16, 0, COUNT);
    NCCL(ncclMemFree(buffer));
}

RANKS_TEST(init_refuses_ranks_that_differ_and_deterministic_mode, 2, OVER_TCP) {
    ncclComm_t comm;
    setenv("BRAID_PACK", self->rank ? "8bit" : "auto", true);
    REFUSED(ncclCommInitRank(&comm, 2, rank_share_id(self, 0), self->rank), ncclInvalidUsage,
            "BRAID_PACK=8bit must be set on every rank or on none");
    setenv("BRAID_PACK", "8bit", true);
    setenv("NCCL_ALGO", "allreduce:tree", true);
    REFUSED(ncclCommInitRank(&comm, 2, rank_share_id(self, 0), self->rank), ncclInvalidUsage,
            "which deterministic mode forbids");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pair_gets_the_same_close_sums),
        cmocka_unit_test(four_hosts_get_the_same_close_sums),
        cmocka_unit_test(ranks_that_share_hosts_get_the_same_close_sums),
        cmocka_unit_test(a_pair_gets_the_bits_of_the_hosts_arithmetic),
        cmocka_unit_test(small_sums_other_operators_and_moves_lose_nothing),
        cmocka_unit_test(sums_within_one_host_lose_nothing),
        cmocka_unit_test(sums_take_twice_the_blocks_of_packing_and_eight_at_least),
        cmocka_unit_test(the_gpu_and_the_host_read_each_others_slots),
        cmocka_unit_test(init_refuses_ranks_that_differ_and_deterministic_mode),
    };
    setenv("BRAID_PACK", "8bit", true);
    return RUN_TESTS(tests, argc, argv);
}
